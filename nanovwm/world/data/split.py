"""Choose the validation episodes, so that nothing that is scored was also trained on.

Episodes are first split by name, before any is decoded. Once they are, copies and views of one episode are moved to
one side, and the episodes that the model's ancestors used are put back on theirs (see lineage.py).
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import scipy  # it loads a submodule on first use, so other commands start no slower

from ...data.episodes import Entry, evenly
from ...messages import InputError
from .config import DataConfig
from .lineage import Lineage
from .sources import Source

MAX_VIEWS = 8  # videos in the folder of one episode
CAMERA_NUMBER = re.compile(r"(cam|camera|view)[_ -]?\d+", re.IGNORECASE)
# Under "train" and "held", the content hash of each episode on that side. `Dataset.split` may add more.
Split = dict[str, Any]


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


def choose_episodes(root: Path, entries: Sequence[Entry], config: DataConfig) -> tuple[set[int], set[int]]:
    """Return the indices of the training and validation episodes to decode, within `config.max_episodes`."""
    held_out = hold_out(root, entries, config.holdout, config.split)
    train = [index for index in range(len(entries)) if index not in held_out]
    held = sorted(held_out)
    max_train = config.max_episodes or len(entries)
    max_held = max(max_train, config.val_examples)
    chosen_train = {train[i] for i in evenly(len(train), max_train)}
    chosen_held = {held[i] for i in evenly(len(held), max_held)}
    return chosen_train, chosen_held


# Copies and views


def find_groups(entries: Sequence[Entry], sources: Mapping[int, Source]) -> list[list[int]]:
    """Return each set of two or more `sources` that are copies or views of one episode, as indices into `entries`."""
    groups = scipy.cluster.hierarchy.DisjointSet(sources)
    names = view_names(entries)
    first_with: dict[Hashable, int] = {}
    for index, source in sources.items():
        for key in copy_keys(source, names[index]):
            groups.merge(index, first_with.setdefault(key, index))
    return sorted(sorted(group) for group in groups.subsets() if len(group) > 1)


def copy_keys(source: Source, names: Sequence[Hashable]) -> list[Hashable]:
    """Return keys of which an episode's copies and views have at least one. `names` are its `view_names`."""
    keys: list[Hashable] = list(source.identity.copies)
    if source.action_size == 0:  # views are then known only by their names and their length
        keys += [(name, source.length) for name in names]
    return keys


def view_names(entries: Sequence[Entry]) -> list[list[Hashable]]:
    """Return, for each video, what its name would share with the episode's other views."""
    paths = [entry.path for entry in entries if entry.layout == "video"]
    videos_in = Counter(path.parent for path in paths)
    folders_with = Counter(path.name for path in paths)
    names: list[list[Hashable]] = [[] for _ in entries]
    for index, entry in enumerate(entries):
        if entry.layout != "video":
            continue
        path = entry.path
        numbers = tuple(re.findall(r"\d+", CAMERA_NUMBER.sub("", path.stem)))
        if numbers:  # run7_front.mp4 and run7_wrist.mp4
            names[index].append((path.parent, numbers))
        if folders_with[path.name] > 1 and videos_in[path.parent] <= MAX_VIEWS:  # run7/front.mp4 and run7/wrist.mp4
            names[index].append(path.parent)
    return names


def keep_together(groups: Sequence[list[int]], train: set[int], held: set[int], own: set[int]) -> set[int]:
    """Return the held-out episodes once each group is on one side. `own` are those that the data set itself holds out.

    A group follows its first member, so that the held-out fraction stays about the same however many copies there are.
    Neither side is left empty. If all episodes are one group that can't be done, and the split stays as it is.
    """
    everything = train | held
    divided = [set(group) for group in groups if train.intersection(group) and held.intersection(group)]
    if not divided or divided[0] == everything:
        return held

    result = set(held)
    for group in divided:
        if min(group) in held or group & own & held:
            result |= group
        else:
            result -= group
    if not result:
        result = divided[-1]
    if result == everything:
        result -= divided[0]
    return result


# Keeping the split of a model's ancestors, and a run's own when it resumes


def inherit_split(
    ancestors: Lineage,
    root: Path,
    entries: Sequence[Entry],
    sources: Mapping[int, Source],
    train: set[int],
    config: DataConfig,
) -> set[int]:
    """Return the indices of the training episodes. `train` is how they would be split without any `ancestors`.

    What an ancestor trained on is never held out. What they held out stays so, unless nothing else is left to train on.
    """
    statuses = {index: ancestors.status(source.identity) for index, source in sources.items()}
    seen = {index for index in sources if statuses[index] == "trained_on"}
    unseen = {index for index in sources if statuses[index] == "held_out"}
    if not config.holdout or not (seen or unseen):
        return train
    groups = find_groups(entries, sources) if config.group_copies else []

    def with_copies(indices: set[int]) -> set[int]:
        return indices.union(*(group for group in groups if not indices.isdisjoint(group)))

    seen = with_copies(seen)
    chosen = sources.keys() - train - seen
    if not seen and not ancestors.complete:
        # This is the data of an older model, which listed only what it held out. It likely trained on all the rest.
        chosen = {index for index in chosen if entries[index].held_out}
    held = with_copies(chosen | unseen) - seen
    if not held:  # names chose only episodes that were trained on, so choose again among the new ones
        new = sorted(sources.keys() - seen)
        numbers = hold_out(root, [entries[index] for index in new], config.holdout, config.split)
        held = with_copies({new[number] for number in numbers})
    if held == sources.keys():
        return train
    return (train | sources.keys()) - held


def keep_split(
    earlier: Split,
    root: Path,
    entries: Sequence[Entry],
    sources: Mapping[int, Source],
    train: set[int],
    config: DataConfig,
    ancestors: Lineage,
) -> set[int]:
    """Return the indices of the training episodes. `train` is how they would be split without the `earlier` split.

    No episode that the run has used ever changes sides, even if others were added. Each checkpoint lists them by the
    hash of their content, so files may move or be renamed.
    """
    sides = {index: "train" if index in train else "held" for index in sources}
    unmatched: dict[str, Counter[str]] = {side: Counter(earlier[side]) for side in ("train", "held")}
    kept: dict[int, str] = {}
    # Equal episodes may be on both sides, so first match those that are on the same side as before.
    candidates = [*sides.items(), *((index, side) for index in sources for side in unmatched)]
    for index, side in candidates:
        content_hash = sources[index].identity.content
        if index not in kept and unmatched[side][content_hash] > 0:
            unmatched[side][content_hash] -= 1
            kept[index] = side

    missing = sum(counts.total() for counts in unmatched.values())
    if missing and config.add_episodes:  # without that key, the loop refuses any change to the training episodes
        raise lost_episodes(config, missing)

    new = sorted(sources.keys() - kept.keys())
    if config.add_episodes and config.split == "last" and not any(entry.held_out for entry in entries):
        # The last of all the episodes would, in the end, be all of the new ones.
        free = [index for index in new if ancestors.status(sources[index].identity) in ("new", "unknown")]
        held = hold_out(root, [entries[index] for index in free], config.holdout, config.split)
        sides |= {index: "held" if number in held else "train" for number, index in enumerate(free)}
    if config.group_copies and new:
        for group in find_groups(entries, sources):  # a new copy or view joins the old ones
            old_sides = [kept[index] for index in group if index in kept]
            if old_sides:
                sides |= dict.fromkeys(group, old_sides[0])
            elif config.add_episodes:
                sides |= dict.fromkeys(group, sides[group[0]])
    return {index for index, side in (sides | kept).items() if side == "train"}


def lost_episodes(config: DataConfig, count: int) -> InputError:
    return InputError(
        f"{config.path}: {count:,} of the episodes that the run has used were removed or changed, and"
        " data.add_episodes only allows new ones. Put those back, or start a new run."
    )
