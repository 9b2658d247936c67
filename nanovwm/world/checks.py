"""Check what a caller hands to a world model or a state. The code in models/ then trusts it.

Each check raises an InputError that names the argument, before anything has changed.

Shapes: B contexts, S samples of each, C context frames, F future frames, A action size, D state size, L tokens.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..arguments import as_tensor, checked_count, checked_pixels, checked_seed, has_shape
from ..messages import InputError
from ..models.dynamics import TokenLayout
from ..models.keypoints import POSITIONS
from ..models.simulator import Simulator
from ..models.spaces import Space
from ..models.state import State, Step

MAX_ROWS = 65_536  # contexts × samples
MAX_FRAMES = 100_000
MAX_OUTPUT_BYTES = 16 << 30


class CheckedState(State):
    """The `State` of a `WorldModel`: the same methods, with checks in front of them."""

    def step(self, action: Any = None, decode: bool = True) -> Step:
        return super().step(self._checked_action(action), decode)

    def observe(self, frame: Any, action: Any = None, states: Any = None) -> Step:
        B, S = self.shape
        action = self._checked_action(action)
        frame = as_tensor(frame, "frame")
        leading = (B, S) if frame.ndim == 5 else (B,)
        frame = checked_frames(self.model, frame, "frame", *leading)
        return super().observe(frame, action, checked_states(self.model, states, "states", *leading))

    def fork(self, branches: int, frames: int | None = None, *, seed: int | Sequence[int] | None = None) -> Self:
        B, S = self.shape
        branches = checked_count(branches, "branches", MAX_ROWS // (B * S))
        if frames is not None:
            frames = checked_count(frames, "frames", 1 << 30)
        return super().fork(branches, frames, seed=None if seed is None else checked_seed(seed, B))

    def reset(self, rows: Any, context: Any, goal: Any = None, states: Any = None) -> None:
        chosen = checked_rows(rows, self.shape[0])
        if goal is not None and not self.window.goal_frames:
            raise InputError("goal is given, but this state was started without one")
        if len(chosen) == 0:
            return
        shape = (len(chosen), self.model.context_frames - self.window.goal_frames)
        context = checked_frames(self.model, context, "context", *shape)
        if goal is not None:
            goal = checked_frames(self.model, goal, "goal", len(chosen))
        super().reset(chosen, context, goal, checked_states(self.model, states, "states", *shape))

    def encode(self, frame: Any) -> Tensor:
        return super().encode(checked_frames(self.model, frame, "frame", self.shape[0]))

    def act(self, temperature: float = 0.0) -> Tensor:
        self._check_agent()
        return super().act(checked_temperature(temperature))

    def value(self) -> Tensor:
        self._check_agent()
        return super().value()

    def _check_agent(self) -> None:
        if self.model.agent is None:
            raise InputError("this model has no policy. The recipe world trains one from episodes that have rewards.")

    def _checked_action(self, action: Any) -> Tensor | None:
        B, S = self.shape
        action = checked_actions(action, self.model.actions)
        if action is not None and action.shape[:-1] not in ((B,), (B, S)):
            A = self.model.action_size
            raise InputError(f"action has shape {list(action.shape)}, but this state takes {[B, S, A]} or {[B, A]}")
        return action


def checked_frames(model: Simulator, value: Any, name: str, *leading: int | str) -> Tensor:
    """Return `value` as float32 frames [*leading, 3, H, W] on the device. A letter in `leading` is any size.

    It holds either those, or uint8 frames [*leading, h, w, 3] of any size.
    """
    frames = as_tensor(value, name)
    if frames.dtype != torch.uint8:
        return checked_pixels(frames, name, (*leading, 3, *model.frame_size)).to(model.device)
    if not has_shape(frames, (*leading, "H", "W", 3)):
        wanted = ", ".join(map(str, leading))
        raise InputError(
            f"{name} has shape {list(frames.shape)}, but uint8 frames must be [{wanted}, H, W, 3]."
            " Divide by 255 to give floats [..., 3, H, W] instead."
        )
    if frames.shape[-3] % model.dataset.views:
        views = f"{model.dataset.views} cameras' views of one size, from top to bottom"
        raise InputError(f"{name} is {frames.shape[-3]} pixels high, but this model takes {views}")
    return model.pixels(frames)


def checked_actions(value: Any, space: Space, name: str = "actions") -> Tensor | None:
    """Return `value` as finite float32 [..., A], still in the data's units, or None for a model that takes none."""
    if not space.size:
        if value is not None:
            raise InputError(f"this model takes no {name}. Leave them out; `rollout` takes frames=F instead.")
        return None
    if value is None:
        raise InputError(f"this model needs {name} of size {space.size}, and none were given")
    actions = as_tensor(value, name).detach().float()
    if actions.shape[-1:] != (space.size,):
        raise InputError(f"{name} have shape {list(actions.shape)}, but this model takes actions of size {space.size}")
    check_finite(actions, f"{name} hold")
    if space.choices:
        invalid = actions[actions != actions.round().clamp(0, space.choices - 1)]
        if len(invalid):
            raise InputError(f"this model's actions are integers from 0 to {space.choices - 1}, not {invalid[0]:g}")
    return actions


def checked_actions_between(model: Simulator, value: Any, name: str, frames: Tensor) -> Tensor | None:
    """Return `value` as the actions [B, T - 1, A] between `frames` [B, T, ...]."""
    B, T = frames.shape[:2]
    actions = checked_actions(value, model.actions, name)
    if actions is not None and actions.shape[:-1] != (B, T - 1):
        wanted = [B, T - 1, model.action_size]
        raise InputError(f"{name} have shape {list(actions.shape)}, but those between {T} frames are {wanted}")
    return actions


def checked_states(model: Simulator, value: Any, name: str, *leading: int | str) -> Tensor | None:
    """Return `value` as float32 [*leading, D] on the device, in the data's units; None if the model takes none."""
    shape = (*leading, model.state_size)
    wanted = f"[{', '.join(map(str, shape))}]"
    if not model.state_size:
        if value is not None:
            raise InputError(f"{name} is given, but this model reads no states. Train it with model.states=true.")
        return None
    if value is None:
        raise InputError(f"this model reads the robot's state, and none was given. Give {name}= {wanted}.")
    states = as_tensor(value, name).detach().float()
    if not has_shape(states, shape):
        raise InputError(f"{name} has shape {list(states.shape)}, but this model takes {wanted}")
    check_finite(states, f"{name} holds")
    return states.to(model.device)


def check_finite(values: Tensor, subject: str) -> None:
    not_finite = (~values.isfinite()).nonzero()
    if len(not_finite):
        raise InputError(f"{subject} NaN or infinity, first at index {not_finite[0].tolist()}")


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


def checked_batch(value: Any, name: str) -> Tensor:
    """Return `value` as a tensor, and refuse too large a batch before anything reads its pixels."""
    batch = as_tensor(value, name)
    if batch.ndim > 0 and len(batch) > MAX_ROWS:
        raise InputError(f"{name} has {len(batch):,} rows, and the limit is {MAX_ROWS:,}. Give fewer at once.")
    return batch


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


def check_output_size(frames: int, frame_size: tuple[int, int]) -> None:
    size = frames * 3 * math.prod(frame_size) * 4  # bytes of float32
    if size > MAX_OUTPUT_BYTES:
        limit = f"{size >> 30} GiB, over the limit of {MAX_OUTPUT_BYTES >> 30}"
        raise InputError(f"these frames would take {limit}. Ask for fewer samples or frames.")


def checked_ids(ids: Tensor, layout: TokenLayout) -> Tensor:
    """Return `ids` [B, L] as int64, if that is a whole and valid token sequence."""
    context_length = layout.length(0)
    frame_length = 1 + layout.frame_tokens
    is_batch = ids.ndim == 2 and len(ids) > 0 and not ids.is_floating_point()
    if not is_batch or ids.shape[1] < context_length or (ids.shape[1] - context_length) % frame_length:
        wanted = f"[B, {context_length} + {frame_length}·F]"
        raise InputError(f"ids must be integers {wanted}, not {ids.dtype} {list(ids.shape)}")

    context, future = layout.split(ids.long())
    # A valid sequence is unchanged by clamping its codes and putting the separators back.
    largest = torch.full_like(future, layout.dynamics_codes - 1)
    largest[..., layout.frame_tokens - layout.keypoints :] = POSITIONS**2 - 1
    rebuilt = layout.join(context.clamp(0, layout.context_codes - 1), future.clamp(min=0).minimum(largest))
    wrong = (rebuilt != ids).nonzero()
    if len(wrong):
        raise InputError(f"ids{wrong[0].tolist()} is not the kind of token that belongs at that position")
    return rebuilt
