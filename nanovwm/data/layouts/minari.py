"""Read Minari's data/main_data.hdf5. A dictionary or tuple of spaces is stored as a group of arrays.

episode_N/observations                        T rows, raw or JPEG
episode_N/actions, rewards, terminations      T - 1 rows
"""

from functools import partial
from pathlib import Path
from typing import Any

from ...messages import InputError
from ..episodes import Entry, Stored, choose_camera
from .hdf5 import arrays_under, is_camera, load_frames, load_optional, load_step_actions, numbered_groups, open_file

LAYOUT = "Minari HDF5"


def is_own(file: Any) -> bool:
    return bool(numbered_groups(file, "episode"))


def list_episodes(path: Path, camera: str | None) -> list[Entry]:
    with open_file(path) as file:
        names = numbered_groups(file, "episode")
    return [Entry(path, LAYOUT, (path,), open=partial(open_episode, path, name, camera), part=name) for name in names]


def open_episode(path: Path, name: str, camera: str | None) -> Stored:
    with open_file(path) as file:
        episode = file[name]
        observations = arrays_under(episode.get("observations"))
        cameras = {key.replace("/", "."): array for key, array in observations.items() if is_camera(array)}
        if not cameras:
            raise InputError("has no pictures among its observations. If it holds only states, render them first.")
        camera = choose_camera(list(cameras), camera)
        actions, action_names = load_step_actions(episode, len(cameras[camera]))
        return Stored(
            load_frames(cameras[camera]),
            actions,
            load_optional(episode, "rewards"),
            camera,
            action_names=action_names,
            terminated=load_optional(episode, "terminations"),
        )
