"""One file for each way that conversations are stored."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol, TypeVar

import numpy as np

from ....data.episodes import evenly
from ....messages import InputError
from ...formats.chat import Conversation

T = TypeVar("T")


class Records(Protocol):
    @property
    def keys(self) -> Sequence[str]:
        """One a record. Those that show the same picture have the same, and are never split up."""

    @property
    def groups(self) -> Sequence[str]: ...

    def where(self, index: int) -> str:
        """The file and the record, for a message."""

    def read(self, index: int, rng: np.random.Generator | None) -> list[Conversation]:
        """A record may ask several things of one picture. With no `rng`, it is read as it is to be scored."""


def some_of(frames: Sequence[T], most: int) -> list[T]:
    return [frames[n] for n in evenly(len(frames), most)]


def existing(path: Path, where: str) -> Path:
    if not os.path.isfile(path):  # which is false, and no error, for a name that no file can have
        raise InputError(f"{where}: the picture {str(path)!r:.200} is missing. Paths start from that file's folder.")
    return path


def key_of(picture: Path, listing: Path) -> str:
    """As the file that lists it names it, so that the split stays the same when their folder moves."""
    return picture.as_posix().removeprefix(f"{listing.parent.as_posix()}/")
