"""From a path to Sources: find the episodes, split them, decode them into the cache, and say what was found.

Training, eval.py and the environments all get their episodes from `sources_at`.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ... import ranks
from ...data.cameras import view_count, view_size
from ...data.episodes import Entry, Reading, Sides
from ...data.find import find_episodes, nothing_readable
from ...data.frame_arrays import Size, height_and_width
from ...data.pushing import PUSHING
from ...messages import InputError, note
from .augment import LEVELS
from .cache import find_cached, load_sources, prune
from .config import DataConfig
from .sources import Source, absorbing, pushing_sources
from .split import HeldOut, Split, choose_episodes, find_groups, keep_split, keep_together

PUSHING_EPISODES = 4000  # to train on, unless data.max_episodes is set
PUSHING_EXTRA_FRAMES = 24
PUSHING_PLAYERS = 0.4
MAX_SKIPPED_SHOWN = 20
MAX_READINGS_SHOWN = 10


def reading_of(settings: Any) -> Reading:
    """Return the reading options of a DataConfig, or those that a model recorded for its data set."""
    options = {key: getattr(settings, key) for key in Reading._fields}
    return Reading(**options)


def choices_of(sources: Sequence[Source]) -> int:
    """Return the number of discrete actions. It is 0 if any episode's are continuous, since then all count as such."""
    if not all(source.choices for source in sources):
        return 0
    return max(source.choices for source in sources)


def without_previews(readable: Sequence[Source]) -> Sequence[Source]:
    """Return the episodes that have actions if at least half of them do, and otherwise all."""
    with_actions = [source for source in readable if source.action_size > 0]
    return with_actions if 2 * len(with_actions) >= len(readable) else readable


def usable(path: str, loaded: Sequence[Source | str], shortest: int) -> list[Source | None]:
    """Return `loaded` with None for each episode that must be skipped, and print what was found at `path`.

    An episode is skipped if it couldn't be read, if it has no actions where at least half of them do (as with a
    preview GIF), or if it has fewer than `shortest` frames.
    """
    readable = [source for source in loaded if isinstance(source, Source)]
    if not readable:
        raise nothing_readable(str(loaded[0]), len(loaded))

    candidates = without_previews(readable)
    needs_actions = all(source.action_size > 0 for source in candidates)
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
    extras = {
        "end flags": sum(1 for source in sources if source.terminated),
        "states": sum(1 for source in sources if source.states),
        "an instruction": sum(1 for source in sources if source.instruction),
    }
    if any(extras.values()):
        note("  " + ", ".join(f"{count:,} with {what}" for what, count in extras.items() if count))

    readings = Counter(source.about for source in sources).most_common()
    for about, count in readings[:MAX_READINGS_SHOWN]:
        note(f"  {count:,} × {about}")
    if len(readings) > MAX_READINGS_SHOWN:
        note(f"  and {len(readings) - MAX_READINGS_SHOWN:,} more combinations of format, camera, size and columns")
    notes = Counter(text for source in sources for text in source.notes)
    for text, count in notes.most_common(MAX_SKIPPED_SHOWN):
        note(f"  in {count:,} of them, {text}")
    for reason in skipped[:MAX_SKIPPED_SHOWN]:
        note(f"  skipped {reason}")
    if len(skipped) > MAX_SKIPPED_SHOWN:
        note(f"  skipped {len(skipped) - MAX_SKIPPED_SHOWN:,} more")


class Found(NamedTuple):
    """The episodes at a path."""

    train: list[Source]  # the usable ones to train on
    test: list[Source]  # the other usable ones: to validate on, to score, or to start rollouts from
    readable: list[Source]  # all that could be read, usable or not
    skipped: int  # how many were unreadable or unusable


def _pushing_training_sources(config: DataConfig, frames: int, size: Size) -> list[Source]:
    """A sliding model needs longer episodes, to take distant contexts from, and all that a player may do in them."""
    count = config.max_episodes or PUSHING_EPISODES
    if not config.sliding:
        return pushing_sources(count, frames, size, held_out=False)
    return pushing_sources(count, frames + PUSHING_EXTRA_FRAMES, size, held_out=False, players=PUSHING_PLAYERS)


def sources_at(
    path: str | Path,
    reading: Reading,
    size: Size,
    cache: Path,
    *,
    clip_span: Callable[[Sequence[Source]], int],
    pushing_episodes: int,
    training: DataConfig | None = None,
    shared: bool = True,
    scored: HeldOut | None = None,
    past_endings: int = 0,
    earlier: Split | None = None,
) -> Found:
    """Return the episodes at `path`, with frames of `size`. Files are decoded into the folder `cache`.

    `clip_span` returns how many frames an episode needs. It is given the readable episodes, so that a caller can fit
    its clips to them, or none if they are still to be generated. The pushing world generates `pushing_episodes` test
    episodes of exactly that length: one clip each, since overlapping clips teach less.

    Without a `training` config, every episode is a test episode. If `shared`, every rank must call this.
    A training episode that terminated is continued for `past_endings` steps (see `absorbing`). The episodes of an
    `earlier` split stay on their sides.

    With `scored`, the caller promises to use only those episodes, if any is there. The others may then come at the
    size that training cached them at, and are not decoded again.
    """
    size = view_size(height_and_width(size), reading.camera)  # from here on, of one camera
    train_size = size
    if training is not None and training.augment in LEVELS:
        train_size = LEVELS[training.augment].enlarged(size)  # to leave room for the random crop

    if path == PUSHING:
        if view_count(reading.camera) > 1:
            raise InputError("the pushing world has one camera, and several are asked for")
        frames = clip_span([])
        train = []
        if training is not None:
            train = _pushing_training_sources(training, frames, train_size)
        test = pushing_sources(pushing_episodes, frames, size, held_out=True)
        if training is not None:
            _print_summary(PUSHING, train + test, skipped=[])
        return Found(train, test, readable=train + test, skipped=0)

    root, entries = find_episodes(path, reading.camera)
    if training is not None and not training.lerobot_split:
        entries = [entry._replace(held_out=None) if entry.layout.startswith("LeRobot") else entry for entry in entries]
    files = _Files(str(path), entries, reading, cache, shared)
    if training is None:
        return _test_episodes(files, size, clip_span, scored)
    train_indices, held_indices = choose_episodes(root, entries, training)

    # Decode, then move copies and views to one side. With augmentation, that changes the size that they need.
    train_sides = (size, train_size)
    held_sides = (size, size)
    loaded = files.load(dict.fromkeys(train_indices, train_sides) | dict.fromkeys(held_indices, held_sides))
    split_notes = []
    if held_indices and all(entries[index].held_out for index in held_indices):
        split_notes.append("the data set's own validation split is held out")
    regrouped = train_indices
    if training.group_copies:
        regrouped = _regroup(entries, _readable(loaded), train_indices, split_notes)
    if earlier is not None:
        regrouped = keep_split(earlier, root, entries, _readable(loaded), regrouped, training)
    loaded |= files.load(dict.fromkeys(regrouped - train_indices, train_sides))
    loaded |= files.load(dict.fromkeys(train_indices - regrouped, held_sides))
    train_indices = regrouped

    reward = _constant_reward(list(_readable(loaded).values()))
    if reward is not None:
        split_notes.append(f"every reward is {reward:g}, so rewards alone can't tell good actions from bad ones")
    for index, readable_source in _readable(loaded).items():
        extra_steps = past_endings if index in train_indices else 0
        if training.pad_endings:
            extra_steps = max(extra_steps, clip_span([readable_source]) - readable_source.length)
        if extra_steps:
            loaded[index] = absorbing(readable_source, extra_steps)

    readable = list(_readable(loaded).values())
    kept = usable(files.path, list(loaded.values()), clip_span(readable))
    for text in split_notes:
        note(f"  {text}")
    train = []
    test = []
    for index, source in zip(loaded, kept, strict=True):
        if source is None:
            continue
        if index in train_indices:
            train.append(source)
        else:
            test.append(source)
    return Found(train, test, readable, skipped=kept.count(None))


def _constant_reward(sources: Sequence[Source]) -> float | None:
    """Return the reward of every step, or None if there are none or they differ."""
    seen: set[float] = set()
    for source in sources:
        if source.has_rewards:
            seen.update(source.steps(slice(None))[:, -1].tolist())
        if len(seen) > 1:
            return None
    return seen.pop() if seen else None


class _Files(NamedTuple):
    """The episodes that were found at a path, and how to load them."""

    path: str
    entries: list[Entry]
    reading: Reading
    cache: Path
    shared: bool

    def load(self, sides: dict[int, Sides]) -> dict[int, Source | str]:
        """Load the entries that `sides` gives a size for. Return each one's Source or error, by its index."""
        indices = sorted(sides)  # in order, so that a video of many episodes is decoded once
        jobs = [(self.entries[index], sides[index]) for index in indices]
        return dict(zip(indices, load_sources(jobs, self.reading, self.cache, self.shared), strict=True))


def _readable(loaded: dict[int, Source | str]) -> dict[int, Source]:
    return {index: source for index, source in loaded.items() if isinstance(source, Source)}


def _test_episodes(
    files: _Files, size: tuple[int, int], clip_span: Callable[[Sequence[Source]], int], scored: HeldOut | None
) -> Found:
    """Return every episode as a test episode. The arguments are those of `sources_at`."""
    if files.shared:  # for a training run, Mixture prunes once for all its data sets
        ranks.on_rank0(lambda: prune(files.cache))
    exact: Sides = (size, size)
    sides = dict.fromkeys(range(len(files.entries)), exact)
    if scored is not None:
        for index, entry in enumerate(files.entries):
            sides[index] = _sides_in_cache(entry, files.reading, size, files.cache, scored)
    loaded = files.load(sides)

    readable = list(_readable(loaded).values())
    kept = usable(files.path, list(loaded.values()), clip_span(readable))
    test = {index: source for index, source in enumerate(kept) if source is not None}
    if scored is not None and not any(scored.has(source) for source in test.values()):  # then all will be scored
        test |= _readable(files.load({index: exact for index in test if sides[index] != exact}))
    return Found([], list(test.values()), readable, skipped=kept.count(None))


def _sides_in_cache(entry: Entry, reading: Reading, size: tuple[int, int], cache: Path, scored: HeldOut) -> Sides:
    """Return the larger size at which training with augmentation cached an episode that won't be scored, if it did."""
    for level in LEVELS.values():
        larger = (size, level.enlarged(size))
        with suppress(InputError):  # it is reported when the episode is loaded
            source = find_cached(entry, reading, larger, cache)
            if source is not None and not scored.has(source):
                return larger
    return (size, size)


def _regroup(entries: Sequence[Entry], sources: dict[int, Source], train: set[int], notes: list[str]) -> set[int]:
    """Return the training episodes once copies and views are on one side of the split. Any are mentioned in `notes`."""
    groups = find_groups(entries, sources)
    held = sources.keys() - train
    if not groups or not held:
        return train

    first, second = groups[0][:2]
    count = sum(len(group) for group in groups)
    outcome = "Each such group is on one side of the split"
    if len(groups[0]) == len(sources):
        outcome = "There are no others, so validation scores what training has seen"
    example = f"{sources[first].name} and {sources[second].name}"
    notes.append(f"{count:,} episodes are copies or views of each other, such as {example}. {outcome}")

    own = {index for index in held if entries[index].held_out}
    held = keep_together(groups, train & sources.keys(), held, own)
    return (train | sources.keys()) - held
