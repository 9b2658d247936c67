"""Fine-tuning: what a run takes from its pretrained model, the base, and LoRA adapters on top of it.

The transformer is built anew even when fine-tuning, since the new data may need other heads. It then inherits the
base's LLaMA, and each part of a head that still fits. A data set whose actions, or states, are like those of its
counterpart in the base keeps that one's columns of the weights, and so also the units that they were trained with. A
column that is plainly in other units gets its own, and starts afresh. reading.py says how the episodes are read.
"""

from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from ...data.cameras import view_count
from ...formats.adapters import is_adapter, record_base, write_adapter
from ...messages import InputError, note
from ...models.dynamics import Dynamics, TokenLayout
from ...models.lora import LoRAConfig
from ...models.one_pass import OnePassDynamics
from ...models.spaces import DatasetInfo, Space
from ...training.pretrained import adapt, base_name, check_architecture
from .. import files
from ..data.columns import are_misplaced, in_order, shared_names
from ..data.dataset import Mixture
from ..data.states import check_state_order, in_state_order
from ..data.statistics import Records, describe, side_by_side
from .reading import counterpart

UNIT_FACTOR = 10  # values this many times larger or smaller than the base's are in other units


class Base:
    """The world model `source` that the dynamics task fine-tunes. A `tokenizer` from elsewhere replaces its own."""

    def __init__(self, source: str, tokenizer: str | None, context_frames: int | None) -> None:
        self.source = source
        self.folder = files.find(source)
        self.metadata = files.load_metadata(self.folder)
        self.keeps_tokenizer = not tokenizer
        tokenizer_folder = files.find(tokenizer) if tokenizer else self.folder
        self.tokenizer = files.load_tokenizer(tokenizer_folder, context_frames=context_frames)
        layout = TokenLayout.of(self.tokenizer.config)
        self.dynamics = files.load_dynamics(self.folder, layout)
        if (self.folder / files.AGENT).exists():
            note(f"the policy of {source} is dropped, as it suits only that transformer. The task policy trains one.")
        # The goal cost holds only while the codes keep their meaning.
        self.goal_cost = files.load_goal_cost(self.folder, layout) if self.keeps_tokenizer else None

    def completed(self, config: Any) -> Any:
        """Return the dynamics task's `config` with the base's settings for those that it leaves open."""
        data = config.data
        if data.sliding is None and not data.goal:  # a goal-conditioned model can't slide
            data = replace(data, sliding=self.metadata.overlap > 0)

        model = config.model
        check_architecture(model.llama, self.dynamics.llm.config, "model.llama")
        sizes = asdict(self.dynamics.llm.config)
        del sizes["vocab_size"]
        model = replace(model, llama=sizes, decoding=model.decoding or self.metadata.decoding)
        if (model.decoding == "one_pass") != (self.metadata.decoding == "one_pass"):
            raise InputError(f"model.decoding is {model.decoding}, but {self.source} is {self.metadata.decoding}")
        if isinstance(self.dynamics, OnePassDynamics):
            if model.modes not in (type(model).modes, self.dynamics.modes):
                raise InputError(f"model.modes is {model.modes}, but {self.source} has {self.dynamics.modes}")
            model = replace(model, modes=self.dynamics.modes)
        if model.states is None:
            model = replace(model, states=self.dynamics.state_size > 0)
        return replace(config, data=data, model=model)

    def counterpart(self, name: str, datasets: int) -> DatasetInfo:
        """Return the base's data set that `name`, one of so many, continues, or else one with no actions or states."""
        known = self.metadata.datasets or {"": DatasetInfo()}  # a published model takes actions as they are given
        info = counterpart(known, name, datasets) or DatasetInfo(action_size=0)
        return replace(info, action_size=self.dynamics.action_size) if info.action_size is None else info

    def describe(self, mixture: Mixture, actions: bool, states: bool, keep_units: bool = False) -> Records:
        """Return the data sets' records, each space in its counterpart's units if it fits that one."""
        if self.keeps_tokenizer:  # one that was tuned to the cameras may differ
            check_cameras(mixture, self.metadata.datasets, self.source)
        counterparts = [self.counterpart(dataset.name, len(mixture.datasets)) for dataset in mixture.datasets]
        for dataset, old in zip(mixture.datasets, counterparts, strict=True):
            names = old.actions.names
            if actions and names and set(shared_names(dataset.train.sources)) == set(names):  # perhaps in another order
                dataset.convert(partial(in_order, wanted=names))
            dataset.convert(partial(in_state_order, model=old.states))

        records = describe(mixture, actions, states)
        for dataset, old in zip(mixture.datasets, counterparts, strict=True):
            new = records[dataset.name]
            if new.states.size == old.states.size:
                check_state_order(dataset.sources, old.states.names)
            spaces = (inherit(new.actions, old.actions, keep_units), inherit(new.states, old.states, keep_units))
            records[dataset.name] = new.with_spaces(*spaces)
        return side_by_side(records)  # an inherited one-hot encoding may be wider

    def kept_columns(self, records: Records, kind: str, base_has_any: bool) -> tuple[list[int], list[int]]:
        """Return the columns of `kind`, "action" or "state", that keep their weights, and the base's same columns."""
        columns: list[int] = []
        base_columns: list[int] = []
        for name, info in records.items():
            new = getattr(info, f"{kind}s")
            old = getattr(self.counterpart(name, len(records)), f"{kind}s")
            if not fits(new, old):
                if new.size and base_has_any:
                    note(f"the {kind} layer starts afresh for {name}: its {kind}s aren't those it was trained on")
                continue
            rescaled = rescaled_columns(new, old)
            kept = [column for column in range(old.columns.stop - old.offset) if column not in rescaled]
            columns += [new.offset + column for column in kept]
            base_columns += [old.offset + column for column in kept]
            if rescaled:
                note(
                    f"the {kind} layer starts afresh for the columns {rescaled} of {name}: they are in other units"
                    " than it was trained on. If they aren't, set model.keep_units=true."
                )
        return columns, base_columns

    @torch.no_grad()
    def copy_weights(self, model: Dynamics, records: Records) -> None:
        """Copy the base's LLaMA into `model`, along with the parts of its heads that fit the data sets `records`."""
        base = self.dynamics
        for name, layer in base.named_children():
            if getattr(model, name) is None:
                note(f"the pretrained {name} is dropped: this run has nothing to train it with")
            elif name not in ("action_linear", "action_recon_linear", "state_linear"):  # those go column by column
                getattr(model, name).load_state_dict(layer.state_dict())

        actions, base_actions = self.kept_columns(records, "action", base.action_size > 0)
        states, base_states = self.kept_columns(records, "state", base.state_size > 0)
        # The action layer's inputs are the actions, and then the states.
        inputs = actions + [model.action_size + column for column in states]
        base_inputs = base_actions + [base.action_size + column for column in base_states]
        if inputs and model.action_linear and base.action_linear:
            model.action_linear.weight[:, inputs] = base.action_linear.weight[:, base_inputs]
            model.action_linear.bias[:] = base.action_linear.bias
        if model.action_recon_linear and base.action_recon_linear:
            model.action_recon_linear.weight[actions] = base.action_recon_linear.weight[base_actions]
            model.action_recon_linear.bias[actions] = base.action_recon_linear.bias[base_actions]
        if model.state_linear and base.state_linear:  # it reads the hidden state, and then the action layer's inputs
            W = model.llm.config.hidden_size
            from_hidden, from_inputs = base.state_linear.weight[base_states].tensor_split([W], dim=1)
            kept_inputs = torch.zeros(len(states), model.action_size + model.state_size)
            kept_inputs[:, inputs] = from_inputs[:, base_inputs]
            model.state_linear.weight[states] = torch.cat([from_hidden, kept_inputs], dim=1)
            model.state_linear.bias[states] = base.state_linear.bias[base_states]


def fits(new: Space, old: Space) -> bool:
    """Return whether weights that were trained on the values of `old` can take those of `new`."""
    if not new.size or new.size != old.size or are_misplaced(new.names, old.names):
        return False
    if new.choices:
        return new.choices <= old.choices
    return old.choices == 0


def inherit(new: Space, old: Space, keep_units: bool = False) -> Space:
    """Return `new` in the units of `old` if it fits that, and otherwise as it is. Its range stays its own.

    Columns in other units keep theirs too, unless `keep_units`.
    """
    if not fits(new, old):
        return new
    change = tuple(was or now for was, now in zip(old.change, new.change, strict=True))  # 0 is no unit to keep
    kept = replace(new, choices=old.choices, mean=old.mean, std=old.std, change=change, names=new.names or old.names)
    if new.choices or keep_units:
        return kept
    is_own = in_other_units(new, old)
    if not is_own.any():
        return kept
    mean, std = np.where(is_own, units_of(new), units_of(old)).tolist()
    change = tuple(np.where(is_own, new.change, change).tolist()) if change else ()
    return replace(kept, mean=tuple(mean), std=tuple(std), change=change)


def units_of(space: Space) -> np.ndarray:
    """Return each column's mean and standard deviation [2, size]. A published model takes values as they are given."""
    return np.array([space.mean or [0] * space.size, space.std or [1] * space.size], float)


def in_other_units(new: Space, old: Space) -> np.ndarray:
    """Return whether each column [size] of `new` would be far too large or too small in the units of `old`.

    Large values within the old range are only a rare action that has become common. Small ones may be a joint that
    this task leaves alone, so they count only if most columns are small, and if the old spread is known.
    """
    mean, std = units_of(new)
    old_mean, old_std = units_of(old)
    low, high = np.array([new.low, new.high])
    varies = low < high
    spread = np.where(varies, std, 0) / old_std
    is_large = np.hypot(spread, (mean - old_mean) / old_std) > UNIT_FACTOR  # the RMS of the standardised values
    if old.low:
        is_large &= (low < old.low) | (high > old.high)
    is_small = varies & (spread < 1 / UNIT_FACTOR)
    has_shrunk = bool(old.std) and is_small.sum() > varies.sum() / 2
    return is_large | (is_small & has_shrunk)


def rescaled_columns(new: Space, old: Space) -> list[int]:
    """Return the columns to which `inherit` has left units of their own."""
    return np.flatnonzero((units_of(new) != units_of(old)).any(axis=0)).tolist()


def check_cameras(mixture: Mixture, known: Records, source: str) -> None:
    """Refuse a data set with another number of cameras than any of `known`, those that `source` was trained on."""
    trained = sorted({view_count(info.camera) for info in known.values()})
    for dataset in mixture.datasets:
        views = view_count(dataset.config.camera)
        if trained and views not in trained:
            raise InputError(
                f"data.camera gives {dataset.name} {views} of its cameras, but {source} takes {trained[-1]}"
            )


@dataclass(frozen=True)
class Adapter:
    """What a LoRA run saves beside the adapter's weights."""

    config: LoRAConfig
    base: str  # the base's Hub id or absolute path
    base_hashes: dict[str, str]  # taken as the run begins, since the base may change before the adapter is saved

    def write(self, folder: Path, model: nn.Module, prefix: str = "") -> None:
        write_adapter(folder, model, self.config, self.base, prefix=prefix)
        record_base(folder, self.base_hashes)


def add_adapter(
    model: nn.Module, config: Any, targets: tuple[str, ...], base: Path | None, parts: list[str]
) -> Adapter | None:
    """Freeze `model` and add LoRA, if a task's `config` asks. The adapter builds on the files `parts` in `base`."""
    lora = adapt(model, config.lora, targets, config.model.pretrained, is_adapter(base))
    if not lora.rank:
        return None
    assert base is not None  # or `adapt` has refused
    hashes: dict[str, str] = {}
    for part in parts:
        hashes |= files.base_hashes(base, part)
    return Adapter(lora, base_name(config.model.pretrained, base), hashes)
