"""Save and load training checkpoints with torch.distributed.checkpoint (DCP).

Each rank writes its own shards, and any number of ranks can read them back. Saving is atomic: a checkpoint is written
under a hidden name and renamed once it is complete, so every `step-*` folder can be resumed.

Tensors are keyed by their parameter's name, never by position: "model/NAME" and "optimizer/NAME/STATE", plus any that
the caller adds. Everything that is not a tensor is in state.json. From format 2 on, so are the checksums of the files.
"""

import errno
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
from ..formats.runs import checkpoints_of
from ..formats.weights import read_json, write_json
from ..messages import InputError, brief
from . import checksums
from .optim import trainable_parameters

FORMAT_VERSION = 2
# The fix for each common cause of a failed save.
SAVE_FIXES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some of your disk quota",
    errno.EFBIG: "Raise the limit on a file's size",
    errno.EACCES: "Make the folder writable",
    errno.EROFS: "Make the folder writable",
}
Optimizers = Sequence[torch.optim.Optimizer]


def listed(out: Path) -> list[Path]:
    """Return the checkpoints in the run folder `out`, oldest first."""
    return checkpoints_of(out)


def read_state(path: Path) -> dict[str, Any]:
    """Return the checkpoint's state.json, after checking its format."""
    file = path / "state.json"
    if not file.is_file():
        raise InputError(f"{path} is not a checkpoint. Give a folder such as runs/NAME/checkpoints/step-001000.")
    fix = "Remove that checkpoint to resume from the one before it."
    try:
        state = read_json(file)
    except InputError as error:
        raise InputError(f"{error}. {fix}") from error
    version = state.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        message = f"{path} has format_version {version}; this release reads up to {FORMAT_VERSION}. Upgrade nanovwm."
        raise InputError(message)

    is_whole = all(isinstance(state.get(key), dict) for key in ("progress", "recipe", "inputs"))
    if is_whole and version != 1:  # the recipe and the inputs need no checksum, as they are compared with the run's
        has_checksums = isinstance(state.get("checksums"), dict)
        is_whole = has_checksums and state.get("progress_checksum") == checksums.of_json(state["progress"])
    if not is_whole:
        raise InputError(f"{file} is damaged. {fix}")
    return state


def weights(model: nn.Module) -> dict[str, Tensor]:
    """Return the trainable weights by their keys in a checkpoint. Frozen ones never change, so they aren't saved."""
    return {f"model/{name}": parameter.detach() for name, parameter in trainable_parameters(model).items()}


def optimizer_tensors(model: nn.Module, optimizers: Optimizers) -> dict[str, Tensor]:
    """Return the optimizers' state, such as Adam's moments and step counts, by its keys in a checkpoint."""
    names: dict[Tensor, str] = {parameter: name for name, parameter in trainable_parameters(model).items()}
    tensors = {}
    for optimizer in optimizers:
        for parameter, parameter_state in optimizer.state.items():
            for state_name, value in parameter_state.items():
                tensors[f"optimizer/{names[parameter]}/{state_name}"] = torch.as_tensor(value)
    return tensors


def save(out: Path, step: int, model: nn.Module, optimizers: Optimizers, more: dict[str, Tensor], state: dict) -> Path:
    """Write a checkpoint in the run folder `out`, and return its path. All ranks must call this.

    `more` is any other tensors to save, and `state` goes in state.json.
    """
    tensors = weights(model) | more | optimizer_tensors(model, optimizers)
    partial = out / "checkpoints/.partial"
    final = out / f"checkpoints/step-{step:06d}"

    def remove_partial() -> None:
        shutil.rmtree(partial, ignore_errors=True)

    def publish(file_checksums: dict[str, str]) -> None:
        checks = {"checksums": file_checksums, "progress_checksum": checksums.of_json(state.get("progress"))}
        write_json(partial / "state.json", {"format_version": FORMAT_VERSION, **state, **checks})
        flush(partial)
        partial.rename(final)
        flush(final.parent)

    ranks.on_rank0(remove_partial)  # a killed run may have left one
    try:
        with plain_errors(), checksums.without_torchs_own():
            dcp.save(tensors, storage_writer=dcp.FileSystemWriter(partial))
        file_checksums = checksums.of_tensor_files(partial)
        ranks.on_rank0(lambda: publish(file_checksums))
    except (InputError, OSError) as error:
        ranks.on_rank0(remove_partial)
        found = listed(out)
        earlier = f"{found[-1]} is whole" if found else "There is no earlier one"
        message = f"{final} could not be saved: {error}. {earlier}. {fix_for(error)}, then --resume."
        raise InputError(message) from error
    return final


def fix_for(error: Exception) -> str:
    """Return what to do about a failed save. It goes by the message, since that is all that reaches the other ranks."""
    for number, fix in SAVE_FIXES.items():
        if f"[Errno {number}]" in str(error):
            return fix
    return "Fix that"


def load(path: Path, model: nn.Module, optimizers: Optimizers, more: dict[str, Tensor]) -> None:
    """Fill the model, the optimizers' state and the tensors of `more` from a checkpoint. All ranks must call this."""
    parameters = trainable_parameters(model)
    tensors = weights(model) | more
    reader = Reader(path)
    try:
        recorded = read_json(path / "state.json").get("checksums")
        if recorded is not None:  # format 1 has none
            checksums.verify(path, recorded)
        with plain_errors():
            stored: dict[str, Any] = reader.read_metadata().state_dict_metadata  # each key's shape and dtype
            optimizer_keys = [key for key in stored if key.startswith("optimizer/")]
            other_keys = stored.keys() - optimizer_keys
            mismatched = tensors.keys() ^ other_keys
            if mismatched:
                raise InputError(f"only one of it and this run has {min(mismatched)}")

            # DCP loads in place, and a new optimizer has no state yet, so make a tensor for each that was saved.
            for key in optimizer_keys:
                _, name, _ = key.split("/")
                tensors[key] = empty_state(parameters[name], stored[key].size, stored[key].properties.dtype)
            dcp.load(tensors, storage_reader=reader)
    except Exception as error:  # a damaged index can fail in any way
        raise InputError(f"{path} can't be resumed: {brief(error)}. Remove it to use the one before it.") from error

    optimizer_of = {}
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                optimizer_of[parameter] = optimizer
    for key in optimizer_keys:
        _, name, state_name = key.split("/")
        parameter = parameters[name]
        value: Any = tensors[key]
        if value.dtype == torch.int64:  # it was a Python int, such as the step count of 8-bit AdamW
            value = value.item()
        optimizer_of[parameter].state[parameter][state_name] = value


def empty_state(parameter: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """Return an empty tensor to load some of `parameter`'s optimizer state into."""
    if shape == parameter.shape:  # a moment, which is sharded as its parameter is
        return torch.empty_like(parameter).to(dtype)
    return torch.empty(shape, dtype=dtype, device=parameter.device)


def prune(out: Path, keep: int) -> None:
    """Delete all but the newest `keep` checkpoints in the run folder `out`."""
    hidden = out / "checkpoints/.removed"
    for path in listed(out)[:-keep]:
        shutil.rmtree(hidden, ignore_errors=True)
        path.rename(hidden)  # first, so that a crash can't leave half of a checkpoint under its name
        shutil.rmtree(hidden)


def flush(folder: Path) -> None:
    """Write the folder's entries to the disk (fsync), so that a power cut can't undo a rename."""
    if os.name != "posix":
        return
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def plain_errors() -> Iterator[None]:
    """Turn DCP's exception, which holds every rank's traceback, into an InputError that gives only the first cause."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            yield
    except dcp.CheckpointException as errors:
        cause: BaseException
        cause, _traceback = next(iter(errors.failures.values()))
        # torch.save hides a full disk behind an error of its own. Behind an OSError are only errors that were handled.
        while not isinstance(cause, OSError) and cause.__context__ is not None:
            cause = cause.__context__
        raise InputError(brief(cause)) from errors


class IndexUnpickler(pickle.Unpickler):
    """Reads DCP's index, the file .metadata. That is a pickle, which could run any code, so allow only its records."""

    ALLOWED = re.compile(  # matched against "module name"
        r"torch\.distributed\.checkpoint\.metadata "
        r"(\w*Metadata|MetadataIndex|StorageMeta|TensorProperties|_MEM_FORMAT_ENCODING)"
        r"|torch\.distributed\.checkpoint\.filesystem _StorageInfo"
        r"|torch\.serialization _get_layout"
        r"|torch (Size|bool|u?int\d+|b?float\d+)"
        r"|pathlib(\._local)? (Posix|Windows)Path"
    )

    def find_class(self, module: str, name: str) -> Any:
        if not self.ALLOWED.fullmatch(f"{module} {name}"):
            raise pickle.UnpicklingError(f"its index refers to {module}.{name}, which no checkpoint of ours does")
        return super().find_class(module, name)


class Reader(dcp.FileSystemReader):
    """DCP's reader, with an index that can't run code or name a file outside the checkpoint."""

    def read_metadata(self, *_: Any, **__: Any) -> dcp.Metadata:
        with (Path(self.path) / ".metadata").open("rb") as file:
            index = IndexUnpickler(file).load()
        for entry in index.storage_data.values():
            if Path(entry.relative_path).name != entry.relative_path:
                raise InputError("its index names a file outside its folder")
        return index
