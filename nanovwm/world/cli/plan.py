"""`eval.py --plan`: control a real world by planning in the model, beside random actions.

The world is --env (control/controller.py) or else the pushing world (control/pushing.py). This file reads the flags,
prints the results, and writes plan.json and a GIF for each task.
"""

import argparse
from dataclasses import replace
from typing import Any

from ...arguments import import_function
from ...data.environments import with_kwargs
from ...data.pushing import PUSHING
from ...formats.weights import write_json
from ...messages import InputError, note
from ..control import pushing
from ..control.controller import REWARD_BUDGET, NoRewards, Result, score_goals, score_rewards, write_animation
from ..control.goals import Goals, NoGoals
from ..control.plan import wider_search
from ..control.trials import Planner
from ..model import WorldModel
from .inputs import refuse_flags

SEARCH_FLAGS = ("method", "beta", "plans", "rounds", "elites")
GOAL_FLAGS = ("goal_steps", "policy", "success")
RANDOM = "collect's exploration, which is correlated in time"


def check_flags(args: argparse.Namespace) -> None:
    """Refuse flags that would have no effect, and make planning greedy unless a temperature is given."""
    if not args.plan:
        refuse_flags(args, ("env", *SEARCH_FLAGS), "is for scoring a controller. Add --plan.")
    elif args.temperature is None:
        args.temperature = 0.0
    if args.env is None:
        refuse_flags(args, ("env_kwargs", "task", "budget", *GOAL_FLAGS), "is for --plan --env ID")
    else:
        refuse_flags(args, ("data",), "has no use with --env, whose own runs give the starts")
    if args.task == "reward":
        refuse_flags(args, GOAL_FLAGS, "has no use with --task reward")


def run(model: WorldModel, model_hashes: dict[str, str], args: argparse.Namespace) -> None:
    """Run the command for a model that is loaded already."""
    planner = Planner() if args.env else pushing.PLANNER
    given = {name: getattr(args, name) for name in SEARCH_FLAGS if getattr(args, name) is not None}
    search = replace(planner.search, frames=args.frames or min(planner.search.frames, model.horizon), **given)
    planner = planner._replace(search=search, temperature=args.temperature, top_k=args.top_k)

    report: dict[str, Any] = {
        "protocol": {"model": args.model, "seed": args.seed, **planner.settings()},
        "sha256": {"model": model_hashes},
    }
    tasks = _in_environment(model, planner, report, args) if args.env else _in_pushing(model, planner, report, args)
    write_json(args.out / "plan.json", report)
    note(f"wrote plan.json, {', '.join(f'plan-{task}.gif' for task in tasks)} to {args.out}")


def _in_pushing(model: WorldModel, planner: Planner, report: dict[str, Any], args: argparse.Namespace) -> list[str]:
    """Add both of the pushing world's tasks to `report`, and return their names."""
    fits_pushing = PUSHING in model.metadata.datasets and model.action_size == 2 and model.dataset.stride == 1
    if args.data not in (None, PUSHING) or not fits_pushing:
        raise InputError("--plan needs the real world, so give --env ID, or a model of 'pushing' at stride 1")
    report["protocol"] |= {
        "starts": args.starts,
        "max_steps": pushing.MAX_STEPS,
        "least_distance": pushing.MIN_DISTANCE,
        "tolerance": pushing.TOLERANCE,
    }
    for task in pushing.TASKS:
        report[task] = pushing.score_task(model, task, planner, args.starts, args.seed, args.out / f"plan-{task}.gif")

    print(f"{args.starts} starts; success is ending within {pushing.TOLERANCE:.0%} of the table's width")
    print(f"{'To the goal':<14}{'Policy':<10}{'Success':>8}{'Distance':>10}{'Steps':>7}")
    for task in pushing.TASKS:
        for policy, row in report[task].items():
            print(f"{task:<14}{policy:<10}{row['success']:>8.0%}{row['distance']:>10.3f}{row['steps']:>7.1f}")
    return list(pushing.TASKS)


def _in_environment(model: WorldModel, planner: Planner, report: dict[str, Any], args: argparse.Namespace) -> list[str]:
    """Add to `report` the task that --task names, or else each one that applies, and return their names."""
    goals = Goals(
        steps=args.goal_steps or Goals().steps,
        policy=import_function(args.policy, "--policy") if args.policy else None,
        success=import_function(args.success, "--success", "task:solved for task.py") if args.success else None,
    )
    env = with_kwargs(args.env, args.env_kwargs)
    options = {"starts": args.starts, "budget": args.budget, "seed": args.seed, "batch_size": args.batch_size}
    report["protocol"] |= {
        "env": args.env,
        "env_kwargs": env.kwargs,
        "stride": model.dataset.stride,
        "policy": args.policy,
        "success": args.success,
        "random": RANDOM,
    }
    report["skipped"] = {}

    has_both_tasks = not args.task and model.predicts_rewards
    reward_steps = args.starts * (args.budget or REWARD_BUDGET) if has_both_tasks else 0

    scored = []
    for task in [args.task] if args.task else ["goal", "reward"]:
        try:
            if task == "goal":
                wider = {key: value for key, value in wider_search(model).items() if getattr(args, key) is None}
                own = planner._replace(search=replace(planner.search, **wider))
                result = score_goals(model, env, goals, own, later_steps=reward_steps, **options)
                result.report["search"] = own.settings()
                print_goals(result, args.starts)
            else:
                result = score_rewards(model, env, planner, only_if_rewarded=not args.task, **options)
                print_rewards(result)
        except (NoGoals, NoRewards) as error:
            if args.task:
                raise
            report["skipped"][task] = str(error)
            note(f"No {task} task: {error}")
            continue
        report[task] = result.report
        write_json(args.out / "plan.json", report)  # now, in case the next task is interrupted
        write_animation(args.out / f"plan-{task}.gif", result)
        scored.append(task)
    if not scored:
        raise InputError(f"neither task can be scored in {args.env}, for the reasons above")
    return scored


def print_goals(result: Result, wanted_starts: int) -> None:
    report = result.report
    starts = report["starts"]
    left_out = report["left_out"]
    print(f"To a goal picture {report['goal_steps']} steps ahead, within {report['budget']} steps, on {starts} starts")
    print(f"Success, at any step: {report['success_test']}")
    print(f"Left out: {left_out['already_solved']} starts already solved, {left_out['too_short']} runs too short")
    if starts < wanted_starts:
        print(f"So few runs were of use that the search stopped at {starts} of {wanted_starts} starts.")
    print(f"{'':<10}{'Success':>10}   95% interval")
    for name in ("planner", "random"):
        low, high = report[name]["interval"]
        print(f"{name:<10}{report[name]['success']:>10.0%}   {low:.0%} to {high:.0%}")
    ours = report["planner"]["solved_after_time_limit"]
    theirs = report["random"]["solved_after_time_limit"]
    if ours or theirs:
        print(f"Runs go on past the environment's time limit: {ours} planned and {theirs} random successes came later.")
    _print_verdict(report)


def print_rewards(result: Result) -> None:
    report = result.report
    print(f"By reward, from a reset to the ending or for {report['budget']} steps, on {report['starts']} starts")
    print(f"{'':<10}{'Return':>10}   95% interval")
    for name in ("planner", "policy", "random", "difference"):
        if name in report:
            interval = report[name]["interval"]
            text = f"{interval[0]:.4g} to {interval[1]:.4g}" if interval else "none for one start"
            print(f"{name:<10}{report[name]['return']:>10.4g}   {text}")
    if "policy" in report:
        verdict = "better" if report["policy"]["better_than_random"] else "no better"
        print(f"The difference is the planner's from random. The policy alone is {verdict} than random actions.")
    _print_verdict(report)
    if "at_fault" in report:
        print(f"{report['at_fault']['reason']}\n")


def _print_verdict(report: dict[str, Any]) -> None:
    print(f"Random actions are {RANDOM}.")
    if report["better_than_random"]:
        print("The planner is better than random actions.\n")
    else:
        print("The planner is no better than random actions, as far as these starts can show.\n")
