"""IDEFICS. Its files keep the added tokens' rows apart from the others; in memory they are one table."""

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
from . import CLIP_MEAN, CLIP_STD, Family, Files, normalised, only_side, squashed, token

TEXT: dict[str, Any] = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008}
DEPTHS: dict[str, Any] = {"num_hidden_layers": 32, "num_attention_heads": 32}
VISION = {"intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16, "hidden_act": "gelu"}
ADDED = {"model.embed_tokens": "additional_embedding", "lm_head": "additional_fc"}


def show(
    config: IdeficsConfig, fake: int, media: list[list[Image.Image]], resolution: int | None
) -> tuple[list[Piece], list[Tensor]]:
    frames = squashed([frame for medium in media for frame in medium], only_side(config.vision.image_size, resolution))
    return [fake, *[config.image_id, fake] * len(frames)], list(normalised(frames, CLIP_MEAN, CLIP_STD).split(1))


def read(files: Files, dropout: float) -> Family:
    config, tensors, vision = TEXT | DEPTHS | files.config, files.tensors, files.config["vision_config"]
    for layer, extra in ADDED.items():
        if (rows := tensors.pop(f"{layer}.{extra}.weight", None)) is not None and f"{layer}.weight" in tensors:
            tensors[f"{layer}.weight"] = torch.cat([tensors[f"{layer}.weight"], rows])
    vocabulary = config["vocab_size"] + config.get("additional_vocab_size", 0)
    options = config.get("perceiver_config", {}) | config  # of two `use_resampler`s, the outer one counts
    idefics = IdeficsConfig(
        LlamaConfig.from_dict(config | {"vocab_size": vocabulary}),
        VisionConfig.from_dict(VISION | vision | {"hidden_size": vision.get("embed_dim", vision.get("hidden_size"))}),
        token(files.tokenizer, "<image>"),
        token(files.tokenizer, "</s>"),
        **{f.name: convert(f.type, options[f.name], f.name) for f in fields(IdeficsConfig)[4:] if f.name in options},
    )
    instructed = "<end_of_utterance>" in files.tokenizer.ids
    return Family(
        Idefics(idefics, dropout),
        "idefics" if files.tuned else "idefics-instruct" if instructed else "plain",
        config.get("max_position_embeddings", config.get("max_sequence_length", 2048)),
        idefics.text.tie_word_embeddings,
        targets=("q_proj", "v_proj"),
        trained=("connector", "head"),
        vision=r"model\.vision_model",
        connector="perceiver_resampler|gated_cross_attn_layers",
        show=partial(show, idefics, token(files.tokenizer, "<fake_token_around_image>")),
        placeholders=(idefics.image_id,),
    )


def write(files: Files, vocabulary: int, resolution: int | None) -> None:
    own = files.config.get("vocab_size", TEXT["vocab_size"])
    files.config["additional_vocab_size"] = vocabulary - own
    for layer, extra in ADDED.items():
        if vocabulary > own and (table := files.tensors.get(f"{layer}.weight")) is not None:
            files.tensors |= {f"{layer}.weight": table[:own], f"{layer}.{extra}.weight": table[own:]}
