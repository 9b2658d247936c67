"""A world in progress. `State.step` is the one way that frames are generated.

A code means something only beside its own context, and positions past the horizon were never trained, so the cache
can't just slide. A row that reaches the horizon is anchored again: its latest frames become its context.

Nothing here is changed in place but the free end of the cache, so a fork can keep pointing at its parent's past.

Shapes: B contexts, S samples of each, R = B·S rows, C context frames, N codes a frame, A action size.
"""

from __future__ import annotations

import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arguments import as_tensor, checked_count
from ..messages import InputError
from ..models.compressive_vq import Memory
from ..models.dynamics import Sampler
from .codec import Codec
from .units import checked_rows, symexp

if TYPE_CHECKING:
    from .model import WorldModel

MAX_ROWS = 65_536


class Step(NamedTuple):
    frames: Tensor | None  # [B, S, 3, H, W] in 0..1, or None if not decoded
    codes: Tensor  # [B, S, N] indices into the dynamics codebook
    rewards: Tensor | None  # [B, S]


class Draws(NamedTuple):
    """How codes are drawn."""

    samples: int
    temperature: float
    top_k: int | None
    streams: list[np.random.Generator]  # one a context


class Anchor:
    """Context frames [G, C, 3, H, W], each of which serves R / G adjacent rows, and the tokenizer's views of them."""

    def __init__(self, codec: Codec, frames: Tensor, codes: Tensor | None = None) -> None:
        self.codec, self.frames = codec, frames
        self.codes = codec.encode_context(frames)[0] if codes is None else codes

    @cached_property
    def for_decoding(self) -> Memory:
        return self.codec.decode_context(self.codes)[1]

    @cached_property
    def for_encoding(self) -> Memory:
        return self.codec.encode_context(self.frames)[1]

    def decode(self, codes: Tensor) -> Tensor:
        """[R, N] to [R, 3, H, W]."""
        return self.codec.decode_future(codes.unflatten(0, (len(self.frames), -1)), self.for_decoding).flatten(0, 1)

    def encode(self, frames: Tensor) -> Tensor:
        return self.codec.encode_future(frames.unflatten(0, (len(self.frames), -1)), self.for_encoding).flatten(0, 1)


def spread(x: Tensor, rows: int) -> Tensor:
    """Give each of `rows` rows its own copy of what it shares with its neighbours."""
    return x if len(x) == rows else x.repeat_interleave(rows // len(x), 0)


class State:
    """Made by `WorldModel.start`."""

    _past: Sampler.Past

    def __init__(self, model: WorldModel, context: Tensor, draws: Draws, horizon: int, has_goal: bool) -> None:
        self._model, self._draws, self._horizon, self._has_goal = model, draws, horizon, has_goal
        self._codec, self._sampler = model._engines()
        self._ages = np.zeros(len(context), int)  # frames since each context
        # The last few frames [R, 3, H, W], for the next context; or their codes [R, N], if nobody has asked for pixels.
        self._recent: list[Tensor] = []
        self._start(context.clone())

    @property
    def shape(self) -> tuple[int, int]:
        """(B, S)."""
        return len(self._ages), self._draws.samples

    @torch.no_grad()
    def step(self, action: Any = None, decode: bool = True) -> Step:
        """Predict the frame that `action` leads to. It is [B, S, A], or [B, A] for all samples alike."""
        inputs, draws = self._inputs(action), self._draws
        self._renew(self._ages == self._horizon)
        size = (draws.samples, self._sampler.draws_a_frame)
        noise = np.concatenate([stream.random(size, np.float32) for stream in draws.streams])
        uniform = torch.from_numpy(noise).T.contiguous().to(self._model.device)
        how = uniform, draws.temperature, draws.top_k
        codes, rewards, self._past = self._sampler.next_frame(self._past, inputs, *how)
        return self._record(self._anchor.decode(codes) if decode else None, codes, rewards)

    @torch.no_grad()
    def observe(self, frame: Any, action: Any = None) -> Step:
        """Advance to the real `frame` that `action` led to: [B, S, 3, H, W], or [B, 3, H, W] for all samples alike."""
        (B, S), inputs, frame = self.shape, self._inputs(action), as_tensor(frame, "frame")
        frames = self._model._pixels(frame, "frame", *((B, S) if frame.ndim == 5 else (B,)))
        frames = spread(frames.flatten(0, -4), B * S).clone()
        self._renew(self._ages == self._horizon)
        rewards, self._past = self._sampler.read_frame(self._past, inputs, codes := self._anchor.encode(frames))
        return self._record(frames, codes, rewards)

    @torch.no_grad()
    def reset(self, rows: Any, context: Any, goal: Any = None) -> None:
        """Start some of the B contexts again, with all their samples. The others go on as if nothing had happened.

        `rows` are their indices, or a mask [B]. `context` has one for each. Without `goal` they keep theirs.
        """
        rows, model = checked_rows(rows, self.shape[0]), self._model
        if goal is not None and not self._has_goal:
            raise InputError("goal is given, but this state was started without one")
        if len(rows):
            context = model._pixels(context, "context", len(rows), model.context_frames - self._has_goal)
            if self._has_goal:
                old = spread(self._anchor.frames[:, 0], int(np.prod(self.shape)))[rows * self.shape[1]]
                goals = old if goal is None else model._pixels(goal, "goal", len(rows))
                context = torch.cat([goals[:, None], context], 1)
            self._restart(rows, context)

    @torch.no_grad()
    def fork(self, branches: int, frames: int | None = None) -> State:
        """A state with `branches` adjacent samples for each of this one's. They share its past, and draw on their own.

        `frames` is how far they will go, if that is known. They then take only that much memory, and if the horizon
        is nearer, they get their new context now, once for all branches.
        """
        (B, S), child, horizon = self.shape, copy.copy(self), self._model.horizon
        branches = checked_count(branches, "branches", MAX_ROWS // (B * S))
        streams = [stream.spawn(1)[0] for stream in self._draws.streams]
        child._draws = self._draws._replace(streams=streams)
        ahead = 1 if frames is None else min(checked_count(frames, "frames", 1 << 30), horizon)
        child._renew(self._ages + ahead > horizon)
        child._horizon = horizon if frames is None else int(child._ages.max()) + ahead
        child._draws = child._draws._replace(samples=S * branches)
        child._past = self._sampler.fork(child._past, branches, child._horizon)
        return child

    def _inputs(self, action: Any) -> Tensor | None:
        model, (B, S) = self._model, self.shape
        if (action := model._actions(action)) is not None:
            if action.shape[:-1] not in ((B,), (B, S)):
                wanted = f"{[B, S, model.action_size]} or {[B, model.action_size]}"
                raise InputError(f"action has shape {list(action.shape)}, but this state takes {wanted}")
            action = action.reshape(B, -1, model.action_size)
        inputs = model._action_inputs(action, B, S)
        return None if inputs is None else inputs.flatten(0, 1)

    def _record(self, frames: Tensor | None, codes: Tensor, rewards: Tensor | None) -> Step:
        model = self._model
        self._recent = [*self._recent, codes if frames is None else frames][self._has_goal - model.context_frames :]
        self._ages = self._ages + 1
        if rewards is not None and model.metadata.reward_transform == "symlog":
            rewards = symexp(rewards.float())
        return Step(  # copies, as the caller may write to them
            None if frames is None else frames.unflatten(0, self.shape).clone(),
            codes.unflatten(0, self.shape).clone(),
            rewards.float().view(self.shape) if rewards is not None and model.predicts_rewards else None,
        )

    def _start(self, context: Tensor) -> None:
        """Begin every row's token sequence, from `context` [G, C, 3, H, W]."""
        self._anchor = Anchor(self._codec, context)
        self._past = self._sampler.start(self._anchor.codes, int(np.prod(self.shape)) // len(context), self._horizon)

    def _restart(self, contexts: np.ndarray, frames: Tensor) -> None:
        """Begin those of some `contexts`. `frames` has a context for each, or for each of their samples."""
        (B, S), anchor = self.shape, self._anchor
        self._ages = np.where(np.isin(np.arange(B), contexts), 0, self._ages)
        if np.array_equal(contexts, np.arange(B)):
            return self._start(frames.clone())
        rows = torch.from_numpy((contexts[:, None] * S + np.arange(S)).ravel()).to(frames.device)
        codes = spread(self._codec.encode_context(frames)[0], len(rows))
        all_frames = spread(anchor.frames, B * S).index_copy(0, rows, spread(frames, len(rows)))
        self._anchor = Anchor(self._codec, all_frames, spread(anchor.codes, B * S).index_copy(0, rows, codes))
        self._past = self._sampler.restart(self._past, rows, codes, self._horizon)

    def _renew(self, due: np.ndarray) -> None:
        """Make the latest frames the context of the contexts marked in `due` [B]. A goal stays."""
        if not due.any():
            return
        (B, S), kept = self.shape, int(self._has_goal)
        recent = [spread(x, B * S) for x in self._recent]
        new = torch.stack([self._anchor.decode(x) if x.ndim == 2 else x for x in recent], 1).unflatten(0, (B, S))
        old = spread(self._anchor.frames, B * S).unflatten(0, (B, S))
        contexts = []
        for b in np.flatnonzero(due):
            history = torch.cat([old[b, :, kept:], new[b, :, max(len(recent) - self._ages[b], 0) :]], 1)
            contexts.append(torch.cat([old[b, :, :kept], history[:, kept - old.shape[2] :]], 1))
        self._restart(np.flatnonzero(due), torch.cat(contexts))
