"""What keeps a small moving object in a tokenizer: the background, FSQ, the focused loss and inverse dynamics."""

from pathlib import Path

import numpy as np
import pytest
import torch

import nanovwm
from nanovwm import write_episode
from nanovwm.models.compressive_vq import CompressiveVQConfig
from nanovwm.models.vq import FiniteScalarQuantizer
from nanovwm.training.recipe import read_settings
from nanovwm.world import files
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.dataset import Mixture
from nanovwm.world.data.statistics import describe
from nanovwm.world.tasks.tokenizer import Examples, focused
from tiny_runs import logged

ROOM = np.full((32, 32, 3), 255, np.uint8)
ROOM[:, 15:17] = 0


def write_dot_episodes(count, length=24):
    """A red dot of 2×2 pixels in a white room with a wall. An action is its move."""
    for number in range(count):
        places = np.random.default_rng(number).integers(31, size=(length, 2))
        frames = np.stack([ROOM] * length)
        for frame, (row, column) in zip(frames, places, strict=True):
            frame[row : row + 2, column : column + 2] = (255, 0, 0)
        write_episode(f"episodes/{number}.npz", frames, np.diff(places, axis=0).astype(np.float32))


def train_tokenizer(out, steps, **overrides):
    recipe = read_settings("world", [])["tokenizer"] | {"task": "tokenizer"}
    sizes = {"model.vq": {"resolution": 32, "stem_stride": 4, "block_out_channels": [16, 24]}}
    data = {"data": {"path": "episodes", "clip_frames": 6, "sliding": True, "val_examples": 16}}
    run = {"train": {"steps": steps, "batch_size": 6, "out": out, "device": "cpu"}}
    return nanovwm.train(recipe, sizes | data | run | overrides)


@pytest.mark.parametrize("levels", [(2,), (5, 3), (4, 7, 3)])
def test_fsq_rounds_each_value_and_passes_the_gradient_of_tanh(levels):
    latents = (2 * torch.randn(200, len(levels), generator=torch.Generator().manual_seed(0))).requires_grad_()
    out = FiniteScalarQuantizer(levels)(latents)
    half = (np.array(levels) - 1) / 2
    digits = np.rint((np.tanh(latents.detach().numpy()) + 1) * half).astype(int)
    assert out.codes.tolist() == np.ravel_multi_index(digits.T, levels).tolist()
    np.testing.assert_allclose(out.vectors.detach(), digits / half - 1, atol=1e-6)
    out.vectors.sum().backward()
    torch.testing.assert_close(latents.grad, 1 - latents.detach().tanh() ** 2)


@pytest.mark.parametrize("levels", [(1, 5), (5.0,), (99, 99, 99)])
def test_impossible_levels_are_refused(levels):
    with pytest.raises(ValueError, match="fsq_levels"):
        CompressiveVQConfig(fsq_levels=levels)


def test_focus_weighs_one_large_error_above_many_small_ones_whatever_the_other_clips():
    errors = torch.zeros(2, 1, 10, 10)
    errors[0, 0, 0, 0] = 0.5
    errors[0, 0, 5:] = 0.01
    weighted = focused(errors, 5)
    assert weighted[0, 0, 0, 0] > 5 * weighted[0, 0, 5:].sum()
    assert weighted[0].equal(focused(errors[:1], 5)[0]) and not weighted[1].any()


def test_a_batch_has_the_actions_between_its_own_future_frames():
    write_dot_episodes(2)
    mixture = Mixture(DataConfig("episodes", clip_frames=6, sliding=True, holdout=0), 32)
    datasets = describe(mixture, actions=True)
    batch, _ = Examples(mixture, CompressiveVQConfig(context_length=1), 3, datasets).load(
        [0, 7, 30], [np.random.default_rng(0)] * 3
    )
    is_red = (batch.clips[:, 1:] == torch.tensor([255, 0, 0])).all(dim=-1)
    places = is_red.nonzero()[::4, 2:].view(3, 3, 2)
    info = datasets["episodes"]
    moves = batch.actions * torch.tensor(info.action_std) + torch.tensor(info.action_mean)
    torch.testing.assert_close(moves, places.diff(dim=1).float(), atol=1e-4, rtol=0)


def test_the_background_is_the_empty_scene_and_stays_when_episodes_are_added():
    write_dot_episodes(2, length=12)
    small = {"data.val_examples": 1, "train.batch_size": 1, "data.add_episodes": True}
    with pytest.raises(ValueError, match="num_dyn_embeddings follows from fsq_levels"):
        train_tokenizer("run", 1, **small, **{"model.vq.num_dyn_embeddings": 8})
    run = train_tokenizer("run", 1, **small)
    for number in range(2, 9):
        write_episode(f"episodes/{number}.npz", np.full((12, 32, 32, 3), number, np.uint8), np.zeros((11, 2)))
    nanovwm.train(run / "config.json", resume=True)
    background = files.load_tokenizer(run / "model").background
    torch.testing.assert_close(background, torch.from_numpy(ROOM).permute(2, 0, 1) / 255)


@pytest.mark.slow
def test_a_dot_is_kept_with_the_background_subtracted_and_lost_without():
    write_dot_episodes(40)
    train_tokenizer("with", 300)
    plain = {"model.vq.subtract_background": False, "loss.focus": 0, "loss.action_recon": 0}
    train_tokenizer("without", 300, **plain)
    assert logged(Path("with"), "val_motion")[-1] > 0.5 > 0.1 > logged(Path("without"), "val_motion")[-1]
