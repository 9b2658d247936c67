"""Keep eval.py and sample.py from writing over any of the user's input files."""

from collections.abc import Iterable
from pathlib import Path

from ...data.episodes import Camera
from ...data.find import find_episodes
from ...data.pushing import PUSHING
from ...messages import InputError


def check_not_one_of(output: Path, inputs: Iterable[Path]) -> None:
    """Raise an InputError if `output` is one of the files `inputs`, under any name: links count."""
    if output.exists() and any(file.exists() and output.samefile(file) for file in inputs):
        raise _would_be_lost(output)


def check_not_an_episode(output: Path, data: str | None, camera: Camera) -> None:
    """Raise an InputError if writing `output` would replace a file of any episode at `data`, used or not."""
    if data in (None, PUSHING) or not output.exists():
        return
    root, entries = find_episodes(data, camera)
    for entry in entries:
        check_not_one_of(output, [entry.path, *entry.files])

    # An entry lists only the files that are read. Its folder may hold more of it, such as another camera's video.
    own_place = output.parent.resolve() / output.name
    if any(root.resolve() in path.parents for path in (own_place, output.resolve())):
        raise _would_be_lost(output)


def _would_be_lost(output: Path) -> InputError:
    return InputError(f"{output} is among the input files, and would be written over. Give another --out.")
