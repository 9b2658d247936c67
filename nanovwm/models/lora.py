"""LoRA (Hu et al., 2021): low-rank adapters for fine-tuning Linear, Embedding and Conv2d layers.

A wrapped layer computes `base(x) + scale · B(A(x))`, where the base is frozen and A and B are small. One of the two
starts at zero, so training starts from the base model. Call `add_lora`, train, then call `merge_lora` to fold the
adapters into the weights.

A wrapped layer stands in for the original, also for code that reads its `weight` instead of calling it, as
`nn.MultiheadAttention` does. That weight includes the adapter. It is computed on every read, so keep it out of loops.

The file imports only torch, so it can be copied alone. Shapes and initial values are those of peft, so adapters can be
exchanged with it. `in` and `out` are a layer's input and output sizes; an embedding's `in` is its vocabulary size.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)
# The attributes that a wrapper takes over from its layer.
SIZES = (
    *("in_features", "out_features"),
    *("num_embeddings", "embedding_dim", "padding_idx"),
    *("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups"),
)


@dataclass(frozen=True)
class LoRAConfig:
    rank: int = 0  # 0 means no LoRA
    alpha: float | None = None  # the update is scaled by alpha / rank; None means alpha = rank
    dropout: float = 0.0  # on the adapter's input; an embedding's ids are never dropped
    targets: tuple[str, ...] = ()  # the layers' names, or their last parts, such as q_proj or mlp.up_proj
    rslora: bool = False  # rank-stabilised LoRA (Kalajdzievski, 2023): divide alpha by √rank instead
    init: Literal["uniform", "gaussian"] = "uniform"  # the distribution of A, in Linear and Conv2d layers

    def __post_init__(self) -> None:
        if not 0 <= self.rank <= 4096:
            raise ValueError(f"rank must be from 0 to 4096, not {self.rank}")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be from 0 to below 1, not {self.dropout}")
        if self.alpha is not None and self.alpha <= 0:
            raise ValueError(f"alpha must be positive, not {self.alpha}")

    @property
    def scale(self) -> float:
        """The factor on the adapter's output."""
        if self.rank == 0:
            return 0.0
        alpha = self.rank if self.alpha is None else self.alpha
        if self.rslora:
            return alpha / math.sqrt(self.rank)
        return alpha / self.rank


def merged_weight(weight: Tensor, A: Tensor, B: Tensor, scale: float, embedding: bool) -> Tensor:
    """Return `weight` + `scale` · B·A as a new tensor. `weight` is not changed, as another layer may be tied to it."""
    update = B.flatten(1).float() @ A.flatten(1).float()  # [out, in], with a convolution's kernel flattened into `in`
    update = update.T if embedding else update.view(weight.shape)  # an embedding's weight is [in, out]
    merged = weight + scale * update
    return merged.to(weight.dtype)


def copy_sizes(layer: nn.Module, wrapper: nn.Module) -> None:
    for name in SIZES:
        if hasattr(layer, name):
            setattr(wrapper, name, getattr(layer, name))


class LoRA(nn.Module):
    """The layer `base` with an adapter, whose weights are float32 whatever the base's dtype.

    A is [rank, in] and B is [out, rank]. For a convolution, A is [rank, in, *kernel] and B is [out, rank, 1, 1].
    """

    def __init__(self, base: nn.Linear | nn.Embedding | nn.Conv2d, config: LoRAConfig) -> None:
        super().__init__()
        if config.rank == 0:
            raise ValueError("rank is 0, which makes no adapter. Set a rank, such as 8.")
        copy_sizes(base, self)
        self.base = base
        self.scale = config.scale
        self.dropout = config.dropout

        if isinstance(base, nn.Embedding):
            inputs, outputs = base.weight.shape
        else:
            outputs, inputs = base.weight.shape[:2]
        kernel = base.weight.shape[2:]  # empty unless it is a convolution
        unit_kernel = [1 for _ in kernel]
        self.A = nn.Parameter(base.weight.new_zeros(config.rank, inputs, *kernel, dtype=torch.float32))
        self.B = nn.Parameter(base.weight.new_zeros(outputs, config.rank, *unit_kernel, dtype=torch.float32))

        # One matrix is random, and the other stays at zero.
        if isinstance(base, nn.Embedding):
            nn.init.normal_(self.B)
        elif config.init == "gaussian":
            nn.init.normal_(self.A, std=1 / config.rank)
        else:
            fan_in = inputs * math.prod(kernel)
            bound = fan_in**-0.5  # as nn.Linear initialises its weight
            nn.init.uniform_(self.A, -bound, bound)

    @property
    def weight(self) -> Tensor:
        """The effective weight, in the base's dtype. Gradients reach A and B, but writing to it changes nothing."""
        is_embedding = isinstance(self.base, nn.Embedding)
        return merged_weight(self.base.weight, self.A, self.B, self.scale, is_embedding)

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.base, "bias", None)

    def forward(self, x: Tensor) -> Tensor:
        base = self.base
        if isinstance(base, nn.Embedding):
            out = base(x)
            low_rank = F.embedding(x, self.A.T, base.padding_idx)  # [..., rank]
            update = F.linear(low_rank * self.scale, self.B)
            return (out + update).to(out.dtype)

        dropped = F.dropout(x, self.dropout, self.training)
        if base.weight.dtype != self.A.dtype:  # the adapter of a 16-bit layer computes in float32
            dropped = dropped.to(self.A.dtype)
        if isinstance(base, nn.Conv2d):
            low_rank = F.conv2d(dropped, self.A, None, base.stride, base.padding, base.dilation)  # `rank` channels
            out = base(x)
            update = F.conv2d(low_rank * self.scale, self.B)
        else:
            out = base(x)
            low_rank = F.linear(dropped, self.A)  # [..., rank]
            update = F.linear(low_rank * self.scale, self.B)
        return (out + update).to(out.dtype)


class Rows(nn.Module):
    """An embedding or output head `base` in which only the tokens `ids` are trained, such as newly added ones.

    `rows` [len(ids), width] replaces those tokens' rows of the weight. All other rows stay exactly as they are.
    """

    def __init__(self, base: nn.Module, ids: Sequence[int], rows: nn.Parameter) -> None:
        super().__init__()
        copy_sizes(base, self)
        self.base: Any = base
        self.ids = list(ids)
        self.rows = rows

    @property
    def weight(self) -> Tensor:
        """The effective weight, as in `LoRA`."""
        weight = self.base.weight
        ids = torch.tensor(self.ids, device=weight.device)
        return weight.index_copy(0, ids, self.rows.to(weight.dtype))

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.base, "bias", None)

    def forward(self, x: Tensor) -> Tensor:
        ids = torch.tensor(self.ids, device=x.device)
        out = self.base(x)
        if x.is_floating_point():  # a head: x holds hidden states, and the trained tokens' logits are replaced
            bias = None if self.bias is None else self.bias[ids]
            logits = F.linear(x, self.rows.to(x.dtype), bias)  # [..., len(ids)]
            return out.index_copy(-1, ids, logits)
        # An embedding: x holds token ids, and the trained tokens' embeddings are replaced.
        matches = x[..., None] == ids  # [..., len(ids)]
        is_trained, row_index = matches.max(dim=-1)
        embeddings = F.embedding(row_index, self.rows).to(out.dtype)
        return torch.where(is_trained[..., None], embeddings, out)


def add_lora(model: nn.Module, config: LoRAConfig, allowed: Callable[[str], bool] = bool) -> list[str]:
    """Freeze `model`, wrap the layers that `config.targets` names in a `LoRA`, and return those layers' full names.

    Only layers for which `allowed(name)` is true are considered. By default that is all but `model` itself, whose name
    is empty. A target that matches no layer is an error. Adapters from an earlier call are left as they are.
    """
    adapted = [name for name, layer in model.named_modules() if isinstance(layer, LoRA | Rows)]
    candidates = {}
    for name, layer in model.named_modules():
        if name.rpartition(".")[0] in adapted:
            continue  # the base of an earlier adapter
        if isinstance(layer, nn.Conv2d) and (layer.groups != 1 or layer.padding_mode != "zeros"):
            continue  # the adapter's own convolution has neither option
        if isinstance(layer, nn.Linear | nn.Embedding | nn.Conv2d) and allowed(name):
            candidates[name] = layer

    missing = []
    for target in dict.fromkeys(config.targets):  # each target once, in order
        if any(matches_target(name, target) for name in candidates):
            continue
        if any(matches_target(name, target) for name in adapted):
            raise ValueError(f"targets has {target}, which already has an adapter. Call merge_lora first.")
        missing.append(target)
    if missing or not config.targets:
        choices = sorted({name.split(".")[-1] for name in candidates})
        raise ValueError(f"targets {missing} match no layer. Choose from: {', '.join(choices)}.")

    wrapped_names = []
    for name, layer in candidates.items():
        if any(matches_target(name, target) for target in config.targets):
            wrapped = LoRA(layer, config)
            wrapped.train(layer.training)
            model.set_submodule(name, wrapped)
            wrapped_names.append(name)

    for layer in model.modules():
        if not isinstance(layer, LoRA | Rows):
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
    return wrapped_names


def matches_target(name: str, target: str) -> bool:
    """Return whether a layer's dotted `name` ends in the whole parts `target`: "mlp.up_proj" does not match "proj"."""
    return name == target or name.endswith(f".{target}")


@torch.no_grad()
def merge_lora(model: nn.Module, dtype: torch.dtype | None = None) -> None:
    """Replace each `LoRA` and `Rows` in `model` with its base layer, whose weight now includes what was trained.

    A merged weight is frozen, and keeps its dtype unless `dtype` is given: 16 bits round away some of a small update.
    Layers that were tied no longer are, since their updates may differ.
    """
    modules = list(model.named_modules())
    for name, layer in reversed(modules):  # inner ones first, because a Rows may wrap a LoRA
        if not isinstance(layer, LoRA | Rows):
            continue
        if dtype is not None:
            layer.base.weight = nn.Parameter(layer.base.weight.to(dtype))
        layer.base.weight = nn.Parameter(layer.weight, requires_grad=False)
        model.set_submodule(name, layer.base)


def merged_copy(model: M) -> M:
    """Return `model` as `merge_lora` would leave it, to run or to save, while `model` keeps its adapters.

    The copy shares every weight that has no adapter. A model without any adapter is returned as it is.
    """
    if not any(isinstance(layer, LoRA | Rows) for layer in model.modules()):
        return model
    already_copied = {id(parameter): parameter for parameter in model.parameters()}  # deepcopy reuses these as is
    merged = copy.deepcopy(model, already_copied)
    merge_lora(merged)
    return merged
