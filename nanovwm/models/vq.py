"""A VQGAN image tokenizer: a convolutional encoder, a vector-quantized codebook and a convolutional decoder.

    pixels -> Encoder -> latents -> VectorQuantizer -> codes and their vectors -> Decoder -> pixels

The codebook is a learned table of vectors. Quantizing replaces each latent with the nearest of them, and a code is
that vector's index in the table. An image thus becomes a grid of integers, which a transformer can model. A 1×1
convolution on each side of the quantizer converts between the latents' `latent_channels` and the vectors' size, d.

Design choices:
- The file imports only torch, so it can be copied alone. The reconstruction and adversarial losses are not here.
- Submodules and config keys are named as in diffusers' `VQModel`, whose weights load with no renaming.
- `stem_stride` goes beyond diffusers. It folds each square of pixels into channels before the first convolution and
  unfolds them after the last, so that a small model never works at full resolution.
- The encoder and decoder take a `tap`: a callback that can read or replace the feature map after each stage.
  compressive_vq.py adds cross-attention through it. An image tokenizer has no use for it.

Shapes: B images, H×W pixels, h×w the grid of codes (H and W divided by `downscale`), d the size of a codebook vector
(`code_size`). The config's "block" is a `Stage` here: all the layers at one resolution.
`width` is always a number of channels.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# tap(stage number, feature map) returns the feature map that the next stage receives.
Tap = Callable[[int, Tensor], Tensor]


def no_tap(stage: int, x: Tensor) -> Tensor:
    """The default tap, which changes nothing."""
    return x


@dataclass(frozen=True)
class VQConfig:
    block_out_channels: tuple[int, ...] = (128, 256, 512)  # each stage's width, from the finest resolution down
    layers_per_block: int = 2  # ResNet blocks per encoder stage; a decoder stage has one more
    latent_channels: int = 64  # the width of the encoder's output and of the decoder's input
    num_vq_embeddings: int = 8192  # vectors in the codebook
    vq_embed_dim: int | None = None  # d; None means latent_channels
    norm_num_groups: int = 32  # of every GroupNorm
    mid_block_add_attention: bool = True  # self-attention at the lowest resolution
    stem_stride: int = 1  # the side of the squares of pixels that are folded into channels

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type not in (int, int | None) or value is None:  # check only the integer fields
                continue
            if type(value) is not int or value < 1:
                raise ValueError(f"{field.name} must be a positive integer, not {value!r}")
        widths = self.block_out_channels
        if not 0 < len(widths) <= 16 or self.layers_per_block > 64:  # so that a damaged config is refused at once
            raise ValueError("block_out_channels takes 1 to 16 widths, and layers_per_block is at most 64")
        for width in widths:
            if type(width) is not int or width < 1 or width % self.norm_num_groups != 0:
                raise ValueError(
                    f"block_out_channels {list(widths)} must be multiples of norm_num_groups ({self.norm_num_groups})"
                )

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> Self:
        """Build a config from a diffusers config.json. Options that would need different maths are refused."""
        supported = {"act_fn": "silu", "norm_type": "group", "in_channels": 3, "out_channels": 3}
        for key, only_value in supported.items():
            if config.get(key, only_value) != only_value:
                raise ValueError(f"{key} is {config[key]!r}, but only {only_value!r} is supported")
        values = {field.name: config[field.name] for field in fields(cls) if field.name in config}
        values["block_out_channels"] = tuple(config["block_out_channels"])
        return cls(**values)

    @property
    def code_size(self) -> int:
        """d, the size of a codebook vector."""
        if self.vq_embed_dim is None:
            return self.latent_channels
        return self.vq_embed_dim

    @property
    def downscale(self) -> int:
        """H / h, the pixels per code along each side. Every stage but the last halves the resolution."""
        halvings = len(self.block_out_channels) - 1
        return self.stem_stride * 2**halvings


class ResnetBlock(nn.Module):
    """Two 3×3 convolutions with a skip connection, from `inputs` to `outputs` channels."""

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(groups, inputs, eps=1e-6)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2 = nn.GroupNorm(groups, outputs, eps=1e-6)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.conv_shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)
        nn.init.zeros_(self.conv2.weight)  # the block starts as its shortcut, which allows a high learning rate

    def forward(self, x: Tensor) -> Tensor:
        branch = F.silu(self.norm1(x), inplace=True)
        branch = self.conv1(branch)
        shortcut = self.conv_shortcut(x)
        branch = F.silu(self.norm2(branch), inplace=True)
        branch = self.conv2(branch)
        return shortcut + branch


class SelfAttention(nn.Module):
    """Single-head self-attention over all positions of a feature map [B, width, h, w], with a skip connection."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.group_norm = nn.GroupNorm(groups, width, eps=1e-6)
        self.to_q = nn.Linear(width, width)
        self.to_k = nn.Linear(width, width)
        self.to_v = nn.Linear(width, width)
        out_proj = nn.Linear(width, width)
        nn.init.zeros_(out_proj.weight)  # as in ResnetBlock
        self.to_out = nn.Sequential(out_proj)  # diffusers calls this layer to_out.0

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.group_norm(x).flatten(2).mT  # [B, h·w, width]
        tokens = tokens[:, None]  # [B, 1 head, h·w, width]
        q = self.to_q(tokens)
        k = self.to_k(tokens)
        v = self.to_v(tokens)
        attended = F.scaled_dot_product_attention(q, k, v)[:, 0]  # [B, h·w, width]
        branch = self.to_out(attended).mT.unflatten(2, x.shape[2:])  # [B, width, h, w]
        return x + branch


class Downsample(nn.Module):
    """Halve the resolution with a strided convolution."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        x = F.pad(x, (0, 1, 0, 1))  # only the right and the bottom, as published weights expect
        return self.conv(x)


class Upsample(nn.Module):
    """Double the resolution by repeating each value, then convolve."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        x = F.interpolate(x, scale_factor=2, mode="nearest")
        return self.conv(x)


class Stage(nn.Module):
    """`depth` ResNet blocks, followed by a `Downsample` if `down`, or by an `Upsample` if `up`."""

    def __init__(self, inputs: int, outputs: int, depth: int, groups: int, down: bool = False, up: bool = False):
        super().__init__()
        self.resnets = nn.Sequential()
        width = inputs
        for _ in range(depth):
            self.resnets.append(ResnetBlock(width, outputs, groups))
            width = outputs
        # diffusers keeps each of these in a list. An empty Sequential returns its input.
        self.downsamplers = nn.Sequential()
        if down:
            self.downsamplers.append(Downsample(outputs))
        self.upsamplers = nn.Sequential()
        if up:
            self.upsamplers.append(Upsample(outputs))

    def forward(self, x: Tensor) -> Tensor:
        x = self.resnets(x)
        x = self.downsamplers(x)
        return self.upsamplers(x)


class MidBlock(nn.Module):
    """Two ResNet blocks at the lowest resolution, with self-attention between them if `attention`."""

    def __init__(self, width: int, groups: int, attention: bool) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(ResnetBlock(width, width, groups) for _ in range(2))
        self.attentions = nn.Sequential()
        if attention:
            self.attentions.append(SelfAttention(width, groups))

    def forward(self, x: Tensor) -> Tensor:
        x = self.resnets[0](x)
        x = self.attentions(x)
        return self.resnets[1](x)


class Encoder(nn.Module):
    """Map pixels [B, 3, H, W] to latents [B, latent_channels, h, w].

    The tap is called after each down block. Stage i is down block i.
    """

    def __init__(self, config: VQConfig) -> None:
        super().__init__()
        widths = config.block_out_channels
        groups = config.norm_num_groups
        self.stem_stride = config.stem_stride
        self.conv_in = nn.Conv2d(3 * config.stem_stride**2, widths[0], 3, padding=1)
        self.down_blocks = nn.ModuleList()
        inputs = widths[0]
        for i, outputs in enumerate(widths):
            is_last = i == len(widths) - 1
            self.down_blocks.append(Stage(inputs, outputs, config.layers_per_block, groups, down=not is_last))
            inputs = outputs
        self.mid_block = MidBlock(widths[-1], groups, config.mid_block_add_attention)
        self.conv_norm_out = nn.GroupNorm(groups, widths[-1], eps=1e-6)
        self.conv_out = nn.Conv2d(widths[-1], config.latent_channels, 3, padding=1)

    def forward(self, pixels: Tensor, tap: Tap = no_tap) -> Tensor:
        x = F.pixel_unshuffle(pixels, self.stem_stride)  # [B, 3·s², H / s, W / s] for a stem_stride of s
        x = self.conv_in(x)
        for stage, block in enumerate(self.down_blocks):
            x = block(x)
            x = tap(stage, x)
        x = self.mid_block(x)
        x = F.silu(self.conv_norm_out(x))
        return self.conv_out(x)


class Decoder(nn.Module):
    """Map latents [B, latent_channels, h, w] to pixels [B, 3, H, W], which are not clamped to 0..1.

    The tap is called after the mid block and after each up block. Stage 0 is the mid block, and i + 1 is up block i.
    """

    def __init__(self, config: VQConfig) -> None:
        super().__init__()
        widths = config.block_out_channels[::-1]
        groups = config.norm_num_groups
        self.stem_stride = config.stem_stride
        self.conv_in = nn.Conv2d(config.latent_channels, widths[0], 3, padding=1)
        self.mid_block = MidBlock(widths[0], groups, config.mid_block_add_attention)
        self.up_blocks = nn.ModuleList()
        inputs = widths[0]
        for i, outputs in enumerate(widths):
            is_last = i == len(widths) - 1
            self.up_blocks.append(Stage(inputs, outputs, config.layers_per_block + 1, groups, up=not is_last))
            inputs = outputs
        self.conv_norm_out = nn.GroupNorm(groups, widths[-1], eps=1e-6)
        self.conv_out = nn.Conv2d(widths[-1], 3 * config.stem_stride**2, 3, padding=1)

    def forward(self, latents: Tensor, tap: Tap = no_tap) -> Tensor:
        x = self.conv_in(latents)
        for stage, block in enumerate([self.mid_block, *self.up_blocks]):
            x = block(x)
            x = tap(stage, x)
        x = F.silu(self.conv_norm_out(x))
        x = self.conv_out(x)  # [B, 3·s², H / s, W / s] for a stem_stride of s
        return F.pixel_shuffle(x, self.stem_stride)


class Quantized(NamedTuple):
    """The result of quantizing latents [..., d]."""

    vectors: Tensor  # [..., d] the nearest codebook vectors; their gradient goes straight through to the latents
    codes: Tensor  # [...] those vectors' indices in the codebook
    latents: Tensor  # [..., d] the input, detached, for `VectorQuantizer.revive`
    loss: Tensor  # a scalar: the codebook loss plus the commitment loss, or FSQ's penalty


class VectorQuantizer(nn.Module):
    """A codebook of `count` vectors of `size` values each, trained by gradient descent as in VQ-VAE."""

    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(count, size)  # the codebook: embedding(codes) gives their vectors

    @torch.no_grad()
    def nearest(self, latents: Tensor) -> Tensor:
        """Return the codes [...] whose vectors are nearest to `latents` [..., d], by Euclidean distance."""
        with torch.autocast(latents.device.type, enabled=False):  # half precision can't rank thousands of codes
            codebook = self.embedding.weight.float()  # [count, d]
            # |x - c|² = |x|² - 2 x·c + |c|². The first term is the same for every code, and the rest is a linear layer.
            squared_norms = codebook.square().sum(dim=1)
            distances = F.linear(latents.float(), -2 * codebook, squared_norms)  # [..., count], minus |x|²
            return distances.argmin(dim=-1)

    def forward(self, latents: Tensor) -> Quantized:
        latents = latents.float()
        codes = self.nearest(latents)
        vectors = self.embedding(codes)
        codebook_loss = F.mse_loss(vectors, latents.detach())  # moves the codebook towards the encoder's output
        commitment_loss = F.mse_loss(latents, vectors.detach())  # moves the encoder's output towards the codebook
        loss = codebook_loss + commitment_loss  # the commitment weight is 1, as in iVideoGPT, not VQ-VAE's 0.25
        # argmin has no gradient. The straight-through estimator has the value of `vectors`, and passes its gradient
        # to `latents` unchanged.
        straight_through = latents + (vectors - latents).detach()
        return Quantized(straight_through, codes, latents.detach(), loss)

    @torch.no_grad()
    def revive(self, dead: Tensor, latents: Tensor, generator: torch.Generator) -> None:
        """Restart dead codes: overwrite the vectors marked in `dead` (bool [count]) with some of `latents` [..., d].

        A code that is never the nearest gets no gradient, so it would stay unused. Latents are sampled in proportion
        to their squared distance from their nearest code, as in k-means++. Most of an image is background, so uniform
        sampling would spend the codebook on that. The training loop counts uses, and calls this every so often.
        """
        latents = latents.flatten(0, -2)  # [n, d]
        vectors = self.embedding(self.nearest(latents))
        errors = (latents - vectors).square().sum(dim=1)  # [n]
        weights = errors.cpu() + 1e-12  # the generator is on the CPU, and multinomial needs enough positive weights
        dead_codes = dead.nonzero()[: len(latents), 0]  # each latent is used at most once
        if len(dead_codes) == 0 or not weights.isfinite().all():  # a diverging run is the training loop's to report
            return
        chosen = torch.multinomial(weights, len(dead_codes), generator=generator)
        self.embedding.weight[dead_codes] = latents[chosen]


class FiniteScalarQuantizer(VectorQuantizer):
    """FSQ (Mentzer et al., 2023): squash each latent value into -1..1, and round it to one of a few `levels`.

    The codebook is then a fixed grid with a code for each combination. Nothing in it is learned, so no code can die.
    """

    def __init__(self, levels: tuple[int, ...]) -> None:
        super().__init__(math.prod(levels), len(levels))
        axes = [torch.linspace(-1, 1, count) for count in levels]
        grid = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=-1)  # [*levels, d]
        self.embedding.weight = nn.Parameter(grid.flatten(0, -2), requires_grad=False)

    def forward(self, latents: Tensor) -> Quantized:
        latents = latents.float()
        bounded = latents.tanh()
        codes = self.nearest(bounded)  # on a grid, the nearest vector is each value rounded
        straight_through = bounded + (self.embedding(codes) - bounded).detach()
        saturation_loss = F.relu(latents.abs() - 2).square().mean()  # further out, tanh passes almost no gradient
        return Quantized(straight_through, codes, bounded.detach(), saturation_loss)


class VQModel(nn.Module):
    """The whole tokenizer: from images in 0..1 to a grid of codes, and back."""

    def __init__(self, config: VQConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = Encoder(config)
        self.quant_conv = nn.Conv2d(config.latent_channels, config.code_size, 1)
        self.quantize = VectorQuantizer(config.num_vq_embeddings, config.code_size)
        self.post_quant_conv = nn.Conv2d(config.code_size, config.latent_channels, 1)
        self.decoder = Decoder(config)

    def encode(self, pixels: Tensor, tap: Tap = no_tap) -> Quantized:
        """Return the codes [B, h, w] and vectors [B, h, w, d] of `pixels` [B, 3, H, W]."""
        latents = self.encoder(pixels, tap)  # [B, latent_channels, h, w]
        latents = self.quant_conv(latents)  # [B, d, h, w]
        return self.quantize(latents.permute(0, 2, 3, 1))

    def decode(self, vectors: Tensor, tap: Tap = no_tap) -> Tensor:
        """Return the pixels [B, 3, H, W] of `vectors` [B, h, w, d]. From codes, pass `quantize.embedding(codes)`."""
        latents = self.post_quant_conv(vectors.permute(0, 3, 1, 2))  # [B, latent_channels, h, w]
        return self.decoder(latents, tap)

    def forward(self, pixels: Tensor) -> tuple[Any, ...]:
        """Return the reconstruction [B, 3, H, W] of `pixels`, and their `Quantized`. A subclass returns more."""
        quantized = self.encode(pixels)
        reconstruction = self.decode(quantized.vectors)
        return reconstruction, quantized


@contextmanager
def without_tf32(convolutions: bool = True) -> Iterator[None]:
    """Keep float32 matmuls, and `convolutions`, on a GPU from rounding their inputs to TF32, inside the block.

    Encode images under this. TF32's ten bits change about 0.07% of a tokenizer's codes, so that training, evaluation
    and a CPU would disagree. Convolutions use it by default, and turning autocast off doesn't stop them.
    """
    backends: Any = torch.backends
    conv = backends.cudnn.conv
    matmul = backends.cuda.matmul
    conv_precision = conv.fp32_precision
    matmul_precision = matmul.fp32_precision
    conv.fp32_precision = "ieee" if convolutions else conv_precision
    matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        conv.fp32_precision = conv_precision
        matmul.fp32_precision = matmul_precision
