"""`eval.py --plan`: control the real pushing world by planning in the model, and compare that with a random policy.

world/control/pushing.py has the benchmark. This file runs it, prints a table, and writes plan.json and two GIFs.
"""

import argparse
from pathlib import Path
from typing import Any

import torch

from ...data.pushing import PUSHING
from ...formats.pictures import write_pictures
from ...formats.weights import write_json
from ...messages import InputError, note
from .. import ivideogpt
from ..control import pushing as control
from ..model import WorldModel

SHOWN_EPISODES = 6  # in each GIF


def run(model: WorldModel, folder: Path, args: argparse.Namespace) -> None:
    """Run the command for `model`, which was loaded from `folder`."""
    fits_pushing = PUSHING in model.metadata.datasets and model.action_size == 2 and model.dataset.stride == 1
    if args.data not in (None, PUSHING) or not fits_pushing:
        raise InputError("--plan needs the real world, so give --env ID, or a model of 'pushing' at stride 1")

    scores = {task: _run_task(model, task, args) for task in control.TASKS}
    _print_table(scores, args.starts)
    protocol = {
        "model": args.model,
        "starts": args.starts,
        "seed": args.seed,
        "max_steps": control.MAX_STEPS,
        "least_distance": control.MIN_DISTANCE,
        "tolerance": control.TOLERANCE,
        **control.SEARCH,
    }
    report = {**scores, "protocol": protocol, "sha256": {"model": ivideogpt.file_hashes(folder)}}
    write_json(args.out / "plan.json", report)
    note(f"wrote plan.json, plan-pusher.gif and plan-block.gif to {args.out}")


def _run_task(model: WorldModel, task: str, args: argparse.Namespace) -> dict[str, Any]:
    """Return each policy's scores on `task`, and write a GIF of its first episodes."""
    starts = control.fixed_starts(task, args.starts)
    policies = {
        "planner": control.planning(model, task, starts, args.seed),
        "random": control.at_random(args.seed),
    }
    scores = {}
    videos = {}
    for name, policy in policies.items():
        scores[name], frames = control.control(policy, task, starts, model)
        video = control.with_goals(frames[:SHOWN_EPISODES], starts.goals[:SHOWN_EPISODES])
        # The videos play side by side, so one that ends early repeats its last frame.
        times = torch.arange(control.MAX_STEPS + 1).clamp(max=video.shape[1] - 1)
        videos[name] = video[:, times]
    write_pictures(args.out / f"plan-{task}.gif", videos, 1)
    return scores


def _print_table(scores: dict[str, dict[str, Any]], num_starts: int) -> None:
    print(f"{num_starts} starts; success is ending within {control.TOLERANCE:.0%} of the table's width")
    print(f"{'To the goal':<14}{'Policy':<10}{'Success':>8}{'Distance':>10}{'Steps':>7}")
    for task, by_policy in scores.items():
        for policy, row in by_policy.items():
            print(f"{task:<14}{policy:<10}{row['success']:>8.0%}{row['distance']:>10.3f}{row['steps']:>7.1f}")
