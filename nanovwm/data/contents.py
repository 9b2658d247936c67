"""Hash the texts and images of a data set, so that a resumed run notices an edit.

Whatever is already in memory is hashed whole. Image and video files are too, up to `MAX_READ_BYTES` in all. Past that,
the hash takes every file's size and the bytes of an evenly spaced selection: editing a compressed image nearly always
changes its size. Paths and modification times are left out, so a copy of the data has the same hash.
"""

import hashlib
import io
import math
import os
from collections.abc import Iterable
from pathlib import Path

MAX_READ_BYTES = 256 << 20  # 256 MiB. Checkpoints hold these hashes, so a new value would keep runs from resuming


def hash_contents(items: Iterable[object]) -> str:
    """Return a SHA-256 of `items`: paths, files in memory, and plain values such as text and tuples of text."""
    hasher = hashlib.sha256()
    sizes: dict[Path, int] = {}  # each file once
    numbers: dict[Path, int] = {}  # in order of first use, to stand for the file's name
    for item in items:
        if isinstance(item, Path):
            if item not in sizes:
                numbers[item] = len(sizes)
                sizes[item] = readable_size(item)
            hasher.update(f"file {numbers[item]} of {sizes[item]} bytes".encode())
        elif isinstance(item, io.BytesIO):
            hasher.update(hashlib.sha256(item.getvalue()).digest())
        else:
            hasher.update(ascii(item).encode())

    files = [file for file, size in sizes.items() if size > 0]
    stride = max(1, math.ceil(sum(sizes.values()) / MAX_READ_BYTES))
    bytes_left = MAX_READ_BYTES
    for file in files[::stride]:
        with file.open("rb") as stream:
            content = stream.read(min(sizes[file], bytes_left))
        hasher.update(content)
        bytes_left -= len(content)
    return hasher.hexdigest()


def readable_size(path: Path) -> int:
    """Return a file's size in bytes, or 0 if it is missing or can't be read. Training skips such a file."""
    if os.path.isfile(path) and os.access(path, os.R_OK):  # unlike Path.is_file, this never raises
        return os.path.getsize(path)
    return 0
