"""Plan by the cross-entropy method: try random plans in forks of a state, and draw the next ones around the best.

For model-predictive control, take the plan's first action, observe what happens, and plan again.

Shapes: B contexts, P plans, F steps a plan, A action size.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...arguments import as_tensor, checked_count
from ...messages import InputError
from ..model import Rollout, stacked
from ..state import State

LEAST_SPREAD = 0.05  # of the range, so that a later round can still move


def likeness(frames: Tensor, goal: Tensor) -> Tensor:
    """[B, P] for `frames` [B, P, F, 3, H, W] and `goal` [B, 3, H, W]: higher for getting there sooner.

    Pixels alone can't tell a near miss from a far one, so the difference is also taken at coarser and coarser scales.
    """
    difference, distance = (frames - goal[:, None, None]).flatten(0, 2), frames.new_zeros(frames.shape[:3].numel())
    while min(difference.shape[2:]) > 1:
        distance += difference.square().mean((1, 2, 3)).sqrt()
        difference = F.interpolate(difference, scale_factor=0.5, mode="bilinear", antialias=True) * 2**0.5
    return -distance.view(frames.shape[:3]).sum(2)


@torch.no_grad()
def plan(
    state: State,
    score: Callable[[Rollout, Tensor], Any] | None = None,
    *,
    goal: Any = None,
    frames: int = 5,
    plans: int = 64,
    rounds: int = 3,
    elites: int = 8,
    previous: Any = None,
    bounds: tuple[Any, Any] | None = None,
    decode: bool = True,
) -> Tensor:
    """The best actions [B, F, A] found from `state`, which has one sample and is left as it was.

    Plans are ranked by `score(rollout, actions)` [B, P], by likeness to the picture `goal`, or else by their rewards.
    `decode=False` says that `score` needs no pixels.
    `previous` is the last step's plan, whose rest is tried again. `bounds` are the least and the greatest action.
    """
    model, (B, S) = state._model, state.shape
    if not model.action_size or S != 1:
        raise InputError("planning needs a model that takes actions, and a state started with samples=1")
    if score is not None and goal is not None:
        raise InputError("score and goal are both given. Keep one.")
    if score is None and goal is None and not model.predicts_rewards:
        raise InputError("this model predicts no rewards. Give a goal= picture or a score= function.")
    goal = None if goal is None else model._pixels(goal, "goal", B)
    decode = goal is not None or (score is not None and decode)
    shape = (B, checked_count(plans, "plans", 1 << 16), checked_count(frames, "frames", 1024), model.action_size)
    elites, choices = min(checked_count(elites, "elites", 1 << 16), plans), model.dataset.action_choices
    low, high = model.action_range if bounds is None else checked_bounds(bounds, model.action_size)
    rng = state._draws.streams[0].spawn(1)[0]

    best, mean, spread = None, (low + high) / 2, (high - low) / 2
    odds = torch.ones(B, 1, *shape[2:], choices)  # of each discrete action
    if previous is not None:
        if (best := model._actions(previous)) is None or best.shape != (B, *shape[2:]):
            raise InputError(f"previous must be a plan of the shape {[B, *shape[2:]]}")
        best = torch.cat([best[:, 1:], best[:, -1:]], 1).cpu()[:, None]
    for _ in range(checked_count(rounds, "rounds", 1000)):
        if choices:  # the largest of log odds + Gumbel noise is a draw from the odds
            actions = (odds.log() + torch.from_numpy(rng.gumbel(size=(*shape, choices)))).argmax(-1).float()
        else:  # half of the noise is the same at every step: a plan that only jitters gets nowhere
            noise = rng.normal(size=shape) + rng.normal(size=(*shape[:2], 1, shape[3]))
            actions = (mean + spread * torch.from_numpy(noise / np.sqrt(2)).float()).clamp(low, high)
        if best is not None:
            actions[:, :1] = best
        branches = state.fork(plans, frames)
        rollout = stacked([branches.step(actions[:, :, t], decode) for t in range(frames)])
        order = scored(rollout, actions.to(model.device), score, goal).argsort(dim=1, descending=True, stable=True)
        kept = actions.take_along_dim(order[:, :elites, None, None].cpu(), 1)
        best, mean = kept[:, :1], kept.mean(1, keepdim=True)
        spread = kept.std(1, correction=0, keepdim=True).maximum(LEAST_SPREAD * (high - low))
        if choices:
            odds = F.one_hot(kept.long(), choices).float().mean(1, keepdim=True) + LEAST_SPREAD / choices
    assert best is not None
    return best[:, 0].long() if choices else best[:, 0]


def scored(
    rollout: Rollout, actions: Tensor, score: Callable[[Rollout, Tensor], Any] | None, goal: Tensor | None
) -> Tensor:
    if goal is not None and rollout.frames is not None:
        return likeness(rollout.frames, goal)
    if score is None and rollout.rewards is not None:
        return rollout.rewards.sum(2)
    assert score
    if (scores := as_tensor(score(rollout, actions), "what score returns")).shape != actions.shape[:2]:
        raise InputError(
            f"score must return a number for each plan, {list(actions.shape[:2])}, not {list(scores.shape)}"
        )
    return scores.float().nan_to_num(-torch.inf)


def checked_bounds(bounds: tuple[Any, Any], size: int) -> tuple[Tensor, Tensor]:
    low, high = (as_tensor(bound, "bounds").float().cpu() for bound in bounds)
    if {low.shape, high.shape} - {torch.Size(), torch.Size([size])} or not (low <= high).all():
        raise InputError(f"bounds must be (low, high): numbers or arrays of size {size}, with low at most high")
    return low.expand(size), high.expand(size)
