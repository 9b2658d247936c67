"""What the task `agent` has `collect` record in the real environment: a model's policy, or demonstrations' actions."""

import numpy as np
import torch

from ...data.environments import Step
from ...data.recording import FramePolicy
from ...models.context import Context
from ...models.one_pass import OnePassDynamics
from ..model import WorldModel
from .real_world import robot_states


class Acting(FramePolicy):
    """It samples its actions, and so explores. Each is held for the model's stride.

    A policy reads only codes, so this runs no transformer. The context stays the episode's first frame, where a `State`
    would renew it. Training has contexts from anywhere in an episode, so the policy knows both.
    """

    def __init__(self, model: WorldModel) -> None:
        assert model.agent is not None and isinstance(model.dynamics, OnePassDynamics)
        self.model = model
        self.agent = model.agent
        self.tokenizer, _ = model.networks()
        self.digits = model.dynamics.digits

    @torch.inference_mode()
    def __call__(self, history: list[Step], rows: list[np.ndarray]) -> np.ndarray:
        model = self.model
        if len(rows) % model.dataset.stride:
            return rows[-1]
        frame = model.pixels(history[-1].frame[None])  # [1, 3, H, W]
        if not rows:
            self.context = Context.of(self.tokenizer, frame[:, None].repeat_interleave(model.context_frames, dim=1))
            self.last = self.digits.middle[None]  # [1, G] stands for no frame

        earlier, self.last = self.last, self.digits.of(self.context.encode(self.tokenizer, frame))
        states = robot_states(model, history[-1:])
        pair = torch.stack([earlier, self.last], dim=1)
        inputs = model.policy_inputs(pair, None if states is None else model.floats(states))
        uniform = model.floats(np.random.rand(1, len(self.agent.config.low)))  # `collect` seeds that
        choices = self.agent.policy(inputs).choose(uniform, temperature=1)
        return self.agent.action(choices, stride=1)[0].cpu().numpy()


class Replaying(FramePolicy):
    """In each episode it takes the actions [T, A] of one of `demonstrations`, whatever it sees, in a loop."""

    def __init__(self, demonstrations: list[np.ndarray]) -> None:
        self.demonstrations = demonstrations

    def __call__(self, history: list[Step], rows: list[np.ndarray]) -> np.ndarray:
        if not rows:
            self.actions = self.demonstrations[np.random.randint(len(self.demonstrations))]
        return self.actions[len(rows) % len(self.actions)]
