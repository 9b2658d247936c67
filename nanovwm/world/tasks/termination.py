"""The termination head's loss: binary cross-entropy in which the rare endings are weighted up."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.dataset import Mixture

MAX_WEIGHT = 100.0


def ending_weight(mixture: Mixture) -> float:
    """Return how many of the model's steps go on for each one that ends the task, from 1 to MAX_WEIGHT."""
    steps = 0.0
    endings = 0
    for dataset in mixture.datasets:
        for source in dataset.train.sources:
            if source.terminated is not None:
                terminated = source.terminated(slice(None))
                steps += (~terminated).sum() / dataset.config.stride
                endings += int(terminated.any())
    return float(min(max(steps / max(endings, 1), 1), MAX_WEIGHT))


def termination_loss(logits: Tensor, endings: Tensor, weight: float) -> Tensor:
    """Return the mean loss of `logits` [B, F] against `endings` [B, F], which are 1, 0, or NaN where unknown.

    Weighting the endings multiplies the odds that minimise the loss by `weight`. Adding log(weight) to the logits here
    takes that back out, so that the head's own output stays a true probability.
    """
    losses = F.binary_cross_entropy_with_logits(
        logits.float() + math.log(weight),
        endings.nan_to_num(),
        pos_weight=torch.tensor(weight, device=logits.device),
        reduction="none",
    )
    return losses.where(~endings.isnan(), 0).mean()
