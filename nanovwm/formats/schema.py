"""Validate a config: turn a parsed TOML or JSON table into dataclasses, using their type annotations as the schema.

An unknown key, a missing key or a value of the wrong type is refused, and the error names the key.
"""

import difflib
import math
import re
import tomllib
from collections.abc import Collection, Iterable
from dataclasses import MISSING, fields, is_dataclass
from types import NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from ..messages import InputError

T = TypeVar("T")
# What error messages call each type.
NOUNS = {
    int: "an integer",
    float: "a number",
    bool: "true or false",
    str: "text",
    tuple: "a list",
    dict: "a table of keys",
}


class Typed(str):
    """A value typed on the command line. Its key's type decides how it is parsed, so `data.path=2024` stays text."""

    def parsed(self) -> Any:
        """Return the text parsed as a TOML value, or as a plain string if it isn't one."""
        text = str(self)
        if text.lower() in ("true", "false"):  # Python writes True and a spreadsheet TRUE, but TOML has only true
            text = text.lower()
        try:
            return tomllib.loads(f"value = {text}")["value"]
        except (ValueError, RecursionError):
            if re.fullmatch(r"-?(\.\d+|\d+\.)", text):  # .5 and 5. are numbers, though not in TOML
                return float(text)
            return text


def suggest(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """Return a sentence for an error message: the choice that is closest to `word`, or else all the choices."""
    choices = list(choices)
    closest = difflib.get_close_matches(word, choices, n=1)
    if closest:
        return f"Did you mean {prefix}{closest[0]}?"
    return f"Choose from: {', '.join(choices)}."


def refuse_unknown(names: Iterable[str], known: Collection[str], noun: str = "key", prefix: str = "") -> None:
    """Raise an error for the first of `names` that isn't `known`, and suggest the closest that is."""
    for name in names:
        if name not in known:
            raise InputError(f"unknown {noun} {prefix}{name}. {suggest(name, known, prefix)}")


def build(cls: type[T], table: Any, name: str = "") -> T:
    """Return an instance of the dataclass `cls` with the values in `table`. Error messages call the table `name`."""
    prefix = f"{name}." if name else ""
    annotations = get_type_hints(cls)
    if not isinstance(table, dict):
        raise InputError(f"{name or 'the file'} must be a table of keys, not {table!r:.60}")
    refuse_unknown(table, annotations, prefix=prefix)
    for field in fields(cls):  # type: ignore[arg-type]
        is_required = field.default is MISSING and field.default_factory is MISSING
        if is_required and field.name not in table:
            raise InputError(f"{prefix}{field.name} is missing, and has no default")

    values = {key: convert(annotations[key], value, prefix + key) for key, value in table.items()}
    try:
        return cls(**values)
    except ValueError as error:  # from a __post_init__, whose messages begin with the key
        raise InputError(f"{prefix}{error}") from error


def _parse_typed(kind: Any, value: Typed) -> Any:
    """Parse a command-line value for a key whose annotation is `kind`."""
    origin = get_origin(kind)
    if kind is str or origin is Literal:
        return str(value)
    parsed = value.parsed()
    if kind is Any and isinstance(parsed, str) and re.fullmatch(r"\d+(,\d+)+", value):  # such as resolution=48,64
        return [int(item) for item in value.split(",")]
    if origin is tuple and not isinstance(parsed, list):  # accept a,b as a list, since it needs no quoting in a shell
        items = [item.strip() for item in value.strip("[]").split(",")]
        return [Typed(item) for item in items if item]
    if origin is tuple and get_args(kind)[0] is str:  # as `camera=0` is text, so are the items of `camera=[0,1]`
        return [str(item) if type(item) is int else item for item in parsed]
    return parsed


def convert(kind: Any, value: Any, name: str) -> Any:
    """Return `value` as the annotation `kind` describes it, or raise an error that calls it `name`."""
    origin = get_origin(kind)  # tuple, for tuple[int, ...]
    arguments = get_args(kind)  # (int, ...), for the same

    if origin in (Union, UnionType):  # only `X | None` and `X | tuple[X, ...]` are supported, and both together
        if value is None and NoneType in arguments:
            return None
        kinds = [argument for argument in arguments if argument is not NoneType]
        is_list = isinstance(value, list | tuple) or (isinstance(value, Typed) and re.search(r"^\[|,", value))
        return convert(kinds[-1] if is_list else kinds[0], value, name)
    if isinstance(value, Typed):
        value = _parse_typed(kind, value)

    if kind is Any and isinstance(value, dict):  # its values may have been typed on the command line
        return convert(dict[str, Any], value, name)
    if kind is Any:
        return value
    if isinstance(kind, type) and is_dataclass(kind):
        return build(kind, value, name)
    if origin is Literal:
        if value not in arguments:
            raise InputError(f"{name} can't be {value!r:.60}. {suggest(str(value), arguments)}")
        return value
    if origin is tuple and isinstance(value, list | tuple):
        return tuple(convert(arguments[0], item, f"{name}[{i}]") for i, item in enumerate(value))
    if origin is dict and isinstance(value, dict):
        return {key: convert(arguments[1], item, f"{name}.{key}") for key, item in value.items()}

    # Compare types exactly, because isinstance would take a bool for an int.
    is_number = type(value) in (int, float) and abs(value) < 2**63 and math.isfinite(value)
    if kind is float and is_number:
        return float(value)
    if kind is int and is_number and value == int(value):  # a whole float is accepted, so that steps = 1e5 works
        return int(value)
    if kind in (bool, str) and type(value) is kind:
        return value
    raise InputError(f"{name} must be {NOUNS[origin or kind]}, not {value!r:.60}")


def require(config: object, minimum: float, *keys: str, maximum: float = math.inf) -> None:
    """Raise an error unless each of the `keys` of `config` is None or in range. Call it from a `__post_init__`."""
    for key in keys:
        value = getattr(config, key)
        if value is None or minimum <= value <= maximum:
            continue
        if maximum == math.inf:
            raise InputError(f"{key} must be at least {minimum}, not {value}")
        raise InputError(f"{key} must be from {minimum} to {maximum}, not {value}")
