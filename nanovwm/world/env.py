"""Gymnasium environments that run inside a world model. Observations are uint8 [H, W, 3], and rewards are learned.

Shapes: B environments, C context frames, A action size.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..arguments import as_tensor, checked_count
from ..formats.pictures import to_bytes
from ..messages import InputError, import_extra
from .data.clips import Clips, span
from .data.columns import in_order
from .data.loading import reading_of, sources_at
from .inputs import MAX_ROWS, checked_temperature
from .model import WorldModel
from .planning.plan import action_bounds
from .state import ENDING_THRESHOLD, State

if TYPE_CHECKING:
    import gymnasium as gym
else:
    gym = import_extra("gymnasium", "gymnasium", "a Gymnasium environment")

PUSHING_STARTS = 1000
FrameFunction = Callable[[Tensor], Any]  # a reward or termination function: frames [B, 3, H, W] in 0..1 to values [B]


def openings(model: WorldModel, path: str | Path) -> Tensor:
    """Return the first frames [N, C, 3, H, W] of each episode at `path`."""
    C = model.context_frames
    stride = model.dataset.stride
    with tempfile.TemporaryDirectory() as cache:
        found = sources_at(
            path,
            reading_of(model.dataset),
            model.resolution,
            Path(cache),
            clip_span=lambda _: span(C, stride),
            pushing_episodes=PUSHING_STARTS,
            shared=False,
        )
        sources = in_order(found.test, model.dataset.action_names)
        clips = Clips(sources, C, stride, start_before=1)
        return clips.pixels(range(len(clips)))


def action_space(model: WorldModel, bounds: tuple[Any, Any] | None) -> gym.Space:
    low, high = action_bounds(model, bounds)
    if not model.dataset.action_choices:
        return gym.spaces.Box(low.numpy(), high.numpy())
    first = low.long().numpy()
    counts = high.long().numpy() - first + 1
    if model.action_size == 1:
        return gym.spaces.Discrete(counts[0], start=first[0])
    return gym.spaces.MultiDiscrete(counts, start=first)  # at stride k, one step takes k actions


class WorldVectorEnv(gym.vector.VectorEnv):
    """`num_envs` episodes in one batch. One that has ended starts again at its next step, as Gymnasium's own do.

    An episode begins at a random one of `starts`: contexts [N, C, 3, H, W], or a path to episodes.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10, "autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        model: WorldModel,
        starts: Any,
        num_envs: int = 1,
        *,
        max_steps: int = 50,
        reward: FrameFunction | None = None,
        terminate: FrameFunction | None = None,
        bounds: tuple[Any, Any] | None = None,
        temperature: float = 1.0,
        top_k: int | None = 100,
        render_mode: str | None = None,
    ) -> None:
        if not model.action_size or model.metadata.goal_conditioned:
            raise InputError("an environment needs a model that takes actions, and no goal")
        if reward is None and not model.predicts_rewards:
            raise InputError("this model predicts no rewards. Give reward=, a function of the frames.")
        if render_mode not in (None, "rgb_array"):
            raise InputError(f"render_mode must be None or 'rgb_array', not {render_mode!r}")
        if isinstance(starts, str | Path):
            starts = openings(model, starts)

        self._model = model
        self._starts = model.inputs.pixels(starts, "starts", "N", model.context_frames)
        self._max_steps = checked_count(max_steps, "max_steps", 1 << 62)
        self._reward = reward
        self._terminate = terminate
        self._temperature = checked_temperature(temperature)
        self._top_k = top_k
        self._state: State | None = None

        self.num_envs = checked_count(num_envs, "num_envs", MAX_ROWS)
        self.render_mode = render_mode
        self.single_action_space = action_space(model, bounds)
        self.single_observation_space = gym.spaces.Box(0, 255, (model.resolution, model.resolution, 3), np.uint8)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        if options and "reset_mask" in options and self._state is not None:
            self._reset_some(np.asarray(options["reset_mask"], bool))
            return self.observations, {}

        context = self._sample_starts(self.num_envs)
        model_seed = int(self.np_random.integers(1 << 62))
        self._state = self._model.start(context, temperature=self._temperature, top_k=self._top_k, seed=model_seed)
        self._frames = to_bytes(context[:, -1])  # [B, H, W, 3] the latest observations
        self._steps = np.zeros(self.num_envs, int)
        self._ended = np.zeros(self.num_envs, bool)
        return self.observations, {}

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        rewards, terminated = self.advance(actions)
        # An episode that ended at the last step starts again now, and its action is ignored.
        running = ~self._ended
        self._reset_some(self._ended)
        rewards = rewards * running
        terminated = terminated & running
        truncated = self.out_of_time
        self._ended = terminated | truncated
        return self.observations, rewards, terminated, truncated, {}

    def advance(self, actions: Any) -> tuple[np.ndarray, np.ndarray]:
        """Step every episode, with no autoreset. Return the rewards [B], and which episodes terminated [B]."""
        if self._state is None:
            raise gym.error.ResetNeeded("call reset before step")
        actions = as_tensor(actions, "actions")
        if actions.ndim == 1:  # one discrete action per environment
            actions = actions[:, None]
        step = self._state.step(actions)
        assert step.frames is not None
        frames = step.frames[:, 0]  # [B, 3, H, W]

        rewards = step.rewards if self._reward is None else self._reward(frames)
        terminated = torch.zeros(self.num_envs)
        if self._terminate is not None:
            terminated = self._terminate(frames)
        elif step.terminated is not None:
            terminated = step.terminated > ENDING_THRESHOLD
        self._frames = to_bytes(frames)
        self._steps = self._steps + 1
        return self._as_array(rewards).astype(float), self._as_array(terminated).astype(bool)

    @property
    def observations(self) -> np.ndarray:
        """A copy of the latest frames, uint8 [B, H, W, 3]."""
        return self._frames.copy()

    @property
    def out_of_time(self) -> np.ndarray:
        """Which episodes [B] have reached `max_steps`."""
        return self._steps >= self._max_steps

    def render(self) -> Any:
        return tuple(self.observations) if self.render_mode else None

    def _as_array(self, values: Any) -> np.ndarray:
        return torch.as_tensor(values).detach().cpu().numpy().reshape(self.num_envs)

    def _sample_starts(self, count: int) -> Tensor:
        return self._starts[self.np_random.integers(len(self._starts), size=count)]

    def _reset_some(self, mask: np.ndarray) -> None:
        assert self._state is not None
        context = self._sample_starts(mask.sum())
        self._state.reset(mask, context)
        self._frames[mask] = to_bytes(context[:, -1])
        self._steps[mask] = 0
        self._ended = self._ended & ~mask


class WorldEnv(gym.Env):
    """One episode at a time. It takes the keywords of `WorldVectorEnv`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, model: WorldModel, starts: Any, **options: Any) -> None:
        self._batch = WorldVectorEnv(model, starts, 1, **options)
        self.action_space = self._batch.single_action_space
        self.observation_space = self._batch.single_observation_space
        self.render_mode = self._batch.render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._batch.np_random = self.np_random
        frames, _ = self._batch.reset()
        return frames[0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        batch = self._batch
        rewards, terminated = batch.advance(as_tensor(action, "action").reshape(1, -1))
        return batch.observations[0], float(rewards[0]), bool(terminated[0]), bool(batch.out_of_time[0]), {}

    def render(self) -> Any:
        return self._batch.render()[0] if self.render_mode else None
