"""Weight the reward loss by the size of the rewards, so that rare or small ones are learned too."""

import torch
import torch.nn.functional as F

from ...models.spaces import symlog
from ..data.dataset import Mixture

MAX_WEIGHT = 100.0


def reward_weight(mixture: Mixture) -> float:
    """Return 1 over the standard deviation of the reward head's targets, from 1 to MAX_WEIGHT.

    A reward at one step in 500 adds almost nothing to a plain squared error, and the head settles for the mean.
    """
    targets = [torch.zeros(0)]
    for dataset in mixture.datasets:
        for source in dataset.train.sources:
            if source.has_rewards:
                rewards = torch.tensor(source.steps(slice(None))[:, -1])
                padded = F.pad(rewards, (0, -len(rewards) % dataset.config.stride))  # to whole steps of the model
                targets.append(symlog(padded.view(-1, dataset.config.stride).sum(dim=1)))
    all_targets = torch.cat(targets)
    if len(all_targets.unique()) < 2:
        return 1.0
    return min(max(1 / all_targets.std().item(), 1.0), MAX_WEIGHT)
