"""A world model's folder: iVideoGPT's published layout, plus a `nanovwm.json` for what that layout lacks.

tokenizer/config.json      tokenizer/diffusion_pytorch_model.safetensors
transformer/config.json    transformer/model.safetensors
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from ..errors import InputError
from ..models.compressive_vq import CompressiveVQ, CompressiveVQConfig
from ..models.dynamics import Dynamics, TokenLayout
from ..models.llama import LlamaConfig
from .schema import build, require
from .weights import assign, find_folder, read_json, read_tensors, write_json, write_tensors

FORMAT_VERSION = 1
PUBLISHED_CLIP_FRAMES = 16
MAX_HORIZON = 1024
TOKENIZER = "tokenizer/diffusion_pytorch_model.safetensors"
TRANSFORMER = "transformer/model.safetensors"


@dataclass(frozen=True)
class DatasetInfo:
    """How a model's training data was read."""

    stride: int = 1
    camera: str | None = None
    action_mean: tuple[float, ...] = ()  # of a step's joined actions; empty takes actions as given
    action_std: tuple[float, ...] = ()
    held_out: tuple[str, ...] = ()  # fingerprints of the episodes kept out of training

    def __post_init__(self) -> None:
        require(self, 1, "stride")
        if len(self.action_mean) != len(self.action_std) or any(std <= 0 for std in self.action_std):
            raise ValueError("action_std must be positive, and as long as action_mean")


@dataclass(frozen=True)
class Metadata:
    format_version: int = FORMAT_VERSION
    horizon: int | None = None  # the future frames of a training clip
    reward_transform: Literal["none", "symlog"] = "none"
    datasets: dict[str, DatasetInfo] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require(self, 1, "horizon", maximum=MAX_HORIZON)


def find(source: str | Path) -> Path:
    folder = find_folder(source, ["nanovwm.json", "*/config.json", TOKENIZER, TRANSFORMER])
    if not (folder / "tokenizer").is_dir():
        raise InputError(f"{folder} has no tokenizer/ folder. Give a world model's folder, or a finished run's.")
    return folder


@contextmanager
def building(config: Path) -> Iterator[None]:
    """Build modules with no memory behind them, and blame `config` for what goes wrong."""
    try:
        with torch.device("meta"):
            yield
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{config} lacks the key {error}") from error
    except (ValueError, TypeError, AttributeError, RuntimeError) as error:
        raise InputError(f"{config}: {error}") from error


def load_tokenizer(folder: Path, dropout: float = 0.0) -> CompressiveVQ:
    with building(path := folder / "tokenizer/config.json"):
        tokenizer = CompressiveVQ(CompressiveVQConfig.from_dict(read_json(path)), dropout)
    assign(tokenizer, read_tensors(folder / TOKENIZER), folder / TOKENIZER)
    return tokenizer.eval()


def stored_part(dynamics: Dynamics) -> nn.Module:
    """A model with no heads is stored as a plain LLaMA, without the `llm.` prefix."""
    return dynamics if dynamics.action_size or dynamics.reward_linear is not None else dynamics.llm


def load_dynamics(folder: Path, layout: TokenLayout) -> Dynamics:
    if not (folder / "transformer").is_dir():
        raise InputError(f"{folder} holds a tokenizer but no transformer/. Train one with model.tokenizer={folder}")
    tensors = read_tensors(folder / TRANSFORMER)
    with building(path := folder / "transformer/config.json"):
        dynamics = Dynamics.for_weights(LlamaConfig.from_dict(read_json(path)), layout, tensors)
    prefixed = any(name.startswith("llm.") for name in tensors)
    assign(dynamics if prefixed else dynamics.llm, tensors, folder / TRANSFORMER)
    return dynamics.eval()


def load_metadata(folder: Path) -> Metadata:
    if not (path := folder / "nanovwm.json").exists():
        return Metadata()
    content = read_json(path)
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise InputError(f"{path} has format_version {version}; this release reads {FORMAT_VERSION}. Upgrade nanovwm.")
    try:
        return build(Metadata, content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def save(folder: Path, tokenizer: CompressiveVQ, dynamics: Dynamics | None, metadata: Metadata) -> None:
    """Write a model folder, with the config keys that diffusers and transformers need to read it."""
    stages = len(tokenizer.config.block_out_channels)
    config = asdict(tokenizer.config) | {
        "_class_name": "CompressiveVQModel",
        "down_block_types": ["DownEncoderBlock2D"] * stages,
        "up_block_types": ["UpDecoderBlock2D"] * stages,
    }
    write_json(folder / "tokenizer/config.json", config)
    write_tensors(tokenizer, folder / TOKENIZER)
    if dynamics is not None:
        llama = dynamics.llm.config
        config = asdict(llama) | {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "num_key_value_heads": llama.kv_heads,
            "head_dim": llama.head_size,
            "max_position_embeddings": dynamics.layout.length(metadata.horizon or PUBLISHED_CLIP_FRAMES),
            "bos_token_id": None,  # LLaMA's defaults are codes here, and would end `generate` early
            "eos_token_id": None,
        }
        write_json(folder / "transformer/config.json", config)
        write_tensors(stored_part(dynamics), folder / TRANSFORMER)
    write_json(folder / "nanovwm.json", asdict(metadata))
