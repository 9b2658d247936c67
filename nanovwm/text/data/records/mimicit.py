"""MIMIC-IT (Li et al., 2023): instructions by id, a file of base64 pictures, and each example's in-context ids."""

import base64
import functools
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ....formats import tables
from ....formats.pictures import read_picture
from ....formats.schema import build, require
from ....formats.weights import read_json
from ....messages import InputError, brief, import_extra
from ...formats.chat import Conversation, Turn
from . import some_of

YAML_KEYS = {"mimicit_path": "path", "images_path": "images", "train_config_path": "train_config"}
YAML_KEYS |= {"num_samples": "samples", "task_description": "descriptions"}


@dataclass(frozen=True)
class Ingredient:
    """One `[[data.mixture]]`. `path` is MIMIC-IT's instructions, or a chat file."""

    name: str
    path: str
    images: str | None = None
    train_config: str | None = None
    group: Literal["IMAGE_TEXT", "IMAGE_TEXT_IN_CONTEXT", "VIDEO_TEXT", "TEXT_ONLY"] = "IMAGE_TEXT"
    samples: int = 0  # in an epoch, by leaving some out or repeating them. 0 and -1 are all
    descriptions: tuple[str, ...] = ()  # of the task

    def __post_init__(self) -> None:
        require(self, -1, "samples", maximum=10**8)


def read_yaml(path: Path) -> list[Ingredient]:
    """Otter's list of data sets. A path starts from here, as in the original, or else from the list's folder."""
    yaml, parts = import_extra("yaml", "PyYAML", f"reading {path}"), []
    try:
        for group, sets in yaml.safe_load(tables.read_text(path, 1 << 20)).items():
            for name, keys in (sets or {}).items():
                own = {YAML_KEYS.get(key, key): value for key, value in keys.items() if value not in (None, "")}
                for key in own.keys() & {"path", "images", "train_config"}:
                    own[key] = own[key] if Path(own[key]).expanduser().exists() else str(path.parent / own[key])
                if isinstance(own.get("descriptions"), str):
                    own["descriptions"] = [own["descriptions"]]
                parts.append(build(Ingredient, own | {"name": str(name), "group": group}, f"{path}: {name}"))
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split()):.250}") from error
    except (AttributeError, TypeError) as error:
        raise InputError(f"{path} must list groups, under each its data sets, and under each of those keys") from error
    return parts


@functools.lru_cache(maxsize=1)  # several data sets often share one large file
def read_images(path: Path, _modified: float) -> tuple[dict[str, int], Sequence[Any]]:
    """Each id's place among the base64 texts."""
    if path.suffix.lower() == ".json":
        content = read_json(path)
        return {name: number for number, name in enumerate(content)}, list(content.values())
    columns = tables.read_columns(path)
    texts, others = tables.column(columns, "base64", path), [name for name in columns if name.lower() != "base64"]
    if len(others) != 1 and "__index_level_0__" not in others:
        raise InputError(f"{path} must have base64 and one column of ids, but it has: {', '.join(columns):.200}")
    names = columns.get("__index_level_0__", columns[others[0]])  # which is how pandas stores an index
    return {str(tables.plain_value(name)): number for number, name in enumerate(names)}, texts


def plain_words(text: str) -> str:
    return " ".join(re.sub(r"""[^\w\s.,?!()"']""", "", text).split())


class MimicIt:
    def __init__(self, part: Ingredient, frames: int, related: bool, keep_symbols: bool) -> None:
        self.part, self.groups, self.frames, self.keep_symbols = part, [part.group], frames, keep_symbols
        self.records: Any = read_json(self.file(part.path)).get("data")
        if not isinstance(self.records, dict):
            raise InputError(f'{part.path} has no table of records under "data". A chat file\'s name ends in .jsonl.')
        self.places: dict[str, int] = {}
        if part.group != "TEXT_ONLY":
            if not part.images:
                raise InputError(f"{part.path} needs its file of images. List both in a data.mixture or a YAML file.")
            self.places, self.images = read_images(path := self.file(part.images), path.stat().st_mtime)
        for name in self.records:
            self.check(name)
        contexts = {name: (record.get("rel_ins_ids") or []) if related else [] for name, record in self.records.items()}
        self.examples = list((read_json(self.file(part.train_config)) if part.train_config else contexts).items())
        for name, context in self.examples:
            named = [name, *context] if isinstance(context, list) else [context]
            if unknown := [other for other in named if not isinstance(other, str) or other not in self.records]:
                source = part.train_config or part.path
                raise InputError(f"{source}, record {name}: {unknown[0]!r:.60} is not a record's id in {part.path}")
        self.keys = [next(iter(self.pictures(name)), name) for name, _ in self.examples]

    def file(self, name: str) -> Path:
        if not (path := Path(name).expanduser()).exists():
            raise InputError(f"{path}, a file of the data set {self.part.name}, is missing")
        return path

    def pictures(self, name: str) -> list[str]:
        return [] if self.part.group == "TEXT_ONLY" else self.records[name]["image_ids"]

    def check(self, name: str) -> None:
        record, where = self.records[name], f"{self.part.path}, record {name}"
        for key in ("instruction", "answer"):
            if not isinstance(record, dict) or not isinstance(record.get(key), str):
                raise InputError(f'{where}: it needs an "{key}" that is text')
        if self.part.group != "TEXT_ONLY" and not (isinstance(record.get("image_ids"), list) and record["image_ids"]):
            raise InputError(f'{where}: it needs a list of "image_ids", unless its group is TEXT_ONLY')
        for image in self.pictures(name):
            if not isinstance(image, str) or image not in self.places:
                raise InputError(f"{where}: the image {image!r:.60} is missing from {self.part.images}")

    def picture(self, name: str) -> np.ndarray:
        try:
            text = tables.plain_value(self.images[self.places[name]])
            text = text.decode() if isinstance(text, bytes) else text
            return read_picture(io.BytesIO(base64.urlsafe_b64decode(text + "==")))  # which takes both alphabets
        except (ValueError, TypeError) as error:
            raise InputError(f"the image {name} in {self.part.images} is damaged: {brief(error)}") from error

    def where(self, index: int) -> str:
        return f"{self.part.path}, record {self.examples[index][0]}"

    def read(self, index: int, rng: np.random.Generator | None) -> list[Conversation]:
        (name, context), turns, part = self.examples[index], list[Turn](), self.part
        for other in (*context, name):
            # In context, each turn has its own pictures. Otherwise all are about the example's, which come first.
            shown = self.pictures(other) if part.group == "IMAGE_TEXT_IN_CONTEXT" else self.pictures(name) * (not turns)
            frames = [self.picture(image) for image in some_of(shown, self.frames)]
            question, answer = (self.records[other][key].strip() for key in ("instruction", "answer"))
            if not self.keep_symbols:
                question, answer = plain_words(question), plain_words(answer)
            turns.append(Turn(question, answer, [frames] if frames else []))
        system = part.descriptions[rng.integers(len(part.descriptions)) if rng else 0] if part.descriptions else None
        return [Conversation(turns, system, part.group)]
