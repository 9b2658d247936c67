"""Apply DDP or FSDP2, gradient checkpointing and torch.compile to a model, from outside it.

None of them changes the names of the model's parameters, so what is saved never depends on how it was trained.
Under FSDP each parameter is a DTensor that is sharded along its first dimension: a rank holds some of its rows.
"""

import copy
import functools
import math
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
from ..formats.weights import own_weights
from .config import TrainConfig


def is_sharded(config: TrainConfig) -> bool:
    """Return whether the run uses FSDP. With one rank there is nothing to shard, whatever the config says."""
    return config.parallel == "fsdp" and ranks.world_size() > 1


def parallelise(model: nn.Module, blocks: Sequence[nn.Module], config: TrainConfig, device: torch.device) -> nn.Module:
    """Prepare `model` for training on `device`, in place. Return the module to call: `model`, or its DDP wrapper.

    `blocks` are the units of FSDP's sharding and of gradient checkpointing.
    """
    sharded = is_sharded(config)
    if sharded or config.optimizer == "adamw8bit":  # neither supports channels-last weights
        model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    if config.gradient_checkpointing:
        for block in blocks:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    if sharded:
        shard(model, blocks, device)
        model.to(device, torch.float32)
    else:
        own_weights(model, device, torch.float32)
    if ranks.world_size() > 1 and not sharded:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    if config.compile:
        model.compile()
    return model


def shard(model: nn.Module, blocks: Sequence[nn.Module], device: torch.device) -> None:
    """Apply FSDP to `model` in place.

    The weights may be memory-mapped from a file that is larger than memory. So the model is sharded while it is empty,
    on the meta device, and then each rank copies in only its own rows.
    """
    full_tensors = {name: tensor.detach() for name, tensor in parameters_and_buffers(model)}
    for parameter in model.parameters():
        empty = nn.Parameter(torch.empty(parameter.shape, device="meta"), parameter.requires_grad)
        torch.utils.swap_tensors(parameter, empty)  # in place, so that tied weights stay tied

    # The warning is about changing a model's outputs in place, which no task does.
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
    mesh = init_device_mesh(device.type, (ranks.world_size(),))
    for module in (*blocks, model):  # the model comes last, and takes the parameters that are in no block
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    model.to_empty(device=device)

    for name, tensor in parameters_and_buffers(model):
        source = full_tensors.pop(name)  # popped, so that each is freed once it has been copied
        target = tensor.detach()
        if isinstance(target, DTensor):  # buffers are not sharded
            target = target.to_local()
            rows_per_rank = math.ceil(len(source) / ranks.world_size())
            first_row = ranks.rank() * rows_per_rank
            source = source[first_row : first_row + len(target)]
        target.copy_(source)


def parameters_and_buffers(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def unsharded(x: Tensor) -> Tensor:
    """Return all of `x`. If it is sharded this is an all-gather, so every rank must call it."""
    if isinstance(x, DTensor):
        return x.full_tensor()
    return x


def local_shard(x: Tensor, like: Tensor) -> Tensor:
    """Return `x` sharded in the same way as `like`. This is the inverse of `unsharded`, and needs no communication."""
    if isinstance(like, DTensor):
        return distribute_tensor(x, like.device_mesh, like.placements, src_data_rank=None)
    return x


class Copier:
    """Makes copies of a model as it was before `parallelise` changed it: unsharded, unwrapped and not compiled."""

    def __init__(self, model: nn.Module, spill_folder: Path | None) -> None:
        """With a `spill_folder`, a copy's weights are all memory-mapped, so that no rank holds the whole model."""
        self.model = model
        self.spill_folder = spill_folder
        # The unchanged modules, with weights on the meta device, where they take no memory.
        self.empty = with_weights(model, {name: parameter.to("meta") for name, parameter in model.named_parameters()})
        self.mapped: dict[str, Tensor] = {}  # the frozen weights, which are still mapped from the pretrained files
        if spill_folder is not None:
            for name, parameter in model.named_parameters():
                if not parameter.requires_grad:
                    self.mapped[name] = parameter.detach()

    def copy(self, replacements: dict[str, Tensor]) -> nn.Module | None:
        """Return a copy on rank 0, and None on the others. All must call this: each weight is gathered from them."""
        weights = dict(self.mapped)
        for name, parameter in self.model.named_parameters():
            if name in self.mapped:
                continue
            weight = unsharded(replacements.get(name, parameter).detach())
            if ranks.rank() == 0:
                weights[name] = weight if self.spill_folder is None else on_disk(weight, self.spill_folder)
        if ranks.rank() != 0:
            return None
        return with_weights(self.empty, weights).eval()


def with_weights(model: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
    """Return a copy of `model` whose parameters are `weights`, by name. It shares their memory."""
    # deepcopy looks each object up in `memo` by its id, and uses what it finds there instead of making a copy.
    memo = {}
    for name, parameter in model.named_parameters():
        memo[id(parameter)] = nn.Parameter(weights[name].detach(), parameter.requires_grad)
    return copy.deepcopy(model, memo)


def on_disk(x: Tensor, folder: Path) -> Tensor:
    """Return a copy of `x` that is memory-mapped from a temporary file in `folder`, so that it needs no memory.

    The file's name is removed at once. Its data lasts for as long as the returned tensor does.
    """
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".gathered-") as file:
        file.write(x.cpu().contiguous().numpy().data)
        file.flush()
        flat = torch.from_file(file.name, shared=False, size=x.numel(), dtype=x.dtype)
        return flat.view(x.shape)


@contextmanager
def editing(layer: nn.Embedding) -> Iterator[None]:
    """Let the caller edit `layer.weight` unsharded. Afterwards every rank has the changes that rank 0 made."""
    parameter = layer.weight
    edited = unsharded(parameter.detach()).clone()
    layer.weight = nn.Parameter(edited)
    try:
        yield
    finally:
        layer.weight = parameter  # the optimizer, DDP and FSDP all refer to this object
    if ranks.world_size() > 1:
        dist.broadcast(edited, src=0)
    parameter.detach().copy_(local_shard(edited, parameter))
