"""How well a model of the pushing world lasts: are its objects whole after many steps, and where the real ones are?"""

import numpy as np
import torch

from nanovwm.data import pushing
from nanovwm.formats.pictures import as_floats, to_bytes
from nanovwm.metrics.frames import score

SIZE = 32
FIRST = 100_000  # held-out episodes that neither validation nor eval.py uses
COLOUR_TOLERANCE = 60  # in RGB. An object's nearest other colour is further away than this
# For the pusher and the block: the least and most pixels of its own colour, and their greatest RMS distance from
# their centre. Real objects have 32 to 37 and 49 to 64 such pixels, at distances of up to 2.5 and 3.3.
SHAPES = [(22, 48, 3.0), (40, 78, 3.8)]


def objects(frame, colours):
    """Whether both objects are whole and in their own colours in a frame [3, H, W], and the pusher's centre (x, y)."""
    distances = np.linalg.norm(to_bytes(frame)[:, :, None] - colours[1:], axis=-1)
    whole, centres = True, []
    for number, (least, most, radius) in enumerate(SHAPES):
        pixels = np.argwhere(distances[..., number] < COLOUR_TOLERANCE)[:, ::-1] + 0.5
        if not len(pixels):
            return False, np.full(2, np.inf)
        centres.append(pixels.mean(0))
        whole &= least <= len(pixels) <= most and np.sqrt(np.square(pixels - centres[-1]).sum(1).mean()) < radius
    return whole, centres[0]


def frames_at(paths, t):
    return as_floats(np.concatenate([path.frames(SIZE, slice(t, t + 1)) for path in paths]))


def played(model, runs, steps, first=FIRST):
    """Steer as a player does. For each of `steps`: the share of whole runs, the pusher's median error in pixels, the
    PSNR, and the predicted and the real frames."""
    paths = pushing.trajectories(runs, 1 + max(steps), held_out=True, first=first, players=1)
    state, actions = model.start(frames_at(paths, 0)[:, None]), np.stack([path.steps[:, :2] for path in paths])
    results = {}
    for t in range(1, 1 + max(steps)):
        frames = state.step(actions[:, t - 1], decode=t in steps).frames
        if t in steps:
            frames, real = frames[:, 0], frames_at(paths, t)
            whole, centres = zip(*map(objects, frames, (path.colours for path in paths)), strict=True)
            errors = np.linalg.norm(np.array(centres) - [SIZE * path.pushers[t] for path in paths], axis=1)
            results[t] = np.mean(whole), np.median(errors), score(frames, real)["psnr"].mean().item(), frames, real
    return results


def at_rest(model, runs, steps, first=FIRST):
    """The mean PSNR against the first frame after `steps` zero actions, and the last and the first frames."""
    real = frames_at(pushing.trajectories(runs, 2, held_out=True, first=first), 0)
    state = model.start(real[:, None])
    for t in range(1, 1 + steps):
        frames = state.step(torch.zeros(runs, 2), decode=t == steps).frames
    return score(frames[:, 0], real)["psnr"].mean().item(), frames[:, 0], real
