"""When a model's policy and planner do no better than random actions, find which part is at fault.

Each part is tried on real runs, and given the truth in place of the parts before it. A score is the fraction of the
variation that a part explains: 1 is perfect, and 0 is no better than a constant, or for the model a still frame.

Shapes: T of the model's steps in one run, k stride, C context frames.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..model import WorldModel
from .real_world import robot_states
from .trials import Trial, frames_of

LEAST_SCORE = 0.3
LOOKAHEAD = 3  # steps over which the model's predictions are scored
ADVICE = {
    "model": "The model is at fault: it doesn't foresee the frames. Train it for longer, or on more episodes.",
    "reward_head": (
        "The reward head is at fault: it can't tell the reward even from real frames. Check that the frames show what"
        " is rewarded, and that enough episodes get a reward."
    ),
    "value": (
        "The value is at fault: the model and its rewards are sound, but it doesn't foresee the policy's real returns."
        " Raise policy.train.steps, or train on the policy's own episodes with the recipe agent."
    ),
}


def at_fault(model: WorldModel, random: list[Trial], policy: list[Trial]) -> dict[str, Any]:
    """Return each part's score, the first "part" that fails, and the "reason" in words. The trials need all frames."""
    assert model.agent is not None
    runs = [replayed(model, trial) for trial in (*policy, *random)]
    joined = {name: torch.cat([run[name] for run in runs]) for name in runs[0]}
    own = {name: torch.cat([run[name] for run in runs[: len(policy)]]) for name in ("values", "returns")}
    scores = {
        "model": explained(joined["frame_errors"].sum(), joined["frame_changes"].sum()),
        "reward_head": fit(joined["predicted_rewards"], joined["rewards"]),
        "value": fit(own["values"], own["returns"]),
    }
    shown = ", ".join(f"{part.replace('_', ' ')} {score:.2f}" for part, score in scores.items())
    part = next((part for part, score in scores.items() if score < LEAST_SCORE), None)
    advice = ADVICE[part] if part else "No part is at fault, so the policy has not found a better way. Collect more."
    if joined["rewards"].std() == 0:
        part = None
        advice = "Every step of these runs got the same reward, so they can't show a fault. Try a longer --budget."
    return {"part": part, "scores": scores, "reason": f"{advice} Scores, where 1 is perfect: {shown}."}


def explained(error: Tensor, variation: Tensor) -> float:
    return float(1 - error / variation.clamp(min=1e-12))


def fit(predicted: Tensor, true: Tensor) -> float:
    return explained((predicted - true).square().sum(), (true - true.mean()).square().sum())


@torch.no_grad()
def replayed(model: WorldModel, trial: Trial) -> dict[str, Tensor]:
    """Show the model a real run, and return what it predicted at each step, beside what happened."""
    assert model.agent is not None
    k = model.dataset.stride
    T = len(trial.rows) // k
    frames = frames_of(trial.seen[::k])[: T + 1].to(model.device)
    states = robot_states(model, trial.seen[::k])
    actions = torch.tensor(np.array(trial.rows[: T * k])).view(T, model.action_size).float().clamp(*model.action_range)
    rewards = torch.tensor(trial.rewards[: T * k]).view(T, k).sum(dim=1)

    first = [0] * model.context_frames
    state = model.start(frames[None, first], temperature=0, states=None if states is None else states[None, first])
    names = ("values", "predicted_rewards", "frame_errors", "frame_changes")
    found: dict[str, list[float]] = {name: [] for name in names}
    for t in range(T):
        found["values"].append(state.value().item())
        if t % LOOKAHEAD == 1 and t + LOOKAHEAD <= T:  # from the second frame on, which shows velocities
            branch = state.fork(1, LOOKAHEAD)
            *_, last = (branch.step(action[None]) for action in actions[t : t + LOOKAHEAD])
            assert last.frames is not None
            found["frame_errors"].append((last.frames[0, 0] - frames[t + LOOKAHEAD]).square().mean().item())
            found["frame_changes"].append((frames[t] - frames[t + LOOKAHEAD]).square().mean().item())
        step = state.observe(frames[None, t + 1], actions[None, t], None if states is None else states[None, t + 1])
        assert step.rewards is not None
        found["predicted_rewards"].append(step.rewards.item())

    # The return after the run's last frame is unknown, unless the task ended there. The value stands in for it.
    returns = [0.0 if trial.seen[-1].terminated else state.value().item()]
    for reward in rewards.flip(0).tolist():
        returns.append(reward + model.agent.config.discount * returns[-1])
    results = {name: torch.tensor(values) for name, values in found.items()}
    return results | {"rewards": rewards, "returns": torch.tensor(returns[:0:-1])}
