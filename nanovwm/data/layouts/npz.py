"""One episode an .npz: iVideoGPT's files, and the replay buffers of DrQ-v2 and Dreamer."""

import math
import zipfile
from pathlib import Path
from typing import IO

import numpy as np

from ...messages import InputError
from ..episodes import ACTION_KEYS, REWARD_KEYS, Stored, check_array, choose_camera, find_key, is_pictures


def read_header(file: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    old = np.lib.format.read_magic(file) == (1, 0)
    shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(file)
    return shape, dtype


def read_array(file: IO[bytes], key: str, size: int) -> np.ndarray:
    """An .npy of `size` bytes. Its header is checked first, so a false one can't take any memory."""
    shape, dtype = read_header(file)
    check_array(key, shape, dtype)
    if math.prod(shape) * dtype.itemsize > size:
        raise InputError(f"is damaged: {key} claims the shape {list(shape)} but holds less")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


def open_npz(path: Path, camera: str | None) -> Stored:
    """Only the arrays in use are loaded, so a pickled one beside them does no harm."""
    with zipfile.ZipFile(path) as archive:
        headers = {}
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as file:
                    headers[name.removesuffix(".npy")] = read_header(file)

        def read(key: str) -> np.ndarray:
            info = archive.getinfo(f"{key}.npy")
            # The archive may lie about the size too, but deflating shrinks nothing more than 1,032 times.
            possible = 1032 * path.stat().st_size if info.compress_type <= zipfile.ZIP_DEFLATED else info.file_size
            with archive.open(info) as file:
                return read_array(file, key, min(info.file_size, possible))

        if not (cameras := [key for key, header in headers.items() if is_pictures(*header)]):
            found = ", ".join(f"{key} {list(shape)}" for key, (shape, _) in headers.items()) or "nothing"
            raise InputError(f"has no frames such as [T, H, W, 3] or [T, 3, H, W]. It holds {found:.200}.")
        camera = choose_camera(cameras, camera)
        keys = find_key(headers, ACTION_KEYS), find_key(headers, REWARD_KEYS)
        actions, rewards = (None if key is None else read(key) for key in keys)
        # A replay buffer stores with each frame what led to it, so its row 0 is a dummy.
        replay_buffer = any(key.lower() in ("discount", "is_first") for key in headers)
        return Stored([read(camera)], actions, rewards, camera, "led_to" if replay_buffer else "leads_from")
