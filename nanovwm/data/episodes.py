"""The Episode record, and the rules that convert every episode format to it.

A reader in layouts/ only finds the arrays in a file. What the formats have in common is here: choosing a camera,
converting pixels to uint8 RGB, resizing, and aligning actions and rewards with frames.

An episode passes through three records: Entry (found, not yet read), Stored (as its file has it) and Episode.

Shapes: T frames, H height, W width, A action size.
"""

import hashlib
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from ..messages import InputError, SetupError

MAX_BYTES = 8 << 30  # of one array, and of an episode's frames
MAX_SIDE = 8192
MAX_FRAMES = 1_000_000
RESIZE_BATCH = 16  # frames that are held as floats at a time
ACTION_KEYS = ("action", "actions", "act", "acts")
REWARD_KEYS = ("reward", "rewards", "rew", "next.reward")
# Arrays with such names are images, but are used as the camera only when asked for or when there is no other.
NO_CAMERA = re.compile(r"depth|segment|(^|[_.])seg($|[_.])|mask|^next|goal", re.IGNORECASE)
Alignment = Literal["leads_from", "led_to"]  # whether row t of the actions leads from frame t, or led to it


@dataclass(frozen=True)
class Episode:
    """A video with its actions and rewards. Row t of each belongs to the step from frame t to frame t + 1."""

    frames: np.ndarray  # uint8 [T, H, W, 3]
    actions: np.ndarray | None = None  # float32 [T - 1, A], or int64 [T - 1, 1] if discrete
    rewards: np.ndarray | None = None  # float32 [T - 1]


class Reading(NamedTuple):
    """The user's options for reading a data set. An option that is None is inferred from the file."""

    camera: str | None = None
    alignment: Alignment | None = None
    upside_down: bool = False
    center_crop: bool = False
    discrete: bool | None = None


class Stored(NamedTuple):
    """An episode's arrays as its file has them, before any conversion."""

    frames: Iterable[np.ndarray]  # in chunks [t, ...], so that a long video is resized as it is decoded
    actions: np.ndarray | None = None
    rewards: np.ndarray | None = None
    camera: str | None = None  # the camera that was chosen, if it has a name
    alignment: Alignment = "leads_from"
    action_names: str = ""  # the column names, joined by spaces, if the actions came from a table with a header


class Entry(NamedTuple):
    """An episode that has been found but not yet read. Call `open` to read it."""

    path: Path
    layout: str  # the name of its format
    files: tuple[Path, ...]  # every file that it is read from
    open: Callable[[], Stored]
    part: str = ""  # which episode it is, if `path` holds several
    held_out: bool | None = None  # set if the data set has its own validation split

    @property
    def name(self) -> str:
        return f"{self.path} {self.part}".rstrip()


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


def is_pictures(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Return whether an array of this shape and dtype looks like a sequence of images."""
    if dtype.kind not in "uif":
        return False
    if len(shape) == 3:  # grey [T, H, W]
        return min(shape[1:]) >= 8
    if len(shape) == 4:
        channels_last = shape[3] in (1, 3, 4)
        channels_first = shape[1] in (1, 4) or shape[1] in range(3, 49, 3)  # up to 16 stacked RGB frames
        return channels_last or channels_first
    return False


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


def as_rgb(array: np.ndarray) -> np.ndarray:
    """Convert images in any form that `is_pictures` accepts to uint8 [T, H, W, 3]."""
    if array.size == 0:
        raise InputError(f"its array of frames is empty: the shape is {list(array.shape)}")
    if array.ndim == 3:
        array = array[..., None]
    elif array.shape[3] not in (1, 3, 4):  # channels first
        array = array.transpose(0, 2, 3, 1)

    if array.shape[3] == 4:
        # Four channels are RGBA, or Atari's stack of four grey frames, which shifts by one channel at every step.
        is_frame_stack = len(array) > 1 and np.array_equal(array[1:, ..., :3], array[:-1, ..., 1:])
        array = array[..., 3:] if is_frame_stack else array[..., :3]
    array = array[..., -3:]  # in a stack of RGB frames, the newest is last

    array = _as_uint8(array)  # [T, H, W, 1 or 3]
    rgb = np.broadcast_to(array, (*array.shape[:3], 3))
    return np.ascontiguousarray(rgb)


def _as_uint8(pixels: np.ndarray) -> np.ndarray:
    """Convert values in 0..255, or floats in 0..1, to uint8. Any other range is refused."""
    if pixels.dtype == np.uint8:
        return pixels
    low = pixels.min()
    high = pixels.max()
    fits_a_byte = low >= 0 and high <= 255
    if pixels.dtype.kind == "f":
        if low >= -0.01 and high <= 1.01:
            scaled = pixels.astype(np.float32).clip(0, 1) * 255
            return np.rint(scaled).astype(np.uint8)
        # Floats that end a little above 1 might be standardised values or depths, so they must be whole numbers.
        if fits_a_byte and (high > 32 or np.array_equal(pixels, np.rint(pixels))):
            return np.rint(pixels).astype(np.uint8)
    elif fits_a_byte:
        return pixels.astype(np.uint8)
    raise InputError(f"its frames run from {low:g} to {high:g}. Save pixels in 0..255, or as floats in 0..1.")


def resize(frames: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize uint8 [T, H, W, 3] with antialiasing and without keeping the aspect ratio, as iVideoGPT does."""
    if frames.shape[1:3] == (height, width):
        return frames
    resized = []
    for start in range(0, len(frames), RESIZE_BATCH):
        floats = frames[start : start + RESIZE_BATCH].astype(np.float32)
        batch = torch.from_numpy(floats).movedim(3, 1)  # [t, 3, H, W]
        batch = F.interpolate(batch, (height, width), mode="bilinear", antialias=True)
        resized.append(batch.round().byte())
    return torch.cat(resized).movedim(1, 3).numpy()


def as_steps(rows: np.ndarray | None, what: str, frames: int, alignment: Alignment) -> np.ndarray | None:
    """Return actions or rewards as [frames - 1, columns], with one row per step. `what` names them in errors.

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


def standardise(stored: Stored, reading: Reading, sides: tuple[int, int] | None = None) -> tuple[Episode, str, str]:
    """Return the Episode, its fingerprint, and a description of how it was read.

    Frames are resized so that their height and width each lie in the range `sides`. The fingerprint hashes the first
    frame, the last frame and the actions before resizing, so it recognises the episode under any name or at any size.
    """
    frames, first_frame, last_frame = _read_frames(stored.frames, reading, sides)

    alignment = reading.alignment or stored.alignment
    actions = as_steps(stored.actions, "action", len(frames), alignment)
    rewards = as_steps(stored.rewards, "reward", len(frames), alignment)
    if rewards is not None:
        if rewards.shape[1] != 1:
            raise InputError(f"has {rewards.shape[1]} rewards a step. Save one.")
        rewards = rewards[:, 0].astype(np.float32)
    if actions is not None:
        actions = as_actions(actions, reading.discrete, replay_buffer=stored.alignment == "led_to")

    content = first_frame.tobytes() + last_frame.tobytes()
    if stored.actions is not None:
        content += stored.actions.tobytes()
    fingerprint = hashlib.sha256(content).hexdigest()[:12]

    height, width = last_frame.shape[:2]
    notes = []
    if stored.camera:
        notes.append(f"camera {stored.camera}")
    notes.append(f"{width}×{height}")
    if reading.upside_down:
        notes.append("turned over")
    if stored.actions is not None:
        if alignment == "led_to" and len(stored.actions) == len(frames):
            notes.append("action row t led to frame t")
        else:
            notes.append("action row t leads from frame t")
        if stored.action_names:
            notes.append(f"from the columns {stored.action_names}")
    return Episode(frames, actions, rewards), fingerprint, ", ".join(notes)


def _read_frames(
    chunks: Iterable[np.ndarray], reading: Reading, sides: tuple[int, int] | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the flipped, cropped and resized frames [T, H, W, 3], then the first and last frame as they were stored.

    The limits are checked after every chunk, so an oversized video is refused before it fills the memory.
    """
    limits = f"{MAX_SIDE} pixels a side, {MAX_FRAMES:,} frames or {MAX_BYTES >> 30} GiB"
    too_large = f"its frames are over the limit of {limits}. Shrink or split the episode."
    converted: list[np.ndarray] = []
    count = 0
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

        if reading.upside_down:
            chunk = chunk[:, ::-1]
        if reading.center_crop:
            side = min(H, W)
            top = (H - side) // 2
            left = (W - side) // 2
            chunk = chunk[:, top : top + side, left : left + side]
        if sides is not None:
            height, width = np.clip(chunk.shape[1:3], *sides).tolist()
            chunk = resize(chunk, height, width)

        converted.append(chunk)
        count += len(chunk)
        if count > MAX_FRAMES or count * chunk[0].nbytes > MAX_BYTES:
            raise InputError(too_large)
    if not converted:
        raise InputError("has no frames")
    return np.concatenate(converted), first_frame, last_frame
