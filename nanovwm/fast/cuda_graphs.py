"""Decode with CUDA graphs: launch the hundreds of small kernels of a LLaMA's forward pass in one call.

`enable(transformer, max_tokens)` changes a `Transformer` from outside. It is called as before, and a pass of a few
tokens over a KV cache is now the replay of a graph. So one mechanism serves autoregressive codes, MaskGIT and text.
The head, sampling and random numbers stay outside, where the host queues them while the GPU runs the graph.

A replay runs the same kernels on the same addresses and shapes, and runs no Python. Hence the design:
- A graph reads only its own buffers, and that includes its KV cache. The caller's cache is copied in when it is not the
  one that the last pass used, and the new keys and values are copied back after every pass. The caller's cache is thus
  always complete, and any number of states can take turns.
- Sizes are rounded up to buckets, so that few graphs serve all batches and lengths. Spare rows and slots hold zeros,
  since a mask doesn't hide a NaN.
- A fork's shared prefix is aligned to the right of a buffer of fixed length. The gap counts as left padding, which the
  model already masks by a tensor. So one graph serves every fork point.
- All graphs keep their KV cache in the same memory, the arena, and share one pool for their activations. They never run
  at once, and each output is copied before the next replay.

Shapes: those of llama.py, and G groups of n rows that share a prefix (B = G·n), P positions of that prefix, S slots of
a row's own, C = 2·layers cache tensors: the first layer's keys, its values, the second layer's keys, and so on.
"""

import copy
import functools
import gc
import math
import threading
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..models.llama import KVCache, LayerCache, Transformer

MAX_GRAPHS = 64  # for one model. One more drops them all, and those still in use are captured again
MIN_LENGTH = 64  # the smallest bucket of slots, or of a prefix
WARM_UPS = 3
LOCK = threading.Lock()  # a process may capture only one graph at a time, and a model's graphs share their buffers


def can_capture(weight: Tensor) -> bool:
    return weight.is_cuda


def enable(transformer: Transformer, max_tokens: int) -> None:
    """Make `transformer` replay graphs for passes of up to `max_tokens` tokens over a KV cache.

    Its weights may be written to, but after they are replaced or moved, call this again.
    """
    vars(transformer).pop("forward", None)
    # A shallow copy has the same layers and the eager `forward`. Using it avoids a reference cycle, so the graphs'
    # memory is freed as soon as the model is.
    transformer.forward = GraphedForward(copy.copy(transformer), max_tokens)  # type: ignore[method-assign]


def bucket(size: int) -> int:
    """Round `size` up to one of 1, 2, 3, 4, 6, 8, 12, 16, 24, ..., which adds less than half."""
    power_of_two = 1 << (size - 1).bit_length()
    three_quarters = power_of_two * 3 // 4
    return three_quarters if size <= three_quarters else power_of_two


class CacheSize(NamedTuple):
    groups: int  # G. With no shared prefix, each row is a group
    branches: int  # n
    prefix: int  # P
    slots: int  # S

    @classmethod
    def of(cls, cache: KVCache) -> "CacheSize":
        layer = cache.layers[0]
        B, _, slots, _ = layer.keys.shape
        groups = B
        if layer.shared:
            latest_keys, _ = layer.shared[-1]  # the latest fork's segment has the most rows
            groups = len(latest_keys)
        return cls(groups, B // groups, cache.start, slots)

    def rounded_up(self) -> "CacheSize":
        prefix = bucket(max(self.prefix, MIN_LENGTH)) if self.prefix else 0
        slots = bucket(max(self.slots, MIN_LENGTH))
        return CacheSize(bucket(self.groups), bucket(self.branches), prefix, slots)


class Buffers(NamedTuple):
    """All that a graph reads, besides the weights. Here G, n, P and S are rounded up."""

    x: Tensor  # [G, n, T, W]
    positions: Tensor  # [T], shifted as the prefix is
    attention_mask: Tensor | None  # [T, T]
    padding: Tensor  # [G, n]
    shared: Tensor  # [C, G, K, P, D], in the arena
    own: Tensor  # [C, G, n, K, S, D], in the arena

    def as_cache(self) -> KVCache:
        """Return a KV cache of G·n rows that is a view of these buffers."""
        prefix = self.shared.shape[3]
        own = self.own.flatten(1, 2)
        layers = []
        for i in range(0, len(own), 2):
            segments = ((self.shared[i], self.shared[i + 1]),) if prefix else ()
            layers.append(LayerCache(own[i], own[i + 1], segments))
        return KVCache(layers, start=prefix, padding=self.padding.flatten())

    def load_cache(self, cache: KVCache) -> None:
        """Copy `cache` in. The segments of a fork of a fork are joined into one prefix."""
        G, n, prefix, slots = CacheSize.of(cache)
        self.own.zero_()
        for target, source in zip(self.own[:, :G, :n, :, :slots], own_tensors(cache), strict=True):
            target.copy_(source.unflatten(0, (G, n)))

        self.shared.zero_()
        position = self.shared.shape[3] - prefix
        for segment in zip(*(layer.shared for layer in cache.layers), strict=True):  # each layer's (keys, values)
            sources = flattened(segment)
            rows, _, length, _ = sources[0].shape
            targets = self.shared[:, :G, :, position : position + length]
            targets = targets.unflatten(1, (rows, G // rows))  # an older segment's row serves several groups
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source[:, None])
            position += length

    def load_inputs(self, x: Tensor, positions: Tensor, cache: KVCache, attention_mask: Tensor | None) -> None:
        G, n, prefix, _ = CacheSize.of(cache)
        gap = self.shared.shape[3] - prefix
        self.x[:G, :n].copy_(x.unflatten(0, (G, n)))
        self.positions.copy_(positions + gap)
        self.padding.fill_(gap)
        if cache.padding is not None:
            self.padding[:G, :n].add_(cache.padding.view(G, n))
        if self.attention_mask is not None and attention_mask is not None:
            self.attention_mask.copy_(attention_mask)

    def store_new_tokens(self, positions: Tensor, cache: KVCache) -> None:
        """Copy the keys and values at `positions` [T] back to `cache`."""
        G, n, prefix, _ = CacheSize.of(cache)
        slots = positions - prefix
        new = self.own.index_select(4, slots)[:, :G, :n].flatten(1, 2)  # [C, B, K, T, D]
        for target, source in zip(own_tensors(cache), new, strict=True):
            target.index_copy_(2, slots, source)


def flattened(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[Tensor]:
    return [tensor for pair in pairs for tensor in pair]


def own_tensors(cache: KVCache) -> list[Tensor]:
    """Return the C tensors [B, K, slots, D] of `cache` that are not shared."""
    return flattened((layer.keys, layer.values) for layer in cache.layers)


class Graph(NamedTuple):
    recording: torch.cuda.CUDAGraph
    buffers: Buffers
    hidden: Tensor  # [G, n, T, W] the output, which the next replay of any of the graphs may overwrite


@functools.cache
def side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the one stream that captures on `device`. Each new stream would get a cuBLAS workspace of its own."""
    return torch.cuda.Stream(device)


def capture(run: Callable[[], Tensor], device: torch.device, pool: Any) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """Return a graph of the kernels that `run` launches, and the tensor that each replay fills with its result."""
    recording = torch.cuda.CUDAGraph()
    current = torch.cuda.current_stream(device)
    side = side_stream(device)
    was_collecting = gc.isenabled()
    gc.disable()  # freeing some other, old graph would spoil the capture
    side.wait_stream(current)
    try:
        # This block also restores the current stream after a failed capture, which `torch.cuda.graph` does not.
        with torch.cuda.stream(side):
            for _ in range(WARM_UPS):  # libraries set themselves up on first use, which a capture forbids
                run()
            # "thread_local" lets other threads, such as a data loader's, go on using CUDA.
            with torch.cuda.graph(recording, pool=pool, stream=side, capture_error_mode="thread_local"):
                output = run()
    finally:
        if was_collecting:
            gc.enable()
        current.wait_stream(side)
    return recording, output


class GraphedForward:
    """Stands in for `Transformer.forward`. Every write to a KV cache must come through it, or it would go unnoticed."""

    def __init__(self, eager: Transformer, max_tokens: int) -> None:
        self.eager = eager
        self.max_tokens = max_tokens
        self.weights = [parameter.detach() for parameter in eager.parameters()]  # keeps the graphs' addresses valid
        self.failed = False
        self.captures = 0  # including those of graphs since dropped
        self.graphs: dict[tuple[CacheSize, int, bool], Graph] = {}  # by size, T, and whether it is masked
        self.pool: Any = None
        self.arena: Tensor | None = None
        # Which KV cache the arena holds: the memory of its first keys, and the size that it was rounded up to.
        self.loaded: tuple[torch.UntypedStorage, CacheSize] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """For pickle and deepcopy: a copy captures its own graphs."""
        return GraphedForward, (self.eager, self.max_tokens)

    def __call__(
        self,
        x: Tensor,
        positions: Tensor | None = None,
        cache: KVCache | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        with LOCK:
            if positions is not None and cache is not None and self.applies_to(x):
                size = CacheSize.of(cache).rounded_up()
                graph = self.graph_for(size, x, attention_mask)
                if graph is not None:
                    return self.replay(graph, size, x, positions, cache, attention_mask)
            self.loaded = None  # an eager pass may write to the cache that the arena has a copy of
            return self.eager(x, positions, cache, attention_mask)

    def applies_to(self, x: Tensor) -> bool:
        """A prefill has work enough to keep a GPU busy. Gradients and autocast need Python to run."""
        if self.failed or x.shape[1] > self.max_tokens:
            return False
        return not torch.is_grad_enabled() and not torch.is_autocast_enabled(x.device.type)

    def replay(
        self, graph: Graph, size: CacheSize, x: Tensor, positions: Tensor, cache: KVCache, attention_mask: Tensor | None
    ) -> Tensor:
        """Do the pass with `graph`, and return a copy of its hidden states [B, T, W]."""
        wanted = (cache.layers[0].keys.untyped_storage(), size)  # every view from `KVCache.upto` has the same storage
        is_loaded = self.loaded == wanted
        self.loaded = None  # until the arena and the cache agree again, in case of an error or Ctrl-C
        if not is_loaded:
            graph.buffers.load_cache(cache)
        graph.buffers.load_inputs(x, positions, cache, attention_mask)
        with torch.cuda.device(x.device):
            graph.recording.replay()
        graph.buffers.store_new_tokens(positions, cache)
        self.loaded = wanted

        G, n, _, _ = CacheSize.of(cache)
        return graph.hidden[:G, :n].clone().flatten(0, 1)

    def graph_for(self, size: CacheSize, x: Tensor, attention_mask: Tensor | None) -> Graph | None:
        """Return the graph for this pass, after capturing it if it is new. None means that capturing failed."""
        key = (size, x.shape[1], attention_mask is not None)
        if key not in self.graphs:
            try:
                # Buffers made in inference mode could not be written to outside it.
                with torch.inference_mode(False), torch.no_grad(), torch.cuda.device(x.device):
                    graph = self.new_graph(size, x, attention_mask)
            except RuntimeError as error:  # this includes running out of memory
                self.failed = True
                self.drop_graphs()
                warnings.warn(f"a CUDA graph could not be captured, so decoding runs eagerly: {error}", stacklevel=1)
                return None
            self.graphs[key] = graph
        return self.graphs[key]

    def new_graph(self, size: CacheSize, x: Tensor, attention_mask: Tensor | None) -> Graph:
        """Capture a pass over blank buffers. Warming up really writes to them, so the caller's cache comes later."""
        self.loaded = None
        if len(self.graphs) >= MAX_GRAPHS:
            self.drop_graphs()
        G, n, P, _ = size
        _, T, W = x.shape
        shared, own = self.cache_buffers(size, like=x)
        buffers = Buffers(
            x=x.new_zeros(G, n, T, W),
            positions=torch.arange(P, P + T, device=x.device),
            attention_mask=None if attention_mask is None else torch.ones_like(attention_mask),
            padding=torch.zeros(G, n, dtype=torch.long, device=x.device),
            shared=shared,
            own=own,
        )

        def run() -> Tensor:
            hidden = self.eager(buffers.x.flatten(0, 1), buffers.positions, buffers.as_cache(), buffers.attention_mask)
            return hidden.unflatten(0, (G, n))

        if self.pool is None:
            self.pool = torch.cuda.graph_pool_handle()
        recording, hidden = capture(run, x.device, self.pool)
        self.captures += 1
        return Graph(recording, buffers, hidden)

    def cache_buffers(self, size: CacheSize, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return `Buffers.shared` and `Buffers.own`. If the arena is too small, it is replaced, and the graphs go."""
        config = self.eager.config
        C = 2 * config.num_hidden_layers
        G, n, P, S = size
        shared_shape = (C, G, config.kv_heads, P, config.head_size)
        own_shape = (C, G, n, config.kv_heads, S, config.head_size)
        boundary = math.prod(shared_shape)
        end = boundary + math.prod(own_shape)
        if self.arena is None or len(self.arena) < end:
            self.drop_graphs()
            self.arena = like.new_zeros(end)
        return self.arena[:boundary].view(shared_shape), self.arena[boundary:end].view(own_shape)

    def drop_graphs(self) -> None:
        """Free the graphs and their memory. A pool can't be used again once its last graph has gone."""
        self.graphs = {}
        self.pool = None
        self.arena = None
        self.loaded = None
