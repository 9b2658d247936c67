"""Frames to codes and back for inference, beside the context frames without which a code means nothing.

The tokenizer runs on a few frames at a time here, so memory stays bounded whatever the batch. A `Memory` is the
context's cross-attention keys and values, which future frames are encoded and decoded against (compressive_vq.py).

Shapes: G contexts, R rows (each context serves R / G adjacent ones), C context frames, F future frames, M codes per
context frame, N codes per future frame.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .compressive_vq import CompressiveVQ, Memory
from .dynamics import Past, TokenLayout
from .vq import without_tf32

# The most elements in the widest feature map of one forward pass. On a CPU they should fit in the processor's cache.
BUDGET = {"cpu": 1 << 21, "other": 1 << 26}


@dataclass
class Context:
    """G encoded contexts. They never change, so forks share them. What is None is filled in when first needed."""

    frames: Tensor  # [G, C, 3, H, W]
    codes: Tensor  # [G, C, M]
    encoder_memory: Memory
    decoder_memory: Memory | None = None
    prefilled: Past | None = None  # the transformer's state after `codes`, which every sliding window begins from

    @classmethod
    @without_tf32()
    def of(cls, tokenizer: CompressiveVQ, frames: Tensor) -> "Context":
        """Encode the context `frames` [G, C, 3, H, W]."""
        return cls(frames, *encode_context(tokenizer, frames))

    @without_tf32()
    def encode(self, tokenizer: CompressiveVQ, frames: Tensor) -> Tensor:
        """Return the codes [R, N] of future `frames` [R, 3, H, W]."""
        by_context = frames.unflatten(0, (len(self.codes), -1))  # [G, R / G, 3, H, W], like the frames of G clips
        return encode_future(tokenizer, by_context, self.encoder_memory).flatten(0, 1)

    def decode(self, tokenizer: CompressiveVQ, codes: Tensor) -> Tensor:
        """Return the frames [R, 3, H, W] of future `codes` [R, N]."""
        if self.decoder_memory is None:
            _, self.decoder_memory = decode_context(tokenizer, self.codes)
        by_context = codes.unflatten(0, (len(self.codes), -1))
        return decode_future(tokenizer, by_context, self.decoder_memory).flatten(0, 1)

    def with_rows(self, tokenizer: CompressiveVQ, total: int, rows: Tensor, other: "Context") -> "Context":
        """Return a context for each of `total` rows, in which those with indices `rows` have `other`."""

        def replaced(old: Tensor, new: Tensor) -> Tensor:
            return replace_rows(old, total, rows, new)

        encoder_memory = combined(replaced, self.encoder_memory, other.encoder_memory)
        context = Context(replaced(self.frames, other.frames), replaced(self.codes, other.codes), encoder_memory)
        # In a batch of short episodes some row restarts at every step, so the others' contexts aren't decoded again.
        if self.decoder_memory is not None:
            _, new_memory = decode_context(tokenizer, other.codes)
            context.decoder_memory = combined(replaced, self.decoder_memory, new_memory)
        return context


def tokenize(tokenizer: CompressiveVQ, clips: Tensor, exact: bool = True) -> Tensor:
    """Return the token ids [G, L] of `clips` [G, C + F, 3, H, W]. F may be 0.

    Unless `exact`, convolutions may use a GPU's tensor cores, and a few codes may then differ from a CPU's.
    """
    layout = TokenLayout.of(tokenizer.config)
    C = layout.context_frames
    with without_tf32(convolutions=exact):  # the search for the nearest code is a matmul, and stays in float32
        context, memory = encode_context(tokenizer, clips[:, :C])
        future = context.new_zeros(len(clips), 0, layout.frame_tokens)
        if clips.shape[1] > C:
            future = encode_future(tokenizer, clips[:, C:], memory)
    return layout.join(context, future)


def detokenize(tokenizer: CompressiveVQ, ids: Tensor) -> Tensor:
    """Return the clips [G, C + F, 3, H, W] that the token `ids` [G, L] stand for."""
    context, future = TokenLayout.of(tokenizer.config).split(ids)
    frames, memory = decode_context(tokenizer, context)
    if future.numel() == 0:
        return frames
    return torch.cat([frames, decode_future(tokenizer, future, memory)], dim=1)


def encode_context(tokenizer: CompressiveVQ, frames: Tensor) -> tuple[Tensor, Memory]:
    """Return the codes [G, C, M] of context `frames` [G, C, 3, H, W], and the encoder's memory of them."""

    def encode(chunk: Tensor) -> tuple[Tensor, Memory]:
        quantized, memory = tokenizer.encode_context(chunk)
        return quantized.codes, memory

    return over_contexts(tokenizer, encode, frames)


def encode_future(tokenizer: CompressiveVQ, frames: Tensor, memory: Memory) -> Tensor:
    """Return the codes [G, F, N] of future `frames` [G, F, 3, H, W]."""

    return over_futures(tokenizer, tokenizer.future_codes, frames, memory)


def decode_context(tokenizer: CompressiveVQ, codes: Tensor) -> tuple[Tensor, Memory]:
    """Return the frames [G, C, 3, H, W] of context `codes` [G, C, M], and the decoder's memory of them."""
    frames, memory = over_contexts(tokenizer, tokenizer.decode_context, tokenizer.quantize.embedding(codes))
    return frames.clamp(0, 1), memory


def decode_future(tokenizer: CompressiveVQ, codes: Tensor, memory: Memory) -> Tensor:
    """Return the frames [G, F, 3, H, W] of future `codes` [G, F, N]."""
    frames = over_futures(tokenizer, tokenizer.future_frames, codes, memory)
    return frames.clamp(0, 1).contiguous()


def over_contexts(
    tokenizer: CompressiveVQ, run: Callable[[Tensor], tuple[Tensor, Memory]], x: Tensor
) -> tuple[Tensor, Memory]:
    """Call `run` on chunks of `x` [G, C, ...], and join its results. A context is never split."""
    contexts_per_pass = max(1, frames_per_pass(tokenizer, x) // x.shape[1])
    outputs, memories = zip(*map(run, x.split(contexts_per_pass)), strict=True)
    return torch.cat(outputs), combined(lambda *parts: torch.cat(parts), *memories)


def over_futures(
    tokenizer: CompressiveVQ, run: Callable[[Tensor, Memory], Tensor], x: Tensor, memory: Memory
) -> Tensor:
    """Call `run` on chunks of `x` [G, F, ...], each with its own contexts' memory, and join its results."""
    frames = frames_per_pass(tokenizer, x)
    contexts_per_pass = max(1, frames // x.shape[1])
    outputs = []
    for first in range(0, len(x), contexts_per_pass):
        own = slice(first, first + contexts_per_pass)
        own_memory = {stage: (keys[own], values[own]) for stage, (keys, values) in memory.items()}
        chunks = x[own].split(frames, dim=1)  # a long clip takes several passes
        outputs.append(torch.cat([run(chunk, own_memory) for chunk in chunks], dim=1))
    return torch.cat(outputs)


def frames_per_pass(tokenizer: CompressiveVQ, x: Tensor) -> int:
    config = tokenizer.config
    elements_per_frame = config.block_out_channels[0] * math.prod(config.size_at(config.stem_stride))
    return max(1, BUDGET["cpu" if x.is_cpu else "other"] // elements_per_frame)


def combined(function: Callable[..., Tensor], *memories: Memory) -> Memory:
    """Return the memory that has `function` of the `memories`' keys, and of their values, at each stage."""
    result: Memory = {}
    for stage in memories[0]:
        keys, values = zip(*(memory[stage] for memory in memories), strict=True)
        result[stage] = (function(*keys), function(*values))
    return result


def repeat_rows(x: Tensor, rows: int) -> Tensor:
    """Expand `x` [G, ...] to [rows, ...], so that each row has its own copy of what it shared with its neighbours."""
    if len(x) == rows:
        return x
    return x.repeat_interleave(rows // len(x), dim=0)


def replace_rows(old: Tensor, total: int, rows: Tensor, new: Tensor) -> Tensor:
    """Return `old` expanded to [total, ...], with `new`, expanded likewise, at the indices `rows`."""
    return repeat_rows(old, total).index_copy(0, rows, repeat_rows(new, len(rows)))
