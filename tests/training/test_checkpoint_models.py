"""A checkpoint opens as the model that a run which ended there would export, and so does a run that is still going."""

import json
import os
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from nanovwm import ImageModel, TextModel, WorldModel, read_episodes
from nanovwm.image import amused
from nanovwm.world import files
from recorded import CASES
from tiny_runs import at_step, logged, perform

SAVED = CASES / "v1"
PICTURE = torch.linspace(0, 1, 3 * 16 * 16).view(3, 16, 16).mT
TUNE = {
    "dynamics": ["model.pretrained=dynamics", "lora.rank=2"],
    "tokenizer": ["model.pretrained=tokenizer", "lora.rank=2"],
    "amused": ["model.pretrained=amused", "model.tokenizer=", "lora.rank=2"],
}


@pytest.fixture(autouse=True)
def _saved():
    shutil.copytree(SAVED, ".", dirs_exist_ok=True)
    shutil.copytree("amused/model/vqvae", "vq/vqvae")


def tensors_of(name, source):
    if name == "dynamics":
        model = WorldModel.from_pretrained(source)
        return [model.dynamics.state_dict(), model.tokenizer.state_dict(), torch.tensor(model.dataset.action_std)]
    if name == "tokenizer":
        return files.load_tokenizer(files.find(source)).state_dict()
    if name == "vq":
        return amused.load_vq(amused.find(source)).state_dict()
    if name == "amused":
        parts = ImageModel.from_pretrained(source)._parts
        return [parts.transformer.state_dict(), parts.text_encoder.state_dict()]
    return TextModel.from_pretrained(source, tuned=False)._parts.family.model.state_dict()


@pytest.mark.parametrize(
    ("name", "options", "export"),
    [
        ("dynamics", [], "model"),
        pytest.param("dynamics", TUNE["dynamics"], "adapter", marks=pytest.mark.slow),
        pytest.param("tokenizer", [], "model", marks=pytest.mark.slow),
        pytest.param("tokenizer", TUNE["tokenizer"], "adapter", marks=pytest.mark.slow),
        pytest.param("vq", [], "model", marks=pytest.mark.slow),
        pytest.param("amused", [], "model", marks=pytest.mark.slow),
        pytest.param("amused", TUNE["amused"], "adapter", marks=pytest.mark.slow),
        pytest.param("labels", [], "model", marks=pytest.mark.slow),
        ("adapter", ["model.merge=true"], "adapter"),
    ],
)
def test_a_checkpoint_and_an_unfinished_run_open_as_the_model_of_that_step(name, options, export):
    recipe = ["--config", f"{name}.toml", "train.ema_decay=0.9", *options]
    perform([*recipe, "train.out=run"], stop_at=2)
    perform([*recipe, "train.out=ended", "train.steps=2", "--resume", "run"])  # no step is left, so it only exports

    checkpoint = Path("run/checkpoints/step-000002")
    assert [path.name for path in checkpoint.iterdir() if path.is_dir()] == [export]
    want = tensors_of(name, "ended/model")
    tolerance = 1e-6 if export == "adapter" else 0
    torch.testing.assert_close(tensors_of(name, "run"), want, atol=tolerance, rtol=0)
    checkpoint.rename("moved")
    shutil.rmtree("run")
    torch.testing.assert_close(tensors_of(name, "moved"), want, atol=tolerance, rtol=0)


def test_the_commands_take_a_run_that_is_going_and_need_none_of_its_data(run, refusal):
    Path("data").mkdir()
    rng = np.random.default_rng(0)
    for number in range(3):
        np.savez(f"data/{number}.npz", image=rng.integers(0, 256, (4, 16, 16, 3), np.uint8), action=rng.random((3, 2)))
    said = []

    def use(_):
        Path("data").rename("hidden")
        said.append(run("sample", "--model", "run", "--input", "hidden/0.npz"))
        run("eval", "--model", "run/checkpoints/step-000001", "--data", "hidden", "--examples", 1, "--cache", "c")
        Path("hidden").rename("data")

    recipe = ["--config", "dynamics.toml", "data.path=data", "train.steps=3", "train.save_every=1", "train.out=run"]
    with at_step(1, lambda _: said.append(refusal("sample", "--model", "run"))), at_step(3, use):
        perform(recipe)
    assert "no model or checkpoint yet" in said[0]
    assert said[1].count("run is unfinished") == 1 and "step-000002" in said[1]
    assert Path("rollout.gif").exists() and Path("runs/eval/rollouts.gif").exists()
    with pytest.raises(ValueError, match="holds no episodes"):  # neither the report nor the cache is data
        read_episodes("runs")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["amused", "labels"])
def test_sample_takes_a_checkpoint_of_the_other_families(name, run):
    perform(["--config", f"{name}.toml", "train.out=run"], stop_at=1)
    Image.new("RGB", (16, 16)).save("black.png")
    asked = {"amused": ["--prompt", "red cross"], "labels": ["--prompt", "<C>", "--image", "black.png"]}[name]
    out = {"amused": "out.png", "labels": "out.jsonl"}[name]
    short = {"amused": ["--steps", 2], "labels": ["--max-tokens", 2]}[name]
    run("sample", "--model", "run/checkpoints/step-000001", *asked, *short, "--out", out)
    assert os.path.getsize(out) > 0


def test_checkpoints_share_the_frozen_tokenizer_unless_it_was_changed():
    def file(step):
        return Path(f"run/checkpoints/step-{step:06d}/model", files.TOKENIZER)

    def damage(_):
        assert file(1).samefile(file(2))
        file(2).write_bytes(b"")

    with at_step(3, damage):
        perform(["--config", "dynamics.toml", "train.out=run", "train.save_every=1"], stop_at=4)
    assert file(3).samefile(file(4))
    torch.testing.assert_close(tensors_of("tokenizer", "run"), tensors_of("tokenizer", "tokenizer"), atol=0, rtol=0)


def test_a_checkpoint_of_format_1_says_how_to_export_it(refusal):
    said = refusal("sample", "--model", "dynamics/checkpoints/step-000040")
    assert "format 1" in said
    command = shlex.split(said.splitlines()[1].replace("RECIPE", "dynamics.toml"))
    perform(command[2:])
    assert WorldModel.from_pretrained("NEW").rollout(PICTURE[None, None], torch.zeros(1, 2, 2)).frames.shape[2] == 2


def test_a_checkpoint_without_its_model_is_passed_over_and_gets_one_on_resuming(refusal, capsys):
    recipe = ["--config", "dynamics.toml", "train.out=run", "train.save_every=1", "--resume"]
    perform([*recipe, "train.save_model=false"], stop_at=1)
    assert "train.save_model=false" in refusal("sample", "--model", "run")

    def fill_the_disk(trainer):
        def export(model, folder):
            (folder / "model").mkdir(parents=True, exist_ok=True)
            raise OSError("No space left on device")

        trainer.task.export = export

    with at_step(2, fill_the_disk):
        perform(recipe, stop_at=2)
    said = capsys.readouterr().err
    assert "step-000002 can be resumed, but its model could not be written: No space" in said
    torch.testing.assert_close(tensors_of("dynamics", "run"), tensors_of("dynamics", "run/checkpoints/step-000001"))
    assert "holds no model" in refusal("sample", "--model", "run/checkpoints/step-000002")


def test_an_extended_run_that_was_stopped_opens_as_its_newest_model(capsys):
    recipe = ["--config", "dynamics.toml", "train.out=run", "--resume"]
    perform([*recipe[:-1], "train.steps=1"])
    perform(["train.steps=3", *recipe], stop_at=2)
    assert files.find("run") == Path("run/checkpoints/step-000002/model")
    assert "give run/model" in capsys.readouterr().err
    assert files.find("run/model") == Path("run/model")

    record = json.loads(Path("run/.exported.json").read_text())
    Path("run/.exported.json").write_text(json.dumps({"files": record["files"]}))  # as the last release wrote it
    assert files.find("run") == Path("run/checkpoints/step-000002/model")
    perform(["train.steps=2", *recipe])
    assert files.find("run") == Path("run/model")


def test_a_run_that_began_with_no_limit_on_its_warm_up_keeps_it():
    longer = ["train.steps=41", "train.warmup_steps=400", "train.max_warmup_share=0.1", "train.lr=1e-3"]
    perform(["--config", "dynamics.toml", *longer, "train.out=run", "--resume", "dynamics"])
    assert logged("run", "lr") == pytest.approx([1e-3 * 41 / 400])
