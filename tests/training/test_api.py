"""`nanovwm.train`, as a notebook or a larger program calls it."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import nanovwm
from nanovwm.api import own_torch_state
from nanovwm.formats.runs import checkpoints_of
from nanovwm.training.trainer import set_tf32
from tiny_runs import assert_same_run, at_step, logged, perform, text_task

RECIPE = {"task": "text", "train": {"steps": 3, "batch_size": 2, "log_every": 1, "device": "cpu"}}


@pytest.fixture(autouse=True)
def _text_task():
    Path("text.json").write_text(json.dumps(RECIPE))
    with text_task():
        yield


def test_python_values_train_as_the_command_line_does_in_any_thread():
    perform(["--config", "text.json", "train.lr=0.5", "train.betas=0.5,0.75", "train.seed=3", "train.out=command"])
    overrides = {"train.lr": np.float32(0.5), "train": {"betas": (0.5, 0.75), "seed": "3"}, "train.out": Path("12")}
    with ThreadPoolExecutor() as pool:
        run = pool.submit(nanovwm.train, RECIPE, overrides | {"train.device": torch.device("cpu")}).result()
    assert run == Path("12")
    assert_same_run(run, "command")
    recorded = json.loads((run / "config.json").read_text())
    assert_same_run(nanovwm.train(recorded, {"train.out": "again", "train.epochs": None}), "command")


def test_the_callers_torch_state_and_signal_handlers_are_kept():
    handler = signal.getsignal(signal.SIGINT)
    rng = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode():
            run = nanovwm.train(Path("text.json"))
            assert torch.is_inference_mode_enabled() and torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), rng) and signal.getsignal(signal.SIGINT) is handler
    assert_same_run(run, nanovwm.train(RECIPE, {"train.out": "plain"}))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_raises(number):
    with at_step(2, lambda _: os.kill(os.getpid(), number)), pytest.raises(KeyboardInterrupt, match="resume=True"):
        nanovwm.train(RECIPE)
    assert [path.name for path in checkpoints_of(Path("runs/text"))] == ["step-000002"]
    assert logged(nanovwm.train(RECIPE, resume=True), "step") == [1, 2, 3]


def test_ctrl_c_in_the_last_step_finishes_the_run_and_still_raises():
    with at_step(3, lambda _: os.kill(os.getpid(), signal.SIGINT)), pytest.raises(KeyboardInterrupt, match="finished"):
        nanovwm.train(RECIPE)
    assert Path("runs/text/model").is_dir()


def test_a_second_thread_is_kept_out_of_a_runs_folder():
    def intrude(_):
        with ThreadPoolExecutor() as pool, pytest.raises(ValueError, match="another thread"):
            pool.submit(nanovwm.train, RECIPE, resume=True).result()

    with at_step(2, intrude):
        nanovwm.train(RECIPE)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None,), "config must be"),
        (("no-such",), "neither a file nor a bundled recipe"),
        ((RECIPE, ["train.steps=2"]), "overrides must be a dict"),
        ((RECIPE, {"train.step": 2}), "Did you mean train.steps"),
        ((RECIPE, {"train.steps": 2.5}), "train.steps must be an integer"),
        ((RECIPE, {1: 2}), "keys are text"),
        ((RECIPE | {"train.epochs": 1},), "both set"),
    ],
)
def test_a_mistake_is_a_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        nanovwm.train(*arguments)


@pytest.mark.parametrize("words", ["--resume train.steps=1 train.steps=2", "train.steps=1 --resume train.steps=2"])
def test_the_last_override_wins_wherever_resume_stands(words):
    perform(["--config", "text.json", *words.split()])
    assert logged("runs/text", "step") == [1, 2]


def precisions():
    """Each of torch's settings of TF32, or None for an older one that the newer contradict."""
    backends = torch.backends
    kernels = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul)
    found = [each.fp32_precision for each in kernels]
    for read in (torch.get_float32_matmul_precision, lambda: backends.cudnn.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append(None)
    return found


@pytest.mark.parametrize("tf32", [True, False])
@pytest.mark.parametrize(
    "setting",
    [
        "backends.cuda.matmul.fp32_precision = 'tf32'",
        "backends.cudnn.conv.fp32_precision = 'ieee'",
        "backends.cudnn.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('medium'); backends.cudnn.allow_tf32 = False",
    ],
)
def test_the_callers_choice_of_tf32_is_set_aside_and_kept_in_either_interface(monkeypatch, setting, tf32):
    backends = torch.backends
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with own_torch_state():  # so that other tests keep torch's defaults
        try:
            exec(setting)
            before = precisions()
            with own_torch_state():
                set_tf32(tf32)
                assert precisions()[:3] == ["tf32" if tf32 else "ieee"] * 3
                assert backends.cuda.matmul.allow_tf32 == backends.cudnn.allow_tf32 == tf32
            for was, now in zip(before, precisions(), strict=True):
                assert was in (now, None)
        finally:
            backends.cudnn.fp32_precision = "none"


def test_a_run_starts_beside_a_gpu_once_the_caller_has_set_fp32_precision(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with own_torch_state():  # so that other tests keep torch's defaults
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        # Saving would ask the GPU for a stream, so it is gone by then.
        with at_step(1, lambda _: monkeypatch.setattr(torch.cuda, "is_available", lambda: False)):
            assert logged(nanovwm.train(RECIPE), "step") == [1, 2, 3]
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
