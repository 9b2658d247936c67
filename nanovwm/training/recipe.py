"""Read a recipe, bundled or the user's, and apply `section.key=value` overrides to it."""

import json
import tomllib
from pathlib import Path
from typing import Any

from ..formats.schema import Typed
from ..formats.tables import read_rows, read_text
from ..messages import InputError, brief

BUNDLED = Path(__file__).parents[1] / "configs"
MAX_BYTES = 1 << 20
# Keys that say the same thing in two ways. An override of one replaces the recipe's other.
RIVALS = {"train.steps": "epochs", "train.epochs": "steps", "data.path": "mixture", "data.mixture": "path"}


def bundled() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.toml"))


def find_recipe(name: str) -> Path:
    if (path := Path(name).expanduser()).is_file():
        return path
    if name in bundled():
        return BUNDLED / f"{name}.toml"
    raise InputError(f"--config {name} is neither a file nor a bundled recipe ({', '.join(bundled())})")


def read_recipe(path: Path, overrides: list[str]) -> dict[str, Any]:
    text, is_json = read_text(path, MAX_BYTES), path.suffix.lower() == ".json"
    try:
        table = json.loads(text) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid {'JSON' if is_json else 'TOML'}: {brief(error)}") from error
    if not isinstance(table, dict):
        raise InputError(f"{path} must hold a table of keys")
    table.pop("origin", None)  # a run's config.json says how the run was started, and is a recipe too
    for override in overrides:
        key, equals, value = override.partition("=")
        if not equals:
            raise InputError(f"{override!r} is not an override. Write section.key=value, with no spaces.")
        *sections, last = key.split(".")
        inner = table
        for section in sections:
            if not isinstance(inner := inner.setdefault(section, {}), dict):
                raise InputError(f"{key}: {section} is a value, not a section")
        inner.pop(RIVALS.get(key, ""), None)
        inner[last] = Typed(value)
    if isinstance(data := table.get("data"), dict) and (mixture := data.get("mixture")):
        folder = Path() if isinstance(mixture, Typed) else path.parent
        data["mixture"] = expanded(mixture.parsed() if isinstance(mixture, Typed) else mixture, folder)
    return table


def expanded(mixture: Any, folder: Path) -> list[Any]:
    """A mixture's data sets. A file's name stands for its rows: it is a table whose columns are their keys."""
    parts = []
    for part in mixture if isinstance(mixture, list) else [mixture]:
        if not isinstance(part, str):
            parts.append(part)
            continue
        header, *rows = read_rows(next((f for f in (folder / part, BUNDLED / part) if f.is_file()), folder / part))
        keys = ["name" if key.lower() == "dataset" else key.lower() for key in header.cells]
        for row in rows:
            cells = {key: cell for key, cell in zip(keys, row.cells, strict=True) if cell}
            parts.append({key: Typed(c.replace(",", ".") if key == "weight" else c) for key, c in cells.items()})
    return parts
