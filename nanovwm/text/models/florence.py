"""Florence-2 (Xiao et al., 2023), with transformers' names: BART, whose encoder reads a picture and then a prompt.

Shapes: L vectors that the encoder reads, and those of answerer.py.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.llama import KVCache, LayerCache, LlamaConfig, PositionInfo, attend, position_info
from .answerer import Answerer, Media, cross_attend, group, make_head
from .davit import DaViT, DaViTConfig

OFFSET = 2  # BART's tables of positions begin with unused rows


class Memory(NamedTuple):
    states: Tensor  # [B, L, W]
    visible: Tensor  # [B, 1, L], false at a short prompt's padding
    projected: dict[nn.Module, list[Tensor]]  # each layer's keys and values, kept while generating


def attention(width: int) -> Any:
    return group(**{f"{name}_proj": nn.Linear(width, width) for name in ("q", "k", "v", "out")})


class Layer(nn.Module):
    """The encoder's. BART normalises after each residual."""

    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__()
        width, inner, self.heads = config.hidden_size, config.intermediate_size, config.num_attention_heads
        self.self_attn, self.self_attn_layer_norm, self.drop = (
            attention(width),
            nn.LayerNorm(width),
            nn.Dropout(dropout),
        )
        self.fc1, self.fc2, self.final_layer_norm = (
            nn.Linear(width, inner),
            nn.Linear(inner, width),
            nn.LayerNorm(width),
        )

    def project(self, layers: Any, x: Tensor, names: str) -> list[Tensor]:
        return [layers[f"{name}_proj"](x).unflatten(2, (self.heads, -1)) for name in names]

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.final_layer_norm(x + self.drop(self.fc2(F.gelu(self.fc1(x)))))

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        q, k, v = self.project(self.self_attn, x, "qkv")
        mixed = self.self_attn.out_proj(cross_attend(q, k, v, visible))
        return self.feed_forward(self.self_attn_layer_norm(x + self.drop(mixed)))


class DecoderLayer(Layer):
    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__(config, dropout)
        self.encoder_attn = attention(config.hidden_size)
        self.encoder_attn_layer_norm = nn.LayerNorm(config.hidden_size)

    def forward(self, x: Tensor, memory: Memory, place: PositionInfo, cache: LayerCache | None) -> Tensor:  # type: ignore[override]
        q, k, v = (y.transpose(1, 2) for y in self.project(self.self_attn, x, "qkv"))
        mixed = self.self_attn.out_proj(attend(q, k, v, place, cache).transpose(1, 2).flatten(2))
        x = self.self_attn_layer_norm(x + self.drop(mixed))
        k, v = memory.projected.get(self) or self.project(self.encoder_attn, memory.states, "kv")
        if cache is not None:
            memory.projected[self] = [k, v]
        read = cross_attend(self.project(self.encoder_attn, x, "q")[0], k, v, memory.visible)
        return self.feed_forward(self.encoder_attn_layer_norm(x + self.drop(self.encoder_attn.out_proj(read))))


class Projector(nn.Module):
    def __init__(self, vision: DaViTConfig, width: int) -> None:
        super().__init__()
        channels, side = vision.embed_dim[-1], vision.max_position_embeddings
        self.image_position_embed = group(
            column_embeddings=nn.Embedding(side, channels - channels // 2),
            row_embeddings=nn.Embedding(side, channels // 2),
        )
        self.image_projection, self.image_proj_norm = nn.Linear(channels, width, bias=False), nn.LayerNorm(width)

    def forward(self, grid: Tensor) -> Tensor:
        """[N, h, w, C] to [N, 1 + h·w, W]: the mean, and then each place."""
        (h, w, C), tables = grid.shape[1:], self.image_position_embed
        columns = tables.column_embeddings(torch.arange(w, device=grid.device)).expand(h, -1, -1)
        rows = tables.row_embeddings(torch.arange(h, device=grid.device))[:, None].expand(-1, w, -1)
        first_frame = torch.arange(C, device=grid.device) % 2  # sines and cosines of time 0, in turn
        x = (grid + torch.cat([columns, rows], 2) + first_frame).flatten(1, 2)
        return self.image_proj_norm(self.image_projection(torch.cat([x.mean(1, keepdim=True), x], 1)))


class Florence(Answerer):
    table = "model.language_model.shared"

    def __init__(
        self, encoder: LlamaConfig, decoder: LlamaConfig, vision: DaViTConfig, positions: int, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.config, self.drop, width = decoder, nn.Dropout(dropout), decoder.hidden_size
        stacks = {
            name: group(
                embed_positions=nn.Embedding(positions + OFFSET, width),
                layernorm_embedding=nn.LayerNorm(width),
                layers=nn.ModuleList(kind(config, dropout) for _ in range(config.num_hidden_layers)),
            )
            for name, kind, config in (("encoder", Layer, encoder), ("decoder", DecoderLayer, decoder))
        }
        self.model = group(
            vision_tower=DaViT(vision),
            multi_modal_projector=Projector(vision, width),
            language_model=group(shared=nn.Embedding(decoder.vocab_size, width), **stacks),
        )
        self.lm_head = make_head(decoder)

    def see(self, media: Media) -> Memory:
        pictures = self.model.multi_modal_projector(self.model.vision_tower(media.pixels))
        words, encoder = self.model.language_model.shared(media.prompts.clamp(min=0)), self.model.language_model.encoder
        x = torch.cat([pictures[media.members[media.shown[:, 0], 0]], words], 1)
        visible = F.pad(media.prompts >= 0, (pictures.shape[1], 0), value=True)[:, None]
        x = x + encoder.embed_positions(torch.arange(x.shape[1], device=x.device) + OFFSET)
        x = self.drop(encoder.layernorm_embedding(x))
        for layer in encoder.layers:
            x = layer(x, visible)
        return Memory(x, visible, {})

    def decode(self, ids: Tensor, seen: Memory, start: int = 0, cache: KVCache | None = None) -> Tensor:
        (x, positions), decoder = self.embed(ids, start), self.model.language_model.decoder
        x = self.drop(decoder.layernorm_embedding(x + decoder.embed_positions(positions + OFFSET)))
        place = position_info(x, x.new_empty(0), positions, cache)  # no RoPE
        for number, layer in enumerate(decoder.layers):
            x = layer(x, seen, place, cache and cache.layers[number])
        return x
