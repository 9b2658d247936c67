"""Look at a sample of the episodes, to choose a stride at which things visibly move, and to see how random they are.

Where little changes in a step, a model scores well by copying its last frame, and never learns what the actions do.
Where a step has more outcomes than a one-pass model has modes, its samples blend them.

A change is the mean squared difference between two frames of one episode.
"""

import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from ... import cores
from ...data.episodes import Entry, Reading, evenly
from ...data.find import find_episodes, nothing_readable, read_entry
from ...data.pushing import PUSHING
from ...messages import InputError, SetupError
from .clips import span
from .config import DataConfig
from .loading import reading_of
from .sources import pushing_sources

EPISODES = 32  # in the sample, from each data set
PAIRS = 64  # of frames, from each episode
PUSHING_SIZE = 32
PUSHING_FRAMES = 48
MAX_STRIDE = 5
PERCENTILE = 75  # of the changes in a step: a policy may dawdle much of the time
MIN_REPEATS = 100  # of steps whose situation recurs, to judge how random the episodes are
ENOUGH = 0.5  # that change, as a fraction of the median change between random frames


class Survey(NamedTuple):
    """What was measured of one episode. Pairs of frames with no change are left out."""

    size: tuple[int, int]  # the height and width of one camera's frames, as they are stored
    length: int  # in frames
    changes: dict[int, np.ndarray]  # by stride, between frames that far apart
    random_changes: np.ndarray  # between two random frames
    frames: list[int]  # the checksum of each
    actions: list[int]  # likewise, or empty


def survey(config: DataConfig, max_side: int) -> list[Survey]:
    """Return a survey of some episodes of each data set, whose frames are first shrunk to at most `max_side`."""
    surveys = []
    for _, part in config.parts().values():
        assert part.path
        if part.path == PUSHING:
            sources = pushing_sources(EPISODES, PUSHING_FRAMES, PUSHING_SIZE, held_out=False)
            surveys += [measure(source.frames(slice(None))) for source in sources]
        else:
            _, entries = find_episodes(part.path, part.camera)
            surveys += _survey_entries(entries, reading_of(part), max_side)
    return surveys


def _survey_entries(entries: Sequence[Entry], reading: Reading, max_side: int) -> list[Survey]:
    """Unreadable episodes are passed over here. Training names them."""

    def survey_of(index: int) -> Survey | InputError:
        try:
            converted = read_entry(entries[index], reading, (1, max_side))
        except InputError as error:
            return error
        height, width = converted.stored_size
        if reading.center_crop:
            height = width = min(height, width)
        return measure(converted.episode.frames, converted.episode.actions)._replace(size=(height, width))

    sample = evenly(len(entries), EPISODES)
    others = sorted(set(range(len(entries))) - set(sample))  # only for when none of the sample can be read
    surveys = []
    errors = []
    for result in chain(list(cores.on_all(survey_of, sample)), map(survey_of, others)):
        if isinstance(result, SetupError):
            raise result
        if isinstance(result, Survey):
            surveys.append(result)
        else:
            errors.append(str(result))
        if surveys and len(surveys) + len(errors) >= len(sample):
            break
    if not surveys:
        raise nothing_readable(errors[0], len(errors))
    with_actions = [episode for episode in surveys if episode.actions]
    return with_actions if 2 * len(with_actions) >= len(surveys) else surveys  # training skips previews likewise


def measure(frames: np.ndarray, actions: np.ndarray | None = None) -> Survey:
    """Return the survey of one episode's uint8 `frames` [T, H, W, 3], and its `actions` [T - 1, A]."""
    T, H, W, _ = frames.shape

    def changes_between(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        difference = frames[first].astype(np.float32) - frames[second]  # [pairs, H, W, 3]
        changes = np.square(difference).mean(axis=(1, 2, 3))
        return changes[changes > 0]

    changes = {}
    for stride in range(1, MAX_STRIDE + 1):
        starts = np.array(evenly(max(T - stride, 0), PAIRS), dtype=int)
        changes[stride] = changes_between(starts, starts + stride)
    first, second = np.random.default_rng(0).integers(T, size=(2, min(T, PAIRS)))
    frame_checksums = [zlib.crc32(frame.tobytes()) for frame in frames]
    action_checksums = [] if actions is None else [zlib.crc32(row.tobytes()) for row in actions]
    return Survey((H, W), T, changes, changes_between(first, second), frame_checksums, action_checksums)


def choose_stride(surveys: Sequence[Survey], clip_frames: int) -> tuple[int, str]:
    """Return the least stride at which a step changes enough, as far as the episodes' lengths allow, and the reason."""
    random_changes = np.concatenate([episode.random_changes for episode in surveys])
    if len(random_changes) == 0:
        return 1, "nothing moves in the episodes that were looked at"
    typical_change = np.median(random_changes)
    steps = np.array([episode.length - 1 for episode in surveys])

    for stride in range(1, MAX_STRIDE + 1):
        changes = np.concatenate([episode.changes[stride] for episode in surveys])
        fraction = 0.0
        if len(changes) > 0:
            fraction = float(np.percentile(changes, PERCENTILE) / typical_change)
        measured = f"frames that far apart differ {fraction:.0%} as much as two random frames of an episode"
        if fraction >= ENOUGH:
            return stride, measured
        holds_longer_clip = steps + 1 >= span(clip_frames, stride + 1)
        if stride < MAX_STRIDE and 2 * steps[holds_longer_clip].sum() <= steps.sum():
            return stride, f"{measured}, but the episodes are too short for clips at a larger one"
    return MAX_STRIDE, f"{measured}, and no larger one is tried"


def count_outcomes(surveys: Sequence[Survey], stride: int) -> float:
    """Return about how many different frames follow one situation: the same two frames, and the same actions.

    That is one over the chance that two such steps end alike. It is 1 if situations hardly ever recur exactly.
    """
    outcomes: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)
    for episode in surveys:
        frames = episode.frames
        for t in range(stride, len(frames) - stride):
            outcomes[frames[t - stride], frames[t], *episode.actions[t : t + stride]][frames[t + stride]] += 1
    repeated = [counts for counts in outcomes.values() if counts.total() > 1]
    steps = sum(counts.total() for counts in repeated)
    if steps < MIN_REPEATS:
        return 1
    alike = sum(n * (n - 1) / (counts.total() - 1) for counts in repeated for n in counts.values())
    return steps / max(alike, 1)
