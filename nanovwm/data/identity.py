"""An episode's identity: what its content is, which episodes are its copies, and under which key it is cached.

Content and copies go by the arrays as they are stored, so they hold under any name and at any frame size. Models and
checkpoints record the content, so its hashes must never change. A cache key is `hash_of` all that went into the result.
"""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .episodes import Stored


class Identity(NamedTuple):
    """What an episode is known by. A generated episode has none, and all of these are then empty."""

    content: str = ""  # a hash of all that it holds
    fingerprint: str = ""  # of its end frames and actions alone, which is all that older models and runs know it by
    copies: tuple[str, ...] = ()  # an episode that has any of the same is a copy or a view of this one


class StoredView(NamedTuple):
    """What is kept of one camera's frames as they were stored, once they have been resized."""

    first: np.ndarray  # uint8 [H, W, 3]
    last: np.ndarray
    hash: str  # of them all


def hash_of(*parts: object, digits: int = 24) -> str:
    """Return the start of the SHA-256 of `parts`, end to end: an array's bytes, and anything else as text."""
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(np.ascontiguousarray(part).data if isinstance(part, np.ndarray) else str(part).encode())
    return hasher.hexdigest()[:digits]


def identify(stored: Stored, views: Sequence[StoredView], actions: np.ndarray | None) -> Identity:
    """Return the identity of a `stored` episode, given its cameras' `views` and its converted `actions`."""
    frames = views[0].hash
    if len(views) > 1:
        frames = hash_of(*(view.hash for view in views), digits=16)

    hashed = stored._replace(**stored.formerly)  # so that a reader's new rule changes no hash
    content: list[object] = [f"{frames} {hashed.instruction!a}"]
    for rows in (hashed.actions, hashed.rewards, hashed.terminated, hashed.states):
        with np.errstate(over="ignore", invalid="ignore"):  # as float32, so that a copy in another dtype is the same
            content += ["|", "" if rows is None else rows.astype(np.float32)]
    fingerprint = hash_of(views[0].first, views[0].last, "" if stored.actions is None else stored.actions, digits=12)

    # A copy has the same frames, and a view the same actions. But different episodes may well have the same discrete
    # actions, or the same one or two continuous ones.
    copies = [frames]
    if actions is not None and actions.dtype.kind == "f" and len(np.unique(actions, axis=0)) >= 3:
        copies.append(hash_of(actions, digits=16))
    return Identity(hash_of(*content, digits=16), fingerprint, tuple(copies))
