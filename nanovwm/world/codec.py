"""Frames to codes and back for inference. The tokenizer runs on a few frames at a time, so memory stays bounded.

A `Memory` is the context's cross-attention keys and values, which future frames are encoded and decoded against.

Shapes: B clips, C context frames, F future frames, M codes per context frame, N codes per future frame.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..devices import without_tf32
from ..models.compressive_vq import CompressiveVQ, Memory

# The most elements in the widest feature map of one forward pass. On a CPU they should fit in the processor's cache.
BUDGET = {"cpu": 1 << 21, "other": 1 << 26}


class Codec:
    def __init__(self, tokenizer: CompressiveVQ) -> None:
        self.tokenizer = tokenizer
        config = tokenizer.config
        elements_per_frame = config.block_out_channels[0] * math.prod(config.size_at(config.stem_stride))
        budget = BUDGET["cpu" if tokenizer.quant_linear.weight.is_cpu else "other"]
        self.frames_a_pass = max(1, budget // elements_per_frame)

    @without_tf32()
    def encode_context(self, frames: Tensor) -> tuple[Tensor, Memory]:
        """Frames [B, C, 3, H, W] to codes [B, C, M], and the memory that `encode_future` needs."""

        def run(chunk: Tensor) -> tuple[Tensor, Memory]:
            quantized, memory = self.tokenizer.encode_context(chunk)
            return quantized.codes, memory

        return self.over_context(run, frames)

    @without_tf32()
    def encode_future(self, frames: Tensor, memory: Memory) -> Tensor:
        """Frames [B, F, 3, H, W] to codes [B, F, N]."""

        def run(chunk: Tensor, chunk_memory: Memory) -> Tensor:
            return self.tokenizer.encode_future(chunk, chunk_memory).codes

        return self.over_future(run, frames, memory)

    def decode_context(self, codes: Tensor) -> tuple[Tensor, Memory]:
        """Codes [B, C, M] to frames [B, C, 3, H, W] in 0..1, and the memory that `decode_future` needs."""
        vectors = self.tokenizer.quantize.embedding(codes)
        frames, memory = self.over_context(self.tokenizer.decode_context, vectors)
        return frames.clamp(0, 1), memory

    def decode_future(self, codes: Tensor, memory: Memory) -> Tensor:
        """Codes [B, F, N] to frames [B, F, 3, H, W] in 0..1."""
        vectors = self.tokenizer.dynamics_quantize.embedding(codes)
        frames = self.over_future(self.tokenizer.decode_future, vectors, memory)
        return frames.clamp(0, 1).contiguous()

    def encode(self, clip: Tensor) -> tuple[Tensor, Tensor]:
        """A clip [B, C + F, 3, H, W] to context codes [B, C, M] and future codes [B, F, N]. F may be 0."""
        config = self.tokenizer.config
        context, memory = self.encode_context(clip[:, : config.context_length])
        if clip.shape[1] == config.context_length:
            return context, context.new_zeros(len(clip), 0, math.prod(config.future_grid))
        return context, self.encode_future(clip[:, config.context_length :], memory)

    def decode(self, context: Tensor, future: Tensor) -> Tensor:
        """The inverse of `encode`."""
        frames, memory = self.decode_context(context)
        if future.shape[1] == 0:
            return frames
        return torch.cat([frames, self.decode_future(future, memory)], dim=1)

    def over_context(self, run: Callable[[Tensor], tuple[Tensor, Memory]], x: Tensor) -> tuple[Tensor, Memory]:
        """Call `run` on chunks of clips of `x` [B, C, ...], and join its results. A context is never split."""
        clips_per_pass = max(1, self.frames_a_pass // x.shape[1])
        outputs, memories = zip(*map(run, x.split(clips_per_pass)), strict=True)
        memory: Memory = {}
        for stage in memories[0]:
            keys, values = zip(*(part[stage] for part in memories), strict=True)
            memory[stage] = (torch.cat(keys), torch.cat(values))
        return torch.cat(outputs), memory

    def over_future(self, run: Callable[[Tensor, Memory], Tensor], x: Tensor, memory: Memory) -> Tensor:
        """Call `run` on chunks of `x` [B, F, ...], each with its own clips' memory, and join its results."""
        clips_per_pass = max(1, self.frames_a_pass // x.shape[1])
        outputs = []
        for first in range(0, len(x), clips_per_pass):
            clips = slice(first, first + clips_per_pass)
            chunk_memory = {stage: (keys[clips], values[clips]) for stage, (keys, values) in memory.items()}
            chunks = x[clips].split(self.frames_a_pass, dim=1)  # a long clip takes several passes
            outputs.append(torch.cat([run(chunk, chunk_memory) for chunk in chunks], dim=1))
        return torch.cat(outputs)
