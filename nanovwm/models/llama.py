"""LLaMA: a decoder-only transformer with RoPE, RMSNorm, SwiGLU and grouped-query attention, and a forkable KV cache.

Design choices:
- The file imports only torch, so it can be copied alone. Submodules and config keys are named as in Hugging Face
  checkpoints, whose weights load with no renaming.
- The model keeps no state between calls. To train, pass token ids. To generate, also pass their positions and a
  `KVCache`: first for the whole prompt (prefill), then for one new token at a time (a decode step).
- A KV cache is allocated once at its full size and written in place, so a decode step can have static shapes.
- A KV cache can be forked, to sample many continuations of one prompt. The branches attend to a single copy of the
  shared prefix, and each stores only its own continuation. See `KVCache.fork` and `attend_with_shared_prefix`.
- All rows of a batch write to the same position at each step. Sequences of different lengths are therefore aligned at
  their ends, with padding on the left. See `KVCache.splice`.
- `Transformer` takes embeddings, not ids, so that a caller can mix in other inputs such as actions or images.

Shapes: B rows (the sequences of a batch), T new tokens, L positions of the cache, filled or not,
W width (`hidden_size`), H query heads, K key/value heads, D head size, V vocabulary size.
"""

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

# The supported kinds of RoPE scaling, which extends a model's context, and the keys that each needs in `rope_scaling`.
SCALINGS = {
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int = 32000
    hidden_size: int = 768
    intermediate_size: int = 3072  # the MLP's inner width
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    num_key_value_heads: int | None = None  # None means one per query head; fewer is grouped-query attention
    head_dim: int | None = None  # None means hidden_size / num_attention_heads
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    tie_word_embeddings: bool = False
    initializer_range: float = 0.02  # the standard deviation of the initial weights
    rope_scaling: dict[str, Any] | None = None  # a "rope_type", and the keys that SCALINGS lists for it

    def __post_init__(self) -> None:
        self._check_positive()
        if self.num_hidden_layers > 1024:  # so that a damaged config is refused at once
            raise ValueError(f"num_hidden_layers is {self.num_hidden_layers}, and the limit is 1024")
        if self.num_attention_heads % self.kv_heads != 0:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if self.head_size == 0 or self.head_size % 2 != 0:
            raise ValueError(f"hidden_size / num_attention_heads is {self.head_size}, but RoPE needs an even size")
        self._check_rope_scaling()

    def _check_positive(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is bool or field.name == "rope_scaling":
                continue
            if value is None and field.default is None:
                continue
            if field.type is float:
                if not is_positive_number(value):
                    raise ValueError(f"{field.name} must be a positive number, not {value!r}")
            elif type(value) is not int or value < 1:
                raise ValueError(f"{field.name} must be a positive integer, not {value!r}")

    def _check_rope_scaling(self) -> None:
        if not self.rope_scaling:
            return
        kind = self.rope_scaling.get("rope_type")
        if kind not in SCALINGS:
            raise ValueError(f"rope_type is {kind!r}, but only {' and '.join(SCALINGS)} scaling are supported")
        for key in SCALINGS[kind]:
            if not is_positive_number(self.rope_scaling.get(key)):
                raise ValueError(f"rope_scaling of the type {kind} needs a positive {', '.join(SCALINGS[kind])}")

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> Self:
        """Build a config from a Hugging Face config.json. Options that would need different maths are refused."""
        # Versions of transformers differ in where they save RoPE's options, and older ones call the kind "type".
        rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
        rope = {"rope_type": rope.get("type", "default")} | rope  # a "rope_type" in the file wins
        config = config | rope  # newer ones keep rope_theta among those options
        config["rope_scaling"] = None if rope["rope_type"] == "default" else rope

        supported = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False}
        for key, only_value in supported.items():
            if config.get(key, only_value) != only_value:
                raise ValueError(f"{key} is {config[key]!r}, but only {only_value!r} is supported")

        values = {field.name: config[field.name] for field in fields(cls) if field.name in config}
        for required in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"):
            values[required] = config[required]  # a KeyError if it is missing, where the others take their defaults
        return cls(**values)

    @property
    def kv_heads(self) -> int:
        """K, the number of key/value heads."""
        if self.num_key_value_heads is None:
            return self.num_attention_heads
        return self.num_key_value_heads

    @property
    def head_size(self) -> int:
        """D, the channels per head."""
        if self.head_dim is None:
            return self.hidden_size // self.num_attention_heads
        return self.head_dim

    def frequencies(self, device: torch.device) -> Tensor:
        """Return RoPE's inverse frequencies [D / 2]: the angle by which each pair of channels rotates per position.

        They are computed on every forward pass. A buffer would lose precision when the model is cast to 16 bits, and
        would have no values in a model built on the meta device.
        """
        exponents = torch.arange(0, self.head_size, 2, device=device) / -self.head_size
        inv_freq = self.rope_theta**exponents
        scaling = self.rope_scaling
        if not scaling:
            return inv_freq
        if scaling["rope_type"] == "linear":
            return inv_freq / scaling["factor"]
        # LLaMA 3 slows down the channels that make few full rotations over the original context, leaves those that
        # make many, and blends those in between.
        low = scaling["low_freq_factor"]
        high = scaling["high_freq_factor"]
        rotations = inv_freq * scaling["original_max_position_embeddings"] / (2 * math.pi)  # [D / 2]
        blend = ((rotations - low) / (high - low)).clamp(0, 1)  # 0 scales a frequency in full, 1 leaves it
        return torch.lerp(inv_freq / scaling["factor"], inv_freq, blend)


def is_positive_number(value: Any) -> bool:
    return type(value) in (int, float) and value > 0  # isinstance would let True through


class LayerCache(NamedTuple):
    """One layer's part of a `KVCache`. Keys are stored with RoPE already applied."""

    keys: Tensor  # [B, K, slots, D] each row's own, written in place
    values: Tensor  # [B, K, slots, D]
    # The shared prefix, read only: one (keys, values) segment for each fork so far, oldest first. A segment is
    # [B / n, K, its length, D], and each of its rows serves n adjacent rows: the product of the branches since.
    shared: tuple[tuple[Tensor, Tensor], ...] = ()


class KVCache(NamedTuple):
    """The keys and values of earlier tokens, for every layer.

    A position is a token's index in the whole sequence. A slot is an index into a row's own `keys` and `values`, so
    slot = position - start. In a new cache the two are the same. After `fork(2, end=4, length=7)`, one row is two:

        position   0 1 2 3   4 5 6
        row 0     [ prefix ] [ own ]    start = 4, so positions 4, 5 and 6 are slots 0, 1 and 2
        row 1     [  same  ] [ own ]    both rows read one copy of the prefix

    The cache does not record how full it is. The caller keeps count, and passes it to these methods as `end`: the
    first position not yet written. A `length` is a capacity in positions, which includes the shared prefix.
    """

    layers: list[LayerCache]
    start: int = 0  # the length of the shared prefix, which is also the position of slot 0
    padding: Tensor | None = None  # [B] how many positions at the left of each row hold no real token

    @classmethod
    def empty(cls, config: LlamaConfig, rows: int, length: int, like: Tensor) -> Self:
        """Return a cache for `rows` sequences of up to `length` tokens, with the dtype and device of `like`."""
        shape = (rows, config.kv_heads, length, config.head_size)
        layers = []
        for _ in range(config.num_hidden_layers):
            layers.append(LayerCache(like.new_zeros(shape), like.new_zeros(shape)))
        return cls(layers)

    def upto(self, end: int) -> "KVCache":
        """Return a view of the positions before `end`. Writing to the view writes to this cache.

        Attention over the view skips the empty slots instead of masking them. That is less work.
        """
        slots = end - self.start
        layers = []
        for keys, values, shared in self.layers:
            layers.append(LayerCache(keys[:, :, :slots], values[:, :, :slots], shared))
        return self._replace(layers=layers)

    def resized(self, length: int) -> "KVCache":
        """Return a copy with capacity `length`, of a cache that has no shared prefix."""
        layers = []
        for keys, values, _ in self.layers:
            more_slots = (0, 0, 0, length - keys.shape[2])
            layers.append(LayerCache(F.pad(keys, more_slots), F.pad(values, more_slots)))
        return self._replace(layers=layers)

    def fork(self, branches: int, end: int, length: int) -> "KVCache":
        """Return a cache in which each row has become `branches` adjacent rows, with capacity `length`.

        Nothing is copied: the positions before `end` become the new rows' shared prefix, as a view. This cache can
        still be used, if its caller writes only at `end` and later. A fork can be forked again.
        """
        layers = []
        for keys, values, shared in self.upto(end).layers:
            B, K, _, D = keys.shape
            shape = (B * branches, K, length - end, D)
            prefix = (*shared, (keys, values))
            layers.append(LayerCache(keys.new_zeros(shape), keys.new_zeros(shape), prefix))
        padding = self.padding
        if padding is not None:
            padding = padding.repeat_interleave(branches)
        return KVCache(layers, start=end, padding=padding)

    def splice(self, end: int, rows: Tensor, other: "KVCache", length: int) -> tuple["KVCache", int]:
        """Return a copy of capacity `length` in which the rows with indices `rows` hold `other`, and the copy's `end`.

        This restarts some sequences of a batch while the rest go on. `other` has a row for each of `rows`. It must have
        no empty slots, padding or shared prefix, and be no longer than `end`. It is aligned to the right, so that every
        row's next token has the same position. What is to their left becomes padding, which is masked:

            row 0   a b c d e     splice x y into row 1     a b c d e     padding 0
            row 1   f g h i j     -------------------->     . . . x y     padding 3

        Positions that are padding in every row are dropped, so the new `end` may be smaller. Moving a row does not
        disturb RoPE, which counts from the row's first real token. The copy has no shared prefix.
        """
        B = len(self.layers[0].keys)
        other_length = other.layers[0].keys.shape[2]
        old_padding = self.padding
        if old_padding is None:
            old_padding = rows.new_zeros(B)
        real_tokens = end - old_padding  # [B]
        real_tokens = real_tokens.index_fill(0, rows, other_length)
        new_end = int(real_tokens.max())

        def spliced(segments: list[Tensor], replacement: Tensor) -> Tensor:
            """Build one layer's new keys, or its new values, from the old shared segments and own slots."""
            _, K, _, D = replacement.shape
            joined = replacement.new_zeros(B, K, length, D)  # the slots from `new_end` on stay empty
            stop = new_end
            for segment in reversed(segments):  # from the right, since the left may be dropped
                kept = min(segment.shape[2], stop)
                by_group = joined.unflatten(0, (len(segment), -1))  # [B / n, n, K, length, D]
                by_group[..., stop - kept : stop, :] = segment[:, None, :, segment.shape[2] - kept :]
                stop -= kept
            joined[rows, :, new_end - other_length : new_end] = replacement
            return joined

        layers = []
        for layer, other_layer in zip(self.upto(end).layers, other.layers, strict=True):
            segments = [*layer.shared, (layer.keys, layer.values)]
            new_keys = spliced([keys for keys, _ in segments], other_layer.keys)
            new_values = spliced([values for _, values in segments], other_layer.values)
            layers.append(LayerCache(new_keys, new_values))
        return KVCache(layers, start=0, padding=new_end - real_tokens), new_end


class PositionInfo(NamedTuple):
    """The new tokens' RoPE tables, cache slots and attention mask. They are computed once, and used by every layer."""

    cos: Tensor  # [T, D], or [B, 1, T, D] if the cache has padding
    sin: Tensor  # the same shape, with the first D / 2 channels negated for `apply_rope`
    slots: Tensor  # [T] where the new keys and values go in the cache
    # With a cache: [T, L] or [B, 1, T, L] of 0 and -inf, to add to scores that we may compute ourselves.
    # Without one: bool [T, T], true where attention is allowed, or None for causal attention.
    mask: Tensor | None


def position_info(
    x: Tensor, frequencies: Tensor, positions: Tensor, cache: KVCache | None, attention_mask: Tensor | None = None
) -> PositionInfo:
    """Return the `PositionInfo` of new tokens at `positions` [T]. `x` gives only the dtype and device.

    Attention is causal unless `attention_mask` (bool [T, T]) is given: new token i then attends to new token j where
    attention_mask[i, j], as MaskGIT needs. Either way, it attends to all the real tokens already in the cache.
    """
    slots = positions
    mask = attention_mask
    rope_positions = positions
    if cache is not None:
        slots = positions - cache.start
        mask = cache_mask(x, positions, cache, attention_mask)
        if cache.padding is not None:  # RoPE counts from each row's first real token
            rope_positions = positions - cache.padding[:, None, None]  # [B, 1, T]
    angles = rope_positions[..., None] * frequencies  # [..., T, D / 2]
    cos = angles.cos().to(x.dtype)
    sin = angles.sin().to(x.dtype)
    cos = torch.cat([cos, cos], dim=-1)
    sin = torch.cat([-sin, sin], dim=-1)
    return PositionInfo(cos, sin, slots, mask)


def cache_mask(x: Tensor, positions: Tensor, cache: KVCache, attention_mask: Tensor | None) -> Tensor:
    """Return the additive attention mask from the new tokens to all L positions of `cache`, their own included."""
    L = cache.start + cache.layers[0].keys.shape[2]
    key_positions = torch.arange(L, device=x.device)
    blocked = key_positions > positions[:, None]  # [T, L]: causal, which also blocks the slots that are still empty
    if attention_mask is not None:
        blocked = blocked.index_copy(1, positions, ~attention_mask)  # overwrite the new tokens' columns
    if cache.padding is not None:
        is_padding = key_positions < cache.padding[:, None, None, None]  # [B, 1, 1, L]
        # A padding token may still attend to itself. Otherwise its softmax would be over nothing.
        is_another_token = key_positions != positions[:, None]  # [T, L]
        blocked = blocked | (is_padding & is_another_token)  # [B, 1, T, L]
    return x.new_zeros(blocked.shape).masked_fill(blocked, -torch.inf)


def apply_rope(x: Tensor, pos_info: PositionInfo) -> Tensor:
    """Apply the rotary position embedding (RoPE) to queries or keys `x` [B, heads, T, D].

    Channel i pairs with channel i + D / 2, as Hugging Face's weights expect. A pair (a, b) is rotated to
    (a·cos - b·sin, b·cos + a·sin). The minus sign is already in `pos_info.sin`.
    """
    swapped = x.roll(x.shape[-1] // 2, dims=-1)  # (a, b) -> (b, a)
    return torch.addcmul(x * pos_info.cos, swapped, pos_info.sin)  # x·cos + swapped·sin


def attend(
    q: Tensor, k: Tensor, v: Tensor, pos_info: PositionInfo, cache: LayerCache | None, dropout: float = 0.0
) -> Tensor:
    """Return the attention output [B, H, T, D] for the new tokens' `q` [B, H, T, D], `k` and `v` [B, K, T, D].

    With a cache, `k` and `v` are first written into it, `q` attends to the whole cache, and `dropout` is not applied.
    """
    if pos_info.mask is None:  # so there is no cache either
        grouped = q.shape[1] != k.shape[1]
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True, enable_gqa=grouped)
    if cache is None:
        return attend_with_mask(q, k, v, pos_info.mask, dropout)
    cache.keys.index_copy_(2, pos_info.slots, k)
    cache.values.index_copy_(2, pos_info.slots, v)
    if not cache.shared:
        return attend_with_mask(q, cache.keys, cache.values, pos_info.mask)
    return attend_with_shared_prefix(q, cache, pos_info.mask)


def attend_with_mask(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, dropout: float = 0.0) -> Tensor:
    """Return the attention output [B, H, T, D] of `q` over `k` and `v` [B, K, L, D], under `mask` [..., T, L].

    On a GPU this avoids cuDNN's kernel, which torch prefers on an H100. It builds a plan for every new length, and is
    known to give wrong outputs and NaN gradients at some shapes (PyTorch's bugs 155958, 193893 and 196678).
    """
    B, H, T, D = q.shape
    K = k.shape[1]
    if q.is_cpu:
        return F.scaled_dot_product_attention(q, k, v, mask, dropout, enable_gqa=H != K)
    if H != K:  # no other fused kernel takes both a mask and groups, so treat a group's heads as more tokens
        q = q.reshape(B, K, -1, D)  # [B, K, H / K · T, D]
        mask = mask.tile(H // K, 1)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        out = F.scaled_dot_product_attention(q, k, v, mask, dropout)
    return out.reshape(B, H, T, D)


def attend_with_shared_prefix(q: Tensor, cache: LayerCache, mask: Tensor) -> Tensor:
    """Return the attention output [B, H, T, D] of `q` over a forked cache.

    This is ordinary attention over the shared segments followed by the row's own slots. It is written out because
    scaled_dot_product_attention would need them in one tensor, with a copy of the prefix for every row. Here each
    segment is scored where it lies, and only the scores are joined, for one softmax.
    """
    B, H, T, D = q.shape
    K = cache.keys.shape[1]
    # Grouped-query attention: the G query heads that share a key/value head are treated as G times as many tokens.
    G = H // K
    q = q.reshape(B, K, -1, D) * D**-0.5  # [B, K, G·T, D]
    mask = mask.tile(G, 1)  # [..., G·T, L]: `tile` repeats the last two dimensions

    segment_scores = [shared_matmul(q, keys.mT) for keys, _ in cache.shared]
    segment_scores.append(q @ cache.keys.mT)
    scores = torch.cat(segment_scores, dim=-1)  # [B, K, G·T, L]
    probs = scores.add_(mask).softmax(dim=-1)

    segment_lengths = [segment.shape[-1] for segment in segment_scores]
    *shared_probs, own_probs = probs.split(segment_lengths, dim=-1)
    out = own_probs @ cache.values  # [B, K, G·T, D]
    for segment_probs, (_, values) in zip(shared_probs, cache.shared, strict=True):
        out = out + shared_matmul(segment_probs, values)
    return out.reshape(B, H, T, D)


def shared_matmul(x: Tensor, shared: Tensor) -> Tensor:
    """Multiply `x` [B, K, t, i] by `shared` [B / n, K, i, j], whose rows each serve n adjacent rows, to [B, K, t, j].

    Those n rows of `x` are stacked into one taller matrix, so `shared` is read from memory once and is not copied.
    """
    t = x.shape[2]
    stacked = x.unflatten(0, (len(shared), -1))  # [B / n, n, K, t, i]
    stacked = stacked.transpose(1, 2).flatten(2, 3)  # [B / n, K, n·t, i]
    product = stacked @ shared  # [B / n, K, n·t, j]
    product = product.unflatten(2, (-1, t))  # [B / n, K, n, t, j]
    return product.transpose(1, 2).flatten(0, 1)


class Attention(nn.Module):
    """Self-attention with RoPE, from [B, T, W] to [B, T, W]. `dropout` applies to the attention probabilities."""

    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__()
        self.head_size = config.head_size
        self.dropout = dropout
        q_width = config.num_attention_heads * config.head_size
        kv_width = config.kv_heads * config.head_size
        self.q_proj = nn.Linear(config.hidden_size, q_width, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, kv_width, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, kv_width, bias=False)
        self.o_proj = nn.Linear(q_width, config.hidden_size, bias=False)

    def forward(self, x: Tensor, pos_info: PositionInfo, cache: LayerCache | None) -> Tensor:
        heads = (-1, self.head_size)
        q = self.q_proj(x).unflatten(2, heads).transpose(1, 2)  # [B, H, T, D]
        k = self.k_proj(x).unflatten(2, heads).transpose(1, 2)  # [B, K, T, D]
        v = self.v_proj(x).unflatten(2, heads).transpose(1, 2)  # [B, K, T, D]
        q = apply_rope(q, pos_info)
        k = apply_rope(k, pos_info)
        dropout = self.dropout if self.training else 0.0
        out = attend(q, k, v, pos_info, cache, dropout)
        out = out.transpose(1, 2).flatten(2)  # [B, T, H·D]
        return self.o_proj(out)


class MLP(nn.Module):
    """The SwiGLU feed-forward network."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate = F.silu(self.gate_proj(x))
        return self.down_proj(gate * self.up_proj(x))


class Block(nn.Module):
    """One pre-norm transformer layer."""

    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config, dropout)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = MLP(config)

    def forward(self, x: Tensor, pos_info: PositionInfo, cache: LayerCache | None) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), pos_info, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Transformer(nn.Module):
    """LLaMA without its output head. It holds `embed_tokens`, but leaves it to the caller to apply."""

    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, dropout) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(
        self,
        x: Tensor,
        positions: Tensor | None = None,
        cache: KVCache | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """Return the final hidden states [B, T, W] of the embeddings `x` [B, T, W], and add the tokens to `cache`.

        `positions` [T] is 0..T-1 by default, which suits a prefill. A decode step must give its own, or it overwrites
        the start of the cache. `attention_mask` (bool [T, T]) replaces the causal mask among these T tokens.
        """
        if positions is None:
            positions = torch.arange(x.shape[1], device=x.device)
        inv_freq = self.config.frequencies(x.device)
        pos_info = position_info(x, inv_freq, positions, cache, attention_mask)
        for i, layer in enumerate(self.layers):
            layer_cache = None if cache is None else cache.layers[i]
            x = layer(x, pos_info, layer_cache)
        return self.norm(x)


class Llama(nn.Module):
    """The whole language model: Hugging Face's `LlamaForCausalLM`."""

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
        """Return the next-token logits [B, T, V] after each of `ids` [B, T]."""
        x = self.model.embed_tokens(ids)
        hidden = self.model(x, positions, cache)
        return self.lm_head(hidden)


def sample(logits: Tensor, uniform: Tensor, temperature: float, top_k: int | None) -> Tensor:
    """Sample an index [B] from `logits` [B, V], with temperature and top-k. A temperature of 0 is greedy decoding.

    The randomness is an argument: `uniform` [B] holds one random number in [0, 1) per row. So a row's result does not
    depend on the rest of the batch, and the function compiles into one graph.
    """
    if temperature == 0:
        return logits.argmax(dim=-1)
    vocab_size = logits.shape[-1]
    k = min(top_k or vocab_size, vocab_size)
    top_logits, indices = logits.float().topk(k)  # [B, k], largest first
    weights = ((top_logits - top_logits[:, :1]) / temperature).exp()  # softmax, not normalised
    cdf = weights.cumsum(dim=-1)
    threshold = uniform[:, None] * cdf[:, -1:]  # [B, 1]
    rank = (cdf < threshold).sum(dim=-1, keepdim=True)  # [B, 1]: inverse-CDF sampling
    return indices.gather(-1, rank)[:, 0]
