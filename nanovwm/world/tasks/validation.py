"""Validate the dynamics model during training: its losses on held-out clips, and its rollouts' PSNR, SSIM and motion.

A recipe's [validation] table adds LPIPS, FVD and the best of several samples. With a mixture, each metric is a
mean over the data sets, weighted as they are in training.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...formats.pictures import with_error, write_pictures
from ...formats.schema import require
from ...messages import InputError
from ...metrics import fvd
from ...metrics.lpips import load_lpips
from ...models.compressive_vq import CompressiveVQ
from ...models.dynamics import Dynamics
from ...models.spaces import Metadata
from ...training.config import TrainConfig
from ..data.clips import Clips
from ..data.dataset import Mixture
from ..metrics.report import Networks, Protocol, evaluate
from ..model import WorldModel
from .video import about_dataset, validation_clips, weighted_means

MAX_BATCH_SIZE = 16  # unless train.micro_batch_size sets another

# From a data set's name, its held-out clips, the indices of one batch of them and an RNG, to that batch's losses.
LossFunction = Callable[[str, Clips, list[int], np.random.Generator], dict[str, Tensor]]


@dataclass(frozen=True)
class ValidationConfig:
    """The [validation] table of a recipe. Nothing in it affects the weights, so a resumed run may change it."""

    lpips: bool = False
    lpips_weights: str | None = None  # a folder or a Hub id; see nanovwm/metrics/lpips.py
    fvd: bool = False
    fvd_weights: str | None = None  # a file, a folder or a Hub id; see nanovwm/metrics/fvd.py
    best_of: int | None = None  # also score the best of this many samples, by the rules of the iVideoGPT paper

    def __post_init__(self) -> None:
        require(self, 1, "best_of", maximum=1024)


class Scoring(NamedTuple):
    """What `validation_rollouts` scores besides PSNR and SSIM."""

    networks: Networks
    best_of: int | None


def load_scoring(config: ValidationConfig, clip_frames: int, tokenizer: CompressiveVQ, device: torch.device) -> Scoring:
    """Load the networks that `config` asks for. A run does so at its start, so that it can't fail on them hours in."""
    lpips = None
    if config.lpips:
        if min(tokenizer.config.frame_size) < 16:
            raise InputError("validation.lpips needs frames of 16 pixels or more")
        try:
            lpips, _ = load_lpips(config.lpips_weights)
        except InputError as error:
            raise InputError(f"{error}\nSet validation.lpips_weights, or validation.lpips=false.") from error
        lpips.to(device)

    i3d = None
    if config.fvd:
        if clip_frames < fvd.MIN_FRAMES:
            raise InputError(f"validation.fvd needs data.clip_frames of {fvd.MIN_FRAMES} or more, not {clip_frames}")
        try:
            i3d, _ = fvd.load_i3d(config.fvd_weights, device)
        except InputError as error:
            raise InputError(f"{error}\nSet validation.fvd_weights, or validation.fvd=false.") from error
    return Scoring(Networks(lpips, i3d), config.best_of)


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
    tokenizer: CompressiveVQ,
    model: Dynamics,
    metadata: Metadata,
    mixture: Mixture,
    picture: Path,
    scoring: Scoring,
    warnings: list[str] | None = None,
) -> dict[str, float]:
    """Return the rollouts' scores and the baselines', and write some rollouts to `picture`.gif.

    What is wrong with the model, if anything, is added to `warnings`.
    """
    selections = validation_clips(mixture)
    if not selections:
        return {}
    scores: dict[str, float] = defaultdict(float)
    motions = defaultdict(list)  # by metric, each data set's score and weight
    shown = defaultdict(list)  # "truth" and "prediction", each a list of [clips, frames, 3, H, W]
    for dataset, indices, weight in selections:
        assert dataset.held
        # The fast path copies the weights, or compiles on a GPU, and it would have to do so at every validation.
        world = WorldModel(tokenizer, model, metadata, dataset.name, tuned=False)
        report, examples = evaluate(world, dataset.held, indices, networks=scoring.networks)

        for metric in ("psnr", "ssim", "lpips", "fvd", "state_error"):
            if report[metric] is not None:
                scores[metric] += weight * report[metric]
        if scoring.best_of:
            protocol = Protocol("ivideogpt", samples=scoring.best_of)
            best, _ = evaluate(world, dataset.held, indices, protocol, Networks(lpips=scoring.networks.lpips))
            for metric in ("psnr", "ssim", "lpips"):
                if best[metric] is not None:
                    scores[f"best_{metric}"] += weight * best[metric]
        if world.state_size:
            scores["repeat_last_state_error"] += weight * report["baselines"]["repeat_last"]["state_error"]
        motions["motion"].append((report["motion"], weight))
        for name, baseline in report["baselines"].items():
            if baseline is None:  # this data set has no actions, so shuffling them would leave the score as it is
                baseline = report
            scores[f"{name}_psnr"] += weight * baseline["psnr"]
            if name != "repeat_last":  # which is always 0
                motions[f"{name}_motion"].append((baseline["motion"], weight))
        if warnings is not None:
            warnings += about_dataset(report["warnings"], dataset.name, mixture)
        if len(selections) > 1:
            scores[f"psnr/{dataset.name}"] = report["psnr"]

        for name, clips in examples.items():  # the best, the median and the worst clip
            if len(selections) > 1:
                clips = clips[1:2]  # a mixture shows only the median of each data set
            shown[name].append(clips)

    if not model.action_size or any(len(indices) == 1 for _, indices, _ in selections):  # nothing was shuffled
        del scores["shuffled_actions_psnr"]
        del motions["shuffled_actions_motion"]
    scores |= weighted_means(motions)
    videos = {name: torch.cat(clips) for name, clips in shown.items()}
    write_pictures(picture.with_suffix(".gif"), with_error(videos), model.layout.context_frames)
    return dict(scores)
