"""A sliding window over a rollout's codes, for a model that was trained with `data.sliding`.

Such a model keeps its real context frames permanently, and takes only their looks from them: colours, textures and the
background. Where things are now, it reads from the first frames after the context, which are given, not predicted:

    first window    [context] [0] 1 2 3 4 5 6 7 8        [0] is the context frame again, as dynamics codes
    second window   [context] [6] [7] [8] 9 10 ... 14    the last `overlap` = 3 frames are carried over
    third window    [context] [12] [13] [14] 15 ...

So no predicted frame is ever decoded and encoded again, and errors in the pixels can't compound. The context's keys
and values are computed once. The carried frames are prefilled again, because their positions have changed. The first
C frames of a window get a zero action, as in training.

Shapes: G contexts, R rows (each context serves R / G adjacent ones), C context frames, K frames of overlap,
N codes per frame, A inputs of the action layer, W the transformer's width.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..models.dynamics import Sampler
from ..models.llama import KVCache, LayerCache
from .context import EncodedContext, repeat_rows


class Window(NamedTuple):
    """What is needed to begin a window. Its methods return a new one, so forks can share it."""

    context_cache: KVCache  # G rows that hold the context and nothing else
    codes: Tensor  # [G or R, K, N] the latest frames, newest last
    actions: Tensor  # [G or R, K, A] the actions that led to them

    @classmethod
    def first(cls, sampler: Sampler, context: EncodedContext, overlap: int) -> "Window":
        """Return the window of a rollout that has not made a step: its latest frames are the context itself."""
        past = sampler.start(context.codes, samples=1, frames=0)
        codes = context.codec.encode_future(context.frames, context.for_encoding)  # [G, C, N]
        G, C, _ = codes.shape
        codes = F.pad(codes, (0, 0, overlap - C, 0))  # fillers, which are pushed out before they can be carried
        A = 0 if sampler.action_linear is None else sampler.action_linear.in_features
        return cls(past.cache, codes, past.last.new_zeros(G, overlap, A))

    def advanced(self, codes: Tensor, action: Tensor | None) -> "Window":
        """Return the window after the frame `codes` [R, N], which `action` [R, A] led to."""
        R = len(codes)
        all_codes = torch.cat([repeat_rows(self.codes, R)[:, 1:], codes[:, None]], dim=1)
        actions = repeat_rows(self.actions, R)
        if action is not None:
            actions = torch.cat([actions[:, 1:], action[:, None]], dim=1)
        return Window(self.context_cache, all_codes, actions)

    def repeated(self, count: int) -> "Window":
        """Return the window with latest frames for each of `count` rows. The contexts stay shared."""
        return self._replace(codes=repeat_rows(self.codes, count), actions=repeat_rows(self.actions, count))

    def of_rows(self, count: int, rows: Tensor) -> "Window":
        """Return the window of `rows` alone, of `count` rows in all."""
        contexts = rows // (count // len(self.context_cache.layers[0].keys))
        layers = [LayerCache(layer.keys[contexts], layer.values[contexts]) for layer in self.context_cache.layers]
        whole = self.repeated(count)
        return Window(KVCache(layers), whole.codes[rows], whole.actions[rows])

    def with_rows(self, count: int, rows: Tensor, other: "Window") -> "Window":
        """Return a window of `count` rows, in which `rows` hold `other`."""

        def replaced(old: Tensor, new: Tensor) -> Tensor:
            return repeat_rows(old, count).index_copy(0, rows, new)

        layers = []
        for old, new in zip(self.context_cache.layers, other.context_cache.layers, strict=True):
            layers.append(LayerCache(replaced(old.keys, new.keys), replaced(old.values, new.values)))
        return Window(KVCache(layers), replaced(self.codes, other.codes), replaced(self.actions, other.actions))

    def prefill(self, sampler: Sampler, carried: int, capacity: int) -> Sampler.Past:
        """Return a decode state of the context and the latest `carried` frames, with room for `capacity` frames."""
        layout = sampler.layout
        embed = sampler.transformer.embed_tokens
        codes = embed(self.codes[:, -carried:] + layout.context_codes)  # [R, carried, N, W]
        R = len(codes)
        separators = embed.weight[layout.frame_separator].expand(R, carried, -1)
        if sampler.action_linear is not None:
            actions = self.actions[:, -carried:].clone()
            actions[:, : layout.context_frames] = 0
            separators = separators + sampler.action_linear(actions)
        x = torch.cat([separators[:, :, None], codes], dim=2).flatten(1, 2)  # [R, carried·(1 + N), W]

        cache = extended(self.context_cache, R, layout.length(capacity))
        past = Sampler.Past(cache, layout.length(0), unread=x[:, :0], last=codes[:, -1])
        _, past = sampler.read(past, x)
        return past


def extended(cache: KVCache, rows: int, length: int) -> KVCache:
    """Return a KV cache of `rows` rows that begins with the full `cache`, and has room for `length` tokens."""
    contexts, _, used, _ = cache.layers[0].keys.shape
    if rows > contexts:
        return cache.fork(rows // contexts, used, length)
    # With nothing to share, a copy is better than a fork: attention over one buffer is a single kernel.
    padding = (0, 0, 0, length - used)
    return KVCache([LayerCache(F.pad(layer.keys, padding), F.pad(layer.values, padding)) for layer in cache.layers])
