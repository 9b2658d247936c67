"""Faster twins of the models, for inference. They give the plain models' results to rounding.

A twin shares every weight that it doesn't rearrange, and the plain model is left as it was: that is the one to
train and to save. `signature` tells when a twin has gone stale.
"""

import copy
import warnings
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models import packed
from ..models.compressive_vq import CompressiveVQ
from ..models.dynamics import Sampler
from ..models.llama import Block
from ..models.vq import Stage, Upsample

M = TypeVar("M", bound=nn.Module)


def signature(module: nn.Module) -> object:
    """Changes when a weight is replaced or written to."""
    parameters = list(module.parameters())
    # Fused optimizers and `.data` write without counting a new version, so look at some of each weight too.
    glimpse = torch.cat([p.detach()[0].flatten()[:16] for p in parameters])
    return [(p.data_ptr(), p._version) for p in parameters], glimpse.tolist()


def twin(module: M) -> M:
    """New modules around the same weights."""
    return copy.deepcopy(module, {id(p): p for p in module.parameters()})


def fold_upsampling(conv: nn.Conv2d) -> nn.ConvTranspose2d:
    """Nearest 2× upsampling and then `conv` (3×3), as one transposed convolution with 4/9 of the arithmetic.

    An input pixel becomes a 2×2 block, so it reaches 4×4 outputs, each through the sum of the taps that land on it.
    """
    folded = nn.ConvTranspose2d(conv.in_channels, conv.out_channels, 4, stride=2, padding=1, device="meta")
    sums = F.avg_pool2d(F.pad(conv.weight, (1, 1, 1, 1)), 2, stride=1, divisor_override=1)
    folded.weight, folded.bias = nn.Parameter(sums.flip(2, 3).transpose(0, 1)), conv.bias
    return folded


def fast_tokenizer(tokenizer: CompressiveVQ) -> CompressiveVQ:
    tuned = twin(tokenizer)
    for module in list(tuned.modules()):
        if isinstance(module, Stage) and module.upsamplers and isinstance(up := module.upsamplers[0], Upsample):
            module.upsamplers[0] = fold_upsampling(up.conv)
    for name, module in list(tuned.named_modules()):
        if not isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            continue
        if packed.can_pack(module.weight):
            tuned.set_submodule(name, packed.PackedConv(module))
        else:
            module.weight = nn.Parameter(module.weight.contiguous(memory_format=torch.channels_last))
    return tuned


def compile_step(sampler: Sampler, **options: Any) -> None:
    """Compile the decode step, at its first call. If this machine can't (it lacks Triton, say), it runs eagerly."""
    eager, compiled = sampler.next_code, torch.compile(sampler.next_code, dynamic=False, **options)

    def next_code(*arguments: Any) -> tuple[Tensor, Tensor]:
        try:
            return compiled(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            warnings.warn(f"the decode step did not compile, so it runs eagerly: {error}", stacklevel=1)
            sampler.next_code, sampler.static_shapes = eager, False  # type: ignore[method-assign]
            return eager(*arguments)

    sampler.next_code, sampler.static_shapes = next_code, True  # type: ignore[method-assign, assignment]


def fast_sampler(sampler: Sampler) -> Sampler:
    tuned, weight = twin(sampler), next(sampler.head.parameters())
    if weight.is_cuda:
        compile_step(tuned)
    elif packed.can_pack(weight) and weight.shape[1] >= packed.PACKED_FROM_WIDTH:
        blocks = [module for module in sampler.modules() if isinstance(module, Block)]
        tuned.transformer.layers = nn.ModuleList(map(packed.PackedBlock, blocks))
        tuned.head = packed.PackedLinear(weight)
    return tuned
