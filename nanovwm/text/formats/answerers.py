"""Load and save a model that answers in text: a folder as transformers writes it, or an adapter on one.

Its weights stay mapped from their files, in their own precision, until the caller moves them. So loading takes next to
no memory, and under FSDP each rank reads only its own rows.
"""

import copy
import importlib
import re
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from ...formats import adapters
from ...formats.schema import build, require, suggest
from ...formats.tokenizer import has_tokenizer, read_tokenizer
from ...formats.weights import (
    assign,
    building,
    find_folder,
    read_json,
    read_record,
    read_weights,
    write_json,
    write_weights,
)
from ...messages import InputError
from ...models.lora import LoRAConfig
from ..models.answerer import Answerer
from ..models.generation import Rules
from .chat import FORMATS, Chat, Encoded
from .families import Family, Files

# By `model_type`, the file in families/. Each is imported only when needed, so that any can be deleted.
FAMILIES = {"llama": "llama", "idefics3": "smolvlm", "otter": "otter", "flamingo": "otter", "idefics": "idefics"}
FAMILIES |= {"fuyu": "fuyu", "florence2": "florence"}
SMALL_FILES = ["*.json", "*.model", "*.jinja"]
Part = Literal["vision", "connector", "language", "embeddings", "head"]
PARTS: tuple[Part, ...] = get_args(Part)


@dataclass(frozen=True)
class Split:
    """What was trained on, so that eval.py can find the part of it that was held out."""

    fingerprint: str = ""
    holdout: float = 0.0
    test: float = 0.0
    split_seed: int = 0


@dataclass(frozen=True)
class Metadata:
    """A nanovwm.json: how the model was prompted in training."""

    format_version: int = 1
    format: str | None = None
    resolution: int | None = None
    answer_marker: bool = True
    clip_frames: int = 32  # taken from a video
    prompts: dict[str, str] = field(default_factory=dict)  # of a table: each one's column
    image_column: str = "image"
    split: Split = field(default_factory=Split)

    def __post_init__(self) -> None:
        require(self, 1, "resolution", "clip_frames", maximum=4096)


@dataclass
class Parts:
    family: Family
    files: Files  # without the tensors
    metadata: Metadata
    chat: Chat
    rules: Rules
    new_ids: list[int]  # tokens that were added in loading

    def part_of(self, name: str) -> str:
        """Which of PARTS a layer or a parameter is in."""
        family, model = self.family, self.family.model
        patterns = {"embeddings": rf"^{model.table}\b", "head": rf"^{model.head}\b"}
        patterns |= {"vision": family.vision, "connector": family.connector}
        return next((part for part, pattern in patterns.items() if re.search(pattern, name)), "language")


def find(source: str | Path) -> Path:
    folder = find_folder(source, [*SMALL_FILES, "model*.safetensors", "adapter_model.safetensors"])
    has_weights = Path(source).expanduser().exists() or any(folder.glob("*.safetensors"))
    return folder if has_weights else find_folder(source, ["pytorch_model*.bin", "adapter_model.bin"])


def family_file(config: dict[str, Any], path: Path) -> ModuleType:
    if (kind := str(config.get("model_type"))) not in FAMILIES:
        raise InputError(f"{path}: model_type is {kind}, but those that answer in text are: {', '.join(FAMILIES)}")
    return importlib.import_module(f".families.{FAMILIES[kind]}", __package__)


def read_files(folders: list[Path], tokenizer: str | None) -> Files:
    """The last of `folders` is the base, after its adapters. The first that has a tokenizer or a setting gives it."""
    if not ((base := folders[-1]) / "config.json").exists():
        raise InputError(f"{base} has no config.json, so it is no model that answers in text")

    def optional(name: str) -> dict[str, Any]:
        return next((read_json(place / name) for place in folders if (place / name).exists()), {})

    module = family_file(config := read_json(base / "config.json"), base / "config.json")
    home = next((place for place in folders if has_tokenizer(place)), base)
    if tokenizer or (not has_tokenizer(home) and hasattr(module, "tokenizer_source")):
        try:
            with building(base / "config.json"):
                home = find_folder(tokenizer or module.tokenizer_source(config), SMALL_FILES)
        except InputError as error:
            raise InputError(f"{base} needs a tokenizer, whose files can be copied into it. {error}") from error
    words = read_tokenizer(home)
    if (template := home / "chat_template.jinja").exists():
        words.settings["chat_template"] = template.read_text("utf-8", "replace")
    processor = optional("processor_config.json").get("image_processor") or optional("preprocessor_config.json")
    tensors, _ = read_weights(base, "model", "pytorch_model")
    return Files(config, tensors, words, processor, optional("generation_config.json"))


def grown(table: Tensor, rows: int) -> Tensor:
    """A new token starts as the mean of the others, so that it takes little probability from them (Hewitt, 2021)."""
    if rows <= len(table):
        return table
    return torch.cat([table.float(), table.mean(0, dtype=torch.float32).expand(rows - len(table), -1)])


def load(
    folder: Path, tokenizer: str | None = None, dropout: float = 0.0, new: tuple[str, ...] | None = None, **changes: Any
) -> Parts:
    """`new` lists tokens to add, and means that it is to be trained. `changes` are to its `Metadata`, if not None."""
    folders = adapters.with_bases(folder, find)
    chain = [adapters.read_adapter(adapter_folder) for adapter_folder in folders[:-1]]
    files = read_files(folders, tokenizer)
    metadata = next(filter(None, (read_record(place / "nanovwm.json", Metadata) for place in folders)), None)
    files.tuned = metadata is not None or new is not None
    metadata = replace(metadata or Metadata(), **{key: value for key, value in changes.items() if value is not None})
    return assemble(files, metadata, folders[-1], chain, dropout, new)


def assemble(
    files: Files,
    metadata: Metadata,
    base: Path,
    chain: list[adapters.Adapter],
    dropout: float,
    new: tuple[str, ...] | None,
) -> Parts:
    """Build the family's model and its chat, add the tokens that those need, and put the weights in."""
    with building(base / "config.json"):
        family: Family = family_file(files.config, base).read(files, dropout)
    if not (name := metadata.format or family.format):
        raise InputError(f"{base} has an unknown chat template. Set --format or data.format: {', '.join(FORMATS)}.")
    if name not in FORMATS:
        raise InputError(f"the format is {name!r}. {suggest(name, FORMATS)}")
    if bool(FORMATS[name].encoder) != bool(family.picture_tokens):
        raise InputError(f"the format {name} doesn't suit this model. Its own is {family.format}.")
    words, metadata = files.tokenizer, replace(metadata, format=name)
    system = family.system if name == family.format else None
    chat = Chat(words, FORMATS[name], family.show, metadata.resolution, system, metadata.answer_marker)
    chat.rewrite, needed = family.rewrite, chat.special_tokens()
    if new is None and (missing := [token for token in needed if token not in words.ids]):
        raise InputError(f"the format {name} needs the token {missing[0]}, which the tokenizer of {base} lacks")
    new_ids = words.add(needed) + words.add(new or (), special=False)
    try:  # a trial, so that wrong settings show now
        chat.media([Encoded([], [], [], [], [])])
        chat.prompt_room = family.limit - family.picture_tokens(metadata.resolution) if family.picture_tokens else 0
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, RuntimeError, ArithmeticError) as error:
        raise InputError(f"{base}/preprocessor_config.json has settings that can't be used: {error!r:.100}") from error
    new_ids += put_weights(family, files, base, chain)
    return Parts(family, files, metadata, chat, rules_of(files, chat, family, base), sorted(set(new_ids)))


def put_weights(family: Family, files: Files, base: Path, chain: list[adapters.Adapter]) -> range:
    """Move the tensors into the model, with the adapters merged and a row for every token. Returns the new rows."""
    model, tensors, files.tensors = family.model, {family.rename(key): t for key, t in files.tensors.items()}, {}
    table, head = f"{model.table}.weight", f"{model.head}.weight"
    if family.tied and table in tensors:
        tensors.setdefault(head, tensors[table])
    stated = model.config.vocab_size, model.config.hidden_size
    if any(key not in tensors or tensors[key].shape != stated for key in (table, head)):
        assign(model, tensors, base)  # which names the fault
    for adapter in reversed(chain):
        own = {family.rename(key): tensor for key, tensor in adapter.tensors.items()}
        rows = max(adapters.tokens_in(own, model.table), adapters.tokens_in(own, model.head))
        tensors |= {key: grown(tensors[key], min(rows, len(files.tokenizer))) for key in (table, head)}
        tensors = adapter._replace(tensors=own).merged(tensors)
    new_rows = range(len(tensors[table]), len(files.tokenizer))  # if a model has spare rows, new tokens take those
    for key in (table, head):
        tensors[key], layer = grown(tensors[key], new_rows.stop), model.get_submodule(key.removesuffix(".weight"))
        layer.weight = torch.nn.Parameter(torch.empty(max(new_rows.start, new_rows.stop), stated[1], device="meta"))
    assign(model, tensors, chain[0].path if chain else base, mapped=True)
    if family.tied and torch.equal(tensors[table], tensors[head]):
        model.get_submodule(model.head).weight = model.get_parameter(table)
    return new_rows


def rules_of(files: Files, chat: Chat, family: Family, base: Path) -> Rules:
    stated = {f.name: value for f in fields(Rules) if (value := files.generation.get(f.name)) is not None}
    ends = stated.get("eos_token_id", [])
    ends = [*(ends if isinstance(ends, list) else [ends]), *chat.fill(chat.format.end + "{eos}")]
    stated["eos_token_id"] = [end for end in ends if not isinstance(end, str)]
    stated["suppress_tokens"] = family.placeholders
    rules = build(Rules, stated, f"{base}/generation_config.json")
    if not all(0 <= (n or 0) < len(files.tokenizer) for n in (rules.forced_bos_token_id, rules.forced_eos_token_id)):
        raise InputError(f"{base}/generation_config.json forces a token that the tokenizer lacks")
    return replace(rules, eos_token_id=tuple(dict.fromkeys(rules.eos_token_id)))


def save_files(folder: Path, parts: Parts, tensors: dict[str, Tensor], rows: int, tied: bool) -> Files:
    """All but the weights and their config, which are returned in their published form."""
    config = {key: value for key, value in parts.files.config.items() if key not in ("dtype", "torch_dtype")}
    files = replace(parts.files, config=copy.deepcopy(config) | {"tie_word_embeddings": tied}, tensors=tensors)
    files.generation = files.generation | {"eos_token_id": list(parts.rules.eos_token_id)}
    files.processor = dict(files.processor)
    family_file(config, folder).write(files, rows, parts.metadata.resolution)
    files.tokenizer.save(folder)
    write_json(folder / "generation_config.json", {k: v for k, v in files.generation.items() if not k.startswith("_")})
    if "image_seq_len" in files.processor:  # SmolVLM's processor has these two in files of their own
        write_json(folder / "processor_config.json", {"image_seq_len": files.processor.pop("image_seq_len")})
        write_json(folder / "chat_template.json", {"chat_template": files.tokenizer.settings.get("chat_template", "")})
    if files.processor:
        write_json(folder / "preprocessor_config.json", files.processor)
    write_json(folder / "nanovwm.json", asdict(parts.metadata))
    return files


def save(folder: Path, parts: Parts, model: Answerer) -> None:
    """`model` has no adapters left."""
    tensors, table, head = model.state_dict(), f"{model.table}.weight", f"{model.head}.weight"
    if tied := parts.family.tied and torch.equal(tensors[table], tensors[head]):  # merging LoRA may untie them
        del tensors[head]
    files = save_files(folder, parts, tensors, len(tensors[table]), tied)
    write_json(folder / "config.json", files.config)
    write_weights(files.tensors, folder)


def save_adapter(folder: Path, parts: Parts, model: Answerer, lora: LoRAConfig, base: str) -> None:
    save_files(folder, parts, {}, len(parts.files.tokenizer), parts.family.tied)
    adapters.write_adapter(folder, model, lora, base)
