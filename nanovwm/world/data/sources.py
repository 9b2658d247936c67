"""Episodes that can be read a clip at a time. Each is decoded once, into a file that is then memory-mapped.

A cache file is a line of JSON, the steps as float32, and the frames at the model's size. Its name is a hash of how
it was read, and of its sources' paths, sizes and times, so an edited episode gets a new one. It is renamed into
place whole, so any number of ranks and runs can share the folder.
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
from ...data.episodes import Entry, Episode, Reading, standardise
from ...data.find import blaming
from ...formats.weights import replacing
from ...messages import InputError, SetupError, progress

VERSION, MAX_GENERATED = 1, 200_000
Sides = tuple[int, int]  # the least and the most pixels a side


class Source(NamedTuple):
    name: str
    frames: Callable[[slice], np.ndarray]  # uint8 [t, H, W, 3]
    steps: Callable[[slice], np.ndarray]  # float32 [t, A], with one more column for the reward if there is one
    length: int  # in frames
    action_size: int
    choices: int  # its largest action + 1, if its actions are discrete
    has_rewards: bool
    digest: str  # of all that it holds
    fingerprint: str = ""  # of the episode in its file; a generated one has none
    about: str = ""  # how it was read
    action_names: str = ""


def describe(episode: Episode) -> tuple[np.ndarray, dict[str, Any]]:
    """The steps of `episode`, and the fields of its Source that follow from its arrays."""
    actions, length = episode.actions, len(episode.frames)
    columns = [np.zeros((length - 1, 0)), actions, episode.rewards]
    steps = np.column_stack([column for column in columns if column is not None]).astype(np.float32)
    digest = hashlib.sha256(f"{episode.frames.shape} {steps.shape}".encode() + steps.tobytes())
    digest.update(np.ascontiguousarray(episode.frames).data)
    return steps, {
        "length": length,
        "action_size": 0 if actions is None else actions.shape[1],
        "choices": int(actions.max(initial=0)) + 1 if actions is not None and actions.dtype.kind == "i" else 0,
        "has_rewards": episode.rewards is not None,
        "digest": digest.hexdigest()[:24],
    }


def in_memory(name: str, episode: Episode) -> Source:
    steps, fields = describe(episode)
    return Source(name, episode.frames.__getitem__, steps.__getitem__, **fields)


def pushing_sources(count: int, frames: int, size: int, held_out: bool, first: int = 0) -> list[Source]:
    """Only the positions are kept. Frames are drawn when a clip asks for them."""
    if max(count, frames) > MAX_GENERATED or count * frames > 100 * MAX_GENERATED:
        limits = f"{MAX_GENERATED:,} of either, and {100 * MAX_GENERATED:,} frames in all"
        raise InputError(f"{count:,} pushing episodes of {frames:,} frames are over the limit of {limits}")
    sources = []
    for number, path in enumerate(pushing.trajectories(count, frames, held_out, first), first):
        digest = hashlib.sha256(b"".join(part.tobytes() for part in path) + str(size).encode()).hexdigest()[:24]
        readers = partial(path.frames, size), path.steps.__getitem__
        sources.append(Source(f"pushing episode {number}", *readers, frames, 2, 0, True, digest, "", "generated"))
    return sources


def mapped(path: str, offset: int, dtype: type, shape: tuple[int, ...], rows: slice) -> np.ndarray:
    """A map is made for each read: a process may hold only some 65,000 at once."""
    with open(path, "rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return np.frombuffer(pages, dtype, math.prod(shape), offset).reshape(shape)[rows]


def read_cached(name: str, path: Path) -> Source | None:
    with suppress(OSError, ValueError, KeyError, TypeError, AttributeError), path.open("rb") as file:
        fields = json.loads(line := file.readline(1 << 16))
        frames, steps = tuple(fields.pop("frames")), tuple(fields.pop("steps"))
        middle = len(line) + 4 * math.prod(steps)
        if path.stat().st_size == middle + math.prod(frames):
            read, fields["about"] = partial(mapped, str(path)), sys.intern(fields["about"])
            readers = partial(read, middle, np.uint8, frames), partial(read, len(line), np.float32, steps)
            return Source(name, *readers, **fields)
    return None


def cached(entry: Entry, reading: Reading, sides: Sides, folder: Path) -> Source:
    with blaming(entry.name):
        stats = [(str(f.resolve()), (s := f.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for f in entry.files]
    key = hashlib.sha256(repr((VERSION, stats, entry.part, tuple(reading), sides)).encode()).hexdigest()
    path = folder / "episodes" / key[:2] / key[2:26]
    if source := read_cached(entry.name, path):
        return source
    with blaming(entry.name):
        episode, fingerprint, about = standardise(stored := entry.open(), reading, sides)
    steps, fields = describe(episode)
    fields |= {"fingerprint": fingerprint, "about": f"{entry.layout}, {about}", "action_names": stored.action_names}
    line = json.dumps(fields | {"frames": episode.frames.shape, "steps": steps.shape})
    with replacing(path) as unfinished, unfinished.open("wb") as file:
        file.write(f"{line:<{len(line) // 64 * 64 + 63}}\n".encode() + steps.tobytes())  # padded to align the arrays
        file.write(np.ascontiguousarray(episode.frames).data)
    source = read_cached(entry.name, path)
    assert source
    return source


def load_sources(
    jobs: Sequence[tuple[Entry, Sides]], reading: Reading, folder: Path, shared: bool = True
) -> list[Source | str]:
    """For each entry its Source, or what is wrong with it. If the decoding is `shared`, every rank must call this."""

    def load(entry: Entry, sides: Sides) -> Source | str:
        try:
            return cached(entry, reading, sides, folder)
        except SetupError:
            raise
        except InputError as error:
            return str(error)

    if shared and ranks.world_size() > 1:  # episodes that share a file go to one rank
        groups = [list(group) for _, group in groupby(jobs, lambda job: job[0].files[:1])]
        mine = [job for group in groups[ranks.rank() :: ranks.world_size()] for job in group]
        with suppress(SetupError, OSError):  # the pass below meets it again, and there every rank does
            for job in progress(mine, "decoding", "episode"):
                load(*job)
        ranks.all_gather(None)
    return [load(*job) for job in progress(jobs, "reading", "episode")]
