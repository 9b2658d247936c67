"""Otter (Li et al., 2023) and OpenFlamingo, after Flamingo (Alayrac et al., 2022), on LLaMA or MPT.

A perceiver sums each medium's CLIP features up in a few latents. Before every few decoder layers, each token attends to
the latents of the latest `<image>`. Those layers are gated by tanh(0) at first, so training starts from the plain LM.

Shapes: U media, F frames, P patches, L latents, and those of answerer.py.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models import llama
from ...models.clip import Vision, VisionConfig
from ...models.llama import KVCache, LlamaConfig
from . import mpt
from .answerer import Answerer, Glance, Media, cross_attend, glance, group, make_head

HEADS, HEAD_SIZE, LATENTS, PERCEIVER_LAYERS = 8, 64, 64, 6  # no config gives these


@dataclass(frozen=True)
class OtterConfig:
    text: LlamaConfig
    vision: VisionConfig
    is_mpt: bool
    image_id: int
    cross_attn_every_n_layers: int = 4
    max_num_frames: int | None = None
    use_media_placement_augmentation: bool = False


def feed_forward(width: int) -> nn.Sequential:
    up, down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)
    return nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)


class Attention(nn.Module):
    def __init__(self, width: int, source: int) -> None:
        super().__init__()
        self.to_q = nn.Linear(width, HEADS * HEAD_SIZE, bias=False)
        self.to_kv = nn.Linear(source, 2 * HEADS * HEAD_SIZE, bias=False)
        self.to_out = nn.Linear(HEADS * HEAD_SIZE, width, bias=False)

    def read(self, x: Tensor, source: Tensor, visible: Tensor) -> Tensor:
        k, v = self.to_kv(source).unflatten(2, (2, HEADS, -1)).unbind(2)
        return self.to_out(cross_attend(self.to_q(x).unflatten(2, (HEADS, -1)), k, v, visible))


class PerceiverLayer(Attention):
    def __init__(self, width: int) -> None:
        super().__init__(width, width)
        self.norm_media, self.norm_latents = nn.LayerNorm(width), nn.LayerNorm(width)
        self.feed_forward = feed_forward(width)

    def forward(self, latents: Tensor, features: Tensor, visible: Tensor) -> Tensor:
        normed = self.norm_latents(latents)
        latents = latents + self.read(normed, torch.cat([self.norm_media(features), normed], 1), visible)
        return latents + self.feed_forward(latents)


class Perceiver(nn.Module):
    def __init__(self, width: int, frames: int | None) -> None:
        super().__init__()
        self.latents = nn.Parameter(torch.randn(LATENTS, width))
        self.frame_embs = nn.Parameter(torch.randn(frames, width)) if frames else None
        self.layers = nn.ModuleList(PerceiverLayer(width) for _ in range(PERCEIVER_LAYERS))
        self.norm = nn.LayerNorm(width)

    def forward(self, features: Tensor, present: Tensor) -> Tensor:
        """`features` [U, F, P, width], of which the frames `present` [U, F] are no padding, to [U, L, width]."""
        if self.frame_embs is not None:
            features = features + self.frame_embs[: features.shape[1], None]
        visible = F.pad(present.repeat_interleave(features.shape[2], 1), (0, LATENTS), value=True)[:, None]
        latents = self.latents.expand(len(features), -1, -1)
        for layer in self.layers:
            latents = layer(latents, features.flatten(1, 2), visible)
        return self.norm(latents)


class GatedBlock(nn.Module):
    def __init__(self, width: int, source: int) -> None:
        super().__init__()
        self.attn, self.feed_forward = Attention(width, source), feed_forward(width)
        self.attn.norm = nn.LayerNorm(width)
        self.attn_gate, self.ff_gate = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor, seen: Glance) -> Tensor:
        read = self.attn.read(self.attn.get_submodule("norm")(x), seen.latents, seen.visible)
        x = x + self.attn_gate.tanh() * read * seen.sighted
        return x + self.ff_gate.tanh() * self.feed_forward(x)


class Otter(Answerer):
    head, needs_media = "lang_encoder.lm_head", True

    def __init__(self, otter: OtterConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.otter, self.config, text, width = otter, otter.text, otter.text, otter.vision.hidden_size
        self.vision_encoder = group(vision_model=Vision(otter.vision))
        self.perceiver = Perceiver(width, otter.max_num_frames)
        block = mpt.Block if otter.is_mpt else llama.Block
        layers = nn.ModuleList(group(decoder_layer=block(text, dropout)) for _ in range(text.num_hidden_layers))
        for layer in layers[otter.cross_attn_every_n_layers - 1 :: otter.cross_attn_every_n_layers]:
            layer.gated_cross_attn_layer = GatedBlock(text.hidden_size, width)
        table = nn.Embedding(text.vocab_size, text.hidden_size)
        if otter.is_mpt:
            self.lang_encoder = group(transformer=group(wte=table, blocks=layers, norm_f=mpt.norm(text)))
        else:
            norm = nn.RMSNorm(text.hidden_size, text.rms_norm_eps)
            self.lang_encoder = group(model=group(embed_tokens=table, layers=layers, norm=norm))
        self.lang_encoder.lm_head = make_head(text)
        self.table = "lang_encoder.transformer.wte" if otter.is_mpt else "lang_encoder.model.embed_tokens"

    def see(self, media: Media) -> tuple[Tensor, Tensor]:
        features = self.vision_encoder.vision_model(media.pixels)[:, 1:]
        return self.perceiver(features[media.members], media.members >= 0), media.shown

    def decode(self, ids: Tensor, seen: tuple[Tensor, Tensor], start: int = 0, cache: KVCache | None = None) -> Tensor:
        (x, positions), images = self.embed(ids, start), ids == self.otter.image_id
        medium = images.cumsum(1) - 1  # over all the text, so that a cached step still finds its picture
        if self.training and self.otter.use_media_placement_augmentation:  # in half the passes, text looks ahead
            medium = medium + (~images & (torch.rand((), device=ids.device) < 0.5))
        looks = glance(*seen, medium[:, start:])
        if self.otter.is_mpt:
            _, layers, norm = self.lang_encoder.transformer.values()
            place = mpt.locate_with_alibi(x, self.config.num_attention_heads, positions, cache)
        else:
            _, layers, norm = self.lang_encoder.model.values()
            place = llama.position_info(x, self.config.frequencies(x.device), positions, cache)
        for number, layer in enumerate(layers):
            if "gated_cross_attn_layer" in layer:
                x = layer.gated_cross_attn_layer(x, looks)
            x = layer.decoder_layer(x, place, cache and cache.layers[number])
        return norm(x)
