"""Fuyu (Adept, 2023), a VLM with no vision encoder: an image's patches go through one linear layer into the decoder.

The decoder is Persimmon. It differs from LLaMA in having LayerNorm, biases, QK-norm, RoPE on only a part of each head,
and a squared ReLU in the MLP.

An image keeps its own size, up to 1920×1080 by default. In the text, each patch has a placeholder token, and each row
of patches ends in a newline token, which tells the model the image's shape.

Shapes: those of network.py.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor, nn

from ...models.llama import KVCache, LayerCache, LlamaConfig, PositionInfo, apply_rope, attend, position_info
from ..chat import Piece
from ..network import LanguageModel, Media, features_in_text_order, fill_placeholders, group, make_head
from . import Family, Files, normalised, refuse_unsupported, special_token_id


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


class Fuyu(LanguageModel):
    table = "language_model.model.embed_tokens"
    head = "language_model.lm_head"

    def __init__(self, config: LlamaConfig, rotary_fraction: float, patch: int, image_id: int, dropout: float) -> None:
        """`rotary_fraction` is the fraction of each head that RoPE rotates, and `patch` is a patch's side in pixels."""
        super().__init__()
        self.config = config
        self.image_id = image_id
        rotary_dim = int(config.head_size * rotary_fraction)
        self.rotary = replace(config, head_dim=rotary_dim)  # used only for its RoPE frequencies
        self.vision_embed_tokens = nn.Linear(3 * patch**2, config.hidden_size)
        decoder = group(
            embed_tokens=nn.Embedding(config.vocab_size, config.hidden_size),
            layers=nn.ModuleList(Block(config, dropout) for _ in range(config.num_hidden_layers)),
            final_layernorm=nn.LayerNorm(config.hidden_size, config.rms_norm_eps),
        )
        self.language_model = group(model=decoder, lm_head=make_head(config))

    def encode_media(self, media: Media) -> Tensor:
        """Return one vector [K, W] for each placeholder token in the batch. `media.pixels` holds flattened patches."""
        vectors = self.vision_embed_tokens(media.pixels)  # [N, W]
        return features_in_text_order(vectors, media)

    def decode(self, ids: Tensor, encoded: Tensor | None, start: int = 0, cache: KVCache | None = None) -> Tensor:
        decoder = self.language_model.model
        x, positions = self.embed(ids, start)
        if encoded is not None and start == 0:  # after the prefill, the images are in the KV cache
            x = fill_placeholders(x, ids == self.image_id, encoded)
        place = position_info(x, self.rotary.frequencies(x.device), positions, cache)
        for i, layer in enumerate(decoder.layers):
            layer_cache = None if cache is None else cache.layers[i]
            x = layer(x, place, layer_cache)
        return decoder.final_layernorm(x)


# Preprocessing images, and reading and writing checkpoints.

# Defaults for the keys that a config.json leaves out.
FUYU_8B = {"vocab_size": 262144, "hidden_size": 4096, "intermediate_size": 16384, "rope_theta": 25000.0}
DEPTHS = {"num_hidden_layers": 36, "num_attention_heads": 64}


@dataclass
class Patches:
    """Fuyu's image preprocessor."""

    patch: int  # a patch's side, in pixels
    largest: tuple[int, int]  # width, height
    image_id: int
    newline_id: int

    def __call__(self, media: list[list[Image.Image]], resolution: int | None) -> tuple[list[Piece], list[Tensor]]:
        """Return the tokens that stand for `media`, and each image's patches [rows·columns, patch·patch·3]."""
        pieces: list[Piece] = []
        tensors = []
        images = [frame for medium in media for frame in medium]  # each frame of a video counts as an image
        for image in images:
            patches = self._patchify(self._resize(image, resolution))
            rows, columns, _ = patches.shape
            tensors.append(patches.flatten(0, 1))
            row_tokens = [self.image_id] * columns + [self.newline_id]
            pieces += row_tokens * rows
        return pieces, tensors

    def _resize(self, image: Image.Image, resolution: int | None) -> Image.Image:
        """Return the image as a square of `resolution` if that is set, and then shrunk to fit in `largest`."""
        if resolution:
            image = image.resize((resolution, resolution), Image.Resampling.BILINEAR)
        max_width, max_height = self.largest
        scale = min(max_width / image.width, max_height / image.height)
        if scale < 1:
            width = max(1, int(image.width * scale))
            height = max(1, int(image.height * scale))
            image = image.resize((width, height), Image.Resampling.BILINEAR)
        return image

    def _patchify(self, image: Image.Image) -> Tensor:
        """Return the patches [rows, columns, patch·patch·3] of an image, padded to a whole number of them."""
        side = self.patch
        pad_right = -image.width % side
        pad_bottom = -image.height % side
        image = ImageOps.expand(image, (0, 0, pad_right, pad_bottom), fill=(1, 1, 1))  # transformers' padding value
        pixels = normalised([image], mean=[0.5] * 3, std=[0.5] * 3)[0]  # [3, H, W]
        grid = pixels.unfold(1, side, side).unfold(2, side, side)  # [3, rows, columns, side, side]
        return grid.permute(1, 2, 3, 4, 0).flatten(2)


def rename(name: str) -> str:
    """Return a tensor's name as it is on disk. transformers uses other names in memory, which an adapter may have."""
    name = re.sub(r"^model\.language_model", "language_model.model", name)
    name = name.removeprefix("model.")
    return re.sub(r"^lm_head", "language_model.lm_head", name)


def read(files: Files, dropout: float) -> Family:
    # Adept's config has the sizes at the top level, and a text_config that only names the decoder.
    text_config = files.config.get("text_config") or {}
    text: dict[str, Any] = FUYU_8B | DEPTHS | files.config | text_config
    refuse_unsupported(text, hidden_act="relu2", qk_layernorm=True)
    # LlamaConfig only carries the sizes here. It would refuse Fuyu's activation, so it is given its own.
    sizes = LlamaConfig.from_dict(text | {"hidden_act": "silu", "rms_norm_eps": text.get("layer_norm_eps", 1e-5)})
    rope = text | (text.get("rope_parameters") or {})
    rotary_fraction = rope.get("partial_rotary_factor", 0.5)

    max_size = {"width": 1920, "height": 1080} | (files.processor.get("size") or {})
    patches = Patches(
        patch=files.config.get("patch_size", 30),
        largest=(max_size["width"], max_size["height"]),
        image_id=special_token_id(files.tokenizer, "|SPEAKER|"),
        newline_id=special_token_id(files.tokenizer, "|NEWLINE|"),
    )
    return Family(
        model=Fuyu(sizes, rotary_fraction, patches.patch, patches.image_id, dropout),
        format="fuyu" if files.fine_tuned else "adept",
        limit=text.get("max_position_embeddings", 16384),
        tied=files.config.get("tie_word_embeddings", False),
        targets=("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h", "lm_head"),
        connector="vision_embed_tokens",
        preprocess=patches,
        placeholders=(patches.image_id,),
        rename=rename,
        any_size=True,
    )


def write(files: Files, vocabulary: int, resolution: int | None) -> None:
    files.config["vocab_size"] = vocabulary
    text_config = files.config.get("text_config") or {}
    if "vocab_size" in text_config:
        text_config["vocab_size"] = vocabulary
