"""MaskGIT (Chang et al., 2022): masking for training, and parallel decoding with classifier-free guidance.

A model is trained to predict tokens that were replaced by a mask token. To generate, start with every token masked.
Each pass samples all the masked tokens at once, keeps the most confident, and masks the rest again. A schedule says
how many stay masked, and falls to none.

Design choices:
- The file imports only torch, so it can be copied alone. It knows no model: decoding takes any function from tokens to
  logits.
- Decoding takes its random numbers as an argument, so a row's result does not depend on the rest of the batch.

Shapes: B rows (the sequences of a batch), N tokens per row, V the codes that a token can be.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

Logits = Callable[[Tensor], Tensor]  # a model: from tokens [B, N], some of them masked, to logits [B, N, V]


def cosine(progress: Tensor) -> Tensor:
    """The cosine schedule: the fraction of tokens still masked when the fraction `progress` of the passes is done."""
    return (progress * math.pi / 2).cos()


def linear(progress: Tensor, start: float = 1.0) -> Tensor:
    """The linear schedule: the fraction of tokens still masked falls evenly from `start` to 0."""
    return start * (1 - progress)


def cosine_mask(codes: Tensor, min_rate: float, generator: torch.Generator) -> Tensor:
    """Return the positions of `codes` [B, N] to mask in training, as bool [B, N].

    Each row takes its masking rate from a random point of the cosine schedule, but no less than `min_rate`. At least
    one position is masked, so that every row has a loss.
    """
    B, N = codes.shape[:2]
    uniform = torch.rand(B, 1 + N, generator=generator, device=generator.device)
    rates = cosine(uniform[:, :1]).clamp(min=min_rate)  # [B, 1]
    counts = (rates * N).round().clamp(min=1)
    permutation = uniform[:, 1:].argsort(dim=1)  # [B, N]: 0..N-1 in a random order
    masked = permutation < counts
    return masked.to(codes.device)


def guided(logits_of_both: Logits, scale: float) -> Logits:
    """Return a model with classifier-free guidance (CFG) of strength `scale`, where 1 is no guidance.

    `logits_of_both` receives the batch twice over, [2·B, N]. It must treat the first half as unconditional, and the
    second half as conditional.
    """

    def guided_logits(tokens: Tensor) -> Tensor:
        both = logits_of_both(tokens.repeat(2, 1)).float()  # [2·B, N, V]
        unconditional, conditional = both.chunk(2)
        return unconditional + scale * (conditional - unconditional)

    return guided_logits


def sample(logits: Tensor, uniform: Tensor, temperature: float, top_k: int | None) -> tuple[Tensor, Tensor]:
    """Sample codes [B, N] from `logits` [B, N, V], and return them with their log-probabilities [B, N].

    `uniform` [B, N] holds random numbers in [0, 1). A temperature of 0 is greedy decoding. The log-probabilities are
    the model's own, before temperature and top-k.
    """
    logits = logits.float()
    if temperature == 0:
        codes = logits.argmax(dim=-1, keepdim=True)
    elif top_k and top_k < logits.shape[-1]:
        top_logits, indices = logits.topk(top_k)
        choice = inverse_cdf(top_logits, uniform, temperature)
        codes = indices.gather(-1, choice)
    else:
        codes = inverse_cdf(logits, uniform, temperature)
    log_probs = logits.gather(-1, codes)[..., 0] - logits.logsumexp(dim=-1)
    return codes[..., 0], log_probs


def inverse_cdf(logits: Tensor, uniform: Tensor, temperature: float) -> Tensor:
    """Return the index [B, N, 1] at which the CDF of softmax(`logits` / `temperature`) first exceeds `uniform`."""
    largest = logits.amax(dim=-1, keepdim=True)
    weights = ((logits - largest) / temperature).exp()  # softmax, not normalised
    cdf = weights.cumsum(dim=-1)
    threshold = uniform[..., None] * cdf[..., -1:]  # [B, N, 1]
    # Leaving out the last entry keeps the index in range, however the threshold is rounded.
    return (cdf[..., :-1] <= threshold).sum(dim=-1, keepdim=True)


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
    """Fill in the positions of `tokens` [B, N] that hold `mask_id`, and yield the tokens after each pass.

    After the last pass none is masked. Tokens that were not masked at the start never change.

    `uniform` [passes, 2, B, N] holds random numbers in [0, 1), and sets the number of passes. In each pass, the first
    [B, N] samples the codes, and the second makes Gumbel noise that is added to their confidence. That noise is scaled
    by `noise` at first, and falls to 0. Without it the likeliest tokens are always kept first, and variety collapses.
    `first_pass` starts partway through the schedule, for tokens that are only partly masked.
    """
    passes = len(uniform)
    N = tokens.shape[1]
    for step in range(first_pass, passes):
        # Sample every masked position.
        masked = tokens == mask_id
        codes, confidence = sample(logits_of(tokens), uniform[step, 0], temperature, top_k)
        tokens = torch.where(masked, codes, tokens)

        if step < passes - 1:
            # Add noise to the confidence. Tokens from earlier passes rank as certain.
            exponential = -uniform[step, 1].clamp(min=1e-20).log()
            gumbel = -exponential.log()
            noise_scale = noise * (1 - step / (passes - 1))
            confidence = confidence + noise_scale * gumbel
            confidence = confidence.where(masked, math.inf)

            # Follow the schedule, but keep at least one new token and, above all, leave one for the next pass.
            progress = torch.tensor(step + 1) / passes  # in float32, so that the count rounds as it does in diffusers
            scheduled = int(N * schedule(progress))
            all_but_one = masked.sum(dim=1, keepdim=True) - 1  # [B, 1]
            count = all_but_one.clamp(max=scheduled).clamp(min=1)

            # Mask the `count` least confident again.
            order = confidence.argsort(dim=1, stable=True)
            rank = order.argsort(dim=1)  # [B, N], 0 for the least confident
            tokens = tokens.masked_fill(masked & (rank < count), mask_id)
        yield tokens
