"""Read MIMIC-IT (Li et al., 2023), the instruction-tuning data of Otter, and the YAML file that lists its datasets.

A dataset has up to three files: the instructions and answers by id, the base64 images by id, and a "train config" that
gives each example the ids of its in-context examples. An example becomes one conversation, with those as earlier turns.
"""

import base64
import functools
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from ...formats import tables
from ...formats.pictures import read_picture
from ...formats.schema import build, require
from ...formats.weights import read_json
from ...messages import InputError, brief, import_extra
from ..chat import Conversation, Turn
from .records import Records, evenly_spaced

# From the keys of Otter's YAML to the fields of a `MixtureEntry`.
YAML_KEYS = {
    "mimicit_path": "path",
    "images_path": "images",
    "train_config_path": "train_config",
    "num_samples": "samples",
    "task_description": "descriptions",
}
PANDAS_INDEX = "__index_level_0__"  # the column in which pandas saves an unnamed index


@dataclass(frozen=True)
class MixtureEntry:
    """One `[[data.mixture]]` table of a recipe. docs/instructions.md explains each key."""

    name: str
    path: str  # MIMIC-IT's instructions, or a chat file
    images: str | None = None
    train_config: str | None = None
    group: Literal["IMAGE_TEXT", "IMAGE_TEXT_IN_CONTEXT", "VIDEO_TEXT", "TEXT_ONLY"] = "IMAGE_TEXT"
    samples: int = 0  # examples per epoch, reached by leaving some out or repeating them. 0 and -1 mean all
    descriptions: tuple[str, ...] = ()  # of the task: one of them is the system prompt

    def __post_init__(self) -> None:
        require(self, -1, "samples", maximum=10**8)


def read_yaml(path: Path) -> list[MixtureEntry]:
    """Return the datasets in Otter's YAML list, which nests groups, then datasets, then their settings."""
    yaml = import_extra("yaml", "PyYAML", f"reading {path}")
    entries = []
    try:
        groups = yaml.safe_load(tables.read_text(path, 1 << 20))
        for group, datasets in groups.items():
            if not datasets:
                continue
            for name, settings in datasets.items():
                values = entry_values(settings, path.parent)
                values["name"] = str(name)
                values["group"] = group
                entries.append(build(MixtureEntry, values, f"{path}: {name}"))
    except (yaml.YAMLError, RecursionError) as error:
        one_line = " ".join(str(error).split())
        raise InputError(f"{path} is not valid YAML: {one_line:.250}") from error
    except (AttributeError, TypeError) as error:
        raise InputError(f"{path} must list groups, under each its data sets, and under each of those keys") from error
    return entries


def entry_values(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return a dataset's YAML `settings` as the fields of a `MixtureEntry`.

    A path is tried from the working directory first, as Otter does, and otherwise starts from the YAML file's `folder`.
    """
    values = {}
    for key, value in settings.items():
        if value not in (None, ""):
            values[YAML_KEYS.get(key, key)] = value
    for key in ("path", "images", "train_config"):
        if key in values and not Path(values[key]).expanduser().exists():
            values[key] = str(folder / values[key])
    if isinstance(values.get("descriptions"), str):
        values["descriptions"] = [values["descriptions"]]
    return values


@functools.lru_cache(maxsize=1)  # several datasets often share one large file
def read_images(path: Path, _modified: float) -> tuple[dict[str, int], Sequence[Any]]:
    """Return the index of each image id, and the base64 images, from a JSON file or a table.

    `_modified` is the file's modification time. It is only part of the cache key, so that a changed file is read again.
    """
    if path.suffix.lower() == ".json":
        content = read_json(path)
        index_of_id = {image_id: index for index, image_id in enumerate(content)}
        return index_of_id, list(content.values())

    columns = tables.read_columns(path)
    images = tables.column(columns, "base64", path)
    other_columns = [name for name in columns if name.lower() != "base64"]
    if PANDAS_INDEX in other_columns:
        ids = columns[PANDAS_INDEX]
    elif len(other_columns) == 1:
        ids = columns[other_columns[0]]
    else:
        raise InputError(f"{path} must have base64 and one column of ids, but it has: {', '.join(columns):.200}")
    index_of_id = {str(tables.plain_value(image_id)): index for index, image_id in enumerate(ids)}
    return index_of_id, images


def strip_symbols(text: str) -> str:
    """Return `text` with only its words, single spaces and common punctuation."""
    kept = re.sub(r"""[^\w\s.,?!()"']""", "", text)
    return " ".join(kept.split())


class MimicIt(Records):
    """The `Records` of one MIMIC-IT dataset. Its instructions and images are held in memory, and checked up front.

    At most `frames` images are taken from a record. `related` and `keep_symbols` are the `[data]` keys of those names.
    """

    def __init__(self, entry: MixtureEntry, frames: int, related: bool, keep_symbols: bool) -> None:
        self.entry = entry
        self.groups = [entry.group]
        self.frames = frames
        self.keep_symbols = keep_symbols
        self.records: Any = read_json(self.file(entry.path)).get("data")
        if not isinstance(self.records, dict):
            raise InputError(f'{entry.path} has no table of records under "data", and is no chat file\'s list or lines')

        self.image_index: dict[str, int] = {}  # from an image's id to its index in `self.images`
        if entry.group != "TEXT_ONLY":
            if not entry.images:
                raise InputError(f"{entry.path} needs its file of images. List both in a data.mixture or a YAML file.")
            images_file = self.file(entry.images)
            self.image_index, self.images = read_images(images_file, images_file.stat().st_mtime)
        for name in self.records:
            self.check(name)

        self.examples = self._list_examples(related)
        self.keys = []
        for name, context in self.examples:
            self._check_example(name, context)
            image_ids = self.pictures(name)
            self.keys.append(image_ids[0] if image_ids else name)

    def _list_examples(self, related: bool) -> list[tuple[str, Any]]:
        """Return each example's record id, with the record ids of its in-context examples."""
        if self.entry.train_config:
            contexts = read_json(self.file(self.entry.train_config))
        elif related:
            contexts = {name: record.get("rel_ins_ids") or [] for name, record in self.records.items()}
        else:
            contexts = {name: [] for name in self.records}
        examples = []
        for name, context in contexts.items():
            if isinstance(context, str):  # a single id, written without its list
                context = [context]
            examples.append((name, context))
        return examples

    def _check_example(self, name: str, context: Any) -> None:
        """Raise an error if an example refers to a record that doesn't exist."""
        source = self.entry.train_config or self.entry.path
        if not isinstance(context, list):
            raise InputError(f"{source}, record {name}: its in-context examples must be a list, not {context!r:.60}")
        for record_id in [name, *context]:
            if not isinstance(record_id, str) or record_id not in self.records:
                raise InputError(
                    f"{source}, record {name}: {record_id!r:.60} is not a record's id in {self.entry.path}"
                )

    def file(self, name: str) -> Path:
        """Return the path of one of the dataset's files, which must exist."""
        path = Path(name).expanduser()
        if not path.exists():
            raise InputError(f"{path}, a file of the data set {self.entry.name}, is missing")
        return path

    def pictures(self, name: str) -> list[str]:
        """Return the image ids of the record `name`."""
        if self.entry.group == "TEXT_ONLY":
            return []
        return self.records[name]["image_ids"]

    def check(self, name: str) -> None:
        """Raise an error if the record `name` is malformed, or one of its images is missing."""
        record = self.records[name]
        where = f"{self.entry.path}, record {name}"
        for key in ("instruction", "answer"):
            if not isinstance(record, dict) or not isinstance(record.get(key), str):
                raise InputError(f'{where}: it needs an "{key}" that is text')
        if self.entry.group == "TEXT_ONLY":
            return
        image_ids = record.get("image_ids")
        if not isinstance(image_ids, list) or not image_ids:
            raise InputError(f'{where}: it needs a list of "image_ids", unless its group is TEXT_ONLY')
        for image_id in image_ids:
            if not isinstance(image_id, str) or image_id not in self.image_index:
                raise InputError(f"{where}: the image {image_id!r:.60} is missing from {self.entry.images}")

    def picture(self, name: str) -> np.ndarray:
        """Return the image whose id is `name`, as uint8 [H, W, 3]."""
        try:
            text = tables.plain_value(self.images[self.image_index[name]])
            if isinstance(text, bytes):
                text = text.decode()
            # This decoder takes both base64 alphabets. The padding may have been left off, and too much is harmless.
            file_bytes = base64.urlsafe_b64decode(text + "==")
            return read_picture(io.BytesIO(file_bytes))
        except (ValueError, TypeError) as error:
            raise InputError(f"the image {name} in {self.entry.images} is damaged: {brief(error)}") from error

    def contents(self) -> Iterator[object]:
        yield from self.examples
        image_ids = set()
        for name, record in self.records.items():
            yield name, record["instruction"], record["answer"], self.pictures(name)
            image_ids.update(self.pictures(name))
        for image_id in sorted(image_ids):
            yield tables.plain_value(self.images[self.image_index[image_id]])

    def where(self, index: int) -> str:
        name, _ = self.examples[index]
        return f"{self.entry.path}, record {name}"

    def read(self, index: int, rng: np.random.Generator | None) -> list[Conversation]:
        name, context = self.examples[index]
        turns = []
        for number, record_id in enumerate([*context, name]):
            if self.entry.group == "IMAGE_TEXT_IN_CONTEXT":
                image_ids = self.pictures(record_id)
            elif number == 0:  # every turn is about the example's own images, which are shown once, at the start
                image_ids = self.pictures(name)
            else:
                image_ids = []
            turns.append(self._read_turn(record_id, image_ids))

        descriptions = self.entry.descriptions
        if not descriptions:
            system = None
        elif rng is None:
            system = descriptions[0]
        else:
            system = descriptions[rng.integers(len(descriptions))]
        return [Conversation(turns, system, self.entry.group)]

    def _read_turn(self, record_id: str, image_ids: list[str]) -> Turn:
        """Return a record's instruction and answer, with the images `image_ids` as the frames of one video."""
        frames = [self.picture(image_id) for image_id in evenly_spaced(image_ids, self.frames)]
        question = self.records[record_id]["instruction"].strip()
        answer = self.records[record_id]["answer"].strip()
        if not self.keep_symbols:
            question = strip_symbols(question)
            answer = strip_symbols(answer)
        media = [frames] if frames else []
        return Turn(question, answer, media)
