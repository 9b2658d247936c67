"""Find the images of an image or VLM data set: files in a folder, or a column of a CSV, JSONL or parquet table.

A table's cell holds either a path relative to the table's folder or, in parquet, the image's bytes.
"""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..formats import tables
from ..formats.hub import download, is_hub_id
from ..formats.pictures import PICTURES
from ..messages import InputError
from .outputs import drop_outputs


def find_root(path: str, advice: str) -> Path:
    """Return the local file or folder that `path` stands for, downloading it if it is a Hub data set's id."""
    root = Path(path).expanduser()
    has_file_suffix = root.suffix.lower() in (*PICTURES, *tables.SUFFIXES, ".json", ".yaml", ".yml")
    if not root.exists() and is_hub_id(path) and not has_file_suffix:
        root = download(path, repo_type="dataset")
    if not root.exists():
        raise InputError(f"{root}: no such file or folder. {advice}")
    return root


def visible_files(root: Path) -> list[Path]:
    """Return the sorted files under `root`, less hidden ones and nanovwm's outputs, or `root` if it is a file."""
    if not root.is_dir():
        return [root]
    files = []
    for folder, subfolders, names in os.walk(root):
        drop_outputs(Path(folder), subfolders, names)
        for name in names:
            file = Path(folder, name)
            parts = file.relative_to(root).parts
            if not any(part.startswith((".", "__MACOSX")) for part in parts):
                files.append(file)
    return sorted(files)


def find_pictures(root: Path) -> list[Path]:
    return [file for file in visible_files(root) if file.suffix.lower() in PICTURES]


def find_tables(root: Path) -> list[Path]:
    """Return the tables to read: `root` itself if it is one, or those of the Hub data set in the folder `root`.

    A Hub data set's tables are parquet files or are named `metadata`. If it has a training split, only that is used.
    """
    found = []
    for file in visible_files(root):
        is_table = file.suffix.lower() in tables.SUFFIXES
        is_hub_table = file.suffix == ".parquet" or file.stem == "metadata"
        if is_table and (file == root or is_hub_table):
            found.append(file)
    train_split = [file for file in found if "train" in file.relative_to(root).as_posix()]
    if train_split:
        return train_split
    return found


def picture_column(columns: dict[str, Sequence[Any]], name: str, table: Path) -> Sequence[Any]:
    """Return the column of images. The Hub's image folders call the `image` column `file_name`."""
    lower_case = {key.lower() for key in columns}
    has_only_file_name = "file_name" in lower_case and "image" not in lower_case
    if name == "image" and ("file_name" in columns or has_only_file_name):
        name = "file_name"
    return tables.column(columns, name, table)


def picture_file(cell: Any, folder: Path) -> Path | io.BytesIO:
    """Return the image in a table's cell as something that `read_picture` can open."""
    value = tables.plain_value(cell)
    if isinstance(value, dict):  # the Hub's parquet files hold {"bytes": ..., "path": ...}
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return io.BytesIO(value)
    relative_path = str(value or "").replace("\\", "/")  # the table may have been written on Windows
    return folder / relative_path
