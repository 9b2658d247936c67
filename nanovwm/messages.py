"""What the user is told: the error for a mistake, which the commands print without a traceback, and notes."""

import importlib
import os
import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from tqdm import tqdm


class InputError(ValueError):
    """A file, key or argument is wrong. The message names it, the cause and the mend."""


class SetupError(InputError):
    """The mend is an option or an install, so skipping the file and going on would be wrong."""


def import_extra(module: str, package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SetupError(f"{purpose} needs the {package} package: pip install {package}") from error


def brief(error: BaseException) -> str:
    """Another library's message, cut to one line."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]


def is_quiet() -> bool:
    """Under torchrun, only the first rank speaks."""
    return os.environ.get("RANK", "0") != "0"


def note(text: str) -> None:
    if not is_quiet():
        tqdm.write(text, sys.stderr)


def progress(items: Iterable[Any], label: str, unit: str, **options: Any) -> tqdm:
    """A bar that shows only for slow work, and seldom redraws in a log file."""
    pace: dict[str, Any] = {
        "mininterval": 0.5 if sys.stderr.isatty() else 15,
        "maxinterval": 60,
        "delay": 2,
        "leave": False,
    }
    return tqdm(items, label, unit=unit, dynamic_ncols=True, disable=is_quiet(), **pace | options)
