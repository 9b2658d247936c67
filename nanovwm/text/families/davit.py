"""DaViT (Ding et al., 2022), the dual-attention vision transformer that is Florence-2's vision encoder.

Each stage downsamples with a strided convolution, and then alternates two kinds of block. Window attention mixes nearby
pixels. Channel attention mixes channels, with weights computed from the whole image. Both cost time linear in the
number of pixels. Features stay channels-last, which suits both the linear layers and a CPU's convolutions.

Shapes: B images, H height, W width, C channels, D channels per head or group.
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from ..network import cross_attend, group


@dataclass(frozen=True)
class DaViTConfig:
    """Each tuple has one entry per stage."""

    embed_dim: tuple[int, ...] = (128, 256, 512, 1024)
    depths: tuple[int, ...] = (1, 1, 9, 1)  # pairs of a window block and a channel block
    num_heads: tuple[int, ...] = (4, 8, 16, 32)  # of window attention
    num_groups: tuple[int, ...] = (4, 8, 16, 32)  # of channel attention
    patch_size: tuple[int, ...] = (7, 3, 3, 3)  # this and the next two describe the downsampling convolution
    patch_stride: tuple[int, ...] = (4, 2, 2, 2)
    patch_padding: tuple[int, ...] = (3, 1, 1, 1)
    patch_prenorm: tuple[bool, ...] = (False, True, True, True)  # whether LayerNorm comes before that convolution
    window_size: int = 12
    mlp_ratio: float = 4.0
    max_position_embeddings: int = 50  # the most rows or columns that the last stage's output may have

    def __post_init__(self) -> None:
        lengths = {len(value) for value in vars(self).values() if isinstance(value, tuple)}
        if len(lengths) != 1 or not 0 < sum(self.depths) <= 1024:
            raise ValueError("embed_dim and the other lists need one entry a stage, and depths at most 1024 blocks")
        if min(*self.embed_dim, *self.num_heads, *self.num_groups, *self.patch_stride, self.window_size) < 1:
            raise ValueError("embed_dim, num_heads, num_groups, patch_stride and window_size must be positive")
        if max(self.window_size, *self.patch_size, *self.patch_padding) > 256:
            raise ValueError("window_size, patch_size and patch_padding are at most 256")
        for width, heads, groups in zip(self.embed_dim, self.num_heads, self.num_groups, strict=True):
            if width % heads != 0 or width % groups != 0:
                raise ValueError("num_heads and num_groups must divide embed_dim")

    def grid(self, side: int) -> int:
        """Return the side of the last stage's feature map, for an image of `side` pixels a side."""
        for size, stride, padding in zip(self.patch_size, self.patch_stride, self.patch_padding, strict=True):
            side = (side + 2 * padding - size) // stride + 1
        return side


def convolve(conv: nn.Module, x: Tensor) -> Tensor:
    """Apply a convolution to `x` [B, H, W, C], and return a channels-last result. The permutations copy nothing."""
    y = conv(x.permute(0, 3, 1, 2))
    return y.permute(0, 2, 3, 1)


class Downsample(nn.Module):
    def __init__(self, config: DaViTConfig, stage: int) -> None:
        super().__init__()
        in_channels = 3 if stage == 0 else config.embed_dim[stage - 1]
        out_channels = config.embed_dim[stage]
        self.conv = nn.Conv2d(
            in_channels,
            out_channels,
            kernel_size=config.patch_size[stage],
            stride=config.patch_stride[stage],
            padding=config.patch_padding[stage],
        )
        self.norm_first = config.patch_prenorm[stage]
        self.norm = nn.LayerNorm(in_channels if self.norm_first else out_channels)

    def forward(self, x: Tensor) -> Tensor:
        if self.norm_first:
            return convolve(self.conv, self.norm(x))
        return self.norm(convolve(self.conv, x))


class Attention(nn.Module):
    """Window attention in squares of `window` pixels a side, or channel attention in `heads` groups if that is None."""

    def __init__(self, width: int, heads: int, window: int | None) -> None:
        super().__init__()
        self.heads = heads
        self.window = window
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        if self.window is None:
            return self.proj(self._channel_attention(x))
        return self.proj(self._window_attention(x, self.window))

    def _channel_attention(self, x: Tensor) -> Tensor:
        """Attend with the roles transposed: a group's channels are the tokens, and the pixels are their features."""
        B, H, W, C = x.shape
        qkv = self.qkv(x).view(B, H * W, 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 4, 1)  # each [B, groups, D, H·W]
        scale = (H * W) ** -0.5
        scores = (q * scale) @ k.mT  # [B, groups, D, D]
        y = scores.softmax(dim=-1) @ v  # [B, groups, D, H·W]
        return y.permute(0, 3, 1, 2).reshape(B, H, W, C)

    def _window_attention(self, x: Tensor, size: int) -> Tensor:
        _, H, W, C = x.shape
        pad_right = -W % size  # up to a whole number of windows
        pad_bottom = -H % size
        padded = F.pad(x, (0, 0, 0, pad_right, 0, pad_bottom))
        windows = padded.unflatten(2, (-1, size)).unflatten(1, (-1, size))  # [B, rows, size, columns, size, C]
        windows = windows.transpose(2, 3)  # [B, rows, columns, size, size, C]

        qkv = self.qkv(windows).view(-1, size**2, 3, self.heads, C // self.heads)
        q, k, v = qkv.unbind(2)  # each [B·rows·columns, size·size, heads, D]
        y = cross_attend(q, k, v)

        y = y.view(windows.shape).transpose(2, 3).reshape(padded.shape)
        return y[:, :H, :W]


class Block(nn.Module):
    """Attention and an MLP, each after a depthwise convolution that stands in for position embeddings."""

    def __init__(self, config: DaViTConfig, stage: int, windows: bool) -> None:
        super().__init__()
        width = config.embed_dim[stage]
        mlp_width = int(width * config.mlp_ratio)
        self.conv1 = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, groups=width)
        self.norm1 = nn.LayerNorm(width)
        self.norm2 = nn.LayerNorm(width)
        if windows:
            self.kind = "window_attn"
            attention = Attention(width, config.num_heads[stage], config.window_size)
        else:
            self.kind = "channel_attn"
            attention = Attention(width, config.num_groups[stage], None)
        self.add_module(self.kind, attention)  # checkpoints name the layer after its kind
        self.ffn = group(fc1=nn.Linear(width, mlp_width), fc2=nn.Linear(mlp_width, width))

    def forward(self, x: Tensor) -> Tensor:
        attention = getattr(self, self.kind)
        x = x + convolve(self.conv1, x)
        x = x + attention(self.norm1(x))
        x = x + convolve(self.conv2, x)
        hidden = self.ffn.fc1(self.norm2(x))
        return x + self.ffn.fc2(F.gelu(hidden))


class DaViT(nn.Module):
    def __init__(self, config: DaViTConfig) -> None:
        super().__init__()
        self.convs = nn.ModuleList(Downsample(config, stage) for stage in range(len(config.depths)))
        self.blocks = nn.ModuleList()
        for stage, depth in enumerate(config.depths):
            pairs = nn.ModuleList()
            for _ in range(depth):
                spatial_block = Block(config, stage, windows=True)
                channel_block = Block(config, stage, windows=False)
                pairs.append(group(spatial_block=spatial_block, channel_block=channel_block))
            self.blocks.append(pairs)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the last stage's feature map [B, h, w, C] for `pixels` [B, 3, H, W]."""
        x = pixels.permute(0, 2, 3, 1).contiguous()
        for downsample, pairs in zip(self.convs, self.blocks, strict=True):
            x = downsample(x)
            for pair in pairs.children():
                spatial_block, channel_block = pair.children()
                x = spatial_block(x)
                x = channel_block(x)
        return x
