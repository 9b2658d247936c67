"""Validation on held-out clips: a transformer's losses and rollouts, and a tokenizer's reconstructions.

Rollouts get PSNR, SSIM and motion. A recipe's [validation] table adds LPIPS, FVD and the best of several samples. With
a mixture, each score is a mean over the data sets, weighted as they are in training.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.episodes import at_random, evenly
from ...data.pushing import PUSHING
from ...formats.pictures import as_floats, with_error, write_pictures
from ...formats.schema import require
from ...messages import InputError
from ...metrics import fvd
from ...metrics.frames import score
from ...metrics.lpips import load_lpips
from ...models.compressive_vq import CompressiveVQ
from ...models.dynamics import Dynamics
from ...models.spaces import Metadata
from ...training.codebooks import usage
from ...training.config import TrainConfig
from ..data.clips import Clips
from ..data.dataset import Mixture
from ..data.lineage import Lineage
from ..metrics.diagnoses import MIN_ROLLOUT_MOTION, diagnose_tokenizer
from ..metrics.motion import has_motion, motion_score, motion_sums
from ..metrics.report import Networks, Protocol, evaluate
from ..model import WorldModel

MAX_BATCH_SIZE = 16  # unless train.micro_batch_size sets another
SHOWN_RECONSTRUCTIONS = 4
# A frozen tokenizer is tried on a few frames of a few clips. The bundled one gets 33 dB, and 8 to 16 on other worlds.
TRIAL_CLIPS = 8
TRIAL_FRAMES = 3
MIN_TOKENIZER_PSNR = 18

Scores = dict[str, float | None]  # None where a data set can't be given that score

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
    """What `rollout_scores` scores besides PSNR and SSIM."""

    networks: Networks
    best_of: int | None


def load_scoring(config: ValidationConfig, clip_frames: int, size: tuple[int, int], device: torch.device) -> Scoring:
    """Load the networks that `config` asks for. A run does so at its start, so that it can't fail on them hours in."""
    lpips = None
    if config.lpips:
        if min(size) < 16:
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


class HeldClips(NamedTuple):
    """The clips of one data set that validation scores."""

    name: str
    clips: Clips
    indices: list[int]
    weight: float  # of its scores
    label: str  # what a warning about it begins with


def validation_clips(mixture: Mixture) -> list[HeldClips]:
    """Return the clips to score of each data set that has any held out."""
    count = sum(1 for dataset in mixture.datasets if dataset.held)
    chosen = []
    for dataset in mixture.datasets:
        if dataset.held:
            indices = at_random(len(dataset.held), max(1, dataset.config.val_examples // count))
            label = f"[{dataset.name}] " if len(mixture.datasets) > 1 else ""
            chosen.append(HeldClips(dataset.name, dataset.held, indices, dataset.share, label))
    return chosen


def weighted_means(parts: list[tuple[Scores, float]]) -> dict[str, float]:
    """Return each score's mean over those of `parts`, pairs of scores and their weight, that have it."""
    totals: dict[str, float] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    for scores, weight in parts:
        for name, value in scores.items():
            if value is not None:
                totals[name] += weight * value
                weights[name] += weight
    return {name: totals[name] / weights[name] for name in totals if weights[name]}


def validation_losses(losses_of: LossFunction, mixture: Mixture, train: TrainConfig) -> dict[str, float]:
    """Return the mean of each training loss over the validation clips."""
    batch_size = train.micro_batch_size or min(train.batch_size, MAX_BATCH_SIZE)
    rng = np.random.default_rng(0)  # so that MaskGIT's masks are the same at every validation
    parts: list[tuple[Scores, float]] = []
    for held in validation_clips(mixture):
        for first in range(0, len(held.indices), batch_size):
            indices = held.indices[first : first + batch_size]
            losses = losses_of(held.name, held.clips, indices, rng)
            weight = held.weight * len(indices) / len(held.indices)
            parts.append(({name: loss.item() for name, loss in losses.items()}, weight))
    return weighted_means(parts)


def rollout_scores(
    tokenizer: CompressiveVQ, model: Dynamics, metadata: Metadata, mixture: Mixture, picture: Path, scoring: Scoring
) -> tuple[dict[str, float], list[str]]:
    """Return the rollouts' scores and the baselines', and what is wrong with the model. Write some to `picture`.gif."""
    chosen = validation_clips(mixture)
    if not chosen:
        return {}, []
    baselines = {"repeat_last": ["psnr", "state_error"], "tokenizer": ["psnr", "motion"]}
    if model.action_size and all(len(held.indices) > 1 for held in chosen):
        baselines["shuffled_actions"] = ["psnr", "motion"]

    parts = []
    warnings = []
    shown = defaultdict(list)  # "truth" and "prediction", each a list of [clips, frames, 3, H, W]
    for held in chosen:
        # The fast path copies the weights, or compiles on a GPU, and it would have to do so at every validation.
        world = WorldModel(tokenizer, model, metadata, held.name, tuned=False)
        report, examples = evaluate(world, held.clips, held.indices, networks=scoring.networks)
        scores = {metric: report[metric] for metric in ("psnr", "ssim", "lpips", "fvd", "state_error", "motion")}
        for name, metrics in baselines.items():
            baseline = report["baselines"][name] or report  # without actions, shuffling leaves the score as it is
            scores |= {f"{name}_{metric}": baseline.get(metric) for metric in metrics}
        if scoring.best_of:
            protocol = Protocol("ivideogpt", samples=scoring.best_of)
            best, _ = evaluate(world, held.clips, held.indices, protocol, Networks(lpips=scoring.networks.lpips))
            scores |= {f"best_{metric}": best[metric] for metric in ("psnr", "ssim", "lpips")}
        if len(chosen) > 1:
            scores[f"psnr/{held.name}"] = report["psnr"]
        parts.append((scores, held.weight))
        warnings += [held.label + warning for warning in report["warnings"]]
        for name, clips in examples.items():  # the best, the median and the worst clip
            shown[name].append(clips if len(chosen) == 1 else clips[1:2])

    videos = {name: torch.cat(clips) for name, clips in shown.items()}
    write_pictures(picture.with_suffix(".gif"), with_error(videos), model.layout.context_frames)
    return weighted_means(parts), warnings


def reconstruction_scores(
    tokenizer: CompressiveVQ, mixture: Mixture, picture: Path, device: torch.device
) -> tuple[dict[str, float], list[str]]:
    """Return the reconstructions' scores and the codebooks' usage, and what is wrong. Write some to `picture`.gif."""
    chosen = validation_clips(mixture)
    if not chosen:
        return {}, []
    config = tokenizer.config
    C = config.context_length
    every_clip = [(held.name, index) for held in chosen for index in held.indices]
    to_show = {every_clip[number] for number in evenly(len(every_clip), SHOWN_RECONSTRUCTIONS)}

    parts: list[tuple[Scores, float]] = []
    warnings = []
    shown = defaultdict(list)  # "truth" and "decoded", each a list of [1, C + F, 3, H, W]
    context_uses = torch.zeros(config.num_vq_embeddings)
    future_uses = torch.zeros(config.num_dyn_embeddings)
    for held in chosen:
        sums = []  # each clip's two sums of the motion score
        future_codes = []  # each clip's [F, codes per frame]
        for index in held.indices:
            clip = held.clips.pixels([index]).to(device)  # [1, C + F, 3, H, W]
            out = tokenizer(clip)
            (psnr,) = score(out.frames, clip)["psnr"]  # [C + F]
            scores: Scores = {"psnr": psnr[C:].mean().item(), "context_psnr": psnr[:C].mean().item()}
            parts.append((scores, held.weight / len(held.indices)))
            sums.append(motion_sums(out.frames[:, None, C:], clip[:, C:])[0, 0].tolist())
            future_codes.append(out.future.codes[0].tolist())
            context_uses += out.context.codes.flatten().bincount(minlength=len(context_uses)).cpu()
            future_uses += out.future.codes.flatten().bincount(minlength=len(future_uses)).cpu()
            if (held.name, index) in to_show:
                shown["truth"].append(clip)
                shown["decoded"].append(out.frames.clamp(0, 1))
        parts.append(({"motion": motion_score(np.array(sums))}, held.weight))
        found = diagnose_tokenizer(np.array(sums), np.array(future_codes), len(future_uses))
        warnings += [held.label + warning for warning in found]

    videos = {name: torch.cat(clips) for name, clips in shown.items()}
    write_pictures(picture.with_suffix(".gif"), with_error(videos), C)
    return weighted_means(parts) | usage(context_uses, "context_") | usage(future_uses, "future_"), warnings


@torch.no_grad()
def tokenizer_fault(tokenizer: CompressiveVQ, known: Metadata, mixture: Mixture, device: torch.device) -> str | None:
    """Say how a frozen tokenizer fails on the training episodes that are new to it, if it does. `known` is its own."""
    C = tokenizer.config.context_length
    lineage = Lineage.of(known)
    rng = np.random.default_rng(0)
    psnrs: list[float] = []
    sums = []
    for example in rng.integers(len(mixture), size=4 * TRIAL_CLIPS).tolist():
        dataset, index = mixture.draw(example, rng)
        ((source, _),) = dataset.train.locate([index])
        is_new = lineage.status(source.identity) in ("new", "unknown")
        if dataset.config.path == PUSHING:
            is_new = PUSHING not in known.datasets
        if is_new and len(psnrs) < TRIAL_CLIPS:
            future = [C + frame for frame in evenly(dataset.train.frames - C, TRIAL_FRAMES)]
            clip = as_floats(mixture.clip(dataset, index, rng, [*range(C), *future])[None]).to(device)
            decoded = tokenizer(clip).frames[:, C:]
            psnrs.append(score(decoded, clip[:, C:])["psnr"].mean().item())
            sums.append(motion_sums(decoded[:, None], clip[:, C:])[0, 0].tolist())
    if not psnrs:
        return None

    if np.mean(psnrs) < MIN_TOKENIZER_PSNR:
        return f"its PSNR is {np.mean(psnrs):.1f} dB, under {MIN_TOKENIZER_PSNR}"
    motion = motion_score(np.array(sums))
    if motion is not None and motion < MIN_ROLLOUT_MOTION and has_motion(np.array(sums)).sum() >= TRIAL_CLIPS / 2:
        return f"it loses what moves, with a motion score of {motion:z.2f}, where 1 is perfect"
    return None
