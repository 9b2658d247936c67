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

from ..data.clips import Clips, DataConfig, evenly
from ..formats import ivideogpt
from ..formats.adapters import write_adapter
from ..formats.pictures import with_error, write_pictures
from ..formats.schema import build, require
from ..messages import InputError
from ..metrics.frames import score
from ..models.compressive_vq import CompressiveVQ, CompressiveVQConfig
from ..models.lora import LoRAConfig, merge_lora
from ..models.vq import ResnetBlock
from ..training import ranks
from ..training.config import TrainConfig
from ..training.parallel import editing
from .video import adapt, base_name, check_architecture, describe, fingerprint, load_clips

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
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


class Batch(NamedTuple):
    clips: Tensor  # [B, C + future_frames, 3, H, W]


@dataclass
class Examples:
    clips: Clips
    context: int
    future_frames: int

    def __len__(self) -> int:
        return len(self.clips)

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, int]:
        futures = [self.context + rng.permutation(self.clips.frames - self.context) for rng in rngs]
        chosen = torch.tensor([[*range(self.context), *future[: self.future_frames]] for future in futures])
        return Batch(self.clips.pixels(indices)[torch.arange(len(indices))[:, None], chosen]), len(indices)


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

        self.context = self.model.config.context_length
        clips, self.held = load_clips(config.data, self.model.config.resolution, self.context)
        self.examples = Examples(clips, self.context, config.loss.future_frames)
        self.inputs = {"episodes": fingerprint(clips)}

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        out, clips, C = model(batch.clips), batch.clips, self.context
        for name, uses in self.state.items():
            uses += ranks.summed(torch.zeros_like(uses).index_fill_(0, getattr(out, name).codes.flatten(), 1))
        distance, frames = F.l1_loss if self.config.loss.pixels == "l1" else F.mse_loss, out.frames.float()
        context, future = distance(frames[:, :C], clips[:, :C]), distance(frames[:, C:], clips[:, C:])
        vq = out.context.loss + out.future.loss
        loss = context + future + self.config.loss.vq * vq
        return {"loss": loss, "context_loss": context, "future_loss": future, "vq_loss": vq}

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
        if self.held is None:
            return {}
        indices, C = evenly(len(self.held), self.config.data.val_clips), self.context
        psnr, counts = [], {name: torch.zeros(len(uses)) for name, uses in self.state.items()}
        shown: dict[str, list[Tensor]] = {"truth": [], "decoded": []}
        for number, index in enumerate(indices):
            out = model(clip := self.held.pixels([index]).to(self.device))
            psnr.append(score(out.frames, clip)["psnr"])
            for name, count in counts.items():
                count += getattr(out, name).codes.flatten().bincount(minlength=len(count)).cpu()
            if number in evenly(len(indices), 4):
                shown["truth"].append(clip)
                shown["decoded"].append(out.frames.clamp(0, 1))
        write_pictures(picture.with_suffix(".gif"), with_error({k: torch.cat(v) for k, v in shown.items()}), C)

        scores = {"psnr": torch.cat(psnr)[:, C:].mean(), "context_psnr": torch.cat(psnr)[:, :C].mean()}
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
        ivideogpt.save_metadata(folder / "model", ivideogpt.Metadata(datasets=describe(self.config.data, self.held)))
