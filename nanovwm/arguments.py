"""Checks on what callers hand to the public classes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .messages import InputError, brief


def as_tensor(value: Any, name: str) -> Tensor:
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a tensor or an array of numbers: {brief(error)}") from error


def checked_pixels(value: Any, name: str, shape: tuple[int | str, ...]) -> Tensor:
    """`value` as float32 in 0..1. A letter in `shape` stands for any size."""
    pixels = as_tensor(value, name)
    fits = pixels.ndim == len(shape) and all(
        size > 0 if isinstance(want, str) else size == want for size, want in zip(pixels.shape, shape, strict=True)
    )
    if not fits:
        raise InputError(f"{name} has shape {list(pixels.shape)}, but this model takes [{', '.join(map(str, shape))}]")
    if not pixels.is_floating_point():
        raise InputError(f"{name} is {pixels.dtype}, but pixels are floats in 0..1. Divide by 255.")
    low, high = pixels.detach().aminmax()
    if not (low >= -1e-3 and high <= 1 + 1e-3):  # false for NaN too
        raise InputError(f"{name} runs from {low:g} to {high:g}, but pixels are floats in 0..1")
    return pixels.float()


def checked_count(value: Any, name: str, most: int, least: int = 1) -> int:
    if not hasattr(value, "__index__") or not least <= value <= most:
        raise InputError(f"{name} must be an integer from {least} to {most}, not {value!r}")
    return int(value)


def seeded_rngs(seed: Any, rows: int) -> list[np.random.Generator]:
    """One a row, on the host, so that a seed means the same on any device. `seed` is one integer, or one a row."""
    seeds = seed.tolist() if isinstance(seed, Tensor | np.ndarray) else seed
    keys = [(s, 0) for s in seeds] if isinstance(seeds, Sequence) else [(seeds, row) for row in range(rows)]
    if len(keys) != rows:
        raise InputError(f"there are {len(keys)} seeds for {rows} rows. Give one, or one a row.")
    return [np.random.default_rng([row, checked_count(s, "seed", 2**64 - 1, least=0)]) for s, row in keys]
