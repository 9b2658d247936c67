import math

import numpy as np
import pytest

from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.dataset import Mixture
from nanovwm.world.data.statistics import reward_weight

ONCE = np.arange(40) == 39


@pytest.mark.parametrize(
    ("rewards", "stride", "weight"),
    [
        (ONCE, 1, math.sqrt(40) / math.log(2)),  # one value v among n has a sample std of v / √n
        (ONCE, 4, math.sqrt(10) / math.log(2)),
        (ONCE / 1e4, 1, 100),
        (1e4 * (np.arange(40) % 2), 1, 1),
        (np.ones(40), 1, 1),
        (None, 1, 1),
    ],
)
def test_rare_or_small_rewards_weigh_more(episode_file, rewards, stride, weight):
    file = episode_file(frames=41, reward=None if rewards is None else rewards.astype(float))
    assert reward_weight(Mixture(DataConfig(str(file), clip_frames=2, stride=stride), 16)) == pytest.approx(weight)
