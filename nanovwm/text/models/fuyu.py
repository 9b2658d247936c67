"""Fuyu (Adept, 2023): no vision encoder. A picture's patches go through one linear layer into a Persimmon decoder."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.llama import KVCache, LayerCache, LlamaConfig, PositionInfo, apply_rope, attend, position_info
from .answerer import Answerer, Media, group, in_order, make_head, spliced


class Block(nn.Module):
    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__()
        width, inner, eps, self.dropout = config.hidden_size, config.intermediate_size, config.rms_norm_eps, dropout
        self.head_size = config.head_size
        self.input_layernorm, self.post_attention_layernorm = nn.LayerNorm(width, eps), nn.LayerNorm(width, eps)
        self.self_attn = group(
            query_key_value=nn.Linear(width, 3 * width),
            q_layernorm=nn.LayerNorm(config.head_size, eps),
            k_layernorm=nn.LayerNorm(config.head_size, eps),
            dense=nn.Linear(width, width),
        )
        self.mlp = group(dense_h_to_4h=nn.Linear(width, inner), dense_4h_to_h=nn.Linear(inner, width))

    def forward(self, x: Tensor, place: PositionInfo, cache: LayerCache | None) -> Tensor:
        attention, turned = self.self_attn, place.cos.shape[-1]  # RoPE turns only a head's first channels
        fused = attention.query_key_value(self.input_layernorm(x))
        q, k, v = fused.unflatten(2, (-1, 3, self.head_size)).permute(3, 0, 2, 1, 4)  # a head's three are adjacent
        q, k = attention.q_layernorm(q), attention.k_layernorm(k)
        q, k = (torch.cat([apply_rope(y[..., :turned], place), y[..., turned:]], -1) for y in (q, k))
        x = x + attention.dense(attend(q, k, v, place, cache, self.dropout * self.training).transpose(1, 2).flatten(2))
        return x + self.mlp.dense_4h_to_h(F.relu(self.mlp.dense_h_to_4h(self.post_attention_layernorm(x))).square())


class Fuyu(Answerer):
    table, head = "language_model.model.embed_tokens", "language_model.lm_head"

    def __init__(self, config: LlamaConfig, rotary_share: float, patch: int, image_id: int, dropout: float) -> None:
        super().__init__()
        self.config, self.image_id = config, image_id
        self.rotary = replace(config, head_dim=int(config.head_size * rotary_share))
        self.vision_embed_tokens = nn.Linear(3 * patch**2, config.hidden_size)
        decoder = group(
            embed_tokens=nn.Embedding(config.vocab_size, config.hidden_size),
            layers=nn.ModuleList(Block(config, dropout) for _ in range(config.num_hidden_layers)),
            final_layernorm=nn.LayerNorm(config.hidden_size, config.rms_norm_eps),
        )
        self.language_model = group(model=decoder, lm_head=make_head(config))

    def see(self, media: Media) -> Tensor:
        return in_order(self.vision_embed_tokens(media.pixels), media)

    def decode(self, ids: Tensor, seen: Tensor | None, start: int = 0, cache: KVCache | None = None) -> Tensor:
        x, positions = self.embed(ids, start)
        if seen is not None and start == 0:
            x = spliced(x, ids == self.image_id, seen)
        place = position_info(x, self.rotary.frequencies(x.device), positions, cache)
        for number, layer in enumerate(self.language_model.model.layers):
            x = layer(x, place, cache and cache.layers[number])
        return self.language_model.model.final_layernorm(x)
