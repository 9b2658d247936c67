"""Train a VQ model on pictures, for a text-to-image model from scratch to work in."""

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
from ...training.codebooks import REVIVAL_EXAMPLES, Codebooks, revival_is_due, usage
from ...training.config import TrainConfig
from .. import amused
from ..data import ImageDataConfig, Images

SHOWN, SCORED = 8, 64


@dataclass(frozen=True)
class ModelConfig:
    vq: dict[str, Any] = field(default_factory=dict)  # the keys of VQConfig


@dataclass(frozen=True)
class LossConfig:
    vq: float = 1.0  # the weight of the codebook and commitment terms, beside the pixels' squared error
    revive_every: int = 100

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
        squares = [self.images.load(index, rng)[0] for index, rng in zip(indices, rngs, strict=True)]
        return Batch(torch.stack(squares)), len(indices)

    def some(self, count: int, rng: np.random.Generator) -> Tensor:
        return self.load(rng.integers(len(self), size=count).tolist(), [rng] * count)[0].pixels


class Task:
    held_out = None  # `validate` does the scoring

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device, sizes = config, device, build(VQConfig, config.model.vq, "model.vq")
        self.model = new_model(lambda: VQModel(sizes), "model.vq")
        if not (resolution := config.data.resolution) or resolution % self.model.config.downscale:
            raise InputError(f"data.resolution must be set to a multiple of {self.model.config.downscale}")
        self.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.blocks = [module for module in self.model.modules() if isinstance(module, ResnetBlock)]
        self.examples = Examples(Images(config.data, resolution))
        self.codebooks = Codebooks({"codes": self.model.quantize}, device)
        self.state, self.inputs = self.codebooks.uses, {"pictures": self.examples.images.fingerprint()}

    def preview(self, picture: Path) -> None:
        write_sheet(picture, self.examples.some(SHOWN, np.random.default_rng(0)))

    def before_step(self, step: int, steps: int) -> None:
        if revival_is_due(step, steps, self.config.loss.revive_every, new=True):
            rng = np.random.default_rng([self.config.train.seed, step, 2])
            pixels = self.examples.some(REVIVAL_EXAMPLES, rng).to(self.device)
            self.codebooks.revive(self.model, pixels, lambda some: [self.model(some)[1].latents], rng)

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        pixels, quantized = model(batch.pixels)
        self.codebooks.count("codes", quantized.codes)
        error = F.mse_loss(pixels.float(), batch.pixels)
        return {"loss": error + self.config.loss.vq * quantized.loss, "pixel_loss": error, "vq_loss": quantized.loss}

    def validate(self, model: VQModel, picture: Path) -> dict[str, float]:
        """On training pictures: none are held out."""
        truth = self.examples.some(SCORED, np.random.default_rng(0)).to(self.device)
        outputs = [model(some) for some in truth.split(4)]
        decoded = torch.cat([pixels for pixels, _ in outputs])
        codes = torch.cat([quantized.codes.flatten() for _, quantized in outputs])
        write_sheet(picture.with_suffix(".png"), torch.cat([truth[:SHOWN], decoded[:SHOWN]]), across=SHOWN)
        counts = codes.bincount(minlength=model.config.num_vq_embeddings)
        return {"psnr": score(decoded, truth)["psnr"].mean().item()} | usage(counts)

    def export(self, model: VQModel, folder: Path) -> None:
        amused.save_vq(folder / "model", model)
