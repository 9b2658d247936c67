"""Validate a run: rank 0 calls the task's `validate` with an unsharded copy of the model.

An LLM may be too large for that. Its task also has `held_out`, a set of `Examples` like the training data, whose losses
all ranks compute together. Under FSDP the model of such a task is never gathered, and `validate` is not called.
"""

from pathlib import Path

import torch
from torch import Tensor

from .. import ranks
from .batches import StepDataset
from .trainer import Trainer, with_total


@torch.no_grad()
def validate(trainer: Trainer) -> tuple[dict[str, float], list[Path]]:
    """Return the validation metrics, and the sample images that the task wrote. All ranks must call this."""
    if trainer.stays_sharded:
        return held_out_losses(trainer), []
    model = trainer.plain_model()  # None except on rank 0
    scores = held_out_losses(trainer)
    image_path = Path(trainer.config.out, f"samples/step-{trainer.progress.step:06d}")  # the task adds a suffix
    scores |= ranks.on_rank0(lambda: trainer.task.validate(model, image_path))
    return scores, sorted(image_path.parent.glob(f"{image_path.name}.*"))


def held_out_losses(trainer: Trainer) -> dict[str, float]:
    """Return the mean losses over the task's `held_out`, if any, of the model that is being trained and not the EMA."""
    if not trainer.task.held_out:
        return {}
    sums: dict[str, Tensor] = {}  # for each loss, [its sum over the items, the number of items]
    trainer.model.eval()
    for batch, counts in StepDataset(trainer.task.held_out, trainer.config).unshuffled():
        for name, loss in trainer.losses(batch).items():
            count = counts.get(name, counts["loss"])
            sums[name] = sums.get(name, 0) + torch.tensor([loss.item() * count, count])
    trainer.model.train()

    means = {}
    for name, sum_and_count in sums.items():
        total, items = ranks.all_reduce(sum_and_count)
        means[name] = total / items  # NaN for a term with no items, which is left out below
    return {name: mean.item() for name, mean in with_total(means).items() if mean.isfinite()}
