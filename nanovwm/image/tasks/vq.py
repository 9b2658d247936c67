"""The `vq` task: train a VQ-VAE image tokenizer, the first stage of training aMUSEd from scratch.

The loss is the pixels' squared error plus the codebook and commitment losses. Dead codes are restarted as it trains.

Shapes: B images, H×W pixels.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...formats.pictures import write_sheet
from ...formats.schema import build, require
from ...formats.weights import new_model
from ...messages import InputError
from ...metrics.frames import score
from ...models.vq import ResnetBlock, VQConfig, VQModel
from ...training import task
from ...training.codebooks import REVIVAL_EXAMPLES, Codebooks, revival_is_due, usage
from ...training.config import TrainConfig
from .. import amused
from ..data import ImageDataConfig, Images

PREVIEW_IMAGES = 8
VALIDATION_IMAGES = 64
VALIDATION_BATCH_SIZE = 4


@dataclass(frozen=True)
class ModelConfig:
    vq: dict[str, Any] = field(default_factory=dict)  # the keys of VQConfig


@dataclass(frozen=True)
class LossConfig:
    vq: float = 1.0  # the weight of the codebook and commitment losses. The pixels' squared error has weight 1
    revive_every: int = 100  # steps between restarts of dead codes

    def __post_init__(self) -> None:
        require(self, 0, "vq", "revive_every")


@dataclass(frozen=True)
class Config:
    data: ImageDataConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


class Batch(NamedTuple):
    pixels: Tensor  # [B, 3, H, W]


@dataclass
class Examples:
    images: Images

    def __len__(self) -> int:
        return len(self.images)

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, int]:
        """Return a batch, and its number of images, which the loss is a mean over."""
        crops = []
        for index, rng in zip(indices, rngs, strict=True):
            crop, _, _ = self.images.load(index, rng)
            crops.append(crop)
        return Batch(torch.stack(crops)), len(indices)

    def some(self, count: int, rng: np.random.Generator) -> Tensor:
        """Return random images [count, 3, H, W], sampled with replacement."""
        indices = rng.integers(len(self), size=count).tolist()
        batch, _ = self.load(indices, [rng] * count)
        return batch.pixels


class Task(task.Task):
    """Trains a new VQ model."""

    config: Config
    model: VQModel
    examples: Examples

    def __init__(self, config: Config, device: torch.device, history: task.History | None = None) -> None:
        super().__init__(config, device, history)
        vq_config = build(VQConfig, config.model.vq, "model.vq")
        self.model = new_model(lambda: VQModel(vq_config), "model.vq")
        resolution = config.data.resolution
        if resolution is None or resolution % vq_config.downscale != 0:
            raise InputError(f"data.resolution must be set to a multiple of {vq_config.downscale}")
        self.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.blocks = [module for module in self.model.modules() if isinstance(module, ResnetBlock)]

        images = Images(config.data, resolution)
        images.check_split()
        self.examples = Examples(images)
        self.codebooks = Codebooks({"codes": self.model.quantize}, device)
        self.state = self.codebooks.uses  # checkpointed, so that a resumed run restarts the same codes
        self.inputs = {"pictures": images.fingerprint(), "captions or images": images.content_hash()}

    def preview(self, picture: Path) -> None:
        pixels = self.examples.some(PREVIEW_IMAGES, np.random.default_rng(0))
        write_sheet(picture, pixels)

    def before_step(self, step: int, steps: int) -> None:
        """Restart dead codes when it is time to, by moving them onto the latents of a few images."""
        if not revival_is_due(step, steps, self.config.loss.revive_every, new=True):
            return

        def latents_of(pixels: Tensor) -> list[Tensor]:
            _, quantized = self.model(pixels)
            return [quantized.latents]

        rng = np.random.default_rng([self.config.train.seed, step, 2])  # the same on every rank
        examples = self.examples.some(REVIVAL_EXAMPLES, rng).to(self.device)
        self.codebooks.revive(self.model, examples, latents_of, rng)

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        reconstruction, quantized = model(batch.pixels)
        self.codebooks.count("codes", quantized.codes)
        pixel_loss = F.mse_loss(reconstruction.float(), batch.pixels)
        loss = pixel_loss + self.config.loss.vq * quantized.loss
        return {"loss": loss, "pixel_loss": pixel_loss, "vq_loss": quantized.loss}

    def validate(self, model: VQModel, picture: Path) -> dict[str, float]:
        """Return the PSNR of held-out images, and the codebook usage. Without any, only the usage, on training ones."""
        held_out = self.examples.images.held_out()
        examples = Examples(held_out) if held_out else self.examples
        originals = examples.some(VALIDATION_IMAGES, np.random.default_rng(0)).to(self.device)
        decoded_batches = []
        code_batches = []
        for pixels in originals.split(VALIDATION_BATCH_SIZE):
            decoded, quantized = model(pixels)
            decoded_batches.append(decoded)
            code_batches.append(quantized.codes.flatten())
        reconstructions = torch.cat(decoded_batches)

        # A row of originals, above a row of their reconstructions.
        sheet = torch.cat([originals[:PREVIEW_IMAGES], reconstructions[:PREVIEW_IMAGES]])
        write_sheet(picture.with_suffix(".png"), sheet, across=PREVIEW_IMAGES)

        scores = {"psnr": score(reconstructions, originals)["psnr"].mean().item()} if held_out else {}
        code_counts = torch.cat(code_batches).bincount(minlength=model.config.num_vq_embeddings)
        return scores | usage(code_counts)

    def export(self, model: VQModel, folder: Path) -> None:
        amused.save_vq(folder / "model", model)
