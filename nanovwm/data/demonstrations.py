"""Copy demonstrations as `collect` would have written them, so that they and collected episodes are one data set."""

from pathlib import Path
from typing import Any

import numpy as np

from ..formats.atomic import adding_to
from ..messages import InputError
from .environments import Environment
from .episodes import Camera
from .find import read_episodes
from .frame_arrays import Size, height_and_width, resize
from .write import DEFAULT_CAMERA, write_episode

MOST_CLIPPED = 0.75  # of an episode's numbers. If more are out of range, they are in other units


def copy_demonstrations(source: str, folder: Path, env: Any, size: Size, camera: Camera) -> None:
    """Write all the episodes of `source` to `folder`, or none. `env`, `size` and `camera` are as in `collect`."""
    cameras = [camera] if isinstance(camera, str) else list(camera or [DEFAULT_CAMERA])
    height, width = height_and_width(size)
    with Environment(env, (height, width)) as environment, adding_to(folder.parent) as staging:
        for number, episode in enumerate(read_episodes(source, camera)):
            if episode.actions is None or episode.rewards is None:
                raise InputError(f"demonstrations need actions and rewards, which {source} lacks")
            actions = _as_taken(episode.actions, environment, source)
            views = np.split(episode.frames, len(cameras), axis=1)
            frames = {name: resize(view, height, width) for name, view in zip(cameras, views, strict=True)}
            terminated = np.zeros(len(actions), bool) if episode.terminated is None else episode.terminated
            file = staging / folder.name / f"episode-{number:06}.npz"
            write_episode(file, frames, actions, episode.rewards, terminated, episode.states)


def _as_taken(asked: np.ndarray, environment: Environment, source: str) -> np.ndarray:
    """Return the actions `asked` [T, A], clipped. A script's may not be, and would widen a policy's range."""
    actions = environment.actions
    if asked.shape[1] == actions.size:
        taken = np.stack([actions.to_row(actions.from_row(row)) for row in asked])
        if np.mean(~np.isclose(taken, asked)) <= (0 if actions.choices else MOST_CLIPPED):
            return taken
    raise InputError(
        f"the actions in {source} have size {asked.shape[1]} and go from {asked.min():.3g} to {asked.max():.3g},"
        f" but {environment.name}'s are {actions.space!s:.200}"
    )
