"""Faster CPU inference with prepacked weights: linear layers, convolutions and a fused LLaMA block.

The CPU's kernels (oneDNN, also called MKLDNN) need a weight in a memory layout of their own, and torch converts it on
every call. With the few rows of a decode step, or the few frames of a tokenizer pass, that takes much of the time.
These layers convert, or pack, a copy of the weight once.

They are swapped into a model from outside, and can't be trained. Each must be rebuilt when the original weight changes.
The operators are private to torch, so only this file names them. Ask `can_pack` first: it tests that they still work.

Shapes are those of llama.py.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .llama import Block, LayerCache, PositionInfo, apply_rope, attend

PACKED_FROM_WIDTH = 128  # in a narrower transformer, calling these kernels costs more than they save

# oneDNN chooses a weight's layout for an expected input size. Inputs of other sizes work too.
ROWS_HINT = 16  # a linear layer's rows; the layout chosen for 16 is also the best for 1 and for 256
FRAMES_HINT = 4  # a convolution's batch size
SIDE_HINT = 32  # a convolution's height and width
# An input that wants another layout has the weight converted at every call, which can take 30 times as long as a small
# convolution itself. So a weight of up to this many values is packed for the shapes that it really gets.
REPACKED_UP_TO = 1 << 18

# oneDNN can fuse an activation into a layer. This is its name, scalar arguments and algorithm, for no activation.
NO_ACTIVATION: tuple[Any, ...] = ("none", [], "")


class PackedLinear(nn.Module):
    """A linear layer without bias, which holds a packed copy of `weight` [out, in]."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), ROWS_HINT)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, None, *NO_ACTIVATION)

    def unpack(self) -> Tensor:
        return self.packed.to_dense()


class HalfLinear(nn.Module):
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


def linear(weight: Tensor, half: bool) -> HalfLinear | PackedLinear:
    """Return a `HalfLinear` for `weight` if `half` allows one and the weight fits, and otherwise a `PackedLinear`."""
    if half and can_halve(weight):
        return HalfLinear(weight)
    return PackedLinear(weight)


class PackedBlock(nn.Module):
    """A LLaMA `Block` in four packed matrix products instead of seven: q, k and v are fused, and so are gate and up.

    `half` allows weights to be stored in float16, where they fit. `make_linear` gives other layers in their place, such
    as quantised ones. Those take float32, whatever the block's dtype.
    """

    def __init__(self, block: Block, half: bool = False, make_linear: Callable[[Tensor], Any] | None = None) -> None:
        super().__init__()
        attention = block.self_attn
        mlp = block.mlp
        qkv_weights = [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
        self.heads = [len(weight) // attention.head_size for weight in qkv_weights]  # H, K, K
        self.eps = block.input_layernorm.eps

        qkv_weight = torch.cat(qkv_weights)
        gate_up_weight = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
        attention_gain = block.input_layernorm.weight
        mlp_gain = block.post_attention_layernorm.weight
        self.gains: list[Tensor | None]  # what the two RMSNorms still have to multiply by
        if make_linear is not None:  # copies, since the block's may be memory-mapped
            self.gains = [gain.detach().to(torch.float32, copy=True) for gain in (attention_gain, mlp_gain)]
        elif half:  # a weight times a gain would no longer fit in float16
            self.gains = [attention_gain, mlp_gain]
        else:  # fold each norm's gain into the weight that follows it
            self.gains = [None, None]
            qkv_weight = qkv_weight * attention_gain
            gate_up_weight = gate_up_weight * mlp_gain

        if make_linear is None:
            make_linear = functools.partial(linear, half=half)
        self.qkv = make_linear(qkv_weight)
        self.out = make_linear(attention.o_proj.weight)
        self.gate_up = make_linear(gate_up_weight)
        self.down = make_linear(mlp.down_proj.weight)

    def forward(self, x: Tensor, place: PositionInfo, cache: LayerCache | None) -> Tensor:
        H, K, _ = self.heads
        attention_gain, mlp_gain = self.gains
        norm_shape = x.shape[2:]  # (W,)

        normed = F.rms_norm(x, norm_shape, attention_gain, self.eps)
        qkv = self.qkv(normed).unflatten(2, (H + 2 * K, -1)).transpose(1, 2)  # [B, H + 2·K, T, D]
        qk = apply_rope(qkv[:, : H + K], place)  # queries and keys in one call
        q, k = qk.split([H, K], dim=1)
        v = qkv[:, H + K :]
        attended = attend(q, k, v, place, cache)
        attended = attended.transpose(1, 2).flatten(2)  # [B, T, H·D]
        x = x + self.out(attended)

        normed = F.rms_norm(x, norm_shape, mlp_gain, self.eps)
        gate, up = self.gate_up(normed).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)

    def unpack(self) -> dict[str, Tensor]:
        """Return the state dict of a `Block` that computes the same. A gain that was folded in comes back as ones."""
        qkv_weight = self.qkv.unpack()
        head_size = len(qkv_weight) // sum(self.heads)
        q, k, v = qkv_weight.split([heads * head_size for heads in self.heads])
        gate, up = self.gate_up.unpack().chunk(2)
        ones = torch.ones(qkv_weight.shape[1])
        attention_gain, mlp_gain = [ones if gain is None else gain.detach() for gain in self.gains]
        return {
            "input_layernorm.weight": attention_gain,
            "self_attn.q_proj.weight": q,
            "self_attn.k_proj.weight": k,
            "self_attn.v_proj.weight": v,
            "self_attn.o_proj.weight": self.out.unpack(),
            "post_attention_layernorm.weight": mlp_gain,
            "mlp.gate_proj.weight": gate,
            "mlp.up_proj.weight": up,
            "mlp.down_proj.weight": self.down.unpack(),
        }


def unpacked_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict that `model` would have with ordinary blocks and linear layers in place of packed ones."""
    tensors = dict(model.state_dict())
    for name, layer in model.named_modules():
        parent = model.get_submodule(name.rpartition(".")[0])
        if isinstance(layer, PackedBlock):
            tensors |= {f"{name}.{key}": weight for key, weight in layer.unpack().items()}
        elif isinstance(layer, PackedLinear | HalfLinear) and not isinstance(parent, PackedBlock):
            tensors[f"{name}.weight"] = layer.unpack()
    return tensors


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


def can_pack(weight: Tensor) -> bool:
    """Return whether a layer with this `weight` can be replaced by a packed one."""
    return weight.is_cpu and weight.dtype == torch.float32 and available()
