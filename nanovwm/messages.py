"""What the user is told: errors for their mistakes, and notes and progress bars, which only rank 0 shows."""

import importlib
import os
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from tqdm import tqdm


class InputError(ValueError):
    """A file, key or argument is wrong. The message names it, the cause and the fix.

    The commands print it without a traceback, and exit with status 2.
    """


class SetupError(InputError):
    """An InputError whose fix is an option or an install. Code that skips bad files must stop at this one."""


def import_extra(module: str, package: str, purpose: str) -> ModuleType:
    """Import and return an optional dependency. If it is missing, raise an error that gives the install command."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(f"{purpose} needs the {package} package: pip install {package}") from error


def brief(error: BaseException) -> str:
    """Return another library's error message cut to one short line, or the error's type if it has no message."""
    message = str(error).strip()
    if not message:
        message = type(error).__name__
    first_line = message.splitlines()[0]
    return first_line[:200]


def is_quiet() -> bool:
    """Return whether this process is a rank other than 0. It reads torchrun's variable, so it needs no torch."""
    return os.environ.get("RANK", "0") != "0"


def note(text: str) -> None:
    """Print a line to stderr, without breaking a progress bar."""
    if not is_quiet():
        tqdm.write(text, sys.stderr)


def progress(items: Iterable[Any], label: str, unit: str, **options: Any) -> tqdm:
    """Return a tqdm progress bar over `items`. `options` are tqdm's, and replace the defaults here."""
    defaults: dict[str, Any] = {
        "mininterval": 0.5 if sys.stderr.isatty() else 15,  # seconds between redraws: a log file keeps every one
        "maxinterval": 60,
        "delay": 2,  # work that takes less than this many seconds shows no bar
        "leave": False,
    }
    options = defaults | options
    return tqdm(items, label, unit=unit, dynamic_ncols=True, disable=is_quiet(), **options)
