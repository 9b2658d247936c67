"""What `plan` ranks plans by: rewards, or closeness to a goal image (learned, or in pixels) or to a goal state.

Shapes: B contexts, P plans, F steps per plan, N codes per frame, D the size of the robot's state.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.goal_cost import GoalCost
from ...models.spaces import Space
from ...models.state import Rollout
from ..model import ENDING_THRESHOLD

Score = Callable[[Rollout, Tensor], Tensor]  # from a rollout and its actions to a score [B, P]; higher is better


def reward_score(rollout: Rollout, actions: Tensor) -> Tensor:
    assert rollout.rewards is not None
    return rollout.rewards.sum(dim=2)


def closed_return(rollout: Rollout, values: Tensor, discount: float) -> Tensor:
    """Return each plan's discounted rewards [B, P], plus the `values` [B, P] at its end, unless the task has ended."""
    assert rollout.rewards is not None
    frames = rollout.rewards.shape[2]
    discounts = discount ** torch.arange(frames, device=values.device)
    if rollout.terminated is not None:
        values = values.where(rollout.terminated[..., -1] <= ENDING_THRESHOLD, 0)
    return rollout.rewards @ discounts + discount**frames * values


def learned_score(goal_cost: GoalCost, goal: Tensor) -> Score:
    """Return a score function for `plan`, which is higher for reaching the codes `goal` [B, 1, N] sooner."""

    def score(rollout: Rollout, actions: Tensor) -> Tensor:
        steps_left = goal_cost.cost(rollout.codes, goal[:, :, None])  # [B, P, F]
        if goal_cost.config.keypoints:  # to push a thing, a plan must first move away, so where it ends counts most
            return -steps_left.mean(dim=2) - steps_left[..., -1]
        return -steps_left.sum(dim=2)

    return score


def pixel_score(goal: Tensor) -> Score:
    """Return a score function that is higher for reaching the frames `goal` [B, 3, H, W] sooner.

    The cost is the RMS pixel difference, summed over the steps and over an image pyramid. At full resolution a near
    miss costs as much as a far one; the coarser scales tell them apart.
    """

    def score(rollout: Rollout, actions: Tensor) -> Tensor:
        assert rollout.frames is not None
        difference = (rollout.frames - goal[:, None, None]).flatten(0, 2)  # [B·P·F, 3, H, W]
        cost = difference.new_zeros(len(difference))
        while min(difference.shape[2:]) > 1:
            cost += difference.square().mean(dim=(1, 2, 3)).sqrt()
            # Averaging shrinks differences, so each coarser scale is weighted up.
            difference = F.interpolate(difference, scale_factor=0.5, mode="bilinear", antialias=True) * 2**0.5
        return -cost.view(actions.shape[:3]).sum(dim=2)

    return score


def state_score(goal: Tensor, space: Space) -> Score:
    """Return a score function that is higher for reaching the states `goal` [B, D] sooner.

    Each column is measured in its standard deviations, so that radians and metres count alike.
    """

    def score(rollout: Rollout, actions: Tensor) -> Tensor:
        assert rollout.states is not None
        total = space.columns.stop
        difference = space.normalise(rollout.states, total) - space.normalise(goal, total)[:, None, None]
        return -difference.norm(dim=3).sum(dim=2)

    return score


def balanced(*scores: Score) -> Score:
    """Return the sum of `scores`, each divided by its spread over the first call's plans, so units don't matter."""
    spreads: list[Tensor] = []  # each [B, 1]. They stay fixed, since a search compares plans between its rounds

    def score(rollout: Rollout, actions: Tensor) -> Tensor:
        parts = [part(rollout, actions) for part in scores]
        if not spreads:
            for values in parts:
                spread = values.std(dim=1, correction=0, keepdim=True)
                spreads.append(spread.where(spread > 0, 1))
        return torch.stack([values / spread for values, spread in zip(parts, spreads, strict=True)]).sum(dim=0)

    return score
