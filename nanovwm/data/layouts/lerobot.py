"""LeRobot data sets. v2.1 has a parquet file and a video an episode; v3.0 packs many episodes into each.

A parquet row is a frame. Its pictures are in the row, or in a video at the row's time.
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


class Reader:
    """Keeps its place in the current parquet file and video, so that episodes read in order decode each once."""

    def __init__(self, root: Path, camera: str | None) -> None:
        self.root, self.info = root, read_json(root / INFO)
        self.parquet = import_extra("pyarrow.parquet", "pyarrow", f"reading {root}")
        features = self.info["features"]
        if not (cameras := [key for key, feature in features.items() if feature["dtype"] in ("video", "image")]):
            raise InputError(f"has no camera among its features: {', '.join(features):.200}")
        self.camera = choose_camera(cameras, camera)
        self.in_video = features[self.camera]["dtype"] == "video"
        self.keys = find_key(features, ACTION_KEYS), find_key(features, REWARD_KEYS)
        self.table: tuple[Path, Any] | None = None
        self.video: Path | None = None
        self.frames: Iterator[np.ndarray] = iter(())
        self.position = 0  # the number of the next of `frames`

    def file(self, template: str, **values: Any) -> Path:
        """Not `str.format`, which would let a template reach into objects."""
        name = re.sub(r"\{(\w+):?(0\d)?d?\}", lambda m: format(values[m[1]], m[2] or ""), self.info[template])
        if PurePosixPath(name).is_absolute() or ".." in PurePosixPath(name).parts:
            raise InputError(f"{INFO} gives the {template} {name}, which is outside the data set")
        return self.root / name

    def entry(self, number: int, data: Path, video: Path | None, seconds: float = 0.0) -> Entry:
        layout, read = f"LeRobot {self.info['codebase_version']}", partial(self.open, number, data, video, seconds)
        return Entry(self.root, layout, (video or data, data, self.root / INFO), read, f"episode {number}")

    def list_v2(self) -> Iterator[Entry]:
        for number in (record["episode_index"] for _, record in read_json_lines(self.root / "meta/episodes.jsonl")):
            place = {"episode_index": number, "episode_chunk": number // self.info["chunks_size"]}
            video = self.file("video_path", video_key=self.camera, **place) if self.in_video else None
            yield self.entry(number, self.file("data_path", **place), video)

    def list_v3(self) -> Iterator[Entry]:
        for path in sorted(self.root.glob("meta/episodes/*/[!.]*.parquet")):
            wanted = [name for name in self.parquet.read_schema(path).names if not name.startswith("stats/")]
            for row in self.parquet.read_table(path, columns=wanted).to_pylist():
                data = self.file("data_path", chunk_index=row["data/chunk_index"], file_index=row["data/file_index"])
                video, seconds = None, 0.0
                if self.in_video:  # each camera changes files at its own pace, and time starts again in each
                    place = {key: row[f"videos/{self.camera}/{key}"] for key in ("chunk_index", "file_index")}
                    video = self.file("video_path", video_key=self.camera, **place)
                    seconds = row[f"videos/{self.camera}/from_timestamp"]
                yield self.entry(row["episode_index"], data, video, seconds)

    def open(self, number: int, data: Path, video: Path | None, seconds: float) -> Stored:
        if self.table is None or self.table[0] != data:
            columns = ["episode_index", "frame_index", "timestamp", *filter(None, self.keys)]
            self.table = data, self.parquet.read_table(data, columns=columns + [self.camera] * (video is None))
        rows = self.table[1].filter(self.table[1]["episode_index"].to_numpy() == number).sort_by("frame_index")
        actions, rewards = (None if key is None else np.array(rows[key].to_pylist()) for key in self.keys)
        if video is None:
            cells = (cell.as_py() for cell in rows[self.camera])
            return Stored((read_picture(io.BytesIO(c["bytes"]))[None] for c in cells), actions, rewards, self.camera)
        # Times are float32, and drift. Rounding each to its frame's number is exact.
        fps = self.info["fps"]
        numbers = round(seconds * fps) + np.rint(rows["timestamp"].to_numpy().astype(float) * fps).astype(int)
        if (np.diff(numbers) < 1).any():
            raise InputError(f"its timestamps don't each reach a later frame, at {fps} frames a second")
        return Stored((self.frame(video, n) for n in numbers), actions, rewards, self.camera)

    def frame(self, video: Path, number: int) -> np.ndarray:
        if video != self.video or number < self.position:
            self.video, self.frames, self.position = video, decode_video(video), 0
        for frame in self.frames:
            self.position += 1
            if self.position > number:
                return frame
        raise InputError(f"needs frame {number} of {video}, which has {self.position}")


def list_episodes(root: Path, camera: str | None) -> list[Entry]:
    version = str(read_json(root / INFO).get("codebase_version"))
    if not version.startswith(("v2.", "v3.")):
        raise InputError(f"has the LeRobot codebase_version {version}. Convert it to v2.1 or v3.0.")
    reader = Reader(root, camera)
    return list(reader.list_v2() if version.startswith("v2.") else reader.list_v3())
