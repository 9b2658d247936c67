"""Apply DDP or FSDP2, gradient checkpointing and torch.compile from outside a model.

All of them leave the model's parameters their names, so what is saved never depends on how it was trained.
Under FSDP a parameter is a DTensor, of which a rank holds some rows.
"""

import functools
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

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


def is_sharded(config: TrainConfig) -> bool:
    return config.parallel == "fsdp" and ranks.world_size() > 1


def shard(model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
    """Shard on the meta device, and then read only this rank's rows: the weights may be mapped from a large file."""
    stored = {name: tensor.detach() for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    for p in model.parameters():  # swapped in place, so that tied ones stay tied
        torch.utils.swap_tensors(p, nn.Parameter(torch.empty(p.shape, device="meta"), p.requires_grad))
    # The warning is about changing a model's outputs in place, which no task does.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    mesh = init_device_mesh(device.type, (ranks.world_size(),))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    model.to_empty(device=device)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        own = tensor.detach()
        if isinstance(own, DTensor):
            own, first = own.to_local(), ranks.rank() * -(-len(stored[name]) // ranks.world_size())
            stored[name] = stored[name][first : first + len(own)]
        own.copy_(stored.pop(name))


def parallelise(model: nn.Module, blocks: Sequence[nn.Module], config: TrainConfig, device: torch.device) -> nn.Module:
    """Change `model` in place and move it to `device`. Returns what to call: `model`, or a wrapper around it."""
    sharded = is_sharded(config)
    if sharded or config.optimizer == "adamw8bit":  # neither takes channels-last weights
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    if config.gradient_checkpointing:
        for block in blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if sharded:
        shard(model, blocks, device)
    model.to(device, torch.float32)
    if ranks.world_size() > 1 and not sharded:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if config.compile:
        model.compile()
    return model


def unsharded(x: Tensor) -> Tensor:
    """All of `x`. If it is sharded, every rank must call this."""
    return x.full_tensor() if isinstance(x, DTensor) else x


def on_disk(x: Tensor, folder: Path) -> Tensor:
    """`x`, mapped from a nameless file in `folder`, so that it needs no memory."""
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".gathered-") as file:
        file.write(x.cpu().contiguous().numpy().data)
        file.flush()
        return torch.from_file(file.name, False, x.numel(), dtype=x.dtype).view(x.shape)


def local_shard(x: Tensor, like: Tensor) -> Tensor:
    """The inverse of `whole`: the part of `x` that this rank holds of `like`."""
    return (
        distribute_tensor(x, like.device_mesh, like.placements, src_data_rank=None) if isinstance(like, DTensor) else x
    )


@contextmanager
def editing(layer: nn.Embedding) -> Iterator[None]:
    """Inside, `layer.weight` is whole. Afterwards every rank has the first rank's changes to it."""
    kept = layer.weight
    layer.weight = nn.Parameter(edited := unsharded(kept.detach()).clone())
    try:
        yield
    finally:
        layer.weight = kept
    if ranks.world_size() > 1:
        dist.broadcast(edited, 0)
    kept.detach().copy_(local_shard(edited, kept))
