"""Clips cut from episodes, and the pushing world that makes its own."""

import numpy as np
import pytest
import torch

from nanovwm.data import pushing
from nanovwm.data.episodes import Episode
from nanovwm.world.data.clips import Clips
from nanovwm.world.data.sources import in_memory, pushing_sources


def counting(first, length):
    """An episode whose frames, actions and rewards all show the number of their step."""
    steps = np.arange(first, first + length)
    frames = np.broadcast_to(steps[:, None, None, None], (length, 2, 2, 3)).astype(np.uint8)
    rows = steps[:-1].astype(np.float32)
    return in_memory(str(first), Episode(frames, np.stack([rows, -rows], 1), rows))


@pytest.mark.parametrize("seed", range(20))
def test_clips_are_every_window_with_the_actions_between_their_frames(seed):
    rng = np.random.default_rng(seed)
    frames, stride, before = rng.integers(2, 5), rng.integers(1, 4), int(rng.integers(1, 30))
    lengths = [*rng.integers(1, 25, 4), 20]
    clips = Clips([counting(40 * n, length) for n, length in enumerate(lengths)], frames, stride, before)
    starts = [40 * n + t for n, end in enumerate(lengths) for t in range(before) if t + (frames - 1) * stride < end]
    numbers = (clips.pixels(range(len(clips)))[:, :, 0, 0, 0] * 255).round()
    assert torch.equal(numbers, torch.tensor(starts)[:, None] + torch.arange(frames) * float(stride))
    between = numbers[:, :-1, None] + torch.arange(stride)
    actions, rewards = clips.steps(range(len(clips)))
    assert torch.equal(actions[..., ::2], between) and torch.equal(actions[..., 1::2], -between)
    assert torch.equal(rewards, between.sum(2))


def test_a_goal_clip_opens_with_its_last_frame():
    clips = Clips([counting(0, 9)], 4, stride=2, goal=True)
    assert len(clips) == 5 and (clips.pixels([1])[0, :, 0, 0, 0] * 255).round().tolist() == [5, 1, 3, 5]
    assert clips.steps([1])[1].tolist() == [[0, 1 + 2, 3 + 4]]


def test_the_pusher_obeys_and_the_block_moves_only_when_pushed():
    pusher, block = np.array([[0.2, 0.5], [0.2, 0.2]]), np.full((2, 2), 0.5)
    for _ in range(3):
        pusher, block = pushing.move(pusher, block, np.array([[1.0, 0], [0.5, 0]]))
    np.testing.assert_allclose(pusher, [[0.5, 0.5], [0.35, 0.2]])
    np.testing.assert_allclose(block, [[0.5 + pushing.RADIUS + pushing.HALF, 0.5], [0.5, 0.5]])


def test_nothing_leaves_the_table_or_passes_through():
    rng = np.random.default_rng(0)
    pusher, block = np.full((300, 2), 0.15), np.full((300, 2), 0.5)
    for step in range(120):
        action = rng.uniform(-2, 2, (300, 2)) if step % 6 == 0 else action  # noqa: F821
        pusher, block = pushing.move(pusher, block, action)
        assert np.abs(pusher - 0.5).max() <= 0.5 - pushing.RADIUS + 1e-9
        assert np.abs(block - 0.5).max() <= 0.5 - pushing.HALF + 1e-9
        assert np.abs(pushing.overlap(pusher, block)).max() < 0.02 and np.abs(pusher - block).max(1).min() > 0.15


def test_a_pushing_episode_depends_only_on_its_number_and_series():
    (alone,), among = pushing_sources(1, 5, 32, False, first=2), pushing_sources(3, 9, 32, False)[2]
    assert np.array_equal(alone.frames(slice(5)), among.frames(slice(5)))
    assert np.array_equal(alone.steps(slice(4)), among.steps(slice(4)))
    sources = pushing_sources(200, 3, 32, False) + pushing_sources(200, 3, 32, True)
    assert len({source.frames(slice(3)).tobytes() for source in sources}) == 400
