"""A disk cache of each training clip's token ids, so that the frozen tokenizer runs only once per clip.

The cache's folder is named after a hash of the tokenizer and of every pixel, so it can't be stale, and runs can share
it. It is split into shards. Each is written atomically by one rank, so a stopped run keeps the shards it finished.

Shapes: B clips, L tokens per clip.
"""

import math
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ... import ranks
from ...data.identity import hash_of
from ...formats.atomic import replacing
from ...formats.weights import digest
from ...messages import InputError, progress
from ...models.compressive_vq import CompressiveVQ
from ...models.dynamics import TokenLayout
from .cache import hold
from .clips import OWN_CONTEXT, Clips, SlidingClips
from .dataset import Mixture

VERSION = 1  # of the file format; it is part of the cache key
SHARD_CLIPS = 256
BATCH_CLIPS = 32  # clips that are tokenized at once
DTYPE = np.dtype("<i4")


class TokenCache:
    def __init__(self, root: Path, clips: Clips, tokenizer: str, length: int) -> None:
        """`tokenizer` is a fingerprint of the tokenizer's config and weights, and `length` is L."""
        key: list[object] = [f"{VERSION} {tokenizer} {clips.frames} {clips.stride} {clips.goal}", clips.offsets]
        if clips.start_every > 1:
            key.append(f"every {clips.start_every}")
        if clips.starts is not None:
            key.append(clips.starts)
        if isinstance(clips, SlidingClips):
            key.append(f"sliding {clips.context} {OWN_CONTEXT}")
        key += [source.cache_key for source in clips.sources]
        # A generated episode's key covers its positions, but not how they are rendered. One clip's pixels do.
        key.append(clips.pixels([0]).numpy())
        self.folder = root / f"tokens-{hash_of(*key)}"
        self.clips = clips
        self.length = length

    def path(self, shard: int) -> Path:
        return self.folder / f"{shard:06d}.int32"

    def fill(self, tokenize: Callable[[Tensor], Tensor]) -> None:
        """Write the missing shards, dividing them among the ranks. Every rank must call this.

        `tokenize` maps pixels [B, T, 3, H, W] to token ids [B, L].
        """
        hold(self.folder.parent)
        with suppress(OSError):  # the folder may be new, or read-only
            os.utime(self.folder)  # tokens that no run has used for a month are deleted
        missing = ranks.on_rank0(self._missing_shards)  # one rank looks, so that all divide the same list
        own_shards = missing[ranks.rank() :: ranks.world_size()]
        for shard in progress(own_shards, "tokenizing", "shard"):
            self._write_shard(shard, tokenize)
        ranks.all_gather(None)  # a barrier
        if ranks.world_size() > 1 and ranks.on_rank0(self._missing_shards):
            raise InputError(f"the ranks don't all see {self.folder}. Set data.cache to a folder that they share.")

    def read(self, indices: Sequence[int]) -> Tensor:
        """Return the token ids [B, L] of these clips."""
        clip_bytes = self.length * DTYPE.itemsize
        rows = []
        for index in indices:
            shard, row = divmod(index, SHARD_CLIPS)
            rows.append(np.fromfile(self.path(shard), DTYPE, count=self.length, offset=row * clip_bytes))
        return torch.from_numpy(np.stack(rows).astype(np.int64))

    def missing_clips(self) -> int:
        return sum(len(self._clips_in(shard)) for shard in self._missing_shards())

    def _clips_in(self, shard: int) -> range:
        start = shard * SHARD_CLIPS
        return range(start, min(start + SHARD_CLIPS, len(self.clips)))

    def _missing_shards(self) -> list[int]:
        """Return the shards whose file is absent or has the wrong size."""
        missing = []
        for shard in range(math.ceil(len(self.clips) / SHARD_CLIPS)):
            path = self.path(shard)
            expected_bytes = len(self._clips_in(shard)) * self.length * DTYPE.itemsize
            if not path.exists() or path.stat().st_size != expected_bytes:
                missing.append(shard)
        return missing

    def _write_shard(self, shard: int, tokenize: Callable[[Tensor], Tensor]) -> None:
        indices = self._clips_in(shard)
        batches = []
        for start in range(0, len(indices), BATCH_CLIPS):
            pixels = self.clips.pixels(indices[start : start + BATCH_CLIPS])
            batches.append(tokenize(pixels).cpu())
        ids = torch.cat(batches).numpy().astype(DTYPE)
        with replacing(self.path(shard)) as temporary:
            temporary.write_bytes(ids.tobytes())


def fill_caches(
    mixture: Mixture, tokenizer: CompressiveVQ, tokenize: Callable[[Tensor], Tensor], reads: int
) -> dict[str, TokenCache]:
    """Tokenize every training clip that an earlier run hasn't, and return each data set's cache by name.

    Return none if that is no less work than tokenizing the `reads` clips that the run will read, as they come. Nor are
    there any if episodes are decoded on demand, since the first step would wait for them all.
    """
    if any(dataset.on_demand for dataset in mixture.datasets):
        return {}
    layout = TokenLayout.of(tokenizer.config)
    fingerprint = f"{tokenizer.config} {digest(tokenizer.state_dict())}"
    caches = {}
    for dataset in mixture.datasets:
        root = Path(dataset.config.cache).expanduser()
        length = layout.length(dataset.train.frames - layout.context_frames)
        caches[dataset.name] = TokenCache(root, dataset.train, fingerprint, length)
    if ranks.on_rank0(lambda: sum(cache.missing_clips() for cache in caches.values())) >= reads:
        return {}
    for cache in caches.values():
        cache.fill(tokenize)
    return caches
