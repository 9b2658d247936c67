"""Tiny training runs for the tests, and ways to compare them.

As a script under torchrun, this makes the runs listed in a JSON file. Starting ranks is slow, so many share a start.
"""

import json
import os
import signal
import subprocess
import sys
import types
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from nanovwm import api, ranks
from nanovwm.cli.main import main
from nanovwm.formats.runs import checkpoints_of
from nanovwm.formats.weights import stored_tensors
from nanovwm.models.llama import Llama, LlamaConfig
from nanovwm.training.config import TrainConfig
from nanovwm.training.task import Task
from nanovwm.training.trainer import Trainer

ROOT = Path(__file__).parents[1]
# A large epsilon, because Adam turns the rounding noise of a gradient that should be zero into a full step.
SHORT = ["train.steps=6", "train.warmup_steps=1", "train.batch_size=5", "train.eps=1e-4", "train.log_every=1"]
DATA = ["data.max_episodes=12", "data.clip_frames=3", "data.val_examples=2", "train.device=cpu"]
TOKENIZER = ["--config", "demo-tokenizer", *SHORT, *DATA, "loss.revive_every=2", "model.vq.block_out_channels=[8]"]
DYNAMICS = ["--config", "demo", *SHORT, *DATA, "model.llama.hidden_size=24", "model.llama.num_hidden_layers=2"]
DYNAMICS += ["model.llama.num_attention_heads=2"]


def weights(run):
    """Every tensor that a run exported."""
    files = sorted(Path(run).glob("model/**/*.safetensors"))
    assert files
    return {f"{file.parent.name}/{name}": tensor for file in files for name, tensor in load_file(file).items()}


def logged(run, key="loss"):
    return [json.loads(line).get(key) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def assert_same_run(got, want, tolerance=0.0):
    torch.testing.assert_close(weights(got), weights(want), atol=tolerance, rtol=0)
    for key in ("step", "loss", "grad_norm", "lr"):
        torch.testing.assert_close(logged(got, key), logged(want, key), atol=0, rtol=tolerance * 10)


@contextmanager
def at_step(number, action):
    """Call `action(trainer)` just before that step."""
    step = Trainer.step

    def patched(trainer, micro_batches):
        if trainer.progress.step + 1 == number:
            action(trainer)
        return step(trainer, micro_batches)

    with mock.patch.object(Trainer, "step", patched):
        yield


def terminate(_):
    if ranks.rank() == ranks.world_size() - 1:  # one rank's signal must stop them all
        os.kill(os.getpid(), signal.SIGTERM)


class Text(NamedTuple):
    ids: torch.Tensor
    labels: torch.Tensor


class Answers:
    """Token sequences of which only the last 1 to 11 are scored, so that batches differ in their token counts."""

    def __init__(self, out):
        self.out = out

    def __len__(self):
        return 11

    def load(self, indices, rngs):
        with open(f"{self.out}.seen-by-{ranks.rank()}", "a") as file:
            print(*indices, file=file)
        ids = torch.tensor([rng.integers(20, size=12).tolist() for rng in rngs])
        labels = ids.masked_fill(torch.arange(12) <= torch.tensor(indices)[:, None], -100)
        return Text(ids[:, :-1], labels[:, 1:]), int((labels >= 0).sum())


class TextTask(Task):
    """A third task, with tied embeddings, to show that the loop is not made for the other two."""

    def __init__(self, config, device, history=None):
        super().__init__(config, device, history)
        self.model = Llama(LlamaConfig(20, 16, 24, 2, 2, tie_word_embeddings=True, initializer_range=0.3))
        self.blocks, self.examples = self.model.model.layers, Answers(config.train.out)

    def losses(self, model, batch):
        return {"loss": torch.nn.functional.cross_entropy(model(batch.ids).mT, batch.labels)}

    def export(self, model, folder):
        (folder / "model").mkdir(parents=True)
        save_file(stored_tensors(model), folder / "model/model.safetensors")


@dataclass(frozen=True)
class TextConfig:
    train: TrainConfig


@contextmanager
def text_task():
    """Let train.py know the task "text"."""
    sys.modules["text_task"] = types.SimpleNamespace(Config=TextConfig, Task=TextTask)
    with mock.patch.dict(api.TASKS, text="text_task"):
        yield


def perform(argv, stop_at=None):
    """Run train.py in this process, which then also knows the task "text". Fail unless it ends as it should.

    Without `stop_at`, it must finish with status 0. With it, a SIGTERM arrives during that step, which must not be the
    last. The run must then save that step and exit with SIGTERM's status.
    """
    signalled = []

    def stop(trainer):
        signalled.append(trainer)
        terminate(trainer)

    with text_task(), at_step(stop_at, stop):
        try:
            status = main("train", [str(word) for word in argv])
        except SystemExit as error:
            assert signalled, f"train.py exited with status {error.code}, but nothing had asked it to stop"
            assert_stopped(signalled[0], stop_at, error.code)
            return
    assert status == 0, f"train.py failed with status {status}"
    assert stop_at is None, f"train.py ran to its end, but should have stopped at step {stop_at}"


def assert_stopped(trainer, step, status):
    assert status == 128 + signal.SIGTERM, f"a SIGTERM made train.py exit with status {status}"
    assert trainer.progress.step == step, f"train.py stopped at step {trainer.progress.step}, not {step}"
    saved = [path.name for path in checkpoints_of(Path(trainer.config.out))]
    assert saved[-1:] == [f"step-{step:06d}"], f"train.py stopped without saving step {step}"


def torchrun(processes, *argv, cwd):
    command = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1", f"--nproc_per_node={processes}"]
    command += ["--rdzv_backend=c10d", "--rdzv_endpoint=127.0.0.1:0", "--local_addr=127.0.0.1", *map(str, argv)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr[-6000:]
    return done.stdout


def on_ranks(processes, jobs, cwd):
    """`perform(*job)` for each of `jobs`."""
    (cwd / "jobs.json").write_text(json.dumps(jobs, default=str))
    torchrun(processes, __file__, "jobs.json", cwd=cwd)


if __name__ == "__main__":
    with ranks.process_group("cpu"):
        for job in json.loads(Path(sys.argv[1]).read_text()):
            perform(*job)
