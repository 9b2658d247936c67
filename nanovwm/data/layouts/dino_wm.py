"""Read the data sets of DINO-WM: PushT, PointMaze and Wall.

    obses/episode_NNN.mp4 or .pth     the frames of episode N: a video, or a tensor in 0..255
    actions.pth                       [E, longest, A], padded at the end. PushT has rel_actions.pth
    states.pth                        [E, longest, S], likewise
    seq_lengths.pth                   [E], if the frames are padded too

Action t leads from frame t. PushT's seq_lengths.pkl is a pickle, so it is never read: its videos give the lengths.

Shapes: E episodes, T frames, A action size, S state size.
"""

import pickle
import re
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import torch

from ...messages import InputError, brief, note
from ..episodes import HELD_OUT_SPLITS, Entry, Stored, check_array
from ..frame_arrays import is_pictures
from .videos import decode_video

ACTIONS = ("actions.pth", "rel_actions.pth", "abs_actions.pth")  # the first that exists is used, as the authors do
STATES = "states.pth"
LENGTHS = "seq_lengths.pth"
EPISODE = re.compile(r"episode_(\d+)\.(mp4|pth)")


def is_data_set(folder: Path) -> bool:
    return (folder / "obses").is_dir() and any((folder / name).is_file() for name in ACTIONS)


def load_array(path: Path) -> np.ndarray:
    """Return the one tensor in a .pth file. It is memory-mapped, unless the file has PyTorch's older format."""
    try:
        stored = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        tensor = torch.as_tensor(stored).detach()  # the lengths may be a list
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path.name} is damaged, or holds objects that are never unpickled. Save a tensor."
        ) from error
    except Exception as error:  # a damaged file can raise any kind of exception
        raise InputError(f"{path.name} is damaged, or is not one tensor ({brief(error)}). Copy it again.") from error
    if tensor.dtype == torch.bfloat16:  # NumPy has no such type
        tensor = tensor.float()
    array = tensor.numpy()
    check_array(path.name, array.shape, array.dtype)
    return array


class Reader:
    """Holds the tensors that all the episodes of a data set share."""

    def __init__(self, folder: Path) -> None:
        self.actions_name = next(name for name in ACTIONS if (folder / name).is_file())
        self.files = [folder / name for name in (self.actions_name, STATES, LENGTHS) if (folder / name).is_file()]
        arrays = {file.name: load_array(file) for file in self.files}
        self.actions = arrays[self.actions_name]
        self.states = arrays.get(STATES)
        self.lengths = arrays.get(LENGTHS)

        for name, array in arrays.items():
            has_its_axes = array.ndim == 1 if name == LENGTHS else array.ndim >= 2
            if not has_its_axes or len(array) != len(self.actions):
                need = "[episodes]" if name == LENGTHS else "[episodes, longest, size]"
                found = f"{name} has the shape {list(array.shape)}"
                raise InputError(f"{found}. It must be {need}, with as many episodes as {self.actions_name}.")

    def open(self, number: int, file: Path) -> Stored:
        """Load episode `number`, whose frames are in `file`, without its padding."""
        if number >= len(self.actions):
            raise InputError(f"has no actions: {self.actions_name} holds only {len(self.actions)} episodes")
        actions = self.actions[number]  # [longest, A]
        frames = self._read_frames(file, most=len(actions) + 1)

        T = len(frames)
        notes = []
        if self.lengths is not None:
            T = int(self.lengths[number])
            if T not in range(1, len(frames) + 1):
                raise InputError(f"has {len(frames)} frames, but {LENGTHS} gives it {T}. Copy the data set again.")
        elif len(np.unique(actions[T:].astype(np.float32), axis=0)) > 1:
            notes.append("the actions go on after the last frame, and don't look like padding: frames may be missing")
        if len(actions) + 1 < T:
            raise InputError(f"has more frames than the {len(actions)} rows of {self.actions_name} can lead to")

        states = None
        if self.states is not None:
            if len(self.states[number]) + 1 == T:  # the last frame has neither a state nor an action
                T -= 1
            states = self.states[number, :T]
            states = states.reshape(len(states), -1)
        return Stored(
            [frames[:T]],
            actions[:T].copy(),
            action_names=self.actions_name,
            states=states,
            state_names=STATES,
            notes=tuple(notes),
        )

    def _read_frames(self, file: Path, most: int) -> np.ndarray:
        """Return an episode's frames, with any padding. A video is decoded until it is seen to have over `most`."""
        if file.suffix == ".pth":
            frames = load_array(file)
            if not is_pictures(frames.shape, frames.dtype):
                raise InputError(f"has the shape {list(frames.shape)}. Save frames as [T, H, W, 3] or [T, 3, H, W].")
            return frames
        decoded = []
        for frame in decode_video(file):  # [1, H, W, 3]
            decoded.append(frame)
            check_array(file.name, (len(decoded), *frame.shape[1:]), frame.dtype)
            if len(decoded) > most:
                break
        if not decoded:
            raise InputError("has no frames")
        return np.concatenate(decoded)


def list_episodes(folder: Path, camera: str | None) -> list[Entry]:
    """Return an Entry for each episode in obses/. There is only one camera, so `camera` is ignored."""
    reader = Reader(folder)
    files = {}
    for file in sorted((folder / "obses").iterdir()):  # .pth sorts last, so a tensor wins over its preview video
        match = EPISODE.fullmatch(file.name)
        if match:
            files[int(match[1])] = file
    if not files:
        raise InputError("has no obses/episode_NNN.mp4 or obses/episode_NNN.pth. Copy the data set again.")
    missing = [number for number in range(len(reader.actions)) if number not in files]
    if missing:
        note(f"{folder}: obses/ lacks {len(missing):,} of the episodes, such as {missing[0]}. Reading the others.")

    held_out = folder.absolute().name.lower() in HELD_OUT_SPLITS  # PushT has the folders train/ and val/
    entries = []
    for number, file in files.items():
        read = partial(reader.open, number, file)
        entries.append(Entry(file, "DINO-WM", (file, *reader.files), read, held_out=held_out))
    return entries
