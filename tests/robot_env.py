"""A point robot with two wide cameras and a state, as `robot_env:Robot-v0`, and tiny runs on its episodes."""

import gymnasium as gym
import numpy as np

HEIGHT, WIDTH = 16, 24
CAMERAS = ["front", "wrist"]
TINY = {
    "data": {"camera": CAMERAS, "clip_frames": 5, "stride": 1, "val_examples": 2, "holdout": 0.3, "start_every": 2},
    "train": {"steps": 2, "batch_size": 2, "warmup_steps": 2, "log_every": 1, "device": "cpu"},
    "train.precision": "fp32",  # the default depends on the processor
    "model": {"states": True, "llama": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}},
    "tokenizer.model.vq": {"block_out_channels": [8, 8], "stem_stride": 4, "fsq_levels": [3, 3]},
    "tokenizer.train": {"batch_size": 2, "steps": 2},
    "goal": {"model.hidden_size": 8, "train": {"batch_size": 2, "steps": 2}},
    "policy": {"model": {"hidden_size": 8, "horizon": 3}, "train": {"steps": 2, "batch_size": 2}},
}


class Robot(gym.Env):
    """Its state is x in thousands, y in thousandths, and a constant, so that units matter."""

    action_space = gym.spaces.Box(-1, 1, (2,))
    image = gym.spaces.Box(0, 255, (HEIGHT, WIDTH, 3), np.uint8)
    observation_space = gym.spaces.Dict(front=image, wrist=image, state=gym.spaces.Box(-np.inf, np.inf, (3,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.uniform(0.3, 0.7, 2)
        return self.observe(), {}

    def step(self, action):
        self.position = np.clip(self.position + 0.05 * action, 0, 0.99)
        return self.observe(), float(self.position[0]), False, False, {}

    def observe(self):
        x, y = self.position
        front = np.zeros((HEIGHT, WIDTH, 3), np.uint8)
        front[int(y * HEIGHT), int(x * WIDTH)] = 255
        wrist = np.full((HEIGHT, WIDTH, 3), [255 * x, 255 * y, 99], np.uint8)
        return {"front": front, "wrist": wrist, "state": np.float32([1000 * x, y / 1000, 7])}


gym.register("Robot-v0", Robot, max_episode_steps=12)
