"""What training measures in its episodes: the units of actions and states, and the weights of rare targets.

`describe` gives each data set's record, which is saved with the model. models/spaces.py says how it is used.
"""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from ...data.write import DEFAULT_CAMERA
from ...messages import InputError, note
from ...models.spaces import DatasetInfo, Space, symlog
from .columns import shared_names
from .dataset import Dataset, Mixture
from .states import state_names, state_size

Records = dict[str, DatasetInfo]  # by data set name

MAX_LOSS_WEIGHT = 100.0
# The fields of a record that a run's weights depend on, and so that its checkpoints hold.
UNITS = ("action_mean", "action_std", "action_choices", "terminations", "state_mean", "state_std", "state_change")


def describe(mixture: Mixture, actions: bool = False, states: bool = False) -> Records:
    """Return each data set's record: how it was read, what is held out, and the spaces that are asked for."""
    records = {}
    for dataset in mixture.datasets:
        config = dataset.config
        held = dataset.held.sources if dataset.held else []
        held_out = [source.identity for source in held if source.identity.content]  # a generated episode has none
        cameras = {source.camera for source in dataset.train.sources}
        cameras = cameras - {DEFAULT_CAMERA} or cameras  # episodes that record where that came from say more
        collected_sizes = Counter(tuple(source.collected_size) for source in dataset.train.sources)
        record = DatasetInfo(
            stride=config.stride,
            camera=config.camera,
            camera_name=cameras.pop() if len(cameras) == 1 and config.camera in (None, DEFAULT_CAMERA) else None,
            collected_size=collected_sizes.most_common(1)[0][0],
            alignment=config.alignment,
            upside_down=config.upside_down,
            center_crop=config.center_crop,
            old_rules=config.old_rules,
            rewards=dataset.train.has_rewards,
            terminations=dataset.train.has_endings,
            held_out=tuple(identity.fingerprint for identity in held_out),
            held_out_hashes=tuple(identity.content for identity in held_out),
        )
        records[dataset.name] = record.with_spaces(
            action_space(dataset) if actions else Space(), state_space(dataset) if states else Space()
        )
    return side_by_side(records)


def measure(episodes: Iterable[np.ndarray], stride: int = 1) -> Space:
    """Return the space of some `episodes`' values, each [T, size]. Its `change` is over `stride` rows.

    A constant column gets a std of 1, so that standardising leaves it unscaled, and a change of 0.
    """
    counts = []
    moments = []  # for each episode, [5, size]
    for values in filter(len, episodes):  # one at a time, in little memory
        values = values.astype(float)
        changes = values[stride:] - values[:-stride]
        counts.append((len(values), len(changes)))
        moments.append([values.mean(0), values.var(0), values.min(0), values.max(0), np.square(changes).sum(0)])
    rows, steps = np.array(counts).T
    means, variances, lows, highs, squared_changes = np.array(moments).swapaxes(0, 1)  # each [episodes, size]

    mean = np.average(means, axis=0, weights=rows)
    std = np.sqrt(np.average(variances + np.square(means - mean), axis=0, weights=rows))
    change = np.sqrt(squared_changes.sum(axis=0) / max(steps.sum(), 1))
    return Space(
        size=len(mean),
        mean=tuple(mean.tolist()),
        std=tuple(np.where(std > 1e-8, std, 1).tolist()),
        low=tuple(lows.min(axis=0).tolist()),
        high=tuple(highs.max(axis=0).tolist()),
        change=tuple(change.tolist()),
    )


def action_space(dataset: Dataset) -> Space:
    clips = dataset.train
    space = Space(size=clips.action_size, choices=dataset.choices)
    if space.size and not space.choices:
        episodes = (source.steps(slice(None))[:, : source.action_size] for source in clips.sources)
        # At stride k, the model's action is k of the data's. Each of those gets the same units.
        space = measure(np.tile(actions, clips.stride) for actions in episodes)
    return replace(space, names=shared_names(clips.sources))


def state_space(dataset: Dataset) -> Space:
    state_size(dataset.sources)  # refuses episodes that lack states
    episodes = (source.states(slice(None)) for source in dataset.train.sources if source.states)
    return replace(measure(episodes, dataset.config.stride), names=state_names(dataset.sources))


def side_by_side(records: Records) -> Records:
    """Return `records` with each one's columns of the action layer after those of the one before."""
    placed = {}
    actions = states = Space()
    for name, info in records.items():
        actions = replace(info.actions, offset=actions.columns.stop)
        states = replace(info.states, offset=states.columns.stop)
        placed[name] = info.with_spaces(actions, states)
    return placed


def input_sizes(records: Records) -> tuple[int, int]:
    """Return the number of action columns and of state columns, of all the data sets together."""
    *_, last = records.values()
    return last.actions.columns.stop, last.states.columns.stop


def keep_units(records: Records, history: dict[str, Any]) -> Records:
    """Return `records` in the units that the run began with, whatever episodes were added.

    Only the ranges follow the episodes. A new run's units are written to its `history`.
    """
    history.setdefault("units", [{key: getattr(info, key) for key in UNITS} for info in records.values()])
    kept = {}
    for (name, info), saved in zip(records.items(), history["units"], strict=True):
        units: Any = {key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()}
        began = DatasetInfo(**units)
        if info.actions.choices != began.actions.choices:
            raise InputError(
                f"{name} now has {info.actions.choices or 'no'} discrete actions, but the run's action layer was built"
                f" for {began.actions.choices or 'none'}. Use the episodes that it began with, or start a new run."
            )
        if info.states.size != began.states.size:
            raise InputError(f"{name} now has states of size {info.states.size}, unlike those that the run began with")
        if info.terminations and not began.terminations:
            note(f"{name} now has end flags, but the run began without them, and goes on with the heads that it has")
        kept[name] = replace(info, **units)
    return kept


def reward_weight(mixture: Mixture) -> float:
    """Return 1 over the standard deviation of the reward head's targets, from 1 to MAX_LOSS_WEIGHT.

    A reward at one step in 500 adds almost nothing to a plain squared error, and the head settles for the mean.
    """
    targets = [torch.zeros(0)]
    for dataset in mixture.datasets:
        for source in dataset.train.sources:
            if source.has_rewards:
                rewards = torch.tensor(source.steps(slice(None))[:, -1])
                padded = F.pad(rewards, (0, -len(rewards) % dataset.config.stride))  # to whole steps of the model
                targets.append(symlog(padded.view(-1, dataset.config.stride).sum(dim=1)))
    all_targets = torch.cat(targets)
    if len(all_targets.unique()) < 2:
        return 1.0
    return min(max(1 / all_targets.std().item(), 1.0), MAX_LOSS_WEIGHT)


def termination_weight(mixture: Mixture) -> float:
    """Return how many of the model's steps go on for each one that ends the task, from 1 to MAX_LOSS_WEIGHT."""
    steps = 0.0
    endings = 0
    for dataset in mixture.datasets:
        for source in dataset.train.sources:
            if source.terminated is not None:
                terminated = source.terminated(slice(None))
                steps += (~terminated).sum() / dataset.config.stride
                endings += int(terminated.any())
    return float(min(max(steps / max(endings, 1), 1), MAX_LOSS_WEIGHT))
