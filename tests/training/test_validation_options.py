"""The optional parts of a validation give what eval.py gives, and change nothing else in a run."""

import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch

from recorded import CASES
from tiny_runs import logged, perform, weights


class PooledPixels(torch.nn.Module):
    """Stands in for I3D."""

    def forward(self, x: torch.Tensor, rescale: bool = False, resize: bool = False, return_features: bool = False):
        return torch.nn.functional.adaptive_avg_pool3d(x, (2, 2, 2)).flatten(1)


@pytest.fixture
def recipe(episode_file):
    shutil.copy(CASES / "v1/dynamics.toml", ".")
    for number in range(3):
        episode_file(f"data/{number}.npz", frames=9, seed=number)
    data = ["data.path=data", "data.clip_frames=9", "data.holdout=0.5", "data.val_examples=2"]
    return ["--config", "dynamics.toml", f"model.tokenizer={CASES}/v1/tokenizer", *data, "train.steps=3"]


def test_the_first_step_can_be_validated_with_the_best_of_several_samples(recipe):
    perform([*recipe, "data.clip_frames=2", "train.out=run", "train.validate_first_step=true", "validation.best_of=2"])
    for key in ("val_psnr", "val_best_psnr", "val_best_ssim"):
        assert [score is not None for score in logged("run", key)] == [True, False, True]


@pytest.mark.slow
def test_lpips_fvd_and_the_best_of_several_samples_are_evals(recipe, lpips_folder, run):
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(PooledPixels()).save("i3d.pt")
    networks = [f"validation.lpips_weights={lpips_folder}", "validation.fvd_weights=i3d.pt"]
    options = ["validation.lpips=true", "validation.fvd=true", "validation.best_of=2", *networks]
    perform([*recipe, "train.out=plain", "train.validate_first_step=true"])
    assert [score is not None for score in logged("plain", "val_psnr")] == [True, False, True]
    assert logged("plain", "val_lpips") == logged("plain", "val_fvd") == logged("plain", "val_best_psnr") == [None] * 3

    perform([*recipe, "train.out=run"], stop_at=1)
    perform([*recipe, "train.out=run", *options, "--resume"])
    torch.testing.assert_close(weights("run"), weights("plain"), atol=0, rtol=0)
    assert logged("run", "val_psnr") == [None, None, logged("plain", "val_psnr")[-1]]

    command = ["eval", "--model", "run", "--data", "data", "--lpips", lpips_folder, "--fvd", "i3d.pt"]
    paper = ["--protocol", "ivideogpt", "--samples", 2]
    for flags, prefix, metrics in (([], "val_", ["lpips", "fvd"]), (paper, "val_best_", ["psnr", "ssim", "lpips"])):
        run(*command, *flags)
        report = json.loads(Path("runs/eval/metrics.json").read_text())
        for metric in metrics:
            assert logged("run", prefix + metric)[-1] == pytest.approx(report[metric], rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["validation.lpips=true"], "Set validation.lpips_weights"),
        (["validation.fvd=true", "validation.fvd_weights=gone.pt"], "gone.pt: no such file"),
        (["validation.fvd=true", "data.clip_frames=8"], "data.clip_frames of 9 or more"),
        (["validation.best_of=1025"], "validation.best_of must be from 1 to 1024"),
    ],
)
def test_what_cant_be_scored_is_refused_before_the_first_step(recipe, refusal, options, message):
    assert message in refusal("train", *recipe, *options)
    assert not Path("runs").exists()
