"""Recognise a run folder and its checkpoints, and find the model in a checkpoint or in a run that hasn't finished.

    config.json
    checkpoints/step-001000/state.json
    checkpoints/step-001000/model/       or adapter/: an ordinary export, which training/exports.py adds
    stages/dynamics/                     in a run of the task `world`, which has a run for each stage in place of those

training/ writes these folders. This file only reads them, so that loading a model needs no training code.
"""

import functools
import json
import math
import re
import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..messages import InputError, note

EXPORT_RECORD = ".exported.json"  # in a run folder: what training/exports.py has written there, and after which step


def _json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in a file that may be anyone's, or an empty dict if it holds none."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def is_run(folder: Path) -> bool:
    """Return whether train.py has written to `folder`. A mere copy of a run's config.json doesn't make it a run."""
    if not any((folder / name).exists() for name in (".lock", "metrics.jsonl", "checkpoints", "stages")):
        return False
    config = _json_object(folder / "config.json")
    return "task" in config and "origin" in config


def is_checkpoint(folder: Path) -> bool:
    return (folder / "state.json").is_file() and any(folder.glob("*.distcp"))


def checkpoints_of(out: Path) -> list[Path]:
    """Return the checkpoints in the run folder `out`, oldest first."""
    candidates = (out / "checkpoints").glob("step-*")
    found = [path for path in candidates if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def model_checkpoints(out: Path) -> list[Path]:
    """Return the checkpoints of a run, or of its transformer if it has stages."""
    return checkpoints_of(out) or checkpoints_of(out / "stages/dynamics")


def newest_checkpoint(out: Path) -> Path | None:
    found = checkpoints_of(out)
    return found[-1] if found else None


def export_in(checkpoint: Path) -> Path | None:
    """Return the checkpoint's model/ or adapter/, or None if it has neither."""
    for name in ("model", "adapter"):
        if (checkpoint / name).is_dir():
            return checkpoint / name
    return None


def newest_model(export: Path) -> Path:
    """Return `export`, a folder's model/ or adapter/, unless that is a run's which has trained on since."""
    out = export.parent
    exported = exported_step(out)
    later = [checkpoint for checkpoint in model_checkpoints(out) if step_of(checkpoint) > exported]
    for checkpoint in reversed(later):
        newer = export_in(checkpoint)
        if newer is not None:
            _note_once(f"{_unfinished(checkpoint)} For the model from before it was extended, give {export}.")
            return newer
    if later:
        _note_once(f"the run has trained on since it wrote {export}, but {later[-1]} holds no model to use instead")
    return export


def exported_step(out: Path) -> float:
    """Return the step of a run's export. An earlier release recorded none, so see if the run stopped before its end."""
    step = _json_object(out / EXPORT_RECORD).get("step")
    if isinstance(step, int):
        return step
    with suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        newest = model_checkpoints(out)[-1]
        state = _json_object(newest / "state.json")
        last_step = state["progress"].get("round_start", 0) + state["recipe"]["train"]["steps"]
        last_row = (newest.parents[1] / "metrics.jsonl").read_text().splitlines()[-1]  # every run logs its last step
        if json.loads(last_row)["step"] < last_step:
            return step_of(newest) - 1
    return math.inf


def checkpoint_model(folder: Path) -> Path:
    """Return the model of a checkpoint, or of an unfinished run's newest one. Return any other `folder` as it is."""
    if is_checkpoint(folder):
        export = export_in(folder)
        if export is None:
            raise _without_model(folder)
        return export
    if not is_run(folder) or (folder / "nanovwm.json").exists():  # a model may have been saved into the run folder
        return folder

    transformer_stage = folder / "stages/dynamics"
    checkpoints = model_checkpoints(folder)
    if (transformer_stage / "model").is_dir() and not any(map(export_in, checkpoints)):  # train.save_model=false
        return transformer_stage / "model"
    if not checkpoints:
        raise InputError(f"{folder} has no model or checkpoint yet. Wait for one, or go on with train.py --resume.")
    for checkpoint in reversed(checkpoints):  # the newest may be getting its model at this moment
        export = export_in(checkpoint)
        if export is not None:
            _note_once(_unfinished(checkpoint))
            return export
    raise _without_model(checkpoints[-1])


def _unfinished(checkpoint: Path) -> str:
    path = checkpoint.absolute()
    return f"the run is unfinished, so this is the model of {path}. The run may delete it; copy it to keep it."


@functools.lru_cache(maxsize=1)  # a command looks its model up several times, and should say this once
def _note_once(text: str) -> None:
    note(text)


def _without_model(checkpoint: Path) -> InputError:
    """Return the error for a checkpoint with no export. The command resumes it with no step left, and so exports it."""
    state = _json_object(checkpoint / "state.json")
    progress: Any = state.get("progress")
    step: int | str = "STEP"
    with suppress(KeyError, TypeError, AttributeError):
        step = progress["step"] - progress.get("round_start", 0)  # train.steps counts from where episodes were added
    cause = "it was saved with train.save_model=false, or its export was cut short"
    if state.get("format_version") == 1:
        cause = "format 1 has the trained tensors, but not a model's other files"

    config = checkpoint.absolute().parent.parent / "config.json"
    recipe = str(config) if config.exists() else "RECIPE"
    words = ["python", "train.py", "--config", recipe, "--resume", str(checkpoint), f"train.steps={step}"]
    command = shlex.join([*words, "train.out=NEW"])
    return InputError(f"{checkpoint} holds no model: {cause}. With the training data, this exports one:\n{command}")
