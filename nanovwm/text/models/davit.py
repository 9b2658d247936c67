"""DaViT (Ding et al., 2022), Florence-2's vision tower. Blocks attend within windows and across channels, in turn.

Features stay channels-last, [B, H, W, C], which is how both the linear layers and the CPU's convolutions want them.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from .answerer import cross_attend, group


@dataclass(frozen=True)
class DaViTConfig:
    """A tuple has one entry a stage."""

    embed_dim: tuple[int, ...] = (128, 256, 512, 1024)
    depths: tuple[int, ...] = (1, 1, 9, 1)
    num_heads: tuple[int, ...] = (4, 8, 16, 32)
    num_groups: tuple[int, ...] = (4, 8, 16, 32)
    patch_size: tuple[int, ...] = (7, 3, 3, 3)
    patch_stride: tuple[int, ...] = (4, 2, 2, 2)
    patch_padding: tuple[int, ...] = (3, 1, 1, 1)
    patch_prenorm: tuple[bool, ...] = (False, True, True, True)
    window_size: int = 12
    mlp_ratio: float = 4.0
    max_position_embeddings: int = 50  # rows or columns of the last stage

    def __post_init__(self) -> None:
        stages = [value for value in vars(self).values() if isinstance(value, tuple)]
        if len(set(map(len, stages))) != 1 or not 0 < sum(self.depths) <= 1024:
            raise ValueError("embed_dim and the other lists need one entry a stage, and depths at most 1024 blocks")
        if min(*self.embed_dim, *self.num_heads, *self.num_groups, *self.patch_stride, self.window_size) < 1:
            raise ValueError("embed_dim, num_heads, num_groups, patch_stride and window_size must be positive")
        if max(self.window_size, *self.patch_size, *self.patch_padding) > 256:
            raise ValueError("window_size, patch_size and patch_padding are at most 256")
        if any(width % n for width, n in zip(self.embed_dim * 2, self.num_heads + self.num_groups, strict=True)):
            raise ValueError("num_heads and num_groups must divide embed_dim")

    def grid(self, side: int) -> int:
        for size, stride, padding in zip(self.patch_size, self.patch_stride, self.patch_padding, strict=True):
            side = (side + 2 * padding - size) // stride + 1
        return side


def convolve(conv: nn.Module, x: Tensor) -> Tensor:
    return conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class Downsample(nn.Module):
    def __init__(self, config: DaViTConfig, stage: int) -> None:
        super().__init__()
        before, after = (3, *config.embed_dim)[stage : stage + 2]
        shape = config.patch_size[stage], config.patch_stride[stage], config.patch_padding[stage]
        self.conv, self.norm_first = nn.Conv2d(before, after, *shape), config.patch_prenorm[stage]
        self.norm = nn.LayerNorm(before if self.norm_first else after)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self.conv, self.norm(x)) if self.norm_first else self.norm(convolve(self.conv, x))


class Attention(nn.Module):
    """Within windows of `window` pixels a side; or with None, between the channels of each of `heads` groups."""

    def __init__(self, width: int, heads: int, window: int | None) -> None:
        super().__init__()
        self.heads, self.window = heads, window
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        (B, H, W, C), size = x.shape, self.window
        if size is None:  # channels are the tokens, and pixels their features
            q, k, v = self.qkv(x).view(B, H * W, 3, self.heads, -1).permute(2, 0, 3, 4, 1)
            weights = (q * (H * W) ** -0.5 @ k.mT).softmax(-1)
            return self.proj((weights @ v).permute(0, 3, 1, 2).reshape(B, H, W, C))
        padded = F.pad(x, (0, 0, 0, -W % size, 0, -H % size))
        windows = padded.unflatten(2, (-1, size)).unflatten(1, (-1, size)).transpose(2, 3)  # [B, h, w, size, size, C]
        mixed = cross_attend(*self.qkv(windows).view(-1, size**2, 3, self.heads, C // self.heads).unbind(2))
        return self.proj(mixed.view(windows.shape).transpose(2, 3).reshape(padded.shape)[:, :H, :W])


class Block(nn.Module):
    def __init__(self, config: DaViTConfig, stage: int, windows: bool) -> None:
        super().__init__()
        width, inner = config.embed_dim[stage], int(config.embed_dim[stage] * config.mlp_ratio)
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1, groups=width) for _ in range(2))
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.kind, heads = ("window_attn", config.num_heads) if windows else ("channel_attn", config.num_groups)
        self.add_module(self.kind, Attention(width, heads[stage], config.window_size if windows else None))
        self.ffn = group(fc1=nn.Linear(width, inner), fc2=nn.Linear(inner, width))

    def forward(self, x: Tensor) -> Tensor:
        x = x + convolve(self.conv1, x)
        x = x + getattr(self, self.kind)(self.norm1(x))
        x = x + convolve(self.conv2, x)
        return x + self.ffn.fc2(F.gelu(self.ffn.fc1(self.norm2(x))))


class DaViT(nn.Module):
    def __init__(self, config: DaViTConfig) -> None:
        super().__init__()
        self.convs = nn.ModuleList(Downsample(config, stage) for stage in range(len(config.depths)))
        self.blocks = nn.ModuleList(
            nn.ModuleList(
                group(spatial_block=Block(config, stage, True), channel_block=Block(config, stage, False))
                for _ in range(depth)
            )
            for stage, depth in enumerate(config.depths)
        )

    def forward(self, pixels: Tensor) -> Tensor:
        """[B, 3, H, W] to [B, h, w, C]."""
        x = pixels.permute(0, 2, 3, 1).contiguous()
        for downsample, stage in zip(self.convs, self.blocks, strict=True):
            x = downsample(x)
            for block in (block for pair in stage.children() for block in pair.children()):
                x = block(x)
        return x
