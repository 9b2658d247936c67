"""stable-worldmodel's TwoRoom and PushT, as `bench.swm:swm/TwoRoom-v1` and `bench.swm:swm/PushT-v1`.

That package's `__init__` files import its data, training and policy code, which needs lancedb and torchvision. The
environments don't, so their packages are set up without running those files.
"""

import importlib.util
import os
import sys

import gymnasium as gym

os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
for package in ("", ".envs", ".envs.two_room", ".envs.pusht"):
    spec = importlib.util.find_spec("stable_worldmodel" + package)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)

importlib.import_module("stable_worldmodel.utils")  # its spaces use this without importing it

# TwoRoom's observations are tensors, which Gymnasium's checker warns about.
gym.register("swm/TwoRoom-v1", "stable_worldmodel.envs.two_room.env:TwoRoomEnv", disable_env_checker=True)
gym.register("swm/PushT-v1", "stable_worldmodel.envs.pusht.env:PushT", disable_env_checker=True)
