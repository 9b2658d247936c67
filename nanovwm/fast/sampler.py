"""Sample frames quickly on a CPU. The codes are `Sampler`'s for the same noise, near ties apart.

A few rows of a narrow model are bound by the number of operator calls, so they take a frame in a few passes, by Jacobi
decoding. Anything larger is bound by memory, so it takes a code at a time, in chunks, with the attention of
many_rows.py. The choice depends only on shapes, so a run can be repeated.

Shapes are those of dynamics.py.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..models.dynamics import Dynamics, Past, Sampler
from ..models.llama import KVCache, cache_mask, sample
from .block import FusedTransformer
from .many_rows import StepAttention, cache_rows, row_chunks

CHUNK_BYTES = 24 << 20  # of the keys and values that a chunk's rows have to themselves, to fit in an L3 cache
CHUNK_ROWS = (32, 256)  # with fewer, calling the operators dominates; with more, the activations leave the cache
JACOBI_PRODUCTS = 1_500_000  # the most multiplications in a layer's pass: they cost less than calling its operators
JACOBI_LEAST_WINDOW = 4  # a narrower window saves too few passes
SORTED_AT_ONCE = 256  # numpy sorts this many values in registers, and longer rows several times slower for each value


class Sampling(NamedTuple):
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
    and only the index of the one value that is sampled has to be found again.
    """
    values = logits.numpy()
    if temperature == 0:
        return torch.from_numpy(values.argmax(axis=1))
    k = min(top_k or values.shape[1], values.shape[1])
    top_logits = torch.from_numpy(largest(values, k)).flip(1)  # [B, k], largest first
    cdf = (top_logits - top_logits[:, :1]).div_(temperature).exp_().cumsum_(dim=1)
    rank = torch.searchsorted(cdf, uniform[:, None] * cdf[:, -1:]).clamp_(max=k - 1)  # [B, 1]
    is_sampled = values == top_logits.gather(1, rank).numpy()  # [B, D]
    if np.count_nonzero(is_sampled) != len(values):  # equal logits: their order is `topk`'s to choose
        return sample(logits, uniform, temperature, top_k)
    return torch.from_numpy(is_sampled.argmax(axis=1))


class FusedSampler(Sampler):
    """A `Sampler` whose `transformer` is a `FusedTransformer`. `key_dtype` is as in `StepAttention`."""

    transformer: FusedTransformer  # type: ignore[assignment]

    def __init__(self, dynamics: Dynamics, key_dtype: torch.dtype) -> None:
        super().__init__(dynamics)
        self.key_dtype = key_dtype

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def next_frame(
        self, past: Past, action: Tensor | None, uniform: Tensor, temperature: float, top_k: int | None
    ) -> tuple[Tensor, Tensor | None, Past]:
        separator = self.embed_separator(past, action)  # [B, 1, W]
        end = past.length + 1 + self.layout.frame_tokens
        window = self.jacobi_window(len(separator))
        chunks = []
        with torch.inference_mode():  # each operator call is then cheaper. The results leave it as copies
            if window >= JACOBI_LEAST_WINDOW:
                chunks.append(self.by_jacobi(past, separator, Sampling(uniform, temperature, top_k), window))
            else:
                for rows in row_chunks(past.cache, self.chunk_rows(end - past.cache.start)):
                    sampling = Sampling(uniform[:, rows], temperature, top_k)
                    chunks.append(self.by_steps(cache_rows(past.cache, rows), separator[rows], past.length, sampling))
        codes = torch.cat([codes for codes, _ in chunks])
        readout = self.dynamics.read_heads(torch.cat([hidden for _, hidden in chunks]), action)
        return codes, readout.rewards, Past(past.cache, end, self.embed_codes(codes), readout)

    def jacobi_window(self, rows: int) -> int:
        """Return how many tokens of each of `rows` a pass can take at little cost, even if every guess is wrong."""
        config = self.transformer.config
        products = self.transformer.block_size + config.hidden_size * self.layout.dynamics_codes  # for one token
        return JACOBI_PRODUCTS // (rows * products)

    def chunk_rows(self, slots: int) -> int:
        """Return how many rows to decode together, if each has `slots` of its own in the KV cache."""
        config = self.transformer.config
        bytes_per_row = 2 * config.num_hidden_layers * config.kv_heads * slots * config.head_size * 4
        least, most = CHUNK_ROWS
        return min(max(CHUNK_BYTES // bytes_per_row, least), most)

    def embed_codes(self, codes: Tensor) -> Tensor:
        return torch.embedding(self.transformer.embed_tokens.weight, codes + self.layout.context_codes)

    def by_steps(self, cache: KVCache, x: Tensor, start: int, sampling: Sampling) -> tuple[Tensor, Tensor]:
        """Fill a frame's positions from `start` on, one at a time. Return the codes, and the last hidden state."""
        transformer = self.transformer
        end = start + 1 + len(sampling.uniform)
        attention = StepAttention(cache, transformer.config.num_attention_heads, start, end, self.key_dtype)
        codes: list[Tensor] = []
        for position in range(start, end):
            attention.position = position
            rotations = transformer.rotations(position, position + 1, cache.padding)
            hidden = transformer.run(x, rotations, attention)[:, 0]
            if position < end - 1:
                uniform = sampling.uniform[len(codes)]
                codes.append(sample_by_sorting(self.head(hidden), uniform, sampling.temperature, sampling.top_k))
                x = self.embed_codes(codes[-1][:, None])
        attention.write_back()
        return torch.stack(codes, dim=1), hidden

    def by_jacobi(self, past: Past, separator: Tensor, sampling: Sampling, window: int) -> tuple[Tensor, Tensor]:
        """Return what `by_steps` does, in fewer passes of up to `window` tokens (Wiggers and Hoogeboom, 2020).

        Guess that the frame is the same as the last. A pass runs the guesses, and samples a code after each with that
        position's own noise. Up to the first wrong guess the inputs were the true ones, so those samples are final.
        The later ones become the next guesses:

            inputs    S a b c d      a was right and b was wrong, so a and X are final
            samples   a X c Y e      the next pass begins at X, and guesses c Y e
        """
        transformer = self.transformer
        B, N, _ = past.last_frame.shape
        inputs = torch.cat([separator, past.last_frame], dim=1)  # code i follows input i, and is input i + 1
        end = past.length + 1 + N
        cache = past.cache.upto(end)
        positions = torch.arange(past.length, end)
        slots = positions - cache.start
        mask = cache_mask(inputs, positions, cache, None)  # it also hides what earlier passes wrote further on
        rotations = transformer.rotations(past.length, end, cache.padding)
        uniform = sampling.uniform.T  # [B, N]
        codes = torch.empty(B, N, dtype=torch.long)

        done = 0  # how many of the inputs have their final keys and values in the cache
        while done <= N:
            stop = min(done + window, 1 + N)
            attention = transformer.attention(cache, slots[done:stop], mask[..., done:stop, :])
            hidden = transformer.run(inputs[:, done:stop], rotations[..., done:stop, :], attention)
            if done == N:  # nothing follows the last code
                break

            sampled = slice(done, min(stop, N))
            logits = self.head(hidden[:, : sampled.stop - done]).flatten(0, 1)
            new_codes = sample_by_sorting(logits, uniform[:, sampled].flatten(), sampling.temperature, sampling.top_k)
            codes[:, sampled] = new_codes.view(B, -1)
            new_inputs = self.embed_codes(codes[:, sampled])

            guesses = inputs[:, done + 1 : sampled.stop + 1]
            wrong = np.flatnonzero((guesses != new_inputs).numpy().any(axis=(0, 2)))  # in any row
            guesses.copy_(new_inputs)
            done = done + 1 + int(wrong[0]) if len(wrong) else stop
        return codes, hidden[:, -1]
