"""Which examples a step sees, and which rank takes them.

Both follow from the seed and the step's number, and so does every random choice made for an example. So there is
no loader state to save, and a step's batch is the same with any number of ranks, workers and micro-batches.
"""

import functools
import signal
from collections.abc import Generator, Iterator
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from .. import ranks
from .config import TrainConfig

Counts = dict[str, int]  # by a loss's name, the number of items that it is a mean of. One not listed is as "loss" is
Share = list[tuple[Any, Counts]]  # micro-batches


class Examples(Protocol):
    """The training data. It is copied into the loader's workers, so it holds no model."""

    def __len__(self) -> int: ...

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Any, int | Counts]:
        """A NamedTuple of CPU tensors, and its count of scored items, such as tokens. `rngs` has one an example."""


def loaded(examples: Examples, indices: list[int], seeds: list[list[int]], spare: bool) -> tuple[Any, Counts]:
    """Ranks must make the same number of passes. One that has run out takes a `spare` example, which counts for 0."""
    batch, counts = examples.load(indices, [np.random.default_rng(seed) for seed in seeds])
    named = counts if isinstance(counts, dict) else {"loss": counts}
    return batch, {name: 0 if spare else count for name, count in named.items()}


def own_parts(places: np.ndarray, most: int, rank: int, count: int) -> list[list[int]]:
    """This rank's `places`, in parts of at `most`. Every rank gets as many parts, so some may be empty."""
    shares = np.array_split(places, count)
    return [part.tolist() for part in np.array_split(shares[rank], -(-len(shares[0]) // most))]


def load_once(examples: Examples, config: TrainConfig) -> Iterator[tuple[Any, Counts]]:
    """This rank's part of one pass over `examples`."""
    most = config.micro_batch_size or -(-config.batch_size // ranks.world_size())
    for part in own_parts(np.arange(len(examples)), most, ranks.rank(), ranks.world_size()):
        yield loaded(examples, part or [0], [[index] for index in part or [0]], spare=not part)


@functools.lru_cache(maxsize=2)
def epoch_order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, 0]).permutation(size)


class Shares(Dataset):
    """This rank's part of each step. Shuffled epochs are laid end to end, and a step takes the next stretch."""

    def __init__(self, examples: Examples, config: TrainConfig) -> None:
        self.examples, self.config, self.rank, self.ranks = examples, config, ranks.rank(), ranks.world_size()

    def __getitem__(self, step: int) -> Share:
        batch_size, size, seed = self.config.batch_size, len(self.examples), self.config.seed
        places = np.arange((step - 1) * batch_size, step * batch_size)
        share = []
        for part in own_parts(places, self.config.micro_batch_size or batch_size, self.rank, self.ranks):
            taken = part or places[:1].tolist()
            indices = [int(epoch_order(size, seed, place // size)[place % size]) for place in taken]
            share.append(loaded(self.examples, indices, [[seed, place, 1] for place in taken], spare=not part))
        return share


def ignore_signals(_: int) -> None:
    """Ctrl-C and schedulers signal every process. Workers must outlive that, until their rank has saved."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)


def load_shares(examples: Examples, config: TrainConfig, steps: range, pinned: bool) -> Generator[Share, None, None]:
    loader = DataLoader(
        Shares(examples, config),
        batch_size=None,
        sampler=steps,
        num_workers=config.workers,
        collate_fn=list,
        pin_memory=pinned,
        worker_init_fn=ignore_signals,
        generator=torch.Generator(),
    )
    shares = iter(loader)
    try:
        yield from shares
    finally:  # left to Python's exit, the workers would get a SIGTERM and be waited for
        getattr(shares, "_shutdown_workers", lambda: None)()
