"""`eval.py --plan`: plan with the model in the real pushing world, beside a random policy."""

import argparse
from pathlib import Path
from typing import Any

import torch

from ...data.pushing import PUSHING
from ...formats.pictures import write_pictures
from ...formats.weights import write_json
from ...messages import InputError, note
from .. import ivideogpt
from ..metrics import control
from ..model import WorldModel

SHOWN = 6


def run(model: WorldModel, folder: Path, args: argparse.Namespace) -> None:
    fits = PUSHING in model.metadata.datasets and (model.action_size, model.dataset.stride) == (2, 1)
    if args.data not in (None, PUSHING) or not fits:
        raise InputError("--plan needs the real world, so it takes a model of 'pushing' at stride 1. See nanovwm.plan.")
    report: dict[str, Any] = {}
    for task in control.TASKS:
        starts, films = control.fixed_starts(task, args.starts), {}
        policies = {"planner": control.planning(model, task, starts, args.seed), "random": control.at_random(args.seed)}
        for name, policy in policies.items():
            report.setdefault(task, {})[name], frames = control.control(policy, task, starts, model)
            films[name] = control.with_goals(frames[:SHOWN], starts.goals[:SHOWN])
        times = torch.arange(control.MAX_STEPS + 1)  # an episode that is over stands still
        films = {name: film[:, times.clamp(max=film.shape[1] - 1)] for name, film in films.items()}
        write_pictures(args.out / f"plan-{task}.gif", films, 1)

    print(f"{args.starts} starts; success is ending within {control.TOLERANCE:.0%} of the table's width")
    print(f"{'To the goal':<14}{'Policy':<10}{'Success':>8}{'Distance':>10}{'Steps':>7}")
    for task, row in report.items():
        for name, found in row.items():
            print(f"{task:<14}{name:<10}{found['success']:>8.0%}{found['distance']:>10.3f}{found['steps']:>7.1f}")
    limits = {"max_steps": control.MAX_STEPS, "least_distance": control.LEAST_DISTANCE, "tolerance": control.TOLERANCE}
    report["protocol"] = {"model": args.model, "starts": args.starts, "seed": args.seed, **limits, **control.SEARCH}
    report["sha256"] = {"model": ivideogpt.file_hashes(folder)}
    write_json(args.out / "plan.json", report)
    note(f"wrote plan.json, plan-pusher.gif and plan-block.gif to {args.out}")
