"""What the two video tasks share: reading, showing and recording their clips."""

from pathlib import Path

import numpy as np
import torch

from ...data.episodes import evenly
from ...formats.pictures import as_floats, write_pictures
from ...messages import InputError
from ...models.compressive_vq import CompressiveVQConfig
from ..data.config import DataConfig
from ..data.datasets import Dataset, Mixture
from ..ivideogpt import DatasetInfo

PREVIEW_CLIPS, PREVIEW_FRAMES = 4, 16


def load_mixture(data: DataConfig, tokenizer: CompressiveVQConfig) -> Mixture:
    if data.clip_frames <= (context := tokenizer.context_length):
        raise InputError(f"data.clip_frames is {data.clip_frames}, which leaves no frame after {context} of context")
    if data.goal and context < 2:
        raise InputError("data.goal takes one of the context frames, so it needs a tokenizer that has two or more")
    return Mixture(data, tokenizer.resolution)


def describe(dataset: Dataset) -> DatasetInfo:
    """All but its actions."""
    config, held = dataset.config, dataset.held.sources if dataset.held else []
    reading = config.stride, config.camera, config.alignment, config.upside_down, config.center_crop
    fingerprints = tuple(source.fingerprint for source in held if source.fingerprint)
    return DatasetInfo(*reading, rewards=dataset.train.has_rewards, held_out=fingerprints)


def write_preview(mixture: Mixture, context: int, picture: Path) -> None:
    """Shows at a glance a wrong camera, a picture that is upside down, or a stride at which nothing moves."""
    rng, count, clips = np.random.default_rng(0), max(1, PREVIEW_CLIPS // len(mixture.datasets)), {}
    for dataset in mixture.datasets:
        indices = (evenly(len(dataset.train), count) * count)[:count]
        frames = [mixture.clip(dataset, index, rng, slice(PREVIEW_FRAMES)) for index in indices]
        clips[dataset.name] = as_floats(torch.stack(frames))
    write_pictures(picture, clips, context)


def validation_clips(mixture: Mixture) -> list[tuple[Dataset, list[int], float]]:
    """Each data set that holds some out, which of those to score, and the weight of its scores."""
    held = [(dataset, len(dataset.held)) for dataset in mixture.datasets if dataset.held]
    total = sum(dataset.share for dataset, _ in held)
    return [(d, evenly(count, max(1, d.config.val_examples // len(held))), d.share / total) for d, count in held]
