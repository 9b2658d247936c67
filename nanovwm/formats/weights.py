"""Find a checkpoint, read its files, and put its tensors into a module. Knows no model."""

import hashlib
import json
import os
import re
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from ..messages import InputError, brief
from .hub import download, is_hub_id
from .schema import build

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)
SHARD_VALUES = 500_000_000
MAX_NEW_PARAMETERS, MAX_DIMENSION = 10_000_000_000, 1 << 20


def find_folder(source: str | Path, patterns: list[str]) -> Path:
    """The model folder that `source` means: itself, a run's result, or a Hub repository's files in `patterns`."""
    path = Path(source).expanduser()
    if path.is_dir():
        is_run = (path / "checkpoints").is_dir()  # one on a large base may have only an adapter
        return next((path / name for name in ("model", "adapter")[: 1 + is_run] if (path / name).is_dir()), path)
    if path.exists():
        raise InputError(f"{path} is a file. Give the model's folder.")
    if not is_hub_id(source):
        raise InputError(f"{path}: no such folder. Give a model folder, a run folder, or a Hub id (owner/name).")
    return download(str(source), allow_patterns=patterns)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. Is this the model's folder, and was all of it copied?") from error
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not readable JSON: {brief(error)}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def read_record(path: Path, kind: type[T]) -> T | None:
    """A nanovwm.json, if any, as the dataclass `kind`, whose default `format_version` is the one that we read."""
    if not path.exists():
        return None
    content, known = read_json(path), vars(kind)["format_version"]
    if (version := content.get("format_version")) != known:
        raise InputError(f"{path} has format_version {version}; this release reads {known}. Upgrade nanovwm.")
    try:
        return build(kind, content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path`. A crash leaves the old file or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        partial.touch()
        mode = partial.stat().st_mode
        yield partial
        partial.chmod(mode)  # safetensors makes its files private, which would hide a model from the rest of a lab
        with partial.open("ab") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """They are mapped from the file: read as they are used, and shared with every other process that maps it."""
    if not path.is_file():
        raise InputError(f"{path} is missing. Copy or download the model again.")
    try:
        if path.suffix not in (".bin", ".pth"):
            return load_file(path)
        stored = dict(torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path)))
        return {name: value for name, value in stored.items() if isinstance(value, Tensor)}
    except Exception as error:  # unpickling raises every kind
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.") from error
        raise InputError(f"{path} is damaged ({brief(error)}). Copy or download it again.") from error


def read_weights(folder: Path, *stems: str) -> tuple[dict[str, Tensor], Path]:
    """The tensors that `save_pretrained` left under one of `stems`, in any of its forms, and the file to blame."""
    endings = [f"{variant}.{kind}" for kind in ("safetensors", "bin") for variant in ("", ".fp16")]
    files = [folder / f"{stem}{ending}{index}" for ending in endings for stem in stems for index in ("", ".index.json")]
    if (file := next((file for file in files if file.exists()), files[0])).suffix != ".json":
        return read_tensors(file), file
    shards = read_json(file).get("weight_map")
    names = {str(name) for name in shards.values()} if isinstance(shards, dict) else {""}
    if not all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
        raise InputError(f"{file} must have a weight_map that names only files beside it")
    parts = (read_tensors(folder / name) for name in sorted(names))
    return {name: tensor for part in parts for name, tensor in part.items()}, file


def tied_names(module: nn.Module) -> dict[str, str]:
    """For each parameter that is another's alias, the first name it has."""
    first = {parameter: name for name, parameter in module.named_parameters()}
    return {name: first[p] for name, p in module.named_parameters(remove_duplicate=False) if first[p] != name}


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """What to save of `module`: tied weights once, as transformers does."""
    tied = tied_names(module)
    return {name: tensor for name, tensor in module.state_dict().items() if name not in tied}


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    try:
        with replacing(path) as partial:
            save_file({name: t.cpu().contiguous() for name, t in tensors.items()}, partial, metadata={"format": "pt"})
    except SafetensorError as error:  # as a full disk is reported
        raise OSError(f"{path} could not be written: {brief(error)}") from error


def write_weights(tensors: dict[str, Tensor], folder: Path) -> None:
    """As float32, in the shards of `save_pretrained`, so that only one of those is in memory at a time."""
    shards: list[list[str]] = [[]]
    for name, tensor in tensors.items():
        if shards[-1] and sum(tensors[other].numel() for other in shards[-1]) + tensor.numel() > SHARD_VALUES:
            shards.append([])
        shards[-1].append(name)
    files: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else "model.safetensors"
        write_tensors({name: tensors[name].to("cpu", torch.float32, copy=True) for name in names}, folder / file)
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        size = sum(4 * tensor.numel() for tensor in tensors.values())
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": files})


def digest(tensors: Mapping[str, Tensor]) -> str:
    """Changes with any name, shape or value."""
    total = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        total.update(f"{name} {list(tensor.shape)}".encode())
        total.update(tensor.detach().cpu().flatten().view(torch.uint8).numpy().data)
    return total.hexdigest()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
    except (ValueError, TypeError, AttributeError, RuntimeError, ArithmeticError) as error:
        raise InputError(f"{config}: {brief(error)}") from error


def new_model(make: Callable[[], M], section: str) -> M:
    """Build a model from a config's sizes. It is first built with no memory behind it, to refuse one that is absurd."""
    with building(Path(section)), torch.random.fork_rng([]):
        parameters = dict(make().named_parameters())
        if name := next((name for name, p in parameters.items() if max(p.shape) > MAX_DIMENSION), None):
            raise ValueError(f"{name} would be {[*parameters[name].shape]}; the limit is {MAX_DIMENSION:,} a side")
        if (size := sum(p.numel() for p in parameters.values())) > MAX_NEW_PARAMETERS:
            raise ValueError(f"these sizes make {size:,} parameters, and the limit is {MAX_NEW_PARAMETERS:,}")
    return make()


def assign(module: nn.Module, tensors: dict[str, Tensor], path: Path, mapped: bool = False) -> None:
    """Give `module`, built on the meta device, the `tensors` read from `path`. Every one must fit.

    They become float32, unless they are to stay `mapped`, which costs no memory.
    """
    tied, wanted = tied_names(module), module.state_dict()
    for alias, name in tied.items():
        if alias in tensors and name in tensors and not torch.equal(tensors[alias], tensors[name]):
            raise InputError(f"{path}: config.json ties {alias} to {name}, but they differ. Set the tie to false.")
    derived = ".inv_freq", ".position_ids"  # old transformers releases saved these, which follow from the config
    tensors = {name: t for name, t in tensors.items() if name not in tied and not name.endswith(derived)}
    for names, fault in (
        (wanted.keys() - tensors.keys() - tied.keys(), "lacks the tensor"),
        (tensors.keys() - wanted.keys(), "has the unexpected tensor"),
    ):
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise InputError(f"{path} {fault} {min(names)}{more}. Does its config.json belong to it?")
    parameters = {}
    for name, tensor in tensors.items():
        if tensor.shape != wanted[name].shape:
            shapes = f"{list(tensor.shape)}, but config.json gives {list(wanted[name].shape)}"
            raise InputError(f"{path}: {name} has shape {shapes}. Do the two belong together?")
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise InputError(f"{path}: {name} is {tensor.dtype}. Quantised models can't be read; use the original.")
        parameters[name] = nn.Parameter(tensor if mapped else tensor.float())
        if not tensor.sum(dtype=torch.float32).isfinite():
            raise InputError(f"{path}: {name} holds NaN or infinity. The file is damaged, or its training diverged.")
    module.load_state_dict(parameters | {alias: parameters[name] for alias, name in tied.items()}, assign=True)
