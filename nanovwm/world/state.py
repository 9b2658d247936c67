"""A world in progress. `State.step` is the one way that frames are generated.

Shapes: B contexts, S samples of each, C context frames, N codes a frame, A action size.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..messages import InputError
from ..models.compressive_vq import Memory
from ..models.dynamics import Sampler
from .units import symexp

if TYPE_CHECKING:
    from .model import WorldModel


class Step(NamedTuple):
    frames: Tensor | None  # [B, S, 3, H, W] in 0..1, or None if not decoded
    codes: Tensor  # [B, S, N] indices into the dynamics codebook
    rewards: Tensor | None  # [B, S]


class Draws(NamedTuple):
    """How codes are drawn."""

    samples: int
    temperature: float
    top_k: int | None
    streams: list[np.random.Generator]  # one a context, on the host: a seed means the same on any device


class State:
    """Made by `WorldModel.start`."""

    _past: Sampler.Past

    def __init__(self, model: WorldModel, context: Tensor, draws: Draws, horizon: int, has_goal: bool) -> None:
        self._model, self._draws, self._horizon, self._has_goal = model, draws, horizon, has_goal
        self._codec, self._sampler = model._engines()
        self._shape = (len(context), draws.samples)
        self._anchor(context)

    @torch.no_grad()
    def step(self, action: Any = None, decode: bool = True) -> Step:
        """Predict the frame that `action` leads to. It is [B, S, A], or [B, A] for all samples alike."""
        model, draws, (B, S) = self._model, self._draws, self._shape
        action = model._actions(action)
        if action is not None:
            if action.shape[:-1] not in ((B,), (B, S)):
                wanted = f"{[B, S, model.action_size]} or {[B, model.action_size]}"
                raise InputError(f"action has shape {list(action.shape)}, but this state takes {wanted}")
            action = action.reshape(B, -1, model.action_size)
        if (action := model._action_inputs(action, B, S)) is not None:
            action = action.flatten(0, 1)
        if len(self._codes) == self._horizon:
            self._anchor(self._latest_frames())

        size = (S, self._sampler.layout.frame_tokens)
        noise = np.concatenate([stream.random(size, np.float32) for stream in draws.streams])
        uniform = torch.from_numpy(noise).T.contiguous().to(model.device)
        codes, rewards, self._past = self._sampler.next_frame(
            self._past, action, uniform, draws.temperature, draws.top_k
        )
        self._codes.append(codes)
        if (rewards := rewards if model.dataset.rewards else None) is not None:
            rewards = rewards.float().view(B, S)
            rewards = symexp(rewards) if model.metadata.reward_transform == "symlog" else rewards
        return Step(self._decode(codes).unflatten(0, (B, S)) if decode else None, codes.view(B, S, -1).clone(), rewards)

    def _anchor(self, context: Tensor) -> None:
        """Begin a token sequence from `context`: [B, C, 3, H, W], or [B·S, ...] once the samples have parted."""
        self._context = context
        self._context_codes, _ = self._codec.encode_context(context)
        self._memory: Memory | None = None  # the decoder's view of the context, made when pixels are first wanted
        self._codes: list[Tensor] = []  # [B·S, N] for each frame since the context
        samples = self._shape[0] * self._shape[1] // len(context)
        self._past = self._sampler.start(self._context_codes, samples, self._horizon)

    def _decode(self, codes: Tensor) -> Tensor:
        """[B·S, N] to [B·S, 3, H, W]."""
        if self._memory is None:
            _, self._memory = self._codec.decode_context(self._context_codes)
        return self._codec.decode_future(codes.unflatten(0, (len(self._context), -1)), self._memory).flatten(0, 1)

    def _latest_frames(self) -> Tensor:
        """The next context. Codes mean something only beside their own context, so the cache can't just slide."""
        old = self._context.repeat_interleave(len(self._codes[0]) // len(self._context), 0)
        kept = int(self._has_goal)
        wanted = old.shape[1] - kept
        new = torch.stack([self._decode(codes) for codes in self._codes[-wanted:]], 1)
        return torch.cat([old[:, :kept], torch.cat([old[:, kept:], new], 1)[:, -wanted:]], 1)
