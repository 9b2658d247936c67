"""Real returns of the recipe `agent`, and of the README's three commands on Pendulum, beside random actions.

    PYTHONPATH=tests python -m bench.agent [TASK ...] [--seed N] [--set KEY=VALUE ...]

What is finished already is only scored.
"""

import argparse
import time
from pathlib import Path

from nanovwm.cli.main import main

# The environment, its steps in all and its steps in one episode. bench.dmc repeats each action 8 or 4 times.
TASKS = {
    "cartpole-swingup": ("bench.dmc:cartpole-swingup-v0", 12_500, 125),
    "cup-catch": ("bench.dmc:cup-catch-v0", 25_000, 250),
    "reacher-easy": ("bench.dmc:reacher-easy-v0", 25_000, 250),
}


def command(name, *words):
    assert main(name, [str(word) for word in words]) == 0


def run(task, out, seed, overrides):
    folder = out / f"{task}-seed{seed}"
    common = [f"train.out={folder}", f"train.seed={seed}", *overrides, "--resume"]
    began = time.perf_counter()
    if task == "pendulum":
        env, budget, episodes = "Pendulum-v1", 200, out / f"pendulum-episodes-seed{seed}"
        if not episodes.exists():
            command("collect", "--env", env, "--out", episodes, "--seed", seed)
        command("train", "--config", "world", f"data.path={episodes}", *common)
    else:
        env, steps, budget = TASKS[task]
        command("train", "--config", "agent", f"env.id={env}", f"env.steps={steps}", "data.stride=1", *common)
    print(f"{task} took {(time.perf_counter() - began) / 60:.1f} min")
    flags = ["--plan", "--env", env, "--task", "reward", "--starts", 10, "--budget", budget]
    command("eval", "--model", folder, *flags, "--out", folder / "eval")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", nargs="*", help=f"of pendulum, {', '.join(TASKS)} (default: all)")
    parser.add_argument("--out", type=Path, default=Path("runs/bench/agent"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides for training")
    args = parser.parse_args()
    for task in args.tasks or ["pendulum", *TASKS]:
        run(task, args.out, args.seed, args.set)
