"""Find the episodes in a file, a folder or a Hugging Face Hub data set, in any format, and read one of them.

Finding is cheap: it returns an Entry for each episode, and decodes nothing. docs/data.md lists the formats.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NoReturn, get_args

from ..formats.hub import download, is_hub_id
from ..messages import InputError, SetupError, brief
from .episodes import Alignment, Entry, Episode, Reading, standardise
from .layouts import hdf5, lerobot, npz, videos

SIGNATURES = {b"PK\x03\x04": ".npz", b"\x89HDF": ".hdf5", b"GIF8": ".gif"}  # a file's first four bytes
HDF5_SUFFIXES = (".hdf5", ".h5")
KINDS = ".npz, HDF5, LeRobot, videos, GIFs or folders of numbered pictures"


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


def natural_sort_key(name: str) -> list[int | str]:
    """Return a sort key that compares runs of digits as numbers, so that 2 comes before 10."""
    key: list[int | str] = []
    for index, piece in enumerate(re.split(r"(\d+)", name)):
        is_digits = index % 2 == 1  # re.split alternates between text and the captured group
        key.append(int(piece) if is_digits else piece)
    return key


def entries_in_container(
    path: Path, lister: Callable[[Path, str | None], list[Entry]], camera: str | None
) -> list[Entry]:
    """Return the episodes of an HDF5 file or a LeRobot data set, as `lister` finds them.

    A container that can't be listed becomes one entry that fails when opened, so it is skipped like a damaged episode.
    """

    def fail(error: Exception) -> NoReturn:
        raise error

    try:
        return lister(path, camera)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from error
    except Exception as error:
        return [Entry(path, layout="", files=(), open=partial(fail, error))]


def entries_in_file(file: Path, suffix: str, camera: str | None) -> list[Entry]:
    """Return the episodes of an .npz or HDF5 file, and none for any other `suffix`."""
    if suffix == ".npz":
        return [Entry(file, layout=".npz", files=(file,), open=partial(npz.open_npz, file, camera))]
    if suffix in HDF5_SUFFIXES:
        return entries_in_container(file, hdf5.list_demos, camera)
    return []


def entries_under(root: Path, camera: str | None) -> Iterator[Entry]:
    """Yield the episodes in the folder `root`, to any depth. Hidden files and folders are ignored."""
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

        if (folder / lerobot.INFO).is_file():
            subfolders.clear()
            yield from entries_in_container(folder, lerobot.list_episodes, camera)
            continue

        # "~$" begins the lock files of Microsoft Office, and __MACOSX comes out of zip files made on a Mac.
        files = [folder / name for name in sorted(file_names) if not name.startswith((".", "~$"))]
        subfolders[:] = sorted(name for name in subfolders if not name.startswith(".") and name != "__MACOSX")
        parent_tables = tables_in.get(folder.parent, {})
        tables_beside = parent_tables.get(folder.absolute().name.lower(), [])
        if subfolders:
            tables_in[folder] = videos.tables_by_stem(files)

        array_entries = []
        for file in files:
            array_entries += entries_in_file(file, file.suffix.lower(), camera)
        yield from array_entries

        # A video or an image with the name of an array file is only a preview of it.
        taken_stems = {entry.path.stem for entry in array_entries}
        other_files = [file for file in files if file.stem not in taken_stems]
        yield from videos.list_media(folder, other_files, tables_beside, camera)


def _entries_in_named_file(file: Path, camera: str | None) -> list[Entry]:
    """Return the episodes of a file that the user named. Its first bytes count for more than its suffix."""
    with file.open("rb") as stream:
        signature = stream.read(4)
    suffix = SIGNATURES.get(signature, file.suffix.lower())
    if suffix not in videos.VIDEOS:
        return entries_in_file(file, suffix, camera)

    tables = videos.tables_by_stem(list(file.parent.iterdir()))
    own_tables = tables.get(file.stem.lower())
    if not own_tables:
        own_tables = tables.get("actions", []) + tables.get("action", [])
    return [videos.media_entry(file, "video", {"": [file]}, own_tables, camera)]


def find_episodes(path: str | Path, camera: str | None) -> tuple[Path, list[Entry]]:
    """Return the local file or folder that `path` stands for, and its episodes sorted by name."""
    root = Path(path).expanduser()
    has_episode_suffix = root.suffix.lower() in (".npz", *HDF5_SUFFIXES, *videos.VIDEOS)
    if not root.exists() and is_hub_id(path) and not has_episode_suffix:
        root = download(str(path), repo_type="dataset")

    if root.is_dir():
        entries = list(entries_under(root, camera))
    elif root.is_file():
        entries = _entries_in_named_file(root, camera)
    else:
        raise InputError(f"{root}: no such file or folder. Give episodes, or 'pushing' for the built-in world.")
    if not entries:
        raise InputError(f"{root} holds no episodes. They can be {KINDS}.")
    entries.sort(key=lambda entry: natural_sort_key(entry.name))
    return root, entries


def find_episode(path: str | Path, camera: str | None, number: int | None) -> Entry:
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
    camera: str | None = None,
    *,
    episode: int | None = None,
    alignment: Alignment | None = None,
    upside_down: bool = False,
    discrete: bool | None = None,
) -> Episode:
    """Read one episode, at its own resolution.

    If `path` holds several episodes, `episode` chooses one, counting from 0. If an episode has several cameras,
    `camera` names one. docs/data.md explains the other options.
    """
    if alignment not in (None, *get_args(Alignment)):
        raise InputError(f"alignment must be one of {get_args(Alignment)}, not {alignment!r}")
    entry = find_episode(path, camera, episode)
    reading = Reading(camera, alignment, upside_down, discrete=discrete)
    with blaming(entry.name):
        result, _, _ = standardise(entry.open(), reading)
    return result
