"""Write an episode as an .npz file, which is how data in any other format gets in.

Shapes: T frames, H height, W width, A action size, S state size.
"""

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ..formats.weights import replacing
from ..messages import InputError, brief
from .episodes import Reading, Stored, check_array, convert


def write_episode(
    file: str | Path,
    frames: ArrayLike,
    actions: ArrayLike | None,
    rewards: ArrayLike | None = None,
    terminated: ArrayLike | None = None,
    states: ArrayLike | None = None,
    instruction: str | None = None,
) -> None:
    """Write an episode to the .npz `file`, so that `read_episode` gives it back unchanged. The file is replaced whole.

    `frames` is uint8 [T, H, W, 3], and `states` is [T, S]. `actions` [T - 1, A], `rewards` [T - 1] and `terminated`
    [T - 1] have one row per step: row t is of the step from frame t to frame t + 1. One column of integers from 0 is
    a discrete action. All other numbers are kept as float32.
    """
    path = Path(file).expanduser()
    given = {"image": frames, "action": actions, "reward": rewards, "terminated": terminated, "state": states}
    try:
        if path.suffix.lower() != ".npz":
            raise InputError("its name must end in .npz")
        arrays = {key: _as_array(key, value) for key, value in given.items() if value is not None}
        _check(arrays, instruction)
    except InputError as error:
        raise InputError(f"{path} was not written: {error}") from error

    if instruction is not None:
        arrays["instruction"] = np.array(instruction)
    with replacing(path) as temporary, temporary.open("wb") as stream:
        np.savez_compressed(stream, allow_pickle=False, **arrays)


def _as_array(key: str, value: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:  # such as rows of unequal length, or a tensor on a GPU
        raise InputError(f"{key} is not an array ({brief(error)})") from error
    check_array(key, array.shape, array.dtype)
    return array


def _check(arrays: dict[str, np.ndarray], instruction: str | None) -> None:
    """Refuse what would not be read back as it was given."""
    frames = arrays.get("image", np.empty(0))
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3:
        raise InputError(f"frames must be uint8 [T, H, W, 3], not {frames.dtype} {list(frames.shape)}")
    T = len(frames)
    for key in ("action", "reward", "terminated"):
        if key in arrays and arrays[key].shape[:1] != (T - 1,) and T > 0:
            raise InputError(
                f"{key} has shape {list(arrays[key].shape)}, but {T} frames have {T - 1} steps."
                " Row t must be of the step from frame t to frame t + 1."
            )
    if instruction is not None and (not isinstance(instruction, str) or "\0" in instruction):
        raise InputError(f"instruction must be a str without null characters, not {instruction!r:.60}")

    stored = Stored(
        [frames],
        arrays.get("action"),
        arrays.get("reward"),
        terminated=arrays.get("terminated"),
        states=arrays.get("state"),
        instruction=instruction,
    )
    episode = convert(stored, Reading()).episode
    if "state" in arrays and episode.states is None:
        raise InputError("state is NaN or infinite in some row")
