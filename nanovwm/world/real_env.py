"""`RealEnv`: a real environment with the observations and actions of a model's `WorldEnv`.

A policy that was trained inside the model runs here unchanged, and one that was trained here runs inside the model.

Shapes: k the model's stride, A the size of one of the environment's own actions.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from ..arguments import as_tensor
from ..data.environments import Actions, Environment
from ..data.frame_arrays import resize
from ..messages import InputError, import_extra
from .env import action_space, observation_space
from .model import WorldModel
from .units import checked_actions

if TYPE_CHECKING:
    import gymnasium as gym
else:
    gym = import_extra("gymnasium", "gymnasium", "a Gymnasium environment")


class RealEnv(gym.Wrapper, gym.utils.RecordConstructorArgs):
    """`env` is a Gymnasium environment or its ID. `bounds` and `observation_size` are as in `WorldEnv`.

    Observations are the frames that `collect` would store. One step takes the k joined actions of the model's stride,
    sums their rewards, and stops early if the episode does.
    """

    def __init__(
        self,
        env: Any,
        model: WorldModel,
        *,
        bounds: tuple[Any, Any] | None = None,
        observation_size: int | None = None,
    ) -> None:
        # Gymnasium remakes a wrapped environment from these.
        gym.utils.RecordConstructorArgs.__init__(
            self, model=model, bounds=bounds, observation_size=observation_size, _disable_deepcopy=True
        )
        observations = observation_space(model, observation_size)
        actions = action_space(model, bounds)
        self._environment = Environment(env, model.resolution)
        try:
            check_actions_fit(model, self._environment.actions, self._environment.name)
        except InputError:
            self._environment.close()
            raise

        gym.Wrapper.__init__(self, self._environment.env)
        self.observation_space = observations
        self.action_space = actions
        self._size = observations.shape[:2]
        self._stride = model.dataset.stride
        self._action_size = model.action_size
        self._choices = model.dataset.action_choices

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict]:
        step = self._environment.reset(seed, options)
        return self._observation(step.frame), step.info

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        joined = checked_actions(as_tensor(action, "action").reshape(-1), self._action_size, self._choices)
        assert joined is not None
        reward = 0.0
        for row in joined.reshape(self._stride, -1):  # [k, A]
            step = self._environment.step(row)
            reward += step.reward
            if step.terminated or step.truncated:
                break
        return self._observation(step.frame), reward, step.terminated, step.truncated, step.info

    def _observation(self, frame: np.ndarray) -> np.ndarray:
        """Resize from the model's size, as `WorldEnv` must, so that a policy sees no more detail here than there."""
        return resize(frame[None], *self._size)[0]


def check_actions_fit(model: WorldModel, actions: Actions, name: str) -> None:
    """Refuse an environment whose actions are not those that the model was trained on."""
    stride = model.dataset.stride
    choices = model.dataset.action_choices
    if choices:
        fits = choices <= actions.choices  # the data may never have held the last ones
        wanted = f"{choices} discrete actions"
    else:
        fits = not actions.choices
        wanted = f"continuous actions of size {model.action_size // stride}"
    if not fits or actions.size * stride != model.action_size:
        raise InputError(
            f"{name}'s actions are {actions.space!s:.200}, but this model takes {wanted}."
            " Give the environment that its episodes came from."
        )
