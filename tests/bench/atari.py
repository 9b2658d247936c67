"""Games as in the Atari 100k benchmark, with four frames a step and no sticky actions: `bench.atari:Pong100k-v0`."""

import ale_py
import gymnasium as gym

for game in ("Pong", "Boxing"):
    kwargs = {"game": game.lower(), "frameskip": 4, "repeat_action_probability": 0.0}
    gym.register(f"{game}100k-v0", ale_py.AtariEnv, kwargs=kwargs)
