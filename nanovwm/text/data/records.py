"""`Records`, the base class of the dataset readers: one for each way that conversations are stored or generated.

To add a reader, write one and open it in conversations.py.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from ...data.episodes import evenly
from ..chat import Conversation

T = TypeVar("T")


class Records(ABC):
    """One dataset."""

    keys: list[str]  # one per record. Records of the same image share a key, and the split never separates them
    groups: list[str]  # the names under which the conversations' losses and scores are reported

    @abstractmethod
    def where(self, index: int) -> str:
        """Return the file and the record, for a message."""

    @abstractmethod
    def read(self, index: int, rng: np.random.Generator | None) -> list[Conversation]:
        """Return a record's conversations: several, if it asks separate questions about one image.

        Training passes an `rng`. Scoring passes None, and must get the same conversations every time.
        """

    def contents(self) -> Iterator[object]:
        """Yield the texts and images that training reads, for `hash_contents`. A generated dataset has none."""
        return iter(())


def evenly_spaced(frames: Sequence[T], most: int) -> list[T]:
    """Return at most `most` of `frames`, evenly spaced."""
    return [frames[index] for index in evenly(len(frames), most)]


def image_key(picture: Path, listing: Path) -> str:
    """Return an image's path relative to the file that lists it, so that moving their folder keeps the split."""
    folder = listing.parent.as_posix()
    return picture.as_posix().removeprefix(f"{folder}/")
