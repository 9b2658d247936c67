"""One optimizer step, and the state that it changes. It knows no model: a `Task` gives it one, with its losses."""

import copy
import math
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import ranks
from ..devices import fastest_dtype
from .batches import Examples, Share, load_once
from .config import TrainConfig
from .optim import learning_rate, make_optimizers, trained, update_ema
from .parallel import is_sharded, on_disk, parallelise, unsharded

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
FIRST_LOSS_SCALE, SCALE_GROWTH_STEPS = 2.0**16, 2000


class Task(Protocol):
    @property
    def model(self) -> nn.Module:
        """What is trained, on the CPU or mapped from files. Its parameters that require no gradient are frozen."""

    @property
    def blocks(self) -> Sequence[nn.Module]:
        """The parts of it to shard and to recompute one at a time."""

    @property
    def examples(self) -> Examples: ...

    @property
    def held_out(self) -> Examples | None:
        """If there are any, all ranks score them by `losses`. Under FSDP no rank then holds the whole model."""

    @property
    def state(self) -> dict[str, Tensor]:
        """Anything else to checkpoint. It is the same on every rank."""

    @property
    def inputs(self) -> dict[str, str]:
        """Fingerprints of what a checkpoint leaves out, such as the data. A resumed run must have the same."""

    def preview(self, picture: Path) -> None:
        """Draw some training examples, as the model will get them."""

    def before_step(self, step: int, steps: int) -> None:
        """Called on every rank."""

    def losses(self, model: Any, batch: Any) -> dict[str, Tensor]:
        """`loss`, and other figures to log, each a mean over the batch's items. `model` can only be called.

        If there is no `loss`, it is the mean of those named `loss_*`, each taken over the whole step.
        """

    def validate(self, model: Any, picture: Path) -> dict[str, float]:
        """Score the held-out data with a plain copy of the model, and draw some of it to `picture` plus a suffix."""

    def export(self, model: Any, folder: Path) -> None:
        """Write a plain copy of the model to `folder`/model."""


@dataclass
class Progress:
    step: int = 0
    updates: int = 0  # steps that weren't skipped
    failures: int = 0  # non-finite steps since the last good one
    loss_scale: float = FIRST_LOSS_SCALE  # for fp16
    scale_age: int = 0
    seconds: float = 0.0
    unlogged: dict[str, list[float]] = field(default_factory=dict)


class Trainer:
    def __init__(self, task: Task, config: TrainConfig, device: torch.device) -> None:
        self.task, self.config, self.device, self.progress = task, config, device, Progress()
        self.steps = config.total_steps(len(task.examples))
        self.dtype = DTYPES[config.precision] if config.precision else fastest_dtype(device)
        if device.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = config.tf32

        self.blank = with_weights(task.model, {name: p.to("meta") for name, p in task.model.named_parameters()})
        self.stays_sharded = is_sharded(config) and task.held_out is not None
        parameters = task.model.named_parameters() if self.stays_sharded else ()
        self.frozen = {name: p.detach() for name, p in parameters if not p.requires_grad}  # still mapped from files
        self.model = parallelise(task.model.train(), task.blocks, config, device)
        self.optimizers = make_optimizers(task.model, config)
        self.average = {name: p.detach().clone() for name, p in trained(task.model).items() if config.ema_decay}
        # DDP regroups its gradients after a process's first step, and with three ranks or more that changes how
        # sums round. So the first step is made twice, and a resumed run adds up as an unbroken one does.
        self.rehearse = isinstance(self.model, DistributedDataParallel) and ranks.world_size() > 2

    def step(self, share: Share) -> dict[str, float]:
        """Update the weights, and return the figures to log. Those are empty if the step had to be skipped."""
        config, progress, model = self.config, self.progress, self.task.model
        progress.step += 1
        self.task.before_step(progress.step, self.steps)
        scale = progress.loss_scale if self.dtype == torch.float16 else 1.0
        if self.rehearse:
            self.accumulate(share, scale)
            model.zero_grad()
            self.rehearse = False
        losses = self.accumulate(share, scale)
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        norm = unsharded(nn.utils.get_total_norm(gradients)) / scale
        # The step's one wait for the device. Every rank gets the same numbers, and so makes the same choice below.
        totals = ranks.all_reduce(torch.stack([*losses.values(), norm / ranks.world_size()])).tolist()
        values = dict(zip([*losses, "grad_norm"], totals, strict=True))

        if not all(map(math.isfinite, totals)):
            model.zero_grad()
            if scale > 1 and math.isfinite(values["loss"]):  # only fp16's gradients overflowed, which is routine
                progress.loss_scale, progress.scale_age = scale / 2, 0
            else:
                progress.failures += 1
            return {}
        clipping = min(1.0, (config.clip_norm or math.inf) / (values["grad_norm"] + 1e-6))
        if clipping / scale != 1:
            torch._foreach_mul_(gradients, clipping / scale)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(progress.step, self.steps, config)
            optimizer.step()
        model.zero_grad()
        progress.updates, progress.failures = progress.updates + 1, 0
        if self.average:
            update_ema(self.average, model, progress.updates - config.ema_start, config.ema_decay)
        if self.dtype == torch.float16:
            values["loss_scale"], progress.scale_age = scale, (progress.scale_age + 1) % SCALE_GROWTH_STEPS
            progress.loss_scale *= 1 if progress.scale_age else 2
        return values

    def accumulate(self, share: Share, scale: float) -> dict[str, Tensor]:
        """Gradients of the mean loss over the items of all ranks' micro-batches. Returns this rank's part of it."""
        names = list(share[0][1])
        sums = ranks.all_reduce(torch.tensor([sum(counts[name] for _, counts in share) for name in names]))
        items = dict(zip(names, sums.tolist(), strict=True))
        totals: dict[str, Tensor] = {}
        for number, (batch, counts) in enumerate(share, 1):
            # Dropout follows from the step too, so there is no random state to save.
            entropy = np.random.SeedSequence([self.config.seed, self.progress.step, ranks.rank(), number])
            torch.manual_seed(int(entropy.generate_state(1)[0]))
            # DDP needs to sum only after the last pass. FSDP sums after each, or it would hold whole gradients.
            model = self.model
            with (
                model.no_sync() if isinstance(model, DistributedDataParallel) and number < len(share) else nullcontext()
            ):
                shares = {name: counts[name] / max(items[name], 1) for name in names}
                losses = {name: x * shares.get(name, shares["loss"]) for name, x in self.losses(batch).items()}
                losses = with_total(losses)
                (losses["loss"] * (scale * ranks.world_size())).backward()  # both average over ranks
            for name, loss in losses.items():
                totals[name] = totals.get(name, 0) + loss.detach().float()
        return {name: total for name, total in totals.items() if name == "loss" or items.get(name, 1)}

    def losses(self, batch: Any) -> dict[str, Tensor]:
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self.task.losses(self.model, moved(batch, self.device))

    @torch.no_grad()
    def held_out_losses(self) -> dict[str, float]:
        """With the weights as they are, not their average. All ranks must call."""
        if not self.task.held_out:
            return {}
        sums: dict[str, Tensor] = {}
        self.model.eval()
        for batch, counts in load_once(self.task.held_out, self.config):
            for name, loss in self.losses(batch).items():
                count = counts.get(name, counts["loss"])
                sums[name] = sums.get(name, 0) + torch.tensor([loss.item() * count, count])
        self.model.train()
        means = {name: torch.div(*ranks.all_reduce(pair)) for name, pair in sums.items()}
        return {name: mean.item() for name, mean in with_total(means).items() if mean.isfinite()}

    def other_tensors(self) -> dict[str, Tensor]:
        """What a checkpoint holds beside the model and its optimizers."""
        groups = {"average": self.average, "task": self.task.state}
        return {f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()}

    def plain_model(self) -> nn.Module | None:
        """On the first rank, the model with its averaged weights: whole, unwrapped and not compiled. All must call."""
        weights = dict(self.frozen)
        for name, parameter in self.task.model.named_parameters():
            if name not in self.frozen:
                weight = unsharded(self.average.get(name, parameter).detach())
                if ranks.rank() == 0:
                    weights[name] = on_disk(weight, Path(self.config.out)) if self.stays_sharded else weight
        return with_weights(self.blank, weights).eval() if ranks.rank() == 0 else None


def with_total(losses: dict[str, Tensor]) -> dict[str, Tensor]:
    if "loss" in losses:
        return losses
    return {"loss": torch.stack([x for name, x in losses.items() if name.startswith("loss_")]).mean()} | losses


def with_weights(model: nn.Module, weights: dict[str, Tensor]) -> nn.Module:
    """New modules like `model`, around `weights` themselves."""
    memo = {id(p): nn.Parameter(weights[name].detach(), p.requires_grad) for name, p in model.named_parameters()}
    return copy.deepcopy(model, memo)


def moved(batch: Any, device: torch.device) -> Any:
    return type(batch)(*(x.to(device, non_blocking=True) if isinstance(x, Tensor) else x for x in batch))
