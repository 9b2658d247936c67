"""Write a file or a folder atomically: under a hidden name, which is renamed once all of it is there.

So whatever has its real name is complete, even after a kill or a full disk.
"""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary file to write, and then rename it to `path`. A crash leaves the old file or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.touch()
        default_mode = partial.stat().st_mode
        yield partial
        partial.chmod(default_mode)  # safetensors makes its files private, which would hide a model from other users
        with partial.open("ab") as file:
            os.fsync(file.fileno())  # the data must reach the disk before the new name does
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def adding_to(parent: Path) -> Iterator[Path]:
    """Yield an empty hidden folder to write folders in, and then move each of those into `parent`.

    None of their names may be taken by then. Only one process at a time may add to `parent`.
    """
    staging = parent / ".partial"
    shutil.rmtree(staging, ignore_errors=True)  # a killed process may have left one
    try:
        staging.mkdir(parents=True)
        yield staging
        for folder in sorted(staging.iterdir()):
            _flush(folder)
            folder.rename(parent / folder.name)
        _flush(parent)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _flush(folder: Path) -> None:
    """Write the folder's entries to the disk (fsync), so that a power cut can't undo a rename."""
    if os.name != "posix":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
