"""Closed-loop control of the real pushing world: bring the pusher, or push the block, to a goal.

A policy sees only pixels and the goal's position. It stops when it sees that it has arrived, or after 50 steps, and
is then judged on the world's true state. The planner and the random policy share the starts and that rule.

Lengths are in table widths. Shapes: E episodes, P plans, F steps a plan.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data import pushing
from ...messages import progress
from ..model import Rollout, WorldModel
from ..planning.plan import plan

TASKS = ("pusher", "block")  # which of the two must reach the goal
MAX_STEPS, LEAST_DISTANCE, TOLERANCE = 50, 0.25, 0.08
ARRIVED = 0.04  # as near as a policy wants to see it before it stops
SEARCH: dict[str, Any] = {"frames": 4, "plans": 24, "rounds": 2, "elites": 4}
EPISODES_A_BATCH = 25
Policy = Callable[[np.ndarray, Tensor], np.ndarray]  # the episodes still going, and their contexts, to actions


class Starts(NamedTuple):
    pushers: np.ndarray  # [E, 2]
    blocks: np.ndarray
    colours: np.ndarray  # [E, 3, 3]
    goals: np.ndarray


def fixed_starts(task: str, count: int) -> Starts:
    """The held-out episodes' openings, but for a block against a wall, which nothing can get behind."""
    paths = pushing.trajectories(4 * count + 20, 2, held_out=True)
    paths = [path for path in paths if np.abs(path.blocks[0] - 0.5).max() <= 0.25][:count]
    pushers, blocks = np.array([path.pushers[0] for path in paths]), np.array([path.blocks[0] for path in paths])
    goals = []
    for number, origin in enumerate(pushers if task == "pusher" else blocks):
        places = np.random.default_rng([TASKS.index(task), number]).uniform(0.15, 0.85, (100, 2))
        goals.append(places[np.linalg.norm(places - origin, axis=1) >= LEAST_DISTANCE][0])
    return Starts(pushers, blocks, np.array([path.colours for path in paths]), np.array(goals))


def locate(frames: Tensor) -> tuple[Tensor, Tensor]:
    """The centres [..., 2] of the pusher, which is the red in `frames` [..., 3, H, W], and of the block, the green."""
    red, green = frames[..., 0, :, :], frames[..., 1, :, :]
    masses = torch.stack([red - 0.55, green - red - 0.12]).clamp(min=0)
    ruler = (torch.arange(frames.shape[-1], device=frames.device) + 0.5) / frames.shape[-1]
    centres = torch.stack([masses.sum(-2) @ ruler, masses.sum(-1) @ ruler], -1) / masses.sum((-2, -1))[..., None]
    return centres[0], centres[1]  # NaN if the model has lost one, which ranks its plan last


def scorer(task: str, goals: Tensor) -> Callable[[Rollout, Tensor], Tensor]:
    def score(rollout: Rollout, _: Tensor) -> Tensor:
        assert rollout.frames is not None
        (pusher, block), goal = locate(rollout.frames), goals[:, None, None]  # each [E, P, F, 2]
        if task == "pusher":
            return -(pusher - goal).norm(dim=-1).sum(2)
        # A short plan can't see round the block, so it also earns a little for getting behind it.
        distance = (block - goal).norm(dim=-1, keepdim=True)
        behind = block + (block - goal) / distance.clamp(min=ARRIVED) * (pushing.HALF + pushing.RADIUS)
        return -(distance[..., 0] + 0.3 * (pusher - behind).norm(dim=-1)).sum(2)

    return score


def planning(model: WorldModel, task: str, starts: Starts, seed: int) -> Policy:
    plans = torch.zeros(len(starts.goals), SEARCH["frames"], model.action_size)
    goals, rng = torch.from_numpy(starts.goals).float().to(model.device), np.random.default_rng(seed)

    def policy(going: np.ndarray, contexts: Tensor) -> np.ndarray:
        for first in range(0, len(going), EPISODES_A_BATCH):
            rows, context = going[first : first + EPISODES_A_BATCH], contexts[first : first + EPISODES_A_BATCH]
            state = model.start(context, temperature=0, seed=int(rng.integers(1 << 32)))
            plans[rows] = plan(state, scorer(task, goals[rows]), previous=plans[rows], **SEARCH)
        return plans[going, 0].numpy()

    return policy


def at_random(seed: int) -> Policy:
    rng = np.random.default_rng(seed)
    return lambda going, _: rng.uniform(-1, 1, (len(going), 2))


def control(policy: Policy, task: str, starts: Starts, model: WorldModel) -> tuple[dict[str, Any], Tensor]:
    """The scores of `policy`, and the frames [E, 1 + steps, 3, H, W] of its episodes."""
    pushers, blocks, goals = starts.pushers.copy(), starts.blocks.copy(), starts.goals

    def look() -> Tensor:
        views = zip(pushers[:, None], blocks[:, None], starts.colours, strict=True)
        pixels = np.concatenate([pushing.render(*view, model.resolution) for view in views])
        return torch.from_numpy(pixels).movedim(3, 1) / 255

    frames, going, steps = [look()] * model.context_frames, np.arange(len(goals)), np.zeros(len(goals))
    for _ in progress(range(MAX_STEPS), task, "step"):
        actions = policy(going, torch.stack(frames[-model.context_frames :], 1)[going])
        pushers[going], blocks[going] = pushing.move(pushers[going], blocks[going], actions)
        frames.append(look())
        steps[going] += 1
        seen = locate(frames[-1][going])[TASKS.index(task)].numpy()
        if not len(going := going[~(np.linalg.norm(seen - goals[going], axis=1) <= ARRIVED)]):
            break
    distances = np.linalg.norm((pushers if task == "pusher" else blocks) - goals, axis=1)
    scores = {"success": np.mean(distances <= TOLERANCE), "distance": distances.mean(), "steps": steps.mean()}
    return {name: float(value) for name, value in scores.items()}, torch.stack(frames[model.context_frames - 1 :], 1)


def with_goals(frames: Tensor, goals: np.ndarray, size: int = 128) -> Tensor:
    """Enlarge `frames` [E, T, 3, H, W], and draw a ring round what counts as success. No policy sees it."""
    large = torch.nn.functional.interpolate(frames, (3, size, size))
    x, y = (torch.arange(size) + 0.5) / size - torch.from_numpy(goals).T[..., None]
    ring = ((x[:, None] ** 2 + y[:, :, None] ** 2).sqrt() - TOLERANCE).abs() < 0.8 / size
    return large.masked_fill(ring[:, None, None], 1)
