"""The pushing world's two tasks, for `eval.py --plan`: bring the pusher, or push the block, to a goal.

The planner sees only pixels and the goal's position. A trial stops when the pixels show that it has arrived, or after
50 steps, and it is then judged on the world's true state. Random actions get the same starts and the same rule.

Lengths are in table widths. Shapes: E trials, P candidate plans, F steps per plan, T frames.
"""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...data import pushing
from ...data.environments import Step
from ...data.frame_arrays import Size
from ...formats.pictures import as_floats, write_pictures
from ...models.state import Rollout
from ..model import WorldModel
from .costs import Score
from .goals import Start
from .plan import plan
from .search import Search
from .trials import SHOWN_TRIALS, Controller, Planner, Trial, observed_state, run_trials, side_by_side

TASKS = ("pusher", "block")  # which of the two must reach the goal
MAX_STEPS = 50
MIN_DISTANCE = 0.25  # from the start to the goal
TOLERANCE = 0.08  # a trial succeeds if it truly ends this near the goal
ARRIVED = 0.04  # a trial stops once it looks this near the goal
PLANNER = Planner(Search(frames=4, plans=24, rounds=2, elites=4), history=0)  # nothing here has a velocity
TRIALS_PER_PLAN = 25


class Table:
    """The real pushing world, from one step of a held-out episode. It needs no Gymnasium."""

    def __init__(self, episode: pushing.Trajectory, size: Size, start: int = 0) -> None:
        self.first = (episode.pushers[start, None], episode.blocks[start, None])
        self.positions = self.first  # of the pusher and of the block, each [1, 2]
        self.colours = episode.colours
        self.size = size

    def reset(self, seed: int) -> Step:
        self.positions = self.first
        return self.view()

    def step(self, action: np.ndarray) -> Step:
        self.positions = pushing.move(*self.positions, action[None])
        return self.view()

    def view(self) -> Step:
        pusher, block = self.positions
        frame = pushing.render(pusher, block, self.colours, self.size)[0]
        return Step(None, frame, None, {}, reward=pushing.reward(block).item())


def score_task(model: WorldModel, task: str, planner: Planner, count: int, seed: int, gif: Path) -> dict[str, Any]:
    """Return the scores of the planner and of random actions on `count` starts, and write the first ones to `gif`."""
    thing = TASKS.index(task)
    tables, goals = fixed_starts(task, count, model.frame_size)
    starts = [Start(number, [], goal=Step(goal, np.empty(0), None, {})) for number, goal in enumerate(goals)]
    rng = np.random.default_rng(seed)

    def at_random(trials: list[Trial]) -> np.ndarray:
        return rng.uniform(-1, 1, (len(trials), 1, 2))

    def looks_arrived(step: Step, goal: Step) -> bool:
        place = locate(as_floats(step.frame))[thing]
        return bool(np.linalg.norm(place.numpy() - goal.observation) <= ARRIVED)

    later_steps = len(TASKS[thing + 1 :]) * count * MAX_STEPS  # the command runs every task
    scores = {}
    trials = {}
    for name, controller in {"planner": planning(model, task, goals, planner, seed), "random": at_random}.items():
        trials[name] = run_trials(controller, tables, starts, MAX_STEPS, looks_arrived, name, later_steps)
        places = np.concatenate([table.positions[thing] for table in tables])  # [E, 2]
        distances = np.linalg.norm(places - goals, axis=1)
        scores[name] = {
            "success": float(np.mean(distances <= TOLERANCE)),
            "distance": float(distances.mean()),
            "steps": float(np.mean([len(trial.rows) for trial in trials[name]])),
        }
    videos, _ = side_by_side(trials)
    write_pictures(gif, {name: with_goals(video, goals[:SHOWN_TRIALS]) for name, video in videos.items()}, 1)
    return scores


def fixed_starts(task: str, count: int, size: Size) -> tuple[list[Table], np.ndarray]:
    """Return `count` tables from held-out episodes, and a random goal [E, 2] for each. They are the same every time."""
    episodes = pushing.trajectories(4 * count + 20, 2, held_out=True)
    # Skip a start whose block is near a wall, where the pusher can't get behind it.
    central = [episode for episode in episodes if np.abs(episode.blocks[0] - 0.5).max() <= 0.25]
    tables = [Table(episode, size) for episode in central[:count]]

    thing = TASKS.index(task)
    goals = []
    for number, table in enumerate(tables):
        places = np.random.default_rng([thing, number]).uniform(0.15, 0.85, (100, 2))
        far_enough = np.linalg.norm(places - table.positions[thing], axis=1) >= MIN_DISTANCE
        goals.append(places[far_enough][0])
    return tables, np.array(goals)


def locate(frames: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centres [..., 2] of the red pusher and of the green block in `frames` [..., 3, H, W].

    A centre is NaN if the object is missing from a predicted frame. The planner ranks such a plan last.
    """
    red = frames[..., 0, :, :]
    green = frames[..., 1, :, :]
    masses = torch.stack([red - 0.55, green - red - 0.12]).clamp(min=0)  # [2, ..., H, W]: the pusher's and the block's
    size = frames.shape[-1]
    coordinates = (torch.arange(size, device=frames.device) + 0.5) / size  # of the pixels' centres
    x_moment = masses.sum(dim=-2) @ coordinates
    y_moment = masses.sum(dim=-1) @ coordinates
    total_mass = masses.sum(dim=(-2, -1))
    centres = torch.stack([x_moment, y_moment], dim=-1) / total_mass[..., None]  # [2, ..., 2]
    return centres[0], centres[1]


def objective(task: str, goals: Tensor) -> Score:
    """Return the planner's objective for `goals` [E, 2]: the negative distance to the goal, summed over a rollout."""
    goal = goals[:, None, None]  # [E, 1, 1, 2]

    def score(rollout: Rollout, _: Tensor) -> Tensor:
        assert rollout.frames is not None
        pusher, block = locate(rollout.frames)  # each [E, P, F, 2]
        if task == "pusher":
            cost = (pusher - goal).norm(dim=-1)
            return -cost.sum(dim=2)
        # A short plan can't see its way round the block, so it also earns a little for getting the pusher behind it.
        block_distance = (block - goal).norm(dim=-1, keepdim=True)  # [E, P, F, 1]
        away_from_goal = (block - goal) / block_distance.clamp(min=ARRIVED)
        behind_block = block + away_from_goal * (pushing.HALF + pushing.RADIUS)
        pusher_distance = (pusher - behind_block).norm(dim=-1)
        cost = block_distance[..., 0] + 0.3 * pusher_distance
        return -cost.sum(dim=2)  # [E, P]

    return score


def planning(model: WorldModel, task: str, goals: np.ndarray, planner: Planner, seed: int) -> Controller:
    """Return model-predictive control to `goals` [E, 2]: plan from the last plan, and take the first action."""
    plans = torch.zeros(len(goals), planner.search.frames, 2)
    rng = np.random.default_rng(seed)

    def controller(trials: list[Trial]) -> np.ndarray:
        for first in range(0, len(trials), TRIALS_PER_PLAN):
            batch = trials[first : first + TRIALS_PER_PLAN]
            numbers = [trial.start.seed for trial in batch]
            state = observed_state(model, batch, planner, int(rng.integers(1 << 32)))
            score = objective(task, torch.from_numpy(goals[numbers]).float().to(model.device))
            plans[numbers] = plan(state, score, previous=plans[numbers], **asdict(planner.search))
        return plans[[trial.start.seed for trial in trials], :1].numpy()

    return controller


def with_goals(frames: Tensor, goals: np.ndarray, size: int = 128) -> Tensor:
    """Return `frames` [E, T, 3, H, W] enlarged, with a white ring round the area of success. No controller sees it."""
    enlarged = torch.nn.functional.interpolate(frames, (3, size, size))
    coordinates = (torch.arange(size) + 0.5) / size  # of the pixels' centres
    centres = torch.from_numpy(goals)
    dx = coordinates - centres[:, :1]  # [E, size]
    dy = coordinates - centres[:, 1:]
    distance = (dx[:, None, :] ** 2 + dy[:, :, None] ** 2).sqrt()  # [E, size, size]
    ring = (distance - TOLERANCE).abs() < 0.8 / size
    return enlarged.masked_fill(ring[:, None, None], 1)
