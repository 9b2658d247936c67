"""iVideoGPT's compressive video tokenizer: many codes for each context frame, and few for each future frame.

A clip's first frames are its context: what a world model is given. The rest are its future: what it has to predict.
Context frames go through an ordinary VQGAN (vq.py), which turns each into a grid of codes, that is, of indices into a
learned codebook. Future frames go through a second, conditional encoder and decoder, which cross-attend to the
context's feature maps. The appearance of the scene comes from there, so a future frame's codes need only say what has
changed. They have a codebook of their own, the dynamics codebook, and mean nothing without their context.

    context frames -> encoder ------> quantize ------------> decoder ------> context frames
                         | encoder memory                       | decoder memory
                         v                                      v
    future frames --> cond_encoder -> dynamics_quantize ---> cond_decoder -> future frames

Design choices:
- A future frame gets one code for each `patch_size`×`patch_size` patch of its latents. With 16×16 latents and patches
  of 4×4, a context frame has 256 codes and a future frame has 16.
- Future frames don't attend to each other, so they can be encoded and decoded one at a time or all at once.
- The context's feature maps are projected to keys and values once, and kept in a `Memory`. All the future frames of a
  clip attend to that one copy. There are two memories, and they are not interchangeable: the encoder's is computed
  from the context's pixels, and the decoder's from the context's codes.
- Cross-attention is wired in through taps. vq.py's `Encoder` and `Decoder` are stacks of numbered stages, and after
  each they run `x = tap(stage, x)`. The context's stack is given a tap that writes the memory, and the future's stack
  a tap that attends to it. So all four stacks run the same `forward`.
- Submodules and config keys are named as in iVideoGPT's published checkpoints.
- Three options go beyond those. `fsq_levels` replaces both codebooks with FSQ. `subtract_background` has the networks
  see and draw only what differs from one fixed image. Otherwise a still scene dominates every activation, the decoder
  gets most of the way by drawing that scene whatever the codes, and a small moving object is soon erased.
  `keypoints` adds codes that say where things are (keypoints.py). They follow the grid's, and the decoder sees both.

Shapes: B clips, C context frames, F future frames, H×W pixels, M codes per context frame, N codes per future frame,
d the size of a codebook vector (`code_size`). A stage's feature map has `width` channels and h×w positions.
From vq.py: the first stage is `stem_stride` times smaller than the frame, and the last `downscale` times.
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .vq import Decoder, Encoder, FiniteScalarQuantizer, Quantized, Tap, VectorQuantizer, VQConfig, VQModel

if TYPE_CHECKING:
    from .keypoints import Keypoints

HEADS = 4  # of every cross-attention block
FOREGROUND_GAIN = 4  # brings differences from the background to about the size that a new layer expects

# For each stage that has cross-attention, the context's keys and values: both [B, HEADS, C·h·w, width / HEADS].
Memory = dict[int, tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class CompressiveVQConfig(VQConfig):
    """The inherited fields size both pairs of encoder and decoder. `num_vq_embeddings` sizes the context's codebook."""

    num_dyn_embeddings: int = 8192  # vectors in the dynamics codebook
    context_length: int = 1  # C
    resolution: int | tuple[int, ...] = 256  # the side of a square frame, or (H, W)
    max_att_resolution: int = 32  # stages whose h or w is at most this have cross-attention; it is costly if larger
    patch_size: int = 4  # the side of the patch of latents that becomes one future code
    fsq_levels: tuple[int, ...] = ()  # if set, it decides both codebooks' sizes and vq_embed_dim
    subtract_background: bool = False
    keypoints: int | None = None  # in each view
    views: int = 1  # the cameras that share a frame's height. Only keypoints tell them apart

    def __post_init__(self) -> None:
        levels = tuple(self.fsq_levels)
        object.__setattr__(self, "fsq_levels", levels)  # JSON gives a list, and the dataclass is frozen
        if levels:
            if any(type(count) is not int or count < 2 for count in levels) or math.prod(levels) > 1 << 18:
                raise ValueError(f"fsq_levels {list(levels)} must be integers from 2, whose product is at most 262,144")
            object.__setattr__(self, "num_vq_embeddings", math.prod(levels))
            object.__setattr__(self, "num_dyn_embeddings", math.prod(levels))
            object.__setattr__(self, "vq_embed_dim", len(levels))
        super().__post_init__()
        sides = self.resolution if isinstance(self.resolution, list | tuple) else [self.resolution] * 2
        if len(sides) != 2 or any(type(side) is not int or side < 1 for side in sides):
            raise ValueError(f"resolution must be a positive integer, or [height, width], not {self.resolution!r}")
        H, W = self.frame_size
        object.__setattr__(self, "resolution", H if H == W else (H, W))
        if max(H, W) > 4096 or self.context_length > 1024:  # so that a damaged config is refused at once
            raise ValueError("resolution is at most 4096, and context_length at most 1024")
        patch_pixels = self.downscale * self.patch_size
        if H % patch_pixels != 0 or W % patch_pixels != 0:
            raise ValueError(
                f"resolution {self.resolution} must be a multiple of {patch_pixels}, the pixels across one patch"
            )
        if any(width % HEADS != 0 for width in self.block_out_channels):
            raise ValueError(f"block_out_channels {list(self.block_out_channels)} must split into {HEADS} heads")
        if self.keypoints and not (self.subtract_background and levels):
            raise ValueError("keypoints need subtract_background and fsq_levels")
        if self.keypoints and (self.views * self.keypoints > 1024 or H % (self.views * self.keypoint_cell) != 0):
            raise ValueError(
                f"views must be multiples of {self.keypoint_cell} high, with at most 1024 keypoints in all"
            )

    @property
    def keypoint_cell(self) -> int:
        """The side in pixels of the cells in which keypoints are found: those of a decoder's first upsampling."""
        return max(self.downscale // 2, self.stem_stride)

    @property
    def frame_size(self) -> tuple[int, int]:
        """(H, W)."""
        return as_pair(self.resolution)

    def size_at(self, stride: int) -> tuple[int, int]:
        """Return the (h, w) of a feature map that is `stride` times smaller than the frame."""
        H, W = self.frame_size
        return H // stride, W // stride

    @property
    def context_grid(self) -> tuple[int, int]:
        """The rows and columns of a context frame's M codes. Both encoders' latents have this size."""
        return self.size_at(self.downscale)

    @property
    def future_grid(self) -> tuple[int, int]:
        """The rows and columns of a future frame's codes, not counting any keypoints."""
        return self.size_at(self.downscale * self.patch_size)

    @property
    def future_codes(self) -> int:
        """N."""
        return math.prod(self.future_grid) + self.views * (self.keypoints or 0)


def as_pair(size: int | tuple[int, ...]) -> tuple[int, int]:
    height, width = (size, size) if isinstance(size, int) else size
    return height, width


class CrossAttention(nn.Module):
    """Attention from future frames' feature maps to the context's. `side` is that of square maps, or (h, w)."""

    def __init__(self, width: int, side: int | tuple[int, int], context_length: int, dropout: float) -> None:
        super().__init__()
        h, w = as_pair(side)
        self.dropout = dropout
        # This is never called, as it would project the keys and values on every call. It holds the weights under the
        # checkpoints' names. Its in_proj_weight [3·width, width] stacks the query, key and value projections.
        self.att = nn.MultiheadAttention(width, HEADS)
        groups = math.gcd(32, width)  # 32, or fewer if that doesn't divide the width
        self.q_norm = nn.GroupNorm(groups, width)
        self.kv_norm = nn.GroupNorm(groups, width)
        self.q_pos_emb = nn.Parameter(torch.zeros(h * w, width))
        self.kv_pos_emb = nn.Parameter(torch.zeros(context_length * h * w, width))
        nn.init.zeros_(self.att.out_proj.weight)  # so the context has no effect at the start of training

    def remember(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys and values [B, HEADS, C·h·w, width / HEADS] of context `features` [B·C, width, h, w]."""
        length, width = self.kv_pos_emb.shape
        # A clip's context frames are joined before the norm, so its statistics cover all of them.
        tokens = features.permute(0, 2, 3, 1).reshape(-1, length, width)  # [B, C·h·w, width]
        tokens = self.kv_norm(tokens.mT).mT  # GroupNorm takes channels first
        tokens = tokens + self.kv_pos_emb
        kv_weight = self.att.in_proj_weight[width:]
        kv_bias = self.att.in_proj_bias[width:]
        kv = F.linear(tokens, kv_weight, kv_bias)  # [B, C·h·w, 2·width]
        kv = kv.unflatten(2, (2, HEADS, -1))  # [B, C·h·w, 2, HEADS, width / HEADS]
        keys, values = kv.permute(2, 0, 3, 1, 4)
        return keys, values

    def forward(self, x: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Return future features `x` [B·F, width, h, w], updated by attending to what `remember` returned."""
        clips = len(keys)
        width = x.shape[1]
        dropout = self.dropout if self.training else 0.0

        tokens = self.q_norm(x).flatten(2).mT  # [B·F, h·w, width]
        tokens = tokens + self.q_pos_emb
        q_weight = self.att.in_proj_weight[:width]
        q_bias = self.att.in_proj_bias[:width]
        queries = F.linear(tokens, q_weight, q_bias)
        # Queries don't affect each other, so a clip's F frames can form one long sequence. The keys and values then
        # need no copy for each frame.
        queries = queries.reshape(clips, -1, HEADS, width // HEADS).transpose(1, 2)  # [B, HEADS, F·h·w, width / HEADS]

        attended = F.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout)
        attended = attended.transpose(1, 2).reshape(tokens.shape)  # [B·F, h·w, width]
        branch = self.att.out_proj(attended)
        branch = F.dropout(branch, dropout, self.training)
        branch = branch.mT.unflatten(2, x.shape[2:])  # [B·F, width, h, w]
        return F.silu(x + branch)  # the published weights were trained with this SiLU on the sum


class CrossAttentions(nn.ModuleList):
    """The cross-attention blocks of a conditional encoder or decoder, and the two taps that use them.

    `sites` maps the number of each stage that gets a block to the width and the (h, w) of that stage's output.
    """

    def __init__(self, sites: dict[int, tuple[int, tuple[int, int]]], context_length: int, dropout: float) -> None:
        blocks = {}
        for stage, (width, size) in sites.items():
            blocks[stage] = CrossAttention(width, size, context_length, dropout)
        super().__init__(blocks.values())  # checkpoints number the blocks 0, 1, 2..., whichever stages they are at
        self.at = blocks  # the same blocks, by stage number

    def writer(self, memory: Memory) -> Tap:
        """Return the tap for the context's stack. It fills `memory`, and leaves the feature maps as they are."""

        def tap(stage: int, x: Tensor) -> Tensor:
            if stage in self.at:
                memory[stage] = self.at[stage].remember(x)
            return x

        return tap

    def reader(self, memory: Memory) -> Tap:
        """Return the tap for the future's stack. It updates the feature maps by attending to `memory`."""

        def tap(stage: int, x: Tensor) -> Tensor:
            if stage not in self.at:
                return x
            keys, values = memory[stage]
            return self.at[stage](x, keys, values)

        return tap


class CondEncoder(Encoder):
    """The future frames' encoder: an `Encoder` that also holds cross-attention blocks, which run in its tap."""

    def __init__(self, config: CompressiveVQConfig, dropout: float) -> None:
        # The future's stacks always have self-attention in the mid block. The config's flag is for the context's.
        super().__init__(replace(config, mid_block_add_attention=True))
        widths = config.block_out_channels
        sites = {}
        stride = config.stem_stride
        for stage, width in enumerate(widths):  # stage i is down block i
            if stage < len(widths) - 1:
                stride *= 2  # every down block but the last ends by downsampling
            if min(config.size_at(stride)) <= config.max_att_resolution:
                sites[stage] = (width, config.size_at(stride))
        self.cross_att_blocks = CrossAttentions(sites, config.context_length, dropout)


class CondDecoder(Decoder):
    """The future frames' decoder: a `Decoder` that also holds cross-attention blocks, which run in its tap."""

    def __init__(self, config: CompressiveVQConfig, dropout: float) -> None:
        super().__init__(replace(config, mid_block_add_attention=True))
        widths = config.block_out_channels[::-1]
        stride = config.downscale
        sites = {0: (widths[0], config.context_grid)}  # the mid block has cross-attention whatever its size
        for stage, width in enumerate(widths, start=1):  # the later stages are the up blocks
            if stage < len(widths):
                stride //= 2  # every up block but the last ends by upsampling
            if min(config.size_at(stride)) <= config.max_att_resolution:
                sites[stage] = (width, config.size_at(stride))
        self.cross_att_blocks = CrossAttentions(sites, config.context_length, dropout)


class Reconstruction(NamedTuple):
    """A clip after encoding and decoding. Each `Quantized` has codes, their vectors, the latents and a loss."""

    frames: Tensor  # [B, C + F, 3, H, W], not clamped to 0..1
    context: Quantized  # codes [B, C, M]
    future: Quantized  # the grid's codes [B, F, N]
    points: Tensor | None = None  # [B, F, views, keypoints, 2]
    keypoint_loss: Tensor | None = None


class CompressiveVQ(VQModel):
    """The whole tokenizer, for frames in 0..1. The inherited `encode` and `decode` are the context's VQGAN.

    The decoding methods take codebook vectors, so that gradients can reach the encoders in training. To decode codes,
    look them up first: `quantize.embedding(codes)` for context, and `dynamics_quantize.embedding(codes)` for future.
    """

    config: CompressiveVQConfig

    def __init__(self, config: CompressiveVQConfig, dropout: float = 0.0) -> None:
        super().__init__(config)
        values_per_patch = config.latent_channels * config.patch_size**2
        self.cond_encoder = CondEncoder(config, dropout)
        self.quant_linear = nn.Linear(values_per_patch, config.code_size)
        self.dynamics_quantize = VectorQuantizer(config.num_dyn_embeddings, config.code_size)
        self.post_quant_linear = nn.Linear(config.code_size, values_per_patch)
        self.cond_decoder = CondDecoder(config, dropout)
        if config.fsq_levels:
            self.quantize = FiniteScalarQuantizer(config.fsq_levels)
            self.dynamics_quantize = FiniteScalarQuantizer(config.fsq_levels)
        self.background: nn.Parameter | None = None  # [3, H, W]; training sets it to the median frame
        if config.subtract_background:
            self.background = nn.Parameter(torch.zeros(3, *config.frame_size), requires_grad=False)
            for decoder in (self.decoder, self.cond_decoder):  # so a new model draws the background and nothing else
                for parameter in decoder.conv_out.parameters():
                    nn.init.zeros_(parameter)
        self.keypoints: Keypoints | None = None
        if config.keypoints:  # they are painted onto the decoder's feature map after each upsampling
            from . import keypoints  # only such a tokenizer needs that file

            rows, columns = config.size_at(config.keypoint_cell)
            cells = (rows // config.views, columns)
            widths = config.block_out_channels[:0:-1]
            self.keypoints = keypoints.Keypoints(config.keypoints, config.views, cells, config.keypoint_cell, widths)

    def without_background(self, frames: Tensor) -> Tensor:
        """Return what an encoder sees of `frames` [..., 3, H, W]."""
        if self.background is None:
            return frames
        return (frames - self.background) * FOREGROUND_GAIN

    def with_background(self, drawn: Tensor) -> Tensor:
        """Return the frames [..., 3, H, W] of a decoder's output: the inverse of `without_background`."""
        if self.background is None:
            return drawn
        return drawn / FOREGROUND_GAIN + self.background

    def encode_context(self, frames: Tensor) -> tuple[Quantized, Memory]:
        """Return the codes [B, C, M] and vectors [B, C, M, d] of `frames` [B, C, 3, H, W], and the encoder memory."""
        B, C = frames.shape[:2]
        M = math.prod(self.config.context_grid)
        memory: Memory = {}
        tap = self.cond_encoder.cross_att_blocks.writer(memory)
        frames = self.without_background(frames)
        quantized = self.encode(frames.flatten(0, 1), tap)  # codes [B·C, h, w]; the tap fills `memory`
        vectors = quantized.vectors.reshape(B, C, M, -1)
        codes = quantized.codes.reshape(B, C, M)
        return Quantized(vectors, codes, quantized.latents, quantized.loss), memory  # latents stay [B·C, h, w, d]

    def encode_future(self, frames: Tensor, memory: Memory) -> Quantized:
        """Return the codes [B, F, N] and vectors [B, F, N, d] of `frames` [B, F, 3, H, W], given the encoder memory."""
        tap = self.cond_encoder.cross_att_blocks.reader(memory)
        frames = self.without_background(frames)
        latents = self.cond_encoder(frames.flatten(0, 1), tap)  # [B·F, latent_channels, h, w]

        # Cut the latents into an m×n grid of patches, each p×p, and flatten each patch into one vector.
        p = self.config.patch_size
        m, n = self.config.future_grid
        patches = latents.unflatten(2, (m, p)).unflatten(4, (n, p))  # [B·F, latent_channels, m, p, n, p]
        patches = patches.permute(0, 2, 4, 3, 5, 1)  # [B·F, m, n, p, p, latent_channels]
        patches = patches.reshape(*frames.shape[:2], m * n, -1)  # [B, F, N, p·p·latent_channels]

        patch_latents = self.quant_linear(patches)  # [B, F, N, d]
        return self.dynamics_quantize(patch_latents)

    def decode_context(self, vectors: Tensor) -> tuple[Tensor, Memory]:
        """Return the frames [B, C, 3, H, W] of `vectors` [B, C, M, d], and the decoder memory."""
        memory: Memory = {}
        tap = self.cond_decoder.cross_att_blocks.writer(memory)
        grids = vectors.flatten(0, 1).unflatten(1, self.config.context_grid)  # [B·C, h, w, d]
        frames = self.decode(grids, tap)  # [B·C, 3, H, W]; the tap fills `memory`
        return self.with_background(frames).unflatten(0, vectors.shape[:2]), memory

    def decode_future(self, vectors: Tensor, memory: Memory, points: Tensor | None = None) -> Tensor:
        """Return the frames [B, F, 3, H, W] of `vectors` [B, F, N, d], given the decoder memory and any keypoints."""
        patches = self.post_quant_linear(vectors)  # [B, F, N, p·p·latent_channels]

        # Put the grid of p×p patches back together: the inverse of the cut in `encode_future`.
        p = self.config.patch_size
        m, n = self.config.future_grid
        patches = patches.view(-1, m, n, p, p, self.config.latent_channels)
        patches = patches.transpose(2, 3)  # [B·F, m, p, n, p, latent_channels]
        latents = patches.reshape(len(patches), m * p, n * p, -1)
        latents = latents.permute(0, 3, 1, 2)  # [B·F, latent_channels, h, w]

        attend = self.cond_decoder.cross_att_blocks.reader(memory)

        def tap(stage: int, x: Tensor) -> Tensor:
            x = attend(stage, x)
            if self.keypoints is not None and points is not None and 0 < stage <= len(self.keypoints.brushes):
                x = x + self.keypoints.paint(points.flatten(0, 1), level=stage - 1)
            return x

        frames = self.cond_decoder(latents, tap)  # [B·F, 3, H, W]
        if self.keypoints is not None and points is not None:
            frames = self.keypoints.sharpen(frames, points.flatten(0, 1))
        return self.with_background(frames).unflatten(0, vectors.shape[:2])

    def find_keypoints(self, frames: Tensor) -> Tensor | None:
        """Return the keypoints [B, F, views, keypoints, 2] of `frames` [B, F, 3, H, W], if this tokenizer has any."""
        if self.keypoints is None or self.background is None:
            return None
        views, background = map(self.keypoints.by_view, (frames, self.background))
        return self.keypoints(views.flatten(0, 1), background).unflatten(0, frames.shape[:2])

    def future_codes(self, frames: Tensor, memory: Memory) -> Tensor:
        """Return all the codes [B, F, N] of `frames` [B, F, 3, H, W]: the grid's, and then any keypoints'."""
        codes = self.encode_future(frames, memory).codes
        points = self.find_keypoints(frames)
        if self.keypoints is None or points is None:
            return codes
        return torch.cat([codes, self.keypoints.codes(points)], dim=2)

    def future_frames(self, codes: Tensor, memory: Memory) -> Tensor:
        """Return the frames [B, F, 3, H, W] of `codes` [B, F, N], given the decoder memory."""
        grid, keypoints = codes.tensor_split([math.prod(self.config.future_grid)], dim=2)
        points = None if self.keypoints is None else self.keypoints.points(keypoints)
        return self.decode_future(self.dynamics_quantize.embedding(grid), memory, points)

    def forward(self, clip: Tensor, uniform: Tensor | None = None, dropped: Tensor | None = None) -> Reconstruction:
        """Encode and decode `clip` [B, C + F, 3, H, W], as training does.

        To train keypoints, give the `uniform` of `Keypoints.loss`, and `dropped` (bool [B, F, N]): the grid's codes to
        hide from the decoder. It then learns to draw from the keypoints, which are predicted far more exactly.
        """
        C = self.config.context_length
        context, encoder_memory = self.encode_context(clip[:, :C])
        future = self.encode_future(clip[:, C:], encoder_memory)
        points = self.find_keypoints(clip[:, C:])
        context_frames, decoder_memory = self.decode_context(context.vectors)
        vectors = future.vectors if dropped is None else future.vectors * ~dropped[..., None]
        future_frames = self.decode_future(vectors, decoder_memory, None if points is None else points.detach())
        frames = torch.cat([context_frames, future_frames], dim=1)

        keypoint_loss = None
        if self.keypoints is not None and self.background is not None and points is not None and uniform is not None:
            views, background = map(self.keypoints.by_view, (clip[:, C:], self.background))
            keypoint_loss = self.keypoints.loss(points, views, background, uniform)
        return Reconstruction(frames, context, future, points, keypoint_loss)
