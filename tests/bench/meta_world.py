"""Meta-World from pixels, as in iVideoGPT's demonstrations: `bench.meta_world:TASK-v0`.

One step is two of the simulator's, and an episode has 100. The reward is their sum, plus 10 while the task is solved.
Without a display it needs OSMesa (Debian's libosmesa6).
"""

import os

import gymnasium as gym
import numpy as np

os.environ.setdefault("MUJOCO_GL", "osmesa")
import mujoco
from metaworld.env_dict import ALL_V3_ENVIRONMENTS

SIZE = 64
ACTION_REPEAT = 2
SUCCESS_BONUS = 10
TASKS = ("button-press-topdown-wall", "coffee-push", "door-lock", "hammer", "handle-pull-side", "plate-slide")


class MetaWorld(gym.Env):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 40}  # noqa: RUF012
    observation_space = gym.spaces.Box(0, 255, (SIZE, SIZE, 3), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (4,))

    def __init__(self, task, render_mode=None):
        self.render_mode = render_mode
        self.task = ALL_V3_ENVIRONMENTS[f"{task}-v3"]()
        # Each reset places the objects anew, in place of one of Meta-World's 50 fixed tasks.
        self.task._set_task_called = self.task.seeded_rand_vec = True
        self.task._freeze_rand_vec = False
        self.renderer = mujoco.Renderer(self.task.model, SIZE, SIZE)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.task.seed(seed)
        self.task.reset()
        return self.render(), {}

    def step(self, action):
        steps = [self.task.step(action) for _ in range(ACTION_REPEAT)]
        success = any(info["success"] for *_, info in steps)
        reward = sum(step[1] for step in steps) + SUCCESS_BONUS * success
        return self.render(), reward, False, False, {"success": success}

    def render(self):
        self.renderer.update_scene(self.task.data, "corner")
        return self.renderer.render()[::-1].copy()  # that camera is upside down

    def close(self):
        self.renderer.close()


for name in TASKS:
    gym.register(f"{name}-v0", MetaWorld, max_episode_steps=100, kwargs={"task": name})
