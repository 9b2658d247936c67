"""Training clips for a sliding model (see world/window.py): a context from anywhere in the episode, then the clip.

A long rollout keeps its first context however much time has passed. So in training the context may be earlier or later
than the clip, and all of the clip's own frames become dynamics codes. Its first C frames are given, and carry no loss.

Shapes: B clips, C context frames, T frames in the clip itself.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .clips import Clips, span

OWN_CONTEXT = 0.25  # the fraction of clips whose context is their own first frames, as in a rollout's first window


class SlidingClips(Clips):
    """The same `clips`, each with `context` more frames in front: always the same ones, so that it can be cached."""

    def __init__(self, clips: Clips, context: int) -> None:
        vars(self).update(vars(clips))
        self.plain = clips
        self.context = context
        self.frames = context + clips.frames

    def stored(self, indices: Sequence[int]) -> Tensor:
        """Return uint8 [B, C + T, H, W, 3]."""
        context_span = span(self.context, self.stride)
        contexts = []
        for index, (source, start) in zip(indices, self.locate(indices), strict=True):
            rng = np.random.default_rng(index)
            if rng.random() >= OWN_CONTEXT:
                start = int(rng.integers(source.length - context_span + 1))
            contexts.append(source.frames(slice(start, start + context_span, self.stride)))
        return torch.cat([torch.from_numpy(np.stack(contexts)), self.plain.stored(indices)], dim=1)

    def steps(self, indices: Sequence[int]) -> tuple[Tensor | None, Tensor | None]:
        """Return the actions and rewards of C + T - 1 steps. The first C don't exist, and are zero."""
        actions, rewards = self.plain.steps(indices)
        if actions is not None:
            actions = F.pad(actions, (0, 0, self.context, 0))
        if rewards is not None:
            rewards = F.pad(rewards, (self.context, 0))
        return actions, rewards

    def states(self, indices: Sequence[int]) -> Tensor:
        return F.pad(self.plain.states(indices), (0, 0, self.context, 0))

    def endings(self, indices: Sequence[int]) -> Tensor:
        return F.pad(self.plain.endings(indices), (self.context, 0), value=torch.nan)
