"""iVideoGPT's augmentation: one random crop and one change of colour for all of a clip's frames [T, 3, H, W]."""

import math
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

LUMA = (0.299, 0.587, 0.114)


class Level(NamedTuple):
    area: float  # the crop's least share of the frame
    ratios: tuple[float, float]  # of its width to its height
    colour: float  # brightness, contrast and saturation are scaled by up to 1 ± this
    hue: float  # in turns

    def side(self, size: int) -> int:
        """The pixels a side to keep of a frame, so that no crop of it has to be enlarged to `size`."""
        return math.ceil(size / math.sqrt(self.area * self.ratios[0]))


LEVELS = {"weak": Level(0.8, (0.9, 1.1), 0.1, 0.05), "strong": Level(0.6, (0.75, 1.33), 0.4, 0.5)}


def grey(clip: Tensor) -> Tensor:
    return (clip.new_tensor(LUMA) @ clip.flatten(2)).view(len(clip), 1, *clip.shape[2:])


def brightness(clip: Tensor, factor: float) -> Tensor:
    return clip * factor


def contrast(clip: Tensor, factor: float) -> Tensor:
    return grey(clip).mean((2, 3), keepdim=True).lerp(clip, factor)


def saturation(clip: Tensor, factor: float) -> Tensor:
    return grey(clip).lerp(clip, factor)


def hue(clip: Tensor, turns: float) -> Tensor:
    """Turn each pixel around HSV's hexagon, which keeps its largest and smallest channel values."""
    r, g, b = clip.split(1, 1)
    high, low = r.maximum(g).maximum(b), r.minimum(g).minimum(b)
    chroma = high - low
    angle = (1 + (g + b - r - low) / chroma.clamp(min=1e-9)).copysign(g - b)  # from red, in sixths of a turn
    away = angle / 6 + clip.new_tensor([turns, turns - 1 / 3, turns - 2 / 3])[:, None, None]  # from R, G and B
    return high.addcmul(away.sub_(away.round()).abs_().mul_(6).sub_(1).clamp_(0, 1), chroma, value=-1)


def augment(clip: Tensor, level: Level, size: int, rng: np.random.Generator) -> Tensor:
    """To [T, 3, size, size]. The crop's ratio is taken on the frame as the model sees it, which is square."""
    height = width = math.inf
    while max(height, width) > 1:
        area, ratio = rng.uniform(level.area, 1), math.exp(rng.uniform(*np.log(level.ratios)))
        height, width = math.sqrt(area / ratio), math.sqrt(area * ratio)
    H, W = clip.shape[2:]
    h, w = round(height * H), round(width * W)
    top, left = rng.integers(H - h + 1), rng.integers(W - w + 1)
    crop = clip[..., top : top + h, left : left + w]
    clip = F.interpolate(crop, (size, size), mode="bilinear", antialias=max(h, w) > size).contiguous()
    for number in rng.permutation(4):
        amount = rng.uniform(-level.hue, level.hue) if number == 3 else 1 + rng.uniform(-level.colour, level.colour)
        clip = (brightness, contrast, saturation, hue)[number](clip, amount).clamp_(0, 1)
    return clip
