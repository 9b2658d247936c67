"""`accelerate`: choose and build the fast path of a world model's tokenizer or sampler."""

import copy
from functools import partial
from typing import Any, TypeVar

import torch

from ..models.compressive_vq import CompressiveVQ
from ..models.dynamics import Dynamics, Sampler
from ..models.lora import merged_copy
from ..models.one_pass import OnePassSampler
from . import cuda_graphs, int8, layers
from .block import FusedTransformer
from .precision import Precision
from .sampler import FusedSampler
from .tokenizer import bfloat16_conv, copy_sharing_weights, fast_tokenizer, int8_conv
from .watch import is_stock

Network = TypeVar("Network", CompressiveVQ, Sampler)
PLAIN_UP_TO_WIDTH = 256  # a wider transformer spends its time reading weights, and gains from packing them


@torch.no_grad()
def accelerate(network: Network, precision: Precision = "float32") -> Network:
    """Return a faster `network` for inference, with any LoRA merged in. The original is not modified.

    The result shares some weights and repacks others, so it is stale once they change: see `Watch`. A network with a
    hook or an edit that the fast path would skip is returned as it is. `precision` is that of the large products,
    and must be one that `usable_precision` allows.
    """
    if not is_stock(network):
        return network
    if isinstance(network, Sampler):
        return fast_sampler(network, precision)  # type: ignore[return-value]

    make_conv = {"float32": None, "bfloat16": bfloat16_conv, "int8": int8_conv}[precision]
    return fast_tokenizer(merged_copy(network), make_conv)


def fast_sampler(sampler: Sampler, precision: Precision) -> Sampler:
    dynamics = merged_copy(sampler.dynamics)
    weight = dynamics.llm.lm_head.weight
    is_one_pass = isinstance(sampler, OnePassSampler)

    if cuda_graphs.can_capture(weight) and not is_one_pass:
        fast = over(sampler, copy_sharing_weights(dynamics))
        cuda_graphs.enable(fast.transformer, max_tokens=1 + sampler.layout.frame_tokens)
        return fast
    fused_dtypes = (torch.float32,) if is_one_pass else (torch.float32, torch.bfloat16)
    if not weight.is_cpu or weight.dtype not in fused_dtypes:
        return over(sampler, dynamics)

    make_linear: Any = layers.PlainLinear
    if precision == "int8":
        make_linear = partial(int8.Int8Linear, bits=int8.input_bits())
    elif precision == "bfloat16":
        make_linear = layers.Bfloat16Linear
    elif weight.shape[1] > PLAIN_UP_TO_WIDTH and layers.available():
        make_linear = layers.PackedLinear
    key_dtype = torch.float32 if precision == "float32" else torch.float16

    dynamics = with_float32_heads(dynamics)
    fast = FusedSampler(dynamics, key_dtype) if type(sampler) is Sampler else over(sampler, dynamics)
    fast.transformer = FusedTransformer(dynamics.llm.model, make_linear)  # type: ignore[assignment]
    if not is_one_pass:
        fast.head = make_linear(weight[sampler.layout.dynamics_ids].float())  # [D, W]: only codes can be sampled
    return fast


def over(sampler: Sampler, dynamics: Dynamics) -> Sampler:
    """Return a sampler that decodes as `sampler` does, such as by MaskGIT, over other `dynamics`."""
    other = copy.copy(sampler)
    other.dynamics = dynamics
    other.transformer = dynamics.llm.model
    other.head = dynamics.next_code_logits
    return other


def with_float32_heads(dynamics: Dynamics) -> Dynamics:
    """Return a model with the same LLaMA, whose small layers take the float32 that a `FusedTransformer` gives."""
    copied = copy.deepcopy(dynamics, {id(dynamics.llm): dynamics.llm})
    for layer in copied.children():
        if layer is not copied.llm:
            layer.float()
    return copied
