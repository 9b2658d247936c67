"""Train the compressive tokenizer to reconstruct a clip's context and a few of its future frames.

A code that is never nearest gets no gradient, and a codebook left alone shrinks to a handful. So the codes start on
real latents, and those that go unused are moved onto latents again.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data.clips import DataConfig, evenly
from ..formats import ivideogpt
from ..formats.pictures import with_error, write_pictures
from ..formats.schema import build, require
from ..metrics.frames import score
from ..models.compressive_vq import CompressiveVQ, CompressiveVQConfig
from ..training.config import TrainConfig
from .video import check_architecture, describe, load_clips

REVIVAL_SHARE = 0.8  # of the run: a code moved later would have no time to settle


@dataclass(frozen=True)
class ModelConfig:
    pretrained: str | None = None
    dropout: float = 0.1
    vq: dict[str, Any] = field(default_factory=dict)  # the keys of CompressiveVQConfig

    def __post_init__(self) -> None:
        require(self, 0, "dropout", maximum=0.9)


@dataclass(frozen=True)
class LossConfig:
    pixels: Literal["l1", "l2"] = "l1"
    vq: float = 1.0  # the weight of the codebook and commitment terms
    future_frames: int = 7  # drawn at random from each clip
    revive_every: int = 100  # steps; 0 leaves unused codes where they are

    def __post_init__(self) -> None:
        require(self, 0, "vq", "revive_every")
        require(self, 1, "future_frames")


@dataclass(frozen=True)
class Config:
    data: DataConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


class Task:
    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device = config, device
        if config.model.pretrained:
            self.model = ivideogpt.load_tokenizer(ivideogpt.find(config.model.pretrained), config.model.dropout)
            check_architecture(config.model.vq, self.model.config, "model.vq")
        else:
            self.model = CompressiveVQ(build(CompressiveVQConfig, config.model.vq, "model.vq"), config.model.dropout)
        self.model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.context = self.model.config.context_length
        self.clips, self.held = load_clips(config.data, self.model.config.resolution, self.context)

        self.quantizers = {"context": self.model.quantize, "future": self.model.dynamics_quantize}
        self.unused = {
            name: torch.ones(len(q.embedding.weight), dtype=torch.bool, device=device)
            for name, q in self.quantizers.items()
        }
        self.latents: dict[str, Tensor] = {}  # of the last batch
        if not config.model.pretrained:
            rng = np.random.default_rng(config.train.seed)
            with torch.no_grad():
                self.losses(self.batch(evenly(len(self), config.train.batch_size), rng))
            for unused in self.unused.values():
                unused.fill_(True)
            self.revive(0)

    def __len__(self) -> int:
        return len(self.clips)

    def batch(self, indices: list[int], rng: np.random.Generator) -> Tensor:
        clips = self.clips.pixels(indices)
        future = rng.random((len(clips), clips.shape[1] - self.context)).argsort(1)[:, : self.config.loss.future_frames]
        chosen = clips[torch.arange(len(clips))[:, None], self.context + torch.from_numpy(future)]
        return torch.cat([clips[:, : self.context], chosen], 1).to(self.device)

    def losses(self, batch: Tensor) -> dict[str, Tensor]:
        out, C = self.model(batch), self.context
        for name in self.quantizers:
            self.unused[name].index_fill_(0, getattr(out, name).codes.flatten(), False)
            self.latents[name] = getattr(out, name).latents
        distance = F.l1_loss if self.config.loss.pixels == "l1" else F.mse_loss
        context, future = distance(out.frames[:, :C], batch[:, :C]), distance(out.frames[:, C:], batch[:, C:])
        vq = out.context.loss + out.future.loss
        loss = context + future + self.config.loss.vq * vq
        return {"loss": loss, "context_loss": context, "future_loss": future, "vq_loss": vq}

    def after_step(self, step: int) -> None:
        every = self.config.loss.revive_every
        if every and step % every == 0 and step <= REVIVAL_SHARE * self.config.train.steps:
            self.revive(step)

    def revive(self, step: int) -> None:
        generator = torch.Generator().manual_seed(self.config.train.seed + step)
        for name, quantizer in self.quantizers.items():
            quantizer.revive(self.unused[name], self.latents[name], generator)
            self.unused[name].fill_(True)

    def validate(self, picture: Path) -> dict[str, float]:
        if self.held is None:
            return {}
        indices, C = evenly(len(self.held), self.config.data.val_clips), self.context
        size = max(1, self.config.train.batch_size * (C + self.config.loss.future_frames) // self.held.frames)
        psnr, counts = [], {name: torch.zeros(len(unused)) for name, unused in self.unused.items()}
        for first in range(0, len(indices), size):
            clips = self.held.pixels(indices[first : first + size]).to(self.device)
            out = self.model(clips)
            psnr.append(score(out.frames, clips)["psnr"])
            for name, count in counts.items():
                count += getattr(out, name).codes.flatten().bincount(minlength=len(count)).cpu()
        clips = self.held.pixels(evenly(len(self.held), min(4, size))).to(self.device)
        pair = {"truth": clips, "decoded": self.model(clips).frames.clamp(0, 1)}
        write_pictures(picture.with_suffix(".gif"), with_error(pair), C)

        scores = {"psnr": torch.cat(psnr)[:, C:].mean(), "context_psnr": torch.cat(psnr)[:, :C].mean()}
        for name, count in counts.items():
            scores[f"{name}_code_usage"] = (count > 0).float().mean()
            scores[f"{name}_code_perplexity"] = torch.special.entr(count / count.sum()).sum().exp()
        return {name: value.item() for name, value in scores.items()}

    def export(self, folder: Path) -> None:
        datasets = describe(self.config.data, self.clips, self.held)
        ivideogpt.save(folder, self.model, None, ivideogpt.Metadata(datasets=datasets))
