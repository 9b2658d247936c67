"""Work on every core of a rank, in forked processes. It is how episodes are decoded."""

import gc
import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

Result = TypeVar("Result")
ALONE_SECONDS = 0.5  # of CPU time. Less work than this is not worth starting processes for
JOBS_AHEAD = 8  # that each process may be ahead of whoever takes the results


def count() -> int:
    """Return this rank's share of the machine's cores, or 1 where it can't fork."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon:  # macOS's libraries don't survive a fork
        return 1
    return max(len(os.sched_getaffinity(0)) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")), 1)


def on_all(work: Callable[[int], Result], jobs: Sequence[int]) -> Generator[Result, None, None]:
    """Yield `work(job)` for each job, in order. `work` should return its errors, since a process can't raise them."""
    began = sum(os.times()[:4])  # with the time of child processes, such as ffmpeg
    for done, job in enumerate(jobs):
        processes = min(count(), len(jobs) - done)
        if processes > 1 and sum(os.times()[:4]) - began > ALONE_SECONDS:
            yield from forked(work, jobs[done:], processes)
            return
        yield work(job)


def forked(work: Callable[[int], Result], jobs: Sequence[int], processes: int) -> Generator[Result, None, None]:
    """As `on_all`, but the caller does none of the work. The processes take the jobs in turn."""
    options = {"num_workers": processes, "prefetch_factor": JOBS_AHEAD, "multiprocessing_context": "fork"}
    return loaded(Jobs(work), jobs, collate_fn=lambda result: result, **options)


@dataclass
class Jobs(Dataset):
    work: Callable[[int], Any]

    def __getitem__(self, job: int) -> Any:
        return self.work(job)


def loaded(dataset: Dataset, indices: Sequence[int], **options: Any) -> Generator[Any, None, None]:
    """Yield the items `indices` of `dataset`, from a DataLoader with these `options`. Closing it ends the workers."""
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=indices,
        worker_init_fn=_prepare_worker,
        generator=torch.Generator(),  # so that starting the loader doesn't advance the global RNG
        **options,
    )
    iterator = iter(loader)
    try:
        yield from iterator
    finally:
        # At exit Python would send the workers a SIGTERM, which they ignore, and then wait for them.
        if hasattr(iterator, "_shutdown_workers"):
            iterator._shutdown_workers()


def _prepare_worker(_: int) -> None:
    gc.freeze()  # collecting would write to each of the parent's objects, and so copy their memory
    # Ctrl-C and SIGTERM go to every process, but a worker must live until its rank has saved.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
