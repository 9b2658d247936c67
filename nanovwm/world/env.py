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

from ..arguments import checked_count
from ..data.find import find_episodes
from ..data.pushing import PUSHING
from ..formats.pictures import to_bytes
from ..messages import InputError, import_extra
from .data.clips import Clips, span
from .data.datasets import reading_of, usable
from .data.sources import load_sources, pushing_sources
from .model import WorldModel
from .planning.plan import checked_bounds
from .state import MAX_ROWS, State

if TYPE_CHECKING:
    import gymnasium as gym
else:
    gym = import_extra("gymnasium", "gymnasium", "a Gymnasium environment")

PUSHING_STARTS = 1000
Judge = Callable[[Tensor], Any]  # frames [B, 3, H, W] in 0..1 to a value [B]


def openings(model: WorldModel, path: str | Path) -> Tensor:
    """The first frames [N, C, 3, H, W] of each episode at `path`."""
    C, stride, size, reading = model.context_frames, model.dataset.stride, model.resolution, reading_of(model.dataset)
    with tempfile.TemporaryDirectory() as cache:
        if path == PUSHING:
            sources = pushing_sources(PUSHING_STARTS, span(C, stride) + 1, size, held_out=True)
        else:
            jobs = [(entry, (size, size)) for entry in find_episodes(path, reading.camera)[1]]
            loaded = load_sources(jobs, reading, Path(cache), shared=False)
            sources = list(filter(None, usable(str(path), loaded, span(C, stride))))
        clips = Clips(sources, C, stride, start_before=1)
        return clips.pixels(range(len(clips)))


class WorldVectorEnv(gym.vector.VectorEnv):
    """`num_envs` episodes in one batch. One that has ended starts again at its next step, as Gymnasium's own do.

    An episode opens on a random one of `starts`: contexts [N, C, 3, H, W], or a path to episodes.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10, "autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        model: WorldModel,
        starts: Any,
        num_envs: int = 1,
        *,
        max_steps: int = 50,
        reward: Judge | None = None,
        terminate: Judge | None = None,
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
        starts = openings(model, starts) if isinstance(starts, str | Path) else starts
        self._starts = model._pixels(starts, "starts", "N", model.context_frames)
        self.num_envs, self.render_mode = checked_count(num_envs, "num_envs", MAX_ROWS), render_mode
        self._model, self._max_steps = model, checked_count(max_steps, "max_steps", 1 << 62)
        self._reward, self._terminate, self._temperature, self._top_k = reward, terminate, temperature, top_k
        self._state: State | None = None

        low, high = model.action_range if bounds is None else checked_bounds(bounds, model.action_size)
        self.single_action_space = gym.spaces.Box(low.numpy(), high.numpy())
        if choices := model.dataset.action_choices:
            several = gym.spaces.MultiDiscrete([choices] * model.action_size)  # at a stride, a step has that many
            self.single_action_space = several if model.action_size > 1 else gym.spaces.Discrete(choices)
        self.single_observation_space = gym.spaces.Box(0, 255, (model.resolution, model.resolution, 3), np.uint8)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)

    def _draw_starts(self, count: int) -> Tensor:
        return self._starts[self.np_random.integers(len(self._starts), size=count)]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        if options and "reset_mask" in options and self._state is not None:
            self._start_again(np.asarray(options["reset_mask"], bool))
        else:
            context, draws = self._draw_starts(self.num_envs), int(self.np_random.integers(1 << 62))
            self._state = self._model.start(context, temperature=self._temperature, top_k=self._top_k, seed=draws)
            self._frames = to_bytes(context[:, -1])
            self._steps, self._ended = np.zeros(self.num_envs, int), np.zeros(self.num_envs, bool)
        return self._frames.copy(), {}

    def _start_again(self, mask: np.ndarray) -> None:
        assert self._state
        self._state.reset(mask, context := self._draw_starts(mask.sum()))
        self._frames[mask], self._steps[mask], self._ended = to_bytes(context[:, -1]), 0, self._ended & ~mask

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict]:
        if self._state is None:
            raise gym.error.ResetNeeded("call reset before step")
        actions = torch.as_tensor(actions)
        step = self._state.step(actions[:, None] if actions.ndim == 1 else actions)
        assert step.frames is not None
        frames, going = step.frames[:, 0], ~self._ended

        def judged(values: Any) -> np.ndarray:
            return torch.as_tensor(values).detach().cpu().numpy().reshape(self.num_envs)

        rewards = judged(self._reward(frames) if self._reward else step.rewards).astype(float) * going
        terminated = going & (judged(self._terminate(frames)).astype(bool) if self._terminate else False)
        self._frames, self._steps = to_bytes(frames), self._steps + 1
        self._start_again(self._ended)
        truncated = self._steps >= self._max_steps
        self._ended = terminated | truncated
        return self._frames.copy(), rewards, terminated, truncated, {}

    def render(self) -> Any:
        return tuple(self._frames.copy()) if self.render_mode else None


class WorldEnv(gym.Env):
    """One episode at a time. It takes the keywords of `WorldVectorEnv`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, model: WorldModel, starts: Any, **options: Any) -> None:
        self._batch = batch = WorldVectorEnv(model, starts, 1, **options)
        self.action_space, self.observation_space = batch.single_action_space, batch.single_observation_space
        self.render_mode = batch.render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self._batch.np_random = self.np_random
        return self._batch.reset()[0][0], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        self._batch._ended = np.zeros(1, bool)  # only the caller resets it
        frames, rewards, terminated, truncated, _ = self._batch.step(torch.as_tensor(action).reshape(1, -1))
        return frames[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), {}

    def render(self) -> Any:
        return self._batch.render()[0] if self.render_mode else None
