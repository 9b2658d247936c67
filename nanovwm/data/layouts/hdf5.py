"""Read the HDF5 files of robomimic and LIBERO. A file holds many episodes, which they call demos.

data/demo_N/obs/CAMERA    frames
data/demo_N/actions
data/demo_N/rewards
mask/train, mask/valid    optional lists of demo names
"""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...messages import InputError, import_extra
from ..episodes import ACTION_KEYS, REWARD_KEYS, Entry, Stored, check_array, choose_camera, find_key, is_pictures


def open_file(path: Path) -> Any:
    h5py = import_extra("h5py", "h5py", f"reading {path}")
    return h5py.File(path, "r", locking=False)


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


def list_demos(path: Path, camera: str | None) -> list[Entry]:
    """Return an Entry for each demo, marked as held out or not if the file has its own split."""
    with open_file(path) as file:
        data = find_member(file, "data") or {}
        demos = [name for name, demo in data.items() if hasattr(demo, "keys")]
        if not demos:
            raise InputError(f"has no groups data/demo_N, as robomimic writes. It holds {', '.join(file):.200}.")

        masks = find_member(file, "mask")
        held_out: dict[str, bool] = {}
        for split in ("train", "valid"):
            mask = find_member(masks, split)
            if mask is None:
                continue
            for name in mask.asstr()[: len(demos)]:  # the slice bounds what a damaged file can make us load
                held_out[name] = split == "valid"

    entries = []
    for name in demos:
        read = partial(open_demo, path, name, camera)
        entries.append(Entry(path, layout="HDF5", files=(path,), open=read, part=name, held_out=held_out.get(name)))
    return entries


def open_demo(path: Path, name: str, camera: str | None) -> Stored:
    """Load one camera of the demo `name`, with its actions and rewards."""
    with open_file(path) as file:
        demo = find_member(file, "data")[name]
        observations = find_member(demo, "obs", "observation", "observations") or {}
        cameras = []
        for key, array in observations.items():
            if hasattr(array, "shape") and is_pictures(array.shape, array.dtype):
                cameras.append(key)
        if not cameras:
            raise InputError("has no pictures under obs/. If it holds only states, render them first.")
        camera = choose_camera(cameras, camera)

        actions = find_member(demo, *ACTION_KEYS)
        rewards = find_member(demo, *REWARD_KEYS)
        if actions is not None:
            actions = load_array(actions)
        if rewards is not None:
            rewards = load_array(rewards)
        frames = load_array(observations[camera])
        return Stored([frames], actions, rewards, camera)
