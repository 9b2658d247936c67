"""Fuyu (Adept, 2023), a VLM with no vision encoder: an image's patches go through one linear layer into the decoder.

The decoder is Persimmon. It differs from LLaMA in having LayerNorm, biases, QK-norm, RoPE on only a part of each head,
and a squared ReLU in the MLP.

Shapes: those of answerer.py.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.llama import KVCache, LayerCache, LlamaConfig, PositionInfo, apply_rope, attend, position_info
from .answerer import Answerer, Media, features_in_text_order, fill_placeholders, group, make_head


def apply_partial_rope(x: Tensor, place: PositionInfo) -> Tensor:
    """Apply RoPE to the first channels of `x` [B, H, T, D], as many as the RoPE tables have, and leave the rest."""
    rotary_dim = place.cos.shape[-1]
    rotated = apply_rope(x[..., :rotary_dim], place)
    return torch.cat([rotated, x[..., rotary_dim:]], dim=-1)


class Block(nn.Module):
    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__()
        width = config.hidden_size
        eps = config.rms_norm_eps
        self.dropout = dropout
        self.head_size = config.head_size
        self.input_layernorm = nn.LayerNorm(width, eps)
        self.post_attention_layernorm = nn.LayerNorm(width, eps)
        self.self_attn = group(
            query_key_value=nn.Linear(width, 3 * width),
            q_layernorm=nn.LayerNorm(config.head_size, eps),
            k_layernorm=nn.LayerNorm(config.head_size, eps),
            dense=nn.Linear(width, width),
        )
        self.mlp = group(
            dense_h_to_4h=nn.Linear(width, config.intermediate_size),
            dense_4h_to_h=nn.Linear(config.intermediate_size, width),
        )

    def forward(self, x: Tensor, place: PositionInfo, cache: LayerCache | None) -> Tensor:
        qkv = self.self_attn.query_key_value(self.input_layernorm(x))
        qkv = qkv.unflatten(2, (-1, 3, self.head_size))  # [B, T, H, 3, D]: each head's q, k and v are adjacent
        q, k, v = qkv.permute(3, 0, 2, 1, 4)  # each [B, H, T, D]
        q = self.self_attn.q_layernorm(q)
        k = self.self_attn.k_layernorm(k)
        q = apply_partial_rope(q, place)
        k = apply_partial_rope(k, place)
        dropout = self.dropout if self.training else 0.0
        y = attend(q, k, v, place, cache, dropout)  # [B, H, T, D]
        x = x + self.self_attn.dense(y.transpose(1, 2).flatten(2))

        hidden = self.mlp.dense_h_to_4h(self.post_attention_layernorm(x))
        return x + self.mlp.dense_4h_to_h(F.relu(hidden).square())


class Fuyu(Answerer):
    table = "language_model.model.embed_tokens"
    head = "language_model.lm_head"

    def __init__(self, config: LlamaConfig, rotary_share: float, patch: int, image_id: int, dropout: float) -> None:
        """`rotary_share` is the fraction of each head that RoPE rotates, and `patch` is a patch's side in pixels."""
        super().__init__()
        self.config = config
        self.image_id = image_id
        rotary_dim = int(config.head_size * rotary_share)
        self.rotary = replace(config, head_dim=rotary_dim)  # used only for its RoPE frequencies
        self.vision_embed_tokens = nn.Linear(3 * patch**2, config.hidden_size)
        decoder = group(
            embed_tokens=nn.Embedding(config.vocab_size, config.hidden_size),
            layers=nn.ModuleList(Block(config, dropout) for _ in range(config.num_hidden_layers)),
            final_layernorm=nn.LayerNorm(config.hidden_size, config.rms_norm_eps),
        )
        self.language_model = group(model=decoder, lm_head=make_head(config))

    def see(self, media: Media) -> Tensor:
        """Return one vector [K, W] for each placeholder token in the batch. `media.pixels` holds flattened patches."""
        vectors = self.vision_embed_tokens(media.pixels)  # [N, W]
        return features_in_text_order(vectors, media)

    def decode(self, ids: Tensor, seen: Tensor | None, start: int = 0, cache: KVCache | None = None) -> Tensor:
        decoder = self.language_model.model
        x, positions = self.embed(ids, start)
        if seen is not None and start == 0:  # after the prefill, the images are in the KV cache
            x = fill_placeholders(x, ids == self.image_id, seen)
        place = position_info(x, self.rotary.frequencies(x.device), positions, cache)
        for i, layer in enumerate(decoder.layers):
            layer_cache = None if cache is None else cache.layers[i]
            x = layer(x, place, layer_cache)
        return decoder.final_layernorm(x)
