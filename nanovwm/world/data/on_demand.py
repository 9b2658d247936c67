"""Train on a data set that would take long to decode: decode a sample of it first, and the rest as batches need it.

The sample is loaded as any small data set is. It gives the units, the validation episodes, and what an episode must be
like. How many clips another episode has is unknown until it is decoded, so each gets as many examples of an epoch as
the sample's episodes have clips, on average. These are spread evenly over its own clips.

An episode that would have been skipped, or that is a copy of a validation episode, passes its examples on to random
others. Nothing here depends on what has been decoded so far, so neither does a batch.
"""

import io
from collections.abc import Callable, Collection, Sequence
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...data.episodes import Entry, Sides
from ...data.find import or_failure
from ...data.identity import Identity, hash_of
from ...data.layouts.videos import VIDEOS
from ...messages import InputError, note
from .cache import Cache
from .clips import Clips, check_same_steps
from .lineage import Lineage
from .sources import Source
from .split import copy_keys, view_names
from .states import state_size

Conversion = Callable[[Sequence[Source]], Sequence[Source]]

SAMPLE_EPISODES = 64  # for training. For validation there is one for every two of data.val_examples
# A data set is large if it has more episodes than this, and one core would take longer than this to decode them.
LARGE_EPISODES = 1000
LARGE_SECONDS = 60
# That time is reckoned and not measured, so that every machine makes the same batches.
SECONDS_PER_EPISODE = 0.003
SECONDS_PER_VIDEO = 0.04
SECONDS_PER_PIXEL = 1.5e-8


def key_of(root: Path, entry: Entry) -> str:
    """Return a hash of an episode's name within its data set. In that order, the first few are a random sample."""
    return hash_of(ascii((entry.path.relative_to(root).as_posix(), entry.part)), digits=12)


def is_large(entries: Sequence[Entry], examples: Sequence[Source]) -> bool:
    """Return whether `entries`, of which `examples` have been decoded, are better decoded on demand."""
    if len(entries) <= LARGE_EPISODES or not examples or any(entry.sequential for entry in entries):
        return False
    videos = sum(file.suffix.lower() in VIDEOS for entry in entries for file in entry.files)
    pixels = len(entries) * sum(source.stored_pixels for source in examples) / len(examples)
    return len(entries) * SECONDS_PER_EPISODE + videos * SECONDS_PER_VIDEO + pixels * SECONDS_PER_PIXEL > LARGE_SECONDS


class Rest(NamedTuple):
    """The training episodes that are not in the sample."""

    cache: Cache
    sides: Sides
    keys: dict[int, str]  # `key_of` each, by its index in the cache's entries
    sample_keys: list[str]  # of the sample's episodes, on both sides of the split
    sample: dict[int, Source]  # those that could be read
    held: Collection[int]  # those of them whose copies must not be trained on
    ancestors: Lineage  # what they held out is not trained on either
    extended: Callable[[Source], Source]  # continues an episode past its ending


class OnDemand:
    """The training examples of a large data set: the `clips` of its sample, and then those of the `rest`."""

    def __init__(self, clips: Clips, rest: Rest, choices: int, states: bool) -> None:
        """`choices` is the sample's number of discrete actions. With `states`, every episode must have those."""
        self.clips = clips
        self.rest = rest
        self.choices = choices
        self.states = states
        self.indices = list(rest.keys)
        self.examples_each = max(round(len(clips) / len(clips.sources)), 1)
        self.conversions: list[Conversion] = []
        self.skipped: set[int] = set()

        self.view_names = view_names(rest.cache.entries)
        keys = {index: set(copy_keys(source, self.view_names[index])) for index, source in rest.sample.items()}
        self.held_keys = set().union(*(keys[index] for index in keys if index in rest.held))
        # A key is on both sides only if all of the sample's episodes are copies of one, and then a note has said so.
        self.held_keys -= set().union(*(keys[index] for index in keys if index not in rest.held))

    def __len__(self) -> int:
        return len(self.clips) + len(self.indices) * self.examples_each

    def pick(self, example: int, rng: np.random.Generator) -> tuple[Clips, int]:
        """Return the clips that hold an example, and its index among them. Its episode is decoded if need be."""
        while example >= len(self.clips):
            episode, part = divmod(example - len(self.clips), self.examples_each)
            source = self._usable(self.indices[episode])
            if source is not None:
                clips = self.clips.of([source], seed=example - part)
                position = part * len(clips) + int(rng.integers(len(clips)))
                return clips, position // self.examples_each
            example = int(rng.integers(len(self)))
        return self.clips, example

    def _usable(self, index: int) -> Source | None:
        """Return an episode as it is trained on, or None after saying why it isn't."""
        if index in self.skipped:
            return None
        source = or_failure(partial(self._checked, index))
        if isinstance(source, str):  # a Ctrl-C ends ffmpeg too, and that must not change the step that gets saved
            source = or_failure(partial(self._checked, index))
        if isinstance(source, Source):
            return source
        self.skipped.add(index)
        note(f"skipped {source}")
        return None

    def _checked(self, index: int) -> Source:
        source = self.rest.extended(self.rest.cache.source(self.rest.cache.entries[index], self.rest.sides))
        if self._is_held(index, source):
            raise InputError(
                f"{source.name} is a copy or a view of a validation episode, of this run or an earlier one"
            )
        if source.length < self.clips.span:
            raise InputError(f"{source.name} has {source.length} frames, and a clip needs {self.clips.span}")

        with redirect_stderr(io.StringIO()):  # what they have to say, they have said of the sample
            for conversion in self.conversions:
                (source,) = conversion([source])
        both = [self.clips.sources[0], source]
        check_same_steps(both)
        if self.states:
            state_size(both)
        if self.choices and not 1 <= source.choices <= self.choices:
            raise InputError(
                f"{source.name} has other actions than the {self.choices} discrete ones of the episodes that were"
                " decoded first. To train on it, start a run with data.on_demand=false."
            )
        return source

    def _is_held(self, index: int, source: Source) -> bool:
        if self.rest.ancestors.status(source.identity) == "held_out":
            return True
        return not self.held_keys.isdisjoint(copy_keys(source, self.view_names[index]))

    def decoded(self, known: Collection[str]) -> dict[str, Identity]:
        """Return the rest's episodes that any rank may have trained on so far, by their keys, but for those `known`."""
        found = {}
        for index, key in self.rest.keys.items():
            source = None if key in known else self.rest.cache.find(self.rest.cache.entries[index], self.rest.sides)
            if source is not None and not self._is_held(index, source):
                found[key] = source.identity
        return found

    def hash(self) -> str:
        """Return a hash of the rest's names and of their files' sizes, which is all that is known of them."""
        entries = self.rest.cache.entries
        sizes = [[file.stat().st_size for file in entries[index].files if file.is_file()] for index in self.indices]
        return hash_of(list(self.rest.keys.values()), sizes, digits=64)
