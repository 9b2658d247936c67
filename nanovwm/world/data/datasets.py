"""Turn a path or a `[data]` config into clips: load the episodes, split them into train and validation, and mix them.

`sources_at` returns the episodes at a path, for training, evaluation and the Gymnasium environment alike.
`load_dataset` cuts one data set into clips, and `Mixture` samples clips from one or more data sets by weight.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...data.episodes import Entry, Reading, evenly
from ...data.find import find_episodes, nothing_readable
from ...data.pushing import PUSHING
from ...formats.pictures import as_floats
from ...messages import InputError, note
from .augment import LEVELS, augment
from .clips import Clips, span
from .config import DataConfig
from .sources import Source, load_sources, pushing_sources

PUSHING_EPISODES = 4000  # to train on, unless data.max_episodes is set
MAX_CHOICES = 1024  # discrete actions
MAX_SKIPPED_SHOWN = 20


def reading_of(settings: Any) -> Reading:
    """Return the reading options of a DataConfig, or those that a model recorded for its data set."""
    options = {key: getattr(settings, key) for key in Reading._fields}
    return Reading(**options)


def choices_of(sources: Sequence[Source]) -> int:
    """Return the number of discrete actions. It is 0 if any episode's are continuous, since then all count as such."""
    if not all(source.choices for source in sources):
        return 0
    return max(source.choices for source in sources)


# The validation split


def hold_out(root: Path, entries: Sequence[Entry], share: float, rule: str) -> set[int]:
    """Return the indices of the validation episodes, which are about the fraction `share` of the entries.

    A data set's own split wins over `rule`. At least one episode is held out and at least one is left to train on,
    unless `share` is 0 or there is only one.
    """
    if share == 0 or len(entries) < 2:
        return set()
    own_split = {index for index, entry in enumerate(entries) if entry.held_out}
    if 0 < len(own_split) < len(entries):
        return own_split
    if rule == "last":
        return _hold_out_last(entries, share)
    return _hold_out_hashed(root, entries, share)


def _hold_out_last(entries: Sequence[Entry], fraction: float) -> set[int]:
    """Hold out the last episodes of each folder or container, so that every task has some."""
    by_parent = defaultdict(list)
    for index, entry in enumerate(entries):
        parent = entry.path if entry.part else entry.path.parent
        by_parent[parent].append(index)
    groups = [group for group in by_parent.values() if len(group) > 1]
    if not groups:  # every episode has a folder of its own
        groups = [list(range(len(entries)))]

    held_out = set()
    for group in groups:
        count = round(fraction * len(group))
        count = min(max(count, 1), len(group) - 1)
        held_out.update(group[-count:])
    return held_out


def _hold_out_hashed(root: Path, entries: Sequence[Entry], fraction: float) -> set[int]:
    """Hold out the episodes whose names hash low, so that adding or removing an episode doesn't move the others."""
    hashes = np.zeros(len(entries))  # uniform in 0..1
    for index, entry in enumerate(entries):
        name = f"{entry.path.relative_to(root).as_posix()} {entry.part}"
        digest = hashlib.sha256(name.encode(errors="replace")).digest()
        hashes[index] = int.from_bytes(digest[:4]) / 2**32
    count = (hashes < fraction).sum()
    count = np.clip(count, 1, len(entries) - 1)
    return set(hashes.argsort()[:count].tolist())


def _choose_episodes(root: Path, entries: Sequence[Entry], config: DataConfig) -> tuple[set[int], set[int]]:
    """Return the indices of the training and validation episodes to decode, within `config.max_episodes`."""
    held_out = hold_out(root, entries, config.holdout, config.split)
    train = [index for index in range(len(entries)) if index not in held_out]
    held = sorted(held_out)
    max_train = config.max_episodes or len(entries)
    max_held = max(max_train, config.val_examples)
    chosen_train = {train[i] for i in evenly(len(train), max_train)}
    chosen_held = {held[i] for i in evenly(len(held), max_held)}
    return chosen_train, chosen_held


# Skipping episodes


def usable(path: str, loaded: Sequence[Source | str], shortest: int) -> list[Source | None]:
    """Return `loaded` with None for each episode that must be skipped, and print what was found at `path`.

    An episode is skipped if it couldn't be read, if it has no actions where at least half of them do (as with a
    preview GIF), or if it has fewer than `shortest` frames.
    """
    readable = [source for source in loaded if isinstance(source, Source)]
    if not readable:
        raise nothing_readable(str(loaded[0]), len(loaded))

    with_actions = [source for source in readable if source.action_size > 0]
    needs_actions = 2 * len(with_actions) >= len(readable)
    candidates = with_actions if needs_actions else readable
    # If every episode is too short, none is skipped here: Clips raises an error that says what to change.
    some_are_long_enough = any(source.length >= shortest for source in candidates)

    kept: list[Source | None] = []
    reasons = []
    for source in loaded:
        if isinstance(source, str):
            reason = source
        elif needs_actions and source.action_size == 0:
            reason = f"{source.name} has no actions, and the others do"
        elif some_are_long_enough and source.length < shortest:
            reason = f"{source.name} has {source.length} frames, and a clip needs {shortest}"
        else:
            kept.append(source)
            continue
        kept.append(None)
        reasons.append(reason)
    _print_summary(path, [source for source in kept if source is not None], reasons)
    return kept


def _print_summary(path: str, sources: Sequence[Source], skipped: Sequence[str]) -> None:
    first = sources[0]
    choices = choices_of(sources)
    if first.action_size == 0:
        actions = "no actions"
    elif choices:
        actions = f"{choices} discrete actions"
    else:
        actions = f"actions of size {first.action_size}"
    rewards = "rewards" if first.has_rewards else "no rewards"
    frames = sum(source.length for source in sources)
    note(f"{path}: {len(sources):,} episodes, {frames:,} frames, {actions}, {rewards}")

    for about, count in Counter(source.about for source in sources).most_common(5):
        note(f"  {count:,} × {about}")
    notes = Counter(text for source in sources for text in source.notes)
    for text, count in notes.most_common(MAX_SKIPPED_SHOWN):
        note(f"  in {count:,} of them, {text}")
    for reason in skipped[:MAX_SKIPPED_SHOWN]:
        note(f"  skipped {reason}")
    if len(skipped) > MAX_SKIPPED_SHOWN:
        note(f"  skipped {len(skipped) - MAX_SKIPPED_SHOWN:,} more")


# From a path to sources


class Found(NamedTuple):
    """The episodes at a path."""

    train: list[Source]  # the usable ones to train on
    test: list[Source]  # the other usable ones: to validate on, to score, or to start rollouts from
    readable: list[Source]  # all that could be read, usable or not
    skipped: int  # how many were unreadable or unusable


def sources_at(
    path: str | Path,
    reading: Reading,
    size: int,
    cache: Path,
    *,
    clip_span: Callable[[Sequence[Source]], int],
    pushing_episodes: int,
    training: DataConfig | None = None,
    shared: bool = True,
) -> Found:
    """Return the episodes at `path`, with frames of `size` pixels a side. Files are decoded into the folder `cache`.

    `clip_span` returns how many frames an episode needs. It is given the readable episodes, so that a caller can fit
    its clips to them, or none if they are still to be generated. The pushing world generates `pushing_episodes` test
    episodes of exactly that length: one clip each, since overlapping clips teach less.

    Without a `training` config, every episode is a test episode. If `shared`, every rank must call this.
    """
    train_size = size
    if training is not None and training.augment in LEVELS:
        train_size = LEVELS[training.augment].side(size)  # larger, to leave room for the random crop

    if path == PUSHING:
        frames = clip_span([])
        train = []
        if training is not None:
            train = pushing_sources(training.max_episodes or PUSHING_EPISODES, frames, train_size, held_out=False)
        test = pushing_sources(pushing_episodes, frames, size, held_out=True)
        if training is not None:
            _print_summary(PUSHING, train + test, skipped=[])
        return Found(train, test, readable=train + test, skipped=0)

    root, entries = find_episodes(path, reading.camera)
    train_indices: set[int] = set()
    test_indices = set(range(len(entries)))
    if training is not None:
        train_indices, test_indices = _choose_episodes(root, entries, training)
    indices = sorted(train_indices | test_indices)  # in order, so that a video of many episodes is decoded once
    jobs = []
    for index in indices:
        max_side = train_size if index in train_indices else size
        jobs.append((entries[index], (size, max_side)))

    loaded = load_sources(jobs, reading, cache, shared)
    readable = [source for source in loaded if isinstance(source, Source)]
    kept = usable(str(path), loaded, clip_span(readable))
    train = []
    test = []
    for index, source in zip(indices, kept, strict=True):
        if source is None:
            continue
        if index in train_indices:
            train.append(source)
        else:
            test.append(source)
    return Found(train, test, readable, skipped=kept.count(None))


# From sources to training clips


class Dataset(NamedTuple):
    """One data set, cut into training and validation clips."""

    name: str
    share: float  # the probability that a training clip comes from this data set
    config: DataConfig
    train: Clips
    held: Clips | None  # the validation clips, or None if no episode can be spared
    choices: int  # the number of discrete actions, or 0


def load_dataset(name: str, share: float, config: DataConfig, size: int) -> Dataset:
    """Return the data set at `config.path`, and print a summary of it. Every rank must call this."""
    assert config.path
    found = sources_at(
        config.path,
        reading_of(config),
        size,
        Path(config.cache).expanduser(),
        clip_span=lambda _: span(config.clip_frames, config.stride, config.goal),
        pushing_episodes=config.val_examples,
        training=config,
    )
    train = found.train
    held = found.test
    if not train:  # every training episode was skipped, so none can be spared for validation
        train = held
        held = []

    def clips_of(sources: Sequence[Source]) -> Clips:
        return Clips(sources, config.clip_frames, config.stride, config.start_before, config.goal)

    clips_of(train + held)  # only for its checks: the two splits must agree with each other too
    train_clips = clips_of(train)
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

    def __init__(self, config: DataConfig, size: int) -> None:
        self.datasets: list[Dataset] = []
        for name, (probability, own_config) in config.parts().items():
            self.datasets.append(load_dataset(name, probability, own_config, size))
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
        augmented = augment(as_floats(clip), self.level, self.size, rng)  # [T, 3, H, W] in 0..1
        return augmented.mul_(255).round_().byte().movedim(1, 3)

    def fingerprint(self) -> str:
        """Return a hash of the training episodes. It changes if one is added, removed or replaced, but not moved."""
        digest = hashlib.sha256()
        for dataset in self.datasets:
            for source in dataset.train.sources:
                digest.update(f"{source.fingerprint} {source.length} ".encode())
        return digest.hexdigest()
