"""What can be shown of the GPU path on a CPU: the commands on a pretend GPU, `make gpu-check`, and known pitfalls."""

import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from gpu_check import __main__ as runner
from gpu_check.setup import TINY, random_frames
from nanovwm import WorldModel, ranks
from nanovwm.api import load_config
from nanovwm.models.llama import attend_with_mask
from nanovwm.models.vq import VectorQuantizer
from nanovwm.text.network import cross_attend
from nanovwm.world.metrics.report import batches_of
from nanovwm.world.tasks.dynamics import Task


def on_the_pretend_gpu(command):
    """The device can't be removed once it is installed, so it needs a process of its own."""
    verdict, _ = runner.run_check(command, 900, Path("log"))
    assert verdict == "passed", Path("log").read_text()[-5000:]


def test_sample_runs_on_the_pretend_gpu_which_catches_mistakes():
    code = f"""
import torch, pretend_gpu
from nanovwm.cli.main import main
x = torch.ones(2, device=pretend_gpu.install())
words = ["--model", {str(TINY)!r}, "--input", {str(TINY.parent / "episodes/0.npz")!r}, "--frames", "1"]
assert main("sample", [*words, "--device", "pretend"]) == 0
for mistake in ("x + torch.ones(2)", "x.numpy()", "x.double()", "x.normal_(generator=torch.Generator())"):
    try:
        eval(mistake)
    except pretend_gpu.DeviceMix:
        continue
    raise AssertionError(mistake)
"""
    on_the_pretend_gpu([sys.executable, "-c", code])


@pytest.mark.slow
@pytest.mark.parametrize("name", runner.CHECKS)
def test_a_check_passes_on_the_stand_ins(name):
    on_the_pretend_gpu(runner.command_for(name, stand_ins=True))


@pytest.mark.slow
def test_every_text_family_answers_on_the_pretend_gpu():
    code = """
from pathlib import Path
import pretend_gpu, pretend_graphs
from nanovwm import TextModel
from tiny_families import FAMILIES, noise, write_family
for kind in FAMILIES:
    write_family(kind, Path(kind))
device = pretend_gpu.install()
for kind in FAMILIES:
    asked = (["what is this?", "hi"], None if kind == "llama" else noise(0))
    want = TextModel.from_pretrained(kind).generate(*asked, max_tokens=3, beams=2)
    with pretend_graphs.installed():
        assert TextModel.from_pretrained(kind, device).generate(*asked, max_tokens=3, beams=2) == want, kind
"""
    on_the_pretend_gpu([sys.executable, "-W", "error:a CUDA graph", "-c", code])


@pytest.mark.slow
def test_with_no_gpu_the_check_fails_and_says_why(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PYTHONPATH", str(runner.ROOT / "tests"))
    done = subprocess.run([sys.executable, "-m", "gpu_check"], capture_output=True, text=True)
    assert done.returncode == 1 and "no GPU" in done.stdout and "STAND_INS=1" in done.stdout


def test_the_checks_go_on_after_a_failure_a_crash_and_a_hang(monkeypatch):
    table = Path("runs/gpu-check/results.md").resolve()
    scripts = {
        "machine": "echo 'result: a | b'",
        "fails": "echo no such module; exit 1",
        "crashes": "kill -KILL $$",
        "hangs": "echo result: so far; sleep 60",
        "last": f"grep -q hangs '{table}'",  # each row is written at once
    }
    monkeypatch.setattr(runner, "CHECKS", {name: ("", 1 if name == "hangs" else 60) for name in scripts})
    monkeypatch.setattr(runner, "command_for", lambda name, _: ["sh", "-c", scripts[name]])
    assert runner.main([]) == 1
    rows = [line.strip("| ").split(" | ") for line in table.read_text().splitlines()[2:]]
    assert [row[1] for row in rows] == ["passed", "FAILED", "FAILED", "FAILED", "passed"]
    details = ["a \\| b", "no such module", "it died with status -9", "so far<br>it was stopped after 1 s"]
    assert [row[3] for row in rows[:4]] == details


@pytest.mark.parametrize(
    ("has_gpu", "fails", "destroys"), [(True, True, False), (True, False, True), (False, True, True)]
)
def test_a_failing_rank_does_not_wait_to_destroy_an_nccl_group(has_gpu, fails, destroys, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    with mock.patch.multiple(ranks, dist=mock.DEFAULT, gc=mock.DEFAULT, select_local_gpu=mock.DEFAULT):
        ranks.dist.is_initialized.return_value = False
        with suppress(KeyError), ranks.process_group(None):
            if fails:
                raise KeyError
        assert ranks.dist.destroy_process_group.called == destroys


class NotOnTheCpu(torch.Tensor):
    is_cpu = False


@pytest.mark.parametrize("mask_shape", [(3, 5), (2, 1, 3, 5)])
def test_masked_attention_on_a_gpu_folds_groups_and_avoids_cudnn(mask_shape, monkeypatch):
    attention = F.scaled_dot_product_attention
    allowed = []

    def spy(*args, **kwargs):
        allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attention(*args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    q = torch.randn(2, 6, 3, 4).as_subclass(NotOnTheCpu)
    k, v = torch.randn(2, 2, 2, 5, 4)
    mask = torch.randn(mask_shape)
    torch.testing.assert_close(attend_with_mask(q, k, v, mask), attention(q, k, v, mask, enable_gqa=True))
    cross_attend(q, q, q, torch.ones(2, 1, 6, dtype=torch.bool))
    assert allowed == [False, False] and torch.backends.cuda.cudnn_sdp_enabled()


def test_frames_are_encoded_without_tf32(monkeypatch):
    def precisions():
        return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision

    seen = []
    nearest = VectorQuantizer.nearest
    monkeypatch.setattr(VectorQuantizer, "nearest", lambda *args: seen.append(precisions()) or nearest(*args))
    before = precisions()
    model = WorldModel.from_pretrained(TINY)
    model.tokenize(random_frames(model, 1).repeat(1, 2, 1, 1, 1))
    assert seen == [("ieee", "ieee")] * 2 and precisions() == before != seen[0]
    assert torch.backends.cudnn.allow_tf32  # torch's older interface raises an error if the two disagree


@pytest.mark.parametrize("clips", [8, 9, 100, 256])
def test_every_rank_gets_clips_to_score(clips):
    model = SimpleNamespace(resolution=64, frame_size=(64, 64), device=torch.device("cuda"))
    protocol = SimpleNamespace(samples=1)
    scorer = SimpleNamespace(model=model, protocol=protocol, clips=SimpleNamespace(frames=16), indices=range(clips))
    batches = batches_of(scorer, None, world_size=8)
    assert len(batches) >= 8 and [row for batch in batches for row in batch] == list(range(clips))


@pytest.mark.parametrize("augment", ["none", "weak"])
def test_only_augmented_training_batches_are_encoded_with_tensor_cores(augment, dynamics, monkeypatch, request):
    seen = set()
    nearest = VectorQuantizer.nearest

    def spy(*args):
        backends = torch.backends
        seen.add((backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision))
        return nearest(*args)

    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"  # as the trainer sets it on a GPU
    monkeypatch.setattr(VectorQuantizer, "nearest", spy)
    _, config = load_config(dynamics[1], [*dynamics[2:], f"data.augment={augment}", "data.cache_tokens=false"])
    task = Task(config, torch.device("cpu"), history=None)
    batch, _ = task.examples.load([0], [np.random.default_rng(0)])
    task.losses(task.model.train(), batch)
    assert seen == {("tf32" if augment == "weak" else "ieee", "ieee")}
    seen.clear()
    task.losses(task.model.eval(), batch)  # as validation does
    task.tokenize(task.mixture.datasets[0].held.pixels([0]))  # as the cache does
    assert seen == {("ieee", "ieee")}
