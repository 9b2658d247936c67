"""The recipe `world`'s one-pass model: its speed, whether it keeps Pong's ball, and its samples of random worlds.

PYTHONPATH=tests python -m bench.one_pass [speed] [pong] [random] [--out FOLDER]
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch

from bench.timing import header, race, row
from nanovwm import WorldModel, collect, read_episodes, train, write_episode

ROWS = 256
COURT = (slice(12, 58), slice(11, 53))  # of a 64 px frame: below the scores, and between the paddles


def trained(out, overrides):
    if not (out / "model").exists():
        train("world", {"train.out": str(out), "loss.reward": 0, **overrides}, resume=out.exists())
    return WorldModel.from_pretrained(out)


def speed(out):
    """The models have the default sizes. Their weights don't change the time, so they train for only one step."""
    data = {"data.path": "pushing", "data.max_episodes": 20, "data.holdout": 0, "data.stride": 1, "frame_size": 64}
    context, actions = torch.rand(1, 1, 3, 64, 64), torch.rand(1, ROWS, 16, 2)
    runs = {}
    for decoding in ("one_pass", "autoregressive"):
        model = trained(out / decoding, data | {"model.decoding": decoding, "train.steps": 1})
        runs[decoding] = partial(model.rollout, context, actions, decode=False)
        runs[decoding]()
    seconds = race(**runs)
    header()
    row(f"16 steps of {ROWS} rows", seconds["one_pass"], "autoregressive", seconds["autoregressive"], 5)


def brightest(frames):
    """Return how far the brightest pixel of the court is above its median, and its place, in frames [B, 3, H, W]."""
    blue = frames[:, 2][:, COURT[0], COURT[1]]
    peak, index = blue.flatten(1).max(dim=1)
    return peak - blue.flatten(1).median(dim=1).values, torch.stack(torch.unravel_index(index, blue.shape[1:]), dim=1)


def pong(out):
    for name, steps, seed in (("pong-episodes", 20_000, 0), ("pong-unseen", 3000, 1)):
        if not (out / name).exists():
            collect("ALE/Pong-v5", out / name, seed=seed, steps=steps, max_steps=1000)
    model = trained(out / "pong", {"data.path": str(out / "pong-episodes"), "data.stride": 1})

    episodes = list(read_episodes(out / "pong-unseen"))
    starts = [(episode, t) for episode in episodes for t in range(20, len(episode.actions) - 7, 7)]
    frames = model.pixels(np.stack([episode.frames[t : t + 8] for episode, t in starts]))
    actions = torch.tensor(np.stack([episode.actions[t : t + 7] for episode, t in starts]))
    contrasts = torch.stack([brightest(frame)[0] for frame in frames.unbind(dim=1)], dim=1)
    in_play = (contrasts > 0.1).all(dim=1)
    frames, actions = frames[in_play], actions[in_play]

    true_contrast, true_place = brightest(frames[:, -1])
    for temperature in (0, 1):
        rollout = model.rollout(frames[:, :3], actions[:, 2:], past_actions=actions[:, :2], temperature=temperature)
        contrast, place = brightest(rollout.frames[:, 0, -1])
        visible = (contrast > 0.3 * true_contrast).float().mean()
        error = (place - true_place).float().norm(dim=1).median()
        print(
            f"Temperature {temperature}, {len(frames)} clips: the ball is visible in {visible:.0%}, {error:.1f} px off"
        )


def board(cells):
    """Return uint8 frames [..., 32, 32, 3] of a red square in `cells` [..., 2] of a 4×4 board."""
    is_covered = np.arange(32) // 8 == np.asarray(cells)[..., None]  # [..., 2, 32]
    square = is_covered[..., 0, :, None] & is_covered[..., 1, None, :]
    return np.where(square[..., None], [220, 40, 40], 30).astype(np.uint8)


def random(out):
    """The square jumps at random, and stops at the walls. A sample is possible if it is all but some true outcome."""
    straight = [(0, 1), (1, 0), (0, -1), (-1, 0)]
    for jumps in np.array(straight), np.array([*straight, (1, 1), (1, -1), (-1, 1), (-1, -1)]):
        episodes = out / f"random-{len(jumps)}-episodes"
        rng = np.random.default_rng(0)
        for number in range(0 if episodes.exists() else 100):
            cells = [rng.integers(4, size=2)]
            for jump in rng.choice(jumps, 100):
                cells.append((cells[-1] + jump).clip(0, 3))
            write_episode(episodes / f"{number}.npz", board(cells), None)
        model = trained(out / f"random-{len(jumps)}", {"data.path": str(episodes), "minutes": 3})

        starts = np.argwhere(np.ones((4, 4)))
        samples = model.start(board(starts)[:, None], samples=64).step().frames  # [16, 64, 3, H, W]
        outcomes = model.pixels(board((starts[:, None] + jumps).clip(0, 3)))  # [16, jumps, 3, H, W]
        errors, nearest = torch.cdist(samples.flatten(2), outcomes.flatten(2)).square().min(dim=2)
        possible = errors < 0.1 * (outcomes[5, 0] - outcomes[5, 1]).square().sum() / 2  # a tenth of a missing square
        seen = np.mean([len(nearest[start][possible[start]].unique()) for start in (5, 6, 9, 10)])  # off the walls
        print(
            f"{len(jumps)} outcomes, {model.metadata.decoding}: {possible.float().mean():.0%} of samples are possible,"
            f" and they show {seen:.1f} of the outcomes"
        )


if __name__ == "__main__":
    parts = {"speed": speed, "pong": pong, "random": random}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("runs/bench/one-pass"))
    args = parser.parse_args()
    for name in args.parts or parts:
        parts[name](args.out)
