"""Let worker processes open the episodes that their parent has found."""

import io
import os
from collections.abc import Sequence
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path

from ..messages import InputError
from .episodes import Camera, Entry, Stored
from .find import find_episodes


def find_for_workers(path: str | Path, camera: Camera) -> tuple[Path, list[Entry]]:
    """As `find_episodes`, but other processes can open the entries too."""
    root, entries = find_episodes(path, camera)
    opener = Opener(root, camera, entries)
    return root, [entry._replace(open=partial(opener, entry.name)) for entry in entries]


class Opener:
    """Opens the episodes of a listing by name, in any process.

    A format's reader may keep a file open, and two processes can't share its position. Nor can it be pickled. So
    each other process finds the episodes again, the first time that it opens one.
    """

    def __init__(self, root: Path, camera: Camera, entries: Sequence[Entry]) -> None:
        self.root = root
        self.camera = camera
        self.process = os.getpid() if entries else None
        self.opens = {entry.name: entry.open for entry in entries}

    def __reduce__(self) -> tuple:
        return Opener, (self.root, self.camera, [])

    def __call__(self, name: str) -> Stored:
        if self.process != os.getpid():
            with redirect_stderr(io.StringIO()):  # any notes have been printed once
                self.opens = {entry.name: entry.open for entry in find_episodes(self.root, self.camera)[1]}
            self.process = os.getpid()
        if name not in self.opens:
            raise InputError("is no longer there")
        return self.opens[name]()
