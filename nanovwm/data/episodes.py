"""The records of an episode, and what the readers in layouts/ share: finding keys, choosing a camera, and limits.

An episode passes through three records: Entry (found, not yet read), Stored (as its file has it) and Episode.
A reader only finds the arrays in a file. convert.py makes an Episode of them.

Shapes: T frames, H height, W width, A action size, S state size.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from ..messages import InputError, SetupError
from .frame_arrays import Size, is_pictures

MAX_BYTES = 8 << 30  # of one array, and of an episode's frames
MAX_SIDE = 8192
MAX_FRAMES = 1_000_000
MAX_COLUMNS = 4096  # numbers in an action, or in a state
MAX_CHOICES = 1024  # discrete actions
MAX_INSTRUCTION = 10_000  # characters
ACTION_KEYS = ("action", "actions", "act", "acts")
REWARD_KEYS = ("reward", "rewards", "rew", "next.reward")
HELD_OUT_SPLITS = ("val", "valid", "validation", "test")
# Arrays with such names are images, but are used as the camera only when asked for or when there is no other.
NO_CAMERA = re.compile(r"depth|segment|(^|[_.])seg($|[_.])|mask|flow($|[_.])|^next|goal", re.IGNORECASE)
Alignment = Literal["leads_from", "led_to"]  # whether row t of the actions leads from frame t, or led to it
Camera = str | tuple[str, ...] | None  # several are stacked from top to bottom; None is the only one that there is
Sides = tuple[Size, Size]  # the least and the greatest size that a camera's frames are resized to
NON_FINITE_STATES = "the states are left out, as some are NaN or infinite"


@dataclass(frozen=True)
class Episode:
    """A video of T frames and T - 1 steps. Step t goes from frame t to frame t + 1. What a file lacks is None."""

    frames: np.ndarray  # uint8 [T, H, W, 3]
    actions: np.ndarray | None = None  # float32 [T - 1, A], or int64 [T - 1, 1] if discrete
    rewards: np.ndarray | None = None  # float32 [T - 1]
    terminated: np.ndarray | None = None  # bool [T - 1]: the step ended the task. A time limit doesn't count
    states: np.ndarray | None = None  # float32 [T, S]: the robot's own state at each frame
    instruction: str | None = None  # the task, in words


class Reading(NamedTuple):
    """The user's options for reading a data set. An option that is None is inferred from the file."""

    camera: Camera = None
    alignment: Alignment | None = None
    upside_down: bool = False
    center_crop: bool = False
    discrete: bool | None = None
    old_rules: bool = False  # see old_rules.py


class Stored(NamedTuple):
    """An episode's arrays as its file has them, before any conversion.

    A reader drops no rows. It hands over `actions`, `rewards` and `terminated` with the T - 1 or T rows that the file
    has, and states its format's alignments. Of T rows, "leads_from" drops the last and "led_to" drops the first.
    The user's option replaces `alignment`, and so moves the actions and each array whose own alignment is None.
    """

    frames: Iterable[np.ndarray]  # in chunks [t, ...], so that a long video is resized as it is decoded
    actions: np.ndarray | None = None
    rewards: np.ndarray | None = None
    camera: str | None = None  # the camera that was chosen, if it has a name
    alignment: Alignment = "leads_from"  # of the actions
    action_names: str = ""  # joined by spaces: a table's columns, or the arrays that the actions were joined from
    terminated: np.ndarray | None = None  # flags of any numeric type
    states: np.ndarray | None = None  # [T, S]
    instruction: str | None = None
    reward_alignment: Alignment | None = None
    terminated_alignment: Alignment | None = None  # "led_to" where the flag marks the last frame, as `is_terminal` does
    state_names: str = ""  # joined by spaces: the arrays that the states were joined from
    one_hot: bool = False  # whether the format stores discrete actions as one-hot rows
    notes: tuple[str, ...] = ()  # what the user should know. Name no file, so that a run can count equal notes
    other_views: tuple["Stored", ...] = ()  # the same episode from more cameras, to stack below this one
    state_columns: str = ""  # joined by spaces: a name for each column of the states, if the format has them
    unnamed_order: tuple[int, ...] = ()  # which of them an episode without names has, in its order, if that differs
    choices: int = 0  # the number of discrete actions, if the file says
    collected: bool = False  # whether `collect` stored it, and so stretched the camera's frames to their size
    final_frame: np.ndarray | None = None  # uint8 [1, H, W, 3] after `frames`, if the format keeps that one apart
    upside_down: bool = False  # whether the file says that its frames are
    keeps_last_row: bool = False  # whether a reward or an ending counts in a last row that leads to no frame
    flaw: str = ""  # why the episode can't be used, if older rules took it
    formerly: Mapping[str, Any] = {}  # other values of these fields, which older rules gave. See old_rules.py


class Entry(NamedTuple):
    """An episode that has been found but not yet read. Call `open` to read it, in any process and any order."""

    path: Path
    layout: str  # the name of its format
    files: tuple[Path, ...]  # every file that it is read from, but for those that only list the episodes
    open: Callable[[], Stored]
    part: str = ""  # which episode it is, if `path` holds several
    held_out: bool | None = None  # set if the data set has its own validation split
    held_out_by_name: bool = False  # whether only its path says so, as val/7.npz does
    settings: str = ""  # all else that decides what `open` returns. It is part of the cache key
    sequential: bool = False  # whether reaching it means reading all that comes before it in its file

    @property
    def name(self) -> str:
        return f"{self.path} {self.part}".rstrip()


def failed_entry(path: Path, error: Exception, part: str = "") -> Entry:
    """Return an Entry that raises `error` when it is opened, so that it is named and skipped like a damaged episode."""
    return Entry(path, layout="", files=(), open=partial(_fail, error), part=part)


def _fail(error: Exception) -> NoReturn:
    raise error


def natural_sort_key(name: str) -> list[int | str]:
    """Return a sort key that compares runs of digits as numbers, so that 2 comes before 10."""
    return [int(piece) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", name)]


def evenly(count: int, most: int) -> list[int]:
    """Return at most `most` indices, evenly spaced over range(count)."""
    positions = np.linspace(0, count - 1, min(count, most))
    return positions.round().astype(int).tolist()


def at_random(count: int, most: int) -> list[int]:
    """Return at most `most` random indices of range(count), in order, and the same ones every time.

    This is for choosing what to score. Evenly spaced clips fall into step with episodes of equal length, and then all
    show the same moment, such as the still frames before a serve.
    """
    return sorted(np.random.default_rng(0).choice(count, min(count, most), replace=False).tolist())


def find_key(keys: Iterable[str], names: Sequence[str]) -> str | None:
    """Return the key that matches one of the lower-case `names` in any letter case, or None."""
    found = [key for key in keys if key.lower() in names]
    if not found:
        return None
    if len(found) > 1:
        raise InputError(f"has both {found[0]} and {found[1]}. Keep one.")
    return found[0]


def parts_of_robots(keys: Iterable[str], parts: Sequence[str]) -> list[str]:
    """Return the keys such as `robot1_eef_pos` that end in one of `parts`: robot by robot, and in that order."""
    matches = [re.fullmatch(rf"robot(\d+)_({'|'.join(parts)})", key) for key in keys]
    places = {match[0]: (int(match[1]), parts.index(match[2])) for match in matches if match}
    return sorted(places, key=places.__getitem__)


def cut_stream(length: int, starts: Iterable[int]) -> list[range]:
    """Cut a stream of `length` rows into episodes, and return each one's rows.

    `starts` are the rows at which an episode begins, in any order. Row 0 always does, so no row is left out.
    """
    cuts = sorted({0, length, *map(int, starts)})
    if cuts[0] < 0 or cuts[-1] > length:
        outside = cuts[0] if cuts[0] < 0 else cuts[-1]
        raise InputError(f"has an episode's border at row {outside}, but only {length} rows")
    return [range(start, stop) for start, stop in pairwise(cuts)]


def choose_camera(cameras: Sequence[str], asked: str | None) -> str:
    """Return the camera that `asked` names, or the only camera if `asked` is None.

    `asked` may be in any letter case, and may leave out a prefix such as `observation.images.`.
    """
    if asked is None:
        found = [name for name in cameras if not NO_CAMERA.search(name)]
        if not found:
            found = list(cameras)
    elif asked in cameras:
        found = [asked]
    else:
        found = [name for name in cameras if f".{name.lower()}".endswith(f".{asked.lower()}")]
    if len(found) > 1:
        raise SetupError(f"has several cameras: {', '.join(found)}. Choose one with --camera or data.camera.")
    if not found:
        raise InputError(f"has no camera {asked!r}. Choose from {', '.join(cameras)} with --camera or data.camera.")
    return found[0]


def check_array(key: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Refuse an array that is not numeric or is too large. Call this on its header, before loading it."""
    if dtype.kind not in "buif":
        raise InputError(f"{key} holds {dtype} values. Save it as an array of numbers; pickles are never read.")
    if math.prod(shape) * dtype.itemsize > MAX_BYTES:
        raise InputError(f"{key} {list(shape)} is over the limit of {MAX_BYTES >> 30} GiB. Split the episode.")
    if is_pictures(shape, dtype) and (shape[0] > MAX_FRAMES or max(shape[1:]) > MAX_SIDE):
        raise InputError(f"{key} {list(shape)} is over the limit of {MAX_FRAMES:,} frames or {MAX_SIDE} pixels a side")
