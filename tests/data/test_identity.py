"""An episode's hashes are in saved models and checkpoints, so they never change."""

import numpy as np
import pytest

from nanovwm.data.convert import convert
from nanovwm.data.episodes import Reading, Stored

FRAMES = np.arange(4 * 8 * 8 * 3).reshape(4, 8, 8, 3).astype(np.uint8)
ACTIONS = np.arange(6.0).reshape(3, 2)
FULL = Stored([FRAMES], ACTIONS, np.ones(3), terminated=np.arange(3) == 2, states=np.ones((4, 2)), instruction="é")


@pytest.mark.parametrize(
    ("stored", "content", "fingerprint"),
    [
        (Stored([FRAMES]), "0a354fc7de00fd74", "872482399f9d"),
        (FULL, "3531a8868d8d1222", "51df3520295d"),
        (FULL._replace(other_views=(Stored([255 - FRAMES]),)), "4916025690937525", "51df3520295d"),
    ],
)
def test_the_hashes_are_those_that_a_release_saved_however_the_episode_is_read(stored, content, fingerprint):
    identity = convert(stored, Reading()).identity
    assert (identity.content, identity.fingerprint) == (content, fingerprint)
    assert convert(stored, Reading(upside_down=True), (4, 4)).identity == identity
