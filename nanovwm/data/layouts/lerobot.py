"""Read LeRobot data sets, in versions 2.0 (as GR00T writes it), 2.1 and 3.0.

Version 2 has one parquet file and one video per episode. Version 3 packs many episodes into each. In both, a parquet
row is one frame: its image is either in the row, or in a video. Row t's action, reward and end lead from frame t.
"""

import glob
import io
import math
import re
from collections.abc import Iterator
from contextlib import closing, suppress
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from ...formats.pictures import read_picture
from ...formats.tables import read_json_records
from ...formats.weights import read_json
from ...messages import InputError, brief, import_extra
from ..episodes import HELD_OUT_SPLITS, Entry, Stored, choose_camera
from ..identity import hash_of
from . import lerobot_features
from .videos import decode_video, frame_times

INFO = "meta/info.json"
MODALITY = "meta/modality.json"  # GR00T's
PLACEHOLDER = re.compile(r"\{(\w+):?(0\d)?d?\}")  # in a path template: {video_key} or {episode_index:06d}


class Place(NamedTuple):
    """Where an episode is."""

    number: int
    data: Path  # the parquet file with its rows
    video: Path | None  # None if the frames are in the rows
    start: float = 0.0  # in seconds of the video
    end: float = math.inf


class Reader:
    """Reads one camera of a data set. An episode is sought in its video, so they can be read in any order."""

    def __init__(self, root: Path, camera: str | None) -> None:
        self.root = root
        self.info = _read_info(root)
        self.parquet_file = import_extra("pyarrow.parquet", "pyarrow", f"reading {root}").ParquetFile

        features = self.info["features"]
        listed = lerobot_features.cameras(features)
        self.camera = choose_camera([key for key in listed if self._has_files(key)] or listed, camera)
        self.in_video = features[self.camera]["dtype"] == "video"
        self.keys = lerobot_features.find_keys(features)
        self.features_hash = hash_of(ascii((self.info["codebase_version"], features, self.camera)))
        self.held_out = _held_out_ranges(self.info)

        self.paths: dict[str, Path] = {}  # so that the episodes of a file share one Path, which saves memory
        self.table: tuple[Path, Any] | None = None  # the latest parquet file, and its contents

    def _has_files(self, camera: str) -> bool:
        if self.info["features"][camera]["dtype"] == "image":
            return True
        return any(self.root.glob(_pattern(self.info, "video_path", camera)))

    def file(self, template: str, **values: Any) -> Path:
        """Return the path that info.json's `template` gives for these values.

        This avoids `str.format`, which would let a downloaded template read the attributes of Python objects.
        """

        def fill(placeholder: re.Match[str]) -> str:
            key, padding = placeholder.groups(default="")
            return format(values[key], padding)

        name = PLACEHOLDER.sub(fill, self.info[template])
        if name not in self.paths:
            self.paths[name] = self.root / _inside(name, f"{INFO} gives the {template}")
        return self.paths[name]

    def entry(self, place: Place, record: dict[str, Any]) -> Entry:
        """Return the Entry of an episode, which has this `record` in meta/."""
        instruction = _instruction(record)
        return Entry(
            self.root,
            layout=f"LeRobot {self.info['codebase_version']}",
            files=(place.video, place.data) if place.video else (place.data, *self._picture_files(place.number)),
            open=partial(self.open, place, instruction),
            # The files in meta/ change whenever an episode is added, and what they say of this one doesn't.
            settings=ascii((self.features_hash, place.start, place.end, instruction)),
            part=f"episode {place.number}",
            held_out=any(place.number in numbers for numbers in self.held_out) if self.held_out else None,
        )

    def _picture_files(self, number: int) -> list[Path]:
        """Return the images that LeRobot has left beside the rows of an episode, which may only name them."""
        folders = [self.root / "images" / self.camera / f"episode{mark}{number:06d}" for mark in "_-"]
        return sorted(file for folder in folders for file in folder.glob("*"))

    @cached_property
    def tasks(self) -> dict[int, str]:
        """The text of each `task_index`. In version 3 it is the index of a pandas table, whose name varies."""
        records = []
        if (self.root / "meta/tasks.parquet").is_file():
            with self._open_parquet(self.root / "meta/tasks.parquet") as file:
                records = file.read().to_pylist()
        elif (self.root / "meta/tasks.jsonl").is_file():
            records = [record for _, record in read_json_records(self.root / "meta/tasks.jsonl")[1]]
        return {record["task_index"]: record.get("task", record.get("__index_level_0__")) for record in records}

    def list_v2(self) -> Iterator[Entry]:
        _, records = read_json_records(self.root / "meta/episodes.jsonl")
        for _, record in records:
            number = record["episode_index"]
            chunk = number // self.info["chunks_size"]
            video = None
            if self.in_video:
                video = self.file("video_path", video_key=self.camera, episode_index=number, episode_chunk=chunk)
            data = self.file("data_path", episode_index=number, episode_chunk=chunk)
            yield self.entry(Place(number, data, video), record)

    def list_v3(self) -> Iterator[Entry]:
        paths = sorted(self.root.glob("meta/episodes/*/[!.]*.parquet"))
        if not paths:
            raise InputError("has no list of its episodes in meta/episodes/. Copy or download it again.")
        files_of = self._data_files_by_episode()
        for path in paths:
            with self._open_parquet(path) as file:
                columns = [name for name in file.schema_arrow.names if not name.startswith("stats/")]
                records = file.read(columns).to_pylist()
            for row in records:
                number = row["episode_index"]
                data = self.file("data_path", chunk_index=row["data/chunk_index"], file_index=row["data/file_index"])
                # Some releases of LeRobot recorded the wrong file, so the files' own contents count for more.
                if number in files_of and data not in files_of[number]:
                    data = files_of[number][0]

                place = Place(number, data, video=None)
                if self.in_video:  # each camera moves to a new file at its own pace, and time restarts in each file
                    prefix = f"videos/{self.camera}"
                    video = self.file(
                        "video_path",
                        video_key=self.camera,
                        chunk_index=row[f"{prefix}/chunk_index"],
                        file_index=row[f"{prefix}/file_index"],
                    )
                    end = row.get(f"{prefix}/to_timestamp", math.inf)
                    place = Place(number, data, video, row[f"{prefix}/from_timestamp"], end)
                yield self.entry(place, row)

    def _data_files_by_episode(self) -> dict[int, list[Path]]:
        """Return the data files whose `episode_index` column has each episode."""
        files_of: dict[int, list[Path]] = {}
        for path in sorted(self.root.glob(_pattern(self.info, "data_path"))):
            # A damaged file is reported when one of its episodes is opened.
            with suppress(InputError, OSError, ValueError, KeyError), self._open_parquet(path) as file:
                column = file.read(["episode_index"])["episode_index"]
                for number in column.unique().to_pylist():
                    files_of.setdefault(number, []).append(path)
        return files_of

    def _open_parquet(self, path: Path) -> Any:
        try:
            return self.parquet_file(path)
        except (OSError, ValueError) as error:
            raise InputError(f"{path.relative_to(self.root)} is damaged or missing ({brief(error)})") from error

    def open(self, place: Place, instruction: str | None) -> Stored:
        """Load the rows of an episode. Its frames are decoded as they are iterated over."""
        number, data, video, start, end = place
        rows = self._read_rows(number, data)
        if video is None:
            frames = _decode_images(rows[self.camera], self.root)
        else:
            times = frame_times(video, start, end)
            origin = times[0] if start == 0 else 0  # a video of one episode may begin at any time
            timestamps = rows["timestamp"].to_numpy().astype(float)
            frames = _decode_frames(video, times, _frames_of_rows(times - origin, timestamps, start, end, video))

        notes: list[str] = []
        formerly = {"terminated": lerobot_features.join_if_sound(rows, self.keys.done, []), "instruction": instruction}
        if instruction is None and "task_index" in rows.column_names:
            instruction = self.tasks.get(rows["task_index"][0].as_py())
        terminated = lerobot_features.join_if_sound(rows, self.keys.success, notes)
        states = lerobot_features.join_if_sound(rows, self.keys.state, notes)
        state_columns = ""
        if states is not None:
            state_columns = lerobot_features.column_names(rows, self.keys.state, self.info["features"])
        return Stored(
            frames,
            actions=lerobot_features.join(rows, self.keys.action),
            rewards=lerobot_features.join(rows, self.keys.reward),
            camera=self.camera,
            action_names=lerobot_features.column_names(rows, self.keys.action, self.info["features"]),
            terminated=terminated,
            states=states,
            instruction=instruction,
            state_names=" ".join(self.keys.state),
            notes=tuple(notes),
            state_columns=state_columns,
            keeps_last_row=True,
            formerly=formerly,
        )

    def _read_rows(self, number: int, data: Path) -> Any:
        """Return the rows of episode `number` in the parquet file `data`, in the order of their frames."""
        name = data.relative_to(self.root)
        if self.table is None or self.table[0] != data:
            frames_key = "timestamp" if self.in_video else self.camera
            required = ["episode_index", frames_key, *self.keys.action, *self.keys.reward]
            with self._open_parquet(data) as file:
                present = file.schema_arrow.names
                for key in required:
                    if key not in present:
                        raise InputError(f"{name} has no column {key}. It has {', '.join(present):.200}.")
                optional = ["frame_index", "task_index", *self.keys.success, *self.keys.done, *self.keys.state]
                self.table = (data, file.read(required + [key for key in optional if key in present]))

        table = self.table[1]
        rows = table.filter(table["episode_index"].to_numpy() == number)
        if len(rows) == 0:
            raise InputError(f"has no rows in {name}")
        if "frame_index" not in rows.column_names:  # GR00T keeps its rows in order
            return rows
        rows = rows.sort_by("frame_index")
        indices = rows["frame_index"].to_numpy()
        uneven = np.flatnonzero(np.diff(indices) != 1)
        if len(uneven) > 0:
            before, after = indices[uneven[0] : uneven[0] + 2]
            raise InputError(f"its frame_index in {name} goes from {before} to {after}, so a row is missing or doubled")
        return rows


def _decode_frames(video: Path, times: np.ndarray, numbers: np.ndarray) -> Iterator[np.ndarray]:
    """Yield [1, H, W, 3] for the frames that are shown at `times[numbers]`, which rise."""
    first = numbers[0]
    start = (times[first - 1] + times[first]) / 2 if first else 0.0
    wanted = set(numbers.tolist())
    with closing(decode_video(video, start)) as frames:
        for number in range(first, numbers[-1] + 1):
            frame = next(frames, None)
            if frame is None:
                raise InputError(f"needs the frame at {times[number]:.2f} s of {video}, which is damaged before that")
            if number in wanted:
                yield frame


def _frames_of_rows(times: np.ndarray, timestamps: np.ndarray, start: float, end: float, video: Path) -> np.ndarray:
    """Return the number of each row's frame in a video whose frames are shown at `times`.

    The episode owns the frames from `start` up to `end`. Its rows' `timestamps` count from `start`.
    """
    gaps = np.diff(times)
    # Times are stored as float32, so they drift. Half of the shortest frame is enough to put them right.
    tolerance = min(gaps[gaps > 0], default=1.0) / 2
    first, stop = times.searchsorted([start - tolerance, end - tolerance])
    count = max(stop - first, 0)
    found = f"has {len(timestamps)} rows and {count} frames in {video.name}"
    if count < len(timestamps):
        raise InputError(f"{found}. Frames were dropped, so the others can't be paired with their actions.")
    if count == len(timestamps):  # the timestamps aren't needed, and may be wall-clock times
        return np.arange(first, stop)

    # The video is faster or longer than the rows, so each row takes the frame nearest to its time.
    own_times = times[first:stop]
    wanted = start + timestamps
    midpoints = (own_times[:-1] + own_times[1:]) / 2
    nearest = midpoints.searchsorted(wanted)
    half_a_frame = np.diff(own_times).max() / 2
    is_inside = (wanted >= own_times[0] - half_a_frame) & (wanted <= own_times[-1] + half_a_frame)
    if not is_inside.all():
        outside = timestamps[~is_inside][0]
        raise InputError(f"{found}, and its timestamp {outside:g} is outside those frames")
    if (np.diff(nearest) < 1).any():
        raise InputError(f"{found}, and its timestamps don't each reach a later frame")
    return first + nearest


def _decode_images(column: Any, root: Path) -> Iterator[np.ndarray]:
    """Yield [1, H, W, 3] for each image in a parquet column. A cell has its bytes, or else its path."""
    for cell in column:
        picture = cell.as_py()
        if picture["bytes"]:
            yield read_picture(io.BytesIO(picture["bytes"]))[None]
        else:
            name = re.sub(r"^/.*/(?=images/)", "", picture["path"])  # it may be a path on the recorder's machine
            yield read_picture(root / _inside(name, "a row gives the image"))[None]


def _instruction(record: dict[str, Any]) -> str | None:
    """Return the first of an episode's `tasks`. GR00T lists labels such as "valid" after it."""
    tasks = record.get("tasks")
    if isinstance(tasks, list) and tasks:
        tasks = tasks[0]
    return tasks if isinstance(tasks, str) else None


def _held_out_ranges(info: dict[str, Any]) -> list[range]:
    """Return the episodes that the data set holds out. Its splits look like {"train": "0:40", "val": "40:50"}."""
    ranges = []
    for name, episodes in (info.get("splits") or {}).items():
        if name.lower() not in (*HELD_OUT_SPLITS, "eval"):
            continue
        bounds = re.fullmatch(r"(\d+):(\d+)", str(episodes))
        if bounds is None:
            raise InputError(f"{INFO} gives the split {name} as {episodes!r:.60}. Write a range such as '40:50'.")
        ranges.append(range(int(bounds[1]), int(bounds[2])))
    return ranges


def _inside(name: str, origin: str) -> str:
    """Return the relative path `name`, unless it leads out of the data set. `origin` begins the error."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts:
        raise InputError(f"{origin} {name}, which is outside the data set")
    return name


def _pattern(info: dict[str, Any], template: str, camera: str = "") -> str:
    """Return the glob pattern of all the files that info.json's `template` stands for."""
    pattern = glob.escape(info[template].replace("{video_key}", camera))
    return _inside(PLACEHOLDER.sub("*", pattern), f"{INFO} gives the {template}")


def needed_files(root: Path, camera: str | None) -> list[str] | None:
    """Return glob patterns of the files that reading `camera` takes, going by meta/ alone. None if not LeRobot's."""
    if not (root / INFO).is_file():
        return None
    info = _read_info(root)
    cameras = lerobot_features.cameras(info["features"])
    if camera is None and (root / MODALITY).is_file():  # GR00T's features may list a camera that has no files
        views = read_json(root / MODALITY).get("video", {})
        in_use = [view.get("original_key", f"observation.images.{name}") for name, view in views.items()]
        cameras = [key for key in cameras if key in in_use] or cameras
    camera = choose_camera(cameras, camera)

    patterns = ["meta/*", _pattern(info, "data_path")]
    if info["features"][camera]["dtype"] == "video":
        patterns.append(_pattern(info, "video_path", camera))
    else:
        patterns.append(f"images/{glob.escape(camera)}/*")
    return patterns


def _read_info(root: Path) -> dict[str, Any]:
    info = read_json(root / INFO)
    version = str(info.get("codebase_version"))
    if not version.startswith(("v2.", "v3.")):
        raise InputError(f"has the LeRobot codebase_version {version}. Convert it to v2.1 or v3.0.")
    return info


def list_episodes(root: Path, camera: str | None) -> list[Entry]:
    """Return an Entry for each episode of the data set in the folder `root`."""
    reader = Reader(root, camera)
    return list(reader.list_v2() if reader.info["codebase_version"].startswith("v2.") else reader.list_v3())
