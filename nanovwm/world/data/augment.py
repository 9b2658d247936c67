"""Video data augmentation, as in iVideoGPT: a random resized crop, then colour jitter.

All frames of a clip get the same crop and the same jitter, and each camera gets its own.
A clip is [T, 3, H, W], with values in 0..1.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.frame_arrays import Size, height_and_width

LUMA = (0.299, 0.587, 0.114)  # the weights of R, G and B in a grey value


class Level(NamedTuple):
    """How strong the augmentation is."""

    area: float  # the smallest fraction of the frame that a crop covers
    ratios: tuple[float, float]  # the range of a crop's width / height
    colour: float  # brightness, contrast and saturation are scaled by a factor within 1 ± this
    hue: float  # the largest hue shift, as a fraction of the colour wheel

    def enlarged(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the height and width to cache frames at, so that no crop has to be enlarged to reach `size`."""
        shortest_crop_side = math.sqrt(self.area * self.ratios[0])  # as a fraction of the frame's side
        return math.ceil(size[0] / shortest_crop_side), math.ceil(size[1] / shortest_crop_side)


LEVELS = {
    "weak": Level(area=0.8, ratios=(0.9, 1.1), colour=0.1, hue=0.05),
    "strong": Level(area=0.6, ratios=(0.75, 1.33), colour=0.4, hue=0.5),
}


def grey(clip: Tensor) -> Tensor:
    """Return the clip in greyscale, as [T, 1, H, W]."""
    T, _, H, W = clip.shape
    luma = clip.new_tensor(LUMA) @ clip.flatten(2)  # [T, H * W]
    return luma.view(T, 1, H, W)


def brightness(clip: Tensor, factor: float) -> Tensor:
    return clip * factor


def contrast(clip: Tensor, factor: float) -> Tensor:
    mean_grey = grey(clip).mean(dim=(2, 3), keepdim=True)  # [T, 1, 1, 1]
    return mean_grey.lerp(clip, factor)


def saturation(clip: Tensor, factor: float) -> Tensor:
    return grey(clip).lerp(clip, factor)


def hue(clip: Tensor, turns: float) -> Tensor:
    """Shift each pixel's HSV hue by `turns` of the colour wheel.

    A hue shift keeps a pixel's largest and smallest channel values, so no full conversion to HSV and back is needed.
    """
    r, g, b = clip.split(1, dim=1)  # each [T, 1, H, W]
    high = r.maximum(g).maximum(b)
    low = r.minimum(g).minimum(b)
    chroma = high - low

    # The hue in sixths of a turn from red: positive towards green, and negative towards blue.
    from_red = 1 + (g + b - r - low) / chroma.clamp(min=1e-9)
    sixths = from_red.copysign(g - b)

    # How far the shifted hue is from pure red, green and blue, in turns.
    offsets = clip.new_tensor([turns, turns - 1 / 3, turns - 2 / 3])
    distance = sixths / 6 + offsets[:, None, None]  # [T, 3, H, W]
    distance.sub_(distance.round()).abs_()  # the shorter way around the wheel

    # A channel is `high` within a sixth of a turn of its own hue, and falls linearly to `low` at a third of a turn.
    fall = distance.mul_(6).sub_(1).clamp_(0, 1)
    return high.addcmul(fall, chroma, value=-1)  # high - fall * chroma


def augment_views(clip: Tensor, views: int, level: Level, size: Size, rng: np.random.Generator) -> Tensor:
    """Return a clip of stacked cameras with each one augmented to `size`. One crop of all would move their borders."""
    return torch.cat([augment(view, level, size, rng) for view in clip.chunk(views, dim=2)], dim=2)


def augment(clip: Tensor, level: Level, size: Size, rng: np.random.Generator) -> Tensor:
    """Return the clip randomly cropped, resized to `size`, and with its colours jittered."""
    clip = _random_resized_crop(clip, level, size, rng)
    adjustments = (brightness, contrast, saturation, hue)
    for index in rng.permutation(len(adjustments)):
        adjust = adjustments[index]
        if adjust is hue:
            turns = rng.uniform(-level.hue, level.hue)
            clip = hue(clip, turns)
        else:
            factor = 1 + rng.uniform(-level.colour, level.colour)
            clip = adjust(clip, factor)
        clip.clamp_(0, 1)
    return clip


def _random_resized_crop(clip: Tensor, level: Level, size: Size, rng: np.random.Generator) -> Tensor:
    """Return a random crop, resized to `size`. Its aspect ratio is relative to the frame's own."""
    min_log_ratio, max_log_ratio = np.log(level.ratios)
    while True:  # rejection sampling, until the crop fits in the frame
        area = rng.uniform(level.area, 1)
        ratio = math.exp(rng.uniform(min_log_ratio, max_log_ratio))
        height_fraction = math.sqrt(area / ratio)
        width_fraction = math.sqrt(area * ratio)
        if height_fraction <= 1 and width_fraction <= 1:
            break

    H, W = clip.shape[2:]
    height = round(height_fraction * H)
    width = round(width_fraction * W)
    top = rng.integers(H - height + 1)
    left = rng.integers(W - width + 1)
    crop = clip[..., top : top + height, left : left + width]
    new_height, new_width = height_and_width(size)
    shrinks = height > new_height or width > new_width
    return F.interpolate(crop, (new_height, new_width), mode="bilinear", antialias=shrinks).contiguous()
