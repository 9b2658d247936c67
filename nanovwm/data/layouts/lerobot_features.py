"""Tell which of a LeRobot data set's features are its cameras, action, reward, end and state, and load them.

`features` is the table of that name in meta/info.json, and `rows` is an Arrow table of one episode's T frames.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ...messages import InputError
from ..episodes import ACTION_KEYS, REWARD_KEYS, find_key
from .action_table import MAX_NAMES

NOT_NUMBERS = ("video", "image", "string")  # dtypes of features


class Keys(NamedTuple):
    """The features that make up each array of an episode, in order. A list is empty if the data set lacks the array."""

    action: list[str]
    reward: list[str]
    success: list[str]
    done: list[str]  # true at a time limit too, so it is no ending
    state: list[str]


def cameras(features: dict[str, Any]) -> list[str]:
    found = [key for key, feature in features.items() if feature["dtype"] in ("video", "image")]
    if not found:
        raise InputError(f"has no camera among its features: {', '.join(features):.200}")
    return found


def find_keys(features: dict[str, Any]) -> Keys:
    numeric = [key for key, feature in features.items() if feature["dtype"] not in NOT_NUMBERS]

    def whole(name: str, other_names: Sequence[str] = ()) -> list[str]:
        key = name if name in numeric else find_key(numeric, other_names)
        return [] if key is None else [key]

    def parts(name: str) -> list[str]:
        return [key for key in numeric if key.startswith(f"{name}.")]

    return Keys(
        action=whole("action", ACTION_KEYS) or parts("action") or parts("actions"),
        reward=whole("next.reward", REWARD_KEYS),
        success=whole("next.success"),
        done=whole("next.done"),
        state=whole("observation.state", ["state"]) or parts("observation.state"),
    )


def _load(rows: Any, key: str) -> np.ndarray:
    """Return one feature as [T, its size]."""
    cells = rows[key].to_pylist()
    for index, cell in enumerate(cells):
        if cell is None or np.shape(cell) != np.shape(cells[0]):
            raise InputError(f"its {key} is missing in row {index}, or is not of the first row's size")
    array = np.array(cells).reshape(len(cells), -1)
    if array.dtype.kind not in "buif":
        raise InputError(f"its {key} holds something other than numbers")
    return array


def join(rows: Any, keys: Sequence[str]) -> np.ndarray | None:
    """Return the features `keys` side by side as [T, their total size], or None if there are none."""
    if not keys:
        return None
    return np.concatenate([_load(rows, key) for key in keys], axis=1)


def join_if_sound(rows: Any, keys: Sequence[str], notes: list[str]) -> np.ndarray | None:
    """Like `join`, for an array that an episode is useful without. If it can't be loaded, add a note and give None."""
    try:
        return join(rows, keys)
    except (InputError, KeyError):
        notes.append(f"{' '.join(keys)} is left out, as some of its rows are missing or are not numbers of one size")
        return None


def column_names(rows: Any, keys: Sequence[str], features: dict[str, Any]) -> str:
    """Return a name for each column of `join(rows, keys)`, joined by spaces. One feature without names gives ""."""
    names = []
    for key in keys:
        size = np.size(rows[key][0].as_py())
        labels = features[key].get("names")
        if isinstance(labels, dict):  # such as {"motors": [...]}
            labels = next(iter(labels.values()), None)
        has_labels = isinstance(labels, list) and len(labels) == size

        if has_labels and len(keys) == 1:
            names += labels
        elif has_labels and size > 1:
            names += [f"{key}.{label}" for label in labels]
        elif len(keys) > 1 and size > 1:
            names += [f"{key}.{index}" for index in range(size)]
        elif len(keys) > 1:
            names.append(key)
    words = [re.sub(r"\s+", "_", str(name).lower()) for name in names]
    return " ".join(words)[:MAX_NAMES]
