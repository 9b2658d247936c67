"""Layers whose weights are laid out once for oneDNN's kernels.

With the few rows of a decode step, or the few frames of a pass, torch spends much of each call rearranging the weight.
The operators used here are private to torch, so nothing outside this file names them.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROWS_HINT = 16  # the layout chosen for 16 rows is also the best at 1 and at 256
FRAMES_HINT, SIDE_HINT = 4, 32


class PackedLinear(nn.Module):
    """Holds a copy of `weight` [out, in], so it must be rebuilt when that changes. For inference only."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), ROWS_HINT)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, None, "none", [], "")


class PackedConv(nn.Module):
    """Likewise for `conv`, on channels-last pictures."""

    def __init__(self, conv: nn.Conv2d | nn.ConvTranspose2d) -> None:
        super().__init__()
        ops, weight, self.bias = torch.ops.mkldnn, conv.weight.detach(), conv.bias
        self.shape: tuple[Any, ...] = conv.padding, conv.stride, conv.dilation, conv.groups
        reorder, self.convolve = ops._reorder_convolution_weight, ops._convolution_pointwise
        if conv.transposed:
            reorder, self.convolve = ops._reorder_convolution_transpose_weight, ops._convolution_transpose_pointwise
            self.shape = conv.padding, conv.output_padding, *self.shape[1:]
        self.packed = reorder(weight, *self.shape, [FRAMES_HINT, conv.in_channels, SIDE_HINT, SIDE_HINT])

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return self.convolve(x, self.packed, self.bias, *self.shape, "none", [], "")


@functools.cache
@torch.no_grad()
def available() -> bool:
    """Whether this build of torch has the operators, and they still compute what we expect."""
    weight, x = torch.arange(12.0).view(3, 4), torch.ones(2, 1, 4)
    picture = torch.arange(32.0).view(1, 2, 4, 4) / 32
    with torch.random.fork_rng([]):
        convs = nn.Conv2d(2, 3, 3, padding=1), nn.ConvTranspose2d(2, 3, 4, stride=2, padding=1)
    try:
        linear_works = torch.equal(PackedLinear(weight)(x), F.linear(x, weight))
        return linear_works and all(PackedConv(conv)(picture).allclose(conv(picture), atol=1e-5) for conv in convs)
    except (AttributeError, RuntimeError, TypeError):
        return False
