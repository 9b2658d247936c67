"""The motion score, and the warnings of eval.py and of training about a model that is useless."""

import json
from html import unescape
from pathlib import Path

import numpy as np
import pytest
import torch

from nanovwm import WorldModel, write_episode
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.metrics.frames import score
from nanovwm.world.data.clips import Clips
from nanovwm.world.data.sources import pushing_sources
from nanovwm.world.metrics.diagnoses import diagnose_actions, diagnose_tokenizer
from nanovwm.world.metrics.motion import motion_score, motion_sums
from nanovwm.world.metrics.report import evaluate
from tiny_runs import logged


def walking(columns, row=3):
    """A video [1, F, 3, 16, 16] of a red square on a still, textured background."""
    background = torch.randint(100, 150, (3, 16, 16), generator=torch.Generator().manual_seed(0)) / 255
    video = background.repeat(len(columns), 1, 1, 1)
    for frame, column in zip(video, columns, strict=True):
        if column is not None:
            frame[:, row : row + 2, column : column + 2] = torch.tensor([1.0, 0, 0])[:, None, None]
    return video[None]


def motion(predicted, truth):
    return motion_score(motion_sums(predicted[:, None], truth)[:, 0].numpy())


def test_an_eraser_beats_repeat_last_by_psnr_but_has_no_motion():
    truth, erased, repeated = walking([3, 6, 9]), walking([None] * 3), walking([0] * 3)
    assert score(erased, truth)["psnr"].mean() > score(repeated, truth)["psnr"].mean() + 2
    assert motion(erased, truth) == motion(repeated, truth) == motion(walking([3, 6, 9], row=9), truth) == 0
    assert motion(truth, truth) == pytest.approx(1)
    assert 0.1 < motion(walking([4, 7, 10]), truth) < 0.9
    assert motion(truth, repeated) is None and motion(truth[:, :1], truth[:, :1]) is None
    assert motion(truth, repeated + 0.08 * torch.rand_like(repeated)) is None  # a camera's noise


def test_motion_is_the_concordance_of_the_moving_pixels():
    truth = walking([0, 1, 5, 5])
    predicted = (truth * 100 + torch.randint(100, truth.shape)).round() / 255
    moving = (truth[0] != truth[0, :1]).any(dim=0).any(dim=0)
    pixels = zip(predicted[0][..., moving].flatten(1).T, truth[0][..., moving].flatten(1).T, strict=True)
    covariance = sum(np.cov(p, t) for p, t in pixels)
    assert motion(predicted, truth) == pytest.approx(2 * covariance[0, 1] / covariance.trace(), rel=1e-5)


def sums(score, clips=8):
    return np.array([[score, 1.0]] * clips + [[0, 0]] * 300)  # clips that stand still count for nothing


def test_a_collapse_is_told_from_a_sparse_scene():
    sparse = np.zeros((308, 8, 256), int)  # one background code, but for one position a frame
    sparse[:8, range(8), range(8)] = range(1, 9)
    by_position = np.broadcast_to(np.arange(256), sparse.shape)
    assert diagnose_tokenizer(sums(0.6), sparse, 8192) == diagnose_tokenizer(sums(0.9), sparse > 0, 8192) == []
    assert "collapsed: it uses 2 of its 8192" in diagnose_tokenizer(sums(0.6), sparse > 0, 8192)[0]
    assert "change in 0% of" in diagnose_tokenizer(sums(0), by_position, 8192)[0]
    assert "loses what moves" in diagnose_tokenizer(sums(0.3), sparse, 8192)[0]
    assert "may be chance" not in diagnose_tokenizer(sums(0), by_position, 8192)[0]
    assert "only 7 of the clips, so it may be chance" in diagnose_tokenizer(sums(0, clips=7), by_position[1:], 8192)[0]


def test_either_score_can_show_that_actions_matter():
    assert diagnose_actions(sums(0.7), sums(0.69), 30, 29) == diagnose_actions(sums(0.7), sums(0.4), 30, 30) == []
    assert diagnose_actions(sums(0.7), sums(0.69), 30, 29.9) and diagnose_actions(sums(0.01), sums(0), 30, 30)


@torch.no_grad()
def broken(fault):
    """The bundled model, with one part of it zeroed."""
    model = WorldModel.from_pretrained(DEMO_MODEL)
    parts = {
        "encoder": model.tokenizer.quant_linear,
        "decoder": model.tokenizer.post_quant_linear,
        "actions": model.dynamics.action_linear,
    }
    if fault:
        parts[fault].weight.zero_()
    return model


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (None, []),
        ("encoder", ["collapsed: it uses 1 of its 128"]),
        pytest.param("decoder", ["tokenizer loses what moves"], marks=pytest.mark.slow),
        ("actions", ["rollouts lose what moves", "ignores its actions"]),
    ],
)
def test_each_fault_gets_its_own_warning(fault, said):
    report, _ = evaluate(broken(fault), Clips(pushing_sources(10, 3, 32, held_out=True), 3), range(10))
    assert report["moving_clips"] >= 8 and report["baselines"]["repeat_last"]["motion"] == 0
    for words, warning in zip(said, report["warnings"], strict=True):
        assert words in warning


def test_eval_warns_in_the_terminal_the_json_and_the_page(run):
    broken("encoder").save_pretrained("collapsed")
    said = run("eval", "--model", "collapsed", "--data", "pushing", "--examples", 3, "--frames", 2)
    found = json.loads(Path("runs/eval/metrics.json").read_text())
    (warning,) = found["warnings"]
    assert "only 3 of the clips" in warning and "See the warnings below." in said.splitlines()[0]
    assert "--config world" in warning and found["baselines"]["tokenizer"]["motion"] == 0 and " Motion " in said
    assert f"Warning: {warning}" in said and warning in unescape(Path("runs/eval/report.html").read_text())


@pytest.mark.usefixtures("models_loaded_once")
def test_a_video_that_stands_still_has_no_score_and_no_warning(run):
    write_episode("still.npz", np.full((10, 32, 32, 3), 99, np.uint8), np.random.default_rng(0).normal(size=(9, 2)))
    said = run("eval", "--data", "still.npz", "--frames", 2)
    found = json.loads(Path("runs/eval/metrics.json").read_text())
    assert (found["motion"], found["motion_by_window"], found["warnings"]) == (None, [None], [])
    assert "nothing moves" in said


@pytest.mark.parametrize(
    ("recipe", "metric"),
    [pytest.param("finetune-tokenizer", "val_motion", marks=pytest.mark.slow), ("finetune", "val_tokenizer_motion")],
)
def test_training_warns_once_after_its_last_validation(run, recipe, metric):
    broken("encoder").save_pretrained("collapsed")
    data = ["data.path=pushing", "data.max_episodes=4", "data.clip_frames=3", "data.val_examples=10"]
    short = ["train.steps=2", "train.validate_every=1", "train.lr=0", "train.batch_size=1", "train.workers=0"]
    extra = ["loss.lpips=0"] if "tokenizer" in recipe else []
    said = run("train", "--config", recipe, "model.pretrained=collapsed", "train.out=run", *data, *short, *extra)
    assert said.count("Warning: ") == 1
    assert said.index("Warning: The tokenizer has collapsed") > said.index("step 2, validation")
    assert logged("run", metric) == pytest.approx([0, 0], abs=1e-3)
