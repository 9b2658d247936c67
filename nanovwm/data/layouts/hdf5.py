"""What the HDF5 formats share: finding and loading arrays, and frames that are stored raw or as JPEG rows."""

import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from ...formats.pictures import read_picture
from ...messages import InputError, import_extra
from ..episodes import MAX_FRAMES, check_array, find_key, natural_sort_key
from ..frame_arrays import is_pictures

JPEG_SIGNATURE = b"\xff\xd8"


def open_file(path: Path) -> Any:
    h5py = import_extra("h5py", "h5py", f"reading {path}")
    try:
        return h5py.File(path, "r", locking=False)  # network file systems may have no locks
    except OSError as error:
        if "locking" not in str(error):
            raise
    return h5py.File(path, "r")  # this process has the file open already, and HDF5 insists on the same setting


def find_member(group: Any, *names: str) -> Any:
    """Return the member of an HDF5 group that has one of `names`. Return None if it has none, or is not a group."""
    if not hasattr(group, "keys"):
        return None
    key = find_key(group, names)
    if key is None:
        return None
    return group[key]


def load_array(array: Any) -> np.ndarray:
    """Check an HDF5 dataset's type and size, then load all of it."""
    check_array(array.name, array.shape, array.dtype)
    return array[()]


def load_optional(group: Any, *names: str) -> np.ndarray | None:
    """Load the member that has one of `names`, if there is one."""
    member = find_member(group, *names)
    if member is None:
        return None
    return load_array(member)


def numbered_groups(group: Any, prefix: str) -> list[str]:
    """Return the names of the members that are called PREFIX_N."""
    return [name for name in group if re.fullmatch(rf"{prefix}_\d+", name)]


def arrays_under(member: Any) -> dict[str, Any]:
    """Return the arrays at any depth of a group, by their paths in it. An array itself is returned under its name."""
    if member is None:
        return {}
    if not hasattr(member, "keys"):
        return {member.name.rpartition("/")[2]: member}
    paths: list[str] = []
    member.visit(paths.append)
    paths.sort(key=natural_sort_key)
    return {path: member[path] for path in paths if not hasattr(member[path], "keys")}


def load_joined(arrays: dict[str, Any]) -> np.ndarray:
    """Load arrays of shape [T] or [T, columns], and return them side by side."""
    loaded = [load_array(array) for array in arrays.values()]
    if any(array.ndim not in (1, 2) or len(array) != len(loaded[0]) for array in loaded):
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items())
        raise InputError(f"needs one row per step in each of {shapes:.200}")
    return np.column_stack(loaded)


def load_step_actions(episode: Any, frames: int) -> tuple[np.ndarray, str]:
    """Load `actions` where the format has exactly one per step. Also return the names of its parts, if any."""
    parts = arrays_under(find_member(episode, "actions"))
    if not parts:
        raise InputError("has no actions, which its format always stores")
    actions = load_joined(parts)
    if len(actions) != frames - 1:
        raise InputError(f"has {len(actions)} rows of actions, but {frames} frames need {frames - 1}")
    names = " ".join(parts) if len(parts) > 1 else ""
    return actions, names


def is_jpeg_rows(array: Any) -> bool:
    """Return whether each row is one JPEG file: uint8 [T, L] padded with zeros, or [T] rows of varying length."""
    is_padded = array.ndim == 2 and array.dtype == np.uint8
    is_varying = array.ndim == 1 and (array.dtype.metadata or {}).get("vlen") == np.uint8
    if not (is_padded or is_varying) or array.size == 0:
        return False
    start = array[0, :2] if is_padded else array[0][:2]
    return start.tobytes() == JPEG_SIGNATURE


def is_camera(array: Any) -> bool:
    return array.shape is not None and (is_pictures(array.shape, array.dtype) or is_jpeg_rows(array))


def load_frames(array: Any) -> Iterable[np.ndarray]:
    """Return a camera's frames in chunks. JPEG rows are decoded as they are iterated over."""
    if not is_jpeg_rows(array):
        return [load_array(array)]
    if len(array) > MAX_FRAMES:
        raise InputError(f"{array.name} is over the limit of {MAX_FRAMES:,} frames")
    rows = array[()] if array.ndim == 1 else load_array(array)
    return (read_picture(io.BytesIO(row.tobytes()))[None] for row in rows)
