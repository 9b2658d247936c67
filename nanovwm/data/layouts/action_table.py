"""Read the action table of a video or a folder of images: an .npy of actions, or a CSV that may also have rewards."""

import re
from pathlib import Path

import numpy as np

from ...formats.tables import Row, is_number, read_numbers, read_rows
from ...messages import InputError
from ..episodes import REWARD_KEYS, find_key
from .npz import read_array

SUFFIXES = (".npy", ".csv", ".tsv")

# These match whole column names, in lower case and with underscores for spaces.
ACTION_COLUMN = re.compile(r"(actions?|act)(?![a-z]).*|a_?\d+")
COUNTER_COLUMN = re.compile(
    r"|#|t|(frame|step|time_?step|row)?_?(index|idx|id|no|number)?|time(stamp)?(_s)?|unnamed:_0"
)
IGNORED_COLUMN = re.compile(
    r"(file|image)_?(name|path)?|episode.*|done|terminal|terminated|truncated|discount|is_.*|success"
)


def read_action_table(path: Path) -> tuple[np.ndarray, np.ndarray | None, str]:
    """Return the actions, the rewards or None, and the action columns' names ("" if the table has no header).

    The actions are the columns that are named like actions. If there are none, they are all columns with no other use.
    """
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            return read_array(file, path.name, path.stat().st_size), None, ""

    rows = read_rows(path)
    has_names = has_header(rows)
    if has_names:
        header = rows.pop(0)
        names = [_column_name(cell) for cell in header.cells]
    else:
        names = [f"action_{i}" for i in range(len(rows[0].cells))]
    _check_row_order(rows, names, path)

    reward_name = find_key(names, REWARD_KEYS)
    unclaimed = []
    for column, name in enumerate(names):
        has_other_use = name == reward_name or COUNTER_COLUMN.fullmatch(name) or IGNORED_COLUMN.fullmatch(name)
        if not has_other_use:
            unclaimed.append(column)
    action_columns = [column for column in unclaimed if ACTION_COLUMN.fullmatch(names[column])]
    if not action_columns:
        action_columns = unclaimed
    if not action_columns:
        raise InputError(f"{path} has no column of actions, only {', '.join(names):.200}")

    rewards = None
    if reward_name is not None:
        rewards = _read_columns(rows, [names.index(reward_name)], path)
    actions = _read_columns(rows, action_columns, path)
    action_names = ""
    if has_names:
        action_names = " ".join(names[column] for column in action_columns)
    return actions, rewards, action_names[:1000]


def has_header(rows: list[Row]) -> bool:
    """Return whether the first row holds column names."""
    first = rows[0].cells
    if not any(is_number(cell) for cell in first):
        return any(first)

    # pandas names unnamed columns 0, 1, 2..., and leaves the cell above its index empty.
    numbering = [str(i) for i in range(len(first))]
    if first == ["", *numbering[:-1]]:
        return True
    # Without that index, 0, 1, 2... might be a row of integer actions. It is a header if the rest has fractions.
    if first != numbering:
        return False
    return any(re.search(r"[.,]", cell) for row in rows[1:] for cell in row.cells)


def _column_name(cell: str) -> str:
    name = cell.lower().removeprefix("# ")  # numpy.savetxt writes its header as a comment
    return re.sub(r"\s+", "_", name)


def _read_columns(rows: list[Row], columns: list[int], path: Path) -> np.ndarray:
    """Return [rows, columns]. It is int64 if every cell is a plain whole number, which may mean discrete actions."""
    selected = []
    for line, cells in rows:
        selected.append(Row(line, [cells[column] for column in columns]))
    numbers = np.array(read_numbers(selected, path)).reshape(len(rows), len(columns))
    if all(re.fullmatch(r"\d{1,9}", cell) for row in selected for cell in row.cells):
        return numbers.astype(np.int64)
    return numbers


def _check_row_order(rows: list[Row], names: list[str], path: Path) -> None:
    """Refuse a table whose frame numbers or times ever decrease.

    If it was sorted by another column, or has totals at the bottom, its rows would be paired with the wrong frames.
    """
    if not rows:
        return
    for column, name in enumerate(names):
        if not COUNTER_COLUMN.fullmatch(name) or not is_number(rows[0].cells[column]):
            continue
        counter = _read_columns(rows, [column], path)[:, 0]
        in_order = np.diff(counter) >= 0  # false next to an empty cell too, which is NaN
        if not in_order.all():
            bad_row = rows[np.flatnonzero(~in_order)[0] + 1]
            raise InputError(f"{path}, line {bad_row.line}: the column {name!r} is out of order")
