"""Attention for decode steps of many rows with short heads, on a CPU.

With one query of 16 channels, a head's attention is two tiny matrix-vector products, and scaled_dot_product_attention
spends most of its time getting from one head to the next. But a matrix-vector product is a weighted sum of the matrix's
rows, and `embedding_bag` does any number of those in one vectorised loop:

    scores = Σ over channels d of  q[d] · keysᵀ[d]         output = Σ over slots s of  probs[s] · values[s]

The values are read where they lie. The keys have to be transposed, which is done once for a whole run of steps.
A shared prefix has many queries for each head, so it takes ordinary matrix products.

Shapes are those of llama.py, with S for the slots of a row's own that are filled by the end of the run.
"""

from itertools import pairwise

import torch
from torch import Tensor

from .fused import halves, interleaved
from .llama import KVCache, LayerCache


def row_chunks(cache: KVCache, size: int) -> list[slice]:
    """Split the rows into even chunks of about `size` at most, each of which can be a cache of its own.

    So of the rows that share a prefix, a chunk has either whole groups, or a part of a single group.
    """
    B = len(cache.layers[0].keys)
    groups = [B, *(B // len(keys) for keys, _ in cache.layers[0].shared), 1]  # each size divides the one before
    outer, inner = next((outer, inner) for outer, inner in pairwise(groups) if inner <= size)
    units = outer // inner
    count = -(-units // (size // inner))  # chunks in each outer group, rounded up
    starts = [first + i * units // count * inner for first in range(0, B, outer) for i in range(count)]
    return [slice(start, stop) for start, stop in pairwise([*starts, B])]


def cache_rows(cache: KVCache, rows: slice) -> KVCache:
    """Return a view of the chunk `rows` of `cache`."""
    B = len(cache.layers[0].keys)
    if rows.stop - rows.start == B:
        return cache
    layers = []
    for layer in cache.layers:
        shared = []
        for keys, values in layer.shared:
            group = B // len(keys)
            served = slice(rows.start // group, (rows.stop - 1) // group + 1)
            shared.append((keys[served], values[served]))
        layers.append(LayerCache(layer.keys[rows], layer.values[rows], tuple(shared)))
    padding = None if cache.padding is None else cache.padding[rows]
    return KVCache(layers, cache.start, padding)


class WeightedSums:
    """Sums of rows of a table: one for each of `firsts` [...], over the rows at `offsets` [n] from it."""

    def __init__(self, firsts: Tensor, offsets: Tensor) -> None:
        self.indices = (firsts.reshape(-1, 1) + offsets).view(-1)
        self.bounds = torch.arange(0, len(self.indices) + 1, len(offsets))

    def __call__(self, table: Tensor, weights: Tensor) -> Tensor:
        """Return the sums [firsts, width] of `table` [rows, width], with `weights` [..., n]."""
        weights = weights.reshape(-1)
        return torch.embedding_bag(table, self.indices, self.bounds, False, 0, False, weights, True)[0]


class StepAttention:
    """A `fused.Attend` for one token at a time, at positions from `start` to `end` of `cache`.

    Set `position` before each step, and call `write_back` after the last. Everything here has the heads as its first
    dimension, so that the rows which share a prefix form one matrix.
    """

    def __init__(self, cache: KVCache, heads: int, start: int, end: int) -> None:
        B, K, capacity, D = cache.layers[0].keys.shape
        S = end - cache.start
        self.cache = cache
        self.position = start
        self.new_slots = slice(start - cache.start, S)
        self.heads = [heads, K, K]
        self.queries = torch.empty(heads, B, D)

        filled = self.new_slots.start
        transposed = torch.empty(len(cache.layers), B, K, D, S)
        transposed[..., filled:] = 0
        self.keys = transposed.unbind()
        for keys, layer in zip(self.keys, cache.layers, strict=True):
            keys[..., :filled] = layer.keys[:, :, :filled].mT

        kv_head = torch.arange(heads) // (heads // K)  # [H] the key/value head of each query head
        matrices = kv_head[:, None] + K * torch.arange(B)  # [H, B] indices into the B·K matrices of a layer
        self.over_channels = WeightedSums(matrices * D, interleaved(torch.arange(D)))
        self.over_slots = WeightedSums(matrices * capacity, torch.arange(S))

        self.shared = []  # for each layer and segment, keys [H·groups, D, length] and values [H·groups, length, D]
        for layer in cache.layers:
            segments = []
            for keys, values in layer.shared:
                keys = interleaved(keys.transpose(0, 1)[kv_head]).flatten(0, 1)
                values = values.transpose(0, 1)[kv_head].flatten(0, 1)
                segments.append((keys.mT.contiguous(), values))
            self.shared.append(segments)

        self.padding_mask = None  # [B, end] of 0 and -inf
        if cache.padding is not None:
            self.padding_mask = torch.where(torch.arange(end) < cache.padding[:, None], -torch.inf, 0.0)

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        H, B, D = self.queries.shape
        q, k, v = qkv[:, 0].split_with_sizes(self.heads, dim=1)  # [B, heads, D]
        keys = self.keys[layer]  # [B, K, D, S]
        values = self.cache.layers[layer].values  # [B, K, capacity, D]
        slot = self.position - self.cache.start
        keys.select(3, slot).unflatten(2, (2, -1)).copy_(halves(k))
        values.select(2, slot).copy_(v)

        q = torch.mul(q.transpose(0, 1), D**-0.5, out=self.queries)
        scores = self.over_channels(keys.flatten(0, 2), q)  # [H·B, S]
        segments = self.shared[layer]
        if segments:
            shared_scores = [torch.bmm(q.view(len(keys), -1, D), keys).flatten(0, 1) for keys, _ in segments]
            scores = torch.cat([*shared_scores, scores], dim=1)  # [H·B, end]
        scores[:, self.position + 1 :].fill_(-torch.inf)  # the slots of later steps
        if self.padding_mask is not None:
            scores.view(H, B, -1).add_(self.padding_mask)
        probs = scores.softmax(dim=1)

        out = self.over_slots(values.flatten(0, 2), probs[:, self.cache.start :])  # [H·B, D]
        first = 0
        for _, values in segments:
            matrices, length, _ = values.shape
            segment_probs = probs[:, first : first + length].unflatten(0, (matrices, -1))
            out.view(matrices, -1, D).baddbmm_(segment_probs, values)
            first += length
        return out.view(H, B, D).transpose(0, 1).reshape(B, H * D)

    def write_back(self) -> None:
        """Write the new keys to the cache. The new values are there already."""
        for keys, layer in zip(self.keys, self.cache.layers, strict=True):
            layer.keys[:, :, self.new_slots] = keys[..., self.new_slots].mT
