"""The cross-entropy method (CEM): sample plans, score them, and sample the next ones around the best (the elites).

It knows nothing of world models, and trusts its arguments: plan.py checks them.

Shapes: B independent problems, P plans, F steps per plan, A action size.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from .noise import MIN_STD, allowed_choices, gaussian_noise, gumbel_noise


def cem(
    score: Callable[[Tensor], Tensor],
    shape: tuple[int, int, int, int],
    bounds: tuple[Tensor, Tensor],
    choices: int,
    rounds: int,
    elites: int,
    rngs: Sequence[np.random.Generator],
    best: Tensor | None = None,
    stride: int = 1,
    beta: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the best plan [B, F, A] that was tried, and its score [B].

    `score` maps actions of `shape` [B, P, F, A] to scores [B, P]. `bounds` are the least and the greatest action [A].
    `choices` is the number of discrete actions, or 0 for continuous ones. `best` [B, 1, F, A] is a first guess.
    Each problem has its own RNG, so its result doesn't depend on the rest of the batch.
    `stride` and `beta` shape the noise in time (noise.py).
    """
    B, P, frames, A = shape
    low, high = bounds
    mean = (low + high) / 2
    std = (high - low) / 2
    allowed = allowed_choices(bounds, choices)  # [A, choices]
    probs = allowed.expand(B, 1, frames, A, choices)  # of each discrete action, not normalised

    for _ in range(rounds):
        # Sample plans, and keep the best so far among them.
        if choices:
            gumbel = gumbel_noise(rngs, (P, frames, A, choices), stride, beta)
            actions = (probs.log() + gumbel).argmax(dim=-1).float()  # the Gumbel-max trick samples from `probs`
        else:
            noise = gaussian_noise(rngs, (P, frames, A), stride, beta)
            actions = (mean + std * noise).clamp(low, high)
        if best is not None:
            actions[:, :1] = best

        # Pick the elites.
        scores = score(actions)  # [B, P]
        order = scores.argsort(dim=1, descending=True, stable=True)  # [B, P]
        elite_indices = order[:, :elites, None, None].cpu()
        elite_actions = actions.take_along_dim(elite_indices, dim=1)  # [B, elites, F, A]
        best = elite_actions[:, :1]

        # Refit the distribution to them.
        if choices:
            probs = F.one_hot(elite_actions.long(), choices).float().mean(dim=1, keepdim=True)
            probs = probs + allowed * MIN_STD / choices
        else:
            mean = elite_actions.mean(dim=1, keepdim=True)  # [B, 1, F, A]
            std = elite_actions.std(dim=1, correction=0, keepdim=True)
            std = std.maximum(MIN_STD * (high - low))
    assert best is not None
    return best[:, 0], scores.amax(dim=1)
