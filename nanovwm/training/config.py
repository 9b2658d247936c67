"""The `[train]` table, which every task shares. docs/configs.md explains each key."""

import math
from dataclasses import dataclass
from typing import Literal

from ..formats.schema import require

DEFAULT_STEPS = 1000


@dataclass(frozen=True)
class TrainConfig:
    out: str = ""  # runs/<the config's name> if empty
    steps: int | None = None
    epochs: float | None = None  # in place of steps
    batch_size: int = 16  # examples a step, over all ranks
    micro_batch_size: int | None = None  # the most that a rank takes at once
    seed: int = 0

    device: str | None = None  # a GPU if there is one
    parallel: Literal["ddp", "fsdp"] = "ddp"
    precision: Literal["fp32", "bf16", "fp16"] | None = None  # bf16 on a GPU that has it, else fp32
    tf32: bool = True
    compile: bool = False
    gradient_checkpointing: bool = False
    workers: int = 0  # loader processes a rank

    optimizer: Literal["adamw", "adamw8bit", "muon"] = "adamw"
    lr: float = 1e-4
    lr_batch_size: int | None = None  # the batch size that lr was tuned for; it is scaled in proportion
    betas: tuple[float, ...] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.01
    decay_only: tuple[str, ...] = ()  # if set, only parameters with one of these in their names decay
    clip_norm: float = 1.0  # 0 turns clipping off
    ema_decay: float = 0.0  # 0 turns the average off
    ema_start: int = 0  # the average follows the weights exactly for this many updates

    warmup_steps: int = 0
    warmup_share: float = 0.0  # of the steps, if that is more
    schedule: Literal["constant", "linear", "cosine", "cosine_with_restarts", "polynomial"] = "cosine"
    decay_share: float = 1.0  # the rate holds after the warm-up, and decays over this last share of the steps
    final_lr_share: float = 0.0  # of lr, where the decay ends
    cycles: int = 2  # of cosine_with_restarts
    power: float = 2.0  # of polynomial

    log_every: int = 10
    log_to: tuple[Literal["tensorboard", "wandb"], ...] = ()  # beside metrics.jsonl
    validate_every: int = 1000  # and after the last step
    save_every: int = 1000  # and after the last step
    keep_checkpoints: int = 2
    max_skipped_steps: int = 10  # non-finite steps in a row

    def __post_init__(self) -> None:
        require(self, 1, "steps", "lr_batch_size", "cycles", "keep_checkpoints", "max_skipped_steps")
        require(self, 1, "log_every", "validate_every", "save_every")
        require(self, 1, "batch_size", "micro_batch_size", maximum=1 << 20)
        require(self, 0, "epochs", "seed", "lr", "eps", "weight_decay", "clip_norm", "warmup_steps", "power")
        require(self, 0, "ema_start")
        require(self, 0, "warmup_share", "decay_share", "final_lr_share", "ema_decay", maximum=1)
        require(self, 0, "workers", maximum=256)
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {list(self.betas)}")
        if self.steps is not None and self.epochs is not None:
            raise ValueError("steps and train.epochs are both set. Keep one.")
        if self.optimizer == "adamw8bit" and self.parallel == "fsdp":
            raise ValueError("optimizer adamw8bit can't work on FSDP's shards. Use adamw, or train.parallel=ddp.")

    def total_steps(self, examples: int) -> int:
        if self.epochs is None:
            return self.steps or DEFAULT_STEPS
        return max(1, math.ceil(self.epochs * examples / self.batch_size))
