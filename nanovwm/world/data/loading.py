"""From a path to Sources: find the episodes, split them, decode them into the cache, and say what was found.

Training gets its episodes from `training_sources`. eval.py gets its own from `sources_at`, and the
environments get theirs from `beginnings_at`.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ... import cores, ranks
from ...data.cameras import view_count, view_size
from ...data.episodes import Camera, Entry, Reading, Sides
from ...data.find import find_episodes, nothing_readable, or_failure
from ...data.frame_arrays import Size, height_and_width
from ...data.old_rules import as_it_was_split
from ...data.pushing import PUSHING
from ...messages import InputError, SetupError, note, progress
from .augment import LEVELS
from .cache import Cache, prune
from .clips import span
from .config import DataConfig
from .lineage import NO_ANCESTORS, Lineage
from .on_demand import LARGE_EPISODES, SAMPLE_EPISODES, Rest, is_large, key_of
from .sources import Source, absorbing, pushing_sources, read_source
from .split import Split, choose_episodes, find_groups, hold_out, inherit_split, keep_split, keep_together

PUSHING_EPISODES = 4000  # to train on, unless data.max_episodes is set
PUSHING_EXTRA_FRAMES = 24
PUSHING_PLAYERS = 0.4
MAX_SKIPPED_SHOWN = 20
MAX_READINGS_SHOWN = 10


def training_sources(
    config: DataConfig,
    size: Size,
    past_endings: int = 0,
    earlier: Split | None = None,
    ancestors: Lineage = NO_ANCESTORS,
) -> tuple[list[Source], list[Source], Rest | None]:
    """Return the usable training and validation episodes at `config.path`. Every rank must call this.

    Of a large data set these are only a sample, and the third result is the rest (see on_demand.py).
    A training episode that terminated is continued for `past_endings` steps (see `absorbing`). The episodes of an
    `earlier` split stay on their sides, and so do those that the model's `ancestors` used.
    """
    assert config.path
    clip_span = span(config.clip_frames, config.stride, config.goal)
    size = _view_size(config.path, size, config.camera)
    train_size = size
    if config.augment in LEVELS:
        train_size = LEVELS[config.augment].enlarged(size)  # to leave room for the random crop
    if config.path == PUSHING:
        return *_pushing_split(config, clip_span, train_size, size), None

    root, entries = find_episodes(config.path, config.camera)
    if config.old_rules:
        entries = [as_it_was_split(entry) for entry in entries]
    if not config.lerobot_split:
        entries = [entry._replace(held_out=None) if entry.layout.startswith("LeRobot") else entry for entry in entries]
    train, held = choose_episodes(root, entries, config)

    cache = Cache(Path(config.cache).expanduser(), entries, reading_of(config))
    train_sides = (size, train_size)
    held_sides = (size, size)
    keys = {index: key_of(root, entries[index]) for index in sorted(train | held)}
    sides = {index: train_sides if index in train else held_sides for index in sorted(keys, key=keys.__getitem__)}
    sample = _sample(cache, sides, keys, train, config, earlier)
    rest = {index: key for index, key in keys.items() if index in train and index not in sample}
    train &= sample

    # Decode, then move copies and views to one side. With augmentation, that changes the size that they need.
    loaded = cache.load({index: sides[index] for index in sample})
    shortest = clip_span if config.pad_endings else 0
    padded = {index: _extended(0, shortest, source) for index, source in _readable(loaded).items()}
    usable = sorted(padded.keys() - _unusable(padded, clip_span).keys())
    notes = []
    regrouped = train
    if held and held.isdisjoint(usable) and not config.old_rules:  # all would be skipped, so choose among the others
        numbers = hold_out(root, [entries[index] for index in usable], config.holdout, config.split)
        regrouped = train - {usable[number] for number in numbers}
    elif held and all(entries[index].held_out for index in held):
        notes.append("the data set's own validation split is held out")
    if config.group_copies:
        regrouped = _regroup(entries, _readable(loaded), regrouped, notes)
    inherited = inherit_split(ancestors, root, entries, _readable(loaded), regrouped, config)
    if inherited != regrouped and earlier is None:
        notes.append(
            "the episodes that a pretrained model or another data set has used stay on their sides of the split"
        )
    surplus = sorted(inherited - regrouped)[: max(len(inherited) - (config.max_episodes or len(entries)), 0)]
    regrouped = inherited
    if earlier is not None:
        regrouped = keep_split(earlier, root, entries, _readable(loaded), regrouped, config, ancestors)
    for index in regrouped.intersection(surplus):  # it can't be held out, and max_episodes leaves it no room
        regrouped.remove(index)
        del loaded[index]
    loaded |= cache.load(dict.fromkeys(regrouped - train, train_sides) | dict.fromkeys(train - regrouped, held_sides))
    train = regrouped

    reward = _constant_reward(list(_readable(loaded).values()))
    if reward is not None:
        notes.append(f"every reward is {reward:g}, so rewards alone can't tell good actions from bad ones")
    readable = _readable(loaded)
    for index, source in readable.items():
        loaded[index] = _extended(past_endings if index in train else 0, shortest, source)

    kept = _usable(_label(config.path, len(sample), len(sides)), loaded, clip_span)
    for text in notes:
        note(f"  {text}")
    train_sources = [kept[index] for index in kept if index in train]
    held_sources = [kept[index] for index in kept if index not in train]
    if len(sample) == len(sides):
        return train_sources, held_sources, None
    guarded = readable.keys() - train if config.group_copies else set()
    sample_keys = sorted(keys[index] for index in sample)
    extended = partial(_extended, past_endings, shortest)
    spared = ancestors if config.holdout else NO_ANCESTORS
    return train_sources, held_sources, Rest(cache, train_sides, rest, sample_keys, readable, guarded, spared, extended)


def _sample(
    cache: Cache,
    sides: Mapping[int, Sides],
    keys: dict[int, str],
    train: set[int],
    config: DataConfig,
    earlier: Split | None,
) -> set[int]:
    """Return the episodes to decode now: all of `sides`, or of a large data set the first few on each side."""
    probed = cache.probe(sides)
    if earlier is not None:  # a run goes on as it began
        earlier_keys = set(earlier.get("sample", ()))
        return {index for index in sides if keys[index] in earlier_keys} or set(sides)
    on_demand = config.on_demand
    if on_demand is None:
        on_demand = is_large([cache.entries[index] for index in sides], probed)
    if not on_demand:
        return set(sides)
    first_train = [index for index in sides if index in train][:SAMPLE_EPISODES]
    first_held = [index for index in sides if index not in train][: math.ceil(config.val_examples / 2)]
    return {*first_train, *first_held}


def _extended(past_endings: int, shortest: int, source: Source) -> Source:
    """Return an episode that terminated with `past_endings` more steps, or with enough to have `shortest` frames."""
    extra_steps = max(past_endings, shortest - source.length)
    return absorbing(source, extra_steps) if extra_steps else source


def _pushing_split(config: DataConfig, frames: int, train_size: Size, size: Size) -> tuple[list[Source], list[Source]]:
    """Return the pushing world's episodes. Each is one clip of `frames`, since overlapping clips teach less."""
    count = config.max_episodes or PUSHING_EPISODES
    if config.sliding:  # it needs longer episodes, to take distant contexts from, and all that a player may do in them
        longer = frames + PUSHING_EXTRA_FRAMES
        train = pushing_sources(count, longer, train_size, held_out=False, players=PUSHING_PLAYERS)
    else:
        train = pushing_sources(count, frames, train_size, held_out=False)
    held = pushing_sources(config.val_examples, frames, size, held_out=True)
    _print_summary(PUSHING, train + held, skipped=[])
    return train, held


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


def _constant_reward(sources: Sequence[Source]) -> float | None:
    """Return the reward of every step, or None if there are none or they differ."""
    seen: set[float] = set()
    for source in sources:
        if source.has_rewards:
            seen.update(source.steps(slice(None))[:, -1].tolist())
        if len(seen) > 1:
            return None
    return seen.pop() if seen else None


class Found(NamedTuple):
    """The episodes at a path, for a model that is already trained."""

    test: list[Source]  # the usable ones: to score, or to start rollouts from
    readable: list[Source]  # all that could be read, usable or not
    skipped: int  # how many were unreadable or unusable


def sources_at(
    path: str | Path,
    reading: Reading,
    size: Size,
    folder: Path,
    *,
    clip_span: Callable[[Sequence[Source]], int],
    pushing_episodes: int,
    scored: Callable[[Source], bool] | None = None,
) -> Found:
    """Return the episodes at `path`, with frames of `size`. Files are decoded into the cache `folder`.

    `clip_span` returns how many frames an episode needs. It is given the readable episodes, so that a caller can fit
    its clips to them, or none if they are still to be generated. The pushing world generates `pushing_episodes` of
    exactly that length. Every rank must call this.

    With `scored`, the caller promises to use only the episodes that pass it, if any does. The others may then come at
    the size that training cached them at, and are not decoded again. Of a large data set, only a sample is then read.
    It is doubled until none in its second half passes: training on demand holds out only the first few in that order.
    """
    size = _view_size(path, size, reading.camera)
    if path == PUSHING:
        generated = pushing_sources(pushing_episodes, clip_span([]), size, held_out=True)
        return Found(generated, generated, skipped=0)

    root, entries = find_episodes(path, reading.camera)
    ranks.on_rank0(lambda: prune(folder))
    cache = Cache(folder, entries, reading)
    shuffled = sorted(range(len(entries)), key=lambda index: key_of(root, entries[index]))
    sides: dict[int, Sides] = {}
    loaded: dict[int, Source | str] = {}
    wanted = LARGE_EPISODES if scored else len(entries)
    while len(sides) < min(wanted, len(entries)):
        more = {index: _sides_in_cache(cache, entries[index], size, scored) for index in shuffled[len(sides) : wanted]}
        probed = cache.probe(more)
        sides |= more
        loaded |= cache.load(more)
        second_half = _readable({index: loaded[index] for index in shuffled[wanted // 2 : wanted]})
        if not is_large(entries, probed):
            wanted = len(entries)
        elif scored and any(map(scored, second_half.values())):
            wanted *= 2

    loaded = dict(sorted(loaded.items()))
    readable = list(_readable(loaded).values())
    kept = _usable(_label(path, len(loaded), len(entries)), loaded, clip_span(readable))
    if scored is not None and not any(scored(source) for source in kept.values()):  # then any may be scored
        kept |= _readable(cache.load({index: (size, size) for index in kept if sides[index] != (size, size)}))
    return Found(list(kept.values()), readable, skipped=len(loaded) - len(kept))


def _sides_in_cache(
    cache: Cache, entry: Entry, size: tuple[int, int], scored: Callable[[Source], bool] | None
) -> Sides:
    """Return the larger size at which training with augmentation cached an episode that won't be scored, if it did."""
    if scored is not None:
        for level in LEVELS.values():
            larger = (size, level.enlarged(size))
            source = cache.find(entry, larger)
            if source is not None and not scored(source):
                return larger
    return (size, size)


def beginnings_at(path: str | Path, reading: Reading, size: Size, frames: int, pushing_episodes: int) -> list[Source]:
    """Return the usable episodes at `path` in memory, with their first `frames` frames and hardly any more."""
    size = _view_size(path, size, reading.camera)
    if path == PUSHING:
        return pushing_sources(pushing_episodes, frames, size, held_out=True)
    _, entries = find_episodes(path, reading.camera)

    def beginning(index: int) -> Source | str | SetupError:
        try:  # one more frame, since the last row of an episode is read by other rules
            return or_failure(partial(read_source, entries[index], reading, (size, size), frames + 1))
        except SetupError as error:
            return error

    loaded = {}
    indices = range(len(entries))
    with closing(cores.on_all(beginning, indices)) as results:
        for index, result in zip(progress(indices, "reading", "episode"), results, strict=True):
            if isinstance(result, SetupError):
                raise result
            loaded[index] = result
    return list(_usable(f"the beginnings of {path}", loaded, shortest=1).values())


def _label(path: str | Path, read: int, found: int) -> str:
    return f"{path}, a sample of {found:,}" if read < found else str(path)


def _view_size(path: str | Path, size: Size, camera: Camera) -> tuple[int, int]:
    """Return the height and width of one camera's part of a frame of `size`."""
    view = view_size(height_and_width(size), camera)
    if path == PUSHING and view_count(camera) > 1:
        raise InputError("the pushing world has one camera, and several are asked for")
    return view


def _readable(loaded: Mapping[int, Source | str]) -> dict[int, Source]:
    return {index: source for index, source in loaded.items() if isinstance(source, Source)}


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


def _unusable(loaded: Mapping[int, Source | str], shortest: int) -> dict[int, str]:
    """Return the reason for each episode that must be skipped.

    An episode is skipped if it couldn't be read, if it has no actions where at least half of them do (as with a
    preview GIF), or if it has fewer than `shortest` frames.
    """
    candidates = without_previews(list(_readable(loaded).values()))
    needs_actions = all(source.action_size > 0 for source in candidates)
    # If every episode is too short, none is skipped here: Clips raises an error that says what to change.
    some_are_long_enough = any(source.length >= shortest for source in candidates)

    reasons = {}
    for index, source in loaded.items():
        if isinstance(source, str):
            reasons[index] = source
        elif needs_actions and source.action_size == 0:
            reasons[index] = f"{source.name} has no actions, and the others do"
        elif some_are_long_enough and source.length < shortest:
            reasons[index] = f"{source.name} has {source.length} frames, and a clip needs {shortest}"
    return reasons


def _usable(path: str, loaded: dict[int, Source | str], shortest: int) -> dict[int, Source]:
    """Return `loaded` without the episodes that must be skipped, and print what was found at `path`."""
    reasons = _unusable(loaded, shortest)
    kept = {index: source for index, source in _readable(loaded).items() if index not in reasons}
    if not kept:
        raise nothing_readable(str(loaded[min(loaded)]), len(loaded))
    _print_summary(path, list(kept.values()), list(reasons.values()))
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
    frames = sum(source.length - source.padding for source in sources)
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
