"""Load and save aMUSEd checkpoints and their LoRA adapters, in the layout of diffusers' `AmusedPipeline`.

    transformer/       the U-ViT                     these three each have a config.json and weights
    vqvae/             the VQ model
    text_encoder/      CLIP's text encoder
    tokenizer/         CLIP's tokenizer
    scheduler/         the mask token's id, and the masking schedule
    model_index.json   the class of each part, for diffusers
    nanovwm.json       optional: sampling defaults, the training data, and an adapter's base model

An adapter's folder has pytorch_lora_weights.safetensors in place of the parts. It is merged into its base on loading.
"""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from safetensors import safe_open
from torch import Tensor, nn

from ..formats import adapters
from ..formats.weights import (
    assign,
    building,
    digest,
    find_folder,
    find_weights,
    read_json,
    read_record,
    read_tensors,
    read_weights,
    write_json,
    write_tensors,
)
from ..messages import InputError
from ..models.clip import CLIPText, CLIPTextConfig
from ..models.lora import LoRA, LoRAConfig
from ..models.vq import VQConfig, VQModel
from .prompts import PromptEncoder, load_prompts
from .uvit import MICRO_CONDITIONS, UViT, UViTConfig

M = TypeVar("M", bound=nn.Module)
INDEX = "model_index.json"
ADAPTER = adapters.DIFFUSERS_WEIGHTS
# The name of each part's weights file, without its suffix.
STEMS = {"transformer": "diffusion_pytorch_model", "vqvae": "diffusion_pytorch_model", "text_encoder": "model"}


@dataclass(frozen=True)
class TrainingData:
    """Which data a model trained on, and the `[data]` keys that read it, so that eval.py can find the held-out part."""

    fingerprint: str = ""
    holdout: float = 0.0
    image_column: str = "image"
    prompt_column: str = "text"
    prompt_prefix: str = ""


@dataclass(frozen=True)
class Metadata:
    """The contents of nanovwm.json. The sampling defaults are those of the published models."""

    format_version: int = 1
    guidance: float = 10.0
    confidence_noise: float = 2.0
    base: str | None = None  # an adapter's base model
    base_variant: str | None = None  # and which of that model's weight files it was trained on
    data: TrainingData = TrainingData()


class Parts(NamedTuple):
    """Everything that a model's folder holds."""

    transformer: UViT
    text_encoder: CLIPText
    vqvae: VQModel
    prompts: PromptEncoder
    schedule: str = "cosine"  # the masking schedule
    metadata: Metadata = Metadata()


def size_multiple(parts: Parts) -> int:
    """Return the number that an image's height and width must be multiples of."""
    pixels_per_code = parts.vqvae.config.downscale
    if parts.transformer.config.downsample:  # the U-ViT halves the grid of codes
        return 2 * pixels_per_code
    return pixels_per_code


# Loading


def find(source: str | Path, variant: str | None = None) -> Path:
    """Return the folder of the model or adapter that `source` names, downloading it if it is a Hub id.

    Each part's weights are downloaded in `variant` if it has that. Otherwise they are its plain ones, or else fp16.
    """
    preferences = [None, "fp16"]
    if variant is not None:
        if not isinstance(variant, str) or not re.fullmatch(r"[\w-]{1,64}", variant):
            raise InputError(f"variant must be a name such as fp16, not {variant!r:.60}")
        preferences.insert(0, variant)
    lacking = list(STEMS)
    for wanted in preferences:
        infix = f".{wanted}" if wanted else ""
        weights = []
        for part in lacking:
            name = f"{part}/{STEMS[part]}{infix}"
            weights += [f"{name}.safetensors", f"{name}-*.safetensors"]  # whole, or in shards
        folder = find_folder(source, ["*.json", "tokenizer/*", ADAPTER, *weights])
        downloaded = {file.parent.name for pattern in weights for file in folder.glob(pattern)}
        lacking = [part for part in lacking if part not in downloaded]
        if (folder / ADAPTER).exists() or not lacking:
            break
    if not (folder / "vqvae").is_dir() and not (folder / ADAPTER).exists():
        raise InputError(
            f"{folder} has no vqvae/ folder, so it is no text-to-image model. A world model takes --input."
        )
    return folder


def load(folder: Path, adapter: Path | None = None, dropout: float = 0.0, variant: str | None = None) -> Parts:
    """Load a model's folder, or the folder of an adapter that names its base.

    `adapter` is a LoRA file to merge in. `variant`, such as "fp16", chooses among the files of the model's weights.
    """
    metadata = read_record(folder / "nanovwm.json", Metadata) or Metadata()
    if not (folder / "vqvae").is_dir():  # an adapter's folder
        variant = variant or metadata.base_variant
        parts = load(find_base(folder, adapter, variant), folder / ADAPTER, dropout, variant)
        return parts._replace(metadata=replace(metadata, base=None, base_variant=None))
    if not (folder / "transformer").is_dir():
        raise InputError(f"{folder} holds a vqvae/ but no transformer/. Train one with model.tokenizer={folder}")
    if variant and not any(find_weights(folder / part, (STEMS[part], "pytorch_model"), variant) for part in STEMS):
        example = f"transformer/{STEMS['transformer']}.{variant}.safetensors"
        raise InputError(f"{folder} has no weights of the variant {variant}, such as {example}")
    if adapter is not None and adapter.name == ADAPTER:
        adapters.check_base(adapter.parent, folder, lambda: base_hashes(folder, variant))

    def make_transformer(config: dict[str, Any]) -> UViT:
        return UViT(UViTConfig.from_dict(config), dropout)

    def make_text_encoder(config: dict[str, Any]) -> CLIPText:
        return CLIPText(CLIPTextConfig.from_dict(config))

    transformer = load_part(folder, "transformer", make_transformer, adapter, variant)
    text_encoder = load_part(folder, "text_encoder", make_text_encoder, adapter, variant)
    vqvae = load_vq(folder, variant)
    prompts = load_prompts(folder / "tokenizer", text_encoder.config.max_position_embeddings)
    scheduler = read_json(folder / "scheduler/scheduler_config.json")
    parts = Parts(transformer, text_encoder, vqvae, prompts, scheduler.get("masking_schedule", "cosine"), metadata)
    check_parts_fit(parts, scheduler, folder)
    return parts


def find_base(folder: Path, second_adapter: Path | None, variant: str | None = None) -> Path:
    """Return the base model of the adapter in `folder`. Adapters don't stack, so a second one is refused."""
    if second_adapter is None:
        bases = adapters.with_bases(folder, lambda name: find(name, variant))[1:]
        if len(bases) == 1 and (bases[0] / "vqvae").is_dir():
            return bases[0]
    raise InputError(f"{folder} is an adapter. Give its base as the model, and it as --adapter or adapter=.")


def check_parts_fit(parts: Parts, scheduler: dict[str, Any], folder: Path) -> None:
    """Each part has a config of its own. Refuse a folder in which they disagree."""
    uvit = parts.transformer.config
    clip = parts.text_encoder.config
    checks: list[tuple[str, Any, Sequence[Any]]] = [
        ("mask_token_id", scheduler.get("mask_token_id"), [uvit.mask_id]),
        ("masking_schedule", parts.schedule, ["cosine", "linear"]),
        ("codebook_size", uvit.codebook_size, [parts.vqvae.config.num_vq_embeddings]),
        ("encoder_hidden_size", uvit.encoder_hidden_size, [clip.hidden_size]),
        ("cond_embed_dim", uvit.cond_embed_dim, [clip.projection_dim]),
        ("the tokenizer's last id", max(parts.prompts.vocab.values()), range(clip.vocab_size)),
    ]
    for name, value, allowed in checks:
        if value not in allowed:
            raise InputError(f"{folder}: {name} is {value!r}, but its other parts need one of {allowed}")


def read_part(folder: Path, part: str, variant: str | None) -> tuple[dict[str, Tensor], Path]:
    """Return a part's tensors, in `variant` if it has that, and the file that they came from."""
    return read_weights(folder / part, STEMS[part], "pytorch_model", variant=variant)


def base_hashes(folder: Path, variant: str | None) -> dict[str, str]:
    """Return the hashes that an adapter records of its base in `folder`."""
    hashes = {}
    for part in STEMS:
        tensors, _ = read_part(folder, part, variant)
        hashes[part] = digest(tensors)
    return hashes


def load_part(
    folder: Path,
    part: str,
    make: Callable[[dict[str, Any]], M],
    adapter: Path | None = None,
    variant: str | None = None,
) -> M:
    """Build the module in `folder`/`part` by calling `make` on its config.json, and give it its weights."""
    config_file = folder / part / "config.json"
    with building(config_file):
        module = make(read_json(config_file))
    tensors, weights_file = read_part(folder, part, variant)
    if adapter is not None:
        tensors = with_adapter(tensors, adapter, part, folder)
    assign(module, tensors, weights_file)
    return module.eval()


def load_vq(folder: Path, variant: str | None = None) -> VQModel:
    diffusers_defaults = {"layers_per_block": 1, "latent_channels": 3, "num_vq_embeddings": 256}

    def make(config: dict[str, Any]) -> VQModel:
        return VQModel(VQConfig.from_dict(diffusers_defaults | config))

    return load_part(folder, "vqvae", make, variant=variant)


# LoRA adapters


def with_adapter(tensors: dict[str, Tensor], path: Path, part: str, base: Path) -> dict[str, Tensor]:
    """Return `tensors`, the weights of `part`, with the LoRA adapter at `path` merged into them.

    As in diffusers, the adapter's scale is 1 unless the file's metadata gives an alpha.
    """
    factors = read_lora_factors(path, part)
    with safe_open(path, "pt") as file:
        header = file.metadata() or {}
    settings = json.loads(header.get("lora_adapter_metadata", "{}"))
    for key in adapters.UNSUPPORTED:
        if settings.get(f"{part}.{key}"):
            raise InputError(f"{path}: {key} is set, but only plain LoRA is supported")

    rank = 1  # any rank will do if the adapter leaves this part alone
    for name, factor in factors.items():
        if "_A" in name:
            rank = len(factor)  # A is [rank, inputs]
            break
    config = LoRAConfig(rank, settings.get(f"{part}.lora_alpha"), rslora=settings.get(f"{part}.use_rslora", False))
    return adapters.Adapter(path, str(base), config, factors).merged(tensors)


def read_lora_factors(path: Path, part: str) -> dict[str, Tensor]:
    """Return the A and B matrices that the adapter at `path` has for `part`, named as peft names them."""
    factors = {}
    for name, tensor in read_tensors(path).items():
        # Older files call them down and up.
        name = re.sub(r"\.lora(_linear_layer)?\.down\.", ".lora_A.", name)
        name = re.sub(r"\.lora(_linear_layer)?\.up\.", ".lora_B.", name)
        if not name.startswith(("transformer.", "text_encoder.")) or not adapters.FACTOR.fullmatch(name):
            raise InputError(f"{path} has the tensor {name}, so it is no plain LoRA adapter for aMUSEd")
        if name.startswith(f"{part}."):
            factors[name.removeprefix(f"{part}.")] = tensor
    return factors


def save_adapter(folder: Path, parts: Parts, base: str) -> None:
    """Write the LoRA layers of `parts` as an adapter for diffusers, and record the name of its `base` model."""
    tensors = {}
    for part, module in (("transformer", parts.transformer), ("text_encoder", parts.text_encoder)):
        for name, layer in module.named_modules():
            if not isinstance(layer, LoRA):
                continue
            A = layer.A.detach()
            B = (layer.B * layer.scale).detach()  # diffusers takes the scale to be 1, so it is folded into B
            if isinstance(layer.base, nn.Embedding):
                tensors[f"{part}.{name}.lora_embedding_A"] = A
                tensors[f"{part}.{name}.lora_embedding_B"] = B
            else:
                tensors[f"{part}.{name}.lora_A.weight"] = A
                tensors[f"{part}.{name}.lora_B.weight"] = B
    write_tensors(tensors, folder / ADAPTER)
    write_json(folder / "nanovwm.json", asdict(replace(parts.metadata, base=base)))


# Saving


def save(folder: Path, parts: Parts) -> None:
    """Write a folder that both `load` and diffusers' `AmusedPipeline.from_pretrained` read."""
    uvit = parts.transformer.config
    transformer_config = asdict(uvit) | {
        "upsample": uvit.downsample,
        "micro_cond_embed_dim": MICRO_CONDITIONS * uvit.micro_cond_encode_dim,
        "_class_name": "UVit2DModel",
    }
    save_part(folder, "transformer", parts.transformer, transformer_config)

    text_encoder_config = asdict(parts.text_encoder.config) | {
        "model_type": "clip_text_model",
        "architectures": ["CLIPTextModelWithProjection"],
        "bos_token_id": None,
    }
    save_part(folder, "text_encoder", parts.text_encoder, text_encoder_config)

    save_vq(folder, parts.vqvae)
    parts.prompts.save(folder / "tokenizer")
    scheduler = {"_class_name": "AmusedScheduler", "mask_token_id": uvit.mask_id, "masking_schedule": parts.schedule}
    write_json(folder / "scheduler/scheduler_config.json", scheduler)
    write_json(folder / "nanovwm.json", asdict(parts.metadata))

    index = {
        "_class_name": "AmusedPipeline",
        "transformer": ["diffusers", "UVit2DModel"],
        "vqvae": ["diffusers", "VQModel"],
        "scheduler": ["diffusers", "AmusedScheduler"],
        "text_encoder": ["transformers", "CLIPTextModelWithProjection"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
    }
    write_json(folder / INDEX, index)


def save_part(folder: Path, part: str, module: nn.Module, config: dict[str, Any]) -> None:
    write_json(folder / part / "config.json", config)
    write_tensors(module.state_dict(), folder / part / f"{STEMS[part]}.safetensors")


def save_vq(folder: Path, vqvae: VQModel) -> None:
    stages = len(vqvae.config.block_out_channels)
    config = asdict(vqvae.config) | {
        "down_block_types": ["DownEncoderBlock2D"] * stages,
        "up_block_types": ["UpDecoderBlock2D"] * stages,
        "_class_name": "VQModel",
        "lookup_from_codebook": True,
    }
    if config["stem_stride"] == 1:  # diffusers has no such key, so it is written only where it matters
        del config["stem_stride"]
    save_part(folder, "vqvae", vqvae, config)
