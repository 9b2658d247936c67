"""Read the HDF5 files of ALOHA and ACT. A file is one episode.

observations/images/CAMERA    frames, raw or as JPEG rows
observations/qpos             the state
action, base_action           one row per frame; only the mobile robot has a base
"""

from functools import partial
from pathlib import Path
from typing import Any

from ...messages import InputError
from ..episodes import Entry, Stored, choose_camera
from .hdf5 import arrays_under, is_camera, is_jpeg_rows, load_frames, load_joined, load_optional, open_file

LAYOUT = "ALOHA HDF5"
IMAGES = "observations/images"
PREVIEW_ENDINGS = ("_video", "_qpos")  # its scripts draw episode_0_video.mp4 and episode_0_qpos.png beside a file


def is_own(file: Any) -> bool:
    return hasattr(file.get(IMAGES), "keys")


def list_episodes(path: Path, camera: str | None) -> list[Entry]:
    return [Entry(path, LAYOUT, files=(path,), open=partial(open_episode, path, camera))]


def open_episode(path: Path, camera: str | None) -> Stored:
    with open_file(path) as file:
        cameras = {name: array for name, array in arrays_under(file[IMAGES]).items() if is_camera(array)}
        if not cameras:
            raise InputError(f"has no pictures under {IMAGES}")
        camera = choose_camera(list(cameras), camera)
        frames = load_frames(cameras[camera])
        notes: tuple[str, ...] = ()
        if is_jpeg_rows(cameras[camera]):
            frames = (frame[..., ::-1] for frame in frames)  # OpenCV encoded RGB as if it were BGR
            if not file.attrs.get("compress"):
                notes = ("red and blue are swapped as in ALOHA's JPEGs, though the attribute compress isn't set",)

        if "action" not in file:
            raise InputError("has no action, which ALOHA always stores")
        parts = {key: file[key] for key in ("action", "base_action") if key in file}
        return Stored(
            frames,
            load_joined(parts),
            camera=camera,
            action_names=" ".join(parts),
            states=load_optional(file["observations"], "qpos"),
            state_names="qpos",
            notes=notes,
        )
