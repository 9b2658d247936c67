import contextlib
import io
import zipfile

import numpy as np
import pytest

from forms import padded
from nanovwm import read_episode
from nanovwm.messages import InputError

RNG = np.random.default_rng(0)
FRAMES = RNG.integers(0, 256, (6, 8, 10, 3), np.uint8)
ACTIONS, REWARDS = RNG.normal(size=(5, 4)).astype(np.float32), RNG.normal(size=5).astype(np.float32)
PLANAR = FRAMES.transpose(0, 3, 1, 2)
LAYOUTS = {
    "robonet": {"image": FRAMES, "action": ACTIONS, "reward": REWARDS},
    "bair": {
        "image": FRAMES.astype(np.int64),
        "action": padded(ACTIONS, 0).astype(float),
        "reward": padded(REWARDS, 0),
    },
    "replay buffer": {
        "observation": np.concatenate([np.roll(PLANAR, 2, 0), np.roll(PLANAR, 1, 0), PLANAR], 1),
        "action": padded(ACTIONS, 1),
        "reward": padded(REWARDS, 1)[:, None],
        "discount": np.ones((6, 1)),
    },
    "dreamer": {"image": FRAMES, "action": padded(ACTIONS, 1), "reward": padded(REWARDS, 1), "is_first": np.eye(6)[0]},
    "floats": {"rgb": FRAMES / np.float32(255), "Actions": ACTIONS, "REWARDS": REWARDS},
    "float bytes": {"Image": FRAMES + np.float32(0.3) * (FRAMES < 255), "act": ACTIONS, "rew": REWARDS},
    "rgba": {"image": np.insert(FRAMES, 3, 255, axis=3), "action": ACTIONS, "reward": REWARDS},
    "planar rgba": {"image": np.insert(PLANAR, 3, 255, axis=1), "action": ACTIONS, "reward": REWARDS},
    "with depth": {"image": FRAMES, "depth": FRAMES[..., 0] / 9, "action": ACTIONS, "reward": REWARDS},
    "pickled extras": {"image": FRAMES, "action": ACTIONS, "reward": REWARDS, "info": np.array([{"a": 1}])},
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_every_layout_reads_the_same(layout, save):
    save("e.npz", **LAYOUTS[layout])
    episode = read_episode("e.npz")
    for got, want in ((episode.frames, FRAMES), (episode.actions, ACTIONS), (episode.rewards, REWARDS)):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.parametrize("form", ["bare", "last", "first", "stack of four"])
def test_grey_frames_fill_all_three_channels(form):
    grey = FRAMES[..., 0]
    stack = np.stack([np.roll(grey, age, 0) for age in (3, 2, 1, 0)], 1)
    np.savez("e.npz", obs={"bare": grey, "last": grey[..., None], "first": grey[:, None], "stack of four": stack}[form])
    assert np.array_equal(read_episode("e.npz").frames, grey[..., None].repeat(3, 3))


def test_discrete_actions_are_one_column_of_integers():
    choices = np.array([2, 0, 1, 1, 3])
    one_hot = np.eye(4, dtype=np.float32)[choices]
    for arrays, discrete in (
        ({"action": choices.astype(np.uint8)}, None),
        ({"action": padded(one_hot, 1), "is_first": np.eye(6)[0]}, None),
        ({"action": one_hot}, True),
        ({"action": choices.astype(float)}, True),
    ):
        np.savez("e.npz", image=FRAMES, **arrays)
        np.testing.assert_array_equal(read_episode("e.npz", discrete=discrete).actions, choices[:, None], strict=True)
        assert read_episode("e.npz", discrete=False).actions.dtype == np.float32


def test_options_override_the_alignment_and_turn_the_picture_over():
    np.savez("e.npz", image=FRAMES[:, ::-1], action=padded(ACTIONS, 1))
    episode = read_episode("e.npz", alignment="led_to", upside_down=True)
    assert np.array_equal(episode.frames, FRAMES) and np.array_equal(episode.actions, ACTIONS)


def test_a_camera_is_never_picked_silently():
    np.savez("e.npz", image=FRAMES, aux1_image=FRAMES[::-1])
    for camera in (None, "wrist"):
        with pytest.raises(InputError, match="image, aux1_image"):
            read_episode("e.npz", camera)
    episode = read_episode("e.npz", "aux1_image")
    assert np.array_equal(episode.frames, FRAMES[::-1]) and episode.actions is episode.rewards is None


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"action": ACTIONS[:3]}, "6 frames need 6 or 5 rows"),
        ({"action": np.where(np.arange(5)[:, None] == 2, np.nan, ACTIONS)}, "NaN, infinite or missing in row 2"),
        ({"action": np.array([{}] * 5)}, "pickles are never read"),
        ({"action": ACTIONS, "actions": ACTIONS}, "has both"),
        ({"reward": ACTIONS}, "4 rewards a step"),
        ({"image": FRAMES / 127.5 - 1}, "run from -1 to 1"),
        ({"image": FRAMES[:0]}, "is empty"),
        ({"image": FRAMES[0]}, "has no frames"),
    ],
)
def test_a_bad_episode_is_refused_by_name(arrays, message):
    np.savez("e.npz", **{"image": FRAMES} | arrays)
    with pytest.raises(InputError, match=f"e.npz.*{message}"):
        read_episode("e.npz")


@pytest.mark.parametrize(("frames", "message"), [(10**9, "over the limit"), (10**4, "holds less")])
def test_a_claimed_shape_is_checked_before_memory_is_taken(frames, message):
    with zipfile.ZipFile("e.npz", "w") as archive, archive.open("image.npy", "w") as member:
        header = {"descr": "|u1", "fortran_order": False, "shape": (frames, 64, 64, 3)}
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(InputError, match=message):
        read_episode("e.npz")


@pytest.mark.parametrize("save", [pytest.param(np.savez, marks=pytest.mark.slow), np.savez_compressed])
def test_a_corrupted_file_reads_right_or_is_refused(save, tmp_path):
    save(clean := io.BytesIO(), **LAYOUTS["robonet"])
    rng = np.random.default_rng(1)
    for trial in range(400):
        data = np.frombuffer(clean.getvalue(), np.uint8).copy()
        data[rng.integers(len(data), size=2)] = rng.integers(256, size=2)
        (tmp_path / "e.npz").write_bytes(data[: rng.integers(len(data)) if trial % 9 == 0 else None].tobytes())
        with contextlib.suppress(InputError):
            assert np.array_equal(read_episode("e.npz").frames, FRAMES)


def test_real_episodes(real_episodes):
    bair, raw = read_episode(real_episodes / "bair.npz", "aux1_image"), np.load(real_episodes / "bair.npz")
    assert np.array_equal(bair.frames, raw["aux1_image"]) and np.allclose(bair.actions, raw["action"][:-1])
    fractal = read_episode(real_episodes / "fractal.npz")
    assert fractal.frames.shape == (22, 256, 320, 3) and fractal.actions is None
    path = min(real_episodes.glob("metaworld/*/*.npz"))
    episode, raw = read_episode(path), np.load(path)
    assert np.array_equal(episode.frames.transpose(0, 3, 1, 2), raw["observation"][:, -3:])
    assert np.allclose(episode.actions, raw["action"][1:]) and np.allclose(episode.rewards, raw["reward"][1:, 0])
