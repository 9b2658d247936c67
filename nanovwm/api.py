"""`nanovwm.train` and the body of train.py: read the config, build the task that it names, and run the training loop.

    nanovwm.train("demo", {"train.steps": 500})
    python train.py --config demo train.steps=500
    torchrun --nproc_per_node 8 train.py --config demo train.parallel=fsdp

A config file is called a recipe. Its `task` key chooses what to train, and its sections (`data`, `model`, `train` and
others) hold the settings. Any key can be overridden as `section.key`.

A task (training/task.py) supplies the model, the data and the losses. The rest is shared by all tasks: training/loop.py
resumes, logs, saves and validates, and training/trainer.py makes each optimizer step.

torchrun starts one process (a rank) per GPU, and every rank runs all of this file.
"""

import importlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from . import ranks
from .devices import checked_device
from .formats.runs import newest_checkpoint
from .formats.schema import build, suggest
from .messages import InputError
from .training import checkpoints, loop, run_folder, upgrade
from .training.logs import check_extras
from .training.recipe import Override, Recipe, as_json, dotted, name_of, read_settings
from .training.task import History

# Each task's module defines `Config`, a dataclass with a field for each section of the recipe, and a `Task` class.
# Only the chosen module is imported, so a world model trains without the image and text code.
TASKS = {
    "agent": "nanovwm.world.tasks.agent",  # collects episodes with a policy, and trains it and its world model, in turn
    "world": "nanovwm.world.tasks.stages",  # a whole world model: it has no `Task`, but runs the next four in turn
    "tokenizer": "nanovwm.world.tasks.tokenizer",  # a world model's video tokenizer: frames to discrete codes and back
    "dynamics": "nanovwm.world.tasks.dynamics",  # a world model's transformer: predicts the next frame's codes
    "goal": "nanovwm.world.tasks.goal",  # a world model's goal cost for planning: the steps between two frames
    "policy": "nanovwm.world.tasks.policy",  # a world model's policy and value, learned in its imagination
    "grpo": "nanovwm.world.tasks.grpo",  # the same transformer, post-trained with RL on its own rollouts
    "vq": "nanovwm.image.tasks.vq",  # an image tokenizer
    "amused": "nanovwm.image.tasks.amused",  # the aMUSEd text-to-image model
    "instruct": "nanovwm.text.task",  # instruction tuning of an LLM or a VLM
}


def train(config: Recipe, overrides: Mapping[str, Any] | None = None, *, resume: bool | str | Path = False) -> Path:
    """Train as train.py does, and return the run folder.

    `config` is a bundled recipe's name, a file, or a dict of a recipe's keys. `overrides` maps keys such as
    "train.steps" to values. `resume` is True to go on from the run's newest checkpoint, or the path of a checkpoint.

    A mistake raises a ValueError. Ctrl-C and SIGTERM save a checkpoint, and then raise KeyboardInterrupt.
    """
    if not isinstance(config, str | os.PathLike | Mapping):
        raise InputError(f"config must be a recipe's name, a file or a dict, not {config!r:.60}")
    if not isinstance(overrides, Mapping | None):
        raise InputError(f"overrides must be a dict such as {{'train.steps': 500}}, not {overrides!r:.60}")
    start = None
    if resume is True:
        start = run_folder.LATEST
    elif isinstance(resume, str | os.PathLike):
        start = os.fspath(resume)
    elif resume:
        raise InputError(f"resume must be True, False or a checkpoint's path, not {resume!r:.60}")

    with own_torch_state():
        try:
            out, late_signal = run(config, dotted(overrides or {}), start)
        except loop.Stopped:
            raise KeyboardInterrupt("the run was stopped. To go on, call train with resume=True.") from None
    if late_signal:  # the caller's own loop must stop too
        raise KeyboardInterrupt(f"the run was stopped, but had already finished. Its model is in {out}.")
    return out


def run(source: Recipe, overrides: Sequence[Override], resume: str | None) -> tuple[Path, int]:
    """Train, and return the run folder and any signal that came too late to stop the run, or 0.

    `resume` is None, "latest" or a checkpoint's path.
    """
    task_name, config = load_config(source, overrides, resume)
    out = Path(config.train.out)  # the run folder, for logs, checkpoints and the finished model
    check_extras(config.train.log_to)  # fail now if TensorBoard or wandb is asked for but not installed

    with ranks.process_group(config.train.device):  # sets up torch.distributed under torchrun, and else does nothing
        run_folder.check_shared(out)
        if TASKS[task_name].startswith("nanovwm.world.") and task_name != "agent":
            overrides = [*overrides, *keys_of_base(config, read_settings(source, overrides), resume)]
            _, config = load_config(source, overrides, resume)
        if task_name in ("world", "agent"):
            settings = read_settings(source, overrides)  # it chooses the keys that these leave open
            importlib.import_module(TASKS[task_name]).run(config, settings, resume, train_task)
            return out, 0
        return out, train_task(task_name, config, resume)


def keys_of_base(config: Any, settings: dict[str, Any], resume: str | None) -> list[Override]:
    """Return the keys that a world model's run takes from the model that it builds on. `settings` made `config`."""
    from .world.tasks.reading import inherited_keys

    out = Path(config.train.out)
    if settings["task"] == "world":  # it resumes only itself
        checkpoint = newest_checkpoint(out / "stages/dynamics") if resume else None
    else:
        checkpoint = run_folder.checkpoint_meant(out, resume)
    saved = checkpoints.read_state(checkpoint)["recipe"].get("data", {}) if checkpoint else None
    return inherited_keys(config.data, asdict(config)["model"], settings["data"], saved)


def train_task(
    task_name: str, config: Any, resume: str | None, history: History | None = None, later: Sequence[loop.Stage] = ()
) -> int:
    """Build a task from its `Config`, and train it. Return what `loop.train` does.

    `history` is an earlier task's (see training/task.py), for a run that has no checkpoint of its own. `later` are the
    stages that follow it, for the time left.
    """
    device = checked_device(config.train.device)

    # Building a task can take minutes, so first check that the run can start. `find_start` raises if it would
    # overwrite another run, or can't resume as asked. Rank 0 checks, and all ranks raise its error. It returns
    # the checkpoint to start from, which the loop looks for again once it has locked the folder.
    start = ranks.on_rank0(lambda: run_folder.find_start(Path(config.train.out), resume, as_json(task_name, config)))
    if start is not None:
        saved = checkpoints.read_state(start)
        history = saved["history"]
        config = upgrade.with_its_warmup(config, saved["recipe"])

    # All ranks start from the same weights. The trainer later seeds dropout for each rank and step.
    torch.manual_seed(config.train.seed)
    task = importlib.import_module(TASKS[task_name]).Task(config, device, history)
    return loop.train(task, as_json(task_name, config), resume, later)


def load_config(source: Recipe, overrides: Sequence[Override], resume: str | None = None) -> tuple[str, Any]:
    """Return the name of the recipe's task, and that task's `Config`."""
    settings = read_settings(source, overrides)  # nested dicts, not yet checked
    label = "the config" if isinstance(source, Mapping) else source

    task_name = settings.pop("task", None)
    if not isinstance(task_name, str) or task_name not in TASKS:
        hint = suggest(str(task_name), TASKS)  # "Did you mean ...?"
        raise InputError(f"{label}: task is {task_name!r}. {hint}")
    task_module = importlib.import_module(TASKS[task_name])

    try:
        config = build(task_module.Config, settings)  # checks each key's name, type and range, and fills in defaults
    except InputError as error:
        raise InputError(f"{label}: {error}") from error

    # The run folder is runs/<the recipe's name> unless train.out is set. Configs are frozen, so make a new one.
    out = Path(config.train.out or f"runs/{name_of(source, task_name)}").expanduser()
    config = replace(config, train=replace(config.train, out=str(out)))

    checkpoint = run_folder.checkpoint_meant(out, resume) if task_name in upgrade.ADDED_KEYS else None
    if checkpoint is None:
        return task_name, config
    kept = upgrade.as_it_began(checkpoints.read_state(checkpoint)["recipe"], task_name)
    return load_config(source, [*kept, *overrides])  # the user's own come later, and win


@contextmanager
def own_torch_state() -> Iterator[None]:
    """Run the block with gradients on and float32 as the default dtype. Then put back those, the RNGs and TF32."""
    with ExitStack() as restore:
        restore.enter_context(torch.inference_mode(False))
        restore.enter_context(torch.enable_grad())
        restore.enter_context(torch.random.fork_rng(devices=range(torch.cuda.device_count())))
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        if torch.cuda.is_available():  # the trainer sets these only for a GPU
            backends: Any = torch.backends
            for kernels in (backends.cuda.matmul, backends.mkldnn.matmul, backends.cudnn.conv, backends.cudnn.rnn):
                restore.callback(setattr, kernels, "fp32_precision", kernels.fp32_precision)
            # torch's older flags can't be read once `fp32_precision` contradicts them, and then they mean nothing.
            with suppress(RuntimeError):
                restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            with suppress(RuntimeError):
                restore.callback(setattr, backends.cudnn, "allow_tf32", backends.cudnn.allow_tf32)
        yield
