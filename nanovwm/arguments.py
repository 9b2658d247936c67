"""Check and convert the arguments of the public classes: tensors, pixels, counts, seeds and functions by name.

Each check raises an InputError that calls the argument by `name`.
"""

import importlib
import math
import numbers
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .messages import InputError, brief
from .models.state import row_rngs

PIXEL_TOLERANCE = 1e-3  # rounding may leave a pixel this far outside 0..1
MAX_SEED = 2**64 - 1


def as_tensor(value: Any, name: str) -> Tensor:
    """Return a tensor, an array or nested lists of numbers as a tensor."""
    if isinstance(value, np.ndarray):
        value = np.require(value, requirements=["C", "W"])  # torch takes no flipped view, and warns of a read-only one
    try:
        return torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} must be a tensor or an array of numbers: {brief(error)}") from error


def checked_pixels(value: Any, name: str, shape: tuple[int | str, ...]) -> Tensor:
    """Return `value` as float32, after checking that it has `shape` and holds floats in 0..1.

    A letter in `shape`, as in ("B", 3, 64, 64), stands for any size above 0.
    """
    pixels = as_tensor(value, name)
    if not has_shape(pixels, shape):
        wanted = ", ".join(str(size) for size in shape)
        raise InputError(f"{name} has shape {list(pixels.shape)}, but this model takes [{wanted}]")
    if not pixels.is_floating_point():
        raise InputError(f"{name} is {pixels.dtype}, but pixels are floats in 0..1. Divide by 255.")
    low, high = pixels.detach().aminmax()
    in_range = low >= -PIXEL_TOLERANCE and high <= 1 + PIXEL_TOLERANCE  # false for NaN too
    if not in_range:
        raise InputError(f"{name} runs from {low:g} to {high:g}, but pixels are floats in 0..1")
    return pixels.float()


def has_shape(tensor: Tensor, shape: tuple[int | str, ...]) -> bool:
    if tensor.ndim != len(shape):
        return False
    for size, wanted in zip(tensor.shape, shape, strict=True):
        fits = size > 0 if isinstance(wanted, str) else size == wanted
        if not fits:
            return False
    return True


def checked_count(value: Any, name: str, most: int, least: int = 1) -> int:
    """Return `value` as an int, after checking that it is an integer from `least` to `most`."""
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1:
        value = value.item()
    is_integer = isinstance(value, numbers.Integral)  # true of NumPy's integers too, and not of floats
    if not is_integer or not least <= value <= most:
        raise InputError(f"{name} must be an integer from {least} to {most}, not {value!r}")
    return int(value)


def checked_number(value: Any, name: str) -> float:
    """Return `value` as a float, after checking that it is a finite number, 0 or more."""
    if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1:
        value = value.item()
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:  # this also refuses NaN
        raise InputError(f"{name} must be 0 or more, not {value!r:.60}")
    return float(value)


def checked_seed(seed: Any, rows: int) -> int | list[int]:
    """Return `seed` as one integer for a batch of `rows`, or as a list with one for each."""
    if isinstance(seed, Tensor | np.ndarray):
        seed = seed.tolist()
    if not isinstance(seed, Sequence):
        return checked_count(seed, "seed", MAX_SEED, least=0)
    if len(seed) != rows:
        raise InputError(f"there are {len(seed)} seeds for {rows} rows. Give one, or one a row.")
    return [checked_count(own_seed, "seed", MAX_SEED, least=0) for own_seed in seed]


def seeded_rngs(seed: Any, rows: int) -> list[np.random.Generator]:
    """Return `row_rngs` of a caller's `seed`."""
    return row_rngs(checked_seed(seed, rows), rows)


def allow_local_imports() -> None:
    """Let the user's modules in the working directory be imported, after everything that is installed."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))


def import_function(value: str, name: str, example: str = "agent:act for agent.py") -> Callable[..., Any]:
    """Return the function that MODULE:FUNCTION names. The module may be a file in the working directory."""
    module_name, _, function_name = value.partition(":")
    if not all(part.isidentifier() for part in [*module_name.split("."), function_name]) or ".py:" in value:
        raise InputError(f"{name} is {value!r}. Write MODULE:FUNCTION, such as {example}.")
    allow_local_imports()
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        raise InputError(f"{name}: {brief(error)}. It must be installed, or in the working directory.") from error
    function: Callable[..., Any] | None = getattr(module, function_name, None)
    if not callable(function):
        raise InputError(f"{name}: {module.__file__} has no function {function_name}")
    return function
