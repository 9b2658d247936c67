"""Fuyu and OtterHD. A picture keeps its size, up to 1920×1080, and each row of its patches ends in a token."""

import re
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageOps
from torch import Tensor

from ....models.llama import LlamaConfig
from ...models.fuyu import Fuyu
from ..chat import Piece
from . import Family, Files, normalised, refuse_others, token

FUYU_8B = {"vocab_size": 262144, "hidden_size": 4096, "intermediate_size": 16384, "rope_theta": 25000.0}
DEPTHS = {"num_hidden_layers": 36, "num_attention_heads": 64}


@dataclass
class Patches:
    patch: int
    largest: tuple[int, int]  # width, height
    image_id: int
    newline_id: int

    def __call__(self, media: list[list[Image.Image]], resolution: int | None) -> tuple[list[Piece], list[Tensor]]:
        pieces: list[Piece] = []
        tensors, side = [], self.patch
        for picture in (frame for medium in media for frame in medium):
            if resolution:
                picture = picture.resize((resolution, resolution), Image.Resampling.BILINEAR)
            if (scale := min(self.largest[0] / picture.width, self.largest[1] / picture.height)) < 1:
                size = max(1, int(picture.width * scale)), max(1, int(picture.height * scale))
                picture = picture.resize(size, Image.Resampling.BILINEAR)
            picture = ImageOps.expand(picture, (0, 0, -picture.width % side, -picture.height % side), (1, 1, 1))
            grid = normalised([picture], [0.5] * 3, [0.5] * 3)[0].unfold(1, side, side).unfold(2, side, side)
            tensors.append(grid.permute(1, 2, 3, 4, 0).flatten(2).flatten(0, 1))  # [patches, side·side·3]
            pieces += ([self.image_id] * grid.shape[2] + [self.newline_id]) * grid.shape[1]
        return pieces, tensors


def rename(name: str) -> str:
    """transformers has other names in memory than on disk, and an adapter may have those."""
    name = re.sub(r"^model\.language_model", "language_model.model", name)
    return re.sub(r"^lm_head", "language_model.lm_head", name.removeprefix("model."))


def read(files: Files, dropout: float) -> Family:
    # Adept's config has the sizes at the top, and a text_config that only names the decoder.
    text: dict[str, Any] = FUYU_8B | DEPTHS | files.config | (files.config.get("text_config") or {})
    refuse_others(text, hidden_act="relu2", qk_layernorm=True)
    sizes = LlamaConfig.from_dict(text | {"hidden_act": "silu", "rms_norm_eps": text.get("layer_norm_eps", 1e-5)})
    share = (text | (text.get("rope_parameters") or {})).get("partial_rotary_factor", 0.5)
    size = {"width": 1920, "height": 1080} | (files.processor.get("size") or {})
    ids = token(files.tokenizer, "|SPEAKER|"), token(files.tokenizer, "|NEWLINE|")
    patches = Patches(files.config.get("patch_size", 30), (size["width"], size["height"]), *ids)
    return Family(
        Fuyu(sizes, share, patches.patch, patches.image_id, dropout),
        "fuyu" if files.tuned else "adept",
        text.get("max_position_embeddings", 16384),
        files.config.get("tie_word_embeddings", False),
        targets=("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h", "lm_head"),
        connector="vision_embed_tokens",
        show=patches,
        placeholders=ids[:1],
        rename=rename,
        any_size=True,
    )


def write(files: Files, vocabulary: int, resolution: int | None) -> None:
    files.config["vocab_size"] = vocabulary
    if "vocab_size" in (files.config.get("text_config") or {}):
        files.config["text_config"]["vocab_size"] = vocabulary
