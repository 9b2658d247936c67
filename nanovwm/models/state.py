"""`State`: a batch of rollouts in progress. Every predicted frame in this project comes from `State.step`.

A rollout starts from a few real frames, its context. `step` has the transformer sample the next frame's codes, and the
tokenizer decode them to pixels. `observe` adds a real frame instead, `fork` branches without copying the KV cache, and
`reset` starts part of the batch again. Arguments and results are in the data's own units.

A state has two parts that change. `past` (dynamics.py) is the transformer's KV cache, and holds at most the horizon's
frames. `window` (windows.py) has the context and the latest frames, from which to begin a new cache when that is full.
Both are replaced at each step, so forks can share them. Only the KV cache's empty end is written in place, and `fork`
gives each branch an end of its own.

Shapes: B contexts, S samples of each, R = B·S rows (a context's samples are adjacent), C context frames, N codes per
frame, A action size, [3, H, W] a frame.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from .context import repeat_rows
from .spaces import symexp
from .windows import Window

if TYPE_CHECKING:
    from .simulator import Simulator


@dataclass
class Step:
    """One new frame of each rollout. It unpacks to frames, codes and rewards. What a model can't predict is None."""

    frames: Tensor | None  # [B, S, 3, H, W] in 0..1, or None if not decoded
    codes: Tensor  # [B, S, N] indices into the codebook for future frames, and then any keypoints' codes
    rewards: Tensor | None  # [B, S]
    terminated: Tensor | None = None  # [B, S] the probability that this step ended the task
    states: Tensor | None = None  # [B, S, state_size] the robot's state at the new frame
    hidden: Tensor | None = None  # [B, S, width] the transformer's state after the new frame, which the heads read

    def __getitem__(self, index: int | slice) -> Any:
        return (self.frames, self.codes, self.rewards)[index]

    def __len__(self) -> int:
        return 3

    @classmethod
    def stack(cls, steps: Sequence[Step]) -> Self:
        """Return F `steps` as one, in which every field is [B, S, F, ...]."""
        stacked: dict[str, Any] = {}
        for field in fields(cls):
            values = [getattr(step, field.name) for step in steps]
            stacked[field.name] = None if values[0] is None else torch.stack(values, dim=2)
        return cls(**stacked)


Rollout = Step  # what `Step.stack` returns


class State:
    """Made by `Simulator.start`. `rngs` has an RNG for each context, and `states` the robot's state in each, if any."""

    def __init__(
        self,
        model: Simulator,
        window: Window,
        states: Tensor | None,
        temperature: float,
        top_k: int | None,
        rngs: list[np.random.Generator],
    ) -> None:
        self.model = model
        self.window = window
        _, sampler = model.networks()
        self.past = window.prefill(sampler)
        self.robot_states = None if states is None else states.repeat_interleave(window.samples, dim=0)
        self.temperature = temperature
        self.top_k = top_k
        self.rngs = rngs
        self.steps = 0

    @property
    def shape(self) -> tuple[int, int]:
        """(B, S)."""
        return len(self.rngs), self.window.samples

    @torch.no_grad()
    def step(self, action: Any = None, decode: bool = True) -> Step:
        """Predict the frame that `action` leads to. `action` is [B, S, A], or [B, A] for all samples alike."""
        tokenizer, sampler = self.model.networks()
        inputs = self._inputs(action)
        self._make_room()

        # The sampler takes its randomness as uniform noise, so a context's samples depend only on its own RNG.
        size = (self.window.samples, sampler.noise_size)
        noise = np.concatenate([rng.random(size, np.float32) for rng in self.rngs])  # [R, noise_size]
        uniform = torch.from_numpy(noise).T.contiguous().to(inputs.device)
        codes, _, self.past = sampler.next_frame(self.past, inputs, uniform, self.temperature, self.top_k)

        frames = self.window.context.decode(tokenizer, codes) if decode else None
        self.window = self.window.advanced(codes, inputs, frames, is_real=False)
        return self._finish(frames, codes, real_states=None)

    @torch.no_grad()
    def observe(self, frame: Any, action: Any = None, states: Any = None) -> Step:
        """Advance to the real `frame` that `action` led to: [B, S, 3, H, W], or [B, 3, H, W] for all samples alike.

        `states` are the robot's at that frame, for a model that reads them: [B, S, ...] or [B, ...], as `frame` is.
        """
        tokenizer, sampler = self.model.networks()
        inputs = self._inputs(action)
        frames = repeat_rows(self.model.pixels(frame).flatten(0, -4), self.window.rows).clone()  # [R, 3, H, W]
        self._make_room()

        codes = self.window.context.encode(tokenizer, frames)
        self.past = sampler.read_frames(self.past, inputs[:, None], codes[:, None])
        self.window = self.window.advanced(codes, inputs, frames, is_real=True)
        return self._finish(frames, codes, real_states=states)

    @torch.no_grad()
    def fork(self, branches: int, frames: int | None = None, *, seed: int | Sequence[int] | None = None) -> Self:
        """Return a state with `branches` adjacent samples for each of this one's, and leave this one as it is.

        The branches attend to this state's KV cache without copying it. `frames` is how far they will go, if that is
        known. They then take only that much memory, and if they would cross the horizon, the next window begins now,
        once for all. So they may see less history than this state would. They have RNGs of their own, from `seed` if
        it is given (as in `Simulator.start`), and else derived from this state's, so every fork samples differently.
        """
        _, sampler = self.model.networks()
        horizon = self.window.horizon
        child = self.with_room(frames or 1)
        capacity = horizon if frames is None else min(int(child.window.ages.max()) + frames, horizon)
        child.window = replace(child.window, samples=self.window.samples * branches, capacity=capacity)
        child.past = sampler.fork(child.past, branches, child.window.room)
        if self.robot_states is not None:
            child.robot_states = self.robot_states.repeat_interleave(branches, dim=0)
        child.rngs = [rng.spawn(1)[0] for rng in self.rngs] if seed is None else row_rngs(seed, len(self.rngs))
        return child

    @torch.no_grad()
    def with_room(self, frames: int) -> Self:
        """Return a view of this state that has begun its next window, if `frames` more would cross the horizon.

        It may share this state's empty slots, so only `fork` it. Never step it.
        """
        child = copy.copy(self)
        child._next_windows(min(frames, self.window.horizon))
        return child

    @torch.no_grad()
    def reset(self, rows: Any, context: Any, goal: Any = None, states: Any = None) -> None:
        """Start some of the B contexts again, with all their samples. The others go on as if nothing had happened.

        `rows` are indices below B (not R), or a mask [B]. `context` [len(rows), C, 3, H, W] has their new frames. In a
        state with goals it has C - 1 frames, and without `goal` they keep their old goals. `states` are as in `start`.
        """
        tokenizer, sampler = self.model.networks()
        B, S = self.shape
        chosen = torch.arange(B)[rows].numpy()
        if len(chosen) == 0:
            return
        frames = self.model.pixels(context)
        if self.window.goal_frames:
            if goal is None:
                goal = repeat_rows(self.window.context.frames[:, 0], B * S)[chosen * S]
            frames = torch.cat([self.model.pixels(goal)[:, None], frames], dim=1)
        assert frames.shape[1] == self.window.context_frames, "reset takes a context, and no further frames"
        self.window = self.window.restarted(tokenizer, chosen, frames)
        self.past = self.window.splice(sampler, self.past, chosen)
        if self.robot_states is not None:
            latest = self.model.floats(states)[:, -1].repeat_interleave(S, dim=0)
            self.robot_states = self.robot_states.index_copy(0, self.window.rows_of(chosen), latest)

    @torch.no_grad()
    def encode(self, frame: Any) -> Tensor:
        """Return the codes [B, S, N] that `frame` [B, 3, H, W] would have in this state, without advancing it."""
        tokenizer, _ = self.model.networks()
        frames = repeat_rows(self.model.pixels(frame), self.window.rows)
        return self.window.context.encode(tokenizer, frames).unflatten(0, self.shape)

    @torch.no_grad()
    def act(self, temperature: float = 0.0) -> Tensor:
        """Return the action [B, S, A] of the model's policy. A `temperature` of 1 samples as in training."""
        agent = self.model.agent
        assert agent is not None, "this model has no policy"
        return agent.action(agent.choose(self, self.features(), temperature), self.model.dataset.stride)

    @torch.no_grad()
    def value(self) -> Tensor:
        """Return the discounted return [B, S] that the model's policy expects from here on."""
        assert self.model.agent is not None, "this model has no policy"
        return self.model.agent.value(self.features())

    def features(self) -> Tensor:
        """Return what a policy reads [B, S, ...] of a one-pass model's latest frames; see agent.py."""
        return self.model.policy_inputs(self.past.last_frame, self.robot_states).unflatten(0, self.shape)

    def _inputs(self, action: Any) -> Tensor:
        """Return the action layer's inputs [R, ...] for a caller's `action`, taken in the robot's present state."""
        B, S = self.shape
        actions = None
        if action is not None:
            actions = self.model.floats(action)
            by_sample = actions if actions.ndim == 3 else actions[:, None]
            actions = by_sample.expand(B, S, -1).flatten(0, 1)
        return self.model.action_inputs((B * S,), actions, self.robot_states)

    def _make_room(self) -> None:
        """Make sure that one more frame fits in the KV cache of every row."""
        self._next_windows(1)
        if self.window.ages.max() == self.window.capacity:  # it goes further than it was made for
            _, sampler = self.model.networks()
            self.window = replace(self.window, capacity=self.window.horizon)
            self.past = sampler.fork(self.past, 1, self.window.room)

    def _next_windows(self, frames: int) -> None:
        """Begin the next window of each context in which `frames` more would cross the horizon."""
        renewing, sliding = self.window.due(frames)
        if len(renewing):
            tokenizer, sampler = self.model.networks()
            self.window = self.window.renewed(tokenizer, renewing, frames)
            self.past = self.window.splice(sampler, self.past, renewing)
        if len(sliding):
            _, sampler = self.model.networks()
            self.window = self.window.slid(sliding, frames)
            self.past = self.window.splice(sampler, self.past, sliding)

    def _finish(self, frames: Tensor | None, codes: Tensor, real_states: Any) -> Step:
        """Update the robot's state, and return the new frame and what the heads read at it, in the data's units."""
        readout = self.past.readout
        assert readout is not None
        self.steps += 1
        if real_states is not None:
            self.robot_states = repeat_rows(self.model.floats(real_states).flatten(0, -2), self.window.rows).clone()
        elif self.robot_states is not None and readout.state_changes is not None:
            self.robot_states = self.model.states.changed(self.robot_states, readout.state_changes)

        rewards = terminated = None
        if readout.rewards is not None and self.model.predicts_rewards:
            rewards = readout.rewards.float()
            if self.model.metadata.reward_transform == "symlog":
                rewards = symexp(rewards)
        if readout.termination_logits is not None and self.model.predicts_termination:
            terminated = readout.termination_logits.float().sigmoid()

        def for_caller(x: Tensor | None) -> Any:
            """From [R, ...] to [B, S, ...]. It is a copy, since the caller may write to it."""
            return None if x is None else x.unflatten(0, self.shape).clone()

        return Step(
            frames=for_caller(frames),
            codes=for_caller(codes),
            rewards=for_caller(rewards),
            terminated=for_caller(terminated),
            states=for_caller(self.robot_states),
            hidden=for_caller(readout.hidden.float()),
        )


def row_rngs(seed: Any, rows: int) -> list[np.random.Generator]:
    """Return an RNG for each of `rows` batch elements. They run on the CPU, so a seed means the same on any device.

    `seed` is one integer for the whole batch, or a sequence with one per element. An element that has its own seed
    gets the RNG that it would get alone in a batch of one, wherever it stands in this batch.
    """
    if np.ndim(seed):
        return [np.random.default_rng([0, int(own_seed)]) for own_seed in seed]
    return [np.random.default_rng([row, int(seed)]) for row in range(rows)]
