"""IDEFICS (Laurençon et al., 2023): Flamingo's design, as in otter.py, with LLaMA's layers as its gated ones.

A token sees the latest `<image>`, unless a text has ended since.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.clip import Vision, VisionConfig
from ...models.llama import MLP, Block, KVCache, LlamaConfig, position_info
from .answerer import Answerer, Glance, Media, cross_attend, glance, group, make_head


@dataclass(frozen=True)
class IdeficsConfig:
    text: LlamaConfig
    vision: VisionConfig
    image_id: int
    eos_id: int
    cross_layer_interval: int = 1
    qk_layer_norms: bool = False
    alpha_type: str = "float"  # a gate is one number, or a "vector"
    use_resampler: bool = False
    resampler_n_latents: int = 64
    resampler_depth: int = 6
    resampler_n_heads: int = 16
    resampler_head_dim: int = 96
    qk_layer_norms_perceiver: bool = False

    def __post_init__(self) -> None:
        if self.cross_layer_interval < 1 or self.text.num_hidden_layers % self.cross_layer_interval:
            raise ValueError("cross_layer_interval must divide num_hidden_layers")
        if self.resampler_depth > 1024:
            raise ValueError(f"resampler_depth is {self.resampler_depth}, and the limit is 1024")


class Attention(nn.Module):
    def __init__(self, width: int, source: int, heads: int, size: int, norms: list[nn.Module]) -> None:
        super().__init__()
        self.heads, self.q_proj = heads, nn.Linear(width, heads * size, bias=False)
        self.k_proj, self.v_proj = (nn.Linear(source, heads * size, bias=False) for _ in range(2))
        self.q_layer_norm, self.k_layer_norm = norms or [nn.Identity(), nn.Identity()]

    def read(self, x: Tensor, source: Tensor, visible: Tensor | None = None) -> Tensor:
        q, k, v = (y.unflatten(2, (self.heads, -1)) for y in (self.q_proj(x), self.k_proj(source), self.v_proj(source)))
        return cross_attend(self.q_layer_norm(q), self.k_layer_norm(k), v, visible)


class PerceiverAttention(Attention):
    def __init__(self, config: IdeficsConfig) -> None:
        width, heads, size = config.vision.hidden_size, config.resampler_n_heads, config.resampler_head_dim
        norms: list[nn.Module] = [nn.LayerNorm(size) for _ in range(2 * config.qk_layer_norms_perceiver)]
        super().__init__(width, width, heads, size, norms)
        self.context_layer_norm, self.latents_layer_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.output_proj = nn.Linear(heads * size, width, bias=False)

    def forward(self, latents: Tensor, features: Tensor) -> Tensor:
        normed = self.latents_layer_norm(latents)
        return latents + self.output_proj(self.read(normed, torch.cat([self.context_layer_norm(features), normed], 1)))


class PerceiverMLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln = nn.LayerNorm(width)
        self.fc, self.c_proj = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, latents: Tensor) -> Tensor:
        return latents + self.c_proj(F.relu(self.fc(self.ln(latents))))


class Perceiver(nn.Module):
    def __init__(self, config: IdeficsConfig) -> None:
        super().__init__()
        width = config.vision.hidden_size
        self.latents = nn.Parameter(torch.randn(config.resampler_n_latents, width))
        pairs = ([PerceiverAttention(config), PerceiverMLP(width)] for _ in range(config.resampler_depth))
        self.blocks, self.layer_norm = nn.ModuleList(map(nn.ModuleList, pairs)), nn.LayerNorm(width)

    def forward(self, features: Tensor) -> Tensor:
        latents = self.latents.expand(len(features), -1, -1)
        for attention, mlp in (pair.children() for pair in self.blocks):
            latents = mlp(attention(latents, features))
        return self.layer_norm(latents)


class GatedBlock(nn.Module):
    def __init__(self, config: IdeficsConfig) -> None:
        super().__init__()
        text, width, eps = config.text, config.text.hidden_size, config.text.rms_norm_eps
        norms: list[nn.Module] = [nn.RMSNorm(text.head_size, eps) for _ in range(2 * config.qk_layer_norms)]
        self.cross_attn = Attention(width, config.vision.hidden_size, text.num_attention_heads, text.head_size, norms)
        self.cross_attn.o_proj, self.mlp = nn.Linear(width, width, bias=False), MLP(text)
        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(width, eps), nn.RMSNorm(width, eps)
        shape = (1, 1, width) if config.alpha_type == "vector" else (1,)
        self.alpha_cross_attn, self.alpha_dense = nn.Parameter(torch.zeros(shape)), nn.Parameter(torch.zeros(shape))

    def forward(self, x: Tensor, seen: Glance) -> Tensor:
        read = self.cross_attn.read(self.input_layernorm(x), seen.latents, seen.visible)
        x = x + self.alpha_cross_attn.tanh() * self.cross_attn.get_submodule("o_proj")(read) * seen.sighted
        return x + self.alpha_dense.tanh() * self.mlp(self.post_attention_layernorm(x))


class Idefics(Answerer):
    table, needs_media = "model.embed_tokens", True

    def __init__(self, idefics: IdeficsConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.idefics, self.config, text = idefics, idefics.text, idefics.text
        gated = text.num_hidden_layers // idefics.cross_layer_interval
        self.model = group(
            vision_model=Vision(idefics.vision),
            perceiver_resampler=Perceiver(idefics) if idefics.use_resampler else nn.Identity(),
            gated_cross_attn_layers=nn.ModuleList(GatedBlock(idefics) for _ in range(gated)),
            embed_tokens=nn.Embedding(text.vocab_size, text.hidden_size),
            layers=nn.ModuleList(Block(text, dropout) for _ in range(text.num_hidden_layers)),
            norm=nn.RMSNorm(text.hidden_size, text.rms_norm_eps),
        )
        self.lm_head = make_head(text)

    def see(self, media: Media) -> tuple[Tensor, Tensor]:
        return self.model.perceiver_resampler(self.model.vision_model(media.pixels))[media.members[:, 0]], media.shown

    def decode(self, ids: Tensor, seen: tuple[Tensor, Tensor], start: int = 0, cache: KVCache | None = None) -> Tensor:
        (x, positions), images, ends = self.embed(ids, start), ids == self.idefics.image_id, ids == self.idefics.eos_id
        ended = ends.cumsum(1) - ends.long()  # how many texts ended before each token
        medium = (images.cumsum(1) - 1).where((ended * images).cummax(1).values == ended, -1)
        looks, place = (
            glance(*seen, medium[:, start:]),
            position_info(x, self.config.frequencies(x.device), positions, cache),
        )
        for number, layer in enumerate(self.model.layers):
            if number % self.idefics.cross_layer_interval == 0:
                x = self.model.gated_cross_attn_layers[number // self.idefics.cross_layer_interval](x, looks)
            x = layer(x, place, cache and cache.layers[number])
        return self.model.norm(x)
