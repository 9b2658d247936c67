"""SmolVLM (Marafioti et al., 2025), a small VLM with Idefics3's architecture.

A SigLIP vision encoder reads each tile of an image. A pixel shuffle and a linear layer turn its features into fewer,
wider vectors, which replace the embeddings of the `<image>` tokens in a LLaMA.

An image is scaled to a fixed size, usually up, and cut into tiles that the vision encoder can take. The model reads the
tiles row by row, and then the whole image shrunk to one tile.

Shapes: N tiles, C the vision encoder's width, and those of network.py.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ...messages import InputError
from ...models.clip import Vision, VisionConfig
from ...models.llama import KVCache, LlamaConfig, Transformer
from ..chat import Piece
from ..network import LanguageModel, Media, features_in_text_order, fill_placeholders, group, make_head
from . import Family, Files, normalised, special_token_id

TILES_PER_CHUNK = 8


class SmolVLM(LanguageModel):
    table = "model.text_model.embed_tokens"

    def __init__(self, config: LlamaConfig, vision: VisionConfig, scale: int, image_id: int, dropout: float) -> None:
        super().__init__()
        self.config = config
        self.scale = scale
        self.image_id = image_id
        projection = nn.Linear(vision.hidden_size * scale**2, config.hidden_size, bias=False)
        self.model = group(
            vision_model=Vision(vision, siglip=True),
            connector=group(modality_projection=group(proj=projection)),
            text_model=Transformer(config, dropout),
        )
        self.lm_head = make_head(config)

    def encode_media(self, media: Media) -> Tensor:
        """Return one vector [K, W] for each `<image>` token in the batch."""
        vision_model = self.model.vision_model
        # A batch may have hundreds of tiles, so inference encodes a few at a time. Training encodes them together,
        # because every rank must call each layer exactly once.
        chunks = media.pixels.split(TILES_PER_CHUNK) if torch.is_inference_mode_enabled() else [media.pixels]
        features = torch.cat([vision_model(chunk) for chunk in chunks])  # [N, patches, C]

        # Pixel shuffle: each square of scale × scale patches becomes one token.
        patches_per_side = media.pixels.shape[2] // vision_model.config.patch_size
        side = patches_per_side // self.scale
        grid = features.unflatten(1, (side, self.scale, side, self.scale))
        squares = grid.transpose(2, 3).flatten(3)  # [N, side, side, scale·scale·C]
        vectors = self.model.connector.modality_projection.proj(squares)  # [N, side, side, W]
        return features_in_text_order(vectors, media)

    def decode(self, ids: Tensor, encoded: Tensor | None, start: int = 0, cache: KVCache | None = None) -> Tensor:
        x, positions = self.embed(ids, start)
        if encoded is not None and start == 0:  # after the prefill, the images are in the KV cache
            x = fill_placeholders(x, ids == self.image_id, encoded)
        return self.model.text_model(x, positions, cache)


# Preprocessing images, and reading and writing checkpoints.

# Defaults for the keys that a vision_config leaves out.
VISION = {"hidden_size": 1152, "intermediate_size": 3072, "num_attention_heads": 16, "patch_size": 32}
VISION_MATHS = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}

MAX_SIDE = 4096  # in pixels, before tiling


def at_resolution(settings: dict[str, Any], resolution: int | None) -> dict[str, Any]:
    """Return a copy of the preprocessor's settings. With a `resolution`, each image becomes one tile of that size."""
    if not resolution:
        return dict(settings)
    size = {"longest_edge": resolution}
    return settings | {"size": size, "max_image_size": size, "do_image_splitting": False}


@dataclass
class Tiles:
    """SmolVLM's image preprocessor."""

    settings: dict[str, Any]  # as in preprocessor_config.json
    vision: VisionConfig
    scale: int  # each square of scale × scale patches becomes one token
    ids: dict[str, int]  # the tokenizer's

    def __call__(self, media: list[list[Image.Image]], resolution: int | None) -> tuple[list[Piece], list[Tensor]]:
        """Return the tokens and text that stand for `media`, and each image's tiles [tiles, 3, side, side]."""
        settings = at_resolution(self.settings, resolution)
        side = settings["max_image_size"]["longest_edge"]  # of a tile
        token_side = self.vision.patch_size * self.scale  # of the square of pixels that one token covers
        max_side = self.vision.image_size
        if side % token_side != 0 or side > max_side:
            raise InputError(f"the resolution is {side}, but must be a multiple of {token_side} to {max_side}")
        tokens_per_tile = (side // token_side) ** 2

        pieces: list[Piece] = []
        tensors = []
        images = [frame for medium in media for frame in medium]  # each frame of a video counts as an image
        for image in images:
            tiles, columns = split_into_tiles(image, settings, side)
            pieces += self._image_pieces(len(tiles) - 1, columns, tokens_per_tile)
            tensors.append(normalised(tiles, settings["image_mean"], settings["image_std"]))
        return pieces, tensors

    def _image_pieces(self, num_tiles: int, columns: int, tokens_per_tile: int) -> list[Piece]:
        """Return what stands for one image in the text: a line for each row of tiles, and then the whole image."""
        separator = self.ids["<fake_token_around_image>"]
        placeholders = [self.ids["<image>"]] * tokens_per_tile
        pieces: list[Piece] = []
        for index in range(num_tiles):
            row, column = divmod(index, columns)
            pieces += [separator, self._label(f"<row_{row + 1}_col_{column + 1}>"), *placeholders]
            if column == columns - 1:
                pieces.append("\n")
        if num_tiles > 0:
            pieces.append("\n")
        pieces += [separator, self._label("<global-img>"), *placeholders, separator]
        return pieces

    def _label(self, name: str) -> Piece:
        """Return a tile's label as one token if the tokenizer has it, or else as plain text."""
        return self.ids.get(name, name)


def scaled(image: Image.Image, long_side: int, multiple: int, resample: int) -> Image.Image:
    """Return the image scaled to `long_side`, with its short side then stretched up to a `multiple`."""
    is_wide = image.width >= image.height
    aspect_ratio = image.width / image.height
    exact_short_side = long_side / aspect_ratio if is_wide else long_side * aspect_ratio
    short_side = math.ceil(max(1, int(exact_short_side)) / multiple) * multiple
    size = (long_side, short_side) if is_wide else (short_side, long_side)
    return image.resize(size, resample)


def split_into_tiles(picture: Image.Image, settings: dict[str, Any], side: int) -> tuple[list[Image.Image], int]:
    """Return an image's tiles row by row, followed by the whole image as one tile; and the number of columns.

    An image that fits in one tile is returned only once. The sizes are rounded as transformers rounds them.
    """
    resample = settings["resample"]
    if settings["do_resize"]:
        long_side = min(settings["size"]["longest_edge"], MAX_SIDE)
        picture = scaled(picture, long_side, 2, resample)

    tiles = []
    if settings["do_image_splitting"]:
        # Stretch each side up to a whole number of tiles.
        long_side = math.ceil(max(picture.size) / side) * side
        picture = scaled(picture, long_side, side, resample)
        if picture.size != (side, side):
            for top in range(0, picture.height, side):
                for left in range(0, picture.width, side):
                    tiles.append(picture.crop((left, top, left + side, top + side)))

    tiles.append(picture.resize((side, side), resample))
    return tiles, picture.width // side


def read(files: Files, dropout: float) -> Family:
    config = files.config
    scale = config.get("scale_factor", 2)
    text = LlamaConfig.from_dict(config["text_config"])
    vision = VisionConfig.from_dict(VISION | VISION_MATHS | config["vision_config"])
    image_id = special_token_id(files.tokenizer, "<image>")
    special_token_id(files.tokenizer, "<fake_token_around_image>")  # `Tiles` needs it
    default_settings = {
        "do_resize": True,
        "do_image_splitting": True,
        "resample": Image.Resampling.LANCZOS,
        "size": {"longest_edge": 4 * vision.image_size},  # of the image, before tiling
        "max_image_size": {"longest_edge": vision.image_size},  # of a tile
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    return Family(
        model=SmolVLM(text, vision, scale, image_id, dropout),
        format="smolvlm",
        limit=config["text_config"].get("max_position_embeddings", 2048),
        tied=config.get("tie_word_embeddings", False),
        targets=("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
        vision=r"model\.vision_model",
        connector=r"model\.connector",
        preprocess=Tiles(default_settings | files.processor, vision, scale, files.tokenizer.ids),
        placeholders=(image_id,),
    )


def write(files: Files, vocabulary: int, resolution: int | None) -> None:
    config = files.config
    config["text_config"]["vocab_size"] = vocabulary
    config["vocab_size"] = vocabulary

    # transformers' processor has to be told how many tokens a tile becomes.
    files.processor = at_resolution(files.processor, resolution)
    vision = VisionConfig.from_dict(VISION | config["vision_config"])
    tile_side = files.processor.get("max_image_size", {}).get("longest_edge", vision.image_size)
    tokens_per_side = tile_side // vision.patch_size // config.get("scale_factor", 2)
    files.processor["image_seq_len"] = tokens_per_side**2
