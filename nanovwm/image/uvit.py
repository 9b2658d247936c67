"""aMUSEd's U-ViT (Patil et al., 2024): from a grid of codes, some hidden, to the logits of each. Named as in diffusers.

    codes -> embed -> down_block -> transformer_layers -> up_block -> mlm_layer -> logits

Every block attends to the text, and is scaled and shifted by one vector: the pooled text with the picture's size, crop
and aesthetic score. There is no position embedding; the convolutions' zero padding tells a code where it is.

Shapes: B pictures, h×w grid, C channels, T text tokens. Grids are kept channels last, as [B, h, w, C].
"""

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MICRO_CONDITIONS = 5  # the original width and height, the crop's top and left, and the aesthetic score


@dataclass(frozen=True)
class UViTConfig:
    hidden_size: int = 1024
    intermediate_size: int = 2816
    num_hidden_layers: int = 22
    num_attention_heads: int = 16
    in_channels: int = 768  # of a code's embedding
    block_out_channels: int = 768
    num_res_blocks: int = 3
    block_num_heads: int = 12
    downsample: bool = False  # run the transformer on a grid of half the side
    vocab_size: int = 8256  # the last id is the mask
    codebook_size: int = 8192
    encoder_hidden_size: int = 768
    cond_embed_dim: int = 768
    micro_cond_encode_dim: int = 256
    use_bias: bool = False
    ln_elementwise_affine: bool = True
    layer_norm_eps: float = 1e-6
    sample_size: int = 64  # the grid's side in training

    def __post_init__(self) -> None:
        if type(self.layer_norm_eps) not in (int, float):
            raise ValueError(f"layer_norm_eps must be a number, not {self.layer_norm_eps!r}")
        for field in fields(self):
            if field.type is int and not (type(value := getattr(self, field.name)) is int and value > 0):
                raise ValueError(f"{field.name} must be a positive integer, not {value!r}")
        if self.hidden_size % self.num_attention_heads or self.block_out_channels % self.block_num_heads:
            raise ValueError("num_attention_heads must divide hidden_size, and block_num_heads block_out_channels")
        if max(self.num_hidden_layers, self.num_res_blocks) > 1024:
            raise ValueError("num_hidden_layers and num_res_blocks are at most 1024")
        if self.vocab_size <= self.codebook_size or self.micro_cond_encode_dim % 2:
            raise ValueError("vocab_size must be above codebook_size, and micro_cond_encode_dim even")

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> Self:
        if config.get("upsample", False) != config.get("downsample", False):
            raise ValueError("upsample must equal downsample, or the logits would be of another grid")
        return cls(**{field.name: config[field.name] for field in fields(cls) if field.name in config})

    def norm(self, width: int) -> nn.Module:
        return nn.RMSNorm(width, self.layer_norm_eps, self.ln_elementwise_affine)

    def linear(self, inputs: int, outputs: int) -> nn.Linear:
        return nn.Linear(inputs, outputs, self.use_bias)


class Condition(NamedTuple):
    text: Tensor  # [B, T, hidden]
    vector: Tensor  # [B, hidden], after a SiLU
    memo: dict[nn.Module, Any] | None  # each layer's keys and values of the text, which every pass can use again


def convolve(conv: nn.Module, x: Tensor) -> Tensor:
    return conv(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


def modulate(x: Tensor, scale_and_shift: Tensor) -> Tensor:
    scale, shift = scale_and_shift[:, None, None].chunk(2, -1)
    return torch.addcmul(shift, x, 1 + scale)


class Attention(nn.Module):
    def __init__(self, config: UViTConfig, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.to_q, self.to_k, self.to_v, out = (config.linear(width, width) for _ in range(4))
        self.to_out = nn.Sequential(out)

    def forward(self, x: Tensor, source: Tensor, memo: dict[nn.Module, Any] | None = None) -> Tensor:
        """From the grid `x` to `source`: the grid itself, or the text."""

        def split(x: Tensor) -> Tensor:
            return x.flatten(1, -2).unflatten(2, (self.heads, -1)).transpose(1, 2)

        pair = memo[self] if memo and self in memo else (split(self.to_k(source)), split(self.to_v(source)))
        if memo is not None:
            memo[self] = pair
        keys, values = pair
        mixed = F.scaled_dot_product_attention(split(self.to_q(x)), keys, values, None, self.dropout * self.training)
        return self.to_out(mixed.transpose(1, 2).reshape(x.shape))


class AdaptiveNorm(nn.Module):
    def __init__(self, config: UViTConfig, norm: nn.Module) -> None:
        super().__init__()
        self.norm, self.linear = norm, config.linear(config.hidden_size, 2 * config.hidden_size)

    def forward(self, x: Tensor, vector: Tensor) -> Tensor:
        return modulate(self.norm(x), self.linear(vector))


class GEGLU(nn.Module):
    def __init__(self, config: UViTConfig) -> None:
        super().__init__()
        self.proj = config.linear(config.hidden_size, 2 * config.intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.proj(x).chunk(2, -1)
        return value * F.gelu(gate)


class Layer(nn.Module):
    def __init__(self, config: UViTConfig, dropout: float) -> None:
        super().__init__()
        width, heads = config.hidden_size, config.num_attention_heads
        last = nn.LayerNorm(width, config.layer_norm_eps, config.ln_elementwise_affine, config.use_bias)
        self.norm1, self.norm2 = (AdaptiveNorm(config, config.norm(width)) for _ in range(2))
        self.norm3 = AdaptiveNorm(config, last)
        self.attn1, self.attn2 = (Attention(config, width, heads, dropout) for _ in range(2))
        net = nn.Sequential(GEGLU(config), nn.Identity(), config.linear(config.intermediate_size, width))
        self.ff = nn.ModuleDict({"net": net})

    def forward(self, x: Tensor, condition: Condition) -> Tensor:
        normed = self.norm1(x, condition.vector)
        x = x + self.attn1(normed, normed)
        x = x + self.attn2(self.norm2(x, condition.vector), condition.text, condition.memo)
        return x + self.ff["net"](self.norm3(x, condition.vector))


class ResponseNorm(nn.Module):
    """ConvNeXt V2's: scale each channel by its strength over the grid, relative to the others'."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma, self.beta = (nn.Parameter(torch.zeros(1, 1, 1, width)) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        strength = (x.float().square().sum((1, 2), keepdim=True) + 1e-20).sqrt()
        gain = 1 + self.gamma * strength / (strength.mean(3, keepdim=True) + 1e-6)
        return torch.addcmul(self.beta, x, gain.to(x.dtype))


class ConvNext(nn.Module):
    def __init__(self, config: UViTConfig) -> None:
        super().__init__()
        width = config.block_out_channels
        self.depthwise = nn.Conv2d(width, width, 3, padding=1, groups=width, bias=config.use_bias)
        self.norm, self.channelwise_norm = config.norm(width), ResponseNorm(4 * width)
        self.channelwise_linear_1 = config.linear(width, 4 * width)
        self.channelwise_linear_2 = config.linear(4 * width, width)
        self.cond_embeds_mapper = config.linear(config.hidden_size, 2 * width)

    def forward(self, x: Tensor, condition: Condition) -> Tensor:
        inner = F.gelu(self.channelwise_linear_1(self.norm(convolve(self.depthwise, x))))
        x = x + self.channelwise_linear_2(self.channelwise_norm(inner))
        return modulate(x, self.cond_embeds_mapper(condition.vector))


class ReadText(nn.Module):
    """Two attentions, both to the text."""

    def __init__(self, config: UViTConfig, dropout: float) -> None:
        super().__init__()
        width = config.block_out_channels
        self.kv_mapper = config.linear(config.hidden_size, width) if config.hidden_size != width else None
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-6), nn.RMSNorm(width, 1e-6)
        self.attn1, self.attn2 = (Attention(config, width, config.block_num_heads, dropout) for _ in range(2))

    def forward(self, x: Tensor, condition: Condition) -> Tensor:
        text = condition.text if self.kv_mapper is None else self.kv_mapper(F.silu(condition.text))
        x = x + self.attn1(self.norm1(x), text, condition.memo)
        return x + self.attn2(self.norm2(x), text, condition.memo)


class Resample(nn.Module):
    def __init__(self, config: UViTConfig, kind: type[nn.Conv2d | nn.ConvTranspose2d]) -> None:
        super().__init__()
        width = config.block_out_channels
        self.norm, self.conv = config.norm(width), kind(width, width, 2, stride=2, bias=config.use_bias)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self.conv, self.norm(x))


class Stage(nn.Module):
    def __init__(self, config: UViTConfig, dropout: float, down: bool) -> None:
        super().__init__()
        self.downsample = Resample(config, nn.Conv2d) if config.downsample and down else nn.Identity()
        self.res_blocks = nn.ModuleList(ConvNext(config) for _ in range(config.num_res_blocks))
        self.attention_blocks = nn.ModuleList(ReadText(config, dropout) for _ in range(config.num_res_blocks))
        self.upsample = Resample(config, nn.ConvTranspose2d) if config.downsample and not down else nn.Identity()

    def forward(self, x: Tensor, condition: Condition) -> Tensor:
        x = self.downsample(x)
        for res_block, attention_block in zip(self.res_blocks, self.attention_blocks, strict=True):
            x = attention_block(res_block(x, condition), condition)
        return self.upsample(x)


class UViT(nn.Module):
    def __init__(self, config: UViTConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config = config
        hidden, outer, embedding = config.hidden_size, config.block_out_channels, config.in_channels

        def pointwise(inputs: int, outputs: int) -> nn.Module:
            return nn.Conv2d(inputs, outputs, 1, bias=config.use_bias)

        self.encoder_proj = config.linear(config.encoder_hidden_size, hidden)
        self.encoder_proj_layer_norm = config.norm(hidden)
        first = config.linear(config.cond_embed_dim + MICRO_CONDITIONS * config.micro_cond_encode_dim, hidden)
        self.cond_embed = nn.ModuleDict({"linear_1": first, "linear_2": config.linear(hidden, hidden)})
        self.embed = nn.ModuleDict({"embeddings": nn.Embedding(config.vocab_size, embedding)})
        self.embed.update({"layer_norm": config.norm(embedding), "conv": pointwise(embedding, outer)})
        self.down_block = Stage(config, dropout, down=True)
        self.project_to_hidden_norm, self.project_to_hidden = config.norm(outer), config.linear(outer, hidden)
        self.transformer_layers = nn.ModuleList(Layer(config, dropout) for _ in range(config.num_hidden_layers))
        self.project_from_hidden_norm, self.project_from_hidden = config.norm(hidden), config.linear(hidden, outer)
        self.up_block = Stage(config, dropout, down=False)
        self.mlm_layer = nn.ModuleDict({"conv1": pointwise(outer, embedding), "layer_norm": config.norm(embedding)})
        self.mlm_layer["conv2"] = pointwise(embedding, config.codebook_size)

    def condition(self, text: Tensor, pooled: Tensor, micro: Tensor, reuse: bool = False) -> Condition:
        """From CLIP's two outputs, and `micro` [B, 5]. With `reuse`, the first pass keeps what the others need too."""
        half = self.config.micro_cond_encode_dim // 2
        angles = micro.float()[..., None] * (torch.arange(half, device=micro.device) * -math.log(10_000) / half).exp()
        joined = torch.cat([pooled, torch.cat([angles.cos(), angles.sin()], 2).flatten(1).to(pooled.dtype)], 1)
        vector = self.cond_embed["linear_2"](F.silu(self.cond_embed["linear_1"](joined)))
        return Condition(self.encoder_proj_layer_norm(self.encoder_proj(text)), F.silu(vector), {} if reuse else None)

    def forward(self, codes: Tensor, condition: Condition) -> Tensor:
        """[B, h, w] to logits [B, h, w, codebook_size]."""
        embed, head = self.embed, self.mlm_layer
        x = self.down_block(convolve(embed["conv"], embed["layer_norm"](embed["embeddings"](codes))), condition)
        x = self.project_to_hidden(self.project_to_hidden_norm(x))
        for layer in self.transformer_layers:
            x = layer(x, condition)
        x = self.up_block(self.project_from_hidden(self.project_from_hidden_norm(x)), condition)
        return convolve(head["conv2"], head["layer_norm"](convolve(head["conv1"], x)))
