"""Data loading: which examples each step sees, and how they are split between ranks and micro-batches.

Both follow from the seed and the step's number, and so does every random choice made for an example. So there is no
loader state to checkpoint, and a step's batch is the same with any number of ranks, workers and micro-batches.
"""

import functools
import math
import signal
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from .. import ranks
from .config import TrainConfig
from .task import Counts, Examples

# One rank's part of a step: each micro-batch, with its counts.
MicroBatches = list[tuple[Any, Counts]]


def load_micro_batch(examples: Examples, indices: list[int], seeds: list[list[int]], spare: bool) -> tuple[Any, Counts]:
    """Return the batch of `indices` and its counts. `seeds` has one seed per example.

    Every rank must make the same number of passes, or the others would wait for it. A rank that has run out of
    examples loads a `spare` one. Its counts are 0, so it adds nothing to the loss.
    """
    rngs = [np.random.default_rng(seed) for seed in seeds]
    batch, counts = examples.load(indices, rngs)
    if not isinstance(counts, dict):
        counts = {"loss": counts}
    if spare:
        counts = dict.fromkeys(counts, 0)
    return batch, counts


def split_for_rank(places: np.ndarray, most: int, rank: int, count: int) -> list[list[int]]:
    """Split `places` between `count` ranks, and return the part of `rank` in micro-batches of at most `most`.

    Every rank gets the same number of micro-batches, so some may be empty.
    """
    by_rank = np.array_split(places, count)
    largest = len(by_rank[0])  # array_split gives the remainder to the first parts
    micro_batches = np.array_split(by_rank[rank], math.ceil(largest / most))
    return [micro_batch.tolist() for micro_batch in micro_batches]


def load_once(examples: Examples, config: TrainConfig) -> Iterator[tuple[Any, Counts]]:
    """Yield this rank's micro-batches of one unshuffled pass over `examples`, for validation."""
    micro_batch_size = config.micro_batch_size or math.ceil(config.batch_size / ranks.world_size())
    for indices in split_for_rank(np.arange(len(examples)), micro_batch_size, ranks.rank(), ranks.world_size()):
        spare = not indices
        if spare:
            indices = [0]
        seeds = [[index] for index in indices]
        yield load_micro_batch(examples, indices, seeds, spare)


@functools.lru_cache(maxsize=2)  # a step can straddle two epochs
def epoch_order(size: int, seed: int, epoch: int) -> np.ndarray:
    """Return that epoch's shuffle of `size` example indices."""
    return np.random.default_rng([seed, epoch, 0]).permutation(size)


class StepDataset(Dataset):
    """Maps a step's number, counted from 1, to this rank's micro-batches.

    The shuffled epochs are laid end to end in one stream, and each step takes the next `batch_size` positions of it.
    """

    def __init__(self, examples: Examples, config: TrainConfig) -> None:
        self.examples = examples
        self.config = config
        # Read these now, since a worker process may not be in the process group.
        self.rank = ranks.rank()
        self.world_size = ranks.world_size()

    def __getitem__(self, step: int) -> MicroBatches:
        batch_size = self.config.batch_size
        micro_batch_size = self.config.micro_batch_size or batch_size
        step_positions = np.arange((step - 1) * batch_size, step * batch_size)

        micro_batches = []
        for positions in split_for_rank(step_positions, micro_batch_size, self.rank, self.world_size):
            spare = not positions
            if spare:
                positions = step_positions[:1].tolist()
            indices = [self._index_at(position) for position in positions]
            # The final 1 keeps these seeds apart from those of `epoch_order`.
            seeds = [[self.config.seed, position, 1] for position in positions]
            micro_batches.append(load_micro_batch(self.examples, indices, seeds, spare))
        return micro_batches

    def _index_at(self, position: int) -> int:
        """Return the index of the example at that position in the stream."""
        size = len(self.examples)
        epoch, offset = divmod(position, size)
        return int(epoch_order(size, self.config.seed, epoch)[offset])


def ignore_signals(_: int) -> None:
    """Make a worker ignore Ctrl-C and SIGTERM. They go to every process, but it must live until its rank has saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def load_steps(
    examples: Examples, config: TrainConfig, steps: range, pinned: bool
) -> Generator[MicroBatches, None, None]:
    """Yield this rank's micro-batches for each step, in pinned memory if `pinned`. Closing it ends the workers."""
    loader = DataLoader(
        StepDataset(examples, config),
        batch_size=None,  # each item of the dataset is already a whole step
        sampler=steps,
        num_workers=config.workers,
        collate_fn=list,
        pin_memory=pinned,
        worker_init_fn=ignore_signals,
        generator=torch.Generator(),  # so that starting the loader doesn't advance the global RNG
    )
    iterator = iter(loader)
    try:
        yield from iterator
    finally:
        # At exit Python would send the workers a SIGTERM, which they ignore, and then wait for them.
        if hasattr(iterator, "_shutdown_workers"):
            iterator._shutdown_workers()
