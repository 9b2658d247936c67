"""MaskGIT (Chang et al., 2022): learn to fill in hidden tokens, then generate by filling in all, a few more a pass.

Imports only torch, so it can be copied alone. It knows no model: decoding takes any function from tokens to logits.
The randomness is an argument, so a row's draws depend on no other row.

Shapes: B rows, N tokens, V codes.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

Logits = Callable[[Tensor], Tensor]  # tokens [B, N] to logits [B, N, V]


def cosine(progress: Tensor) -> Tensor:
    """The share of tokens still hidden, when `progress` of the passes are done."""
    return (progress * math.pi / 2).cos()


def linear(progress: Tensor, start: float = 1.0) -> Tensor:
    return start * (1 - progress)


def cosine_mask(codes: Tensor, min_rate: float, generator: torch.Generator) -> Tensor:
    """Choose the positions to hide in `codes` [B, N]: at least one a row, so that every row has a loss."""
    noise = torch.rand(len(codes), 1 + codes.shape[1], generator=generator, device=generator.device)
    rates = cosine(noise[:, :1]).clamp(min=min_rate)
    return (noise[:, 1:].argsort(1) < (rates * codes.shape[1]).round().clamp(min=1)).to(codes.device)


def guided(logits_of_both: Logits, scale: float) -> Logits:
    """Classifier-free guidance. `logits_of_both` takes the rows twice: without the condition, then with it."""

    def logits(tokens: Tensor) -> Tensor:
        without, given = logits_of_both(tokens.repeat(2, 1)).float().chunk(2)
        return without + scale * (given - without)

    return logits


def draw(logits: Tensor, uniform: Tensor, temperature: float, top_k: int | None) -> tuple[Tensor, Tensor]:
    """Codes [B, N], by inverting their distribution at `uniform` [B, N] in [0, 1); and their log-probabilities."""
    logits = logits.float()
    if temperature == 0:
        codes = logits.argmax(-1, keepdim=True)
    else:
        kept, indices = logits.topk(top_k) if top_k and top_k < logits.shape[-1] else (logits, None)
        cumulative = ((kept - kept.amax(-1, keepdim=True)) / temperature).exp().cumsum(-1)
        codes = (cumulative[..., :-1] <= uniform[..., None] * cumulative[..., -1:]).sum(-1, keepdim=True)
        codes = codes if indices is None else indices.gather(-1, codes)
    return codes[..., 0], logits.gather(-1, codes)[..., 0] - logits.logsumexp(-1)


def decode(
    logits_of: Logits,
    tokens: Tensor,
    mask_id: int,
    uniform: Tensor,
    temperature: float = 1.0,
    top_k: int | None = None,
    noise: float = 2.0,
    schedule: Callable[[Tensor], Tensor] = cosine,
    first_pass: int = 0,
) -> Iterator[Tensor]:
    """Fill in the `mask_id`s of `tokens` [B, N], and yield them after each pass. After the last, none is left.

    `uniform` [passes, 2, B, N] is the randomness. A pass draws every hidden token, and hides the least confident again.
    `noise` blurs that ranking, and falls to 0: without it the likeliest tokens always go first, and variety collapses.
    """
    passes, N = len(uniform), tokens.shape[1]
    for number in range(first_pass, passes):
        hidden = tokens == mask_id
        codes, confidence = draw(logits_of(tokens), uniform[number, 0], temperature, top_k)
        tokens = codes.where(hidden, tokens)
        if number < passes - 1:
            gumbel = -(-uniform[number, 1].clamp(min=1e-20).log()).log()
            confidence = (confidence + noise * (1 - number / (passes - 1)) * gumbel).where(hidden, math.inf)
            due = int(N * schedule(torch.tensor(number + 1) / passes))  # in float32, to round as diffusers does
            count = (hidden.sum(1, keepdim=True) - 1).clamp(max=due).clamp(min=1)
            tokens = tokens.masked_fill(hidden & (confidence.argsort(dim=1, stable=True).argsort(1) < count), mask_id)
        yield tokens
