"""The cross-entropy method (CEM): sample plans, score them, and sample the next ones around the best (the elites).

It knows nothing of world models, and trusts its arguments: plan.py checks them.

Shapes: B independent problems, P plans, F steps per plan, A action size.
"""

from collections.abc import Callable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

MIN_STD = 0.05  # as a fraction of the action range: a floor, so that later rounds still explore


def cem(
    score: Callable[[Tensor], Tensor],
    shape: tuple[int, int, int, int],
    bounds: tuple[Tensor, Tensor],
    choices: int,
    rounds: int,
    elites: int,
    rng: np.random.Generator,
    best: Tensor | None = None,
) -> Tensor:
    """Return the best plan [B, F, A] that was tried. `score` maps actions of `shape` [B, P, F, A] to scores [B, P].

    `choices` is the number of discrete actions, or 0 for continuous ones. `best` [B, 1, F, A] is a first guess.
    """
    B, P, frames, A = shape
    low, high = bounds
    mean = (low + high) / 2
    std = (high - low) / 2
    probs = torch.ones(B, 1, frames, A, choices)  # of each discrete action, not normalised

    for _ in range(rounds):
        # Sample plans, and keep the best so far among them.
        if choices:
            gumbel = torch.from_numpy(rng.gumbel(size=(*shape, choices)))
            actions = (probs.log() + gumbel).argmax(dim=-1).float()  # the Gumbel-max trick samples from `probs`
        else:
            # Half of the variance is shared by all steps of a plan: one that only jitters gets nowhere.
            noise = (rng.normal(size=shape) + rng.normal(size=(B, P, 1, A))) / np.sqrt(2)
            actions = (mean + std * torch.from_numpy(noise).float()).clamp(low, high)
        if best is not None:
            actions[:, :1] = best

        # Pick the elites.
        order = score(actions).argsort(dim=1, descending=True, stable=True)  # [B, P]
        elite_indices = order[:, :elites, None, None].cpu()
        elite_actions = actions.take_along_dim(elite_indices, dim=1)  # [B, elites, F, A]
        best = elite_actions[:, :1]

        # Refit the distribution to them.
        if choices:
            probs = F.one_hot(elite_actions.long(), choices).float().mean(dim=1, keepdim=True) + MIN_STD / choices
        else:
            mean = elite_actions.mean(dim=1, keepdim=True)  # [B, 1, F, A]
            std = elite_actions.std(dim=1, correction=0, keepdim=True)
            std = std.maximum(MIN_STD * (high - low))
    assert best is not None
    return best[:, 0]
