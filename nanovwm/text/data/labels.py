"""Read a table of images and their labels as conversations, for multi-label image classification with a VLM.

Each row has an image and some columns of labels. Each prompt asks for one column, and its answer is that cell's labels,
joined by commas.
"""

import ast
import bisect
import hashlib
import math
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ...data.picture_files import find_tables, picture_column, picture_file
from ...formats import tables
from ...formats.pictures import read_picture
from ...messages import InputError
from ..chat import Conversation, Turn
from .records import Records, image_key

MAX_LIST_TEXT = 10_000  # characters: a longer cell is never parsed as a list


def labels_in(cell: Any) -> list[str]:
    """Return the labels in a cell: a value, a list, or text that spells a list, as pandas saves one to CSV."""
    if isinstance(cell, str):
        cell = cell.strip()
        if cell.startswith("[") and cell.endswith("]") and len(cell) < MAX_LIST_TEXT:
            literal = cell
            if "," not in literal:
                # numpy prints an array as ['a' 'b'], which Python would read as the single string 'ab'.
                literal = literal.replace("' '", "','")
            try:
                cell = ast.literal_eval(literal)
            except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
                return [cell]

    items = cell if isinstance(cell, list | tuple) else [cell]
    labels = []
    for item in items:
        if isinstance(item, dict | list | bytes) or "\N{REPLACEMENT CHARACTER}" in str(item):
            raise ValueError("a label must be text saved as UTF-8, a number, or a list of those")
        is_missing = item is None or (isinstance(item, float) and math.isnan(item))
        if is_missing:
            continue
        words = str(item).replace("\0", "").split()  # splits on whitespace of any kind
        if words:
            labels.append(" ".join(words))
    return labels


def label_conversations(
    prompts: dict[str, str], labels: Sequence[list[str]], picture: np.ndarray
) -> list[Conversation]:
    """Return a one-turn conversation about `picture` for each prompt. `labels` has each prompt's true labels."""
    media = [[picture]]  # one object for all of them, so that the image is encoded once
    conversations = []
    for (prompt, column), column_labels in zip(prompts.items(), labels, strict=True):
        answer = ", ".join(column_labels)
        if not answer:
            answer = f"unspecified {column.lower()}"
        conversations.append(Conversation([Turn(prompt, answer, media)], group=column))
    return conversations


class Labels(Records):
    """The `Records` of a table, or of a folder of tables. A record is a row, and a group is a column."""

    def __init__(self, root: Path, prompts: dict[str, str], image_column: str) -> None:
        self.prompts = prompts
        self.groups = list(dict.fromkeys(prompts.values()))
        self.tables = find_tables(root)
        if not self.tables:
            raise InputError(f"{root} is no table ({', '.join(tables.SUFFIXES)}), nor a data set's folder")
        self.pictures: list[Sequence[Any]] = []  # each table's image column
        self.labels: list[list[list[str]]] = []  # by record, then by prompt
        self.keys = []
        self.starts = [0]  # the index of each table's first record, and then the total
        for table in self.tables:
            self._add_table(table, image_column)

    def _add_table(self, table: Path, image_column: str) -> None:
        """Read a table's labels, and check that its image files exist."""
        columns = tables.read_columns(table, [image_column, "file_name", *self.groups])
        images = picture_column(columns, image_column, table)
        label_columns = [tables.column(columns, name, table) for name in self.prompts.values()]
        rows = zip(images, *label_columns, strict=True)
        for number, (image, *cells) in enumerate(rows, start=1):
            where = f"{table}, row {number}"
            file = picture_file(image, table.parent)
            if not isinstance(file, Path):  # the image's bytes are in the table, so it has no name to go by
                self.keys.append(hashlib.sha1(file.getvalue()).hexdigest())
            elif os.path.isfile(file):  # unlike Path.is_file, this never raises, even for a name that no file can have
                self.keys.append(image_key(file, table))
            else:
                cause = f"the picture {str(file)!r:.200} is missing"
                raise InputError(f"{where}: {cause}. Paths start from that file's folder.")
            try:
                self.labels.append([labels_in(tables.plain_value(cell)) for cell in cells])
            except ValueError as error:
                raise InputError(f"{where}: {error}") from error
        self.pictures.append(images)
        self.starts.append(len(self.keys))

    def find(self, index: int) -> tuple[int, int]:
        """Return which table holds the record `index`, and its row there."""
        table = bisect.bisect(self.starts, index) - 1
        return table, index - self.starts[table]

    def contents(self) -> Iterator[object]:
        yield from self.labels
        for table, images in zip(self.tables, self.pictures, strict=True):
            for image in images:
                yield picture_file(image, table.parent)

    def where(self, index: int) -> str:
        table, row = self.find(index)
        return f"{self.tables[table]}, row {row + 1}"

    def read(self, index: int, rng: np.random.Generator | None) -> list[Conversation]:
        table, row = self.find(index)
        file = picture_file(self.pictures[table][row], self.tables[table].parent)
        return label_conversations(self.prompts, self.labels[index], read_picture(file))
