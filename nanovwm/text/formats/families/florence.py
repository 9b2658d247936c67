"""Florence-2, under Microsoft's tensor names or transformers'. It is always written under the second."""

import re
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ....formats.schema import build
from ....formats.tokenizer import byte_tokenizer
from ....formats.weights import new_model
from ....messages import InputError
from ....models.llama import LlamaConfig
from ...models.davit import DaViTConfig
from ...models.florence import Florence
from ..chat import Piece
from . import Family, Files, normalised, refuse_others, squashed

PROJECTOR, BART = "model.multi_modal_projector.", "model.language_model."
RENAMES = {
    r"^language_model\.model\.": BART,
    r"^language_model\.lm_head": "lm_head",
    r"^image_projection$": f"{PROJECTOR}image_projection.weight",
    r"^image_pos_embed": f"{PROJECTOR}image_position_embed",
    r"^(?=image_proj_norm|visual_temporal_embed)": PROJECTOR,
    r"^(?=vision_tower)": "model.",
    r"(convs\.\d+)\.proj": r"\1.conv",
    r"(window|channel)_attn\.norm": "norm1",
    r"ffn\.norm": "norm2",
    r"\.fn(\.dw|\.net)?(?=\.)": "",
}
TIME = f"{PROJECTOR}visual_temporal_embed.pos_idx_to_embed"
COPIES = f"{BART}encoder.embed_tokens", f"{BART}decoder.embed_tokens"
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
GENERATION = {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "num_beams": 3, "no_repeat_ngram_size": 3}
PAIRS = "<{0}> </{0}>".format
# The tokens that Microsoft's code appends to BART's, in its order and with its spelling.
TOKENS = " ".join(
    [
        *map(PAIRS, ("od", "ocr")),
        *(f"<loc_{n}>" for n in range(1000)),
        *map(PAIRS, ("cap", "ncap", "dcap", "grounding", "seg")),
        "<sep>",
        *map(PAIRS, ("region_cap", "region_to_desciption", "proposal", "poly")),
        "<and>",
    ]
).split()
# The model was trained on these very words.
TASKS = {
    "<OCR>": "What is the text in the image?",
    "<OCR_WITH_REGION>": "What is the text in the image, with regions?",
    "<CAPTION>": "What does the image describe?",
    "<DETAILED_CAPTION>": "Describe in detail what is shown in the image.",
    "<MORE_DETAILED_CAPTION>": "Describe with a paragraph what is shown in the image.",
    "<OD>": "Locate the objects with category name in the image.",
    "<DENSE_REGION_CAPTION>": "Locate the objects in the image, with their descriptions.",
    "<REGION_PROPOSAL>": "Locate the region proposals in the image.",
    "<CAPTION_TO_PHRASE_GROUNDING>": "Locate the phrases in the caption: {}",
    "<REFERRING_EXPRESSION_SEGMENTATION>": "Locate {} in the image with mask",
    "<REGION_TO_SEGMENTATION>": "What is the polygon mask of region {}",
    "<OPEN_VOCABULARY_DETECTION>": "Locate {} in the image.",
    "<REGION_TO_CATEGORY>": "What is the region {}?",
    "<REGION_TO_DESCRIPTION>": "What does the region {} describe?",
    "<REGION_TO_OCR>": "What text is in the region {}?",
}


@dataclass(frozen=True)
class BartConfig:
    d_model: int = 1024
    encoder_layers: int = 12
    decoder_layers: int = 12
    encoder_attention_heads: int = 16
    decoder_attention_heads: int = 16
    encoder_ffn_dim: int = 4096
    decoder_ffn_dim: int = 4096
    max_position_embeddings: int = 1024
    vocab_size: int = 50265

    def sizes(self, stack: str) -> LlamaConfig:
        inner, layers, heads = (getattr(self, f"{stack}_{key}") for key in ("ffn_dim", "layers", "attention_heads"))
        return LlamaConfig(self.vocab_size, self.d_model, inner, layers, heads)

    def model(self, vision: DaViTConfig, dropout: float = 0.0) -> Florence:
        if self.d_model % self.encoder_attention_heads or self.d_model % self.decoder_attention_heads:
            raise ValueError("d_model must be a multiple of the numbers of attention heads")
        return Florence(self.sizes("encoder"), self.sizes("decoder"), vision, self.max_position_embeddings, dropout)


@dataclass
class Square:
    settings: dict[str, Any]
    vision: DaViTConfig

    def __call__(self, media: list[list[Image.Image]], resolution: int | None) -> tuple[list[Piece], list[Tensor]]:
        side, most = resolution or self.settings["size"]["height"], self.vision.max_position_embeddings
        if not 0 < (grid := self.vision.grid(side)) <= most:
            raise InputError(f"the resolution {side} gives {grid} features a side, but this model takes 1 to {most}")
        mean, std = self.settings["image_mean"], self.settings["image_std"]
        return [], [normalised(squashed(medium, side), mean, std) for medium in media]

    def vectors(self, resolution: int | None) -> int:
        return 1 + self.vision.grid(resolution or self.settings["size"]["height"]) ** 2


def expanded(prompt: str) -> str:
    """A stock task's tag stands for a sentence. Any other tag, such as <COLOR>, is ordinary text."""
    if (tag := next((tag for tag in TASKS if tag in prompt), None)) is None:
        return prompt
    if (rest := prompt.replace(tag, "").strip()) and "{}" not in TASKS[tag]:
        raise InputError(f"the task {tag} takes no other text, but the prompt has {rest!r:.60}")
    return TASKS[tag].format(rest)


def rename(name: str) -> str:
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def configs(config: dict[str, Any]) -> tuple[BartConfig, DaViTConfig]:
    text, vision = config["text_config"], config["vision_config"]
    refuse_others(text, activation_function="gelu", scale_embedding=False, decoder_start_token_id=2)
    refuse_others(vision, activation_function="gelu", image_feature_source=["spatial_avg_pool", "temporal_avg_pool"])
    if "dim_embed" in vision:
        positions = vision.get("image_pos_embed", {}).get("max_pos_embeddings", 50)
        vision = vision | {"embed_dim": vision["dim_embed"], "max_position_embeddings": positions}
    bart = build(BartConfig, {f.name: text[f.name] for f in fields(BartConfig) if f.name in text}, "text_config")
    keys = [f.name for f in fields(DaViTConfig) if f.name in vision]
    return bart, build(DaViTConfig, {key: vision[key] for key in keys}, "vision_config")


def read(files: Files, dropout: float) -> Family:
    (bart, vision), text = configs(files.config), files.config["text_config"]
    if (bias := files.tensors.pop("language_model.final_logits_bias", None)) is not None and bias.any():
        raise ValueError("its final_logits_bias is not zero, which is not supported")
    tensors = {rename(name): t.T.contiguous() if name == "image_projection" else t for name, t in files.tensors.items()}
    # Of the tied tables, a file may have any. Only one row of the times is used, and it is a constant.
    copies = [tensors.pop(f"{name}.weight") for name in COPIES if f"{name}.weight" in tensors]
    for copy in (*copies, tensors.get("lm_head.weight")):
        tensors = tensors if copy is None else {f"{BART}shared.weight": copy} | tensors
    files.tensors = {name: tensor for name, tensor in tensors.items() if name != TIME}
    if len(files.tokenizer) + len(TOKENS) <= bart.vocab_size or TOKENS[0] in files.tokenizer.ids:
        files.tokenizer.add(TOKENS, special=False)  # prompts and labels may use them
    stated = {key: text[key] for key in (*GENERATION, "early_stopping") if text.get(key) is not None}
    files.generation = GENERATION | stated | files.generation
    files.processor = IMAGENET | {"size": {"height": 768, "width": 768}} | files.processor
    square = Square(files.processor, vision)
    return Family(
        bart.model(vision, dropout),
        "florence",
        bart.max_position_embeddings,
        files.config.get("tie_word_embeddings", True),
        targets=("q_proj", "k_proj", "v_proj", "fc2", "lm_head"),
        vision=r"model\.vision_tower",
        connector=PROJECTOR,
        show=square,
        rewrite=expanded,
        rename=rename,
        picture_tokens=square.vectors,
    )


def new(text: dict[str, Any], vision: dict[str, Any]) -> Files:
    """An untrained model of these sizes. Its tokens are bytes."""
    tokenizer = byte_tokenizer(["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    bart = replace(build(BartConfig, text, "model.bart"), vocab_size=len(tokenizer))
    davit = build(DaViTConfig, vision, "model.davit")
    model = new_model(lambda: bart.model(davit), "model.bart and model.davit")
    for table in (module for module in model.modules() if isinstance(module, nn.Embedding)):
        nn.init.normal_(table.weight, std=table.embedding_dim**-0.5)  # the head is one of these
    tensors = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    config = {"model_type": "florence2", "text_config": asdict(bart), "vision_config": asdict(davit)}
    return Files(config, tensors, tokenizer)


def write(files: Files, vocabulary: int, resolution: int | None) -> None:
    (bart, vision), tokenizer, tied = configs(files.config), files.tokenizer, files.config["tie_word_embeddings"]
    # transformers marks a picture's place with a token. One that is never used saves giving the model a new row.
    stand_in = "<image>" if "<image>" in tokenizer.ids else "<mask>"
    tokenizer.settings |= {"extra_special_tokens": {"image_token": stand_in}, "tokenizer_class": "BartTokenizer"}
    files.config = {
        "model_type": "florence2",
        "architectures": ["Florence2ForConditionalGeneration"],
        "tie_word_embeddings": tied,
        "image_token_id": tokenizer.ids.get(stand_in),
        "text_config": asdict(bart) | {"model_type": "bart", "vocab_size": vocabulary},
        "vision_config": asdict(vision) | {"model_type": "florence_vision", "projection_dim": bart.d_model},
    }
    files.generation |= {"decoder_start_token_id": 2, "bos_token_id": 0, "pad_token_id": 1}
    side, square = resolution or files.processor["size"]["height"], Square(files.processor, vision)
    files.processor = {key: files.processor[key] for key in IMAGENET} | {
        "image_processor_type": "CLIPImageProcessor",
        "processor_class": "Florence2Processor",
        "size": {"height": side, "width": side},
        "do_center_crop": False,
        "image_seq_length": square.vectors(side),
    }
    if files.tensors:
        channels = vision.embed_dim[-1]
        angles = torch.arange(100)[:, None] * 1e-4 ** (torch.arange(channels // 2) / (channels // 2))
        files.tensors[TIME] = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
        files.tensors |= {} if tied else {f"{name}.weight": files.tensors[f"{BART}shared.weight"] for name in COPIES}
