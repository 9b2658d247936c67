"""stable-worldmodel's TwoRoom and PushT, as `bench.swm:swm/TwoRoom-v1` and `bench.swm:swm/PushT-v1`.

That package's `__init__` files import its data, training and policy code, which needs lancedb and torchvision. The
environments don't, so their packages are set up without running those files.
"""

import importlib.util
import os
import sys
from unittest import mock

import cv2
import gymnasium as gym
import numpy as np
import pygame

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
for package in ("", ".envs", ".envs.two_room", ".envs.pusht"):
    spec = importlib.util.find_spec("stable_worldmodel" + package)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)

importlib.import_module("stable_worldmodel.utils")  # its spaces use this without importing it
PushT = importlib.import_module("stable_worldmodel.envs.pusht.env").PushT


def bgra_pixels(canvas):
    width, height = canvas.get_size()
    return np.frombuffer(canvas.get_buffer(), np.uint8).reshape(height, width, 4).swapaxes(0, 1)


class QuickPushT(PushT):
    """The same frames. PushT spends most of a step copying a strided view of its canvas, which this avoids."""

    def render(self):
        with mock.patch.object(pygame.surfarray, "pixels3d", bgra_pixels):
            return cv2.cvtColor(super().render(), cv2.COLOR_BGRA2RGB)


class Observation(dict):
    replayed_action: np.ndarray  # privileged, and never stored in an episode


class ReplayedPushT(QuickPushT):
    """Each episode starts as one of Diffusion Policy's demonstrations, and its observations carry the next action.

    `file` has their `action`, `state` and `episode_ends`. Every tenth is `held_out`, and is replayed exactly. The
    others get noise on the pusher's targets, of a deviation that is drawn for each episode.
    """

    def __init__(self, file, held_out=False, render_mode="rgb_array"):
        super().__init__(render_mode=render_mode)
        with np.load(file) as stored:
            ends = stored["episode_ends"][:-1]
            pairs = zip(np.split(stored["state"], ends), np.split(stored["action"], ends), strict=True)
        self.demonstrations = [pair for number, pair in enumerate(pairs) if (number % 10 == 0) == held_out]
        self.most_noise = 0 if held_out else 30  # px

    def reset(self, seed=None, options=None):
        self.noise = np.random.default_rng(seed)
        states, self.targets = self.demonstrations[self.noise.integers(len(self.demonstrations))]
        self.deviation = self.most_noise * self.noise.random()
        self.time = 0
        observation, info = super().reset(seed=seed, options={"state": np.append(states[0], [0, 0])})
        return self.with_action(observation), info

    def step(self, action):
        observation, _, _, _, info = super().step(action)
        self.time += 1
        return self.with_action(observation), 0.0, False, self.time >= len(self.targets), info

    def with_action(self, observation):
        target = self.targets[min(self.time, len(self.targets) - 1)] + self.noise.normal(0, self.deviation, 2)
        observation = Observation(observation)
        observation.replayed_action = ((target - observation["state"][:2]) / 100).clip(-1, 1)
        return observation


# TwoRoom's observations are tensors, which Gymnasium's checker warns about.
gym.register("swm/TwoRoom-v1", "stable_worldmodel.envs.two_room.env:TwoRoomEnv", disable_env_checker=True)
gym.register("swm/PushT-v1", QuickPushT, disable_env_checker=True)
gym.register("swm/ReplayedPushT-v1", ReplayedPushT, disable_env_checker=True)
