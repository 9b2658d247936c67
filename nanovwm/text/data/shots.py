"""A generated table of images and labels, for trying image labelling with nothing to download.

It has the shot categorizer's four columns. As in a real table, some cells hold several labels and some hold none.
"""

from pathlib import Path
from typing import Any

import numpy as np

from ...data.shapes import COLOURS, SHAPES, inside
from ...formats.tables import column
from ..chat import Conversation
from .labels import label_conversations
from .records import Records

COUNT = 20_000  # records
SIDE = 64  # pixels
PLACES = {"left": 0.25, "center": 0.5, "right": 0.75}  # the shape's x, in image widths
LIGHTS = {"low key": 0.12, "soft": 0.3, "high key": 0.52}  # the background's brightness
TINTS = {"daylight": (0.8, 1, 1.25), "tungsten": (1.3, 1, 0.65), "": (1, 1, 1)}  # its RGB gains. "" has no label
COLUMNS = ("Color", "Lighting", "Lighting Type", "Composition")


def shot(number: int) -> tuple[np.ndarray, dict[str, list[str]]]:
    """Return image `number` as uint8 [SIDE, SIDE, 3], and its labels by column.

    It shows a shape, whose top and bottom halves may differ in colour, on a noisy background.
    """
    rng = np.random.default_rng([number, 1])
    place = str(rng.choice(list(PLACES)))
    light = str(rng.choice(list(LIGHTS)))
    tint = str(rng.choice(list(TINTS)))
    shape = str(rng.choice(list(SHAPES)))
    top_colour, bottom_colour = rng.choice(list(COLOURS), 2).tolist()
    jitter = rng.uniform(-1, 1, 2) * (0.04, 0.2)
    centre = np.array([PLACES[place], 0.5]) + jitter  # (x, y)
    brightness = 255 * LIGHTS[light] * rng.uniform(0.88, 1.12)
    size = rng.uniform(0.07, 0.12)

    is_top_half = np.arange(SIDE) < centre[1] * SIDE  # [SIDE]
    paint = np.where(is_top_half[:, None, None], COLOURS[top_colour], COLOURS[bottom_colour])  # [SIDE, 1, 3]
    background = brightness * np.array(TINTS[tint])  # [3]
    mask = inside(shape, centre, size, SIDE)  # [SIDE, SIDE]
    pixels = np.where(mask[..., None], paint, background)  # [SIDE, SIDE, 3]
    pixels = pixels + rng.normal(0, 6, pixels.shape)
    pixels = pixels.clip(0, 255).astype(np.uint8)

    labels = {
        "Color": sorted({top_colour, bottom_colour}),
        "Lighting": [light],
        "Lighting Type": [tint] if tint else [],
        "Composition": [place],
    }
    return pixels, labels


class Shots(Records):
    """The `Records` of `data.path=shots`. A record is an image, and a group is a column."""

    def __init__(self, prompts: dict[str, str]) -> None:
        self.prompts = prompts
        self.groups = list(dict.fromkeys(prompts.values()))
        self.keys = [str(number) for number in range(COUNT)]
        # Look each column up in a table whose one row holds the columns' names. That matches names, and reports a
        # wrong one, just as for a real table.
        header: dict[str, Any] = {name: [name] for name in COLUMNS}
        self.columns = [column(header, name, Path("shots"))[0] for name in prompts.values()]

    def where(self, index: int) -> str:
        return f"the generated shot {index}"

    def read(self, index: int, rng: np.random.Generator | None) -> list[Conversation]:
        pixels, labels = shot(index)
        return label_conversations(self.prompts, [labels[name] for name in self.columns], pixels)
