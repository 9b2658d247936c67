"""Train the compressive tokenizer to reconstruct a clip's context and a few of its future frames."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...data.episodes import evenly
from ...formats import adapters
from ...formats.adapters import write_adapter
from ...formats.pictures import as_floats, with_error, write_pictures
from ...formats.schema import build, require
from ...formats.weights import new_model
from ...messages import InputError
from ...metrics.frames import score
from ...metrics.lpips import load_lpips
from ...models.compressive_vq import CompressiveVQ, CompressiveVQConfig
from ...models.lora import LoRAConfig, merge_lora
from ...models.vq import ResnetBlock
from ...training.codebooks import REVIVAL_EXAMPLES, Codebooks, revival_is_due, usage
from ...training.config import TrainConfig
from ...training.pretrained import adapt, base_name, check_architecture
from .. import ivideogpt
from ..data.config import DataConfig
from ..data.datasets import Mixture
from .video import describe, load_mixture, validation_clips, write_preview

LORA_TARGETS = ("conv1", "conv2", "quant_linear", "post_quant_linear")


@dataclass(frozen=True)
class ModelConfig:
    pretrained: str | None = None
    context_frames: int | None = None  # fewer than the pretrained model's shortens its context
    dropout: float = 0.1
    vq: dict[str, Any] = field(default_factory=dict)  # the keys of CompressiveVQConfig

    def __post_init__(self) -> None:
        require(self, 0, "dropout", maximum=0.9)
        require(self, 1, "context_frames")
        if self.context_frames and not self.pretrained:
            raise ValueError("context_frames shortens a pretrained model's. For a new one set model.vq.context_length.")


@dataclass(frozen=True)
class LossConfig:
    pixels: Literal["l1", "l2"] = "l1"
    lpips: float = 0.0
    lpips_weights: str | None = None  # a folder or a Hub id; see metrics/lpips.py
    vq: float = 1.0  # the weight of the codebook and commitment terms
    future_frames: int = 7  # drawn at random from each clip
    revive_every: int = 100  # steps; 0 leaves unused codes where they are

    def __post_init__(self) -> None:
        require(self, 0, "lpips", "vq", "revive_every")
        require(self, 1, "future_frames")


@dataclass(frozen=True)
class Config:
    data: DataConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


class Batch(NamedTuple):
    clips: Tensor  # uint8 [B, C + future_frames, H, W, 3]


@dataclass
class Examples:
    mixture: Mixture
    context: int
    future_frames: int

    def __len__(self) -> int:
        return len(self.mixture)

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, int]:
        clips = []
        for index, rng in zip(indices, rngs, strict=True):
            dataset, index = self.mixture.draw(index, rng)
            future = self.context + rng.permutation(dataset.train.frames - self.context)[: self.future_frames]
            clips.append(self.mixture.clip(dataset, index, rng, [*range(self.context), *future.tolist()]))
        return Batch(torch.stack(clips)), len(indices)


class Task:
    held_out = None  # `validate` does the scoring

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device, model = config, device, config.model
        self.base = base = ivideogpt.find(model.pretrained) if model.pretrained else None
        if base:
            self.model = ivideogpt.load_tokenizer(base, model.dropout, model.context_frames)
            check_architecture(model.vq, self.model.config, "model.vq")
        else:
            sizes = build(CompressiveVQConfig, model.vq, "model.vq")
            self.model = new_model(lambda: CompressiveVQ(sizes, model.dropout), "model.vq")
        self.codebooks = Codebooks({"context": self.model.quantize, "future": self.model.dynamics_quantize}, device)
        self.state = self.codebooks.uses
        if any(target.endswith("embedding") for target in config.lora.targets):
            raise InputError("lora.targets can't name a codebook: codes are found by searching its weights")
        self.lora = adapt(self.model, config.lora, LORA_TARGETS, model.pretrained, adapters.is_adapter(base))
        self.model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.blocks = [module for module in self.model.modules() if isinstance(module, ResnetBlock)]

        try:
            self.lpips = load_lpips(config.loss.lpips_weights)[0].to(device) if config.loss.lpips else None
        except InputError as error:
            raise InputError(f"{error}\nSet loss.lpips_weights to a folder of them, or loss.lpips=0.") from error

        self.context, self.mixture = self.model.config.context_length, load_mixture(config.data, self.model.config)
        self.examples = Examples(self.mixture, self.context, config.loss.future_frames)
        self.inputs = {"episodes": self.mixture.fingerprint()}

    def preview(self, picture: Path) -> None:
        write_preview(self.mixture, self.context, picture)

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        out, C = model(clips := as_floats(batch.clips)), self.context
        self.codebooks.count("context", out.context.codes)
        self.codebooks.count("future", out.future.codes)
        distance, frames = F.l1_loss if self.config.loss.pixels == "l1" else F.mse_loss, out.frames.float()
        context, future = distance(frames[:, :C], clips[:, :C]), distance(frames[:, C:], clips[:, C:])
        vq = out.context.loss + out.future.loss
        loss = context + future + self.config.loss.vq * vq
        parts = {"context_loss": context, "future_loss": future, "vq_loss": vq}
        if self.lpips:
            distances = self.lpips(frames.flatten(0, 1), clips.flatten(0, 1)).view(clips.shape[:2])
            parts["lpips_loss"] = distances[:, :C].mean() + distances[:, C:].mean()
            loss = loss + self.config.loss.lpips * parts["lpips_loss"]
        return {"loss": loss, **parts}

    def before_step(self, step: int, steps: int) -> None:
        every = 0 if self.lora.rank else self.config.loss.revive_every
        if revival_is_due(step, steps, every, new=not self.base):
            rng = np.random.default_rng([self.config.train.seed, step, 2])
            indices = rng.integers(len(self.examples), size=REVIVAL_EXAMPLES).tolist()
            clips = as_floats(self.examples.load(indices, [rng] * len(indices))[0].clips.to(self.device))
            self.codebooks.revive(self.model, clips, lambda some: [part.latents for part in self.model(some)[1:]], rng)

    def validate(self, model: CompressiveVQ, picture: Path) -> dict[str, float]:
        held = [(d.held, i, share / len(some)) for d, some, share in validation_clips(self.mixture) for i in some]
        if not held:
            return {}
        C, psnr, counts = self.context, [], {name: torch.zeros(len(uses)) for name, uses in self.state.items()}
        shown: dict[str, list[Tensor]] = {"truth": [], "decoded": []}
        for number, (clips, index, weight) in enumerate(held):
            assert clips
            out = model(clip := clips.pixels([index]).to(self.device))
            psnr.append(score(out.frames, clip)["psnr"] * weight)
            for name, count in counts.items():
                count += getattr(out, name).codes.flatten().bincount(minlength=len(count)).cpu()
            if number in evenly(len(held), 4):
                shown["truth"].append(clip)
                shown["decoded"].append(out.frames.clamp(0, 1))
        write_pictures(picture.with_suffix(".gif"), with_error({k: torch.cat(v) for k, v in shown.items()}), C)

        by_frame = torch.cat(psnr).sum(0)
        scores = {"psnr": by_frame[C:].mean().item(), "context_psnr": by_frame[:C].mean().item()}
        return scores | usage(counts["context"], "context_") | usage(counts["future"], "future_")

    def export(self, model: CompressiveVQ, folder: Path) -> None:
        if self.lora.rank and self.base:
            base = base_name(self.config.model.pretrained or "", self.base)
            write_adapter(folder / "adapter", model, self.lora, base)
            ivideogpt.save_tokenizer(folder / "adapter", model, weights=False)
            merge_lora(model)
        ivideogpt.save_tokenizer(folder / "model", model)
        datasets = {dataset.name: describe(dataset) for dataset in self.mixture.datasets}
        ivideogpt.save_metadata(folder / "model", ivideogpt.Metadata(datasets=datasets))
