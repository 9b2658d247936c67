"""Share a numbered job among processes, and yield the results in order.

The standard pools don't fit a simulator: multiprocessing.Pool waits for ever on a worker that crashed, and
ProcessPoolExecutor can't stop one that is busy.
"""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection
from typing import Any, TypeVar

import torch

from ..messages import InputError

CLOSING_SECONDS = 5  # that a worker gets to clean up, before it is killed
Result = TypeVar("Result")


def usable_cores() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def in_workers(job: Callable[[range], Iterator[Result]], numbers: range, count: int) -> Generator[Result, None, None]:
    """Yield what `job(numbers)` would: one result per number. Closing the generator stops the `count` workers."""
    # A forked worker starts at once, and has what a script or a notebook defined. CUDA and macOS don't survive a fork.
    can_fork = sys.platform == "linux" and not torch.cuda.is_initialized()
    context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
    workers = []
    try:
        for index in range(count):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_work, args=(job, numbers[index::count], writer))
            process.start()
            workers.append((process, reader))
            writer.close()  # so that reading ends if the worker dies

        for index in range(len(numbers)):
            process, reader = workers[index % count]
            try:
                result = reader.recv()
            except EOFError:
                process.join(CLOSING_SECONDS)
                raise InputError(
                    f"a worker process died with exit code {process.exitcode}."
                    " To run without workers, use --workers 1 or workers=1."
                ) from None
            if isinstance(result, Exception):
                raise result
            yield result
        for process, _ in workers:
            process.join(CLOSING_SECONDS)
    finally:
        for process, _ in workers:
            process.terminate()
        for process, reader in workers:
            process.join(CLOSING_SECONDS)
            process.kill()
            process.join()
            reader.close()


def _work(job: Callable[[range], Iterator[Any]], numbers: range, writer: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches every process, and the parent acts on it
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # an exception, so that the job cleans up
    torch.set_num_threads(1)
    parent = multiprocessing.parent_process()
    assert parent is not None
    try:
        for result in job(numbers):
            if not parent.is_alive():
                return
            writer.send(result)
    except (InputError, OSError) as error:
        writer.send(error)
