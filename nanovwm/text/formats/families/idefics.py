"""Load and save IDEFICS, and preprocess its images.

Its checkpoints keep the rows of added tokens in separate tensors, for both the token embedding and the output head.
`read` joins each pair into one tensor, and `write` splits it again.
"""

from dataclasses import fields
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from ....formats.schema import convert
from ....models.clip import VisionConfig
from ....models.llama import LlamaConfig
from ...models.idefics import Idefics, IdeficsConfig
from ..chat import Piece
from . import CLIP_MEAN, CLIP_STD, Family, Files, fixed_resolution, normalised, resize_to_square, special_token_id

# Defaults for the keys that a config.json leaves out.
TEXT: dict[str, Any] = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008}
DEPTHS: dict[str, Any] = {"num_hidden_layers": 32, "num_attention_heads": 32}
VISION = {"intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16, "hidden_act": "gelu"}

# A layer -> its submodule that holds the added tokens' rows, in a checkpoint.
ADDED = {"model.embed_tokens": "additional_embedding", "lm_head": "additional_fc"}


def show(
    config: IdeficsConfig, fake: int, media: list[list[Image.Image]], resolution: int | None
) -> tuple[list[Piece], list[Tensor]]:
    """Return the tokens that stand for `media`, and each image's pixels [1, 3, side, side].

    Each frame of a video counts as an image. `fake` is the id of the token that goes around and between the images.
    """
    side = fixed_resolution(config.vision.image_size, resolution)
    frames = [frame for medium in media for frame in medium]
    pixels = normalised(resize_to_square(frames, side), CLIP_MEAN, CLIP_STD)
    pieces: list[Piece] = [fake]
    for _ in frames:
        pieces += [config.image_id, fake]
    return pieces, list(pixels.split(1))


def join_added_rows(tensors: dict[str, Tensor]) -> None:
    for layer, submodule in ADDED.items():
        name = f"{layer}.weight"
        added_rows = tensors.pop(f"{layer}.{submodule}.weight", None)
        if added_rows is not None and name in tensors:
            tensors[name] = torch.cat([tensors[name], added_rows])


def model_config(config: dict[str, Any], files: Files) -> IdeficsConfig:
    """Return the model's config. `config` is config.json with the defaults filled in."""
    vocabulary = config["vocab_size"] + config.get("additional_vocab_size", 0)
    text = LlamaConfig.from_dict(config | {"vocab_size": vocabulary})
    vision_settings = config["vision_config"]
    vision_width = vision_settings.get("embed_dim", vision_settings.get("hidden_size"))
    vision = VisionConfig.from_dict(VISION | vision_settings | {"hidden_size": vision_width})
    image_id = special_token_id(files.tokenizer, "<image>")
    eos_id = special_token_id(files.tokenizer, "</s>")

    settings = config.get("perceiver_config", {}) | config  # both may have `use_resampler`, and the outer one counts
    options = {}
    for field in fields(IdeficsConfig)[4:]:  # all but the four above
        if field.name in settings:
            options[field.name] = convert(field.type, settings[field.name], field.name)
    return IdeficsConfig(text, vision, image_id, eos_id, **options)


def prompt_format(files: Files) -> str:
    if files.tuned:
        return "idefics"
    if "<end_of_utterance>" in files.tokenizer.ids:  # only the instruct models have this token
        return "idefics-instruct"
    return "plain"


def read(files: Files, dropout: float) -> Family:
    config = TEXT | DEPTHS | files.config
    join_added_rows(files.tensors)
    idefics = model_config(config, files)
    fake_id = special_token_id(files.tokenizer, "<fake_token_around_image>")
    return Family(
        model=Idefics(idefics, dropout),
        format=prompt_format(files),
        limit=config.get("max_position_embeddings", config.get("max_sequence_length", 2048)),
        tied=idefics.text.tie_word_embeddings,
        targets=("q_proj", "v_proj"),
        trained=("connector", "head"),
        vision=r"model\.vision_model",
        connector="perceiver_resampler|gated_cross_attn_layers",
        show=partial(show, idefics, fake_id),
        placeholders=(idefics.image_id,),
    )


def write(files: Files, vocabulary: int, resolution: int | None) -> None:
    base_vocabulary = files.config.get("vocab_size", TEXT["vocab_size"])
    files.config["additional_vocab_size"] = vocabulary - base_vocabulary
    if vocabulary <= base_vocabulary:
        return
    for layer, submodule in ADDED.items():
        weight = files.tensors.get(f"{layer}.weight")
        if weight is not None:  # there are no tensors when only an adapter is saved
            files.tensors[f"{layer}.weight"] = weight[:base_vocabulary]
            files.tensors[f"{layer}.{submodule}.weight"] = weight[base_vocabulary:]
