"""Layers whose weights are laid out once for the CPU's kernels. They are put into a model from outside, for inference.

With the few rows of a decode step, or the few frames of a pass, torch spends much of each call rearranging the weight.
The operators used here are private to torch, so nothing outside this file names them.
"""

import functools
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .llama import Block, LayerCache, PositionInfo, apply_rope, attend

PACKED_FROM_WIDTH = 128  # in a narrower transformer, calling these kernels costs more than their products save
ROWS_HINT = 16  # the layout chosen for 16 rows is also the best at 1 and at 256
FRAMES_HINT, SIDE_HINT = 4, 32


class PackedLinear(nn.Module):
    """Holds a copy of `weight` [out, in], so it must be rebuilt when that changes. For inference only."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), ROWS_HINT)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, None, "none", [], "")


class HalfLinear(nn.Module):
    """Likewise, but it stores float16 and computes in float32. A decode step waits on memory, so it is much faster."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        with warnings.catch_warnings(action="ignore"):  # that the operator is deprecated; see `half_available`
            self.packed = torch.ops.quantized.linear_prepack_fp16(weight.detach().contiguous(), None)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x, self.packed)


@functools.cache
def half_available() -> bool:
    """Whether this build of torch has the operator, and it leaves its input in float32."""
    try:
        return torch.equal(HalfLinear(torch.eye(4))(x := torch.tensor([[1 / 3, 1e-9, 1e9, 0]])), x)
    except (AttributeError, RuntimeError, TypeError):
        return False


def can_halve(weight: Tensor) -> bool:
    """If float16 loses less of it than float32's own rounding would. So it is with weights published in 16 bits."""
    return half_available() and bool((weight.half() - weight).abs().max() <= weight.abs().max() * 2**-23)


def linear(weight: Tensor, half: bool) -> nn.Module:
    return HalfLinear(weight) if half and can_halve(weight) else PackedLinear(weight)


class PackedBlock(nn.Module):
    """A LLaMA `Block` as four packed products, as q/k/v and gate/up are fused. `half` allows `HalfLinear`."""

    def __init__(self, block: Block, half: bool = False) -> None:
        super().__init__()
        attention, mlp = block.self_attn, block.mlp
        qkv = [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
        self.heads, self.eps = [len(weight) // attention.head_size for weight in qkv], block.input_layernorm.eps
        gains = [block.input_layernorm.weight, block.post_attention_layernorm.weight]
        # The norms' gains are folded into the weights, unless those must stay within 16 bits.
        self.gains, folded = [gain if half else None for gain in gains], [1 if half else gain for gain in gains]
        self.qkv, self.out = linear(torch.cat(qkv) * folded[0], half), linear(attention.o_proj.weight, half)
        self.gate_up = linear(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]) * folded[1], half)
        self.down = linear(mlp.down_proj.weight, half)

    def forward(self, x: Tensor, place: PositionInfo, cache: LayerCache | None) -> Tensor:
        (H, K, _), width = self.heads, x.shape[2:]
        qkv = self.qkv(F.rms_norm(x, width, self.gains[0], self.eps)).unflatten(2, (H + 2 * K, -1)).transpose(1, 2)
        q, k = apply_rope(qkv[:, : H + K], place).split([H, K], 1)
        x = x + self.out(attend(q, k, qkv[:, H + K :], place, cache).transpose(1, 2).flatten(2))
        gate, up = self.gate_up(F.rms_norm(x, width, self.gains[1], self.eps)).chunk(2, -1)
        return x + self.down(F.silu(gate) * up)


class PackedConv(nn.Module):
    """A packed copy of `conv`, for channels-last pictures."""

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


def can_pack(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and available()
