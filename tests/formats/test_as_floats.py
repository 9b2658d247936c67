"""as_floats takes tensors and NumPy arrays, and leaves them as they were."""

import numpy as np
import pytest
import torch

from nanovwm.formats.pictures import as_floats

PIXELS = np.arange(2 * 4 * 5 * 3, dtype=np.uint8).reshape(2, 4, 5, 3)
EXPECTED = torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_the_input_is_not_modified(wrap, dtype):
    pixels = PIXELS.astype(dtype)
    assert torch.equal(as_floats(wrap(pixels)), EXPECTED)
    assert np.array_equal(pixels, PIXELS)


@pytest.mark.filterwarnings("error")
def test_an_array_may_be_flipped_and_read_only():
    flipped = PIXELS[:, ::-1]
    flipped.flags.writeable = False
    assert torch.equal(as_floats(flipped), EXPECTED.flip(2))
