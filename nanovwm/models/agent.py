"""An actor-critic that learns inside the world model, as in Dreamer (Hafner et al., 2023).

From real frames, the policy acts in imagined rollouts. The value learns their λ-returns, and the policy learns by
PPO (Schulman et al., 2017) to take the actions whose returns beat the value. Imagining costs ten times as much as
learning, and PPO can learn from a rollout several times. No gradient enters the world model, and nothing is decoded.
The policy also imitates any demonstrations, since a model that has seen a success only in those can't teach one.

Both read the latest frame's digits (one_pass.py) and their change, which gives velocities, and then any state of the
robot. The policy chooses one action of the data's, and holds it through a step's stride.

Shapes: B contexts, S samples of each, H imagined steps, I inputs, A the size of one of the data's actions.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .llama import sample
from .one_pass import digit_count

if TYPE_CHECKING:
    from .simulator import Simulator
    from .state import State

MIN_STD = 0.1  # of a continuous action, whose range is -1..1 here
CLIP = 0.2  # PPO gains nothing by changing an action's probability by more than this fraction


@dataclass(frozen=True)
class AgentConfig:
    inputs: int  # I
    low: tuple[float, ...]  # [A] the least action, in the data's units
    high: tuple[float, ...]
    choices: int  # of each discrete action, or 0 for continuous ones
    discount: float
    value_unit: float  # the return that an output of 1 stands for
    hidden_size: int = 128


class Policy(NamedTuple):
    """A distribution over choices [..., A]: integers, or numbers that span the actions' range from -1 to 1."""

    outputs: Tensor  # [..., A, the number of discrete actions], or [..., A, 2] for a Gaussian
    is_discrete: bool

    def distribution(self) -> torch.distributions.Distribution:
        if self.is_discrete:
            return torch.distributions.Categorical(logits=self.outputs, validate_args=False)
        mean, spread = self.outputs.unbind(dim=-1)
        std = MIN_STD + (1 - MIN_STD) * (spread + 1).sigmoid()
        # A mean beyond the range lets it hold a limit in spite of its noise.
        return torch.distributions.Normal(1.5 * mean.tanh(), std, validate_args=False)

    def log_prob(self, choices: Tensor) -> Tensor:
        return self.distribution().log_prob(choices).sum(dim=-1)

    def randomness(self) -> Tensor:
        """Return the bonus [..., A] that keeps it exploring: a Gaussian's entropy, or the mean log-probability.

        The entropy of discrete actions has no gradient left once one is nearly certain, and can't undo that.
        """
        return self.outputs.log_softmax(dim=-1).mean(dim=-1) if self.is_discrete else self.distribution().entropy()

    def choose(self, uniform: Tensor, temperature: float) -> Tensor:
        """Return choices [..., A] from the random numbers `uniform` [..., A]. A temperature of 0 is greedy."""
        distribution = self.distribution()
        if isinstance(distribution, torch.distributions.Categorical):
            return sample(distribution.logits.flatten(0, -2), uniform.flatten(), temperature, None).view_as(uniform)
        return distribution.mean + temperature * distribution.stddev * torch.special.ndtri(uniform.clamp(min=1e-6))


class Trajectories(NamedTuple):
    inputs: Tensor  # [H + 1, B, S, I]
    choices: Tensor  # [H, B, S, A]
    rewards: Tensor  # [H, B, S]
    continues: Tensor  # [H, B, S] the probability that the task goes on after the step


class Experience(NamedTuple):
    """Imagined steps, with all that the losses need of each. Every field begins with the same dimensions."""

    inputs: Tensor  # [..., I]
    choices: Tensor  # [..., A]
    log_probs: Tensor  # of those, when they were made
    rewards: Tensor
    returns: Tensor
    advantages: Tensor
    weights: Tensor


class Demonstrated(NamedTuple):
    """Real steps to imitate."""

    inputs: Tensor  # [..., I]
    actions: Tensor  # [..., stride·A] in the data's units


def input_size(model: Simulator) -> int:
    """Return I, the size of `Simulator.policy_inputs`."""
    return 2 * digit_count(model.dynamics.layout) + model.state_size


class MLP(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(inputs, width), nn.Linear(width, width)])
        self.head = nn.Linear(width, outputs)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x)
            x = F.silu(F.rms_norm(x, x.shape[-1:]))
        return self.head(x)


class Agent(nn.Module):
    def __init__(self, config: AgentConfig) -> None:
        super().__init__()
        self.config = config
        self.actor = MLP(config.inputs, config.hidden_size, len(config.low) * (config.choices or 2))
        self.critic = MLP(config.inputs, config.hidden_size, 1)

    def policy(self, inputs: Tensor) -> Policy:
        outputs = self.actor(inputs).float().unflatten(-1, (len(self.config.low), -1))
        return Policy(outputs, is_discrete=self.config.choices > 0)

    def value(self, inputs: Tensor) -> Tensor:
        """Return the discounted return [...] that the policy expects from `inputs` [..., I] on."""
        return self.critic(inputs).float()[..., 0] * self.config.value_unit

    def action(self, choices: Tensor, stride: int) -> Tensor:
        """Return the model's action [..., stride·A], in the data's units, for the policy's `choices` [..., A]."""
        if not self.config.choices:
            low, high = choices.new_tensor([self.config.low, self.config.high])
            choices = low.lerp(high, (choices.clamp(-1, 1) + 1) / 2)
        return choices.tile(stride)

    def choices(self, action: Tensor) -> Tensor:
        """Return the choices [stride, ..., A] that would give each part of the model's `action` [..., stride·A]."""
        parts = action.unflatten(-1, (-1, len(self.config.low))).movedim(-2, 0)
        if self.config.choices:
            return parts
        low, high = action.new_tensor([self.config.low, self.config.high])
        return 2 * (parts - low) / (high - low).clamp(min=1e-9) - 1

    def surprise(self, inputs: Tensor, action: Tensor) -> Tensor:
        """Return by how many nats [...] the model's `action` [..., stride·A] is less likely than the greedy one."""
        policy = self.policy(inputs)
        choices = self.choices(action)
        greedy = policy.choose(torch.full_like(choices[0], 0.5), temperature=0)
        if not self.config.choices:
            greedy = greedy.clamp(-1, 1)
        return policy.log_prob(greedy) - policy.log_prob(choices).mean(dim=0)

    def choose(self, state: State, inputs: Tensor, temperature: float) -> Tensor:
        """Return the policy's choices [B, S, A]. Unless it is greedy, it draws on the state's RNGs."""
        size = (state.shape[1], len(self.config.low))
        noise = [rng.random(size, np.float32) if temperature else np.full(size, 0.5, np.float32) for rng in state.rngs]
        return self.policy(inputs).choose(torch.from_numpy(np.stack(noise)).to(inputs.device), temperature)

    @torch.no_grad()
    def imagine(self, state: State, steps: int) -> Trajectories:
        """Let the policy act in `state` for `steps`, and return what came of it."""
        inputs, choices, rewards, continues = [state.features()], [], [], []
        for _ in range(steps):
            choices.append(self.choose(state, inputs[-1], temperature=1))
            step = state.step(self.action(choices[-1], state.model.dataset.stride), decode=False)
            assert step.rewards is not None
            inputs.append(state.features())
            rewards.append(step.rewards)
            continues.append(torch.ones_like(step.rewards) if step.terminated is None else 1 - step.terminated)
        return Trajectories(*map(torch.stack, (inputs, choices, rewards, continues)))

    @torch.no_grad()
    def experience(self, imagined: Trajectories, is_going_on: Tensor, lam: float) -> Experience:
        """Return the steps [H, B, S] to learn from. `is_going_on` [B] is false where the task was already over."""
        values = self.value(imagined.inputs)  # [H + 1, B, S]
        returns = lambda_returns(imagined.rewards, self.config.discount * imagined.continues, values, lam)
        # A step counts as much as it is likely to be reached.
        reached = F.pad(imagined.continues[:-1], (0, 0, 0, 0, 1, 0), value=1).cumprod(dim=0) * is_going_on[:, None]

        advantages = (returns - values[:-1]) / self.config.value_unit  # [H, B, S]
        # The samples of one start share the value's error there, so their mean is a better baseline than the value.
        advantages = advantages - advantages.mean(dim=2, keepdim=True)
        advantages = advantages / (reached * advantages.square()).mean().sqrt().clamp(min=1e-3)

        inputs, choices = imagined.inputs[:-1], imagined.choices
        log_probs = self.policy(inputs).log_prob(choices)
        return Experience(inputs, choices, log_probs, imagined.rewards, returns, advantages, reached)

    def forward(self, steps: Experience, shown: Demonstrated | None = None) -> dict[str, Tensor]:
        """Return the unweighted losses."""
        errors = (self.value(steps.inputs) - steps.returns) / self.config.value_unit
        policy = self.policy(steps.inputs)
        ratios = (policy.log_prob(steps.choices) - steps.log_probs).exp()
        gains = torch.minimum(ratios * steps.advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * steps.advantages)
        losses = {
            "value_loss": (steps.weights * errors.square()).mean(),
            "policy_loss": -(steps.weights * gains).mean(),
            "entropy": (steps.weights * policy.randomness().sum(dim=-1)).mean(),
            "imagined_reward": steps.rewards.mean(),
        }
        if shown is not None:
            losses["imitation_loss"] = -self.policy(shown.inputs).log_prob(self.choices(shown.actions)).mean()
        return losses


def novelty(inputs: Tensor) -> Tensor:
    """Return rewards [H, B, S] for exploring: how far each step of `inputs` [H + 1, B, S, I] gets from every start.

    The starts are a sample of the real episodes, so this is high where those seldom go (Liu and Abbeel, 2021).
    """
    distances = torch.cdist(inputs[1:].flatten(0, 2), inputs[0, :, 0])  # [H·B·S, B]
    return distances.amin(dim=1).log1p().view(inputs[1:].shape[:3])


def lambda_returns(rewards: Tensor, discounts: Tensor, values: Tensor, lam: float) -> Tensor:
    """Return G(t) = r(t) + discount(t)·((1 - λ)·V(t + 1) + λ·G(t + 1)) as [H, ...], where G(H) = V(H)."""
    returns = [values[-1]]
    for t in reversed(range(len(rewards))):
        returns.append(rewards[t] + discounts[t] * values[t + 1].lerp(returns[-1], lam))
    return torch.stack(returns[:0:-1])
