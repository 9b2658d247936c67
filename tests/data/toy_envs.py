"""A dot on a line, as a Gymnasium environment with any action space, any observation, and faults to order."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np


class Dot(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    observation_space = gym.spaces.Box(-99, 99, (2,))

    def __init__(self, render_mode="rgb_array", space=None, observe=None, fault=None):
        self.render_mode = render_mode
        self.action_space = gym.spaces.Box(-1, 1, (1,)) if space is None else space
        self.observe = observe or (lambda env: np.array([env.x, env.time], np.float32))
        self.fault = fault
        self.canvas = np.zeros((16, 16, 3), np.uint8)
        self.seeds, self.taken = [], []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.x, self.time, self.length = self.np_random.uniform(4, 12), 0, self.np_random.integers(3, 9)
        return self.observe(self), {}

    def step(self, action):
        assert self.action_space.contains(action)
        if self.fault and len(self.seeds) == 3 and self.time == 1:
            self.fault()
        self.taken.append(action)
        self.x, self.time = (self.x + 3 * float(np.sum(action))) % 16, self.time + 1
        return self.observe(self), self.x, self.time == self.length, False, {}

    def render(self):
        self.canvas[:] = 0  # the same array every time
        self.canvas[:, int(self.x)] = 255
        return self.canvas


def noisy(observation):
    return np.random.uniform(-2, 2, 1)


def fail():
    raise RuntimeError("the simulator blew up")


def hang():
    Path(f"hung-{os.getpid()}").touch()
    time.sleep(600)


for name, fault in {"Dot": None, "Raises": fail, "Dies": lambda: os._exit(7), "Hangs": hang}.items():
    gym.register(f"{name}-v0", Dot, disable_env_checker=True, kwargs={"fault": fault})
gym.register("Blind-v0", lambda: Dot(None), disable_env_checker=True)


def two_cameras(env):
    front = env.render().copy()
    return {"front": front, "pixels": {"Wrist": 255 - front}, "arm": np.array([env.x], np.float32)}


gym.register("Cameras-v0", Dot, disable_env_checker=True, kwargs={"observe": two_cameras})


def scrambled(env):
    """Its dicts are in another order than its space's, and in yet another after a reset."""
    parts = {"speed": np.float32([50 + env.time]), "at": np.float32([env.x, -1]), "joints": np.float32([[7, 8]])}
    return parts if env.time else dict(reversed(parts.items()))


class Scrambled(Dot):
    observation_space = gym.spaces.Dict(
        {name: gym.spaces.Box(-99, 99, shape) for name, shape in (("at", (2,)), ("joints", (1, 2)), ("speed", (1,)))}
    )

    def __init__(self, **options):
        super().__init__(observe=scrambled, **options)


class Options(Dot):
    """It shows its arguments as its state."""

    def __init__(self, render_mode=None, mass=1.0, sizes=(0, 0), sticky=True, name=""):
        state = np.float32([mass, *sizes, sticky, len(name)])
        super().__init__(render_mode, gym.spaces.Box(-1, 1, (2,)), observe=lambda _: state)


gym.register("Options-v0", Options, disable_env_checker=True)
