"""Dataset readers for instruction tuning: one file for each way that conversations are stored or generated.

Each file has a class that follows `Records`. To add a reader, write one and open it in conversations.py.
"""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from ...data.episodes import evenly
from ...messages import InputError
from ..chat import Conversation

T = TypeVar("T")


class Records(Protocol):
    @property
    def keys(self) -> Sequence[str]:
        """One key per record. Records that show the same image share a key, and the split never separates them."""

    @property
    def groups(self) -> Sequence[str]:
        """The names under which the conversations' losses and scores are reported."""

    def where(self, index: int) -> str:
        """Return the file and the record, for a message."""

    def read(self, index: int, rng: np.random.Generator | None) -> list[Conversation]:
        """Return a record's conversations: several, if it asks separate questions about one image.

        Training passes an `rng`. Scoring passes None, and must get the same conversations every time.
        """

    def contents(self) -> Iterator[object]:
        """Yield the texts and images that training reads, for `hash_contents`."""


def evenly_spaced(frames: Sequence[T], most: int) -> list[T]:
    """Return at most `most` of `frames`, evenly spaced."""
    return [frames[index] for index in evenly(len(frames), most)]


def checked_image_path(path: Path, where: str) -> Path:
    """Return `path` if it is a file. Otherwise raise an error that names the record `where`."""
    if not os.path.isfile(path):  # unlike Path.is_file, this never raises, even for a name that no file can have
        raise InputError(f"{where}: the picture {str(path)!r:.200} is missing. Paths start from that file's folder.")
    return path


def image_key(picture: Path, listing: Path) -> str:
    """Return an image's path relative to the file that lists it, so that moving their folder keeps the split."""
    folder = listing.parent.as_posix()
    return picture.as_posix().removeprefix(f"{folder}/")
