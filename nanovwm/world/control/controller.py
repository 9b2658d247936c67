"""Score a model as a controller in a real environment, beside random actions: to goal pictures, or by reward.

goals.py chooses the starts, and trials.py runs them. This file turns the trials into rates and returns with 95%
intervals. Both controllers get the same starts, so they are compared start by start.

Shapes: E starts.
"""

import itertools
import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy  # it loads a submodule on first use, so other commands start no slower

from ...data.environments import Environment, Registered
from ...formats.pictures import write_pictures
from ...messages import InputError
from ..model import WorldModel
from .faults import at_fault
from .goals import Goals, Start, find_starts, held_out_seeds
from .real_world import open_environment
from .trials import SHOWN_TRIALS, Planner, Trial, acting, at_random, frames_of, planning, run_trials, side_by_side

CONFIDENCE = 0.95
REWARD_BUDGET = 200  # steps, as in an episode of `collect`
ROLLOUTS_PER_BATCH = 2048  # starts × plans
MAX_BATCH_SIZE = 64  # each start of a batch has its own copy of the environment


class Result(NamedTuple):
    report: dict[str, Any]  # for plan.json
    trials: dict[str, list[Trial]]  # "planner", "random", and "policy" if the model has one and plans by reward


class NoRewards(InputError):
    """There is no reward to plan by."""


def score_goals(
    model: WorldModel,
    env: Registered | str,
    goals: Goals,
    planner: Planner,
    starts: int = 50,
    budget: int | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    later_steps: int = 0,
) -> Result:
    """Score how often each controller reaches a goal picture within `budget` steps: by default, twice the goal's.

    `later_steps` are those that the caller will plan afterwards, for the estimate of the time left.
    """
    budget = budget or 2 * goals.steps
    _check_model(model)
    with open_environment(model, env) as environment:
        found, test, left_out = find_starts(environment, goals, starts, seed)

    with _copies(model, env, planner, len(found), batch_size) as environments:
        # Random actions go first: they find a faulty environment sooner.
        random = run_trials(at_random(model.dataset.stride), environments, found, budget, test, "random")
        planned = run_trials(planning(model, planner), environments, found, budget, test, "planner", later_steps)
    report = {
        "starts": len(found),
        "left_out": left_out,
        "goal_steps": goals.steps,
        "latest_start": goals.latest_start,
        "budget": budget,
        "success_test": test.description,
        "picture_threshold": test.threshold,
        **compare_successes(planned, random),
    }
    return _result(report, {"planner": planned, "random": random})


def score_rewards(
    model: WorldModel,
    env: Registered | str,
    planner: Planner,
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
    _check_model(model)
    if not model.predicts_rewards:
        raise NoRewards("this model predicts no rewards. Train it on episodes that have them, or use --task goal.")

    found = [Start(reset_seed, []) for reset_seed in itertools.islice(held_out_seeds(seed), starts)]
    with _copies(model, env, planner, starts, batch_size) as environments:
        random = run_trials(at_random(model.dataset.stride), environments, found, budget, None, "random")
        rewards = {reward for trial in random for reward in trial.rewards}
        if not all(math.isfinite(reward) for reward in rewards):
            raise InputError(f"{env} gave a reward that is NaN or infinite. Correct it, or use --task goal.")
        can_end = any(trial.ended_at is not None and trial.ended_at < budget for trial in random)
        returns_can_differ = len(rewards) > 1 or (can_end and rewards != {0})
        if only_if_rewarded and not returns_can_differ:
            reward = rewards.pop()
            raise NoRewards(f"every step of the random runs gave the reward {reward:g}. --task reward plans anyway.")
        trials = {"planner": [], "random": random}
        if model.agent is not None:
            trials["policy"] = run_trials(acting(model, planner), environments, found, budget, None, "policy")
        trials["planner"] = run_trials(planning(model, planner), environments, found, budget, None, "planner")

    report = {"starts": starts, "budget": budget, **compare_returns(trials["planner"], random)}
    if model.agent is not None:
        own = compare_returns(trials["policy"], random)
        report["policy"] = own["planner"] | {key: own[key] for key in ("difference", "better_than_random")}
        if not report["better_than_random"] and not own["better_than_random"]:
            report["at_fault"] = at_fault(model, random[:SHOWN_TRIALS], trials["policy"][:SHOWN_TRIALS])
    return _result(report, trials)


@contextmanager
def _copies(
    model: WorldModel, env: Registered | str, planner: Planner, starts: int, batch_size: int | None
) -> Iterator[list[Environment]]:
    """Open a copy of `env` for each start of a batch."""
    batch_size = batch_size or max(1, min(ROLLOUTS_PER_BATCH // planner.search.plans, MAX_BATCH_SIZE))
    with ExitStack() as stack:
        yield [stack.enter_context(open_environment(model, env)) for _ in range(min(starts, batch_size))]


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
        after_limit = [trial for trial in solved if trial.ended_at is not None and trial.ended_at < len(trial.rows)]
        interval = scipy.stats.binomtest(len(solved), len(trials)).proportion_ci(CONFIDENCE, method="wilson")
        report[name] = {
            "success": len(solved) / len(trials),
            "interval": [float(interval.low), float(interval.high)],
            "solved": len(solved),
            "solved_after_time_limit": len(after_limit),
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
        interval = mean_interval(returns) if len(returns) > 1 else None
        report[name] = {"return": float(returns.mean()), "interval": interval}
    gain = report["difference"]["interval"]
    report["better_than_random"] = gain is not None and gain[0] > 0
    return report


def mean_interval(values: np.ndarray) -> tuple[float, float]:
    """Return Student's confidence interval for the mean of `values` [E]."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # scipy warns if they are all equal
        low, high = scipy.stats.ttest_1samp(values, 0).confidence_interval(CONFIDENCE)
    return float(low), float(high)


def _result(report: dict[str, Any], trials: dict[str, list[Trial]]) -> Result:
    """Add to `report` what each controller did from each start."""
    outcomes: list[dict[str, Any]] = [
        {"reset_seed": trial.start.seed, "start_step": len(trial.start.rows)} for trial in trials["random"]
    ]
    for name, runs in trials.items():
        for outcome, trial in zip(outcomes, runs, strict=True):
            score = {"success": trial.success} if trial.start.goal else {"return": sum(trial.rewards)}
            outcome[name] = {**score, "steps": len(trial.rows), "ended_at": trial.ended_at}
    return Result(report | {"outcomes": outcomes}, trials)


def write_animation(path: Path, result: Result) -> None:
    """Write a GIF of the first starts, with the planner, random actions and any goal side by side."""
    videos, times = side_by_side(result.trials)
    goals = [trial.start.goal for trial in result.trials["planner"][:SHOWN_TRIALS] if trial.start.goal]
    if goals:
        videos["goal"] = frames_of(goals)[:, None].expand_as(videos["planner"])
    write_pictures(path, videos, 1, times=times)
