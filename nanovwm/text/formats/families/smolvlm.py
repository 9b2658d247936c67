"""SmolVLM, whose `model_type` is idefics3. A picture is enlarged and cut into tiles, and then shown once more whole."""

import math
from dataclasses import dataclass
from typing import Any

from PIL import Image
from torch import Tensor

from ....messages import InputError
from ....models.clip import VisionConfig
from ....models.llama import LlamaConfig
from ...models.smolvlm import SmolVLM
from ..chat import Piece
from . import Family, Files, normalised, token

VISION = {"hidden_size": 1152, "intermediate_size": 3072, "num_attention_heads": 16, "patch_size": 32}
VISION_MATHS = {"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
MAX_SIDE = 4096


def at_resolution(settings: dict[str, Any], resolution: int | None) -> dict[str, Any]:
    """A resolution means one tile of that size."""
    edge = {"longest_edge": resolution}
    return settings | ({"size": edge, "max_image_size": edge, "do_image_splitting": False} if resolution else {})


@dataclass
class Tiles:
    settings: dict[str, Any]
    vision: VisionConfig
    scale: int
    ids: dict[str, int]

    def __call__(self, media: list[list[Image.Image]], resolution: int | None) -> tuple[list[Piece], list[Tensor]]:
        settings, cell = at_resolution(self.settings, resolution), self.vision.patch_size * self.scale
        if (side := settings["max_image_size"]["longest_edge"]) % cell or side > self.vision.image_size:
            raise InputError(f"the resolution is {side}, but must be a multiple of {cell} to {self.vision.image_size}")
        pieces: list[Piece] = []
        fake, slots, tensors = self.ids["<fake_token_around_image>"], [self.ids["<image>"]] * (side // cell) ** 2, []
        for picture in (frame for medium in media for frame in medium):
            tiles, columns = cut_up(picture, settings, side)
            for number in range(len(tiles) - 1):
                name = f"<row_{number // columns + 1}_col_{number % columns + 1}>"
                pieces += [fake, self.ids.get(name, name), *slots, "\n" * (number % columns == columns - 1)]
            pieces += ["\n" * (len(tiles) > 1), fake, self.ids.get("<global-img>", "<global-img>"), *slots, fake]
            tensors.append(normalised(tiles, settings["image_mean"], settings["image_std"]))
        return pieces, tensors


def cut_up(picture: Image.Image, settings: dict[str, Any], side: int) -> tuple[list[Image.Image], int]:
    """The tiles in rows, if there is more than one, and then the whole; and how many go across."""
    wide, resample = picture.width >= picture.height, settings["resample"]

    def shorter(long: int) -> int:
        ratio = picture.width / picture.height
        return max(1, int(long / ratio if wide else long * ratio))

    if settings["do_resize"]:
        short = shorter(long := min(settings["size"]["longest_edge"], MAX_SIDE))
        picture = picture.resize((long, short + short % 2)[:: 1 if wide else -1], resample)  # type: ignore[arg-type]
    tiles = []
    if settings["do_image_splitting"]:
        short = math.ceil(shorter(long := math.ceil(max(picture.size) / side) * side) / side) * side
        picture = picture.resize((long, short) if wide else (short, long), resample)
        corners = [(x, y) for y in range(0, picture.height, side) for x in range(0, picture.width, side)]
        tiles = [picture.crop((x, y, x + side, y + side)) for x, y in corners if len(corners) > 1]
    return [*tiles, picture.resize((side, side), resample)], picture.width // side


def read(files: Files, dropout: float) -> Family:
    config, scale = files.config, files.config.get("scale_factor", 2)
    text = LlamaConfig.from_dict(config["text_config"])
    vision = VisionConfig.from_dict(VISION | VISION_MATHS | config["vision_config"])
    ids = {name: token(files.tokenizer, name) for name in ("<image>", "<fake_token_around_image>")}
    defaults = {"do_resize": True, "do_image_splitting": True, "resample": Image.Resampling.LANCZOS}
    sizes = {"size": {"longest_edge": 4 * vision.image_size}, "max_image_size": {"longest_edge": vision.image_size}}
    settings = defaults | sizes | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3} | files.processor
    return Family(
        SmolVLM(text, vision, scale, ids["<image>"], dropout),
        "smolvlm",
        config["text_config"].get("max_position_embeddings", 2048),
        config.get("tie_word_embeddings", False),
        targets=("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"),
        vision=r"model\.vision_model",
        connector=r"model\.connector",
        show=Tiles(settings, vision, scale, files.tokenizer.ids),
        placeholders=(ids["<image>"],),
    )


def write(files: Files, vocabulary: int, resolution: int | None) -> None:
    config, files.processor = files.config, at_resolution(files.processor, resolution)
    config["text_config"]["vocab_size"] = config["vocab_size"] = vocabulary
    vision = VisionConfig.from_dict(VISION | config["vision_config"])
    side = files.processor.get("max_image_size", {}).get("longest_edge", vision.image_size)
    files.processor["image_seq_len"] = (side // vision.patch_size // config.get("scale_factor", 2)) ** 2
