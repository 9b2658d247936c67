"""Pictures with prompts: a folder in which each is named by its prompt, one such picture, or a table."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..data import shapes
from ..data.picture_files import find_pictures, find_root, find_tables, picture_column, picture_file
from ..formats import tables
from ..formats.pictures import PICTURES, read_picture
from ..formats.schema import require
from ..messages import InputError, note

SHAPES, SHAPES_COUNT = "shapes", 1_000_000  # the path that means the generated set
MOST_DAMAGED = 20  # in a row


@dataclass(frozen=True)
class ImageDataConfig:
    path: str
    resolution: int | None = None  # the pretrained model's, if unset
    image_column: str = "image"
    prompt_column: str = "text"
    prompt_prefix: str = ""
    validation_prompts: tuple[str, ...] = ()  # the first few of the data, if empty

    def __post_init__(self) -> None:
        require(self, 1, "resolution", maximum=4096)


def from_table(table: Path, config: ImageDataConfig) -> tuple[Sequence[Any], list[str]]:
    columns = tables.read_columns(table)
    texts = [tables.plain_value(prompt) for prompt in tables.column(columns, config.prompt_column, table)]
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str) or "\N{REPLACEMENT CHARACTER}" in text:
            raise InputError(f"{table}: row {number} has the prompt {text!r:.60}. Give text, saved as UTF-8.")
    return picture_column(columns, config.image_column, table), texts


class Images:
    def __init__(self, config: ImageDataConfig, resolution: int) -> None:
        self.config, self.resolution, self.generated = config, resolution, config.path == SHAPES
        self.groups: list[tuple[Path, Sequence[Any]]] = []  # pictures, and the folder that their paths start from
        self.prompts: list[str] = []
        if self.generated:
            return
        root = find_root(config.path, f"Give pictures, a table, or {SHAPES!r} for generated ones.")
        for table in (found := find_tables(root)):
            images, prompts = from_table(table, config)
            self.groups.append((table.parent, images))
            self.prompts += prompts
        if not found:
            pictures = find_pictures(root)
            self.groups, self.prompts = [(Path(), [str(file) for file in pictures])], [file.stem for file in pictures]
        if not self.prompts:
            raise InputError(f"{root} holds no pictures ({', '.join(PICTURES)}), nor a table of them")
        note(f"{config.path}: {len(self):,} pictures, prompted as in {config.prompt_prefix + self.prompts[0]!r:.80}")

    def __len__(self) -> int:
        return SHAPES_COUNT if self.generated else len(self.prompts)

    def fingerprint(self) -> str:
        return hashlib.sha256(repr(self.prompts).encode()).hexdigest()

    def read(self, index: int) -> tuple[np.ndarray, str]:
        if self.generated:
            return shapes.picture(index, self.resolution)
        row = index
        for folder, images in self.groups:
            if row < len(images):
                return read_picture(picture_file(images[row], folder)), self.prompts[index]
            row -= len(images)
        raise IndexError(index)

    def load(self, index: int, rng: np.random.Generator) -> tuple[Tensor, str, list[int]]:
        """A random square [3, H, W] in 0..1, its prompt, and the picture's width and height and the crop's corner.

        The next picture takes the place of a damaged one.
        """
        for tries in range(1, MOST_DAMAGED + 1):
            try:
                pixels, prompt = self.read((index + tries - 1) % len(self))
                break
            except InputError as error:
                if tries == min(MOST_DAMAGED, len(self)):
                    raise
                note(f"skipped picture {(index + tries - 1) % len(self) + 1}: {error}")
        (H, W), side = pixels.shape[:2], self.resolution
        width, height = side * W // min(H, W), side * H // min(H, W)
        top, left = int(rng.integers(height - side + 1)), int(rng.integers(width - side + 1))
        box = left * W / width, top * H / height, (left + side) * W / width, (top + side) * H / height
        square = np.array(Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR, box))
        return torch.from_numpy(square).permute(2, 0, 1) / 255, self.config.prompt_prefix + prompt, [W, H, top, left]
