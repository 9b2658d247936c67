"""The fast path of a text model: its LLaMA blocks and its head, replaced in place so that memory holds them once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..formats.weights import own_weights
from ..models.llama import Block, Transformer
from . import cuda_graphs, int8, layers
from .block import InferenceBlock
from .precision import usable_precision
from .watch import code_is_stock

PACKED_FROM_WIDTH = 128  # in a narrower model, calling the packed kernels costs more than they save


def accelerate_in_place(
    model: nn.Module, head: str, device: torch.device, dtype: torch.dtype, quantize: str | None
) -> None:
    """Move `model`, whose output layer is named `head`, to `device` and `dtype`, and make it faster and untrainable."""
    head_weight = model.get_parameter(f"{head}.weight")  # [vocabulary, width]
    packs = device.type == "cpu" and code_is_stock()
    if quantize is not None and usable_precision("int8", device) == "int8" and packs:
        # Straight from the mapped files, so that the float32 blocks are never all in memory.
        replace_layers(model, head, partial(int8.Int8Linear, bits=int8.input_bits()), torch.float32)
        own_weights(model, device, dtype)
        return

    packs = packs and layers.available() and head_weight.shape[1] >= PACKED_FROM_WIDTH
    if packs and dtype == torch.bfloat16 and usable_precision("bfloat16", device) == "float32":
        dtype = torch.float32
    own_weights(model, device, dtype)
    if cuda_graphs.can_capture(head_weight):
        for module in model.modules():
            if isinstance(module, Transformer):
                cuda_graphs.enable(module, max_tokens=1)
    elif packs and dtype in (torch.float32, torch.bfloat16):
        replace_layers(model, head, layers.smallest_exact_linear, dtype)


def replace_layers(
    model: nn.Module, head: str, make_linear: Callable[[Tensor], layers.Linear], dtype: torch.dtype
) -> None:
    model.set_submodule(head, make_linear(model.get_parameter(f"{head}.weight")))
    # Keep only the names, so that each block's old weights are freed as soon as it is replaced.
    block_names = [name for name, module in model.named_modules() if isinstance(module, Block)]
    for name in block_names:
        block: Any = model.get_submodule(name)
        model.set_submodule(name, InferenceBlock(block, make_linear, dtype))


def original_weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the state dict that `model` had before `accelerate_in_place`, unless that quantised it."""
    tensors = dict(model.state_dict())
    for name, layer in model.named_modules():
        if isinstance(layer, InferenceBlock):
            tensors |= {f"{name}.{key}": weight for key, weight in layer.unpack().items()}
        elif isinstance(layer, layers.Linear):
            tensors[f"{name}.weight"] = layer.unpack()
    return tensors
