"""Otter and OpenFlamingo. Their published folders have no tokenizer: it is the back bone's, with a few more tokens."""

from functools import partial
from typing import Any

from PIL import Image
from torch import Tensor

from ....messages import InputError
from ....models.clip import VisionConfig
from ....models.llama import LlamaConfig
from ...models.otter import Otter, OtterConfig
from ..chat import Piece
from . import CLIP_MEAN, CLIP_STD, Family, Files, normalised, only_side, refuse_others, squashed

LLAMA_7B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "num_attention_heads": 32}
CLIP_BASE = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "patch_size": 32}


def is_mpt(text: dict[str, Any]) -> bool:
    return "mpt" in f"{text.get('model_type')} {text.get('architectures')}".lower()


def tokenizer_source(config: dict[str, Any]) -> str:
    text = config["text_config"]
    return "mosaicml/mpt-7b-instruct" if is_mpt(text) else text.get("_name_or_path") or "luodian/llama-7b-hf"


def mpt_sizes(text: dict[str, Any], vocabulary: int) -> LlamaConfig:
    refuse_others(text, no_bias=True, logit_scale=None, embedding_fraction=1)
    plain = {"clip_qkv": None, "softmax_scale": None, "qk_ln": False, "prefix_lm": False}
    refuse_others(text.get("attn_config") or {}, alibi=True, alibi_bias_max=8, attn_type="multihead_attention", **plain)
    width, layers, heads = text.get("d_model", 4096), text.get("n_layers", 32), text.get("n_heads", 32)
    inner, eps = width * text.get("expansion_ratio", 4), text.get("layer_norm_epsilon", 1e-5)
    return LlamaConfig(vocabulary, width, inner, layers, heads, rms_norm_eps=eps)


def centre(picture: Image.Image, side: int) -> Image.Image:
    width, height = (side * length // min(picture.size) for length in picture.size)
    left, top, scale = (width - side) // 2, (height - side) // 2, (picture.width / width, picture.height / height) * 2
    box = [edge * factor for edge, factor in zip((left, top, left + side, top + side), scale, strict=True)]
    return picture.resize((side, side), Image.Resampling.BICUBIC, (box[0], box[1], box[2], box[3]))


def show(
    otter: OtterConfig, tuned: bool, media: list[list[Image.Image]], resolution: int | None
) -> tuple[list[Piece], list[Tensor]]:
    """As the original does, training squashes a picture and rounds the statistics, and its own models get a crop."""
    side, frames = only_side(otter.vision.image_size, resolution), max(map(len, media))
    if frames > (otter.max_num_frames or frames):
        raise InputError(f"a video has {frames} frames, but this model takes at most {otter.max_num_frames}")
    mean, std = ([round(value, 3 if tuned else 8) for value in values] for values in (CLIP_MEAN, CLIP_STD))
    squares = [squashed(medium, side) if tuned else [centre(frame, side) for frame in medium] for medium in media]
    return [otter.image_id] * len(media), [normalised(medium, mean, std) for medium in squares]


def read(files: Files, dropout: float) -> Family:
    config, text, tokenizer = files.config, files.config["text_config"], files.tokenizer
    mpt, is_otter = is_mpt(text), config["model_type"] == "otter"
    tokenizer.add(["<|endofchunk|>", "<image>", *["<answer>"] * is_otter, *["<PAD>"] * (tokenizer.role("pad") is None)])
    # A published config's vocab_size may be from before those were added.
    table = "lang_encoder.transformer.wte.weight" if mpt else "lang_encoder.model.embed_tokens.weight"
    vocabulary = len(files.tensors[table]) if table in files.tensors else len(tokenizer)
    sizes = mpt_sizes(text, vocabulary) if mpt else LlamaConfig.from_dict(LLAMA_7B | text | {"vocab_size": vocabulary})
    every, frames = config.get("cross_attn_every_n_layers", 4), config.get("max_num_frames")
    ahead = not is_otter and config.get("use_media_placement_augmentation", False)
    vision = VisionConfig.from_dict(CLIP_BASE | config["vision_config"])
    otter = OtterConfig(sizes, vision, mpt, tokenizer.ids["<image>"], every, frames, ahead)
    return Family(
        Otter(otter, dropout),
        "simple" if files.tuned else config["model_type"],
        text.get("max_seq_len" if mpt else "max_position_embeddings", 2048),
        tied=mpt,
        targets=("Wqkv",) if mpt else ("q_proj", "v_proj"),
        trained=("connector", "embeddings", "head"),
        vision="vision_encoder",
        connector="perceiver|gated_cross_attn_layer",
        show=partial(show, otter, files.tuned),
        placeholders=(otter.image_id,),
    )


def write(files: Files, vocabulary: int, resolution: int | None) -> None:
    files.config["text_config"]["vocab_size"] = vocabulary
