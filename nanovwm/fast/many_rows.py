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

from ..models.llama import KVCache, LayerCache
from .block import halves, interleaved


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
    """Sums of rows of a table: one for each list of n rows in `indices` [..., n], which is int32."""

    def __init__(self, indices: Tensor) -> None:
        self.indices = indices.flatten()
        self.bounds = torch.arange(0, len(self.indices) + 1, indices.shape[-1], dtype=torch.int32)

    def __call__(self, table: Tensor, weights: Tensor) -> Tensor:
        """Return the sums [lists, width] of `table` [rows, width], with `weights` [..., n]."""
        if table.dtype != weights.dtype:
            return self(table, weights.to(table.dtype)).to(weights.dtype)
        # This is F.embedding_bag(mode="sum", include_last_offset=True), without its checks.
        return torch.embedding_bag(table, self.indices, self.bounds, False, 0, False, weights.flatten(), True)[0]


def joined_prefix(layer: LayerCache) -> tuple[Tensor, Tensor]:
    """Return the shared segments as one: interleaved keys [groups·K, D, length], and values [groups·K, length, D]."""
    groups = len(layer.shared[-1][0])
    keys = torch.cat([keys.repeat_interleave(groups // len(keys), dim=0) for keys, _ in layer.shared], dim=2)
    values = torch.cat([values.repeat_interleave(groups // len(values), dim=0) for _, values in layer.shared], dim=2)
    return interleaved(keys).flatten(0, 1).mT.contiguous(), values.flatten(0, 1)


class StepAttention:
    """A `block.Attend` for one token at a time, at the positions from `start` to `end` of `cache`.

    Set `position` before each step, and call `write_back` after the last. The B·H queries are in the order
    [groups, H, n], so that those of the n rows which share a prefix form one matrix. With no prefix, n is 1.
    The transposed keys are kept in `dtype`. float16 halves what is read of them, and rounds them and their scores.
    """

    def __init__(self, cache: KVCache, heads: int, start: int, end: int, dtype: torch.dtype = torch.float32) -> None:
        first_layer = cache.layers[0]
        B, K, capacity, D = first_layer.keys.shape
        S = end - cache.start
        groups = len(first_layer.shared[-1][0]) if first_layer.shared else B
        self.cache = cache
        self.position = start
        self.new_slots = slice(start - cache.start, S)
        self.heads = [heads, K, K]
        self.queries = first_layer.keys.new_empty(groups, heads, B // groups, D)
        self.queries_by_row = self.queries.transpose(1, 2)  # [groups, n, H, D]
        self.prefixes = [joined_prefix(layer) for layer in cache.layers if layer.shared]

        filled = self.new_slots.start
        transposed = first_layer.keys.new_empty(len(cache.layers), B, K, D, S, dtype=dtype)
        transposed[..., filled:] = 0
        for keys, layer in zip(transposed, cache.layers, strict=True):
            keys[..., :filled] = layer.keys[:, :, :filled].mT
        self.transposed = transposed
        self.key_tables = transposed.flatten(1, 3).unbind()  # each [B·K·D, S]
        self.key_slots = transposed.unflatten(3, (2, -1)).permute(0, 5, 1, 2, 3, 4)  # [layers, S, B, K, 2, D / 2]
        self.value_tables = [layer.values.view(-1, D) for layer in cache.layers]  # each [B·K·capacity, D]

        rows = torch.arange(B, dtype=torch.int32).view(groups, 1, -1, 1)
        kv_heads = torch.arange(heads, dtype=torch.int32).view(-1, 1, 1) // (heads // K)
        matrices = rows * K + kv_heads  # [groups, H, n, 1] which of a layer's B·K matrices each query reads
        slots = torch.arange(S, dtype=torch.int32)
        self.padding_mask = None  # [groups, 1, n, end] of 0 and -inf
        if cache.padding is not None:
            padding = cache.padding.view(rows.shape).int()
            self.padding_mask = torch.where(torch.arange(end) < padding, -torch.inf, 0.0)
            slots = slots.maximum(padding - cache.start)  # padding gets a weight of 0, so it needn't be fetched
        self.over_channels = WeightedSums(matrices * D + interleaved(torch.arange(D, dtype=torch.int32)))
        self.over_slots = WeightedSums(matrices * capacity + slots)

    def __call__(self, layer: int, qkv: Tensor) -> Tensor:
        groups, H, n, D = self.queries.shape
        prefix_length = self.cache.start
        slot = self.position - prefix_length
        q, k, v = qkv.squeeze(1).split_with_sizes(self.heads, dim=1)  # [B, heads, D]
        self.key_slots[layer, slot] = halves(k)
        self.cache.layers[layer].values[:, :, slot] = v
        torch.mul(q.view(groups, n, H, D), D**-0.5, out=self.queries_by_row)

        scores = self.over_channels(self.key_tables[layer], self.queries)  # [B·H, S]
        scores[:, slot + 1 :] = -torch.inf  # the slots of later steps
        if self.prefixes:
            keys, _ = self.prefixes[layer]
            prefix_scores = torch.bmm(self.queries.view(len(keys), -1, D), keys)
            scores = torch.cat([prefix_scores.flatten(0, 1), scores], dim=1)  # [B·H, end]
        if self.padding_mask is not None:
            scores.view(groups, H, n, -1).add_(self.padding_mask)
        probs = scores.softmax(dim=1)

        out = self.over_slots(self.value_tables[layer], probs[:, prefix_length:])  # [B·H, D]
        if self.prefixes:
            _, values = self.prefixes[layer]
            prefix_probs = probs[:, :prefix_length].unflatten(0, (len(values), -1))
            out.view(len(values), -1, D).baddbmm_(prefix_probs, values)
            out = out.view(groups, H, n, D).transpose(1, 2)
        return out.reshape(-1, H * D)

    def write_back(self) -> None:
        """Write the new keys to the cache. The new values are there already."""
        for keys, layer in zip(self.transposed, self.cache.layers, strict=True):
            layer.keys[:, :, self.new_slots] = keys[..., self.new_slots].mT
