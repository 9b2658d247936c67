"""The VQGAN encoder, decoder and codebook. Imports only torch, so it can be copied alone.

Submodules are named as in diffusers' `VQModel`, whose weights load with no key map. One option goes
beyond it: `stem_stride` folds s×s pixels into channels on the way in and unfolds them on the way out,
so a small model never works at full resolution.

Shapes: B pictures, H×W pixels, h×w latent grid, d code size.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Called with (stage number, features) after each stage; what it returns goes on. See compressive_vq.py.
Tap = Callable[[int, Tensor], Tensor]


@dataclass(frozen=True)
class VQConfig:
    block_out_channels: tuple[int, ...] = (128, 256, 512)
    layers_per_block: int = 2
    latent_channels: int = 64
    num_vq_embeddings: int = 8192
    vq_embed_dim: int | None = None
    norm_num_groups: int = 32
    mid_block_add_attention: bool = True
    stem_stride: int = 1

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type in (int, int | None) and value is not None and not (type(value) is int and value > 0):
                raise ValueError(f"{field.name} must be a positive integer, not {value!r}")
        widths = self.block_out_channels
        if not 0 < len(widths) <= 16 or self.layers_per_block > 64:
            raise ValueError("block_out_channels takes 1 to 16 widths, and layers_per_block is at most 64")
        if any(type(width) is not int or width < 1 or width % self.norm_num_groups for width in widths):
            raise ValueError(
                f"block_out_channels {list(widths)} must be multiples of norm_num_groups ({self.norm_num_groups})"
            )

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> Self:
        """Read a diffusers config.json, refusing the options that would change the maths."""
        for key, only in {"act_fn": "silu", "norm_type": "group", "in_channels": 3, "out_channels": 3}.items():
            if config.get(key, only) != only:
                raise ValueError(f"{key} is {config[key]!r}, but only {only!r} is supported")
        known = {field.name: config[field.name] for field in fields(cls) if field.name in config}
        known["block_out_channels"] = tuple(config["block_out_channels"])
        return cls(**known)

    @property
    def code_size(self) -> int:
        return self.vq_embed_dim or self.latent_channels

    @property
    def downscale(self) -> int:
        return self.stem_stride << (len(self.block_out_channels) - 1)


class ResnetBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.norm1 = nn.GroupNorm(groups, inputs, eps=1e-6)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.norm2 = nn.GroupNorm(groups, outputs, eps=1e-6)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.conv_shortcut = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()
        nn.init.zeros_(self.conv2.weight)  # a block starts as its shortcut, which allows a high learning rate

    def forward(self, x: Tensor) -> Tensor:
        branch = self.conv1(F.silu(self.norm1(x), inplace=True))
        return self.conv_shortcut(x) + self.conv2(F.silu(self.norm2(branch), inplace=True))


class SelfAttention(nn.Module):
    """One head over all positions of a picture."""

    def __init__(self, width: int, groups: int) -> None:
        super().__init__()
        self.group_norm = nn.GroupNorm(groups, width, eps=1e-6)
        self.to_q, self.to_k, self.to_v, out = (nn.Linear(width, width) for _ in range(4))
        self.to_out = nn.Sequential(out)
        nn.init.zeros_(out.weight)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.group_norm(x).flatten(2).mT[:, None]  # [B, 1 head, h·w, width]
        mixed = F.scaled_dot_product_attention(self.to_q(tokens), self.to_k(tokens), self.to_v(tokens))
        return x + self.to_out(mixed[:, 0]).mT.unflatten(2, x.shape[2:])


class Downsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.pad(x, (0, 1, 0, 1)))


class Upsample(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(F.interpolate(x, scale_factor=2, mode="nearest"))


class Stage(nn.Module):
    """`depth` ResNet blocks, then at most one change of resolution."""

    def __init__(self, inputs: int, outputs: int, depth: int, groups: int, down: bool = False, up: bool = False):
        super().__init__()
        self.resnets = nn.Sequential(*(ResnetBlock(outputs if i else inputs, outputs, groups) for i in range(depth)))
        self.downsamplers = nn.Sequential(*([Downsample(outputs)] if down else []))
        self.upsamplers = nn.Sequential(*([Upsample(outputs)] if up else []))

    def forward(self, x: Tensor) -> Tensor:
        return self.upsamplers(self.downsamplers(self.resnets(x)))


class MidBlock(nn.Module):
    def __init__(self, width: int, groups: int, attention: bool) -> None:
        super().__init__()
        self.resnets = nn.ModuleList(ResnetBlock(width, width, groups) for _ in range(2))
        self.attentions = nn.Sequential(*([SelfAttention(width, groups)] if attention else []))

    def forward(self, x: Tensor) -> Tensor:
        return self.resnets[1](self.attentions(self.resnets[0](x)))


class Encoder(nn.Module):
    """Pixels [B, 3, H, W] to latents [B, latent_channels, h, w]. The tap follows each down block."""

    def __init__(self, config: VQConfig) -> None:
        super().__init__()
        widths, groups = config.block_out_channels, config.norm_num_groups
        self.stem_stride = config.stem_stride
        self.conv_in = nn.Conv2d(3 * config.stem_stride**2, widths[0], 3, padding=1)
        self.down_blocks = nn.ModuleList(
            Stage(widths[max(i - 1, 0)], width, config.layers_per_block, groups, down=i < len(widths) - 1)
            for i, width in enumerate(widths)
        )
        self.mid_block = MidBlock(widths[-1], groups, config.mid_block_add_attention)
        self.conv_norm_out = nn.GroupNorm(groups, widths[-1], eps=1e-6)
        self.conv_out = nn.Conv2d(widths[-1], config.latent_channels, 3, padding=1)

    def forward(self, pixels: Tensor, tap: Tap = lambda _, x: x) -> Tensor:
        x = self.conv_in(F.pixel_unshuffle(pixels, self.stem_stride))
        for number, block in enumerate(self.down_blocks):
            x = tap(number, block(x))
        return self.conv_out(F.silu(self.conv_norm_out(self.mid_block(x))))


class Decoder(nn.Module):
    """Latents to pixels, not clamped. The tap follows the mid block, then each up block."""

    def __init__(self, config: VQConfig) -> None:
        super().__init__()
        widths, groups = config.block_out_channels[::-1], config.norm_num_groups
        self.stem_stride = config.stem_stride
        self.conv_in = nn.Conv2d(config.latent_channels, widths[0], 3, padding=1)
        self.mid_block = MidBlock(widths[0], groups, config.mid_block_add_attention)
        self.up_blocks = nn.ModuleList(
            Stage(widths[max(i - 1, 0)], width, config.layers_per_block + 1, groups, up=i < len(widths) - 1)
            for i, width in enumerate(widths)
        )
        self.conv_norm_out = nn.GroupNorm(groups, widths[-1], eps=1e-6)
        self.conv_out = nn.Conv2d(widths[-1], 3 * config.stem_stride**2, 3, padding=1)

    def forward(self, latents: Tensor, tap: Tap = lambda _, x: x) -> Tensor:
        x = self.conv_in(latents)
        for number, block in enumerate([self.mid_block, *self.up_blocks]):
            x = tap(number, block(x))
        return F.pixel_shuffle(self.conv_out(F.silu(self.conv_norm_out(x))), self.stem_stride)


class Quantized(NamedTuple):
    vectors: Tensor  # [..., d] the chosen codes; their gradient goes straight through to the latents
    codes: Tensor  # [...]
    latents: Tensor  # [..., d] the input, detached
    loss: Tensor  # codebook + commitment terms


class VectorQuantizer(nn.Module):
    def __init__(self, count: int, size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(count, size)

    @torch.no_grad()
    def nearest(self, latents: Tensor) -> Tensor:
        """The index [...] of the closest code to each of `latents` [..., d]."""
        with torch.autocast(latents.device.type, enabled=False):  # half precision can't rank thousands of codes
            book = self.embedding.weight.float()
            return F.linear(latents.float(), -2 * book, book.square().sum(1)).argmin(-1)

    def forward(self, latents: Tensor) -> Quantized:
        latents = latents.float()
        codes = self.nearest(latents)
        vectors = self.embedding(codes)
        loss = F.mse_loss(vectors, latents.detach()) + F.mse_loss(latents, vectors.detach())
        return Quantized(latents + (vectors - latents).detach(), codes, latents.detach(), loss)

    @torch.no_grad()
    def revive(self, dead: Tensor, latents: Tensor, generator: torch.Generator) -> None:
        """Move the codes marked in `dead` [count] onto some of `latents` [..., d].

        A latent is drawn by its squared distance to its code, as in k-means++. Most of a frame is background,
        so a uniform draw would spend the codebook on that.
        """
        latents = latents.flatten(0, -2)
        errors = (latents - self.embedding(self.nearest(latents))).square().sum(1).cpu() + 1e-12
        rows = dead.nonzero()[: len(latents), 0]
        if len(rows) and errors.isfinite().all():
            self.embedding.weight[rows] = latents[torch.multinomial(errors, len(rows), generator=generator)]


class VQModel(nn.Module):
    """Pictures in 0..1 to a grid of codes and back."""

    def __init__(self, config: VQConfig) -> None:
        super().__init__()
        self.config, self.encoder = config, Encoder(config)
        self.quant_conv = nn.Conv2d(config.latent_channels, config.code_size, 1)
        self.quantize = VectorQuantizer(config.num_vq_embeddings, config.code_size)
        self.post_quant_conv = nn.Conv2d(config.code_size, config.latent_channels, 1)
        self.decoder = Decoder(config)

    def encode(self, pixels: Tensor, tap: Tap = lambda _, x: x) -> Quantized:
        """[B, 3, H, W] to codes [B, h, w] and their vectors [B, h, w, d]."""
        return self.quantize(self.quant_conv(self.encoder(pixels, tap)).permute(0, 2, 3, 1))

    def decode(self, vectors: Tensor, tap: Tap = lambda _, x: x) -> Tensor:
        """[B, h, w, d], such as `quantize.embedding(codes)`, to [B, 3, H, W]."""
        return self.decoder(self.post_quant_conv(vectors.permute(0, 3, 1, 2)), tap)

    def forward(self, pixels: Tensor) -> tuple[Any, ...]:
        """The reconstruction of `pixels`, and their `Quantized`."""
        return self.decode((quantized := self.encode(pixels)).vectors), quantized
