"""A closed-loop control benchmark in the real pushing world: move the pusher, or push the block, to a goal.

It compares model-predictive control (MPC) with a world model against a random policy. A policy sees only pixels and the
goal's position. An episode stops when the pixels show that it has arrived, or after 50 steps, and it is then judged on
the world's true state. Both policies get the same starts and the same stopping rule.

Lengths are in table widths. Shapes: E episodes, P candidate plans, F steps per plan, C context frames, T frames.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data import pushing
from ...formats.pictures import as_floats
from ...messages import progress
from ..model import Rollout, WorldModel
from .plan import plan

TASKS = ("pusher", "block")  # which of the two must reach the goal
MAX_STEPS = 50
MIN_DISTANCE = 0.25  # from the start to the goal
TOLERANCE = 0.08  # an episode succeeds if it truly ends this near the goal
ARRIVED = 0.04  # an episode stops once it looks this near the goal
SEARCH: dict[str, Any] = {"frames": 4, "plans": 24, "rounds": 2, "elites": 4}  # the CEM planner's settings
EPISODES_PER_BATCH = 25

# From the indices of the running episodes and their contexts [running, C, 3, H, W], to actions [running, 2].
Policy = Callable[[np.ndarray, Tensor], np.ndarray]


class Starts(NamedTuple):
    pushers: np.ndarray  # [E, 2]
    blocks: np.ndarray  # [E, 2]
    colours: np.ndarray  # [E, 3, 3]
    goals: np.ndarray  # [E, 2]


def fixed_starts(task: str, count: int) -> Starts:
    """Return `count` starting states from held-out episodes, each with a random goal. They are the same every time."""
    candidates = pushing.trajectories(4 * count + 20, 2, held_out=True)
    # Skip a start whose block is near a wall, where the pusher can't get behind it.
    central = [path for path in candidates if np.abs(path.blocks[0] - 0.5).max() <= 0.25]
    paths = central[:count]
    pushers = np.array([path.pushers[0] for path in paths])
    blocks = np.array([path.blocks[0] for path in paths])
    colours = np.array([path.colours for path in paths])

    origins = pushers if task == "pusher" else blocks
    goals = []
    for number, origin in enumerate(origins):
        rng = np.random.default_rng([TASKS.index(task), number])
        places = rng.uniform(0.15, 0.85, (100, 2))
        far_enough = np.linalg.norm(places - origin, axis=1) >= MIN_DISTANCE
        goals.append(places[far_enough][0])
    return Starts(pushers, blocks, colours, np.array(goals))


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


def scorer(task: str, goals: Tensor) -> Callable[[Rollout, Tensor], Tensor]:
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


def planning(model: WorldModel, task: str, starts: Starts, seed: int) -> Policy:
    """Return the MPC policy. At each step it plans in `model`, from its last plan, and takes the first action."""
    plans = torch.zeros(len(starts.goals), SEARCH["frames"], model.action_size)  # [E, F, 2]
    goals = torch.from_numpy(starts.goals).float().to(model.device)
    rng = np.random.default_rng(seed)

    def policy(running: np.ndarray, contexts: Tensor) -> np.ndarray:
        for first in range(0, len(running), EPISODES_PER_BATCH):
            batch = slice(first, first + EPISODES_PER_BATCH)
            episodes = running[batch]
            state = model.start(contexts[batch], temperature=0, seed=int(rng.integers(1 << 32)))
            objective = scorer(task, goals[episodes])
            plans[episodes] = plan(state, objective, previous=plans[episodes], **SEARCH)
        return plans[running, 0].numpy()

    return policy


def at_random(seed: int) -> Policy:
    """Return the baseline policy, which takes uniformly random actions."""
    rng = np.random.default_rng(seed)

    def policy(running: np.ndarray, contexts: Tensor) -> np.ndarray:
        return rng.uniform(-1, 1, (len(running), 2))

    return policy


def _render(pushers: np.ndarray, blocks: np.ndarray, colours: np.ndarray, size: int) -> Tensor:
    """Return the current frame [E, 3, H, W] of each episode."""
    frames = []
    for pusher, block, episode_colours in zip(pushers, blocks, colours, strict=True):
        frames.append(pushing.render(pusher[None], block[None], episode_colours, size))
    return as_floats(np.concatenate(frames))


def control(policy: Policy, task: str, starts: Starts, model: WorldModel) -> tuple[dict[str, Any], Tensor]:
    """Run `policy` from each of `starts`. Return its scores, and the frames [E, 1 + steps, 3, H, W] of its episodes."""
    C = model.context_frames
    pushers = starts.pushers.copy()
    blocks = starts.blocks.copy()
    goals = starts.goals
    running = np.arange(len(goals))
    steps = np.zeros(len(goals))
    first_frame = _render(pushers, blocks, starts.colours, model.resolution)
    frames = [first_frame] * C  # the first context is a world that stands still

    for _ in progress(range(MAX_STEPS), task, "step"):
        contexts = torch.stack(frames[-C:], dim=1)  # [E, C, 3, H, W]
        actions = policy(running, contexts[running])
        pushers[running], blocks[running] = pushing.move(pushers[running], blocks[running], actions)
        frames.append(_render(pushers, blocks, starts.colours, model.resolution))
        steps[running] += 1

        seen_pushers, seen_blocks = locate(frames[-1][running])
        seen = seen_pushers if task == "pusher" else seen_blocks
        arrived = np.linalg.norm(seen.numpy() - goals[running], axis=1) <= ARRIVED
        running = running[~arrived]
        if len(running) == 0:
            break

    positions = pushers if task == "pusher" else blocks
    distances = np.linalg.norm(positions - goals, axis=1)
    scores = {
        "success": float(np.mean(distances <= TOLERANCE)),
        "distance": float(distances.mean()),
        "steps": float(steps.mean()),
    }
    return scores, torch.stack(frames[C - 1 :], dim=1)


def with_goals(frames: Tensor, goals: np.ndarray, size: int = 128) -> Tensor:
    """Return `frames` [E, T, 3, H, W] enlarged, with a white ring round the area of success. No policy sees it."""
    enlarged = torch.nn.functional.interpolate(frames, (3, size, size))
    coordinates = (torch.arange(size) + 0.5) / size  # of the pixels' centres
    centres = torch.from_numpy(goals)
    dx = coordinates - centres[:, :1]  # [E, size]
    dy = coordinates - centres[:, 1:]
    distance = (dx[:, None, :] ** 2 + dy[:, :, None] ** 2).sqrt()  # [E, size, size]
    ring = (distance - TOLERANCE).abs() < 0.8 / size
    return enlarged.masked_fill(ring[:, None, None], 1)
