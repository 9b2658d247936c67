"""The error for a user's mistake, which the commands print without a traceback."""

import importlib
from types import ModuleType


class InputError(ValueError):
    """A file, key or argument is wrong. The message names it, the cause and the mend."""


def import_extra(module: str, package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{purpose} needs the {package} package: pip install {package}") from error


def brief(error: BaseException) -> str:
    """Another library's message, cut to one line."""
    return (str(error).strip() or type(error).__name__).splitlines()[0][:200]
