"""The text-to-image data set: images with their prompts, resized and randomly cropped to a square.

The images come from a table (CSV, JSONL or parquet), from files with a caption beside each or a prompt for a name, or
from the generator of coloured shapes.
"""

import copy
import hashlib
import io
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image
from torch import Tensor

from ..data import shapes
from ..data.contents import hash_contents
from ..data.episodes import at_random
from ..data.picture_files import find_root, find_tables, picture_column, picture_file, visible_files
from ..formats import tables
from ..formats.pictures import PICTURES, as_floats, read_picture
from ..formats.schema import require
from ..messages import InputError, note
from .captions import find_caption_table, names_as_captions, read_caption_files

SHAPES = "shapes"  # the `data.path` that means the generated shapes
SHAPES_COUNT = 1_000_000
HELD_OUT_SHAPES = 10_000  # they are numbered after those that train
MAX_DAMAGED = 20  # loading fails after this many unreadable images in a row


@dataclass(frozen=True)
class ImageDataConfig:
    path: str
    resolution: int | None = None  # if unset, the pretrained model's
    image_column: str = "image"
    prompt_column: str = "text"
    prompt_prefix: str = ""
    validation_prompts: tuple[str, ...] = ()  # if empty, the data's first few prompts
    holdout: float = 0.0  # the fraction of the images to keep for validation and eval.py

    def __post_init__(self) -> None:
        require(self, 1, "resolution", maximum=4096)
        require(self, 0, "holdout", maximum=0.9)


def from_table(table: Path, config: ImageDataConfig) -> tuple[Sequence[Any], list[str]]:
    """Return a table's images, each a path or undecoded bytes, and their prompts."""
    columns = tables.read_columns(table, [config.image_column, "file_name", config.prompt_column])
    try:
        images = picture_column(columns, config.image_column, table)
        prompt_cells = tables.column(columns, config.prompt_column, table)
    except InputError as error:
        raise InputError(f"{error}. Set data.image_column and data.prompt_column, if it holds the captions.") from error
    prompts = [tables.plain_value(cell) for cell in prompt_cells]
    for row, prompt in enumerate(prompts, start=1):
        # The replacement character is what bytes in another encoding are decoded to.
        if not isinstance(prompt, str) or "\N{REPLACEMENT CHARACTER}" in prompt:
            raise InputError(f"{table}: row {row} has the prompt {prompt!r:.60}. Give text, saved as UTF-8.")
    return images, prompts


class Images:
    """An index of images and prompts. An image is decoded only when it is asked for.

    Its length and indices are those of `rows`: at first the training images. `held_out` and the like give other views.
    """

    def __init__(self, config: ImageDataConfig, resolution: int) -> None:
        self.config = config
        self.resolution = resolution
        self.generated = config.path == SHAPES
        self.groups: list[tuple[Path, Sequence[Any]]] = []  # a folder, and images whose paths are relative to it
        self.prompts: list[str] = []  # of all the groups, in order
        self.rows: Sequence[int] = range(SHAPES_COUNT)
        self.held_out_rows: Sequence[int] = range(SHAPES_COUNT, SHAPES_COUNT + HELD_OUT_SHAPES)
        if self.generated:
            return

        root = find_root(config.path, f"Give pictures, a table, or {SHAPES!r} for generated ones.")
        source = self._add_images(root)
        if not self.prompts:
            raise InputError(f"{root} holds no pictures ({', '.join(PICTURES)}), nor a table of them")
        self.folder = root if root.is_dir() else root.parent
        self.rows, self.held_out_rows = self._split(config.holdout)
        first_prompt = config.prompt_prefix + self.prompts[0]
        note(f"{config.path}: {len(self.prompts):,} pictures, prompted as in {first_prompt!r:.80}, from {source}")

    def _add_images(self, root: Path) -> str:
        """List the images under `root` with their prompts, and return where the prompts came from."""
        table_files = find_tables(root)
        if table_files:
            return self._add_tables(table_files)

        files = visible_files(root)
        images = [file for file in files if file.suffix.lower() in PICTURES]
        neighbours = files if root.is_dir() else sorted(root.parent.iterdir())  # a single image may have a caption too
        prompts = read_caption_files(images, neighbours)
        source = "their text files"
        if prompts is None:
            table = find_caption_table(files, self.config.prompt_column)
            if table is not None:
                return self._add_tables([table])
            prompts = names_as_captions(images, files)
            source = "their names"
        self.groups.append((Path(), [str(image) for image in images]))
        self.prompts += prompts
        return source

    def _add_tables(self, table_files: list[Path]) -> str:
        for table in table_files:
            images, prompts = from_table(table, self.config)
            self.groups.append((table.parent, images))
            self.prompts += prompts
        if len(table_files) > 1:
            return f"{len(table_files)} tables"
        return table_files[0].name

    def _files(self) -> Iterator[Path | io.BytesIO]:
        for folder, images in self.groups:
            for image in images:
                yield picture_file(image, folder)

    def _split(self, holdout: float) -> tuple[Sequence[int], Sequence[int]]:
        """Return the rows that train, and those held out. An image with several captions stays on one side."""
        if not holdout:
            return range(len(self.prompts)), []
        keys = []  # a hash of each image's name, so that neither the rows' order nor the folder's place matters
        for file in self._files():
            if isinstance(file, Path):
                identity = ascii(file.as_posix().removeprefix(f"{self.folder.as_posix()}/")).encode()
            else:
                identity = file.getvalue()
            keys.append(hashlib.sha1(identity).digest())
        shuffled_keys = sorted(set(keys))
        count = max(1, round(holdout * len(shuffled_keys)))
        held_out_keys = set(shuffled_keys[:count])
        training_rows = [row for row, key in enumerate(keys) if key not in held_out_keys]
        held_out_rows = [row for row, key in enumerate(keys) if key in held_out_keys]
        return training_rows, held_out_rows

    def score_only_unseen(self, holdout: float) -> float:
        """Score none of the images that a model trained on, which held out the fraction `holdout` of this same data.

        Return the fraction that is then scored. The splits nest, so it is the lower one. Training stays as it is.
        """
        if self.generated or holdout >= self.config.holdout:
            return self.config.holdout
        _, self.held_out_rows = self._split(holdout)
        note(f"the model has trained on this data, so only the {len(self.held_out_rows):,} that it held out are scored")
        return holdout

    def check_split(self) -> None:
        """Refuse to train on nothing. If the held-out images are all damaged, say so now and not at validation."""
        if not self.rows:
            raise InputError(f"data.holdout leaves no picture of {self.config.path} to train on. Lower it.")
        if self.held_out_rows:
            self.held_out()._read_skipping_damaged(0)
        else:
            note("no picture is held out, so validation only draws samples. For scores, set data.holdout.")

    def _view(self, rows: Sequence[int]) -> Self:
        view = copy.copy(self)
        view.rows = rows
        return view

    def held_out(self) -> Self:
        return self._view(self.held_out_rows)

    def everything(self) -> Self:
        return self._view(range(SHAPES_COUNT if self.generated else len(self.prompts)))

    def spread(self, most: int) -> Self:
        """Return at most `most` of these images, at random. Shapes take their prompts in turn, so use the first."""
        if self.generated:
            return self._view(self.rows[:most])
        return self._view([self.rows[index] for index in at_random(len(self), most)])

    def __len__(self) -> int:
        return len(self.rows)

    def fingerprint(self) -> str:
        """Return a hash of the prompts, by which a resumed run notices that they, or the split, have changed."""
        prompts = [] if self.generated else [self.prompts[row] for row in self.rows]
        return hashlib.sha256(repr(prompts).encode()).hexdigest()

    def content_hash(self) -> str:
        """Return a hash of all the prompts and images, held out or not."""
        return hash_contents(itertools.chain(self.prompts, self._files()))

    def read(self, index: int) -> tuple[np.ndarray, str]:
        """Return an image at its own size, as uint8 [H, W, 3], and its prompt without the prefix."""
        row = self.rows[index]
        if self.generated:
            return shapes.picture(row, self.resolution)
        prompt = self.prompts[row]
        for folder, images in self.groups:
            if row < len(images):
                file = picture_file(images[row], folder)
                return read_picture(file), prompt
            row -= len(images)
        raise IndexError(index)

    def _read_skipping_damaged(self, index: int) -> tuple[np.ndarray, str]:
        """Return the first readable image from `index` on, so that one bad file doesn't end a long run."""
        attempts_left = min(MAX_DAMAGED, len(self))
        while True:
            index = index % len(self)
            try:
                return self.read(index)
            except InputError as error:
                attempts_left -= 1
                if attempts_left == 0:
                    raise
                note(f"skipped picture {self.rows[index] + 1}: {error}")
            index += 1

    def load(self, index: int, rng: np.random.Generator) -> tuple[Tensor, str, list[int]]:
        """Return a random square crop [3, side, side] in 0..1, its prompt, and its micro-conditioning.

        That is [width, height, top, left]: the original image's size, and the crop's corner after scaling.
        """
        pixels, prompt = self._read_skipping_damaged(index)
        H, W = pixels.shape[:2]
        side = self.resolution

        # Choose the crop in the image as it would be with its short side scaled to `side`.
        scaled_width = side * W // min(H, W)
        scaled_height = side * H // min(H, W)
        top = int(rng.integers(scaled_height - side + 1))
        left = int(rng.integers(scaled_width - side + 1))

        # Map the crop back to the original's pixels, so that only that region is resized.
        box = (
            left * W / scaled_width,
            top * H / scaled_height,
            (left + side) * W / scaled_width,
            (top + side) * H / scaled_height,
        )
        crop = Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR, box)
        square = as_floats(np.array(crop))
        return square, self.config.prompt_prefix + prompt, [W, H, top, left]
