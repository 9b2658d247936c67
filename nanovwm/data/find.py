"""Find the episodes in a file, a folder or a Hugging Face Hub data set, in any format, and read one of them.

Finding is cheap: it returns an Entry for each episode, and decodes nothing. docs/data.md lists the formats.
"""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TypeVar, get_args

from ..formats.hub import download_dataset, is_hub_id
from ..formats.pictures import is_own_animation
from ..messages import InputError, SetupError, brief, note
from .cameras import checked_camera, joined_entries
from .convert import Converted, convert
from .episodes import (
    HELD_OUT_SPLITS,
    Alignment,
    Camera,
    Entry,
    Episode,
    Reading,
    Sides,
    evenly,
    failed_entry,
    natural_sort_key,
)
from .layouts import (
    calvin,
    ctrl_world,
    dino_wm,
    hdf5,
    lerobot,
    npz,
    npz_streams,
    rlds,
    stable_worldmodel,
    videos,
    zarr_buffer,
)
from .outputs import drop_outputs

SIGNATURES = {b"PK\x03\x04": ".npz", b"\x89HDF": ".hdf5", b"GIF8": ".gif"}  # a file's first four bytes
KINDS = ".npz, HDF5, LeRobot, RLDS, zarr, DINO-WM, Ctrl-World, stable-worldmodel, videos, GIFs or numbered pictures"
SPLIT_NAME = re.compile(
    rf"(?:(?P<stem>.+)(?P<mark>[-_]))?(?:{'|'.join(HELD_OUT_SPLITS)})(?P<suffix>\..+|)", re.IGNORECASE
)
NEIGHBOURS = 16  # of an .npz file that is read by itself, to tell its form
Lister = Callable[[Path, str | None], list[Entry]]  # from a path and a camera to the episodes there
Result = TypeVar("Result")


@contextmanager
def blaming(name: str | Path) -> Iterator[None]:
    """Turn any error raised while reading into an InputError whose message begins with `name`."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{name}: {error}") from error
    except MemoryError as error:
        raise InputError(f"{name} doesn't fit in this machine's memory. Shrink or split the episode.") from error
    except Exception as error:  # zipfile, Pillow, h5py and pyarrow raise all kinds of errors on a damaged file
        cause = f"it lacks {error}" if isinstance(error, KeyError) else brief(error)
        raise InputError(f"{name} is damaged, or is not what its name says ({cause})") from error


def read_entry(entry: Entry, reading: Reading, sides: Sides | None = None, most: int | None = None) -> Converted:
    """Open and convert an episode. Any error names it."""
    with blaming(entry.name):
        return convert(entry.open(), reading, sides, most)


def or_failure(read: Callable[[], Result]) -> Result | str:
    """Return what `read` does, or the message of its error if that is a reason to skip the episode."""
    try:
        return read()
    except SetupError:  # skipping would be wrong: the user must set an option or install a package
        raise
    except InputError as error:
        return str(error)


def folder_lister(folder: Path) -> Lister | None:
    """Return the lister of the format that this folder is a data set of, or None. It owns all that is below."""
    if (folder / lerobot.INFO).is_file():
        return lerobot.list_episodes
    if (folder / calvin.INDEX).is_file():
        return calvin.list_episodes
    if rlds.is_data_set(folder):
        return rlds.list_episodes
    if zarr_buffer.is_buffer(folder):
        return zarr_buffer.list_episodes
    if dino_wm.is_data_set(folder):
        return dino_wm.list_episodes
    if ctrl_world.is_data_set(folder):
        return ctrl_world.list_episodes
    if stable_worldmodel.is_folder(folder):
        return stable_worldmodel.list_folder
    if stable_worldmodel.is_lance(folder):
        return stable_worldmodel.list_lance
    return None


def entries_in_container(path: Path, lister: Lister, camera: str | None) -> list[Entry]:
    """Return the episodes of a file or a data set's folder, as `lister` finds them.

    A container that can't be listed becomes one entry that fails when opened, so it is skipped like a damaged episode.
    """
    try:
        return lister(path, camera)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from error
    except Exception as error:
        return [failed_entry(path, error)]


def entries_in_file(file: Path, suffix: str, camera: str | None) -> list[Entry]:
    """Return the episodes of an .npz, HDF5 or zipped zarr file, and none for any other `suffix`."""
    if file.name.lower().endswith(zarr_buffer.ZIP_ENDING):
        return entries_in_container(file, zarr_buffer.list_episodes, camera)
    if suffix == ".npz":
        return entries_in_container(file, npz_streams.list_episodes, camera)
    if suffix in hdf5.SUFFIXES:
        return entries_in_container(file, stable_worldmodel.list_hdf5, camera)
    return []


def entries_under(root: Path, camera: str | None) -> Iterator[Entry]:
    """Yield the episodes in the folder `root`, to any depth. Hidden files and nanovwm's outputs are ignored."""
    visited = set()
    # A folder's action table may lie beside it, so each parent's tables are kept for its subfolders.
    root_siblings = list(root.absolute().parent.glob("*"))
    tables_in = {root.parent: videos.tables_by_stem(root_siblings)}
    for folder_name, subfolders, file_names in os.walk(root, followlinks=True):
        folder = Path(folder_name)
        real_folder = folder.resolve()
        if real_folder in visited:  # reached again through a symbolic link
            subfolders.clear()  # os.walk descends only into what is left in this list
            continue
        visited.add(real_folder)
        drop_outputs(folder, subfolders, file_names)

        lister = folder_lister(folder)
        if lister is not None:
            subfolders.clear()
            yield from entries_in_container(folder, lister, camera)
            continue

        # "~$" begins the lock files of Microsoft Office, and __MACOSX comes out of zip files made on a Mac.
        files = [folder / name for name in sorted(file_names) if not name.startswith((".", "~$"))]
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name != "__MACOSX")
        parent_tables = tables_in.get(folder.parent, {})
        tables_beside = parent_tables.get(folder.absolute().name.lower(), [])
        if subfolders:
            tables_in[folder] = videos.tables_by_stem(files)

        chunks = [file for file in files if npz_streams.CHUNK_NAME.fullmatch(file.name)]
        array_entries = npz_streams.list_chunks(chunks, camera)
        npz_tables = videos.npz_tables(folder, files, subfolders)
        for file in files:
            if not npz_streams.CHUNK_NAME.fullmatch(file.name) and file not in npz_tables:
                array_entries += entries_in_file(file, file.suffix.lower(), camera)
        yield from array_entries

        other_files = _without_previews(files, array_entries)
        yield from videos.list_media(folder, other_files, tables_beside, camera)


def _without_previews(files: list[Path], array_entries: list[Entry]) -> list[Path]:
    """Return a folder's files, less the videos and images that only show the episodes of its array files."""
    taken_stems = set()
    for entry in array_entries:
        # A file that is too damaged to list has no layout, so it may be ALOHA's. ManiSkill's are known by their names.
        is_damaged = not entry.layout
        has_maniskill_name = entry.path.suffix == ".h5" and entry.path.with_suffix(".json").is_file()
        if entry.layout == hdf5.MANISKILL or (is_damaged and has_maniskill_name):
            return []  # its previews may have any name
        taken_stems.add(entry.path.stem)
        if entry.layout == hdf5.ALOHA or is_damaged:
            taken_stems.update(entry.path.stem + ending for ending in hdf5.ALOHA_PREVIEWS)
    return [file for file in files if file.stem not in taken_stems]


def _entries_in_named_file(file: Path, camera: str | None) -> list[Entry]:
    """Return the episodes of a file that the user named. Its first bytes count for more than its suffix."""
    if rlds.SHARD.fullmatch(file.name):
        return entries_in_container(file, rlds.list_episodes, camera)
    if zarr_buffer.is_zipped_buffer(file):
        return entries_in_container(file, zarr_buffer.list_episodes, camera)
    with file.open("rb") as stream:
        signature = stream.read(4)
    suffix = SIGNATURES.get(signature, file.suffix.lower())
    if suffix in videos.VIDEOS:
        return [videos.media_entry(file, "video", {"": [file]}, videos.tables_of_video(file), camera)]

    entries = entries_in_file(file, suffix, camera)
    if not any(entry.layout == form.name for entry in entries[:1] for form in npz.IF_ANY_ACTS_FIRST):
        return entries
    others = sorted(set(file.parent.glob("*.npz")) - {file})
    neighbours = [
        entry for i in evenly(len(others), NEIGHBOURS) for entry in entries_in_file(others[i], ".npz", camera)
    ]
    return npz_streams.in_one_form(entries + neighbours)[: len(entries)]


def _with_named_split(root: Path, entries: list[Entry]) -> list[Entry]:
    """Return `entries`, with those held out whose path below `root` names a validation set.

    Such a name is val/ or val.npz, or play-val.npz beside play.npz or play-train.npz. Alone, grasp_test.mp4 is none.
    """

    @cache
    def is_held_out(path: Path) -> bool:
        if path == root:
            return False
        name = SPLIT_NAME.fullmatch(path.name)
        if name is None:
            return is_held_out(path.parent)
        stem, mark, suffix = name.groups()
        partners = (f"{stem}{suffix}", f"{stem}{mark}train{suffix}")
        return not stem or any(path.with_name(other).exists() for other in partners) or is_held_out(path.parent)

    entries = list(entries)
    for index, entry in enumerate(entries):
        if not entry.held_out and is_held_out(entry.path):
            entries[index] = entry._replace(held_out=True, held_out_by_name=True)
    return entries


def _needed_files(name: str | Path, camera: str | None, folder: Path) -> list[str] | None:
    with blaming(name):
        return lerobot.needed_files(folder, camera)


def find_episodes(path: str | Path, camera: Camera) -> tuple[Path, list[Entry]]:
    """Return the local file or folder that `path` stands for, and its episodes sorted by name."""
    if isinstance(camera, tuple):
        roots, listings = zip(*(find_episodes(path, name) for name in camera), strict=True)
        return roots[0], joined_entries(camera, listings)

    root = Path(path).expanduser()
    has_episode_suffix = root.suffix.lower() in (".npz", *hdf5.SUFFIXES, *videos.VIDEOS)
    if not root.exists() and is_hub_id(path) and not has_episode_suffix:
        root = download_dataset(str(path), partial(_needed_files, path, camera))

    if root.is_dir():
        entries = _with_named_split(root, npz_streams.in_one_form(list(entries_under(root, camera))))
    elif root.is_file():
        entries = _entries_in_named_file(root, camera)
    else:
        raise InputError(f"{root}: no such file or folder. Give episodes, or 'pushing' for the built-in world.")
    if not entries:
        drawn = min(filter(is_own_animation, root.rglob("*")), default=None)
        if drawn:
            raise InputError(f"{root} holds no episodes, only what nanovwm drew. To read {drawn}, give that file.")
        raise InputError(f"{root} holds no episodes. They can be {KINDS}.")
    entries.sort(key=lambda entry: natural_sort_key(entry.name))
    return root, entries


def find_episode(path: str | Path, camera: Camera, number: int | None) -> Entry:
    """Return episode `number` at `path`, counting from 0. `number` may be None if there is only one."""
    _, entries = find_episodes(path, camera)
    if number is None and len(entries) == 1:
        return entries[0]
    if number is None or number not in range(len(entries)):
        noun = "episodes" if len(entries) > 1 else "episode"
        advice = f"Choose one from 0 to {len(entries) - 1} with --episode or episode=."
        raise InputError(f"{path} holds {len(entries)} {noun}. {advice}")
    return entries[int(number)]


def read_episode(
    path: str | Path,
    camera: str | Sequence[str] | None = None,
    *,
    episode: int | None = None,
    alignment: Alignment | None = None,
    upside_down: bool = False,
    discrete: bool | None = None,
) -> Episode:
    """Read one episode, at its own resolution.

    If `path` holds several episodes, `episode` chooses one, counting from 0. If an episode has several cameras,
    `camera` names one, or lists some to stack from top to bottom. docs/data.md explains the other options.
    """
    reading = _checked_reading(camera, alignment, upside_down, discrete)
    return _read(find_episode(path, reading.camera, episode), reading, noted=set())


def read_episodes(
    path: str | Path,
    camera: str | Sequence[str] | None = None,
    *,
    alignment: Alignment | None = None,
    upside_down: bool = False,
    discrete: bool | None = None,
) -> Iterator[Episode]:
    """Yield every episode under `path`, in order and one at a time. The options are those of `read_episode`.

    An episode that can't be read is named on stderr and skipped. If none can be read, that is an error.
    """
    reading = _checked_reading(camera, alignment, upside_down, discrete)
    _, entries = find_episodes(path, reading.camera)  # outside the generator, so that a wrong path fails at the call
    return _read_all(entries, reading)


def _checked_reading(camera: object, alignment: Alignment | None, upside_down: bool, discrete: bool | None) -> Reading:
    if alignment not in (None, *get_args(Alignment)):
        raise InputError(f"alignment must be one of {get_args(Alignment)}, not {alignment!r}")
    return Reading(checked_camera(camera), alignment, upside_down, discrete=discrete)


def _read(entry: Entry, reading: Reading, noted: set[str]) -> Episode:
    """Read an episode, and print those of its notes that are not yet in `noted`."""
    converted = read_entry(entry, reading)
    for text in converted.notes:
        if text not in noted:
            noted.add(text)
            note(f"{entry.name}: {text}")
    return converted.episode


def _read_all(entries: list[Entry], reading: Reading) -> Iterator[Episode]:
    noted: set[str] = set()
    failures = []
    for entry in entries:
        episode = or_failure(partial(_read, entry, reading, noted))
        if isinstance(episode, Episode):
            yield episode
            continue
        failures.append(episode)
        if len(failures) == len(entries):
            raise nothing_readable(failures[0], len(entries))
        note(f"skipped {episode}")


def nothing_readable(first_failure: str, count: int) -> InputError:
    """Return the error for `count` episodes of which none can be read."""
    if count == 1:
        return InputError(first_failure)
    return InputError(f"{first_failure} No other of the {count} episodes can be read either.")
