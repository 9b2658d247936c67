"""`train.py`: resolve the config, build its task, and hand it to the loop."""

import argparse
import importlib
import os
import shlex
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import torch

from ..errors import InputError
from ..formats.schema import build, suggest
from ..formats.weights import write_json
from ..training.loop import train
from ..world.model import checked_device
from .recipe import find_recipe, read_recipe

TASKS = ("tokenizer", "dynamics")  # files in tasks/, each with a Config and a Task


def commit() -> str | None:
    """The commit of this code, if it runs from a checkout."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists():
        return None
    try:
        described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=root, capture_output=True, text=True)
    except OSError:
        return None
    return described.stdout.strip() or None


def run(args: argparse.Namespace) -> None:
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise InputError("training runs in one process. Start it with python, not torchrun.")
    path = find_recipe(args.config)
    table = read_recipe(path, args.overrides)
    if (name := table.pop("task", None)) not in TASKS:
        raise InputError(f"{args.config}: task is {name!r}. {suggest(str(name), TASKS)}")
    module = importlib.import_module(f"..tasks.{name}", __package__)
    try:
        config = build(module.Config, table)
    except InputError as error:
        raise InputError(f"{args.config}: {error}") from error
    out = Path(config.train.out or f"runs/{path.stem}").expanduser()
    config = replace(config, train=replace(config.train, out=str(out)))
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} already exists, and a run never overwrites. Remove it, or set train.out=FOLDER.")

    torch.manual_seed(config.train.seed)
    task = module.Task(config, checked_device(config.train.device))
    origin = {"command": shlex.join(sys.argv), "commit": commit()}
    write_json(out / "config.json", {"task": name, **asdict(config), "origin": origin})
    train(task, config.train)
    print(f"wrote {out / 'model'}", file=sys.stderr)
