"""LoRA (Hu et al., 2021) for Linear, Embedding and Conv2d. Imports only torch, so it can be copied alone.

A wrapped layer computes `base(x) + scale · B(A(x))`. One of A and B starts at zero, so training starts from the
base model. Shapes and initial values are those of peft, so the two exchange adapters.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class LoRAConfig:
    rank: int = 0  # 0 is no LoRA
    alpha: float | None = None  # the rank, if not given
    dropout: float = 0.0  # of the adapter's input; an embedding's ids are never dropped
    targets: tuple[str, ...] = ()  # layers' names, or their last parts, such as q_proj or mlp.up_proj
    rslora: bool = False  # divide alpha by √rank, not by the rank (Kalajdzievski, 2023)
    init: Literal["uniform", "gaussian"] = "uniform"

    def __post_init__(self) -> None:
        if not 0 <= self.rank <= 4096:
            raise ValueError(f"rank must be from 0 to 4096, not {self.rank}")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be from 0 to below 1, not {self.dropout}")
        if self.alpha is not None and self.alpha <= 0:
            raise ValueError(f"alpha must be positive, not {self.alpha}")

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / (math.sqrt(self.rank) if self.rslora else self.rank)


def merged_weight(weight: Tensor, A: Tensor, B: Tensor, scale: float, embedding: bool) -> Tensor:
    """A new tensor, never `weight` changed in place: another layer may be tied to it."""
    update = B.flatten(1).float() @ A.flatten(1).float()
    return (weight + scale * (update.T if embedding else update.view(weight.shape))).to(weight.dtype)


class LoRA(nn.Module):
    """A is [rank, in], with a convolution's kernel after that, and B is [out, rank], with 1×1 after that."""

    def __init__(self, base: nn.Linear | nn.Embedding | nn.Conv2d, config: LoRAConfig) -> None:
        super().__init__()
        self.base, self.scale, self.dropout = base, config.scale, config.dropout
        outputs, *inputs = base.weight.shape[::-1] if isinstance(base, nn.Embedding) else base.weight.shape
        self.A = nn.Parameter(base.weight.new_zeros(config.rank, *inputs, dtype=torch.float32))
        self.B = nn.Parameter(self.A.new_zeros(outputs, config.rank, *[1] * (len(inputs) - 1)))
        if isinstance(base, nn.Embedding):
            nn.init.normal_(self.B)
        elif config.init == "gaussian":
            nn.init.normal_(self.A, std=1 / config.rank)
        else:
            nn.init.uniform_(self.A, -(bound := math.prod(inputs) ** -0.5), bound)

    def forward(self, x: Tensor) -> Tensor:
        base = self.base
        if isinstance(base, nn.Embedding):
            return base(x) + F.linear(F.embedding(x, self.A.T, base.padding_idx) * self.scale, self.B)
        dropped = F.dropout(x, self.dropout, self.training)
        if isinstance(base, nn.Conv2d):
            low = F.conv2d(dropped, self.A, None, base.stride, base.padding, base.dilation)
            return base(x) + F.conv2d(low * self.scale, self.B)
        return base(x) + F.linear(F.linear(dropped, self.A) * self.scale, self.B)


class Rows(nn.Module):
    """Trains some tokens' rows of an embedding or a head, such as a new token's, and leaves the others exactly be."""

    def __init__(self, base: nn.Module, ids: Sequence[int], rows: nn.Parameter) -> None:
        super().__init__()
        self.base, self.ids, self.rows = base, list(ids), rows

    def forward(self, x: Tensor) -> Tensor:
        ids, out = torch.tensor(self.ids, device=x.device), self.base(x)
        if x.is_floating_point():
            return out.index_copy(-1, ids, F.linear(x, self.rows))
        found, which = (x[..., None] == ids).max(-1)
        return torch.where(found[..., None], F.embedding(which, self.rows), out)


def add_lora(model: nn.Module, config: LoRAConfig, allowed: Callable[[str], bool] = bool) -> list[str]:
    """Freeze `model`, and wrap those of the `allowed` layers that `config.targets` name. Returns their names."""
    layers = {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Embedding)
        or (isinstance(layer, nn.Conv2d) and layer.groups == 1 and layer.padding_mode == "zeros")
        if allowed(name)
    }
    matches = {target: [name for name in layers if f".{name}".endswith(f".{target}")] for target in config.targets}
    if missing := [target for target, names in matches.items() if not names] or not matches:
        choices = sorted({name.rpartition(".")[2] for name in layers})
        raise ValueError(f"targets {missing if matches else []} match no layer. Choose from: {', '.join(choices)}.")
    model.requires_grad_(False)
    chosen = [name for name in layers if any(name in names for names in matches.values())]
    for name in chosen:
        model.set_submodule(name, LoRA(layers[name], config).train(layers[name].training))
    return chosen


@torch.no_grad()
def merge_lora(model: nn.Module) -> None:
    """Replace each wrapped layer with a plain one. Tied layers come apart, since their updates may differ."""
    for name, layer in reversed(list(model.named_modules())):  # inner ones first: Rows may hold a LoRA
        if isinstance(layer, LoRA | Rows):
            weight = layer.base.get_parameter("weight").float()
            if isinstance(layer, Rows):
                weight = weight.index_copy(0, torch.tensor(layer.ids, device=weight.device), layer.rows)
            else:
                weight = merged_weight(weight, layer.A, layer.B, layer.scale, isinstance(layer.base, nn.Embedding))
            layer.base.weight = nn.Parameter(weight, requires_grad=False)
            model.set_submodule(name, layer.base)
