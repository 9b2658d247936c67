"""`plan`: search for good actions by rolling candidates out in forks of a state, with CEM (cem.py).

For model-predictive control (MPC), take the plan's first action, observe what happens, and plan again.

Shapes: B contexts, P plans, F steps per plan, A action size.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...arguments import as_tensor, checked_count
from ...messages import InputError
from ..model import Rollout, stacked
from ..state import State
from .cem import cem
from .costs import negative_goal_cost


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
    """Return the best actions [B, F, A] found from `state`, which has one sample and is left as it was.

    Plans are ranked by `score(rollout, actions)` [B, P], by closeness to the image `goal`, or else by their rewards.
    `decode=False` says that `score` needs no pixels.
    `previous` is the last step's plan, whose rest is tried again. `bounds` are the least and the greatest action.
    """
    model = state.model
    B, S = state.shape
    if not model.action_size or S != 1:
        raise InputError("planning needs a model that takes actions, and a state started with samples=1")
    if score is not None and goal is not None:
        raise InputError("score and goal are both given. Keep one.")
    if score is None and goal is None and not model.predicts_rewards:
        raise InputError("this model predicts no rewards. Give a goal= picture or a score= function.")
    if goal is not None:
        goal = model.inputs.pixels(goal, "goal", B)
    plans = checked_count(plans, "plans", 1 << 16)
    frames = checked_count(frames, "frames", 1024)
    rounds = checked_count(rounds, "rounds", 1000)
    elites = min(checked_count(elites, "elites", 1 << 16), plans)
    bounds = model.action_range if bounds is None else checked_bounds(bounds, model.action_size)

    first_guess = None
    if previous is not None:
        previous = model.inputs.actions(previous)
        if previous is None or previous.shape != (B, frames, model.action_size):
            raise InputError(f"previous must be a plan of the shape {[B, frames, model.action_size]}")
        # Its first action has been taken, so shift it by a step and repeat its last.
        first_guess = torch.cat([previous[:, 1:], previous[:, -1:]], dim=1).cpu()[:, None]

    needs_pixels = goal is not None or (score is not None and decode)

    def score_actions(actions: Tensor) -> Tensor:
        branches = state.fork(plans, frames)
        rollout = stacked([branches.step(actions[:, :, t], needs_pixels) for t in range(frames)])
        return scored(rollout, actions.to(model.device), score, goal)

    shape = (B, plans, frames, model.action_size)
    choices = model.dataset.action_choices
    best = cem(score_actions, shape, bounds, choices, rounds, elites, state.spawn_rng(0), first_guess)
    return best.long() if choices else best


def scored(
    rollout: Rollout, actions: Tensor, score: Callable[[Rollout, Tensor], Any] | None, goal: Tensor | None
) -> Tensor:
    """Return each plan's score [B, P]; higher is better."""
    if goal is not None:
        assert rollout.frames is not None
        return negative_goal_cost(rollout.frames, goal)
    if score is None:
        assert rollout.rewards is not None
        return rollout.rewards.sum(dim=2)
    scores = as_tensor(score(rollout, actions), "what score returns")
    if scores.shape != actions.shape[:2]:
        wanted = list(actions.shape[:2])
        raise InputError(f"score must return a number for each plan, {wanted}, not {list(scores.shape)}")
    return scores.float().nan_to_num(-torch.inf)  # NaN ranks last


def checked_bounds(bounds: tuple[Any, Any], size: int) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest action, each [size]."""
    low, high = (as_tensor(bound, "bounds").float().cpu() for bound in bounds)
    shapes_fit = all(bound.shape in ((), (size,)) for bound in (low, high))
    if not shapes_fit or not (low <= high).all():
        raise InputError(f"bounds must be (low, high): numbers or arrays of size {size}, with low at most high")
    return low.expand(size), high.expand(size)
