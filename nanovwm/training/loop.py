"""The training loop that every task shares: resume, step, log, save checkpoints, validate, and export the model.

The loop knows no model. A `Task` supplies the model, the data and the losses, and a `Trainer` makes each optimizer
step. They are defined in task.py and trainer.py.

Under torchrun, every process (a rank) runs all of this file in lockstep. Work that must happen only once, such as
writing a log, goes through `ranks.on_rank0`. Every rank calls that: rank 0 does the work while the others wait, and
then all of them get its result or its error. With one process it is an ordinary call.

The run folder, `config.out`, ends up with config.json, preview.png, metrics.jsonl, samples/, checkpoints/ and model/.
"""

import math
import signal
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from .. import ranks
from ..formats.runs import newest_checkpoint
from ..messages import InputError, note, progress
from . import checkpoints, exports, run_folder
from .batches import load_steps
from .config import TrainConfig
from .logs import Logs, peak_gigabytes
from .task import MicroBatches, Task
from .trainer import Trainer
from .validation import validate


class Stopped(SystemExit):
    """A signal stopped the run. Uncaught, it gives the status that a shell gives a process killed by that signal."""


class Stage(NamedTuple):
    """A run that follows this one, on the same examples."""

    config: TrainConfig
    cost: float  # the time that one of its examples takes, in units of this run's


def train(task: Task, recipe: dict[str, Any], resume: str | None, later: Sequence[Stage] = ()) -> int:
    """Train the task's model to the last step, and export it to the run folder.

    `recipe` is the run's whole config as a JSON object. `resume` is None for a new run, "latest" for this run's newest
    checkpoint, or the path of a checkpoint.

    Returns the number of a signal that came too late to stop the run, or 0. A caller with more to do should stop.
    """
    config = task.config.train
    out = Path(config.out)
    identity = checkpoints.identity_of(task, recipe)
    trainer = Trainer(task)

    with ranks.entered_on_rank0(run_folder.locked(out)), closing(Logs(out)) as logs:
        checkpoint = ranks.on_rank0(lambda: run_folder.find_start(out, resume, recipe))
        if checkpoint is not None:
            checkpoints.restore(trainer, checkpoint, identity)
            changes = run_folder.changes(checkpoints.read_state(checkpoint)["recipe"], recipe, checkpoint)
            note("; ".join([f"resuming from {checkpoint}", *changes]))  # such as a new train.lr
        elif resume:
            note(f"{out} has no checkpoint yet, so training starts at step 0")

        ranks.on_rank0(lambda: run_folder.record(out, recipe, trainer.progress.step))  # config.json
        ranks.on_rank0(lambda: task.preview(out / "preview.png"))
        ranks.on_rank0(lambda: logs.open(trainer.progress.step, config.log_to, recipe))

        with caught_signals() as signals:
            if checkpoint is not None:
                finish_saved_step(trainer, logs, checkpoint)
            run_steps(trainer, logs, identity, signals, later)

            model = trainer.plain_model()
            ranks.on_rank0(lambda: exports.publish(out, lambda folder: task.export(model, folder)))
            ranks.on_rank0(lambda: checkpoints.prune(out, config.keep_checkpoints))
            return signal_of_any_rank(signals)


def run_steps(
    trainer: Trainer, logs: Logs, identity: dict[str, Any], signals: list[int], later: Sequence[Stage]
) -> None:
    """Run the remaining steps, and log, save and validate as the config says.

    `signals` gains an entry when this process is asked to stop. The current step then finishes and is saved (unless
    its loss wasn't finite), and this raises Stopped. If training diverges, it raises InputError.
    """
    config = trainer.config
    counters = trainer.progress
    steps = range(counters.step + 1, trainer.steps + 1)
    # For each step, the loader yields this rank's part of the batch, as a list of micro-batches.
    loader = load_steps(trainer.task.examples, config, steps, trainer.device.type == "cuda", trainer.task.read_ahead)
    out = Path(config.out)
    bar = progress(steps, out.name, "step", initial=counters.step, total=trainer.steps, leave=True, delay=0)  # tqdm
    prune_is_due = True  # a resumed run may begin with more checkpoints than it should keep

    with closing(loader), bar:
        for step in bar:
            metrics = timed_step(trainer, loader)
            updated = bool(metrics)  # empty if the trainer skipped the step, as its loss or gradient isn't finite
            failing = counters.failures > 0  # counts skips in a row, other than those of fp16 loss scaling
            if updated:
                bar.set_postfix_str(status(trainer, metrics["loss"], later), refresh=False)
            elif failing:
                note(f"step {step} was skipped: its loss or gradient is not finite")

            # Older checkpoints are deleted only once a good step has shown that the newest one's weights work. So the
            # disk holds one more than `keep_checkpoints` for a moment.
            if updated and prune_is_due:
                ranks.on_rank0(lambda: checkpoints.prune(out, config.keep_checkpoints))
                prune_is_due = False

            is_last = step == trainer.steps
            stop_signal = signal_of_any_rank(signals)
            stopping = stop_signal > 0 and not is_last
            if has_diverged(trainer):
                report(trainer, logs, validating=False)
                raise divergence_error(trainer)

            counters.validation_is_due = is_last or (config.validates_at(step) and not failing)
            if step % config.log_every == 0 and not counters.validation_is_due:
                report(trainer, logs, validating=False)

            # Save before validating, which may be slow or run out of memory. A resumed run makes up for it.
            save_is_due = is_last or stopping or step % config.save_every == 0
            if save_is_due and not failing:  # weights that just gave a NaN may be broken
                ranks.on_rank0(trainer.task.before_save)
                checkpoint = checkpoints.save(trainer, identity)
                exports.add_to_checkpoint(trainer, checkpoint)  # so that `from_pretrained` and sample.py open it too
                prune_is_due = True

            if stopping:
                note(f"stopped at step {step}. To go on, run the same command with --resume.")
                raise Stopped(128 + stop_signal)
            if counters.validation_is_due:
                report(trainer, logs, validating=True)


def status(trainer: Trainer, loss: float, later: Sequence[Stage]) -> str:
    """Return the end of the progress bar: the loss, and the time left for all stages, at this one's pace so far."""
    if not later:
        return f"loss={loss:.4g}"
    counters = trainer.progress
    batch_size = trainer.config.batch_size
    examples_left = float((trainer.steps - counters.step) * batch_size)
    for config, cost in later:
        examples_left += cost * config.total_steps(len(trainer.task.examples)) * config.batch_size
    seconds_left = examples_left * counters.seconds / (counters.step * batch_size)
    return f"loss={loss:.4g}, all stages: about {math.ceil(seconds_left / 60):,} min left"


def timed_step(trainer: Trainer, loader: Iterator[MicroBatches]) -> dict[str, float]:
    """Make one step and return its metrics. Keep them, with the step's timings, until the next `report`."""
    began = time.perf_counter()
    micro_batches = next(loader)
    data_wait_seconds = time.perf_counter() - began
    metrics = trainer.step(micro_batches)
    step_seconds = time.perf_counter() - began

    counters = trainer.progress
    counters.seconds += step_seconds
    timings = {"step_seconds": step_seconds, "data_wait_seconds": data_wait_seconds}
    for name, value in (metrics | timings).items():
        counters.unlogged.setdefault(name, []).append(value)
    return metrics


def report(trainer: Trainer, logs: Logs, validating: bool) -> None:
    """Write one row of metrics to the logs. If `validating`, validate first, and add the scores and sample images."""
    step = trainer.progress.step
    row = take_training_metrics(trainer)
    images: list[Path] = []
    if validating:
        scores, images = validate(trainer)
        row |= {f"val_{name}": score for name, score in scores.items()}
        if scores:
            note(f"step {step}, validation: " + ", ".join(f"{name} {score:.4g}" for name, score in scores.items()))
        if step == trainer.steps:  # earlier, a model that will turn out well has faults too
            for warning in trainer.task.warnings:
                note(f"Warning: {warning}")
    ranks.on_rank0(lambda: logs.write(step, row, images))


def take_training_metrics(trainer: Trainer) -> dict[str, float]:
    """Return the means of the steps' metrics since the last call, with the run's totals so far."""
    config = trainer.config
    counters = trainer.progress
    means = {name: statistics.fmean(history) for name, history in counters.unlogged.items()}
    counters.unlogged = {}

    step_seconds = means.pop("step_seconds")
    return means | {
        "lr": trainer.lr,
        "skipped_steps": counters.step - counters.updates,
        "epochs": counters.step * config.batch_size / len(trainer.task.examples),
        "examples_per_second": config.batch_size / step_seconds,
        "peak_memory_gb": peak_gigabytes(trainer.device),
        "seconds": counters.seconds,
    }


def finish_saved_step(trainer: Trainer, logs: Logs, checkpoint: Path) -> None:
    """Do what follows the saving of `checkpoint`, if a kill cut it short: export its model, and validate its step."""
    counters = trainer.progress
    # A new run may start from another run's checkpoint, and must then leave that one alone.
    is_own = checkpoint.parent.resolve() == Path(trainer.config.out, "checkpoints").resolve()
    if is_own:
        exports.add_to_checkpoint(trainer, checkpoint)
    if counters.validation_is_due:  # a step is saved before it is validated, and the checkpoint has this flag
        is_logged = ranks.on_rank0(lambda: logs.has_row(counters.step))
        if is_own and not is_logged:
            report(trainer, logs, validating=True)
        counters.unlogged = {}  # the saved training metrics went into that step's row, so don't log them twice


def has_diverged(trainer: Trainer) -> bool:
    """Return whether so many steps in a row were not finite that the run must stop."""
    failures = trainer.progress.failures
    if failures >= trainer.config.max_skipped_steps:
        return True
    # At the end, no later step can show that the weights still work. One failure may be a bad batch, but after two
    # in a row the model is not exported.
    is_last = trainer.progress.step == trainer.steps
    return is_last and failures > 1


def divergence_error(trainer: Trainer) -> InputError:
    message = f"training diverged: {trainer.progress.failures} steps in a row weren't finite. "
    newest = newest_checkpoint(Path(trainer.config.out))
    if newest is not None:
        message += f"The last good checkpoint is {newest}. "
    return InputError(message + "Lower train.lr.")


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Yield a list that collects each SIGINT (Ctrl-C) and SIGTERM that this process gets.

    Inside the block they don't interrupt, so a step or a save always runs to its end. Python gives signals only to
    the main thread, so in any other the list stays empty.
    """
    signals: list[int] = []

    old_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            old_handlers[number] = signal.signal(number, lambda caught, _frame: signals.append(caught))
    try:
        yield signals
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


def signal_of_any_rank(signals: list[int]) -> int:
    """Return the first signal that this rank got, or SIGTERM if only another rank got one, or else 0.

    All ranks must stop at the same step, or the others would wait for the one that did.
    """
    signal_count = ranks.all_reduce(torch.tensor(len(signals)))
    if signal_count == 0:
        return 0
    return signals[0] if signals else signal.SIGTERM
