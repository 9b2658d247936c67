"""Read the zarr replay buffers of Diffusion Policy and UMI, from a folder or a zip file.

    data/NAME            one array with the rows of all the episodes, end to end
    meta/episode_ends    the row after each episode's last

Action t leads from frame t. There are no rewards, ends or instructions, and UMI has no actions either.

zarr decodes the chunks. The arrays' headers are also read here, so that an array that isn't needed is never opened, a
missing codec is named, and no pickle is loaded.

Shapes: T frames, S state size.
"""

import bisect
import itertools
import json
import math
import os
import re
import zipfile
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...messages import InputError, brief, import_extra
from ..episodes import ACTION_KEYS, Entry, Stored, check_array, choose_camera, find_key, parts_of_robots
from ..frame_arrays import is_pictures

ENDS = "meta/episode_ends"
ZIP_ENDING = ".zarr.zip"
HEADER_NAMES = (".zarray", "zarr.json")  # in zarr's versions 2 and 3
ZIPPED_ENDS = re.compile(rf"(.*/|){ENDS}/(\.zarray|zarr\.json)")  # the buffer may be in a folder inside the zip
UMI_PARTS = ("eef_pos", "eef_rot_axis_angle", "gripper_width")  # of each robot's state
COPY_AGAIN = "Copy the buffer again. If those rows really are blank, save it with write_empty_chunks=True."
MAX_EPISODES = 10_000_000
Folder = Path | zipfile.Path


class Header(NamedTuple):
    """What an array's header file says."""

    file_name: str
    shape: tuple[int, ...]
    dtype: np.dtype  # `object` for anything but numbers
    codecs: list[str]  # in the order that they were applied


def is_buffer(folder: Path) -> bool:
    return (folder / ENDS).is_dir() or (folder.suffix == ".zarr" and (folder / "data").is_dir())


def is_zipped_buffer(file: Path) -> bool:
    """Return whether a file of any name is a zip that holds a buffer."""
    try:
        with zipfile.ZipFile(file) as archive:
            return any(ZIPPED_ENDS.fullmatch(name) for name in archive.namelist())
    except Exception:  # zipfile raises all kinds of errors on a damaged file, which its own reader then reports
        return False


def read_header(folder: Folder) -> Header | None:
    """Return the header of the array in `folder`, or None if that is no array."""
    for name in HEADER_NAMES:
        if not (folder / name).is_file():
            continue
        try:
            header = json.loads((folder / name).read_bytes())
        except ValueError as error:
            raise InputError(f"{folder.name}/{name} is damaged ({brief(error)}). Copy the buffer again.") from error
        if "shape" not in header:  # a group
            return None
        type_name = str(header.get("dtype") or header.get("data_type"))
        is_numeric = re.fullmatch(r"[<>|][biuf]\d|bool|(u?int|float)\d+", type_name)
        dtype = np.dtype(type_name if is_numeric else object)
        codecs = [*(header.get("filters") or []), header.get("compressor"), *header.get("codecs", [])]
        codec_names = [codec.get("id") or codec["name"] for codec in codecs if codec]
        return Header(name, tuple(header["shape"]), dtype, codec_names)
    return None


class Rows:
    """Reads rows of one array. It keeps the latest chunk, so reading the episodes in order decodes each chunk once."""

    def __init__(self, store: Any, root: Folder, prefix: str, name: str, header: Header) -> None:
        zarr = import_extra("zarr", "zarr", "reading a zarr buffer")
        self.name = name
        self.folder = root / name
        self.header = header
        check_array(name, (1, *header.shape[1:]), header.dtype)
        for codec in header.codecs:
            if "pickle" in codec:
                raise InputError(f"{name} is stored as a pickle, which is never read. Save it with Blosc.")
            if codec.startswith("imagecodecs_"):  # UMI's frames are imagecodecs_jpegxl
                imagecodecs = import_extra("imagecodecs.numcodecs", "imagecodecs", f"the codec {codec} of {name}")
                imagecodecs.register_codecs([codec], verbose=False)
        try:
            self.array = zarr.open_array(store, path=prefix + name, mode="r")
        except Exception as error:
            codecs = ", ".join(header.codecs) or "none"
            advice = "Install the package of a missing codec, or save the array with Blosc."
            raise InputError(f"can't open {name}, whose codecs are {codecs} ({brief(error)}). {advice}") from error

        self.chunk_shape = self.array.shards or self.array.chunks  # what one file holds
        check_array(f"a chunk of {name}", (self.chunk_shape[0], *header.shape[1:]), header.dtype)
        self.latest: tuple[int, np.ndarray] | None = None  # a chunk's number along the first axis, and its rows

    def chunk_numbers(self, start: int, stop: int) -> range:
        """Return the numbers, along the first axis, of the chunks that hold these rows."""
        return range(start // self.chunk_shape[0], math.ceil(stop / self.chunk_shape[0]))

    def chunk_files(self, start: int, stop: int) -> list[str]:
        """Return the names of the files that hold these rows, relative to the array's folder."""
        numbers = [self.chunk_numbers(start, stop)]
        for size, chunk_size in zip(self.header.shape[1:], self.chunk_shape[1:], strict=True):
            numbers.append(range(math.ceil(size / chunk_size)))
        return [self.array.metadata.encode_chunk_key(position) for position in itertools.product(*numbers)]

    def missing_files(self, start: int, stop: int) -> list[str]:
        return [name for name in self.chunk_files(start, stop) if not (self.folder / name).exists()]

    def loss(self, start: int, stop: int, may_idle: bool = False) -> str:
        """Return the complaint that a chunk of these rows is lost, or "" if none is.

        zarr reads a missing chunk as its fill value, and zarr 3 doesn't write a chunk that holds nothing else. But a
        partial copy mustn't turn into black frames. So rows are blank only if the written row beside them is, or in
        format 3 if the array `may_idle`. There a missing part of a row is blank too.
        """
        size = self.chunk_shape[0]
        for number in self.chunk_numbers(start, stop):
            first = number * size
            missing = self.missing_files(first, first + 1)
            is_partial = len(missing) < len(self.chunk_files(first, first + 1))
            if not missing or (self.array.metadata.zarr_format == 3 and (may_idle or is_partial)):
                continue
            later = bisect.bisect_right(self.written, number)
            earlier = bisect.bisect_left(self.written, number) - 1
            beside = []  # the nearest written rows
            if earlier >= 0:
                beside.append((self.written[earlier] + 1) * size - 1)
            if later < len(self.written):
                beside.append(self.written[later] * size)
            if not any((self.read(row, row + 1) == (self.array.fill_value or 0)).all() for row in beside):
                return f"the chunk {self.name}/{missing[0]} is missing. {COPY_AGAIN}"
        return ""

    @cached_property
    def written(self) -> list[int]:
        """The numbers, along the first axis, of the chunks that have a file."""
        size = self.chunk_shape[0]
        numbers = self.chunk_numbers(0, self.header.shape[0])
        return [
            n
            for n in numbers
            if any((self.folder / name).exists() for name in self.chunk_files(n * size, n * size + 1))
        ]

    def read(self, start: int, stop: int) -> np.ndarray:
        """Return the rows, with the fill value for any missing chunk."""
        check_array(self.name, (stop - start, *self.header.shape[1:]), self.header.dtype)
        rows = np.empty((stop - start, *self.header.shape[1:]), self.header.dtype)
        for number in self.chunk_numbers(start, stop):
            first = number * self.chunk_shape[0]
            wanted = self._chunk(number)[max(start - first, 0) : stop - first]
            position = max(first - start, 0)
            rows[position : position + len(wanted)] = wanted
        return rows

    def _chunk(self, number: int) -> np.ndarray:
        if self.latest is None or self.latest[0] != number:
            first = number * self.chunk_shape[0]
            if self.header.codecs[-1:] == ["blosc"]:
                self._check_blosc_sizes(first)
            try:
                self.latest = (number, self.array[first : first + self.chunk_shape[0]])
            except Exception as error:  # each codec has its own errors
                cause = f"chunk {number} of {self.name} is damaged ({brief(error)})"
                raise InputError(f"{cause}. Copy the buffer again.") from error
        return self.latest[1]

    def _check_blosc_sizes(self, row: int) -> None:
        """Refuse a truncated chunk. Blosc trusts the size in a chunk's header, and would read past the file's end."""
        for name in self.chunk_files(row, row + 1):
            file = self.folder / name
            if not file.exists():
                continue
            content = file.read_bytes()
            stated_size = int.from_bytes(content[12:16], "little")
            if len(content) < max(stated_size, 16):
                raise InputError(f"the chunk {self.name}/{name} is truncated. Copy the buffer again.")


def _open_zip(path: Path) -> tuple[zipfile.Path, str]:
    """Return the buffer's folder inside a zip file, and its name there."""
    if not zipfile.is_zipfile(path):
        raise InputError("is empty, truncated or not a zip file. Copy or download it again.")
    archive = zipfile.ZipFile(path)
    matches = [ZIPPED_ENDS.fullmatch(name) for name in archive.namelist()]
    prefixes = sorted({match[1] for match in matches if match})
    if len(prefixes) > 1:
        raise InputError(f"holds several buffers: {', '.join(prefixes):.200}. Unzip it.")
    prefix = prefixes[0] if prefixes else ""
    return zipfile.Path(archive, prefix), prefix


class Buffer:
    """The arrays of one buffer that are read: a camera, the action, and the parts of the state."""

    def __init__(self, path: Path, camera: str | None) -> None:
        self.path = path
        self.process = os.getpid()
        root: Folder = path
        prefix = ""
        if path.is_file():
            root, prefix = _open_zip(path)
        ends_header = read_header(root / ENDS)
        if ends_header is None or not (root / "data").exists():
            raise InputError(f"lacks data/ or {ENDS}. Copy the buffer again, with its hidden files.")
        members = {member.name: read_header(member) for member in (root / "data").iterdir() if member.is_dir()}
        headers = {name: members[name] for name in sorted(members)}
        self._choose_arrays(headers, camera)

        zarr = import_extra("zarr", "zarr", "reading a zarr buffer")
        if path.is_file():
            store = zarr.storage.ZipStore(path, mode="r")
        else:
            store = zarr.storage.LocalStore(path, read_only=True)
        self.arrays: dict[str, Rows] = {}
        for name, header in headers.items():
            if header is not None and name in (self.camera, self.action, *self.state_parts):
                self.arrays[name] = Rows(store, root, prefix, f"data/{name}", header)
        self.ends = _read_ends(Rows(store, root, prefix, ENDS, ends_header), list(self.arrays.values()))

    def __reduce__(self) -> tuple:  # an open zip file can't be pickled
        return Buffer, (self.path, self.camera)

    def _choose_arrays(self, headers: dict[str, Header | None], camera: str | None) -> None:
        """Choose among the members of data/. One without a header is a group, or is damaged."""
        cameras = [name for name, header in headers.items() if header and is_pictures(header.shape, header.dtype)]
        if not cameras:
            raise InputError(f"has no pictures among its arrays: {', '.join(headers):.200}. Render them first.")
        self.camera = choose_camera(cameras, camera)

        self.action = find_key(headers, ACTION_KEYS)
        if self.action is not None and headers[self.action] is None:
            raise InputError(f"data/{self.action} is a group, or has lost its header. Save the actions as one array.")
        self.notes = []
        others = [name for name in headers if "action" in name.lower()]
        if others and self.action is None:
            self.notes.append(f"no actions were read from {', '.join(others)}: a buffer keeps them in data/action")

        self.state_parts = parts_of_robots((name for name, header in headers.items() if header), UMI_PARTS)
        if headers.get("state"):
            self.state_parts = ["state"]

    def open(self, start: int, stop: int) -> Stored:
        """Load the episode in these rows."""
        if self.path.is_file() and self.process != os.getpid():  # a forked process would share the file's position
            vars(self).update(vars(Buffer(self.path, self.camera)))
        if start == stop:
            raise InputError(f"has no frames: {ENDS} repeats {stop}")
        required = [name for name in (self.camera, self.action) if name is not None]
        for name in required:
            loss = self.arrays[name].loss(start, stop, may_idle=name == self.action)
            if loss:
                raise InputError(loss)

        notes = list(self.notes)
        columns = {name: self.arrays[name].read(start, stop).reshape(stop - start, -1) for name in self.state_parts}
        states = _joined(list(columns.values()))  # [T, S]
        incomplete = [name for name, rows in self.arrays.items() if rows.missing_files(start, stop)]
        for name in incomplete:
            rows = self.arrays[name]
            if name in columns and rows.written and rows.loss(start, stop):  # a part may well be 0 throughout
                states = None
                notes.append(f"the states are left out, as a chunk of {rows.name} is missing. Copy the buffer again")
            else:
                notes.append(f"chunks of {rows.name} are missing, and were read as its fill value")
        formerly = {
            "states": _joined([rows for name, rows in columns.items() if name.startswith(("state", "robot0_"))]),
            "flaw": "some of its chunks are missing" if set(required) & set(incomplete) else "",
        }
        return Stored(
            [self.arrays[self.camera].read(start, stop)],
            None if self.action is None else self.arrays[self.action].read(start, stop),
            camera=self.camera,
            action_names=self.action or "",
            states=states,
            state_names=" ".join(self.state_parts),
            notes=tuple(notes),
            formerly=formerly,
        )

    def files(self, start: int, stop: int) -> tuple[Path, ...]:
        """Return the files that hold these rows, and their arrays' headers."""
        if self.path.is_file():
            return (self.path,)
        paths = []
        for rows in self.arrays.values():
            folder = self.path / rows.name
            paths += [folder / name for name in (*rows.chunk_files(start, stop), rows.header.file_name)]
        return tuple(path for path in paths if path.exists())


def _joined(columns: list[np.ndarray]) -> np.ndarray | None:
    return np.concatenate(columns, axis=1) if columns else None


def _read_ends(ends_array: Rows, arrays: list[Rows]) -> list[int]:
    """Return the row after each episode's last. If they don't fit the arrays, no episode's rows can be trusted."""
    shape = ends_array.header.shape
    if len(shape) != 1 or shape[0] not in range(1, MAX_EPISODES + 1):
        raise InputError(f"{ENDS} has the shape {list(shape)}. It must list from 1 to {MAX_EPISODES:,} episodes.")
    loss = ends_array.loss(0, shape[0])
    if loss:
        raise InputError(loss)
    ends = ends_array.read(0, shape[0])
    if (ends % 1 != 0).any() or ends[0] < 0 or (ends[1:] < ends[:-1]).any():
        raise InputError(f"{ENDS} must be whole numbers that rise: the row after each episode's last.")
    for rows in arrays:
        if rows.header.shape[:1] != (ends[-1],):
            found = f"{rows.name} has the shape {list(rows.header.shape)}, but {ENDS} ends at row {ends[-1]}"
            raise InputError(f"{found}. Every array needs one row for each frame.")
    return ends.astype(np.int64).tolist()


def list_episodes(path: Path, camera: str | None) -> list[Entry]:
    """Return an Entry for each episode of the buffer in the folder or zip file `path`."""
    buffer = Buffer(path, camera)
    entries = []
    for number, (start, stop) in enumerate(itertools.pairwise([0, *buffer.ends])):
        read = partial(buffer.open, start, stop)
        part = f"episode {number} (rows {start}:{stop})"
        entries.append(Entry(path, "zarr", buffer.files(start, stop), read, part))
    return entries
