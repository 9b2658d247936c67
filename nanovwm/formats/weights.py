"""Find a model's folder, read and write its JSON and weight files, and load the tensors into a module.

Weights are safetensors or PyTorch .bin files, whole or sharded, as Hugging Face's `save_pretrained` writes them. Reads
are memory-mapped and writes are atomic. To load a model, construct it on the meta device inside `building`, then give
it its tensors with `assign`, which copies them. Nothing here depends on a particular model.
"""

import hashlib
import itertools
import json
import os
import re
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
from .atomic import replacing
from .hub import download, is_hub_id
from .runs import checkpoint_model, newest_model
from .schema import build

T = TypeVar("T")
M = TypeVar("M", bound=nn.Module)
SHARD_VALUES = 500_000_000  # 2 GB of float32
# Limits for a new model, which catch a mistyped size before it exhausts the memory.
MAX_NEW_PARAMETERS = 10_000_000_000
MAX_DIMENSION = 1 << 20
DEMO_MODEL = Path("nanovwm/demo_model")  # from any folder, this names the model that comes with the package


def find_folder(source: str | Path, patterns: list[str]) -> Path:
    """Return the model folder for `source`, which is a model folder, a run folder, a checkpoint or a Hub id.

    From the Hub, only the files that match `patterns` are downloaded.
    """
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"source must be a folder or a Hub id, not {source!r:.60}")
    path = Path(source).expanduser()
    if path.is_dir():
        if (path / "model").is_dir():
            return newest_model(path / "model")
        is_run = (path / "checkpoints").is_dir()
        if is_run and (path / "adapter").is_dir():  # a run on a large base model may write only an adapter
            return newest_model(path / "adapter")
        return checkpoint_model(path)
    if path.exists():
        raise InputError(f"{path} is a file. Give the model's folder.")
    if path == DEMO_MODEL:
        return Path(__file__).parents[1] / DEMO_MODEL.name
    if not is_hub_id(source):
        raise InputError(f"{path}: no such folder. Give a model folder, a run folder, or a Hub id (owner/name).")
    return download(str(source), allow_patterns=patterns)


def read_json(path: Path) -> dict[str, Any]:
    """Return the JSON object in a model's file."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError as error:
        raise InputError(f"{path} is missing. Is this the model's folder, and was all of it copied?") from error
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} is not readable JSON: {brief(error)}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path} must hold a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def read_record(path: Path, kind: type[T]) -> T | None:
    """Return a nanovwm.json as the dataclass `kind`, or None if there is no such file.

    The file's `format_version` may be at most the default of that field in `kind`. Later versions only add keys.
    """
    if not path.exists():
        return None
    version = read_json(path).get("format_version")
    supported = vars(kind)["format_version"]
    if version not in range(1, supported + 1):
        raise InputError(f"{path} has format_version {version}; this release reads up to {supported}. Upgrade nanovwm.")
    return read_config(path, kind)


def read_config(path: Path, kind: type[T]) -> T:
    """Return a JSON file as the dataclass `kind`."""
    content = read_json(path)
    try:
        return build(kind, content)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


def write_json(path: Path, content: dict[str, Any]) -> None:
    """Write indented JSON, atomically."""
    with replacing(path) as partial:
        partial.write_text(json.dumps(content, indent=2) + "\n")


def read_tensors(path: Path) -> dict[str, Tensor]:
    """Return the tensors in a safetensors or PyTorch file. A pickle is read with `weights_only`, so runs no code.

    The tensors are memory-mapped: they are read as they are used, and shared with other processes that map the file.
    """
    if not path.is_file():
        raise InputError(f"{path} is missing. Copy or download the model again.")
    try:
        if path.suffix not in (".bin", ".pt", ".pth"):
            return load_file(path)
        can_map = zipfile.is_zipfile(path)  # PyTorch's older format can't be mapped
        stored = dict(torch.load(path, "cpu", weights_only=True, mmap=can_map))
        for key in ("model_state_dict", "state_dict"):  # where a training checkpoint keeps the model's tensors
            stored = stored.get(key, stored)
        return {str(name): value for name, value in stored.items() if isinstance(value, Tensor)}
    except Exception as error:  # unpickling can raise any kind of exception
        lfs_header = b"version https://git-lfs"
        with path.open("rb") as file:
            if file.read(len(lfs_header)) == lfs_header:
                raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.") from error
        raise InputError(f"{path} is damaged, or holds more than tensors ({brief(error)}). Copy it again.") from error


def find_weights(folder: Path, stems: tuple[str, ...], variant: str | None = None) -> Path | None:
    """Return the preferred weights file or shard index that `folder` has under one of `stems`, if it has one.

    A `variant`, such as fp16, is a second copy of the weights, with that word in its file names, as diffusers has them.
    """
    if variant is None:
        whole = (".safetensors", ".fp16.safetensors", ".bin", ".fp16.bin")
        endings = [ending + index for ending in whole for index in ("", ".index.json")]
    else:
        endings = [f".{variant}.safetensors", f".safetensors.index.{variant}.json", f".{variant}.bin"]
    for ending, stem in itertools.product(endings, stems):
        file = folder / f"{stem}{ending}"
        if file.exists():
            return file
    return None


def _shard_names(index: Path) -> list[str]:
    """Return the files that a shard index lists. They must be bare names, so that none is outside its folder."""
    weight_map = read_json(index).get("weight_map")
    if isinstance(weight_map, dict):
        names = {str(name) for name in weight_map.values()}
        if all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
            return sorted(names)
    raise InputError(f"{index} must have a weight_map that names only files beside it")


def read_weights(folder: Path, *stems: str, variant: str | None = None) -> tuple[dict[str, Tensor], Path]:
    """Return the tensors that `save_pretrained` wrote under one of `stems`, and the file for errors to name.

    A folder that lacks the `variant` gives its plain weights, as in diffusers.
    """
    file = find_weights(folder, stems, variant) or find_weights(folder, stems)
    if file is None:
        file = folder / f"{stems[0]}.safetensors"  # the one to call missing
    if file.suffix != ".json":
        return read_tensors(file), file
    tensors: dict[str, Tensor] = {}
    for name in _shard_names(file):
        tensors |= read_tensors(file.parent / name)
    return tensors, file


def tied_names(module: nn.Module) -> dict[str, str]:
    """Map each later name of a tied parameter, such as an output head's weight, to that parameter's first name."""
    first_names = {parameter: name for name, parameter in module.named_parameters()}
    tied = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if name != first_names[parameter]:
            tied[name] = first_names[parameter]
    return tied


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the state dict to save. A tied weight appears only once, as in transformers."""
    tied = tied_names(module)
    return {name: tensor for name, tensor in module.state_dict().items() if name not in tied}


def write_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write one safetensors file, atomically."""
    on_cpu = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    try:
        with replacing(path) as partial:
            save_file(on_cpu, partial, metadata={"format": "pt"})
    except SafetensorError as error:  # this is how safetensors reports a full disk
        raise OSError(f"{path} could not be written: {brief(error)}") from error


def _split_into_shards(tensors: dict[str, Tensor]) -> list[list[str]]:
    """Group the names, in order, into shards of at most SHARD_VALUES values. A larger tensor gets its own shard."""
    shards: list[list[str]] = [[]]
    values_in_shard = 0
    for name, tensor in tensors.items():
        if shards[-1] and values_in_shard + tensor.numel() > SHARD_VALUES:
            shards.append([])
            values_in_shard = 0
        shards[-1].append(name)
        values_in_shard += tensor.numel()
    return shards


def write_weights(tensors: dict[str, Tensor], folder: Path) -> None:
    """Write `tensors` as float32, sharded as `save_pretrained` does. Only one shard's copy is in memory at a time."""
    shards = _split_into_shards(tensors)
    is_sharded = len(shards) > 1
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file = "model.safetensors"
        if is_sharded:
            file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_tensors({name: tensors[name].to("cpu", torch.float32, copy=True) for name in names}, folder / file)
        weight_map |= dict.fromkeys(names, file)
    if is_sharded:
        total_bytes = sum(4 * tensor.numel() for tensor in tensors.values())
        index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
        write_json(folder / "model.safetensors.index.json", index)


def digest(tensors: Mapping[str, Tensor]) -> str:
    """Return a SHA-256 of `tensors` that changes with any name, shape or value."""
    hasher = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        hasher.update(f"{name} {list(tensor.shape)}".encode())
        raw_bytes = tensor.detach().cpu().flatten().view(torch.uint8)
        hasher.update(raw_bytes.numpy().data)
    return hasher.hexdigest()


def sha256(path: Path) -> str:
    """Return the SHA-256 of a file, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def building(config: Path) -> Iterator[None]:
    """Construct modules on the meta device, which allocates no memory. Report any failure as a fault in `config`."""
    try:
        with torch.device("meta"):
            yield
    except InputError:  # already a clear message, and it must not be caught below as a ValueError
        raise
    except KeyError as error:
        raise InputError(f"{config} lacks the key {error}") from error
    except (ValueError, TypeError, AttributeError, RuntimeError, ArithmeticError) as error:
        raise InputError(f"{config}: {brief(error)}") from error


def new_model(make: Callable[[], M], section: str) -> M:
    """Return `make()`, a newly initialised model whose sizes come from the config's `section`."""
    check_sizes(make, section)
    return make()


def check_sizes(make: Callable[[], nn.Module], section: str) -> None:
    """Refuse absurd sizes by building the model on the meta device. That takes no memory, and no random numbers."""
    with building(Path(section)), torch.random.fork_rng([]):
        total = 0
        for name, parameter in make().named_parameters():
            if max(parameter.shape) > MAX_DIMENSION:
                raise ValueError(f"{name} would be {list(parameter.shape)}; the limit is {MAX_DIMENSION:,} a side")
            total += parameter.numel()
        if total > MAX_NEW_PARAMETERS:
            raise ValueError(f"these sizes make {total:,} parameters, and the limit is {MAX_NEW_PARAMETERS:,}")


def _refuse_names(names: set[str], fault: str, path: Path) -> None:
    """If there are any `names`, raise an error that gives the first and counts the rest."""
    if not names:
        return
    listed = min(names)
    if len(names) > 1:
        listed += f" and {len(names) - 1} more"
    raise InputError(f"{path} {fault} {listed}. Does its config.json belong to it?")


def _check_tensor(name: str, tensor: Tensor, expected_shape: torch.Size, path: Path) -> None:
    """Refuse a tensor that has the wrong shape, is quantised, or is not finite."""
    if tensor.shape != expected_shape:
        shapes = f"{list(tensor.shape)}, but config.json gives {list(expected_shape)}"
        raise InputError(f"{path}: {name} has shape {shapes}. Do the two belong together?")
    if not tensor.is_floating_point() or tensor.element_size() < 2:
        raise InputError(f"{path}: {name} is {tensor.dtype}. Quantised models can't be read; use the original.")
    if not tensor.sum(dtype=torch.float32).isfinite():  # one NaN or infinity spoils the sum
        raise InputError(f"{path}: {name} holds NaN or infinity. The file is damaged, or its training diverged.")


def assign(module: nn.Module, tensors: dict[str, Tensor], path: Path, mapped: bool = False) -> None:
    """Load the `tensors` read from `path` into `module`, which was built on the meta device. Every one must fit.

    They are copied, as float32. With `mapped` they keep their dtype and stay memory-mapped, which costs no memory. The
    module then changes if its files are written to, until `own_weights` is called.
    """
    tied = tied_names(module)
    expected = module.state_dict()
    for alias, name in tied.items():
        if alias in tensors and name in tensors and not torch.equal(tensors[alias], tensors[name]):
            raise InputError(f"{path}: config.json ties {alias} to {name}, but they differ. Set the tie to false.")

    derived = (".inv_freq", ".position_ids")  # old transformers releases saved these, which follow from the config
    tensors = {name: tensor for name, tensor in tensors.items() if name not in tied and not name.endswith(derived)}
    _refuse_names(expected.keys() - tensors.keys() - tied.keys(), "lacks the tensor", path)
    _refuse_names(tensors.keys() - expected.keys(), "has the unexpected tensor", path)

    parameters = {}
    for name, tensor in tensors.items():
        _check_tensor(name, tensor, expected[name].shape, path)
        if not mapped:
            tensor = tensor.to(torch.float32, copy=True)
        parameters[name] = nn.Parameter(tensor)
    for alias, name in tied.items():
        parameters[alias] = parameters[name]  # the same object, so that the two stay tied
    module.load_state_dict(parameters, assign=True)


def own_weights(module: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Do `module.to(device, dtype)`, but copy every weight, so that none stays memory-mapped from its file."""
    for parameter in module.parameters():
        parameter.data = parameter.data.to(device, dtype, copy=True)
    module.to(device, dtype)  # for any buffers
