"""Apply DDP or FSDP2, gradient checkpointing and torch.compile from outside a model.

All of them leave the model's parameters their names, so what is saved never depends on how it was trained.
Under FSDP a parameter is a DTensor, of which a rank holds some rows.
"""

import functools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from .. import ranks
from .config import TrainConfig


def parallelise(model: nn.Module, blocks: Sequence[nn.Module], config: TrainConfig, device: torch.device) -> nn.Module:
    """Change `model` in place and move it to `device`. Returns what to call: `model`, or a wrapper around it."""
    sharded = config.parallel == "fsdp" and ranks.count() > 1
    if sharded or config.optimizer == "adamw8bit":  # neither takes channels-last weights
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    if config.gradient_checkpointing:
        for block in blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if sharded:
        # The warning is about changing a model's outputs in place, which no task does.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        mesh = init_device_mesh(device.type, (ranks.count(),))
        for module in (*blocks, model):  # each goes to the device only as it is sharded
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
    model.to(device)
    if ranks.count() > 1 and not sharded:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if config.compile:
        model.compile()
    return model


def whole(x: Tensor) -> Tensor:
    """All of `x`. If it is sharded, every rank must call this."""
    return x.full_tensor() if isinstance(x, DTensor) else x


def share_of(x: Tensor, like: Tensor) -> Tensor:
    """The inverse of `whole`: the part of `x` that this rank holds of `like`."""
    return (
        distribute_tensor(x, like.device_mesh, like.placements, src_data_rank=None) if isinstance(like, DTensor) else x
    )


@contextmanager
def editing(layer: nn.Embedding) -> Iterator[None]:
    """Inside, `layer.weight` is whole. Afterwards every rank has the first rank's changes to it."""
    kept = layer.weight
    layer.weight = nn.Parameter(edited := whole(kept.detach()).clone())
    try:
        yield
    finally:
        layer.weight = kept
    if ranks.count() > 1:
        dist.broadcast(edited, 0)
    kept.detach().copy_(share_of(edited, kept))
