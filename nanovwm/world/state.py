"""`State`: a batch of rollouts in progress. Every predicted frame in this project comes from `State.step`.

A rollout starts from a few real frames, its context. `step` has the transformer sample the next frame's codes (indices
into the tokenizer's codebook), and has the tokenizer decode them to pixels. `observe` adds a real frame instead, `fork`
branches without copying the KV cache, and `reset` starts part of the batch again.

A rollout can run for any length in constant memory. The KV cache holds at most `horizon` frames, the number that the
model was trained on. `Sequences` (sequence.py) owns it, and starts a new one from the latest frames when it is full.

Shapes: B contexts, S samples of each, R = B·S rows (a context's samples are adjacent), C context frames,
N codes per frame, A action size, D the size of the robot's own state.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..arguments import as_tensor, checked_count, seeded_rngs
from ..messages import InputError
from .context import repeat_rows
from .inputs import MAX_ROWS
from .robot_states import changed
from .sequence import Sequences
from .units import checked_rows, symexp

if TYPE_CHECKING:
    from .model import WorldModel

ENDING_THRESHOLD = 0.5  # planners and environments end an episode where `Step.terminated` is above this


class StepTuple(NamedTuple):
    frames: Tensor | None  # [B, S, 3, H, W] in 0..1, or None if not decoded
    codes: Tensor  # [B, S, N] indices into the tokenizer's codebook for future frames
    rewards: Tensor | None  # [B, S], or None if the model predicts none


class Step(StepTuple):
    """Unpacks to frames, codes and rewards. Anything else is an attribute, so that it always unpacks to three."""

    terminated: Tensor | None = None  # [B, S] the probability that this step ended the task, if the model predicts it
    states: Tensor | None = None  # [B, S, D] the robot's state at the new frame, if the model predicts it


class Sampling(NamedTuple):
    samples: int  # S
    temperature: float
    top_k: int | None
    streams: list[np.random.Generator]  # one RNG per context


class State:
    """Made by `WorldModel.start`. If `has_goal`, the first frame of `context` [B, C, 3, H, W] is a goal image.

    `draws` says how to sample. The argument `horizon` is only the KV cache's first capacity, in frames: a short rollout
    asks for less than `model.horizon`. `states` [B, C, D] are the robot's at the context frames, less any goal.
    """

    _robot_states: Tensor | None = None  # [R, D] at the latest frame, in the data's units

    def __init__(
        self,
        model: WorldModel,
        context: Tensor,
        draws: Sampling,
        horizon: int,
        has_goal: bool,
        states: Tensor | None = None,
    ) -> None:
        self.model = model
        self._inputs = model.inputs
        self._sampling = draws
        self._steps = 0
        if states is not None:
            self._robot_states = states[:, -1].repeat_interleave(draws.samples, dim=0)
        self._sequences = Sequences(
            model.codec_and_sampler(),
            context,
            draws.samples,
            horizon=model.horizon,
            capacity=horizon,
            overlap=model.metadata.overlap,  # the frames that a sliding model carries into a new KV cache
            goal_frames=1 if has_goal else 0,
        )

    @property
    def shape(self) -> tuple[int, int]:
        """(B, S)."""
        return len(self._sampling.streams), self._sampling.samples

    @torch.no_grad()
    def step(self, action: Any = None, decode: bool = True) -> Step:
        """Predict the frame that `action` leads to. `action` is [B, S, A], or [B, A] for all samples alike."""
        action = self._action_rows(action)
        sequences = self._current_sequences()
        sequences.make_room()

        # The sampler takes its randomness as uniform noise, so a context's samples depend only on its own RNG.
        sampling = self._sampling
        size = (sampling.samples, sequences.sampler.draws_a_frame)  # N numbers per row, or more for MaskGIT
        noise = np.concatenate([rng.random(size, np.float32) for rng in sampling.streams])  # [R, draws]
        uniform = torch.from_numpy(noise).T.contiguous().to(self._inputs.device)  # [draws, R]
        # `past` is the decode state: the KV cache, and the heads' other outputs for the latest frame.
        codes, rewards, sequences.past = sequences.sampler.next_frame(
            sequences.past, action, uniform, sampling.temperature, sampling.top_k
        )

        # Codes are relative to their context frames, so it is the encoded context that decodes them.
        frames = sequences.context.decode(codes) if decode else None
        sequences.record(codes, action, frames, is_real=False)
        if self._robot_states is not None:
            changes = sequences.sampler.state_changes(sequences.past, action)
            self._robot_states = changed(self._robot_states, changes, self._inputs.dataset)
        return self._finish_step(frames, codes, rewards)

    @torch.no_grad()
    def observe(self, frame: Any, action: Any = None, states: Any = None) -> Step:
        """Advance to the real `frame` that `action` led to: [B, S, 3, H, W], or [B, 3, H, W] for all samples alike.

        `states` are the robot's at that frame, for a model that reads them: [B, S, D] or [B, D], as `frame` is.
        """
        B, S = self.shape
        action = self._action_rows(action)
        frame = as_tensor(frame, "frame")
        leading = (B, S) if frame.ndim == 5 else (B,)
        frames = self._inputs.pixels(frame, "frame", *leading).flatten(0, -4)  # [R or B, 3, H, W]
        frames = repeat_rows(frames, B * S).clone()
        states = self._inputs.states(states, "states", *leading)

        sequences = self._current_sequences()
        sequences.make_room()
        codes = sequences.context.encode(frames)
        rewards, sequences.past = sequences.sampler.read_frame(sequences.past, action, codes)
        sequences.record(codes, action, frames, is_real=True)
        if states is not None:
            self._robot_states = repeat_rows(states.flatten(0, -2), B * S).clone()
        return self._finish_step(frames, codes, rewards)

    @torch.no_grad()
    def reset(self, rows: Any, context: Any, goal: Any = None, states: Any = None) -> None:
        """Start some of the B contexts again, with all their samples. The others go on as if nothing had happened.

        `rows` are indices below B (not R), or a mask [B]. `context` [len(rows), C, 3, H, W] has their new frames. In a
        state with goals it has C - 1 frames, and without `goal` they keep their old goals. `states` are as in `start`.
        """
        B, S = self.shape
        chosen = checked_rows(rows, B)
        goal_frames = self._sequences.goal_frames
        if goal is not None and not goal_frames:
            raise InputError("goal is given, but this state was started without one")
        if len(chosen) == 0:
            return
        context = self._inputs.pixels(context, "context", len(chosen), self.model.context_frames - goal_frames)
        states = self._inputs.states(states, "states", *context.shape[:2])
        if goal_frames:
            if goal is None:
                old_goals = self._sequences.context.frames[:, 0]  # each serves one or more adjacent rows
                goal = repeat_rows(old_goals, B * S)[chosen * S]  # that of each chosen context's first sample
            else:
                goal = self._inputs.pixels(goal, "goal", len(chosen))
            context = torch.cat([goal[:, None], context], dim=1)
        self._current_sequences().restart(chosen, context)
        if states is not None and self._robot_states is not None:
            by_context = self._robot_states.unflatten(0, (B, S)).clone()  # forks share the old one
            by_context[chosen] = states[:, -1:]
            self._robot_states = by_context.flatten(0, 1)

    @torch.no_grad()
    def fork(self, branches: int, frames: int | None = None, *, seed: int | Sequence[int] | None = None) -> State:
        """Return a state with `branches` adjacent samples for each of this one's, and leave this one as it is.

        The branches attend to this state's KV cache without copying it. `frames` is how far they will go, if that is
        known: they then take only that much memory. They have RNGs of their own, from `seed` if it is given (as in
        `WorldModel.start`), and else derived from this state's, so that every fork samples differently.
        """
        B, S = self.shape
        branches = checked_count(branches, "branches", MAX_ROWS // (B * S))
        if frames is not None:
            frames = checked_count(frames, "frames", 1 << 30)
        if seed is None:
            rngs = [rng.spawn(1)[0] for rng in self._sampling.streams]
        else:
            rngs = seeded_rngs(seed, B)

        child = copy.copy(self)
        child._sampling = self._sampling._replace(samples=S * branches, streams=rngs)
        child._sequences = self._current_sequences().fork(branches, frames)
        if self._robot_states is not None:
            child._robot_states = self._robot_states.repeat_interleave(branches, dim=0)
        return child

    @torch.no_grad()
    def with_room(self, frames: int) -> State:
        """Return a copy to fork from, which has begun its next window if `frames` more would cross the horizon."""
        child = copy.copy(self)
        child._sequences = self._current_sequences().with_room(frames)
        return child

    @torch.no_grad()
    def encode(self, frame: Any) -> Tensor:
        """Return the codes [B, S, N] that `frame` [B, 3, H, W] would have in this state, without advancing it."""
        B, S = self.shape
        frames = repeat_rows(self._inputs.pixels(frame, "frame", B), B * S)
        return self._current_sequences().context.encode(frames).unflatten(0, self.shape)

    def planning_rngs(self) -> list[np.random.Generator]:
        """Return an RNG for each context, from its seed and the number of steps so far. This state is not affected."""
        rngs = []
        for rng in self._sampling.streams:
            seeds = rng.bit_generator.seed_seq
            assert isinstance(seeds, np.random.SeedSequence)
            key = (*seeds.spawn_key, 1 << 31, self._steps)  # forks append small numbers, so 2³¹ collides with none
            rngs.append(np.random.default_rng(np.random.SeedSequence(seeds.entropy, spawn_key=key)))
        return rngs

    def _current_sequences(self) -> Sequences:
        """Return the sequences, set to run with the model's weights as they are now: it may be training meanwhile."""
        self._sequences.use(self.model.codec_and_sampler(thorough=False))  # a quick check, as it runs at every step
        return self._sequences

    def _action_rows(self, action: Any) -> Tensor | None:
        """Check a caller's action, and return it normalised for each of the R rows, with any robot state after it."""
        B, S = self.shape
        action = self._inputs.actions(action)
        if action is not None:
            A = self._inputs.action_size
            if action.shape[:-1] not in ((B,), (B, S)):
                raise InputError(f"action has shape {list(action.shape)}, but this state takes {[B, S, A]} or {[B, A]}")
            action = action.reshape(B, -1, A)  # [B, S or 1, A]
        normalised = self._inputs.normalised(action, B, S)
        if normalised is not None:
            normalised = normalised.flatten(0, 1)
        return self._inputs.with_states(normalised, self._robot_states)

    def _finish_step(self, frames: Tensor | None, codes: Tensor, rewards: Tensor | None) -> Step:
        """Return the new frame in the caller's shapes and units. The caller gets copies, since it may write to them."""
        self._steps += 1
        codes = codes.unflatten(0, self.shape).clone()
        if frames is not None:
            frames = frames.unflatten(0, self.shape).clone()

        real_rewards = None
        if rewards is not None and self.model.predicts_rewards:
            real_rewards = rewards.float().view(self.shape)
            if self.model.metadata.reward_transform == "symlog":  # training compressed them
                real_rewards = symexp(real_rewards)
        step = Step(frames, codes, real_rewards)

        logits = self._sequences.past.termination_logits
        if logits is not None and self.model.predicts_termination:
            step.terminated = logits.float().sigmoid().view(self.shape)
        if self._robot_states is not None:
            step.states = self._robot_states.unflatten(0, self.shape).clone()
        return step
