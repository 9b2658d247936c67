"""Read a recipe, bundled or the user's, and apply `section.key=value` overrides to it."""

import codecs
import json
import tomllib
from pathlib import Path
from typing import Any

from ..formats.schema import Typed
from ..messages import InputError, brief

BUNDLED = Path(__file__).parents[1] / "configs"
MAX_BYTES = 1 << 20


def bundled() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.toml"))


def find_recipe(name: str) -> Path:
    if (path := Path(name).expanduser()).is_file():
        return path
    if name in bundled():
        return BUNDLED / f"{name}.toml"
    raise InputError(f"--config {name} is neither a file nor a bundled recipe ({', '.join(bundled())})")


def read_recipe(path: Path, overrides: list[str]) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, so it is no config")
    raw, is_json = path.read_bytes(), path.suffix.lower() == ".json"
    try:
        # Windows editors add a byte-order mark, and PowerShell's `>` writes UTF-16.
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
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
        if key in ("train.steps", "train.epochs"):  # either one replaces the recipe's length
            inner.pop("epochs" if last == "steps" else "steps", None)
        inner[last] = Typed(value)
    return table
