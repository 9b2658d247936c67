"""A world model's folder: iVideoGPT's published layout, plus a `nanovwm.json` for what that layout lacks.

tokenizer/config.json      tokenizer/diffusion_pytorch_model.safetensors
transformer/config.json    transformer/model.safetensors

A LoRA adapter's folder opens too: its weights are its base's, with the adapter merged in.
"""

import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from torch import Tensor

from ..formats import adapters
from ..formats.schema import require
from ..formats.weights import (
    assign,
    building,
    find_folder,
    read_json,
    read_record,
    read_weights,
    sha256,
    stored_tensors,
    write_json,
    write_tensors,
)
from ..messages import InputError
from ..models.compressive_vq import CompressiveVQ, CompressiveVQConfig
from ..models.dynamics import Dynamics, TokenLayout
from ..models.llama import LlamaConfig

FORMAT_VERSION = 1
PUBLISHED_CLIP_FRAMES = 16
MAX_HORIZON = 1024
TOKENIZER = "tokenizer/diffusion_pytorch_model.safetensors"
TRANSFORMER = "transformer/model.safetensors"
TRANSFORMER_FOLDER = re.compile(r"[/\\]transformer[/\\]?$")  # as a base, peft names the one that transformers opened
EMBEDDINGS, HEAD = "llm.model.embed_tokens.weight", "llm.lm_head.weight"


@dataclass(frozen=True)
class DatasetInfo:
    """How one of a model's data sets was read, and how its actions reach the model."""

    stride: int = 1
    camera: str | None = None
    alignment: Literal["leads_from", "led_to"] | None = None
    upside_down: bool = False
    center_crop: bool = False
    action_size: int | None = None  # of a step's joined actions; None is all that the model takes
    action_offset: int = 0  # each data set of a mixture has its own inputs of the action layer, from here
    action_choices: int = 0  # of a discrete action, which goes in one-hot
    action_mean: tuple[float, ...] = ()  # empty takes actions as given
    action_std: tuple[float, ...] = ()
    action_low: tuple[float, ...] = ()  # the range that the data covers
    action_high: tuple[float, ...] = ()
    rewards: bool = True  # whether it had them
    held_out: tuple[str, ...] = ()  # fingerprints of the episodes kept out of training

    def __post_init__(self) -> None:
        require(self, 1, "stride")
        require(self, 0, "action_size", "action_offset", "action_choices")
        if len(self.action_mean) != len(self.action_std) or any(std <= 0 for std in self.action_std):
            raise ValueError("action_std must be positive, and as long as action_mean")
        if len(self.action_low) != len(self.action_high):
            raise ValueError("action_low must be as long as action_high")

    @property
    def discrete(self) -> bool | None:
        return True if self.action_choices else False if self.action_mean else None

    def inputs(self, total: int) -> slice:
        """Its part of an action layer's `total` inputs."""
        width = total if self.action_size is None else self.action_size * max(self.action_choices, 1)
        return slice(self.action_offset, self.action_offset + width)


@dataclass(frozen=True)
class Metadata:
    format_version: int = FORMAT_VERSION
    horizon: int | None = None  # the future frames of a training clip
    goal_conditioned: bool = False  # the first context frame is the goal
    decoding: Literal["autoregressive", "maskgit"] = "autoregressive"
    passes: int = 4  # a frame, with maskgit
    confidence_noise: float = 1.0
    reward_transform: Literal["none", "symlog"] = "none"
    datasets: dict[str, DatasetInfo] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(self, 1, "horizon", "passes", maximum=MAX_HORIZON)
        require(self, 0, "confidence_noise")


def find(source: str | Path) -> Path:
    patterns = [f"{part}/*.{kind}" for part in ("tokenizer", "transformer") for kind in ("json", "safetensors")]
    folder = find_folder(source, [*patterns, "nanovwm.json", "adapter_*"])
    if (folder / "vqvae").is_dir() or (folder / "pytorch_lora_weights.safetensors").exists():
        raise InputError(f"{source} is a text-to-image model, and no world model. Sample it with --prompt.")
    if not (folder / "tokenizer").is_dir() and not adapters.is_adapter(folder):
        raise InputError(f"{folder} has no tokenizer/ folder. Give a world model's folder, or a finished run's.")
    return folder


def read_part(file: Path) -> tuple[dict[str, Tensor], Path]:
    """`file`, or the same weights in shards or as a .bin."""
    return read_weights(file.parent, file.stem, "pytorch_model")


def over_base(folder: Path) -> tuple[adapters.Adapter, Path, bool]:
    """The adapter in `folder`, its base's folder, and whether it adapts the transformer and not the tokenizer."""
    adapter = adapters.read_adapter(folder)
    base = adapters.with_bases(folder, lambda name: find(TRANSFORMER_FOLDER.sub("", name)))[1]
    if adapters.is_adapter(base):
        raise InputError(f"{folder}: its base {base} is an adapter too. Use the run's model/, where they are merged.")
    return adapter, base, any(name.startswith(("model.", "lm_head.", "llm.")) for name in adapter.tensors)


def file_hashes(folder: Path) -> dict[str, str]:
    """The SHA-256 of each weight file that the model is made from."""
    hashes = file_hashes(over_base(folder)[1]) if adapters.is_adapter(folder) else {}
    files = (*folder.glob("tokenizer/*"), *folder.glob("transformer/*"), *folder.glob("adapter_model.*"))
    weights = (file for file in sorted(files) if file.suffix in (".safetensors", ".bin"))
    return hashes | {file.relative_to(folder).as_posix(): sha256(file) for file in weights}


def load_tokenizer(folder: Path, dropout: float = 0.0, context_frames: int | None = None) -> CompressiveVQ:
    """With fewer `context_frames` than it was trained for, the tokenizer keeps the positions of the last ones."""
    if adapters.is_adapter(folder) and not (folder / TOKENIZER).exists():
        adapter, base, for_transformer = over_base(folder)
        tensors, file = read_part(base / TOKENIZER)
        if not for_transformer:
            tensors, file = adapter.merged(tensors), adapter.path
        if context_frames is None and (own := folder / "tokenizer/config.json").exists():
            context_frames = read_json(own).get("context_length")
        folder = base
    else:
        tensors, file = read_part(folder / TOKENIZER)
    with building(path := folder / "tokenizer/config.json"):
        config = CompressiveVQConfig.from_dict(read_json(path))
        trained, kept = config.context_length, context_frames or config.context_length
        if kept > trained:
            raise InputError(f"model.context_frames is {kept}, but {folder} has {trained}. A context can only shrink.")
        tokenizer = CompressiveVQ(replace(config, context_length=kept), dropout)
    shortened = {name: t[len(t) - len(t) * kept // trained :] for name, t in tensors.items() if "kv_pos_emb" in name}
    assign(tokenizer, tensors | shortened, file)
    return tokenizer.eval()


def load_dynamics(folder: Path, layout: TokenLayout) -> Dynamics:
    adapter, base, for_transformer = over_base(folder) if adapters.is_adapter(folder) else (None, folder, True)
    if not for_transformer or not (base / "transformer").is_dir():
        raise InputError(f"{folder} holds a tokenizer but no transformer/. Train one with model.tokenizer={folder}")
    tensors, file = read_part(base / TRANSFORMER)
    if not any(name.startswith("llm.") for name in tensors):
        tensors = {f"llm.{name}": tensor for name, tensor in tensors.items()}
    with building(path := base / "transformer/config.json"):
        config = LlamaConfig.from_dict(read_json(path))
    if adapter is not None:
        if (folder / "nanovwm.json").exists():  # our adapters carry all of their heads
            tensors = {name: tensor for name, tensor in tensors.items() if name.startswith("llm.")}
        if config.tie_word_embeddings and EMBEDDINGS in tensors:  # each of the two may have an update of its own
            tensors, config = tensors | {HEAD: tensors[EMBEDDINGS].clone()}, replace(config, tie_word_embeddings=False)
        prefixed = any(name.startswith("llm.") for name in adapter.tensors)
        tensors, file = adapter.merged(tensors, "" if prefixed else "llm."), adapter.path
    with building(path):
        dynamics = Dynamics.for_weights(config, layout, tensors)
    assign(dynamics, tensors, file)
    return dynamics.eval()


def load_metadata(folder: Path) -> Metadata:
    own = read_record(folder / "nanovwm.json", Metadata)
    return own or (load_metadata(over_base(folder)[1]) if adapters.is_adapter(folder) else Metadata())


def save_tokenizer(folder: Path, tokenizer: CompressiveVQ, weights: bool = True) -> None:
    """The configs that we write have the keys that diffusers and transformers need, too."""
    stages = len(tokenizer.config.block_out_channels)
    config = asdict(tokenizer.config) | {
        "_class_name": "CompressiveVQModel",
        "down_block_types": ["DownEncoderBlock2D"] * stages,
        "up_block_types": ["UpDecoderBlock2D"] * stages,
    }
    write_json(folder / "tokenizer/config.json", config)
    if weights:
        write_tensors(stored_tensors(tokenizer), folder / TOKENIZER)


def save_dynamics(folder: Path, dynamics: Dynamics, horizon: int) -> None:
    llm = dynamics.llm
    config = asdict(llm.config) | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_key_value_heads": llm.config.kv_heads,
        "head_dim": llm.config.head_size,
        "tie_word_embeddings": llm.lm_head.weight is llm.model.embed_tokens.weight,  # merging LoRA may untie them
        "max_position_embeddings": dynamics.layout.length(horizon),
        "bos_token_id": None,  # LLaMA's defaults are codes here, and would end `generate` early
        "eos_token_id": None,
    }
    write_json(folder / "transformer/config.json", config)
    has_heads = dynamics.action_size or dynamics.reward_linear is not None  # if not, it is stored as a plain LLaMA
    write_tensors(stored_tensors(dynamics if has_heads else llm), folder / TRANSFORMER)


def save_metadata(folder: Path, metadata: Metadata) -> None:
    write_json(folder / "nanovwm.json", asdict(metadata))
