"""What format version 4 saved still opens, and still means the same: a run of the task `world` with two cameras,
states, keypoints, a one-pass transformer, a goal cost, a policy and its lineage, and an adapter of it.

cases/v4 was written by `PYTHONPATH=.:tests python tests/test_format_4.py`. Never write it again:
a new format gets a new folder.
"""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from robot_env import CAMERAS, HEIGHT, TINY, WIDTH
from safetensors.torch import load_file, save_file

import nanovwm
from nanovwm import WorldModel
from nanovwm.data.episodes import Reading
from nanovwm.data.find import find_episodes, read_entry
from recorded import CASES
from tiny_runs import logged

SAVED = CASES / "v4"
LONGER = {"train.steps": 6}


def outputs():
    picture = torch.linspace(0, 1, 6 * HEIGHT * WIDTH).view(1, 1, 3, 2 * HEIGHT, WIDTH)
    actions = torch.linspace(-1, 1, 12).view(1, 6, 2)
    made = {}
    for name in ("world", "adapter"):
        model = WorldModel.from_pretrained(name)
        out = model.rollout(picture, actions, states=[[[500, 0.0005, 7]]], temperature=0)
        made[f"{name} frame"] = out.frames[0, 0, -1].clone()
        made[f"{name} rewards"] = out.rewards
        made[f"{name} states"] = out.states / torch.tensor(model.dataset.state_std)
        made[f"{name} cost"] = model.goal_cost.steps_between(out.codes, torch.zeros_like(out.codes)).detach()
    state = WorldModel.from_pretrained("world").start(picture, states=[[[500, 0.0005, 7]]])
    made |= {"action": state.act(), "value": state.value()}
    return made


def resumed_losses():
    nanovwm.train("world/config.json", LONGER, resume="world")
    return logged("world/stages/dynamics")[-3:]


@pytest.fixture
def _saved():
    shutil.copytree(SAVED, ".", dirs_exist_ok=True)


@pytest.mark.usefixtures("_saved")
def test_saved_models_give_what_they_gave():
    # A keypoint may round either way on another processor.
    torch.testing.assert_close(outputs(), load_file("expected.safetensors"), atol=5e-3, rtol=0)


@pytest.mark.usefixtures("_saved")
def test_it_still_knows_which_episodes_it_trained_on(refusal):
    shutil.copytree("episodes", "copies")
    for file in sorted(Path("copies").glob("*.npz")):
        if file.name in json.loads(Path("held_out.json").read_text()):
            file.unlink()
    assert "trained on" in refusal("eval", "--model", "world", "--data", "copies", "--frames", 2)


@pytest.mark.usefixtures("_saved")
def test_a_saved_run_goes_on():
    assert resumed_losses() == pytest.approx(json.loads(Path("losses.json").read_text()), rel=1e-3)


if __name__ == "__main__":
    SAVED.mkdir()
    os.chdir(SAVED)
    nanovwm.collect("robot_env:Robot-v0", "episodes", 4, size=(HEIGHT, WIDTH), camera=CAMERAS, seed=0, workers=1)
    small = {
        "train.precision": "fp32",
        "train.steps": 3,
        "train.eps": 1e-4,
        "train.save_model": False,
        "train.keep_checkpoints": 1,
    }
    nanovwm.train("world", TINY | small | {"data.path": "episodes", "train.out": "world"})
    data = {"path": "episodes", "camera": CAMERAS, "clip_frames": 5, "val_examples": 1}
    lora = {"model.pretrained": "world/model", "lora.rank": 2, "train.steps": 2, "train.lr": 1e-2, "train.out": "lora"}
    nanovwm.train({"task": "dynamics", "data": data}, lora)
    Path("lora/adapter").rename("adapter")

    # Keep only what opening and resuming need.
    for folder in ("lora", "runs", "world/stages/goal", "world/stages/policy", "world/stages/tokenizer/checkpoints"):
        shutil.rmtree(folder)
    for file in [*Path().rglob("*.gif"), *Path().rglob("*.png"), *Path().rglob(".lock")]:
        file.unlink()
    for file in Path().rglob("*.json"):  # so that the folder can move
        if "checkpoints" not in file.parts:
            file.write_text(file.read_text().replace(f"{Path.cwd()}/", ""))
    held_out = WorldModel.from_pretrained("world").dataset.held_out_hashes
    reading = Reading(tuple(CAMERAS))
    _, entries = find_episodes("episodes", reading.camera)
    names = [Path(entry.name).name for entry in entries if read_entry(entry, reading).identity.content in held_out]
    Path("held_out.json").write_text(json.dumps(names))
    save_file(outputs(), "expected.safetensors")

    shutil.copytree("world", "kept")
    Path("losses.json").write_text(json.dumps(resumed_losses()))
    shutil.rmtree("runs")
    shutil.rmtree("world")
    Path("kept").rename("world")
