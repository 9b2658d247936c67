"""Read the data sets of Ctrl-World, which are made from DROID.

    annotation/SPLIT/ID.json        one episode: its `states` [T, 7], its `texts`, and the paths of its `videos`
    videos/SPLIT/ID/CAMERA.mp4      one video for each camera

The authors condition on the pose that a frame shows, so the action of step t is `states[t + 1]`. The `action.*` lists
run at three times the video's rate, and are not read.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath

import numpy as np

from ...formats.weights import read_json
from ...messages import InputError
from ..episodes import HELD_OUT_SPLITS, Entry, Stored, choose_camera
from .videos import decode_video

ANNOTATIONS = "annotation/*/[!.]*.json"


def video_folder(root: Path, annotation: Path) -> Path:
    return root / "videos" / annotation.parent.name / annotation.stem


def is_data_set(folder: Path) -> bool:
    """Return whether annotation/ describes episodes in videos/. Other data sets use these two names as well."""
    if not (folder / "videos").is_dir():
        return False
    for annotation in folder.glob(ANNOTATIONS):
        if video_folder(folder, annotation).is_dir() or b'"video_path"' in annotation.read_bytes():
            return True
    return False


def list_episodes(root: Path, camera: str | None) -> list[Entry]:
    """Return an Entry for each annotation. They are large, so none is parsed until it is opened."""
    entries = []
    for annotation in root.glob(ANNOTATIONS):
        videos = sorted(video_folder(root, annotation).glob("[!.]*.mp4"))
        read = partial(open_episode, root, annotation, camera)
        held_out = annotation.parent.name.lower() in HELD_OUT_SPLITS
        entries.append(Entry(annotation, "Ctrl-World", (annotation, *videos), read, held_out=held_out))
    return entries


def open_episode(root: Path, annotation: Path, camera: str | None) -> Stored:
    """Load an episode's poses. The frames of its `camera` are decoded as they are iterated over."""
    record = read_json(annotation)
    for key in ("videos", "states"):
        if not record.get(key):
            raise InputError(f"has no `{key}`, which Ctrl-World's annotations have. Prepare the episode again.")

    paths = [PurePosixPath(video["video_path"]) for video in record["videos"]]
    videos = {path.stem: path for path in paths}
    if len(videos) < len(paths):  # the names don't tell the cameras apart, so number them
        videos = {str(number): path for number, path in enumerate(paths)}
    camera = choose_camera(list(videos), camera)
    video = videos[camera]
    if video.is_absolute() or ".." in video.parts:
        raise InputError(f"names the video {video}, which is outside the data set")
    if not (root / video).is_file():
        raise InputError(f"its video {video} is missing. Copy or download it again.")

    try:
        states = np.array(record["states"], np.float64)  # [T, 7]: position, Euler angles, gripper
    except (ValueError, TypeError) as error:
        raise InputError("its `states` must be rows of numbers, all of one length") from error
    texts = record.get("texts") or [""]
    instruction = texts[0] if isinstance(texts, list) else texts
    return Stored(
        _decode_frames(root / video, len(states)),
        states[1:],
        camera=camera,
        action_names="states[t+1]",
        states=states,
        instruction=str(instruction or "") or None,
        state_names="states",
    )


def _decode_frames(video: Path, count: int) -> Iterator[np.ndarray]:
    """Yield the `count` frames that have a state. Real videos may have one more at the end, which is dropped."""
    decoded = 0
    for frame in decode_video(video):
        decoded += 1
        if decoded <= count:
            yield frame
    if decoded not in (count, count + 1):
        raise InputError(
            f"{video.name} has {decoded} frames, but `states` has {count} rows. Prepare the episode again."
        )
