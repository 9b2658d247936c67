"""A faster tokenizer for inference: upsampling folded into convolutions, and prepacked weights on a CPU.

In int8 or bfloat16, only the decoders' inner convolutions are rounded, which are nearly all of their arithmetic. The
encoders stay in float32, so a frame has the same codes in every precision.
"""

import copy
from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.compressive_vq import CompressiveVQ
from ..models.vq import ResnetBlock, Upsample
from . import layers
from .int8 import Int8Conv, Int8Upsample, input_bits

M = TypeVar("M", bound=nn.Module)
Conv = nn.Conv2d | nn.ConvTranspose2d


def fast_tokenizer(tokenizer: CompressiveVQ, make_conv: Callable[[Conv], nn.Module] | None) -> CompressiveVQ:
    """Return an inference copy of `tokenizer`. `make_conv` gives the decoders' layers of lower precision, if any."""
    fast = copy_sharing_weights(tokenizer)
    rounded = make_conv or (lambda conv: conv)
    for decoder in (fast.decoder, fast.cond_decoder):
        for name, module in list(decoder.named_modules()):
            if isinstance(module, ResnetBlock):
                decoder.set_submodule(f"{name}.conv1", rounded(module.conv1))
                decoder.set_submodule(f"{name}.conv2", rounded(module.conv2))
            elif isinstance(module, Upsample):
                decoder.set_submodule(name, rounded(fold_upsampling(module.conv)))

    for name, module in list(fast.named_modules()):
        if not isinstance(module, Conv):
            continue
        if module.weight.is_cpu and module.weight.dtype == torch.float32 and layers.available():
            fast.set_submodule(name, layers.PackedConv(module))
        else:
            module.weight = nn.Parameter(module.weight.contiguous(memory_format=torch.channels_last))
    return fast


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


class InBfloat16(nn.Module):
    """Run a `layer` with bfloat16 weights, from float32 to float32."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.bfloat16()).float()


def bfloat16_conv(conv: Conv) -> nn.Module:
    rounded: Conv = copy.deepcopy(conv).bfloat16()
    layer = layers.PackedConv(rounded) if rounded.weight.is_cpu else rounded
    return InBfloat16(layer)


def int8_conv(conv: Conv) -> nn.Module:
    if isinstance(conv, nn.ConvTranspose2d):
        return Int8Upsample(conv, input_bits())
    assert conv.bias is not None
    return Int8Conv(conv.weight, conv.bias, input_bits())
