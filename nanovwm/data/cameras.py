"""Read several cameras of an episode as one. Every format's reader takes one camera, and is run once for each.

convert.py stacks the views from top to bottom into one frame, so nothing after it needs to know of cameras.
"""

from collections.abc import Sequence
from functools import partial

from ..messages import InputError
from .episodes import Camera, Entry, Stored

MAX_CAMERAS = 16


def checked_camera(camera: object) -> Camera:
    """Return a user's choice in one form: None, one name, or a tuple of two or more."""
    if camera is None or isinstance(camera, str):
        return camera
    if not isinstance(camera, list | tuple) or not all(isinstance(name, str) for name in camera):
        raise InputError(f"camera must be a name or a list of names, not {camera!r:.60}")
    if not 1 <= len(camera) <= MAX_CAMERAS:
        raise InputError(f"camera must name from 1 to {MAX_CAMERAS} cameras, not {len(camera)}")
    if len(set(camera)) < len(camera):
        raise InputError(f"camera names one of them twice: {', '.join(camera)}")
    return camera[0] if len(camera) == 1 else tuple(camera)


def view_count(camera: Camera) -> int:
    return len(camera) if isinstance(camera, tuple) else 1


def view_size(frame_size: tuple[int, int], camera: Camera) -> tuple[int, int]:
    """Return the height and width of each camera's part of a frame."""
    height, width = frame_size
    views = view_count(camera)
    if height % views:
        raise InputError(f"the model's frames are {height} pixels high, which {views} cameras can't share equally")
    return height // views, width


def joined_entries(cameras: Sequence[str], listings: Sequence[list[Entry]]) -> list[Entry]:
    """Return one entry for each episode, given the entries that were found for each of `cameras`."""
    by_name = [{entry.name: entry for entry in listing} for listing in listings]
    joined = []
    for entry in listings[0]:
        views = []
        for camera, found in zip(cameras, by_name, strict=True):
            # A data set that lacks the camera is listed as one entry, which fails with the cause.
            view = found.get(entry.name) or found.get(str(entry.path))
            views.append(view or entry._replace(open=partial(_lacks, camera)))
        files = tuple(dict.fromkeys(file for view in views for file in view.files))
        settings = "".join(view.settings for view in views)
        joined.append(entry._replace(files=files, open=partial(_open_views, cameras, views), settings=settings))
    return joined


def _lacks(camera: str) -> Stored:
    raise InputError(f"has no camera {camera!r}")


def _open_views(cameras: Sequence[str], views: Sequence[Entry]) -> Stored:
    opened = [view.open() for view in views]
    names = [stored.camera for stored in opened]
    if None in names:
        raise InputError(f"has only one camera, but {', '.join(cameras)} are asked for. Give --camera or data.camera.")
    if len(set(names)) < len(names):
        raise InputError(f"{', '.join(cameras)} are not all different cameras of it")
    notes = tuple(dict.fromkeys(text for stored in opened for text in stored.notes))
    return opened[0]._replace(other_views=tuple(opened[1:]), notes=notes)
