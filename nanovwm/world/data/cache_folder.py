"""Keep the cache folder valid and small: tell whether an episode's files have changed, and delete what is of no use.

episodes/xx/KEY       one decoded episode (sources.py)
tokens-KEY/           the tokens of one data set's clips (token_cache.py)
.lock                 every process that reads the cache holds a shared lock on it

A run reads its cache files until it ends, even if their originals change meanwhile. So only a process that gets the
lock to itself deletes any. Where there are no locks, or the folder is read-only, none are deleted.
"""

import functools
import hashlib
import json
import os
import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

MAX_HEADER_BYTES = 1 << 20  # of the line of JSON that begins an episode's file
PARTIAL_SECONDS = 3600  # a temporary file that nothing has written to for this long was left by a killed process
UNUSED_SECONDS = 30 * 24 * 3600  # for files that don't record what they were made from
MAX_HELD = 16  # cache folders that one process keeps locked
HEX = "[0-9a-f]"

_locks: dict[Path, IO[bytes]] = {}  # closing a file ends its lock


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
