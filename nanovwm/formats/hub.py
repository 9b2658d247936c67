"""A path, or a Hub id in its place."""

import re
from pathlib import Path
from typing import Any

from ..messages import InputError, brief, import_extra

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")  # owner/name, or owner/name@revision


def is_hub_id(source: str | Path) -> bool:
    """A mistyped runs/demo has the form of one too, so an owner that is a folder here means a path."""
    return bool(HUB_ID.fullmatch(str(source))) and not Path(str(source).partition("/")[0]).is_dir()


def download(source: str, **options: Any) -> Path:
    """The folder of a Hub repository's files. `options` are those of `snapshot_download`."""
    hub = import_extra("huggingface_hub", "huggingface_hub", f"{source} is not on this machine, and downloading it")
    name, _, revision = source.partition("@")
    try:
        return Path(hub.snapshot_download(name, **options | ({"revision": revision} if revision else {})))
    except Exception as error:  # the client's errors share no base class, and differ between its releases
        raise InputError(f"{source} is not on this machine, and the Hub didn't give it: {brief(error)}") from error
