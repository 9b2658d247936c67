"""Read one episode from an .npz file, in the layouts that people have. docs/data.md lists them.

Whatever the layout, `actions[t]` and `rewards[t]` of the result belong to the step from frame t to frame t + 1.
"""

import hashlib
import math
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..messages import InputError, brief

MAX_ARRAY_BYTES = 8 << 30
DAMAGE = (OSError, ValueError, EOFError, NotImplementedError, RuntimeError, zipfile.BadZipFile, zlib.error)


@dataclass(frozen=True)
class Episode:
    frames: np.ndarray  # uint8 [T, H, W, 3]
    actions: np.ndarray | None = None  # float32 [T - 1, A]
    rewards: np.ndarray | None = None  # float32 [T - 1]

    def fingerprint(self) -> str:
        """Recognises an episode after its file was moved or renamed."""
        parts = [self.frames[0], self.frames[len(self.frames) // 2], self.frames[-1], self.actions]
        return hashlib.sha256(b"".join(part.tobytes() for part in parts if part is not None)).hexdigest()[:12]


class Archive:
    """The arrays of an .npz. Headers are read first, so an unused or pickled array is never loaded."""

    def __init__(self, file: zipfile.ZipFile) -> None:
        self.file = file
        self.headers: dict[str, tuple[tuple[int, ...], np.dtype]] = {}
        for name in file.namelist():
            if name.endswith(".npy"):
                with file.open(name) as member:
                    old = np.lib.format.read_magic(member) == (1, 0)
                    read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
                    shape, _, dtype = read(member)
                self.headers[name.removesuffix(".npy")] = shape, dtype

    def find(self, *names: str) -> str | None:
        found = [key for key in self.headers if key.lower() in names]
        if len(found) > 1:
            raise InputError(f"has both {found[0]} and {found[1]}. Keep one.")
        return found[0] if found else None

    def cameras(self) -> list[str]:
        return [
            key
            for key, (shape, dtype) in self.headers.items()
            if len(shape) == 4 and dtype.kind in "uif" and (shape[3] == 3 or shape[1] % 3 == 0)
        ]

    def read(self, key: str) -> np.ndarray:
        shape, dtype = self.headers[key]
        if dtype.kind not in "buif":
            raise InputError(f"{key} holds {dtype} values. Save it as an array of numbers; pickles are never read.")
        size = math.prod(shape) * dtype.itemsize
        if size > MAX_ARRAY_BYTES:
            raise InputError(
                f"{key} {list(shape)} is over the limit of {MAX_ARRAY_BYTES >> 30} GiB. Split the episode."
            )
        if size > self.file.getinfo(f"{key}.npy").file_size:
            raise InputError(f"is damaged: {key} claims the shape {list(shape)} but holds less")
        with self.file.open(f"{key}.npy") as member:
            return np.lib.format.read_array(member, allow_pickle=False)


def read_episode(path: str | Path, camera: str | None = None) -> Episode:
    """Read the .npz at `path`. `camera` names the array of frames, and is needed if there are several."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"{path}: {'is a folder' if path.is_dir() else 'no such file'}. Give an episode's .npz file.")
    try:
        with zipfile.ZipFile(path) as file:
            return parse(Archive(file), camera)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except DAMAGE as error:
        raise InputError(f"{path} is not a readable .npz file ({brief(error)}). Save it with numpy.savez.") from error


def parse(archive: Archive, camera: str | None) -> Episode:
    cameras = archive.cameras()
    if not cameras:
        found = ", ".join(f"{key} {list(shape)}" for key, (shape, _) in archive.headers.items()) or "nothing"
        raise InputError(f"has no frames [T, H, W, 3] or [T, 3k, H, W]. It holds {found:.200}.")
    if camera is None and len(cameras) > 1:
        raise InputError(f"has several cameras: {', '.join(cameras)}. Choose one with --camera or data.camera.")
    if camera is not None and camera not in cameras:
        raise InputError(f"has no camera {camera!r}. Choose from {', '.join(cameras)} with --camera or data.camera.")
    frames = as_frames(archive.read(key := camera or cameras[0]), key)

    # Replay buffers (DrQ-v2, Dreamer) store with each frame what led to it, so their row 0 is a dummy.
    led_to = archive.find("discount") is not None or archive.find("is_first") is not None
    actions = read_steps(archive, archive.find("action", "actions"), len(frames), led_to)
    rewards = read_steps(archive, archive.find("reward", "rewards"), len(frames), led_to)
    if rewards is not None and rewards.shape[1] != 1:
        raise InputError(f"has {rewards.shape[1]} rewards a step. Save one.")
    return Episode(frames, actions, None if rewards is None else rewards[:, 0])


def as_frames(array: np.ndarray, key: str) -> np.ndarray:
    if array.size == 0:
        raise InputError(f"{key} is empty: its shape is {list(array.shape)}")
    if array.shape[3] != 3:  # channels first; of k stacked frames the newest is last
        array = array[:, -3:].transpose(0, 2, 3, 1)
    if array.dtype != np.uint8:
        low, high = array.min(), array.max()
        if array.dtype.kind == "f" and low >= 0 and high <= 1:
            array = np.rint(array.astype(np.float32) * 255)
        elif not (low >= 0 and high <= 255 and (array.dtype.kind != "f" or np.array_equal(array, np.rint(array)))):
            raise InputError(f"{key} runs from {low:g} to {high:g}. Save pixels as whole 0..255, or floats in 0..1.")
    return np.ascontiguousarray(array, dtype=np.uint8)


def read_steps(archive: Archive, key: str | None, frames: int, led_to: bool) -> np.ndarray | None:
    """The array `key` as [frames - 1, columns]: one row a step."""
    if key is None:
        return None
    rows = archive.read(key)
    if rows.ndim not in (1, 2) or len(rows) not in (frames, frames - 1) or 0 in rows.shape[1:]:
        raise InputError(f"{key} has shape {list(rows.shape)}, but {frames} frames need {frames} or {frames - 1} rows.")
    first = int(led_to and len(rows) == frames)
    with np.errstate(over="ignore"):  # too large for float32 becomes infinite, and is refused below
        rows = (rows[:, None] if rows.ndim == 1 else rows)[first : first + frames - 1].astype(np.float32)
    if len(bad := np.flatnonzero(~np.isfinite(rows).all(1))):
        raise InputError(f"{key} is NaN or infinite in row {bad[0] + first}. Mend the row, or leave the episode out.")
    return rows
