"""The one training loop. It knows no model: a `Task` gives it batches and losses.

Which examples a step sees, and every random choice made for them, follows from the seed and the step's number.
"""

import functools
import json
import math
import sys
import time
from collections import defaultdict
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import tqdm

from ..errors import InputError
from .config import TrainConfig
from .optim import learning_rate, make_optimizers


class Task(Protocol):
    @property
    def model(self) -> nn.Module:
        """What is trained, already on its device."""

    def __len__(self) -> int:
        """The number of training examples."""

    def batch(self, indices: list[int], rng: np.random.Generator) -> Any: ...

    def losses(self, batch: Any) -> dict[str, Tensor]:
        """`loss`, which is minimised, and any parts of it to log."""

    def after_step(self, step: int) -> None: ...

    def validate(self, picture: Path) -> dict[str, float]:
        """Score the held-out data, and draw some of it to `picture` plus a suffix."""

    def export(self, folder: Path) -> None: ...


@functools.lru_cache(maxsize=2)
def epoch_order(size: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, 0]).permutation(size)


def batch_indices(size: int, step: int, config: TrainConfig) -> list[int]:
    """The examples of `step`: the next stretch of shuffled epochs laid end to end."""
    places = range((step - 1) * config.batch_size, step * config.batch_size)
    return [int(epoch_order(size, config.seed, place // size)[place % size]) for place in places]


def train(task: Task, config: TrainConfig) -> None:
    out, model = Path(config.out), task.model.train()
    optimizers = make_optimizers(model, config)
    recent: dict[str, list[Tensor]] = defaultdict(list)  # kept on the device until they are logged
    began = time.perf_counter()

    def log(step: int, values: dict[str, float]) -> None:
        with (out / "metrics.jsonl").open("a") as file:
            print(json.dumps({"step": step, **values, "seconds": round(time.perf_counter() - began, 2)}), file=file)

    pace = 0.5 if sys.stderr.isatty() else 15  # a log file needs few updates
    bar = tqdm(range(1, config.steps + 1), out.name, unit="step", mininterval=pace, maxinterval=60, dynamic_ncols=True)
    for step in bar:
        batch = task.batch(batch_indices(len(task), step, config), np.random.default_rng([config.seed, step, 1]))
        losses = task.losses(batch)
        losses["loss"].backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), config.clip_norm or math.inf, foreach=True)
        lr = learning_rate(step, config)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
            optimizer.zero_grad()
        task.after_step(step)

        for name, value in (losses | {"grad_norm": norm}).items():
            recent[name].append(value.detach())
        validating = step % config.validate_every == 0 or step == config.steps
        if step % config.log_every and not validating:
            continue
        values = {name: torch.stack(parts).mean().item() for name, parts in recent.items()} | {"lr": lr}
        recent.clear()
        if not math.isfinite(values["loss"] + values["grad_norm"]):
            raise InputError(
                f"training diverged by step {step}: the loss or its gradient is not finite. Lower train.lr."
            )
        bar.set_postfix(loss=f"{values['loss']:.4g}", refresh=False)
        if validating:
            model.eval()
            with torch.no_grad():
                scores = task.validate(out / "samples" / f"step-{step:06d}")
            model.train()
            if scores:
                bar.write(f"step {step}, held out: " + ", ".join(f"{k} {v:.4g}" for k, v in scores.items()), sys.stderr)
            values |= {f"val_{name}": value for name, value in scores.items()}
        log(step, values)

    # Renamed once whole, so that a folder called model/ always loads.
    task.export(out / "model.partial")
    (out / "model.partial").rename(out / "model")
