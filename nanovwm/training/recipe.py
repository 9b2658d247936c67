"""Read a recipe, which is a TOML or JSON config file, and apply overrides from the command line or from Python.

The result is nested dicts. formats/schema.py checks them and builds a task's config dataclass from them.
"""

import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..formats.schema import Typed
from ..formats.tables import Row, read_numbers, read_rows, read_text
from ..messages import InputError, brief

BUNDLED = Path(__file__).parents[1] / "configs"
MAX_BYTES = 1 << 20
# An override of the first key removes the second, which would contradict it, from the same section of the recipe.
EXCLUSIVE_KEYS = {
    "train.steps": "epochs",
    "train.epochs": "steps",
    "train.warmup_steps": "max_warmup_share",
    "data.path": "mixture",
    "data.mixture": "path",
}

Recipe = str | os.PathLike[str] | Mapping[str, Any]  # a bundled recipe's name, a file, or the keys themselves
Override = str | tuple[str, Any]  # "section.key=value", or that key and its value


def bundled() -> list[str]:
    """Return the names of the recipes that come with the package."""
    return sorted(path.stem for path in BUNDLED.glob("*.toml"))


def find_recipe(name: str) -> Path:
    """Return the file that `--config name` means: the user's own, or else a bundled recipe."""
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if name in bundled():
        return BUNDLED / f"{name}.toml"
    raise InputError(f"--config {name} is neither a file nor a bundled recipe ({', '.join(bundled())})")


def name_of(source: Recipe, default: str) -> str:
    """Return the name of the recipe's file without its suffix, or `default` if it has no file."""
    if isinstance(source, Mapping):
        return default
    return find_recipe(os.fspath(source)).stem


def read_settings(source: Recipe, overrides: Sequence[Override] = ()) -> dict[str, Any]:
    """Return the recipe's keys, over those of any that it `extends`, with the overrides and mixture files applied."""
    table: dict[str, Any] = {}
    folder = Path()  # where its mixture files are
    if isinstance(source, Mapping):
        for key, value in dotted(source):
            section, name = find_section(table, key)
            section[name] = value
    else:
        path = find_recipe(os.fspath(source))
        table = parse_file(path)
        folder = path.parent

    table = _extended(table)
    table.pop("origin", None)  # a run's config.json works as a recipe, but also records how the run was started
    for override in overrides:
        if apply_override(table, override) == "data.mixture":
            folder = Path()  # an override's are in the working directory

    data = table.get("data")
    if isinstance(data, dict) and data.get("mixture"):
        mixture = data["mixture"]
        if isinstance(mixture, Typed):
            mixture = mixture.parsed()
        data["mixture"] = expand_mixture(mixture, folder)
    return table


def _extended(table: dict[str, Any]) -> dict[str, Any]:
    """Return the keys of the bundled recipe that `table` extends, if any, with its own in their place."""
    base = table.pop("extends", None)
    if base is None:
        return table
    if base not in bundled():
        raise InputError(f"extends must name a bundled recipe ({', '.join(bundled())}), not {base!r:.60}")
    merged = read_settings(BUNDLED / f"{base}.toml")
    for override in dotted(table):
        apply_override(merged, override)
    return merged


def as_json(task_name: str, config: Any) -> dict[str, Any]:
    """Return the recipe with every default filled in, as the run folder and each checkpoint record it.

    A round trip through JSON turns its tuples into lists, so that on resuming it compares equal to the saved one.
    """
    return json.loads(json.dumps({"task": task_name, **asdict(config)}))


def parse_file(path: Path) -> dict[str, Any]:
    """Return the keys of a .json file, or of any other file read as TOML."""
    text = read_text(path, MAX_BYTES)
    is_json = path.suffix.lower() == ".json"
    try:
        table = json.loads(text) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        language = "JSON" if is_json else "TOML"
        raise InputError(f"{path} is not valid {language}: {brief(error)}") from error
    if not isinstance(table, dict):
        raise InputError(f"{path} must hold a table of keys")
    return table


def is_override(word: str) -> bool:
    """Return whether a word of the command line is `section.key=value`, and not a path."""
    return "=" in word and not os.path.exists(word)


def apply_override(table: dict[str, Any], override: Override) -> str:
    """Set one key in `table`, in place, and return that key."""
    value: Any
    if isinstance(override, str):
        key, equals, text = override.partition("=")
        if not equals:
            raise InputError(f"{override!r} is not an override. Write section.key=value, with no spaces.")
        value = Typed(text)  # it stays text until the key's type says how to parse it
    else:
        key, value = override

    section, name = find_section(table, key)
    short_key = ".".join(key.split(".")[-2:])  # train.steps, for tokenizer.train.steps too
    if short_key in EXCLUSIVE_KEYS and value not in (None, []):
        section.pop(EXCLUSIVE_KEYS[short_key], None)
    if key == "data.goal" and str(value).lower() == "true" and section.get("sliding") is True:
        del section["sliding"]  # likewise: a goal-conditioned model can't slide, whatever the recipe's file says
    section[name] = value
    return key


def find_section(table: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """Return the section of `table` that holds a dotted key, making it if need be, and the key's name in it."""
    *section_names, name = key.split(".")
    section = table
    for section_name in section_names:
        section = section.setdefault(section_name, {})
        if not isinstance(section, dict):
            raise InputError(f"{key}: {section_name} is a value, not a section")
    return section, name


def dotted(values: Mapping[str, Any], prefix: str = "") -> list[tuple[str, Any]]:
    """Return the Python values of nested dicts as overrides. Text is read as it would be on the command line."""
    overrides = []
    for name, value in values.items():
        if not isinstance(name, str):
            raise InputError(f"a config's keys are text, such as 'train.steps', not {name!r:.60}")
        if isinstance(value, Mapping):
            overrides += dotted(value, f"{prefix}{name}.")
        elif isinstance(value, str):
            overrides.append((prefix + name, Typed(value)))
        else:
            overrides.append((prefix + name, _plain(value)))
    return overrides


def _plain(value: Any) -> Any:
    """Return a Python value as a recipe's file would hold it."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if hasattr(value, "tolist"):  # a number or an array of NumPy's or torch's
        return value.tolist()
    if type(value).__name__ == "device":  # torch's, which this file doesn't import so that --help stays quick
        return str(value)
    return value


def expand_mixture(mixture: Any, folder: Path) -> list[Any]:
    """Return a mixture's entries, one per data set. A file name among them is replaced by that file's rows.

    The file is looked for in `folder`, and then among the bundled recipes.
    """
    if not isinstance(mixture, list):
        mixture = [mixture]
    entries = []
    for entry in mixture:
        if not isinstance(entry, str):
            entries.append(entry)
            continue
        file = folder / entry
        if not file.is_file() and (BUNDLED / entry).is_file():
            file = BUNDLED / entry
        entries.extend(read_mixture_file(file))
    return entries


def read_mixture_file(file: Path) -> list[dict[str, Typed]]:
    """Return a mixture entry for each row of a table, such as a CSV file. The header row gives the keys."""
    header, *rows = read_rows(file)
    keys = []
    for cell in header.cells:
        key = cell.lower().replace(" ", "_")
        keys.append("name" if key == "dataset" else key)

    entries = []
    for row in rows:
        entry = {}
        for key, cell in zip(keys, row.cells, strict=True):
            if not cell:  # the key keeps its default
                continue
            if key == "max_episodes" and re.fullmatch(r"\d+\.\d{3}", cell):  # 12.000 would be taken for 12
                raise InputError(f"{file}, line {row.line}: the point in {cell} may part thousands. Write only digits.")
            entry[key] = Typed(cell)
        entries.append(entry)

    if "weight" in keys:  # read as a column, which tells a decimal comma from one that parts thousands
        weights = read_numbers([Row(line, [cells[keys.index("weight")]]) for line, cells in rows], file)
        for entry, (weight,) in zip(entries, weights, strict=True):
            if "weight" in entry:
                entry["weight"] = Typed(weight)
    return entries
