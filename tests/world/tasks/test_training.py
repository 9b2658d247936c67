"""The two tasks through train.py: what they learn, log, cache and inherit."""

import json
import os
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nanovwm import WorldModel
from nanovwm.api import load_config
from nanovwm.training import trainer
from nanovwm.training.recipe import bundled, read_settings
from nanovwm.training.trainer import Progress
from nanovwm.world import files
from nanovwm.world.tasks import tokenizer
from nanovwm.world.tasks.dynamics import Task
from tiny_runs import DATA, TOKENIZER, assert_same_run, logged, perform, weights

ONE_STEP = ["data.path=pushing", *DATA, "data.val_examples=1", "train.steps=1", "train.batch_size=2"]


@pytest.mark.slow
def test_the_tokenizer_learns_and_keeps_its_codebooks_in_use():
    small = ["model.vq.num_vq_embeddings=32", "model.vq.num_dyn_embeddings=32"]  # or 24 clips couldn't use them all
    small += ["data.sliding=false"]  # train on clips like those that validation scores
    perform(["--config", "demo-tokenizer", "train.steps=160", "data.max_episodes=200", "data.val_examples=24", *small])
    final = json.loads(Path("runs/demo-tokenizer/metrics.jsonl").read_text().splitlines()[-1])
    assert final["val_psnr"] > 20 and min(final["val_context_code_usage"], final["val_future_code_usage"]) > 0.7
    assert Image.open("runs/demo-tokenizer/samples/step-000160.gif").n_frames == 9


def test_every_loss_of_the_dynamics_task_falls(dynamics):
    perform([*dynamics, "train.steps=100", "train.log_every=10", "data.val_examples=1", "train.out=run"])
    for name in ("token_loss", "reward_loss", "action_recon_loss"):
        assert logged("run", name)[-1] < logged("run", name)[0] / 2
    for name in ("lr", "grad_norm", "examples_per_second", "data_wait_seconds", "peak_memory_gb"):
        assert all(value > 0 for value in logged("run", name))


@pytest.mark.parametrize(
    ("task", "precision"),
    [
        ("tokenizer", "bf16"),
        ("dynamics", "fp16"),
        pytest.param("tokenizer", "fp16", marks=pytest.mark.slow),
        pytest.param("dynamics", "bf16", marks=pytest.mark.slow),
    ],
)
def test_half_precision_follows_float32(base, dynamics, task, precision, monkeypatch):
    monkeypatch.setattr(trainer, "Progress", lambda: Progress(loss_scale=256.0))  # so that no step overflows
    perform([*(dynamics if task == "dynamics" else TOKENIZER), f"train.precision={precision}", "train.out=run"])
    assert logged("run") != logged(base / task)
    for name in ("loss", "grad_norm"):
        assert logged("run", name)[0] == pytest.approx(logged(base / task, name)[0], rel=0.05)


def test_fp16_lowers_its_loss_scale_until_gradients_fit(dynamics):
    perform([*dynamics, "train.precision=fp16", "loss.reward=1e3", "train.steps=20", "train.max_skipped_steps=1"])
    skipped = logged("runs/demo", "skipped_steps")  # the total so far, at each of the 20 steps
    assert len(skipped) == 20 and 1 < skipped[-1] < 15
    # A step that overflows halves the scale and logs none. Every other step logs the scale that it used.
    want = [None if now > before else 2 ** (16 - now) for before, now in pairwise([0, *skipped])]
    assert logged("runs/demo", "loss_scale") == want


def test_the_average_is_what_is_validated_and_exported(dynamics):
    steady = [*dynamics, "train.schedule=constant", "data.val_examples=1"]
    for steps in (1, 2):
        perform([*steady, f"train.steps={steps}", f"train.out=after-{steps}"])
    perform([*steady, "train.steps=1", "train.lr=0", "train.out=after-0"])
    perform([*steady, "train.steps=2", "train.ema_decay=0.1", "train.out=averaged"])
    w0, w1, w2 = (weights(f"after-{steps}") for steps in range(3))
    torch.testing.assert_close(weights("averaged"), {k: 0.01 * w0[k] + 0.09 * w1[k] + 0.9 * w2[k] for k in w0})
    assert logged("averaged") == logged("after-2") and logged("averaged", "val_loss") != logged("after-2", "val_loss")


def test_clipping_bounds_the_gradient(dynamics, monkeypatch):
    norms, step = [], torch.optim.AdamW.step

    def spy(self):
        norms.append(torch.nn.utils.get_total_norm([p.grad for g in self.param_groups for p in g["params"]]).item())
        step(self)

    monkeypatch.setattr(torch.optim.AdamW, "step", spy)
    perform([*dynamics, "train.optimizer=adamw", "train.clip_norm=0.01", "train.epochs=1"])
    assert norms == pytest.approx([0.01] * 3, rel=1e-3) and min(logged("runs/demo", "grad_norm")) > 0.1


def test_the_token_cache_changes_nothing_and_is_never_stale(base, dynamics, episode_file, monkeypatch):
    tokenized, tokenize = [], Task.tokenize
    monkeypatch.setattr(
        Task, "tokenize", lambda self, clips, **how: tokenized.append(len(clips)) or tokenize(self, clips, **how)
    )

    def clips_tokenized(out, *options):
        tokenized.clear()
        perform([*dynamics, "data.path=data", f"train.out={out}", *options])
        return sum(tokenized)

    def clips_cached(*options):
        tokenized.clear()
        Task(load_config(dynamics[1], [*dynamics[2:], "data.path=data", *options])[1], torch.device("cpu"))
        return sum(tokenized)

    episode_file("data/only.npz")
    assert clips_tokenized("plain", "data.cache_tokens=false") == 30 and not list(Path().glob("runs/cache/tokens*"))
    assert clips_cached() == 10
    assert clips_tokenized("warm") == 0
    assert_same_run("warm", "plain")
    os.truncate(next(Path("runs/cache").glob("tokens*/*")), 99)
    assert clips_cached() == 10

    frames = np.load("data/only.npz")["image"]
    frames[3, 5, 5, 0] ^= 1
    episode_file("data/only.npz", image=frames)
    assert clips_cached() == 10
    assert clips_cached("data.stride=2") == 8
    perform([*TOKENIZER, "train.out=other", "train.steps=1"])
    assert clips_cached("model.tokenizer=other") == 10


def test_adding_actions_and_rewards_starts_from_the_published_model(case_folder):
    folder = case_folder("ivideogpt-tiny-action-free")
    perform(["--config", "finetune", f"model.pretrained={folder}", *ONE_STEP, "train.lr=0"])
    old, new = WorldModel.from_pretrained(folder), WorldModel.from_pretrained("runs/finetune")
    context = torch.rand(1, old.context_frames, 3, 64, 64)
    out = new.rollout(context, torch.randn(1, 1, 2))
    assert torch.equal(out.codes, old.rollout(context, frames=1).codes) and out.rewards.shape == (1, 1, 1)


def test_a_pretrained_action_layer_keeps_its_units_or_starts_afresh(base, episode_file, run):
    old = WorldModel.from_pretrained(base / "dynamics")
    for size in (2, 7):
        path = episode_file(f"{size}.npz", action_size=size)
        options = [
            f"model.pretrained={base}/dynamics",
            *ONE_STEP,
            f"data.path={path}",
            f"train.out={size}",
            "train.lr=0",
        ]
        said, new = run("train", "--config", "finetune", *options), WorldModel.from_pretrained(str(size))
        assert "reward_linear is dropped" in said and ("starts afresh" in said) == (size == 7)
        mean = old.dataset.action_mean if size == 2 else np.load(path)["action"].mean(0)
        assert new.dataset.action_mean == pytest.approx(mean, abs=1e-6)
        assert torch.equal(new.dynamics.action_linear.weight, old.dynamics.action_linear.weight) == (size == 2)


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.slow), 2])
def test_both_stages_fine_tune_with_a_shorter_context(case_folder, episode_file, rank):
    folder = case_folder("ivideogpt-tiny-action-free")
    options = [f"model.pretrained={folder}", *ONE_STEP, f"lora.rank={rank}", "train.warmup_steps=0", "train.lr=1e-3"]
    if rank:  # one episode has none to hold out, which saves the validation
        options.append(f"data.path={episode_file()}")
    perform(["--config", "finetune-tokenizer", *options, "loss.lpips=0", "model.context_frames=1"])
    old, new = files.load_tokenizer(folder), files.load_tokenizer(Path("runs/finetune-tokenizer/model"))
    assert (old.config.context_length, new.config.context_length) == (2, 1)
    for name, tensor in new.state_dict().items():
        before = old.state_dict()[name][-len(tensor) :]  # of the positions, the last frame's
        torch.testing.assert_close(tensor, before, atol=0.05, rtol=0)
        if name.endswith(("conv1.weight", "kv_pos_emb")):
            assert torch.equal(tensor, before) == (rank > 0 and "kv_pos_emb" in name)

    tokenizer = "runs/finetune-tokenizer" + "/adapter" * (rank > 0)
    perform(["--config", "finetune", *options, f"model.tokenizer={tokenizer}"])
    model = WorldModel.from_pretrained("runs/finetune" + "/adapter" * (rank > 0))
    torch.testing.assert_close(model.tokenizer.state_dict(), new.state_dict())
    assert model.rollout(torch.rand(1, 1, 3, 64, 64), torch.zeros(1, 2, 2)).frames.shape == (1, 1, 2, 3, 64, 64)


def test_tensorboard_and_wandb_get_figures_and_pictures(dynamics, monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    recipe = [*dynamics, "train.out=run", "train.log_to=tensorboard,wandb"]
    perform(recipe, stop_at=3)
    perform([*recipe, "--resume"])
    picture, board = Path("run/samples/step-000006.gif").read_bytes(), EventAccumulator("run/tensorboard").Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(logged("run"))
    assert [image.encoded_image_string for image in board.Images("samples/0")] == [picture]
    assert picture in [path.read_bytes() for path in Path("run/wandb").rglob("*.gif")]
    assert len({path.name for path in Path("run/wandb").rglob("*.wandb")}) == 1


def test_a_missing_extra_says_how_to_install_it(dynamics, monkeypatch, refusal):
    for package, option in {"wandb": "train.log_to=wandb", "bitsandbytes": "train.optimizer=adamw8bit"}.items():
        monkeypatch.setitem(sys.modules, package, None)
        assert f"pip install {package}" in refusal("train", *dynamics, option)


def test_the_lpips_loss_is_weighted_in_and_needs_its_weights(base, lpips_folder, refusal):
    assert "loss.lpips=0" in refusal("train", *TOKENIZER, "loss.lpips=1")
    perform([*TOKENIZER, "loss.lpips=2", f"loss.lpips_weights={lpips_folder}", "train.steps=1", "train.out=run"])
    assert logged("run")[0] == pytest.approx(logged(base / "tokenizer")[0] + 2 * logged("run", "lpips_loss")[0])
    assert logged("run", "grad_norm")[0] > 1.1 * logged(base / "tokenizer", "grad_norm")[0]


@pytest.mark.parametrize(
    "recipe",
    [
        pytest.param(name, marks=[] if name == "demo" else [pytest.mark.slow])
        for name in bundled()
        if read_settings(name, [])["task"] == "dynamics"
    ],
)
def test_every_recipe_trains_at_a_small_size(recipe, case_folder, episode_file, monkeypatch):
    monkeypatch.setattr(tokenizer, "REVIVAL_EXAMPLES", 2)
    path = episode_file(image=None, aux1_image=np.random.default_rng(0).integers(0, 256, (12, 32, 32, 3), np.uint8))
    common = [*ONE_STEP, f"data.path={path}", "data.clip_frames=4", "train.workers=0"]
    first = recipe.removesuffix("-medium").removesuffix("-lora") + "-tokenizer"
    if recipe.startswith("oxe"):
        small = [f"model.vq.block_out_channels={[32] * (5 if '256' in recipe else 3)}", "model.vq.layers_per_block=1"]
        if "goal" in recipe:
            small = [f"model.pretrained={case_folder('ivideogpt-tiny-action-free')}"]
        perform(["--config", first, *common, *small, "loss.lpips=0"])
        common += ["model.llama.hidden_size=48", "model.llama.num_attention_heads=2", "model.llama.num_hidden_layers=1"]
    else:
        if not recipe.startswith(("demo", "robot")):
            common.append(f"model.pretrained={case_folder('ivideogpt-tiny-action-free')}")
        perform(["--config", first, *common, "loss.lpips=0"])
    perform(["--config", recipe, *common])
    model = WorldModel.from_pretrained(f"runs/{recipe}")
    assert model.horizon + model.context_frames == 4 and model.action_size == (
        0 if "oxe" in recipe else 2 + 2 * (recipe == "robot")
    )
