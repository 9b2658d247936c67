"""Fit the dynamics model's action layer to the data, and carry a pretrained model's heads over when fine-tuning.

The action layer is the linear layer that embeds an action. Each data set of a mixture gets its own slice of its
inputs, because one robot's first axis means nothing to another robot. In effect each has a layer of its own, so data
sets can differ freely in action size, range and stride.
"""

from dataclasses import replace
from typing import Any

import torch

from ...messages import InputError, note
from ...models.dynamics import Dynamics
from ...models.spaces import DatasetInfo
from ..data.columns import are_misplaced, in_order, shared_names
from ..data.dataset import Dataset, Mixture
from .video import describe

# Pairs of a slice of the new action layer's inputs, and the slice of the pretrained layer whose weights it keeps.
Kept = list[tuple[slice, slice]]
STATE_UNITS = ("state_mean", "state_std", "state_change")


def action_spaces(
    mixture: Mixture, with_actions: bool, known: dict[str, DatasetInfo], known_inputs: int
) -> tuple[dict[str, DatasetInfo], int, Kept]:
    """Return each data set's record by name, the action layer's number of inputs, and the pretrained slices to keep.

    `known` holds the data sets of the pretrained model, and `known_inputs` is the size of its action layer. A data set
    keeps the weights of its pretrained counterpart if their actions are compatible. It then also keeps the
    normalisation that those weights were trained with.
    """
    records = {}
    total_inputs = 0
    kept = []
    for dataset in mixture.datasets:
        size = dataset.train.action_size if with_actions else 0
        old = counterpart(dataset.name, mixture, known)
        if size and old is not None:
            _follow_column_order(dataset, old.action_names)
        choices = 0  # of a discrete action; 0 for a continuous one
        if size:
            choices = dataset.choices
        statistics: dict[str, Any] = {}
        if size and not choices:
            statistics = dataset.train.action_statistics()
        record = replace(
            describe(dataset), action_size=size, action_offset=total_inputs, action_choices=choices, **statistics
        )
        if size:
            record = replace(record, action_names=shared_names(dataset.train.sources))

        if old is not None and _actions_are_compatible(record, old, known_inputs):
            record = replace(
                record, action_choices=old.action_choices, action_mean=old.action_mean, action_std=old.action_std
            )
            if not record.action_names:
                record = replace(record, action_names=old.action_names)
            kept.append((record.actions.columns, replace(old.actions, size=size).columns))
        elif size and known_inputs:
            note(f"the action layer starts afresh for {dataset.name}: its actions aren't those it was trained on")

        records[dataset.name] = record
        total_inputs = record.actions.columns.stop
    return records, total_inputs, kept


def units_of(datasets: dict[str, DatasetInfo]) -> list[dict[str, Any]]:
    """Return what each data set's heads were built for, and must keep when the run resumes."""
    keys = ("action_mean", "action_std", "action_choices", "terminations", *STATE_UNITS)
    return [{key: getattr(info, key) for key in keys} for info in datasets.values()]


def with_units(datasets: dict[str, DatasetInfo], units: list[dict[str, Any]]) -> dict[str, DatasetInfo]:
    """Return `datasets` with the `units` that `units_of` returned earlier. The ranges follow the episodes."""
    records = {}
    for (name, info), old in zip(datasets.items(), units, strict=True):
        if info.action_choices != old["action_choices"]:
            raise InputError(
                f"{name} now has {_kind_of_actions(info.action_choices)}, but the run's action layer was built for"
                f" {_kind_of_actions(old['action_choices'])}. Use the episodes that it began with, or start a new run."
            )
        if info.terminations and not old["terminations"]:
            note(f"{name} now has end flags, but the run began without them, and goes on with the heads that it has")
        if info.states.size != len(old.get("state_mean", ())):
            raise InputError(f"{name} now has states of size {info.states.size}, unlike those that the run began with")
        kept: dict[str, Any] = {key: tuple(old.get(key, ())) for key in ("action_mean", "action_std", *STATE_UNITS)}
        records[name] = replace(info, terminations=old["terminations"], **kept)
    return records


def _kind_of_actions(choices: int) -> str:
    return f"{choices} discrete actions" if choices else "no discrete actions"


def counterpart(name: str, mixture: Mixture, known: dict[str, DatasetInfo]) -> DatasetInfo | None:
    """Return the pretrained data set that `name` continues: its namesake, or the only one if each side has one."""
    if name in known:
        return known[name]
    if len(mixture.datasets) != 1 or len(known) > 1:
        return None
    if not known:  # a published model records no data set, and takes actions as they are given
        return DatasetInfo()
    (only,) = known.values()
    return only


def _follow_column_order(dataset: Dataset, names: tuple[str, ...]) -> None:
    """If the data set's action columns are a pretrained model's `names` in another order, put them in the model's."""
    if not names or set(shared_names(dataset.train.sources)) != set(names):
        return
    for clips in (dataset.train, dataset.held):
        if clips is not None:
            clips.sources = in_order(clips.sources, names)


def _actions_are_compatible(new: DatasetInfo, old: DatasetInfo, old_inputs: int) -> bool:
    """Return whether weights that were trained on the actions of `old` can take those of `new`."""
    old_size = old.action_size
    if old_size is None:
        old_size = old_inputs
    if not new.action_size or new.action_size != old_size:
        return False
    if are_misplaced(new.action_names, old.action_names):
        return False
    if new.action_choices:
        return new.action_choices <= old.action_choices
    return old.action_choices == 0


@torch.no_grad()
def inherit(model: Dynamics, base: Dynamics, kept: Kept) -> None:
    """Copy the LLaMA of the pretrained `base` into `model`, along with the parts of its heads that still fit."""
    model.llm.load_state_dict(base.llm.state_dict())
    for name in ("action_linear", "reward_linear", "termination_linear", "action_recon_linear"):
        old = getattr(base, name)
        new = getattr(model, name)
        if old is None:
            continue
        if new is None:
            note(f"the pretrained {name} is dropped: this run has nothing to train it with")
        elif name in ("reward_linear", "termination_linear"):
            new.load_state_dict(old.state_dict())
        elif name == "action_linear":  # actions are its inputs, so a slice is some columns of the weight
            for new_slice, old_slice in kept:
                new.weight[:, new_slice] = old.weight[:, old_slice]
                new.bias[:] = old.bias
        else:  # actions are its outputs, so a slice is some rows
            for new_slice, old_slice in kept:
                new.weight[new_slice] = old.weight[old_slice]
                new.bias[new_slice] = old.bias[old_slice]
