"""The `amused` task: train aMUSEd from scratch, or fine-tune it in full or with LoRA.

The objective is masked token prediction, as in MaskGIT. A frozen VQ model encodes an image, a random fraction of its
codes is masked, and the U-ViT predicts those from the rest and the prompt.

Shapes: B images, H×W pixels, h×w codes, T text tokens.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data import shapes
from ...formats.adapters import record_base
from ...formats.pictures import to_bytes, write_sheet
from ...formats.schema import build, require
from ...formats.weights import digest, new_model
from ...messages import InputError
from ...models import clip
from ...models.lora import LoRAConfig, merge_lora
from ...models.maskgit import cosine_mask
from ...models.vq import without_tf32
from ...training import task
from ...training.config import TrainConfig
from ...training.pretrained import adapt, base_name, check_architecture
from .. import amused, uvit
from ..data import ImageDataConfig, Images
from ..metrics import masked_losses
from ..model import AESTHETIC_SCORE, ImageModel
from ..prompts import PromptEncoder, byte_prompts

LORA_TARGETS = ("to_q", "to_k", "to_v")
TEXT_LORA_TARGETS = ("q_proj", "k_proj", "v_proj")
PREVIEW_IMAGES = 4
VALIDATION_IMAGES = 32  # scored at each masking rate
ACCURACY_SAMPLES = 160  # generated at each validation on the shapes
IGNORE_INDEX = -100  # a target that carries no loss


@dataclass(frozen=True)
class ModelConfig:
    pretrained: str | None = None
    tokenizer: str | None = None  # for a new model: the folder that has its vqvae/
    dropout: float = 0.0
    train_text_encoder: bool = False  # fine-tune it in full. A new model's text encoder always trains
    vq_batch_size: int | None = None  # the most images to encode at once
    guidance: float | None = None  # this and the next are saved with the model, as its sampling defaults
    confidence_noise: float | None = None
    uvit: dict[str, Any] = field(default_factory=dict)  # the keys of UViTConfig
    clip: dict[str, Any] = field(default_factory=dict)  # the keys of CLIPTextConfig
    variant: str | None = None  # which of the pretrained model's weight files to load, such as "fp16"

    def __post_init__(self) -> None:
        require(self, 0, "dropout", maximum=0.9)
        require(self, 1, "vq_batch_size")
        require(self, 0, "guidance", "confidence_noise")
        if bool(self.pretrained) == bool(self.tokenizer):
            raise ValueError("pretrained, or model.tokenizer for a new model, must be set, and not both")
        if self.variant and not self.pretrained:
            raise ValueError("variant is for model.pretrained")


@dataclass(frozen=True)
class LossConfig:
    min_masking_rate: float = 0.0
    condition_dropout: float = 0.0  # the fraction of prompts left empty, which classifier-free guidance needs

    def __post_init__(self) -> None:
        require(self, 0, "min_masking_rate", "condition_dropout", maximum=1)


@dataclass(frozen=True)
class Config:
    data: ImageDataConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    text_lora: LoRAConfig = field(default_factory=LoRAConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


class Batch(NamedTuple):
    pixels: Tensor  # [B, 3, H, W]
    ids: Tensor  # [B, T]: the prompts' tokens
    micro: Tensor  # [B, 5]: the micro-conditioning
    hidden: Tensor  # [B, h, w]: true at the codes to mask


@dataclass
class Examples:
    images: Images
    encode: PromptEncoder
    grid: int  # codes along each side of an image
    loss: LossConfig

    def __len__(self) -> int:
        return len(self.images)

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, int]:
        """Return a batch, and its number of masked codes, which the loss is a mean over.

        Each example's crop, prompt dropout and mask come from its own RNG, so they don't depend on how a batch is
        split over ranks and micro-batches.
        """
        crops = []
        prompts = []
        micro_conditions = []
        masks = []
        for index, rng in zip(indices, rngs, strict=True):
            crop, prompt, size_and_corner = self.images.load(index, rng)
            if rng.random() < self.loss.condition_dropout:
                prompt = ""
            crops.append(crop)
            prompts.append(prompt)
            micro_conditions.append([*size_and_corner, AESTHETIC_SCORE])
            masks.append(self._random_mask(rng))
        batch = Batch(torch.stack(crops), self.encode(prompts), torch.tensor(micro_conditions), torch.stack(masks))
        return batch, int(batch.hidden.sum())

    def _random_mask(self, rng: np.random.Generator) -> Tensor:
        """Return [h, w], true at the codes to mask."""
        generator = torch.Generator().manual_seed(int(rng.integers(1 << 62)))
        codes = torch.empty(1, self.grid**2)  # only the shape matters: the image is encoded later, on the device
        mask = cosine_mask(codes, self.loss.min_masking_rate, generator)
        return mask.view(self.grid, self.grid)


class TrainableParts(nn.Module):
    """The U-ViT and the text encoder as one module, for the trainer to shard, clip and keep an EMA of."""

    def __init__(self, transformer: uvit.UViT, text_encoder: clip.CLIPText) -> None:
        super().__init__()
        self.transformer = transformer
        self.text_encoder = text_encoder

    def forward(self, codes: Tensor, ids: Tensor, micro: Tensor) -> Tensor:
        """Return logits [B, h, w, codebook_size]."""
        text, pooled = self.text_encoder(ids)
        condition = self.transformer.condition(text, pooled, micro)
        return self.transformer(codes, condition)


def new_parts(model: ModelConfig) -> amused.Parts:
    """Return a randomly initialised U-ViT and text encoder, with the trained VQ model in `model.tokenizer`."""
    vqvae = amused.load_vq(amused.find(model.tokenizer or ""))
    clip_config = build(clip.CLIPTextConfig, model.clip, "model.clip")
    prompts = byte_prompts(clip_config.max_position_embeddings)

    # These sizes follow from the other parts, so the config must not set them.
    derived_clip: dict[str, Any] = {"vocab_size": len(prompts.vocab), "eos_token_id": len(prompts.vocab) - 1}
    derived_uvit = {
        "codebook_size": vqvae.config.num_vq_embeddings,
        "vocab_size": vqvae.config.num_vq_embeddings + 1,  # one more for the mask token
        "encoder_hidden_size": clip_config.hidden_size,
        "cond_embed_dim": clip_config.projection_dim,
    }
    for key in derived_clip:
        if key in model.clip:
            raise InputError(f"model.clip.{key} follows from the other parts. Remove the key.")
    for key in derived_uvit:
        if key in model.uvit:
            raise InputError(f"model.uvit.{key} follows from the other parts. Remove the key.")

    uvit_config = build(uvit.UViTConfig, model.uvit | derived_uvit, "model.uvit")
    transformer = new_model(lambda: uvit.UViT(uvit_config, model.dropout), "model.uvit")
    text_encoder = new_model(lambda: clip.CLIPText(replace(clip_config, **derived_clip)), "model.clip")
    return amused.Parts(transformer, text_encoder, vqvae, prompts)


def pretrained_parts(folder: Path, model: ModelConfig) -> amused.Parts:
    """Load the model in `folder` for fine-tuning. Its text encoder is frozen unless the config says otherwise."""
    parts = amused.load(folder, dropout=model.dropout, variant=model.variant)
    check_architecture(model.uvit, parts.transformer.config, "model.uvit")
    check_architecture(model.clip, parts.text_encoder.config, "model.clip")
    parts.text_encoder.requires_grad_(model.train_text_encoder)
    return parts


def with_sampling_defaults(parts: amused.Parts, model: ModelConfig) -> amused.Parts:
    metadata = parts.metadata
    if model.guidance is not None:
        metadata = replace(metadata, guidance=model.guidance)
    if model.confidence_noise is not None:
        metadata = replace(metadata, confidence_noise=model.confidence_noise)
    return parts._replace(metadata=metadata)


def with_training_data(parts: amused.Parts, data: ImageDataConfig, content_hash: str) -> amused.Parts:
    record = amused.TrainingData(content_hash, data.holdout, data.image_column, data.prompt_column, data.prompt_prefix)
    return parts._replace(metadata=replace(parts.metadata, data=record))


class Task(task.Task):
    """Trains the U-ViT, and perhaps the text encoder."""

    config: Config
    examples: Examples

    def __init__(self, config: Config, device: torch.device, history: task.History | None = None) -> None:
        super().__init__(config, device, history)
        model = config.model
        if model.train_text_encoder and config.text_lora.rank:
            raise InputError("model.train_text_encoder trains it in full, and text_lora.rank an adapter. Keep one.")

        # Load or create the parts, and add LoRA layers if the config has a rank for them.
        self.base: Path | None = None
        base_is_adapter = False
        if model.pretrained:
            self.base = amused.find(model.pretrained, model.variant)
            base_is_adapter = not (self.base / "vqvae").is_dir()
            parts = pretrained_parts(self.base, model)
        else:
            parts = new_parts(model)
        parts = with_sampling_defaults(parts, model)
        adapt(parts.transformer, config.lora, LORA_TARGETS, model.pretrained, base_is_adapter)
        adapt(parts.text_encoder, config.text_lora, TEXT_LORA_TARGETS, model.pretrained, base_is_adapter, "text_lora")
        self.base_hashes: dict[str, str] = {}  # taken now, since the base may change before the adapter is saved
        if config.lora.rank and self.base:
            self.base_hashes = amused.base_hashes(self.base, model.variant)

        # The training resolution goes into the U-ViT's config, so that the result samples at that size.
        downscale = parts.vqvae.config.downscale
        resolution = config.data.resolution
        if resolution is None:
            resolution = parts.transformer.config.sample_size * downscale
        multiple = amused.size_multiple(parts)
        if resolution % multiple != 0:
            raise InputError(f"data.resolution is {resolution}, but this model needs a multiple of {multiple}")
        grid = resolution // downscale
        parts.transformer.config = replace(parts.transformer.config, sample_size=grid)

        # The trainer moves `self.model` to the device, and the frozen VQ model is no part of that.
        parts.vqvae.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        images = Images(config.data, resolution)
        images.check_split()
        content_hash = images.content_hash()
        holdout = config.data.holdout
        if content_hash == parts.metadata.data.fingerprint:
            holdout = images.score_only_unseen(parts.metadata.data.holdout)
        self.parts = with_training_data(parts, replace(config.data, holdout=holdout), content_hash)
        self.model = TrainableParts(parts.transformer, parts.text_encoder)
        block_types = (uvit.Layer, uvit.ConvNext, uvit.CrossAttentionBlock, clip.Layer)
        self.blocks = [module for module in self.model.modules() if isinstance(module, block_types)]

        self.examples = Examples(images, parts.prompts, grid, config.loss)
        self.inputs = {
            "pictures": images.fingerprint(),
            "captions or images": content_hash,
            "VQ weights": digest(parts.vqvae.state_dict()),
        }

    def first_examples(self) -> tuple[Tensor, list[str]]:
        """Return the data's first few images and their prompts, cropped in the same way on every call."""
        images = self.examples.images
        rng = np.random.default_rng(0)
        crops = []
        prompts = []
        for index in range(min(PREVIEW_IMAGES, len(images))):
            crop, prompt, _ = images.load(index, rng)
            crops.append(crop)
            prompts.append(prompt)
        return torch.stack(crops), prompts

    def preview(self, picture: Path) -> None:
        pixels, prompts = self.first_examples()
        write_sheet(picture, pixels, prompts)

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """Return the cross-entropy of the masked codes."""
        # Encode in float32, so that the targets don't depend on the training precision.
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False), without_tf32():
            chunk_size = self.config.model.vq_batch_size or len(batch.pixels)
            chunks = [self.parts.vqvae.encode(pixels).codes for pixels in batch.pixels.split(chunk_size)]
            codes = torch.cat(chunks)  # [B, h, w]
        inputs = codes.masked_fill(batch.hidden, self.parts.transformer.config.mask_id)
        targets = codes.masked_fill(~batch.hidden, IGNORE_INDEX)
        logits = model(inputs, batch.ids, batch.micro)  # [B, h, w, codebook_size]
        loss = F.cross_entropy(logits.flatten(0, 2).float(), targets.flatten(), ignore_index=IGNORE_INDEX)
        return {"loss": loss}

    def with_weights(self, model: TrainableParts) -> amused.Parts:
        """Return the parts, with the U-ViT and the text encoder taken from `model`, which may be the EMA."""
        return self.parts._replace(transformer=model.transformer, text_encoder=model.text_encoder)

    def validate(self, model: TrainableParts, picture: Path) -> dict[str, float]:
        """Sample the validation prompts to `picture`, and return the held-out losses and the shapes' accuracy."""
        parts = self.with_weights(model)
        pipeline = ImageModel(parts)
        is_shapes = self.examples.images.generated
        if self.config.data.validation_prompts:
            prompts = list(self.config.data.validation_prompts)
        elif is_shapes:
            prompts = [self.config.data.prompt_prefix + prompt for prompt in shapes.PROMPTS]
        else:
            _, prompts = self.first_examples()
        write_sheet(picture.with_suffix(".png"), pipeline.generate(prompts), prompts)

        images = self.examples.images.held_out()
        if len(images) == 0:  # a loss on training images would go on falling as the model overfits
            return {}
        scores = masked_losses(parts, images.spread(VALIDATION_IMAGES))
        if is_shapes:
            scores["accuracy"] = self._shapes_accuracy(pipeline)
        return scores

    def _shapes_accuracy(self, pipeline: ImageModel) -> float:
        """Return the fraction of samples that show the colour and the shape that their prompt asks for."""
        prompts = shapes.PROMPTS * (ACCURACY_SAMPLES // len(shapes.PROMPTS))
        samples = pipeline.generate([self.config.data.prompt_prefix + prompt for prompt in prompts], seed=1)
        correct = 0
        for pixels, prompt in zip(to_bytes(samples), prompts, strict=True):
            if shapes.judge(pixels) == prompt:
                correct += 1
        return correct / len(prompts)

    def export(self, model: TrainableParts, folder: Path) -> None:
        """Write `folder`/model with any LoRA merged in, and `folder`/adapter if only LoRA layers were trained."""
        self.export_adapter(model, folder)
        merge_lora(model)
        amused.save(folder / "model", self.with_weights(model))

    def export_adapter(self, model: TrainableParts, folder: Path) -> bool:
        """Write `folder`/adapter if only LoRA layers were trained, and return whether that is so."""
        if self.base is None or not self.config.lora.rank or self.config.model.train_text_encoder:
            return False
        base = base_name(self.config.model.pretrained or "", self.base)
        metadata = replace(self.parts.metadata, base_variant=self.config.model.variant)
        amused.save_adapter(folder / "adapter", self.with_weights(model)._replace(metadata=metadata), base)
        record_base(folder / "adapter", self.base_hashes)
        return True
