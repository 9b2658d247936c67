"""Train the compressive tokenizer to reconstruct a clip's context and a few of its future frames.

A code that is never nearest gets no gradient, and a codebook left alone shrinks to a handful. So the codes start on
real latents, and those that go unused are moved onto latents again.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import ranks
from ..data.clips import evenly
from ..data.config import DataConfig
from ..data.datasets import Mixture
from ..formats import ivideogpt
from ..formats.adapters import write_adapter
from ..formats.pictures import with_error, write_pictures
from ..formats.schema import build, require
from ..messages import InputError
from ..metrics.frames import score
from ..metrics.lpips import load_lpips
from ..models.compressive_vq import CompressiveVQ, CompressiveVQConfig
from ..models.lora import LoRAConfig, merge_lora
from ..models.vq import ResnetBlock
from ..training.config import TrainConfig
from ..training.parallel import editing
from .video import adapt, base_name, check_architecture, describe, load_mixture, validation_clips, write_preview

REVIVAL_SHARE = 0.8  # of the run: a code moved later would have no time to settle
REVIVAL_CLIPS, CLIPS_A_PASS = 16, 4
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
    clips: Tensor  # [B, C + future_frames, 3, H, W]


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
            clips.append(self.mixture.pixels(dataset, index, rng, [*range(self.context), *future.tolist()]))
        return Batch(torch.stack(clips)), len(indices)


class Task:
    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device, model = config, device, config.model
        if model.pretrained:
            self.model = ivideogpt.load_tokenizer(ivideogpt.find(model.pretrained), model.dropout, model.context_frames)
            check_architecture(model.vq, self.model.config, "model.vq")
        else:
            self.model = CompressiveVQ(build(CompressiveVQConfig, model.vq, "model.vq"), model.dropout)
        self.quantizers = {"context": self.model.quantize, "future": self.model.dynamics_quantize}
        self.state = {  # above 0 for each code that any rank has chosen since the last revival
            name: torch.zeros(q.embedding.num_embeddings, dtype=torch.int64, device=device)
            for name, q in self.quantizers.items()
        }
        if any(target.endswith("embedding") for target in config.lora.targets):
            raise InputError("lora.targets can't name a codebook: codes are found by searching its weights")
        self.lora = adapt(self.model, config.lora, LORA_TARGETS, model.pretrained)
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
        out, clips, C = model(batch.clips), batch.clips, self.context
        for name, uses in self.state.items():
            uses += ranks.summed(torch.zeros_like(uses).index_fill_(0, getattr(out, name).codes.flatten(), 1))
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
        if step == 1:
            if not self.config.model.pretrained:
                self.revive(step)  # no code has been used yet, so all of them move
        elif every and (step - 1) % every == 0 and step <= REVIVAL_SHARE * steps:
            self.revive(step)

    @torch.no_grad()
    def revive(self, step: int) -> None:
        """The latents come from clips of their own, so they don't depend on how a batch is shared among ranks."""
        rng = np.random.default_rng([self.config.train.seed, step, 2])
        batch, _ = self.examples.load(
            rng.integers(len(self.examples), size=REVIVAL_CLIPS).tolist(), [rng] * REVIVAL_CLIPS
        )
        self.model.eval()
        outputs = [self.model(clips.to(self.device)) for clips in batch.clips.split(CLIPS_A_PASS)]
        self.model.train()
        generator = torch.Generator().manual_seed(int(rng.integers(1 << 32)))
        for name, quantizer in self.quantizers.items():
            with editing(quantizer.embedding):
                quantizer.revive(
                    self.state[name] == 0, torch.cat([getattr(o, name).latents for o in outputs]), generator
                )
            self.state[name].zero_()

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
        scores = {"psnr": by_frame[C:].mean(), "context_psnr": by_frame[:C].mean()}
        for name, count in counts.items():
            scores[f"{name}_code_usage"] = (count > 0).float().mean()
            scores[f"{name}_code_perplexity"] = torch.special.entr(count / count.sum()).sum().exp()
        return {name: value.item() for name, value in scores.items()}

    def export(self, model: CompressiveVQ, folder: Path) -> None:
        if self.lora.rank:
            write_adapter(folder / "adapter", model, self.lora, base_name(self.config.model.pretrained))
            ivideogpt.save_tokenizer(folder / "adapter", model, weights=False)
            merge_lora(model)
        ivideogpt.save_tokenizer(folder / "model", model)
        datasets = {dataset.name: describe(dataset) for dataset in self.mixture.datasets}
        ivideogpt.save_metadata(folder / "model", ivideogpt.Metadata(datasets=datasets))
