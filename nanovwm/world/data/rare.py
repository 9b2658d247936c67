"""Choose which clips to train on in a world whose frames repeat exactly, such as a grid world.

Random exploration spends nearly all of its steps in a few places. Clips at even intervals then show the far side of a
door only a handful of times, and that is where a policy has to go. So the same number of clips is spent differently:
a rare frame gets every clip that holds it, and a common one gets few.
"""

import zlib

import numpy as np

from .clips import Clips

MAX_DISTINCT = 0.5  # of the frames. With more, as from any real camera, exact copies say little about what is rare


def rare_starts(clips: Clips) -> list[np.ndarray] | None:
    """Return the starts of about len(clips) clips, by episode, or None if few frames repeat."""
    hashes = []
    for source in clips.sources:
        hashes.append([zlib.crc32(np.ascontiguousarray(frame).data) for frame in source.frames(slice(None))])
    _, which, counts = np.unique(np.concatenate(hashes), return_inverse=True, return_counts=True)
    if len(counts) > MAX_DISTINCT * len(which):
        return None
    rarities = np.split(1 / counts[which], np.cumsum([len(frames) for frames in hashes])[:-1])  # by episode, [T]

    # A clip's weight is the total rarity of its frames.
    weights = []
    for rarity, count in zip(rarities, clips.possible_starts, strict=True):
        times = np.arange(count)[:, None] + np.arange(0, clips.span, clips.stride)  # [starts, frames of a clip]
        weights.append(rarity[times].sum(axis=1))
    chances = inclusion_chances(np.concatenate(weights), len(clips))

    # Systematic sampling: take a clip wherever the running total of the chances passes a whole number.
    is_taken = np.diff(np.floor(chances.cumsum() + 0.5), prepend=0) > 0
    return [np.flatnonzero(part) for part in np.split(is_taken, clips.possible_starts.cumsum()[:-1])]


def inclusion_chances(weights: np.ndarray, total: int) -> np.ndarray:
    """Return probabilities that sum to `total`, and are in proportion to `weights` except where they reach 1."""
    descending = np.sort(weights)[::-1]
    # If the i largest are certain, the others share total - i. The true scale is the largest that any i gives.
    remaining = descending[::-1].cumsum()[::-1][:total]
    scale = ((total - np.arange(total)) / remaining).max()
    return np.minimum(scale * weights, 1)
