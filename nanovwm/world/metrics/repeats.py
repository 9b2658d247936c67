"""Count the predicted frames that only repeat the one before, though the true video moves.

A frame that stands still scores well by PSNR when little moves, so likelihood training can settle on it (RLVR-World,
2025). That paper compares codes. Here pixels are compared, because codes change meaning when a context is renewed,
and one flickering code would hide a frozen scene.

A frame's change is the RMS difference between its 8-bit pixels and those of the frame before it in the same video.
The first predicted frame is left out: it follows a real frame, and differs from that by the tokenizer's error alone.

Shapes: B clips, S samples, F future frames.
"""

from torch import Tensor

from ...metrics.frames import rounded

MIN_CHANGE = 0.01  # the truth moves if it changes by this much of the pixels' range, or more
MAX_RATIO = 0.1  # a prediction repeats if it changes by this fraction of the truth's change, or less


def _changes(frames: Tensor) -> Tensor:
    """Return the change [..., F - 1] of each of `frames` [..., F, 3, H, W] but the first."""
    differences = rounded(frames).diff(dim=-4)
    return differences.square().mean(dim=(-3, -2, -1)).sqrt()


def count_moves(truth: Tensor) -> Tensor:
    """Return at how many frames [B] the `truth` [B, F, 3, H, W] moves."""
    return (_changes(truth) >= MIN_CHANGE).sum(dim=1)


def count_repeats(predicted: Tensor, truth: Tensor) -> Tensor:
    """Return at how many of those frames [B, S] `predicted` [B, S, F, 3, H, W] repeats."""
    true_changes = _changes(truth)[:, None]  # [B, 1, F - 1]
    moves = true_changes >= MIN_CHANGE
    stands_still = _changes(predicted) <= MAX_RATIO * true_changes
    return (moves & stands_still).sum(dim=2)
