"""Check what a caller hands to a world model, and put it in the form that the model takes.

Shapes: B contexts, S samples of each, C context frames, F future frames, A action size, D state size, L tokens.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..arguments import as_tensor, checked_count, checked_pixels, has_shape
from ..data.frame_arrays import Size, height_and_width
from ..messages import InputError
from ..models.dynamics import TokenLayout
from .ivideogpt import DatasetInfo, Metadata
from .robot_states import state_inputs
from .units import checked_actions, normalise

MAX_ROWS = 65_536  # contexts × samples
MAX_FRAMES = 100_000
MAX_OUTPUT_BYTES = 16 << 30


@dataclass(frozen=True)
class Inputs:
    resolution: Size
    action_size: int  # A, as the caller gives an action
    action_inputs: int  # the action layer's width: discrete actions are one-hot, and each data set has its own inputs
    dataset: DatasetInfo
    device: torch.device
    dtype: torch.dtype
    state_inputs: int = 0  # the state columns of all the model's data sets

    def pixels(self, value: Any, name: str, *leading: int | str) -> Tensor:
        """Return `value` as float32 frames [*leading, 3, H, W] on the device. A letter in `leading` is any size."""
        shape = (*leading, 3, *height_and_width(self.resolution))
        return checked_pixels(value, name, shape).to(self.device)

    def actions(self, value: Any) -> Tensor | None:
        """Return `value` as float32 [..., A], still in the data's units, or None if the model takes no actions."""
        return checked_actions(value, self.action_size, self.dataset.action_choices)

    def normalised(self, actions: Tensor | None, *shape: int) -> Tensor | None:
        """Return the action layer's input [*shape, action_inputs], for `actions` that broadcast to [*shape, A]."""
        if not self.action_inputs:
            return None
        if actions is None:  # this data set has no actions, though another in the model's mixture has
            actions = torch.zeros(0)
        inputs = normalise(actions, self.dataset, self.action_inputs)
        return inputs.to(self.device, self.dtype).expand(*shape, self.action_inputs)

    def states(self, value: Any, name: str, *leading: int | str) -> Tensor | None:
        """Return `value` as float32 [*leading, D] on the device, in the data's units; None if the model takes none."""
        shape = (*leading, self.dataset.state_size)
        wanted = f"[{', '.join(map(str, shape))}]"
        if not self.state_inputs:
            if value is not None:
                raise InputError(f"{name} is given, but this model reads no states. Train it with model.states=true.")
            return None
        if value is None:
            raise InputError(f"this model reads the robot's state, and none was given. Give {name}= {wanted}.")
        states = as_tensor(value, name).detach().float()
        if not has_shape(states, shape):
            raise InputError(f"{name} has shape {list(states.shape)}, but this model takes {wanted}")
        not_finite = (~states.isfinite()).nonzero()
        if len(not_finite):
            raise InputError(f"{name} holds NaN or infinity, first at index {not_finite[0].tolist()}")
        return states.to(self.device)

    def with_states(self, actions: Tensor | None, states: Tensor | None) -> Tensor | None:
        """Return normalised `actions` [..., action_inputs], each followed by the `states` [..., D] it is taken in."""
        if states is None:
            return actions
        inputs = state_inputs(states, self.dataset, self.state_inputs).to(self.device, self.dtype)
        return inputs if actions is None else torch.cat([actions, inputs], dim=-1)


def chosen_dataset(metadata: Metadata, name: str | None, action_inputs: int) -> tuple[DatasetInfo, int]:
    """Return the record of the data set that a model is to run as, and the size A of that data set's actions."""
    names = list(metadata.datasets)
    has_own_inputs = any(info.state_size or isinstance(info.camera, tuple) for info in metadata.datasets.values())
    must_choose = len(names) > 1 and (action_inputs > 0 or has_own_inputs)
    if name not in names and (name is not None or must_choose):
        raise InputError(f"choose the model's data set with --dataset or dataset=, from {names}. It is {name!r}.")
    dataset = DatasetInfo()
    if name or len(names) == 1:
        dataset = metadata.datasets[name or names[0]]

    action_size = action_inputs if dataset.action_size is None else dataset.action_size
    recorded_sizes = {len(dataset.action_mean), len(dataset.action_low)}  # 0 where nothing is recorded
    if not recorded_sizes <= {0, action_size} or dataset.inputs(action_inputs).stop > action_inputs:
        raise InputError(f"nanovwm.json's actions don't fit the model's action layer, of size {action_inputs}")
    return dataset, action_size


def checked_context(value: Any) -> Tensor:
    """Return `value` as a tensor, and refuse too large a batch before anything reads its pixels."""
    context = as_tensor(value, "context")
    if context.ndim > 0 and len(context) > MAX_ROWS:
        raise InputError(f"context has {len(context):,} rows, and the limit is {MAX_ROWS:,}. Give fewer at once.")
    return context


def checked_temperature(value: Any) -> float:
    temperature = as_tensor(value, "temperature")
    if temperature.numel() != 1 or temperature.is_complex() or not 0 <= temperature < math.inf:
        raise InputError(f"temperature must be 0 (greedy) or more, not {value!r:.60}")
    return float(value)


def rollout_size(context: Tensor, actions: Tensor | None, frames: int | None, samples: int | None) -> tuple[int, int]:
    """Return a rollout's F and S. The shape of `actions` gives them, or else `frames` and `samples` do."""
    if actions is not None:
        if actions.ndim not in (3, 4) or actions.shape[:1] != context.shape[:1]:
            shapes = f"{list(actions.shape)} beside a context of {list(context.shape)}"
            raise InputError(f"actions must be [B, F, A] or [B, S, F, A], but are {shapes}")
        if frames not in (None, actions.shape[-2]):
            raise InputError(f"frames is {frames}, but there are actions for {actions.shape[-2]}")
        frames = actions.shape[-2]
        if actions.ndim == 4:
            if samples not in (None, actions.shape[1]):
                raise InputError(f"samples is {samples}, but actions hold {actions.shape[1]} plans a context")
            samples = actions.shape[1]
    if samples is None:
        samples = 1
    return checked_count(frames, "frames", MAX_FRAMES), checked_count(samples, "samples", MAX_ROWS)


def check_output_size(frames: int, resolution: Size) -> None:
    size = frames * 3 * math.prod(height_and_width(resolution)) * 4  # bytes of float32
    if size > MAX_OUTPUT_BYTES:
        limit = f"{size >> 30} GiB, over the limit of {MAX_OUTPUT_BYTES >> 30}"
        raise InputError(f"these frames would take {limit}. Ask for fewer samples or frames.")


def checked_codes(ids: Tensor, layout: TokenLayout) -> tuple[Tensor, Tensor]:
    """Return the context's and the future's codes in `ids` [B, L], if that is a whole and valid token sequence."""
    context_length = layout.length(0)
    frame_length = 1 + layout.frame_tokens
    is_batch = ids.ndim == 2 and len(ids) > 0 and not ids.is_floating_point()
    if not is_batch or ids.shape[1] < context_length or (ids.shape[1] - context_length) % frame_length:
        wanted = f"[B, {context_length} + {frame_length}·F]"
        raise InputError(f"ids must be integers {wanted}, not {ids.dtype} {list(ids.shape)}")

    context, future = layout.split(ids.long())
    # A valid sequence is unchanged by clamping its codes and putting the separators back.
    rebuilt = layout.join(context.clamp(0, layout.context_codes - 1), future.clamp(0, layout.dynamics_codes - 1))
    wrong = (rebuilt != ids).nonzero()
    if len(wrong):
        raise InputError(f"ids{wrong[0].tolist()} is not the kind of token that belongs at that position")
    return context, future
