"""Run a controller in copies of a real environment, from many starts at once: the planner, or random actions.

A controller sees only frames, and the robot's state if the model reads it. It chooses one model step at a time, whose
k actions are then taken one by one.

Shapes: E running trials, C context frames, F steps per plan, k stride, A the size of one of the environment's actions.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.environments import Environment, Step
from ...formats.pictures import as_floats
from ...messages import InputError, progress
from ..model import WorldModel
from ..state import State
from .goals import Start, SuccessTest, frame_and_state, replay
from .plan import plan
from .real_world import open_environment, robot_states

SHOWN_TRIALS = 6  # the first ones keep their frames, for a GIF


class Search(NamedTuple):
    """The planner's settings. All but the last three are arguments of `plan`."""

    method: str = "mppi"
    frames: int = 5
    plans: int = 32
    rounds: int = 3
    elites: int = 4
    beta: float | None = None
    temperature: float = 0.0
    top_k: int | None = 100
    history: int = 2  # real steps that the model observes after its context, to tell velocities


@dataclass
class Trial:
    """One controller's run from one start."""

    start: Start
    environment: Environment
    seen: list[Step]  # the frames and states, from the reset on
    rows: list[np.ndarray] = field(default_factory=list)  # the actions [A] since the start
    rewards: list[float] = field(default_factory=list)
    success: bool = False
    ended_at: int | None = None  # the number of steps after which the environment first terminated or truncated
    is_running: bool = True


Controller = Callable[[list[Trial]], np.ndarray]  # from the running trials to their next actions [E, k, A]


def at_random(stride: int) -> Controller:
    """Return the baseline: the actions that `collect` explores with, which get much further than independent ones."""
    explorers: dict[int, Iterator[np.ndarray]] = {}

    def controller(trials: list[Trial]) -> np.ndarray:
        actions = []
        for trial in trials:
            seed = trial.start.seed
            if seed not in explorers:
                rng = np.random.default_rng([seed, 2])  # not the stream that led to the goal
                explorers[seed] = trial.environment.actions.explore(rng)
            actions.append([next(explorers[seed]) for _ in range(stride)])
        return np.array(actions)

    return controller


def frames_of(steps: list[Step]) -> Tensor:
    return as_floats(np.stack([step.frame for step in steps]))


def planning(model: WorldModel, search: Search) -> Controller:
    """Return model-predictive control: plan to each trial's goal picture, or by reward, and take the first step."""
    stride = model.dataset.stride
    last_plans: dict[int, Tensor] = {}  # [F, k·A], by the start's seed

    def controller(trials: list[Trial]) -> np.ndarray:
        seeds = [trial.start.seed for trial in trials]
        goals = [trial.start.goal for trial in trials if trial.start.goal]
        previous = [last_plans[seed] for seed in seeds if seed in last_plans]

        # Search what the model was trained on, as far as the environment allows it.
        actions = trials[0].environment.actions
        low = torch.from_numpy(actions.low).float().repeat(stride)
        high = torch.from_numpy(actions.high).float().repeat(stride)
        least, greatest = model.action_range
        plans = plan(
            observed_state(model, trials, search),
            goal=frames_of(goals) if goals else None,
            goal_state=robot_states(model, goals) if goals else None,
            frames=search.frames,
            plans=search.plans,
            rounds=search.rounds,
            elites=search.elites,
            previous=torch.stack(previous) if previous else None,
            bounds=(least.clamp(low, high), greatest.clamp(low, high)),
            method=search.method,
            beta=search.beta,
        )
        last_plans.update(zip(seeds, plans, strict=True))
        return plans[:, 0].unflatten(1, (stride, -1)).numpy()

    return controller


def observed_state(model: WorldModel, trials: list[Trial], search: Search) -> State:
    """Return one state that has seen the latest real frames of all `trials`, which have made equally many steps.

    It is built anew for every plan, at the cost of a few frames where the plan takes hundreds. So finished trials cost
    nothing, and there is always room for a plan after the history: a renewed context would forget the history.
    """
    stride = model.dataset.stride
    steps = len(trials[0].rows)
    history = max(0, min(search.history, steps // stride, model.horizon - search.frames))

    def seen_at(steps_ago: int) -> list[Step]:
        """Return what each trial showed then. Before its reset, the world stood still."""
        return [trial.seen[max(0, len(trial.seen) - 1 - steps_ago * stride)] for trial in trials]

    opening = [seen_at(history + age) for age in reversed(range(model.context_frames))]
    context = torch.stack([frames_of(seen) for seen in opening], dim=1)
    states = None
    if model.state_size:
        states = np.array([robot_states(model, seen) for seen in opening]).swapaxes(0, 1)  # [E, C, state size]
    seeds = [trial.start.seed * 2**32 + steps for trial in trials]  # so that a trial doesn't depend on its batch
    state = model.start(context, temperature=search.temperature, top_k=search.top_k, seed=seeds, states=states)
    for steps_ago in reversed(range(history)):
        end = steps - steps_ago * stride
        joined = [np.concatenate(trial.rows[end - stride : end]) for trial in trials]
        seen = seen_at(steps_ago)
        state.observe(frames_of(seen), np.stack(joined), robot_states(model, seen))
    return state


def run_trials(
    controller: Controller,
    env: str,
    model: WorldModel,
    starts: list[Start],
    budget: int,
    test: SuccessTest | None,
    batch_size: int,
    label: str,
) -> list[Trial]:
    """Run `controller` from each of `starts` for `budget` steps: until `test` passes, or without one, to the ending."""
    trials: list[Trial] = []
    with ExitStack() as stack:
        environments = [stack.enter_context(open_environment(model, env)) for _ in starts[:batch_size]]
        bar = stack.enter_context(progress((), label, "step", total=len(starts) * budget))
        for first in range(0, len(starts), batch_size):
            running = []
            for start, environment in zip(starts[first : first + batch_size], environments, strict=False):
                running.append(Trial(start, environment, replay(environment, start)))
            trials += running

            while running:
                for trial, rows in zip(running, controller(running), strict=True):
                    steps_before = len(trial.rows)
                    for row in rows:
                        if trial.is_running:
                            _advance(trial, row, budget, test)
                    steps_after = len(trial.rows) if trial.is_running else budget
                    bar.update(steps_after - steps_before)
                running = [trial for trial in running if trial.is_running]
            for trial in trials[max(first, SHOWN_TRIALS) :]:
                trial.seen.clear()
    return trials


def _advance(trial: Trial, row: np.ndarray, budget: int, test: SuccessTest | None) -> None:
    """Take one real action, and record what came of it."""
    try:
        step = trial.environment.step(row)
    except InputError:
        if trial.ended_at is None:
            raise
        trial.is_running = False  # this environment can't go on after its ending
        return
    trial.seen.append(frame_and_state(step))
    trial.rows.append(row)
    trial.rewards.append(step.reward)
    if trial.ended_at is None and (step.terminated or step.truncated):
        trial.ended_at = len(trial.rows)

    if test is None:
        is_over = trial.ended_at is not None
    else:
        # The environment's ending belongs to its own task, and not to this goal.
        assert trial.start.goal is not None
        trial.success = test(step, trial.start.goal)
        is_over = trial.success
    trial.is_running = not is_over and len(trial.rows) < budget
