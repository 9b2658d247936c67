"""What the tokenizer and dynamics tasks share: loading their data, previewing it, and choosing validation clips."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from ...data.cameras import view_count
from ...data.episodes import evenly
from ...formats.pictures import as_floats, write_pictures
from ...messages import InputError, note
from ...models.compressive_vq import CompressiveVQConfig
from ...models.spaces import DatasetInfo
from ...training.task import Task, check_inputs
from ..data.config import DataConfig
from ..data.dataset import Dataset, Mixture

PREVIEW_CLIPS = 4
PREVIEW_FRAMES = 16


class VideoTask(Task):
    """A task that trains on clips of episodes, and whose run can go on with more of them (`data.add_episodes`)."""

    mixture: Mixture

    def check_resume(self, saved: dict[str, Any], checkpoint: Path) -> bool:
        of_episodes = {name: fingerprint for name, fingerprint in self.inputs.items() if name.startswith("episodes")}
        others = {name: self.inputs[name] for name in self.inputs if name not in of_episodes}
        check_inputs(others, saved, checkpoint)
        if self.mixture.added_episodes:  # loading them has checked that all the old ones are there
            note(f"episodes added: {self.mixture.added_episodes:,}")
            return True
        advice = " To go on with added episodes, set data.add_episodes=true."
        if not saved.get("history"):
            advice = " It is too old for data.add_episodes, so to add some, start one with it as model.pretrained."
        check_inputs(of_episodes, saved, checkpoint, advice)
        return False


def load_mixture(
    data: DataConfig, tokenizer: CompressiveVQConfig, endings: bool = False, history: dict[str, Any] | None = None
) -> Mixture:
    """Load the data sets at the tokenizer's frame size, after checking that their clips fit its context."""
    context = tokenizer.context_length
    if data.clip_frames <= context:
        raise InputError(f"data.clip_frames is {data.clip_frames}, which leaves no frame after {context} of context")
    if data.goal and context < 2:
        raise InputError("data.goal takes one of the context frames, so it needs a tokenizer that has two or more")
    return Mixture(data, tokenizer.frame_size, context, endings, history)


def check_cameras(mixture: Mixture, known: dict[str, DatasetInfo], source: str | None) -> None:
    """Refuse a data set with another number of cameras than any of `known`, those that `source` was trained on."""
    trained = sorted({view_count(info.camera) for info in known.values()})
    for dataset in mixture.datasets:
        views = view_count(dataset.config.camera)
        if trained and views not in trained:
            raise InputError(
                f"data.camera gives {dataset.name} {views} of its cameras, but {source} takes {trained[-1]}"
            )


def describe(dataset: Dataset) -> DatasetInfo:
    """Return the record of `dataset` that is saved with a model. heads.py fills in the fields about actions."""
    held_out = []
    if dataset.held:
        held_out = [source.identity for source in dataset.held.sources if source.identity.content]  # not if generated
    config = dataset.config
    cameras = {source.camera for source in dataset.train.sources}
    return DatasetInfo(
        stride=config.stride,
        camera=config.camera,
        alignment=config.alignment,
        upside_down=config.upside_down,
        center_crop=config.center_crop,
        rewards=dataset.train.has_rewards,
        held_out=tuple(identity.fingerprint for identity in held_out),
        held_out_hashes=tuple(identity.content for identity in held_out),
        terminations=dataset.train.has_endings,
        camera_name=cameras.pop() if len(cameras) == 1 and not config.camera else None,
    )


def write_preview(mixture: Mixture, context: int, picture: Path) -> None:
    """Write an image of a few training clips from each data set.

    It shows at a glance a wrong camera, frames that are upside down, or a stride at which nothing moves.
    """
    rng = np.random.default_rng(0)
    clips_per_dataset = max(1, PREVIEW_CLIPS // len(mixture.datasets))
    clips = {}
    for dataset in mixture.datasets:
        indices = evenly(len(dataset.train), clips_per_dataset)
        frames = []
        for number in range(clips_per_dataset):
            index = indices[number % len(indices)]  # a data set with too few clips repeats them
            frames.append(mixture.clip(dataset, index, rng, slice(PREVIEW_FRAMES)))
        clips[dataset.name] = as_floats(torch.stack(frames))
    write_pictures(picture, clips, context)


def validation_clips(mixture: Mixture) -> list[tuple[Dataset, list[int], float]]:
    """Return each data set that has held-out clips, the indices of those to score, and the weight of its scores."""
    datasets = [dataset for dataset in mixture.datasets if dataset.held]
    total_share = sum(dataset.share for dataset in datasets)
    selections = []
    for dataset in datasets:
        assert dataset.held
        max_clips = max(1, dataset.config.val_examples // len(datasets))
        indices = evenly(len(dataset.held), max_clips)
        selections.append((dataset, indices, dataset.share / total_share))
    return selections


def weighted_means(scores: dict[str, list[tuple[float | None, float]]]) -> dict[str, float]:
    """Return each metric's mean over the data sets that have a score for it, given pairs of a score and a weight."""
    means = {}
    for metric, pairs in scores.items():
        known = [(score, weight) for score, weight in pairs if score is not None]
        total_weight = sum(weight for _, weight in known)
        if total_weight:
            means[metric] = sum(score * weight for score, weight in known) / total_weight
    return means


def about_dataset(warnings: list[str], name: str, mixture: Mixture) -> list[str]:
    """Return `warnings`, each with the name of its data set if the mixture has several."""
    if len(mixture.datasets) == 1:
        return warnings
    return [f"[{name}] {warning}" for warning in warnings]
