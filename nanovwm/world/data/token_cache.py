"""Each training clip's token ids, worked out once and kept on disk.

The folder is named after a hash of the tokenizer and of every pixel, so it can't be stale, and runs can share it.
It is cut into shards, each written whole by one rank, so a stopped run keeps those that it finished.
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ... import ranks
from ...formats.weights import replacing
from ...messages import InputError, progress
from .clips import Clips

VERSION = 1
SHARD_CLIPS, BATCH_CLIPS = 256, 32
DTYPE = np.dtype("<i4")


class TokenCache:
    def __init__(self, root: Path, clips: Clips, tokenizer: str, length: int) -> None:
        """`tokenizer` is a fingerprint of its config and weights, and `length` the tokens of a clip."""
        key = hashlib.sha256(f"{VERSION} {tokenizer} {clips.frames} {clips.stride} {clips.goal}".encode())
        key.update(clips.offsets.tobytes() + "".join(source.digest for source in clips.sources).encode())
        key.update(clips.pixels([0]).numpy().tobytes())  # a generated episode's digest doesn't say how it is drawn
        self.folder, self.clips, self.length = root / f"tokens-{key.hexdigest()[:24]}", clips, length

    def path(self, shard: int) -> Path:
        return self.folder / f"{shard:06d}.int32"

    def fill(self, tokenize: Callable[[Tensor], Tensor]) -> None:
        """Write the shards that are missing. Every rank must call this."""
        every = range(len(self.clips))
        shards = [every[first : first + SHARD_CLIPS] for first in every[::SHARD_CLIPS]]

        def missing() -> list[int]:
            sizes = [path.stat().st_size if path.exists() else 0 for path in map(self.path, range(len(shards)))]
            return [n for n, shard in enumerate(shards) if sizes[n] != len(shard) * self.length * DTYPE.itemsize]

        for number in progress(ranks.on_rank0(missing)[ranks.rank() :: ranks.world_size()], "tokenizing", "shard"):
            batches = (
                shards[number][first : first + BATCH_CLIPS] for first in range(0, len(shards[number]), BATCH_CLIPS)
            )
            ids = torch.cat([tokenize(self.clips.pixels(batch)).cpu() for batch in batches])
            with replacing(self.path(number)) as partial:
                partial.write_bytes(ids.numpy().astype(DTYPE).tobytes())
        ranks.all_gather(None)
        if ranks.world_size() > 1 and ranks.on_rank0(missing):
            raise InputError(f"the ranks don't all see {self.folder}. Set data.cache to a folder that they share.")

    def read(self, indices: Sequence[int]) -> Tensor:
        """Token ids [B, L]."""
        size = self.length * DTYPE.itemsize
        rows = [
            np.fromfile(self.path(i // SHARD_CLIPS), DTYPE, self.length, offset=i % SHARD_CLIPS * size) for i in indices
        ]
        return torch.from_numpy(np.stack(rows).astype(np.int64))
