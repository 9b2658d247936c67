"""The checks that run train.py, eval.py and sample.py."""

import importlib.util
import io
import json
import math
import os
import shutil
from contextlib import redirect_stderr
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import nanovwm
from gpu_check.setup import random_frames, write_llama
from nanovwm.cli.main import main
from nanovwm.models.state import State
from nanovwm.training import parallel as parallelism
from nanovwm.training import trainer
from recorded import CASES
from tiny_runs import logged, perform

SAVED = CASES / "v1"
SHORT = ["train.steps=3", "train.warmup_steps=0", "train.log_every=1", "train.batch_size=2"]
# Heads wide enough for the fused attention kernels, with grouped queries.
LLAMA = ["model.llama.hidden_size=64", "model.llama.num_attention_heads=4", "model.llama.num_key_value_heads=2"]
DYNAMICS = ["--config", SAVED / "dynamics.toml", f"model.tokenizer={SAVED / 'tokenizer'}", *LLAMA]
DYNAMICS += ["train.optimizer=adamw"]
GRPO = ["--config", "grpo", "model.pretrained=dynamics", "data.path=pushing", "data.max_episodes=6"]
GRPO += ["data.val_examples=1", "grpo.samples=2", "grpo.frames=2"]
# Each run goes into the folder of its name, where a later one may look for it.
RUNS = {
    "tokenizer": ["--config", SAVED / "tokenizer.toml"],
    "dynamics": [*DYNAMICS, "data.sliding=true", "data.clip_frames=5", "model.own_samples=0.5"],
    "masked": [*DYNAMICS, "model.decoding=maskgit", "data.cache_tokens=true"],
    "grpo": GRPO,
    "vq": ["--config", SAVED / "vq.toml"],
    "amused": ["--config", SAVED / "amused.toml"],
    "labels": ["--config", SAVED / "labels.toml"],
}


def train(device, name, words, resume=False):
    """Train three steps into the folder `name`, and return the losses."""
    words = [*words, *SHORT, f"train.device={device}", f"train.out={name}"]
    if resume:
        perform(words, stop_at=2)
        words.append("--resume")
    perform(words)
    losses = logged(name)
    assert len(losses) == 3 and all(math.isfinite(loss) for loss in losses), f"{name} logged the losses {losses}"
    last_row = json.loads(Path(name, "metrics.jsonl").read_text().splitlines()[-1])
    assert any(key.startswith("val_") for key in last_row), f"{name} was not validated"
    return losses


def training(target):
    for name, words in RUNS.items():
        train(target.device, name, [*words, "train.precision=bf16"], resume=True)
        assert logged(name, "skipped_steps")[-1] == 0, f"{name} skipped a step"
    yield f"trained in bfloat16, saved, resumed and validated: {', '.join(RUNS)}"


def options(target):
    # The first steps of fp16 may overflow and be skipped, until the loss scale has come down.
    fp16 = ["train.precision=fp16", "train.steps=10", f"train.device={target.device}", "train.out=fp16"]
    perform([*DYNAMICS, *fp16])
    assert logged("fp16", "skipped_steps")[-1] < 10, "fp16 skipped every step"
    train(target.device, "muon", [*DYNAMICS, "train.optimizer=muon"], resume=True)
    train(target.device, "checkpointing", [*DYNAMICS, "model.decoding=maskgit", "train.gradient_checkpointing=true"])
    train(target.device, "workers", [*DYNAMICS, "train.workers=2"])
    shutil.copytree(SAVED / "labels", "labels")
    train(target.device, "lora", ["--config", SAVED / "adapter.toml"], resume=True)
    yield "fp16, Muon, gradient checkpointing, pinned workers and LoRA"


def compiled(target):
    device = target.device
    if not target.is_real:  # Dynamo can't trace the pretend GPU, and Inductor would need a C++ compiler
        device = "cpu"
        torch.compiler.set_stance(force_backend="eager")
    want = train(device, "eager", DYNAMICS)
    got = train(device, "compiled", [*DYNAMICS, "train.compile=true"])
    torch.testing.assert_close(got, want, rtol=0.02, atol=0)
    yield "train.compile gives the eager losses"


def parallel(target):
    """NCCL refuses two ranks on one GPU, and training wraps no model for one rank. So both are set up here."""
    device = target.device if target.is_real else "cpu"
    backend = "cpu:gloo,cuda:nccl" if target.is_real else "gloo"
    words = [*DYNAMICS, "train.precision=fp32"]
    want = train(device, "alone", words)

    def with_ddp(*arguments):
        return DistributedDataParallel(parallelism.parallelise(*arguments), gradient_as_bucket_view=True)

    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    with mock.patch.object(trainer, "parallelise", with_ddp):
        torch.testing.assert_close(train(device, "ddp", words, resume=True), want, rtol=1e-3, atol=0)
    with mock.patch.object(parallelism, "is_sharded", return_value=True):
        torch.testing.assert_close(train(device, "fsdp", words, resume=True), want, rtol=1e-3, atol=0)
    dist.destroy_process_group()
    yield f"DDP and FSDP2 in a group of one ({backend}) give the losses of a plain run"


def command(target, *words, status=0):
    """Run eval.py or sample.py, which must choose a real GPU by themselves. Return what went to stderr."""
    if not target.is_real:
        words = (*words, "--device", target.device)
    with redirect_stderr(io.StringIO()) as messages:
        got = main(argv=[str(word) for word in words])
    assert got == status, f"{words[0]}.py exited with {got}: {messages.getvalue().strip()[-150:]}"
    return messages.getvalue()


def commands(target):
    data = "pushing" if target.is_real else CASES / "v2/episodes"
    no_networks = ["--lpips", "off", "--fvd", "off"]
    command(target, "eval", "--model", target.model, "--data", data, "--all", "--examples", 2, *no_networks)
    command(target, "sample", "--model", target.model, "--input", data, "--episode", 0, "--samples", 2)
    assert Path("rollout.gif").exists(), "sample.py wrote no GIF"
    yield f"eval.py ({json.loads(Path('runs/eval/metrics.json').read_text())['psnr']:.1f} dB) and sample.py"

    assert not target.is_real or torch.cuda.max_memory_allocated() > 0, "the commands did not use the GPU"
    if target.is_real:  # it needs a model that draws the objects, and that would take minutes on the pretend GPU
        command(target, "eval", "--plan", "--starts", 1)
    command(target, "sample", "--model", SAVED / "amused", "--prompt", "red cross", "--steps", 2)
    command(target, "sample", "--model", SAVED / "amused", "--prompt", "red", "--image", "image.png", "--out", "b.png")
    command(target, "eval", "--model", SAVED / "amused", "--data", "shapes", "--examples", 2, "--out", "images")
    command(target, "sample", "--model", SAVED / "labels", "--prompt", "<C>", "--image", "image.png", "--max-tokens", 4)
    command(target, "sample", "--model", write_llama(Path("llama")), "--prompt", "hello", "--max-tokens", 4)
    yield "an image, and answers from Florence-2 and LLaMA"

    if target.is_real:
        torch.cuda.empty_cache()
        limit = torch.cuda.memory_reserved() + (64 << 20)
        torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties(0).total_memory)
        message = command(target, "sample", "--samples", 4096, "--out", "large.npz", status=2)
    else:
        with mock.patch.object(State, "step", side_effect=torch.OutOfMemoryError("CUDA out of memory")):
            message = command(target, "sample", status=2)
    assert "error: out of memory" in message, f"the message is {message}"
    yield "running out of memory gives the short message"


def control(target):
    """From episodes to a controller: the `world` recipe, through `nanovwm.train`, and planning with its model."""
    settings = {
        "data": {"path": "pushing", "max_episodes": 6, "clip_frames": 3, "val_examples": 1},
        "train": {"steps": 2, "batch_size": 2, "warmup_steps": 1, "device": str(target.device)},
        "model.llama": {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1},
        "tokenizer.train.batch_size": 2,
        "goal.train.batch_size": 2,
    }
    run = nanovwm.train("world", settings)
    model = nanovwm.WorldModel.from_pretrained(run, target.device)
    assert model.goal_cost is not None, "no goal cost was trained"
    context = random_frames(model, 1)
    for method in ("cem", "mppi"):
        actions = nanovwm.plan(model.start(context), goal=context[:, 0], frames=1, plans=3, rounds=2, method=method)
        assert actions.isfinite().all(), f"{method} planned actions that are not finite"
    yield "the world recipe trains, and its model plans by its goal cost, with CEM and MPPI"

    if importlib.util.find_spec("gymnasium") is None:
        yield "eval.py --plan --env was not run, as gymnasium is not installed"
        return
    search = ["--starts", 2, "--plans", 3, "--rounds", 1, "--frames", 1, "--budget", 2]
    command(target, "eval", "--model", run, "--plan", "--env", "pushing_env:Pushing-v0", *search)
    yield "eval.py --plan --env scores it"
