"""`train.py`: resolve the config, build its task, and hand it to the loop."""

import argparse
import importlib
import json
from dataclasses import asdict, replace
from pathlib import Path

import torch

from .. import ranks
from ..devices import checked_device
from ..formats.schema import build, suggest
from ..messages import InputError
from ..training import run_folder
from ..training.logs import check_extras
from ..training.loop import train
from ..training.recipe import find_recipe, read_recipe

# A recipe's `task` names one of these modules, each with a Config and a Task.
TASKS = {
    "tokenizer": "nanovwm.world.tasks.tokenizer",
    "dynamics": "nanovwm.world.tasks.dynamics",
    "vq": "nanovwm.image.tasks.vq",
    "amused": "nanovwm.image.tasks.amused",
    "instruct": "nanovwm.text.task",
}


def run(args: argparse.Namespace) -> None:
    resume, overrides = args.resume, args.overrides
    if resume and "=" in resume and not Path(resume).exists():  # as in `--resume train.steps=2000`
        resume, overrides = run_folder.LATEST, [*overrides, resume]
    path = find_recipe(args.config)
    table = read_recipe(path, overrides)
    if (name := table.pop("task", None)) not in tuple(TASKS):
        raise InputError(f"{args.config}: task is {name!r}. {suggest(str(name), TASKS)}")
    module = importlib.import_module(TASKS[name])
    try:
        config = build(module.Config, table)
    except InputError as error:
        raise InputError(f"{args.config}: {error}") from error
    out = Path(config.train.out or f"runs/{path.stem}").expanduser()
    config = replace(config, train=replace(config.train, out=str(out)))
    recipe = json.loads(json.dumps({"task": name, **asdict(config)}))
    check_extras(config.train.log_to)

    with ranks.process_group(config.train.device):
        device = checked_device(config.train.device)
        ranks.on_rank0(lambda: run_folder.find_start(out, resume, recipe))  # refuse before the slow part
        torch.manual_seed(config.train.seed)  # every rank builds the same model
        train(module.Task(config, device), config.train, device, recipe, resume)
