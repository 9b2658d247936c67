"""Score aMUSEd on images: the cross-entropy of their masked codes, at several fixed masking rates.

A low rate asks the model to fill in detail, and a rate of 100% to compose the image from its prompt alone. The training
loss mixes all rates, so it hides which of the two is improving.

Shapes: B images, h×w codes, N = h·w, V the codebook's size.
"""

import statistics

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..messages import progress
from ..models.vq import without_tf32
from . import amused
from .data import Images
from .model import AESTHETIC_SCORE

MASKING_PERCENTS = (25, 50, 75, 100)
BATCH_SIZE = 4


@torch.no_grad()
def masked_losses(parts: amused.Parts, images: Images, seed: int = 0, prompted: bool = True) -> dict[str, float]:
    """Return `loss_masked_PERCENT` for each masking rate, in nats per masked code, and their mean as `loss`.

    The crops and masks depend only on `seed`, so the scores of two models can be compared. Unless `prompted`, every
    prompt is left empty.
    """
    device = parts.vqvae.quantize.embedding.weight.device
    losses: dict[int, list[float]] = {percent: [] for percent in MASKING_PERCENTS}  # one per image

    for start in progress(range(0, len(images), BATCH_SIZE), "scoring", "batch"):
        indices = range(start, min(start + BATCH_SIZE, len(images)))
        rngs = [np.random.default_rng([seed, index]) for index in indices]
        pixels, prompts, micro = load_batch(images, indices, rngs)
        if not prompted:
            prompts = [""] * len(prompts)
        with without_tf32():
            codes = parts.vqvae.encode(pixels.to(device)).codes  # [B, h, w]
        text, pooled = parts.text_encoder(parts.prompts(prompts).to(device))
        condition = parts.transformer.condition(text, pooled, micro.to(device), reuse=True)

        # Each image masks its codes in one random order, so a higher rate's mask contains a lower one's.
        N = codes[0].numel()
        order = torch.from_numpy(np.stack([rng.permutation(N) for rng in rngs])).to(device).view_as(codes)
        for percent in MASKING_PERCENTS:
            count = max(1, N * percent // 100)
            masked = order < count  # [B, h, w]
            inputs = codes.masked_fill(masked, parts.transformer.config.mask_id)
            logits = parts.transformer(inputs, condition)  # [B, h, w, V]
            code_losses = F.cross_entropy(logits[masked].float(), codes[masked], reduction="none")  # [B·count]
            losses[percent] += code_losses.view(-1, count).mean(dim=1).tolist()

    means = {f"loss_masked_{percent}": statistics.fmean(values) for percent, values in losses.items()}
    return {"loss": statistics.fmean(means.values())} | means


def load_batch(images: Images, indices: range, rngs: list[np.random.Generator]) -> tuple[Tensor, list[str], Tensor]:
    """Return the crops [B, 3, H, W], their prompts, and their micro-conditioning [B, 5]."""
    crops = []
    prompts = []
    micro_conditions = []
    for index, rng in zip(indices, rngs, strict=True):
        crop, prompt, size_and_corner = images.load(index, rng)
        crops.append(crop)
        prompts.append(prompt)
        micro_conditions.append([*size_and_corner, AESTHETIC_SCORE])
    return torch.stack(crops), prompts, torch.tensor(micro_conditions)
