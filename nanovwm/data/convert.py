"""Convert an episode's stored arrays to an Episode, by rules that are the same for every format.

Frames are flipped, cropped and resized, and actions, rewards and end flags are aligned with them.

Shapes: T frames, H height, W width, A action size, S state size.
"""

import hashlib
import itertools
from typing import Any, NamedTuple

import numpy as np

from ..messages import InputError
from ..models.spaces import middle_part
from .episodes import (
    MAX_BYTES,
    MAX_COLUMNS,
    MAX_FRAMES,
    MAX_INSTRUCTION,
    MAX_SIDE,
    NON_FINITE_STATES,
    Alignment,
    Episode,
    Reading,
    Sides,
    Stored,
)
from .frame_arrays import are_symbols, as_rgb, height_and_width, resize
from .identity import Identity, StoredView, identify
from .old_rules import as_it_was_read, as_rgb_by_shape


class Converted(NamedTuple):
    """An Episode, and what was learned in reading it."""

    episode: Episode
    stored: Stored
    stored_size: tuple[int, int]  # the first camera's height and width in the file
    identity: Identity
    about: str  # how it was read
    notes: tuple[str, ...]


def convert(stored: Stored, reading: Reading, sides: Sides | None = None, most: int | None = None) -> Converted:
    """Convert stored arrays to an Episode. Each camera's frames are resized to a height and a width within `sides`.

    With `most`, the episode is cut after that many frames, and no more are decoded. Its identity is then the cut one's.
    """
    if reading.old_rules:
        stored = as_it_was_read(stored)
    if stored.flaw:
        raise InputError(stored.flaw)
    if stored.upside_down:
        reading = reading._replace(upside_down=True)
    frames, views = _read_views(stored, reading, sides, most)
    T = len(frames)
    if most == T:
        arrays: dict[str, Any] = {key: getattr(stored, key) for key in ("actions", "rewards", "terminated", "states")}
        stored = stored._replace(**{key: rows[:T] for key, rows in arrays.items() if rows is not None})
    notes = list(stored.notes)

    alignment = reading.alignment or stored.alignment
    actions = _as_steps(stored.actions, "action", T, alignment)
    if actions is not None:
        replay_buffer = stored.one_hot or stored.alignment == "led_to"
        actions = _as_actions(actions, reading.discrete, replay_buffer)
    rewards = _as_column(stored.rewards, "reward", T, stored.reward_alignment or alignment, np.float32)
    terminated = _as_column(stored.terminated, "end flag", T, stored.terminated_alignment or alignment, np.bool_)
    if stored.keeps_last_row and alignment == "leads_from" and T > 1 and _move_last_row(stored, rewards, terminated):
        notes.append("no frame follows the last row, so its reward or ending is given to the step before")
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

    stored_size = views[0].first.shape[:2]
    about = _describe_reading(stored, reading, T, stored_size)
    return Converted(episode, stored, stored_size, identify(stored, views, actions), about, tuple(notes))


def _move_last_row(stored: Stored, rewards: np.ndarray | None, terminated: np.ndarray | None) -> bool:
    """Add the outcome of a last row that leads to no frame to the last step, in place. Return whether it had one.

    That row often has a demonstration's only reward and its ending. They then come with the last frame that was seen,
    and no frame is made up. A reward that merely goes on from the step before is dropped, so as not to count twice.
    """

    def last_row(rows: np.ndarray | None, steps: np.ndarray) -> float:
        assert rows is not None
        return float(np.nan_to_num(rows[-1].item(), posinf=0, neginf=0)) if len(rows) > len(steps) else 0.0

    ends = False
    if terminated is not None and not terminated[-1] and last_row(stored.terminated, terminated):
        ends = terminated[-1] = True
    if rewards is not None and last_row(stored.rewards, rewards) and (ends or rewards[-1] == 0):
        rewards[-1] += last_row(stored.rewards, rewards)
        return True
    return ends


def _check_columns(rows: np.ndarray, what: str) -> None:
    if rows.ndim == 2 and rows.shape[1] > MAX_COLUMNS:
        raise InputError(f"{what} has {rows.shape[1]:,} numbers, which is over the limit of {MAX_COLUMNS:,}")


def _as_steps(rows: np.ndarray | None, what: str, frames: int, alignment: Alignment) -> np.ndarray | None:
    """Return actions, rewards or flags as [frames - 1, columns], with one row per step. `what` names them in errors.

    A file with one row per frame has a row too many. That is the first if rows led to their frames, or else the last.
    """
    if rows is None:
        return None
    if rows.ndim not in (1, 2) or len(rows) not in (frames, frames - 1) or 0 in rows.shape[1:]:
        raise InputError(
            f"{what} has shape {list(rows.shape)}, but {frames} frames need {frames} or {frames - 1} rows."
        )
    _check_columns(rows, what)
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


def _as_actions(rows: np.ndarray, discrete: bool | None, replay_buffer: bool) -> np.ndarray:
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


def _as_column(rows: np.ndarray | None, what: str, frames: int, alignment: Alignment, dtype: type) -> np.ndarray | None:
    """Return rewards or flags as [frames - 1]."""
    rows = _as_steps(rows, what, frames, alignment)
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
    _check_columns(rows, "the state")
    with np.errstate(over="ignore", invalid="ignore"):  # a value that is too large for float32 becomes infinite
        return rows.reshape(frames, -1).astype(np.float32)


def _describe_reading(stored: Stored, reading: Reading, frames: int, stored_size: tuple[int, int]) -> str:
    """Return the camera, the stored size, the alignments and the columns that were used, as one line."""
    words = {"leads_from": "row t leads from frame t", "led_to": "row t led to frame t"}
    alignment = reading.alignment or stored.alignment
    height, width = stored_size
    parts = []
    if stored.camera:
        parts.append("camera " + " above ".join(str(view.camera) for view in (stored, *stored.other_views)))
    parts.append(f"{width}×{height}")
    if reading.upside_down:
        parts.append("turned over")
    if reading.old_rules:
        parts.append("by an earlier release's rules")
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


def _read_views(
    stored: Stored, reading: Reading, sides: Sides | None, most: int | None
) -> tuple[np.ndarray, list[StoredView]]:
    """Return the frames [T, H, W, 3], with each other camera's below the first one's and at its size, and the views."""
    top, top_view = _read_frames(stored, reading, sides, most)
    if not stored.other_views:
        return top, [top_view]
    T, H, W, _ = top.shape
    if top.nbytes * (1 + len(stored.other_views)) > MAX_BYTES:
        raise InputError(f"its cameras' frames are over the limit of {MAX_BYTES >> 30} GiB. Shrink or split it.")
    stacked = [top]
    views = [top_view]
    for other in stored.other_views:
        frames, view = _read_frames(other, reading, sides=((H, W), (H, W)), most=most)
        if len(frames) != T:
            raise InputError(
                f"its views differ in length: {stored.camera} has {T} frames, and {other.camera} has {len(frames)}."
                " Cut them to the same steps."
            )
        stacked.append(frames)
        views.append(view)
    return np.concatenate(stacked, axis=1), views


def _read_frames(
    stored: Stored, reading: Reading, sides: Sides | None, most: int | None
) -> tuple[np.ndarray, StoredView]:
    """Return one camera's flipped, cropped and resized frames [T, H, W, 3], and its view as it was stored.

    The limits are checked after every chunk, so an oversized video is refused before it fills the memory.
    """
    limits = f"{MAX_SIDE} pixels a side, {MAX_FRAMES:,} frames or {MAX_BYTES >> 30} GiB"
    too_large = f"its frames are over the limit of {limits}. Shrink or split the episode."
    converted: list[np.ndarray] = []
    count = 0
    digest = hashlib.sha256()
    final_frames = [] if stored.final_frame is None else [stored.final_frame]
    for array in itertools.chain(stored.frames, final_frames):
        chunk = as_rgb_by_shape(array) if reading.old_rules else _as_pictures(array)
        if most is not None:
            chunk = chunk[: most - count]
        if not converted:
            first_frame = chunk[0].copy()  # a view would keep the whole full-size chunk in memory
        H, W = chunk.shape[1:3]
        if chunk.shape[1:] != first_frame.shape:
            raise InputError(
                f"frame {count} is {W}×{H}, but the first is {first_frame.shape[1]}×{first_frame.shape[0]}"
            )
        if max(H, W) > MAX_SIDE:
            raise InputError(too_large)
        if array is not stored.final_frame:  # saved hashes were made without it
            digest.update(chunk.data)
            last_frame = chunk[-1]

        if reading.upside_down:
            chunk = chunk[:, ::-1]
        if reading.center_crop:
            rows, columns = middle_part(chunk.shape[1], chunk.shape[2], height_and_width(sides[0] if sides else 1))
            chunk = chunk[:, rows, columns]
        if sides is not None:
            height, width = np.clip(chunk.shape[1:3], *sides).tolist()
            chunk = resize(chunk, height, width)

        converted.append(chunk)
        count += len(chunk)
        if count > MAX_FRAMES or count * chunk[0].nbytes > MAX_BYTES:
            raise InputError(too_large)
        if count == most:
            break
    if not converted:
        raise InputError("has no frames")
    return np.concatenate(converted), StoredView(first_frame, last_frame, digest.hexdigest()[:16])


def _as_pictures(array: np.ndarray) -> np.ndarray:
    """Return uint8 [T, H, W, 3]. Refuse an array that only has the shape of frames."""
    if array.ndim == 5 and (len(array) < 2 or not np.array_equal(array[1:, :-1], array[:-1, 1:])):
        shape = list(array.shape)
        raise InputError(f"its frames {shape} are no frame stack. Save each episode and camera as [T, H, W, 3].")
    frames = as_rgb(array)
    if are_symbols(frames):
        raise InputError("its frames are MiniGrid's symbols, not pictures. Record them with its RGBImgObsWrapper.")
    return frames
