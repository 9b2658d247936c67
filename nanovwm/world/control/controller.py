"""Score a model as a controller in a real environment, beside random actions: to goal pictures, or by reward.

goals.py chooses the starts, and trials.py runs them. This file turns the trials into rates and returns with 95%
intervals. Both controllers get the same starts, so they are compared start by start.

Shapes: E starts, T frames, H×W pixels.
"""

import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy  # it loads a submodule on first use, so other commands start no slower

from ...formats.pictures import as_floats, write_pictures
from ...messages import InputError
from ..model import WorldModel
from .goals import Goals, Start, find_starts, held_out_seeds
from .real_world import open_environment
from .trials import SHOWN_TRIALS, Search, Trial, at_random, planning, run_trials

CONFIDENCE = 0.95
REWARD_BUDGET = 100  # steps
ROLLOUTS_PER_BATCH = 2048  # starts × plans
MAX_BATCH_SIZE = 64  # each start of a batch has its own copy of the environment
MAX_GIF_FRAMES = 200


class Result(NamedTuple):
    report: dict[str, Any]  # for plan.json
    trials: dict[str, list[Trial]]  # "planner" and "random"


class NoRewards(InputError):
    """There is no reward to plan by."""


def score_goals(
    model: WorldModel,
    env: str,
    goals: Goals,
    search: Search,
    starts: int = 50,
    budget: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> Result:
    """Score how often each controller reaches a goal picture within `budget` steps: by default, twice the goal's."""
    budget = budget or 2 * goals.steps
    batch_size = batch_size or _batch_size(search)
    _check_model(model)
    with open_environment(model, env) as environment:
        found, test, left_out = find_starts(environment, goals, starts, seed)

    trials = {}
    controllers = {"random": at_random(model.dataset.stride), "planner": planning(model, search)}
    for name, controller in controllers.items():  # random first: it finds a faulty environment sooner
        trials[name] = run_trials(controller, env, model, found, budget, test, batch_size, name)
    report = {
        "starts": len(found),
        "left_out": left_out,
        "goal_steps": goals.steps,
        "latest_start": goals.latest_start,
        "budget": budget,
        "success_test": test.description,
        "picture_threshold": test.threshold,
        **compare_successes(trials["planner"], trials["random"]),
        "outcomes": _outcomes(trials),
    }
    return Result(report, trials)


def score_rewards(
    model: WorldModel,
    env: str,
    search: Search,
    starts: int = 50,
    budget: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    only_if_rewarded: bool = False,
) -> Result:
    """Score each controller's return, from a reset to the ending or for `budget` steps.

    With `only_if_rewarded`, raise NoRewards before planning if the random runs show nothing to gain.
    """
    budget = budget or REWARD_BUDGET
    batch_size = batch_size or _batch_size(search)
    _check_model(model)
    open_environment(model, env).close()  # for its checks
    if not model.predicts_rewards:
        raise NoRewards("this model predicts no rewards. Train it on episodes that have them, or use --task goal.")

    found = [Start(reset_seed, []) for reset_seed in itertools.islice(held_out_seeds(seed), starts)]
    baseline = at_random(model.dataset.stride)
    random = run_trials(baseline, env, model, found, budget, None, batch_size, "random")
    rewards = {reward for trial in random for reward in trial.rewards}
    if not all(math.isfinite(reward) for reward in rewards):
        raise InputError(f"{env} gave a reward that is NaN or infinite. Correct it, or use --task goal.")
    can_end = any(trial.ended_at is not None and trial.ended_at < budget for trial in random)
    returns_can_differ = len(rewards) > 1 or (can_end and rewards != {0})
    if only_if_rewarded and not returns_can_differ:
        raise NoRewards(f"every step of the random runs gave the reward {rewards.pop():g}. --task reward plans anyway.")

    planner = run_trials(planning(model, search), env, model, found, budget, None, batch_size, "planner")
    trials = {"random": random, "planner": planner}
    report = {"starts": starts, "budget": budget, **compare_returns(planner, random), "outcomes": _outcomes(trials)}
    return Result(report, trials)


def _batch_size(search: Search) -> int:
    return max(1, min(ROLLOUTS_PER_BATCH // search.plans, MAX_BATCH_SIZE))


def _check_model(model: WorldModel) -> None:
    if not model.action_size:
        raise InputError("this model takes no actions, so it can't plan. Train it on episodes that have them.")
    if model.metadata.goal_conditioned:
        raise InputError("this model was trained with data.goal, and planning needs one that was not")


def compare_successes(planner: list[Trial], random: list[Trial]) -> dict[str, Any]:
    """Return each one's rate of success with Wilson's interval, and whether the planner is better (McNemar's test)."""
    report: dict[str, Any] = {}
    for name, trials in (("planner", planner), ("random", random)):
        solved = [trial for trial in trials if trial.success]
        after_ending = [trial for trial in solved if trial.ended_at is not None and trial.ended_at < len(trial.rows)]
        interval = scipy.stats.binomtest(len(solved), len(trials)).proportion_ci(CONFIDENCE, method="wilson")
        report[name] = {
            "success": len(solved) / len(trials),
            "interval": [float(interval.low), float(interval.high)],
            "solved": len(solved),
            "solved_after_ending": len(after_ending),
        }

    # Only the starts that one solves and the other doesn't tell them apart.
    wins = [ours.success for ours, theirs in zip(planner, random, strict=True) if ours.success != theirs.success]
    report["better_than_random"] = False
    if wins:
        chance = scipy.stats.binomtest(wins.count(True), len(wins), alternative="greater").pvalue
        report["better_than_random"] = bool(chance < (1 - CONFIDENCE) / 2)
    return report


def compare_returns(planner: list[Trial], random: list[Trial]) -> dict[str, Any]:
    """Return each one's mean return with Student's interval, and whether the planner is better (a paired t-test)."""
    ours = np.array([sum(trial.rewards) for trial in planner])  # [E]
    theirs = np.array([sum(trial.rewards) for trial in random])
    report: dict[str, Any] = {}
    for name, returns in (("planner", ours), ("random", theirs), ("difference", ours - theirs)):
        interval = None
        if len(returns) > 1:
            margin = scipy.stats.t.ppf((1 + CONFIDENCE) / 2, len(returns) - 1) * scipy.stats.sem(returns)
            interval = [float(returns.mean() - margin), float(returns.mean() + margin)]
        report[name] = {"return": float(returns.mean()), "interval": interval}
    gain = report["difference"]["interval"]
    report["better_than_random"] = gain is not None and gain[0] > 0
    return report


def _outcomes(trials: dict[str, list[Trial]]) -> list[dict[str, Any]]:
    """Return what each controller did from each start."""
    outcomes: list[dict[str, Any]] = []
    for trial in trials["planner"]:
        outcomes.append({"reset_seed": trial.start.seed, "start_step": len(trial.start.rows)})
    for name, runs in trials.items():
        for outcome, trial in zip(outcomes, runs, strict=True):
            score = {"success": trial.success} if trial.start.goal else {"return": sum(trial.rewards)}
            outcome[name] = {**score, "steps": len(trial.rows), "ended_at": trial.ended_at}
    return outcomes


def write_animation(path: Path, result: Result) -> None:
    """Write a GIF of the first starts, with the planner, random actions and any goal side by side."""
    shown = {name: result.trials[name][:SHOWN_TRIALS] for name in ("planner", "random")}
    longest = max(len(trial.rows) for trials in shown.values() for trial in trials)
    times = np.linspace(0, longest, min(longest + 1, MAX_GIF_FRAMES)).round().astype(int).tolist()

    clips = {}
    for name, trials in shown.items():
        videos = []
        for trial in trials:
            frames = [step.frame for step in trial.seen[len(trial.start.rows) :]]
            videos.append([frames[min(t, len(frames) - 1)] for t in times])  # one that is over keeps its last frame
        clips[name] = as_floats(np.array(videos))  # [E, T, 3, H, W]
    goals = [trial.start.goal.frame for trial in shown["planner"] if trial.start.goal]
    if goals:
        clips["goal"] = as_floats(np.stack(goals))[:, None].expand_as(clips["planner"])
    write_pictures(path, clips, 1, times=times)
