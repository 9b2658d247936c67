"""What format version 1 saved still opens, and still means the same.

cases/v1 was written by `python tests/test_format_1.py`. Never write it again: a new format gets a new folder.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from nanovwm import ImageModel, TextModel, WorldModel
from recorded import CASES
from tiny_runs import logged, perform

SAVED = CASES / "v1"
RUNS = ("tokenizer", "dynamics", "vq", "amused", "labels", "adapter")
RESUMED = ("dynamics", "adapter")


def outputs():
    picture = torch.linspace(0, 1, 3 * 16 * 16).view(3, 16, 16).mT
    world = WorldModel.from_pretrained("dynamics").rollout(picture[None, None], torch.ones(1, 2, 2) / 2, temperature=0)
    made = {"frames": world.frames, "rewards": world.rewards}
    made["picture"] = ImageModel.from_pretrained("amused").generate("red cross", temperature=0, steps=2)
    for name in ("labels", "adapter"):
        (answer,) = TextModel.from_pretrained(name).generate("<C>", picture, max_tokens=6)
        made[name] = torch.tensor(list(answer.encode()))
    return {name: x.contiguous() for name, x in made.items()}


@pytest.fixture
def _saved():
    shutil.copytree(SAVED, ".", dirs_exist_ok=True)


@pytest.mark.usefixtures("_saved")
def test_saved_models_give_what_they_gave():
    torch.testing.assert_close(outputs(), load_file("expected.safetensors"), atol=1e-4, rtol=0)


@pytest.mark.usefixtures("_saved")
@pytest.mark.parametrize("name", RESUMED)
def test_a_saved_checkpoint_resumes(name):
    perform(["--config", f"{name}.toml", "--resume", f"{name}/checkpoints/step-000040", "train.out=resumed"])
    assert logged("resumed") == pytest.approx(json.loads(Path("losses.json").read_text())[name], rel=1e-3)


if __name__ == "__main__":
    os.chdir(SAVED)
    losses = {}
    for name in RUNS:
        perform(["--config", f"{name}.toml", f"train.out={name}"])
        losses[name] = logged(name)[-3:]
        kept = {"model", "adapter", *["checkpoints"] * (name in RESUMED)}
        for path in (*(p for p in Path(name).iterdir() if p.name not in kept), Path(name, "checkpoints/step-000043")):
            shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    shutil.rmtree("vq")
    shutil.rmtree("runs", ignore_errors=True)
    config = Path("adapter/adapter/adapter_config.json")  # so that the folder can move
    config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    Path("losses.json").write_text(json.dumps({name: losses[name] for name in RESUMED}))
    save_file(outputs(), "expected.safetensors")
