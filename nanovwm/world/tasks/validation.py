"""Validate the dynamics model during training: its losses on held-out clips, and the PSNR and SSIM of its rollouts.

With a mixture, each metric is a mean over the data sets, weighted as they are in training.
"""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ...formats.pictures import with_error, write_pictures
from ...models.compressive_vq import CompressiveVQ
from ...models.dynamics import Dynamics
from ...training.config import TrainConfig
from ..data.clips import Clips
from ..data.datasets import Mixture
from ..ivideogpt import Metadata
from ..metrics.report import evaluate
from ..model import WorldModel
from .video import validation_clips

MAX_BATCH_SIZE = 16  # unless train.micro_batch_size sets another

# From a data set's name, its held-out clips, the indices of one batch of them and an RNG, to that batch's losses.
LossFunction = Callable[[str, Clips, list[int], np.random.Generator], dict[str, Tensor]]


def validation_losses(losses_of: LossFunction, mixture: Mixture, train: TrainConfig) -> dict[str, float]:
    """Return the mean of each training loss over the validation clips."""
    batch_size = train.micro_batch_size or min(train.batch_size, MAX_BATCH_SIZE)
    rng = np.random.default_rng(0)  # so that MaskGIT's masks are the same at every validation
    means: dict[str, float] = defaultdict(float)
    for dataset, indices, weight in validation_clips(mixture):
        assert dataset.held
        for first in range(0, len(indices), batch_size):
            batch_indices = indices[first : first + batch_size]
            losses = losses_of(dataset.name, dataset.held, batch_indices, rng)
            for name, loss in losses.items():
                means[name] += weight * loss.item() * len(batch_indices) / len(indices)
    return dict(means)


def validation_rollouts(
    tokenizer: CompressiveVQ, model: Dynamics, metadata: Metadata, mixture: Mixture, picture: Path
) -> dict[str, float]:
    """Return the rollouts' PSNR and SSIM and each baseline's PSNR, and write some rollouts to `picture`.gif."""
    selections = validation_clips(mixture)
    if not selections:
        return {}
    scores: dict[str, float] = defaultdict(float)
    shown = defaultdict(list)  # "truth" and "prediction", each a list of [clips, frames, 3, H, W]
    for dataset, indices, weight in selections:
        assert dataset.held
        # The fast path copies the weights, or compiles on a GPU, and it would have to do so at every validation.
        world = WorldModel(tokenizer, model, metadata, dataset.name, tuned=False)
        report, examples = evaluate(world, dataset.held, indices)

        scores["psnr"] += weight * report["psnr"]
        scores["ssim"] += weight * report["ssim"]
        for name, baseline in report["baselines"].items():
            if baseline is None:  # this data set has no actions, so shuffling them would leave the score as it is
                baseline = report
            scores[f"{name}_psnr"] += weight * baseline["psnr"]
        if len(selections) > 1:
            scores[f"psnr/{dataset.name}"] = report["psnr"]

        for name, clips in examples.items():  # the best, the median and the worst clip
            if len(selections) > 1:
                clips = clips[1:2]  # a mixture shows only the median of each data set
            shown[name].append(clips)

    if not model.action_size or any(len(indices) == 1 for _, indices, _ in selections):  # nothing was shuffled
        del scores["shuffled_actions_psnr"]
    videos = {name: torch.cat(clips) for name, clips in shown.items()}
    write_pictures(picture.with_suffix(".gif"), with_error(videos), model.layout.context_frames)
    return dict(scores)
