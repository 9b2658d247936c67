"""Keep a run's split when it resumes, even if episodes were added: none that it has used ever changes sides.

Each checkpoint lists its data sets' episodes by the hash of their content, so files may move or be renamed.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...data.episodes import Entry
from ...messages import InputError
from .config import DataConfig
from .sources import Source
from .split import find_groups, hold_out

Split = dict[str, list[str]]  # under "train" and "held", the content hash of each episode on that side


def keep_split(
    earlier: Split,
    root: Path,
    entries: Sequence[Entry],
    sources: Mapping[int, Source],
    train: set[int],
    config: DataConfig,
) -> set[int]:
    """Return the indices of the training episodes. `train` is how they would be split without the `earlier` split."""
    sides = {index: "train" if index in train else "held" for index in sources}
    unmatched = {side: Counter(hashes) for side, hashes in earlier.items()}
    kept: dict[int, str] = {}
    # Equal episodes may be on both sides, so first match those that are on the same side as before.
    candidates = [*sides.items(), *((index, side) for index in sources for side in unmatched)]
    for index, side in candidates:
        content_hash = sources[index].content_hash
        if index not in kept and unmatched[side][content_hash] > 0:
            unmatched[side][content_hash] -= 1
            kept[index] = side

    missing = sum(counts.total() for counts in unmatched.values())
    if missing and config.add_episodes:  # without that key, the loop refuses any change to the training episodes
        raise InputError(
            f"{config.path}: {missing:,} of the episodes that the run has used were removed or changed, and"
            " data.add_episodes only allows new ones. Put those back, or start a new run."
        )

    new = sorted(sources.keys() - kept.keys())
    if config.add_episodes and config.split == "last" and not any(entry.held_out for entry in entries):
        # The last of all the episodes would, in the end, be all of the new ones.
        held = hold_out(root, [entries[index] for index in new], config.holdout, config.split)
        sides |= {index: "held" if number in held else "train" for number, index in enumerate(new)}
    if config.group_copies and new:
        for group in find_groups(entries, sources):  # a new copy or view joins the old ones
            old_sides = [kept[index] for index in group if index in kept]
            if old_sides:
                sides |= dict.fromkeys(group, old_sides[0])
            elif config.add_episodes:
                sides |= dict.fromkeys(group, sides[group[0]])
    return {index for index, side in (sides | kept).items() if side == "train"}
