"""A policy trained only inside a model of a MiniGrid room with lava, and six policies judged in both worlds.

    PYTHONPATH=tests python -m bench.policies [STAGE ...] [--out FOLDER] [--episodes FOLDER] [--model MODEL]

With no stage named, all run. The first four are skipped if their output exists.

    collect    50,000 steps of the default random exploration
    train      the `world` recipe
    imagine    PPO inside the model, which takes no further real step
    baseline   the same PPO on 50,000 real steps
    score      real returns from 50 unseen seeds, beside random actions' and a shortest path's
    judge      Pearson's r and MMRV between six policies' returns in the model and in the room

The room is in lava.py. Policies are scored as they were trained, by sampling their actions.
"""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.logger import configure
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor
from torch import nn

from nanovwm import RealEnv, SB3VecEnv, WorldModel, collect, compare_policies, read_episodes, train
from nanovwm.data.environments import EVALUATION_SEEDS
from nanovwm.data.frame_arrays import resize
from nanovwm.formats.pictures import as_floats
from nanovwm.world.control.policies import describe, real_trials

ENV = "bench.lava:LavaGap-v0"
REAL_STEPS = 50_000
STARTS = 50
FIRST_START = 1000  # the seeds before this one were looked at while the recipe was tuned
SIZE = 32  # of the policy's observations, whatever the model's
TIME_LIMIT = 144  # the room's own
IMAGINED_LIMIT = 64  # steps of an episode inside the model, and of one that is judged
NUM_ENVS = 64
PPO_SETTINGS = {
    "n_steps": 16,
    "batch_size": 256,
    "n_epochs": 3,
    "gamma": 0.95,
    "gae_lambda": 0.8,
    "learning_rate": LinearSchedule(1.5e-3, 0, 1),
    "ent_coef": 0.06,  # with 0.02, some seeds never find the gap in two of the layouts
    "device": "cpu",
}


class Features(BaseFeaturesExtractor):
    """A much smaller network than SB3's NatureCNN. It sees how a frame differs from the `mean` first frame."""

    def __init__(self, observation_space, mean):
        super().__init__(observation_space, features_dim=128)
        self.register_buffer("mean", mean)
        self.layers = nn.Sequential(
            nn.Conv2d(3, 16, kernel_size=4, stride=4),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * (SIZE // 4) ** 2, 128),
            nn.LayerNorm(128),
            nn.ReLU(),
        )

    def forward(self, frames):
        return self.layers(4 * (frames - self.mean))


def learn(envs, steps, args, file):
    """Run PPO for at most `steps`, and save it. Its learning curve goes into a folder of the same name."""
    first_frames = np.stack([episode.frames[0] for episode in itertools.islice(read_episodes(args.episodes), 50)])
    mean = as_floats(resize(first_frames, SIZE, SIZE)).mean(dim=0)
    network = {"features_extractor_class": Features, "features_extractor_kwargs": {"mean": mean}, "net_arch": []}
    ppo = PPO("CnnPolicy", VecMonitor(envs), policy_kwargs=network, seed=args.seed, **PPO_SETTINGS)
    ppo.set_logger(configure(str(file.with_suffix("")) + "-log", ["csv"]))
    began = time.process_time()
    ppo.learn(steps - steps % (NUM_ENVS * ppo.n_steps))  # PPO itself would round up
    ppo.save(file)
    last = np.mean([episode["r"] for episode in ppo.ep_info_buffer])
    seconds = time.process_time() - began
    print(f"{file}: {ppo.num_timesteps:,} steps in {seconds:.0f} CPU-seconds; its last episodes returned {last:.3f}")


def run_collect(args):
    if not args.episodes.exists():
        partial = args.episodes.with_name(args.episodes.name + f"-{time.time_ns()}")  # never taken for finished
        collect(ENV, partial, seed=0, steps=REAL_STEPS, workers=1).rename(args.episodes)


def run_train(args):
    is_finished = (args.model / "model").is_dir() or (args.model / "nanovwm.json").exists()  # a run, or a model
    if not is_finished:
        train("world", {"data.path": str(args.episodes), "train.out": str(args.model)}, resume=args.model.exists())


def run_imagine(args):
    file = args.out / "imagined.zip"
    if not file.exists():
        model = WorldModel.from_pretrained(args.model)
        options = {"max_steps": IMAGINED_LIMIT, "observation_size": SIZE, "temperature": args.temperature}
        learn(SB3VecEnv(model, args.episodes, NUM_ENVS, **options), args.steps, args, file)


def run_baseline(args):
    file = args.out / "real.zip"
    if not file.exists():
        model = WorldModel.from_pretrained(args.model)  # only for its spaces
        learn(DummyVecEnv([lambda: RealEnv(ENV, model, observation_size=SIZE)] * NUM_ENVS), REAL_STEPS, args, file)


def saved(file):
    ppo = PPO.load(file, device="cpu")
    return lambda frames: ppo.predict(frames)[0]


def at_random(frames):
    return np.random.randint(3, size=len(frames))


def with_mistakes(policy, rate):
    return lambda frames: np.where(np.random.random(len(frames)) < rate, at_random(frames), policy(frames))


def run_score(args):
    model = WorldModel.from_pretrained(args.model)
    real = RealEnv(ENV, model, observation_size=SIZE)
    budget = TIME_LIMIT * model.dataset.stride
    policies = {
        "Random actions": at_random,
        "A shortest path": lambda _: [real.unwrapped.best_action()],
        "PPO inside the model": saved(args.out / "imagined.zip"),
    }
    if (args.out / "real.zip").exists():
        policies[f"PPO on {REAL_STEPS:,} real steps"] = saved(args.out / "real.zip")
    returns = {}
    for name, policy in policies.items():
        trials = real_trials(real, policy, EVALUATION_SEEDS[FIRST_START : FIRST_START + STARTS], budget)
        returns[name] = np.array([sum(trial.rewards) for trial in trials])

    floor = returns["Random actions"].mean()
    ceiling = returns["A shortest path"].mean()
    print("\n| Policy | Real return (95% interval) | Of the way from random to best (target 80%) |\n|---|---|---|")
    for name, values in returns.items():
        print(f"| {name} | {describe(values)} | {(values.mean() - floor) / (ceiling - floor):.0%} |")


def run_judge(args):
    imagined = saved(args.out / "imagined.zip")
    baseline = saved(args.out / "real.zip")
    policies = {
        "PPO inside the model": imagined,
        "The same, 30% random": with_mistakes(imagined, 0.3),
        "The same, 70% random": with_mistakes(imagined, 0.7),
        "PPO on real steps": baseline,
        "The same, 50% random": with_mistakes(baseline, 0.5),
        "Random actions": at_random,
    }
    model = WorldModel.from_pretrained(args.model)
    options = {"max_steps": IMAGINED_LIMIT, "observation_size": SIZE, "temperature": args.temperature}
    print(f"\n{compare_policies(model, ENV, policies, starts=STARTS, seed=FIRST_START, **options)}\n(target: r of 0.9)")


STAGES = {
    "collect": run_collect,
    "train": run_train,
    "imagine": run_imagine,
    "baseline": run_baseline,
    "score": run_score,
    "judge": run_judge,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE")
    parser.add_argument("--out", type=Path, default=Path("runs/bench-policies"))
    parser.add_argument("--episodes", type=Path, help="default: OUT/episodes")
    parser.add_argument("--model", type=Path, help="default: OUT/world")
    parser.add_argument("--steps", type=int, default=200_000, help="of PPO inside the model")
    parser.add_argument("--temperature", type=float, default=1.0, help="of the model")
    parser.add_argument("--seed", type=int, default=0, help="of PPO, and of the actions that are sampled")
    args = parser.parse_args()
    if not set(args.stages) <= STAGES.keys():
        parser.error(f"the stages are {', '.join(STAGES)}")
    args.episodes = args.episodes or args.out / "episodes"
    args.model = args.model or args.out / "world"
    args.out.mkdir(parents=True, exist_ok=True)
    for name in args.stages or STAGES:
        np.random.seed(args.seed)
        torch.manual_seed(args.seed)
        STAGES[name](args)


if __name__ == "__main__":
    main()
