"""`plan`: search for good actions by rolling candidates out in forks of a state, with CEM or MPPI (cem.py, mppi.py).

For model-predictive control (MPC), take the plan's first action, observe what happens, and plan again.

Shapes: B contexts, P plans, F steps per plan, A action size.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...arguments import as_tensor, checked_count, checked_number
from ...messages import InputError
from ..model import Rollout, WorldModel, stacked
from ..state import ENDING_THRESHOLD, State
from .cem import cem
from .costs import balanced, learned_score, pixel_score, state_score
from .mppi import mppi

MAX_BETA = 10  # by now only the lowest frequency is left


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
    method: str = "cem",
    beta: float | None = None,
    goal_state: Any = None,
) -> Tensor:
    """Return the best actions [B, F, A] found from `state`, which has one sample and is left as it was.

    Plans are ranked by `score(rollout, actions)` [B, P], by closeness to the image `goal`, or else by their rewards.
    Closeness is the model's learned goal cost if it has one, and else a difference of pixels.
    `goal_state` [B, D] is a goal for the robot's own state. Beside `goal`, the two count equally.
    Nothing after a predicted ending counts. `decode=False` says that `score` needs no pixels.
    `previous` is the last step's plan, whose rest is tried again. `bounds` are the least and the greatest action.
    `method` is "cem" or "mppi". With `beta`, the noise has a power of 1/f^β along time, as in iCEM: 0 is white.
    """
    model = state.model
    B, S = state.shape
    if not model.action_size or S != 1:
        raise InputError("planning needs a model that takes actions, and a state started with samples=1")
    has_goal = goal is not None or goal_state is not None
    if score is not None and has_goal:
        raise InputError("score and goal are both given. Keep one.")
    if score is None and not has_goal and not model.predicts_rewards:
        raise InputError("this model predicts no rewards. Give a goal= picture or a score= function.")
    if goal is not None:
        goal = model.inputs.pixels(goal, "goal", B)
    if goal_state is not None:
        goal_state = model.inputs.states(goal_state, "goal_state", B)
    plans = checked_count(plans, "plans", 1 << 16)
    frames = checked_count(frames, "frames", 1024)
    rounds = checked_count(rounds, "rounds", 1000)
    elites = min(checked_count(elites, "elites", 1 << 16), plans)
    bounds = action_bounds(model, bounds)
    if method not in ("cem", "mppi"):
        raise InputError(f"method must be 'cem' or 'mppi', not {method!r:.60}")
    if beta is not None:
        beta = checked_number(beta, "beta")
        if beta > MAX_BETA:
            raise InputError(f"beta must be from 0 to {MAX_BETA}, not {beta:g}")

    first_guess = None
    if previous is not None:
        previous = model.inputs.actions(previous)
        if previous is None or previous.shape != (B, frames, model.action_size):
            raise InputError(f"previous must be a plan of the shape {[B, frames, model.action_size]}")
        # Its first action has been taken, so shift it by a step and repeat its last.
        first_guess = torch.cat([previous[:, 1:], previous[:, -1:]], dim=1).cpu().clamp(*bounds)[:, None]

    rngs = state.planning_rngs()
    state = state.with_room(frames)  # once, and not in every round's fork

    needs_pixels = score is not None and decode
    if goal is not None and model.goal_cost is not None:
        score = learned_score(model.goal_cost, state.encode(goal))
    elif goal is not None:
        score = pixel_score(goal)
        needs_pixels = True
    if goal_state is not None:
        by_state = state_score(goal_state, model.dataset)
        score = by_state if score is None else balanced(score, by_state)

    def score_actions(actions: Tensor) -> Tensor:
        branches = state.fork(plans, frames, seed=[int(rng.integers(1 << 62)) for rng in rngs])
        rollout = stacked([branches.step(actions[:, :, t], needs_pixels) for t in range(frames)])
        return scored(until_ending(rollout), actions.to(model.device), score, goal=None)

    shape = (B, plans, frames, model.action_size)
    choices = model.dataset.action_choices
    stride = model.dataset.stride
    if model.action_size % stride:  # then a step's action is not k actions joined
        stride = 1
    search = cem if method == "cem" else mppi
    best, best_scores = search(score_actions, shape, bounds, choices, rounds, elites, rngs, first_guess, stride, beta)
    unranked = (best_scores == -torch.inf).nonzero()
    if len(unranked):
        raise InputError(f"the score of every plan for context {unranked[0].item()} is NaN or -inf, so none is best")
    return best.long() if choices else best


def until_ending(rollout: Rollout) -> Rollout:
    """Return `rollout` with each plan stopped at its predicted ending: later steps repeat that frame, for no reward."""
    if rollout.terminated is None:
        return rollout
    ends = rollout.terminated > ENDING_THRESHOLD  # [B, P, F]
    steps = torch.arange(ends.shape[2], device=ends.device)
    last_step = steps.where(ends, steps[-1]).amin(dim=2, keepdim=True)  # [B, P, 1]
    held = steps.minimum(last_step)  # [B, P, F] the step whose frame each step shows

    codes = rollout.codes.take_along_dim(held[..., None], dim=2)
    frames = rollout.frames
    if frames is not None:
        frames = frames.take_along_dim(held[..., None, None, None], dim=2)
    rewards = rollout.rewards
    if rewards is not None:
        rewards = rewards.where(steps <= last_step, 0)
    stopped = Rollout(frames, codes, rewards)
    stopped.terminated = rollout.terminated.take_along_dim(held, dim=2)
    if rollout.states is not None:
        stopped.states = rollout.states.take_along_dim(held[..., None], dim=2)
    return stopped


def scored(
    rollout: Rollout, actions: Tensor, score: Callable[[Rollout, Tensor], Any] | None, goal: Tensor | None
) -> Tensor:
    """Return each plan's score [B, P]; higher is better."""
    if goal is not None:
        score = pixel_score(goal)
    if score is None:
        assert rollout.rewards is not None
        scores = rollout.rewards.sum(dim=2)
    else:
        scores = as_tensor(score(rollout, actions), "what score returns")
    if scores.shape != actions.shape[:2]:
        wanted = list(actions.shape[:2])
        raise InputError(f"score must return a number for each plan, {wanted}, not {list(scores.shape)}")
    return scores.float().nan_to_num(nan=-torch.inf, neginf=-torch.inf)  # NaN ranks last


def action_bounds(model: WorldModel, bounds: tuple[Any, Any] | None) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest action [A] that `bounds` allow, or else the model's own range."""
    if bounds is None:
        return model.action_range
    low, high = checked_bounds(bounds, model.action_size)
    choices = model.dataset.action_choices
    if choices:
        low = low.ceil().clamp(min=0)
        high = high.floor().clamp(max=choices - 1)
        if (low > high).any():
            raise InputError(f"bounds leave none of this model's actions, which are the integers 0 to {choices - 1}")
    return low, high


def checked_bounds(bounds: tuple[Any, Any], size: int) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest action, each [size]."""
    message = f"bounds must be (low, high): finite numbers or arrays of size {size}, with low at most high"
    try:
        low, high = (as_tensor(bound, "bounds").float().cpu() for bound in bounds)
    except (TypeError, ValueError) as error:
        raise InputError(message) from error
    shapes_fit = all(bound.shape in ((), (size,)) for bound in (low, high))
    if not shapes_fit or not (low <= high).all() or not (high - low).isfinite().all():
        raise InputError(message)
    return low.expand(size), high.expand(size)
