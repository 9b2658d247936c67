"""Turn a `[data]` config into training and validation clips. loading.py gives the episodes.

`load_dataset` cuts one data set into clips, and `Mixture` samples clips from one or more data sets by weight.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ... import ranks
from ...data.cameras import view_count, view_size
from ...data.episodes import MAX_CHOICES
from ...data.frame_arrays import Size, height_and_width
from ...data.identity import hash_of
from ...data.pushing import PUSHING
from ...formats.pictures import as_floats
from ...messages import InputError, note
from .augment import LEVELS, augment_views
from .cache import prune
from .clips import Clips, SlidingClips, rare_starts
from .config import DataConfig
from .loading import choices_of, training_sources
from .sources import Source
from .split import Split


class Dataset(NamedTuple):
    """One data set, cut into training and validation clips."""

    name: str
    share: float  # the probability that a training clip comes from this data set
    config: DataConfig
    train: Clips
    held: Clips | None  # the validation clips, or None if no episode can be spared
    choices: int  # the number of discrete actions, or 0

    @property
    def sources(self) -> list[Source]:
        """The episodes of both splits."""
        return [*self.train.sources, *(self.held.sources if self.held else [])]


def load_dataset(
    name: str,
    share: float,
    config: DataConfig,
    size: Size,
    context: int = 1,
    endings: bool = False,
    earlier: Split | None = None,
) -> Dataset:
    """Return the data set at `config.path`, and print a summary of it. Every rank must call this.

    `context` is the tokenizer's number of context frames. With `endings`, training clips may run past an ending.
    The episodes of an `earlier` split stay on their sides.
    """
    future_steps = (config.clip_frames - context) * config.stride
    past_endings = future_steps - 1 if endings else 0  # so the last clip's first predicted step is the ending
    train, held = training_sources(config, size, past_endings, earlier)
    if not train:  # every training episode was skipped, so none can be spared for validation
        train = held
        held = []

    start_before = config.start_before
    if config.path == PUSHING and not start_before:
        start_before = 1  # episodes cost nothing there, and overlapping clips teach less

    def clips_of(sources: Sequence[Source], start_every: int = 1) -> Clips:
        return Clips(sources, config.clip_frames, config.stride, start_before, config.goal, start_every)

    clips_of(train + held)  # only for its checks: the two splits must agree with each other too
    train_clips = clips_of(train, config.start_every)
    if config.prefer_rare and config.start_every > 1:
        starts = rare_starts(train_clips)
        if starts is not None:
            train_clips.keep_starts(starts)
            note("  most frames repeat exactly, so clips are taken more densely where the frames are rare")
    if config.sliding:
        train_clips = SlidingClips(train_clips, context)
    choices = choices_of(train + held)
    if choices > MAX_CHOICES:
        raise InputError(f"{config.path} has over {MAX_CHOICES} discrete actions. If amounts, set data.discrete=false.")

    summary = f"  training on {len(train_clips):,} clips at stride {config.stride}"
    if share < 1:
        summary += f", {share:.1%} of those drawn"
    note(f"{summary}; episodes held out: {len(held):,}")
    held_clips = clips_of(held) if held else None
    return Dataset(name, share, config, train_clips, held_clips, choices)


class Mixture:
    """One or more data sets, as a single stream of training clips."""

    def __init__(
        self,
        config: DataConfig,
        size: Size,
        context: int = 1,
        endings: bool = False,
        history: dict[str, Any] | None = None,
    ) -> None:
        """`history` is what `Mixture.history` returned earlier in the run."""
        ranks.on_rank0(lambda: prune(Path(config.cache).expanduser()))
        self.datasets: list[Dataset] = []
        self.added_episodes = 0  # to train on, since `history`, and only if the config allows any
        for number, (name, (probability, own_config)) in enumerate(config.parts().items()):
            earlier = history["splits"][number] if history else None
            dataset = load_dataset(name, probability, own_config, size, context, endings, earlier)
            self.datasets.append(dataset)
            if earlier is not None and config.add_episodes and own_config.path != PUSHING:
                self.added_episodes += max(len(dataset.train.sources) - len(earlier["train"]), 0)
        self.size = size
        self.level = LEVELS.get(config.augment)  # None without augmentation
        cdf = np.cumsum([dataset.share for dataset in self.datasets])
        self.edges = cdf[:-1]  # where 0..1 is cut into one interval per data set

    def __len__(self) -> int:
        return sum(len(dataset.train) for dataset in self.datasets)

    def draw(self, index: int, rng: np.random.Generator) -> tuple[Dataset, int]:
        """Return the data set and the clip for training example `index`.

        With one data set the clip is `index` itself, so an epoch sees each clip once. With several, the data set is
        sampled by weight and the clip uniformly.
        """
        if len(self.datasets) == 1:
            return self.datasets[0], index
        chosen = self.edges.searchsorted(rng.random(), side="right")
        dataset = self.datasets[chosen]
        clip_index = int(rng.integers(len(dataset.train)))
        return dataset, clip_index

    def clip(self, dataset: Dataset, index: int, rng: np.random.Generator, frames: Any = slice(None)) -> Tensor:
        """Return the chosen `frames` of a training clip as uint8 [T, H, W, 3], augmented if the config says so."""
        clip = dataset.train.stored([index])[0, frames]
        if self.level is None:
            return clip
        camera = dataset.config.camera
        size = view_size(height_and_width(self.size), camera)
        augmented = augment_views(as_floats(clip), view_count(camera), self.level, size, rng)  # [T, 3, H, W] in 0..1
        return augmented.mul_(255).round_().byte().movedim(1, 3)

    def history(self) -> dict[str, Any]:
        """Return which episodes of each data set are trained on and held out, for a checkpoint to record."""
        splits = []
        for dataset in self.datasets:
            held = dataset.held.sources if dataset.held else []
            splits.append({"train": _content_hashes(dataset.train.sources), "held": _content_hashes(held)})
        return {"splits": splits}

    def hashes(self) -> dict[str, str]:
        """Return what must be the same when a run resumes. Older checkpoints have only the first."""
        sources = [source for dataset in self.datasets for source in dataset.train.sources]
        fingerprints = [f"{source.identity.fingerprint} {source.length} " for source in sources]
        return {
            "episodes": hash_of(*fingerprints, digits=64),
            "episodes' frames, rewards, ends or states": hash_of(*_content_hashes(sources), digits=64),
        }


def _content_hashes(sources: Sequence[Source]) -> list[str]:
    return [source.identity.content for source in sources if source.identity.content]  # a generated episode has none
