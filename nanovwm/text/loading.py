"""Load an LLM or VLM from a checkpoint folder as transformers writes it, or a LoRA adapter on one.

What differs between model families is in families/. This file does what they share: find the files, choose the chat
template, add missing tokens, merge adapters, and read the generation settings.

The weights stay memory-mapped from their files, in their own precision, until the caller copies them. So loading takes
next to no memory, and under FSDP each rank reads only its own shard.
"""

import importlib
import re
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from ..formats import adapters
from ..formats.schema import build, require, suggest
from ..formats.tokenizer import has_tokenizer, read_tokenizer
from ..formats.weights import (
    assign,
    building,
    digest,
    find_folder,
    read_json,
    read_optional_json,
    read_record,
    read_weights,
)
from ..messages import InputError
from .chat import FORMATS, Chat
from .families import Family, Files
from .generation import GenerationConfig
from .overrides import Overrides

# From config.json's `model_type` to the file in families/. Each is imported only when needed, so any can be deleted.
FAMILIES = {
    "llama": "llama",
    "idefics3": "smolvlm",
    "otter": "otter",
    "flamingo": "otter",
    "idefics": "idefics",
    "fuyu": "fuyu",
    "florence2": "florence",
}
SMALL_FILES = ["*.json", "*.model", "*.jinja"]  # what to download besides the weights: configs and the tokenizer
Part = Literal["vision", "connector", "language", "embeddings", "head"]
PARTS: tuple[Part, ...] = get_args(Part)


@dataclass(frozen=True)
class Split:
    """Which data a model trained on and how it was split, so that eval.py can find the held-out part."""

    fingerprint: str = ""
    holdout: float = 0.0
    test: float = 0.0
    split_seed: int = 0


@dataclass(frozen=True)
class Metadata:
    """The contents of nanovwm.json: how the model was prompted in training."""

    format_version: int = 1
    format: str | None = None  # a key of chat.FORMATS
    resolution: int | None = None
    answer_marker: bool = True
    clip_frames: int = 32  # the most frames to take from a video
    prompts: dict[str, str] = field(default_factory=dict)  # for a table of labels: the column that each prompt asks for
    image_column: str = "image"
    split: Split = field(default_factory=Split)

    def __post_init__(self) -> None:
        require(self, 1, "resolution", "clip_frames", maximum=4096)


@dataclass
class Parts:
    """A loaded model (`family.model`), with everything needed to prompt it, generate with it and save it."""

    family: Family
    files: Files  # without the tensors, which are in the model
    metadata: Metadata
    chat: Chat
    rules: GenerationConfig  # the generation settings
    new_ids: list[int]  # the tokens that were added while loading

    def part_of(self, name: str) -> str:
        """Return which of `PARTS` the layer or parameter called `name` belongs to."""
        model = self.family.model
        patterns = {
            "embeddings": rf"^{model.table}\b",
            "head": rf"^{model.head}\b",
            "vision": self.family.vision,
            "connector": self.family.connector,
        }
        for part, pattern in patterns.items():
            if re.search(pattern, name):
                return part
        return "language"


def find(source: str | Path) -> Path:
    """Return the local folder of a model, run, adapter or Hub id. Pickled weights are downloaded as a last resort."""
    folder = find_folder(source, [*SMALL_FILES, "model*.safetensors", "adapter_model.safetensors"])
    is_local = Path(source).expanduser().exists()
    if is_local or any(folder.glob("*.safetensors")):
        return folder
    return find_folder(source, ["pytorch_model*.bin", "adapter_model.bin"])


def family_module(config: dict[str, Any], path: Path) -> ModuleType:
    """Import the file in families/ that reads and writes this config.json's `model_type`."""
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        supported = ", ".join(FAMILIES)
        raise InputError(f"{path}: model_type is {model_type}, but those that answer in text are: {supported}")
    return importlib.import_module(f".families.{FAMILIES[model_type]}", __package__)


def read_files(folders: list[Path], tokenizer: str | None) -> Files:
    """Read a base model's config and weights, with its tokenizer and settings.

    `folders` lists any adapters, outermost first, and then the base. The first folder that has a tokenizer or a
    settings file supplies it. `tokenizer` is a folder or Hub id to take the tokenizer from instead.
    """
    base = folders[-1]
    if not (base / "config.json").exists():
        raise InputError(f"{base} has no config.json, so it is no model that answers in text")
    config = read_json(base / "config.json")

    tokenizer_folder = find_tokenizer(folders, config, tokenizer)
    text_tokenizer = read_tokenizer(tokenizer_folder)
    template_file = tokenizer_folder / "chat_template.jinja"
    if template_file.exists():
        text_tokenizer.settings["chat_template"] = template_file.read_text("utf-8", "replace")

    processor = read_optional_json(outermost(folders, "processor_config.json")).get("image_processor")
    if not processor:
        processor = read_optional_json(outermost(folders, "preprocessor_config.json"))
    tensors, _ = read_weights(base, "model", "pytorch_model")
    generation_file = outermost(folders, "generation_config.json")
    generation = read_optional_json(generation_file)
    return Files(config, tensors, text_tokenizer, processor, generation, has_generation_config=generation_file.exists())


def base_hashes(folder: Path) -> dict[str, str]:
    """Return the hash that an adapter records of its base in `folder`, which may be an adapter on a further base."""
    tensors: dict[str, Tensor] = {}
    for depth, layer in enumerate(adapters.with_bases(folder, find)):
        stems = ("adapter_model",) if adapters.is_adapter(layer) else ("model", "pytorch_model")
        stored, _ = read_weights(layer, *stems)
        tensors |= {f"{depth}/{name}": tensor for name, tensor in stored.items()}
    return {"model": digest(tensors)}


def outermost(folders: list[Path], name: str) -> Path:
    """Return the file `name` in the first of `folders` that has it. If none does, the path doesn't exist."""
    for folder in folders:
        if (folder / name).exists():
            return folder / name
    return folders[-1] / name


def find_tokenizer(folders: list[Path], config: dict[str, Any], source: str | None) -> Path:
    """Return the tokenizer's folder: `source`, or the first of `folders` with one, or else the family's default."""
    base = folders[-1]
    module = family_module(config, base / "config.json")
    if not source:
        for folder in folders:
            if has_tokenizer(folder):
                return folder
        if not hasattr(module, "tokenizer_source"):
            return base  # reading it there will say what is missing
    try:
        with building(base / "config.json"):
            if not source:
                source = module.tokenizer_source(config)
            return find_folder(source, SMALL_FILES)
    except InputError as error:
        raise InputError(f"{base} needs a tokenizer, whose files can be copied into it. {error}") from error


def grow_vocabulary(table: Tensor, rows: int) -> Tensor:
    """Return an embedding or head `table` [vocabulary, width] with at least `rows` rows.

    A new token starts as the mean of the others, so that it takes little probability from them (Hewitt, 2021).
    """
    if rows <= len(table):
        return table
    mean = table.mean(dim=0, dtype=torch.float32)  # [width]
    new_rows = mean.expand(rows - len(table), -1)
    return torch.cat([table.float(), new_rows])


def load(
    folder: Path,
    tokenizer: str | None = None,
    dropout: float = 0.0,
    new: tuple[str, ...] | None = None,
    overrides: Overrides | None = None,
    **changes: Any,
) -> Parts:
    """Load the model or adapter in `folder`.

    `new` lists tokens to add. Passing it, even empty, means that the model will be trained, so tokens that the chat
    template needs may be added too. `overrides` change its config and weights. Each of `changes` that isn't None
    replaces that field of the model's `Metadata`.
    """
    folders = adapters.with_bases(folder, find)
    chain = [adapters.read_adapter(adapter_folder) for adapter_folder in folders[:-1]]
    files = read_files(folders, tokenizer)
    for depth, adapter_folder in enumerate(folders[:-1], 1):
        if (adapter_folder / adapters.BASE_HASHES).exists():  # its record covers every folder beneath it
            adapters.check_base(adapter_folder, folders[depth], partial(base_hashes, folders[depth]))
            break
    source = folders[-1]
    if overrides is not None:
        source = overrides.apply(files, folders)

    metadata = read_record(outermost(folders, "nanovwm.json"), Metadata)
    files.fine_tuned = metadata is not None or new is not None
    stated = {key: value for key, value in changes.items() if value is not None}
    metadata = replace(metadata or Metadata(), **stated)
    return assemble(files, metadata, source, chain, dropout, new)


def assemble(
    files: Files,
    metadata: Metadata,
    base: Path,
    chain: list[adapters.Adapter],
    dropout: float,
    new: tuple[str, ...] | None,
) -> Parts:
    """Build the model and its `Chat` from `files`, add the tokens that they need, and load the weights.

    `base` names the model in errors. `chain` lists the adapters to merge, outermost first. `new` is as for `load`.
    """
    with building(base / "config.json"):
        family: Family = family_module(files.config, base).read(files, dropout)

    format_name = checked_format(metadata.format, family, base)
    metadata = replace(metadata, format=format_name)
    chat = Chat(
        tokenizer=files.tokenizer,
        format=FORMATS[format_name],
        preprocess=family.preprocess,
        resolution=metadata.resolution,
        answer_marker=metadata.answer_marker,
        rewrite=family.rewrite,
    )
    if format_name == family.format:
        chat.system = family.system  # a model's default system prompt belongs to its own template

    special_tokens = chat.special_tokens()
    missing = [token for token in special_tokens if token not in files.tokenizer.ids]
    if missing and new is None:  # an added token is of no use until it is trained
        raise InputError(f"the format {format_name} needs the token {missing[0]}, which the tokenizer of {base} lacks")
    new_ids = files.tokenizer.add(special_tokens)
    new_ids += files.tokenizer.add(new or (), special=False)

    try:
        # Preprocess a blank image, so that bad settings are reported now and not at the first real one.
        chat.blank_medium()
        if family.picture_tokens is not None:
            chat.prompt_room = family.limit - family.picture_tokens(metadata.resolution)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, RuntimeError, ArithmeticError) as error:
        raise InputError(f"{base}/preprocessor_config.json has settings that can't be used: {error!r:.100}") from error

    new_ids += load_weights(family, files, base, chain)
    rules = generation_rules(files, chat, family, base)
    return Parts(family, files, metadata, chat, rules, sorted(set(new_ids)))


def checked_format(name: str | None, family: Family, base: Path) -> str:
    """Return the name of the prompt format to use: `name`, or by default the family's own."""
    if not name:
        name = family.format
    if not name:
        raise InputError(f"{base} has an unknown chat template. Set --format or data.format: {', '.join(FORMATS)}.")
    if name not in FORMATS:
        raise InputError(f"the format is {name!r}. {suggest(name, FORMATS)}")
    needs_encoder = bool(FORMATS[name].encoder)
    has_encoder = family.picture_tokens is not None
    if needs_encoder != has_encoder:
        raise InputError(f"the format {name} doesn't suit this model. Its own is {family.format}.")
    return name


def load_weights(family: Family, files: Files, base: Path, chain: list[adapters.Adapter]) -> range:
    """Move the tensors of `files` into the model, with the adapters merged and an embedding row for every token.

    Returns the ids of the rows that had to be added.
    """
    model = family.model
    tensors = {family.rename(key): tensor for key, tensor in files.tensors.items()}
    files.tensors = {}
    embedding = f"{model.table}.weight"
    head = f"{model.head}.weight"
    if family.tied and embedding in tensors:
        tensors.setdefault(head, tensors[embedding])

    width = model.config.hidden_size
    for key in (embedding, head):
        if key not in tensors or tensors[key].shape != (model.config.vocab_size, width):
            assign(model, tensors, base)  # raises an error that names the missing or misshapen tensor

    num_tokens = len(files.tokenizer)
    for adapter in reversed(chain):
        adapter_tensors = {family.rename(key): tensor for key, tensor in adapter.tensors.items()}
        # The adapter may have been trained with added tokens, whose rows must exist before it is merged.
        rows = max(adapters.tokens_in(adapter_tensors, model.table), adapters.tokens_in(adapter_tensors, model.head))
        for key in (embedding, head):
            tensors[key] = grow_vocabulary(tensors[key], min(rows, num_tokens))
        tensors = adapter._replace(tensors=adapter_tensors).merged(tensors)

    # Some models have more rows than tokens. New tokens take those spare rows before any are added.
    old_rows = len(tensors[embedding])
    vocab_size = max(old_rows, num_tokens)
    for key in (embedding, head):
        tensors[key] = grow_vocabulary(tensors[key], num_tokens)
        layer = model.get_submodule(key.removesuffix(".weight"))
        layer.weight = torch.nn.Parameter(torch.empty(vocab_size, width, device="meta"))

    source = chain[0].path if chain else base
    assign(model, tensors, source, mapped=True)
    if family.tied and torch.equal(tensors[embedding], tensors[head]):  # an adapter may have changed only one
        model.get_submodule(model.head).weight = model.get_parameter(embedding)
    return range(old_rows, num_tokens)


def generation_rules(files: Files, chat: Chat, family: Family, base: Path) -> GenerationConfig:
    """Return the settings of generation_config.json.

    Besides those, an answer ends at the chat template's end tokens, and image placeholders are never generated.
    """
    settings = {}
    for key in fields(GenerationConfig):
        if files.generation.get(key.name) is not None:
            settings[key.name] = files.generation[key.name]

    stated_ends = settings.get("eos_token_id", [])
    if not isinstance(stated_ends, list):
        stated_ends = [stated_ends]
    ends = [*stated_ends, *chat.fill(chat.format.end + "{eos}")]
    settings["eos_token_id"] = [end for end in ends if not isinstance(end, str)]
    settings["suppress_tokens"] = family.placeholders
    rules = build(GenerationConfig, settings, f"{base}/generation_config.json")

    for token in (rules.forced_bos_token_id, rules.forced_eos_token_id):
        if token is not None and not 0 <= token < len(files.tokenizer):
            raise InputError(f"{base}/generation_config.json forces a token that the tokenizer lacks")
    distinct_ends = tuple(dict.fromkeys(rules.eos_token_id))
    return replace(rules, eos_token_id=distinct_ends)
