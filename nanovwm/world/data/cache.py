"""The disk cache of decoded episodes: decode each one once, memory-map it, and delete what is out of date.

    episodes/xx/KEY     one decoded episode
    tokens-KEY/         the tokens of one data set's clips (token_cache.py)
    .lock               every process that reads the cache holds a shared lock on it

An episode's file has six parts:

    one line of JSON    the Source's fields, and the shapes of the arrays
    frame_hashes        uint32 [T]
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
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from ... import cores, ranks
from ...data.episodes import Entry, Reading, Sides, evenly
from ...data.find import blaming, or_failure
from ...data.frame_arrays import side_or_pair
from ...data.identity import Identity, hash_of
from ...formats.atomic import replacing
from ...messages import InputError, SetupError, note, progress
from .sources import Source, read_source

VERSION = 4  # of the cache's file format and of the readers' rules; it is part of the cache key
HEADER_ALIGNMENT = 64  # the line of JSON is padded to a multiple of this, so that the floats after it are aligned
MAX_ORIGINALS = 8  # how many of an episode's files its header names
ARRAYS = {  # in the file's order
    "frame_hashes": np.uint32,
    "steps": np.float32,
    "states": np.float32,
    "terminated": np.bool_,
    "frames": np.uint8,
}
PROBED_EPISODES = 16
MAX_HASHED_BYTES = 64 << 20  # of an original file. Each process would read all of a larger one to decode a part of it
MAX_HEADER_BYTES = 1 << 20  # of the line of JSON that begins an episode's file
PARTIAL_SECONDS = 3600  # a temporary file that nothing has written to for this long was left by a killed process
UNUSED_SECONDS = 30 * 24 * 3600  # for files that don't record what they were made from
MAX_HELD = 16  # cache folders that one process keeps locked
HEX = "[0-9a-f]"

_locks: dict[Path, IO[bytes]] = {}  # closing a file ends its lock


class Cache(NamedTuple):
    """The episodes of one data set, in a cache `folder`. All ranks must call `probe` and `load`."""

    folder: Path
    entries: Sequence[Entry]
    reading: Reading

    def probe(self, sides: Mapping[int, Sides]) -> list[Source]:
        """Decode the first few entries of `sides`, and return those that can be read.

        From them, say how much disk all of `sides` will take, and raise if there isn't that much.
        """
        missing = self._missing(sides)
        first = list(sides)[: min(math.ceil(len(sides) / 8), PROBED_EPISODES)]
        loaded = self.load({index: sides[index] for index in first})
        probed = [source for source in loaded.values() if isinstance(source, Source)]
        unwritten = len(set(missing) - set(first))
        if not probed or not unwritten:
            return probed

        bytes_each = sum(source.length * source.frames(slice(1)).nbytes for source in probed) / len(probed)
        needed = f"{len(missing):,} decoded episodes will take about {_in_units(len(missing) * bytes_each)}"
        free = ranks.on_rank0(lambda: shutil.disk_usage(self.folder).free)
        if unwritten * bytes_each > free:
            raise InputError(
                f"{needed}, and the disk of {self.folder} has {_in_units(free)} free."
                " Set data.cache or --cache to a folder with more room, or train on fewer with data.max_episodes."
            )
        note(f"{needed} in {self.folder}")
        return probed

    def load(self, sides: Mapping[int, Sides]) -> dict[int, Source | str]:
        """Return each entry that `sides` gives a size for, by its index: its Source, or why it can't be read.

        What is missing from the cache is decoded, on every core.
        """

        def decode(index: int) -> Exception | None:
            try:
                self.source(self.entries[index], sides[index])
            except (InputError, OSError) as error:
                return error
            return None

        # A rank takes consecutive episodes, since some files can only be read forwards.
        missing = np.array_split(np.array(self._missing(sides), int), ranks.world_size())[ranks.rank()].tolist()
        failures = {}
        with closing(cores.on_all(decode, missing)) as errors:
            for index, error in zip(progress(missing, "decoding", "episode"), errors, strict=True):
                if error:
                    failures[index] = error
                if isinstance(error, SetupError | OSError):  # skipping would be wrong
                    break
        for others in ranks.all_gather(failures):
            failures |= others
        for error in failures.values():
            if isinstance(error, SetupError | OSError):  # raised by every rank, so that none is left waiting
                raise error

        loaded: dict[int, Source | str] = {}
        for index in sorted(sides):
            read = partial(self.source, self.entries[index], sides[index])
            loaded[index] = str(failures[index]) if index in failures else or_failure(read)
        return loaded

    def _missing(self, sides: Mapping[int, Sides]) -> list[int]:
        """Return the indices of the entries that are not in the cache, in order. From now on, none is deleted."""
        hold(self.folder)
        return ranks.on_rank0(lambda: [i for i in sorted(sides) if self.find(self.entries[i], sides[i]) is None])

    def find(self, entry: Entry, sides: Sides) -> Source | None:
        """Return an episode's Source if it is in the cache."""
        try:
            source = _read_cached(entry.name, self._path(entry, sides), entry.files)
        except InputError:  # one of its files is gone, as decoding it will say
            return None
        if source is not None or self.reading.discrete is None:
            return source
        # Training infers whether actions are discrete, and its model then states it. If they agree, so do the arrays.
        inferred = self._replace(reading=self.reading._replace(discrete=None)).find(entry, sides)
        if inferred is not None and (inferred.action_size == 0 or bool(inferred.choices) == self.reading.discrete):
            return inferred
        return None

    def source(self, entry: Entry, sides: Sides) -> Source:
        """Return an episode's Source, first decoding it into the cache if it is not there yet."""
        source = self.find(entry, sides)
        if source is None:
            path = self._path(entry, sides)
            _write_cached(entry, self.reading, sides, path)
            source = _read_cached(entry.name, path)
        assert source is not None
        return source

    def _path(self, entry: Entry, sides: Sides) -> Path:
        with blaming(entry.name):
            versions = [tuple(version_of(file)) for file in entry.files]
        sizes = tuple(side_or_pair(size) for size in sides)
        key = hash_of((VERSION, versions, entry.part, tuple(self.reading), sizes), entry.settings, digits=26)
        return self.folder / "episodes" / key[:2] / key[2:]


def _in_units(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"


# One episode's file


def read_mapped(path: str, offset: int, dtype: type, shape: tuple[int, ...], rows: slice) -> np.ndarray:
    """Return some rows of the array that starts `offset` bytes into a file.

    The file is mapped again for every read, because a process may hold only about 65,000 memory maps at once.
    """
    with open(path, "rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    array: np.ndarray = np.frombuffer(pages, dtype, count=math.prod(shape), offset=offset)
    return array.reshape(shape)[rows]


def _read_cached(name: str, path: Path, files: Sequence[Path] | None = None) -> Source | None:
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
        identity = Identity(fields.pop("content_hash"), fields.pop("fingerprint"), tuple(fields.pop("shared_hashes")))
        return Source(name, cache_key=fields.pop("digest"), identity=identity, **fields)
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


def _write_cached(entry: Entry, reading: Reading, sides: Sides, path: Path) -> None:
    """Decode an episode into the cache file `path`."""
    with blaming(entry.name):
        origin = {
            "version": VERSION,
            "change_times": change_times(entry.files),
            "checksum": checksum(entry.files),
            "files": [version_of(entry.files[index]) for index in evenly(len(entry.files), MAX_ORIGINALS)],
        }
    fields = read_source(entry, reading, sides)._asdict()
    del fields["name"]
    fields["origin"] = origin
    fields["digest"] = fields.pop("cache_key")
    fields["content_hash"], fields["fingerprint"], fields["shared_hashes"] = fields.pop("identity")
    arrays = []
    for key in ARRAYS:
        read = fields.pop(key)
        if read is not None:
            arrays.append(read(slice(None)))
            fields[key] = arrays[-1].shape

    line = json.dumps(fields)
    header_bytes = (len(line) // HEADER_ALIGNMENT + 1) * HEADER_ALIGNMENT
    header = line.ljust(header_bytes - 1) + "\n"
    try:
        with replacing(path) as temporary, temporary.open("wb") as file:
            file.write(header.encode())
            for array in arrays:
                file.write(np.ascontiguousarray(array).data)
    except OSError as error:
        advice = "Set data.cache or --cache to a folder that can be written to"
        raise SetupError(f"{entry.name} is not in the cache, and can't be added ({error}). {advice}.") from error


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
    return hash_of([file.stat().st_ctime_ns for file in files], digits=16)


def checksum(files: Sequence[Path]) -> str:
    """Return a hash of the files' bytes, which tells those two apart. A large file counts as changed by either."""
    hashes = [_file_hash(version_of(file), file.stat().st_ctime_ns) for file in files if file.is_file()]
    return hash_of(hashes, digits=16)


@functools.lru_cache(maxsize=4096)  # many episodes may share one large file
def _file_hash(version: FileVersion, change_time: int) -> str:
    if version.size > MAX_HASHED_BYTES:
        return str(change_time)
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
        version = header["origin"].get("version")
    except (ValueError, KeyError, TypeError):  # it is damaged
        originals, version = [], None
    if version != VERSION and _age(path) > UNUSED_SECONDS:  # another release may still be using it
        return True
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
