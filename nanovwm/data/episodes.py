"""The Episode record, and the rules that convert every episode format to it.

A reader in layouts/ only finds the arrays in a file. What the formats have in common is here: choosing a camera,
converting the frames (with frame_arrays.py), and aligning actions and rewards with frames.

An episode passes through three records: Entry (found, not yet read), Stored (as its file has it) and Episode.

Shapes: T frames, H height, W width, A action size, S state size.
"""

import hashlib
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

import numpy as np

from ..messages import InputError, SetupError
from .frame_arrays import Size, as_rgb, height_and_width, is_pictures, resize

MAX_BYTES = 8 << 30  # of one array, and of an episode's frames
MAX_SIDE = 8192
MAX_FRAMES = 1_000_000
MAX_INSTRUCTION = 10_000  # characters
ACTION_KEYS = ("action", "actions", "act", "acts")
REWARD_KEYS = ("reward", "rewards", "rew", "next.reward")
HELD_OUT_SPLITS = ("val", "valid", "validation", "test")
# Arrays with such names are images, but are used as the camera only when asked for or when there is no other.
NO_CAMERA = re.compile(r"depth|segment|(^|[_.])seg($|[_.])|mask|^next|goal", re.IGNORECASE)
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


class Entry(NamedTuple):
    """An episode that has been found but not yet read. Call `open` to read it."""

    path: Path
    layout: str  # the name of its format
    files: tuple[Path, ...]  # every file that it is read from
    open: Callable[[], Stored]
    part: str = ""  # which episode it is, if `path` holds several
    held_out: bool | None = None  # set if the data set has its own validation split
    group: str = ""  # entries with the same group are views of one episode, and stay on one side of any split

    @property
    def name(self) -> str:
        return f"{self.path} {self.part}".rstrip()


def failed_entry(path: Path, error: Exception, part: str = "") -> Entry:
    """Return an Entry that raises `error` when it is opened, so that it is named and skipped like a damaged episode."""

    def fail() -> NoReturn:
        raise error

    return Entry(path, layout="", files=(), open=fail, part=part)


def natural_sort_key(name: str) -> list[int | str]:
    """Return a sort key that compares runs of digits as numbers, so that 2 comes before 10."""
    key: list[int | str] = []
    for index, piece in enumerate(re.split(r"(\d+)", name)):
        is_digits = index % 2 == 1  # re.split alternates between text and the captured group
        key.append(int(piece) if is_digits else piece)
    return key


def evenly(count: int, most: int) -> list[int]:
    """Return at most `most` indices, evenly spaced over range(count)."""
    positions = np.linspace(0, count - 1, min(count, most))
    return positions.round().astype(int).tolist()


def find_key(keys: Iterable[str], names: Sequence[str]) -> str | None:
    """Return the key that matches one of the lower-case `names` in any letter case, or None."""
    found = [key for key in keys if key.lower() in names]
    if not found:
        return None
    if len(found) > 1:
        raise InputError(f"has both {found[0]} and {found[1]}. Keep one.")
    return found[0]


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


def as_steps(rows: np.ndarray | None, what: str, frames: int, alignment: Alignment) -> np.ndarray | None:
    """Return actions, rewards or flags as [frames - 1, columns], with one row per step. `what` names them in errors.

    A file with one row per frame has a row too many. That is the first if rows led to their frames, or else the last.
    """
    if rows is None:
        return None
    if rows.ndim not in (1, 2) or len(rows) not in (frames, frames - 1) or 0 in rows.shape[1:]:
        raise InputError(
            f"{what} has shape {list(rows.shape)}, but {frames} frames need {frames} or {frames - 1} rows."
        )
    if rows.ndim == 1:
        rows = rows[:, None]
    first = 0
    if alignment == "led_to" and len(rows) == frames:
        first = 1
    rows = rows[first : first + frames - 1]

    with np.errstate(over="ignore", invalid="ignore"):  # a value that is too large for float32 becomes infinite
        is_finite = np.isfinite(rows.astype(np.float32)).all(axis=1)
    bad_rows = np.flatnonzero(~is_finite)
    if len(bad_rows) > 0:
        raise InputError(f"{what} is NaN, infinite or missing in row {bad_rows[0] + first}. Mend the row.")
    return rows


def as_actions(rows: np.ndarray, discrete: bool | None, replay_buffer: bool) -> np.ndarray:
    """Return discrete actions as int64 [T - 1, 1], and continuous ones as float32 [T - 1, A].

    If `discrete` is None, two forms count as discrete: one column of non-negative values with an integer dtype, and
    one-hot rows in a replay buffer, which is how Dreamer stores them.
    """
    accept_one_hot = replay_buffer if discrete is None else discrete
    if accept_one_hot and _is_one_hot(rows):
        return rows.argmax(axis=1)[:, None]

    are_indices = rows.shape[1] == 1 and (rows >= 0).all() and (rows % 1 == 0).all()
    if discrete is None:
        discrete = bool(are_indices and rows.dtype.kind != "f")
    if not discrete:
        return rows.astype(np.float32)
    if not are_indices:
        raise InputError("its actions are to be discrete, but are neither one-hot nor one column of integers from 0")
    return rows.astype(np.int64)


def _is_one_hot(rows: np.ndarray) -> bool:
    if len(rows) == 0 or rows.shape[1] < 2:
        return False
    return bool(np.isin(rows, (0, 1)).all() and (rows.sum(axis=1) == 1).all())


class Converted(NamedTuple):
    """An Episode, and what was learned in reading it. The hashes are of the stored arrays, so resizing keeps them."""

    episode: Episode
    fingerprint: str  # a hash of the first frame, the last frame and the actions. Older runs recorded only this one
    content_hash: str  # a hash of everything in the episode
    about: str  # how it was read
    notes: tuple[str, ...]
    frames_hash: str  # of all the frames
    stored_size: tuple[int, int] = (0, 0)  # the first camera's height and width in the file


def standardise(stored: Stored, reading: Reading, sides: Sides | None = None) -> tuple[Episode, str, str]:
    """Return the Episode, its fingerprint, and a description of how it was read. See `convert`."""
    converted = convert(stored, reading, sides)
    return converted.episode, converted.fingerprint, converted.about


def convert(stored: Stored, reading: Reading, sides: Sides | None = None) -> Converted:
    """Convert stored arrays to an Episode. Each camera's frames are resized to a height and a width within `sides`."""
    frames, first_frame, last_frame, frames_hash = _read_frames(stored.frames, reading, sides)
    T = len(frames)
    notes = list(stored.notes)
    if stored.other_views:
        frames, frames_hash = _with_other_views(frames, frames_hash, stored, reading)

    alignment = reading.alignment or stored.alignment
    actions = as_steps(stored.actions, "action", T, alignment)
    if actions is not None:
        replay_buffer = stored.one_hot or stored.alignment == "led_to"
        actions = as_actions(actions, reading.discrete, replay_buffer)
    rewards = _as_column(stored.rewards, "reward", T, stored.reward_alignment or alignment, np.float32)
    terminated = _as_column(stored.terminated, "end flag", T, stored.terminated_alignment or alignment, np.bool_)
    states = _as_states(stored.states, T)
    if states is not None and not np.isfinite(states).all():
        notes.append(NON_FINITE_STATES)
        states = None
    if len(stored.instruction or "") > MAX_INSTRUCTION:
        raise InputError(f"its instruction is over the limit of {MAX_INSTRUCTION:,} characters")
    episode = Episode(frames, actions, rewards, terminated, states, stored.instruction)

    if reading.alignment == "led_to" and stored.actions is not None and len(stored.actions) == T - 1:
        notes.append("alignment=led_to moves no action: there is one row per step, so no row to drop")
    if stored.rewards is not None and rewards is not None and stored.rewards.any() and not rewards.any():
        notes.append("every reward is 0: the only other one was in the row that belongs to no step")

    ends = first_frame.tobytes() + last_frame.tobytes()
    if stored.actions is not None:
        ends += stored.actions.tobytes()
    fingerprint = hashlib.sha256(ends).hexdigest()[:12]
    about = _describe_reading(stored, reading, T, last_frame)
    content_hash = _content_hash(stored, frames_hash)
    return Converted(episode, fingerprint, content_hash, about, tuple(notes), frames_hash, last_frame.shape[:2])


def _with_other_views(top: np.ndarray, top_hash: str, stored: Stored, reading: Reading) -> tuple[np.ndarray, str]:
    """Return the frames `top` [T, H, W, 3] with each other camera's below them, at the same size, and their hash."""
    T, H, W, _ = top.shape
    if top.nbytes * (1 + len(stored.other_views)) > MAX_BYTES:
        raise InputError(f"its cameras' frames are over the limit of {MAX_BYTES >> 30} GiB. Shrink or split it.")
    views = [top]
    digest = hashlib.sha256(top_hash.encode())
    for view in stored.other_views:
        frames, _, _, frames_hash = _read_frames(view.frames, reading, sides=((H, W), (H, W)))
        if len(frames) != T:
            raise InputError(
                f"its views differ in length: {stored.camera} has {T} frames, and {view.camera} has {len(frames)}."
                " Cut them to the same steps."
            )
        views.append(frames)
        digest.update(frames_hash.encode())
    return np.concatenate(views, axis=1), digest.hexdigest()[:16]


def _as_column(rows: np.ndarray | None, what: str, frames: int, alignment: Alignment, dtype: type) -> np.ndarray | None:
    """Return rewards or flags as [frames - 1]."""
    rows = as_steps(rows, what, frames, alignment)
    if rows is None:
        return None
    if rows.shape[1] != 1:
        raise InputError(f"has {rows.shape[1]} {what}s a step. Save one.")
    return rows[:, 0].astype(dtype)


def _as_states(rows: np.ndarray | None, frames: int) -> np.ndarray | None:
    """Return the robot's states as float32 [frames, S]."""
    if rows is None:
        return None
    if rows.ndim not in (1, 2) or len(rows) != frames or rows.size == 0:
        raise InputError(f"the state has shape {list(rows.shape)}, but {frames} frames need {frames} rows.")
    with np.errstate(over="ignore", invalid="ignore"):  # a value that is too large for float32 becomes infinite
        return rows.reshape(frames, -1).astype(np.float32)


def _content_hash(stored: Stored, frames_hash: str) -> str:
    """Return a hash of all that is stored. Numbers are hashed as float32, so a copy in another dtype is recognised."""
    digest = hashlib.sha256(f"{frames_hash} {stored.instruction!a}".encode())
    for rows in (stored.actions, stored.rewards, stored.terminated, stored.states):
        digest.update(b"|")
        if rows is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                digest.update(rows.astype(np.float32).tobytes())
    return digest.hexdigest()[:16]


def _describe_reading(stored: Stored, reading: Reading, frames: int, stored_frame: np.ndarray) -> str:
    """Return the camera, the stored size, the alignments and the columns that were used, as one line."""
    words = {"leads_from": "row t leads from frame t", "led_to": "row t led to frame t"}
    alignment = reading.alignment or stored.alignment
    height, width = stored_frame.shape[:2]
    parts = []
    if stored.camera:
        parts.append("camera " + " above ".join(str(view.camera) for view in (stored, *stored.other_views)))
    parts.append(f"{width}×{height}")
    if reading.upside_down:
        parts.append("turned over")
    if stored.actions is not None:
        used = alignment if len(stored.actions) == frames else "leads_from"
        parts.append(f"action {words[used]}")
        if stored.action_names:
            parts.append(f"from the columns {stored.action_names}")
    if stored.rewards is not None and stored.reward_alignment and stored.reward_alignment != alignment:
        parts.append(f"reward {words[stored.reward_alignment]}")
    if stored.states is not None and stored.state_names:
        parts.append(f"state from {stored.state_names}")
    return ", ".join(parts)


def _read_frames(
    chunks: Iterable[np.ndarray], reading: Reading, sides: Sides | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, str]:
    """Return the flipped, cropped and resized frames [T, H, W, 3]. Then, as they were stored: the first frame, the
    last frame, and a hash of them all.

    The limits are checked after every chunk, so an oversized video is refused before it fills the memory.
    """
    limits = f"{MAX_SIDE} pixels a side, {MAX_FRAMES:,} frames or {MAX_BYTES >> 30} GiB"
    too_large = f"its frames are over the limit of {limits}. Shrink or split the episode."
    converted: list[np.ndarray] = []
    count = 0
    digest = hashlib.sha256()
    for chunk in chunks:
        chunk = as_rgb(chunk)
        if not converted:
            first_frame = chunk[0].copy()  # a view would keep the whole full-size chunk in memory
        last_frame = chunk[-1]
        H, W = chunk.shape[1:3]
        if last_frame.shape != first_frame.shape:
            raise InputError(
                f"frame {count} is {W}×{H}, but the first is {first_frame.shape[1]}×{first_frame.shape[0]}"
            )
        if max(H, W) > MAX_SIDE:
            raise InputError(too_large)
        digest.update(chunk.data)

        if reading.upside_down:
            chunk = chunk[:, ::-1]
        if reading.center_crop:
            chunk = _center_crop(chunk, shape=height_and_width(sides[0] if sides else 1))
        if sides is not None:
            height, width = np.clip(chunk.shape[1:3], *sides).tolist()
            chunk = resize(chunk, height, width)

        converted.append(chunk)
        count += len(chunk)
        if count > MAX_FRAMES or count * chunk[0].nbytes > MAX_BYTES:
            raise InputError(too_large)
    if not converted:
        raise InputError("has no frames")
    return np.concatenate(converted), first_frame, last_frame, digest.hexdigest()[:16]


def _center_crop(frames: np.ndarray, shape: tuple[int, int]) -> np.ndarray:
    """Return the largest middle part of `frames` [T, H, W, 3] whose height is to its width as in `shape`."""
    _, H, W, _ = frames.shape
    height = min(H, max(W * shape[0] // shape[1], 1))
    width = min(W, max(H * shape[1] // shape[0], 1))
    top = (H - height) // 2
    left = (W - width) // 2
    return frames[:, top : top + height, left : left + width]
