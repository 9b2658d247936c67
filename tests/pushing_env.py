"""The pushing world as a Gymnasium environment, `pushing_env:Pushing-v0`, and some faulty kinds of it."""

import gymnasium as gym
import numpy as np

from nanovwm.data import pushing

COLOURS = np.stack([pushing.TABLE, pushing.PUSHERS[0], pushing.BLOCKS[0]])


class Pushing(gym.Env):
    """Observes the pusher's and the block's positions, always in the same array."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 6}  # noqa: RUF012

    def __init__(self, render_mode=None, ends_at=None, breaks_at=None, is_seeded=True, actions=2):
        self.render_mode = render_mode
        self.observation_space = gym.spaces.Box(0, 1, (4,), np.float64)
        self.action_space = gym.spaces.Box(-1, 1, (actions,))
        self.ends_at, self.breaks_at, self.is_seeded = ends_at, breaks_at, is_seeded
        self.positions = np.zeros(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.is_seeded else None)
        self.positions[:] = self.np_random.uniform([0.11, 0.2, 0.35, 0.25], [0.115, 0.8, 0.4, 0.75])
        self.steps = 0
        return self.positions, {}

    def step(self, action):
        if self.steps == self.breaks_at:
            raise RuntimeError("the episode is over")
        self.steps += 1
        self.positions[:] = np.ravel(pushing.move(*self.positions.reshape(2, 1, 2), action[None]))
        return self.positions, float(pushing.reward(self.positions[2:])), self.steps == self.ends_at, False, {}

    def render(self):
        return pushing.render(*self.positions.reshape(2, 1, 2), COLOURS, 32)[0]


def pusher_is_near(observation, goal):
    return np.linalg.norm(observation[:2] - goal[:2]) < 0.08


def go_down(observation):
    return [0, 1]


KINDS = {
    "Pushing": {},
    "Ending": {"ends_at": 3},
    "Closing": {"breaks_at": 3},
    "Unseeded": {"is_seeded": False},
    "ThreeActions": {"actions": 3},
}
for name, options in KINDS.items():
    gym.register(f"{name}-v0", Pushing, kwargs=options, disable_env_checker=True)
    gym.register(f"Timed{name}-v0", Pushing, kwargs=options, disable_env_checker=True, max_episode_steps=2)
