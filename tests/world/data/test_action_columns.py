"""A model records the names of its action columns, and tables with another order are put right or refused."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import forms
from nanovwm import WorldModel
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.messages import InputError
from nanovwm.models.spaces import DatasetInfo, Metadata
from nanovwm.world.control.env import read_starts
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.dataset import Mixture
from nanovwm.world.tasks.finetune import Base

RNG = np.random.default_rng(0)
FRAMES = RNG.integers(0, 256, (2, 5, 32, 32, 3), np.uint8)
COLUMNS = {name: RNG.normal(size=(2, 4)) * 30 for name in ("action_x", "action_y", "action_z", "reward")}


def write(folder, *headers):
    """Two episodes, each with its own header if two are given."""
    for e, header in enumerate((headers * 2)[:2]):
        forms.write_pictures(Path(folder, str(e)), FRAMES[e])
        names = [*header.split(), "reward"]
        rows = np.column_stack([COLUMNS[name][e] for name in names])
        np.savetxt(f"{folder}/{e}.csv", rows, delimiter=",", header=",".join(names), comments="")
    return folder


def test_the_commands_and_the_environment_follow_the_models_order(dynamics, run, refusal):
    write("xy", "action_x action_y")
    write("yx", "action_y action_x")
    write("yz", "action_y action_z")
    run("train", *dynamics, "data.path=xy", "train.out=run", "train.steps=2")
    model = WorldModel.from_pretrained("run")
    assert model.dataset.action_names == ("action_x", "action_y")

    results = []
    for data in ("xy", "yx"):
        run("sample", "--model", "run", "--input", f"{data}/0", "--out", f"{data}.npz")
        printed = run(
            "eval", "--model", "run", "--data", data, "--all", "--out", "scores", "--examples", 2, "--frames", 2
        )
        report = json.loads(Path("scores/metrics.json").read_text())
        results.append((np.load(f"{data}.npz")["rewards"].tolist(), report["loss"], report["curves"]))
    assert results[0] == results[1]
    assert "put in the model's order" in printed
    assert len(read_starts(model, write("both", "action_x action_y", "action_y action_x"))[0]) == 2

    message = "action_y action_z, and the model's are action_x action_y"
    assert message in refusal("sample", "--model", "run", "--input", "yz/0")
    assert message in refusal("eval", "--model", "run", "--data", "yz")
    with pytest.raises(InputError, match=message):
        read_starts(model, "yz")


def test_fine_tuning_keeps_the_weights_only_of_columns_that_match():
    old = DatasetInfo(action_size=2, action_names=("action_x", "action_y"))
    base = Base(str(DEMO_MODEL), None, None)
    base.metadata = Metadata(datasets={"old": old})

    def tuned_on(header):
        mixture = Mixture(DataConfig(write(header, header), clip_frames=3), 16)
        records = base.describe(mixture, actions=True, states=False, keep_units=True)
        kept = base.kept_columns(records, "action", True)
        (dataset,) = mixture.datasets
        (record,) = records.values()
        return (dataset.train.steps([0]), dataset.held.steps([0])), record, kept

    want, want_record, _ = tuned_on("action_x action_y")
    got, record, kept = tuned_on("action_y action_x")
    torch.testing.assert_close(got, want, atol=0, rtol=0)
    assert (record.action_names, record.action_low) == (old.action_names, want_record.action_low)
    assert kept == ([0, 1], [0, 1])

    _, record, kept = tuned_on("action_y action_z")
    assert (record.action_names, kept) == (("action_y", "action_z"), ([], []))


def test_episodes_that_share_a_column_in_different_places_are_not_trained_on_together():
    write("data", "action_x action_y", "action_y action_z")
    with pytest.raises(InputError, match="different orders"):
        Mixture(DataConfig("data", clip_frames=3), 16)
