"""Tell whether an array holds frames, and convert any such array to uint8 RGB at another size.

Shapes: T frames, H height, W width.
"""

import numpy as np
import torch

from ..formats.pictures import without_alpha
from ..messages import InputError
from ..models.spaces import resized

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
    if dtype.kind not in "uif":
        return False
    if len(shape) == 3:  # grey [T, H, W]
        return min(shape[1:]) >= 8
    if len(shape) == 4:
        channels_last = shape[3] in (1, 3, 4)
        channels_first = shape[1] in (1, 4) or shape[1] in range(3, 49, 3)  # up to 16 stacked RGB frames
        return channels_last or channels_first or _is_stacked_last(shape)
    return False


def _is_stacked_last(shape: tuple[int, ...]) -> bool:
    """Return whether this is [T, H, W, 3k], a stack of RGB frames. The channels are shorter than the height."""
    _, H, W, channels = shape
    return channels in range(6, 49, 3) and channels < H and min(H, W) >= 8


def as_rgb(array: np.ndarray) -> np.ndarray:
    """Convert images in any form that `is_pictures` accepts to uint8 [T, H, W, 3]."""
    if array.size == 0:
        raise InputError(f"its array of frames is empty: the shape is {list(array.shape)}")
    if array.ndim == 3:
        array = array[..., None]
    elif array.shape[3] not in (1, 3, 4) and not _is_stacked_last(array.shape):  # channels first
        array = array.transpose(0, 2, 3, 1)

    if array.shape[3] == 4:
        # Four channels are RGBA, or Atari's stack of four grey frames, which shifts by one channel at every step.
        is_frame_stack = len(array) > 1 and np.array_equal(array[1:, ..., :3], array[:-1, ..., 1:])
        if is_frame_stack:
            array = array[..., 3:]
        elif array[..., :3].any():  # the fourth channel may be a depth, so it is dropped unless it is all that shows
            array = array[..., :3]
        else:
            array = without_alpha(_as_uint8(array))
    array = array[..., -3:]  # in a stack of RGB frames, the newest is last

    array = _as_uint8(array)  # [T, H, W, 1 or 3]
    rgb = np.broadcast_to(array, (*array.shape[:3], 3))
    return np.ascontiguousarray(rgb)


def _as_uint8(pixels: np.ndarray) -> np.ndarray:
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
