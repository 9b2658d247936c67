"""Score the pixels that move, so that a model can't do well by erasing a small agent from a still background.

PSNR rewards erasing: a missing agent is wrong in one place, and a misplaced one in two. It still does over just the
pixels that differ from the context, since the bare background is right wherever the agent has left.

So this compares changes, and not pictures. From each pixel of each video, subtract its mean over time. What is left
of the prediction, p, and of the truth, t, is compared over the pixels that move in the truth:

    motion = 2 Σ p·t / (Σ p² + Σ t²)

That is Lin's concordance correlation, or a soft Dice score. It is 1 if the prediction changes just as the truth does,
about 0 if its changes are unrelated, and exactly 0 for any still picture, be it the background or the last frame.
Context frames are left out, or an agent would earn half the score by vanishing after them. So it takes two frames.

Shapes: B clips, S samples, F future frames, H and W the height and width of a frame.
"""

import numpy as np
import torch
from torch import Tensor

from ...metrics.frames import rounded

MIN_RANGE = 0.1  # a pixel moves if one of its channels spans more than this over time; a camera's noise is less
MIN_CHANGE = 0.01  # a whole frame moves if it changes by this much of the pixels' range, or more
MAX_REPEAT_RATIO = 0.1  # a prediction repeats if it changes by this fraction of the truth's change, or less


def motion_sums(predicted: Tensor, truth: Tensor) -> Tensor:
    """Return the score's numerator and denominator [B, S, 2], for `predicted` [B, S, F, 3, H, W] and `truth`.

    `truth` is [B, F, 3, H, W]. Both sums are 0 for a clip in which nothing moves.
    """
    predicted = rounded(predicted.float())
    truth = rounded(truth)[:, None]  # [B, 1, F, 3, H, W]
    ranges = truth.amax(dim=2, keepdim=True) - truth.amin(dim=2, keepdim=True)
    moves = (ranges > MIN_RANGE).any(dim=3, keepdim=True)  # [B, 1, 1, 1, H, W]

    def changes(frames: Tensor) -> Tensor:
        frames = frames - frames[:, :, :1]  # first this, so that rounding can't make a still pixel change
        return torch.where(moves, frames - frames.mean(dim=2, keepdim=True), 0)

    p = changes(predicted).flatten(2)
    t = changes(truth).flatten(2)
    numerator = 2 * (p * t).sum(dim=2)
    denominator = p.square().sum(dim=2) + t.square().sum(dim=2)
    return torch.stack([numerator, denominator], dim=2)


def has_motion(sums: np.ndarray) -> np.ndarray:
    """Return whether anything moves in each clip [B], given their `sums` [B, 2]."""
    return sums[:, 1] > 0


def motion_score(sums: np.ndarray) -> float | None:
    """Return the score of all the clips together, from their `sums` [B, 2], or None if nothing moves in any."""
    if not has_motion(sums).any():
        return None
    numerator, denominator = sums.sum(axis=0)
    return float(numerator / denominator)


def _changes(frames: Tensor) -> Tensor:
    """Return the RMS difference [..., F - 1] of each of `frames` [..., F, 3, H, W] from the one before, in 8 bits."""
    differences = rounded(frames).diff(dim=-4)
    return differences.square().mean(dim=(-3, -2, -1)).sqrt()


def repeat_sums(predicted: Tensor, truth: Tensor) -> Tensor:
    """Return [B, S, 2]: at how many frames `predicted` stands still though `truth` moves, and at how many that moves.

    A frame that stands still scores well by PSNR when little moves, so likelihood training can settle on it
    (RLVR-World, 2025). That paper compares codes. Here pixels are compared, because codes change meaning when a context
    is renewed, and one flickering code would hide a frozen scene. The first predicted frame is left out: it follows a
    real frame, and differs from that by the tokenizer's error alone.
    """
    true_changes = _changes(truth)[:, None]  # [B, 1, F - 1]
    stands_still = _changes(predicted) <= MAX_REPEAT_RATIO * true_changes
    moves = (true_changes >= MIN_CHANGE).expand_as(stands_still)
    return torch.stack([moves & stands_still, moves], dim=3).sum(dim=2)
