"""The kinds of linear layer that an `InferenceBlock` can be given, and a packed convolution, all for a CPU.

The CPU's kernels (oneDNN, also called MKLDNN) need a weight in a memory layout of their own, and torch converts it on
every call. With the few rows of a decode step, or the few frames of a tokenizer pass, that takes much of the time.
The packed layers convert, or pack, a copy of the weight once.

They are swapped into a model from outside, and can't be trained. Each must be rebuilt when the original weight changes.
The operators are private to torch, so only this file names them. Ask `available` first: it tests that they still work.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# oneDNN chooses a weight's layout for an expected input size. Inputs of other sizes work too.
ROWS_HINT = 16  # a linear layer's rows; the layout chosen for 16 is also the best for 1 and for 256
FRAMES_HINT = 4  # a convolution's batch size
SIDE_HINT = 32  # a convolution's height and width
# An input that wants another layout has the weight converted at every call, which can take 30 times as long as a small
# convolution itself. So a weight of up to this many values is packed for the shapes that it really gets.
REPACKED_UP_TO = 1 << 18

# oneDNN can fuse an activation into a layer. This is its name, scalar arguments and algorithm, for no activation.
NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")


class Linear(nn.Module):
    """A linear layer without bias. A subclass is built from a weight [out, in], and implements `forward`."""

    def plus(self, residual: Tensor, x: Tensor) -> Tensor:
        """Return a new tensor: `residual` plus the output for `x`."""
        return self.forward(x).add_(residual)

    def unpack(self) -> Tensor:
        """Return the weight. Only the layers that keep its values can."""
        raise NotImplementedError


class PlainLinear(Linear):
    """An ordinary matrix product. For a small weight, it is the cheapest to call."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.transposed = weight.detach().T.contiguous()

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.transposed

    def plus(self, residual: Tensor, x: Tensor) -> Tensor:
        return torch.addmm(residual, x, self.transposed)


class PackedLinear(Linear):
    """Holds a packed copy of `weight`."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), ROWS_HINT)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, None, *NO_ACTIVATION)

    def unpack(self) -> Tensor:
        return self.packed.to_dense()


class Bfloat16Linear(PackedLinear):
    """Multiplies in bfloat16, from float32 to float32."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight.bfloat16())

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.bfloat16()).float()


class HalfLinear(Linear):
    """Like `PackedLinear`, but it stores the weight in float16, and still computes in float32.

    A decode step is bound by memory bandwidth, so reading half the bytes makes it much faster.
    """

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        # torch warns that this operator is deprecated. `half_available` will notice when it is gone.
        with warnings.catch_warnings(action="ignore"):
            self.packed = torch.ops.quantized.linear_prepack_fp16(weight.detach().contiguous(), None)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.quantized.linear_dynamic_fp16(x, self.packed)

    def unpack(self) -> Tensor:
        weight, _ = torch.ops.quantized.linear_unpack_fp16(self.packed)
        return weight


@functools.cache
def half_available() -> bool:
    """Return whether this build of torch can run `HalfLinear`, and does so without rounding the input to float16."""
    x = torch.tensor([[1 / 3, 1e-9, 1e9, 0]])  # float16 would round the first, flush the second and overflow the third
    try:
        identity = HalfLinear(torch.eye(4))
        return torch.equal(identity(x), x)
    except (AttributeError, RuntimeError, TypeError):
        return False


def can_halve(weight: Tensor) -> bool:
    """Return whether `HalfLinear` can store `weight` with no more error than float32 has on its largest value.

    That holds for weights that were published in 16 bits.
    """
    if weight.dtype != torch.float32 or not half_available():
        return False
    error = (weight.half() - weight).abs().max()
    float32_rounding = weight.abs().max() * 2**-23
    return bool(error <= float32_rounding)


def smallest_exact_linear(weight: Tensor) -> Linear:
    """Return a `HalfLinear` if `weight` fits in one, and otherwise a `PackedLinear`."""
    return HalfLinear(weight) if can_halve(weight) else PackedLinear(weight)


class PackedConv(nn.Module):
    """A convolution or transposed convolution that holds a packed copy of `conv`'s weight. It works channels-last."""

    def __init__(self, conv: nn.Conv2d | nn.ConvTranspose2d) -> None:
        super().__init__()
        self.bias = conv.bias
        self.shape: tuple[Any, ...]  # the convolution's geometry, in the order that the operators take it
        if conv.transposed:
            reorder = torch.ops.mkldnn._reorder_convolution_transpose_weight
            self.convolve = torch.ops.mkldnn._convolution_transpose_pointwise
            self.shape = (conv.padding, conv.output_padding, conv.stride, conv.dilation, conv.groups)
        else:
            reorder = torch.ops.mkldnn._reorder_convolution_weight
            self.convolve = torch.ops.mkldnn._convolution_pointwise
            self.shape = (conv.padding, conv.stride, conv.dilation, conv.groups)
        pack = functools.partial(reorder, conv.weight.detach(), *self.shape)  # takes the input's shape
        self.packed_for: Callable[[torch.Size], Tensor]
        if conv.weight.numel() <= REPACKED_UP_TO:
            self.packed_for = functools.lru_cache(maxsize=2)(pack)
        else:
            packed = pack([FRAMES_HINT, conv.in_channels, SIDE_HINT, SIDE_HINT])
            self.packed_for = lambda _: packed

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return self.convolve(x, self.packed_for(x.shape), self.bias, *self.shape, *NO_ACTIVATION)


@functools.cache
@torch.no_grad()
def available() -> bool:
    """Return whether this build of torch has the oneDNN operators, and they agree with the ordinary layers."""
    weight = torch.arange(12.0).view(3, 4)
    x = torch.ones(2, 1, 4)
    image = torch.arange(32.0).view(1, 2, 4, 4) / 32
    with torch.random.fork_rng([]):  # initialising these must not advance the caller's RNG
        convs = (nn.Conv2d(2, 3, 3, padding=1), nn.ConvTranspose2d(2, 3, 4, stride=2, padding=1))
    try:
        packed_linear = PackedLinear(weight)
        if not torch.equal(packed_linear(x), F.linear(x, weight)):
            return False
        for conv in convs:
            packed_conv = PackedConv(conv)
            if not torch.allclose(packed_conv(image), conv(image), atol=1e-5):
                return False
    except (AttributeError, RuntimeError, TypeError):
        return False
    return True


@functools.cache
def bfloat16_available() -> bool:
    """Return whether `PackedLinear` and `PackedConv` can take bfloat16, on instructions that are made for it.

    oneDNN also accepts it on any processor with AVX-512, but emulates it there, more slowly than float32.
    """
    if not available() or not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return False
    is_x86 = torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return not is_x86 or torch.cpu._is_avx512_bf16_supported()
