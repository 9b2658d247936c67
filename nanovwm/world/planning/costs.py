"""Goal costs: how far a rollout stays from a goal image, in pixels or by the model's learned goal cost.

Shapes: B contexts, P plans, F steps per plan, N codes per frame.
"""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from ...models.goal_cost import GoalCost
from ..model import Rollout


def learned_score(goal_cost: GoalCost, goal: Tensor) -> Callable[[Rollout, Tensor], Tensor]:
    """Return a score function for `plan`, which is higher for reaching the codes `goal` [B, 1, N] sooner."""

    def score(rollout: Rollout, actions: Tensor) -> Tensor:
        steps_left = goal_cost.steps_between(rollout.codes, goal[:, :, None])  # [B, P, F]
        return -steps_left.sum(dim=2)

    return score


def negative_goal_cost(frames: Tensor, goal: Tensor) -> Tensor:
    """Return scores [B, P] for `frames` [B, P, F, 3, H, W], higher for reaching `goal` [B, 3, H, W] sooner.

    The cost is the RMS pixel difference, summed over the steps and over an image pyramid. At full resolution a near
    miss costs as much as a far one; the coarser scales tell them apart.
    """
    difference = (frames - goal[:, None, None]).flatten(0, 2)  # [B·P·F, 3, H, W]
    cost = frames.new_zeros(len(difference))
    while min(difference.shape[2:]) > 1:
        cost += difference.square().mean(dim=(1, 2, 3)).sqrt()
        # Averaging shrinks differences, so each coarser scale is weighted up.
        difference = F.interpolate(difference, scale_factor=0.5, mode="bilinear", antialias=True) * 2**0.5
    return -cost.view(frames.shape[:3]).sum(dim=2)
