"""Read the action table of a video or a folder of images: an .npy of actions, or an .npz or CSV that may have rewards.

A table's rows are paired with frames by their position alone, so any sign of a lost, doubled or moved row is refused.
"""

import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...formats.tables import Row, is_number, read_numbers, read_rows
from ...messages import InputError
from ..episodes import ACTION_KEYS, REWARD_KEYS, Stored, find_key
from .npz import TERMINAL_KEYS, Archive, is_flags, read_npy

SUFFIXES = (".npy", ".npz", ".csv", ".tsv")
MAX_NAMES = 20_000  # characters, in the names of all the action columns

ACTION_COLUMN = re.compile(r"(actions?|act)(?![a-z]).*|a_?\d+")  # in lower case, with underscores for spaces
# These match the whole of a column's words, as `_words` gives them.
# Beside columns that are named like actions, the first two are actions as well. A gripper_width is a measurement.
COMMAND_COLUMN = re.compile(r"(?!prev|last|next).*_(actions?|cmd|command)(_\w+)?")
GRIPPER_COLUMN = re.compile(r"((left|right)_)?(grip|gripper|grasp|claw|suction)(_(left|right|open|closed?|\d))?")
COUNTER_COLUMN = re.compile(
    r"(frame|step|time_?step|row)?_?(#|index|idx|id|no|nr|num|number)?|(frame|step)_?count(er)?|unnamed_0|t"
)
CLOCK_COLUMN = re.compile(
    r"((wall|sim|clock|unix|utc|epoch|ros|system|elapsed|frame|video)_?)?"
    r"(ts?|time|(time_?)?stamp|date(_?time)?|elapsed|seconds|secs|ms)"
    r"(_?([mun]?s|[mn]?secs?|(milli|micro|nano)?seconds|utc))?"
)
IGNORED_COLUMN = re.compile(
    r"(file|image)_?(name|path)?|episode.*|dones?|terminals?|terminated|truncated|timeouts?|discount|is_.*|success"
)
# Such as reward_total, which might be a running sum, and capture_time. They are left out with a note.
UNLIKELY_COLUMN = re.compile(r"(.*_)?(time|timestamp|rewards?|rew)(_.*)?|((total|cumulative)_)?returns?")
FLAG_NAMES = (
    (*TERMINAL_KEYS, "is_terminal"),  # the task has ended
    ("truncated", "truncations", "timeout", "timeouts"),  # its time is up
    ("done", "dones", "is_done"),  # either
)
FLAG_CELLS = dict.fromkeys(("1", "true", "yes"), True) | dict.fromkeys(("0", "false", "no", ""), False)


class Table(NamedTuple):
    actions: np.ndarray
    rewards: np.ndarray | None = None
    names: str = ""  # of the action columns, joined by spaces, if the table has a header
    notes: tuple[str, ...] = ()  # for the user
    blank_lines: tuple[int, ...] = ()  # those between its rows, each of which may be a lost action
    flags: Mapping[str, np.ndarray] = {}  # bool [rows], by those of FLAG_NAMES that it has
    formerly: Mapping[str, Any] = {}  # as in Stored


def is_table(path: Path) -> bool:
    """Return whether a file with one of SUFFIXES is a table. An .npz that has images is an episode instead."""
    if path.suffix.lower() != ".npz":
        return True
    try:
        return not Archive(path).cameras()
    except Exception:  # whatever the damage is, the .npz reader will report it
        return False


def read_table(path: Path) -> Table:
    """Read an action table in any of its forms. Call `check_blank_lines` once the number of frames is known."""
    suffix = path.suffix.lower()
    if suffix == ".npz":
        return _read_npz(path)
    if suffix == ".npy":
        return Table(read_npy(path))
    return _read_delimited(path)


def with_table(stored: Stored, table: Table, path: Path) -> Stored:
    """Return an episode of frames alone with the actions, rewards and endings of its table, which is from `path`."""
    stored = stored._replace(
        actions=table.actions,
        rewards=table.rewards,
        action_names=table.names,
        notes=table.notes + stored.notes,
        keeps_last_row=True,
        formerly={**table.formerly, "terminated": None},
    )
    for name, flags in table.flags.items():
        restarts = np.flatnonzero(flags[:-1] & ~flags[1:])
        if len(restarts) > 0:
            flaw = (
                f"{path} goes on after {name} is true in row {restarts[0]}. Give each episode its own video and table."
            )
            return stored._replace(flaw=flaw)

    ending, time_limit, done = (min(table.flags.keys() & names, default="") for names in FLAG_NAMES)
    if ending:
        marks_a_frame = ending == "is_terminal"
        return stored._replace(terminated=table.flags[ending], terminated_alignment="led_to" if marks_a_frame else None)
    if done and time_limit:
        return stored._replace(terminated=table.flags[done] & ~table.flags[time_limit])
    if done:
        text = f"{done} is left out, as it may be true at a time limit. If it ends the task, name it terminated"
        return stored._replace(notes=(*stored.notes, text))
    return stored


def check_blank_lines(table: Table, frames: int, path: Path) -> None:
    """Refuse a table that would fit the frames with a blank row counted: the rows after it may be one step early."""
    if not table.blank_lines:
        return
    rows = len(table.actions)
    if rows < frames <= rows + len(table.blank_lines) + 1:
        raise InputError(
            f"{path}, line {table.blank_lines[0]} is blank, and may be a lost action of the {frames} frames."
            " Fill the row in, or delete it if no action is missing."
        )


def _read_npz(path: Path) -> Table:
    archive = Archive(path)
    action_key = find_key(archive.shapes, ACTION_KEYS)
    if action_key is None:
        found = ", ".join(archive.shapes) or "nothing"
        raise InputError(f"{path} has neither frames nor an array named action. It holds {found:.200}.")
    reward_key = find_key(archive.shapes, REWARD_KEYS)
    rewards = None if reward_key is None else archive.load(reward_key)
    notes = []
    if archive.first_key("discount", "is_first"):
        notes.append("its table has a replay buffer's keys. If row t led to frame t, set the alignment to led_to")
    flags = {}
    for name in itertools.chain(*FLAG_NAMES):
        key = archive.first_key(name)
        if key is not None and is_flags(archive, key) and archive.length(key) == archive.length(action_key):
            flags[name] = archive.load(key).ravel() > 0
    return Table(archive.load(action_key), rewards, notes=tuple(notes), flags=flags)


def _read_delimited(path: Path) -> Table:
    """Read a CSV or the like.

    The actions are the columns that are named like actions, with any command and gripper beside them. If there are
    none, they are all columns with no other use.
    """
    rows = read_rows(path)
    has_names = has_header(rows)
    header = [f"action_{i}" for i in range(len(rows[0].cells))]
    if has_names:
        header = rows.pop(0).cells
    names = [_column_name(cell) for cell in header]
    words = [_words(cell) for cell in header]
    rows_are_numbered = _check_row_order(rows, names, words, path)

    rewards = None
    reward_name = find_key(names, REWARD_KEYS)
    if reward_name is None:  # perhaps it has a unit
        reward_name = next((name for name, word in zip(names, words, strict=True) if word in REWARD_KEYS), None)
    if reward_name is not None:
        rewards = _read_columns(rows, [names.index(reward_name)], path)

    unclaimed = []
    for column, word in enumerate(words):
        has_other_use = any(pattern.fullmatch(word) for pattern in (COUNTER_COLUMN, CLOCK_COLUMN, IGNORED_COLUMN))
        if not has_other_use and names[column] != reward_name:
            unclaimed.append(column)
    candidates = [column for column in unclaimed if not UNLIKELY_COLUMN.fullmatch(words[column])]
    named = [column for column in candidates if ACTION_COLUMN.fullmatch(names[column])] or candidates
    if not named:
        raise InputError(f"{path} has no column of actions, only {', '.join(names):.200}")
    action_columns = _with_commands(named, candidates, words, rows)
    formerly = {}
    if action_columns != named:
        formerly = {"actions": _read_columns(rows, named, path), "action_names": " ".join(names[i] for i in named)}

    notes = []
    left_out = " ".join(names[column] for column in unclaimed if column not in action_columns)
    if left_out:
        advice = "To use one, name it like action_0 or action_x, or name it reward"
        notes.append(f"these columns are left out: {left_out:.200}. {advice}")

    flags = _read_flags(rows, words)
    for word in words:
        if word not in flags and word in itertools.chain(*FLAG_NAMES):
            notes.append(f"{word} is left out, as its cells are not all 0 and 1, or true and false")

    actions = _read_columns(rows, action_columns, path)
    action_names = ""
    if has_names:
        action_names = " ".join(names[column] for column in action_columns)
    blank_lines = () if rows_are_numbered else _blank_lines(rows)
    return Table(actions, rewards, action_names[:MAX_NAMES], tuple(notes), blank_lines, flags, formerly)


def _with_commands(named: list[int], candidates: list[int], words: list[str], rows: list[Row]) -> list[int]:
    """Return the `named` action columns and those `candidates` that are commands too, in the table's order."""
    numeric = [column for column in candidates if rows and is_number(rows[0].cells[column])]
    columns = {*named, *(column for column in numeric if COMMAND_COLUMN.fullmatch(words[column]))}
    if not any("grip" in words[column] for column in columns):  # beside action_gripper, a gripper is its state
        columns.update(column for column in numeric if GRIPPER_COLUMN.fullmatch(words[column]))
    return sorted(columns)


def _read_flags(rows: list[Row], words: list[str]) -> dict[str, np.ndarray]:
    """Return the columns of FLAG_NAMES whose cells are all 0 or 1, or words for those."""
    flags = {}
    for column, word in enumerate(words):
        if word in itertools.chain(*FLAG_NAMES):
            cells = [re.sub(r"[.,]0*$", "", row.cells[column].lower()) for row in rows]
            if all(cell in FLAG_CELLS for cell in cells):
                flags[word] = np.array([FLAG_CELLS[cell] for cell in cells], bool)
    return flags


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


def _words(cell: str) -> str:
    """Return a column's words in lower case, joined by underscores, without a unit in brackets.

    "Time (s)" gives time, "frameNumber" frame_number, and "Frame #" frame_#.
    """
    text = re.sub(r"(?<=\w)\s*[(\[]\D*[)\]]$", "", cell.removeprefix("# "))
    text = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text)
    return "_".join(re.findall(r"[^\W_]+|#", text.lower())) or cell


def _read_columns(rows: list[Row], columns: list[int], path: Path) -> np.ndarray:
    """Return [rows, columns]. It is int64 if every cell is a plain whole number, which may mean discrete actions."""
    selected = []
    for line, cells in rows:
        selected.append(Row(line, [cells[column] for column in columns]))
    numbers = np.array(read_numbers(selected, path)).reshape(len(rows), len(columns))
    if all(re.fullmatch(r"\d{1,9}", cell) for row in selected for cell in row.cells):
        return numbers.astype(np.int64)
    return numbers


def _check_row_order(rows: list[Row], names: list[str], words: list[str], path: Path) -> bool:
    """Refuse a table whose times ever decrease, or whose frame numbers don't rise evenly.

    Return whether some column numbers the rows, which then shows that none is missing.
    """
    if not rows:
        return False
    counters = [column for column, word in enumerate(words) if COUNTER_COLUMN.fullmatch(word)]
    clocks = [column for column, word in enumerate(words) if CLOCK_COLUMN.fullmatch(word)]
    # Beside a column of frame numbers, the others may count something else, such as a simulator's steps.
    frame_counters = [column for column in counters if words[column].startswith("frame")] or counters

    rows_are_numbered = False
    for column in counters + clocks:
        if not is_number(rows[0].cells[column]):
            continue
        values = _read_columns(rows, [column], path)[:, 0]
        is_finite = np.isfinite(values)  # an empty cell is NaN
        if not is_finite.all():
            bad_row = rows[np.flatnonzero(~is_finite)[0]]
            raise InputError(f"{path}, line {bad_row.line}: the column {names[column]!r} is empty, NaN or infinite")
        gaps = np.diff(values)
        in_order = gaps >= 0
        if not in_order.all():
            bad_row = rows[np.flatnonzero(~in_order)[0] + 1]
            raise InputError(f"{path}, line {bad_row.line}: the column {names[column]!r} is out of order")

        are_whole = np.array_equal(values, np.rint(values))
        if column not in frame_counters or not are_whole:
            continue
        if words[column] in ("t", "id") and 1 not in gaps:  # these are also names for milliseconds, or for the episode
            continue
        stride = min(gaps[gaps > 0], default=1)  # a recorder may keep every k-th frame
        uneven = np.flatnonzero(gaps != stride)
        if len(uneven) > 0:
            before = rows[uneven[0]]
            after = rows[uneven[0] + 1]
            raise InputError(
                f"{path}, line {after.line}: the column {names[column]!r} goes from {before.cells[column]} to"
                f" {after.cells[column]}, so a row is missing or doubled. Give one row for each frame."
            )
        rows_are_numbered = True
    return rows_are_numbered


def _blank_lines(rows: list[Row]) -> tuple[int, ...]:
    """Return the numbers of the blank lines between `rows`."""
    blank_lines: list[int] = []
    for before, after in itertools.pairwise(rows):
        line_breaks = sum(cell.count("\n") for cell in after.cells)  # a row's number is that of its last line
        blank_lines += range(before.line + 1, after.line - line_breaks)
    # On Windows, Python's csv module writes a blank line after every row unless it is told not to.
    if len(rows) > 2 and blank_lines == [row.line + 1 for row in rows[:-1]]:
        return ()
    return tuple(blank_lines)
