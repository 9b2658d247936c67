"""Fit the dynamics model's state inputs and state head to the data, and give the head's loss.

As with actions (heads.py), each data set of a mixture has its own columns. world/robot_states.py has the units.

Shapes: B clips, F future frames, D the state columns of all data sets.
"""

from dataclasses import replace
from typing import Any

import torch

from ...messages import note
from ...models.dynamics import Dynamics
from ...models.spaces import DatasetInfo
from ..data.dataset import Mixture
from ..data.states import check_state_order, state_names, state_size, state_statistics
from .heads import Kept, counterpart


def state_spaces(
    mixture: Mixture, records: dict[str, DatasetInfo], known: dict[str, DatasetInfo]
) -> tuple[dict[str, DatasetInfo], int, Kept]:
    """Return `records` with their states' units, the number D of columns, and the pretrained columns to keep.

    A data set whose counterpart in `known` has states of the same size keeps its weights, and so their units too.
    """
    records = dict(records)
    total = 0
    kept = []
    for dataset in mixture.datasets:
        size = state_size(dataset.sources)
        statistics: dict[str, Any] = state_statistics(dataset.train.sources, dataset.config.stride)
        record = replace(
            records[dataset.name], state_offset=total, state_names=state_names(dataset.sources), **statistics
        )

        old = counterpart(dataset.name, mixture, known)
        if old is not None and old.states.size == size:
            check_state_order(dataset.sources, old.state_names)
            # A column that never changed before has no unit to keep.
            change = tuple(was or now for was, now in zip(old.state_change, record.state_change, strict=True))
            record = replace(record, state_mean=old.state_mean, state_std=old.state_std, state_change=change)
            kept.append((record.states.columns, old.states.columns))
        elif old is not None and old.states.size:
            note(f"the state's layers start afresh for {dataset.name}: it has {size} numbers, not {old.states.size}")
        records[dataset.name] = record
        total += size
    return records, total, kept


@torch.no_grad()
def inherit_states(model: Dynamics, base: Dynamics, kept: Kept, kept_actions: Kept) -> None:
    """Copy the weights that read and predict the `kept` state columns from the pretrained `base` into `model`."""
    if base.state_size and not model.state_size:
        note("the pretrained model's states are dropped, as model.states is false")
    if not kept:
        return
    assert model.action_linear and base.action_linear and model.state_linear and base.state_linear
    # The action layer's inputs are the actions and then the states. The head's are the hidden state and then those.
    kept_inputs = [(_shifted(new, model.action_size), _shifted(old, base.action_size)) for new, old in kept]
    for new, old in kept_inputs:
        model.action_linear.weight[:, new] = base.action_linear.weight[:, old]
    model.action_linear.bias[:] = base.action_linear.bias

    W = model.llm.config.hidden_size
    for new_rows, old_rows in kept:
        new_weight = model.state_linear.weight[new_rows].zero_()
        old_weight = base.state_linear.weight[old_rows]
        new_weight[:, :W] = old_weight[:, :W]
        for new, old in kept_actions + kept_inputs:
            new_weight[:, _shifted(new, W)] = old_weight[:, _shifted(old, W)]
        model.state_linear.bias[new_rows] = base.state_linear.bias[old_rows]


def _shifted(columns: slice, offset: int) -> slice:
    return slice(columns.start + offset, columns.stop + offset)
