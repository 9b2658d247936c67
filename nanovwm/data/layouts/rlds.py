"""Read RLDS data sets, such as those of Open X-Embodiment, as TensorFlow Datasets (TFDS) stores them.

    features.json                           the type and shape of each field of a step
    dataset_info.json                       how many episodes each shard has
    NAME-SPLIT.tfrecord-00000-of-00001      a shard: one record per episode

A record maps each field, such as `steps/observation/image`, to one flat list for all the episode's steps. So `is_last`
is not needed, and real files may never set it. Action and reward t lead from frame t, and `is_terminal` marks a frame.

Shapes: T frames, H height, W width.
"""

import io
import math
import os
import re
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...formats.pictures import read_picture
from ...formats.weights import read_json
from ...messages import InputError, SetupError, note
from ..episodes import ACTION_KEYS, HELD_OUT_SPLITS, Entry, Stored, check_array, choose_camera, failed_entry, find_key
from ..frame_arrays import is_pictures
from . import tfrecord

FEATURES = "features.json"
INFO = "dataset_info.json"
SHARD = re.compile(r"(?P<stem>[^.].*)\.(?P<format>tfrecord|array_record)-(?P<number>\d+)-of-(?P<count>\d+)")
NUMBER_TYPE = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)")
INSTRUCTIONS = ("language_instruction", "observation/natural_language_instruction")
Record = dict[str, Sequence[Any]]  # each field's flat list


class Field(NamedTuple):
    """How one field of a step is stored."""

    encoding: str  # a tensor's "none", "bytes" or "zlib"; "picture" for PNG or JPEG; "" for anything else
    shape: tuple[int, ...] = ()  # of one step's tensor
    dtype: str = "uint8"


def is_data_set(folder: Path) -> bool:
    return any(SHARD.fullmatch(name) for name in os.listdir(folder))


# features.json


def read_fields(folder: Path) -> dict[str, Field]:
    """Return the fields of a step by their paths, such as `observation/image`."""
    if not (folder / FEATURES).is_file():
        raise InputError(f"lacks {FEATURES}, which gives the shapes. Copy it into the folder of the shards.")
    root = read_json(folder / FEATURES)
    if "featuresDict" not in root:
        raise InputError(f"its {FEATURES} has no featuresDict. If it is old, build the data set with a newer TFDS.")
    episode = root["featuresDict"].get("features", {})
    if "sequence" not in episode.get("steps", {}):
        raise InputError(f"is not RLDS: {FEATURES} has no sequence of steps. It lists {', '.join(episode):.200}.")
    return _flatten(episode["steps"]["sequence"]["feature"], path="")


def _flatten(feature: dict[str, Any], path: str) -> dict[str, Field]:
    if "featuresDict" not in feature:
        return {path: _describe(feature)}
    fields: dict[str, Field] = {}
    for name, inner in feature["featuresDict"].get("features", {}).items():
        inner_path = f"{path}/{name}" if path else name
        fields |= _flatten(inner, inner_path)
    return fields


def _describe(feature: dict[str, Any]) -> Field:
    if "classLabel" in feature:
        return Field("none", dtype="int64")
    if "image" in feature and feature["image"].get("dtype", "uint8") == "uint8":  # the other types are depth maps
        return Field("picture")
    tensor = feature.get("tensor", {})
    shape = tuple(int(size) for size in tensor.get("shape", {}).get("dimensions", []))
    encoding = tensor.get("encoding", "none")
    is_numeric = NUMBER_TYPE.fullmatch(tensor.get("dtype", ""))
    if is_numeric and encoding in ("none", "bytes", "zlib") and all(size >= 0 for size in shape):
        return Field(encoding, shape, tensor["dtype"])
    return Field("")  # text, a nested sequence, or a tensor whose size varies


def _is_camera(field: Field) -> bool:
    """Return whether a field holds images, encoded or as tensors. A matrix of floats is more likely an embedding."""
    if field.encoding == "picture":
        return True
    could_be_pixels = field.dtype == "uint8" or len(field.shape) == 3
    return could_be_pixels and is_pictures((1, *field.shape), np.dtype(field.dtype))


def _parts(fields: dict[str, Field], path: str) -> list[str]:
    """Return `path` if it is a field, or the fields under it in the order of their names if it is a dictionary."""
    return sorted(name for name in fields if f"{name}/".startswith(f"{path}/"))


# One episode


class Reader:
    """Chooses the fields to read, once for a data set, and then reads them from any record."""

    def __init__(self, fields: dict[str, Field], camera: str | None) -> None:
        self.fields = fields
        self.notes = []

        cameras = {}  # from the name that the user gives to the field's path
        for path in sorted(fields):
            if _is_camera(fields[path]):
                cameras[path.removeprefix("observation/")] = path
        if not cameras:
            raise InputError(f"has no pictures in its steps, which hold {', '.join(fields):.200}. Render them first.")
        self.camera = choose_camera(list(cameras), camera)
        self.camera_path = cameras[self.camera]

        top_names = sorted({path.partition("/")[0] for path in fields})
        action = find_key(top_names, ACTION_KEYS) or "action"
        self.action_parts = [path for path in _parts(fields, action) if not path.endswith("/terminate_episode")]
        others = [name for name in top_names if "action" in name.lower()]
        if others and not self.action_parts:
            self.notes.append(f"no actions were read from {', '.join(others)}: RLDS keeps them in `action`")

        self.state_parts = _parts(fields, "observation/state")
        if not all(self._is_tensor(path) for path in self.state_parts):
            self.notes.append("the states are left out, as observation/state is not numbers of a fixed shape")
            self.state_parts = []

    def open(self, shard: Path, offset: int) -> Stored:
        """Load the episode in the record at `offset`. Its pictures are decoded as they are iterated over."""
        example = tfrecord.parse_example(tfrecord.read_record(shard, offset))
        record = {key.removeprefix("steps/"): values for key, values in example.items() if key.startswith("steps/")}
        notes = list(self.notes)

        camera = self.fields[self.camera_path]
        values = _values(record, self.camera_path)
        T = len(values)
        if camera.encoding == "none":
            T //= math.prod(camera.shape)
        if T == 0:
            raise InputError("has no steps")
        frames: Iterator[np.ndarray]
        if camera.encoding == "picture":
            frames = (read_picture(io.BytesIO(picture))[None] for picture in values)
            is_black = len(set(values)) == 1 and not read_picture(io.BytesIO(values[0])).any()
        else:
            pixels = self._tensor(record, self.camera_path, T)
            frames = iter([pixels])
            is_black = not pixels.any()
        if is_black:
            notes.append(f"the camera {self.camera} is all black, so it was probably not in use")

        rewards = self._join(record, _parts(self.fields, "reward"), T)
        if rewards is not None and not rewards.any():
            notes.append("every reward is 0")
        return Stored(
            frames,
            actions=self._join(record, self.action_parts, T),
            rewards=rewards,
            camera=self.camera,
            action_names=" ".join(self.action_parts),
            terminated=self._join(record, _parts(self.fields, "is_terminal"), T),
            states=self._join(record, self.state_parts, T),
            instruction=_instruction(record),
            terminated_alignment="led_to",
            state_names=" ".join(self.state_parts),
            notes=tuple(notes),
            keeps_last_row=True,  # RLDS calls its reward invalid, but many robot sets have their only one there
        )

    def _is_tensor(self, path: str) -> bool:
        return self.fields[path].encoding in ("none", "bytes", "zlib")

    def _join(self, record: Record, paths: list[str], T: int) -> np.ndarray | None:
        """Return these fields side by side, as [T, columns], or None if there are none."""
        if not paths:
            return None
        columns = [self._tensor(record, path, T).reshape(T, -1) for path in paths]
        return np.concatenate(columns, axis=1)

    def _tensor(self, record: Record, path: str, T: int) -> np.ndarray:
        """Return a field of all the steps, as [T, ...]."""
        if not self._is_tensor(path):
            raise InputError(f"steps/{path} is not numbers of a fixed shape. Save it as a Tensor with a known shape.")
        field = self.fields[path]
        shape = (T, *field.shape)
        dtype = np.dtype(field.dtype)
        check_array(path, shape, dtype)

        values = _values(record, path)
        if field.encoding == "none":
            flat = np.array(values, dtype)
        else:  # each step is one string of raw bytes
            if field.encoding == "zlib":
                limit = math.prod(field.shape) * dtype.itemsize + 1  # enough to show that a step is too long
                values = [zlib.decompressobj().decompress(step, limit) for step in values[: T + 1]]
            flat = np.frombuffer(b"".join(values), dtype)
        if flat.size != math.prod(shape):
            need = f"{T} steps of the shape {list(field.shape)} need {math.prod(shape)}"
            raise InputError(f"steps/{path} has {flat.size} numbers, but {need}. Is {FEATURES} this data set's own?")
        return flat.reshape(shape)


def _values(record: Record, path: str) -> Sequence[Any]:
    if path not in record:
        raise InputError(f"lacks steps/{path}, which {FEATURES} lists. Is that file this data set's own?")
    return record[path]


def _instruction(record: Record) -> str | None:
    """Return the first instruction that is not blank. Every step repeats it."""
    for path in INSTRUCTIONS:
        for text in record.get(path, ()):
            if isinstance(text, bytes) and text.strip():
                return text.decode(errors="replace")
    return None


# The shards


def list_episodes(path: Path, camera: str | None) -> list[Entry]:
    """Return an Entry for each record in the folder `path`, or in the single shard `path`."""
    folder = path if path.is_dir() else path.parent
    names = sorted(os.listdir(folder)) if path.is_dir() else [path.name]
    shards = [match for match in map(SHARD.fullmatch, names) if match]
    shards = [shard for shard in shards if shard["format"] == "tfrecord"]
    if not shards:
        raise InputError("has ArrayRecord shards. Build the data set with TFDS's file_format='tfrecord'.")

    reader = Reader(read_fields(folder), camera)
    tfrecord.example_class()  # a missing package is reported now, before a large data set is listed
    splits = read_json(folder / INFO).get("splits", []) if (folder / INFO).is_file() else []
    if path.is_dir():
        _note_missing_shards(folder, shards)
    entries = []
    for shard in shards:
        entries += _list_shard(path, folder / shard.string, shard["stem"], _listed_length(splits, shard), reader)
    return entries


def _listed_length(splits: list[dict[str, Any]], shard: re.Match[str]) -> int | None:
    """Return the number of records that dataset_info.json gives for a shard, if it describes that shard."""
    for split in splits:
        lengths = split.get("shardLengths", [])
        is_own_split = shard["stem"].endswith(f"-{split['name']}") and len(lengths) == int(shard["count"])
        if is_own_split and int(shard["number"]) < len(lengths):
            return int(lengths[int(shard["number"])])
    return None


def _note_missing_shards(folder: Path, shards: list[re.Match[str]]) -> None:
    """Say which splits are incomplete. That is no error: people often download only a few shards."""
    present = Counter((shard["stem"], int(shard["count"])) for shard in shards)
    for (stem, count), found in present.items():
        if found < count:
            note(f"{folder}: {count - found:,} of the {count:,} shards of {stem} are missing. Reading the others.")


def _list_shard(root: Path, shard: Path, stem: str, listed: int | None, reader: Reader) -> list[Entry]:
    """Return an Entry for each whole record. If the shard then breaks off, one more says so when it is opened."""
    files = (shard, shard.with_name(FEATURES))
    held_out = stem.rpartition("-")[2].lower() in HELD_OUT_SPLITS
    prefix = "" if root == shard else f"{shard.name} "
    entries: list[Entry] = []
    try:
        for number, offset in enumerate(tfrecord.record_offsets(shard)):
            read = partial(reader.open, shard, offset)
            entries.append(Entry(root, "RLDS", files, read, part=f"{prefix}record {number}", held_out=held_out))
        if listed is not None and len(entries) < listed:
            raise InputError(
                f"the shard is truncated: it has {len(entries)} records, and {INFO} lists {listed}. "
                f"{tfrecord.COPY_AGAIN}"
            )
        if listed is None and not entries:
            raise InputError(f"the shard is empty. {tfrecord.COPY_AGAIN}")
    except SetupError:
        raise
    except (InputError, OSError) as error:
        entries.append(failed_entry(root, error, part=f"{prefix}record {len(entries)}"))
    return entries
