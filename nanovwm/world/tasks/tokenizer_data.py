"""Load the tokenizer task's batches: a clip's context and a few of its future frames, perhaps with their actions.

Shapes: B clips, C context frames, F future frames, H and W the height and width of a frame, A a normalised action.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...models.spaces import DatasetInfo
from ..data.dataset import Dataset, Mixture

BACKGROUND_FRAMES = 255


class Batch(NamedTuple):
    clips: Tensor  # uint8 [B, C + F, H, W, 3]
    actions: Tensor | None = None  # [B, F - 1, A] those between the future frames, for the inverse dynamics loss


@dataclass
class Examples:
    """Loads training batches on the CPU. It holds no model, because it is copied into the data loader's workers."""

    mixture: Mixture
    context: int  # C
    future_frames: int  # F, if the clips have that many
    action_inputs: int = 0  # A, or 0 to load no actions
    datasets: dict[str, DatasetInfo] = field(default_factory=dict)  # by data set name: how its actions are normalised

    def __len__(self) -> int:
        return len(self.mixture)

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, int]:
        """Return the batch of the examples `indices`, and its size.

        Each future frame is encoded from the context alone, so a random few of them will do, in any order. With
        actions they are consecutive.
        """
        context_frames = list(range(self.context))
        clips = []
        actions = []
        for index, rng in zip(indices, rngs, strict=True):
            dataset, clip_index = self.mixture.draw(index, rng)
            available = dataset.train.frames - self.context
            count = min(self.future_frames, available)
            if self.action_inputs:
                future_frames = self.context + rng.integers(available - count + 1) + np.arange(count)
                actions.append(self._actions_of(dataset, clip_index)[future_frames[:-1]])
            else:
                future_frames = self.context + rng.permutation(available)[:count]
            clips.append(self.mixture.clip(dataset, clip_index, rng, context_frames + future_frames.tolist()))
        return Batch(torch.stack(clips), torch.stack(actions) if actions else None), len(indices)

    def _actions_of(self, dataset: Dataset, index: int) -> Tensor:
        """Return a clip's normalised actions [frames - 1, A]. Row t leads from frame t."""
        actions, _ = dataset.train.steps([index])
        if actions is None:
            return torch.zeros(dataset.train.frames - 1, self.action_inputs)
        return self.datasets[dataset.name].actions.normalise(actions[0], self.action_inputs)


def median_frame(mixture: Mixture) -> np.ndarray:
    """Return the median uint8 [H, W, 3] of some training frames. With a fixed camera, that is the empty scene."""
    rng = np.random.default_rng(0)
    frames = []
    for index in rng.integers(len(mixture), size=BACKGROUND_FRAMES):
        dataset, clip_index = mixture.draw(int(index), rng)
        frames.append(mixture.clip(dataset, clip_index, rng, [0]))
    return torch.cat(frames).median(dim=0).values.numpy()
