"""Prevent codebook collapse in a VQ tokenizer by restarting dead codes, and measure codebook usage and perplexity.

A code that is never the nearest one gets no gradient, so a codebook that is left alone shrinks to a handful of codes.
To prevent that, a new model's codes start on real latents, and codes that go unused are moved onto latents again.
Names here call such a restart a revival, as the config key `loss.revive_every` does.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from .. import ranks
from ..models.vq import VectorQuantizer
from .parallel import editing

REVIVAL_SHARE = 0.8  # restarts end after this fraction of the run: a code moved later would have no time to settle
REVIVAL_EXAMPLES = 16  # the examples whose latents a restart chooses from
EXAMPLES_PER_PASS = 4  # how many of them are encoded at once, which bounds the memory


def revival_is_due(step: int, steps: int, every: int, new: bool) -> bool:
    """Return whether to restart dead codes before step `step` of `steps`. An `every` of 0 turns periodic ones off.

    Before the first step no code has been used, so all of them would move. That initialises a `new` model's codebook,
    and would destroy a pretrained one.
    """
    if step == 1:
        return new
    if not every:
        return False
    return (step - 1) % every == 0 and step <= REVIVAL_SHARE * steps


class Codebooks:
    """Tracks which codes of each named quantizer are in use, and restarts the others. All ranks call each method."""

    def __init__(self, quantizers: dict[str, VectorQuantizer], device: torch.device) -> None:
        self.quantizers = quantizers
        # For each quantizer, [codebook size]: above 0 for each code that any rank has chosen since the last restart.
        self.uses: dict[str, Tensor] = {}
        for name, quantizer in quantizers.items():
            self.uses[name] = torch.zeros(quantizer.embedding.num_embeddings, dtype=torch.int64, device=device)

    def count(self, name: str, codes: Tensor) -> None:
        """Mark `codes`, of any shape, as used in the codebook `name`."""
        chosen = torch.zeros_like(self.uses[name])
        chosen.index_fill_(0, codes.flatten(), 1)
        self.uses[name] += ranks.all_reduce(chosen)

    @torch.no_grad()
    def revive(
        self, model: nn.Module, examples: Tensor, latents_of: Callable[[Tensor], list[Tensor]], rng: np.random.Generator
    ) -> None:
        """Move the unused codes onto latents of `examples`. `latents_of` returns one tensor of latents per quantizer.

        `examples` must be the same on every rank. They are not a step's own batch, so that the result doesn't depend
        on how batches are split.
        """
        model.eval()
        latents_by_pass = [latents_of(some) for some in examples.split(EXAMPLES_PER_PASS)]
        model.train()
        latents_by_quantizer = zip(*latents_by_pass, strict=True)

        generator = torch.Generator().manual_seed(int(rng.integers(1 << 32)))
        for (name, quantizer), latents in zip(self.quantizers.items(), latents_by_quantizer, strict=True):
            dead = self.uses[name] == 0
            with editing(quantizer.embedding):
                quantizer.revive(dead, torch.cat(latents), generator)
            self.uses[name].zero_()


def usage(counts: Tensor, prefix: str = "") -> dict[str, float]:
    """Return the fraction of codes in use and the codebook's perplexity, given how often each code was chosen."""
    used_fraction = (counts > 0).float().mean()
    probs = counts / counts.sum()
    entropy = torch.special.entr(probs).sum()
    return {f"{prefix}code_usage": used_fraction.item(), f"{prefix}code_perplexity": entropy.exp().item()}
