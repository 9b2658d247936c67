"""The weight of the rare endings in the termination head's loss."""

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
