"""The encoded context of a rollout. A future frame's codes only have a meaning beside their own context frames.

Shapes: G contexts, R rows (each context serves R / G adjacent ones), C context frames, M codes per context frame,
N codes per future frame.
"""

from functools import cached_property

from torch import Tensor

from ..models.compressive_vq import Memory
from .codec import Codec


def repeat_rows(x: Tensor, rows: int) -> Tensor:
    """Expand `x` [G, ...] to [rows, ...], so that each row has its own copy of what it shared with its neighbours."""
    if len(x) == rows:
        return x
    return x.repeat_interleave(rows // len(x), dim=0)


class EncodedContext:
    """Context `frames` [G, C, 3, H, W] with their `codes` [G, C, M]. It is never changed, so forks can share it."""

    def __init__(self, codec: Codec, frames: Tensor, codes: Tensor | None = None) -> None:
        self.codec = codec
        self.frames = frames
        if codes is None:
            codes, _ = codec.encode_context(frames)
        self.codes = codes

    # The tokenizer's cross-attention keys and values are made on first use: many rollouts need neither set.
    @cached_property
    def for_decoding(self) -> Memory:
        _, memory = self.codec.decode_context(self.codes)
        return memory

    @cached_property
    def for_encoding(self) -> Memory:
        _, memory = self.codec.encode_context(self.frames)
        return memory

    def decode(self, codes: Tensor) -> Tensor:
        """Codes [R, N] to frames [R, 3, H, W]."""
        by_context = codes.unflatten(0, (len(self.frames), -1))  # [G, R / G, N]: decoded like the frames of a clip
        return self.codec.decode_future(by_context, self.for_decoding).flatten(0, 1)

    def encode(self, frames: Tensor) -> Tensor:
        """Frames [R, 3, H, W] to codes [R, N]."""
        by_context = frames.unflatten(0, (len(self.frames), -1))
        return self.codec.encode_future(by_context, self.for_encoding).flatten(0, 1)

    def with_rows(self, count: int, rows: Tensor, frames: Tensor) -> "EncodedContext":
        """Return a context for each of `count` rows, in which `rows` have the new context `frames`."""
        codes, _ = self.codec.encode_context(frames)

        def replaced(old: Tensor, new: Tensor) -> Tensor:
            return repeat_rows(old, count).index_copy(0, rows, repeat_rows(new, len(rows)))

        context = EncodedContext(self.codec, replaced(self.frames, frames), replaced(self.codes, codes))
        # In a batch of short episodes some row restarts at every step, so the others' contexts aren't decoded again.
        if "for_decoding" in vars(self):
            _, new_memory = self.codec.decode_context(codes)
            memory: Memory = {}
            for stage, (keys, values) in self.for_decoding.items():
                new_keys, new_values = new_memory[stage]
                memory[stage] = (replaced(keys, new_keys), replaced(values, new_values))
            context.for_decoding = memory
        return context
