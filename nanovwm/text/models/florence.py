"""Florence-2 (Xiao et al., 2023), an encoder-decoder VLM. Submodules are named as in transformers.

DaViT (davit.py) turns an image into vectors. BART's encoder reads those and then the prompt, and BART's decoder writes
the answer while cross-attending to the encoder's output.

Shapes: L encoder tokens, P prompt tokens, C the vision encoder's width, and those of answerer.py.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.llama import KVCache, LayerCache, LlamaConfig, PositionInfo, attend, position_info
from .answerer import Answerer, Media, cross_attend, group, make_head
from .davit import DaViT, DaViTConfig

POSITION_OFFSET = 2  # BART's position embeddings begin with two unused rows


class Memory(NamedTuple):
    """The encoder's output, which the decoder cross-attends to."""

    states: Tensor  # [B, L, W]
    visible: Tensor  # [B, 1, L] the attention mask, false at a short prompt's padding
    projected: dict[nn.Module, list[Tensor]]  # the cross-attention KV cache, by layer. It is filled only in generation


def attention_projections(width: int) -> Any:
    return group(
        q_proj=nn.Linear(width, width),
        k_proj=nn.Linear(width, width),
        v_proj=nn.Linear(width, width),
        out_proj=nn.Linear(width, width),
    )


class Layer(nn.Module):
    """A layer of BART's encoder. BART is post-norm: LayerNorm follows each residual addition."""

    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads
        self.self_attn = attention_projections(width)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.drop = nn.Dropout(dropout)
        self.fc1 = nn.Linear(width, config.intermediate_size)
        self.fc2 = nn.Linear(config.intermediate_size, width)
        self.final_layer_norm = nn.LayerNorm(width)

    def project(self, layers: Any, x: Tensor, names: str) -> list[Tensor]:
        """Return a projection [B, T, H, D] of `x` for each letter of `names`: "kv" gives the keys and the values."""
        projections = []
        for name in names:
            linear = layers[f"{name}_proj"]
            projections.append(linear(x).unflatten(2, (self.heads, -1)))
        return projections

    def feed_forward(self, x: Tensor) -> Tensor:
        y = self.fc2(F.gelu(self.fc1(x)))
        return self.final_layer_norm(x + self.drop(y))

    def forward(self, x: Tensor, visible: Tensor) -> Tensor:
        q, k, v = self.project(self.self_attn, x, "qkv")
        y = self.self_attn.out_proj(cross_attend(q, k, v, visible))  # self-attention, but not causal
        x = self.self_attn_layer_norm(x + self.drop(y))
        return self.feed_forward(x)


class DecoderLayer(Layer):
    """A layer of BART's decoder: causal self-attention, cross-attention to the encoder's output, and the MLP."""

    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__(config, dropout)
        self.encoder_attn = attention_projections(config.hidden_size)
        self.encoder_attn_layer_norm = nn.LayerNorm(config.hidden_size)

    def forward(self, x: Tensor, memory: Memory, place: PositionInfo, cache: LayerCache | None) -> Tensor:  # type: ignore[override]
        q, k, v = self.project(self.self_attn, x, "qkv")
        y = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), place, cache)  # [B, H, T, D]
        y = self.self_attn.out_proj(y.transpose(1, 2).flatten(2))
        x = self.self_attn_layer_norm(x + self.drop(y))

        # The encoder's output is the same at every decode step, so generation projects it only once.
        if self in memory.projected:
            k, v = memory.projected[self]
        else:
            k, v = self.project(self.encoder_attn, memory.states, "kv")
            if cache is not None:
                memory.projected[self] = [k, v]
        (q,) = self.project(self.encoder_attn, x, "q")
        y = self.encoder_attn.out_proj(cross_attend(q, k, v, memory.visible))
        x = self.encoder_attn_layer_norm(x + self.drop(y))

        return self.feed_forward(x)


class Projector(nn.Module):
    """Turns DaViT's feature map into tokens for BART's encoder."""

    def __init__(self, vision: DaViTConfig, width: int) -> None:
        super().__init__()
        channels = vision.embed_dim[-1]
        max_side = vision.max_position_embeddings
        self.image_position_embed = group(
            column_embeddings=nn.Embedding(max_side, channels - channels // 2),
            row_embeddings=nn.Embedding(max_side, channels // 2),
        )
        self.image_projection = nn.Linear(channels, width, bias=False)
        self.image_proj_norm = nn.LayerNorm(width)

    def forward(self, grid: Tensor) -> Tensor:
        """Return the tokens [N, 1 + h·w, W] for `grid` [N, h, w, C]: the image's mean, and then each position."""
        _, h, w, C = grid.shape
        columns = self.image_position_embed.column_embeddings(torch.arange(w, device=grid.device))
        rows = self.image_position_embed.row_embeddings(torch.arange(h, device=grid.device))
        columns = columns.expand(h, -1, -1)  # [h, w, C / 2]
        rows = rows[:, None].expand(-1, w, -1)  # [h, w, C / 2]
        spatial = torch.cat([columns, rows], dim=2)  # [h, w, C]
        # An image counts as frame 0 of a video. Its sinusoidal time embedding alternates sin(0) = 0 and cos(0) = 1.
        temporal = torch.arange(C, device=grid.device) % 2

        x = (grid + spatial + temporal).flatten(1, 2)  # [N, h·w, C]
        x = torch.cat([x.mean(dim=1, keepdim=True), x], dim=1)
        return self.image_proj_norm(self.image_projection(x))


def bart_stack(layer_class: type[Layer], config: LlamaConfig, positions: int, dropout: float) -> Any:
    """Return the modules of BART's encoder or decoder, other than the token embedding that the two share."""
    return group(
        embed_positions=nn.Embedding(positions + POSITION_OFFSET, config.hidden_size),
        layernorm_embedding=nn.LayerNorm(config.hidden_size),
        layers=nn.ModuleList(layer_class(config, dropout) for _ in range(config.num_hidden_layers)),
    )


class Florence(Answerer):
    table = "model.language_model.shared"

    def __init__(
        self, encoder: LlamaConfig, decoder: LlamaConfig, vision: DaViTConfig, positions: int, dropout: float = 0.0
    ) -> None:
        """`encoder` and `decoder` give BART's sizes, and `positions` is the most tokens that either one reads."""
        super().__init__()
        width = decoder.hidden_size
        self.config = decoder
        self.drop = nn.Dropout(dropout)
        encoder_stack = bart_stack(Layer, encoder, positions, dropout)
        decoder_stack = bart_stack(DecoderLayer, decoder, positions, dropout)
        self.model = group(
            vision_tower=DaViT(vision),
            multi_modal_projector=Projector(vision, width),
            language_model=group(
                shared=nn.Embedding(decoder.vocab_size, width),
                encoder=encoder_stack,
                decoder=decoder_stack,
            ),
        )
        self.lm_head = make_head(decoder)

    def see(self, media: Media) -> Memory:
        """Run the vision encoder once per image, and then BART's encoder on each row's image and prompt."""
        bart = self.model.language_model
        grid = self.model.vision_tower(media.pixels)  # [N, h, w, C]
        image_tokens = self.model.multi_modal_projector(grid)  # [N, 1 + h·w, W]
        prompt_tokens = bart.shared(media.prompts.clamp(min=0))  # [B, P, W]. Padding reads as token 0, and is masked
        image_indices = media.members[media.shown[:, 0], 0]  # [B]: each row shows exactly one image
        x = torch.cat([image_tokens[image_indices], prompt_tokens], dim=1)  # [B, L, W]
        mask = F.pad(media.prompts >= 0, (image_tokens.shape[1], 0), value=True)[:, None]  # [B, 1, L]

        positions = torch.arange(x.shape[1], device=x.device)
        x = x + bart.encoder.embed_positions(positions + POSITION_OFFSET)
        x = self.drop(bart.encoder.layernorm_embedding(x))
        for layer in bart.encoder.layers:
            x = layer(x, mask)
        return Memory(states=x, visible=mask, projected={})

    def decode(self, ids: Tensor, seen: Memory, start: int = 0, cache: KVCache | None = None) -> Tensor:
        decoder = self.model.language_model.decoder
        x, positions = self.embed(ids, start)
        x = x + decoder.embed_positions(positions + POSITION_OFFSET)
        x = self.drop(decoder.layernorm_embedding(x))
        no_rope = x.new_empty(0)
        place = position_info(x, no_rope, positions, cache)
        for i, layer in enumerate(decoder.layers):
            layer_cache = None if cache is None else cache.layers[i]
            x = layer(x, seen, place, layer_cache)
        return x
