"""Load the dynamics task's batches: clips or their cached tokens, with normalised actions, rewards and endings.

Shapes: B clips, C context frames, F future frames (with a sliding model's given ones), N codes per future frame,
L tokens per clip, A inputs of the action layer, D state columns.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...models.maskgit import cosine_mask
from ...models.spaces import DatasetInfo, symlog
from ..data.clips import Clips, SlidingClips
from ..data.dataset import Mixture
from ..data.token_cache import TokenCache
from .mistakes import Mistakes


class Batch(NamedTuple):
    clips: Tensor  # token ids [B, L] if they are cached on disk, or else uint8 frames [B, C + F, H, W, 3]
    actions: Tensor  # [B, F, A + D]: the normalised action that leads to each future frame, and the state before it
    rewards: Tensor  # [B, F], compressed by symlog(r) = sign(r)·log(1 + |r|); NaN if the data set has no rewards
    masked: Tensor  # bool [B, F, N]: the codes that MaskGIT masks. It is empty, [B, F, 0], for an autoregressive model
    endings: Tensor | None = None  # [B, F]: 1 if the step ended the task, 0 if not, and NaN if that is unknown
    mistakes: Tensor | None = None  # [B, F, N, 2]: which input codes to corrupt, and how; see mistakes.py
    state_changes: Tensor | None = None  # [B, F, D]: the state head's targets, with NaN where there is none


@dataclass
class Examples:
    """Loads training batches on the CPU. It holds no model, because it is copied into the data loader's workers."""

    mixture: Mixture  # one data set, or several that are sampled by weight
    datasets: dict[str, DatasetInfo]  # by data set name: how its actions are normalised
    context: int  # C
    action_inputs: int  # A
    masked_codes: int = 0  # N for MaskGIT, and 0 for an autoregressive model
    caches: dict[str, TokenCache] = field(default_factory=dict)  # by data set name; empty if tokens aren't cached
    mistakes: Mistakes | None = None
    state_inputs: int = 0  # D

    def __len__(self) -> int:
        return len(self.mixture)

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, int]:
        """Return the batch of the examples `indices`, and its weight among the micro-batches of a step.

        Each example has its own RNG, so it comes out the same however a step is split over processes and workers.
        """
        examples = []  # each a batch of one
        for index, rng in zip(indices, rngs, strict=True):
            dataset, clip_index = self.mixture.draw(index, rng)
            if self.caches:
                clip = self.caches[dataset.name].read([clip_index])  # [1, L]
            else:
                clip = self.mixture.clip(dataset, clip_index, rng)[None]  # [1, C + F, H, W, 3], perhaps augmented
            example = self.batch_of(clip, dataset.name, dataset.train, [clip_index], rng)
            if self.mistakes is not None:
                future_frames = dataset.train.frames - self.context
                example = example._replace(mistakes=self.mistakes.choose(rng, future_frames)[None])
            examples.append(example)
        fields: list[Any] = [None if parts[0] is None else torch.cat(parts) for parts in zip(*examples, strict=True)]
        return Batch(*fields), len(indices)  # all clips have the same number of tokens, so each weighs the same

    def batch_of(self, frames: Tensor, name: str, clips: Clips, indices: list[int], rng: np.random.Generator) -> Batch:
        """Return the batch of the clips `indices` of the data set `name`, given their `frames` or token ids."""
        actions, rewards, masked = self.steps(name, clips, indices, rng)
        endings = clips.endings(indices)[:, self.context - 1 :]
        state_changes = None
        if self.state_inputs:
            info = self.datasets[name]
            states = clips.states(indices)[:, self.context - 1 :]  # [B, 1 + F, state size]
            actions = torch.cat([actions, info.states.normalise(states[:, :-1], self.state_inputs)], dim=2)
            state_changes = info.states.change_targets(states[:, :-1], states[:, 1:], self.state_inputs)
        if isinstance(clips, SlidingClips):  # its first C future frames are given, so nothing is predicted of them
            actions[:, : self.context] = 0
            rewards[:, : self.context] = torch.nan
            endings[:, : self.context] = torch.nan
            masked[:, : self.context] = False
            if state_changes is not None:
                state_changes[:, : self.context] = torch.nan
        return Batch(frames, actions, rewards, masked, endings, state_changes=state_changes)

    def steps(self, name: str, clips: Clips, indices: list[int], rng: np.random.Generator) -> tuple[Tensor, ...]:
        """Return `Batch.actions`, `Batch.rewards` and `Batch.masked` for the clips `indices` of the data set `name`.

        A step here is an environment step: the transition from one frame to the next.
        """
        info = self.datasets[name]
        num_clips = len(indices)
        num_steps = clips.frames - 1  # C + F - 1
        actions, rewards = clips.steps(indices)  # [B, C + F - 1, action size] and [B, C + F - 1]; each may be None

        if actions is None or not info.action_size:
            actions = torch.zeros(num_clips, num_steps, 0)
        # Each data set has its own slice of the A inputs. This fills the other data sets' slices with zeros.
        actions = info.actions.normalise(actions, self.action_inputs)  # [B, C + F - 1, A]

        if rewards is None:
            rewards = torch.full((num_clips, num_steps), torch.nan)  # the reward loss skips NaN
        rewards = symlog(rewards)

        masked = torch.zeros(num_clips, clips.frames - self.context, self.masked_codes, dtype=torch.bool)
        if self.masked_codes:
            generator = torch.Generator().manual_seed(int(rng.integers(1 << 62)))
            by_frame = masked.flatten(0, 1)  # [B·F, N]: each frame samples its own mask ratio
            masked = cosine_mask(by_frame, min_rate=0, generator=generator).view_as(masked)

        # Step t leads from frame t to frame t + 1, so step C - 1 is the one that leads to the first future frame.
        first_step = self.context - 1
        return actions[:, first_step:], rewards[:, first_step:], masked
