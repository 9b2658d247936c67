"""From a config to training data: read each data set, hold some episodes out, say what was found, and mix them."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from ...data.episodes import Entry, Reading, evenly
from ...data.find import find_episodes
from ...data.pushing import PUSHING
from ...formats.pictures import as_floats
from ...messages import InputError, note
from .augment import LEVELS, augment
from .clips import Clips, span
from .config import DataConfig
from .sources import Source, load_sources, pushing_sources

PUSHING_EPISODES = 4000
MAX_CHOICES = 1024
MOST_NAMED = 20  # of the skipped episodes


def reading_of(settings: Any) -> Reading:
    """From a config, or from what a model recorded of it."""
    return Reading(*(getattr(settings, key) for key in Reading._fields))


def hold_out(root: Path, entries: Sequence[Entry], share: float, rule: str) -> set[int]:
    """The numbers of the entries to validate on: at least one, unless there is only one to train on."""
    if not share or len(entries) < 2:
        return set()
    if 0 < len(said := {n for n, entry in enumerate(entries) if entry.held_out}) < len(entries):
        return said
    if rule == "last":  # of each folder or container, so that every task has some
        folders = defaultdict(list)
        for number, entry in enumerate(entries):
            folders[entry.path if entry.part else entry.path.parent].append(number)
        groups = [group for group in folders.values() if len(group) > 1] or [list(range(len(entries)))]
        return {n for group in groups for n in group[-min(max(round(share * len(group)), 1), len(group) - 1) :]}
    # An episode's side follows from its own name, so adding or removing others doesn't move it.
    names = (f"{entry.path.relative_to(root).as_posix()} {entry.part}".encode(errors="replace") for entry in entries)
    draws = np.array([int.from_bytes(hashlib.sha256(name).digest()[:4]) / 2**32 for name in names])
    return set(draws.argsort()[: np.clip((draws < share).sum(), 1, len(entries) - 1)].tolist())


def usable(path: str, loaded: Sequence[Source | str], shortest: int) -> list[Source | None]:
    """Say what was found at `path`, and put None in the place of each episode that has to be skipped."""
    good = [source for source in loaded if isinstance(source, Source)]
    if not good:
        others = f" No other of the {len(loaded)} episodes can be read either." if len(loaded) > 1 else ""
        raise InputError(f"{loaded[0]}{others}")
    driven = sum(source.action_size > 0 for source in good) * 2 >= len(good)
    longest = max(source.length for source in good if source.action_size or not driven)

    def fault(source: Source | str) -> str | None:
        if isinstance(source, str):
            return source
        if driven and not source.action_size:  # as a preview among the episodes is
            return f"{source.name} has no actions, and the others do"
        if source.length < shortest <= longest:  # if all are short, that is an error of its own
            return f"{source.name} has {source.length} frames, and a clip needs {shortest}"
        return None

    kept = [source if isinstance(source, Source) and not fault(source) else None for source in loaded]
    sources, faults = [source for source in kept if source], list(filter(None, map(fault, loaded)))
    first, choices = sources[0], choices_of(sources)
    actions = f"{choices} discrete actions" if choices else f"actions of size {first.action_size}"
    note(
        f"{path}: {len(sources):,} episodes, {sum(source.length for source in sources):,} frames,"
        f" {actions if first.action_size else 'no actions'}, {'no ' * (not first.has_rewards)}rewards"
    )
    for about, count in Counter(source.about for source in sources).most_common(5):
        note(f"  {count:,} × {about}")
    for text in faults[:MOST_NAMED]:
        note(f"  skipped {text}")
    if len(faults) > MOST_NAMED:
        note(f"  skipped {len(faults) - MOST_NAMED:,} more")
    return kept


def choices_of(sources: Sequence[Source]) -> int:
    """How many discrete actions there are. 0 if any episode's are continuous, as then all are."""
    return max(source.choices for source in sources) if all(source.choices for source in sources) else 0


class Dataset(NamedTuple):
    name: str
    share: float  # of the clips drawn
    config: DataConfig
    train: Clips
    held: Clips | None  # None if no episode can be spared
    choices: int


def load_dataset(name: str, share: float, config: DataConfig, size: int) -> Dataset:
    assert config.path
    frames = span(config.clip_frames, config.stride, config.goal)
    side = LEVELS[config.augment].side(size) if config.augment in LEVELS else size
    if config.path == PUSHING:  # one clip an episode: overlapping clips teach less
        train = pushing_sources(config.max_episodes or PUSHING_EPISODES, frames, side, held_out=False)
        held = pushing_sources(config.val_examples, frames, size, held_out=True)
        usable(PUSHING, train + held, frames)
    else:
        root, entries = find_episodes(config.path, config.camera)
        spared = hold_out(root, entries, config.holdout, config.split)
        others, most = [n for n in range(len(entries)) if n not in spared], config.max_episodes or len(entries)
        numbers = [others[i] for i in evenly(len(others), most)]
        numbers += np.array(sorted(spared), int)[evenly(len(spared), max(most, config.val_examples))].tolist()
        numbers.sort()  # so that a video of many episodes is decoded once
        jobs = [(entries[n], (size, size if n in spared else side)) for n in numbers]
        kept = usable(config.path, load_sources(jobs, reading_of(config), Path(config.cache).expanduser()), frames)
        train = [source for n, source in zip(numbers, kept, strict=True) if source and n not in spared]
        held = [source for n, source in zip(numbers, kept, strict=True) if source and n in spared]
    if not train:
        train, held = held, []
    shape = config.clip_frames, config.stride, config.start_before, config.goal
    Clips(train + held, *shape)  # the two sets must agree with each other too
    clips, choices = Clips(train, *shape), choices_of(train + held)
    if choices > MAX_CHOICES:
        raise InputError(f"{config.path} has over {MAX_CHOICES} discrete actions. If amounts, set data.discrete=false.")
    drawn = f", {share:.1%} of those drawn" if share < 1 else ""
    note(f"  training on {len(clips):,} clips at stride {config.stride}{drawn}; episodes held out: {len(held):,}")
    return Dataset(name, share, config, clips, Clips(held, *shape) if held else None, choices)


class Mixture:
    """One data set or several, as one stream of clips."""

    def __init__(self, config: DataConfig, size: int) -> None:
        self.datasets = [load_dataset(name, *part, size) for name, part in config.parts().items()]
        self.size, self.level = size, LEVELS.get(config.augment)
        self.edges = np.cumsum([dataset.share for dataset in self.datasets])[:-1]

    def __len__(self) -> int:
        return sum(len(dataset.train) for dataset in self.datasets)

    def draw(self, index: int, rng: np.random.Generator) -> tuple[Dataset, int]:
        """A data set and one of its clips. A lone one is gone through in epochs; several are drawn from by weight."""
        if len(self.datasets) == 1:
            return self.datasets[0], index
        dataset = self.datasets[self.edges.searchsorted(rng.random(), side="right")]
        return dataset, int(rng.integers(len(dataset.train)))

    def clip(self, dataset: Dataset, index: int, rng: np.random.Generator, frames: Any = slice(None)) -> Tensor:
        """The `frames` of a training clip, uint8 [T, H, W, 3]."""
        clip = dataset.train.stored([index])[0, frames]
        if self.level:
            clip = augment(as_floats(clip), self.level, self.size, rng).mul_(255).round_().byte().movedim(1, 3)
        return clip

    def fingerprint(self) -> str:
        """The same after the files have moved, and other if an episode was added, removed or replaced."""
        total = hashlib.sha256()
        for source in (source for dataset in self.datasets for source in dataset.train.sources):
            total.update(f"{source.fingerprint} {source.length} ".encode())
        return total.hexdigest()
