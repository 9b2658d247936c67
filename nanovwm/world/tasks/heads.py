"""Which inputs of the action layer each data set gets, and which heads a pretrained model hands on.

Data sets don't share inputs: one robot's first axis means nothing to another. So each has a layer of its own in
effect, and they differ freely in size, range and stride.
"""

from dataclasses import replace
from typing import Any

import torch

from ...messages import note
from ...models.dynamics import Dynamics
from ..data.datasets import Mixture
from ..ivideogpt import DatasetInfo
from .video import describe

Kept = list[tuple[slice, slice]]  # inputs of the new action layer, and those of the pretrained one that they continue


def action_spaces(
    mixture: Mixture, with_actions: bool, known: dict[str, DatasetInfo], known_inputs: int
) -> tuple[dict[str, DatasetInfo], int, Kept]:
    """The record of each data set, and the layer's inputs in all. `known` are a pretrained model's data sets.

    A data set continues the known one of its name, or a lone one the lone one, if their actions are alike. It then
    keeps the units that the layer was trained in.
    """
    lone = next(iter(known.values()), DatasetInfo()) if len(known) <= 1 == len(mixture.datasets) else None
    records, inputs, kept = {}, 0, []
    for dataset in mixture.datasets:
        size, old = dataset.train.action_size * with_actions, known.get(dataset.name, lone)
        choices = dataset.choices if size else 0
        old_size = 0 if old is None else known_inputs if old.action_size is None else old.action_size
        alike = old and size == old_size > 0 and (0 < choices <= old.action_choices or not choices + old.action_choices)
        units: dict[str, Any] = dataset.train.action_statistics() if size and not choices else {}
        if old and alike:
            choices = old.action_choices
            units |= {"action_mean": old.action_mean, "action_std": old.action_std}
        elif size and known_inputs:
            note(f"the action layer starts afresh for {dataset.name}: its actions aren't those it was trained on")
        record = replace(describe(dataset), action_size=size, action_offset=inputs, action_choices=choices, **units)
        records[dataset.name] = record
        inputs = record.inputs(0).stop
        if old and alike:
            kept.append((record.inputs(0), old.inputs(known_inputs)))
    return records, inputs, kept


@torch.no_grad()
def inherit(model: Dynamics, base: Dynamics, kept: Kept) -> None:
    """Copy the LLaMA of `base`, and what still fits of its heads."""
    model.llm.load_state_dict(base.llm.state_dict())
    for name in ("action_linear", "reward_linear", "action_recon_linear"):
        old, new = getattr(base, name), getattr(model, name)
        if old is None:
            continue
        if new is None:
            note(f"the pretrained {name} is dropped: this run has nothing to train it with")
        elif name == "reward_linear":
            new.load_state_dict(old.state_dict())
        elif name == "action_linear":
            for here, there in kept:
                new.weight[:, here], new.bias[:] = old.weight[:, there], old.bias
        else:
            for here, there in kept:
                new.weight[here], new.bias[here] = old.weight[there], old.bias[there]
