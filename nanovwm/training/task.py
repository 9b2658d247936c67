"""`Task`: all that the training loop needs to know about what it trains.

A task is a module with a `Config`, a dataclass with a field for each section of the recipe, and a subclass of `Task`.
That must set `model` and `examples`, and define `losses` and `export`. Everything else has a default.
image/tasks/vq.py is the shortest example.

Under torchrun every rank builds its own task, from the same seed.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from ..messages import InputError

# For each loss, by name, the number of items that it is a mean over. A loss that isn't listed has the count of "loss".
Counts = dict[str, int]
# One rank's part of a step: each micro-batch, with its counts.
MicroBatches = list[tuple[Any, Counts]]
# A JSON object that a task hands on to itself when the run resumes, such as how it split and normalised its data.
History = dict[str, Any]


class Examples(Protocol):
    """A task's data. It is copied into the loader's worker processes, so it must not hold a model."""

    def __len__(self) -> int: ...

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Any, int | Counts]:
        """Return a batch, as a NamedTuple of CPU tensors, and its number of scored items, such as tokens.

        `rngs` has one RNG per example, for all of that example's random choices.
        """


class Task:
    model: nn.Module  # on the CPU, or memory-mapped from files. Parameters that require no gradient are frozen
    examples: Examples

    def __init__(self, config: Any, device: torch.device, history: History | None = None) -> None:
        """`history` is the attribute of that name, from the checkpoint that the run resumes."""
        self.config = config
        self.device = device
        # The model's repeated layers. FSDP gathers one at a time, and gradient checkpointing recomputes each.
        self.blocks: Sequence[nn.Module] = []
        # Data whose losses all ranks compute together at each validation. It is for a model that may be too large for
        # one rank: under FSDP, the model of such a task is never gathered in memory, and `validate` is not called.
        self.held_out: Examples | None = None
        # What `validate` last found wrong with the model. It is shown only at the end, as every young model has faults.
        self.warnings: list[str] = []
        self.read_ahead = False  # whether loading an example is slow the first time, and fills a cache on disk

        # What a checkpoint holds besides the weights and the optimizers' state.
        self.state: dict[str, Tensor] = {}  # such as which codes are in use. It must be the same on every rank
        self.history: History = dict(history or {})
        self.inputs: dict[str, str] = {}  # hashes of what it leaves out, such as the data; see `check_resume`
        # Files of an export that never change. Checkpoints share one copy, so `export` must skip those that exist.
        self.frozen_files: Sequence[str] = []

    def losses(self, model: Any, batch: Any) -> dict[str, Tensor]:
        """Return "loss", which is minimised, and any other metrics to log. Each is a mean over the batch's items.

        `model` may be a DDP wrapper, so call it but don't use its attributes. A task may leave "loss" out and return
        several "loss_*" terms, each with its own item count. The loss is then the mean of those terms, after each has
        been averaged over the whole step.
        """
        raise NotImplementedError

    def updates(self, micro_batches: MicroBatches) -> Iterable[MicroBatches]:
        """Return what each of a step's optimizer updates gives to `losses`. By default there is one update."""
        return [micro_batches]

    def before_step(self, step: int, steps: int) -> None:
        """Do any work that is due before step `step` of `steps`, such as restarting dead codes. Runs on every rank."""

    def before_save(self) -> None:
        """Bring `history` up to date, in place, for a checkpoint and the export that follows it. Rank 0 only."""

    def preview(self, picture: Path) -> None:
        """Write an image of some training examples, as the model will get them, to the file `picture`. Rank 0 only."""

    def validate(self, model: Any, picture: Path) -> dict[str, float]:
        """Return validation metrics, and write any sample images to the path `picture` plus a suffix. Rank 0 only.

        `model` is an unwrapped copy of `self.model`, with the EMA's weights if the run keeps any.
        """
        return {}

    def export(self, model: Any, folder: Path) -> None:
        """Write the model to `folder`/model, and any adapter too. Rank 0 only. `model` is a copy, as in `validate`."""
        raise NotImplementedError

    def export_adapter(self, model: Any, folder: Path) -> bool:
        """Write `folder`/adapter if the run has one, and return whether it has. A checkpoint then needs no model/."""
        return False

    def check_resume(self, saved: dict[str, Any], checkpoint: Path) -> bool:
        """Raise unless the run can go on from `checkpoint`, whose state.json is `saved`.

        Return whether the data has grown since. A new round of steps then begins, with its own learning-rate schedule.
        """
        check_inputs(self.inputs, saved, checkpoint)
        return False


def check_inputs(inputs: dict[str, str], saved: dict[str, Any], checkpoint: Path, advice: str = "") -> None:
    """Raise if the checkpoint has another hash for any of `inputs`. An earlier release's may not have them all."""
    for name, fingerprint in inputs.items():
        if saved["inputs"].get(name, fingerprint) != fingerprint:
            raise InputError(f"{checkpoint} was trained with other {name}. Put those back, or start a new run.{advice}")
