"""How well a PushT model's codes hold the true pose, how well it predicts that, and whether its objects last.

A small probe learns to read the pose from the codes of real frames, and then reads the predicted codes.
"""

import math

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn

from nanovwm import read_episodes
from nanovwm.models.one_pass import Digits

CENTRE = 45  # px from the block's origin to its middle, along the stem
PROBE_EPISODES = 200
CLIPS = 600
HISTORY = 3  # real frames before the five steps
LONG_RUNS = 50
EDGE = 2.0  # in 100 px from the table's middle: beyond this, part of the block can be out of view
MOST_MISFIT = 0.3  # of the objects' own squared difference from the empty table


def as_targets(poses):
    """From the pusher's x and y, the block's, and its angle, to numbers that are smooth and of about unit size."""
    cos, sin = poses[..., 4:].cos(), poses[..., 4:].sin()
    middle = poses[..., 2:4] + CENTRE * torch.cat([-sin, cos], dim=-1)
    return torch.cat([poses[..., :2] / 100 - 2.56, middle / 100 - 2.56, cos, sin], dim=-1)


def as_poses(targets):
    """The inverse of `as_targets`."""
    angle = torch.atan2(targets[..., 5:], targets[..., 4:5])
    pusher, middle = (100 * (targets[..., :4] + 2.56)).split(2, dim=-1)
    return torch.cat([pusher, middle - CENTRE * torch.cat([-angle.sin(), angle.cos()], dim=-1), angle], dim=-1)


def errors(targets, poses):
    """Return the pusher's and the block's errors in px, and the angle's in degrees."""
    pusher, block, angle = (as_poses(targets) - poses).split(2, dim=-1)
    turn = ((angle[..., 0] + math.pi) % (2 * math.pi) - math.pi).abs()
    return pusher.norm(dim=-1), block.norm(dim=-1), turn.rad2deg()


def is_right(pusher, block, turn):
    return (pusher.hypot(block) < 20) & (turn < 20)


def clips_of(episodes, count, stride, frames, rng):
    """Return uint8 frames [count, T, h, w, 3], the actions between them and the poses [count, T, 5]."""
    clips = []
    for index in rng.integers(len(episodes), size=count):
        episode = episodes[index]
        start = rng.integers(len(episode.actions) - stride * (frames - 1) + 1)
        end = start + stride * (frames - 1)
        shown = slice(start, end + 1, stride)
        clips.append((episode.frames[shown], episode.actions[start:end].reshape(frames - 1, -1), episode.states[shown]))
    pixels, actions, states = (torch.from_numpy(np.stack(part)) for part in zip(*clips, strict=True))
    return pixels, actions, states[..., 4:9].float()  # after the four columns of "proprio"


def fit_probe(inputs, poses, steps=2000):
    torch.manual_seed(0)
    inputs, targets = inputs.flatten(0, 1), as_targets(poses).flatten(0, 1)
    probe = nn.Sequential(nn.Linear(inputs.shape[1], 128), nn.SiLU(), nn.Linear(128, 128), nn.SiLU(), nn.Linear(128, 6))
    optimizer = torch.optim.Adam(probe.parameters(), 4e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        rows = torch.randint(len(inputs), (256,))
        optimizer.zero_grad()
        F.l1_loss(probe(inputs[rows]), targets[rows]).backward()
        optimizer.step()
        schedule.step()
    return probe.requires_grad_(False)


def rendered(poses):
    """Return PushT's own uint8 frames of `poses` [B, 5]."""
    env = gym.make("bench.swm:swm/PushT-v1", render_mode="rgb_array")
    frames = []
    for pose in poses.tolist():
        env.reset(options={"state": np.array([*pose, 0, 0])})
        frames.append(env.render())
    return np.stack(frames)


def print_lasting(model, first_frames, targets_of, picture):
    """Steer the pusher at random about the block for 1,000 of the model's steps, at temperature 1."""
    generator = torch.Generator().manual_seed(0)
    state = model.start(first_frames[:, None])
    codes = state.encode(first_frames)
    for time in range(1000):
        pusher, block, _ = targets_of(codes[:, 0]).split(2, dim=-1)
        aim = block + 0.6 * torch.randn(block.shape, generator=generator) + 0.5 * F.normalize(block, dim=-1)
        move = (aim.clamp(-2.2, 2.2) - pusher).clamp(-1, 1) / 2
        step = state.step(move.tile(model.dataset.stride), decode=time == 999)
        codes = step.codes
    last = step.frames[:, 0]
    real = model.pixels(rendered(as_poses(targets_of(codes[:, 0]))))
    misfit = (last - real).square().sum(dim=(1, 2, 3))
    size = (real - real.median(dim=0).values).square().sum(dim=(1, 2, 3))
    intact = misfit < MOST_MISFIT * size
    print(f"  after 1,000 steps: {intact.sum()} of {len(last)} runs show a frame that PushT could have drawn")
    in_view = targets_of(codes[:, 0])[:, 2:4].abs().amax(dim=1) < EDGE  # in PushT too, a block is pushed out of view
    print(f"  and {intact[in_view].sum()} of the {in_view.sum()} whose block is away from the edges")
    grid = last.unflatten(0, (5, -1)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    Image.fromarray((255 * grid.clamp(0, 1)).byte().numpy()).save(picture)


def print_errors(model, training_folder, unseen_folder, picture):
    """Print median errors on unseen clips whose block must move, for the probe alone and for greedy predictions."""
    rng = np.random.default_rng(0)
    layout = model.dynamics.layout
    digits = Digits(layout, model.device)
    stride = model.dataset.stride
    frames = HISTORY + 5

    def inputs_of(codes):
        values = (digits.of(codes) - digits.middle) * digits.gains
        return values[..., digits.grid_digits :] if layout.keypoints else values

    def real_inputs(pixels):
        _, codes = layout.split(model.tokenize(torch.cat([pixels[:, :1], pixels], dim=1)))
        return inputs_of(codes)

    def long_enough(folder, most):
        episodes = (episode for episode in read_episodes(folder) if len(episode.actions) >= stride * frames)
        return [episode for episode, _ in zip(episodes, range(most), strict=False)]

    pixels, _, poses = clips_of(long_enough(training_folder, PROBE_EPISODES), 1000, stride, frames, rng)
    probe = fit_probe(real_inputs(pixels), poses)

    pixels, actions, poses = clips_of(long_enough(unseen_folder, CLIPS), CLIPS, stride, frames, rng)
    _, block, turn = errors(as_targets(poses[:, HISTORY - 1]), poses[:, -1])
    moves = (block >= 20) | (turn >= 20)
    pixels, actions, poses = pixels[moves], actions[moves], poses[moves]
    past, future = actions.tensor_split([HISTORY - 1], dim=1)
    rollout = model.rollout(pixels[:, :HISTORY], future, past_actions=past, temperature=0, decode=False)
    predicted = probe(inputs_of(rollout.codes[:, 0]))

    print(f"On {len(poses)} unseen clips whose block moves:")
    for name, found in (
        ("the probe", errors(probe(real_inputs(pixels))[:, -1], poses[:, -1])),
        ("after 1 step", errors(predicted[:, 0], poses[:, HISTORY])),
        ("after 5 steps", errors(predicted[:, -1], poses[:, -1])),
    ):
        pusher, block, turn = (part.median() for part in found)
        right = is_right(*found).float().mean()
        print(f"  {name}: {right:.0%} right; pusher {pusher:.1f} px, block {block:.1f} px and {turn:.1f}°")
    print_lasting(model, pixels[:LONG_RUNS, 0], lambda codes: probe(inputs_of(codes)), picture)
