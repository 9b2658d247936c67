"""Between the data's units and the model's, and checks on actions and rows."""

from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from ..arguments import as_tensor
from ..messages import InputError
from .ivideogpt import DatasetInfo


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


def normalise(actions: Tensor, dataset: DatasetInfo, total: int) -> Tensor:
    """A data set's `actions` [..., A] as the `total` inputs of the action layer. Other data sets' inputs are zero."""
    if dataset.action_choices:
        actions = F.one_hot(actions.long(), dataset.action_choices).flatten(-2).float()
    elif dataset.action_mean:
        actions = (actions - actions.new_tensor(dataset.action_mean)) / actions.new_tensor(dataset.action_std)
    return F.pad(actions, (dataset.action_offset, total - dataset.action_offset - actions.shape[-1]))


def checked_actions(value: Any, size: int, choices: int) -> Tensor | None:
    """`value` [..., size] as finite float32, or None for a model that takes no actions."""
    if not size:
        if value is not None:
            raise InputError("this model takes no actions. Leave them out; `rollout` takes frames=F instead.")
        return None
    if value is None:
        raise InputError(f"this model needs actions of size {size}, and none were given")
    actions = as_tensor(value, "actions").float()
    if actions.shape[-1:] != (size,):
        raise InputError(f"actions have shape {list(actions.shape)}, but this model takes actions of size {size}")
    if len(bad := (~actions.isfinite()).nonzero()):
        raise InputError(f"actions hold NaN or infinity, first at index {bad[0].tolist()}")
    if choices and len(bad := actions[actions != actions.round().clamp(0, choices - 1)]):
        raise InputError(f"this model's actions are integers from 0 to {choices - 1}, not {bad[0]:g}")
    return actions


def checked_rows(value: Any, count: int) -> np.ndarray:
    """Indices below `count`, from those or from a mask."""
    rows = as_tensor(value, "rows").cpu().numpy()
    if rows.dtype == bool and rows.shape == (count,):
        return np.flatnonzero(rows)
    listed = rows.ndim <= 1 and rows.dtype.kind in "iu"
    if rows.size and not (listed and len(np.intersect1d(rows, range(count))) == rows.size):
        raise InputError(
            f"rows must be different indices from 0 to {count - 1}, or a mask of {count}, not {value!r:.60}"
        )
    return rows.ravel().astype(int)
