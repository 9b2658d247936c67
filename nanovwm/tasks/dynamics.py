"""Train the dynamics model on a frozen tokenizer's codes: next tokens, rewards, and the actions it was given."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..data.clips import Clips, DataConfig, evenly
from ..errors import InputError
from ..formats import ivideogpt
from ..formats.pictures import with_error, write_pictures
from ..formats.schema import build, require
from ..metrics.report import evaluate
from ..models.compressive_vq import CompressiveVQ
from ..models.dynamics import Dynamics, TokenLayout
from ..models.llama import LlamaConfig
from ..training.config import TrainConfig
from ..world.codec import Codec
from ..world.model import WorldModel
from ..world.units import normalise, symlog
from .video import check_architecture, describe, load_clips


@dataclass(frozen=True)
class ModelConfig:
    pretrained: str | None = None
    tokenizer: str | None = None  # the pretrained model's, if not given
    dropout: float = 0.1
    actions: bool = True  # if the data has them
    llama: dict[str, Any] = field(default_factory=dict)  # the keys of LlamaConfig

    def __post_init__(self) -> None:
        require(self, 0, "dropout", maximum=0.9)
        if not (self.pretrained or self.tokenizer):
            raise ValueError("pretrained or model.tokenizer must be set, to a run folder, a model folder or a Hub id")


@dataclass(frozen=True)
class LossConfig:
    """Weights beside the token loss. A head with no weight is not built."""

    reward: float = 1.0
    action_recon: float = 0.0

    def __post_init__(self) -> None:
        require(self, 0, "reward", "action_recon")


@dataclass(frozen=True)
class Config:
    data: DataConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


class Tokens(NamedTuple):
    ids: Tensor  # [B, L]
    actions: Tensor | None  # [B, F, A], normalised
    rewards: Tensor | None  # [B, F], after symlog


@torch.no_grad()
def embed_codebooks(dynamics: Dynamics, tokenizer: CompressiveVQ) -> None:
    """Start each code's embedding as a random projection of its vector, so that codes that look alike begin close."""
    table, std = dynamics.llm.model.embed_tokens.weight, dynamics.llm.config.initializer_range
    first = 0
    for quantizer in (tokenizer.quantize, tokenizer.dynamics_quantize):
        book = quantizer.embedding.weight
        projected = (book - book.mean(0)) @ torch.randn(book.shape[1], table.shape[1])
        rows = table[first : (first := first + len(book))]
        rows.mul_(0.5).add_(projected * std / projected.std().clamp(min=1e-9))


class Task:
    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device, model = config, device, config.model
        tokenizer = ivideogpt.load_tokenizer(ivideogpt.find(model.tokenizer or model.pretrained or ""))
        layout, base = TokenLayout.of(tokenizer.config), None
        if model.pretrained:
            base = ivideogpt.load_dynamics(ivideogpt.find(model.pretrained), layout)
            check_architecture(model.llama, base.llm.config, "model.llama")
        if "vocab_size" in model.llama:
            raise InputError("model.llama.vocab_size follows from the tokenizer. Remove the key.")
        llama = (
            base.llm.config
            if base
            else build(LlamaConfig, model.llama | {"vocab_size": layout.vocab_size}, "model.llama")
        )
        self.clips, self.held = load_clips(config.data, tokenizer.config.resolution, layout.context_frames)

        action_size = self.clips.action_size if model.actions else 0
        reward, recon = (
            self.clips.has_rewards and config.loss.reward > 0,
            action_size > 0 and config.loss.action_recon > 0,
        )
        self.model = Dynamics(llama, layout, action_size, reward, recon, model.dropout)
        datasets = describe(config.data, self.clips, self.held)
        if base is None:
            embed_codebooks(self.model, tokenizer)
        else:
            self.model.load_state_dict(base.state_dict(), strict=False)

        horizon = config.data.clip_frames - layout.context_frames
        metadata = ivideogpt.Metadata(horizon=horizon, reward_transform="symlog", datasets=datasets)
        self.world = WorldModel(tokenizer.to(device), self.model.to(device), metadata, tuned=False)
        self.codec = Codec(tokenizer)
        self.known: dict[int, np.ndarray] = {}

    def __len__(self) -> int:
        return len(self.clips)

    def tokens(self, clips: Clips, indices: list[int], ids: Tensor) -> Tokens:
        (actions, rewards), first = clips.steps(indices), self.world.context_frames - 1
        return Tokens(
            ids.to(self.device),
            normalise(actions[:, first:], self.world.dataset).to(self.device) if self.model.action_size else None,
            None if rewards is None else symlog(rewards[:, first:]).to(self.device),
        )

    def batch(self, indices: list[int], rng: np.random.Generator) -> Tokens:
        if new := [i for i in indices if i not in self.known]:
            self.known.update(zip(new, self.world.tokenize(self.clips.pixels(new)).int().cpu().numpy(), strict=True))
        return self.tokens(self.clips, indices, torch.from_numpy(np.stack([self.known[i] for i in indices])).long())

    def losses(self, batch: Tokens) -> dict[str, Tensor]:
        parts, weights = self.model.losses(self.model(batch.ids, batch.actions), *batch), self.config.loss
        weighted = {"token_loss": 1.0, "reward_loss": weights.reward, "action_recon_loss": weights.action_recon}
        return {"loss": torch.stack([weighted[name] * part for name, part in parts.items()]).sum(), **parts}

    def after_step(self, step: int) -> None:
        pass

    def validate(self, picture: Path) -> dict[str, float]:
        if self.held is None:
            return {}
        indices, size = evenly(len(self.held), self.config.data.val_clips), self.config.train.batch_size
        scores: dict[str, float] = {}
        for part in (indices[first : first + size] for first in range(0, len(indices), size)):
            batch = self.tokens(self.held, part, self.world.tokenize(self.held.pixels(part)))
            for name, loss in self.losses(batch).items():
                scores[name] = scores.get(name, 0.0) + loss.item() * len(part) / len(indices)
        report, frames = evaluate(self.world, self.held, indices, temperature=0)
        write_pictures(picture.with_suffix(".gif"), with_error(frames), self.world.context_frames)
        baselines = {f"{name}_psnr": found["psnr"] for name, found in report["baselines"].items() if found}
        return scores | {"psnr": report["psnr"], "ssim": report["ssim"]} | baselines

    def export(self, folder: Path) -> None:
        self.world.save_pretrained(folder)
