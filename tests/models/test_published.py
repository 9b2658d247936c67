"""The published checkpoints' own settings, on generated weights under their names."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from nanovwm import WorldModel
from nanovwm.models.simulator import Simulator
from nanovwm.world.files import load_metadata

CASE_WITH_CONTEXT = {1: "ivideogpt-tiny-actions", 2: "ivideogpt-tiny-action-free"}


@pytest.fixture
def downloaded(case_folder):
    return lambda name, context: Path(shutil.copytree(case_folder(CASE_WITH_CONTEXT[context]), name))


@pytest.mark.parametrize(
    ("name", "context", "clip", "also"),  # as in the authors' training scripts
    [
        ("oxe-64-act-free", 2, 16, None),
        ("oxe-64-act-free-medium", 2, 16, None),
        ("oxe-256-act-free", 2, 16, None),
        ("oxe-64-goal-cond", 2, 17, "goal"),
        ("bair-64-act-free", 1, 16, "aux1_image"),
        ("bair-64-act-cond", 1, 16, "aux1_image"),
        ("robonet-64-act-cond", 2, 12, "crop"),
        ("vp2-robosuite-64-act-cond", 2, 12, None),
        ("vp2-robodesk-64-act-cond", 2, 12, None),
    ],
)
def test_a_downloaded_checkpoint_has_its_settings(name, context, clip, also, downloaded):
    folder = downloaded(f"ivideogpt-{name}", context)
    model = Simulator.load(folder)
    assert model.horizon == clip - context and model.metadata == load_metadata(folder)
    found = {"goal": model.metadata.goal_conditioned, "crop": model.dataset.center_crop}
    assert (model.dataset.camera or next(filter(found.get, found), None)) == also


def test_a_renamed_clone_is_known_by_its_remote_and_nothing_else_is_guessed(downloaded):
    folder = downloaded("mine", 2)
    assert Simulator.load(folder).horizon == 14
    (folder / ".git").mkdir()
    (folder / ".git/config").write_text('[remote "origin"]\nurl = git@hf.co:thuml/ivideogpt-oxe-64-goal-cond.git\n')
    model = WorldModel.from_pretrained(folder)
    with pytest.raises(ValueError, match="trained to reach a goal"):
        model.start(torch.rand(1, 2, 3, 64, 64))
    model.save_pretrained("saved")
    assert load_metadata(Path("saved")).goal_conditioned
    assert load_metadata(downloaded("ivideogpt-robonet-64-act-cond", 1)).horizon is None  # it has another context


@pytest.mark.slow
def test_eval_reads_the_camera_of_bairs_model(downloaded, run):
    frames = np.random.default_rng(0).integers(256, size=(2, 2, 64, 64, 3), dtype=np.uint8)
    folder = downloaded("ivideogpt-bair-64-act-cond", 1)
    actions = np.zeros((1, WorldModel.from_pretrained(folder).action_size))
    np.savez("bair.npz", image=frames[0], aux1_image=frames[1], action=actions)
    run("eval", "--model", folder, "--data", "bair.npz", "--lpips", "off", "--fvd", "off")
    assert json.loads(Path("runs/eval/metrics.json").read_text())["protocol"]["camera"] == "aux1_image"
