"""Data loading: which examples each step sees, and how they are split between ranks and micro-batches.

Both follow from the seed and the step's number, and so does every random choice made for an example. So there is no
loader state to checkpoint, and a step's batch is the same with any number of ranks, workers and micro-batches.
"""

import functools
import io
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, redirect_stderr, suppress
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from .. import cores, ranks
from ..messages import InputError
from .config import TrainConfig
from .task import Counts, Examples, MicroBatches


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
        most = self.config.micro_batch_size or self.config.batch_size
        return list(self.micro_batches(*self.examples_of(step), most))

    def examples_of(self, step: int) -> tuple[list[int], list[list[int]]]:
        """Return the indices of a step's examples, on all ranks, and the seeds of their RNGs."""
        config = self.config
        indices = []
        seeds = []
        for position in range((step - 1) * config.batch_size, step * config.batch_size):
            epoch, offset = divmod(position, len(self.examples))
            indices.append(int(epoch_order(len(self.examples), config.seed, epoch)[offset]))
            seeds.append([config.seed, position, 1])  # the 1 keeps these apart from the seeds of `epoch_order`
        return indices, seeds

    def warm_up(self, parts: int, job: int) -> None:
        """Load one of the `parts` of this rank's examples of a step, only so that they are in the cache."""
        step, part = divmod(job, parts)
        indices, seeds = self.examples_of(step)
        own = np.array_split(np.arange(len(indices)), self.world_size)[self.rank]
        with redirect_stderr(io.StringIO()), suppress(InputError, OSError):  # the rank will meet these itself
            for place in own[(part + step * len(own)) % parts :: parts]:  # the processes take turns at the remainder
                self.examples.load([indices[place]], [np.random.default_rng(seeds[place])])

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


def load_steps(
    examples: Examples, config: TrainConfig, steps: range, pinned: bool, read_ahead: bool = False
) -> Generator[MicroBatches, None, None]:
    """Yield this rank's micro-batches for each step, in pinned memory if `pinned`. Closing it ends the workers.

    With `read_ahead`, and no workers to do so, every core loads the coming steps' examples first. They hand nothing
    over: batches would go through shared memory, of which a container may have very little.
    """
    dataset = StepDataset(examples, config)
    batches = cores.loaded(dataset, steps, num_workers=config.workers, collate_fn=list, pin_memory=pinned)
    parts = cores.count() if read_ahead and not config.workers and cores.count() > 1 else 0
    jobs = range(steps.start * parts, steps.stop * parts)
    warmed = cores.forked(functools.partial(dataset.warm_up, parts), jobs, parts)
    with closing(batches), closing(warmed):
        for _ in steps:
            for _ in range(parts):
                next(warmed)
            yield next(batches)
