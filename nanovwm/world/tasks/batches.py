"""A transformer's training batches: clips or their tokens, with the actions and each head's targets.

Shapes: B clips, C context frames, F future frames (any given ones included), N codes per future frame, L tokens per
clip, A action columns, D state columns, H and W the height and width of a frame.
"""

from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...models.maskgit import cosine_mask
from ...models.spaces import symlog
from ..data.clips import Clips, SlidingClips
from ..data.dataset import Mixture
from ..data.statistics import Records, input_sizes
from ..data.token_cache import TokenCache
from .mistakes import Mistakes


class Batch(NamedTuple):
    clips: Tensor  # token ids [B, L] if they are cached on disk, or else uint8 frames [B, C + F, H, W, 3]
    actions: Tensor  # [B, F, A + D] the normalised action that leads to each future frame, and the state before it
    # The heads' targets. Each is NaN where it is unknown.
    rewards: Tensor  # [B, F] compressed by symlog
    terminations: Tensor  # [B, F] 1 if the step ended the task, and 0 if not
    state_changes: Tensor  # [B, F, D]
    # Random choices come with the batch, so that a step is the same however it is split over ranks.
    masked: Tensor | None = None  # bool [B, F, N] the codes that MaskGIT hides
    mistakes: Tensor | None = None  # [B, F, N, 2] which input codes to corrupt, and how; see mistakes.py


@dataclass
class Examples:
    """Loads training batches on the CPU."""

    mixture: Mixture
    records: Records
    context: int  # C
    masked_codes: int = 0  # N for MaskGIT, and 0 for an autoregressive model
    mistakes: Mistakes | None = None
    caches: dict[str, TokenCache] = field(default_factory=dict)  # by data set name; empty if tokens aren't cached

    def __len__(self) -> int:
        return len(self.mixture)

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, int]:
        drawn = [self.mixture.draw(index, rng) for index, rng in zip(indices, rngs, strict=True)]
        clips, masks, mistakes = [], [], []
        for (dataset, index), rng in zip(drawn, rngs, strict=True):
            if self.caches:
                clips.append(self.caches[dataset.name].read([index]))  # [1, L]
            else:
                clips.append(self.mixture.clip(dataset, index, rng)[None])  # [1, C + F, H, W, 3], perhaps augmented
            masks.append(self.masks(dataset.train, 1, rng))
            mistakes.append(self.mistakes and self.mistakes.choose(rng, dataset.train.frames - self.context)[None])

        parts = []  # adjacent examples of the same clips get their actions and targets together, which is faster
        for _, places in groupby(range(len(drawn)), key=lambda place: id(drawn[place][0].train)):
            own = list(places)
            dataset, _ = drawn[own[0]]
            frames = torch.cat([clips[place] for place in own])
            parts.append(self.batch_of(frames, dataset.name, dataset.train, [drawn[place][1] for place in own]))
        batch = Batch(*map(joined, zip(*parts, strict=True)))
        # All clips have the same number of tokens, so each weighs the same.
        return batch._replace(masked=joined(masks), mistakes=joined(mistakes)), len(indices)

    def batch_of(self, frames: Tensor, name: str, clips: Clips, indices: list[int]) -> Batch:
        """Return the batch of the clips `indices` of the data set `name`, given their `frames` or token ids."""
        B, T, C = len(indices), clips.frames, self.context
        A, D = input_sizes(self.records)
        info = self.records[name]
        actions, rewards = clips.steps(indices)  # [B, T - 1, ...]
        if actions is None or not info.actions.size:
            actions = torch.zeros(B, T - 1, 0)
        if rewards is None:
            rewards = torch.full((B, T - 1), torch.nan)
        states = clips.states(indices) if D else torch.zeros(B, T, 0)

        # Step t leads from frame t to frame t + 1, so step C - 1 is the one that leads to the first future frame.
        inputs = torch.cat([info.actions.normalise(actions, A), info.states.normalise(states[:, :-1], D)], dim=2)
        changes = info.states.change_targets(states[:, :-1], states[:, 1:], D)
        inputs, *targets = (x[:, C - 1 :] for x in (inputs, symlog(rewards), clips.endings(indices), changes))

        given = C if isinstance(clips, SlidingClips) else 0  # future frames of which nothing is predicted
        inputs[:, :given] = 0
        for target in targets:
            target[:, :given] = torch.nan
        return Batch(frames, inputs, *targets)

    def masks(self, clips: Clips, count: int, rng: np.random.Generator) -> Tensor | None:
        """Return the codes, bool [count, F, N], that MaskGIT hides in so many of `clips`. None for other models."""
        if not self.masked_codes:
            return None
        generator = torch.Generator().manual_seed(int(rng.integers(1 << 62)))
        frames = clips.frames - self.context
        by_frame = torch.zeros(count * frames, self.masked_codes, dtype=torch.bool)  # each has its own mask ratio
        masked = cosine_mask(by_frame, min_rate=0, generator=generator).unflatten(0, (count, frames))
        if isinstance(clips, SlidingClips):
            masked[:, : self.context] = False
        return masked


def joined(parts: Any) -> Any:
    """Concatenate tensors, or return None for a field that the examples lack."""
    return None if parts[0] is None else torch.cat(parts)
