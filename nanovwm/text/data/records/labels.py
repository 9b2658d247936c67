"""A table with a picture and some columns of labels on each row. Each prompt asks for one column."""

import ast
import bisect
import hashlib
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ....data.picture_files import find_tables, picture_column, picture_file
from ....formats import tables
from ....formats.pictures import read_picture
from ....messages import InputError
from ...formats.chat import Conversation, Turn
from . import existing, key_of


def labels_in(cell: Any) -> list[str]:
    """A list may also be text that spells one, which is how pandas saves it to CSV."""
    if isinstance(cell, str) and (cell := cell.strip()).startswith("[") and cell.endswith("]") and len(cell) < 10_000:
        try:
            # numpy parts an array's items with spaces, and Python would join those into one.
            cell = ast.literal_eval(cell if "," in cell else cell.replace("' '", "','"))
        except (ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            return [cell]
    items = cell if isinstance(cell, list | tuple) else [cell]
    if any(isinstance(item, dict | list | bytes) or "\N{REPLACEMENT CHARACTER}" in str(item) for item in items):
        raise ValueError("a label must be text saved as UTF-8, a number, or a list of those")
    present = (item for item in items if item is not None and not (isinstance(item, float) and math.isnan(item)))
    return list(filter(None, (" ".join(str(item).replace("\0", "").split()) for item in present)))  # spaces of any kind


def asked(prompts: dict[str, str], labels: Sequence[list[str]], picture: np.ndarray) -> list[Conversation]:
    media, conversations = [[picture]], []  # one object for all, so that it is encoded once
    for (prompt, column), own in zip(prompts.items(), labels, strict=True):
        answer = ", ".join(own) or f"unspecified {column.lower()}"
        conversations.append(Conversation([Turn(prompt, answer, media)], None, column))
    return conversations


class Labels:
    def __init__(self, root: Path, prompts: dict[str, str], image_column: str) -> None:
        self.prompts, self.groups, self.tables = prompts, list(dict.fromkeys(prompts.values())), find_tables(root)
        if not self.tables:
            raise InputError(f"{root} is no table ({', '.join(tables.SUFFIXES)}), nor a data set's folder")
        self.pictures, self.labels, self.keys = list[Sequence[Any]](), list[list[list[str]]](), list[str]()
        for table in self.tables:
            columns = tables.read_columns(table)
            self.pictures.append(picture_column(columns, image_column, table))
            wanted = [tables.column(columns, name, table) for name in prompts.values()]
            for number, (picture, *cells) in enumerate(zip(self.pictures[-1], *wanted, strict=True), 1):
                if isinstance(file := picture_file(picture, table.parent), Path):
                    self.keys.append(key_of(existing(file, f"{table}, row {number}"), table))
                else:
                    self.keys.append(hashlib.sha1(file.getvalue()).hexdigest())
                try:
                    self.labels.append([labels_in(tables.plain_value(cell)) for cell in cells])
                except ValueError as error:
                    raise InputError(f"{table}, row {number}: {error}") from error
        self.starts = [0, *itertools.accumulate(map(len, self.pictures))]

    def find(self, index: int) -> tuple[int, int]:
        return (table := bisect.bisect(self.starts, index) - 1), index - self.starts[table]

    def where(self, index: int) -> str:
        table, row = self.find(index)
        return f"{self.tables[table]}, row {row + 1}"

    def read(self, index: int, rng: np.random.Generator | None) -> list[Conversation]:
        table, row = self.find(index)
        picture = read_picture(picture_file(self.pictures[table][row], self.tables[table].parent))
        return asked(self.prompts, self.labels[index], picture)
