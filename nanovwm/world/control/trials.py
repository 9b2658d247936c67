"""The closed loop: run a controller in copies of a real world, from many starts at once.

Every task runs here: goal pictures and rewards in any environment (controller.py), the pushing world's (pushing.py),
and a user's policies (policies.py). A controller sees only frames, and the robot's state if the model reads it. It
chooses one model step at a time, whose k actions are then taken one by one.

Shapes: E running trials, C context frames, F steps per plan, k stride, A the size of one of the environment's actions.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.environments import Step
from ...formats.pictures import as_floats
from ...messages import InputError, progress
from ...models.state import State
from ..model import WorldModel
from .goals import Start, frame_and_state, replay
from .plan import plan
from .real_world import robot_states
from .search import Search

SHOWN_TRIALS = 6  # the first ones keep their frames, for a GIF
MAX_GIF_FRAMES = 200


class Planner(NamedTuple):
    """How the planner searches, and how it runs the model."""

    search: Search = Search(frames=5, plans=32, rounds=3, elites=4)
    temperature: float = 0.0
    top_k: int | None = 100
    history: int = 2  # real steps that the model observes after its context, to tell velocities

    def settings(self) -> dict[str, Any]:
        """Return all of them in one flat record, for a report."""
        return asdict(self.search) | {"temperature": self.temperature, "top_k": self.top_k, "history": self.history}


@dataclass
class Trial:
    """One controller's run from one start."""

    start: Start
    environment: Any  # an `Environment`, or anything with its `reset` and `step`
    seen: list[Step]  # the frames and states, from the reset on. Past the shown trials, only the last is kept
    rows: list[np.ndarray] = field(default_factory=list)  # the actions [A] since the start
    rewards: list[float] = field(default_factory=list)
    success: bool = False
    ended_at: int | None = None  # the number of steps after which the environment first terminated or truncated
    is_running: bool = True


Controller = Callable[[list[Trial]], np.ndarray]  # from the running trials to their next actions [E, k, A]
Test = Callable[[Step, Step], bool]  # whether a step has reached a goal


def run_trials(
    controller: Controller,
    environments: Sequence[Any],
    starts: list[Start],
    budget: int,
    test: Test | None,
    label: str,
    later_steps: int = 0,
) -> list[Trial]:
    """Run `controller` from each of `starts` for `budget` steps, until the task ends or `test` passes.

    With a `test`, the environment's time limit is lifted. As many run at once as there are `environments`.
    The time left that is shown is the most that these and the caller's `later_steps` can take.
    """
    trials: list[Trial] = []
    most_steps = len(starts) * budget + later_steps
    with progress((), label, "step", total=most_steps) as bar:
        for first in range(0, len(starts), len(environments)):
            batch = zip(starts[first:], environments, strict=False)
            running = [Trial(start, environment, replay(environment, start)) for start, environment in batch]
            trials += running

            while running:
                steps_before = sum(len(trial.rows) for trial in running)
                for trial, rows in zip(running, controller(running), strict=True):
                    for row in rows:
                        if trial.is_running:
                            _advance(trial, row, budget, test)
                    if not trial.is_running:
                        most_steps -= budget - len(trial.rows)
                bar.total = most_steps
                bar.update(sum(len(trial.rows) for trial in running) - steps_before)
                running = [trial for trial in running if trial.is_running]
            for trial in trials[max(first, SHOWN_TRIALS) :]:
                del trial.seen[:-1]
    return trials


def _advance(trial: Trial, row: np.ndarray, budget: int, test: Test | None) -> None:
    """Take one real action, and record what came of it."""
    try:
        step = trial.environment.step(row)
    except InputError:
        if trial.ended_at is None:
            raise
        trial.is_running = False  # this environment can't go on after its time limit
        return
    trial.seen.append(frame_and_state(step))
    trial.rows.append(row)
    trial.rewards.append(step.reward)
    if trial.ended_at is None and (step.terminated or step.truncated):
        trial.ended_at = len(trial.rows)

    if test is None:
        is_over = trial.ended_at is not None
    else:
        # A start lies part of the way through an episode, so only the time limit is lifted.
        assert trial.start.goal is not None
        trial.success = test(step, trial.start.goal)
        is_over = trial.success or step.terminated
    trial.is_running = not is_over and len(trial.rows) < budget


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


def planning(model: WorldModel, planner: Planner) -> Controller:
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
        least, greatest = model.actions.bounds()
        model_seeds = [seed * 2**32 + len(trials[0].rows) for seed in seeds]  # so a trial doesn't depend on its batch
        plans = plan(
            observed_state(model, trials, planner, model_seeds),
            goal=frames_of(goals) if goals else None,
            goal_state=robot_states(model, goals) if goals else None,
            previous=torch.stack(previous) if previous else None,
            bounds=(least.clamp(low, high), greatest.clamp(low, high)),
            **asdict(planner.search),
        )
        last_plans.update(zip(seeds, plans, strict=True))
        return plans[:, 0].unflatten(1, (stride, -1)).numpy()

    return controller


def acting(model: WorldModel, planner: Planner) -> Controller:
    """Return the model's own policy, greedy and with no search."""

    def controller(trials: list[Trial]) -> np.ndarray:
        actions = observed_state(model, trials, planner, seed=0).act()[:, 0]  # [E, k·A]
        return actions.unflatten(1, (model.dataset.stride, -1)).cpu().numpy()

    return controller


def observed_state(model: WorldModel, trials: list[Trial], planner: Planner, seed: int | list[int]) -> State:
    """Return one state that has seen the latest real frames of all `trials`, which have made equally many steps.

    It is built anew for every plan, at the cost of a few frames where the plan takes hundreds. So finished trials cost
    nothing.
    """
    stride = model.dataset.stride
    steps = len(trials[0].rows)
    history = max(0, min(planner.history, steps // stride, model.horizon - planner.search.frames))

    # Each trial's latest frames, a stride apart. Before its reset, the world stood still.
    ages = stride * np.arange(model.context_frames + history)[::-1]
    seen = [[trial.seen[max(0, len(trial.seen) - 1 - age)] for age in ages] for trial in trials]
    frames = torch.stack([frames_of(own) for own in seen])  # [E, C + history, 3, H, W]
    states = np.array([robot_states(model, own) for own in seen]) if model.state_size else None

    actions = None
    if history:
        taken = np.array([trial.rows[-history * stride :] for trial in trials]).reshape(len(trials), history, -1)
        actions = np.pad(taken, ((0, 0), (model.context_frames - 1, 0), (0, 0)))  # those within a context aren't read
    return model.start(
        frames, temperature=planner.temperature, top_k=planner.top_k, seed=seed, states=states, past_actions=actions
    )


def side_by_side(trials: dict[str, list[Trial]]) -> tuple[dict[str, Tensor], list[int]]:
    """Return each controller's first trials as videos [E, T, 3, H, W] of one length, and the T steps that they show."""
    longest = max(len(trial.rows) for runs in trials.values() for trial in runs[:SHOWN_TRIALS])
    times = np.linspace(0, longest, min(longest + 1, MAX_GIF_FRAMES)).round().astype(int).tolist()
    videos = {}
    for name, runs in trials.items():
        clips = []
        for trial in runs[:SHOWN_TRIALS]:
            seen = trial.seen[len(trial.start.rows) :]
            clips.append(frames_of([seen[min(t, len(seen) - 1)] for t in times]))  # one that is over stands still
        videos[name] = torch.stack(clips)
    return videos, times
