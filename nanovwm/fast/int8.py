"""int8 linear layers and convolutions for inference on a CPU, with dynamic quantisation of their inputs.

A weight is rounded once, with a scale for each output channel. An input is rounded at every call, with a scale for each
token or each image, so no calibration data is needed and no row of a batch affects another. oneDNN multiplies the
integers, and everything between the layers stays in float32.

Design choices:
- A transformer's activations have a few channels far larger than the rest, which would leave the rest only a few
  levels. So `Int8Linear` rotates each group of channels by a Hadamard matrix, which spreads an outlier over its group,
  and rotates the weight to match (as in QuaRot, Ashkboos et al., 2024).
- The kernels are given unsigned inputs and no zero point, and its effect is subtracted here. That is their fastest
  case. With signed inputs, oneDNN may fall back on a reference loop that is hundreds of times slower.
- Without VNNI instructions, the kernels add pairs of products in 16 bits, which saturate silently. Inputs then get
  7 bits, which always fit. oneDNN is also slow there for the few rows of a decode step, so FBGEMM multiplies those.

The layers are swapped into a model from outside, and can't be trained or saved. The operators are private to torch, so
no other file names them. Ask `input_bits` first: it tests that they still work.
"""

import functools
import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .layers import FRAMES_HINT, NO_ACTIVATION, ROWS_HINT, SIDE_HINT, Linear

ROTATED_CHANNELS = 32  # in a group. A larger one spreads outliers further, and takes more arithmetic
LEAST_SCALE = 1e-30  # so that zeros are not divided by zero
# Adding this to a small float32 rounds it to an integer, and leaves that integer in the low bits. Taking the low byte
# of those is several times faster than torch's conversion from float32 to uint8.
ROUNDER = 2.0**23
FLOAT_OUTPUT = (1.0, 0, torch.float32, *NO_ACTIVATION)  # the output's scale, zero point, dtype and activation


def quantized_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return `weight` [out, ...] as integers from -127 to 127, still in float32, and their scales [out]."""
    rows = weight.flatten(1)
    scales = (rows.abs().amax(dim=1) / 127).clamp(min=LEAST_SCALE)
    integers = (rows / scales[:, None]).round_()
    return integers.view(weight.shape), scales


def hadamard(size: int) -> Tensor:
    """Return the orthogonal Hadamard matrix [size, size], for a power of two."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix / size**0.5


class OneDNNProduct:
    """Multiplies x / largest, which is from -1 to 1, by the weight `integers` [out, in] times `scales` [out]."""

    def __init__(self, integers: Tensor, scales: Tensor, bits: int) -> None:
        outputs, inputs = integers.shape
        self.packed = torch.ops.onednn.qlinear_prepack(integers.to(torch.int8), [ROWS_HINT, inputs])

        # An input from -1 to 1 becomes an integer within `steps` of `zero_point`. The kernel's scales and bias undo it.
        zero_point = 2 ** (bits - 1)
        self.steps = zero_point - 1
        self.offset = torch.tensor([ROUNDER + zero_point], dtype=torch.float32)
        scales = scales / self.steps
        bias = -zero_point * integers.sum(dim=1) * scales
        self.constants = (scales, torch.zeros(outputs, dtype=torch.int64), bias, *FLOAT_OUTPUT)

    def __call__(self, x: Tensor, largest: Tensor) -> Tensor:
        rounded = torch.addcdiv(self.offset, x, largest, value=self.steps)
        integers = rounded.view(torch.int32).to(torch.uint8)
        return torch.ops.onednn.qlinear_pointwise.default(integers, 1.0, 0, self.packed, *self.constants)


class FBGEMMProduct:
    """The same product, by a kernel that rounds its input itself. Without VNNI it takes half the time for one row."""

    def __init__(self, integers: Tensor, scales: Tensor, bits: int) -> None:
        zero_points = torch.zeros(len(scales), dtype=torch.int64)
        # torch warns that quantised tensors are deprecated. `fbgemm_available` will notice when they are gone.
        with warnings.catch_warnings(action="ignore"):
            weight = torch._make_per_channel_quantized_tensor(integers.to(torch.int8), scales.double(), zero_points, 0)
            self.packed = torch.ops.quantized.linear_prepack(weight, None)
        self.zero_point = 2 ** (bits - 1)

    def __call__(self, x: Tensor, largest: Tensor) -> Tensor:
        kernel = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default
        return kernel(x / largest, 1 / (self.zero_point - 1), self.zero_point, self.packed)


@functools.cache
def fbgemm_available() -> bool:
    ones = torch.ones(2, 2)
    try:
        return torch.allclose(FBGEMMProduct(ones, ones[0], 7)(ones, ones[:, :1]), ones @ ones)
    except (AttributeError, RuntimeError, TypeError):
        return False


class Int8Linear(Linear):
    """A linear layer without bias, from `weight` [out, in]. Its inputs are rounded to `bits`."""

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def __init__(self, weight: Tensor, bits: int) -> None:
        super().__init__()
        self.group = math.gcd(weight.shape[1], ROTATED_CHANNELS)
        self.rotation = hadamard(self.group)
        integers, scales = quantized_weight(self.rotated(weight.float()))
        product = FBGEMMProduct if bits == 7 and fbgemm_available() else OneDNNProduct
        self.product = product(integers, scales, bits)

    def rotated(self, x: Tensor) -> Tensor:
        return torch.mm(x.reshape(-1, self.group), self.rotation).view_as(x)

    def forward(self, x: Tensor) -> Tensor:
        x = self.rotated(x)
        largest = x.abs().amax(dim=-1, keepdim=True)  # [..., 1]. If it is 0, so is the output, whatever the integers
        return self.product(x, largest).mul_(largest)


class Int8Conv(nn.Module):
    """A convolution of stride 1 and padding 1, from `weight` [out, in, k, k]. It works channels-last.

    Most of its inputs come from a SiLU and are barely negative, so each image gets a zero point as well as a scale.
    """

    GEOMETRY = ([1, 1], [0, 0], [1, 1], 1)  # the kernel's stride, padding, dilation and groups

    @torch.no_grad()
    def __init__(self, weight: Tensor, bias: Tensor, bits: int) -> None:
        super().__init__()
        outputs, inputs = weight.shape[:2]
        integers, scales = quantized_weight(weight.float())
        hint = [FRAMES_HINT, inputs, SIDE_HINT, SIDE_HINT]
        self.packed = torch.ops.onednn.qconv_prepack(integers.to(torch.int8), scales, 1.0, 0, *self.GEOMETRY, hint)
        self.constants = (scales, torch.zeros(outputs, dtype=torch.int64), None, *self.GEOMETRY, *FLOAT_OUTPUT)
        self.steps = 2**bits - 2  # one to spare, since the zero point is rounded up
        self.weight_sums = integers.sum(dim=(1, 2, 3)) * scales  # [out]: the output for an input of ones
        self.bias = bias.detach().float()

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(0, 2, 3, 1).float().contiguous()  # [B, h, w, in]
        B, h, w, inputs = x.shape
        low = x.amin(dim=(1, 2, 3), keepdim=True).clamp_max_(0)  # [B, 1, 1, 1]
        high = x.amax(dim=(1, 2, 3), keepdim=True).clamp_min_(0)
        scale = ((high - low) / self.steps).clamp_min_(LEAST_SCALE)
        zero_point = (-low / scale).ceil_()

        padded = zero_point.to(torch.uint8).expand(B, h + 2, w + 2, inputs).contiguous()
        padded[:, 1:-1, 1:-1] = (x / scale).add_(zero_point + ROUNDER).view(torch.int32)
        y = torch.ops.onednn.qconv_pointwise.default(padded.permute(0, 3, 1, 2), 1.0, 0, self.packed, *self.constants)

        offset = self.bias - scale * zero_point * self.weight_sums  # [B, 1, 1, out]
        y.permute(0, 2, 3, 1).mul_(scale).add_(offset)
        return y


class Int8Upsample(nn.Module):
    """The transposed convolution `conv`, of size 4, stride 2 and padding 1, for which oneDNN has no operator here.

    Each output depends on 2×2 inputs, and on one of four parts of the kernel, by whether its row and column are odd.
    So it is a 2×2 convolution with four times the channels, which are then interleaved.
    """

    def __init__(self, conv: nn.ConvTranspose2d, bits: int) -> None:
        super().__init__()
        assert conv.bias is not None
        weight = conv.weight.unflatten(3, (2, 2)).unflatten(2, (2, 2))  # [in, out, input row, row, input col, col]
        weight = weight.flip(2, 4).permute(1, 3, 5, 0, 2, 4)  # [out, row, col, in, input row, input col]
        self.conv = Int8Conv(weight.flatten(0, 2), conv.bias.repeat_interleave(4), bits)

    def forward(self, x: Tensor) -> Tensor:
        y = F.pixel_shuffle(self.conv(x), 2)  # [B, out, 2·h + 2, 2·w + 2]
        return y[:, :, 1:-1, 1:-1].contiguous(memory_format=torch.channels_last)


def kernels_work(bits: int) -> bool:
    """Return whether the layers are right when every input and weight is the largest integer, the worst for a sum."""
    x = torch.zeros(2, 64)
    x[:, ::ROTATED_CHANNELS] = 1  # its rotation is the same in every channel
    image = torch.ones(1, 64, 4, 4)
    weight = torch.ones(16, 64, 3, 3)
    try:
        linear = Int8Linear(x, bits)
        conv = Int8Conv(weight, torch.zeros(16), bits)
        linear_works = torch.allclose(linear(x), x @ x.T, rtol=1e-3)
        return linear_works and torch.allclose(conv(image), F.conv2d(image, weight, padding=1), rtol=1e-3)
    except (AttributeError, RuntimeError, TypeError):
        return False


@functools.cache
@torch.autocast("cpu", enabled=False)
def input_bits() -> int:
    """Return the bits that inputs can have on this processor: 8, 7 without VNNI, or 0 if it has no fast kernels."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return 0
    for bits in (8, 7):
        if kernels_work(bits):
            return bits
    return 0
