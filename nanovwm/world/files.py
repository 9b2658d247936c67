"""Load and save a world model's folder: iVideoGPT's published layout, plus a nanovwm.json for what that layout lacks.

    tokenizer/config.json      tokenizer/diffusion_pytorch_model.safetensors
    transformer/config.json    transformer/model.safetensors
    goal_cost/config.json      goal_cost/model.safetensors      (optional)
    agent/config.json          agent/model.safetensors          (optional)
    nanovwm.json

A LoRA adapter's folder loads too, as its base model with the adapter merged in. docs/formats.md describes every file.
"""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import TypeVar

from torch import Tensor

from ..data.episodes import MAX_SIDE
from ..formats import adapters
from ..formats.schema import require
from ..formats.weights import (
    assign,
    building,
    digest,
    find_folder,
    read_config,
    read_json,
    read_record,
    read_weights,
    sha256,
    stored_tensors,
    write_json,
    write_tensors,
)
from ..messages import InputError
from ..models.agent import Agent, AgentConfig, input_size
from ..models.compressive_vq import CompressiveVQ, CompressiveVQConfig
from ..models.dynamics import Dynamics, TokenLayout
from ..models.goal_cost import GoalCost, GoalCostConfig
from ..models.llama import LlamaConfig
from ..models.lora import merged_copy
from ..models.published import published_metadata
from ..models.simulator import Simulator, dynamics_class, dynamics_weights
from ..models.spaces import FORMAT_VERSION, Metadata

T = TypeVar("T")
MAX_HORIZON = 1024
TOKENIZER = "tokenizer/diffusion_pytorch_model.safetensors"
TRANSFORMER = "transformer/model.safetensors"
GOAL_COST = "goal_cost/model.safetensors"
AGENT = "agent/model.safetensors"
# peft records the folder that transformers opened as an adapter's base, and that is MODEL/transformer.
TRANSFORMER_FOLDER = re.compile(r"[/\\]transformer[/\\]?$")
EMBEDDINGS = "llm.model.embed_tokens.weight"
HEAD = "llm.lm_head.weight"


def find(source: str | Path) -> Path:
    """Return the folder of a world model or its adapter, given that folder, a run folder or a Hub id."""
    patterns = [
        "tokenizer/*.json",
        "tokenizer/*.safetensors",
        "transformer/*.json",
        "transformer/*.safetensors",
        "goal_cost/*",
        "agent/*",
        "nanovwm.json",
        "adapter_*",
    ]
    folder = find_folder(source, patterns)
    if (folder / "vqvae").is_dir() or (folder / adapters.DIFFUSERS_WEIGHTS).exists():
        raise InputError(f"{source} is a text-to-image model, and no world model. Sample it with --prompt.")
    if not (folder / "tokenizer").is_dir() and not adapters.is_adapter(folder):
        raise InputError(f"{folder} has no tokenizer/ folder. Give a world model's folder, or a finished run's.")
    return folder


def read_part(file: Path) -> tuple[dict[str, Tensor], Path]:
    """Return the tensors of `file`, or of the same weights in shards or as a .bin, and the file that was found."""
    return read_weights(file.parent, file.stem, "pytorch_model")


def base_hashes(folder: Path, file: str) -> dict[str, str]:
    """Return what an adapter records of one `file`, TOKENIZER or TRANSFORMER, of its base in `folder`."""
    tensors, _ = read_part(folder / file)
    return {Path(file).parent.name: digest(tensors)}


def _find_base(name: str) -> Path:
    """Return the folder of the world model that an adapter names as its base."""
    return find(TRANSFORMER_FOLDER.sub("", name))


def over_base(folder: Path) -> tuple[adapters.Adapter, Path, bool]:
    """Return the adapter in `folder`, its base's folder, and whether it adapts the transformer (else the tokenizer)."""
    adapter = adapters.read_adapter(folder)
    base = adapters.with_bases(folder, _find_base)[1]
    if adapters.is_adapter(base):
        raise InputError(f"{folder}: its base {base} is an adapter too. Use the run's model/, where they are merged.")
    adapts_transformer = any(name.startswith(("model.", "lm_head.", "llm.")) for name in adapter.tensors)
    return adapter, base, adapts_transformer


def file_hashes(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each weights file that the model is made from, including those of an adapter's base."""
    hashes = {}
    if adapters.is_adapter(folder):
        _, base, _ = over_base(folder)
        hashes = file_hashes(base)
    files: list[Path] = []
    for pattern in ("tokenizer/*", "transformer/*", "goal_cost/*", "agent/*", "adapter_model.*"):
        files += folder.glob(pattern)
    for file in sorted(files):
        if file.suffix in (".safetensors", ".bin"):
            hashes[file.relative_to(folder).as_posix()] = sha256(file)
    return hashes


def _shorten_context(tensors: dict[str, Tensor], kept: int, trained: int) -> dict[str, Tensor]:
    """Return a tokenizer's tensors with position embeddings for only the last `kept` of `trained` context frames."""
    shortened = dict(tensors)
    for name, tensor in tensors.items():
        if "kv_pos_emb" in name:  # one row per position, frame after frame
            kept_rows = len(tensor) * kept // trained
            shortened[name] = tensor[len(tensor) - kept_rows :]
    return shortened


def load_tokenizer(folder: Path, dropout: float = 0.0, context_frames: int | None = None) -> CompressiveVQ:
    """Return the video tokenizer of a model or an adapter, in eval mode.

    With fewer `context_frames` than it was trained for, it keeps the position embeddings of the last frames.
    """
    if adapters.is_adapter(folder) and not (folder / TOKENIZER).exists():
        adapter, base, adapts_transformer = over_base(folder)
        adapters.check_base(folder, base, lambda: base_hashes(base, TOKENIZER))
        tensors, file = read_part(base / TOKENIZER)
        if not adapts_transformer:
            tensors = adapter.merged(tensors)
            file = adapter.path
        own_config = folder / "tokenizer/config.json"  # it may have been trained with a shorter context
        if context_frames is None and own_config.exists():
            context_frames = read_json(own_config).get("context_length")
        folder = base
    else:
        tensors, file = read_part(folder / TOKENIZER)

    config_path = folder / "tokenizer/config.json"
    with building(config_path):
        config = CompressiveVQConfig.from_dict(read_json(config_path))
        trained = config.context_length
        kept = context_frames or trained
        if kept > trained:
            raise InputError(f"model.context_frames is {kept}, but {folder} has {trained}. A context can only shrink.")
        tokenizer = CompressiveVQ(replace(config, context_length=kept), dropout)
    assign(tokenizer, _shorten_context(tensors, kept, trained), file)
    return tokenizer.eval()


def _merge_into_transformer(
    folder: Path, adapter: adapters.Adapter, tensors: dict[str, Tensor], config: LlamaConfig
) -> tuple[dict[str, Tensor], LlamaConfig]:
    """Return the base transformer's `tensors` and `config` after merging in the `adapter` from `folder`."""
    if (folder / "nanovwm.json").exists():  # nanovwm's adapters carry all of their heads, so drop the base's
        tensors = {name: tensor for name, tensor in tensors.items() if name.startswith("llm.")}
    if config.tie_word_embeddings and EMBEDDINGS in tensors:  # untie them, as each may have an update of its own
        tensors = tensors | {HEAD: tensors[EMBEDDINGS].clone()}
        config = replace(config, tie_word_embeddings=False)
    has_prefix = any(name.startswith("llm.") for name in adapter.tensors)
    prefix = "" if has_prefix else "llm."
    return adapter.merged(tensors, prefix), config


def load_dynamics(folder: Path, layout: TokenLayout) -> Dynamics:
    """Return the transformer of a model or an adapter, in eval mode. Its tensors say which heads it has."""
    adapter = None
    base = folder
    adapts_transformer = True
    if adapters.is_adapter(folder):
        adapter, base, adapts_transformer = over_base(folder)
    if not adapts_transformer or not (base / "transformer").is_dir():
        raise InputError(f"{folder} holds a tokenizer but no transformer/. Train one with model.tokenizer={folder}")

    tensors, file = read_part(base / TRANSFORMER)
    tensors = dynamics_weights(tensors)
    config_path = base / "transformer/config.json"
    with building(config_path):
        config = LlamaConfig.from_dict(read_json(config_path))
    if adapter is not None:
        adapters.check_base(folder, base, lambda: base_hashes(base, TRANSFORMER))
        tensors, config = _merge_into_transformer(folder, adapter, tensors, config)
        file = adapter.path

    with building(config_path):
        dynamics = dynamics_class(load_metadata(folder)).for_weights(config, layout, tensors)
    assign(dynamics, tensors, file)
    return dynamics.eval()


def load_goal_cost(folder: Path, layout: TokenLayout) -> GoalCost | None:
    """Return the model's learned goal cost, if it has one. An adapter that keeps its base's codes keeps that too."""
    if adapters.is_adapter(folder):
        _, base, adapts_transformer = over_base(folder)
        if not adapts_transformer or (folder / TOKENIZER).exists():
            return None
        folder = base
    config_path = folder / "goal_cost/config.json"
    config = addition_config(GoalCostConfig, config_path, folder / GOAL_COST)
    if config is None:
        return None
    if (config.frame_tokens, config.codebook_size) != (layout.frame_tokens, layout.dynamics_codes):
        raise InputError(
            f"{config_path.parent} was trained on another tokenizer's codes. Remove it, or train it again."
        )
    with building(config_path):
        goal_cost = GoalCost(config)
    assign(goal_cost, *read_part(folder / GOAL_COST))
    return goal_cost.eval()


def load_agent(folder: Path, model: Simulator) -> Agent | None:
    """Return the policy and the value in `folder`, if it has any. They must suit `model`."""
    config_path = folder / "agent/config.json"
    config = addition_config(AgentConfig, config_path, folder / AGENT)
    if config is None:
        return None
    fits_actions = len(config.low) == len(config.high) == model.action_size / model.dataset.stride
    fits_actions = fits_actions and config.choices == model.actions.choices
    if model.metadata.decoding != "one_pass" or config.inputs != input_size(model) or not fits_actions:
        raise InputError(f"{config_path.parent} was trained on other codes or actions. Remove it, or train it again.")
    with building(config_path):
        agent = Agent(config)
    assign(agent, *read_part(folder / AGENT))
    return agent.eval()


def addition_config(kind: type[T], file: Path, weights: Path) -> T | None:
    """Return the config in `file` of a goal cost or an agent, or None if neither it nor the `weights` exist."""
    if not file.exists() and not weights.exists():
        return None
    return read_config(file, kind)


def load_metadata(folder: Path) -> Metadata:
    """Return the folder's nanovwm.json. An adapter without one takes its base's, and a model the published one's."""
    metadata = read_record(folder / "nanovwm.json", Metadata)
    if metadata is not None:
        try:
            return checked_metadata(metadata)
        except InputError as error:
            raise InputError(f"{folder / 'nanovwm.json'}: {error}") from error
    if adapters.is_adapter(folder):
        _, base, _ = over_base(folder)
        return replace(load_metadata(base), lineage_complete=False)  # it doesn't say what it was trained on
    return published_metadata(folder, read_json(folder / "tokenizer/config.json").get("context_length", 1))


def checked_metadata(metadata: Metadata) -> Metadata:
    """Return `metadata`, or raise an error that begins with the key whose value is out of range."""
    require(metadata, 1, "horizon", "passes", maximum=MAX_HORIZON)
    require(metadata, 0, "confidence_noise")
    require(metadata, 0, "overlap", maximum=2 * MAX_HORIZON)
    for dataset in metadata.datasets.values():
        require(dataset, 1, "stride")
        require(dataset, 0, "action_size", "action_offset", "action_choices", "state_offset")
        size = dataset.collected_size
        if len(size) not in (0, 2) or not all(1 <= side <= MAX_SIDE for side in size):
            raise InputError(f"collected_size must be empty, or a height and a width from 1 to {MAX_SIDE}")
        for name, space in (("action", dataset.actions), ("state", dataset.states)):
            if len(space.mean) != len(space.std) or any(std <= 0 for std in space.std):
                raise InputError(f"{name}_std must be positive, and as long as {name}_mean")
            if len(space.low) != len(space.high):
                raise InputError(f"{name}_low must be as long as {name}_high")
        if not len(dataset.state_low) == len(dataset.state_change) == len(dataset.state_mean):
            raise InputError("state_low and state_change must be as long as state_mean")
    return metadata


def save_tokenizer(folder: Path, tokenizer: CompressiveVQ, weights: bool = True) -> None:
    """Write tokenizer/, or only its config if not `weights`. The config also has the keys that diffusers needs."""
    stages = len(tokenizer.config.block_out_channels)
    config = asdict(tokenizer.config) | {
        "_class_name": "CompressiveVQModel",
        "down_block_types": ["DownEncoderBlock2D"] * stages,
        "up_block_types": ["UpDecoderBlock2D"] * stages,
    }
    write_json(folder / "tokenizer/config.json", config)
    if weights:
        write_tensors(stored_tensors(merged_copy(tokenizer)), folder / TOKENIZER)


def save_dynamics(folder: Path, dynamics: Dynamics, horizon: int) -> None:
    """Write transformer/, with any LoRA merged in. The config also has the keys that transformers needs."""
    dynamics = merged_copy(dynamics)
    llm = dynamics.llm
    config = asdict(llm.config) | {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_key_value_heads": llm.config.kv_heads,
        "head_dim": llm.config.head_size,
        "tie_word_embeddings": llm.lm_head.weight is llm.model.embed_tokens.weight,  # merging LoRA may untie them
        "max_position_embeddings": dynamics.layout.length(horizon),
        "bos_token_id": None,  # LLaMA's default ids are ordinary codes here, and would end `generate` early
        "eos_token_id": None,
    }
    write_json(folder / "transformer/config.json", config)
    has_heads = any(layer is not llm for layer in dynamics.children())
    module = dynamics if has_heads else llm  # without heads, it is stored as a plain LLaMA
    write_tensors(stored_tensors(module), folder / TRANSFORMER)


def save_addition(folder: Path, network: GoalCost | Agent) -> None:
    """Write goal_cost/ or agent/."""
    file = folder / (AGENT if isinstance(network, Agent) else GOAL_COST)
    write_json(file.with_name("config.json"), asdict(network.config))
    write_tensors(stored_tensors(network), file)


def save_metadata(folder: Path, metadata: Metadata) -> None:
    """Write nanovwm.json."""
    write_json(folder / "nanovwm.json", asdict(metadata) | {"format_version": FORMAT_VERSION})
