"""Train a Stable-Baselines3 policy inside a world model: `WorldVectorEnv` behind SB3's own vector interface.

That interface differs from Gymnasium's. An episode that ends starts again in the same step, its last frame goes into
its info, and there is one `done` flag, which the info tells apart from a time limit.

Shapes: B environments.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from ...messages import InputError, import_extra, note
from ..model import WorldModel
from .env import WorldVectorEnv, indexed

if TYPE_CHECKING:
    from stable_baselines3.common import vec_env
else:
    vec_env = import_extra("stable_baselines3.common.vec_env", "stable-baselines3", "SB3VecEnv")

MIN_CNN_SIZE = 36  # the smallest frame that fits through the convolutions of SB3's CnnPolicy
Indices = int | Iterable[int] | None


class SB3VecEnv(vec_env.VecEnv):
    """`num_envs` episodes in one batch of the model. It takes the arguments of `WorldVectorEnv`."""

    def __init__(self, model: WorldModel, starts: Any, num_envs: int = 1, **options: Any) -> None:
        self._batch = WorldVectorEnv(model, starts, num_envs, **options)
        action_space = self._batch.single_action_space
        if np.any(getattr(action_space, "start", 0)):
            raise InputError("Stable-Baselines3 counts discrete actions from 0, so bounds must begin at 0")
        side = min(model.frame_size)
        if options.get("observation_size") is None and side < MIN_CNN_SIZE:
            note(f"Frames are {side} px. For CnnPolicy, give observation_size={MIN_CNN_SIZE} or more.")
        super().__init__(self._batch.num_envs, self._batch.single_observation_space, action_space)

    def reset(self) -> Any:
        observations, _ = self._batch.reset(seed=self._seeds)
        for index, options in enumerate(self._options):  # from `set_options`
            if options:
                mask = np.arange(self.num_envs) == index
                observations, _ = self._batch.reset(options=options | {"reset_mask": mask})
        self._reset_seeds()
        self._reset_options()
        return observations

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        rewards, terminated = self._batch.advance(self._actions)
        observations = self._batch.observations
        done = terminated | self._batch.out_of_time  # [B]

        # At a time limit the learner bootstraps from the value of the last frame. At a true ending it must not.
        timed_out = done & ~terminated
        infos = [{"TimeLimit.truncated": flag} for flag in timed_out.tolist()]
        for index in np.flatnonzero(done):
            infos[index]["terminal_observation"] = indexed(observations, index)
        if done.any():
            observations, _ = self._batch.reset(options={"reset_mask": done})
        return observations, rewards.astype(np.float32), done, infos

    def get_images(self) -> list[np.ndarray]:
        return list(self._batch.pixels)

    def close(self) -> None:
        self._batch.close()

    def get_attr(self, attr_name: str, indices: Indices = None) -> list[Any]:
        """The episodes share one `WorldVectorEnv`, so each has its attributes."""
        value = getattr(self._batch, attr_name)
        return [value for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Indices = None) -> None:
        raise InputError(f"can't set {attr_name}: the episodes are rows of one batch, not environments of their own")

    def env_method(self, method_name: str, *args: Any, indices: Indices = None, **kwargs: Any) -> list[Any]:
        raise InputError(f"can't call {method_name}: the episodes are rows of one batch, not environments of their own")

    def env_is_wrapped(self, wrapper_class: type, indices: Indices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]
