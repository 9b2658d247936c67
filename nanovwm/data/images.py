"""Pictures with prompts: a folder in which each is named by its prompt, one such picture, or a table."""

import hashlib
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ..formats import tables
from ..formats.hub import download, is_hub_id
from ..formats.pictures import PICTURES, read_picture
from ..formats.schema import require
from ..messages import InputError, note
from . import shapes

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


def visible_files(root: Path) -> list[Path]:
    files = (Path(folder, name) for folder, _, names in os.walk(root) for name in names)
    return sorted(f for f in files if not any(part.startswith((".", "__MACOSX")) for part in f.relative_to(root).parts))


def from_table(table: Path, config: ImageDataConfig) -> tuple[Sequence[Any], list[str]]:
    """A picture is a path from the table's folder, or, in parquet, its bytes."""
    columns = tables.read_columns(table)
    image = "file_name" if config.image_column == "image" and "file_name" in columns else config.image_column
    images, prompts = (tables.column(columns, name, table) for name in (image, config.prompt_column))
    texts = [tables.plain_value(prompt) for prompt in prompts]
    for number, text in enumerate(texts, 1):
        if not isinstance(text, str) or "\N{REPLACEMENT CHARACTER}" in text:
            raise InputError(f"{table}: row {number} has the prompt {text!r:.60}. Give text, saved as UTF-8.")
    return images, texts


class Images:
    def __init__(self, config: ImageDataConfig, resolution: int) -> None:
        self.config, self.resolution, self.generated = config, resolution, config.path == SHAPES
        self.groups: list[tuple[Path, Sequence[Any]]] = []  # pictures, and the folder that their paths start from
        self.prompts: list[str] = []
        if self.generated:
            return
        root = Path(config.path).expanduser()
        if not root.exists() and is_hub_id(config.path) and root.suffix.lower() not in (*PICTURES, *tables.SUFFIXES):
            root = download(config.path, repo_type="dataset")
        if not root.exists():
            raise InputError(
                f"{root}: no such file or folder. Give pictures, a table, or {SHAPES!r} for generated ones."
            )
        files = visible_files(root) if root.is_dir() else [root]
        # In a folder, only the tables of a Hub data set count, and of its splits only the one to train on.
        found = [file for file in files if file.suffix.lower() in tables.SUFFIXES]
        found = [file for file in found if file == root or file.suffix == ".parquet" or file.stem == "metadata"]
        for table in [f for f in found if "train" in f.relative_to(root).as_posix()] or found:
            images, prompts = from_table(table, config)
            self.groups.append((table.parent, images))
            self.prompts += prompts
        if not found:
            pictures = [file for file in files if file.suffix.lower() in PICTURES]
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
                cell = tables.plain_value(images[row])
                cell = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
                file = io.BytesIO(cell) if isinstance(cell, bytes) else folder / str(cell).replace("\\", "/")
                return read_picture(file), self.prompts[index]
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
