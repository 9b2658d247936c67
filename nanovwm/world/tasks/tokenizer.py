"""The training task of the video tokenizer, a VQ-VAE. This is the first stage of training a world model.

The tokenizer learns to reconstruct a clip's context frames and a few of its future frames. The loss is the pixel error,
plus the codebook and commitment losses, plus LPIPS if the recipe asks for it. Dead codes are restarted now and then.

`Examples.load` makes a `Batch`, and `Task.losses` turns that into a loss. `Config`, at the end, has the recipe's keys.

Shapes: B clips, C context frames, F future frames, A action columns, H and W the height and width of a frame.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...formats.pictures import as_floats
from ...formats.schema import build, require
from ...formats.weights import new_model
from ...messages import InputError
from ...metrics.lpips import LPIPS, load_lpips
from ...models.compressive_vq import CompressiveVQ, CompressiveVQConfig, Reconstruction
from ...models.keypoints import nearness
from ...models.lora import LoRAConfig, merge_lora
from ...models.spaces import Metadata
from ...models.vq import ResnetBlock
from ...training.codebooks import REVIVAL_EXAMPLES, Codebooks, revival_is_due
from ...training.config import TrainConfig
from ...training.pretrained import check_architecture
from ...training.task import History
from .. import files
from ..data.config import DataConfig
from ..data.dataset import Dataset, Mixture
from ..data.statistics import Records, describe, input_sizes, keep_units
from .finetune import add_adapter
from .validation import reconstruction_scores
from .video import VideoTask

LORA_TARGETS = ("conv1", "conv2", "quant_linear", "post_quant_linear")
BACKGROUND_FRAMES = 255
DROPPED_FRAMES = 0.5  # the fraction of the frames whose grid is partly hidden from a decoder that has keypoints


class Batch(NamedTuple):
    clips: Tensor  # uint8 [B, C + F, H, W, 3]
    actions: Tensor | None = None  # [B, F - 1, A] those between the future frames, for the inverse dynamics loss
    # The random choices for a tokenizer with keypoints; see `CompressiveVQ.forward`.
    uniform: Tensor | None = None  # [B, F, views, 4]
    dropped: Tensor | None = None  # bool [B, F, the grid's codes]


class Task(VideoTask):
    config: "Config"
    examples: "Examples"

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """Return the total to minimise, under "loss", and its unweighted terms for the log."""
        config = self.config.loss
        C = self.context
        clips = as_floats(batch.clips)  # [B, C + F, 3, H, W]
        out = model(clips, batch.uniform, batch.dropped)
        if batch.actions is not None:
            out, recovered_actions = out
        self.codebooks.count("context", out.context.codes)
        self.codebooks.count("future", out.future.codes)

        # The context and the future are averaged separately, so they weigh the same however many frames each has.
        decoded = out.frames.float()
        pixel_loss = F.l1_loss if config.pixels == "l1" else F.mse_loss
        context_loss = pixel_loss(decoded[:, :C], clips[:, :C])
        future_loss = pixel_loss(decoded[:, C:], clips[:, C:])
        errors = pixel_loss(decoded, clips, reduction="none").mean(dim=2)  # [B, C + F, H, W]
        if config.focus:
            errors = focused(errors, config.focus, out.points)
            context_loss = errors[:, :C].mean()
            future_loss = errors[:, C:].mean()
        vq_loss = out.context.loss + out.future.loss
        loss = config.context * context_loss + future_loss + config.vq * vq_loss
        terms = {"context_loss": context_loss, "future_loss": future_loss, "vq_loss": vq_loss}

        if out.keypoint_loss is not None:  # it shares no weights with the other losses, so it needs no weight
            terms["keypoint_loss"] = out.keypoint_loss
            loss = loss + out.keypoint_loss

        if batch.actions is not None:
            action_errors = (recovered_actions.float() - batch.actions).square().mean(dim=(1, 2))  # [B]
            terms["action_recon_loss"] = action_errors.mean()
            # Pixel errors differ a hundredfold between data sets, and fall as much in a run, so it is scaled by them.
            pixel_errors = errors[:, C:].detach().mean(dim=(1, 2, 3))  # [B]
            loss = loss + config.action_recon * (pixel_errors * action_errors).mean()

        if self.lpips is not None:
            distances = self.lpips(decoded.flatten(0, 1), clips.flatten(0, 1))
            distances = distances.view(clips.shape[:2])  # [B, C + F]
            terms["lpips_loss"] = distances[:, :C].mean() + distances[:, C:].mean()
            loss = loss + config.lpips * terms["lpips_loss"]
        return {"loss": loss, **terms}

    def __init__(self, config: "Config", device: torch.device, history: History | None = None) -> None:
        super().__init__(config, device, history)
        self.base = files.find(config.model.pretrained) if config.model.pretrained else None
        self.tokenizer = self._build_model()
        self.codebooks = Codebooks(
            {"context": self.tokenizer.quantize, "future": self.tokenizer.dynamics_quantize}, device
        )
        self.state = self.codebooks.uses  # checkpointed, so that a resumed run restarts the same dead codes
        if any(target.endswith("embedding") for target in config.lora.targets):
            raise InputError("lora.targets can't name a codebook: codes are found by searching its weights")
        self.adapter = add_adapter(self.tokenizer, config, LORA_TARGETS, self.base, [files.TOKENIZER])
        self.tokenizer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.blocks = [module for module in self.tokenizer.modules() if isinstance(module, ResnetBlock)]
        self.lpips = self._load_lpips()

        self.load_data(config.data, self.tokenizer.config, [config.model.pretrained])
        self.examples = Examples(self.mixture, self.tokenizer.config, config.loss.future_frames)
        if self.tokenizer.background is not None and self.base is None:
            if "background" not in self.history:  # a resumed run keeps the one it began with, even with more episodes
                self.history["background"] = median_frame(self.mixture.sample()).tobytes().hex()
            pixels = np.frombuffer(bytearray.fromhex(self.history["background"]), np.uint8)
            self.tokenizer.background.copy_(as_floats(pixels.reshape(*self.tokenizer.config.frame_size, 3)))

        self.model = self.tokenizer
        if config.loss.action_recon and self.mixture.datasets[0].train.frames >= self.context + 2:
            records = describe(self.mixture, actions=True)
            action_size, _ = input_sizes(records)
            if action_size:
                self.examples.records = keep_units(records, self.history)
                self.model = WithActionHead(self.tokenizer, action_size)

    def _build_model(self) -> CompressiveVQ:
        """Return the pretrained tokenizer, or else a new one with the recipe's sizes."""
        config = self.config.model
        if self.base is None:
            sizes = build(CompressiveVQConfig, config.vq, "model.vq")
            for key in ("num_vq_embeddings", "num_dyn_embeddings", "vq_embed_dim"):
                if sizes.fsq_levels and key in config.vq and int(config.vq[key]) != getattr(sizes, key):
                    raise InputError(f"model.vq.{key} follows from fsq_levels. Remove it, or set fsq_levels=[].")
            return new_model(lambda: CompressiveVQ(sizes, config.dropout), "model.vq")
        model = files.load_tokenizer(self.base, config.dropout, config.context_frames)
        check_architecture(config.vq, model.config, "model.vq")
        return model

    def _load_lpips(self) -> LPIPS | None:
        """Return the network of the perceptual loss, or None if the recipe doesn't use that loss."""
        if not self.config.loss.lpips:
            return None
        try:
            network, _ = load_lpips(self.config.loss.lpips_weights)
        except InputError as error:
            raise InputError(f"{error}\nSet loss.lpips_weights to a folder of them, or loss.lpips=0.") from error
        return network.to(self.device)

    def before_step(self, step: int, steps: int) -> None:
        """Restart the dead codes when that is due, by moving them onto the encoder's latents of some random clips."""
        if self.tokenizer.config.fsq_levels or self.adapter:  # FSQ's codes are a fixed grid, and LoRA freezes them
            return
        if not revival_is_due(step, steps, self.config.loss.revive_every, new=self.base is None):
            return
        rng = np.random.default_rng([self.config.train.seed, step, 2])  # the same on every rank
        indices = rng.integers(len(self.examples), size=REVIVAL_EXAMPLES).tolist()
        batch, _ = self.examples.load(indices, [rng] * len(indices))
        clips = as_floats(batch.clips.to(self.device))

        def latents_of(some_clips: Tensor) -> list[Tensor]:
            out = self.model(some_clips)
            if batch.actions is not None:
                out, _ = out
            return [out.context.latents, out.future.latents]

        self.codebooks.revive(self.model, clips, latents_of, rng)

    def validate(self, model: nn.Module, picture: Path) -> dict[str, float]:
        scores, self.warnings = reconstruction_scores(without_head(model), self.mixture, picture, self.device)
        return scores

    def export(self, model: nn.Module, folder: Path) -> None:
        if self.export_adapter(model, folder):
            merge_lora(model)
        files.save_tokenizer(folder / "model", without_head(model))
        files.save_metadata(folder / "model", self.with_lineage(Metadata(datasets=describe(self.mixture))))

    def export_adapter(self, model: nn.Module, folder: Path) -> bool:
        if self.adapter is None:
            return False
        self.adapter.write(folder / "adapter", without_head(model))
        files.save_tokenizer(folder / "adapter", without_head(model), weights=False)
        files.save_metadata(folder / "adapter", self.with_lineage(Metadata(datasets=describe(self.mixture))))
        return True


def focused(errors: Tensor, strength: float, points: Tensor | None = None) -> Tensor:
    """Return the pixels' `errors` [B, C + F, H, W], with more weight on small objects, which a plain mean gives up.

    Those are at the keypoints, `points` [B, F, views, keypoints, 2]. Without any, each error is weighted up by its own
    size, as a missing object leaves a few large ones. That blurs the rest.
    """
    if points is not None:
        _, T, H, W = errors.shape
        near = nearness(points.detach(), H // points.shape[2], W)  # [B, F, H, W]
        return errors * (1 + strength * F.pad(near, (0, 0, 0, 0, T - near.shape[1], 0)))
    sizes = errors.detach()
    # A clip's mean error, weighted by itself, so that it doesn't depend on how many pixels are already right.
    within_clip = (1, 2, 3)
    typical = sizes.square().sum(within_clip, keepdim=True) / sizes.sum(within_clip, keepdim=True).clamp(min=1e-12)
    return errors * (1 + strength * sizes / typical.clamp(min=1e-12))


class WithActionHead(nn.Module):
    """A tokenizer with a head for the inverse dynamics loss, which recovers each action from the change in the codes.

    Pixels alone give a tokenizer no reason to spend much on the agent, which is often the smallest thing in view, or to
    encode nearby positions alike. This loss gives it both. The head is linear on purpose: an action must then move the
    codes' vectors in a straight line wherever the agent is, and that is a rule that a small transformer learns quickly.
    The head is dropped when the tokenizer is saved.
    """

    def __init__(self, tokenizer: CompressiveVQ, action_inputs: int) -> None:
        super().__init__()
        config = tokenizer.config
        codes_per_frame = math.prod(config.future_grid)
        self.tokenizer = tokenizer
        self.head = nn.Linear(codes_per_frame * config.code_size, action_inputs)

    def forward(self, clip: Tensor, *noise: Tensor | None) -> tuple[Reconstruction, Tensor]:
        """Return the reconstruction of `clip` [B, C + F, 3, H, W], and the actions [B, F - 1, A] between its frames."""
        out = self.tokenizer(clip, *noise)
        vectors = out.future.vectors.flatten(2)  # [B, F, codes per frame · code size]
        return out, self.head(vectors.diff(dim=1))


def without_head(model: nn.Module) -> CompressiveVQ:
    tokenizer = model.tokenizer if isinstance(model, WithActionHead) else model
    assert isinstance(tokenizer, CompressiveVQ)
    return tokenizer


@dataclass
class Examples:
    """Loads training batches on the CPU."""

    mixture: Mixture
    tokenizer: CompressiveVQConfig
    future_frames: int  # F, if the clips have that many
    records: Records | None = None  # set them to load the actions too

    def __len__(self) -> int:
        return len(self.mixture)

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, int]:
        """Return the batch of the examples `indices`, and its size.

        Each future frame is encoded from the context alone, so a random few of them will do, in any order. With
        actions or keypoints they are consecutive.
        """
        C = self.tokenizer.context_length
        examples = []
        for index, rng in zip(indices, rngs, strict=True):
            dataset, clip_index = self.mixture.draw(index, rng)
            available = dataset.train.frames - C
            count = min(self.future_frames, available)
            if self.records or self.tokenizer.keypoints:
                future_frames = C + rng.integers(available - count + 1) + np.arange(count)
            else:
                future_frames = C + rng.permutation(available)[:count]
            example = Batch(self.mixture.clip(dataset, clip_index, rng, [*range(C), *future_frames.tolist()]))

            if self.records:
                actions = normalised_actions(dataset, clip_index, self.records)
                example = example._replace(actions=actions[future_frames[:-1]])
            if self.tokenizer.keypoints:
                uniform = rng.random((count, self.tokenizer.views, 4), np.float32)
                rates = 1 - rng.random((count, 1)) / DROPPED_FRAMES  # below 0 in the frames that stay whole
                dropped = rng.random((count, math.prod(self.tokenizer.future_grid))) < 2 * rates
                example = example._replace(uniform=torch.from_numpy(uniform), dropped=torch.from_numpy(dropped))
            examples.append(example)
        fields: list[Any] = [None if parts[0] is None else torch.stack(parts) for parts in zip(*examples, strict=True)]
        return Batch(*fields), len(indices)


def normalised_actions(dataset: Dataset, index: int, records: Records) -> Tensor:
    """Return the actions [frames - 1, A] of a training clip. Row t leads from frame t."""
    A, _ = input_sizes(records)
    actions, _ = dataset.train.steps([index])
    if actions is None:
        return torch.zeros(dataset.train.frames - 1, A)
    return records[dataset.name].actions.normalise(actions[0], A)


def median_frame(mixture: Mixture) -> np.ndarray:
    """Return the median uint8 [H, W, 3] of some training frames. With a fixed camera, that is the empty scene."""
    rng = np.random.default_rng(0)
    frames = []
    for index in rng.integers(len(mixture), size=BACKGROUND_FRAMES):
        dataset, clip_index = mixture.draw(int(index), rng)
        frames.append(mixture.clip(dataset, clip_index, rng, [0]))
    return torch.cat(frames).median(dim=0).values.numpy()


@dataclass(frozen=True)
class ModelConfig:
    """The [model] table of a recipe."""

    pretrained: str | None = None  # the model whose tokenizer to fine-tune; None trains a new one
    context_frames: int | None = None  # set it to use fewer context frames than the pretrained tokenizer
    dropout: float = 0.1
    vq: dict[str, Any] = field(default_factory=dict)  # the tokenizer's sizes: the fields of CompressiveVQConfig

    def __post_init__(self) -> None:
        require(self, 0, "dropout", maximum=0.9)
        require(self, 1, "context_frames")
        if self.context_frames and not self.pretrained:
            raise ValueError("context_frames shortens a pretrained model's. For a new one set model.vq.context_length.")


@dataclass(frozen=True)
class LossConfig:
    """The [loss] table of a recipe."""

    pixels: Literal["l1", "l2"] = "l1"
    lpips: float = 0.0  # the weight of the perceptual loss
    lpips_weights: str | None = None  # a folder or a Hub id; see nanovwm/metrics/lpips.py
    vq: float = 1.0  # the weight of the codebook and commitment losses
    future_frames: int = 7  # how many to sample from each clip
    revive_every: int = 100  # the steps between restarts of dead codes; 0 leaves them where they are
    focus: float = 0.0  # the extra weight of small objects' pixels; see `focused`
    context: float = 1.0  # the weight of the context frames' pixel error
    action_recon: float = 0.0  # the weight of the inverse dynamics loss, relative to the pixel error

    def __post_init__(self) -> None:
        require(self, 0, "lpips", "vq", "revive_every", "focus", "context", "action_recon")
        require(self, 1, "future_frames")
        if self.action_recon and self.future_frames < 2:
            raise ValueError("action_recon compares consecutive frames, so it needs future_frames of 2 or more")


@dataclass(frozen=True)
class Config:
    """A whole recipe. Each field is a table of the TOML file."""

    data: DataConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
