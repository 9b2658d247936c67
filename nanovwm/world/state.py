"""`State`: a batch of rollouts in progress. Every predicted frame in this project comes from `State.step`.

A state holds the encoded context frames and the transformer's KV cache. `step` samples the next frame's codes (indices
into the tokenizer's codebook), adds them to the KV cache, and decodes them to pixels. `observe` adds a real frame
instead, `fork` branches without copying the KV cache, and `reset` starts part of the batch again.

A rollout can run for any length in constant memory. Every `horizon` frames, the state encodes its latest frames as a
new context and prefills a new KV cache. Dropping the oldest tokens would not work: a frame's codes are relative to its
context frames, and the model was never trained on positions past the horizon.

Tensors and lists here are replaced, never changed in place, so a fork can share all that its parent held. The one
exception is the unused end of the KV cache, which no fork reads.

Shapes: B contexts, S samples of each, R = B·S rows (a context's samples are adjacent), C context frames,
N codes per frame, A action size.
"""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arguments import as_tensor, checked_count
from ..messages import InputError
from ..models.dynamics import Sampler
from .context import EncodedContext, repeat_rows
from .inputs import MAX_ROWS
from .units import checked_rows, symexp

if TYPE_CHECKING:
    from .model import WorldModel


class Step(NamedTuple):
    frames: Tensor | None  # [B, S, 3, H, W] in 0..1, or None if not decoded
    codes: Tensor  # [B, S, N] indices into the dynamics codebook
    rewards: Tensor | None  # [B, S], or None if the model predicts none


class Sampling(NamedTuple):
    samples: int  # S
    temperature: float
    top_k: int | None
    streams: list[np.random.Generator]  # one RNG per context


class State:
    """Made by `WorldModel.start`. If `has_goal`, the first frame of `context` [B, C, 3, H, W] is a goal image."""

    _context: EncodedContext
    _past: Sampler.Past  # the KV cache, with its length and its pending tokens

    def __init__(self, model: WorldModel, context: Tensor, draws: Sampling, horizon: int, has_goal: bool) -> None:
        self.model = model
        self._inputs = model.inputs
        self._codec, self._sampler = model.generators()
        self._sampling = draws
        self._horizon = horizon  # the frames that the KV cache has room for
        self._goal_frames = 1 if has_goal else 0
        self._ages = np.zeros(len(context), int)  # [B] frames since each context; they differ after a partial reset
        # The last few steps, kept for the next context: frames [R, 3, H, W], or codes [R, N] if they weren't decoded.
        self._recent: list[Tensor] = []
        self._prefill(context.clone())

    @property
    def shape(self) -> tuple[int, int]:
        """(B, S)."""
        return len(self._ages), self._sampling.samples

    @torch.no_grad()
    def step(self, action: Any = None, decode: bool = True) -> Step:
        """Predict the frame that `action` leads to. `action` is [B, S, A], or [B, A] for all samples alike."""
        action = self._action_rows(action)
        self._renew_context(due=self._ages == self._horizon)

        # The sampler takes its randomness as uniform noise, so a context's samples depend only on its own RNG.
        sampling = self._sampling
        size = (sampling.samples, self._sampler.draws_a_frame)
        noise = np.concatenate([rng.random(size, np.float32) for rng in sampling.streams])  # [R, draws]
        uniform = torch.from_numpy(noise).T.contiguous().to(self._inputs.device)  # [draws, R]
        codes, rewards, self._past = self._sampler.next_frame(
            self._past, action, uniform, sampling.temperature, sampling.top_k
        )
        frames = self._context.decode(codes) if decode else None
        return self._finish_step(frames, codes, rewards)

    @torch.no_grad()
    def observe(self, frame: Any, action: Any = None) -> Step:
        """Advance to the real `frame` that `action` led to: [B, S, 3, H, W], or [B, 3, H, W] for all samples alike."""
        B, S = self.shape
        action = self._action_rows(action)
        frame = as_tensor(frame, "frame")
        leading = (B, S) if frame.ndim == 5 else (B,)
        frames = self._inputs.pixels(frame, "frame", *leading).flatten(0, -4)  # [R or B, 3, H, W]
        frames = repeat_rows(frames, B * S).clone()

        self._renew_context(due=self._ages == self._horizon)
        codes = self._context.encode(frames)
        rewards, self._past = self._sampler.read_frame(self._past, action, codes)
        return self._finish_step(frames, codes, rewards)

    @torch.no_grad()
    def reset(self, rows: Any, context: Any, goal: Any = None) -> None:
        """Start some of the B contexts again, with all their samples. The others go on as if nothing had happened.

        `rows` are their indices, or a mask [B]. `context` has one for each. Without `goal` they keep their goals.
        """
        B, S = self.shape
        chosen = checked_rows(rows, B)
        if goal is not None and not self._goal_frames:
            raise InputError("goal is given, but this state was started without one")
        if len(chosen) == 0:
            return
        context = self._inputs.pixels(context, "context", len(chosen), self.model.context_frames - self._goal_frames)
        if self._goal_frames:
            if goal is None:
                goal = repeat_rows(self._context.frames[:, 0], B * S)[chosen * S]
            else:
                goal = self._inputs.pixels(goal, "goal", len(chosen))
            context = torch.cat([goal[:, None], context], dim=1)
        self._restart(chosen, context)

    @torch.no_grad()
    def fork(self, branches: int, frames: int | None = None) -> State:
        """Return a state with `branches` adjacent samples for each of this one's, and leave this one as it is.

        The branches attend to this state's KV cache without copying it, and have RNGs of their own.
        `frames` is how far they will go, if that is known. They then take only that much memory. If they would cross
        the horizon, the context is renewed now, once for all branches, and not later for each.
        """
        B, S = self.shape
        branches = checked_count(branches, "branches", MAX_ROWS // (B * S))
        horizon = self.model.horizon
        ahead = 1
        if frames is not None:
            ahead = min(checked_count(frames, "frames", 1 << 30), horizon)

        child = copy.copy(self)
        child._renew_context(due=self._ages + ahead > horizon)
        child._horizon = horizon if frames is None else int(child._ages.max()) + ahead
        child._sampling = self._sampling._replace(samples=S * branches, streams=[self.spawn_rng(b) for b in range(B)])
        child._past = self._sampler.fork(child._past, branches, child._horizon)
        return child

    def spawn_rng(self, context: int) -> np.random.Generator:
        """Return a new RNG derived from that context's seed. What this state samples is not affected."""
        return self._sampling.streams[context].spawn(1)[0]

    def _action_rows(self, action: Any) -> Tensor | None:
        """Check a caller's action, and return it normalised, with one row for each of the R rows."""
        B, S = self.shape
        action = self._inputs.actions(action)
        if action is not None:
            A = self._inputs.action_size
            if action.shape[:-1] not in ((B,), (B, S)):
                raise InputError(f"action has shape {list(action.shape)}, but this state takes {[B, S, A]} or {[B, A]}")
            action = action.reshape(B, -1, A)  # [B, S or 1, A]
        normalised = self._inputs.normalised(action, B, S)
        return None if normalised is None else normalised.flatten(0, 1)

    def _finish_step(self, frames: Tensor | None, codes: Tensor, rewards: Tensor | None) -> Step:
        """Remember the new frame, and return it in the caller's shapes and units."""
        keep = self.model.context_frames - self._goal_frames
        latest = codes if frames is None else frames
        self._recent = [*self._recent, latest][-keep:]
        self._ages = self._ages + 1

        # The caller gets copies, since it may write to them.
        codes = codes.unflatten(0, self.shape).clone()
        if frames is not None:
            frames = frames.unflatten(0, self.shape).clone()
        if rewards is None or not self.model.predicts_rewards:
            return Step(frames, codes, None)
        rewards = rewards.float().view(self.shape)
        if self.model.metadata.reward_transform == "symlog":
            rewards = symexp(rewards)
        return Step(frames, codes, rewards)

    def _prefill(self, frames: Tensor) -> None:
        """Encode context `frames` [B or R, C, 3, H, W], and begin every row's KV cache with their codes."""
        B, S = self.shape
        self._context = EncodedContext(self._codec, frames)
        rows_per_context = B * S // len(frames)
        self._past = self._sampler.start(self._context.codes, rows_per_context, self._horizon)

    def _restart(self, chosen: np.ndarray, frames: Tensor) -> None:
        """Give the `chosen` contexts new `frames`: one context [C, 3, H, W] for each, or for each of their samples."""
        B, S = self.shape
        self._ages = np.where(np.isin(np.arange(B), chosen), 0, self._ages)
        if np.array_equal(chosen, np.arange(B)):
            self._prefill(frames.clone())
            return
        rows = (chosen[:, None] * S + np.arange(S)).ravel()  # all samples of the chosen contexts
        rows = torch.from_numpy(rows).to(frames.device)
        self._context = self._context.with_rows(B * S, rows, frames)
        self._past = self._sampler.restart(self._past, rows, self._context.codes[rows], self._horizon)

    def _renew_context(self, due: np.ndarray) -> None:
        """Restart the contexts marked in `due` [B] from their latest frames. A goal stays in its place."""
        if not due.any():
            return
        B, S = self.shape
        recent = []
        for latest in self._recent:
            latest = repeat_rows(latest, B * S)  # it may date from before a fork
            is_codes = latest.ndim == 2
            recent.append(self._context.decode(latest) if is_codes else latest)
        new = torch.stack(recent, dim=1).unflatten(0, (B, S))  # [B, S, at most C, 3, H, W]
        old = repeat_rows(self._context.frames, B * S).unflatten(0, (B, S))  # [B, S, C, 3, H, W]
        goals = old[:, :, : self._goal_frames]  # empty without a goal
        old = old[:, :, self._goal_frames :]

        contexts = []
        for b in np.flatnonzero(due):
            # A context that was reset lately has too few frames of its own, so its old context fills the gap.
            own = min(self._ages[b], len(recent))
            history = torch.cat([old[b], new[b, :, len(recent) - own :]], dim=1)
            contexts.append(torch.cat([goals[b], history[:, -old.shape[2] :]], dim=1))  # [S, C, 3, H, W]
        self._restart(np.flatnonzero(due), torch.cat(contexts))
