"""Read ManiSkill's HDF5 files. A demo may go on after `terminated` turns true, and is not cut there.

traj_N/obs/sensor_data/CAMERA/rgb         T frames
traj_N/obs/agent/qpos                     T states
traj_N/actions, rewards, terminated       T - 1 rows
"""

from functools import partial
from pathlib import Path
from typing import Any

from ...messages import InputError
from ..episodes import Entry, Stored, choose_camera
from .hdf5 import arrays_under, load_array, load_frames, load_optional, load_step_actions, numbered_groups, open_file

LAYOUT = "ManiSkill HDF5"
STATE = "agent/qpos"


def is_own(file: Any) -> bool:
    return bool(numbered_groups(file, "traj"))


def is_source_of(entry: Entry) -> bool:
    """Return whether an entry is from a ManiSkill file. One that is too damaged to list is known by its name."""
    if entry.layout:
        return entry.layout == LAYOUT
    return entry.path.suffix == ".h5" and entry.path.with_suffix(".json").is_file()


def list_episodes(path: Path, camera: str | None) -> list[Entry]:
    with open_file(path) as file:
        names = numbered_groups(file, "traj")
    return [Entry(path, LAYOUT, (path,), open=partial(open_episode, path, name, camera), part=name) for name in names]


def open_episode(path: Path, name: str, camera: str | None) -> Stored:
    with open_file(path) as file:
        demo = file[name]
        observations = arrays_under(demo.get("obs"))
        cameras = {key.split("/")[-2]: array for key, array in observations.items() if key.endswith("/rgb")}
        if not cameras:
            raise InputError(
                "has no pictures, as is usual for a download. Replay it with"
                " `python -m mani_skill.trajectory.replay_trajectory --obs-mode rgb --save-traj`."
            )
        camera = choose_camera(list(cameras), camera)
        actions, action_names = load_step_actions(demo, len(cameras[camera]))
        states = None
        if STATE in observations:
            states = load_array(observations[STATE])
        return Stored(
            load_frames(cameras[camera]),
            actions,
            load_optional(demo, "rewards"),
            camera,
            action_names=action_names,
            terminated=load_optional(demo, "terminated"),
            states=states,
            state_names=STATE,
        )
