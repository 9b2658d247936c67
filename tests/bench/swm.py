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


def bgra_pixels(canvas):
    width, height = canvas.get_size()
    return np.frombuffer(canvas.get_buffer(), np.uint8).reshape(height, width, 4).swapaxes(0, 1)


def pusht(**options):
    """PushT, with the same frames. It spends most of a step copying a strided view of its canvas, which this avoids."""
    from stable_worldmodel.envs.pusht.env import PushT

    class QuickPushT(PushT):
        def render(self):
            with mock.patch.object(pygame.surfarray, "pixels3d", bgra_pixels):
                return cv2.cvtColor(super().render(), cv2.COLOR_BGRA2RGB)

    return QuickPushT(**options)


# TwoRoom's observations are tensors, which Gymnasium's checker warns about.
gym.register("swm/TwoRoom-v1", "stable_worldmodel.envs.two_room.env:TwoRoomEnv", disable_env_checker=True)
gym.register("swm/PushT-v1", pusht, disable_env_checker=True)
