"""A run survives being stopped, killed or starved of disk, and never writes over another's work."""

import itertools
import json
import multiprocessing
import os
import pickle
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

from nanovwm import WorldModel
from nanovwm.formats.runs import checkpoints_of
from nanovwm.training import checkpoints, exports, loop
from nanovwm.training.trainer import Trainer
from tiny_runs import ROOT, SHORT, TOKENIZER, assert_same_run, at_step, logged, perform, text_task, weights

NOISY = ["model.dropout=0.1", "train.ema_decay=0.9", "train.log_every=2"]
PHASES = {
    "step": (Trainer, "step"),
    "save": (checkpoints, "save"),
    "checkpoint's model": (exports, "_export_trained"),
    "validation": (loop, "validate"),
    "export": (exports, "publish"),
}


@pytest.fixture
def text():
    """The arguments of a run of six steps that takes no time."""
    Path("text.toml").write_text('task = "text"')
    with text_task():
        yield ["--config", "text.toml", *SHORT, "train.device=cpu"]


def saved(run):
    return [int(path.name[5:]) for path in checkpoints_of(Path(run))]


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.parametrize(
    "options",
    [
        ["train.optimizer=muon", "train.micro_batch_size=2", "train.workers=2"],
        pytest.param(
            ["train.optimizer=adamw8bit", "model.llama.intermediate_size=256", "train.precision=bf16"],
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ["train.optimizer=adamw", "train.precision=fp16", "data.cache_tokens=false"], marks=pytest.mark.slow
        ),
        pytest.param(["lora.rank=2", "lora.dropout=0.2", "model.pretrained=BASE/dynamics"], marks=pytest.mark.slow),
        "tokenizer",
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(options, dynamics, base):
    recipe = TOKENIZER if options == "tokenizer" else dynamics + [o.replace("BASE", str(base)) for o in options]
    perform([*recipe, *NOISY, "train.out=unbroken"])
    perform([*recipe, *NOISY, "train.out=broken"], stop_at=3)
    assert saved("broken") == [3] and not Path("broken/model").exists()
    perform(["--config", "broken/config.json", "--resume"])
    assert_same_run("broken", "unbroken")
    assert [start["step"] for start in json.loads(Path("broken/config.json").read_text())["origin"]] == [0, 3]


@contextmanager
def tracing(phase, call, on_line, on_return=lambda: None):
    """Call `on_line` before each line of Python, torch's included, that runs in that call of the phase's function."""
    owner, name = PHASES[phase]
    function = getattr(owner, name)
    calls = itertools.count()

    def trace(frame, event, _):
        if event == "line":
            on_line()
        return trace

    def traced(*arguments):
        if next(calls) != call:
            return function(*arguments)
        sys.settrace(trace)
        try:
            return function(*arguments)
        finally:
            sys.settrace(None)
            on_return()

    with mock.patch.object(owner, name, traced):
        yield


def perform_until_killed(argv, phase, call, line):
    """Die at that line of that call. Calls differ in length, so if this one is shorter, die at its end."""
    lines = itertools.count()

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def die_there():
        if next(lines) == line:
            with open("killed-inside", "a") as file:
                print(phase, file=file)
            die()

    with tracing(phase, call, die_there, die):
        perform(argv)


@pytest.mark.slow
def test_twenty_kills_change_nothing(dynamics):
    """Four kills in each phase of a run, each at a random line of it."""
    context, rng = multiprocessing.get_context("forkserver"), random.Random(0)
    context.set_forkserver_preload(["nanovwm.api", "nanovwm.world.tasks.dynamics", "torch._dynamo"])
    recipe = [*dynamics, "model.dropout=0.1", "train.ema_decay=0.9", "train.log_every=2", "--resume"]
    recipe += ["train.steps=66", "train.save_every=3", "train.validate_every=3"]
    lengths = Counter()
    with ExitStack() as stack:
        for phase in PHASES:
            call = 0 if phase == "export" else 1
            stack.enter_context(tracing(phase, call, lambda phase=phase: lengths.update([phase])))
        perform([*recipe, "train.out=unbroken"])

    phases = ["step", "save", "checkpoint's model", "validation"] * 4
    rng.shuffle(phases)
    for phase in [*phases, *["export"] * 4]:
        call = 0 if phase == "export" else 1  # the second call, so that the run gets somewhere
        line = rng.randrange(lengths[phase])
        process = context.Process(target=perform_until_killed, args=([*recipe, "train.out=killed"], phase, call, line))
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL, (phase, line)
        if len(saved("killed")) > 1:
            WorldModel.from_pretrained("killed")  # wherever it dies, the run opens as a model
    assert set(Path("killed-inside").read_text().splitlines()) == set(PHASES)

    perform([*recipe, "train.out=killed"])
    assert_same_run("killed", "unbroken")
    for key in ("val_loss", "val_psnr"):
        assert logged("killed", key) == logged("unbroken", key)
    assert sorted(os.listdir("killed/model")) == sorted(os.listdir("unbroken/model"))


@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGTERM])
def test_a_signal_to_the_process_group_saves_and_exits(dynamics, number, refusal):
    recipe = [*dynamics, "train.steps=100000", "train.workers=1", "train.out=run"]
    command = [sys.executable, ROOT / "train.py", *recipe]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            wait_for(lambda: Path("run/metrics.jsonl").exists() and Path("run/metrics.jsonl").read_text())
            assert "another process is training in run" in refusal("train", *recipe, "--resume")
            os.killpg(process.pid, number)
            said = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 128 + number and "--resume" in said and "Traceback" not in said
    assert saved("run") == logged("run", "step")[-1:]


def test_a_full_disk_leaves_the_last_checkpoint_whole(base, dynamics, refusal):
    limits, recipe = resource.getrlimit(resource.RLIMIT_FSIZE), [*dynamics, "train.out=run", "train.save_every=2"]
    try:
        with at_step(4, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))):
            said = refusal("train", *recipe, "train.keep_checkpoints=1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "File too large" in said and "step-000002 is whole" in said
    assert os.listdir("run/checkpoints") == ["step-000002"]
    perform([*recipe, "--resume"])
    assert_same_run("run", base / "dynamics")
    assert saved("run") == [4, 6]


def test_a_non_finite_step_is_skipped_and_logged(text):
    def poison(trainer):
        hook = next(trainer.task.model.parameters()).register_hook(lambda g: (hook.remove(), g * torch.nan)[1])

    with at_step(3, poison):
        perform([*text, "train.out=run"])
    assert logged("run", "skipped_steps") == [0, 0, 1, 1, 1, 1]
    assert [loss is None for loss in logged("run")] == [step == 3 for step in range(1, 7)]
    assert all(tensor.isfinite().all() for tensor in weights("run").values())


@pytest.mark.parametrize("steps", [4, 50])
def test_a_run_of_them_stops_with_the_last_good_checkpoint(text, refusal, steps):
    recipe = [*text, "train.out=run", "train.save_every=1", "train.keep_checkpoints=1"]
    with at_step(3, lambda trainer: trainer.task.model.model.norm.weight.data.fill_(torch.nan)):
        said = refusal("train", *recipe, f"train.steps={steps}")
    assert "diverged" in said and "step-000002" in said and saved("run") == [1, 2]
    assert not Path("run/model").exists()
    perform([*recipe, "--resume"])
    assert logged("run", "skipped_steps") == [0] * 6


def test_a_tokenizer_that_diverges_before_a_revival_stops_as_clearly(refusal):
    with at_step(2, lambda trainer: trainer.task.model.quant_conv.weight.data.fill_(torch.nan)):
        assert "diverged" in refusal("train", *TOKENIZER, "train.validate_every=2")


def test_a_finished_run_can_go_on_and_a_checkpoint_can_be_branched(text, refusal):
    perform([*text, "train.out=run", "train.save_every=4"])
    assert "other or later work" in refusal("train", *text, "train.out=run", "--resume", "run/checkpoints/step-000004")
    perform([*text, "train.out=branch", "--resume", "run/checkpoints/step-000004"])
    torch.testing.assert_close(weights("branch"), weights("run"), atol=0, rtol=0)
    perform([*text, "train.out=run", "--resume", "train.steps=8"])
    assert logged("run", "step") == list(range(1, 9)) and saved("run") == [6, 8]
    assert any(not torch.equal(tensor, weights("branch")[name]) for name, tensor in weights("run").items())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "never overwrites"),
        (["--resume", "train.seed=1"], "train.seed was 0 and is 1"),
        (["--resume", "model.llama.rms_norm_eps=0.1"], "rms_norm_eps was None"),
        (["--resume", "train.ema_decay=0.5"], "can't be turned on or off"),
        (["--resume", "train.steps=2"], "Raise train.steps"),
        (["--resume", "nowhere"], "is not a checkpoint"),
        (["--resume", "train.out=run/samples"], "has no checkpoint to resume"),
        (["--resume", "model.tokenizer=other"], "other tokenizer weights"),
    ],
)
def test_another_runs_folder_is_left_alone(base, dynamics, refusal, options, message):
    def contents():
        return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}

    shutil.copytree(base / "dynamics", "run")
    if "model.tokenizer=other" in options:
        perform([*TOKENIZER, "train.out=other", "train.steps=1"])
    before = contents()
    assert message in refusal("train", *dynamics, "train.out=run", *options)
    assert contents() == before


class Payload:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize(
    ("file", "content"),
    [("__0_0.distcp", b"cut"), (".metadata", b"cut"), ("state.json", b"{"), (".metadata", pickle.dumps(Payload()))],
)
def test_a_damaged_checkpoint_is_named_and_runs_no_code(base, dynamics, refusal, file, content):
    shutil.copytree(base / "dynamics", "run")
    Path("run/checkpoints/step-000006", file).write_bytes(content)
    assert "step-000006" in refusal("train", *dynamics, "train.out=run", "--resume")
    assert not Path("unpickled").exists()
