"""What format version 2 saved still opens, and still means the same: a sliding model with a termination head, its
checkpoint with checksums, and an adapter that records its base.

cases/v2 was written by `PYTHONPATH=. python tests/test_format_2.py`. Never write it again:
a new format gets a new folder.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from nanovwm import WorldModel, write_episode
from nanovwm.data import pushing
from recorded import CASES
from tiny_runs import logged, perform

SAVED = CASES / "v2"
CHECKPOINT = "sliding/checkpoints/step-000040"


def outputs():
    picture, made = torch.linspace(0, 1, 3 * 16 * 16).view(1, 1, 3, 16, 16).mT, {}
    for name in ("sliding", CHECKPOINT, "adapter/adapter"):
        out = WorldModel.from_pretrained(name).rollout(picture, torch.linspace(-1, 1, 20).view(1, 10, 2), temperature=0)
        made |= {f"{name} frames": out.frames, f"{name} rewards": out.rewards, f"{name} terminated": out.terminated}
    return made


@pytest.fixture
def _saved():
    shutil.copytree(SAVED, ".", dirs_exist_ok=True)


@pytest.mark.usefixtures("_saved")
def test_saved_models_give_what_they_gave(capsys):
    torch.testing.assert_close(outputs(), load_file("expected.safetensors"), atol=1e-4, rtol=0)
    assert capsys.readouterr().err == ""  # the adapter recognises its base


@pytest.mark.usefixtures("_saved")
def test_a_saved_checkpoint_resumes():
    perform(["--config", "sliding.toml", "--resume", CHECKPOINT, "train.out=resumed"])
    assert logged("resumed") == pytest.approx(json.loads(Path("losses.json").read_text()), rel=1e-3)


if __name__ == "__main__":
    os.chdir(SAVED)
    for number, path in enumerate(pushing.trajectories(4, 8)):
        ends = (np.arange(7) == 6) & (number < 3)
        write_episode(f"episodes/{number}.npz", path.frames(16), path.steps[:, :2], path.steps[:, 2], ends)
    perform(["--config", "sliding.toml", "model.tokenizer=../v1/tokenizer", "train.out=sliding"])
    Path("losses.json").write_text(json.dumps(logged("sliding")[-3:]))
    lora = ["model.pretrained=sliding/model", "model.tokenizer=", "lora.rank=2", "train.steps=5"]
    perform(["--config", "sliding.toml", *lora, "train.out=adapter"])
    shutil.rmtree("sliding/checkpoints/step-000043")
    shutil.rmtree("runs")
    for run, kept in (("sliding", ("model", "checkpoints")), ("adapter", ("adapter",))):
        for path in (path for path in Path(run).iterdir() if path.name not in kept):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    for file in Path("adapter/adapter").glob("*.json"):  # so that the folder can move
        file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
    save_file(outputs(), "expected.safetensors")
