"""Data loading: which examples each step sees, and how they are split between ranks and micro-batches.

Both follow from the seed and the step's number, and so does every random choice made for an example. So there is no
loader state to checkpoint, and a step's batch is the same with any number of ranks, workers and micro-batches.
"""

import functools
import math
import signal
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from .. import ranks
from .config import TrainConfig
from .task import Counts, Examples

# One rank's part of a step: each micro-batch, with its counts.
MicroBatches = list[tuple[Any, Counts]]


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
        config = self.config
        indices = []
        seeds = []
        for position in range((step - 1) * config.batch_size, step * config.batch_size):
            epoch, offset = divmod(position, len(self.examples))
            indices.append(int(epoch_order(len(self.examples), config.seed, epoch)[offset]))
            seeds.append([config.seed, position, 1])  # the 1 keeps these apart from the seeds of `epoch_order`
        return list(self.micro_batches(indices, seeds, config.micro_batch_size or config.batch_size))

    def unshuffled(self) -> Iterator[tuple[Any, Counts]]:
        """Yield this rank's micro-batches of one pass over the examples in order, for validation."""
        indices = range(len(self.examples))
        most = self.config.micro_batch_size or math.ceil(self.config.batch_size / self.world_size)
        return self.micro_batches(indices, [[index] for index in indices], most)

    def micro_batches(self, indices: Sequence[int], seeds: list[list[int]], most: int) -> Iterator[tuple[Any, Counts]]:
        """Split the examples `indices` between the ranks, and load this rank's, at most `most` at a time."""
        by_rank = np.array_split(np.arange(len(indices)), self.world_size)
        passes = math.ceil(len(by_rank[0]) / most)  # array_split gives the remainder to the first parts
        for places in np.array_split(by_rank[self.rank], passes):
            # Every rank must make the same number of passes, or the others would wait for it. One that has run out of
            # examples loads a spare one. Its counts are 0, so it adds nothing to the loss.
            is_spare = len(places) == 0
            if is_spare:
                places = np.array([0])
            rngs = [np.random.default_rng(seeds[place]) for place in places]
            batch, counts = self.examples.load([indices[place] for place in places], rngs)
            if not isinstance(counts, dict):
                counts = {"loss": counts}
            if is_spare:
                counts = dict.fromkeys(counts, 0)
            yield batch, counts


@functools.lru_cache(maxsize=2)  # a step can straddle two epochs
def epoch_order(size: int, seed: int, epoch: int) -> np.ndarray:
    """Return that epoch's shuffle of `size` example indices."""
    return np.random.default_rng([seed, epoch, 0]).permutation(size)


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
