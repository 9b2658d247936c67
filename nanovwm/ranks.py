"""The processes that torchrun starts, and what passes between them. With one process, all of this does nothing."""

import gc
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .messages import InputError

T = TypeVar("T")
PATIENCE = timedelta(hours=2)  # the others wait while the first rank validates


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


@contextmanager
def process_group(device: str | None) -> Iterator[None]:
    """Join the other ranks. On GPUs, "cuda" then means this rank's own."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1 or dist.is_initialized():
        yield
        return
    if device not in (None, "cpu", "cuda"):
        raise InputError(f"the device is {device}, but under torchrun each rank picks its own. Use cuda or cpu.")
    if on_gpu := device != "cpu" and torch.cuda.is_available():
        if (local := int(os.environ.get("LOCAL_RANK", "0"))) >= (gpus := torch.cuda.device_count()):
            raise InputError(f"there are more ranks on this machine than its {gpus} GPUs. Lower --nproc_per_node.")
        torch.cuda.set_device(local)
    # Counts and messages go by gloo, so that they never make the host wait for a GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=PATIENCE)
    try:
        yield
        # Leave together, and first free the wrappers that hold the group, so that it isn't torn down at Python's exit.
        gc.collect()
        dist.barrier()
    finally:
        dist.destroy_process_group()


def all_reduce(x: Tensor) -> Tensor:
    """Add the other ranks' `x` to this one, in place."""
    if world_size() > 1:
        dist.all_reduce(x)
    return x


def all_gather(value: T) -> list[T]:
    """Every rank's `value`, in their order. It waits for them all."""
    values = [value] * world_size()
    if world_size() > 1:
        dist.all_gather_object(values, value)
    return values


def on_rank0(work: Callable[[], T]) -> T:
    """Do `work` on the first rank. Every rank gets its result or its error, so none is left waiting."""
    if world_size() == 1:
        return work()
    outcome: list[Any] = [None, None]
    if rank() == 0:
        try:
            outcome[0] = work()
        except (InputError, OSError) as error:
            outcome[1] = str(error)
    dist.broadcast_object_list(outcome)
    if outcome[1] is not None:
        raise InputError(outcome[1])
    return outcome[0]
