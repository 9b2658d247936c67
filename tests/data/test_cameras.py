"""Several cameras, read as one frame."""

import numpy as np
import pytest

from nanovwm import read_episode, read_episodes, write_episode
from nanovwm.data.convert import convert
from nanovwm.data.episodes import Reading, Stored
from nanovwm.data.frame_arrays import resize
from nanovwm.formats.schema import Typed, build
from nanovwm.world.data.config import DataConfig


def noise(seed, frames=5, height=8, width=12):
    return np.random.default_rng(seed).integers(256, size=(frames, height, width, 3), dtype=np.uint8)


def test_views_are_stacked_in_the_order_asked_for_at_the_size_of_the_first():
    front, wrist = noise(0), noise(1, height=16, width=16)
    np.savez("a.npz", front=front, wrist=wrist, action=np.ones((4, 2)))
    episode = read_episode("a.npz", ["front", "wrist"])
    assert np.array_equal(episode.frames, np.concatenate([front, resize(wrist, 8, 12)], axis=1))
    assert np.array_equal(next(read_episodes("a.npz", ("wrist", "front"))).frames[:, :16], wrist)
    assert np.array_equal(read_episode("a.npz", ["wrist"]).frames, wrist)


def test_each_view_is_turned_over_by_itself():
    write_episode("a.npz", {"front": noise(0), "wrist": noise(1)}, None)
    frames = read_episode("a.npz", ["front", "wrist"], upside_down=True).frames
    assert np.array_equal(frames, np.concatenate([noise(0)[:, ::-1], noise(1)[:, ::-1]], axis=1))


def test_a_centre_crop_has_the_shape_of_the_frame_it_becomes():
    frames = noise(0, height=16, width=16)
    wide = convert(Stored([frames]), Reading(center_crop=True), ((8, 16), (8, 16)))
    assert np.array_equal(wide.episode.frames, frames[:, 4:12])


@pytest.mark.parametrize(
    ("camera", "message"),
    [
        (["front", "top"], "has no camera 'top'. Choose from front, wrist, short"),
        (["top", "front"], "has no camera 'top'"),
        (["front", "short"], "front has 5 frames, and short has 4"),
        (["front", "front"], "twice"),
        (["front", "FRONT"], "not all different"),
        ([], "from 1 to 16"),
        ([0, 1], "a list of names"),
    ],
)
def test_what_is_refused(camera, message):
    np.savez("a.npz", front=noise(0), wrist=noise(1), short=noise(2, frames=4), action=np.ones((4, 2)))
    with pytest.raises(ValueError, match=message):
        read_episode("a.npz", camera)


@pytest.mark.parametrize(
    ("typed", "camera"),
    [
        ("a", "a"),
        ("0", "0"),
        ("a,b", ("a", "b")),
        ("[a, b]", ("a", "b")),
        ('["a"]', "a"),
        ("0,1", ("0", "1")),
        ("[0,1]", ("0", "1")),
    ],
)
def test_cameras_on_the_command_line(typed, camera):
    assert build(DataConfig, {"path": "x", "camera": Typed(typed)}).camera == camera


@pytest.mark.slow
def test_real_cameras(real_field):
    views = [read_episode(real_field / "ctrl-world", camera).frames for camera in "012"]
    assert np.array_equal(
        read_episode(real_field / "ctrl-world", ["0", "1", "2"]).frames, np.concatenate(views, axis=1)
    )
