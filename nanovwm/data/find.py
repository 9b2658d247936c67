"""Find the episodes at a path, whatever their layouts, and read one. docs/data.md lists the layouts."""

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

SIGNATURES = {b"PK\x03\x04": ".npz", b"\x89HDF": ".hdf5", b"GIF8": ".gif"}
KINDS = ".npz, HDF5, LeRobot, videos, GIFs or folders of numbered pictures"


@contextmanager
def blaming(name: str | Path) -> Iterator[None]:
    """Turn whatever goes wrong in reading into an InputError that begins with `name`."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"{name}: {error}") from error
    except MemoryError as error:
        raise InputError(f"{name} doesn't fit in this machine's memory. Shrink or split the episode.") from error
    except Exception as error:  # zipfile, Pillow, h5py and pyarrow raise every kind there is on a damaged file
        cause = f"it lacks {error}" if isinstance(error, KeyError) else brief(error)
        raise InputError(f"{name} is damaged, or is not what its name says ({cause})") from error


def in_order(name: str) -> list[int | str]:
    """A sort key that puts 2 before 10."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"(\d+)", name))]


def listed(path: Path, lister: Callable[[Path, str | None], list[Entry]], camera: str | None) -> list[Entry]:
    """A container that can't be listed counts as one damaged episode."""

    def fail(error: Exception) -> NoReturn:
        raise error

    try:
        return lister(path, camera)
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from error
    except Exception as error:
        return [Entry(path, "", (), partial(fail, error))]


def in_file(file: Path, suffix: str, camera: str | None) -> list[Entry]:
    if suffix == ".npz":
        return [Entry(file, ".npz", (file,), partial(npz.open_npz, file, camera))]
    return listed(file, hdf5.list_demos, camera) if suffix in (".hdf5", ".h5") else []


def under(root: Path, camera: str | None) -> Iterator[Entry]:
    seen, tables = set(), {root.parent: videos.tables_by_stem(list(root.absolute().parent.glob("*")))}
    for name, folders, names in os.walk(root, followlinks=True):
        folder = Path(name)
        files = [folder / name for name in sorted(names) if not name.startswith((".", "~$"))]
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name != "__MACOSX")
        if (real := folder.resolve()) in seen:  # through a link
            folders.clear()
        elif (folder / lerobot.INFO).is_file():
            folders.clear()
            yield from listed(folder, lerobot.list_episodes, camera)
        else:
            beside = tables.get(folder.parent, {}).get(folder.absolute().name.lower(), [])
            tables |= {folder: videos.tables_by_stem(files)} if folders else {}
            arrays = [entry for file in files for entry in in_file(file, file.suffix.lower(), camera)]
            stems = {entry.path.stem for entry in arrays}  # a video or picture with an episode's name only shows it
            yield from arrays
            yield from videos.list_media(folder, [file for file in files if file.stem not in stems], beside, camera)
        seen.add(real)


def find_episodes(path: str | Path, camera: str | None) -> tuple[Path, list[Entry]]:
    """Where `path` is, and its episodes in the order of their names. Nothing is decoded yet."""
    root = Path(path).expanduser()
    if not root.exists() and is_hub_id(path) and root.suffix.lower() not in (".npz", ".hdf5", ".h5", *videos.VIDEOS):
        root = download(str(path), repo_type="dataset")
    if root.is_dir():
        entries = list(under(root, camera))
    elif root.is_file():
        with root.open("rb") as file:
            suffix = SIGNATURES.get(file.read(4), root.suffix.lower())
        entries = in_file(root, suffix, camera)
        if suffix in videos.VIDEOS:
            tables = videos.tables_by_stem(list(root.parent.iterdir()))
            own = tables.get(root.stem.lower()) or tables.get("actions", []) + tables.get("action", [])
            entries = [videos.media_entry(root, "video", {"": [root]}, own, camera)]
    else:
        raise InputError(f"{root}: no such file or folder. Give episodes, or 'pushing' for the built-in world.")
    if not entries:
        raise InputError(f"{root} holds no episodes. They can be {KINDS}.")
    return root, sorted(entries, key=lambda entry: in_order(entry.name))


def find_episode(path: str | Path, camera: str | None, number: int | None) -> Entry:
    _, entries = find_episodes(path, camera)
    if number is None and len(entries) == 1:
        return entries[0]
    if number is None or number not in range(len(entries)):
        choose = f"Choose one from 0 to {len(entries) - 1} with --episode or episode=."
        raise InputError(f"{path} holds {len(entries)} episode{'s' * (len(entries) > 1)}. {choose}")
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
    """Read the episode at `path`. If there are several, `episode` counts them from 0, and `camera` names one."""
    if alignment not in (None, *get_args(Alignment)):
        raise InputError(f"alignment must be one of {get_args(Alignment)}, not {alignment!r}")
    entry = find_episode(path, camera, episode)
    with blaming(entry.name):
        return standardise(entry.open(), Reading(camera, alignment, upside_down, discrete=discrete))[0]
