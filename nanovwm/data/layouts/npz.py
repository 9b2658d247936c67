"""Read an episode from an .npz file: iVideoGPT's data sets, and the replay buffers of DrQ-v2 and Dreamer.

An .npz is a zip archive of .npy files. We read their headers first and load only the arrays that we need, so a
pickled or oversized array beside them does no harm.
"""

import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from ...messages import InputError
from ..episodes import ACTION_KEYS, REWARD_KEYS, Alignment, Stored, check_array, choose_camera, find_key, is_pictures

MAX_DEFLATE_RATIO = 1032  # zip's deflate can't compress anything by more than this


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    """Return the shape and dtype of an .npy file."""
    version = np.lib.format.read_magic(file)
    if version == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(file)
    return shape, dtype


def read_array(file: IO[bytes], key: str, size: int) -> np.ndarray:
    """Load an .npy file of `size` bytes. The header is checked first, so a false shape can't allocate any memory."""
    shape, dtype = read_header(file)
    check_array(key, shape, dtype)
    if math.prod(shape) * dtype.itemsize > size:
        raise InputError(f"is damaged: {key} claims the shape {list(shape)} but holds less")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def _read_member(archive: zipfile.ZipFile, key: str, archive_size: int) -> np.ndarray:
    info = archive.getinfo(f"{key}.npy")
    size = info.file_size
    if info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the archive's record may be false too
        size = min(size, MAX_DEFLATE_RATIO * archive_size)
    with archive.open(info) as file:
        return read_array(file, key, size)


def open_npz(path: Path, camera: str | None) -> Stored:
    """Load one camera of the episode, with its actions and rewards."""
    with zipfile.ZipFile(path) as archive:
        headers = {}
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as file:
                    headers[name.removesuffix(".npy")] = read_header(file)

        cameras = [key for key, (shape, dtype) in headers.items() if is_pictures(shape, dtype)]
        if not cameras:
            found = ", ".join(f"{key} {list(shape)}" for key, (shape, _) in headers.items()) or "nothing"
            raise InputError(f"has no frames such as [T, H, W, 3] or [T, 3, H, W]. It holds {found:.200}.")
        camera = choose_camera(cameras, camera)
        action_key = find_key(headers, ACTION_KEYS)
        reward_key = find_key(headers, REWARD_KEYS)

        archive_size = path.stat().st_size
        actions = None
        if action_key is not None:
            actions = _read_member(archive, action_key, archive_size)
        rewards = None
        if reward_key is not None:
            rewards = _read_member(archive, reward_key, archive_size)
        frames = _read_member(archive, camera, archive_size)

    # A replay buffer stores with each frame the action that led to it, so its row 0 is a dummy.
    is_replay_buffer = any(key.lower() in ("discount", "is_first") for key in headers)
    alignment: Alignment = "led_to" if is_replay_buffer else "leads_from"
    return Stored([frames], actions, rewards, camera, alignment)
