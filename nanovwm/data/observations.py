"""Find the images and the state in a Gymnasium observation, which may be any nest of dicts and tuples.

Shapes: S state size.
"""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .episodes import NO_CAMERA
from .frame_arrays import is_pictures

ROOT = "observation"  # begins the dotted name of every array


class State(NamedTuple):
    """An observation's numbers and vectors, joined.

    Episodes and models that don't name their state's columns have them in `unnamed_order`: as the observation's own
    dicts are ordered, and without arrays of several axes, such as [1, S]. A lone vector needs no names.
    """

    values: np.ndarray  # float32 [S]
    columns: tuple[str, ...]  # such as position[0], position[1], speed
    unnamed_order: tuple[str, ...]

    def take(self, columns: Sequence[str]) -> np.ndarray | None:
        """Return the values of these `columns`, or None if there are none or one is missing."""
        places = {name: place for place, name in enumerate(self.columns)}
        if not columns or not places.keys() >= set(columns):
            return None
        return self.values[[places[name] for name in columns]]


def state_of(observation: Any, space: Any) -> State | None:
    """Return the state in the order of the `space`'s keys, as `gymnasium.spaces.flatten` has them.

    The observation's own order won't do: `reset` and `step` may build their dicts differently.
    """
    vectors = {name: array for name, array in arrays(observation, space) if _is_vector(array)}
    if not vectors:
        return None
    columns = {name: _column_names(name, array.shape) for name, array in vectors.items()}
    unnamed = [name for name, _ in arrays(observation) if name in vectors and vectors[name].ndim <= 1]
    return State(
        np.concatenate([array.ravel() for array in vectors.values()], dtype=np.float32),
        tuple(column for name in vectors for column in columns[name]),
        tuple(column for name in unnamed for column in columns[name]),
    )


def _is_vector(array: np.ndarray) -> bool:
    """A batch of one counts too, as ManiSkill's [1, S]."""
    return array.size > 0 and (array.ndim == 0 or array.size == array.shape[-1])


@functools.lru_cache(maxsize=1024)  # it is asked at every step
def _column_names(name: str, shape: tuple[int, ...]) -> list[str]:
    key = re.sub(r"\s", "_", name.removeprefix(f"{ROOT}."))  # names are saved joined by spaces
    return [f"{key}[{index}]" for index in range(shape[-1])] if shape else [key]


def as_numbers(value: Any) -> np.ndarray | None:
    """Return a number, an array or a tensor as an array, and anything else as None."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        if value.dtype == torch.bfloat16:  # NumPy has no such type
            value = value.float()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    return array if array.dtype.kind in "buif" else None


def arrays(observation: Any, space: Any = None, name: str = ROOT) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and value of each array in an observation. Keys that the `space` has come first, in its order."""
    if not isinstance(observation, Mapping | tuple):
        array = as_numbers(observation)
        if array is not None:
            yield name, array
        return
    parts = _by_key(observation)
    subspaces = _by_key(getattr(space, "spaces", {}))
    for key in subspaces | parts:
        if key in parts:
            yield from arrays(parts[key], subspaces.get(key), f"{name}.{key}")


def _by_key(nest: Any) -> dict[Any, Any]:
    return dict(nest) if isinstance(nest, Mapping) else dict(enumerate(nest))


def pictures(observation: Any, min_side: int) -> dict[str, np.ndarray]:
    """Return every image of an observation by its name, in any form that `as_rgb` takes."""
    found = {}
    for name, array in arrays(observation):
        if array.ndim > 3 and len(array) == 1:  # a batch of one
            array = array[0]
        # The two longest axes are the sides.
        if is_pictures((1, *array.shape), array.dtype) and sorted(array.shape)[-2] >= min_side:
            found[name] = array
    return found


def best_matches(camera: str, names: list[str]) -> list[str]:
    """Return those `names` that end in the most of `camera`'s dotted parts, in any letter case. The last must match.

    So "observation.images.wrist" finds "observation.wrist", and "hand.rgb" tells "hand.rgb" from "base.rgb". A depth,
    a mask or a goal is found only by a name that says so: "rgb" doesn't find "goal.rgb".
    """
    if not NO_CAMERA.search(camera):
        names = [name for name in names if not NO_CAMERA.search(name)]
    wanted = _parts(camera)
    # A key of the observation itself comes before a nested one of the same name.
    found = [name for name in names if _parts(name)[1:] == wanted]
    while wanted and not found:
        found = [name for name in names if _parts(name)[-len(wanted) :] == wanted]
        wanted = wanted[1:]
    return found


def _parts(name: str) -> list[str]:
    return re.split(r"[./]", name.lower())
