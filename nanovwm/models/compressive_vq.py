"""iVideoGPT's compressive tokenizer: many codes for the context frames, a few for each future frame.

The context goes through a plain VQ model. A future frame goes through a second encoder and decoder that
attend to the context's features, so its codes need only say what changed.

    context -> encoder ------> quantize ------------> decoder ------> context
                  | features                             | features
    future  -> cond_encoder -> dynamics_quantize ---> cond_decoder -> future

The context's keys and values are projected once (a `Memory`), and all the frames and samples of a clip
query that one copy.

Shapes: B clips, C context frames, F future frames, M codes a context frame, N codes a future frame, d code size.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .vq import Decoder, Encoder, Quantized, Tap, VectorQuantizer, VQConfig, VQModel

HEADS = 4
Memory = dict[int, tuple[Tensor, Tensor]]  # stage number -> keys and values, each [B, HEADS, C·h·w, width / HEADS]


@dataclass(frozen=True)
class CompressiveVQConfig(VQConfig):
    num_dyn_embeddings: int = 8192
    context_length: int = 1
    resolution: int = 256
    max_att_resolution: int = 32
    patch_size: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.resolution > 4096 or self.context_length > 1024:
            raise ValueError("resolution is at most 4096, and context_length at most 1024")
        if self.resolution % (cell := self.downscale * self.patch_size):
            raise ValueError(f"resolution {self.resolution} must be a multiple of {cell}, the pixels across one patch")
        if any(width % HEADS for width in self.block_out_channels):
            raise ValueError(f"block_out_channels {list(self.block_out_channels)} must split into {HEADS} heads")

    @property
    def grid(self) -> int:
        return self.resolution // self.downscale


class CrossAttention(nn.Module):
    def __init__(self, width: int, side: int, context_length: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        self.att = nn.MultiheadAttention(width, HEADS)  # only holds the weights: we project keys and values apart
        self.q_norm = nn.GroupNorm(math.gcd(32, width), width)
        self.kv_norm = nn.GroupNorm(math.gcd(32, width), width)
        self.q_pos_emb = nn.Parameter(torch.zeros(side * side, width))
        self.kv_pos_emb = nn.Parameter(torch.zeros(context_length * side * side, width))
        nn.init.zeros_(self.att.out_proj.weight)

    def remember(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values of the context's `features` [B·C, width, h, w]."""
        length, width = self.kv_pos_emb.shape
        tokens = features.permute(0, 2, 3, 1).reshape(-1, length, width)  # joined first: the norm spans all frames
        tokens = self.kv_norm(tokens.mT).mT + self.kv_pos_emb
        both = F.linear(tokens, self.att.in_proj_weight[width:], self.att.in_proj_bias[width:])
        keys, values = both.unflatten(2, (2, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return keys, values

    def forward(self, x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """`x` is [B·F, width, h, w]. Queries don't see each other, so a clip's F frames form one long sequence."""
        width, dropout = x.shape[1], self.dropout if self.training else 0.0
        tokens = self.q_norm(x).flatten(2).mT + self.q_pos_emb
        queries = F.linear(tokens, self.att.in_proj_weight[:width], self.att.in_proj_bias[:width])
        queries = queries.reshape(len(keys), -1, HEADS, width // HEADS).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout)
        mixed = self.att.out_proj(mixed.transpose(1, 2).reshape(tokens.shape))
        return F.silu(x + F.dropout(mixed, dropout).mT.unflatten(2, x.shape[2:]))


class CrossAttentions(nn.ModuleList):
    """The cross-attention blocks of one stack. `sites` maps a stage number to its features' (width, side)."""

    def __init__(self, sites: dict[int, tuple[int, int]], context_length: int, dropout: float) -> None:
        blocks = {stage: CrossAttention(*site, context_length, dropout) for stage, site in sites.items()}
        super().__init__(blocks.values())
        self.at = blocks

    def writer(self, memory: Memory) -> Tap:
        """A tap for the context's stack that fills `memory`."""

        def tap(stage: int, x: Tensor) -> Tensor:
            if stage in self.at:
                memory[stage] = self.at[stage].remember(x)
            return x

        return tap

    def reader(self, memory: Memory) -> Tap:
        """A tap for the future's stack that attends to `memory`."""
        return lambda stage, x: self.at[stage](x, *memory[stage]) if stage in self.at else x


class CondEncoder(Encoder):
    def __init__(self, config: CompressiveVQConfig, dropout: float) -> None:
        super().__init__(replace(config, mid_block_add_attention=True))
        top, last = config.resolution // config.stem_stride, len(config.block_out_channels) - 1
        outputs = [(width, top >> min(i + 1, last)) for i, width in enumerate(config.block_out_channels)]
        sites = {i: site for i, site in enumerate(outputs) if site[1] <= config.max_att_resolution}
        self.cross_att_blocks = CrossAttentions(sites, config.context_length, dropout)


class CondDecoder(Decoder):
    def __init__(self, config: CompressiveVQConfig, dropout: float) -> None:
        super().__init__(replace(config, mid_block_add_attention=True))
        widths, last = config.block_out_channels[::-1], len(config.block_out_channels) - 1
        outputs = [(widths[0], config.grid)] + [(w, config.grid << min(i + 1, last)) for i, w in enumerate(widths)]
        sites = {i: site for i, site in enumerate(outputs) if i == 0 or site[1] <= config.max_att_resolution}
        self.cross_att_blocks = CrossAttentions(sites, config.context_length, dropout)


class Reconstruction(NamedTuple):
    frames: Tensor  # [B, C + F, 3, H, W], not clamped
    context: Quantized
    future: Quantized


class CompressiveVQ(VQModel):
    config: CompressiveVQConfig

    def __init__(self, config: CompressiveVQConfig, dropout: float = 0.0) -> None:
        super().__init__(config)
        patch = config.latent_channels * config.patch_size**2
        self.cond_encoder = CondEncoder(config, dropout)
        self.quant_linear = nn.Linear(patch, config.code_size)
        self.dynamics_quantize = VectorQuantizer(config.num_dyn_embeddings, config.code_size)
        self.post_quant_linear = nn.Linear(config.code_size, patch)
        self.cond_decoder = CondDecoder(config, dropout)

    def encode_context(self, frames: Tensor) -> tuple[Quantized, Memory]:
        """[B, C, 3, H, W] to codes [B, C, M], and the memory that `encode_future` needs."""
        memory: Memory = {}
        vectors, codes, latents, loss = self.encode(
            frames.flatten(0, 1), self.cond_encoder.cross_att_blocks.writer(memory)
        )
        shape = (*frames.shape[:2], self.config.grid**2)
        return Quantized(vectors.reshape(*shape, -1), codes.reshape(shape), latents, loss), memory

    def encode_future(self, frames: Tensor, memory: Memory) -> Quantized:
        """[B, F, 3, H, W] to codes [B, F, N]."""
        p, side = self.config.patch_size, self.config.grid // self.config.patch_size
        latents = self.cond_encoder(frames.flatten(0, 1), self.cond_encoder.cross_att_blocks.reader(memory))
        patches = latents.unflatten(2, (side, p)).unflatten(4, (side, p)).permute(0, 2, 4, 3, 5, 1)
        return self.dynamics_quantize(self.quant_linear(patches.reshape(*frames.shape[:2], side * side, -1)))

    def decode_context(self, vectors: Tensor) -> tuple[Tensor, Memory]:
        """[B, C, M, d] to frames [B, C, 3, H, W], and the memory that `decode_future` needs."""
        memory: Memory = {}
        grid = vectors.flatten(0, 1).unflatten(1, (self.config.grid, -1))
        frames = self.decode(grid, self.cond_decoder.cross_att_blocks.writer(memory))
        return frames.unflatten(0, vectors.shape[:2]), memory

    def decode_future(self, vectors: Tensor, memory: Memory) -> Tensor:
        """[B, F, N, d] to frames [B, F, 3, H, W]."""
        p, grid = self.config.patch_size, self.config.grid
        patches = self.post_quant_linear(vectors).view(-1, grid // p, grid // p, p, p, self.config.latent_channels)
        latents = patches.transpose(2, 3).reshape(len(patches), grid, grid, -1).permute(0, 3, 1, 2)
        frames = self.cond_decoder(latents, self.cond_decoder.cross_att_blocks.reader(memory))
        return frames.unflatten(0, vectors.shape[:2])

    def forward(self, clip: Tensor) -> Reconstruction:
        """Encode and decode `clip` [B, C + F, 3, H, W]."""
        context, memory = self.encode_context(clip[:, : self.config.context_length])
        future = self.encode_future(clip[:, self.config.context_length :], memory)
        frames, memory = self.decode_context(context.vectors)
        return Reconstruction(torch.cat([frames, self.decode_future(future.vectors, memory)], 1), context, future)
