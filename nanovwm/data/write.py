"""Write an episode as an .npz file, which is how data in any other format gets in.

Shapes: T frames, H height, W width, A action size, S state size.
"""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from ..formats.atomic import replacing
from ..messages import InputError, brief
from .convert import convert
from .episodes import ACTION_KEYS, REWARD_KEYS, Reading, Stored, check_array
from .layouts.npz import AGENT_PREFIXES, COLLECT_PREFIX, FLAT_KEYS, INSTRUCTION_KEYS, STATE_KEYS, TERMINAL_KEYS
from .layouts.npz_streams import LASTING_KEYS

DEFAULT_CAMERA = "image"  # the key of frames that were given no name
# No camera can have these names: the .npz reader gives them another meaning.
RESERVED_KEYS = {
    *ACTION_KEYS,
    *REWARD_KEYS,
    *STATE_KEYS,
    *INSTRUCTION_KEYS,
    *TERMINAL_KEYS,
    *FLAT_KEYS,
    *LASTING_KEYS,
    "discount",
    "is_first",
    "file",  # these two are np.savez_compressed's own arguments
    "allow_pickle",
}


def write_episode(
    file: str | Path,
    frames: ArrayLike | Mapping[str, ArrayLike],
    actions: ArrayLike | None,
    rewards: ArrayLike | None = None,
    terminated: ArrayLike | None = None,
    states: ArrayLike | None = None,
    instruction: str | None = None,
    *,
    extras: Mapping[str, ArrayLike] | None = None,
) -> None:
    """Write an episode to the .npz `file`, so that `read_episode` gives it back unchanged. The file is replaced whole.

    `frames` is uint8 [T, H, W, 3], and `states` is [T, S]. `actions` [T - 1, A], `rewards` [T - 1] and `terminated`
    [T - 1] have one row per step: row t is of the step from frame t to frame t + 1. One column of integers from 0 is
    a discrete action. All other numbers are kept as float32.

    For several cameras, `frames` is a dict from each one's name to its frames. `read_episode(file, name)` reads one.
    `extras` are further arrays, which are saved unchecked.
    """
    path = Path(file).expanduser()
    if not isinstance(frames, Mapping):
        frames = {DEFAULT_CAMERA: frames}
    given = {"action": actions, "reward": rewards, "terminated": terminated, "state": states}
    try:
        if path.suffix.lower() != ".npz":
            raise InputError("its name must end in .npz")
        check_camera_names(frames)
        views = {camera: _as_array(camera, view) for camera, view in frames.items()}
        arrays = {key: _as_array(key, value) for key, value in given.items() if value is not None}
        _check_views(views)
        for view in views.values():
            _check(view, arrays, instruction)
    except InputError as error:
        raise InputError(f"{path} was not written: {error}") from error

    if instruction is not None:
        arrays["instruction"] = np.array(instruction)
    with replacing(path) as temporary, temporary.open("wb") as stream:
        np.savez_compressed(stream, allow_pickle=False, **views, **arrays, **(extras or {}))


def check_camera_names(cameras: Collection[str]) -> None:
    """Refuse names under which an .npz file would not give the cameras' frames back."""
    if not cameras:
        raise InputError("there are no cameras. Name at least one.")
    seen = set()
    for camera in cameras:
        if not isinstance(camera, str) or not camera or not camera.isprintable():
            raise InputError(f"a camera's name must be a printable str, such as 'wrist' or '0', not {camera!r:.60}")
        if camera.lower() in RESERVED_KEYS or camera.startswith((*AGENT_PREFIXES, COLLECT_PREFIX)):
            raise InputError(
                f"a camera can't be named {camera!r}, which has another meaning in an .npz episode."
                f" Use another name, such as 'observation.{camera}'."
            )
        if camera.lower() in seen:
            raise InputError(f"the camera {camera!r} is named twice, if letter case is ignored. Name each one once.")
        seen.add(camera.lower())


def _as_array(key: str, value: ArrayLike) -> np.ndarray:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:  # such as rows of unequal length, or a tensor on a GPU
        raise InputError(f"{key} is not an array ({brief(error)})") from error
    check_array(key, array.shape, array.dtype)
    return array


def _check_views(views: dict[str, np.ndarray]) -> None:
    for camera, view in views.items():
        if view.dtype != np.uint8 or view.ndim != 4 or view.shape[3] != 3:
            what = "frames" if len(views) == 1 else f"{camera}'s frames"
            raise InputError(f"{what} must be uint8 [T, H, W, 3], not {view.dtype} {list(view.shape)}")
    if len({len(view) for view in views.values()}) > 1:
        lengths = ", ".join(f"{camera} has {len(view)}" for camera, view in views.items())
        raise InputError(f"the cameras differ in their number of frames: {lengths}. Record them at the same times.")


def _check(frames: np.ndarray, arrays: dict[str, np.ndarray], instruction: str | None) -> None:
    """Refuse what would not be read back as it was given."""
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
