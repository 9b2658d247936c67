"""Turn a parsed TOML or JSON table into dataclasses, refusing unknown keys and wrong types by name."""

import difflib
import math
import re
import tomllib
from collections.abc import Iterable
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from ..messages import InputError

T = TypeVar("T")
NOUNS = {int: "an integer", float: "a number", bool: "true or false", str: "text"}


class Typed(str):
    """A value typed on the command line. The key's type decides how it reads, so `data.path=2024` stays text."""

    def parsed(self) -> Any:
        try:
            return tomllib.loads(f"value = {self.lower() if self in ('True', 'False') else self}")["value"]
        except (ValueError, RecursionError):
            return float(self) if re.fullmatch(r"-?(\.\d+|\d+\.)", self) else str(self)


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    choices = list(choices)
    close = difflib.get_close_matches(word, choices, n=1)
    return f"Did you mean {prefix}{close[0]}?" if close else f"Choose from: {', '.join(choices)}."


def build(cls: type[T], table: Any, name: str = "") -> T:
    """An instance of the dataclass `cls` from `table`, which messages call `name`."""
    prefix, hints = f"{name}." if name else "", get_type_hints(cls)
    if not isinstance(table, dict):
        raise InputError(f"{name or 'the file'} must be a table of keys, not {table!r:.60}")
    for key in table:
        if key not in hints:
            raise InputError(f"unknown key {prefix}{key}. {suggest(key, hints, prefix)}")
    for field in fields(cls):  # type: ignore[arg-type]
        if field.name not in table and field.default is MISSING and field.default_factory is MISSING:
            raise InputError(f"{prefix}{field.name} is missing, and has no default")
    values = {key: convert(hints[key], value, prefix + key) for key, value in table.items()}
    try:
        return cls(**values)
    except ValueError as error:  # from a __post_init__, whose messages begin with the key
        raise InputError(f"{prefix}{error}") from error


def convert(kind: Any, value: Any, name: str) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if isinstance(value, Typed) and origin not in (Union, UnionType):
        if origin is tuple and not isinstance(value.parsed(), list):  # a,b needs no quoting in a shell
            value = [Typed(item.strip()) for item in value.strip("[]").split(",") if item.strip()]
        else:
            value = str(value) if kind is str or origin is Literal else value.parsed()
    if kind is Any:
        return value
    if isinstance(kind, type) and is_dataclass(kind):
        return build(kind, value, name)
    if origin in (Union, UnionType):  # only `X | None`
        return None if value is None else convert(next(a for a in arguments if a is not NoneType), value, name)
    if origin is Literal:
        if value not in arguments:
            raise InputError(f"{name} can't be {value!r:.60}. {suggest(str(value), arguments)}")
        return value
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(convert(arguments[0], item, f"{name}[{i}]") for i, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: convert(arguments[1], item, f"{name}.{key}") for key, item in value.items()}
    if type(value) in (int, float) and abs(value) < 2**63 and math.isfinite(value):
        if kind is float or (kind is int and value == int(value)):  # so that steps = 1e5 works
            return kind(value)
    elif type(value) is kind and kind in (bool, str):
        return value
    noun = {tuple: "a list", dict: "a table of keys"}.get(origin) or NOUNS[kind]
    raise InputError(f"{name} must be {noun}, not {value!r:.60}")


def require(config: object, minimum: float, *keys: str, maximum: float = math.inf) -> None:
    """For a `__post_init__`: each of `keys` is unset or in range."""
    for key in keys:
        value = getattr(config, key)
        if value is not None and not minimum <= value <= maximum:
            bounds = f"at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum}"
            raise ValueError(f"{key} must be {bounds}, not {value}")
