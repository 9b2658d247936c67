"""Convert actions and rewards between the data's units and the model's, and check a caller's actions and rows."""

from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ..arguments import as_tensor
from ..messages import InputError
from .ivideogpt import DatasetInfo


def symlog(x: Tensor) -> Tensor:
    """Compress large rewards and leave small ones nearly as they are, as DreamerV3 does."""
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    """The inverse of `symlog`."""
    return x.sign() * x.abs().expm1()


def normalise(actions: Tensor, dataset: DatasetInfo, total: int) -> Tensor:
    """Return a data set's `actions` [..., A] as the action layer's input [..., total].

    Discrete actions become one-hot, and continuous ones are standardised. Other data sets' inputs are zero.
    """
    if dataset.action_choices:
        actions = F.one_hot(actions.long(), dataset.action_choices).flatten(-2).float()
    elif dataset.action_mean:
        mean = actions.new_tensor(dataset.action_mean)
        std = actions.new_tensor(dataset.action_std)
        actions = (actions - mean) / std
    before = dataset.action_offset
    after = total - before - actions.shape[-1]
    return F.pad(actions, (before, after))


def checked_actions(value: Any, size: int, choices: int) -> Tensor | None:
    """Return `value` as finite float32 [..., size], or None for a model that takes no actions."""
    if not size:
        if value is not None:
            raise InputError("this model takes no actions. Leave them out; `rollout` takes frames=F instead.")
        return None
    if value is None:
        raise InputError(f"this model needs actions of size {size}, and none were given")
    actions = as_tensor(value, "actions").float()
    if actions.shape[-1:] != (size,):
        raise InputError(f"actions have shape {list(actions.shape)}, but this model takes actions of size {size}")
    not_finite = (~actions.isfinite()).nonzero()
    if len(not_finite):
        raise InputError(f"actions hold NaN or infinity, first at index {not_finite[0].tolist()}")
    if choices:
        invalid = actions[actions != actions.round().clamp(0, choices - 1)]
        if len(invalid):
            raise InputError(f"this model's actions are integers from 0 to {choices - 1}, not {invalid[0]:g}")
    return actions


def checked_rows(value: Any, count: int) -> np.ndarray:
    """Return different indices below `count`. `value` is those indices, or a boolean mask [count]."""
    rows = as_tensor(value, "rows").cpu().numpy()
    if rows.dtype == bool and rows.shape == (count,):
        return np.flatnonzero(rows)
    if rows.size:
        are_indices = rows.ndim <= 1 and rows.dtype.kind in "iu"
        if not are_indices or len(np.intersect1d(rows, range(count))) != rows.size:
            raise InputError(
                f"rows must be different indices from 0 to {count - 1}, or a mask of {count}, not {value!r:.60}"
            )
    return rows.ravel().astype(int)
