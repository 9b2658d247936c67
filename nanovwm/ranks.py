"""Distributed helpers over torch.distributed: the process group, all-reduce, all-gather, and work for rank 0 alone.

A rank is one of the processes that torchrun starts, and the world size is their number. Every rank must make the same
collective calls in the same order. Without torchrun there is one rank, and each function here does the trivial thing.
"""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .messages import InputError

T = TypeVar("T")
TIMEOUT = timedelta(hours=2)  # of a collective call; it is long because the other ranks wait while rank 0 validates


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@contextmanager
def process_group(device: str | None) -> Iterator[None]:
    """Set up torch.distributed for the block, if torchrun started several ranks. "cuda" then means this rank's GPU."""
    is_alone = int(os.environ.get("WORLD_SIZE", "1")) == 1
    if is_alone or dist.is_initialized():
        yield
        return
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"the device is {device}, but under torchrun each rank picks its own. Use cuda or cpu.")

    backend = "gloo"
    if device != "cpu" and torch.cuda.is_available():
        select_local_gpu()
        # Counts and messages are CPU tensors and go through gloo, so that they never make the host wait for a GPU.
        backend = "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, timeout=TIMEOUT)
    try:
        yield
        # Free the DDP and FSDP wrappers that still refer to the group, or it would be torn down only at Python's exit.
        gc.collect()
        dist.barrier()  # all ranks leave together
    except BaseException:
        # Destroying an NCCL group waits for any rank that is in a collective, and that rank is waiting for this one.
        # So leave the group as it is: the error gets printed, this process exits, and torchrun stops the others.
        if backend == "gloo":
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def select_local_gpu() -> None:
    """Make this rank's GPU the current one. The ranks on a machine take its GPUs in order."""
    local_rank = int(os.environ.get("LOCAL_RANK", "0"))
    gpus = torch.cuda.device_count()
    if local_rank >= gpus:
        raise InputError(f"there are more ranks on this machine than its {gpus} GPUs. Lower --nproc_per_node.")
    torch.cuda.set_device(local_rank)


def all_reduce(x: Tensor) -> Tensor:
    """Sum `x` over all ranks, in place, and return it."""
    if world_size() > 1:
        dist.all_reduce(x)
    return x


def all_gather(value: T) -> list[T]:
    """Return every rank's `value`, in rank order. It waits for them all, so it also serves as a barrier."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def on_rank0(work: Callable[[], T]) -> T:
    """Call `work` on rank 0 while the other ranks wait, and return its result on every rank.

    If it raises an InputError or an OSError, every rank raises that as an InputError, so that none is left waiting.
    """
    if world_size() == 1:
        return work()

    result: Any = None
    error_message = None
    if rank() == 0:
        try:
            result = work()
        except (InputError, OSError) as error:
            error_message = str(error)

    outcome = [result, error_message]
    dist.broadcast_object_list(outcome, src=0)  # overwrites the other ranks' lists with rank 0's
    result, error_message = outcome
    if error_message is not None:
        raise InputError(error_message)
    return result


@contextmanager
def entered_on_rank0(context: AbstractContextManager[T]) -> Iterator[T]:
    """As `with context`, but only rank 0 enters and leaves it, as in `on_rank0`. Every rank runs the block."""
    with ExitStack() as stack:
        yield on_rank0(lambda: stack.enter_context(context))
        on_rank0(stack.close)
