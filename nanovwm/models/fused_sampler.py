"""Sample the frames of a narrow model quickly on a CPU. The codes are `Sampler`'s for the same noise, near ties apart.

Rows are decoded a chunk at a time. Each chunk finishes its frame before the next begins, so that its keys and values
stay in the processor's cache for all N steps.

Shapes are those of dynamics.py.
"""

import numpy as np
import torch
from torch import Tensor

from .dynamics import Sampler, scalar_head
from .fused import FusedTransformer
from .llama import KVCache, sample
from .many_rows import StepAttention, cache_rows, row_chunks

CHUNK_BYTES = 24 << 20  # of the keys and values that a chunk's rows have to themselves
CHUNK_ROWS = (32, 512)  # with fewer, calling the operators dominates; with more, the activations leave the cache


def sample_by_sorting(logits: Tensor, uniform: Tensor, temperature: float, top_k: int | None) -> Tensor:
    """Return what `llama.sample` does, several times faster.

    Most of its time goes to `topk`, which carries the indices along. numpy sorts bare values with vector instructions,
    and only the index of the one value that is drawn has to be found again.
    """
    values = logits.numpy()
    if temperature == 0:
        return torch.from_numpy(values.argmax(axis=1))
    k = min(top_k or values.shape[1], values.shape[1])
    top_logits = torch.from_numpy(np.sort(values, axis=1)[:, -k:]).flip(1)  # [B, k], largest first
    cdf = (top_logits - top_logits[:, :1]).div_(temperature).exp_().cumsum_(dim=1)
    rank = torch.searchsorted(cdf, uniform[:, None] * cdf[:, -1:]).clamp_(max=k - 1)  # [B, 1]
    is_drawn = values == top_logits.gather(1, rank).numpy()  # [B, D]
    if np.count_nonzero(is_drawn) != len(values):  # equal logits: their order is `topk`'s to choose
        return sample(logits, uniform, temperature, top_k)
    return torch.from_numpy(is_drawn.argmax(axis=1))


class FusedSampler(Sampler):
    """A `Sampler` whose `transformer` is a `FusedTransformer`."""

    transformer: FusedTransformer  # type: ignore[assignment]

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def next_frame(
        self, past: Sampler.Past, action: Tensor | None, uniform: Tensor, temperature: float, top_k: int | None
    ) -> tuple[Tensor, Tensor | None, Sampler.Past]:
        opening = self.opening(past, action)  # [B, T, W]
        has_heads = self.reward_linear is not None or self.termination_linear is not None
        end = past.length + opening.shape[1] + self.layout.frame_tokens
        if not has_heads:
            end -= 1  # the last code is left pending

        chunks = []
        with torch.inference_mode():  # each operator call is then cheaper. The results leave it as copies
            for rows in row_chunks(past.cache, self.chunk_rows(end - past.cache.start)):
                cache = cache_rows(past.cache, rows)
                chunks.append(
                    self.by_steps(opening[rows], cache, past.length, end, uniform[:, rows], temperature, top_k)
                )
        codes = torch.cat([codes for codes, _ in chunks])

        if not has_heads:
            return codes, None, past._replace(length=end, unread=self.embedded(codes[:, -1:]))
        at_last_code = torch.cat([hidden for _, hidden in chunks])  # [B, W]
        termination_logits = scalar_head(self.termination_linear, at_last_code)
        past = past._replace(length=end, unread=opening[:, :0], termination_logits=termination_logits)
        return codes, scalar_head(self.reward_linear, at_last_code), past

    def chunk_rows(self, slots: int) -> int:
        """Return how many rows to decode together, if each has `slots` of its own in the KV cache."""
        config = self.transformer.config
        bytes_per_row = 2 * config.num_hidden_layers * config.kv_heads * slots * config.head_size * 4
        least, most = CHUNK_ROWS
        return min(max(CHUNK_BYTES // bytes_per_row, least), most)

    def embedded(self, codes: Tensor) -> Tensor:
        """Return the embeddings [..., W] of `codes` [...]."""
        return torch.embedding(self.transformer.embed_tokens.weight, codes + self.layout.context_codes)

    def by_steps(
        self,
        opening: Tensor,
        cache: KVCache,
        start: int,
        end: int,
        uniform: Tensor,
        temperature: float,
        top_k: int | None,
    ) -> tuple[Tensor, Tensor]:
        """Fill the positions from `start` to `end` one at a time. Return the codes, and the last hidden state."""
        transformer = self.transformer
        attention = StepAttention(cache, transformer.config.num_attention_heads, start, end)
        inputs = list(opening.split(1, dim=1))  # each [B, 1, W]
        codes: list[Tensor] = []
        for position in range(start, end):
            attention.position = position
            rotations = transformer.rotations(position, position + 1, cache.padding)
            hidden = transformer.run(inputs.pop(0), rotations, attention)[:, 0]
            if not inputs and len(codes) < len(uniform):
                code = sample_by_sorting(self.head(hidden), uniform[len(codes)], temperature, top_k)
                codes.append(code)
                inputs.append(self.embedded(code[:, None]))
        attention.write_back()
        return torch.stack(codes, dim=1), hidden
