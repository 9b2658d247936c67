"""The peer of bench.agent: Stable-Baselines3's SAC on the same pixels, with its defaults and three stacked frames.

    PYTHONPATH=tests python -m bench.sac TASK MINUTES [--seed N]

It stops after so many minutes, or after as many steps as the agent may take.
"""

import argparse
import time

import gymnasium as gym
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack

from bench.agent import TASKS
from nanovwm.data.environments import EVALUATION_SEEDS


def run(task, minutes, seed):
    env_id, steps, *_ = TASKS[task]
    env = VecFrameStack(DummyVecEnv([lambda: Monitor(gym.make(env_id))]), 3)
    sac = SAC("CnnPolicy", env, buffer_size=steps, seed=seed, device="cpu")
    deadline = time.perf_counter() + 60 * minutes
    sac.learn(steps, callback=lambda *_: time.perf_counter() < deadline)
    env.seed(EVALUATION_SEEDS[0])
    mean, std = evaluate_policy(sac, env, n_eval_episodes=10)
    print(f"SAC on {task}: {mean:.0f} ± {std / 3:.0f}, after {sac.num_timesteps:,} of {steps:,} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=["cartpole-swingup", "cup-catch", "reacher-easy"])
    parser.add_argument("minutes", type=float)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    run(args.task, args.minutes, args.seed)
