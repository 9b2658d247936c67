"""Florence-2 (Xiao et al., 2023), an encoder-decoder VLM. Submodules are named as in transformers.

DaViT (davit.py) turns an image into vectors. The encoder of BART (bart.py) reads those and then the prompt, and its
decoder writes the answer while cross-attending to the encoder's output.

A checkpoint may have Microsoft's original tensor names or transformers'. It is always saved with transformers'.

Shapes: L encoder tokens, P prompt tokens, C the vision encoder's width, and those of network.py.
"""

import re
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ...formats.schema import build
from ...formats.tokenizer import byte_tokenizer
from ...formats.weights import new_model
from ...messages import InputError
from ...models.llama import KVCache, position_info
from ..chat import Piece
from ..network import LanguageModel, Media, group, make_head
from . import Family, Files, normalised, refuse_unsupported, resize_to_square
from .bart import POSITION_OFFSET, BartConfig, DecoderLayer, Layer, Memory, bart_stack
from .davit import DaViT, DaViTConfig


class Projector(nn.Module):
    """Turns DaViT's feature map into tokens for BART's encoder."""

    def __init__(self, vision: DaViTConfig, width: int) -> None:
        super().__init__()
        channels = vision.embed_dim[-1]
        max_side = vision.max_position_embeddings
        self.image_position_embed = group(
            column_embeddings=nn.Embedding(max_side, channels - channels // 2),
            row_embeddings=nn.Embedding(max_side, channels // 2),
        )
        self.image_projection = nn.Linear(channels, width, bias=False)
        self.image_proj_norm = nn.LayerNorm(width)

    def forward(self, grid: Tensor) -> Tensor:
        """Return the tokens [N, 1 + h·w, W] for `grid` [N, h, w, C]: the image's mean, and then each position."""
        _, h, w, C = grid.shape
        columns = self.image_position_embed.column_embeddings(torch.arange(w, device=grid.device))
        rows = self.image_position_embed.row_embeddings(torch.arange(h, device=grid.device))
        columns = columns.expand(h, -1, -1)  # [h, w, C / 2]
        rows = rows[:, None].expand(-1, w, -1)  # [h, w, C / 2]
        spatial = torch.cat([columns, rows], dim=2)  # [h, w, C]
        # An image counts as frame 0 of a video. Its sinusoidal time embedding alternates sin(0) = 0 and cos(0) = 1.
        temporal = torch.arange(C, device=grid.device) % 2

        x = (grid + spatial + temporal).flatten(1, 2)  # [N, h·w, C]
        x = torch.cat([x.mean(dim=1, keepdim=True), x], dim=1)
        return self.image_proj_norm(self.image_projection(x))


class Florence(LanguageModel):
    table = "model.language_model.shared"

    def __init__(self, bart: BartConfig, vision: DaViTConfig, dropout: float = 0.0) -> None:
        super().__init__()
        decoder = bart.sizes("decoder")
        width = bart.d_model
        self.config = decoder
        self.drop = nn.Dropout(dropout)
        encoder_stack = bart_stack(Layer, bart.sizes("encoder"), bart.max_position_embeddings, dropout)
        decoder_stack = bart_stack(DecoderLayer, decoder, bart.max_position_embeddings, dropout)
        self.model = group(
            vision_tower=DaViT(vision),
            multi_modal_projector=Projector(vision, width),
            language_model=group(
                shared=nn.Embedding(decoder.vocab_size, width),
                encoder=encoder_stack,
                decoder=decoder_stack,
            ),
        )
        self.lm_head = make_head(decoder)

    def encode_media(self, media: Media) -> Memory:
        """Run the vision encoder once per image, and then BART's encoder on each row's image and prompt."""
        bart = self.model.language_model
        grid = self.model.vision_tower(media.pixels)  # [N, h, w, C]
        image_tokens = self.model.multi_modal_projector(grid)  # [N, 1 + h·w, W]
        prompt_tokens = bart.shared(media.prompts.clamp(min=0))  # [B, P, W]. Padding reads as token 0, and is masked
        image_indices = media.members[media.shown[:, 0], 0]  # [B]: each row shows exactly one image
        x = torch.cat([image_tokens[image_indices], prompt_tokens], dim=1)  # [B, L, W]
        mask = F.pad(media.prompts >= 0, (image_tokens.shape[1], 0), value=True)[:, None]  # [B, 1, L]

        positions = torch.arange(x.shape[1], device=x.device)
        x = x + bart.encoder.embed_positions(positions + POSITION_OFFSET)
        x = self.drop(bart.encoder.layernorm_embedding(x))
        for layer in bart.encoder.layers:
            x = layer(x, mask)
        return Memory(states=x, mask=mask, projected={})

    def decode(self, ids: Tensor, encoded: Memory, start: int = 0, cache: KVCache | None = None) -> Tensor:
        decoder = self.model.language_model.decoder
        x, positions = self.embed(ids, start)
        x = x + decoder.embed_positions(positions + POSITION_OFFSET)
        x = self.drop(decoder.layernorm_embedding(x))
        no_rope = x.new_empty(0)
        place = position_info(x, no_rope, positions, cache)
        for i, layer in enumerate(decoder.layers):
            layer_cache = None if cache is None else cache.layers[i]
            x = layer(x, encoded, place, layer_cache)
        return x


# Preprocessing images, and reading and writing checkpoints.

# Tensor names, as transformers has them.
PROJECTOR = "model.multi_modal_projector."
BART = "model.language_model."
TEMPORAL_EMBEDDING = f"{PROJECTOR}visual_temporal_embed.pos_idx_to_embed"
EMBEDDING_COPIES = (f"{BART}encoder.embed_tokens", f"{BART}decoder.embed_tokens")  # tied to BART's `shared`

# From Microsoft's names to transformers': regular expression -> replacement, applied in this order.
RENAMES = {
    r"^language_model\.model\.": BART,
    r"^language_model\.lm_head": "lm_head",
    r"^image_projection$": f"{PROJECTOR}image_projection.weight",
    r"^image_pos_embed": f"{PROJECTOR}image_position_embed",
    r"^(?=image_proj_norm|visual_temporal_embed)": PROJECTOR,  # this and the next only add a prefix
    r"^(?=vision_tower)": "model.",
    r"(convs\.\d+)\.proj": r"\1.conv",
    r"(window|channel)_attn\.norm": "norm1",
    r"ffn\.norm": "norm2",
    r"\.fn(\.dw|\.net)?(?=\.)": "",
}

# Defaults for preprocessor_config.json, and Microsoft's generation settings.
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
GENERATION = {"forced_bos_token_id": 0, "forced_eos_token_id": 2, "num_beams": 3, "no_repeat_ngram_size": 3}


def tag_pairs(*names: str) -> list[str]:
    return [tag for name in names for tag in (f"<{name}>", f"</{name}>")]


# The tokens that Microsoft's code appends to BART's vocabulary, in its order and with its spelling.
TOKENS = [
    *tag_pairs("od", "ocr"),
    *(f"<loc_{n}>" for n in range(1000)),  # coordinates, in thousandths of the image
    *tag_pairs("cap", "ncap", "dcap", "grounding", "seg"),
    "<sep>",
    *tag_pairs("region_cap", "region_to_desciption", "proposal", "poly"),
    "<and>",
]

# A task's tag -> its prompt, where {} is the rest of the user's text. The model was trained on exactly these words.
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


@dataclass
class Square:
    """Florence-2's image preprocessor, which resizes every image to one square."""

    settings: dict[str, Any]  # as in preprocessor_config.json
    vision: DaViTConfig

    def __call__(self, media: list[list[Image.Image]], resolution: int | None) -> tuple[list[Piece], list[Tensor]]:
        """Return no tokens, as images go to the encoder, and each medium's pixels [F, 3, side, side]."""
        side = self.side(resolution)
        grid = self.vision.grid(side)
        max_grid = self.vision.max_position_embeddings
        if not 0 < grid <= max_grid:
            raise InputError(
                f"the resolution {side} gives {grid} features a side, but this model takes 1 to {max_grid}"
            )
        mean = self.settings["image_mean"]
        std = self.settings["image_std"]
        pixels = [normalised(resize_to_square(medium, side), mean, std) for medium in media]
        return [], pixels

    def vectors(self, resolution: int | None) -> int:
        """Return how many encoder tokens an image becomes: its mean, and each position of the feature map."""
        grid = self.vision.grid(self.side(resolution))
        return 1 + grid**2

    def side(self, resolution: int | None) -> int:
        """Return the side of the square in pixels: `resolution` if it is set, or else the model's own."""
        if resolution:
            return resolution
        return self.settings["size"]["height"]


def expand_task_tag(prompt: str) -> str:
    """Return the sentence that a tag in TASKS stands for. Any other prompt, such as <COLOR>, is returned as it is."""
    for tag, sentence in TASKS.items():
        if tag not in prompt:
            continue
        rest = prompt.replace(tag, "").strip()
        if rest and "{}" not in sentence:
            raise InputError(f"the task {tag} takes no other text, but the prompt has {rest!r:.60}")
        return sentence.format(rest)
    return prompt


def rename(name: str) -> str:
    """Return transformers' name for a tensor, given that or Microsoft's."""
    for pattern, replacement in RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


def known_keys(config_class: type, settings: dict[str, Any]) -> dict[str, Any]:
    """Return those of `settings` that are fields of a dataclass. A published config has many others."""
    return {field.name: settings[field.name] for field in fields(config_class) if field.name in settings}


def configs(config: dict[str, Any]) -> tuple[BartConfig, DaViTConfig]:
    """Return the sizes in a config.json, which may have Microsoft's keys or transformers'."""
    text = config["text_config"]
    vision = config["vision_config"]
    refuse_unsupported(text, activation_function="gelu", scale_embedding=False, decoder_start_token_id=2)
    refuse_unsupported(
        vision, activation_function="gelu", image_feature_source=["spatial_avg_pool", "temporal_avg_pool"]
    )
    if "dim_embed" in vision:  # Microsoft's keys
        positions = vision.get("image_pos_embed", {}).get("max_pos_embeddings", 50)
        vision = vision | {"embed_dim": vision["dim_embed"], "max_position_embeddings": positions}
    bart = build(BartConfig, known_keys(BartConfig, text), "text_config")
    davit = build(DaViTConfig, known_keys(DaViTConfig, vision), "vision_config")
    return bart, davit


def convert_tensors(published: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a checkpoint's tensors under transformers' names, without those that the model doesn't hold."""
    tensors = {}
    for name, tensor in published.items():
        if name == "language_model.final_logits_bias":
            if tensor.any():
                raise ValueError("its final_logits_bias is not zero, which is not supported")
            continue
        if name == "image_projection":  # Microsoft's is a bare matrix, the transpose of a linear layer's weight
            tensor = tensor.T.contiguous()
        tensors[rename(name)] = tensor

    # The token embedding is tied to the encoder's, the decoder's and the head's, and a file may have any of the four.
    shared = f"{BART}shared.weight"
    for layer in EMBEDDING_COPIES:
        copy = tensors.pop(f"{layer}.weight", None)
        if copy is not None:
            tensors.setdefault(shared, copy)
    if "lm_head.weight" in tensors:
        tensors.setdefault(shared, tensors["lm_head.weight"])

    tensors.pop(TEMPORAL_EMBEDDING, None)  # only its first row is used, and that is a constant
    return tensors


def default_generation(config: dict[str, Any]) -> dict[str, Any]:
    """Return Microsoft's generation settings, overridden by any that config.json has."""
    generation = dict(GENERATION)
    for key in (*GENERATION, "early_stopping"):
        value = config["text_config"].get(key)
        if value is not None:
            generation[key] = value
    return generation


def read(files: Files, dropout: float) -> Family:
    bart, vision = configs(files.config)
    is_microsofts = "dim_embed" in files.config["vision_config"]
    files.tensors = convert_tensors(files.tensors)

    has_room_for_tokens = len(files.tokenizer) + len(TOKENS) <= bart.vocab_size
    if has_room_for_tokens or TOKENS[0] in files.tokenizer.ids:
        files.tokenizer.add(TOKENS, special=False)  # prompts and labels may use them

    # In a folder that transformers saved, generation_config.json has all the settings, even where it is silent.
    if is_microsofts or not files.has_generation_config:
        files.generation = default_generation(files.config) | files.generation

    files.processor = IMAGENET | {"size": {"height": 768, "width": 768}} | files.processor
    preprocessor = Square(files.processor, vision)
    return Family(
        model=Florence(bart, vision, dropout),
        format="florence",
        limit=bart.max_position_embeddings,
        tied=files.config.get("tie_word_embeddings", True),
        targets=("q_proj", "k_proj", "v_proj", "fc2", "lm_head"),
        vision=r"model\.vision_tower",
        connector=PROJECTOR,
        preprocess=preprocessor,
        rewrite=expand_task_tag,
        rename=rename,
        picture_tokens=preprocessor.vectors,
    )


def new(text: dict[str, Any], vision: dict[str, Any]) -> Files:
    """Return the files of an untrained model, from the keys of `BartConfig` and `DaViTConfig`. Its tokens are bytes."""
    tokenizer = byte_tokenizer(["<s>", "<pad>", "</s>", "<unk>", "<mask>"])
    bart = build(BartConfig, text, "model.bart")
    bart = replace(bart, vocab_size=len(tokenizer))
    davit = build(DaViTConfig, vision, "model.davit")
    model = new_model(lambda: Florence(bart, davit), "model.bart and model.davit")
    # The head is tied to the token embedding, so PyTorch's default std of 1 would give very large logits.
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=module.embedding_dim**-0.5)
    tensors = dict(model.state_dict())
    del tensors["lm_head.weight"]
    config = {"model_type": "florence2", "text_config": asdict(bart), "vision_config": asdict(davit)}
    return Files(config, tensors, tokenizer)


def temporal_embedding(channels: int) -> Tensor:
    """Return the sinusoidal embeddings [100, channels] of a video's frames, which transformers expects in the file."""
    half = channels // 2
    frequencies = 1e-4 ** (torch.arange(half) / half)
    angles = torch.arange(100)[:, None] * frequencies  # [100, half]
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


def write(files: Files, vocabulary: int, resolution: int | None) -> None:
    """Convert `files` to what transformers loads, with its processor."""
    bart, vision = configs(files.config)
    tokenizer = files.tokenizer
    tied = files.config["tie_word_embeddings"]

    # transformers marks an image's place with a token. Borrowing <mask>, which is never used, saves adding a new one.
    image_token = "<image>" if "<image>" in tokenizer.ids else "<mask>"
    tokenizer.settings["extra_special_tokens"] = {"image_token": image_token}
    tokenizer.settings["tokenizer_class"] = "BartTokenizer"

    files.config = {
        "model_type": "florence2",
        "architectures": ["Florence2ForConditionalGeneration"],
        "tie_word_embeddings": tied,
        "image_token_id": tokenizer.ids.get(image_token),
        "text_config": asdict(bart) | {"model_type": "bart", "vocab_size": vocabulary},
        "vision_config": asdict(vision) | {"model_type": "florence_vision", "projection_dim": bart.d_model},
    }
    files.generation |= {"decoder_start_token_id": 2, "bos_token_id": 0, "pad_token_id": 1}

    preprocessor = Square(files.processor, vision)
    side = preprocessor.side(resolution)
    files.processor = {
        "image_mean": files.processor["image_mean"],
        "image_std": files.processor["image_std"],
        "image_processor_type": "CLIPImageProcessor",
        "processor_class": "Florence2Processor",
        "size": {"height": side, "width": side},
        "do_center_crop": False,
        "image_seq_length": preprocessor.vectors(side),
    }

    if not files.tensors:  # only an adapter is being saved
        return
    files.tensors[TEMPORAL_EMBEDDING] = temporal_embedding(vision.embed_dim[-1])
    if not tied:
        for layer in EMBEDDING_COPIES:
            files.tensors[f"{layer}.weight"] = files.tensors[f"{BART}shared.weight"]
