"""The table that goes with a video or a folder of pictures: an .npy of actions, or a CSV that may add rewards."""

import re
from pathlib import Path

import numpy as np

from ...formats.tables import Row, is_number, read_numbers, read_rows
from ...messages import InputError
from ..episodes import REWARD_KEYS, find_key
from .npz import read_array

SUFFIXES = (".npy", ".csv", ".tsv")
ACTION = re.compile(r"(actions?|act)(?![a-z]).*|a_?\d+")
COUNTER = re.compile(r"|#|t|(frame|step|time_?step|row)?_?(index|idx|id|no|number)?|time(stamp)?(_s)?|unnamed:_0")
OTHER = re.compile(r"(file|image)_?(name|path)?|episode.*|done|terminal|terminated|truncated|discount|is_.*|success")


def read_action_table(path: Path) -> tuple[np.ndarray, np.ndarray | None, str]:
    """Actions, rewards, and the actions' names. They are the columns named so, or else all with no other use."""
    if path.suffix.lower() == ".npy":
        with path.open("rb") as file:
            return read_array(file, path.name, path.stat().st_size), None, ""
    rows = read_rows(path)
    names = [f"action_{i}" for i in range(len(rows[0].cells))]
    if named := has_header(rows):
        names = [re.sub(r"\s+", "_", cell.lower().removeprefix("# ")) for cell in rows.pop(0).cells]

    def columns(wanted: list[int]) -> np.ndarray:
        picked = [Row(line, [cells[i] for i in wanted]) for line, cells in rows]
        numbers = np.array(read_numbers(picked, path)).reshape(len(rows), len(wanted))
        whole = all(re.fullmatch(r"\d{1,9}", cell) for _, cells in picked for cell in cells)
        return numbers.astype(np.int64) if whole else numbers

    counters = [i for i, name in enumerate(names) if COUNTER.fullmatch(name)]
    for i in counters:  # sorted by another column, or with totals below, the rows would go to the wrong frames
        if rows and is_number(rows[0].cells[i]) and len(bad := np.flatnonzero(~(np.diff(columns([i])[:, 0]) >= 0))):
            raise InputError(f"{path}, line {rows[bad[0] + 1].line}: the column {names[i]!r} is out of order")
    reward = find_key(names, REWARD_KEYS)
    unclaimed = [i for i, name in enumerate(names) if not (i in counters or name == reward or OTHER.fullmatch(name))]
    if not (actions := [i for i in unclaimed if ACTION.fullmatch(names[i])] or unclaimed):
        raise InputError(f"{path} has no column of actions, only {', '.join(names):.200}")
    rewards = None if reward is None else columns([names.index(reward)])
    return columns(actions), rewards, " ".join(names[i] for i in actions)[:1000] * named


def has_header(rows: list[Row]) -> bool:
    first = rows[0].cells
    if not any(map(is_number, first)):
        return any(first)
    # pandas numbers the columns that have no names, and leaves the corner above its index empty.
    if first == ["", *map(str, range(len(first) - 1))]:
        return True
    fractions = any(re.search(r"[.,]", cell) for row in rows[1:] for cell in row.cells)
    return first == [str(i) for i in range(len(first))] and fractions
