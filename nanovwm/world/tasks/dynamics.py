"""Train the dynamics model on a frozen tokenizer's codes: next tokens, rewards, and the actions it was given."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...formats.adapters import is_adapter, write_adapter
from ...formats.pictures import as_floats, with_error, write_pictures
from ...formats.schema import build, require
from ...formats.weights import digest, new_model
from ...messages import InputError
from ...models.compressive_vq import CompressiveVQ
from ...models.dynamics import Dynamics, TokenLayout
from ...models.llama import LlamaConfig
from ...models.lora import LoRAConfig, merge_lora
from ...models.maskgit import cosine_mask
from ...training.config import TrainConfig
from ...training.pretrained import adapt, base_name, check_architecture
from ...training.trainer import moved
from .. import ivideogpt
from ..codec import Codec
from ..data.clips import Clips
from ..data.config import DataConfig
from ..data.datasets import Mixture
from ..data.token_cache import TokenCache
from ..fast import fast_tokenizer
from ..ivideogpt import DatasetInfo, Metadata
from ..metrics.report import evaluate
from ..model import WorldModel
from ..units import normalise, symlog
from .heads import action_spaces, inherit
from .video import load_mixture, validation_clips, write_preview

LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head")


@dataclass(frozen=True)
class ModelConfig:
    pretrained: str | None = None
    tokenizer: str | None = None  # the pretrained model's, if not given
    context_frames: int | None = None  # fewer than the tokenizer's shortens its context
    dropout: float = 0.1
    actions: bool = True  # if the data has them
    decoding: Literal["autoregressive", "maskgit"] | None = None  # the pretrained model's, or else autoregressive
    passes: int = 4  # a frame, with maskgit
    llama: dict[str, Any] = field(default_factory=dict)  # the keys of LlamaConfig

    def __post_init__(self) -> None:
        require(self, 0, "dropout", maximum=0.9)
        require(self, 1, "context_frames", "passes", maximum=1024)
        if not (self.pretrained or self.tokenizer):
            raise ValueError("pretrained or model.tokenizer must be set, to a run folder, a model folder or a Hub id")


@dataclass(frozen=True)
class LossConfig:
    """Weights beside the token loss. A head with no weight is not built."""

    reward: float = 1.0
    action_recon: float = 0.0
    code_distance: float = 0.0

    def __post_init__(self) -> None:
        require(self, 0, "reward", "action_recon", "code_distance")


@dataclass(frozen=True)
class Config:
    data: DataConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


class Batch(NamedTuple):
    clips: Tensor  # token ids [B, L] from the cache, or else frames, uint8 [B, C + F, H, W, 3]
    actions: Tensor  # [B, F, A], normalised
    rewards: Tensor  # [B, F], after symlog; NaN for a data set that has none
    masked: Tensor  # [B, F, N] the codes to hide, for masked decoding; else N is 0


@dataclass
class Examples:
    mixture: Mixture
    datasets: dict[str, DatasetInfo]
    context: int
    action_inputs: int
    masked_codes: int = 0  # N, for masked decoding
    caches: dict[str, TokenCache] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.mixture)

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, int]:
        draws = [(*self.mixture.draw(index, rng), rng) for index, rng in zip(indices, rngs, strict=True)]
        if self.caches:
            clips = torch.cat([self.caches[dataset.name].read([index]) for dataset, index, _ in draws])
        else:
            clips = torch.stack([self.mixture.clip(*draw) for draw in draws])
        steps = [self.steps(dataset.name, dataset.train, [index], rng) for dataset, index, rng in draws]
        return Batch(clips, *map(torch.cat, zip(*steps, strict=True))), len(indices)  # every clip has as many tokens

    def steps(self, name: str, clips: Clips, indices: list[int], rng: np.random.Generator) -> tuple[Tensor, ...]:
        """All of a Batch but its clips."""
        (actions, rewards), dataset, shape = clips.steps(indices), self.datasets[name], (len(indices), clips.frames - 1)
        actions = actions if actions is not None and dataset.action_size else torch.zeros(*shape, 0)
        rewards = torch.full(shape, torch.nan) if rewards is None else symlog(rewards)
        masked = torch.zeros(len(indices), clips.frames - self.context, self.masked_codes, dtype=torch.bool)
        if self.masked_codes:
            generator = torch.Generator().manual_seed(int(rng.integers(1 << 62)))
            masked = cosine_mask(masked.flatten(0, 1), 0, generator).view_as(masked)
        future = slice(self.context - 1, None)
        return normalise(actions, dataset, self.action_inputs)[:, future], rewards[:, future], masked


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


@torch.no_grad()
def token_distances(tokenizer: CompressiveVQ, layout: TokenLayout) -> Tensor:
    """[vocabulary, vocabulary]: how unlike two dynamics codes look, with a mean of 1. Any other pair is 1 apart.

    Cross-entropy holds every wrong code equally wrong. Charging for the expected distance as well teaches the model
    to miss narrowly, so that a sampled object moves by a pixel and doesn't vanish. It also makes it overconfident.
    """
    book = tokenizer.dynamics_quantize.embedding.weight
    table, between = 1 - torch.eye(layout.vocab_size, device=book.device), torch.cdist(book, book)
    table[layout.dynamics_ids, layout.dynamics_ids] = between / between.mean().clamp(min=1e-9)
    return table


class Task:
    held_out = None  # `validate` does the scoring

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device, model, data = config, device, config.model, config.data
        self.base = ivideogpt.find(model.pretrained) if model.pretrained else None
        folder = self.base if self.base and not model.tokenizer else ivideogpt.find(model.tokenizer or "")
        self.tokenizer = ivideogpt.load_tokenizer(folder, context_frames=model.context_frames)
        self.layout = layout = TokenLayout.of(self.tokenizer.config)
        if "vocab_size" in model.llama:
            raise InputError("model.llama.vocab_size follows from the tokenizer. Remove the key.")
        if self.base:
            base = ivideogpt.load_dynamics(self.base, layout)
            check_architecture(model.llama, llama := base.llm.config, "model.llama")
        else:
            llama = build(LlamaConfig, model.llama | {"vocab_size": layout.vocab_size}, "model.llama")
        self.mixture = mixture = load_mixture(data, self.tokenizer.config)

        known = ivideogpt.load_metadata(self.base) if self.base else Metadata()
        known_inputs = base.action_size if self.base else 0
        datasets, inputs, kept = action_spaces(mixture, model.actions, known.datasets, known_inputs)
        reward = config.loss.reward > 0 and any(dataset.rewards for dataset in datasets.values())
        recon = inputs > 0 and config.loss.action_recon > 0
        self.model = new_model(lambda: Dynamics(llama, layout, inputs, reward, recon, model.dropout), "model.llama")
        if self.base:
            inherit(self.model, base, kept)
        else:
            embed_codebooks(self.model, self.tokenizer)
        # Only the LLaMA is adapted, so the heads train in full.
        self.lora = adapt(self.model.llm, config.lora, LORA_TARGETS, model.pretrained, is_adapter(self.base))
        self.blocks = list(self.model.llm.model.layers)
        self.state: dict[str, Tensor] = {}

        horizon, decoding = data.clip_frames - layout.context_frames, model.decoding or known.decoding
        self.metadata = Metadata(
            horizon=horizon,
            goal_conditioned=data.goal,
            decoding=decoding,
            passes=model.passes,
            reward_transform="symlog",
            datasets=datasets,
        )
        self.inputs = {"episodes": mixture.fingerprint(), "tokenizer weights": digest(self.tokenizer.state_dict())}
        self.codec = Codec(fast_tokenizer(self.tokenizer.to(device)))
        self.distances = token_distances(self.tokenizer, layout) if config.loss.code_distance else None
        masked_codes = layout.frame_tokens if decoding == "maskgit" else 0
        self.examples = Examples(mixture, datasets, layout.context_frames, inputs, masked_codes)
        repeats = config.train.total_steps(len(mixture)) * config.train.batch_size > len(mixture)
        if data.cache_tokens and repeats and data.augment == "none":
            root, key = Path(data.cache).expanduser(), f"{self.tokenizer.config} {self.inputs['tokenizer weights']}"
            for dataset in mixture.datasets:
                self.examples.caches[dataset.name] = TokenCache(root, dataset.train, key, layout.length(horizon))
                self.examples.caches[dataset.name].fill(self.tokenize)

    def preview(self, picture: Path) -> None:
        write_preview(self.mixture, self.layout.context_frames, picture)

    @torch.no_grad()
    def tokenize(self, clips: Tensor) -> Tensor:
        with torch.autocast(self.device.type, enabled=False):  # the codes that a rollout will see are float32's
            return self.layout.join(*self.codec.encode(clips.to(self.device)))

    def before_step(self, step: int, steps: int) -> None:
        pass

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        ids = self.tokenize(as_floats(batch.clips)) if batch.clips.dtype == torch.uint8 else batch.clips
        weights = {"token": 1.0} | vars(self.config.loss)
        out = model(ids, batch.actions, batch.masked if batch.masked.numel() else None)
        parts = self.model.losses(out, ids, batch.actions, batch.rewards)
        if self.distances is not None:
            missed_by = self.distances[ids[:, self.layout.length(0) + 1 :]]
            parts["code_distance_loss"] = out.mean((out.logits.float().softmax(-1) * missed_by).sum(-1))
        weighted = [weights[name.removesuffix("_loss")] * part for name, part in parts.items()]
        return {"loss": torch.stack(weighted).sum(), **parts}

    def validate(self, model: Dynamics, picture: Path) -> dict[str, float]:
        merge_lora(model)
        train, held = self.config.train, validation_clips(self.mixture)
        size = train.micro_batch_size or min(train.batch_size, 16)
        scores: dict[str, float] = defaultdict(float)
        pictures, rng = [], np.random.default_rng(0)
        for dataset, indices, weight in held:
            assert dataset.held
            for some in (indices[first : first + size] for first in range(0, len(indices), size)):
                batch = Batch(dataset.held.stored(some), *self.examples.steps(dataset.name, dataset.held, some, rng))
                for name, loss in self.losses(model, moved(batch, self.device)).items():
                    scores[name] += weight * loss.item() * len(some) / len(indices)
            # Tuning copies the weights, or compiles on a GPU, and would have to each time.
            world = WorldModel(self.tokenizer, model, self.metadata, dataset.name, tuned=False)
            report, frames = evaluate(world, dataset.held, indices)
            pictures.append({name: clips[1:2] if len(held) > 1 else clips for name, clips in frames.items()})
            # A model that takes no actions from a data set scores the same however they are shuffled.
            psnrs = {f"{name}_psnr": (found or report)["psnr"] for name, found in report["baselines"].items()}
            for name, value in ({"psnr": report["psnr"], "ssim": report["ssim"]} | psnrs).items():
                scores[name] += weight * value
            if len(held) > 1:
                scores[f"psnr/{dataset.name}"] = report["psnr"]
        if not model.action_size:
            scores.pop("shuffled_actions_psnr", None)
        if pictures:
            shown = {name: torch.cat([frames[name] for frames in pictures]) for name in pictures[0]}
            write_pictures(picture.with_suffix(".gif"), with_error(shown), self.layout.context_frames)
        return dict(scores)

    def export(self, model: Dynamics, folder: Path) -> None:
        if self.lora.rank and self.base:
            base = base_name(self.config.model.pretrained or "", self.base)
            write_adapter(folder / "adapter", model, self.lora, base, prefix="llm.")
            ivideogpt.save_tokenizer(folder / "adapter", self.tokenizer, weights=bool(self.config.model.tokenizer))
            ivideogpt.save_metadata(folder / "adapter", self.metadata)
            merge_lora(model)
        world = WorldModel(self.tokenizer, model, self.metadata, self.mixture.datasets[0].name)
        world.save_pretrained(folder / "model")
