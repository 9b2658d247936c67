"""A run loses neither its steps nor the user's files, and never goes on from damage or trains on its own outputs."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import nanovwm
from recorded import CASES
from tiny_runs import TOKENIZER, assert_same_run, at_step, logged, perform, text_task, weights

LAST = "run/checkpoints/step-000006"


class Killed(BaseException):
    """Stands for a kill: nothing in a run catches it."""


def rows(run):
    """The run's log, without what depends on the machine."""
    found = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    return [{key: x for key, x in row.items() if "second" not in key and key != "peak_memory_gb"} for row in found]


@pytest.fixture
def finished(base, dynamics):
    """The arguments that resume a copy of a finished run."""
    shutil.copytree(base / "dynamics", "run")
    return [*dynamics, "train.out=run", f"data.cache={base}/cache", "--resume"]


@pytest.fixture
def text():
    """The arguments of a run of six steps that takes no time."""
    Path("text.toml").write_text('task = "text"\ntrain.device = "cpu"')
    with text_task():
        yield ["--config", "text.toml", "train.steps=6", "train.batch_size=2", "train.ema_decay=0.9"]


def test_resuming_a_finished_run_keeps_the_users_files(finished):
    own = ["README.md", ".gitattributes", "transformer/notes.txt", "eval/metrics.json"]
    for name in own:
        Path("run/model", name).parent.mkdir(exist_ok=True)
        Path("run/model", name).write_text(name)
    edited = Path("run/model/nanovwm.json").read_text().replace('"passes": 4', '"passes": 5')
    Path("run/model/nanovwm.json").write_text(edited)
    before = weights("run")

    perform(finished)
    assert logged("run", "step") == [1, 2, 3, 4, 5, 6]
    perform([*finished, "train.steps=7"])
    assert [Path("run/model", name).read_text() for name in own] == own
    assert [path.read_text() for path in Path("run").rglob("*.kept-*")] == [edited]
    assert any(not torch.equal(tensor, before[name]) for name, tensor in weights("run").items())


@pytest.mark.parametrize("renames", [1, 2, 3])
def test_a_kill_while_the_export_is_replaced_loses_no_file(text, monkeypatch, renames):
    perform([*text, "train.out=run"])
    for name in ("a.txt", "b.txt"):
        Path("run/model", name).write_text(name)
    rename = Path.rename
    made = []

    def rename_until_killed(path, target):
        if len(made) == renames:
            raise Killed  # and so does any rename that would clean up
        made.append(path)
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "rename", rename_until_killed)
        perform([*text, "train.out=run", "--resume"])
    perform([*text, "train.out=run", "--resume"])
    assert sorted(os.listdir("run/model")) == ["a.txt", "b.txt", "model.safetensors"]


def test_a_model_folder_that_is_a_link_is_not_written_through(text):
    perform([*text, "train.out=run"])
    Path("run/model").rename("elsewhere")
    Path("run/model").symlink_to("../elsewhere")
    before = Path("elsewhere/model.safetensors").read_bytes()
    perform([*text, "train.out=run", "--resume", "train.steps=7"])
    assert Path("run/model.kept-1/model.safetensors").read_bytes() == before
    assert Path("run/model/model.safetensors").read_bytes() != before


def validating(killed_at=None):
    """Give the text task a validation that reports one weight, and is killed at the step `killed_at`."""

    def install(trainer):
        def validate(model, picture):
            if trainer.progress.step == killed_at:
                raise Killed
            return {"weight": model.model.norm.weight[0].item()}

        type(trainer.task).validate = staticmethod(validate)

    return at_step(1, install)


@pytest.mark.parametrize(
    ("killed_at", "stop_at"), [pytest.param(3, None, marks=pytest.mark.slow), (6, None), (None, 3)]
)
def test_a_run_that_ends_in_a_validation_resumes_to_the_same_log(text, monkeypatch, killed_at, stop_at):
    monkeypatch.setattr("tiny_runs.TextTask.validate", None)  # so that it is put back
    recipe = [*text, "train.log_every=2", "train.validate_every=3", "train.save_every=3"]
    if killed_at:
        with validating(killed_at), pytest.raises(Killed):
            perform([*recipe, "train.out=run"])
        assert Path(f"run/checkpoints/step-{killed_at:06d}").is_dir()
    else:
        with validating():
            perform([*recipe, "train.out=run"], stop_at)
    with validating():
        perform([*recipe, "train.out=unbroken"])

    for _ in range(2):  # the second time, nothing is left to do
        perform([*recipe, "train.out=run", "--resume"])
        assert rows("run") == rows("unbroken")
    assert [row["step"] for row in rows("run") if "val_weight" in row] == [3, 6]
    assert_same_run("run", "unbroken")

    perform([*recipe, "train.out=branch", "--resume", "unbroken/checkpoints/step-000003"])
    assert rows("branch") == [row for row in rows("unbroken") if row["step"] > 3]


def test_zeroed_bytes_in_a_checkpoint_are_refused(finished, refusal):
    file = Path(LAST, "__0_0.distcp")
    content = file.read_bytes()
    tensor = max(weights("run").items(), key=lambda item: ("q_proj" in item[0], item[1].numel()))[1]
    start = content.index(tensor.numpy().tobytes()[:512])
    file.write_bytes(content[:start] + bytes(512) + content[start + 512 :])
    said = refusal("train", *finished)
    assert LAST in said and "__0_0.distcp is damaged" in said and "the one before it" in said


@pytest.mark.parametrize(
    ("old", "new"), [('"updates": 6', '"updates": 4'), ('"checksums"', '"checksumr"'), ("__0_0", "__1_0")]
)
def test_a_flipped_bit_in_a_checkpoints_state_is_refused(finished, refusal, old, new):
    file = Path(LAST, "state.json")
    file.write_text(file.read_text().replace(old, new))
    assert "the one before it" in refusal("train", *finished)


@pytest.mark.parametrize(
    ("number", "fix"), [(errno.ENOSPC, "Free some space"), (errno.EACCES, "writable"), (errno.EIO, "Fix that")]
)
def test_a_failed_save_names_its_cause_and_that_causes_fix(text, refusal, monkeypatch, number, fix):
    perform([*text, "train.out=run"])
    mkdir = os.mkdir

    def failing_mkdir(path, *arguments):
        if "checkpoints" not in str(path):
            return mkdir(path, *arguments)
        try:
            raise FileNotFoundError("handled, as when mkdir makes a folder's parents")
        except FileNotFoundError:
            raise OSError(number, os.strerror(number)) from None

    monkeypatch.setattr(os, "mkdir", failing_mkdir)
    said = refusal("train", *text, "train.out=run", "--resume", "train.steps=7")
    assert os.strerror(number) in said and fix in said and "step-000006 is whole" in said
    assert ("Free some space" in said) == (number == errno.ENOSPC)


def test_an_absurd_batch_is_refused_before_anything_is_loaded(refusal):
    said = refusal("train", "--config", "demo", "train.batch_size=1048576")
    assert "train.batch_size must be from 1 to 65536" in said


def test_outputs_under_the_data_path_are_no_episodes(episode_file):
    for number in range(4):
        episode_file(f"{number}.npz", frames=4, seed=number, action=None)
    recipe = [*TOKENIZER, "data.path=.", "data.holdout=0.3", "train.steps=2", "train.validate_every=1", "--resume"]
    perform(recipe)
    assert len(list(Path("runs/demo-tokenizer/samples").glob("*.gif"))) == 2 and Path("runs/cache").is_dir()
    perform([*recipe, "train.steps=3"])  # refused, if it finds other episodes

    episode_file("runs/demo-tokenizer/collected/0.npz", seed=9, action=None)
    assert len(list(nanovwm.read_episodes("."))) == 5
    sample = min(Path("runs/demo-tokenizer/samples").glob("*.gif"))
    with pytest.raises(ValueError, match=f"only what nanovwm drew. To read {sample}, give that file"):
        nanovwm.read_episodes(sample.parent)
    assert len(list(nanovwm.read_episodes(sample))) == 1


def test_outputs_under_the_data_path_are_no_images(run):
    rng = np.random.default_rng(0)
    Path("samples").mkdir()  # the user's own, though it is beside a copy of a run's config
    Path("config.json").write_text(json.dumps({"task": "vq", "origin": []}))
    for name in ("red", "green", "samples/blue"):
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8)).save(f"{name}.png")
    recipe = ["--config", CASES / "v1/vq.toml", "data.path=.", "--resume"]
    assert ": 3 pictures" in run("train", *recipe, "train.steps=1")
    assert Path("runs/vq/preview.png").exists() and Path("runs/vq/samples/step-000001.png").exists()
    said = run("train", *recipe, "train.steps=2")
    assert ": 3 pictures" in said and "runs/vq/metrics.jsonl" not in said
