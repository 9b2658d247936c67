"""Read a recipe, which is a TOML or JSON config file, and apply the command line's `section.key=value` overrides.

The result is nested dicts. formats/schema.py checks them and builds a task's config dataclass from them.
"""

import json
import tomllib
from pathlib import Path
from typing import Any

from ..formats.schema import Typed
from ..formats.tables import read_rows, read_text
from ..messages import InputError, brief

BUNDLED = Path(__file__).parents[1] / "configs"
MAX_BYTES = 1 << 20
# Keys that can't both be set. An override of the first removes the second from the same section of the recipe.
EXCLUSIVE_KEYS = {"train.steps": "epochs", "train.epochs": "steps", "data.path": "mixture", "data.mixture": "path"}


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


def read_recipe(path: Path, overrides: list[str]) -> dict[str, Any]:
    """Return the recipe's keys, with the overrides applied in order and any mixture files read in."""
    table = parse_file(path)
    table.pop("origin", None)  # a run's config.json works as a recipe, but also records how the run was started
    for override in overrides:
        apply_override(table, override)

    data = table.get("data")
    if isinstance(data, dict) and data.get("mixture"):
        mixture = data["mixture"]
        if isinstance(mixture, Typed):  # from the command line, so its files are relative to the working directory
            data["mixture"] = expand_mixture(mixture.parsed(), Path())
        else:
            data["mixture"] = expand_mixture(mixture, path.parent)
    return table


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


def apply_override(table: dict[str, Any], override: str) -> None:
    """Set one `section.key=value` in `table`, in place."""
    key, equals, value = override.partition("=")
    if not equals:
        raise InputError(f"{override!r} is not an override. Write section.key=value, with no spaces.")
    *section_names, name = key.split(".")
    section = table
    for section_name in section_names:
        section = section.setdefault(section_name, {})
        if not isinstance(section, dict):
            raise InputError(f"{key}: {section_name} is a value, not a section")
    if key in EXCLUSIVE_KEYS:
        section.pop(EXCLUSIVE_KEYS[key], None)
    if key == "data.goal" and value.lower() == "true" and section.get("sliding") is True:
        del section["sliding"]  # likewise: a goal-conditioned model can't slide, whatever the recipe's file says
    section[name] = Typed(value)  # it stays text until the key's type says how to parse it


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
        key = cell.lower()
        keys.append("name" if key == "dataset" else key)

    entries = []
    for row in rows:
        entry = {}
        for key, cell in zip(keys, row.cells, strict=True):
            if not cell:  # the key keeps its default
                continue
            if key == "weight":
                cell = cell.replace(",", ".")  # a spreadsheet may write a decimal comma
            entry[key] = Typed(cell)
        entries.append(entry)
    return entries
