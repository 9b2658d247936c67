"""One optimizer step: gradient accumulation, mixed precision, loss scaling, gradient clipping and the EMA of weights.

The `Trainer` knows no model. A `Task` gives it the model, the data and the losses, and loop.py calls `Trainer.step`
once per step. A step is one update of the weights, unless the task makes several of its batch, as PPO does.

On several GPUs each process (a rank) has its own `Trainer`. With DDP every rank holds the whole model. With FSDP it
holds a shard of each weight, and gathers the rest for each pass. Either way `backward` averages the gradients over
the ranks. Every method of `Trainer` runs on all ranks together. With one process, an all-reduce does nothing.

A step's batch is split between the ranks, and a rank's part is split into micro-batches that fit in memory. A loss is a
mean over items: whatever the task counts, such as clips or answer tokens. Micro-batches may hold different numbers of
items, so each is weighted by its count. The gradient then doesn't depend on the split, up to rounding and dropout.
"""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import ranks
from ..devices import fastest_dtype
from .config import TrainConfig
from .optim import learning_rate, make_optimizers, trainable_parameters, update_ema
from .parallel import Copier, is_sharded, parallelise, unsharded
from .task import Counts, MicroBatches, Task

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Dynamic loss scaling, as in torch.amp.GradScaler. Small gradients round to zero in fp16, so the loss is multiplied by
# a scale before the backward pass, and the gradients are divided by it afterwards. The scale is halved whenever they
# overflow, and doubled after SCALE_GROWTH_STEPS updates with no overflow. bf16 has fp32's range, and needs no scale.
# It is done here so that the scale is one more counter of `Progress`, and unscaling is part of clipping.
FIRST_LOSS_SCALE = 2.0**16
SCALE_GROWTH_STEPS = 2000


@dataclass
class Progress:
    """The counters of a run. Each checkpoint saves them."""

    step: int = 0  # steps begun, including skipped ones; the first step is 1
    updates: int = 0  # steps that changed the weights
    failures: int = 0  # steps with a NaN or infinity since the last update, not counting fp16 overflows
    loss_scale: float = FIRST_LOSS_SCALE  # used only with fp16
    scale_age: int = 0  # updates since the loss scale last changed
    seconds: float = 0.0  # spent in steps, without validation and saving
    unlogged: dict[str, list[float]] = field(default_factory=dict)  # each metric's values since the last log row
    validation_is_due: bool = False  # whether this step is validated, after its save; a resumed run makes up for it
    round_start: int = 0  # the step after which episodes were last added; a round has its own learning-rate schedule


class Trainer:
    """Holds the model, the optimizers, the EMA and the counters, and advances them one step at a time."""

    def __init__(self, task: Task) -> None:
        config: TrainConfig = task.config.train
        device = task.device
        self.task = task
        self.config = config
        self.device = device
        self.progress = Progress()
        self.round_steps = config.total_steps(len(task.examples))

        # The dtype is that of autocast. The weights and their gradients stay in float32.
        self.dtype = DTYPES[config.precision] if config.precision else fastest_dtype(device)
        if device.type == "cuda":
            set_tf32(config.tf32)

        self.stays_sharded = is_sharded(config) and task.held_out is not None  # it may not fit in one rank's memory
        self.copier = Copier(task.model, spill_folder=Path(config.out) if self.stays_sharded else None)

        # Forward passes go through `self.model`, which may be a DDP wrapper around `task.model`. Everything else uses
        # `task.model`, which has the same parameters under their original names.
        task.model.train()
        self.model = parallelise(task.model, task.blocks, config, device)
        self.optimizers = make_optimizers(task.model, config)  # AdamW, and perhaps Muon for some of the parameters

        # The exponential moving average (EMA) of the weights. If there is one, it is what `plain_model` returns.
        self.ema: dict[str, Tensor] = {}
        if config.ema_decay:
            for name, parameter in trainable_parameters(task.model).items():
                self.ema[name] = parameter.detach().clone()

        # DDP regroups its gradient buckets after a process's first pass. With three ranks or more, that changes the
        # order of the all-reduce's sums, and so their rounding. A warm-up pass, whose gradients are thrown away, makes
        # the first step after resuming round as it would have in an uninterrupted run.
        self.needs_ddp_warmup = isinstance(self.model, DistributedDataParallel) and ranks.world_size() > 2

    @property
    def steps(self) -> int:
        """The number of the run's last step."""
        return self.progress.round_start + self.round_steps

    @property
    def lr(self) -> float:
        """The learning rate of the current step."""
        return learning_rate(self.progress.step - self.progress.round_start, self.round_steps, self.config)

    def step(self, micro_batches: MicroBatches) -> dict[str, float]:
        """Make one step from this rank's micro-batches, and return the metrics to log, which are its last update's.

        An update whose loss or gradient isn't finite changes no weight. It ends the step, and the result is empty.
        """
        self.progress.step += 1
        self.task.before_step(self.progress.step, self.steps)
        for batches in self.task.updates(micro_batches):
            metrics = self._update(batches)
            if not metrics:
                return {}
        self.progress.updates += 1
        self.progress.failures = 0

        if self.ema:
            ema_updates = self.progress.updates - self.config.ema_start  # until it is positive, the EMA = the weights
            update_ema(self.ema, self.task.model, ema_updates, self.config.ema_decay)
        return metrics

    def _update(self, micro_batches: MicroBatches) -> dict[str, float]:
        """Step the optimizers once, and return the metrics, or none if those aren't finite."""
        uses_fp16 = self.dtype == torch.float16
        scale = self.progress.loss_scale if uses_fp16 else 1.0

        if self.needs_ddp_warmup:
            self.accumulate(micro_batches, scale)
            self.task.model.zero_grad()
            self.needs_ddp_warmup = False

        losses = self.accumulate(micro_batches, scale)
        gradients = [parameter.grad for parameter in self.task.model.parameters() if parameter.grad is not None]
        scaled_norm = unsharded(nn.utils.get_total_norm(gradients))  # under FSDP, this combines the shards' norms
        metrics = metrics_of_all_ranks(losses, scaled_norm / scale)

        # Every rank has the same metrics, so either all of them skip the step or none does.
        if not all(math.isfinite(value) for value in metrics.values()):
            self._skip_update(metrics["loss"], scale)
            return {}

        self._unscale_and_clip(gradients, metrics["grad_norm"], scale)
        self._update_weights()
        if uses_fp16:
            metrics["loss_scale"] = scale
            self._grow_loss_scale()
        return metrics

    def accumulate(self, micro_batches: MicroBatches, scale: float) -> dict[str, Tensor]:
        """Run the forward and backward pass of each micro-batch, and return this rank's part of each mean loss.

        Summed over the ranks, those parts are the means over all the step's items. Afterwards each `.grad` holds the
        gradient of that whole mean loss, times `scale`.
        """
        step_counts = count_step_items(micro_batches)
        totals: dict[str, Tensor] = {}
        for number, (batch, counts) in enumerate(micro_batches, start=1):
            self._seed_dropout(number)
            with self._gradient_sync(is_last=number == len(micro_batches)):
                losses = self.losses(batch)
                losses = weight_by_items(losses, counts, step_counts)
                losses = with_total(losses)
                # The weighted losses must be summed over the ranks, but DDP and FSDP average their gradients.
                # Multiplying by the world size turns that average back into a sum.
                scaled_loss = losses["loss"] * (scale * ranks.world_size())
                scaled_loss.backward()
            for name, loss in losses.items():
                totals[name] = totals.get(name, 0) + loss.detach().float()

        # A term that had no items in this step has no mean to log.
        for name, count in step_counts.items():
            if count == 0 and name != "loss":
                totals.pop(name, None)
        return totals

    def losses(self, batch: Any) -> dict[str, Tensor]:
        """Return the task's losses for one micro-batch, from a forward pass under autocast."""
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.task.losses(self.model, moved(batch, self.device))

    def _seed_dropout(self, micro_batch_number: int) -> None:
        """Seed torch's RNG from the position in the run, so that a checkpoint needs no RNG state."""
        seeds = np.random.SeedSequence([self.config.seed, self.progress.step, ranks.rank(), micro_batch_number])
        torch.manual_seed(int(seeds.generate_state(1)[0]))

    def _gradient_sync(self, is_last: bool) -> AbstractContextManager:
        """Return the context for one micro-batch. It makes DDP all-reduce the gradients only after the last one.

        FSDP reduces them after every micro-batch, since it would otherwise have to hold them unsharded.
        """
        if isinstance(self.model, DistributedDataParallel) and not is_last:
            return self.model.no_sync()
        return nullcontext()

    def _skip_update(self, loss: float, scale: float) -> None:
        """Drop a step that wasn't finite. Either the loss scale was too high, or the step counts as a failure."""
        self.task.model.zero_grad()
        if scale > 1 and math.isfinite(loss):  # only the scaled fp16 gradients overflowed, which is routine
            self.progress.loss_scale = scale / 2
            self.progress.scale_age = 0
        else:
            self.progress.failures += 1  # loop.py stops the run after too many of these in a row

    def _unscale_and_clip(self, gradients: list[Tensor], grad_norm: float, scale: float) -> None:
        """Divide the gradients by the loss scale and clip their norm, in one pass. `grad_norm` is already unscaled."""
        clip_factor = 1.0
        if self.config.clip_norm:
            clip_factor = min(1.0, self.config.clip_norm / (grad_norm + 1e-6))
        factor = clip_factor / scale
        if factor != 1:
            torch._foreach_mul_(gradients, factor)

    def _update_weights(self) -> None:
        """Step the optimizers at the scheduled learning rate."""
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = self.lr
            optimizer.step()
        self.task.model.zero_grad()

    def _grow_loss_scale(self) -> None:
        """Count an update with no overflow, and double the loss scale after enough of them."""
        self.progress.scale_age += 1
        if self.progress.scale_age == SCALE_GROWTH_STEPS:
            self.progress.loss_scale *= 2
            self.progress.scale_age = 0

    def plain_model(self) -> nn.Module | None:
        """Return a copy of the model to validate or export, with the EMA's weights if any. None except on rank 0."""
        return self.copier.copy(self.ema)


def count_step_items(micro_batches: MicroBatches) -> Counts:
    """Return each loss's number of items in the whole step, over every micro-batch of every rank."""
    _, first_counts = micro_batches[0]
    names = list(first_counts)
    rank_counts = []
    for name in names:
        rank_counts.append(sum(counts[name] for _, counts in micro_batches))
    step_counts = ranks.all_reduce(torch.tensor(rank_counts)).tolist()
    return dict(zip(names, step_counts, strict=True))


def weight_by_items(losses: dict[str, Tensor], counts: Counts, step_counts: Counts) -> dict[str, Tensor]:
    """Return a micro-batch's mean losses, each multiplied by the micro-batch's fraction of the step's items."""
    weighted = {}
    for name, loss in losses.items():
        counted_as = name if name in step_counts else "loss"  # most metrics have no count of their own
        fraction = counts[counted_as] / max(step_counts[counted_as], 1)
        weighted[name] = loss * fraction
    return weighted


def with_total(losses: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return `losses` with a "loss" entry. If the task gave none, it is the mean of the "loss_*" terms."""
    if "loss" in losses:
        return losses
    terms = [loss for name, loss in losses.items() if name.startswith("loss_")]
    return {"loss": torch.stack(terms).mean()} | losses


def metrics_of_all_ranks(losses: dict[str, Tensor], grad_norm: Tensor) -> dict[str, float]:
    """Return the step's losses, summed over the ranks, and its "grad_norm". Every rank gets the same numbers.

    They all go in one tensor, so that a step makes one all-reduce for its metrics and waits for the GPU only once.
    """
    # Every rank already has the whole gradient's norm, so divide it first, and the sum gives it back.
    parts = losses | {"grad_norm": grad_norm / ranks.world_size()}
    totals = ranks.all_reduce(torch.stack(list(parts.values())))
    return dict(zip(parts, totals.tolist(), strict=True))


def moved(batch: Any, device: torch.device) -> Any:
    """Return `batch`, which is a NamedTuple, with its tensors on `device`."""
    values = []
    for value in batch:
        if isinstance(value, Tensor):
            value = value.to(device, non_blocking=True)
        elif hasattr(value, "_fields"):  # another batch inside it
            value = moved(value, device)
        values.append(value)
    return type(batch)(*values)


def set_tf32(allowed: bool) -> None:
    """Choose TF32 on a GPU through both of torch's interfaces: torch.compile reads the older, and they must agree."""
    backends: Any = torch.backends
    backends.cuda.matmul.allow_tf32 = allowed
    backends.cudnn.allow_tf32 = allowed
    for kernels in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
        kernels.fp32_precision = "tf32" if allowed else "ieee"
