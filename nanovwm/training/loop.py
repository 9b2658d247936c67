"""The training loop that every task shares: resume, step, log, save checkpoints, validate, and export the model.

The loop knows no model. A `Task` supplies the model, the data and the losses, and a `Trainer` makes each optimizer
step. They are defined in task.py and trainer.py.

Under torchrun, every process (a rank) runs all of this file in lockstep. Work that must happen only once, such as
writing a log, goes through `ranks.on_rank0`. Every rank calls that: rank 0 does the work while the others wait, and
then all of them get its result or its error. With one process it is an ordinary call.

The run folder, `config.out`, ends up with config.json, preview.png, metrics.jsonl, samples/, checkpoints/ and model/.
"""

import signal
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from .. import ranks
from ..formats.weights import digest
from ..messages import InputError, note, progress
from . import checkpoints, exports, run_folder
from .batches import MicroBatches, load_steps
from .config import TrainConfig
from .logs import Logs, peak_gigabytes
from .task import Task, check_inputs
from .trainer import Progress, Trainer
from .validation import validate


class Stopped(SystemExit):
    """A signal stopped the run. Uncaught, it gives the status that a shell gives a process killed by that signal."""


def train(task: Task, config: TrainConfig, device: torch.device, recipe: dict[str, Any], resume: str | None) -> int:
    """Train the task's model to the last step, and export it to the run folder.

    `recipe` is the run's whole config as a JSON object, and `config` is its `train` section. `resume` is None for a
    new run, "latest" for this run's newest checkpoint, or the path of a checkpoint.

    Returns the number of a signal that came too late to stop the run, or 0. A caller with more to do should stop.
    """
    out = Path(config.out)
    # Each checkpoint records the run's identity, so that it can't be resumed with another model or other data.
    # Most keys of the `train` section may change, such as the learning rate; run_folder.py lists the rest.
    identity = {"recipe": recipe, "inputs": hash_inputs(task), "history": task.history}
    trainer = Trainer(task, config, device)

    with ExitStack() as cleanup:  # releases the lock, closes the logs and restores the signal handlers
        ranks.on_rank0(lambda: cleanup.enter_context(run_folder.locked(out)))  # keeps a second run out of the folder

        checkpoint = ranks.on_rank0(lambda: run_folder.find_start(out, resume, recipe))
        if checkpoint is not None:
            restore(trainer, checkpoint, identity)
        elif resume:
            note(f"{out} has no checkpoint yet, so training starts at step 0")

        logs: list[Logs] = []  # rank 0's log writer; the list stays empty on the other ranks

        def start_writing() -> None:
            first_step = trainer.progress.step
            run_folder.record(out, recipe, first_step)  # config.json
            task.preview(out / "preview.png")
            writer = Logs(out, first_step, config.log_to, recipe)
            cleanup.callback(writer.close)
            logs.append(writer)

        ranks.on_rank0(start_writing)
        signals = cleanup.enter_context(caught_signals())
        if checkpoint is not None:
            finish_saved_step(trainer, logs, checkpoint)
        run_steps(trainer, logs, identity, signals)

        model = trainer.plain_model()  # unsharded, with the EMA's weights if any; None except on rank 0

        def export(folder: Path) -> None:
            task.export(model, folder)

        # `publish` exports to a hidden folder and then renames it, so a crash never leaves half a model.
        ranks.on_rank0(lambda: exports.publish(out, export))
        prune_checkpoints(config)
        return signal_of_any_rank(signals)


def hash_inputs(task: Task) -> dict[str, str]:
    """Return hashes of what a run depends on but its checkpoints leave out, such as the data and the frozen weights."""
    frozen = {name: parameter for name, parameter in task.model.named_parameters() if not parameter.requires_grad}
    return task.inputs | {"frozen weights": digest(frozen)}


def restore(trainer: Trainer, start: Path, identity: dict[str, Any]) -> None:
    """Load the checkpoint `start` into the trainer, after checking that this run can continue from it."""
    saved = checkpoints.read_state(start)
    data_has_grown = trainer.task.check_resume(saved, start)
    check_inputs({"frozen weights": identity["inputs"]["frozen weights"]}, saved, start)
    had_ema = bool(saved["recipe"]["train"]["ema_decay"])
    has_ema = bool(trainer.config.ema_decay)
    if had_ema != has_ema:
        raise InputError(f"train.ema_decay can't be turned on or off in a run, and {start} has the other setting")

    trainer.progress = Progress(**saved["progress"])
    if data_has_grown:
        trainer.progress.round_start = trainer.progress.step
        note(f"a new round of {trainer.round_steps:,} steps begins")
    if trainer.progress.step > trainer.steps:
        raise InputError(f"{start} is past the run's end at step {trainer.steps}. Raise train.steps.")
    checkpoints.load(start, trainer.task.model, trainer.optimizers, trainer.other_tensors())  # such as the EMA

    config_changes = run_folder.changes(saved["recipe"], identity["recipe"], start)  # such as a new train.lr
    note("; ".join([f"resuming from {start}", *config_changes]))


def finish_saved_step(trainer: Trainer, logs: list[Logs], checkpoint: Path) -> None:
    """Do what follows the saving of `checkpoint`, if a kill cut it short: export its model, and validate its step."""
    counters = trainer.progress
    # A new run may start from another run's checkpoint, and must then leave that one alone.
    is_own = checkpoint.parent.resolve() == Path(trainer.config.out, "checkpoints").resolve()
    if is_own:
        exports.add_to_checkpoint(trainer, checkpoint)
    if counters.validation_is_due:  # a step is saved before it is validated, and the checkpoint has this flag
        is_logged = ranks.on_rank0(lambda: logs[0].has_row(counters.step))
        if is_own and not is_logged:
            report(trainer, logs, validating=True)
        counters.unlogged = {}  # the saved training metrics went into that step's row, so don't log them twice


def run_steps(trainer: Trainer, logs: list[Logs], identity: dict[str, Any], signals: list[int]) -> None:
    """Run the remaining steps, and log, save and validate as the config says.

    `signals` gains an entry when this process is asked to stop. The current step then finishes and is saved (unless
    its loss wasn't finite), and this raises Stopped. If training diverges, it raises InputError.
    """
    config = trainer.config
    counters = trainer.progress
    steps = range(counters.step + 1, trainer.steps + 1)
    # For each step, the loader yields this rank's part of the batch, as a list of micro-batches.
    loader = load_steps(trainer.task.examples, config, steps, pinned=trainer.device.type == "cuda")
    run_name = Path(config.out).name
    bar = progress(steps, run_name, "step", initial=counters.step, total=trainer.steps, leave=True, delay=0)  # tqdm
    prune_is_due = True  # a resumed run may begin with more checkpoints than it should keep

    with closing(loader), bar:
        for step in bar:
            metrics = timed_step(trainer, loader)
            updated = bool(metrics)  # empty if the trainer skipped the step, as its loss or gradient isn't finite
            failing = counters.failures > 0  # counts skips in a row, other than those of fp16 loss scaling
            if updated:
                bar.set_postfix(loss=f"{metrics['loss']:.4g}", refresh=False)
            elif failing:
                note(f"step {step} was skipped: its loss or gradient is not finite")

            # Older checkpoints are deleted only once a good step has shown that the newest one's weights work.
            if updated and prune_is_due:
                prune_checkpoints(config)
                prune_is_due = False

            is_last = step == trainer.steps
            stopping = any_rank_was_signalled(signals) and not is_last
            if has_diverged(trainer):
                report(trainer, logs, validating=False)
                raise divergence_error(trainer)

            counters.validation_is_due = is_last or (config.validates_at(step) and not failing)
            if step % config.log_every == 0 and not counters.validation_is_due:
                report(trainer, logs, validating=False)

            # Save before validating, which may be slow or run out of memory. A resumed run makes up for it.
            save_is_due = is_last or stopping or step % config.save_every == 0
            if save_is_due and not failing:  # weights that just gave a NaN may be broken
                save_checkpoint(trainer, identity)
                prune_is_due = True

            if stopping:
                note(f"stopped at step {step}. To go on, run the same command with --resume.")
                raise Stopped(128 + signal_of_any_rank(signals))
            if counters.validation_is_due:
                report(trainer, logs, validating=True)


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
    saved = checkpoints.listed(Path(trainer.config.out))
    if saved:
        message += f"The last good checkpoint is {saved[-1]}. "
    return InputError(message + "Lower train.lr.")


def save_checkpoint(trainer: Trainer, identity: dict[str, Any]) -> None:
    """Save all that is needed to resume after the current step. Each rank writes its own part of the tensors."""
    out = Path(trainer.config.out)
    step = trainer.progress.step
    state = identity | {"progress": asdict(trainer.progress)}
    checkpoint = checkpoints.save(out, step, trainer.task.model, trainer.optimizers, trainer.other_tensors(), state)
    exports.add_to_checkpoint(trainer, checkpoint)  # so that `from_pretrained` and sample.py open it too


def prune_checkpoints(config: TrainConfig) -> None:
    """Delete all but the newest `config.keep_checkpoints` checkpoints."""
    ranks.on_rank0(lambda: checkpoints.prune(Path(config.out), config.keep_checkpoints))


def report(trainer: Trainer, logs: list[Logs], validating: bool) -> None:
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
    ranks.on_rank0(lambda: logs[0].write(step, row, images))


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


@contextmanager
def caught_signals() -> Iterator[list[int]]:
    """Yield a list that collects each SIGINT (Ctrl-C) and SIGTERM that this process gets.

    Inside the block they don't interrupt, so a step or a save always runs to its end. Python gives signals only to
    the main thread, so in any other the list stays empty.
    """
    signals: list[int] = []

    def collect(number: int, _frame: FrameType | None) -> None:
        signals.append(number)

    old_handlers = {}
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            old_handlers[number] = signal.signal(number, collect)
    try:
        yield signals
    finally:
        for number, handler in old_handlers.items():
            signal.signal(number, handler)


def any_rank_was_signalled(signals: list[int]) -> bool:
    """Return whether any rank was asked to stop. All must stop at the same step, or the others would wait for it."""
    signal_count = ranks.all_reduce(torch.tensor(len(signals)))
    return signal_count.item() > 0


def signal_of_any_rank(signals: list[int]) -> int:
    """Return the first signal that this rank got, or SIGTERM if only another rank got one, or else 0."""
    if not any_rank_was_signalled(signals):
        return 0
    return signals[0] if signals else signal.SIGTERM
