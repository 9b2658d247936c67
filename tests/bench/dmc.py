"""DeepMind Control from pixels, as `bench.dmc:cartpole-swingup-v0`, `cup-catch-v0` and `reacher-easy-v0`.

One step here is `repeat` of the simulator's, with their rewards summed, so an episode has 1,000 / `repeat` steps.
Without a display it needs OSMesa (Debian's libosmesa6).
"""

import os

import gymnasium as gym
import numpy as np

os.environ.setdefault("MUJOCO_GL", "osmesa")
os.environ.setdefault("DISABLE_RENDER_THREAD_OFFLOADING", "1")
from dm_control import suite

SIZE = 64
TASKS = {  # the domain, the task and the action repeat, as in PlaNet
    "cartpole-swingup": ("cartpole", "swingup", 8),
    "cup-catch": ("ball_in_cup", "catch", 4),
    "reacher-easy": ("reacher", "easy", 4),
}


class Control(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 25}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, 255, (SIZE, SIZE, 3), np.uint8)

    def __init__(self, domain, task, repeat, render_mode=None):
        self.render_mode = render_mode
        self.repeat = repeat
        self.env = suite.load(domain, task)
        self.action_space = gym.spaces.Box(-1, 1, self.env.action_spec().shape)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.env.task.random.seed(seed)
        self.env.reset()
        return self.render(), {}

    def step(self, action):
        steps = [self.env.step(action) for _ in range(self.repeat)]
        return self.render(), sum(step.reward for step in steps), False, steps[-1].last(), {}

    def render(self):
        return self.env.physics.render(SIZE, SIZE, camera_id=0).copy()

    def close(self):
        self.env.physics.free()


for name, (domain, task, repeat) in TASKS.items():
    gym.register(f"{name}-v0", Control, kwargs={"domain": domain, "task": task, "repeat": repeat})
