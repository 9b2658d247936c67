"""From stable-worldmodel's TwoRoom and PushT to a controller: collect, train `world`, and plan to goal pictures.

A stage whose folder is there is skipped. To score one protocol on a model of your own:

    PYTHONPATH=tests python -m bench.control tworoom-far --model runs/mine --starts 20 --seeds 1 2
"""

import argparse
import json
import shutil
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.poses import print_errors
from nanovwm import WorldModel, collect, train
from nanovwm.data.environments import with_kwargs
from nanovwm.devices import checked_device
from nanovwm.formats.weights import write_json
from nanovwm.world.cli.plan import print_goals
from nanovwm.world.control.controller import score_goals, write_animation
from nanovwm.world.control.goals import Goals
from nanovwm.world.control.plan import WIDE_SEARCH
from nanovwm.world.control.search import Search
from nanovwm.world.control.trials import Planner

RECIPE = {"data.stride": 5, "frame_size": 32, "loss.reward": 0}  # their rewards are for a goal that no frame shows
WALL = 112  # its x, in TwoRoom's pixels


class NoisyExpert:
    """TwoRoom: a unit step at the door, then at the target, plus noise of deviation 2. 5% of the actions repeat."""

    target = None
    action = None

    def __call__(self, observation):
        agent, target, door = np.asarray(observation)[:6].reshape(3, 2)
        is_same_episode = np.array_equal(target, self.target)
        self.target = target.copy()
        if np.random.random() < 0.05 and is_same_episode:
            return self.action
        direction = (door if across_the_wall(agent, target) else target) - agent
        direction = direction / max(np.linalg.norm(direction), 1e-6)
        self.action = np.clip(direction + np.random.normal(0, 2, 2), -1, 1)
        return self.action


def across_the_wall(observation, goal):
    return bool((observation[0] < WALL) != (goal[0] < WALL))


def within_16_px(observation, goal):
    return np.linalg.norm(np.asarray(observation[:2]) - np.asarray(goal[:2])) < 16


def wander(observation):
    """PushT: a random walk with momentum, kept within 130 px of the block.

    It holds no state, so an episode follows from its seed. The pusher's velocity stands for the last move.
    """
    pusher, block = observation["state"][:4].reshape(2, 2)
    last_move = observation["state"][5:7] / 5.5  # in px: the velocity after a step is about 3.7 times its 1.5·move
    move = 0.8 * last_move + 0.6 * np.random.normal(0, 30, 2)
    aim = np.clip(pusher + move, np.maximum(block - 130, 20), np.minimum(block + 130, 492))
    return 1.5 * np.clip((aim - pusher) / 100, -0.6, 0.6)


def within_20_px_and_20_degrees(observation, goal):
    error = observation["state"] - goal["state"]
    return np.linalg.norm(error[:4]) < 20 and turn(error[4]) < np.radians(20)


def block_must_move(observation, goal):
    """Return whether no position of the pusher would make up for the block's error."""
    error = observation["state"] - goal["state"]
    return np.linalg.norm(error[2:4]) >= 20 or turn(error[4]) >= np.radians(20)


def replay(observation):
    return observation.replayed_action


def turn(angle):
    return abs((angle + np.pi) % (2 * np.pi) - np.pi)


class World(NamedTuple):
    name: str
    env: str
    policy: object  # of the training data
    steps: int  # collected
    overrides: dict


TWOROOM = World("tworoom", "bench.swm:swm/TwoRoom-v1", None, 50_000, {**RECIPE, "minutes": 6})
PUSHT = World("pusht", "bench.swm:swm/PushT-v1", wander, 500_000, {**RECIPE, "minutes": 20})
REPLAYED = World("replayed", "bench.swm:swm/ReplayedPushT-v1", replay, 150_000, {**RECIPE, "minutes": 12})
PROTOCOLS = {  # the world, the goals and the budget
    "tworoom-near": (TWOROOM, Goals(25, NoisyExpert(), within_16_px, latest_start=75), 50),
    "tworoom-far": (
        TWOROOM,
        Goals(100, NoisyExpert(), within_16_px, keep=across_the_wall, latest_start=0, or_last=True),
        150,
    ),
    "pusht": (PUSHT, Goals(25, wander, within_20_px_and_20_degrees, keep=block_must_move), 50),
    "pusht-human": (REPLAYED, Goals(25, replay, within_20_px_and_20_degrees, latest_start=200), 50),
}


def environment(world, demonstrations, held_out):
    options = {"file": str(demonstrations), "held_out": held_out} if world is REPLAYED else {}
    return with_kwargs(world.env, options)


def collected(folder, env, policy, steps, seed):
    """Return `folder`, which gets that name only when it is complete."""
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        collect(env.id, partial, None, policy, 32, seed, steps=steps, env_kwargs=env.kwargs).rename(folder)
    return folder


def trained(world, args, overrides):
    """Return the run folder of `world`, which gets that name only when it is complete."""
    run = args.out / world.name
    if run.exists():
        return run
    env = environment(world, args.demonstrations, held_out=False)
    episodes = collected(args.out / f"{world.name}-episodes", env, world.policy, world.steps, seed=0)
    began = time.perf_counter()
    partial = run.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    train("world", {"data.path": str(episodes), "train.out": str(partial), **world.overrides, **overrides})
    print(f"Trained {run} in {(time.perf_counter() - began) / 60:.1f} min")
    return partial.rename(run)


def measure(name, folder, planner, seed, args):
    world, goals, budget = PROTOCOLS[name]
    starts, out = args.starts, args.out
    env = environment(world, args.demonstrations, held_out=True)
    model = WorldModel.from_pretrained(folder, checked_device(None))
    planner = planner._replace(search=replace(planner.search, frames=min(planner.search.frames, model.horizon)))
    began = time.perf_counter()
    result = score_goals(model, env, goals, planner, starts, budget, seed)
    report = {"model": str(folder), "seed": seed, "search": planner.settings(), **result.report}
    print(f"\n{name}, seed {seed}, in {time.perf_counter() - began:.0f} s")
    print_goals(result, starts)

    if world is not TWOROOM:
        unseen = collected(out / f"{world.name}-unseen", env, world.policy, 10_000, seed=1)
        print_errors(model, out / f"{world.name}-episodes", unseen, out / f"{name}-lasting.png")
    out.mkdir(parents=True, exist_ok=True)
    write_json(out / f"{name}-seed{seed}.json", report)
    write_animation(out / f"{name}-seed{seed}.gif", result)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("protocols", nargs="*", help=f"of {', '.join(PROTOCOLS)} (default: all)")
    parser.add_argument("--model", type=Path, help="score this one, and neither collect nor train")
    parser.add_argument("--demonstrations", type=Path, help="for pusht-human: an .npz of action, state, episode_ends")
    parser.add_argument("--out", type=Path, default=Path("runs/bench/control"))
    parser.add_argument("--starts", type=int, default=50)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0], help="each gives other starts")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=JSON", help="overrides for training")
    wide = Planner(replace(Planner().search, **WIDE_SEARCH))
    for key, default in wide.settings().items():
        parser.add_argument(
            f"--{key.replace('_', '-')}", type=float if key == "beta" else type(default), default=default
        )
    args = parser.parse_args()
    names = args.protocols or [name for name in PROTOCOLS if args.demonstrations or name != "pusht-human"]
    if "pusht-human" in names and not args.demonstrations:
        parser.error("pusht-human needs --demonstrations")
    if not set(names) <= PROTOCOLS.keys():
        parser.error(f"the protocols are {', '.join(PROTOCOLS)}")
    if args.model and len({PROTOCOLS[name][0].name for name in names}) > 1:
        parser.error("--model is of one environment, so name its protocols")

    search = Search(args.frames, args.plans, args.rounds, args.elites, args.method, args.beta)
    planner = Planner(search, args.temperature, args.top_k, args.history)
    overrides = {key: json.loads(value) for key, value in (pair.split("=", 1) for pair in args.set)}
    for name in names:
        folder = args.model or trained(PROTOCOLS[name][0], args, overrides)
        for seed in args.seeds:
            measure(name, folder, planner, seed, args)


if __name__ == "__main__":
    main()
