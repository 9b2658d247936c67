"""`plan`: search for good actions by rolling candidates out in forks of a state, with MPPI or CEM (search.py).

For model-predictive control (MPC), take the plan's first action, observe what happens, and plan again.

Shapes: B contexts, P plans, F steps per plan, A action size.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...arguments import as_tensor
from ...messages import InputError
from ...models.agent import Agent
from ...models.state import Rollout, State
from ..checks import checked_actions, checked_frames, checked_states
from ..model import ENDING_THRESHOLD, WorldModel
from .costs import Score, balanced, closed_return, learned_score, pixel_score, reward_score, state_score
from .search import DEFAULT_METHOD, Search, best_plan

WIDE_SEARCH: dict[str, Any] = {"plans": 128, "rounds": 5, "elites": 8}  # a one-pass model's steps are cheap
PLANS_PER_PROPOSAL = 4  # in the first round, one plan in so many is the policy's
# A plan pays this many of the value's units for each nat by which it surprises the policy. The best of many plans is
# otherwise the one that the model's errors flatter most, and is worse than the policy's own.
SURPRISE_COST = 0.001


@torch.no_grad()
def plan(
    state: State,
    score: Score | None = None,
    *,
    goal: Any = None,
    frames: int = 5,
    plans: int | None = None,
    rounds: int | None = None,
    elites: int = 8,
    previous: Any = None,
    bounds: tuple[Any, Any] | None = None,
    decode: bool = True,
    method: str = DEFAULT_METHOD,
    beta: float | None = None,
    goal_state: Any = None,
) -> Tensor:
    """Return the best actions [B, F, A] found from `state`, which has one sample and is left as it was.

    Plans are ranked by `score(rollout, actions)` [B, P], by closeness to the image `goal`, or else by their rewards.
    Then, if the model has a policy and a value, the one proposes plans and the other scores what follows them.
    Closeness is the model's learned goal cost if it has one, and else a difference of pixels.
    `goal_state` [B, D] is a goal for the robot's own state. Beside `goal`, the two count equally.
    Nothing after a predicted ending counts. `decode=False` says that `score` needs no pixels.
    `previous` is the last step's plan, whose rest is tried again. `bounds` are the least and the greatest action.
    `method` is "mppi" or "cem". With `beta`, the noise has a power of 1/f^β along time, as in iCEM: 0 is white.
    """
    model = state.model
    assert isinstance(model, WorldModel)
    if not model.action_size or state.shape[1] != 1:
        raise InputError("planning needs a model that takes actions, and a state started with samples=1")
    sizes = {"plans": 64, "rounds": 3} | (wider_search(model) if goal is not None else {})
    plans = sizes["plans"] if plans is None else plans
    search = Search(frames, plans, sizes["rounds"] if rounds is None else rounds, elites, method, beta)
    bounds = action_bounds(model, bounds)
    first_guess = None if previous is None else shifted(previous, state, search.frames).clamp(*bounds)
    state = state.with_room(search.frames)  # once, and not in every round's fork
    objective, needs_pixels = chosen_objective(state, score, decode, goal, goal_state)
    rngs = planning_rngs(state)
    agent = model.agent if objective is reward_score else None  # it knows nothing of any other objective

    def fork(branches: int) -> State:
        return state.fork(branches, search.frames, seed=[int(rng.integers(1 << 62)) for rng in rngs])

    def imagine(actions: Tensor) -> Tensor:
        """Roll out the plans `actions` [B, P, F, A], and return their scores [B, P]."""
        branches = fork(search.plans)
        if agent is not None:
            return agent_score(agent, branches, actions.to(model.device))
        rollout = until_ending(Rollout.stack([branches.step(action, needs_pixels) for action in actions.unbind(dim=2)]))
        return checked_scores(objective(rollout, actions.to(model.device)), actions)

    if agent is not None:
        proposals = policy_plans(fork(1 + search.plans // PLANS_PER_PROPOSAL), search.frames).cpu().clamp(*bounds)
        first_guess = proposals if first_guess is None else torch.cat([proposals, first_guess], dim=1)

    choices = model.actions.choices
    stride = model.dataset.stride
    if model.action_size % stride:  # then a step's action is not k actions joined
        stride = 1
    best, best_scores = best_plan(imagine, search, bounds, choices, stride, rngs, first_guess)
    unranked = (best_scores == -torch.inf).nonzero()
    if len(unranked):
        raise InputError(f"the score of every plan for context {unranked[0].item()} is NaN or -inf, so none is best")
    return best.long() if choices else best


def wider_search(model: WorldModel) -> dict[str, Any]:
    """Return the settings that replace the defaults for a goal image."""
    return WIDE_SEARCH if model.metadata.decoding == "one_pass" else {}


def chosen_objective(state: State, score: Score | None, decode: bool, goal: Any, goal_state: Any) -> tuple[Score, bool]:
    """Return the function that ranks plans, from `plan`'s arguments, and whether it reads pixels."""
    model = state.model
    assert isinstance(model, WorldModel)
    B, _ = state.shape
    if score is not None:
        if goal is not None or goal_state is not None:
            raise InputError("score and goal are both given. Keep one.")
        return score, decode

    parts = []
    if goal is not None:
        goal = checked_frames(model, goal, "goal", B)
        if model.goal_cost is None:
            parts.append(pixel_score(goal))
        else:
            parts.append(learned_score(model.goal_cost, state.encode(goal)))
    if goal_state is not None:
        goal_state = checked_states(model, goal_state, "goal_state", B)
        parts.append(state_score(goal_state, model.states))
    if not parts:
        if not model.predicts_rewards:
            raise InputError("this model predicts no rewards. Give a goal= picture or a score= function.")
        parts.append(reward_score)
    needs_pixels = goal is not None and model.goal_cost is None
    return parts[0] if len(parts) == 1 else balanced(*parts), needs_pixels


def agent_score(agent: Agent, branches: State, actions: Tensor) -> Tensor:
    """Take `actions` [B, P, F, A] in `branches`, and return the returns [B, P], less a cost for leaving the policy."""
    inputs, steps = [], []
    for action in actions.unbind(dim=2):
        inputs.append(branches.features())
        steps.append(branches.step(action, decode=False))
    returns = closed_return(until_ending(Rollout.stack(steps)), branches.value(), agent.config.discount)
    nats = agent.surprise(torch.stack(inputs, dim=2), actions).sum(dim=2)
    return returns - SURPRISE_COST * agent.config.value_unit * nats


def policy_plans(branches: State, frames: int) -> Tensor:
    """Return the plans [B, S, F, A] that the model's policy makes in `branches`. The first is its greedy one."""
    actions = []
    for _ in range(frames):
        actions.append(torch.cat([branches.act()[:, :1], branches.act(temperature=1)[:, 1:]], dim=1))
        branches.step(actions[-1], decode=False)
    return torch.stack(actions, dim=2).float()


def shifted(previous: Any, state: State, frames: int) -> Tensor:
    """Return the last step's plan as a first guess [B, 1, F, A]: its first action is taken, and its last repeats."""
    shape = [state.shape[0], frames, state.model.action_size]
    previous = checked_actions(previous, state.model.actions)
    if list(previous.shape) != shape:
        raise InputError(f"previous must be a plan of the shape {shape}")
    return torch.cat([previous[:, 1:], previous[:, -1:]], dim=1).cpu()[:, None]


def planning_rngs(state: State) -> list[np.random.Generator]:
    """Return an RNG for each context, from its seed and the number of steps so far. `state` is not affected."""
    rngs = []
    for rng in state.rngs:
        seeds = rng.bit_generator.seed_seq
        assert isinstance(seeds, np.random.SeedSequence)
        key = (*seeds.spawn_key, 1 << 31, state.steps)  # forks append small numbers, so 2³¹ collides with none
        rngs.append(np.random.default_rng(np.random.SeedSequence(seeds.entropy, spawn_key=key)))
    return rngs


def until_ending(rollout: Rollout) -> Rollout:
    """Return `rollout` with each plan stopped at its predicted ending: later steps repeat that frame, for no reward."""
    if rollout.terminated is None:
        return rollout
    ends = rollout.terminated > ENDING_THRESHOLD  # [B, P, F]
    steps = torch.arange(ends.shape[2], device=ends.device)
    last_step = steps.where(ends, steps[-1]).amin(dim=2, keepdim=True)  # [B, P, 1]
    held = steps.minimum(last_step)  # [B, P, F] the step whose frame each step shows

    stopped = {}
    for name, values in vars(rollout).items():
        if values is not None:
            index = held.view(*held.shape, *[1] * (values.ndim - 3))
            stopped[name] = values.take_along_dim(index, dim=2)
    if rollout.rewards is not None:
        stopped["rewards"] = rollout.rewards.where(steps <= last_step, 0)
    return replace(rollout, **stopped)


def checked_scores(scores: Any, actions: Tensor) -> Tensor:
    """Return what a score function gave for the plans `actions`, as floats [B, P]."""
    scores = as_tensor(scores, "what score returns")
    if scores.shape != actions.shape[:2]:
        wanted = list(actions.shape[:2])
        raise InputError(f"score must return a number for each plan, {wanted}, not {list(scores.shape)}")
    return scores.float().nan_to_num(nan=-torch.inf, neginf=-torch.inf)  # NaN ranks last


def action_bounds(model: WorldModel, bounds: tuple[Any, Any] | None) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest action [A] that `bounds` allow, or else the model's own range."""
    if bounds is None:
        return model.actions.bounds()
    low, high = checked_bounds(bounds, model.action_size)
    choices = model.actions.choices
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
