"""Tell whether an array holds frames, and convert any such array to uint8 RGB. Files and environments share this rule.

Shapes: T frames, H height, W width, C channels.
"""

from itertools import pairwise

import numpy as np
import torch

from ..formats.pictures import without_alpha
from ..messages import InputError
from ..models.spaces import resized

MIN_SIDE = 8  # a narrower array is more likely a table of numbers
MAX_STACK = 16  # frames
MAX_SYMBOLS = (10, 5, 3)  # the largest number of an object, a colour and a state in a cell of MiniGrid
STACK_VOTES = 5  # steps that are looked at. One alone might be a reset
Size = int | tuple[int, ...]  # of a frame: the side of a square, or the height and the width


def height_and_width(size: Size) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


def side_or_pair(size: Size) -> Size:
    """Return a square's size as its side, so that it has one form in a config or a cache key."""
    height, width = height_and_width(size)
    return height if height == width else (height, width)


def is_pictures(shape: tuple[int, ...], dtype: np.dtype) -> bool:
    """Return whether an array of this shape and dtype looks like a sequence of images."""
    if dtype.kind not in "uif" or len(shape) not in (3, 4, 5):
        return False
    if len(shape) == 3:  # grey [T, H, W]
        return min(shape[1:]) >= MIN_SIDE
    *sides, channels = (*shape[-2:], shape[-3]) if has_channels_first(shape) else shape[-3:]
    if len(shape) == 5:  # a stack of k images at each step
        return shape[1] <= MAX_STACK and channels in (1, 3) and min(sides) >= MIN_SIDE
    if channels in (1, 3, 4):
        return True
    is_stack = channels in range(2, MAX_STACK + 1) or channels in range(3, 3 * MAX_STACK + 1, 3)
    return is_stack and min(sides) >= MIN_SIDE


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Return whether images are [C, H, W], and not [H, W, C]. Channels are the shorter axis, or the odd one out."""
    first, middle, last = shape[-3:]
    return last not in (1, 3, 4) and (first < last or middle == last)


def as_rgb(array: np.ndarray) -> np.ndarray:
    """Convert consecutive images, in any form that `is_pictures` accepts, to uint8 [T, H, W, 3].

    A frame stack gives its newest frame. Any other image is in the first three channels, or the first if there are
    fewer. The rest may be an alpha, a depth, or a picture of something else, as in Powderworld.

    A stack is known by how it moves, so pass a whole episode, or an observation together with the one before it.
    """
    if array.size == 0:
        raise InputError(f"its array of frames is empty: the shape is {list(array.shape)}")
    if array.ndim == 5:
        array = array[:, -1]
    if array.ndim == 3:
        array = array[..., None]
    channels_first = has_channels_first(array.shape)
    if channels_first:
        array = array.transpose(0, 2, 3, 1)

    C = array.shape[3]
    # A reset may take steps, as to press Atari's FIRE. Its stack then begins with copies, and no motion shows.
    is_reset = len(array) == 1 and channels_first and C == 4 and np.array_equal(array[..., 0], array[..., 1])
    if is_reset or _is_stack(array, frame_channels=1):
        array = array[..., -1:]
    elif (channels_first and C % 3 == 0) or _is_stack(array, frame_channels=3):  # DrQ's [3k, H, W] is always one
        array = array[..., -3:]
    elif C == 4 and not array[..., :3].any():  # only the alpha shows anything
        array = without_alpha(as_uint8(array))
    else:
        array = array[..., : 3 if C >= 3 else 1]

    rgb = np.broadcast_to(as_uint8(array), (*array.shape[:3], 3))
    return np.ascontiguousarray(rgb)


def _is_stack(images: np.ndarray, frame_channels: int) -> bool:
    """Return whether `images` [T, H, W, C] are stacks of frames: each step drops the first frame, and adds a last.

    An image whose frames are all alike shows nothing, but then either answer gives the same picture. So the episodes
    of one data set can't be read in two ways.
    """
    C = images.shape[3]
    if frame_channels == C or C % frame_channels != 0:
        return False

    votes = []
    for before, after in pairwise(images):
        older = after[..., :-frame_channels]
        if not np.array_equal(older, after[..., frame_channels:]):
            votes.append(np.array_equal(older, before[..., frame_channels:]))
        if len(votes) == STACK_VOTES:
            break
    if not votes:  # after a reset, a stack is filled up with copies of its frame, or with zeros
        return C != 3 and not images[0, ..., :-frame_channels].any()
    return 2 * sum(votes) > len(votes)


def are_symbols(frames: np.ndarray) -> bool:
    """Return whether uint8 [T, H, W, 3] are MiniGrid's grids of symbols, which as pictures would be all but black."""
    if max(frames.shape[1:3]) >= 32 or (frames > MAX_SYMBOLS).any():
        return False
    objects, colours, _ = frames[0].transpose(2, 0, 1)
    return bool(np.ptp(objects) and colours.any() and (objects != colours).any())


def as_uint8(pixels: np.ndarray) -> np.ndarray:
    """Convert values in 0..255, or floats in 0..1, to uint8. Any other range is refused."""
    if pixels.dtype == np.uint8:
        return pixels
    low = pixels.min()
    high = pixels.max()
    fits_a_byte = low >= 0 and high <= 255
    if pixels.dtype.kind == "f":
        if low >= -0.01 and high <= 1.01:
            scaled = pixels.astype(np.float32).clip(0, 1) * 255
            return np.rint(scaled).astype(np.uint8)
        # Floats that end a little above 1 might be standardised values or depths, so they must be whole numbers.
        if fits_a_byte and (high > 32 or np.array_equal(pixels, np.rint(pixels))):
            return np.rint(pixels).astype(np.uint8)
    elif fits_a_byte:
        return pixels.astype(np.uint8)
    raise InputError(f"its frames run from {low:g} to {high:g}. Save pixels in 0..255, or as floats in 0..1.")


def resize(frames: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize uint8 [T, H, W, 3], as a model does with the frames that it is given."""
    if frames.shape[1:3] == (height, width):
        return frames
    return resized(torch.from_numpy(np.require(frames, requirements=["C", "W"])), height, width).numpy()
