"""Build faster, inference-only copies of the tokenizer and the transformer.

The fast paths are upsampling folded into convolutions, prepacked weights on a CPU, and CUDA graphs for the transformer
on a GPU. Outputs match the original's up to floating-point error.

A copy shares every weight whose layout it doesn't change. The original is not modified; train and save that one. When
its `signature` changes, the copy is stale and must be built again.
"""

import copy
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models import cuda_graphs, packed
from ..models.compressive_vq import CompressiveVQ
from ..models.dynamics import Sampler
from ..models.fused import FusedBlock, FusedTransformer
from ..models.fused_sampler import FusedSampler
from ..models.llama import Block
from ..models.vq import Stage, Upsample

M = TypeVar("M", bound=nn.Module)
PROBED_VALUES = 32
FUSED_UP_TO_WIDTH = 256  # a wider transformer spends its time reading weights, and gains more from packing them


def signature(module: nn.Module) -> object:
    """Return a fingerprint of `module`, which changes when a weight is replaced or written to. It reads every weight.

    Fused optimizers and writes through `.data` don't advance a tensor's `_version`, so the values count too.
    """
    parameters = list(module.parameters())
    sums = torch.stack([parameter.detach().sum(dtype=torch.float32) for parameter in parameters])
    return _versions(parameters), sums.nan_to_num().tolist()


def _versions(parameters: list[nn.Parameter]) -> list[tuple[int, int]]:
    return [(parameter.data_ptr(), parameter._version) for parameter in parameters]


class WeightWatch:
    """Tells whether the weights of `modules` are still those that they had when this was made."""

    def __init__(self, *modules: nn.Module) -> None:
        self.modules = nn.ModuleList(modules)
        self.submodules = list(self.modules.modules())
        self.members = self._members()
        parameters = list(self.modules.parameters())
        self.parameters = parameters
        self.signature = signature(self.modules)
        self.versions = _versions(parameters)
        # Views of a few values, spread evenly over each weight's memory. Joining them takes one call.
        self.probes = []
        for parameter in parameters:
            count = min(PROBED_VALUES, parameter.numel())
            stride = (parameter.numel() - 1) // max(count - 1, 1)
            self.probes.append(parameter.detach().as_strided([count], [stride]))
        self.probed = torch.cat(self.probes).nan_to_num()

    def _members(self) -> list[int]:
        """Return the ids of what each submodule holds. That takes a tenth of the time of walking `parameters()`."""
        children = [id(child) for module in self.submodules for child in module._modules.values()]
        return children + [id(weight) for module in self.submodules for weight in module._parameters.values()]

    def unchanged(self, thorough: bool) -> bool:
        """`thorough` reads every value. Otherwise a write through `.data` to a small part of a weight can be missed."""
        if thorough and signature(self.modules) != self.signature:
            return False
        if self._members() != self.members or _versions(self.parameters) != self.versions:
            return False
        return torch.equal(torch.cat(self.probes).nan_to_num(), self.probed)


def copy_sharing_weights(module: M) -> M:
    """Return a copy of `module` with the same parameter objects, whose submodules can be replaced independently."""
    already_copied = {id(parameter): parameter for parameter in module.parameters()}  # deepcopy reuses these as is
    return copy.deepcopy(module, already_copied)


def fold_upsampling(conv: nn.Conv2d) -> nn.ConvTranspose2d:
    """Return one transposed convolution that equals 2× nearest upsampling followed by the 3×3 `conv`.

    Upsampling turns an input pixel into a 2×2 block, which reaches 4×4 outputs. Its weight on each is the sum of the
    kernel entries that overlap the block. That is 16 products per input pixel instead of 4·9, or 4/9 of the arithmetic.
    """
    padded = F.pad(conv.weight, (1, 1, 1, 1))  # [out, in, 5, 5]
    kernel = F.avg_pool2d(padded, 2, stride=1, divisor_override=1)  # [out, in, 4, 4]: the sum of each 2×2 window
    kernel = kernel.flip(2, 3).transpose(0, 1)  # a transposed convolution takes it mirrored, and as [in, out, 4, 4]
    folded = nn.ConvTranspose2d(conv.in_channels, conv.out_channels, 4, stride=2, padding=1, device="meta")
    folded.weight = nn.Parameter(kernel)
    folded.bias = conv.bias
    return folded


def fast_tokenizer(tokenizer: CompressiveVQ) -> CompressiveVQ:
    """Return an inference copy of `tokenizer`, with upsampling folded and every convolution packed or channels-last."""
    fast = copy_sharing_weights(tokenizer)

    stages = [module for module in fast.modules() if isinstance(module, Stage)]
    for stage in stages:
        if len(stage.upsamplers) == 0:
            continue
        upsample = stage.upsamplers[0]
        if isinstance(upsample, Upsample):
            stage.upsamplers[0] = fold_upsampling(upsample.conv)

    pack_convolutions(fast)
    return fast


def pack_convolutions(fast: nn.Module) -> None:
    """Replace each convolution of the inference copy `fast` with a packed one, or else make it channels-last."""
    for name, module in list(fast.named_modules()):
        if not isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            continue
        if packed.can_pack(module.weight):
            fast.set_submodule(name, packed.PackedConv(module))
        else:
            channels_last = module.weight.contiguous(memory_format=torch.channels_last)
            module.weight = nn.Parameter(channels_last)


def compile_step(sampler: Sampler, **options: Any) -> None:
    """Replace `sampler`'s decode step with a compiled one. `options` go to torch.compile.

    Compilation happens at the first call. If it fails, for lack of Triton say, the step warns and then runs eagerly.
    It takes the place of any CUDA graphs, and compiles again for each new shape, so `fast_sampler` doesn't use it.
    """
    cuda_graphs.disable(sampler.transformer)
    eager = sampler.next_code
    compiled = torch.compile(eager, dynamic=False, **options)

    def next_code(*arguments: Any) -> tuple[Tensor, Tensor]:
        try:
            return compiled(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            warnings.warn(f"the decode step did not compile, so it runs eagerly: {error}", stacklevel=1)
            sampler.next_code = eager  # type: ignore[method-assign]
            sampler.static_shapes = False
            return eager(*arguments)

    sampler.next_code = next_code  # type: ignore[method-assign, assignment]
    sampler.static_shapes = True


def fuse(sampler: Sampler, make_block: Callable[[Block], FusedBlock] = FusedBlock) -> None:
    """Give `sampler` the fast path for narrow models on a CPU. A MaskGIT one keeps its own way of decoding."""
    sampler.transformer = FusedTransformer(sampler.transformer, make_block)  # type: ignore[assignment]
    if type(sampler) is Sampler:
        sampler.__class__ = FusedSampler


def fast_sampler(sampler: Sampler) -> Sampler:
    """Return an inference copy of `sampler`: with CUDA graphs on a GPU, and fused or packed on a CPU."""
    fast = copy_sharing_weights(sampler)
    head_weight = next(sampler.head.parameters())
    width = head_weight.shape[1]
    if cuda_graphs.can_capture(head_weight):
        two_frames = 2 * (1 + sampler.layout.frame_tokens)  # MaskGIT's first pass reads the frame before too
        cuda_graphs.enable(fast.transformer, max_tokens=two_frames)
    elif head_weight.is_cpu and head_weight.dtype == torch.float32 and width <= FUSED_UP_TO_WIDTH:
        fuse(fast)
    elif packed.can_pack(head_weight) and width >= packed.PACKED_FROM_WIDTH:
        blocks = [module for module in sampler.modules() if isinstance(module, Block)]
        fast.transformer.layers = nn.ModuleList(packed.PackedBlock(block) for block in blocks)
        fast.head = packed.PackedLinear(head_weight)
    return fast
