"""Otter (Li et al., 2023) and OpenFlamingo: VLMs with Flamingo's design (Alayrac et al., 2022), on LLaMA or MPT.

A Perceiver resampler compresses the CLIP features of each image or video into a fixed number of latents. Before every
few decoder layers, a gated cross-attention layer lets each token attend to the latents of the latest `<image>`. The
gates start at tanh(0) = 0, so training starts from the unchanged language model.

Shapes: U media, F frames, P patches, L latents, C the vision encoder's width, and those of answerer.py.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models import llama
from ...models.clip import Vision, VisionConfig
from ...models.llama import KVCache, LlamaConfig
from . import mpt
from .answerer import Answerer, CrossAttentionInputs, Media, cross_attend, cross_attention_inputs, group, make_head

# The published models all have these sizes, and their configs don't give them.
HEADS = 8
HEAD_SIZE = 64
LATENTS = 64
PERCEIVER_LAYERS = 6


@dataclass(frozen=True)
class OtterConfig:
    text: LlamaConfig
    vision: VisionConfig
    is_mpt: bool  # whether the backbone is MPT rather than LLaMA
    image_id: int
    cross_attn_every_n_layers: int = 4
    max_num_frames: int | None = None  # if set, each of a video's frames gets a learned position embedding
    use_media_placement_augmentation: bool = False  # in half of the training passes, text attends to the next image


def feed_forward(width: int) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(width),
        nn.Linear(width, 4 * width, bias=False),
        nn.GELU(),
        nn.Linear(4 * width, width, bias=False),
    )


class Attention(nn.Module):
    """Cross-attention from vectors of size `width` to vectors of size `source`."""

    def __init__(self, width: int, source: int) -> None:
        super().__init__()
        self.to_q = nn.Linear(width, HEADS * HEAD_SIZE, bias=False)
        self.to_kv = nn.Linear(source, 2 * HEADS * HEAD_SIZE, bias=False)
        self.to_out = nn.Linear(HEADS * HEAD_SIZE, width, bias=False)

    def read(self, x: Tensor, source: Tensor, visible: Tensor) -> Tensor:
        """Return the attention output [B, T, width] of `x` over `source`, under the attention mask `visible`."""
        kv = self.to_kv(source).unflatten(2, (2, HEADS, -1))  # [B, keys, 2, H, D]
        k, v = kv.unbind(2)
        q = self.to_q(x).unflatten(2, (HEADS, -1))  # [B, T, H, D]
        return self.to_out(cross_attend(q, k, v, visible))


class PerceiverLayer(Attention):
    def __init__(self, width: int) -> None:
        super().__init__(width, width)
        self.norm_media = nn.LayerNorm(width)
        self.norm_latents = nn.LayerNorm(width)
        self.feed_forward = feed_forward(width)

    def forward(self, latents: Tensor, features: Tensor, visible: Tensor) -> Tensor:
        # The latents attend to the image features and to each other.
        queries = self.norm_latents(latents)  # [U, L, C]
        source = torch.cat([self.norm_media(features), queries], dim=1)  # [U, F·P + L, C]
        latents = latents + self.read(queries, source, visible)
        return latents + self.feed_forward(latents)


class Perceiver(nn.Module):
    def __init__(self, width: int, frames: int | None) -> None:
        super().__init__()
        self.latents = nn.Parameter(torch.randn(LATENTS, width))
        self.frame_embs = nn.Parameter(torch.randn(frames, width)) if frames else None
        self.layers = nn.ModuleList(PerceiverLayer(width) for _ in range(PERCEIVER_LAYERS))
        self.norm = nn.LayerNorm(width)

    def forward(self, features: Tensor, present: Tensor) -> Tensor:
        """Return the latents [U, L, C] of `features` [U, F, P, C]. `present` [U, F] is false for padding frames."""
        num_media, num_frames, num_patches, _ = features.shape
        if self.frame_embs is not None:
            features = features + self.frame_embs[:num_frames, None]
        features = features.flatten(1, 2)  # [U, F·P, C]
        mask = present.repeat_interleave(num_patches, dim=1)  # [U, F·P]
        mask = F.pad(mask, (0, LATENTS), value=True)[:, None]  # [U, 1, F·P + L]

        latents = self.latents.expand(num_media, -1, -1)
        for layer in self.layers:
            latents = layer(latents, features, mask)
        return self.norm(latents)


class GatedBlock(nn.Module):
    """Flamingo's gated cross-attention from the text to the latents, followed by a gated MLP."""

    def __init__(self, width: int, source: int) -> None:
        super().__init__()
        self.attn = Attention(width, source)
        self.attn.norm = nn.LayerNorm(width)  # checkpoints keep it under `attn`
        self.feed_forward = feed_forward(width)
        self.attn_gate = nn.Parameter(torch.zeros(1))
        self.ff_gate = nn.Parameter(torch.zeros(1))

    def forward(self, x: Tensor, seen: CrossAttentionInputs) -> Tensor:
        norm = self.attn.get_submodule("norm")
        y = self.attn.read(norm(x), seen.latents, seen.visible)
        x = x + self.attn_gate.tanh() * y * seen.sighted
        return x + self.ff_gate.tanh() * self.feed_forward(x)


class Otter(Answerer):
    head = "lang_encoder.lm_head"
    needs_media = True

    def __init__(self, otter: OtterConfig, dropout: float = 0.0) -> None:
        super().__init__()
        text = otter.text
        vision_width = otter.vision.hidden_size
        self.otter = otter
        self.config = text
        self.vision_encoder = group(vision_model=Vision(otter.vision))
        self.perceiver = Perceiver(vision_width, otter.max_num_frames)

        block_class = mpt.Block if otter.is_mpt else llama.Block
        layers = nn.ModuleList(group(decoder_layer=block_class(text, dropout)) for _ in range(text.num_hidden_layers))
        interval = otter.cross_attn_every_n_layers
        for layer in layers[interval - 1 :: interval]:
            layer.gated_cross_attn_layer = GatedBlock(text.hidden_size, vision_width)

        # Each backbone keeps the tensor names of its own checkpoints.
        embedding = nn.Embedding(text.vocab_size, text.hidden_size)
        if otter.is_mpt:
            backbone = group(wte=embedding, blocks=layers, norm_f=mpt.norm(text))
            self.lang_encoder = group(transformer=backbone, lm_head=make_head(text))
            self.table = "lang_encoder.transformer.wte"
        else:
            norm = nn.RMSNorm(text.hidden_size, text.rms_norm_eps)
            backbone = group(embed_tokens=embedding, layers=layers, norm=norm)
            self.lang_encoder = group(model=backbone, lm_head=make_head(text))
            self.table = "lang_encoder.model.embed_tokens"

    def see(self, media: Media) -> tuple[Tensor, Tensor]:
        """Return each medium's latents [U, L, C], and which media each row shows [B, M]."""
        features = self.vision_encoder.vision_model(media.pixels)  # [N, 1 + P, C]
        features = features[:, 1:]  # without CLIP's class token
        latents = self.perceiver(features[media.members], media.members >= 0)
        return latents, media.shown

    def _attended_medium(self, ids: Tensor) -> Tensor:
        """Return which of its row's media each token attends to [B, T]: the latest, or -1 before the first."""
        is_image = ids == self.otter.image_id
        medium = is_image.cumsum(dim=1) - 1
        if self.training and self.otter.use_media_placement_augmentation:
            look_ahead = torch.rand((), device=ids.device) < 0.5  # one coin toss for the whole batch
            medium = torch.where(look_ahead & ~is_image, medium + 1, medium)
        return medium

    def decode(self, ids: Tensor, seen: tuple[Tensor, Tensor], start: int = 0, cache: KVCache | None = None) -> Tensor:
        x, positions = self.embed(ids, start)
        latents, shown = seen
        medium = self._attended_medium(ids)  # from all the text, so that a decode step still finds its image
        images = cross_attention_inputs(latents, shown, medium[:, start:])

        if self.otter.is_mpt:
            layers = self.lang_encoder.transformer.blocks
            norm = self.lang_encoder.transformer.norm_f
            place = mpt.alibi_position_info(x, self.config.num_attention_heads, positions, cache)
        else:
            layers = self.lang_encoder.model.layers
            norm = self.lang_encoder.model.norm
            place = llama.position_info(x, self.config.frequencies(x.device), positions, cache)

        for i, layer in enumerate(layers):
            if "gated_cross_attn_layer" in layer:
                x = layer.gated_cross_attn_layer(x, images)
            layer_cache = None if cache is None else cache.layers[i]
            x = layer.decoder_layer(x, place, layer_cache)
        return norm(x)
