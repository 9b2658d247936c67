"""Read the HDF5 files of robomimic and LIBERO. A file holds many episodes, which they call demos.

data/demo_N/obs/CAMERA    frames, and beside them the parts of the robot's state
data/demo_N/actions       one row per frame, as in rewards and dones
mask/train, mask/valid    optional lists of demo names

robomimic records each frame before its row's action, and LIBERO after it. Copies of LIBERO that were replayed with
OpenVLA's script have its keys and robomimic's order. So only the attributes of `data` tell the two apart.
"""

import json
from functools import partial
from pathlib import Path
from typing import Any

from ...messages import InputError
from ..episodes import ACTION_KEYS, REWARD_KEYS, Entry, Stored, choose_camera
from .hdf5 import find_member, is_camera, load_frames, load_joined, load_optional, open_file

STATE_PARTS = (  # `states`, beside `obs`, is the simulator's and not the robot's
    ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos"),
    ("ee_states", "gripper_states"),
)


def is_own(file: Any) -> bool:
    return bool(_demo_names(file))


def _demo_names(file: Any) -> list[str]:
    data = find_member(file, "data")
    if not hasattr(data, "keys"):
        return []
    return [name for name, demo in data.items() if hasattr(demo, "keys")]


def _is_libero(data: Any) -> bool:
    return "bddl_file_name" in data.attrs or "problem_info" in data.attrs


def list_demos(path: Path, camera: str | None) -> list[Entry]:
    """Return an Entry for each demo, marked as held out or not if the file has its own split."""
    with open_file(path) as file:
        demos = _demo_names(file)
        if not demos:
            raise InputError(f"has no groups data/demo_N, as robomimic writes. It holds {', '.join(file):.200}.")
        layout = "LIBERO HDF5" if _is_libero(find_member(file, "data")) else "robomimic HDF5"

        masks = find_member(file, "mask")
        held_out: dict[str, bool] = {}
        for split in ("train", "valid"):
            mask = find_member(masks, split)
            if mask is None or len(mask) == 0:
                continue
            for name in mask.asstr()[: len(demos)]:  # the slice bounds what a damaged file can make us load
                held_out[name] = split == "valid"

    entries = []
    for name in demos:
        read = partial(open_demo, path, name, camera)
        entries.append(Entry(path, layout, files=(path,), open=read, part=name, held_out=held_out.get(name)))
    return entries


def open_demo(path: Path, name: str, camera: str | None) -> Stored:
    """Load one camera of the demo `name`, with its other arrays."""
    with open_file(path) as file:
        data = find_member(file, "data")
        demo = data[name]
        observations = find_member(demo, "obs", "observation", "observations") or {}
        arrays = {key: array for key, array in observations.items() if hasattr(array, "shape")}
        cameras = [key for key, array in arrays.items() if is_camera(array)]
        if not cameras:
            raise InputError("has no pictures under obs/. If it holds only states, render them first.")
        camera = choose_camera(cameras, camera)

        actions = load_optional(demo, *ACTION_KEYS)
        rewards = load_optional(demo, *REWARD_KEYS)
        stored = Stored(load_frames(arrays[camera]), actions, rewards, camera)
        for keys in STATE_PARTS:
            if all(key in arrays for key in keys):
                states = load_joined({key: arrays[key] for key in keys})
                stored = stored._replace(states=states, state_names=" ".join(keys))
        if not _is_libero(data):
            return stored  # its `dones` may mean success, or only the last row
        return stored._replace(alignment="led_to", terminated=load_optional(demo, "dones"), instruction=_task(data))


def _task(data: Any) -> str | None:
    """Return LIBERO's instruction. Some of its files have it in quotes, or as a list of pieces."""
    problem = json.loads(data.attrs.get("problem_info", "{}"))
    instruction = problem.get("language_instruction")
    if instruction is None:
        return None
    return "".join(instruction).strip('"')
