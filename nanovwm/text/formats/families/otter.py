"""Load and save Otter and OpenFlamingo, and preprocess their images and videos.

Their published folders have no tokenizer. They use the backbone's, with a few tokens added.
"""

from functools import partial
from typing import Any

from PIL import Image
from torch import Tensor

from ....formats.tokenizer import Tokenizer
from ....messages import InputError
from ....models.clip import VisionConfig
from ....models.llama import LlamaConfig
from ...models.otter import Otter, OtterConfig
from ..chat import Piece
from . import CLIP_MEAN, CLIP_STD, Family, Files, fixed_resolution, normalised, refuse_unsupported, resize_to_square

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


def show(
    otter: OtterConfig, tuned: bool, media: list[list[Image.Image]], resolution: int | None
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
        if tuned:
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

    placement_augmentation = False
    if not is_otter:
        placement_augmentation = config.get("use_media_placement_augmentation", False)
    otter = OtterConfig(
        text=sizes,
        vision=VisionConfig.from_dict(CLIP_BASE | config["vision_config"]),
        is_mpt=mpt,
        image_id=files.tokenizer.ids["<image>"],
        cross_attn_every_n_layers=config.get("cross_attn_every_n_layers", 4),
        max_num_frames=config.get("max_num_frames"),
        use_media_placement_augmentation=placement_augmentation,
    )
    return Family(
        model=Otter(otter, dropout),
        format="simple" if files.tuned else config["model_type"],
        limit=limit,
        tied=mpt,
        targets=targets,
        trained=("connector", "embeddings", "head"),
        vision="vision_encoder",
        connector="perceiver|gated_cross_attn_layer",
        show=partial(show, otter, files.tuned),
        placeholders=(otter.image_id,),
    )


def write(files: Files, vocabulary: int, resolution: int | None) -> None:
    files.config["text_config"]["vocab_size"] = vocabulary
