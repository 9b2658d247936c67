"""`eval.py --plan --env ID`: control a real environment by planning in the model, beside random actions.

world/control/controller.py does the scoring. This file reads the flags, prints the results, and writes plan.json and a
GIF for each task.
"""

import argparse
from typing import Any

from ...arguments import import_function
from ...formats.weights import write_json
from ...messages import InputError, note
from ..control.controller import NoRewards, Result, score_goals, score_rewards, write_animation
from ..control.goals import Goals, NoGoals
from ..control.plan import MAX_BETA
from ..control.trials import Search
from ..model import WorldModel

GOAL_FLAGS = ("goal_steps", "policy", "success")
ENV_FLAGS = ("task", "budget", "method", "beta", "plans", "rounds", "elites", *GOAL_FLAGS)
RANDOM = "collect's exploration, which is correlated in time"


def check_flags(args: argparse.Namespace) -> None:
    """Refuse flags that would have no effect, and make planning greedy unless a temperature is given."""
    if args.env is None:
        _refuse(args, ENV_FLAGS, "is for --plan --env ID")
        return
    if not args.plan:
        raise InputError("--env is for scoring a controller. Add --plan.")
    _refuse(args, ("data",), "has no use with --env, whose own runs give the starts")
    if args.task == "reward":
        _refuse(args, GOAL_FLAGS, "has no use with --task reward")
    if args.beta is not None and not 0 <= args.beta <= MAX_BETA:
        raise InputError(f"--beta must be from 0 to {MAX_BETA}, not {args.beta:g}")
    if args.temperature is None:
        args.temperature = 0.0


def _refuse(args: argparse.Namespace, names: tuple[str, ...], reason: str) -> None:
    for name in names:
        if getattr(args, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} {reason}")


def run(model: WorldModel, model_hashes: dict[str, str], args: argparse.Namespace) -> None:
    """Run the task that --task names, or else each one that applies."""
    search = Search(frames=min(Search().frames, model.horizon))
    search = search._replace(**{key: value for key, value in vars(args).items() if _sets(key, value)})
    goals = Goals(
        steps=args.goal_steps or Goals().steps,
        policy=import_function(args.policy, "--policy") if args.policy else None,
        success=import_function(args.success, "--success", "task:solved for task.py") if args.success else None,
    )
    options = {"starts": args.starts, "budget": args.budget, "seed": args.seed, "batch_size": args.batch_size}
    protocol = {
        "model": args.model,
        "env": args.env,
        "seed": args.seed,
        "stride": model.dataset.stride,
        "policy": args.policy,
        "success": args.success,
        "random": RANDOM,
        **search._asdict(),
    }
    skipped: dict[str, str] = {}
    report = {"protocol": protocol, "sha256": {"model": model_hashes}, "skipped": skipped}

    written = []
    for task in [args.task] if args.task else ["goal", "reward"]:
        try:
            if task == "goal":
                result = score_goals(model, args.env, goals, search, **options)
            else:
                result = score_rewards(model, args.env, search, only_if_rewarded=not args.task, **options)
        except (NoGoals, NoRewards) as error:
            if args.task:
                raise
            skipped[task] = str(error)
            note(f"No {task} task: {error}")
            continue
        if task == "goal":
            print_goals(result, args.starts)
        else:
            print_rewards(result)
        report[task] = result.report
        write_json(args.out / "plan.json", report)  # now, in case the next task is interrupted
        write_animation(args.out / f"plan-{task}.gif", result)
        written.append(f"plan-{task}.gif")

    if not written:
        raise InputError(f"neither task can be scored in {args.env}, for the reasons above")
    write_json(args.out / "plan.json", report)
    note(f"wrote plan.json, {', '.join(written)} to {args.out}")


def _sets(key: str, value: Any) -> bool:
    """Return whether a flag is one of the planner's settings, and was given."""
    return key in Search._fields and value is not None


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
    ours = report["planner"]["solved_after_ending"]
    theirs = report["random"]["solved_after_ending"]
    if ours or theirs:
        print(f"Runs go on past the environment's own ending: {ours} planned and {theirs} random successes came later.")
    _print_verdict(report)


def print_rewards(result: Result) -> None:
    report = result.report
    print(f"By reward, from a reset to the ending or for {report['budget']} steps, on {report['starts']} starts")
    print(f"{'':<10}{'Return':>10}   95% interval")
    for name in ("planner", "random", "difference"):
        interval = report[name]["interval"]
        text = f"{interval[0]:.4g} to {interval[1]:.4g}" if interval else "none for one start"
        print(f"{name:<10}{report[name]['return']:>10.4g}   {text}")
    _print_verdict(report)


def _print_verdict(report: dict[str, Any]) -> None:
    print(f"Random actions are {RANDOM}.")
    if report["better_than_random"]:
        print("The planner is better than random actions.\n")
    else:
        print("The planner is no better than random actions, as far as these starts can show.\n")
