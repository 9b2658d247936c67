"""Make sure that the fast path never hides a change: to the weights, by a hook, or to the reference's code.

The fast path calls few of the reference's layers, so a hook or an edit there would do nothing. `is_stock` finds both,
and such a network then runs as it is written. A `Watch` tells when to ask again, and to repack the weights.
"""

import functools
import inspect
import zlib
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_modules

from ..messages import note
from ..models import dynamics, llama, lora, vq
from ..models.compressive_vq import CompressiveVQ
from ..models.dynamics import Dynamics, Sampler

PROBED_VALUES = 32
# The functions that the fast path stands in for, each with the CRC-32 of the source that it was written to match.
# After changing one of them and the fast path alike, put its new checksum here. tests/fast/test_watch.py prints it.
MIRRORED: dict[tuple[Any, str], int] = {
    (llama, "position_info"): 0x0A7E2BD9,
    (llama, "cache_mask"): 0x6137493F,
    (llama, "apply_rope"): 0x6675BC7B,
    (llama, "attend"): 0x3ADED602,
    (llama, "attend_with_mask"): 0x4CC91829,
    (llama, "attend_with_shared_prefix"): 0x857CDE1B,
    (llama.Attention, "forward"): 0xE25FB339,
    (llama.MLP, "forward"): 0xDB83C51D,
    (llama.Block, "forward"): 0x893EF105,
    (llama.Transformer, "forward"): 0x221AA9BF,
    (dynamics, "sample"): 0xF389B67B,
    (Dynamics, "next_code_logits"): 0x828685CC,
    (Sampler, "next_frame"): 0x12B857B3,
    (Sampler, "read"): 0x9AD17B65,
    (vq.Upsample, "forward"): 0x772044DD,
}
# The fast path replaces layers of these classes. It can't know what a subclass does, or another class in their place.
LLAMA_LAYERS: set[type] = {llama.Llama, llama.Transformer, llama.Block, llama.Attention, llama.MLP}
LLAMA_LAYERS |= {nn.ModuleList, nn.Linear, nn.Embedding, nn.RMSNorm, lora.LoRA, lora.Rows}
TOKENIZER_LAYERS = (nn.Conv2d, vq.ResnetBlock, vq.Upsample)


def is_stock(network: CompressiveVQ | Sampler) -> bool:
    """Return whether the fast path would compute what `network` does, and if not, say why."""
    root = network.dynamics if isinstance(network, Sampler) else network
    for name, layer in root.named_modules():
        is_foreign = isinstance(layer, TOKENIZER_LAYERS) and type(layer) not in TOKENIZER_LAYERS
        if name.startswith("llm"):
            is_foreign = type(layer) not in LLAMA_LAYERS
        if is_foreign or "forward" in vars(layer):
            return refuse_fast_path(f"the layer {name} was replaced")
    if any(hooks_of(root)):
        return refuse_fast_path("a layer has a hook")
    return code_is_stock()


def code_is_stock() -> bool:
    """Return whether the reference's functions are still those that the fast path was written to match."""
    for (owner, name), expected in MIRRORED.items():
        if checksum(getattr(owner, name)) != expected:
            return refuse_fast_path(f"{owner.__name__}.{name} was edited")
    return True


@functools.cache  # so that each reason is given once
def refuse_fast_path(reason: str) -> bool:
    note(f"{reason}, so the reference modules run in place of the fast path")
    return False


def checksum(function: Any) -> int | None:
    """Return the CRC-32 of the source of `function`, or None if it has none. A wrapper's own source counts."""
    try:
        return zlib.crc32(inspect.getsource(function.__code__).encode())
    except (AttributeError, OSError):
        return None


def hooks_of(root: nn.Module) -> list[dict[int, Any]]:
    """Return the live tables of all forward hooks on the layers of `root`. A rollout never calls `root` itself."""
    tables: list[Any] = [torch_modules._global_forward_hooks, torch_modules._global_forward_pre_hooks]
    for layer in root.modules():
        if layer is not root:
            tables += [layer._forward_hooks, layer._forward_pre_hooks]
    return tables


class Watch:
    """Tells whether `networks` are as they were when this was made: their layers, hooks, code and weights."""

    def __init__(self, *networks: nn.Module) -> None:
        self.networks = nn.ModuleList(networks)
        self.layers = list(self.networks.modules())
        self.hooks = [table for network in networks for table in hooks_of(network)]
        self.parameters = list(self.networks.parameters())
        # Views of a few values, spread evenly over each weight's memory. Joining them takes one call.
        self.probes = []
        for parameter in self.parameters:
            count = min(PROBED_VALUES, parameter.numel())
            stride = (parameter.numel() - 1) // max(count - 1, 1)
            self.probes.append(parameter.detach().as_strided([count], [stride]))
        self.structure = self._structure()
        self.probed = torch.cat(self.probes).nan_to_num()
        self.sums = self._sums()

    def unchanged(self, thorough: bool) -> bool:
        """`thorough` reads every value. Otherwise a write through `.data` to a small part of a weight can be missed."""
        if self._structure() != self.structure:
            return False
        if thorough and self._sums() != self.sums:
            return False
        return torch.equal(torch.cat(self.probes).nan_to_num(), self.probed)

    def _structure(self) -> tuple[Any, ...]:
        """Return what each layer holds and runs. That takes a tenth of the time of walking `parameters()`."""
        return (
            [id(child) for layer in self.layers for child in layer._modules.values()],
            [id(weight) for layer in self.layers for weight in layer._parameters.values()],
            [(parameter.data_ptr(), parameter._version) for parameter in self.parameters],
            [layer for layer in self.layers if "forward" in layer.__dict__],
            [getattr(owner, name) for owner, name in MIRRORED],
            [id(table) for table in self.hooks if table],
        )

    def _sums(self) -> list[float]:
        """Fused optimizers and writes through `.data` don't advance a tensor's `_version`, so the values count too."""
        sums = torch.stack([parameter.detach().sum(dtype=torch.float32) for parameter in self.parameters])
        return sums.nan_to_num().tolist()
