"""Sources: episodes that can be read a clip at a time, and the disk cache of decoded episodes behind them.

Each episode is decoded once into a cache file, which is then memory-mapped. The file has five parts:

    one line of JSON    the Source's fields, and the shapes of the arrays
    steps               float32 [T - 1, columns]: the action, then the reward if there is one
    states              float32 [T, S], or nothing
    terminated          bool [T - 1], or nothing
    frames              uint8 [T, H, W, 3], already resized

Its name is a hash of the reading options and of the original files' paths, sizes and mtimes, so an edited episode gets
a new cache file. It is written atomically, so any number of ranks and runs can share the folder. cache_folder.py
deletes the files that are out of date.
"""

import hashlib
import json
import math
import mmap
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ... import ranks
from ...data import pushing
from ...data.episodes import Entry, Episode, Reading, Sides, convert, evenly
from ...data.find import blaming
from ...data.frame_arrays import Size, side_or_pair
from ...formats.weights import replacing
from ...messages import InputError, SetupError, progress
from .cache_folder import MAX_HEADER_BYTES, change_times, checksum, hold, version_of

VERSION = 3  # of the cache's file format; it is part of the cache key
HEADER_ALIGNMENT = 64  # the line of JSON is padded to a multiple of this, so that the floats after it are aligned
MAX_ORIGINALS = 8  # how many of an episode's files its header names
ARRAYS = {"steps": np.float32, "states": np.float32, "terminated": np.bool_, "frames": np.uint8}  # in the file's order
MAX_GENERATED = 200_000  # pushing episodes, and frames in one of them


class Source(NamedTuple):
    """One episode, wherever it is kept. Each function reads a slice of its time axis."""

    name: str
    frames: Callable[[slice], np.ndarray]  # uint8 [t, H, W, 3]
    steps: Callable[[slice], np.ndarray]  # float32 [t, A], with one more column for the reward if there is one
    length: int  # in frames
    action_size: int  # A, or 0 without actions
    choices: int  # its largest action + 1 if its actions are discrete, or else 0
    has_rewards: bool
    digest: str  # a hash of its frames and steps, for the token cache's key
    fingerprint: str = ""  # see `Converted`; a generated episode has none
    about: str = ""  # how it was read, for the summary that a run prints
    action_names: str = ""
    terminated: Callable[[slice], np.ndarray] | None = None  # bool [t], by step
    states: Callable[[slice], np.ndarray] | None = None  # float32 [t, S], by frame
    instruction: str | None = None
    content_hash: str = ""  # identifies the original episode under any name and at any size
    notes: tuple[str, ...] = ()  # for the summary
    shared_hashes: tuple[str, ...] = ()  # an episode that has any of the same is a copy or a view of this one
    camera: str | None = None  # the file's name for its first camera
    state_columns: str = ""


def describe(episode: Episode) -> tuple[np.ndarray, dict[str, Any]]:
    """Return an episode's steps [T - 1, columns], and the fields of its Source that follow from its arrays."""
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

    digest = hashlib.sha256(f"{episode.frames.shape} {steps.shape}".encode())
    digest.update(steps.tobytes())
    digest.update(np.ascontiguousarray(episode.frames).data)
    fields = {
        "length": length,
        "action_size": action_size,
        "choices": choices,
        "has_rewards": episode.rewards is not None,
        "digest": digest.hexdigest()[:24],
        "instruction": episode.instruction,
    }
    return steps, fields


def _arrays_of(episode: Episode, steps: np.ndarray) -> dict[str, np.ndarray]:
    """Return those of `ARRAYS` that the episode has, in that order."""
    arrays = {"steps": steps, "states": episode.states, "terminated": episode.terminated, "frames": episode.frames}
    return {key: array for key, array in arrays.items() if array is not None}


def in_memory(name: str, episode: Episode) -> Source:
    """Return a Source that reads from the arrays of `episode`, with no cache file."""
    steps, fields = describe(episode)
    for key, array in _arrays_of(episode, steps).items():
        fields[key] = array.__getitem__
    return Source(name, **fields)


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
        digest = hashlib.sha256()
        for array in trajectory:
            digest.update(array.tobytes())
        digest.update(str(side_or_pair(size)).encode())
        source = Source(
            name=f"pushing episode {number}",
            frames=partial(trajectory.frames, size),
            steps=trajectory.steps.__getitem__,
            length=frames,
            action_size=2,
            choices=0,
            has_rewards=True,
            digest=digest.hexdigest()[:24],
            about="generated",
        )
        sources.append(source)
    return sources


def read_mapped(path: str, offset: int, dtype: type, shape: tuple[int, ...], rows: slice) -> np.ndarray:
    """Return some rows of the array that starts `offset` bytes into a file.

    The file is mapped again for every read, because a process may hold only about 65,000 memory maps at once.
    """
    with open(path, "rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    array: np.ndarray = np.frombuffer(pages, dtype, count=math.prod(shape), offset=offset)
    return array.reshape(shape)[rows]


def read_cached(name: str, path: Path, files: Sequence[Path] | None = None) -> Source | None:
    """Return the Source in a cache file, or None if it is missing, damaged, or not made from these original `files`."""
    try:
        with path.open("rb") as file:
            header = file.readline(MAX_HEADER_BYTES)
        fields = json.loads(header)
        origin = fields.pop("origin")
        if files is not None and not _is_made_from(files, origin, path, header):
            return None

        file_name = str(path)
        offset = len(header)
        for key, dtype in ARRAYS.items():
            if key in fields:
                shape = tuple(fields[key])
                fields[key] = partial(read_mapped, file_name, offset, dtype, shape)
                offset += math.prod(shape) * np.dtype(dtype).itemsize
        if path.stat().st_size != offset:
            return None

        fields["about"] = sys.intern(fields["about"])  # a data set may have millions of episodes that share these
        fields["notes"] = tuple(sys.intern(text) for text in fields.get("notes", ()))
        fields["shared_hashes"] = tuple(fields["shared_hashes"])
        return Source(name, **fields)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _is_made_from(files: Sequence[Path], origin: dict[str, Any], path: Path, header: bytes) -> bool:
    """Return whether the files still hold what was decoded. Their bytes are read only if a ctime has changed."""
    times = change_times(files)
    if times == origin["change_times"]:
        return True
    if checksum(files) != origin["checksum"]:
        return False
    with suppress(OSError), path.open("r+b") as file:  # record the new times, unless the cache is read-only
        if file.read(len(header)) == header:  # no other process has replaced the file
            file.seek(header.index(origin["change_times"].encode()))
            file.write(times.encode())
    return True


def _shared_hashes(episode: Episode, frames_hash: str) -> list[str]:
    """Return the hashes that find copies and views: a copy has the same frames, and a view the same actions."""
    actions = episode.actions
    # Different episodes may well have the same discrete actions, or the same one or two continuous ones.
    if actions is None or actions.dtype.kind != "f" or len(np.unique(actions, axis=0)) < 3:
        return [frames_hash]
    return [frames_hash, hashlib.sha256(actions.tobytes()).hexdigest()[:16]]


def _write_cached(entry: Entry, reading: Reading, sides: Sides, path: Path) -> None:
    """Decode an episode into the cache file `path`."""
    with blaming(entry.name):
        origin = {
            "change_times": change_times(entry.files),
            "checksum": checksum(entry.files),
            "files": [version_of(entry.files[index]) for index in evenly(len(entry.files), MAX_ORIGINALS)],
        }
        stored = entry.open()
        converted = convert(stored, reading, sides)
    steps, fields = describe(converted.episode)
    arrays = _arrays_of(converted.episode, steps)
    fields["origin"] = origin
    fields["shared_hashes"] = _shared_hashes(converted.episode, converted.frames_hash)
    fields["fingerprint"] = converted.fingerprint
    fields["content_hash"] = converted.content_hash
    fields["about"] = f"{entry.layout}, {converted.about}"
    fields["notes"] = converted.notes
    fields["action_names"] = stored.action_names
    fields["camera"] = stored.camera
    fields["state_columns"] = stored.state_columns
    for key, array in arrays.items():
        fields[key] = array.shape

    line = json.dumps(fields)
    header_bytes = (len(line) // HEADER_ALIGNMENT + 1) * HEADER_ALIGNMENT
    header = line.ljust(header_bytes - 1) + "\n"
    try:
        with replacing(path) as temporary, temporary.open("wb") as file:
            file.write(header.encode())
            for array in arrays.values():
                file.write(np.ascontiguousarray(array).data)
    except OSError as error:
        advice = "Set data.cache or --cache to a folder that can be written to"
        raise SetupError(f"{entry.name} is not in the cache, and can't be added ({error}). {advice}.") from error


def _cache_path(entry: Entry, reading: Reading, sides: Sides, folder: Path) -> Path:
    with blaming(entry.name):
        versions = [tuple(version_of(file)) for file in entry.files]
    identity = (VERSION, versions, entry.part, tuple(reading), tuple(side_or_pair(size) for size in sides))
    key = hashlib.sha256(repr(identity).encode()).hexdigest()
    return folder / "episodes" / key[:2] / key[2:26]


def find_cached(entry: Entry, reading: Reading, sides: Sides, folder: Path) -> Source | None:
    """Return an episode's Source if it is in the cache `folder`."""
    source = read_cached(entry.name, _cache_path(entry, reading, sides, folder), entry.files)
    if source is not None or reading.discrete is None:
        return source
    # Training infers whether actions are discrete, and its model then states it. If they agree, so do the arrays.
    inferred = find_cached(entry, reading._replace(discrete=None), sides, folder)
    if inferred is not None and (inferred.action_size == 0 or bool(inferred.choices) == reading.discrete):
        return inferred
    return None


def load_source(entry: Entry, reading: Reading, sides: Sides, folder: Path) -> Source:
    """Return an episode's Source, first decoding it into the cache `folder` if it is not there yet."""
    source = find_cached(entry, reading, sides, folder)
    if source is None:
        path = _cache_path(entry, reading, sides, folder)
        _write_cached(entry, reading, sides, path)
        source = read_cached(entry.name, path)
    assert source is not None
    return source


def load_sources(
    jobs: Sequence[tuple[Entry, Sides]], reading: Reading, folder: Path, shared: bool = True
) -> list[Source | str]:
    """Return a Source for each job, or an error message if its episode can't be read.

    If `shared`, the ranks divide the decoding among them, so every rank must call this.
    """

    def load(entry: Entry, sides: Sides) -> Source | str:
        try:
            return load_source(entry, reading, sides, folder)
        except SetupError:  # skipping the episode would be wrong: the user must set an option or install a package
            raise
        except InputError as error:
            return str(error)

    if shared:
        hold(folder)
    if shared and ranks.world_size() > 1:
        # An error here would leave the other ranks waiting. It comes up again below, where every rank meets it.
        with suppress(SetupError, OSError):
            for entry, sides in progress(_jobs_of_this_rank(jobs), "decoding", "episode"):
                load(entry, sides)
        ranks.all_gather(None)  # a barrier
    return [load(entry, sides) for entry, sides in progress(jobs, "reading", "episode")]


def _jobs_of_this_rank(jobs: Sequence[tuple[Entry, Sides]]) -> list[tuple[Entry, Sides]]:
    """Return this rank's part of the jobs. Episodes that share a file go to one rank, so that it is decoded once."""
    own_jobs: list[tuple[Entry, Sides]] = []
    by_first_file = groupby(jobs, key=lambda job: job[0].files[:1])
    for number, (_, group) in enumerate(by_first_file):
        if number % ranks.world_size() == ranks.rank():
            own_jobs.extend(group)
    return own_jobs
