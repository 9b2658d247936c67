"""Generated pictures with the shot categorizer's four columns, some of them lists and some empty."""

from pathlib import Path

import numpy as np

from ....data.shapes import COLOURS, SHAPES, inside
from ....formats.tables import column
from ...formats.chat import Conversation
from .labels import asked

COUNT, SIDE = 20_000, 64
PLACES = {"left": 0.25, "center": 0.5, "right": 0.75}
LIGHTS = {"low key": 0.12, "soft": 0.3, "high key": 0.52}
TINTS = {"daylight": (0.8, 1, 1.25), "tungsten": (1.3, 1, 0.65), "": (1, 1, 1)}
COLUMNS = ("Color", "Lighting", "Lighting Type", "Composition")


def shot(number: int) -> tuple[np.ndarray, dict[str, list[str]]]:
    """A shape, whose halves may differ in colour, on a noisy ground of some brightness and tint."""
    rng = np.random.default_rng([number, 1])
    place, light, tint, shape = (str(rng.choice(list(options))) for options in (PLACES, LIGHTS, TINTS, SHAPES))
    above, below = rng.choice(list(COLOURS), 2).tolist()
    centre = np.array([PLACES[place], 0.5]) + rng.uniform(-1, 1, 2) * (0.04, 0.2)
    paint = np.where((np.arange(SIDE) < centre[1] * SIDE)[:, None, None], COLOURS[above], COLOURS[below])
    ground = 255 * LIGHTS[light] * rng.uniform(0.88, 1.12) * np.array(TINTS[tint])
    pixels = np.where(inside(shape, centre, rng.uniform(0.07, 0.12), SIDE)[..., None], paint, ground)
    pixels = (pixels + rng.normal(0, 6, pixels.shape)).clip(0, 255).astype(np.uint8)
    return pixels, dict(zip(COLUMNS, (sorted({above, below}), [light], [tint] * bool(tint), [place]), strict=True))


class Shots:
    def __init__(self, prompts: dict[str, str]) -> None:
        self.prompts, self.groups = prompts, list(dict.fromkeys(prompts.values()))
        self.keys, names = [str(number) for number in range(COUNT)], {name: [name] for name in COLUMNS}
        self.columns = [column(dict(names), name, Path("shots"))[0] for name in prompts.values()]

    def where(self, index: int) -> str:
        return f"the generated shot {index}"

    def read(self, index: int, rng: np.random.Generator | None) -> list[Conversation]:
        pixels, labels = shot(index)
        return asked(self.prompts, [labels[name] for name in self.columns], pixels)
