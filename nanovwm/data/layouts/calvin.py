"""Read CALVIN, in which every step is a file of its own.

training/episode_0000123.npz      step 123: rgb_static, rgb_gripper, rel_actions, robot_obs
training/ep_start_end_ids.npy     [N, 2]: each episode's first and last step, both included
validation/                       likewise, and held out

Its instructions are in a pickle, so they are not read.
"""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from ...messages import InputError, brief
from ..episodes import MAX_FRAMES, Entry, Stored, choose_camera, failed_entry
from .npz import Archive, read_npy

INDEX = "ep_start_end_ids.npy"
STEP_NAME = re.compile(r"episode_(\d+)\.npz")


def list_episodes(folder: Path, camera: str | None) -> list[Entry]:
    """Return an Entry for each episode of one split's folder."""
    borders = read_npy(folder / INDEX)
    if borders.ndim != 2 or borders.shape[1] != 2 or len(borders) == 0 or borders.dtype.kind not in "iu":
        found = f"{borders.dtype} {list(borders.shape)}"
        raise InputError(f"{INDEX} holds {found}, and not the first and last step of one or more episodes")

    step_files = {}
    for path in folder.iterdir():
        name = STEP_NAME.fullmatch(path.name)
        if name is not None:
            step_files[int(name[1])] = path

    held_out = folder.resolve().name == "validation"
    entries = []
    for first, last in borders.tolist():
        part = f"steps {first} to {last}"
        try:
            files = _files_of(range(first, last + 1), step_files)
        except InputError as error:
            entries.append(failed_entry(folder, error, part))
            continue
        entries.append(Entry(folder, "CALVIN", files, partial(open_episode, files, camera), part, held_out))
    return entries


def _files_of(steps: range, step_files: dict[int, Path]) -> tuple[Path, ...]:
    if not 0 < steps.stop - steps.start <= MAX_FRAMES:
        raise InputError(f"{INDEX} must give an episode from 1 to {MAX_FRAMES:,} steps")
    for step in steps:
        if step not in step_files:
            raise InputError(f"the file of step {step} is missing")
    return tuple(step_files[step] for step in steps)


def _load(file: Path, *keys: str) -> list[np.ndarray]:
    try:
        archive = Archive(file)
        return [archive.load(key) for key in keys]
    except Exception as error:  # zipfile raises all kinds, and none says which of the episode's files it is about
        raise InputError(f"{file.name} is damaged ({brief(error)})") from error


def open_episode(files: Sequence[Path], camera: str | None) -> Stored:
    """Load an episode's actions and states. Its frames are loaded as they are iterated over."""
    steps = [_load(file, "rel_actions", "robot_obs") for file in files]  # `actions` is the same as an absolute pose
    actions = np.stack([action for action, _ in steps])
    states = np.stack([state for _, state in steps])

    cameras = [key for key, shape in Archive(files[0]).shapes.items() if len(shape) == 3 and shape[2] == 3]
    if not cameras:
        raise InputError(f"{files[0].name} has no picture such as rgb_static [H, W, 3]")
    chosen = choose_camera(cameras, camera)
    frames = (np.stack(_load(file, chosen)) for file in files)
    return Stored(frames, actions, None, chosen, action_names="rel_actions", states=states, state_names="robot_obs")
