"""`ImageModel`: aMUSEd's sampling pipeline, for text to image, image to image and inpainting.

1. CLIP encodes the prompt.
2. The grid of codes starts fully masked, or as an input image's codes with some of them masked.
3. MaskGIT decoding fills in the masked codes over a few steps, with classifier-free guidance.
4. The VQ model decodes the codes to pixels.

Shapes: B images, H×W pixels, h×w codes, N = h·w.
"""

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..arguments import as_tensor, checked_count, checked_number, checked_pixels, seeded_rngs
from ..devices import checked_device, checked_dtype
from ..formats import upload
from ..formats.schema import refuse_unknown
from ..messages import InputError, note, progress
from ..models import maskgit
from ..models.vq import without_tf32
from . import amused

AESTHETIC_SCORE = 6.0  # the last of the micro-conditions, in sampling and in training
MAX_IMAGES = 256
MAX_GRID = 128  # codes along each side of an image
MAX_STEPS = 1024
CODES_PER_BATCH = 4096  # more images than this holds are generated in several batches, to bound memory

Schedule = Callable[[Tensor], Tensor]  # from the fraction of steps done to the fraction of codes still masked


class ImageModel:
    def __init__(self, parts: amused.Parts, reload: Callable[[], amused.Parts] | None = None) -> None:
        self._parts = parts
        self._reload = reload  # reads the files again, if the dtype has rounded their weights
        self.resolution = parts.transformer.config.sample_size * parts.vqvae.config.downscale

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        device: str | torch.device = "cpu",
        *,
        dtype: str | torch.dtype | None = None,
        adapter: str | Path | None = None,
        variant: str | None = None,
    ) -> Self:
        """Load a model folder, a run folder, an adapter folder or a Hub id. The VQ model stays in float32.

        `adapter` is a LoRA file that diffusers saved, or its folder or Hub id. `variant`, such as "fp16", chooses
        which of the model's weight files to load, and has no effect on `dtype`.
        """
        device = checked_device(device)
        dtype = checked_dtype(dtype, device)
        load = loader_of(source, adapter, variant)
        return cls(for_inference(load(), device, dtype), load if dtype.itemsize < 4 else None)

    def push_to_hub(self, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
        """Upload the model and a model card to the Hugging Face Hub, and return the commit's URL."""
        facts: dict[str, object] = {
            "Transformer parameters": upload.count_parameters(self._parts.transformer),
            "Text encoder parameters": upload.count_parameters(self._parts.text_encoder),
            "VQ model parameters": upload.count_parameters(self._parts.vqvae),
            "Resolution": self.resolution,
        }
        summary = "A text-to-image model with aMUSEd's architecture, in the layout of diffusers' `AmusedPipeline`."
        card = upload.Card(summary, "ImageModel", "text-to-image", facts, "images = model.generate(prompt)")

        def weights_of(parts: amused.Parts) -> list[Tensor]:
            return [*parts.transformer.parameters(), *parts.text_encoder.parameters(), *parts.vqvae.parameters()]

        def save(folder: Path) -> None:
            dtype = next(self._parts.transformer.parameters()).dtype
            amused.save(folder, upload.unrounded(self._parts, self._reload, weights_of, dtype))

        return upload.push(repo_id, save, card, private, token)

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
        **unknown: Any,
    ) -> Tensor:
        """Return an image for each prompt: [B, 3, H, W] in 0..1. `size` is (H, W).

        `guidance`, `confidence_noise` and `size` default to what the model records.

        Image to image: give `image` [3, H, W]. Sampling starts from its codes, with some masked at random, and runs
        only the last `strength` of the steps.

        Inpainting: give `mask` [H, W] as well. The masked codes are then those that touch the mask's ones.
        """
        # Check the arguments, and fill in the defaults.
        known = inspect.signature(self.generate).parameters.keys() - {"unknown"}
        refuse_unknown(unknown, sorted(known), "argument")  # such as diffusers' `guidance_scale`
        prompts = checked_prompts(prompt, negative_prompt)
        steps = checked_count(steps, "steps", MAX_STEPS)
        if top_k is not None:
            top_k = checked_count(top_k, "top_k", 1 << 30, least=0)
        if guidance is None:
            guidance = self._parts.metadata.guidance
        if confidence_noise is None:
            confidence_noise = self._parts.metadata.confidence_noise
        guidance = checked_number(guidance, "guidance")
        temperature = checked_number(temperature, "temperature")
        confidence_noise = checked_number(confidence_noise, "confidence_noise")
        if size is not None:
            size = checked_size(size)
        first_step = checked_first_step(steps, strength, image, mask)
        if image is not None:
            sides = size or ("H", "W")  # a letter allows any size
            image = checked_pixels(image, "image", (3, *sides))
        h, w = self._checked_grid(size, image)
        self._warn_if_truncated([*prompts, negative_prompt])
        rngs = seeded_rngs(seed, len(prompts))
        if mask is not None:
            mask = checked_mask(mask, image)

        images = []
        batch_size = max(1, CODES_PER_BATCH // (h * w))
        for start in range(0, len(prompts), batch_size):
            rows = slice(start, start + batch_size)
            # Each image has its own RNG, so it doesn't depend on the rest of the batch. A step takes two numbers per
            # code: one to sample it, and one for its confidence noise. The extra step's numbers mask the input image.
            noise_per_image = [rng.random((steps + 1, 2, h * w), np.float32) for rng in rngs[rows]]
            uniform = torch.from_numpy(np.stack(noise_per_image, axis=2)).to(self._device)  # [steps + 1, 2, B, N]
            step_noise = uniform[:-1]  # [steps, 2, B, N]
            masking_noise = uniform[-1, 0]  # [B, N]
            tokens, schedule = self._starting_tokens(image, mask, masking_noise, first_step / steps)

            decoding = maskgit.decode(
                self._logits_function(prompts[rows], negative_prompt, guidance, h, w),
                tokens,
                self._parts.transformer.config.mask_id,
                step_noise,
                temperature=temperature,
                top_k=top_k,
                noise=confidence_noise,
                schedule=schedule,
                first_pass=first_step,
            )
            tokens_per_step = list(progress(decoding, "generating", "step", total=steps - first_step))
            for codes in tokens_per_step[-1]:  # one image at a time, as the decoder's activations are large
                latents = self._parts.vqvae.quantize.embedding(codes.view(1, h, w))
                images.append(self._parts.vqvae.decode(latents))  # [1, 3, H, W]
        return torch.cat(images).clamp(0, 1).contiguous()

    @property
    def _device(self) -> torch.device:
        return self._parts.vqvae.quantize.embedding.weight.device

    def _starting_tokens(
        self, image: Tensor | None, mask: Tensor | None, uniform: Tensor, fraction_skipped: float
    ) -> tuple[Tensor, Schedule]:
        """Return the tokens [B, N] that decoding starts from, and the masking schedule that it follows."""
        vqvae = self._parts.vqvae
        schedule = getattr(maskgit, self._parts.schedule)  # cosine or linear
        all_masked = torch.full(uniform.shape, self._parts.transformer.config.mask_id, device=self._device)
        if image is None:
            return all_masked, schedule

        if mask is None:
            # Mask as many codes as the schedule would have left after the skipped steps.
            masked = uniform < schedule(torch.tensor(fraction_skipped))  # [B, N]
        else:
            coverage = F.max_pool2d(mask[None].float(), vqvae.config.downscale)  # [1, h, w]
            masked = (coverage.flatten(1) >= 0.5).to(self._device)  # [1, N]
            # As diffusers does, inpaint on a linear schedule that starts from the masked fraction.
            schedule = partial(maskgit.linear, start=masked.float().mean().item())
        with without_tf32():
            image_codes = vqvae.encode(image[None].to(self._device)).codes.flatten(1)  # [1, N]
        return torch.where(masked, all_masked, image_codes), schedule

    def _logits_function(self, prompts: list[str], negative: str, guidance: float, h: int, w: int) -> maskgit.Logits:
        """Encode the prompts once, and return the function from tokens [B, N] to logits that each step calls."""
        transformer = self._parts.transformer
        is_guided = guidance > 1
        texts = prompts
        if is_guided:  # classifier-free guidance runs each image twice: on the negative prompt, then on its own
            texts = [negative] * len(prompts) + prompts

        downscale = self._parts.vqvae.config.downscale
        micro = torch.tensor([w * downscale, h * downscale, 0, 0, AESTHETIC_SCORE], device=self._device)  # uncropped
        text, pooled = self._parts.text_encoder(self._parts.prompts(texts).to(self._device))
        condition = transformer.condition(text, pooled, micro.expand(len(texts), -1), reuse=True)

        def logits(tokens: Tensor) -> Tensor:
            return transformer(tokens.view(-1, h, w), condition).flatten(1, 2)

        if is_guided:
            return maskgit.guided(logits, guidance)
        return logits

    def _checked_grid(self, size: Sequence[int] | None, image: Tensor | None) -> tuple[int, int]:
        """Return (h, w) in codes: that of `size` if it is given, or else the image's, or else the trained size."""
        if size:
            H, W = size
        elif image is not None:
            H, W = image.shape[1:]
        else:
            H = W = self.resolution
        downscale = self._parts.vqvae.config.downscale
        name = "size" if size else "image"
        H = checked_count(H, f"{name}: each side of the picture", MAX_GRID * downscale)
        W = checked_count(W, f"{name}: each side of the picture", MAX_GRID * downscale)
        multiple = amused.size_multiple(self._parts)
        if H % multiple != 0 or W % multiple != 0:
            raise InputError(f"{name}: the picture is {W}×{H}, but this model needs multiples of {multiple}")
        return H // downscale, W // downscale

    def _warn_if_truncated(self, texts: list[str]) -> None:
        limit = self._parts.prompts.length - 2  # the start and end tokens take two positions
        longest = max(len(self._parts.prompts.tokenizer.encode(text)) for text in set(texts))
        if longest > limit:
            note(f"a prompt is cut to the {limit} tokens that this model reads")


def loader_of(source: str | Path, adapter: str | Path | None, variant: str | None) -> Callable[[], amused.Parts]:
    """Find the model's files, and return a function that loads them. The arguments are those of `from_pretrained`."""
    adapter_file = None
    if adapter is not None:
        if not isinstance(adapter, str | Path):
            raise InputError(f"adapter must be a path or a Hub id, not {adapter!r:.60}")
        adapter_file = Path(adapter).expanduser()
        if not adapter_file.is_file():
            adapter_file = amused.find(adapter) / amused.ADAPTER
        adapter_file = adapter_file.absolute()
    return partial(amused.load, amused.find(source, variant).absolute(), adapter_file, variant=variant)


def for_inference(parts: amused.Parts, device: torch.device, dtype: torch.dtype) -> amused.Parts:
    """Move `parts` to `device`, and return them."""
    parts.transformer.to(device, dtype)
    parts.text_encoder.to(device, dtype)
    parts.vqvae.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return parts


def checked_prompts(prompt: Any, negative_prompt: Any) -> list[str]:
    prompts = [prompt]
    if isinstance(prompt, Iterable) and not isinstance(prompt, str):
        prompts = list(itertools.islice(prompt, MAX_IMAGES + 1))
    if not all(isinstance(text, str) for text in (*prompts, negative_prompt)):
        raise InputError("prompt must be a text or a list of them, and negative_prompt a text")
    if not 1 <= len(prompts) <= MAX_IMAGES:
        raise InputError(f"the number of pictures, one for each prompt, must be from 1 to {MAX_IMAGES}")
    return prompts


def checked_size(size: Any) -> tuple[int, int]:
    try:
        H, W = size
    except (TypeError, ValueError) as error:
        raise InputError(f"size must be (height, width) in pixels, not {size!r:.60}") from error
    return checked_count(H, "the height in size", 1 << 20), checked_count(W, "the width in size", 1 << 20)


def checked_first_step(steps: int, strength: float | None, image: Any, mask: Any) -> int:
    """Return the step that sampling starts at, so that the last `strength` of the steps run."""
    if image is None and (mask is not None or strength is not None):
        raise InputError("mask and strength need an image to start from")
    if strength is None:
        is_image_to_image = image is not None and mask is None
        strength = 0.5 if is_image_to_image else 1.0
    strength = checked_number(strength, "strength")
    if not 0 < strength <= 1 or int(steps * strength) == 0:
        raise InputError(f"strength must be at most 1, and leave one of the {steps} steps to run. It is {strength}.")
    return steps - int(steps * strength)


def checked_mask(mask: Any, image: Tensor) -> Tensor:
    mask = as_tensor(mask, "mask")
    if mask.shape != image.shape[1:] or not (mask >= 0.5).any():
        raise InputError(f"mask must have the image's shape, {list(image.shape[1:])}, and ones where to repaint")
    return mask
