"""The `[train]` table, which every task shares."""

from dataclasses import dataclass
from typing import Literal

from ..formats.schema import require


@dataclass(frozen=True)
class TrainConfig:
    out: str = ""  # runs/<the config's name> if empty
    steps: int = 1000
    batch_size: int = 16
    seed: int = 0
    device: str | None = None  # a GPU if there is one

    optimizer: Literal["adamw", "muon"] = "adamw"
    lr: float = 1e-4
    betas: tuple[float, ...] = (0.9, 0.999)
    weight_decay: float = 0.01
    clip_norm: float = 1.0  # 0 turns clipping off
    warmup_steps: int = 0
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    decay_share: float = 1.0  # the rate holds after the warm-up, and decays over this last share of the steps

    log_every: int = 10
    validate_every: int = 1000  # and after the last step

    def __post_init__(self) -> None:
        require(self, 1, "steps", "log_every", "validate_every")
        require(self, 1, "batch_size", maximum=1 << 20)
        require(self, 0, "seed", "lr", "weight_decay", "clip_norm", "warmup_steps")
        require(self, 0, "decay_share", maximum=1)
        if len(self.betas) != 2 or not all(0 <= beta < 1 for beta in self.betas):
            raise ValueError(f"betas must be two numbers from 0 to below 1, not {list(self.betas)}")
