"""Checkpoints on torch.distributed.checkpoint (DCP): each rank writes its shards, and any number of ranks reads them.

A checkpoint is written under a hidden name and renamed once whole, so every `step-*` folder can be resumed.
Tensors are named after their parameter, never by position, and everything else is in state.json.
"""

import os
import pickle
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn

from .. import ranks
from ..formats.weights import read_json, write_json
from ..messages import InputError, brief
from .optim import trained

FORMAT_VERSION = 1
Optimizers = Sequence[torch.optim.Optimizer]


def listed(out: Path) -> list[Path]:
    """The run's checkpoints, oldest first."""
    found = [path for path in (out / "checkpoints").glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(found, key=lambda path: int(path.name[5:]))


def read_state(path: Path) -> dict[str, Any]:
    if not (path / "state.json").is_file():
        raise InputError(f"{path} is not a checkpoint. Give a folder such as runs/NAME/checkpoints/step-001000.")
    state = read_json(path / "state.json")
    if (version := state.get("format_version")) != FORMAT_VERSION:
        raise InputError(f"{path} has format_version {version}; this release reads {FORMAT_VERSION}. Upgrade nanovwm.")
    if not all(isinstance(state.get(key), dict) for key in ("progress", "recipe", "inputs")):
        raise InputError(f"{path}/state.json is damaged. Remove that checkpoint to resume from the one before it.")
    return state


def weights(model: nn.Module) -> dict[str, Tensor]:
    return {f"model/{name}": parameter.detach() for name, parameter in trained(model).items()}


def save(out: Path, step: int, model: nn.Module, optimizers: Optimizers, more: dict[str, Tensor], state: dict) -> Path:
    names: dict[Tensor, str] = {p: name for name, p in trained(model).items()}
    tensors = weights(model) | more
    for optimizer in optimizers:
        for parameter, moments in optimizer.state.items():
            tensors |= {f"optimizer/{names[parameter]}/{key}": torch.as_tensor(value) for key, value in moments.items()}
    partial, final = out / "checkpoints/.partial", out / f"checkpoints/step-{step:06d}"

    def publish() -> None:
        write_json(partial / "state.json", {"format_version": FORMAT_VERSION, **state})
        flush(partial)
        partial.rename(final)
        flush(final.parent)

    ranks.on_rank0(lambda: shutil.rmtree(partial, ignore_errors=True))
    try:
        with plain_errors():
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(partial))
        ranks.on_rank0(publish)
    except (InputError, OSError) as error:
        ranks.on_rank0(lambda: shutil.rmtree(partial, ignore_errors=True))
        earlier = f"{found[-1]} is whole" if (found := listed(out)) else "There is no earlier one"
        raise InputError(f"{final} could not be saved: {error}. {earlier}. Free some space, then --resume.") from error
    return final


def load(path: Path, model: nn.Module, optimizers: Optimizers, more: dict[str, Tensor]) -> None:
    """Fill the model, the optimizers' states and `more`, in place."""
    tensors, parameters, reader = weights(model) | more, trained(model), Reader(path)
    states = {p: optimizer.state for optimizer in optimizers for g in optimizer.param_groups for p in g["params"]}
    try:
        with plain_errors():
            stored: dict[str, Any] = reader.read_metadata().state_dict_metadata
            moments = {key: key.split("/")[1:] for key in stored if key.startswith("optimizer/")}
            if odd := tensors.keys() ^ (stored.keys() - moments.keys()):
                raise InputError(f"only one of it and this run has {min(odd)}")
            for key, (name, _) in moments.items():
                like, size, dtype = parameters[name], stored[key].size, stored[key].properties.dtype
                # A moment with its parameter's shape is sharded as that is.
                tensors[key] = torch.empty_like(like) if size == like.shape else torch.empty(size, device=like.device)
                tensors[key] = tensors[key].to(dtype)
            dcp.load(tensors, storage_reader=reader)
    except Exception as error:  # a damaged index can fail in any way
        raise InputError(f"{path} can't be resumed: {brief(error)}. Remove it to use the one before it.") from error
    for key, (name, moment) in moments.items():
        value = tensors[key]
        states[parameters[name]][parameters[name]][moment] = value.item() if value.dtype == torch.int64 else value


def prune(out: Path, keep: int) -> None:
    for path in listed(out)[:-keep]:
        shutil.rmtree(hidden := path.with_name(".removed"), ignore_errors=True)
        shutil.rmtree(path.rename(hidden))  # renamed first, so that a crash leaves no half of it in sight


def flush(folder: Path) -> None:
    """Put the folder's list of names on the disk, so that a power cut can't undo a rename."""
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def plain_errors() -> Iterator[None]:
    """DCP gathers all ranks' errors and tracebacks into one. Raise the first cause alone."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as errors:
        cause: BaseException = next(iter(errors.failures.values()))[0]
        while cause.__context__ is not None:  # torch.save hides a full disk behind an error of its own
            cause = cause.__context__
        raise InputError(brief(cause)) from errors


class IndexUnpickler(pickle.Unpickler):
    """DCP's index is a pickle, which could run any code. This one can only build the records of an index."""

    ALLOWED = re.compile(
        r"torch\.distributed\.checkpoint\.metadata "
        r"(\w*Metadata|MetadataIndex|StorageMeta|TensorProperties|_MEM_FORMAT_ENCODING)"
        r"|torch\.distributed\.checkpoint\.filesystem _StorageInfo|torch\.serialization _get_layout"
        r"|torch (Size|bool|u?int\d+|b?float\d+)|pathlib(\._local)? (Posix|Windows)Path"
    )

    def find_class(self, module: str, name: str) -> Any:
        if not self.ALLOWED.fullmatch(f"{module} {name}"):
            raise pickle.UnpicklingError(f"its index refers to {module}.{name}, which no checkpoint of ours does")
        return super().find_class(module, name)


class Reader(dcp.FileSystemReader):
    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            index = IndexUnpickler(file).load()
        if any(Path(entry.relative_path).name != entry.relative_path for entry in index.storage_data.values()):
            raise InputError("its index names a file outside its folder")
        return index
