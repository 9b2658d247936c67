"""Save and restore training checkpoints with torch.distributed.checkpoint (DCP).

Each rank writes its own shards, and any number of ranks can read them back. Saving is atomic, so every `step-*` folder
can be resumed. One that was damaged later is refused, by its checksums, and is never resumed as another model.

Tensors are keyed by their parameter's name, never by position:

    model/NAME              each trainable parameter. Frozen ones are read from the pretrained model again
    optimizer/NAME/STATE    such as Adam's moments and step count
    average/NAME            the EMA of the weights
    task/NAME               `Task.state`

state.json has the rest: the run's `identity_of`, its `Progress`, and the checksums of that and of the other files.
"""

import errno
import json
import pickle
import re
import shutil
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor

from .. import ranks
from ..formats.atomic import adding_to
from ..formats.runs import checkpoints_of, newest_checkpoint
from ..formats.weights import digest, read_json, write_json
from ..messages import InputError, brief, note
from .optim import trainable_parameters
from .task import Task, check_inputs
from .trainer import Progress, Trainer
from .upgrade import upgraded

FORMAT_VERSION = 2
# The fix for each common cause of a failed save.
SAVE_FIXES = {
    errno.ENOSPC: "Free some space",
    errno.EDQUOT: "Free some of your disk quota",
    errno.EFBIG: "Raise the limit on a file's size",
    errno.EACCES: "Make the folder writable",
    errno.EROFS: "Make the folder writable",
}


def identity_of(task: Task, recipe: dict[str, Any]) -> dict[str, Any]:
    """Return what each checkpoint records about its run, so that it can't be resumed with another model or other data.

    Call it before the model is sharded.
    """
    frozen = {name: parameter for name, parameter in task.model.named_parameters() if not parameter.requires_grad}
    return {"recipe": recipe, "inputs": task.inputs | {"frozen weights": digest(frozen)}, "history": task.history}


def save(trainer: Trainer, identity: dict[str, Any]) -> Path:
    """Write all that is needed to resume after the current step, and return the folder. All ranks must call this."""
    out = Path(trainer.config.out)
    checkpoint = out / f"checkpoints/step-{trainer.progress.step:06d}"
    tensors = _own_tensors(trainer) | _optimizer_tensors(trainer)
    progress = asdict(trainer.progress)
    try:
        with ranks.entered_on_rank0(adding_to(checkpoint.parent)) as staging:
            folder = staging / checkpoint.name
            with _plain_errors(), _without_torchs_checksums():
                dcp.save(tensors, storage_writer=dcp.FileSystemWriter(folder))
            checks = {"checksums": _tensor_file_checksums(folder), "progress_checksum": _json_checksum(progress)}
            state = {"format_version": FORMAT_VERSION, **identity, "progress": progress, **checks}
            ranks.on_rank0(lambda: write_json(folder / "state.json", state))
    except (InputError, OSError) as error:
        newest = newest_checkpoint(out)
        earlier = f"{newest} is whole" if newest else "There is no earlier one"
        message = f"{checkpoint} could not be saved: {error}. {earlier}. {_fix_for(error)}, then --resume."
        raise InputError(message) from error
    return checkpoint


def restore(trainer: Trainer, checkpoint: Path, identity: dict[str, Any]) -> None:
    """Load `checkpoint` into the trainer, after checking that this run can go on from it. All ranks must call this."""
    saved = read_state(checkpoint)
    data_has_grown = trainer.task.check_resume(saved, checkpoint)
    check_inputs({"frozen weights": identity["inputs"]["frozen weights"]}, saved, checkpoint)
    if bool(saved["recipe"]["train"]["ema_decay"]) != bool(trainer.config.ema_decay):
        raise InputError(f"train.ema_decay can't be turned on or off in a run, and {checkpoint} has the other setting")

    trainer.progress = Progress(**saved["progress"])
    if data_has_grown:
        trainer.progress.round_start = trainer.progress.step
        note(f"a new round of {trainer.round_steps:,} steps begins")
    if trainer.progress.step > trainer.steps:
        raise InputError(f"{checkpoint} is past the run's end at step {trainer.steps}. Raise train.steps.")

    try:
        _verify(checkpoint, saved["checksums"])
        with _plain_errors():
            _load_tensors(trainer, checkpoint)
    except Exception as error:  # a damaged index can fail in any way
        message = f"{checkpoint} can't be resumed: {brief(error)}. Remove it to use the one before it."
        raise InputError(message) from error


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

    is_intact = all(isinstance(state.get(key), dict) for key in ("progress", "recipe", "inputs"))
    if is_intact and version != 1:  # the recipe and the inputs need no checksum, as they are compared with the run's
        has_checksums = isinstance(state.get("checksums"), dict)
        is_intact = has_checksums and state.get("progress_checksum") == _json_checksum(state["progress"])
    if not is_intact:
        raise InputError(f"{file} is damaged. {fix}")
    return upgraded(state)


def prune(out: Path, keep: int) -> None:
    """Delete all but the newest `keep` checkpoints in the run folder `out`."""
    hidden = out / "checkpoints/.removed"
    for path in checkpoints_of(out)[:-keep]:
        shutil.rmtree(hidden, ignore_errors=True)
        path.rename(hidden)  # first, so that a crash can't leave half of a checkpoint under its name
        shutil.rmtree(hidden)


def _own_tensors(trainer: Trainer) -> dict[str, Tensor]:
    """Return the tensors that a trainer has from its start, by their keys in a checkpoint."""
    weights = {f"model/{name}": weight.detach() for name, weight in trainable_parameters(trainer.task.model).items()}
    ema = {f"average/{name}": tensor for name, tensor in trainer.ema.items()}
    task_state = {f"task/{name}": tensor for name, tensor in trainer.task.state.items()}
    return weights | ema | task_state


def _optimizer_tensors(trainer: Trainer) -> dict[str, Tensor]:
    names: dict[Tensor, str] = {weight: name for name, weight in trainable_parameters(trainer.task.model).items()}
    tensors = {}
    for optimizer in trainer.optimizers:
        for parameter, parameter_state in optimizer.state.items():
            for state_name, value in parameter_state.items():
                tensors[f"optimizer/{names[parameter]}/{state_name}"] = torch.as_tensor(value)
    return tensors


def _load_tensors(trainer: Trainer, checkpoint: Path) -> None:
    parameters = trainable_parameters(trainer.task.model)
    tensors = _own_tensors(trainer)
    reader = Reader(checkpoint)
    stored: dict[str, Any] = reader.read_metadata().state_dict_metadata  # each key's shape and dtype
    optimizer_keys = [key for key in stored if key.startswith("optimizer/")]
    mismatched = tensors.keys() ^ (stored.keys() - optimizer_keys)
    if mismatched:
        raise InputError(f"only one of it and this run has {min(mismatched)}")

    # DCP loads in place, and a new optimizer has no state yet, so make a tensor for each that was saved.
    for key in optimizer_keys:
        _, name, _ = key.split("/")
        parameter = parameters[name]
        dtype = stored[key].properties.dtype
        if stored[key].size == parameter.shape:  # a moment, which is sharded as its parameter is
            tensors[key] = torch.empty_like(parameter).to(dtype)
        else:
            tensors[key] = torch.empty(stored[key].size, dtype=dtype, device=parameter.device)
    dcp.load(tensors, storage_reader=reader)

    optimizer_of = {}
    for optimizer in trainer.optimizers:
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


def file_checksum(path: Path) -> str:
    """Return the file's CRC-32. That catches accidents, not forgery, and is several times as fast as SHA-256."""
    checksum = 0
    with path.open("rb") as file:
        for chunk in iter(lambda: file.read(1 << 20), b""):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def _json_checksum(value: Any) -> str:
    checksum = zlib.crc32(json.dumps(value, sort_keys=True).encode())
    return f"{checksum:08x}"


def _tensor_file_checksums(checkpoint: Path) -> dict[str, str]:
    """Return the checksums of a checkpoint's shards and of its index, by file name. The ranks share the reading."""
    shards = ranks.on_rank0(lambda: sorted(path.name for path in checkpoint.glob("*.distcp")))
    own_names = [*shards, ".metadata"][ranks.rank() :: ranks.world_size()]
    own_checksums = {}
    own_error = None
    try:
        own_checksums = {name: file_checksum(checkpoint / name) for name in own_names}
    except OSError as error:  # every rank must raise it, or the others would wait
        own_error = str(error)

    checksums: dict[str, str] = {}
    for rank_checksums, rank_error in ranks.all_gather((own_checksums, own_error)):
        if rank_error is not None:
            raise InputError(rank_error)
        checksums |= rank_checksums
    return checksums


def _verify(checkpoint: Path, recorded: dict[str, str]) -> None:
    found = _tensor_file_checksums(checkpoint)
    for name, checksum in recorded.items():
        if name not in found:
            raise InputError(f"{name} is missing")
        if found[name] != checksum:
            raise InputError(f"{name} is damaged, as its checksum is not the one that was saved")


@contextmanager
def _without_torchs_checksums() -> Iterator[None]:
    """Stop `torch.save` from computing a CRC of each tensor, which `torch.load` never checks. That pays for ours."""
    was_on = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(was_on)


def _fix_for(error: Exception) -> str:
    """Return what to do about a failed save. It goes by the message, since that is all that reaches the other ranks."""
    for number, fix in SAVE_FIXES.items():
        if f"[Errno {number}]" in str(error):
            return fix
    return "Fix that"


@contextmanager
def _plain_errors() -> Iterator[None]:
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
