"""Find the captions of a folder of images that is no Hub data set: a text file for each, or one table of any name.

The files' names are the prompts only where there is neither. Each function takes `files`, all that the folder holds.
"""

import re
from pathlib import Path

from ..formats import tables
from ..formats.pictures import PICTURES
from ..messages import InputError, note

CAPTION_SUFFIXES = (".txt", ".caption")
CAPTION_WORDS = re.compile("caption|prompt|description", re.IGNORECASE)
MAX_CAPTION_BYTES = 1 << 20


def read_caption_files(images: list[Path], files: list[Path]) -> list[str] | None:
    """Return each image's caption from NAME.txt or NAME.png.txt beside it, or None if no image has such a file."""
    text_files = {file.with_suffix(""): file for file in files if file.suffix.lower() in CAPTION_SUFFIXES}
    caption_files = [text_files.get(image) or text_files.get(image.with_suffix("")) for image in images]
    if not any(caption_files):
        return None

    captions = []
    for image, file in zip(images, caption_files, strict=True):
        if file is None:
            lacking = caption_files.count(None)
            raise InputError(
                f"{image} has no caption, but other pictures do ({lacking:,} of {len(images):,} lack one). "
                f"Write {image.stem}.txt, which may be empty, or move the picture away."
            )
        text = tables.read_text(file, MAX_CAPTION_BYTES)
        captions.append(text.replace("\r\n", "\n").strip())
    return captions


def is_caption_table(file: Path, prompt_column: str) -> bool:
    """Return whether `file` is a table that names image files, and whose name or a column's name suggests captions."""
    if file.suffix.lower() not in tables.SUFFIXES:
        return False
    head = tables.read_head(file).lower()
    if not any(suffix in head for suffix in PICTURES):
        return False
    if CAPTION_WORDS.search(file.stem):
        return True
    columns = tables.read_columns(file, ["image", "file_name", prompt_column])
    return any(name.lower() == prompt_column.lower() or CAPTION_WORDS.search(name) for name in columns)


def find_caption_table(files: list[Path], prompt_column: str) -> Path | None:
    """Return the one table of captions, such as captions.csv, or None if there is none."""
    found = [file for file in files if is_caption_table(file, prompt_column)]
    if len(found) > 1:
        raise InputError(f"{found[0]} and {found[1]} both list pictures. Set data.path to the one with the captions.")
    return found[0] if found else None


def names_as_captions(images: list[Path], files: list[Path]) -> list[str]:
    """Return the images' names without their suffixes. Tell the user if a file beside them might hold captions."""
    text_suffixes = (*tables.SUFFIXES, *CAPTION_SUFFIXES, ".json", ".xlsx")
    unread = [file for file in files if file.suffix.lower() in text_suffixes]
    if images and unread:
        names = ", ".join(str(file) for file in unread[:3])
        note(f"not read: {names}. The prompts are the pictures' names. For captions, use NAME.txt or metadata.csv.")
    return [image.stem for image in images]
