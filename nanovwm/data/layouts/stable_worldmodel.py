"""Read the data sets of stable-worldmodel. Its formats hold one table, with a row for each frame of every episode.

    NAME.h5        an array for each column. `ep_offset` and `ep_len` give each episode's rows
    NAME/          the same arrays as COLUMN.npz, but a camera is CAMERA/ep_N_step_T.jpeg or CAMERA/ep_N.mp4
    NAME.lance/    a Lance table. `episode_idx` tells the episodes apart, frames are JPEGs, and numbers are float32

Its recorder stores what each step returned, and then moves the actions up by one row. So action row t leads from
frame t, while reward row t and `terminated` row t led to it. The last action is a leftover, and may be NaN.

Shapes: N rows in all, T frames of an episode.
"""

import io
import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...formats.pictures import read_picture
from ...messages import InputError, import_extra
from ..episodes import MAX_FRAMES, Entry, Stored, check_array, choose_camera, cut_stream, failed_entry
from ..frame_arrays import is_pictures
from ..identity import hash_of
from . import hdf5
from .npz import Archive
from .videos import decode_video

INDEX = ("ep_offset", "ep_len")
STEP_COLUMNS = ("action", "reward", "terminated")
STATE_COLUMNS = ("proprio", "state", "qpos")  # the first that there is. `state` may describe the objects too
NPZ_KEY = "arr_0"
FRAME_FILE = re.compile(r"ep_(\d+)(?:_step_(\d+)\.(?:jpe?g|png)|\.mp4)")
Decode = Callable[[], Iterable[np.ndarray]]  # gives an episode's frames, in chunks


class Table(NamedTuple):
    """What the episodes of a data set share."""

    path: Path
    layout: str
    camera: str
    columns: list[str]  # those of numbers that an episode is made of
    load: Callable[[list[str], range], list[np.ndarray]]  # some rows of each of some columns
    discrete: bool = False  # whether its actions are integers that were saved as floats

    def entry(self, number: int, rows: range, files: Iterable[Path], decode: Decode | None = None) -> Entry:
        """Without `decode`, the frames are a column like the others."""
        read = partial(self.open, rows, decode)
        return Entry(self.path, self.layout, tuple(files), read, f"ep_{number}", settings=str(self.discrete))

    def open(self, rows: range, decode: Decode | None) -> Stored:
        T = len(rows)
        columns = {}
        for name, column in zip(self.columns, self.load(self.columns, rows), strict=True):
            if len(column) != T:
                raise InputError(f"has {len(column)} rows of {name}, but should have {T}. Copy or record it again.")
            columns[name] = column.reshape(T, -1)

        actions = columns.get("action")
        if actions is not None and self.discrete and np.isfinite(actions[:-1]).all():
            actions = np.nan_to_num(actions).astype(np.int64)
        rewards = columns.get("reward")
        if rewards is not None and np.isnan(rewards).all():  # NaN is its mark for "no reward"
            rewards = None
        state = next((name for name in STATE_COLUMNS if name in columns), "")
        return Stored(
            _counted(decode() if decode else self.load([self.camera], rows), T),
            actions,
            rewards,
            self.camera,
            terminated=columns.get("terminated"),
            states=columns.get(state),
            reward_alignment="led_to",
            terminated_alignment="led_to",
            state_names=state,
        )


def _counted(chunks: Iterable[np.ndarray], T: int) -> Iterator[np.ndarray]:
    """Yield the chunks, and refuse any number of frames but T. One more would pass for a row per step."""
    count = 0
    for chunk in chunks:
        count += len(chunk)
        yield chunk
    if count != T:
        raise InputError(f"has {count} frames, but {T} rows. Copy or record it again.")


def _choose_camera(cameras: Collection[str], asked: str | None) -> str:
    """The rendered views are `pixels` or `pixels.VIEW`. Any other image is used if it is asked for, or alone."""
    if not cameras:
        raise InputError("has no pictures. Record it again with a column `pixels`.")
    rendered = [name for name in cameras if name.partition(".")[0] == "pixels"]
    return choose_camera(sorted(rendered if rendered and asked is None else cameras), asked)


def _choose_columns(names: Collection[str]) -> list[str]:
    states = [name for name in STATE_COLUMNS if name in names]
    return [name for name in STEP_COLUMNS if name in names] + states[:1]


def _episode_rows(offsets: np.ndarray, lengths: np.ndarray) -> list[range]:
    are_integers = offsets.dtype.kind in "iu" and lengths.dtype.kind in "iu"
    if not are_integers or offsets.ndim != 1 or offsets.shape != lengths.shape:
        raise InputError("needs one integer for each episode in both ep_offset and ep_len")
    if len(lengths) > MAX_FRAMES:
        raise InputError(f"is over the limit of {MAX_FRAMES:,} episodes. Split it.")
    offsets = offsets.astype(np.int64)
    stops = offsets + lengths.astype(np.int64)
    if (offsets < 0).any() or (lengths < 1).any() or (offsets[1:] < stops[:-1]).any():
        raise InputError("has episodes that are empty or overlap, by its ep_offset and ep_len")
    return [range(start, stop) for start, stop in zip(offsets.tolist(), stops.tolist(), strict=True)]


# HDF5


def list_hdf5(path: Path, camera: str | None) -> list[Entry]:
    """Return an Entry for each episode of an HDF5 file. One that is not stable-worldmodel's goes to hdf5.py."""
    with hdf5.open_file(path) as file:
        if not all(name in file for name in INDEX):
            return hdf5.list_episodes(path, camera)
        arrays = {name: array for name, array in file.items() if hasattr(array, "shape")}
        cameras = [name for name in arrays.keys() - STEP_COLUMNS if is_pictures(arrays[name].shape, arrays[name].dtype)]
        camera = _choose_camera(cameras, camera)
        episodes = _episode_rows(*(hdf5.load_array(arrays[name]) for name in INDEX))
    columns = _choose_columns(arrays.keys() - cameras)
    table = Table(path, "stable-worldmodel HDF5", camera, columns, partial(_load_hdf5, path))
    return [table.entry(number, rows, [path]) for number, rows in enumerate(episodes)]


def _load_hdf5(path: Path, names: list[str], rows: range) -> list[np.ndarray]:
    with hdf5.open_file(path) as file:
        for name in names:
            check_array(name, (len(rows), *file[name].shape[1:]), file[name].dtype)
        return [hdf5.read_rows(file[name], slice(rows.start, rows.stop)) for name in names]


# Folders of pictures or videos


def is_folder(folder: Path) -> bool:
    return all((folder / f"{name}.npz").is_file() for name in INDEX)


def list_folder(root: Path, camera: str | None) -> list[Entry]:
    """Return an Entry for each episode. Images that are not uint8 [H, W, 1 or 3] are in an .npz, as any column is."""
    archives = {file.stem: Archive(file) for file in root.glob("[!.]*.npz")}
    arrays = {name: archive for name, archive in archives.items() if NPZ_KEY in archive.shapes}
    cameras = [name for name in arrays.keys() - STEP_COLUMNS if arrays[name].cameras()]
    cameras += [folder.name for folder in root.glob("[!.]*/") if any(folder.glob("ep_*"))]
    camera = _choose_camera(cameras, camera)
    columns = {name: arrays[name].load(NPZ_KEY) for name in _choose_columns(arrays.keys() - cameras)}
    table = Table(root, "stable-worldmodel folder", camera, list(columns), partial(_slice_columns, columns))

    found: dict[int, dict[int, Path]] = defaultdict(dict)  # by episode and step. A video is step 0
    for file in (root / camera).glob("ep_*"):
        match = FRAME_FILE.fullmatch(file.name)
        if match:
            found[int(match[1])][int(match[2] or 0)] = file

    entries = []
    for number, rows in enumerate(_episode_rows(*(archives[name].load(NPZ_KEY) for name in INDEX))):
        if camera in arrays:
            entry = table.entry(number, rows, [arrays[camera].path], partial(_load_frames, arrays[camera], rows))
            entry = entry._replace(sequential=True)
        else:
            entry = _entry_of_files(table, number, rows, found[number])
        # Appending an episode rewrites every .npz, so the cache goes by this one's own rows and not by those files.
        own_rows = table.load(table.columns, rows)
        forms = [(name, column.dtype, column.shape) for name, column in zip(columns, own_rows, strict=True)]
        entries.append(entry._replace(settings=hash_of(rows, forms, *own_rows)))
    return entries


def _entry_of_files(table: Table, number: int, rows: range, by_step: dict[int, Path]) -> Entry:
    if 0 in by_step and by_step[0].suffix == ".mp4":
        return table.entry(number, rows, [by_step[0]], partial(decode_video, by_step[0]))
    missing = next((step for step in range(len(rows)) if step not in by_step), None)
    if missing is not None:
        error = InputError(f"lacks frame {missing} in {table.camera}/. Copy or download it again.")
        return failed_entry(table.path, error, f"ep_{number}")
    files = [by_step[step] for step in range(len(rows))]
    return table.entry(number, rows, files, partial(_decode_pictures, files))


def _slice_columns(columns: dict[str, np.ndarray], names: list[str], rows: range) -> list[np.ndarray]:
    return [columns[name][rows.start : rows.stop] for name in names]


def _load_frames(archive: Archive, rows: range) -> list[np.ndarray]:
    return [archive.load(NPZ_KEY, rows)]


def _decode_pictures(files: Iterable[Path | io.BytesIO]) -> Iterator[np.ndarray]:
    return (read_picture(file)[None] for file in files)


# Lance


def is_lance(folder: Path) -> bool:
    return any((folder / "_versions").glob("*.manifest"))


def list_lance(root: Path, camera: str | None) -> list[Entry]:
    """Return an Entry for each episode of the table's latest version.

    Rows lie in fragments, whose files never change. So an episode stays in the cache when others are appended.
    """
    dataset = _open_lance(root)
    types = {field.name: str(field.type) for field in dataset.schema}
    if not {"episode_idx", "step_idx"} <= types.keys():
        raise InputError(f"lacks stable-worldmodel's columns episode_idx and step_idx. It has {', '.join(types):.200}.")
    cameras = {_dotted(name): name for name in types if types[name].endswith("binary")}
    camera = _choose_camera(cameras, camera and _dotted(camera))
    columns = _choose_columns([name for name in types if not types[name].endswith(("binary", "string"))])
    load = partial(_load_lance, root, dataset.version)

    all_rows = range(dataset.count_rows())
    numbers, steps = (column[:, 0] for column in load(["episode_idx", "step_idx"], all_rows))  # each [N]
    episodes = cut_stream(len(numbers), np.flatnonzero(np.diff(numbers)) + 1)
    if len(episodes) > len(np.unique(numbers)):
        raise InputError("has the rows of an episode in several places. Sort it by episode_idx and step_idx.")
    has_one_action = "action" in columns and load(["action"], range(1))[0].size == 1
    discrete = has_one_action and _are_indices(load(["action"], all_rows)[0])
    table = Table(root, "stable-worldmodel Lance", camera, columns, load, discrete)

    fragments = dataset.get_fragments()
    fragment_files = [_fragment_files(root, fragment) for fragment in fragments]
    fragment_of_row = np.repeat(np.arange(len(fragments)), [fragment.count_rows() for fragment in fragments])  # [N]
    entries = []
    for rows in episodes:
        number = int(numbers[rows.start])
        if (np.diff(steps[rows.start : rows.stop]) != 1).any():
            error = InputError("its step_idx skips or repeats, so some of its rows were lost or moved")
            entries.append(failed_entry(root, error, f"ep_{number}"))
            continue
        own_fragments = fragment_files[fragment_of_row[rows.start] : fragment_of_row[rows.stop - 1] + 1]
        files = [file for files in own_fragments for file in files]
        decode = partial(_decode_lance, root, dataset.version, cameras[camera], rows)
        entries.append(table.entry(number, rows, files, decode))
    return entries


def _open_lance(root: Path, version: int | None = None) -> Any:
    # It warns at every fork, as for a loader's workers. A child that opens the table anew gets threads of its own.
    warnings.filterwarnings("ignore", "lance is not fork-safe")
    return import_extra("lance", "pylance", "reading a Lance table").dataset(str(root.absolute()), version=version)


def _dotted(name: str) -> str:
    """Lance allows no dot in a name, so pixels.VIEW was saved as pixels_VIEW."""
    return re.sub("^pixels_", "pixels.", name)


def _are_indices(actions: np.ndarray) -> bool:
    """Return whether all of a data set's actions are integers from 0. Lance keeps no other sign of discrete ones."""
    values = actions[np.isfinite(actions)]
    return bool((values >= 0).all() and (values % 1 == 0).all())


def _fragment_files(root: Path, fragment: Any) -> list[Path]:
    files = [root / "data" / file.path for file in fragment.data_files()]
    deleted_rows = fragment.deletion_file()
    return files if deleted_rows is None else [*files, root / deleted_rows]


def _load_lance(root: Path, version: int, names: list[str], rows: range) -> list[np.ndarray]:
    if not names:
        return []
    table = _open_lance(root, version).to_table(columns=names, offset=rows.start, limit=len(rows))
    columns = [table[name].combine_chunks() for name in names]
    values = [column.flatten() if "list" in str(column.type) else column for column in columns]
    return [np.asarray(flat).reshape(len(rows), -1) for flat in values]


def _decode_lance(root: Path, version: int, name: str, rows: range) -> Iterator[np.ndarray]:
    table = _open_lance(root, version).to_table(columns=[name], offset=rows.start, limit=len(rows))
    return _decode_pictures(io.BytesIO(cell.as_py()) for cell in table[name])
