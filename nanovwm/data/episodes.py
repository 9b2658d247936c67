"""An episode, and the rules that bring it to one form from however it was stored.

A file in layouts/ only finds the arrays. Everything that they have in common is here: which camera, what the
pixels mean, and which action belongs to which step.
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
MAX_SIDE, MAX_FRAMES = 8192, 1_000_000
ACTION_KEYS, REWARD_KEYS = ("action", "actions", "act", "acts"), ("reward", "rewards", "rew", "next.reward")
NO_CAMERA = re.compile(r"depth|segment|(^|[_.])seg($|[_.])|mask|^next|goal", re.IGNORECASE)
Alignment = Literal["leads_from", "led_to"]  # how row t of the actions stands to frame t


@dataclass(frozen=True)
class Episode:
    frames: np.ndarray  # uint8 [T, H, W, 3]
    actions: np.ndarray | None = None  # float32 [T - 1, A], or int64 [T - 1, 1] if discrete. Row t leads from frame t
    rewards: np.ndarray | None = None  # float32 [T - 1]


class Reading(NamedTuple):
    """What a user can say about a data set. None leaves it to the file."""

    camera: str | None = None
    alignment: Alignment | None = None
    upside_down: bool = False
    center_crop: bool = False
    discrete: bool | None = None


class Stored(NamedTuple):
    """An episode as its file has it."""

    frames: Iterable[np.ndarray]  # in pieces [t, ...], so that a long video is shrunk as it is decoded
    actions: np.ndarray | None = None
    rewards: np.ndarray | None = None
    camera: str | None = None
    alignment: Alignment = "leads_from"
    action_names: str = ""


class Entry(NamedTuple):
    """An episode that has been found, and not yet read."""

    path: Path
    layout: str
    files: tuple[Path, ...]  # all that it is read from
    open: Callable[[], Stored]
    part: str = ""  # which of the path's episodes
    held_out: bool | None = None  # if the data set says

    @property
    def name(self) -> str:
        return f"{self.path} {self.part}".rstrip()


def evenly(count: int, most: int) -> list[int]:
    """At most `most` of the indices below `count`, spread over all of them."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def find_key(keys: Iterable[str], names: Sequence[str]) -> str | None:
    found = [key for key in keys if key.lower() in names]
    if len(found) > 1:
        raise InputError(f"has both {found[0]} and {found[1]}. Keep one.")
    return found[0] if found else None


def is_pictures(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    grey = len(shape) == 3 and min(shape[1:]) >= 8
    colour = len(shape) == 4 and (shape[3] in (1, 3, 4) or shape[1] in (1, 4) or shape[1] in range(3, 49, 3))
    return dtype.kind in "uif" and (grey or colour)


def choose_camera(cameras: Sequence[str], asked: str | None) -> str:
    """`asked` may be in any letter case, and may leave out a prefix such as `observation.images.`."""
    if asked is None:
        found = [name for name in cameras if not NO_CAMERA.search(name)] or list(cameras)
    else:
        found = [name for name in cameras if f".{name.lower()}".endswith(f".{asked.lower()}")]
        found = [asked] if asked in cameras else found
    if len(found) > 1:
        raise SetupError(f"has several cameras: {', '.join(found)}. Choose one with --camera or data.camera.")
    if not found:
        raise InputError(f"has no camera {asked!r}. Choose from {', '.join(cameras)} with --camera or data.camera.")
    return found[0]


def check_array(key: str, shape: tuple[int, ...], dtype: np.dtype) -> None:
    """Before it is read."""
    if dtype.kind not in "buif":
        raise InputError(f"{key} holds {dtype} values. Save it as an array of numbers; pickles are never read.")
    if math.prod(shape) * dtype.itemsize > MAX_BYTES:
        raise InputError(f"{key} {list(shape)} is over the limit of {MAX_BYTES >> 30} GiB. Split the episode.")
    if is_pictures(shape, dtype) and (shape[0] > MAX_FRAMES or max(shape[1:]) > MAX_SIDE):
        raise InputError(f"{key} {list(shape)} is over the limit of {MAX_FRAMES:,} frames or {MAX_SIDE} pixels a side")


def as_rgb(array: np.ndarray) -> np.ndarray:
    """Pictures in any form that `is_pictures` takes, as uint8 [T, H, W, 3]."""
    if array.size == 0:
        raise InputError(f"its array of frames is empty: the shape is {list(array.shape)}")
    if array.ndim == 3:
        array = array[..., None]
    elif array.shape[3] not in (1, 3, 4):
        array = array.transpose(0, 2, 3, 1)
    if array.shape[3] == 4:  # RGBA, or Atari's four grey frames, each of which moves down a channel at every step
        stacked = len(array) > 1 and np.array_equal(array[1:, ..., :3], array[:-1, ..., 1:])
        array = array[..., 3:] if stacked else array[..., :3]
    array = array[..., -3:]  # of k stacked frames the newest is last
    if array.dtype != np.uint8:
        low, high, floats = array.min(), array.max(), array.dtype.kind == "f"
        # Floats that end a little above 1 might be standardised, or depths, so they count as bytes only if whole.
        if floats and low >= -0.01 and high <= 1.01:
            array = np.rint(array.astype(np.float32).clip(0, 1) * 255)
        elif low >= 0 and high <= 255 and (not floats or high > 32 or np.array_equal(array, np.rint(array))):
            array = np.rint(array) if floats else array
        else:
            raise InputError(f"its frames run from {low:g} to {high:g}. Save pixels in 0..255, or as floats in 0..1.")
    return np.ascontiguousarray(np.broadcast_to(array.astype(np.uint8, copy=False), (*array.shape[:3], 3)))


def resize(frames: np.ndarray, height: int, width: int) -> np.ndarray:
    """Squash uint8 [T, H, W, 3] with antialiasing, as iVideoGPT does."""
    if frames.shape[1:3] == (height, width):
        return frames
    parts = (torch.from_numpy(frames[t : t + 16].astype(np.float32)) for t in range(0, len(frames), 16))
    small = [F.interpolate(part.movedim(3, 1), (height, width), mode="bilinear", antialias=True) for part in parts]
    return torch.cat([part.round().byte() for part in small]).movedim(1, 3).numpy()


def as_steps(rows: np.ndarray | None, what: str, frames: int, alignment: Alignment) -> np.ndarray | None:
    """[frames - 1, columns]: one row a step. Of `frames` rows, one belongs to no step."""
    if rows is None:
        return None
    if rows.ndim not in (1, 2) or len(rows) not in (frames, frames - 1) or 0 in rows.shape[1:]:
        raise InputError(
            f"{what} has shape {list(rows.shape)}, but {frames} frames need {frames} or {frames - 1} rows."
        )
    first = int(alignment == "led_to" and len(rows) == frames)
    rows = (rows[:, None] if rows.ndim == 1 else rows)[first : first + frames - 1]
    with np.errstate(over="ignore", invalid="ignore"):  # too large for float32 becomes infinite
        if len(bad := np.flatnonzero(~np.isfinite(rows.astype(np.float32)).all(1))):
            raise InputError(f"{what} is NaN, infinite or missing in row {bad[0] + first}. Mend the row.")
    return rows


def as_actions(rows: np.ndarray, discrete: bool | None, replay_buffer: bool) -> np.ndarray:
    """One column of integers from 0 is a discrete action. So are one-hot rows, where Dreamer would write them."""
    one_hot = rows.shape[1] > 1 and len(rows) > 0 and np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all()
    if one_hot and (replay_buffer if discrete is None else discrete):
        return rows.argmax(1)[:, None]
    choices = rows.shape[1] == 1 and (rows >= 0).all() and (rows % 1 == 0).all()
    if discrete and not choices:
        raise InputError("its actions are to be discrete, but are neither one-hot nor one column of integers from 0")
    return rows.astype(np.int64 if (choices and rows.dtype.kind != "f" if discrete is None else discrete) else "f4")


def standardise(stored: Stored, reading: Reading, sides: tuple[int, int] | None = None) -> tuple[Episode, str, str]:
    """The episode, a fingerprint that recognises it under any name or size, and words on how it was read.

    Its height and width are each brought between `sides`.
    """
    pieces: list[np.ndarray] = []
    first: np.ndarray = np.zeros(0)
    count = 0
    for piece in map(as_rgb, stored.frames):
        first, last, (H, W) = first if pieces else piece[0].copy(), piece[-1], piece.shape[1:3]
        if last.shape != first.shape:
            raise InputError(f"frame {count} is {W}×{H}, but the first is {first.shape[1]}×{first.shape[0]}")
        piece = piece[:, ::-1] if reading.upside_down else piece
        if reading.center_crop:
            top, left = (H - min(H, W)) // 2, (W - min(H, W)) // 2
            piece = piece[:, top : top + min(H, W), left : left + min(H, W)]
        if max(H, W) <= MAX_SIDE:
            pieces.append(resize(piece, *np.clip(piece.shape[1:3], *sides).tolist()) if sides else piece)
        if max(H, W) > MAX_SIDE or (count := count + len(piece)) > min(MAX_FRAMES, MAX_BYTES // pieces[0][0].size):
            limits = f"{MAX_SIDE} pixels a side, {MAX_FRAMES:,} frames or {MAX_BYTES >> 30} GiB"
            raise InputError(f"its frames are over the limit of {limits}. Shrink or split the episode.")
    if not pieces:
        raise InputError("has no frames")

    alignment = reading.alignment or stored.alignment
    actions = as_steps(stored.actions, "action", count, alignment)
    rewards = as_steps(stored.rewards, "reward", count, alignment)
    if rewards is not None and rewards.shape[1] != 1:
        raise InputError(f"has {rewards.shape[1]} rewards a step. Save one.")
    episode = Episode(
        np.concatenate(pieces),
        None if actions is None else as_actions(actions, reading.discrete, stored.alignment == "led_to"),
        None if rewards is None else rewards[:, 0].astype(np.float32),
    )
    moves = np.zeros(0) if stored.actions is None else stored.actions
    fingerprint = hashlib.sha256(first.tobytes() + last.tobytes() + moves.tobytes()).hexdigest()[:12]
    words = [f"camera {stored.camera}"] * bool(stored.camera) + [f"{W}×{H}"] + ["turned over"] * reading.upside_down
    if actions is not None:
        led_to = alignment == "led_to" and len(moves) == count
        words.append(f"action row t {'led to' if led_to else 'leads from'} frame t")
        words += [f"from the columns {stored.action_names}"] * bool(stored.action_names)
    return episode, fingerprint, ", ".join(words)
