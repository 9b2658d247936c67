import numpy as np
import pytest

from nanovwm.data.episodes import Episode
from nanovwm.world.data.clips import Clips, inclusion_chances, rare_starts
from nanovwm.world.data.sources import in_memory


def clips_of(*episodes):
    videos = [np.repeat(np.uint8(values), 3).reshape(-1, 1, 1, 3) for values in episodes]
    return Clips([in_memory("", Episode(frames)) for frames in videos], 3, start_every=5)


@pytest.mark.parametrize("seed", range(20))
def test_chances_sum_to_the_total_and_follow_the_weights(seed):
    rng = np.random.default_rng(seed)
    weights = rng.pareto(0.7, 30) + 1e-3
    total = rng.integers(1, 31)
    chances = inclusion_chances(weights, total)
    assert chances.sum() == pytest.approx(total) and chances.max() <= 1
    ratios = (chances / weights)[chances < 1]
    assert ratios == pytest.approx(np.full_like(ratios, (chances / weights).max()))


def test_a_rare_frame_gets_every_clip_that_holds_it():
    clips = clips_of([0] * 50, [0], [0] * 21 + [9] + [0] * 28)
    count = len(clips)
    clips.keep_starts(rare_starts(clips))
    frames = clips.stored(range(len(clips)))[..., 0, 0, 0]
    assert len(clips) == count
    assert frames[frames.any(dim=1) > 0].tolist() == [[0, 0, 9], [0, 9, 0], [9, 0, 0]]


def test_distinct_frames_leave_the_clips_evenly_spaced():
    assert rare_starts(clips_of(range(50), [0] * 20)) is None
