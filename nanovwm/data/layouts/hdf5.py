"""robomimic's and LIBERO's HDF5 files: `data/demo_N/obs/CAMERA`, with `actions` and `rewards` beside `obs`."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ...messages import InputError, import_extra
from ..episodes import ACTION_KEYS, REWARD_KEYS, Entry, Stored, check_array, choose_camera, find_key, is_pictures


def opened(path: Path) -> Any:
    return import_extra("h5py", "h5py", f"reading {path}").File(path, "r", locking=False)


def member(group: Any, *names: str) -> Any:
    key = find_key(group, names) if hasattr(group, "keys") else None
    return None if key is None else group[key]


def read(array: Any) -> np.ndarray:
    check_array(array.name, array.shape, array.dtype)
    return array[()]


def list_demos(path: Path, camera: str | None) -> list[Entry]:
    with opened(path) as file:
        demos = [name for name, demo in (member(file, "data") or {}).items() if hasattr(demo, "keys")]
        if not demos:
            raise InputError(f"has no groups data/demo_N, as robomimic writes. It holds {', '.join(file):.200}.")
        held_out: dict[str, bool] = {}
        for split in ("train", "valid"):
            if (listed := member(member(file, "mask"), split)) is not None:
                held_out |= dict.fromkeys(listed.asstr()[: len(demos)], split == "valid")
    return [Entry(path, "HDF5", (path,), partial(open_demo, path, d, camera), d, held_out.get(d)) for d in demos]


def open_demo(path: Path, name: str, camera: str | None) -> Stored:
    with opened(path) as file:
        demo = member(file, "data")[name]
        seen = member(demo, "obs", "observation", "observations") or {}
        cameras = [key for key, x in seen.items() if hasattr(x, "shape") and is_pictures(x.shape, x.dtype)]
        if not cameras:
            raise InputError("has no pictures under obs/. If it holds only states, render them first.")
        camera = choose_camera(cameras, camera)
        arrays = member(demo, *ACTION_KEYS), member(demo, *REWARD_KEYS)
        actions, rewards = (None if array is None else read(array) for array in arrays)
        return Stored([read(seen[camera])], actions, rewards, camera)
