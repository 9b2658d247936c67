"""The training hyperparameters: the `[train]` section of a config, which every task shares.

docs/configs.md explains each key. A key that ends in `_share` is a fraction, from 0 to 1.
"""

import math
from dataclasses import dataclass
from typing import Literal

from ..formats.schema import require

DEFAULT_STEPS = 1000
MAX_BATCH_SIZE = 65_536  # catches a mistyped size, whose first step would run for hours


@dataclass(frozen=True)
class TrainConfig:
    # The run
    out: str = ""  # the run folder; runs/<the config's name> if empty
    steps: int | None = None
    epochs: float | None = None  # the length in passes over the data, instead of steps
    batch_size: int = 16  # examples per step, over all ranks
    micro_batch_size: int | None = None  # the most examples per forward pass; gradients accumulate over passes
    seed: int = 0

    # The hardware
    device: str | None = None  # None picks a GPU if there is one
    parallel: Literal["ddp", "fsdp"] = "ddp"
    precision: Literal["fp32", "bf16", "fp16"] | None = None  # None picks bf16 on a GPU that has it, else fp32
    tf32: bool = True
    compile: bool = False
    gradient_checkpointing: bool = False
    workers: int = 0  # data loader processes per rank

    # The optimizer
    optimizer: Literal["adamw", "adamw8bit", "muon"] = "adamw"
    lr: float = 1e-4
    lr_batch_size: int | None = None  # the batch size that lr was tuned for; lr is scaled linearly to batch_size
    betas: tuple[float, ...] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    decay_only: tuple[str, ...] = ()  # if set, weight decay applies only to parameters whose names contain one
    clip_norm: float = 1.0  # the largest gradient norm; 0 turns clipping off
    ema_decay: float = 0.0  # of the exponential moving average (EMA) of the weights; 0 turns it off
    ema_start: int = 0  # for this many updates, the EMA is a copy of the weights

    # The learning-rate schedule
    warmup_steps: int = 0
    max_warmup_share: float = 1.0  # in a short run, warmup_steps is cut to this fraction of the steps; 0 is no limit
    warmup_share: float = 0.0  # the warm-up as a fraction of the steps; the longer of the two is used
    schedule: Literal["constant", "linear", "cosine", "cosine_with_restarts", "polynomial"] = "cosine"
    decay_share: float = 1.0  # the rate holds after the warm-up, then decays over this last fraction of the steps
    final_lr_share: float = 0.0  # the decay ends at this fraction of lr
    cycles: int = 2  # of cosine_with_restarts
    power: float = 2.0  # of polynomial

    # Logging, validation and checkpoints
    log_every: int = 10
    log_to: tuple[Literal["tensorboard", "wandb"], ...] = ()  # in addition to metrics.jsonl
    validate_every: int = 1000  # and after the last step
    save_every: int = 1000  # and after the last step
    keep_checkpoints: int = 2
    max_skipped_steps: int = 10  # the run stops after this many non-finite steps in a row
    validate_first_step: bool = False  # validate after step 1 too
    save_model: bool = True  # export the model into each checkpoint, so that the checkpoint opens as a model

    def __post_init__(self) -> None:
        # `require` takes a minimum, then the keys that it applies to. It lets a key be None.
        require(self, 1, "steps", "lr_batch_size", "cycles", "keep_checkpoints", "max_skipped_steps")
        require(self, 1, "log_every", "validate_every", "save_every")
        require(self, 1, "batch_size", maximum=MAX_BATCH_SIZE)
        require(self, 1, "micro_batch_size")
        require(self, 0, "epochs", "seed", "lr", "eps", "weight_decay", "clip_norm", "warmup_steps", "power")
        require(self, 0, "ema_start")
        require(self, 0, "warmup_share", "decay_share", "final_lr_share", "ema_decay", maximum=1)
        require(self, 0, "max_warmup_share", maximum=1)
        require(self, 0, "workers", maximum=256)
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {list(self.betas)}")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("steps and train.epochs are both set. Keep one.")
        if self.optimizer == "adamw8bit" and self.parallel == "fsdp":
            raise ValueError("optimizer adamw8bit can't work on FSDP's shards. Use adamw, or train.parallel=ddp.")

    def validates_at(self, step: int) -> bool:
        """Return whether a validation is scheduled after `step`. The last step has one in any case."""
        if step == 1 and self.validate_first_step:
            return True
        return step % self.validate_every == 0

    def total_steps(self, examples: int) -> int:
        """Return the length of the run in steps, for a training set of `examples` examples."""
        if self.epochs is None:
            return self.steps or DEFAULT_STEPS
        return max(1, math.ceil(self.epochs * examples / self.batch_size))
