"""LLaMA, named as Hugging Face checkpoints are. Imports only torch, so it can be copied alone.

The model holds no state between calls. To generate, pass a `KVCache` and the tokens' positions. A cache has a
fixed size, so a decode step has static shapes, and it can be forked: the branches attend to one shared copy
of the past and store only their own future.

Shapes: B rows, T new tokens, L cached tokens, W width, H query heads, K key/value heads, D head size.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The kinds of RoPE scaling, each with the numbers that it needs.
SCALINGS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int = 32000
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    num_key_value_heads: int | None = None  # fewer than the heads is grouped-query attention
    head_dim: int | None = None
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02
    rope_scaling: dict[str, Any] | None = None  # a rope_type, and its numbers

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            kinds, noun = ((int, float), "number") if field.type is float else ((int,), "integer")
            optional = field.type is bool or field.name == "rope_scaling" or (value is None and field.default is None)
            if not optional and not (type(value) in kinds and value > 0):
                raise ValueError(f"{field.name} must be a positive {noun}, not {value!r}")
        if self.num_hidden_layers > 1024:
            raise ValueError(f"num_hidden_layers is {self.num_hidden_layers}, and the limit is 1024")
        if self.num_attention_heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_size % 2 or not self.head_size:
            raise ValueError(f"hidden_size / num_attention_heads is {self.head_size}, but RoPE needs an even size")
        if scaling := self.rope_scaling:
            if (kind := scaling.get("rope_type")) not in SCALINGS:
                raise ValueError(f"rope_type is {kind!r}, but only {' and '.join(SCALINGS)} scaling are supported")
            if not all(type(scaling.get(key)) in (int, float) and scaling[key] > 0 for key in SCALINGS[kind]):
                raise ValueError(f"rope_scaling of the type {kind} needs a positive {', '.join(SCALINGS[kind])}")

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> Self:
        """Read a Hugging Face config.json, refusing the options that would change the maths."""
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        rope = {"rope_type": rope.get("type", "default")} | rope
        config = config | rope | {"rope_scaling": None if rope["rope_type"] == "default" else rope}
        supported = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
        for key, only in supported.items():
            if config.get(key, only) != only:
                raise ValueError(f"{key} is {config[key]!r}, but only {only!r} is supported")
        sizes = {key: config[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")}
        return cls(**{field.name: config[field.name] for field in fields(cls) if field.name in config} | sizes)

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def frequencies(self, device: torch.device) -> Tensor:
        """RoPE's turn a position [D / 2]. It is no buffer, so casting a model or building on `meta` can't spoil it."""
        turns = self.rope_theta ** (torch.arange(0, self.head_size, 2, device=device) / -self.head_size)
        if not (scaling := self.rope_scaling):
            return turns
        if scaling["rope_type"] == "linear":
            return turns / scaling["factor"]
        # LLaMA 3 slows only the channels that make few circles in the original context, and blends those between.
        factor, few, many, context = (scaling[key] for key in SCALINGS["llama3"])
        return (turns / factor).lerp(turns, ((turns * context / (2 * math.pi) - few) / (many - few)).clamp(0, 1))


class LayerCache(NamedTuple):
    keys: Tensor  # [B, K, L, D]
    values: Tensor
    # Earlier keys and values, read only. Each [B / n, K, L', D] serves n adjacent rows.
    shared: tuple[tuple[Tensor, Tensor], ...] = ()


class KVCache(NamedTuple):
    layers: list[LayerCache]
    start: int = 0  # the position of slot 0; everything before it is shared
    padding: Tensor | None = None  # [B] unused positions at the left of each row, so that all rows end together

    @classmethod
    def empty(cls, config: LlamaConfig, rows: int, length: int, like: Tensor) -> Self:
        shape = (rows, config.kv_heads, length, config.head_size)
        return cls([LayerCache(like.new_zeros(shape), like.new_zeros(shape)) for _ in range(config.num_hidden_layers)])

    def upto(self, end: int) -> "KVCache":
        """A view of the positions before `end`. Attention then skips the empty slots, at the cost of a new shape."""
        used = end - self.start
        return self._replace(layers=[LayerCache(k[:, :, :used], v[:, :, :used], past) for k, v, past in self.layers])

    def fork(self, branches: int, end: int, length: int) -> "KVCache":
        """`branches` adjacent rows for each row. They share the positions before `end`, and have room to `length`."""
        layers = []
        for keys, values, shared in self.upto(end).layers:
            shape = (len(keys) * branches, keys.shape[1], length - end, keys.shape[3])
            layers.append(LayerCache(keys.new_zeros(shape), keys.new_zeros(shape), (*shared, (keys, values))))
        return KVCache(layers, end, None if self.padding is None else self.padding.repeat_interleave(branches))

    def splice(self, end: int, rows: Tensor, other: "KVCache", length: int) -> tuple["KVCache", int]:
        """A copy with room to `length`, whose `rows` hold the shorter, unshared `other`; and its new `end`."""
        count, size = len(self.layers[0].keys), other.layers[0].keys.shape[2]
        used = (end - (rows.new_zeros(count) if self.padding is None else self.padding)).index_fill(0, rows, size)
        longest = int(used.max())

        def join(parts: tuple[Tensor, ...], new: Tensor) -> Tensor:
            whole = torch.cat([part.repeat_interleave(count // len(part), 0) for part in parts], 2)[:, :, -longest:]
            whole[rows, :, -size:] = new
            return F.pad(whole, (0, 0, 0, length - longest))

        layers = []
        for (keys, values, shared), new in zip(self.upto(end).layers, other.layers, strict=True):
            all_keys, all_values = zip(*shared, (keys, values), strict=True)
            layers.append(LayerCache(join(all_keys, new.keys), join(all_values, new.values)))
        return KVCache(layers, 0, longest - used), longest


class PositionInfo(NamedTuple):
    """Where the new tokens are: worked out once a pass, for all layers."""

    cos: Tensor  # [T, D], or [B, 1, T, D] with padding
    sin: Tensor  # likewise, the first half negated
    slots: Tensor  # [T] where in the cache they go
    mask: Tensor | None  # [T, L] or [B, 1, T, L], added to the scores of all cached tokens, shared ones first


def position_info(
    x: Tensor, frequencies: Tensor, positions: Tensor, cache: KVCache | None, visible: Tensor | None = None
) -> PositionInfo:
    """The place of `x` [B, T, W] at `positions` [T]. `visible` [T, T] says which of them each sees, if not its past."""
    slots, mask = positions, visible
    if cache is not None:
        cached = torch.arange(cache.start + cache.layers[0].keys.shape[2], device=x.device)
        slots, hidden = positions - cache.start, cached > positions[:, None]
        if visible is not None:
            hidden = hidden.index_copy(1, positions, ~visible)
        if cache.padding is not None:  # a padding token still sees itself, or its softmax would be over nothing
            hidden = hidden | ((cached < cache.padding[:, None, None, None]) & (cached != positions[:, None]))
            positions = positions - cache.padding[:, None, None]
        mask = x.new_zeros(hidden.shape).masked_fill(hidden, -torch.inf)
    angles = positions[..., None] * frequencies
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    return PositionInfo(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1), slots, mask)


def apply_rope(x: Tensor, place: PositionInfo) -> Tensor:
    """RoPE on [B, heads, T, D]. Channel i pairs with i + D/2, as in Hugging Face's weights."""
    return torch.addcmul(x * place.cos, x.roll(x.shape[-1] // 2, -1), place.sin)


def attend(
    q: Tensor, k: Tensor, v: Tensor, place: PositionInfo, cache: LayerCache | None, dropout: float = 0.0
) -> Tensor:
    """From `q` [B, H, T, D] to everything up to each token: `k` and `v` [B, K, T, D], which join the cache if any."""
    (B, H, T, D), K = q.shape, k.shape[1]
    if cache is None:
        return F.scaled_dot_product_attention(q, k, v, place.mask, dropout, place.mask is None, enable_gqa=H != K)
    cache.keys.index_copy_(2, place.slots, k)
    cache.values.index_copy_(2, place.slots, v)
    if not cache.shared:
        return F.scaled_dot_product_attention(q, cache.keys, cache.values, place.mask, enable_gqa=H != K)

    def times(x: Tensor, matrix: Tensor) -> Tensor:
        # [B, K, t, i] @ [B / n, K, i, j]. The n rows that share a matrix are stacked, so it is read once.
        stacked = x.unflatten(0, (len(matrix), -1)).transpose(1, 2).flatten(2, 3)
        return (stacked @ matrix).unflatten(2, (-1, x.shape[2])).transpose(1, 2).flatten(0, 1)

    assert place.mask is not None
    q = q.reshape(B, K, -1, D) * D**-0.5  # a group's query heads count as more tokens
    scores = [times(q, keys.mT) for keys, _ in cache.shared] + [q @ cache.keys.mT]
    joined = torch.cat(scores, -1).add_(place.mask.tile(H // K, 1))
    *others, own = joined.softmax(-1).split([part.shape[-1] for part in scores], -1)
    mixed = own @ cache.values
    for weights, (_, values) in zip(others, cache.shared, strict=True):
        mixed = mixed + times(weights, values)
    return mixed.reshape(B, H, T, D)


class Attention(nn.Module):
    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__()
        self.head_size, self.dropout = config.head_size, dropout
        self.q_proj = nn.Linear(config.hidden_size, config.num_attention_heads * config.head_size, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, config.kv_heads * config.head_size, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, config.kv_heads * config.head_size, bias=False)
        self.o_proj = nn.Linear(config.num_attention_heads * config.head_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor, place: PositionInfo, cache: LayerCache | None) -> Tensor:
        q, k, v = (
            linear(x).unflatten(2, (-1, self.head_size)).transpose(1, 2)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        mixed = attend(apply_rope(q, place), apply_rope(k, place), v, place, cache, self.dropout * self.training)
        return self.o_proj(mixed.transpose(1, 2).flatten(2))


class MLP(nn.Module):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Block(nn.Module):
    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, dropout)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, place: PositionInfo, cache: LayerCache | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), place, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Transformer(nn.Module):
    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, dropout) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self, x: Tensor, positions: Tensor | None = None, cache: KVCache | None = None, visible: Tensor | None = None
    ) -> Tensor:
        """Embeddings [B, T, W] at `positions` [T] (0..T-1 by default) to normed hidden states [B, T, W]."""
        if positions is None:
            positions = torch.arange(x.shape[1], device=x.device)
        place = position_info(x, self.config.frequencies(x.device), positions, cache, visible)
        for number, layer in enumerate(self.layers):
            x = layer(x, place, None if cache is None else cache.layers[number])
        return self.norm(x)


class Llama(nn.Module):
    def __init__(self, config: LlamaConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config = config
        self.model = Transformer(config, dropout)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        for module in self.modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                nn.init.normal_(module.weight, std=config.initializer_range)
        if config.tie_word_embeddings:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, ids: Tensor, positions: Tensor | None = None, cache: KVCache | None = None) -> Tensor:
        """Token ids [B, T] to logits [B, T, vocabulary]."""
        return self.lm_head(self.model(self.model.embed_tokens(ids), positions, cache))


def sample(logits: Tensor, uniform: Tensor, temperature: float, top_k: int | None) -> Tensor:
    """Draw an index [B] from `logits` [B, V] by inverting their distribution at `uniform` [B], in [0, 1).

    The randomness is an argument, so a row's draw depends on no other row and the function compiles whole.
    """
    if temperature == 0:
        return logits.argmax(-1)
    kept, indices = logits.float().topk(min(top_k or logits.shape[-1], logits.shape[-1]))
    cumulative = ((kept - kept[:, :1]) / temperature).exp().cumsum(-1)
    rank = (cumulative < uniform[:, None] * cumulative[:, -1:]).sum(-1, keepdim=True)
    return indices.gather(-1, rank)[:, 0]
