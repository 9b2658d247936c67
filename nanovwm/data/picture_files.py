"""Find pictures: in a folder, or in a table's column, as paths from the table's folder or as bytes in parquet."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..formats import tables
from ..formats.hub import download, is_hub_id
from ..formats.pictures import PICTURES
from ..messages import InputError


def find_root(path: str, advice: str) -> Path:
    """A file, a folder, or that of a data set on the Hub."""
    root, files = Path(path).expanduser(), (*PICTURES, *tables.SUFFIXES, ".json", ".yaml", ".yml")
    if not root.exists() and is_hub_id(path) and root.suffix.lower() not in files:
        root = download(path, repo_type="dataset")
    if not root.exists():
        raise InputError(f"{root}: no such file or folder. {advice}")
    return root


def visible_files(root: Path) -> list[Path]:
    if not root.is_dir():
        return [root]
    files = (Path(folder, name) for folder, _, names in os.walk(root) for name in names)
    return sorted(f for f in files if not any(part.startswith((".", "__MACOSX")) for part in f.relative_to(root).parts))


def find_pictures(root: Path) -> list[Path]:
    return [file for file in visible_files(root) if file.suffix.lower() in PICTURES]


def find_tables(root: Path) -> list[Path]:
    """In a folder, only the tables of a Hub data set count, and of its splits only the one to train on."""
    found = [file for file in visible_files(root) if file.suffix.lower() in tables.SUFFIXES]
    found = [file for file in found if file == root or file.suffix == ".parquet" or file.stem == "metadata"]
    return [file for file in found if "train" in file.relative_to(root).as_posix()] or found


def picture_column(columns: dict[str, Sequence[Any]], name: str, table: Path) -> Sequence[Any]:
    return tables.column(columns, "file_name" if name == "image" and "file_name" in columns else name, table)


def picture_file(cell: Any, folder: Path) -> Path | io.BytesIO:
    value = tables.plain_value(cell)
    value = value.get("bytes") or value.get("path") if isinstance(value, dict) else value
    return io.BytesIO(value) if isinstance(value, bytes) else folder / str(value or "").replace("\\", "/")
