"""`RealEnv`: a real environment with the observations and actions of a model's `WorldEnv`.

A policy that was trained inside the model runs here unchanged, and one that was trained here runs inside the model.

Shapes: k the model's stride, A the size of one of the environment's own actions.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...arguments import as_tensor
from ...data.environments import Step, with_kwargs
from ...data.frame_arrays import Size
from ...messages import import_extra
from ..checks import checked_actions
from ..model import WorldModel
from .env import action_space, observation_space, observed_pixels, pixel_space
from .real_world import open_environment, robot_states

if TYPE_CHECKING:
    import gymnasium as gym
else:
    gym = import_extra("gymnasium", "gymnasium", "a Gymnasium environment")


class RealEnv(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """`env` is a Gymnasium environment or its ID with any `env_kwargs`. The other options are as in `WorldEnv`.

    Observations are the frames, and any states, as `WorldEnv` gives them. One step takes the k joined actions of the
    model's stride, sums their rewards, and stops early if the episode does.
    """

    def __init__(
        self,
        env: Any,
        model: WorldModel,
        *,
        bounds: tuple[Any, Any] | None = None,
        observation_size: Size | None = None,
        env_kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        # Gymnasium remakes a wrapped environment from these.
        gym.utils.RecordConstructorArgs.__init__(
            self, model=model, bounds=bounds, observation_size=observation_size, _disable_deepcopy=True
        )
        observations = observation_space(model, observation_size)
        actions = action_space(model, bounds)
        self.environment = open_environment(model, with_kwargs(env, env_kwargs), bounds)

        gym.Wrapper.__init__(self, self.environment.env)
        self.observation_space = observations
        self.action_space = actions
        self._model = model
        self._size = pixel_space(model, observation_size).shape[:2]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        step = self.environment.reset(seed, options)
        return self.observation_of(step), step.info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        reward = 0.0
        for row in self.rows_of(action):
            step = self.environment.step(row)
            reward += step.reward
            if step.terminated or step.truncated:
                break
        return self.observation_of(step), reward, step.terminated, step.truncated, step.info

    def rows_of(self, action: Any) -> np.ndarray:
        """Return the environment's own actions [k, A] that one of the model's joins."""
        joined = checked_actions(as_tensor(action, "action").reshape(-1), self._model.actions)
        assert joined is not None
        return joined.reshape(self._model.dataset.stride, -1).detach().cpu().numpy()

    def observation_of(self, step: Step) -> Any:
        """Resize from the model's size, as `WorldEnv` must, so that a policy sees no more detail here than there."""
        pixels = observed_pixels(self._model, step.frame[None], self._size)[0]
        states = robot_states(self._model, [step])
        return pixels if states is None else {"pixels": pixels, "state": states[0]}
