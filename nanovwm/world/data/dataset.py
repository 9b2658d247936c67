"""Turn a `[data]` config into training and validation clips. loading.py gives the episodes.

`load_dataset` cuts one data set into clips, and `Mixture` samples clips from one or more data sets by weight.
"""

import copy
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ... import ranks
from ...data.cameras import view_count, view_size
from ...data.episodes import MAX_CHOICES
from ...data.frame_arrays import Size, height_and_width
from ...data.identity import Identity, hash_of
from ...data.pushing import PUSHING
from ...formats.pictures import as_floats
from ...messages import InputError, note
from ...models.spaces import Metadata
from .augment import LEVELS, augment_views
from .cache import prune
from .clips import Clips, SlidingClips, rare_starts
from .config import DataConfig
from .lineage import NO_ANCESTORS, Lineage
from .loading import choices_of, training_sources
from .on_demand import Conversion, OnDemand
from .sources import Source
from .split import Split, lost_episodes


class Dataset(NamedTuple):
    """One data set, cut into training and validation clips."""

    name: str
    share: float  # the probability that a training clip comes from this data set
    config: DataConfig
    train: Clips
    held: Clips | None  # the validation clips, or None if no episode can be spared
    choices: int  # the number of discrete actions, or 0
    on_demand: OnDemand | None = None  # of a large data set. `train` and `held` are then a sample of it

    @property
    def examples(self) -> int:
        """The number of training examples in an epoch."""
        return len(self.on_demand or self.train)

    def pick(self, example: int, rng: np.random.Generator) -> tuple["Dataset", int]:
        """Return this data set with clips that hold a training example as its `train`, and the index there."""
        if self.on_demand is None:
            return self, example
        clips, index = self.on_demand.pick(example, rng)
        return self._replace(train=clips), index

    def convert(self, conversion: Conversion) -> None:
        """Pass all episodes through `conversion`, those that are still to be decoded too."""
        for clips in filter(None, (self.train, self.held)):
            clips.sources[:] = conversion(clips.sources)  # in place, since sliding clips share the list
        if self.on_demand:
            self.on_demand.conversions.append(conversion)

    def split(self) -> Split:
        """Return which episodes are trained on and held out. Those that aren't decoded yet go by their keys."""
        held = self.held.sources if self.held else []
        split = {"train": _content_hashes(self.train.sources), "held": _content_hashes(held)}
        if self.on_demand:
            split |= {"sample": self.on_demand.rest.sample_keys, "rest": list(self.on_demand.rest.keys.values())}
        return split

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
    states: bool = False,
    ancestors: Lineage = NO_ANCESTORS,
) -> Dataset:
    """Return the data set at `config.path`, and print a summary of it. Every rank must call this.

    `context` is the tokenizer's number of context frames. With `endings`, training clips may run past an ending.
    The episodes of an `earlier` split stay on their sides, and so do those that the model's `ancestors` used.
    With `states`, those decoded on demand must have states.
    """
    future_steps = (config.clip_frames - context) * config.stride
    past_endings = future_steps - 1 if endings else 0  # so the last clip's first predicted step is the ending
    train, held, rest = training_sources(config, size, past_endings, earlier, ancestors)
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
        if starts is not None and rest is not None:
            note("  most frames repeat exactly. With data.on_demand=false, the rare ones would get more clips")
        elif starts is not None:
            train_clips.keep_starts(starts)
            note("  most frames repeat exactly, so clips are taken more densely where the frames are rare")
    if config.sliding:
        train_clips = SlidingClips(train_clips, context)
    choices = choices_of(train + held)
    if choices > MAX_CHOICES:
        raise InputError(f"{config.path} has over {MAX_CHOICES} discrete actions. If amounts, set data.discrete=false.")

    on_demand = None
    summary = f"  training on {len(train_clips):,} clips at stride {config.stride}"
    if rest is not None:
        on_demand = OnDemand(train_clips, rest, choices, states)
        summary += f", and on {len(rest.keys):,} more episodes that are decoded as they are needed"
    if share < 1:
        summary += f", {share:.1%} of those drawn"
    note(f"{summary}; episodes held out: {len(held):,}")
    held_clips = clips_of(held) if held else None
    return Dataset(name, share, config, train_clips, held_clips, choices, on_demand)


class Mixture:
    """One or more data sets, as a single stream of training clips."""

    def __init__(
        self,
        config: DataConfig,
        size: Size,
        context: int = 1,
        endings: bool = False,
        history: dict[str, Any] | None = None,
        states: bool = False,
    ) -> None:
        """`history` is what `Mixture.history` returned earlier in the run, with the model's lineage as "ancestors"."""
        history = history or {}
        self.ancestors = Lineage.of(Metadata(**history["ancestors"])) if "ancestors" in history else NO_ANCESTORS
        ranks.on_rank0(lambda: prune(Path(config.cache).expanduser()))
        self.datasets: list[Dataset] = []
        self.added_episodes = 0  # to train on, since `history`, and only if the config allows any
        # For each data set, the episodes that have been decoded on demand, by their keys. See `note_decoded`.
        self.decoded: list[dict[str, Any]] = []
        for number, (name, (probability, own_config)) in enumerate(config.parts().items()):
            earlier = history["splits"][number] if "splits" in history else None
            # An episode that is also in a data set before this one stays on the side that it has there.
            used = self.lineage() if config.group_copies else self.ancestors
            dataset = load_dataset(name, probability, own_config, size, context, endings, earlier, states, used)
            self.datasets.append(dataset)
            self.decoded.append(dict(earlier.get("decoded", {})) if earlier else {})
            if earlier is not None and config.add_episodes and own_config.path != PUSHING:
                self.added_episodes += _added_episodes(dataset, earlier)
        self.splits = [dataset.split() for dataset in self.datasets]
        if config.group_copies and config.holdout and len(self.datasets) > 1:
            self._keep_sides_apart()
        self.size = size
        self.level = LEVELS.get(config.augment)  # None without augmentation
        cdf = np.cumsum([dataset.share for dataset in self.datasets])
        self.edges = cdf[:-1]  # where 0..1 is cut into one interval per data set

    def _keep_sides_apart(self) -> None:
        """Validate on nothing that a later data set had to train on, and decode no other's validation episode to train.

        Those are the two ways left in which data sets that share episodes could put one on both sides.
        """
        trained = NO_ANCESTORS.after(chain(*self.trained_on().values()), held_out=[])
        for number, dataset in enumerate(self.datasets):
            if dataset.held is None:
                continue
            unseen = [source for source in dataset.held.sources if trained.status(source.identity) != "trained_on"]
            seen = len(dataset.held.sources) - len(unseen)
            if seen:
                note(f"{dataset.name}: {seen:,} of the held-out episodes are not scored, as the mixture trains on them")
                self.datasets[number] = dataset._replace(held=dataset.held.of(unseen, seed=0) if unseen else None)
        lineage = self.lineage()
        for dataset in self.datasets:
            if dataset.on_demand:
                dataset.on_demand.rest = dataset.on_demand.rest._replace(ancestors=lineage)

    def __len__(self) -> int:
        return sum(dataset.examples for dataset in self.datasets)

    def draw(self, index: int, rng: np.random.Generator) -> tuple[Dataset, int]:
        """Return the data set and the clip for training example `index`.

        With one data set the clip is `index` itself, so an epoch sees each clip once. With several, the data set is
        sampled by weight and the clip uniformly.
        """
        if len(self.datasets) == 1:
            return self.datasets[0].pick(index, rng)
        chosen = self.edges.searchsorted(rng.random(), side="right")
        dataset = self.datasets[chosen]
        return dataset.pick(int(rng.integers(dataset.examples)), rng)

    def sample(self) -> "Mixture":
        """Return this mixture without the episodes that are decoded on demand."""
        sample = copy.copy(self)
        sample.datasets = [dataset._replace(on_demand=None) for dataset in self.datasets]
        return sample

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
        for dataset, split, decoded in zip(self.datasets, self.splits, self.decoded, strict=True):
            splits.append(split | ({"decoded": decoded} if dataset.on_demand else {}))
        return {"splits": splits}

    def note_decoded(self) -> None:
        """Add the episodes that have been decoded on demand to `history`. The cache may be gone when a run resumes."""
        for dataset, decoded in zip(self.datasets, self.decoded, strict=True):
            if dataset.on_demand:
                decoded |= dataset.on_demand.decoded(known=decoded)

    def trained_on(self) -> dict[str, list[Identity]]:
        """Return each data set's training episodes: of a large one, those decoded by the last `note_decoded`."""
        identities = {}
        for dataset, decoded in zip(self.datasets, self.decoded, strict=True):
            later = [Identity(content, fingerprint, tuple(copies)) for content, fingerprint, copies in decoded.values()]
            identities[dataset.name] = [source.identity for source in dataset.train.sources] + later
        return identities

    def lineage(self) -> Lineage:
        """Return the lineage of the model that is being trained."""
        lineage = self.ancestors
        for dataset, train in zip(self.datasets, self.trained_on().values(), strict=True):
            held = [source.identity for source in dataset.held.sources] if dataset.held else []
            lineage = lineage.after(train, held, views=dataset.config.group_copies)
        return lineage

    def hashes(self) -> dict[str, str]:
        """Return what must be the same when a run resumes. Older checkpoints have only the first."""
        sources = [source for dataset in self.datasets for source in dataset.train.sources]
        fingerprints = [f"{source.identity.fingerprint} {source.length} " for source in sources]
        fingerprints += [dataset.on_demand.hash() for dataset in self.datasets if dataset.on_demand]
        return {
            "episodes": hash_of(*fingerprints, digits=64),
            "episodes' frames, rewards, ends or states": hash_of(*_content_hashes(sources), digits=64),
        }


def _added_episodes(dataset: Dataset, earlier: Split) -> int:
    """Return how many training episodes a data set has gained. Raises if it has lost any that are decoded on demand."""
    now = dataset.split()
    lost = len(set(earlier.get("rest", ())) - set(now.get("rest", ())))
    if lost:
        raise lost_episodes(dataset.config, lost)
    gained = sum(len(now.get(key, ())) - len(earlier.get(key, ())) for key in ("train", "rest"))
    return max(gained, 0)


def _content_hashes(sources: Sequence[Source]) -> list[str]:
    return [source.identity.content for source in sources if source.identity.content]  # a generated episode has none
