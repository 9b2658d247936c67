"""Check that the episodes which collect.py is about to record fit those that their folder already holds.

They must have the same cameras, frame size and actions, or the folder could not be trained on as one data set. The
actions are checked apart from the rest, because they are known only once a process has made the environment.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..messages import InputError
from .convert import Converted
from .environments import Actions, Environment
from .episodes import NO_CAMERA, Episode, Reading
from .find import blaming, entries_under, read_entry
from .layouts.npz import COLLECTED_NAME, Archive
from .write import DEFAULT_CAMERA

RECORD = "collect.json"  # describes the action space


class Earlier(NamedTuple):
    """What new episodes take over from those in the folder, so that a run on the folder can go on with both."""

    actions: tuple[str, ...]  # descriptions: of the rows, and then of the space if it is known
    state_columns: tuple[str, ...]  # empty if they have no names
    has_choices: bool  # whether they record the number of discrete actions


def next_number(folder: Path) -> int:
    matches = [COLLECTED_NAME.fullmatch(file.name) for file in folder.iterdir()]
    return max((int(match[1]) + 1 for match in matches if match), default=0)


def check_folder(folder: Path, size: tuple[int, int], cameras: tuple[str, ...]) -> Earlier | None:
    """Refuse a folder with other cameras or another size. Return None if it has no episodes."""
    _check_cameras(folder, cameras)
    first = _first_episode(folder, cameras[0] if cameras else None)
    if first is None:
        return None
    height, width = first.episode.frames.shape[1:3]
    if (height, width) != size:
        raise InputError(
            f"{folder} has frames of {width}×{height}, not {size[1]}×{size[0]}."
            f" Use --size {height} {width} (height, width), or another folder."
        )
    actions = _folder_actions(folder, first.episode)
    return Earlier(actions, tuple(first.stored.state_columns.split()), first.stored.choices > 0)


def _folder_actions(folder: Path, episode: Episode) -> tuple[str, ...]:
    if episode.actions is None:
        return ("no actions",)
    kind = _describe_rows(episode.actions.shape[1], is_discrete=episode.actions.dtype.kind != "f")
    if not (folder / RECORD).is_file():
        return (kind,)
    with blaming(folder / RECORD):
        return kind, str(json.loads((folder / RECORD).read_text())["actions"])


def check_actions(folder: Path, folder_actions: tuple[str, ...], environment: Environment) -> None:
    """Refuse an environment whose actions differ from `folder_actions`, which `check_folder` returned."""
    actions = environment.actions
    kind = _describe_rows(actions.size, is_discrete=actions.choices > 0)
    for theirs, ours in zip(folder_actions, (kind, describe_space(actions)), strict=False):
        if theirs != ours:
            raise InputError(f"{folder} has {theirs:.200}, but {environment.name} has {ours:.200}. Use another folder.")


def _check_cameras(folder: Path, cameras: tuple[str, ...]) -> None:
    """Refuse a folder whose first .npz episode has other cameras. Their order and letter case don't count."""
    file, theirs = _first_cameras(folder)
    if file is None:
        return
    if not cameras and not COLLECTED_NAME.fullmatch(file.name):
        # Another program wrote it. Any name will do, if training finds the camera without being told.
        views = [name for name in theirs if not NO_CAMERA.search(name)]
        if len(views) <= 1:
            return
    ours = cameras or (DEFAULT_CAMERA,)
    if {name.lower() for name in theirs} != {name.lower() for name in ours}:
        fix = "Name no camera" if theirs == [DEFAULT_CAMERA] else f"Use --camera {' '.join(theirs)}"
        raise InputError(
            f"{folder} has the cameras [{', '.join(theirs)}], not [{', '.join(ours)}]. {fix}, or use another folder."
        )


def _first_cameras(folder: Path) -> tuple[Path | None, list[str]]:
    """Return the first .npz file of episodes whose headers can be read, and the names of its cameras."""
    for entry in entries_under(folder, camera=None):
        if entry.path.suffix.lower() == ".npz" and entry.layout:  # a damaged file has no layout
            cameras = Archive(entry.path).cameras()
            if cameras:
                return entry.path, cameras
    return None, []


def _first_episode(folder: Path, camera: str | None) -> Converted | None:
    """Return the first episode that can be read. Training skips damaged ones too."""
    for entry in entries_under(folder, camera):
        with suppress(InputError):
            return read_entry(entry, Reading())
    return None


def _describe_rows(size: int, is_discrete: bool) -> str:
    return "discrete actions" if is_discrete else f"continuous actions of size {size}"


def describe_space(actions: Actions) -> str:
    if actions.choices:
        return f"{actions.choices} discrete actions"
    low = ", ".join(f"{value:g}" for value in actions.low)
    high = ", ".join(f"{value:g}" for value in actions.high)
    return f"actions from [{low}] to [{high}]"
