"""The training task of the video tokenizer, a VQ-VAE. This is the first stage of training a world model.

The tokenizer learns to reconstruct a clip's context frames and a few of its future frames. The loss is the pixel error,
plus the codebook and commitment losses, plus LPIPS if the recipe asks for it. Dead codes are restarted now and then.

`Config` holds the recipe, `Examples.load` (tokenizer_data.py) makes a `Batch`, and `Task.losses` turns that into a
loss. training/trainer.py calls them.

Shapes: B clips, C context frames, F future frames, H and W the height and width of a frame.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data.episodes import evenly
from ...formats.adapters import is_adapter, record_base, write_adapter
from ...formats.pictures import as_floats, with_error, write_pictures
from ...formats.schema import build, require
from ...formats.weights import new_model
from ...messages import InputError
from ...metrics.frames import score
from ...metrics.lpips import LPIPS, load_lpips
from ...models.compressive_vq import CompressiveVQ, CompressiveVQConfig
from ...models.lora import LoRAConfig, merge_lora
from ...models.vq import ResnetBlock
from ...training.codebooks import REVIVAL_EXAMPLES, Codebooks, revival_is_due, usage
from ...training.config import TrainConfig
from ...training.pretrained import adapt, base_name, check_architecture
from ...training.task import History
from .. import files
from ..data.config import DataConfig
from ..metrics.diagnoses import diagnose_tokenizer
from ..metrics.motion import motion_score, motion_sums
from .heads import action_spaces, units_of, with_units
from .inverse import WithActionHead, without_head
from .tokenizer_data import Batch, Examples, median_frame
from .video import VideoTask, about_dataset, describe, load_mixture, validation_clips, weighted_means, write_preview

LORA_TARGETS = ("conv1", "conv2", "quant_linear", "post_quant_linear")
SHOWN_CLIPS = 4  # in the GIF that each validation writes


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
    focus: float = 0.0  # the extra weight of the pixels with the largest errors; see `focused`
    context: float = 1.0  # the weight of the context frames' pixel error
    action_recon: float = 0.0  # the weight of the inverse dynamics loss (inverse.py), relative to the pixel error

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


def focused(errors: Tensor, strength: float) -> Tensor:
    """Return the pixels' `errors` [B, C + F, H, W], each weighted up in proportion to its own size.

    A small object that is missing leaves a few large errors, which a plain mean would give up for many small ones.
    """
    sizes = errors.detach()
    # A clip's mean error, weighted by itself, so that it doesn't depend on how many pixels are already right.
    within_clip = (1, 2, 3)
    typical = sizes.square().sum(within_clip, keepdim=True) / sizes.sum(within_clip, keepdim=True).clamp(min=1e-12)
    return errors * (1 + strength * sizes / typical.clamp(min=1e-12))


class Task(VideoTask):
    """Builds the model and the data of a recipe, and computes the loss."""

    config: Config
    examples: Examples

    def __init__(self, config: Config, device: torch.device, history: History | None = None) -> None:
        super().__init__(config, device, history)
        self.base: Path | None = None  # the folder of the pretrained model, when fine-tuning
        if config.model.pretrained:
            self.base = files.find(config.model.pretrained)

        self.tokenizer = self._build_model()
        self.codebooks = Codebooks(
            {"context": self.tokenizer.quantize, "future": self.tokenizer.dynamics_quantize}, device
        )
        self.state = self.codebooks.uses  # checkpointed, so that a resumed run restarts the same dead codes
        if any(target.endswith("embedding") for target in config.lora.targets):
            raise InputError("lora.targets can't name a codebook: codes are found by searching its weights")
        self.lora = adapt(self.tokenizer, config.lora, LORA_TARGETS, config.model.pretrained, is_adapter(self.base))
        self.base_hashes: dict[str, str] = {}  # taken now, since the base may change before the adapter is saved
        if self.lora.rank and self.base:
            self.base_hashes = files.base_hashes(self.base, files.TOKENIZER)
        self.tokenizer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        # The units of FSDP sharding and activation checkpointing.
        self.blocks = [module for module in self.tokenizer.modules() if isinstance(module, ResnetBlock)]
        self.lpips = self._load_lpips()

        self.context = self.tokenizer.config.context_length  # C
        self.mixture = load_mixture(config.data, self.tokenizer.config, history=history)
        self.examples = Examples(self.mixture, self.context, config.loss.future_frames)
        self.inputs = self.mixture.hashes()  # must be the same when a run resumes
        self.history = self.mixture.history()
        self._set_background(history or {})

        self.model = self.tokenizer  # what the trainer trains
        if config.loss.action_recon:
            self._add_action_head(history or {})

    def _set_background(self, history: dict[str, Any]) -> None:
        """Give a new tokenizer its background. A resumed run keeps the one it began with, even with more episodes."""
        if self.tokenizer.background is None or self.base is not None:
            return
        self.history["background"] = history.get("background") or median_frame(self.mixture).tobytes().hex()
        pixels = np.frombuffer(bytearray.fromhex(self.history["background"]), np.uint8)
        self.tokenizer.background.copy_(as_floats(pixels.reshape(*self.tokenizer.config.frame_size, 3)))

    def _add_action_head(self, history: dict[str, Any]) -> None:
        """Wrap the model for the inverse dynamics loss, if the data has actions, and have batches bring them."""
        datasets, action_inputs, _ = action_spaces(self.mixture, with_actions=True, known={}, known_inputs=0)
        if not action_inputs or self.mixture.datasets[0].train.frames < self.context + 2:
            return
        if "units" in history:
            datasets = with_units(datasets, history["units"])
        self.history["units"] = units_of(datasets)
        self.examples.datasets = datasets
        self.examples.action_inputs = action_inputs
        self.model = WithActionHead(self.tokenizer, action_inputs)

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

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """Return the total to minimise, under "loss", and its unweighted terms for the log."""
        config = self.config.loss
        C = self.context
        clips = as_floats(batch.clips)  # [B, C + F, 3, H, W]
        out = model(clips)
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
            errors = focused(errors, config.focus)
            context_loss = errors[:, :C].mean()
            future_loss = errors[:, C:].mean()
        vq_loss = out.context.loss + out.future.loss
        loss = config.context * context_loss + future_loss + config.vq * vq_loss
        terms = {"context_loss": context_loss, "future_loss": future_loss, "vq_loss": vq_loss}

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

    def preview(self, picture: Path) -> None:
        """Write an image of a few training clips to `picture`."""
        write_preview(self.mixture, self.context, picture)

    def before_step(self, step: int, steps: int) -> None:
        """Restart the dead codes when that is due, by moving them onto the encoder's latents of some random clips."""
        interval = self.config.loss.revive_every
        if self.tokenizer.config.fsq_levels:  # its codes are a fixed grid
            return
        if self.lora.rank:  # LoRA freezes the codebooks
            interval = 0
        if not revival_is_due(step, steps, interval, new=self.base is None):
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
        """Return the PSNR and motion of reconstructed held-out clips and the codebooks' usage, and write a GIF."""
        model = without_head(model)
        C = self.context
        selections = validation_clips(self.mixture)
        selected = []  # for each clip to score: its data set's name and held-out clips, its index, and its weight
        for dataset, indices, dataset_weight in selections:
            assert dataset.held
            for index in indices:
                selected.append((dataset.name, dataset.held, index, dataset_weight / len(indices)))
        if not selected:
            return {}

        weighted_psnrs = []
        sums = defaultdict(list)  # by data set, each clip's two sums of the motion score
        future_codes = defaultdict(list)  # likewise, its codes [F, codes per frame]
        code_counts = {name: torch.zeros(len(uses)) for name, uses in self.state.items()}
        shown_numbers = evenly(len(selected), SHOWN_CLIPS)
        shown_truth = []
        shown_decoded = []
        for number, (dataset_name, clips, index, weight) in enumerate(selected):
            clip = clips.pixels([index]).to(self.device)  # [1, C + F, 3, H, W]
            out = model(clip)
            weighted_psnrs.append(score(out.frames, clip)["psnr"] * weight)
            sums[dataset_name].append(motion_sums(out.frames[:, None, C:], clip[:, C:])[0, 0].tolist())
            future_codes[dataset_name].append(out.future.codes[0].tolist())
            for name, codes in (("context", out.context.codes), ("future", out.future.codes)):
                codebook_size = len(code_counts[name])
                code_counts[name] += codes.flatten().bincount(minlength=codebook_size).cpu()
            if number in shown_numbers:
                shown_truth.append(clip)
                shown_decoded.append(out.frames.clamp(0, 1))

        videos = {"truth": torch.cat(shown_truth), "decoded": torch.cat(shown_decoded)}
        write_pictures(picture.with_suffix(".gif"), with_error(videos), C)

        psnr = torch.cat(weighted_psnrs).sum(dim=0)  # [C + F]
        scores = {"psnr": psnr[C:].mean().item(), "context_psnr": psnr[:C].mean().item()}
        scores |= usage(code_counts["context"], "context_")
        scores |= usage(code_counts["future"], "future_")

        motions = []
        self.warnings = []
        for dataset, _, weight in selections:
            dataset_sums = np.array(sums[dataset.name])
            motions.append((motion_score(dataset_sums), weight))
            found = diagnose_tokenizer(dataset_sums, np.array(future_codes[dataset.name]), len(code_counts["future"]))
            self.warnings += about_dataset(found, dataset.name, self.mixture)
        return scores | weighted_means({"motion": motions})

    def export(self, model: nn.Module, folder: Path) -> None:
        """Save the tokenizer to `folder`/model. A LoRA run also saves its adapter, to `folder`/adapter."""
        model = without_head(model)
        if self.export_adapter(model, folder):
            merge_lora(model)
        files.save_tokenizer(folder / "model", model)
        datasets = {dataset.name: describe(dataset) for dataset in self.mixture.datasets}
        files.save_metadata(folder / "model", files.Metadata(datasets=datasets))

    def export_adapter(self, model: nn.Module, folder: Path) -> bool:
        """Save a LoRA run's adapter to `folder`/adapter, and return whether this run has one."""
        if not self.lora.rank or self.base is None:
            return False
        model = without_head(model)
        base = base_name(self.config.model.pretrained or "", self.base)
        write_adapter(folder / "adapter", model, self.lora, base)
        record_base(folder / "adapter", self.base_hashes)
        files.save_tokenizer(folder / "adapter", model, weights=False)
        return True
