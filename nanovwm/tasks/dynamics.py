"""Train the dynamics model on a frozen tokenizer's codes: next tokens, rewards, and the actions it was given."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.clips import Clips, DataConfig, evenly
from ..formats import ivideogpt
from ..formats.adapters import write_adapter
from ..formats.ivideogpt import DatasetInfo, Metadata
from ..formats.pictures import with_error, write_pictures
from ..formats.schema import build, require
from ..formats.weights import digest
from ..messages import InputError, note
from ..metrics.report import evaluate
from ..models.compressive_vq import CompressiveVQ
from ..models.dynamics import Dynamics, TokenLayout
from ..models.llama import LlamaConfig
from ..models.lora import LoRAConfig, merge_lora
from ..training.config import TrainConfig
from ..training.trainer import moved
from ..world.codec import Codec
from ..world.model import WorldModel
from ..world.tuning import tune_tokenizer
from ..world.units import normalise, symlog
from .token_cache import TokenCache
from .video import adapt, base_name, check_architecture, describe, fingerprint, load_clips

LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head")


@dataclass(frozen=True)
class ModelConfig:
    pretrained: str | None = None
    tokenizer: str | None = None  # the pretrained model's, if not given
    context_frames: int | None = None  # fewer than the tokenizer's shortens its context
    dropout: float = 0.1
    actions: bool = True  # if the data has them
    llama: dict[str, Any] = field(default_factory=dict)  # the keys of LlamaConfig

    def __post_init__(self) -> None:
        require(self, 0, "dropout", maximum=0.9)
        require(self, 1, "context_frames")
        if not (self.pretrained or self.tokenizer):
            raise ValueError("pretrained or model.tokenizer must be set, to a run folder, a model folder or a Hub id")


@dataclass(frozen=True)
class LossConfig:
    """Weights beside the token loss. A head with no weight is not built."""

    reward: float = 1.0
    action_recon: float = 0.0
    # The first frame is the only one made from context codes alone, so a short run learns it last, and every later
    # frame inherits its error. These two teach the model to read the context sooner.
    first_frame: float = 0.0
    context: float = 0.0

    def __post_init__(self) -> None:
        require(self, 0, "reward", "action_recon", "first_frame", "context")


@dataclass(frozen=True)
class Config:
    data: DataConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


class Batch(NamedTuple):
    clips: Tensor  # token ids [B, L] from the cache, or else pixels [B, C + F, 3, H, W]
    actions: Tensor | None  # [B, F, A], normalised
    rewards: Tensor | None  # [B, F], after symlog


@dataclass
class Examples:
    clips: Clips
    dataset: DatasetInfo
    context: int
    cache: TokenCache | None = None

    def __len__(self) -> int:
        return len(self.clips)

    def load(self, indices: list[int], rngs: Sequence[np.random.Generator] = ()) -> tuple[Batch, int]:
        actions, rewards = self.clips.steps(indices)
        batch = Batch(
            self.cache.read(indices) if self.cache else self.clips.pixels(indices),
            None if actions is None else normalise(actions[:, self.context - 1 :], self.dataset),
            None if rewards is None else symlog(rewards[:, self.context - 1 :]),
        )
        return batch, len(indices)  # every clip has as many tokens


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


def inherit(model: Dynamics, base: Dynamics) -> None:
    """Copy the LLaMA of `base`, and each of its heads that still fits."""
    model.llm.load_state_dict(base.llm.state_dict())
    for name in ("action_linear", "reward_linear", "action_recon_linear"):
        old, new = getattr(base, name), getattr(model, name)
        if old is not None and new is not None and old.weight.shape == new.weight.shape:
            new.load_state_dict(old.state_dict())
        elif old is not None and new is not None:
            note(f"{name} starts afresh: actions had size {base.action_size}, and now have {model.action_size}")
        elif old is not None:
            note(f"the pretrained {name} is dropped: this run has nothing to train it with")


class Task:
    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device, model, data = config, device, config.model, config.data
        folder = ivideogpt.find(model.tokenizer or model.pretrained or "")
        self.tokenizer = ivideogpt.load_tokenizer(folder, context_frames=model.context_frames)
        self.layout = layout = TokenLayout.of(self.tokenizer.config)
        if "vocab_size" in model.llama:
            raise InputError("model.llama.vocab_size follows from the tokenizer. Remove the key.")
        if model.pretrained:
            base = ivideogpt.load_dynamics(folder := ivideogpt.find(model.pretrained), layout)
            check_architecture(model.llama, llama := base.llm.config, "model.llama")
        else:
            llama = build(LlamaConfig, model.llama | {"vocab_size": layout.vocab_size}, "model.llama")
        clips, self.held = load_clips(data, self.tokenizer.config.resolution, layout.context_frames)

        action_size = clips.action_size if model.actions else 0
        reward, recon = clips.has_rewards and config.loss.reward > 0, action_size > 0 and config.loss.action_recon > 0
        self.model = Dynamics(llama, layout, action_size, reward, recon, model.dropout)
        mean, std = clips.action_statistics() if action_size else ((), ())
        if not model.pretrained:
            embed_codebooks(self.model, self.tokenizer)
        else:
            inherit(self.model, base)
            if base.action_size == action_size:  # its action layer expects the units that it was trained in
                known = next(iter(ivideogpt.load_metadata(folder).datasets.values()), DatasetInfo())
                mean, std = known.action_mean, known.action_std
        self.lora = adapt(self.model.llm, config.lora, LORA_TARGETS, model.pretrained)  # so the heads train in full
        self.blocks = list(self.model.llm.model.layers)
        self.state: dict[str, Tensor] = {}

        datasets = describe(data, self.held, mean, std)
        horizon = data.clip_frames - layout.context_frames
        self.metadata = Metadata(horizon=horizon, reward_transform="symlog", datasets=datasets)
        self.inputs = {"episodes": fingerprint(clips), "tokenizer weights": digest(self.tokenizer.state_dict())}
        self.codec = Codec(tune_tokenizer(self.tokenizer.to(device)))
        self.examples = Examples(clips, next(iter(datasets.values())), layout.context_frames)
        if data.cache_tokens and config.train.total_steps(len(clips)) * config.train.batch_size > len(clips):
            key = f"{self.tokenizer.config} {self.inputs['tokenizer weights']}"
            self.examples.cache = TokenCache(Path(data.cache).expanduser(), clips, key, layout.length(horizon))
            self.examples.cache.fill(self.tokenize)

    @torch.no_grad()
    def tokenize(self, clips: Tensor) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):  # the codes that a rollout will see are float32's
            return self.layout.join(*self.codec.encode(clips.to(self.device)))

    def before_step(self, step: int, steps: int) -> None:
        pass

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        ids = self.tokenize(batch.clips) if batch.clips.is_floating_point() else batch.clips
        weights = {"token": 1.0} | vars(self.config.loss)
        parts = self.model.losses(model(ids, batch.actions, weights["context"] > 0), ids, *batch[1:])
        weighted = [weights[name.removesuffix("_loss")] * part for name, part in parts.items()]
        return {"loss": torch.stack(weighted).sum(), **parts}

    def validate(self, model: Dynamics, picture: Path) -> dict[str, float]:
        if self.held is None:
            return {}
        merge_lora(model)
        held, train = Examples(self.held, self.examples.dataset, self.examples.context), self.config.train
        indices, size = (
            evenly(len(held), self.config.data.val_clips),
            train.micro_batch_size or min(train.batch_size, 16),
        )
        scores: dict[str, float] = {}
        for first in range(0, len(indices), size):
            batch, count = held.load(indices[first : first + size])
            for name, loss in self.losses(model, moved(batch, self.device)).items():
                scores[name] = scores.get(name, 0.0) + loss.item() * count / len(indices)
        # Tuning copies the weights, or compiles on a GPU, and would have to each time.
        world = WorldModel(self.tokenizer, model, self.metadata, tuned=False)
        report, frames = evaluate(world, self.held, indices)
        write_pictures(picture.with_suffix(".gif"), with_error(frames), world.context_frames)
        baselines = {f"{name}_psnr": found["psnr"] for name, found in report["baselines"].items() if found}
        return scores | {"psnr": report["psnr"], "ssim": report["ssim"]} | baselines

    def export(self, model: Dynamics, folder: Path) -> None:
        if self.lora.rank:
            write_adapter(folder / "adapter", model, self.lora, base_name(self.config.model.pretrained), prefix="llm.")
            ivideogpt.save_tokenizer(folder / "adapter", self.tokenizer, weights=bool(self.config.model.tokenizer))
            ivideogpt.save_metadata(folder / "adapter", self.metadata)
            merge_lora(model)
        WorldModel(self.tokenizer, model, self.metadata).save_pretrained(folder / "model")
