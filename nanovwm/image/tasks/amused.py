"""Train aMUSEd to fill in the hidden codes of a picture, given its prompt. The VQ model is frozen."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...data import shapes
from ...formats.pictures import to_bytes, write_sheet
from ...formats.schema import build, require
from ...formats.weights import digest, new_model
from ...messages import InputError
from ...models import clip
from ...models.lora import LoRAConfig, merge_lora
from ...models.maskgit import cosine_mask
from ...training.config import TrainConfig
from ...training.pretrained import adapt, base_name, check_architecture
from .. import amused, uvit
from ..data import ImageDataConfig, Images
from ..model import AESTHETIC_SCORE, ImageModel

LORA_TARGETS, TEXT_LORA_TARGETS = ("to_q", "to_k", "to_v"), ("q_proj", "k_proj", "v_proj")
SHOWN, JUDGED = 4, 160


@dataclass(frozen=True)
class ModelConfig:
    pretrained: str | None = None
    tokenizer: str | None = None  # for a new model: the folder that has its vqvae/
    dropout: float = 0.0
    train_text_encoder: bool = False  # in full. A new model's always is
    vq_batch_size: int | None = None  # the most pictures to encode at once
    guidance: float | None = None  # these two are recorded, as the way to sample it
    confidence_noise: float | None = None
    uvit: dict[str, Any] = field(default_factory=dict)  # the keys of UViTConfig
    clip: dict[str, Any] = field(default_factory=dict)  # the keys of CLIPTextConfig

    def __post_init__(self) -> None:
        require(self, 0, "dropout", maximum=0.9)
        require(self, 1, "vq_batch_size")
        require(self, 0, "guidance", "confidence_noise")
        if bool(self.pretrained) == bool(self.tokenizer):
            raise ValueError("pretrained, or model.tokenizer for a new model, must be set, and not both")


@dataclass(frozen=True)
class LossConfig:
    min_masking_rate: float = 0.0
    condition_dropout: float = 0.0  # the share of prompts left empty, which guidance needs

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
    ids: Tensor  # [B, T] of the prompts
    micro: Tensor  # [B, 5]
    hidden: Tensor  # [B, h, w] which codes to hide


@dataclass
class Examples:
    images: Images
    encode: amused.PromptEncoder
    grid: int
    loss: LossConfig

    def __len__(self) -> int:
        return len(self.images)

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, int]:
        rows = []
        for index, rng in zip(indices, rngs, strict=True):
            pixels, prompt, place = self.images.load(index, rng)
            ids = self.encode(["" if rng.random() < self.loss.condition_dropout else prompt])[0]
            generator = torch.Generator().manual_seed(int(rng.integers(1 << 62)))
            hidden = cosine_mask(torch.empty(1, self.grid**2), self.loss.min_masking_rate, generator)
            rows.append((pixels, ids, torch.tensor([*place, AESTHETIC_SCORE]), hidden.view(self.grid, -1)))
        batch = Batch(*map(torch.stack, zip(*rows, strict=True)))
        return batch, int(batch.hidden.sum())


class Trained(nn.Module):
    """The two parts that may train, as one module for the loop to shard, average and clip."""

    def __init__(self, transformer: uvit.UViT, text_encoder: clip.CLIPText) -> None:
        super().__init__()
        self.transformer, self.text_encoder = transformer, text_encoder

    def forward(self, codes: Tensor, ids: Tensor, micro: Tensor) -> Tensor:
        text, pooled = self.text_encoder(ids)
        return self.transformer(codes, self.transformer.condition(text, pooled, micro))


def new_parts(model: ModelConfig) -> amused.Parts:
    vqvae = amused.load_vq(amused.find(model.tokenizer or ""))
    sizes = build(clip.CLIPTextConfig, model.clip, "model.clip")
    prompts, codes = amused.byte_prompts(sizes.max_position_embeddings), vqvae.config.num_vq_embeddings
    text = {"vocab_size": len(prompts.vocab), "eos_token_id": len(prompts.vocab) - 1}
    image = {"codebook_size": codes, "vocab_size": codes + 1}
    image |= {"encoder_hidden_size": sizes.hidden_size, "cond_embed_dim": sizes.projection_dim}
    derived = [f"clip.{key}" for key in text if key in model.clip]
    if taken := derived + [f"uvit.{key}" for key in image if key in model.uvit]:
        raise InputError(f"model.{taken[0]} follows from the other parts. Remove the key.")
    shape = build(uvit.UViTConfig, model.uvit | image, "model.uvit")
    transformer = new_model(lambda: uvit.UViT(shape, model.dropout), "model.uvit")
    text_encoder = new_model(lambda: clip.CLIPText(replace(sizes, **text)), "model.clip")  # type: ignore[arg-type]
    return amused.Parts(transformer, text_encoder, vqvae, prompts)


class Task:
    held_out = None  # `validate` does the scoring

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config, self.device, model = config, device, config.model
        if model.train_text_encoder and config.text_lora.rank:
            raise InputError("model.train_text_encoder trains it in full, and text_lora.rank an adapter. Keep one.")
        self.base = amused.find(model.pretrained) if model.pretrained else None
        if self.base:
            parts = amused.load(self.base, dropout=model.dropout)
            check_architecture(model.uvit, parts.transformer.config, "model.uvit")
            check_architecture(model.clip, parts.text_encoder.config, "model.clip")
            parts.text_encoder.requires_grad_(model.train_text_encoder)
        else:
            parts = new_parts(model)
        sampling = {
            key: value for key in ("guidance", "confidence_noise") if (value := getattr(model, key)) is not None
        }
        parts = parts._replace(metadata=replace(parts.metadata, **sampling))
        is_adapter = self.base is not None and not (self.base / "vqvae").is_dir()
        adapt(parts.transformer, config.lora, LORA_TARGETS, model.pretrained, is_adapter)
        adapt(parts.text_encoder, config.text_lora, TEXT_LORA_TARGETS, model.pretrained, is_adapter, "text_lora")

        sizes, downscale = parts.transformer.config, parts.vqvae.config.downscale
        resolution = config.data.resolution or sizes.sample_size * downscale
        if resolution % (multiple := downscale * (1 + sizes.downsample)):
            raise InputError(f"data.resolution is {resolution}, but this model needs a multiple of {multiple}")
        parts.transformer.config = replace(sizes, sample_size=resolution // downscale)  # the size that it will sample
        parts.vqvae.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.parts, self.model = parts, Trained(parts.transformer, parts.text_encoder)
        kinds = uvit.Layer, uvit.ConvNext, uvit.ReadText, clip.Layer
        self.blocks = [module for module in self.model.modules() if isinstance(module, kinds)]
        encode = amused.PromptEncoder(parts.prompts, parts.text_encoder.config.max_position_embeddings)
        self.examples = Examples(Images(config.data, resolution), encode, resolution // downscale, config.loss)
        self.state: dict[str, Tensor] = {}
        self.inputs = {"pictures": self.examples.images.fingerprint(), "VQ weights": digest(parts.vqvae.state_dict())}

    def first_examples(self) -> tuple[Tensor, list[str]]:
        images, rng = self.examples.images, np.random.default_rng(0)
        pixels, prompts, _ = zip(*(images.load(index, rng) for index in range(min(SHOWN, len(images)))), strict=True)
        return torch.stack(pixels), list(prompts)

    def preview(self, picture: Path) -> None:
        write_sheet(picture, *self.first_examples())

    def before_step(self, step: int, steps: int) -> None:
        pass

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):
            chunks = batch.pixels.split(self.config.model.vq_batch_size or len(batch.pixels))
            codes = torch.cat([self.parts.vqvae.encode(chunk).codes for chunk in chunks])
        mask_id = self.parts.transformer.config.vocab_size - 1
        logits = model(codes.masked_fill(batch.hidden, mask_id), batch.ids, batch.micro)
        return {"loss": F.cross_entropy(logits.flatten(0, 2).float(), codes.where(batch.hidden, -100).flatten())}

    def with_weights(self, model: Trained) -> amused.Parts:
        return self.parts._replace(transformer=model.transformer, text_encoder=model.text_encoder)

    def validate(self, model: Trained, picture: Path) -> dict[str, float]:
        """Draws the validation prompts. On the generated shapes it also counts the samples that show their prompt."""
        pipeline, prompts = ImageModel(self.with_weights(model)), list(self.config.data.validation_prompts)
        prompts = prompts or (shapes.PROMPTS if self.examples.images.generated else self.first_examples()[1])
        write_sheet(picture.with_suffix(".png"), pipeline.generate(prompts), prompts)
        if not self.examples.images.generated:
            return {}
        asked = shapes.PROMPTS * (JUDGED // len(shapes.PROMPTS))
        samples = pipeline.generate([self.config.data.prompt_prefix + prompt for prompt in asked], seed=1)
        seen = map(shapes.judge, to_bytes(samples))
        return {"accuracy": sum(found == prompt for found, prompt in zip(seen, asked, strict=True)) / len(asked)}

    def export(self, model: Trained, folder: Path) -> None:
        # An adapter is written only if the adapters are all that trained.
        if self.base and self.config.lora.rank and not self.config.model.train_text_encoder:
            base = base_name(self.config.model.pretrained or "", self.base)
            amused.save_adapter(folder / "adapter", self.with_weights(model), base)
        merge_lora(model)
        amused.save(folder / "model", self.with_weights(model))
