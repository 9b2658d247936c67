"""Load and save Fuyu and OtterHD, and cut their images into patches.

An image keeps its own size, up to 1920×1080 by default. In the text, each patch has a placeholder token, and each row
of patches ends in a newline token, which tells the model the image's shape.
"""

import re
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageOps
from torch import Tensor

from ....models.llama import LlamaConfig
from ...models.fuyu import Fuyu
from ..chat import Piece
from . import Family, Files, normalised, refuse_unsupported, special_token_id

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
        format="fuyu" if files.tuned else "adept",
        limit=text.get("max_position_embeddings", 16384),
        tied=files.config.get("tie_word_embeddings", False),
        targets=("query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h", "lm_head"),
        connector="vision_embed_tokens",
        show=patches,
        placeholders=(patches.image_id,),
        rename=rename,
        any_size=True,
    )


def write(files: Files, vocabulary: int, resolution: int | None) -> None:
    files.config["vocab_size"] = vocabulary
    text_config = files.config.get("text_config") or {}
    if "vocab_size" in text_config:
        text_config["vocab_size"] = vocabulary
