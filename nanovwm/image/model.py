"""`ImageModel`: aMUSEd, from a prompt to pictures; or from a prompt and a picture, whole or in part, to others.

Shapes: B pictures, H×W pixels, h×w codes.
"""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..arguments import as_tensor, checked_count, checked_pixels, seeded_rngs
from ..devices import checked_device, fastest_dtype
from ..messages import InputError, note, progress
from ..models import maskgit
from . import amused

AESTHETIC_SCORE = 6.0
MAX_PICTURES, MAX_GRID, MAX_STEPS = 256, 128, 1024
CODES_A_BATCH = 4096


class ImageModel:
    def __init__(self, parts: amused.Parts) -> None:
        self._parts, downscale = parts, parts.vqvae.config.downscale
        self._encode = amused.PromptEncoder(parts.prompts, parts.text_encoder.config.max_position_embeddings)
        self.resolution = parts.transformer.config.sample_size * downscale
        self._multiple = downscale * (1 + parts.transformer.config.downsample)

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        device: str | torch.device = "cpu",
        *,
        dtype: torch.dtype | None = None,
        adapter: str | Path | None = None,
    ) -> Self:
        """Load a model folder, a run folder, an adapter folder or a Hub id. The VQ model stays in float32.

        `adapter` is a LoRA file that diffusers saved, or its folder or Hub id.
        """
        device, file = checked_device(device), None
        if adapter is not None and not (file := Path(adapter).expanduser()).is_file():
            file = amused.find(adapter) / amused.ADAPTER
        parts = amused.load(amused.find(source), file)
        for module in (parts.transformer, parts.text_encoder):
            module.to(device, dtype or fastest_dtype(device))
        parts.vqvae.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return cls(parts)

    @torch.no_grad()
    def generate(
        self,
        prompt: str | Sequence[str],
        *,
        negative_prompt: str = "",
        guidance: float | None = None,
        steps: int = 12,
        image: Any = None,
        mask: Any = None,
        strength: float | None = None,
        size: tuple[int, int] | None = None,
        temperature: float = 1.0,
        top_k: int | None = None,
        confidence_noise: float | None = None,
        seed: int | Sequence[int] = 0,
    ) -> Tensor:
        """A picture [B, 3, H, W] in 0..1 for each prompt. `size` is (H, W). What is None is as the model records.

        With `image` [3, H, W], only the last `strength` of the steps run, from its codes with some hidden.
        With `mask` [H, W] as well, the codes hidden are those that touch its ones.
        """
        prompts = [prompt] if isinstance(prompt, str) else list(prompt)
        if not all(isinstance(text, str) for text in (*prompts, negative_prompt)):
            raise InputError("prompt must be a text or a list of them, and negative_prompt a text")
        B = checked_count(len(prompts), "the number of pictures", MAX_PICTURES)
        steps, top_k = checked_count(steps, "steps", MAX_STEPS), checked_count(top_k or 0, "top_k", 1 << 30, least=0)
        recorded = self._parts.metadata
        guidance = recorded.guidance if guidance is None else guidance
        confidence_noise = recorded.confidence_noise if confidence_noise is None else confidence_noise
        amounts = {"guidance": guidance, "temperature": temperature, "confidence_noise": confidence_noise}
        for name, value in amounts.items():
            if not 0 <= value < math.inf:
                raise InputError(f"{name} must be 0 or more, not {value}")
        if image is None and (mask is not None or strength is not None):
            raise InputError("mask and strength need an image to start from")
        strength = (0.5 if image is not None and mask is None else 1.0) if strength is None else strength
        if not 0 < strength <= 1 or (first := steps - int(steps * strength)) == steps:
            raise InputError(
                f"strength must be at most 1, and leave one of the {steps} steps to run. It is {strength}."
            )
        image = None if image is None else checked_pixels(image, "image", (3, *(size or ("H", "W"))))
        h, w = self._grid(size or ((self.resolution,) * 2 if image is None else image.shape[1:]))
        if max(len(self._encode.tokenizer.encode(t)) for t in {*prompts, negative_prompt}) > self._encode.length - 2:
            note(f"a prompt is cut to the {self._encode.length - 2} tokens that this model reads")

        parts, device = self._parts, self._parts.vqvae.quantize.embedding.weight.device
        mask_id, schedule = parts.transformer.config.vocab_size - 1, getattr(maskgit, parts.schedule)
        draws = [stream.random((steps + 1, 2, h * w), np.float32) for stream in seeded_rngs(seed, B)]
        uniform = torch.from_numpy(np.stack(draws, 2)).to(device)  # one more than the steps, to hide an image's codes
        tokens = torch.full((B, h * w), mask_id, device=device)
        if image is not None:
            if mask is None:
                hidden = uniform[-1, 0] < schedule(torch.tensor(first / steps))
            else:  # as diffusers inpaints: linearly, from the share that is hidden
                hidden = self._touched(mask, image).to(device)
                schedule = partial(maskgit.linear, start=hidden.float().mean().item())
            tokens = tokens.where(hidden, parts.vqvae.encode(image[None].to(device)).codes.flatten(1))

        pictures, batch = [], max(1, CODES_A_BATCH // (h * w))
        for rows in (slice(row, row + batch) for row in range(0, B, batch)):
            logits = self._logits(prompts[rows], negative_prompt, guidance, h, w)
            options = temperature, top_k, confidence_noise, schedule, first
            passes = maskgit.decode(logits, tokens[rows], mask_id, uniform[:-1, :, rows], *options)
            *_, codes = progress(passes, "generating", "step", total=steps - first)
            pictures += [parts.vqvae.decode(parts.vqvae.quantize.embedding(x.view(1, h, w))) for x in codes]
        return torch.cat(pictures).clamp(0, 1).contiguous()

    def _grid(self, size: Sequence[int]) -> tuple[int, int]:
        downscale = self._parts.vqvae.config.downscale
        H, W = (checked_count(side, "each side of the picture", MAX_GRID * downscale) for side in size)
        if H % self._multiple or W % self._multiple:
            raise InputError(f"the picture is {W}×{H}, but this model needs multiples of {self._multiple}")
        return H // downscale, W // downscale

    def _touched(self, mask: Any, image: Tensor) -> Tensor:
        if (mask := as_tensor(mask, "mask")).shape != image.shape[1:] or not (mask >= 0.5).any():
            raise InputError(f"mask must have the image's shape, {list(image.shape[1:])}, and ones where to repaint")
        return F.max_pool2d(mask[None].float(), self._parts.vqvae.config.downscale).flatten(1) >= 0.5

    def _logits(self, prompts: list[str], negative: str, guidance: float, h: int, w: int) -> maskgit.Logits:
        transformer, text_encoder, vqvae = self._parts[:3]
        device, scale = vqvae.quantize.embedding.weight.device, vqvae.config.downscale
        texts = [negative] * len(prompts) * (guidance > 1) + prompts
        micro = torch.tensor([w * scale, h * scale, 0, 0, AESTHETIC_SCORE], device=device).expand(len(texts), -1)
        text, pooled = text_encoder(self._encode(texts).to(device))
        condition = transformer.condition(text, pooled, micro, reuse=True)

        def logits(tokens: Tensor) -> Tensor:
            return transformer(tokens.view(-1, h, w), condition).flatten(1, 2)

        return maskgit.guided(logits, guidance) if guidance > 1 else logits
