"""Real returns of the recipe `agent`, and of the README's three commands on Pendulum, beside random actions.

    PYTHONPATH=tests python -m bench.agent [TASK ...] [--seed N] [--set KEY=VALUE ...]

What is finished already is only scored. Meta-World's demonstrations are read from $NANOVWM_EPISODES/metaworld.
"""

import argparse
import os
import time
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from nanovwm import WorldModel, collect, read_episodes
from nanovwm.cli.main import main
from nanovwm.data.environments import EVALUATION_SEEDS, Actions
from nanovwm.world.control.acting import Acting
from nanovwm.world.metrics.returns import rewards_in


class Task(NamedTuple):
    env: str
    steps: int
    episode_steps: int
    keys: tuple[str, ...] = ("data.stride=1",)  # these environments repeat their actions themselves


TASKS = {
    "mountain-car": Task("MountainCar-v0", 30_000, 200, keys=("env.rounds=3",)),
    "cartpole-swingup": Task("bench.dmc:cartpole-swingup-v0", 12_500, 125),
    "cup-catch": Task("bench.dmc:cup-catch-v0", 25_000, 250),
    "reacher-easy": Task("bench.dmc:reacher-easy-v0", 25_000, 250),
    "pong": Task("bench.atari:Pong100k-v0", 100_000, 5000),
    "boxing": Task("bench.atari:Boxing100k-v0", 100_000, 5000),
    "plate-slide": Task("bench.meta_world:plate-slide-v0", 5000, 100, keys=("data.stride=1", "env.rounds=5")),
}


def command(name, *words):
    assert main(name, [str(word) for word in words]) == 0


def successes(model, env_id, demonstrations, episodes=20):
    """Print how many episodes have a successful step, as Meta-World counts them."""
    env = gym.make(env_id)
    seeds = EVALUATION_SEEDS[:episodes]
    solved = {"policy": 0, "random": 0, "replayed": 0}
    for seed in seeds:
        frame, _ = env.reset(seed=seed)
        state = model.start(frame[None, None])
        info, is_over = {"success": False}, False
        while not is_over and not info["success"]:
            action = state.act()[0]
            frame, _, _, is_over, info = env.step(action[0].numpy())
            state.observe(frame[None], action)
        solved["policy"] += info["success"]

    env.unwrapped.render = lambda: None  # the others don't look, and frames are slow
    for seed, shown in zip(seeds, cycle(read_episodes(demonstrations))):
        random_actions = islice(Actions(env.action_space).explore(np.random.default_rng(seed)), 100)
        for name, actions in (("random", random_actions), ("replayed", shown.actions)):
            env.reset(seed=seed)
            solved[name] += any(env.step(action)[-1]["success"] for action in actions)
    env.close()
    print(f"successes in {episodes} episodes: {solved}")


def scores(folder, task, games=10):
    """Print the scores of whole games. The policy samples, as a greedy one would play the same game every time."""
    for name, policy in (("policy", Acting(WorldModel.from_pretrained(folder))), ("random", None)):
        played = folder / "eval" / name
        if not played.exists():
            collect(task.env, played, games, policy, seed=EVALUATION_SEEDS[0], max_steps=27_000, workers=1)
        totals = [float(rewards.sum()) for rewards in rewards_in(played)]
        print(f"{name}: {np.mean(totals):.1f}, the mean of {totals}")


def run(name, out, seed, overrides):
    folder = out / f"{name}-seed{seed}"
    common = [f"train.out={folder}", f"train.seed={seed}", *overrides, "--resume"]
    task = TASKS.get(name, Task("Pendulum-v1", 0, 200))
    is_meta_world = task.env.startswith("bench.meta_world")
    began = time.perf_counter()
    if name == "pendulum":
        episodes = out / f"pendulum-episodes-seed{seed}"
        if not episodes.exists():
            command("collect", "--env", task.env, "--out", episodes, "--seed", seed)
        command("train", "--config", "world", f"data.path={episodes}", *common)
    else:
        keys = [f"env.id={task.env}", f"env.steps={task.steps}", *task.keys]
        if is_meta_world:
            keys.append(f"env.demonstrations={os.environ['NANOVWM_EPISODES']}/metaworld/{name}")
        command("train", "--config", "agent", *keys, *common)
    print(f"{name} took {(time.perf_counter() - began) / 60:.1f} min")

    if is_meta_world:
        successes(WorldModel.from_pretrained(folder), task.env, folder / "episodes/demonstrations")
    elif task.env.startswith("bench.atari"):
        scores(folder, task)
    else:
        flags = ["--plan", "--env", task.env, "--task", "reward", "--starts", 10, "--seed", seed + 1]
        command("eval", "--model", folder, *flags, "--budget", task.episode_steps, "--out", folder / "eval")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", help=f"of pendulum, {', '.join(TASKS)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("runs/bench/agent"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for training")
    args = parser.parse_args()
    for name in args.tasks or ["pendulum", *TASKS]:
        run(name, args.out, args.seed, args.set)
