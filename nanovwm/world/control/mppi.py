"""Model predictive path integral control (MPPI): sample plans, and move to their mean, weighted by exp(score).

It differs from CEM (cem.py) in two ways. Every plan counts, by how good it is. And the search starts around the last
step's plan, so it goes on improving one plan from step to step. As in TD-MPC2, the deviation is refitted too.
It knows nothing of world models, and trusts its arguments: plan.py checks them.

Shapes: B independent problems, P plans, F steps per plan, A action size.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .noise import MIN_STD, allowed_choices, gaussian_noise, gumbel_noise

SHARPNESS = 3.0  # the last elite has exp(-SHARPNESS) of the best plan's weight
WARM_START = 0.5  # how far the first distribution is moved towards the last step's plan


def mppi(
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
    """Return the best plan [B, F, A] that was tried, and its score [B]. The arguments are those of `cem`."""
    B, P, frames, A = shape
    low, high = bounds
    mean = (low + high) / 2
    std = (high - low) / 2
    allowed = allowed_choices(bounds, choices)  # [A, choices]
    probs = allowed / allowed.sum(dim=1, keepdim=True)  # of each discrete action
    if best is not None and choices:
        probs = probs.lerp(F.one_hot(best.long(), choices).float(), WARM_START)
    elif best is not None:
        mean = mean.lerp(best, WARM_START)

    for _ in range(rounds):
        # Sample plans. The first is the best so far, and the second is the distribution's centre, without noise.
        if choices:
            gumbel = gumbel_noise(rngs, (P, frames, A, choices), stride, beta)
            actions = (probs.log() + gumbel).argmax(dim=-1).float()  # the Gumbel-max trick samples from `probs`
        else:
            noise = gaussian_noise(rngs, (P, frames, A), stride, beta)
            if P > 2:
                noise[:, 1] = 0
            actions = (mean + std * noise).clamp(low, high)
        if best is not None:
            actions[:, :1] = best

        # Weigh them.
        scores = score(actions).cpu()  # [B, P]
        best = actions.take_along_dim(scores.argmax(dim=1).view(B, 1, 1, 1), dim=1)  # [B, 1, F, A]
        weights = softmax_weights(scores, elites)[..., None, None]  # [B, P, 1, 1]

        # Refit the distribution.
        if choices:
            probs = (weights[..., None] * F.one_hot(actions.long(), choices)).sum(dim=1, keepdim=True)
            probs = probs + allowed * MIN_STD / choices
        else:
            mean = (weights * actions).sum(dim=1, keepdim=True)  # [B, 1, F, A]
            variance = (weights * (actions - mean).square()).sum(dim=1, keepdim=True)
            std = variance.sqrt().maximum(MIN_STD * (high - low))
    assert best is not None
    return best[:, 0], scores.amax(dim=1)


def softmax_weights(scores: Tensor, elites: int) -> Tensor:
    """Return weights [B, P] that sum to 1, and are the same if `scores` are shifted or scaled.

    A fixed temperature would need tuning for each task's units. This one follows the gap from the best score to the
    last elite's, which a few dreadful plans can't stretch.
    """
    scores = scores.double()
    top = scores.topk(elites, dim=1).values  # [B, elites], largest first
    best = top[:, :1]
    temperature = (best - top[:, -1:]) / SHARPNESS
    logits = ((scores - best) / temperature).nan_to_num(nan=-torch.inf)  # a score of -inf gets no weight
    logits = logits.masked_fill(scores == best, 0)  # for ties, where the temperature is 0
    return logits.softmax(dim=1).float()
