"""Export the model: into each checkpoint, so that it opens as a model, and into the run folder at the end.

A checkpoint's export is kept small. It is only the adapter if the run has one, and its `Task.frozen_files` are hard
links to those of the checkpoint before, unless their checksums in .frozen.json show that they were changed.

A run that is resumed after its end exports again, and then deletes only what .exported.json shows that it wrote. The
user's own files stay in model/ and adapter/. An exported file that the user changed is renamed to NAME.kept-1. In a
run that has no such record, so is every file that differs from its replacement.
"""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from .. import ranks
from ..formats.atomic import adding_to
from ..formats.runs import EXPORT_RECORD, checkpoints_of, export_in, model_checkpoints, step_of
from ..formats.weights import read_json, read_optional_json, write_json
from ..messages import InputError, note
from .checkpoints import file_checksum
from .task import Task
from .trainer import Trainer

FROZEN_RECORD = ".frozen.json"  # in a checkpoint: the checksum of each of its export's frozen files


def add_to_checkpoint(trainer: Trainer, checkpoint: Path) -> None:
    """Export the current model into its checkpoint, unless that has one. All ranks must call this.

    The checkpoint can be resumed without it. So it comes after the save, and training goes on if it fails.
    """
    if not trainer.config.save_model or ranks.on_rank0(lambda: export_in(checkpoint)):
        return
    model = trainer.plain_model()
    try:
        ranks.on_rank0(lambda: _export_trained(trainer.task, model, checkpoint))
    except (InputError, OSError) as error:
        note(f"{checkpoint} can be resumed, but its model could not be written: {error}")


def _export_trained(task: Task, model: Any, checkpoint: Path) -> None:
    """Write only the adapter if the run has one, since its base may be a thousand times as large. Else write model/."""
    with adding_to(checkpoint) as staging:
        frozen = _link_frozen_files(checkpoint, staging)
        if not task.export_adapter(model, staging):
            task.export(model, staging)

        for pattern in task.frozen_files:
            for file in staging.glob(f"*/{pattern}"):
                name = file.relative_to(staging).as_posix()
                frozen[name] = frozen.get(name) or file_checksum(file)
        write_json(checkpoint / FROZEN_RECORD, frozen)


def _link_frozen_files(checkpoint: Path, staging: Path) -> dict[str, str]:
    """Hard-link the previous checkpoint's frozen files, if they are intact. Return the linked ones' checksums."""
    earlier = checkpoints_of(checkpoint.parents[1])[:-1]
    if not earlier:
        return {}
    previous = earlier[-1]
    linked = {}
    with suppress(InputError, OSError):  # it has no record, or this file system has no links, so the task writes them
        recorded = read_json(previous / FROZEN_RECORD)
        for source in previous.glob("[!.]*/**/*.safetensors"):
            name = source.relative_to(previous).as_posix()
            if name in recorded and file_checksum(source) == recorded[name]:
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                os.link(source, staging / name)
                linked[name] = recorded[name]
    return linked


def publish(out: Path, export: Callable[[Path], None]) -> None:
    """Call `export` on a hidden folder, then move what it wrote, such as model/ and adapter/, into `out`."""
    replaced = out / ".replaced"  # holds an earlier export until the user's files have been taken out of it
    _empty(replaced, out)  # a killed run may have left one
    try:
        with adding_to(out) as staging:
            export(staging)
            _record(staging, out)
            names = sorted(os.listdir(staging))
            for name in names:
                if os.path.lexists(out / name):
                    replaced.mkdir(exist_ok=True)
                    (out / name).rename(replaced / name)
    finally:
        _empty(replaced, out)
    _update_record(out, step=max(map(step_of, model_checkpoints(out)), default=0))
    for name in names:
        note(f"wrote {out / name}")
    if "model" not in names and (out / "model").exists():
        note(f"{out / 'model'} is from an earlier export. Move it away, or the run will open as that model.")


def _recorded(out: Path) -> set[str]:
    """Return the path and checksum of every file that the run has exported to `out`."""
    return set(read_optional_json(out / EXPORT_RECORD).get("files", []))


def _signature(file: Path, root: Path) -> str:
    return f"{file.relative_to(root).as_posix()} {file_checksum(file)}"


def _record(staging: Path, out: Path) -> None:
    """Add the new export's files to the record. The earlier ones stay in it, so a kill can't make it wrong."""
    signatures = {_signature(path, staging) for path in staging.rglob("*") if path.is_file()}
    _update_record(out, files=sorted(_recorded(out) | signatures))


def _update_record(out: Path, **values: Any) -> None:
    write_json(out / EXPORT_RECORD, read_optional_json(out / EXPORT_RECORD) | values)


def _empty(replaced: Path, out: Path) -> None:
    """Move back into `out` whatever the run didn't write or hasn't replaced, and delete the rest of `replaced`."""
    if not replaced.exists():
        return
    recorded = _recorded(out)

    def rescue(old: Path, new: Path) -> None:
        if not os.path.lexists(new):
            old.rename(new)
        elif old.is_symlink():
            _keep_beside(old, new)
        elif old.is_dir() and new.is_dir():
            for child in sorted(old.iterdir()):
                rescue(child, new / child.name)
        elif not old.is_file() or _signature(old, replaced) not in recorded:
            _keep_beside(old, new)

    rescue(replaced, out)
    shutil.rmtree(replaced)


def _keep_beside(old: Path, new: Path) -> None:
    number = 1
    while os.path.lexists(f"{new}.kept-{number}"):
        number += 1
    old.rename(f"{new}.kept-{number}")
    note(f"the earlier {new} may have had your changes, so it is now {new.name}.kept-{number}")
