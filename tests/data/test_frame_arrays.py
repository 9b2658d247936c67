"""The one rule for channels, which files and environments share."""

import numpy as np
import pytest

from nanovwm.data.frame_arrays import as_rgb, is_pictures

FILM = np.random.default_rng(0).integers(1, 256, (9, 20, 24, 3), np.uint8)
FILM[1:4] = FILM[0]  # nothing moves at first


def stacked(frames, depth, padding):
    """Return [T, depth, H, W, C], as Gymnasium's FrameStackObservation gives it."""
    filler = frames[:1] if padding == "reset" else 0 * frames[:1]
    padded = np.concatenate([filler] * (depth - 1) + [frames])
    return np.stack([padded[t : t + depth] for t in range(len(frames))])


@pytest.mark.parametrize("padding", ["reset", "zero"])
@pytest.mark.parametrize("depth", [2, 3, 4, 6])
@pytest.mark.parametrize("colours", [1, 3])
def test_a_stack_gives_its_newest_frame(colours, depth, padding):
    own_axis = stacked(FILM[..., :colours], depth, padding)
    last = np.concatenate(list(own_axis.swapaxes(0, 1)), axis=3)
    want = np.broadcast_to(FILM[..., :colours], FILM.shape)
    for array in (own_axis, np.moveaxis(own_axis, 4, 2), last, np.moveaxis(last, 3, 1), last / 255):
        assert is_pictures(array.shape, array.dtype)
        assert np.array_equal(as_rgb(array), want)
        for t in range(1, len(FILM)):  # as an environment is read
            assert np.array_equal(as_rgb(array[t - 1 : t + 1])[-1], want[t])
        if (colours, depth, padding) != (1, 3, "zero"):  # that first observation is a blue picture
            assert np.array_equal(as_rgb(array[:1]), want[:1])


@pytest.mark.parametrize("more", [0, 1, 3, 5])
def test_channels_that_do_not_shift_begin_with_the_picture(more):
    others = np.zeros((9, 20, 24, more), np.uint8)
    others[1::3] = 200
    array = np.concatenate([FILM, others], axis=3)
    assert np.array_equal(as_rgb(array), FILM)
    assert np.array_equal(as_rgb(array[:1]), FILM[:1])


def test_a_picture_in_one_colour_is_no_stack():
    for channel in range(3):
        frames = FILM * np.eye(3, dtype=np.uint8)[channel]
        frames[0] = 0
        assert np.array_equal(as_rgb(frames), frames)
