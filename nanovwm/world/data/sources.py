"""Sources: episodes that can be read a clip at a time, from memory, from the pushing world or from the cache."""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from ...data import pushing
from ...data.episodes import Entry, Episode, Reading, Sides
from ...data.find import read_entry
from ...data.frame_arrays import Size, side_or_pair
from ...data.identity import Identity, hash_of
from ...messages import InputError

MAX_GENERATED = 200_000  # pushing episodes, and frames in one of them


class Source(NamedTuple):
    """One episode, wherever it is kept. Each function reads a slice of its time axis."""

    name: str
    frames: Callable[[slice], np.ndarray]  # uint8 [t, H, W, 3]
    steps: Callable[[slice], np.ndarray]  # float32 [t, A], with one more column for the reward if there is one
    length: int  # in frames
    action_size: int  # A, or 0 without actions
    choices: int  # of discrete actions: as many as its file says, or else its largest + 1. 0 if they are continuous
    has_rewards: bool
    cache_key: str  # a hash of the frames and steps that it gives, for the token cache
    identity: Identity = Identity()
    about: str = ""  # how it was read, for the summary that a run prints
    action_names: str = ""
    terminated: Callable[[slice], np.ndarray] | None = None  # bool [t], by step
    states: Callable[[slice], np.ndarray] | None = None  # float32 [t, S], by frame
    instruction: str | None = None
    notes: tuple[str, ...] = ()  # for the summary
    camera: str | None = None  # the file's name for its first camera
    state_columns: str = ""
    padding: int = 0  # how many of its last frames `absorbing` has added
    unnamed_order: Sequence[int] = ()  # as in `Stored`
    frame_hashes: Callable[[slice], np.ndarray] | None = None  # uint32 [t], to find the frames that repeat
    stored_pixels: int = 0  # in all of its frames, before they were resized
    collected_size: Sequence[int] = ()  # as in `DatasetInfo`


def read_source(entry: Entry, reading: Reading, sides: Sides, most: int | None = None) -> Source:
    """Decode an episode into memory, or at `most` so many of its first frames."""
    converted = read_entry(entry, reading, sides, most)
    source = in_memory(entry.name, converted.episode)
    return source._replace(
        choices=source.choices and max(source.choices, converted.stored.choices),
        identity=converted.identity,
        about=f"{entry.layout}, {converted.about}",
        notes=converted.notes,
        action_names=converted.stored.action_names,
        camera=converted.stored.camera,
        state_columns=converted.stored.state_columns,
        unnamed_order=converted.stored.unnamed_order,
        stored_pixels=len(converted.episode.frames) * math.prod(converted.stored_size),
        collected_size=converted.stored_size if converted.stored.collected else (),
    )


def in_memory(name: str, episode: Episode) -> Source:
    """Return a Source that reads from the arrays of `episode`."""
    length = len(episode.frames)
    columns = [np.zeros((length - 1, 0))]  # an episode without actions or rewards still has T - 1 empty rows
    action_size = 0
    choices = 0
    if episode.actions is not None:
        columns.append(episode.actions)
        action_size = episode.actions.shape[1]
        if episode.actions.dtype.kind == "i":
            choices = int(episode.actions.max(initial=0)) + 1
    if episode.rewards is not None:
        columns.append(episode.rewards)
    steps = np.column_stack(columns).astype(np.float32)
    return Source(
        name=name,
        frames=episode.frames.__getitem__,
        steps=steps.__getitem__,
        length=length,
        action_size=action_size,
        choices=choices,
        has_rewards=episode.rewards is not None,
        cache_key=hash_of(f"{episode.frames.shape} {steps.shape}", steps, episode.frames),
        terminated=None if episode.terminated is None else episode.terminated.__getitem__,
        states=None if episode.states is None else episode.states.__getitem__,
        instruction=episode.instruction,
        frame_hashes=partial(_hashes_of, episode.frames.__getitem__),
    )


def _hashes_of(read_frames: Callable[[slice], np.ndarray], rows: slice) -> np.ndarray:
    return np.array([zlib.crc32(np.ascontiguousarray(frame).data) for frame in read_frames(rows)], np.uint32)


def pushing_sources(
    count: int, frames: int, size: Size, held_out: bool, first: int = 0, players: float = 0.0
) -> list[Source]:
    """Return `count` episodes of the pushing world. Only positions are kept; frames are rendered when they are read."""
    if max(count, frames) > MAX_GENERATED or count * frames > 100 * MAX_GENERATED:
        limits = f"{MAX_GENERATED:,} of either, and {100 * MAX_GENERATED:,} frames in all"
        raise InputError(f"{count:,} pushing episodes of {frames:,} frames are over the limit of {limits}")
    sources = []
    trajectories = pushing.trajectories(count, frames, held_out, first, players)
    for number, trajectory in enumerate(trajectories, start=first):
        source = Source(
            name=f"pushing episode {number}",
            frames=partial(trajectory.frames, size),
            steps=trajectory.steps.__getitem__,
            length=frames,
            action_size=2,
            choices=0,
            has_rewards=True,
            cache_key=hash_of(*trajectory, side_or_pair(size)),
            about="generated",
            frame_hashes=partial(_hashes_of, partial(trajectory.frames, size)),
        )
        sources.append(source)
    return sources


def absorbing(source: Source, extra: int) -> Source:
    """Return `source` with `extra` more steps after its ending, or as it is if its last step didn't terminate.

    Among whole clips an ending would only ever be a clip's last step, and the termination head would learn that nothing
    ends earlier in a window. An episode that ended sooner than a clip would not be trained on at all. So it is
    continued as an absorbing state: its last frame and state repeat, with no reward.
    """
    steps = source.length - 1
    if source.terminated is None or not steps or not source.terminated(slice(steps - 1, steps))[0]:
        return source
    return source._replace(
        frames=partial(_repeating_last, source.frames, source.length, extra),
        steps=partial(_steps_with_idle_ones, source, extra),
        terminated=partial(_repeating_last, source.terminated, steps, extra),
        states=source.states and partial(_repeating_last, source.states, source.length, extra),
        frame_hashes=source.frame_hashes and partial(_repeating_last, source.frame_hashes, source.length, extra),
        length=source.length + extra,
        padding=extra,
        cache_key=f"{source.cache_key}+{extra}",
    )


def _repeating_last(read: Callable[[slice], np.ndarray], length: int, extra: int, rows: slice) -> np.ndarray:
    """Read `rows` of an array of `length` rows, as if its last row were there `extra` more times."""
    wanted = np.arange(*rows.indices(length + extra)).clip(max=length - 1)
    if not len(wanted):
        return read(slice(0))
    return read(slice(wanted[0], wanted[-1] + 1))[wanted - wanted[0]]


def _steps_with_idle_ones(source: Source, extra: int, rows: slice) -> np.ndarray:
    """The added steps reuse the episode's own actions. At a stride, zeros would give the ending away."""
    count = source.length - 1
    wanted = np.arange(*rows.indices(count + extra))
    steps = source.steps(slice(None))[wanted % count]
    steps[wanted >= count, source.action_size :] = 0  # the reward, if there is one
    return steps
