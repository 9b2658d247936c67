"""An aMUSEd folder, in diffusers' layout, and its LoRA adapters.

transformer/  vqvae/  text_encoder/    each with a config.json and its weights
tokenizer/  scheduler/  model_index.json
nanovwm.json                           optional: how to sample it, and an adapter's base
"""

import json
import re
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ..formats import adapters
from ..formats.splitting import BYTES
from ..formats.tokenizer import CLIP_END, CLIP_START, Tokenizer, clip_spec
from ..formats.weights import (
    assign,
    building,
    find_folder,
    read_json,
    read_record,
    read_tensors,
    read_weights,
    replacing,
    write_json,
    write_tensors,
)
from ..messages import InputError, brief
from ..models.clip import CLIPText, CLIPTextConfig
from ..models.lora import LoRA, LoRAConfig
from ..models.vq import VQConfig, VQModel
from .uvit import MICRO_CONDITIONS, UViT, UViTConfig

M = TypeVar("M", bound=nn.Module)
FORMAT_VERSION = 1
INDEX = "model_index.json"
ADAPTER = adapters.DIFFUSERS_WEIGHTS
STEMS = {"transformer": "diffusion_pytorch_model", "vqvae": "diffusion_pytorch_model", "text_encoder": "model"}


@dataclass(frozen=True)
class Prompts:
    """CLIP's tokenizer: a start token, the text cut to fit, an end token, and padding."""

    vocab: dict[str, int]
    merges: list[str]
    settings: dict[str, Any]  # tokenizer_config.json

    def special(self, role: str) -> str:
        token = self.settings.get(f"{role}_token") or (CLIP_START if role == "bos" else CLIP_END)
        return token["content"] if isinstance(token, dict) else token


class PromptEncoder:
    def __init__(self, prompts: Prompts, positions: int) -> None:
        length = min(prompts.settings.get("model_max_length", positions), positions)
        names = [prompts.special(role) for role in ("bos", "eos", "pad")]
        by_id = prompts.settings.get("added_tokens_decoder", {})
        listed = {token["content"]: token | {"id": int(number)} for number, token in by_id.items()}
        added = {name: {"content": name, "id": prompts.vocab[name]} for name in names if name not in listed} | listed
        self.tokenizer = Tokenizer(clip_spec(prompts.vocab, prompts.merges, list(added.values())))
        (self.start, self.end, self.pad), self.length = (added[name]["id"] for name in names), length

    def __call__(self, texts: list[str]) -> Tensor:
        rows = [[self.start, *self.tokenizer.encode(text)[: self.length - 2], self.end] for text in texts]
        return torch.tensor([row + [self.pad] * (self.length - len(row)) for row in rows])


@dataclass(frozen=True)
class Metadata:
    format_version: int = FORMAT_VERSION
    guidance: float = 10.0  # the defaults are the published models'
    confidence_noise: float = 2.0
    base: str | None = None  # of an adapter


class Parts(NamedTuple):
    transformer: UViT
    text_encoder: CLIPText
    vqvae: VQModel
    prompts: Prompts
    schedule: str = "cosine"
    metadata: Metadata = Metadata()


def byte_prompts(length: int) -> Prompts:
    """For a new model: a token a byte, so it needs no training and takes any text."""
    tokens = [*BYTES, *(f"{character}</w>" for character in BYTES), CLIP_START, CLIP_END]
    return Prompts({token: number for number, token in enumerate(tokens)}, [], {"model_max_length": length})


def find(source: str | Path) -> Path:
    """From the Hub, half-precision files are fetched only where a repository has no others."""
    for ending in (".safetensors", ".fp16.safetensors"):
        weights = [f"{part}/{stem}{tail}" for part, stem in STEMS.items() for tail in (ending, "-*.safetensors")]
        folder = find_folder(source, ["*.json", "tokenizer/*", ADAPTER, *weights])
        if (folder / ADAPTER).exists() or any(folder.glob("vqvae/*.safetensors")):
            break
    if not (folder / "vqvae").is_dir() and not (folder / ADAPTER).exists():
        raise InputError(
            f"{folder} has no vqvae/ folder, so it is no text-to-image model. A world model takes --input."
        )
    return folder


def load_part(folder: Path, part: str, make: Callable[[dict[str, Any]], M], adapter: Path | None = None) -> M:
    with building(path := folder / part / "config.json"):
        module = make(read_json(path))
    tensors, file = read_weights(folder / part, STEMS[part], "pytorch_model")
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith(".position_ids")}
    assign(module, with_adapter(tensors, adapter, part, folder) if adapter else tensors, file)
    return module.eval()


def load_vq(folder: Path) -> VQModel:
    defaults = {"layers_per_block": 1, "latent_channels": 3, "num_vq_embeddings": 256}  # diffusers'
    return load_part(folder, "vqvae", lambda config: VQModel(VQConfig.from_dict(defaults | config)))


def load_prompts(folder: Path) -> Prompts:
    settings = read_json(folder / "tokenizer_config.json")
    if (folder / "special_tokens_map.json").exists():
        settings = read_json(folder / "special_tokens_map.json") | settings
    try:
        if (folder / "merges.txt").exists():
            lines = (folder / "merges.txt").read_text("utf-8-sig").split("\n")
            vocab, merges = read_json(folder / "vocab.json"), [m for m in lines if m and not m.startswith("#version")]
        else:
            spec = read_json(folder / "tokenizer.json")
            vocab = spec["model"]["vocab"]
            merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in spec["model"]["merges"]]
            settings["added_tokens_decoder"] = {str(token.pop("id")): token for token in spec["added_tokens"]}
        PromptEncoder(prompts := Prompts(vocab, merges, settings), 77)(["check"])
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{folder} is not a CLIP tokenizer: {type(error).__name__} {brief(error)}") from error
    return prompts


def load(folder: Path, adapter: Path | None = None, dropout: float = 0.0) -> Parts:
    """`folder` is a model's, or that of an adapter which names its base."""
    metadata = read_record(folder / "nanovwm.json", Metadata) or Metadata()
    if not (folder / "vqvae").is_dir():
        _, *bases = [folder] if adapter else adapters.with_bases(folder, find)
        if len(bases) != 1 or not (bases[0] / "vqvae").is_dir():
            raise InputError(f"{folder} is an adapter. Give its base as the model, and it as --adapter or adapter=.")
        return load(bases[0], folder / ADAPTER, dropout)._replace(metadata=replace(metadata, base=None))
    if not (folder / "transformer").is_dir():
        raise InputError(f"{folder} holds a vqvae/ but no transformer/. Train one with model.tokenizer={folder}")
    parts = Parts(
        load_part(folder, "transformer", lambda config: UViT(UViTConfig.from_dict(config), dropout), adapter),
        load_part(folder, "text_encoder", lambda config: CLIPText(CLIPTextConfig.from_dict(config)), adapter),
        load_vq(folder),
        load_prompts(folder / "tokenizer"),
        (scheduler := read_json(folder / "scheduler/scheduler_config.json")).get("masking_schedule", "cosine"),
        metadata,
    )
    uvit, clip = parts.transformer.config, parts.text_encoder.config
    for what, found, wanted in (
        ("mask_token_id", scheduler.get("mask_token_id"), [uvit.vocab_size - 1]),
        ("masking_schedule", parts.schedule, ["cosine", "linear"]),
        ("codebook_size", uvit.codebook_size, [parts.vqvae.config.num_vq_embeddings]),
        ("encoder_hidden_size", uvit.encoder_hidden_size, [clip.hidden_size]),
        ("cond_embed_dim", uvit.cond_embed_dim, [clip.projection_dim]),
        ("the tokenizer's last id", max(parts.prompts.vocab.values()), range(clip.vocab_size)),
    ):
        if found not in wanted:
            raise InputError(f"{folder}: {what} is {found!r}, but its other parts need one of {wanted}")
    return parts


def with_adapter(tensors: dict[str, Tensor], path: Path, part: str, base: Path) -> dict[str, Tensor]:
    """Merge `part`'s share of an adapter. As in diffusers, its scale is 1 unless the file's metadata gives another."""
    stored, factors = read_tensors(path), {}
    for name, tensor in stored.items():
        name = re.sub(r"\.lora(_linear_layer)?\.(down|up)\.", lambda m: f".lora_{'AB'[m[2] == 'up']}.", name)
        if not name.startswith(("transformer.", "text_encoder.")) or not adapters.FACTOR.fullmatch(name):
            raise InputError(f"{path} has the tensor {name}, so it is no plain LoRA adapter for aMUSEd")
        if name.startswith(f"{part}."):
            factors[name.removeprefix(f"{part}.")] = tensor
    with safe_open(path, "pt") as file:
        said = json.loads((file.metadata() or {}).get("lora_adapter_metadata", "{}"))
    if refused := [key for key in adapters.UNSUPPORTED if said.get(f"{part}.{key}")]:
        raise InputError(f"{path}: {refused[0]} is set, but only plain LoRA is supported")
    rank = next((len(tensor) for name, tensor in factors.items() if "_A" in name), 1)
    config = LoRAConfig(rank, said.get(f"{part}.lora_alpha"), rslora=said.get(f"{part}.use_rslora", False))
    return adapters.Adapter(path, str(base), config, factors).merged(tensors)


def save_adapter(folder: Path, parts: Parts, base: str) -> None:
    """The scale goes into B, since diffusers takes it to be 1."""
    tensors = {}
    for part in ("transformer", "text_encoder"):
        for name, layer in getattr(parts, part).named_modules():
            if isinstance(layer, LoRA):
                key = "lora_embedding_{}" if isinstance(layer.base, nn.Embedding) else "lora_{}.weight"
                for letter, factor in (("A", layer.A), ("B", layer.B * layer.scale)):
                    tensors[f"{part}.{name}.{key.format(letter)}"] = factor.detach()
    write_tensors(tensors, folder / ADAPTER)
    write_json(folder / "nanovwm.json", asdict(replace(parts.metadata, base=base)))


def save_part(folder: Path, part: str, module: nn.Module, config: dict[str, Any]) -> None:
    write_json(folder / part / "config.json", config)
    write_tensors(module.state_dict(), folder / part / f"{STEMS[part]}.safetensors")


def save_vq(folder: Path, vqvae: VQModel) -> None:
    config, stages = asdict(vqvae.config), len(vqvae.config.block_out_channels)
    config |= {"down_block_types": ["DownEncoderBlock2D"] * stages, "up_block_types": ["UpDecoderBlock2D"] * stages}
    if config["stem_stride"] == 1:  # which diffusers doesn't know
        del config["stem_stride"]
    save_part(folder, "vqvae", vqvae, config | {"_class_name": "VQModel", "lookup_from_codebook": True})


def save(folder: Path, parts: Parts) -> None:
    uvit, prompts = parts.transformer.config, parts.prompts
    derived = {"upsample": uvit.downsample, "micro_cond_embed_dim": MICRO_CONDITIONS * uvit.micro_cond_encode_dim}
    save_part(folder, "transformer", parts.transformer, asdict(uvit) | derived | {"_class_name": "UVit2DModel"})
    names = {"model_type": "clip_text_model", "architectures": ["CLIPTextModelWithProjection"], "bos_token_id": None}
    save_part(folder, "text_encoder", parts.text_encoder, asdict(parts.text_encoder.config) | names)
    save_vq(folder, parts.vqvae)
    write_json(folder / "tokenizer/vocab.json", prompts.vocab)
    write_json(folder / "tokenizer/tokenizer_config.json", prompts.settings | {"tokenizer_class": "CLIPTokenizer"})
    with replacing(folder / "tokenizer/merges.txt") as file:
        file.write_text("".join(f"{line}\n" for line in ("#version: 0.2", *prompts.merges)), "utf-8")
    scheduler = {
        "_class_name": "AmusedScheduler",
        "mask_token_id": uvit.vocab_size - 1,
        "masking_schedule": parts.schedule,
    }
    write_json(folder / "scheduler/scheduler_config.json", scheduler)
    classes = {
        "transformer": ["diffusers", "UVit2DModel"],
        "vqvae": ["diffusers", "VQModel"],
        "scheduler": ["diffusers", "AmusedScheduler"],
        "text_encoder": ["transformers", "CLIPTextModelWithProjection"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
    }
    write_json(folder / "nanovwm.json", asdict(parts.metadata))
    write_json(folder / INDEX, {"_class_name": "AmusedPipeline"} | classes)
