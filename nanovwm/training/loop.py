"""The one training loop: resume, step, log, validate, save, and stop cleanly when asked to."""

import signal
import statistics
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from .. import ranks
from ..formats.weights import digest
from ..messages import InputError, note, progress
from . import checkpoints, run_folder
from .batches import load_shares
from .config import TrainConfig
from .logs import Logs, peak_gigabytes
from .optim import learning_rate
from .trainer import Progress, Task, Trainer


def train(task: Task, config: TrainConfig, device: torch.device, recipe: dict[str, Any], resume: str | None) -> None:
    """`recipe` is the whole config as JSON holds it. `resume` is None, run_folder.LATEST or a checkpoint."""
    out = Path(config.out)
    frozen = {name: p for name, p in task.model.named_parameters() if not p.requires_grad}
    identity = {"recipe": recipe, "inputs": task.inputs | {"frozen weights": digest(frozen)}}
    del frozen  # or FSDP could not free them
    trainer = Trainer(task, config, device)
    with ExitStack() as stack:
        ranks.on_rank0(lambda: stack.enter_context(run_folder.locked(out)))
        if start := ranks.on_rank0(lambda: run_folder.find_start(out, resume, recipe)):
            restore(trainer, start, identity)
        elif resume:
            note(f"{out} has no checkpoint yet, so training starts at step 0")
        logs: list[Logs] = []  # one on the first rank, none on the others

        def open_folder() -> None:
            run_folder.record(out, recipe, trainer.progress.step)
            task.preview(out / "preview.png")
            logs.append(stack.enter_context(closing(Logs(out, trainer.progress.step, config.log_to, recipe))))

        ranks.on_rank0(open_folder)
        run_steps(trainer, logs, identity, stack.enter_context(caught_signals()))
        model = trainer.plain_model()
        ranks.on_rank0(lambda: run_folder.publish(out, lambda folder: task.export(model, folder)))
        ranks.on_rank0(lambda: checkpoints.prune(out, config.keep_checkpoints))


def restore(trainer: Trainer, start: Path, identity: dict[str, Any]) -> None:
    state = checkpoints.read_state(start)
    for name, fingerprint in identity["inputs"].items():
        if state["inputs"].get(name, fingerprint) != fingerprint:
            raise InputError(f"{start} was trained with other {name}. Put those back, or start a new run.")
    if bool(state["recipe"]["train"]["ema_decay"]) != bool(trainer.config.ema_decay):
        raise InputError(f"train.ema_decay can't be turned on or off in a run, and {start} has the other setting")
    trainer.progress = Progress(**state["progress"])
    if trainer.progress.step > trainer.steps:
        raise InputError(f"{start} is past the run's end at step {trainer.steps}. Raise train.steps.")
    checkpoints.load(start, trainer.task.model, trainer.optimizers, trainer.other_tensors())
    note("; ".join([f"resuming from {start}", *run_folder.changes(state["recipe"], identity["recipe"], start)]))


def run_steps(trainer: Trainer, logs: list[Logs], identity: dict[str, Any], signals: list[int]) -> None:
    config, state, out = trainer.config, trainer.progress, Path(trainer.config.out)
    steps, pruned = range(state.step + 1, trainer.steps + 1), False
    shares = load_shares(trainer.task.examples, config, steps, pinned=trainer.device.type == "cuda")
    bar = progress(steps, out.name, "step", initial=state.step, total=trainer.steps, leave=True, delay=0)
    with closing(shares), bar:
        for step in bar:
            began = time.perf_counter()
            share = next(shares)
            waited = time.perf_counter() - began
            values = trainer.step(share)
            state.seconds += (seconds := time.perf_counter() - began)
            for name, value in (values | {"step_seconds": seconds, "data_wait_seconds": waited}).items():
                state.unlogged.setdefault(name, []).append(value)
            if values:
                bar.set_postfix(loss=f"{values['loss']:.4g}", refresh=False)
            elif state.failures:
                note(f"step {step} was skipped: its loss or gradient is not finite")
            if values and not pruned:  # only now is the newest checkpoint known to have weights that work
                ranks.on_rank0(lambda: checkpoints.prune(out, config.keep_checkpoints))
                pruned = True

            last, stopping = step == trainer.steps, ranks.all_reduce(torch.tensor(len(signals))).item() > 0
            diverged = state.failures >= config.max_skipped_steps or (last and state.failures > 1)
            validating = not diverged and (last or not (step % config.validate_every or stopping or state.failures))
            if validating or diverged or step % config.log_every == 0:
                report(trainer, logs, validating)
            if diverged:
                good = f"The last good checkpoint is {found[-1]}. " if (found := checkpoints.listed(out)) else ""
                raise InputError(
                    f"training diverged: {state.failures} steps in a row weren't finite. {good}Lower train.lr."
                )
            if (last or stopping or step % config.save_every == 0) and not state.failures:
                saved = identity | {"progress": asdict(state)}
                checkpoints.save(out, step, trainer.task.model, trainer.optimizers, trainer.other_tensors(), saved)
                pruned = False
            if stopping and not last:
                note(f"stopped at step {step}. To go on, run the same command with --resume.")
                raise SystemExit(128 + (signals[0] if signals else signal.SIGTERM))


def report(trainer: Trainer, logs: list[Logs], validating: bool) -> None:
    """Log the means since the last report."""
    config, state = trainer.config, trainer.progress
    values = {name: statistics.fmean(history) for name, history in state.unlogged.items()}
    state.unlogged = {}
    values |= {
        "lr": learning_rate(state.step, trainer.steps, config),
        "skipped_steps": state.step - state.updates,
        "epochs": state.step * config.batch_size / len(trainer.task.examples),
        "examples_per_second": config.batch_size / values.pop("step_seconds"),
        "peak_memory_gb": peak_gigabytes(trainer.device),
        "seconds": state.seconds,
    }
    model = trainer.plain_model() if validating and not trainer.stays_sharded else None
    losses = trainer.held_out_losses() if validating else {}
    picture = Path(config.out, f"samples/step-{state.step:06d}")

    @torch.no_grad()
    def write() -> None:
        if scores := losses | ({} if model is None else trainer.task.validate(model, picture)):
            note(f"step {state.step}, validation: " + ", ".join(f"{name} {x:.4g}" for name, x in scores.items()))
        pictures = sorted(picture.parent.glob(f"{picture.name}.*")) if model else []
        logs[0].write(state.step, values | {f"val_{name}": value for name, value in scores.items()}, pictures)

    ranks.on_rank0(write)


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Yields the list of SIGINTs and SIGTERMs so far. They no longer interrupt, so a step or a save always ends."""
    signals: list[int] = []
    before = {s: signal.signal(s, lambda number, _: signals.append(number)) for s in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield signals
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
