"""Keep codebooks in use, and measure how far they are.

A code that is never nearest gets no gradient, and a codebook left alone shrinks to a handful. So the codes start on
real latents, and those that go unused are moved onto latents again.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn

from .. import ranks
from ..models.vq import VectorQuantizer
from .parallel import editing

REVIVAL_SHARE = 0.8  # of the run: a code moved later would have no time to settle
REVIVAL_EXAMPLES, EXAMPLES_A_PASS = 16, 4


def revival_is_due(step: int, steps: int, every: int, new: bool) -> bool:
    """Before the first step of a `new` model no code has been used yet, so all of them move."""
    return new if step == 1 else bool(every) and (step - 1) % every == 0 and step <= REVIVAL_SHARE * steps


class Codebooks:
    def __init__(self, quantizers: dict[str, VectorQuantizer], device: torch.device) -> None:
        self.quantizers = quantizers
        self.uses = {  # above 0 for each code that any rank has chosen since the last revival
            name: torch.zeros(q.embedding.num_embeddings, dtype=torch.int64, device=device)
            for name, q in quantizers.items()
        }

    def count(self, name: str, codes: Tensor) -> None:
        self.uses[name] += ranks.all_reduce(torch.zeros_like(self.uses[name]).index_fill_(0, codes.flatten(), 1))

    @torch.no_grad()
    def revive(
        self, model: nn.Module, examples: Tensor, latents_of: Callable[[Tensor], list[Tensor]], rng: np.random.Generator
    ) -> None:
        """`examples` are the same on every rank, and not a step's own, so no sharing of a batch changes them."""
        model.eval()
        latents = zip(*map(latents_of, examples.split(EXAMPLES_A_PASS)), strict=True)
        model.train()
        generator = torch.Generator().manual_seed(int(rng.integers(1 << 32)))
        for (name, quantizer), pieces in zip(self.quantizers.items(), latents, strict=True):
            with editing(quantizer.embedding):
                quantizer.revive(self.uses[name] == 0, torch.cat(pieces), generator)
            self.uses[name].zero_()


def usage(counts: Tensor, prefix: str = "") -> dict[str, float]:
    """From how often each code was chosen."""
    perplexity = torch.special.entr(counts / counts.sum()).sum().exp()
    return {f"{prefix}code_usage": (counts > 0).float().mean().item(), f"{prefix}code_perplexity": perplexity.item()}
