"""Read LeRobot data sets, in versions 2.1 and 3.0.

Version 2.1 has one parquet file and one video per episode. Version 3.0 packs many episodes into each. In both, a
parquet row is one frame: its image is either in the row, or in a video at the row's timestamp.
"""

import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from ...formats.pictures import read_picture
from ...formats.tables import read_json_lines
from ...formats.weights import read_json
from ...messages import InputError, import_extra
from ..episodes import ACTION_KEYS, REWARD_KEYS, Entry, Stored, choose_camera, find_key
from .videos import decode_video

INFO = "meta/info.json"
PLACEHOLDER = re.compile(r"\{(\w+):?(0\d)?d?\}")  # in a path template: {video_key} or {episode_index:06d}


class Reader:
    """Reads one camera of a data set.

    It keeps the current parquet file and its position in the current video, so that reading the episodes in order
    decodes each file only once.
    """

    def __init__(self, root: Path, camera: str | None) -> None:
        self.root = root
        self.info = read_json(root / INFO)
        self.parquet = import_extra("pyarrow.parquet", "pyarrow", f"reading {root}")

        features = self.info["features"]
        cameras = [key for key, feature in features.items() if feature["dtype"] in ("video", "image")]
        if not cameras:
            raise InputError(f"has no camera among its features: {', '.join(features):.200}")
        self.camera = choose_camera(cameras, camera)
        self.in_video = features[self.camera]["dtype"] == "video"
        action_key = find_key(features, ACTION_KEYS)
        reward_key = find_key(features, REWARD_KEYS)
        self.keys = (action_key, reward_key)

        self.table: tuple[Path, Any] | None = None  # the latest parquet file, and its contents
        self.video: Path | None = None  # the video that is being decoded
        self.frames: Iterator[np.ndarray] = iter(())  # the rest of that video
        self.position = 0  # the number of the frame that `frames` yields next

    def file(self, template: str, **values: Any) -> Path:
        """Return the path that info.json's `template` gives for these values.

        This avoids `str.format`, which would let a downloaded template read the attributes of Python objects.
        """

        def fill(placeholder: re.Match[str]) -> str:
            key, padding = placeholder.groups(default="")
            return format(values[key], padding)

        name = PLACEHOLDER.sub(fill, self.info[template])
        relative_path = PurePosixPath(name)
        if relative_path.is_absolute() or ".." in relative_path.parts:
            raise InputError(f"{INFO} gives the {template} {name}, which is outside the data set")
        return self.root / name

    def entry(self, number: int, data: Path, video: Path | None, seconds: float = 0.0) -> Entry:
        """Return the Entry of episode `number`, whose rows are in `data` and which starts `seconds` into `video`."""
        frames_file = video or data  # listed first, since episodes with the same first file are decoded by one rank
        return Entry(
            self.root,
            layout=f"LeRobot {self.info['codebase_version']}",
            files=(frames_file, data, self.root / INFO),
            open=partial(self.open, number, data, video, seconds),
            part=f"episode {number}",
        )

    def list_v2(self) -> Iterator[Entry]:
        for _, record in read_json_lines(self.root / "meta/episodes.jsonl"):
            number = record["episode_index"]
            chunk = number // self.info["chunks_size"]
            video = None
            if self.in_video:
                video = self.file("video_path", video_key=self.camera, episode_index=number, episode_chunk=chunk)
            data = self.file("data_path", episode_index=number, episode_chunk=chunk)
            yield self.entry(number, data, video)

    def list_v3(self) -> Iterator[Entry]:
        for path in sorted(self.root.glob("meta/episodes/*/[!.]*.parquet")):
            columns = [name for name in self.parquet.read_schema(path).names if not name.startswith("stats/")]
            for row in self.parquet.read_table(path, columns=columns).to_pylist():
                data = self.file("data_path", chunk_index=row["data/chunk_index"], file_index=row["data/file_index"])
                video = None
                seconds = 0.0
                if self.in_video:  # each camera moves to a new file at its own pace, and time restarts in each file
                    prefix = f"videos/{self.camera}"
                    video = self.file(
                        "video_path",
                        video_key=self.camera,
                        chunk_index=row[f"{prefix}/chunk_index"],
                        file_index=row[f"{prefix}/file_index"],
                    )
                    seconds = row[f"{prefix}/from_timestamp"]
                yield self.entry(row["episode_index"], data, video, seconds)

    def open(self, number: int, data: Path, video: Path | None, seconds: float) -> Stored:
        """Load the actions and rewards of episode `number`. Its frames are decoded as they are iterated over."""
        table = self._read_table(data, with_images=video is None)
        in_episode = table["episode_index"].to_numpy() == number
        rows = table.filter(in_episode).sort_by("frame_index")
        action_key, reward_key = self.keys
        actions = _column(rows, action_key)
        rewards = _column(rows, reward_key)
        if video is None:
            return Stored(_decode_images(rows[self.camera]), actions, rewards, self.camera)

        # Timestamps are float32, so they drift. Rounding each to a frame number is exact.
        fps = self.info["fps"]
        timestamps = rows["timestamp"].to_numpy().astype(float)
        frame_numbers = round(seconds * fps) + np.rint(timestamps * fps).astype(int)
        if (np.diff(frame_numbers) < 1).any():
            raise InputError(f"its timestamps don't each reach a later frame, at {fps} frames a second")
        frames = (self.frame(video, frame_number) for frame_number in frame_numbers)
        return Stored(frames, actions, rewards, self.camera)

    def _read_table(self, data: Path, with_images: bool) -> Any:
        """Return the columns that we use of the parquet file `data`, without reading it again if it is the latest."""
        if self.table is None or self.table[0] != data:
            columns = ["episode_index", "frame_index", "timestamp"]
            columns += [key for key in self.keys if key is not None]
            if with_images:
                columns.append(self.camera)
            self.table = (data, self.parquet.read_table(data, columns=columns))
        return self.table[1]

    def frame(self, video: Path, number: int) -> np.ndarray:
        """Return frame `number` of `video` as [1, H, W, 3]. Going backwards decodes the video again from its start."""
        if video != self.video or number < self.position:
            self.video = video
            self.frames = decode_video(video)
            self.position = 0
        for frame in self.frames:
            self.position += 1
            if self.position > number:
                return frame
        raise InputError(f"needs frame {number} of {video}, which has {self.position}")


def _column(rows: Any, key: str | None) -> np.ndarray | None:
    if key is None:
        return None
    return np.array(rows[key].to_pylist())


def _decode_images(column: Any) -> Iterator[np.ndarray]:
    """Yield [1, H, W, 3] for each encoded image in a parquet column."""
    for cell in column:
        encoded = io.BytesIO(cell.as_py()["bytes"])
        yield read_picture(encoded)[None]


def list_episodes(root: Path, camera: str | None) -> list[Entry]:
    """Return an Entry for each episode of the data set in the folder `root`."""
    version = str(read_json(root / INFO).get("codebase_version"))
    if version.startswith("v2."):
        return list(Reader(root, camera).list_v2())
    if version.startswith("v3."):
        return list(Reader(root, camera).list_v3())
    raise InputError(f"has the LeRobot codebase_version {version}. Convert it to v2.1 or v3.0.")
