"""Build inference copies of the tokenizer and the transformer whose large products are in int8 or bfloat16.

Besides those, only the attention keys of a decode step are rounded, to float16. The norms and the residual streams stay
in float32, and so do the tokenizer's encoders: a frame has the same codes in every precision. As in fast.py, the
originals are not modified.
"""

import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models import packed
from ..models.compressive_vq import CompressiveVQ
from ..models.dynamics import Sampler
from ..models.fused import FusedBlock
from ..models.fused_sampler import FusedSampler
from ..models.llama import Block
from ..models.quantize import Int8Conv, Int8Linear, Int8Upsample
from ..models.vq import ResnetBlock, Upsample
from ..precision import has_bfloat16, int8_bits
from . import fast

Conv = nn.Conv2d | nn.ConvTranspose2d
MakeLinear = Callable[[Tensor], nn.Module]  # from a weight [out, in] to a layer from float32 to float32


class InBfloat16(nn.Module):
    """Run a `layer` with bfloat16 weights, from float32 to float32."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x.bfloat16()).float()


def bfloat16_linear(weight: Tensor) -> nn.Module:
    return InBfloat16(packed.PackedLinear(weight.bfloat16()))


def bfloat16_conv(conv: Conv) -> nn.Module:
    rounded: Conv = copy.deepcopy(conv).bfloat16()
    layer = packed.PackedConv(rounded) if rounded.weight.is_cpu else rounded
    return InBfloat16(layer)


def int8_conv(conv: Conv, bits: int) -> nn.Module:
    if isinstance(conv, nn.ConvTranspose2d):
        return Int8Upsample(conv, bits)
    assert conv.bias is not None
    return Int8Conv(conv.weight, conv.bias, bits)


@torch.no_grad()
def with_decoders(tokenizer: CompressiveVQ, make_conv: Callable[[Conv], nn.Module]) -> CompressiveVQ:
    """Return an inference copy of `tokenizer` whose decoders have `make_conv`'s layers for their inner convolutions.

    Those are nearly all of the arithmetic. The first and last layers, the shortcuts and attention stay in float32.
    """
    copied = fast.copy_sharing_weights(tokenizer)
    for decoder in (copied.decoder, copied.cond_decoder):
        for name, module in list(decoder.named_modules()):
            if isinstance(module, ResnetBlock):
                decoder.set_submodule(f"{name}.conv1", make_conv(module.conv1))
                decoder.set_submodule(f"{name}.conv2", make_conv(module.conv2))
            elif isinstance(module, Upsample):
                decoder.set_submodule(name, make_conv(fast.fold_upsampling(module.conv)))
    fast.pack_convolutions(copied)
    return copied


class LowPrecisionBlock(FusedBlock):
    """A `FusedBlock` of `make_linear`'s layers. Gate and up are one, so that their input is rounded once."""

    def __init__(self, block: Block, make_linear: MakeLinear) -> None:
        qkv, out, gate, up, down = self.weights(block)
        self.size = sum(weight.numel() for weight in (qkv, out, gate, up, down))
        # A layer's `forward` is called directly, since a module's checks for hooks add up over a decode step.
        self.to_qkv = make_linear(qkv).forward
        self.to_out = make_linear(out).forward
        self.to_gate_up = make_linear(torch.cat([gate, up])).forward
        self.to_down = make_linear(down).forward

    def project(self, normalised: Tensor) -> Tensor:
        return self.to_qkv(normalised)

    def add_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        return self.to_out(attended).add_(x)

    def add_mlp(self, x: Tensor, normalised: Tensor) -> Tensor:
        gate, up = self.to_gate_up(normalised).chunk(2, dim=1)
        return x.add_(self.to_down(F.silu(gate).mul_(up)))


def with_float32_ends(sampler: Sampler) -> Sampler:
    """Return a copy of `sampler` whose embeddings, action layer and small heads give float32."""
    copied = fast.copy_sharing_weights(sampler)
    embedding = copied.transformer.embed_tokens
    embedding.weight = nn.Parameter(embedding.weight.float(), requires_grad=False)
    for name in ("action_linear", "reward_linear", "termination_linear", "state_linear"):
        layer = getattr(copied, name)
        if layer is not None:
            widened = copy.deepcopy(layer).float()
            widened.register_forward_pre_hook(lambda _, inputs: inputs[0].float())  # actions have the model's dtype
            setattr(copied, name, widened)
    return copied


@torch.no_grad()
def with_linears(sampler: Sampler, make_linear: MakeLinear) -> Sampler:
    """Return an inference copy of `sampler` for a CPU, with `make_linear`'s layers in its blocks and as its head."""
    copied = with_float32_ends(sampler)
    copied.head = make_linear(next(sampler.head.parameters()))
    fast.fuse(copied, partial(LowPrecisionBlock, make_linear=make_linear))
    if isinstance(copied, FusedSampler):
        copied.key_dtype = torch.float16
    return copied


def int8_copies(tokenizer: CompressiveVQ, sampler: Sampler) -> tuple[CompressiveVQ, Sampler]:
    """Return inference copies in int8, or the ordinary ones where int8 can't run."""
    bits = int8_bits(tokenizer.quant_linear.weight.device)
    if bits == 0:
        return fast.fast_tokenizer(tokenizer), fast.fast_sampler(sampler)
    fast_sampler = with_linears(sampler, partial(Int8Linear, bits=bits))
    return with_decoders(tokenizer, partial(int8_conv, bits=bits)), fast_sampler


def bfloat16_copies(tokenizer: CompressiveVQ, sampler: Sampler) -> tuple[CompressiveVQ, Sampler]:
    """Return inference copies in bfloat16, or in float32 on a CPU without it. `sampler` has bfloat16 weights."""
    device = tokenizer.quant_linear.weight.device
    if not has_bfloat16(device):
        widened = with_float32_ends(copy.deepcopy(sampler).float())
        return fast.fast_tokenizer(tokenizer), fast.fast_sampler(widened)
    fast_sampler = with_linears(sampler, bfloat16_linear) if device.type == "cpu" else fast.fast_sampler(sampler)
    return with_decoders(tokenizer, bfloat16_conv), fast_sampler
