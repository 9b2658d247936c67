"""The `train.py` command: read the config, build the task that it names, and run the training loop.

    python train.py --config demo train.steps=500
    torchrun --nproc_per_node 8 train.py --config demo train.parallel=fsdp

A config file is called a recipe. Its `task` key chooses what to train, and its sections (`data`, `model`, `train` and
others) hold the settings. Any key can be overridden on the command line as `section.key=value`.

A task supplies the model, the data and the losses. The rest is shared by all tasks: training/loop.py resumes, logs,
saves and validates, and training/trainer.py makes each optimizer step.

torchrun starts one process (a rank) per GPU, and every rank runs all of this file.
"""

import argparse
import importlib
import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from .. import ranks
from ..devices import checked_device
from ..formats.schema import build, suggest
from ..messages import InputError
from ..training import run_folder
from ..training.logs import check_extras
from ..training.loop import train
from ..training.recipe import find_recipe, read_recipe

# Each task's module defines `Config`, a dataclass with a field for each section of the recipe, and a `Task` class.
# Only the chosen module is imported, so a world model trains without the image and text code.
TASKS = {
    "tokenizer": "nanovwm.world.tasks.tokenizer",  # a world model's video tokenizer: frames to discrete codes and back
    "dynamics": "nanovwm.world.tasks.dynamics",  # a world model's transformer: predicts the next frame's codes
    "grpo": "nanovwm.world.tasks.grpo",  # the same transformer, post-trained with RL on its own rollouts
    "vq": "nanovwm.image.tasks.vq",  # an image tokenizer
    "amused": "nanovwm.image.tasks.amused",  # the aMUSEd text-to-image model
    "instruct": "nanovwm.text.task",  # instruction tuning of an LLM or a VLM
}


def run(args: argparse.Namespace) -> None:
    """Train as the parsed command line says. `args` has `config`, `overrides` and `resume`, from flags.py."""
    resume, overrides = resume_and_overrides(args)
    task_name, config = load_config(args.config, overrides)
    out = Path(config.train.out)  # the run folder, for logs, checkpoints and the finished model
    if resume:
        # A run that began before a key existed, such as data.sliding, goes on without it even if the recipe now sets
        # it. So load the config again with overrides that turn those off. The user's own come later, and win.
        older = run_folder.overrides_for_older_run(out, resume, as_json(task_name, config))
        task_name, config = load_config(args.config, [*older, *overrides])
    recipe = as_json(task_name, config)
    task_module = importlib.import_module(TASKS[task_name])
    check_extras(config.train.log_to)  # fail now if TensorBoard or wandb is asked for but not installed

    with ranks.process_group(config.train.device):  # sets up torch.distributed under torchrun, and else does nothing
        device = checked_device(config.train.device)

        # Building a task can take minutes, so first check that the run can start. `find_start` raises if it would
        # overwrite another run, or can't resume as asked. Rank 0 checks, and all ranks raise its error. It returns
        # the checkpoint to start from, which `train` looks for again once it has locked the folder.
        ranks.on_rank0(lambda: run_folder.find_start(out, resume, recipe))

        # All ranks start from the same weights. The trainer later seeds dropout for each rank and step.
        torch.manual_seed(config.train.seed)
        task = task_module.Task(config, device)
        train(task, config.train, device, recipe, resume)


def as_json(task_name: str, config: Any) -> dict[str, Any]:
    """Return the recipe with every default filled in, as the run folder and each checkpoint record it.

    A round trip through JSON turns its tuples into lists, so that on resuming it compares equal to the saved one.
    """
    return json.loads(json.dumps({"task": task_name, **asdict(config)}))


def resume_and_overrides(args: argparse.Namespace) -> tuple[str | None, list[str]]:
    """Return what to resume (None, "latest" or a checkpoint's path) and the `section.key=value` overrides.

    The path after `--resume` is optional, so in `--resume train.steps=2000` argparse mistakes an override for it.
    """
    if args.resume and "=" in args.resume and not Path(args.resume).exists():
        return run_folder.LATEST, [*args.overrides, args.resume]
    return args.resume, args.overrides


def load_config(recipe_name: str, overrides: list[str]) -> tuple[str, Any]:
    """Return the name of the recipe's task, and that task's `Config`. `recipe_name` is a file or a bundled recipe."""
    path = find_recipe(recipe_name)
    settings = read_recipe(path, overrides)  # nested dicts, not yet checked

    task_name = settings.pop("task", None)
    if not isinstance(task_name, str) or task_name not in TASKS:
        hint = suggest(str(task_name), TASKS)  # "Did you mean ...?"
        raise InputError(f"{recipe_name}: task is {task_name!r}. {hint}")
    task_module = importlib.import_module(TASKS[task_name])

    try:
        config = build(task_module.Config, settings)  # checks each key's name, type and range, and fills in defaults
    except InputError as error:
        raise InputError(f"{recipe_name}: {error}") from error

    # The run folder is runs/<the recipe's name> unless train.out is set. Configs are frozen, so make a new one.
    out = Path(config.train.out or f"runs/{path.stem}").expanduser()
    train_config = replace(config.train, out=str(out))
    return task_name, replace(config, train=train_config)
