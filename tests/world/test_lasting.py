"""The bundled model lasts: a thousand steps with nothing melting."""

import numpy as np
import pytest
import torch

from lasting import SIZE, at_rest, frames_at, objects, played
from nanovwm import WorldModel
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.data import pushing


def test_the_rule_passes_real_frames_and_fails_melted_ones():
    paths = pushing.trajectories(60, 30, players=1)
    for frame, other, path in zip(frames_at(paths, 29), frames_at(paths, 0), paths, strict=True):
        whole, centre = objects(frame, path.colours)
        assert whole and np.linalg.norm(centre - SIZE * path.pushers[29]) < 0.5
        smeared = torch.nn.functional.avg_pool2d(frame, 5, stride=1, padding=2)
        recoloured = path.colours.copy()
        recoloured[2] = pushing.BLOCKS[(path.colours[2] != pushing.BLOCKS).any(1)][0]
        assert not objects(smeared, path.colours)[0] and not objects(frame, recoloured)[0]
        if np.linalg.norm(path.pushers[29] - path.pushers[0]) > 0.25:  # a second pusher appears
            assert not objects(torch.maximum(frame, other), path.colours)[0]


def test_a_player_holds_keys_rests_and_meets_walls_and_corners():
    paths = pushing.trajectories(200, 40, players=1)
    actions = np.stack([path.steps[:, :2] for path in paths])
    assert set(actions.flat) == {-1, 0, 1} and 0.4 < (actions == 0).all(2).mean() < 0.7
    assert (actions[:, 1:] == actions[:, :-1]).all(2).mean() > 0.8
    at_walls = np.isin(np.stack([path.blocks[0] for path in paths]), [pushing.HALF, 1 - pushing.HALF])
    assert at_walls.all(1).any() and not at_walls.any(1).all()


@pytest.mark.slow
def test_objects_are_whole_and_in_place_after_a_thousand_steps():
    whole, error, *_ = played(WorldModel.from_pretrained(DEMO_MODEL), 200, [1000])[1000]
    assert whole >= 0.95 and error <= 3


@pytest.mark.slow
def test_a_world_at_rest_stays_as_it_is():
    assert at_rest(WorldModel.from_pretrained(DEMO_MODEL), 100, 200)[0] >= 25
