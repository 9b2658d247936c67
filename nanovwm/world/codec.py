"""Run the tokenizer a few frames at a time, so that memory doesn't grow with the batch or the samples.

Shapes are those of models/compressive_vq.py.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from ..models.compressive_vq import CompressiveVQ, Memory

# The elements of the widest feature map in one pass. Small on a CPU, where they should stay in the cache.
BUDGET = {"cpu": 1 << 21, "other": 1 << 26}


class Codec:
    def __init__(self, tokenizer: CompressiveVQ) -> None:
        self.tokenizer, config = tokenizer, tokenizer.config
        elements = config.block_out_channels[0] * (config.resolution // config.stem_stride) ** 2
        self.frames_a_pass = max(1, BUDGET["cpu" if tokenizer.quant_linear.weight.is_cpu else "other"] // elements)

    def over_context(self, run: Callable[[Tensor], tuple[Tensor, Memory]], x: Tensor) -> tuple[Tensor, Memory]:
        outputs, memories = zip(*map(run, x.split(max(1, self.frames_a_pass // x.shape[1]))), strict=True)
        memory = {
            stage: (torch.cat([m[stage][0] for m in memories]), torch.cat([m[stage][1] for m in memories]))
            for stage in memories[0]
        }
        return torch.cat(outputs), memory

    def over_future(self, run: Callable[[Tensor, Memory], Tensor], x: Tensor, memory: Memory) -> Tensor:
        clips, outputs = max(1, self.frames_a_pass // x.shape[1]), []
        for first in range(0, len(x), clips):
            rows = slice(first, first + clips)
            theirs = {stage: (keys[rows], values[rows]) for stage, (keys, values) in memory.items()}
            outputs.append(torch.cat([run(piece, theirs) for piece in x[rows].split(self.frames_a_pass, 1)], 1))
        return torch.cat(outputs)

    def encode_context(self, frames: Tensor) -> tuple[Tensor, Memory]:
        def run(piece: Tensor) -> tuple[Tensor, Memory]:
            quantized, memory = self.tokenizer.encode_context(piece)
            return quantized.codes, memory

        return self.over_context(run, frames)

    def encode_future(self, frames: Tensor, memory: Memory) -> Tensor:
        return self.over_future(lambda piece, theirs: self.tokenizer.encode_future(piece, theirs).codes, frames, memory)

    def decode_context(self, codes: Tensor) -> tuple[Tensor, Memory]:
        frames, memory = self.over_context(self.tokenizer.decode_context, self.tokenizer.quantize.embedding(codes))
        return frames.clamp(0, 1), memory

    def decode_future(self, codes: Tensor, memory: Memory) -> Tensor:
        vectors = self.tokenizer.dynamics_quantize.embedding(codes)
        return self.over_future(self.tokenizer.decode_future, vectors, memory).clamp(0, 1).contiguous()

    def encode(self, clip: Tensor) -> tuple[Tensor, Tensor]:
        """[B, C + F, 3, H, W] to context codes [B, C, M] and future codes [B, F, N]."""
        config = self.tokenizer.config
        context, memory = self.encode_context(clip[:, : config.context_length])
        if clip.shape[1] == config.context_length:
            return context, context.new_zeros(len(clip), 0, (config.grid // config.patch_size) ** 2)
        return context, self.encode_future(clip[:, config.context_length :], memory)

    def decode(self, context: Tensor, future: Tensor) -> Tensor:
        frames, memory = self.decode_context(context)
        return torch.cat([frames, self.decode_future(future, memory)], 1) if future.shape[1] else frames
