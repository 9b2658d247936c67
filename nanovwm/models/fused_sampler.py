"""Sample the frames of a narrow model quickly on a CPU. The codes are `Sampler`'s for the same noise, near ties apart.

A few rows are bound by the number of operator calls, so they take a frame in a few passes, by Jacobi decoding. Many
rows are bound by memory, so they take a code at a time, in chunks, with the attention of many_rows.py. The choice
depends only on shapes, so a run can be repeated.

Shapes are those of dynamics.py.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .dynamics import Sampler
from .fused import FusedTransformer
from .llama import KVCache, cache_mask, sample
from .many_rows import StepAttention, cache_rows, row_chunks

CHUNK_BYTES = 24 << 20  # of the keys and values that a chunk's rows have to themselves, to fit in an L3 cache
CHUNK_ROWS = (32, 256)  # with fewer, calling the operators dominates; with more, the activations leave the cache
JACOBI_PRODUCTS = 1_500_000  # the most multiplications in a layer's pass: they cost less than calling its operators
JACOBI_LEAST_WINDOW = 4  # a narrower window saves too few passes
SORTED_AT_ONCE = 256  # numpy sorts this many values in registers, and longer rows several times slower for each value


class Draws(NamedTuple):
    """How to sample a frame."""

    uniform: Tensor  # [N, B]
    temperature: float
    top_k: int | None


def largest(values: np.ndarray, k: int) -> np.ndarray:
    """Return the `k` largest of each row of `values` [B, D], in ascending order."""
    blocks = -(-values.shape[1] // SORTED_AT_ONCE)  # rounded up
    if blocks <= 2 or 2 * k > SORTED_AT_ONCE:
        return np.sort(values, axis=1)[:, -k:]
    # They are all among the k largest of their own blocks.
    padded = np.full((len(values), blocks * SORTED_AT_ONCE), -np.inf, values.dtype)
    padded[:, : values.shape[1]] = values
    by_block = padded.reshape(len(values), blocks, -1)
    by_block.sort(axis=2)
    return largest(by_block[:, :, -k:].reshape(len(values), -1), k)


def sample_by_sorting(logits: Tensor, uniform: Tensor, temperature: float, top_k: int | None) -> Tensor:
    """Return what `llama.sample` does, several times faster.

    Most of its time goes to `topk`, which carries the indices along. numpy sorts bare values with vector instructions,
    and only the index of the one value that is drawn has to be found again.
    """
    values = logits.numpy()
    if temperature == 0:
        return torch.from_numpy(values.argmax(axis=1))
    k = min(top_k or values.shape[1], values.shape[1])
    top_logits = torch.from_numpy(largest(values, k)).flip(1)  # [B, k], largest first
    cdf = (top_logits - top_logits[:, :1]).div_(temperature).exp_().cumsum_(dim=1)
    rank = torch.searchsorted(cdf, uniform[:, None] * cdf[:, -1:]).clamp_(max=k - 1)  # [B, 1]
    is_drawn = values == top_logits.gather(1, rank).numpy()  # [B, D]
    if np.count_nonzero(is_drawn) != len(values):  # equal logits: their order is `topk`'s to choose
        return sample(logits, uniform, temperature, top_k)
    return torch.from_numpy(is_drawn.argmax(axis=1))


class FusedSampler(Sampler):
    """A `Sampler` whose `transformer` is a `FusedTransformer`."""

    transformer: FusedTransformer  # type: ignore[assignment]
    key_dtype = torch.float32  # see `StepAttention`

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def next_frame(
        self, past: Sampler.Past, action: Tensor | None, uniform: Tensor, temperature: float, top_k: int | None
    ) -> tuple[Tensor, Tensor | None, Sampler.Past]:
        opening = self.opening(past, action)  # [B, T, W]
        has_heads = self.has_heads
        end = past.length + opening.shape[1] + self.layout.frame_tokens
        if not has_heads:
            end -= 1  # the last code is left pending

        B = len(opening)
        window = self.jacobi_window(B)
        chunks = []
        with torch.inference_mode():  # each operator call is then cheaper. The results leave it as copies
            if window >= JACOBI_LEAST_WINDOW:
                chunks.append(self.by_jacobi(past, opening, end, Draws(uniform, temperature, top_k), window))
            else:
                for rows in row_chunks(past.cache, self.chunk_rows(end - past.cache.start)):
                    draws = Draws(uniform[:, rows], temperature, top_k)
                    chunks.append(self.by_steps(cache_rows(past.cache, rows), opening[rows], past.length, end, draws))
        codes = torch.cat([codes for codes, _ in chunks])

        past = self.with_last(past, codes)
        if not has_heads:
            return codes, None, past._replace(length=end, unread=self.embedded(codes[:, -1:]))
        at_last_code = torch.cat([hidden for _, hidden in chunks])  # [B, W]
        rewards, past = self.run_heads(past._replace(length=end, unread=opening[:, :0]), at_last_code)
        return codes, rewards, past

    def read_frame(
        self, past: Sampler.Past, action: Tensor | None, codes: Tensor
    ) -> tuple[Tensor | None, Sampler.Past]:
        return super().read_frame(self.with_last(past, codes), action, codes)

    def with_last(self, past: Sampler.Past, codes: Tensor) -> Sampler.Past:
        """Return `past` with the frame `codes` [B, N] as its last, if Jacobi decoding will want that as a guess."""
        if self.jacobi_window(len(codes)) < JACOBI_LEAST_WINDOW:
            return past
        return past._replace(last=self.embedded(codes))

    def jacobi_window(self, rows: int) -> int:
        """Return how many tokens of each of `rows` a pass can take at little cost, even if every guess is wrong."""
        config = self.transformer.config
        products = self.transformer.blocks[0].size + config.hidden_size * self.layout.dynamics_codes  # for one token
        return JACOBI_PRODUCTS // (rows * products)

    def chunk_rows(self, slots: int) -> int:
        """Return how many rows to decode together, if each has `slots` of its own in the KV cache."""
        config = self.transformer.config
        bytes_per_row = 2 * config.num_hidden_layers * config.kv_heads * slots * config.head_size * 4
        least, most = CHUNK_ROWS
        return min(max(CHUNK_BYTES // bytes_per_row, least), most)

    def embedded(self, codes: Tensor) -> Tensor:
        """Return the embeddings [..., W] of `codes` [...]."""
        return torch.embedding(self.transformer.embed_tokens.weight, codes + self.layout.context_codes)

    def by_steps(self, cache: KVCache, opening: Tensor, start: int, end: int, draws: Draws) -> tuple[Tensor, Tensor]:
        """Fill the positions from `start` to `end` one at a time. Return the codes, and the last hidden state."""
        transformer = self.transformer
        attention = StepAttention(cache, transformer.config.num_attention_heads, start, end, self.key_dtype)
        inputs = list(opening.split(1, dim=1))  # each [B, 1, W]
        codes: list[Tensor] = []
        for position in range(start, end):
            attention.position = position
            rotations = transformer.rotations(position, position + 1, cache.padding)
            hidden = transformer.run(inputs.pop(0), rotations, attention)[:, 0]
            if not inputs and len(codes) < len(draws.uniform):
                code = sample_by_sorting(self.head(hidden), draws.uniform[len(codes)], draws.temperature, draws.top_k)
                codes.append(code)
                inputs.append(self.embedded(code[:, None]))
        attention.write_back()
        return torch.stack(codes, dim=1), hidden

    def by_jacobi(
        self, past: Sampler.Past, opening: Tensor, end: int, draws: Draws, window: int
    ) -> tuple[Tensor, Tensor]:
        """Return what `by_steps` does, in fewer passes of up to `window` tokens (Wiggers and Hoogeboom, 2020).

        Guess that the frame is the same as the last. A pass runs the guesses, and samples a code after each with that
        position's own noise. Up to the first wrong guess the inputs were the true ones, so those samples are final.
        The later ones become the next guesses:

            inputs    S a b c d      a was right and b was wrong, so a and X are final
            samples   a X c Y e      the next pass begins at X, and guesses c Y e
        """
        transformer = self.transformer
        B, N, _ = past.last.shape
        first_code = opening.shape[1]  # its index in `inputs`
        inputs = torch.cat([opening, past.last], dim=1)
        cache = past.cache.upto(end)
        positions = torch.arange(past.length, end)
        slots = positions - cache.start
        mask = cache_mask(inputs, positions, cache, None)  # it also hides what earlier passes wrote further on
        rotations = transformer.rotations(past.length, end, cache.padding)
        uniform = draws.uniform.T  # [B, N]
        codes = torch.empty(B, N, dtype=torch.long)

        done = 0  # how many of the inputs have their final keys and values in the cache
        while done < len(positions):
            stop = min(max(done, first_code - 1) + window, len(positions))
            attention = transformer.attention(cache, slots[done:stop], mask[..., done:stop, :])
            hidden = transformer.run(inputs[:, done:stop], rotations[..., done:stop, :], attention)

            # Sample the inputs that follow those. The opening is known, and nothing follows the last code.
            low = max(done + 1, first_code)
            high = min(stop + 1, first_code + N)
            if low == high:
                break
            logits = self.head(hidden[:, low - 1 - done : high - 1 - done]).flatten(0, 1)
            sampled = slice(low - first_code, high - first_code)
            new_codes = sample_by_sorting(logits, uniform[:, sampled].flatten(), draws.temperature, draws.top_k)
            new_codes = new_codes.view(B, -1)
            codes[:, sampled] = new_codes
            new_inputs = self.embedded(new_codes)

            guesses = inputs[:, low:high]
            wrong = np.flatnonzero((guesses != new_inputs).numpy().any(axis=(0, 2)))  # in any row
            guesses.copy_(new_inputs)
            done = low + int(wrong[0]) if len(wrong) else stop
        return codes, hidden[:, -1]
