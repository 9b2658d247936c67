"""The disk cache of decoded episodes: decode each one once, memory-map it, and delete what is out of date.

    episodes/xx/KEY     one decoded episode
    tokens-KEY/         the tokens of one data set's clips (token_cache.py)
    .lock               every process that reads the cache holds a shared lock on it

An episode's file has five parts:

    one line of JSON    the Source's fields, and the shapes of the arrays
    steps               float32 [T - 1, columns]: the action, then the reward if there is one
    states              float32 [T, S], or nothing
    terminated          bool [T - 1], or nothing
    frames              uint8 [T, H, W, 3], already resized

Its KEY is a hash of the reading options and of the original files' paths, sizes and mtimes, so an edited episode gets
a new cache file. It is written atomically, so any number of ranks and runs can share the folder.

A run reads its cache files until it ends, even if their originals change meanwhile. So only a process that gets the
lock to itself deletes any. Where there are no locks, or the folder is read-only, none are deleted.
"""

import functools
import hashlib
import json
import math
import mmap
import os
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ... import ranks
from ...data.episodes import Entry, Episode, Reading, Sides, convert, evenly
from ...data.find import blaming
from ...data.frame_arrays import side_or_pair
from ...formats.atomic import replacing
from ...messages import InputError, SetupError, progress
from .sources import Source, arrays_of, describe

VERSION = 3  # of the cache's file format; it is part of the cache key
HEADER_ALIGNMENT = 64  # the line of JSON is padded to a multiple of this, so that the floats after it are aligned
MAX_ORIGINALS = 8  # how many of an episode's files its header names
ARRAYS = {"steps": np.float32, "states": np.float32, "terminated": np.bool_, "frames": np.uint8}  # in the file's order
MAX_HEADER_BYTES = 1 << 20  # of the line of JSON that begins an episode's file
PARTIAL_SECONDS = 3600  # a temporary file that nothing has written to for this long was left by a killed process
UNUSED_SECONDS = 30 * 24 * 3600  # for files that don't record what they were made from
MAX_HELD = 16  # cache folders that one process keeps locked
HEX = "[0-9a-f]"

_locks: dict[Path, IO[bytes]] = {}  # closing a file ends its lock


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
    arrays = arrays_of(converted.episode, steps)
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


# Telling whether an episode's files have changed


class FileVersion(NamedTuple):
    """An original file, as it was when it was decoded."""

    path: str
    size: int
    modified: int  # st_mtime_ns


def version_of(file: Path) -> FileVersion:
    stat = file.stat()
    return FileVersion(str(file.resolve()), stat.st_size, stat.st_mtime_ns)


def change_times(files: Sequence[Path]) -> str:
    """Return a hash of the files' ctimes. A copy that keeps size and mtime changes it, but so does a mere `chmod`."""
    times = [file.stat().st_ctime_ns for file in files]
    return hashlib.sha256(repr(times).encode()).hexdigest()[:16]


def checksum(files: Sequence[Path]) -> str:
    """Return a hash of the files' bytes, which tells those two apart."""
    hashes = [_file_hash(version_of(file), file.stat().st_ctime_ns) for file in files if file.is_file()]
    return hashlib.sha256(repr(hashes).encode()).hexdigest()[:16]


@functools.lru_cache(maxsize=4096)  # many episodes may share one large file
def _file_hash(version: FileVersion, change_time: int) -> str:
    with open(version.path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


# Deleting what is of no use


def hold(folder: Path) -> None:
    """Keep other processes from deleting anything in the cache, for as long as this one lives."""
    _lock(folder, exclusive=False)


def prune(folder: Path) -> None:
    """Delete what killed processes left. If no other process uses the cache, also delete what is out of date."""
    token_folders = list(folder.glob(f"tokens-{HEX * 24}"))
    episode_folders = list(folder.glob(f"episodes/{HEX * 2}"))
    if not token_folders and not episode_folders:
        return
    for subfolder in token_folders + episode_folders:
        for path in subfolder.glob(".*.partial"):
            with suppress(OSError):
                if _age(path) > PARTIAL_SECONDS:
                    path.unlink()

    if not _lock(folder, exclusive=True):
        return
    for subfolder in episode_folders:
        for path in subfolder.glob(HEX * 24):
            with suppress(OSError):
                if _is_stale(path):
                    path.unlink()
    for subfolder in token_folders:
        with suppress(OSError):
            if _age(subfolder) > UNUSED_SECONDS:  # each run that uses the folder touches it
                shutil.rmtree(subfolder)
    hold(folder)


def _age(path: Path) -> float:
    return time.time() - path.stat().st_mtime


def _is_stale(path: Path) -> bool:
    """Return whether an episode's cache file can't be found again, as an original was edited, moved or deleted."""
    try:
        with path.open("rb") as file:
            header = json.loads(file.readline(MAX_HEADER_BYTES))
        originals = [FileVersion(*fields) for fields in header["origin"]["files"]]
    except (ValueError, KeyError, TypeError):  # it is damaged, or of another release
        return _age(path) > UNUSED_SECONDS
    try:
        return any(version_of(Path(original.path))[1:] != original[1:] for original in originals)
    except FileNotFoundError:
        return True


def _lock(folder: Path, exclusive: bool) -> bool:
    """Lock the cache, and return whether that worked. Only a shared lock is waited for."""
    if sys.platform == "win32":  # it has no `fcntl` module
        return False
    import fcntl

    mode = fcntl.LOCK_EX | fcntl.LOCK_NB if exclusive else fcntl.LOCK_SH
    try:
        fcntl.lockf(_lock_file(folder), mode)
    except OSError:
        return False
    return True


def _lock_file(folder: Path) -> IO[bytes]:
    """Return this process's one open lock file for `folder`. Closing a second one would end the lock too."""
    path = folder.resolve() / ".lock"
    file = _locks.pop(path, None)
    if file is not None and os.fstat(file.fileno()).st_nlink == 0:  # the user has deleted the cache since
        file.close()
        file = None
    if file is None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = path.open("a+b")
        except OSError:  # a read-only cache, which its owner may still prune
            file = path.open("rb")
    _locks[path] = file
    if len(_locks) > MAX_HELD:
        _locks.pop(next(iter(_locks))).close()  # the least recently used
    return file
