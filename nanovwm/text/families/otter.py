"""Otter (Li et al., 2023) and OpenFlamingo: VLMs with Flamingo's design (Alayrac et al., 2022), on LLaMA or MPT.

A Perceiver resampler compresses the CLIP features of each image or video into a fixed number of latents. Before every
few decoder layers, a gated cross-attention layer lets each token attend to the latents of the latest `<image>`. The
gates start at tanh(0) = 0, so training starts from the unchanged language model.

Their published folders have no tokenizer. They use the backbone's, with a few tokens added.

Shapes: U media, F frames, P patches, L latents, C the vision encoder's width, and those of network.py.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ...formats.tokenizer import Tokenizer
from ...messages import InputError
from ...models import llama
from ...models.clip import Vision, VisionConfig
from ...models.llama import KVCache, LlamaConfig
from ..chat import Piece
from ..network import CrossAttentionInputs, LanguageModel, Media, cross_attend, cross_attention_inputs, group, make_head
from . import (
    CLIP_MEAN,
    CLIP_STD,
    Family,
    Files,
    fixed_resolution,
    mpt,
    normalised,
    refuse_unsupported,
    resize_to_square,
)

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

    def read(self, x: Tensor, source: Tensor, mask: Tensor) -> Tensor:
        """Return the attention output [B, T, width] of `x` over `source`, under the attention mask `mask`."""
        kv = self.to_kv(source).unflatten(2, (2, HEADS, -1))  # [B, keys, 2, H, D]
        k, v = kv.unbind(2)
        q = self.to_q(x).unflatten(2, (HEADS, -1))  # [B, T, H, D]
        return self.to_out(cross_attend(q, k, v, mask))


class PerceiverLayer(Attention):
    def __init__(self, width: int) -> None:
        super().__init__(width, width)
        self.norm_media = nn.LayerNorm(width)
        self.norm_latents = nn.LayerNorm(width)
        self.feed_forward = feed_forward(width)

    def forward(self, latents: Tensor, features: Tensor, mask: Tensor) -> Tensor:
        # The latents attend to the image features and to each other.
        queries = self.norm_latents(latents)  # [U, L, C]
        source = torch.cat([self.norm_media(features), queries], dim=1)  # [U, F·P + L, C]
        latents = latents + self.read(queries, source, mask)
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

    def forward(self, x: Tensor, encoded: CrossAttentionInputs) -> Tensor:
        norm = self.attn.get_submodule("norm")
        y = self.attn.read(norm(x), encoded.latents, encoded.mask)
        x = x + self.attn_gate.tanh() * y * encoded.has_medium
        return x + self.ff_gate.tanh() * self.feed_forward(x)


class Otter(LanguageModel):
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

    def encode_media(self, media: Media) -> tuple[Tensor, Tensor]:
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

    def decode(
        self, ids: Tensor, encoded: tuple[Tensor, Tensor], start: int = 0, cache: KVCache | None = None
    ) -> Tensor:
        x, positions = self.embed(ids, start)
        latents, shown = encoded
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


# Preprocessing images, and reading and writing checkpoints.

# Defaults for the keys that a config.json leaves out.
LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
CLIP_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "patch_size": 32}


def is_mpt(text: dict[str, Any]) -> bool:
    """Return whether a `text_config` describes MPT rather than LLaMA. Either of two keys may say so."""
    names = f"{text.get('model_type')} {text.get('architectures')}"
    return "mpt" in names.lower()


def tokenizer_source(config: dict[str, Any]) -> str:
    """Return the Hub id or folder that has the backbone's tokenizer."""
    text = config["text_config"]
    if is_mpt(text):
        return text.get("tokenizer_name") or "EleutherAI/gpt-neox-20b"  # MPT's own repositories are gone from the Hub
    if text.get("_name_or_path"):
        return text["_name_or_path"]
    return "luodian/llama-7b-hf"


def mpt_sizes(text: dict[str, Any], vocabulary: int) -> LlamaConfig:
    """Return the sizes in MPT's `text_config`, under LLaMA's names."""
    refuse_unsupported(text, no_bias=True, logit_scale=None, embedding_fraction=1)
    refuse_unsupported(
        text.get("attn_config") or {},
        alibi=True,
        alibi_bias_max=8,
        attn_type="multihead_attention",
        clip_qkv=None,
        softmax_scale=None,
        qk_ln=False,
        prefix_lm=False,
    )
    width = text.get("d_model", 4096)
    return LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=width * text.get("expansion_ratio", 4),
        num_hidden_layers=text.get("n_layers", 32),
        num_attention_heads=text.get("n_heads", 32),
        rms_norm_eps=text.get("layer_norm_epsilon", 1e-5),
    )


def centre_crop(picture: Image.Image, side: int) -> Image.Image:
    """Return the central square of an image whose shorter side is scaled to `side`, as in CLIP's preprocessing."""
    shorter = min(picture.size)
    scaled_width = side * picture.width // shorter
    scaled_height = side * picture.height // shorter
    left = (scaled_width - side) // 2
    top = (scaled_height - side) // 2
    # Map the crop back to the original's coordinates, so that only the part that is kept gets resized.
    x_scale = picture.width / scaled_width
    y_scale = picture.height / scaled_height
    box = (left * x_scale, top * y_scale, (left + side) * x_scale, (top + side) * y_scale)
    return picture.resize((side, side), Image.Resampling.BICUBIC, box)


def preprocess(
    otter: OtterConfig, fine_tuned: bool, media: list[list[Image.Image]], resolution: int | None
) -> tuple[list[Piece], list[Tensor]]:
    """Return one `<image>` token for each image or video, and the pixels [F, 3, side, side] of each.

    This follows the original code, which has two ways to preprocess. Its fine-tuning resizes the whole image, and
    rounds CLIP's mean and std to three decimals. Its published models get a centre crop and the exact values.
    """
    side = fixed_resolution(otter.vision.image_size, resolution)
    most_frames = max(len(medium) for medium in media)
    if otter.max_num_frames and most_frames > otter.max_num_frames:
        raise InputError(f"a video has {most_frames} frames, but this model takes at most {otter.max_num_frames}")

    pixels = []
    for medium in media:
        if fine_tuned:
            frames = resize_to_square(medium, side)
            mean = [round(value, 3) for value in CLIP_MEAN]
            std = [round(value, 3) for value in CLIP_STD]
            pixels.append(normalised(frames, mean, std))
        else:
            frames = [centre_crop(frame, side) for frame in medium]
            pixels.append(normalised(frames, CLIP_MEAN, CLIP_STD))
    return [otter.image_id] * len(media), pixels


def add_special_tokens(tokenizer: Tokenizer, is_otter: bool) -> None:
    """Add the tokens that the original code adds to the backbone's. Their order decides their ids."""
    names = ["<|endofchunk|>", "<image>"]
    if is_otter:
        names.append("<answer>")
    if tokenizer.role("pad") is None:
        names.append("<PAD>")
    tokenizer.add(names)


def vocabulary_size(files: Files, table: str) -> int:
    """Return the number of tokens. A published config's vocab_size may date from before the special ones were added."""
    if table in files.tensors:
        return len(files.tensors[table])
    return len(files.tokenizer)


def read(files: Files, dropout: float) -> Family:
    config = files.config
    text = config["text_config"]
    mpt = is_mpt(text)
    is_otter = config["model_type"] == "otter"  # the other is "flamingo"
    add_special_tokens(files.tokenizer, is_otter)

    targets: tuple[str, ...]
    if mpt:
        vocabulary = vocabulary_size(files, "lang_encoder.transformer.wte.weight")
        sizes = mpt_sizes(text, vocabulary)
        limit = text.get("max_seq_len", 2048)
        targets = ("Wqkv",)
    else:
        vocabulary = vocabulary_size(files, "lang_encoder.model.embed_tokens.weight")
        sizes = LlamaConfig.from_dict(LLAMA_7B | text | {"vocab_size": vocabulary})
        limit = text.get("max_position_embeddings", 2048)
        targets = ("q_proj", "v_proj")

    otter = OtterConfig(
        text=sizes,
        vision=VisionConfig.from_dict(CLIP_BASE | config["vision_config"]),
        is_mpt=mpt,
        image_id=files.tokenizer.ids["<image>"],
        cross_attn_every_n_layers=config.get("cross_attn_every_n_layers", 4),
        max_num_frames=config.get("max_num_frames"),
        use_media_placement_augmentation=not is_otter and config.get("use_media_placement_augmentation", False),
    )
    return Family(
        model=Otter(otter, dropout),
        format="simple" if files.fine_tuned else config["model_type"],
        limit=limit,
        tied=mpt,
        targets=targets,
        trained=("connector", "embeddings", "head"),
        vision="vision_encoder",
        connector="perceiver|gated_cross_attn_layer",
        preprocess=partial(preprocess, otter, files.fine_tuned),
        placeholders=(otter.image_id,),
    )


def write(files: Files, vocabulary: int, resolution: int | None) -> None:
    files.config["text_config"]["vocab_size"] = vocabulary
