"""Validate a run: rank 0 calls the task's `validate` with an unsharded copy of the model.

An LLM may be too large for that. Its task also has `held_out`, a set of `Examples` like the training data, whose losses
all ranks compute together. Under FSDP the model of such a task is never gathered, and `validate` is not called.
"""

from pathlib import Path

import torch

from .. import ranks
from .trainer import Trainer


@torch.no_grad()
def validate(trainer: Trainer) -> tuple[dict[str, float], list[Path]]:
    """Return the validation metrics, and the sample images that the task wrote. All ranks must call this."""
    if trainer.stays_sharded:
        return trainer.held_out_losses(), []
    model = trainer.plain_model()  # None except on rank 0
    scores = trainer.held_out_losses()
    image_path = Path(trainer.config.out, f"samples/step-{trainer.progress.step:06d}")  # the task adds a suffix
    scores |= ranks.on_rank0(lambda: trainer.task.validate(model, image_path))
    return scores, sorted(image_path.parent.glob(f"{image_path.name}.*"))
