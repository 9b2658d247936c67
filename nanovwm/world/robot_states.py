"""Convert the robot's own state, such as its joint positions, between the data's units and the transformer's.

A state is read as more columns of the action: a step's input is its action, then the standardised state of the frame
that it starts from. A head predicts how the state changes, in units of each column's typical change, since a step
moves it far less than its whole range. So the token sequence is the same with states as without.

Shapes: D the state size of one data set. A model of several has columns for each, `total` in all.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .ivideogpt import DatasetInfo


def state_inputs(states: Tensor, dataset: DatasetInfo, total: int) -> Tensor:
    """Return `states` [..., D] as the transformer's inputs [..., total]. Other data sets' columns are zero."""
    standardised = (states - states.new_tensor(dataset.state_mean)) / states.new_tensor(dataset.state_std)
    columns = dataset.state_columns
    return F.pad(standardised, (columns.start, total - columns.stop))


def change_targets(states: Tensor, next_states: Tensor, dataset: DatasetInfo, total: int) -> Tensor:
    """Return what the head should predict [..., total]. It is NaN where a column never changes, or is another's."""
    typical = states.new_tensor(dataset.state_change)
    targets = ((next_states - states) / typical).where(typical > 0, torch.nan)
    columns = dataset.state_columns
    return F.pad(targets, (columns.start, total - columns.stop), value=torch.nan)


def changed(states: Tensor, predicted: Tensor, dataset: DatasetInfo) -> Tensor:
    """Return the states [..., D] that follow `states`, given the head's output `predicted` [..., total].

    Small errors add up over a long rollout, so no column may leave the training data's range, or go further outside.
    """
    change = predicted[..., dataset.state_columns].float() * states.new_tensor(dataset.state_change)
    low = states.minimum(states.new_tensor(dataset.state_low))
    high = states.maximum(states.new_tensor(dataset.state_high))
    return (states + change).clamp(low, high)
