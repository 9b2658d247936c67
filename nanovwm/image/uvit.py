"""aMUSEd's U-ViT (Patil et al., 2024): a masked image transformer that predicts VQ codes from a text prompt.

    codes -> embed -> down_block -> transformer_layers -> up_block -> mlm_layer -> logits

- The down and up blocks are ConvNeXt blocks. The transformer between them is bidirectional.
- Every block cross-attends to the text.
- Every block is also scaled and shifted (AdaLN) by one conditioning vector. That vector joins the pooled text with
  the micro-conditioning: the image's size, crop and aesthetic score.
- There is no position embedding. The convolutions' zero padding tells a code where it is.

Submodules are named as in diffusers' `UVit2DModel`, so its checkpoints load as they are.

Shapes: B images, h×w grid of codes, C channels, T text tokens, D head size. Grids are channels last: [B, h, w, C].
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
    hidden_size: int = 1024  # the width of the transformer
    intermediate_size: int = 2816
    num_hidden_layers: int = 22
    num_attention_heads: int = 16
    in_channels: int = 768  # the width of a code's embedding
    block_out_channels: int = 768  # the width of the down and up blocks
    num_res_blocks: int = 3
    block_num_heads: int = 12
    downsample: bool = False  # run the transformer on a grid of half the height and width
    vocab_size: int = 8256  # the last id is the mask token
    codebook_size: int = 8192
    encoder_hidden_size: int = 768  # the width of the text encoder's hidden states
    cond_embed_dim: int = 768  # the width of its pooled output
    micro_cond_encode_dim: int = 256  # the width of each micro-condition's sinusoidal embedding
    use_bias: bool = False
    ln_elementwise_affine: bool = True
    layer_norm_eps: float = 1e-6
    sample_size: int = 64  # the grid's height and width in training

    def __post_init__(self) -> None:
        if type(self.layer_norm_eps) not in (int, float):
            raise ValueError(f"layer_norm_eps must be a number, not {self.layer_norm_eps!r}")
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int and (type(value) is not int or value <= 0):
                raise ValueError(f"{field.name} must be a positive integer, not {value!r}")
        if self.hidden_size % self.num_attention_heads != 0 or self.block_out_channels % self.block_num_heads != 0:
            raise ValueError("num_attention_heads must divide hidden_size, and block_num_heads block_out_channels")
        if max(self.num_hidden_layers, self.num_res_blocks) > 1024:
            raise ValueError("num_hidden_layers and num_res_blocks are at most 1024")
        if self.vocab_size <= self.codebook_size or self.micro_cond_encode_dim % 2 != 0:
            raise ValueError("vocab_size must be above codebook_size, and micro_cond_encode_dim even")

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> Self:
        """Read diffusers' config.json, ignoring the keys that this class doesn't have."""
        if config.get("upsample", False) != config.get("downsample", False):
            raise ValueError("upsample must equal downsample, or the logits would be of another grid")
        known = {field.name: config[field.name] for field in fields(cls) if field.name in config}
        return cls(**known)

    @property
    def mask_id(self) -> int:
        return self.vocab_size - 1

    def norm(self, width: int) -> nn.Module:
        return nn.RMSNorm(width, eps=self.layer_norm_eps, elementwise_affine=self.ln_elementwise_affine)

    def linear(self, inputs: int, outputs: int) -> nn.Linear:
        return nn.Linear(inputs, outputs, bias=self.use_bias)


class Condition(NamedTuple):
    """Everything that the blocks are conditioned on. It stays the same through all the steps of sampling."""

    text: Tensor  # [B, T, hidden], for cross-attention
    vector: Tensor  # [B, hidden], for AdaLN. Every block would start with a SiLU, so that is already applied
    kv_cache: dict[nn.Module, Any] | None  # each cross-attention's keys and values of the text


def convolve(conv: nn.Module, x: Tensor) -> Tensor:
    """Apply a convolution to the channels-last grid `x` [B, h, w, C]."""
    x = conv(x.permute(0, 3, 1, 2))
    return x.permute(0, 2, 3, 1)


def modulate(x: Tensor, scale_and_shift: Tensor) -> Tensor:
    """Return x · (1 + scale) + shift, for `x` [B, h, w, C] and `scale_and_shift` [B, 2C]."""
    scale, shift = scale_and_shift[:, None, None].chunk(2, dim=-1)  # [B, 1, 1, C] each
    return torch.addcmul(shift, x, 1 + scale)


class Attention(nn.Module):
    def __init__(self, config: UViTConfig, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.to_q = config.linear(width, width)
        self.to_k = config.linear(width, width)
        self.to_v = config.linear(width, width)
        self.to_out = nn.Sequential(config.linear(width, width))  # checkpoints name it to_out.0

    def _split_heads(self, x: Tensor) -> Tensor:
        """Turn a grid [B, h, w, C] or a text [B, T, C] into [B, heads, length, D]."""
        sequence = x.flatten(1, -2)  # [B, length, C]
        return sequence.unflatten(2, (self.heads, -1)).transpose(1, 2)

    def forward(self, x: Tensor, source: Tensor, kv_cache: dict[nn.Module, Any] | None = None) -> Tensor:
        """Attend from the grid `x` to `source`: the grid itself (self-attention) or the text (cross-attention).

        With the KV cache `kv_cache`, the keys and values of `source` are computed on the first call only.
        """
        if kv_cache is not None and self in kv_cache:
            keys, values = kv_cache[self]
        else:
            keys = self._split_heads(self.to_k(source))
            values = self._split_heads(self.to_v(source))
            if kv_cache is not None:
                kv_cache[self] = (keys, values)
        queries = self._split_heads(self.to_q(x))
        dropout = self.dropout if self.training else 0.0
        attended = F.scaled_dot_product_attention(queries, keys, values, dropout_p=dropout)  # [B, heads, h·w, D]
        return self.to_out(attended.transpose(1, 2).reshape(x.shape))


class AdaptiveNorm(nn.Module):
    """AdaLN: normalise, then scale and shift by amounts that the conditioning vector predicts."""

    def __init__(self, config: UViTConfig, norm: nn.Module) -> None:
        super().__init__()
        self.norm = norm
        self.linear = config.linear(config.hidden_size, 2 * config.hidden_size)

    def forward(self, x: Tensor, vector: Tensor) -> Tensor:
        return modulate(self.norm(x), self.linear(vector))


class GEGLU(nn.Module):
    def __init__(self, config: UViTConfig) -> None:
        super().__init__()
        self.proj = config.linear(config.hidden_size, 2 * config.intermediate_size)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.proj(x).chunk(2, dim=-1)
        return value * F.gelu(gate)


class Layer(nn.Module):
    """A transformer layer: self-attention, cross-attention to the text, and a feed-forward network."""

    def __init__(self, config: UViTConfig, dropout: float) -> None:
        super().__init__()
        width = config.hidden_size
        self.norm1 = AdaptiveNorm(config, config.norm(width))
        self.norm2 = AdaptiveNorm(config, config.norm(width))
        # As in diffusers, this one is a LayerNorm, where all the others are RMSNorms.
        layer_norm = nn.LayerNorm(width, config.layer_norm_eps, config.ln_elementwise_affine, bias=config.use_bias)
        self.norm3 = AdaptiveNorm(config, layer_norm)
        self.attn1 = Attention(config, width, config.num_attention_heads, dropout)
        self.attn2 = Attention(config, width, config.num_attention_heads, dropout)
        feed_forward = nn.Sequential(
            GEGLU(config),
            nn.Identity(),  # checkpoints name the next layer ff.net.2
            config.linear(config.intermediate_size, width),
        )
        self.ff = nn.ModuleDict({"net": feed_forward})

    def forward(self, x: Tensor, condition: Condition) -> Tensor:
        normed = self.norm1(x, condition.vector)
        x = x + self.attn1(normed, normed)
        normed = self.norm2(x, condition.vector)
        x = x + self.attn2(normed, condition.text, condition.kv_cache)
        normed = self.norm3(x, condition.vector)
        return x + self.ff["net"](normed)


class GlobalResponseNorm(nn.Module):
    """ConvNeXt V2's GRN: scale each channel by its L2 norm over the grid, relative to the other channels' norms."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(1, 1, 1, width))
        self.beta = nn.Parameter(torch.zeros(1, 1, 1, width))

    def forward(self, x: Tensor) -> Tensor:
        sum_of_squares = x.float().square().sum(dim=(1, 2), keepdim=True)  # [B, 1, 1, C]
        norms = (sum_of_squares + 1e-20).sqrt()  # the gradient of sqrt is infinite at 0
        gain = 1 + self.gamma * norms / (norms.mean(dim=3, keepdim=True) + 1e-6)
        return torch.addcmul(self.beta, x, gain.to(x.dtype))


class ConvNext(nn.Module):
    """A ConvNeXt V2 block, whose output is scaled and shifted by the conditioning vector."""

    def __init__(self, config: UViTConfig) -> None:
        super().__init__()
        width = config.block_out_channels
        self.depthwise = nn.Conv2d(width, width, kernel_size=3, padding=1, groups=width, bias=config.use_bias)
        self.norm = config.norm(width)
        self.channelwise_norm = GlobalResponseNorm(4 * width)
        self.channelwise_linear_1 = config.linear(width, 4 * width)
        self.channelwise_linear_2 = config.linear(4 * width, width)
        self.cond_embeds_mapper = config.linear(config.hidden_size, 2 * width)

    def forward(self, x: Tensor, condition: Condition) -> Tensor:
        inner = self.norm(convolve(self.depthwise, x))
        inner = F.gelu(self.channelwise_linear_1(inner))  # [B, h, w, 4C]
        inner = self.channelwise_norm(inner)
        x = x + self.channelwise_linear_2(inner)
        return modulate(x, self.cond_embeds_mapper(condition.vector))


class CrossAttentionBlock(nn.Module):
    """Two attention layers in a row. As in diffusers, both attend to the text, and neither to the grid."""

    def __init__(self, config: UViTConfig, dropout: float) -> None:
        super().__init__()
        width = config.block_out_channels
        self.kv_mapper = None
        if config.hidden_size != width:
            self.kv_mapper = config.linear(config.hidden_size, width)
        self.norm1 = nn.RMSNorm(width, eps=1e-6)
        self.norm2 = nn.RMSNorm(width, eps=1e-6)
        self.attn1 = Attention(config, width, config.block_num_heads, dropout)
        self.attn2 = Attention(config, width, config.block_num_heads, dropout)

    def forward(self, x: Tensor, condition: Condition) -> Tensor:
        text = condition.text
        if self.kv_mapper is not None:
            text = self.kv_mapper(F.silu(text))  # [B, T, C]
        x = x + self.attn1(self.norm1(x), text, condition.kv_cache)
        return x + self.attn2(self.norm2(x), text, condition.kv_cache)


class Resample(nn.Module):
    """Halve the grid's height and width with a Conv2d, or double them with a ConvTranspose2d."""

    def __init__(self, config: UViTConfig, kind: type[nn.Conv2d | nn.ConvTranspose2d]) -> None:
        super().__init__()
        width = config.block_out_channels
        self.norm = config.norm(width)
        self.conv = kind(width, width, kernel_size=2, stride=2, bias=config.use_bias)

    def forward(self, x: Tensor) -> Tensor:
        return convolve(self.conv, self.norm(x))


class Stage(nn.Module):
    """The down block or the up block: ConvNeXt blocks that alternate with cross-attention."""

    def __init__(self, config: UViTConfig, dropout: float, down: bool) -> None:
        super().__init__()
        self.downsample: nn.Module = nn.Identity()
        if config.downsample and down:
            self.downsample = Resample(config, nn.Conv2d)
        depth = config.num_res_blocks
        self.res_blocks = nn.ModuleList(ConvNext(config) for _ in range(depth))
        self.attention_blocks = nn.ModuleList(CrossAttentionBlock(config, dropout) for _ in range(depth))
        self.upsample: nn.Module = nn.Identity()
        if config.downsample and not down:
            self.upsample = Resample(config, nn.ConvTranspose2d)

    def forward(self, x: Tensor, condition: Condition) -> Tensor:
        x = self.downsample(x)
        for res_block, attention_block in zip(self.res_blocks, self.attention_blocks, strict=True):
            x = res_block(x, condition)
            x = attention_block(x, condition)
        return self.upsample(x)


def sinusoidal_embedding(values: Tensor, width: int) -> Tensor:
    """Embed each of `values` [...] as the cosines, then the sines, of its multiples: [..., width] in float32."""
    half = width // 2
    exponents = torch.arange(half, device=values.device) * -math.log(10_000) / half
    inv_freq = exponents.exp()  # [width / 2], from 1 down towards 1 / 10,000
    angles = values.float()[..., None] * inv_freq
    return torch.cat([angles.cos(), angles.sin()], dim=-1)


class UViT(nn.Module):
    """Call `condition` once for a batch of prompts, then call the model on each grid of codes."""

    def __init__(self, config: UViTConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config = config
        hidden_size = config.hidden_size
        block_width = config.block_out_channels
        embedding_width = config.in_channels

        # The conditioning.
        self.encoder_proj = config.linear(config.encoder_hidden_size, hidden_size)
        self.encoder_proj_layer_norm = config.norm(hidden_size)
        micro_width = MICRO_CONDITIONS * config.micro_cond_encode_dim
        self.cond_embed = nn.ModuleDict()
        self.cond_embed["linear_1"] = config.linear(config.cond_embed_dim + micro_width, hidden_size)
        self.cond_embed["linear_2"] = config.linear(hidden_size, hidden_size)

        # The way from codes to logits, in order.
        self.embed = nn.ModuleDict()
        self.embed["embeddings"] = nn.Embedding(config.vocab_size, embedding_width)
        self.embed["layer_norm"] = config.norm(embedding_width)
        self.embed["conv"] = nn.Conv2d(embedding_width, block_width, kernel_size=1, bias=config.use_bias)
        self.down_block = Stage(config, dropout, down=True)
        self.project_to_hidden_norm = config.norm(block_width)
        self.project_to_hidden = config.linear(block_width, hidden_size)
        self.transformer_layers = nn.ModuleList(Layer(config, dropout) for _ in range(config.num_hidden_layers))
        self.project_from_hidden_norm = config.norm(hidden_size)
        self.project_from_hidden = config.linear(hidden_size, block_width)
        self.up_block = Stage(config, dropout, down=False)
        self.mlm_layer = nn.ModuleDict()
        self.mlm_layer["conv1"] = nn.Conv2d(block_width, embedding_width, kernel_size=1, bias=config.use_bias)
        self.mlm_layer["layer_norm"] = config.norm(embedding_width)
        self.mlm_layer["conv2"] = nn.Conv2d(embedding_width, config.codebook_size, kernel_size=1, bias=config.use_bias)

    def condition(self, text: Tensor, pooled: Tensor, micro: Tensor, reuse: bool = False) -> Condition:
        """Return the conditioning for CLIP's hidden states `text`, its `pooled` output, and `micro` [B, 5].

        With `reuse`, the first forward pass caches the text's keys and values for the passes after it.
        """
        micro_embeddings = sinusoidal_embedding(micro, self.config.micro_cond_encode_dim)  # [B, 5, encode_dim]
        micro_embeddings = micro_embeddings.flatten(1).to(pooled.dtype)
        vector = torch.cat([pooled, micro_embeddings], dim=1)
        vector = F.silu(self.cond_embed["linear_1"](vector))
        vector = self.cond_embed["linear_2"](vector)  # [B, hidden]
        text = self.encoder_proj_layer_norm(self.encoder_proj(text))  # [B, T, hidden]
        return Condition(text, F.silu(vector), kv_cache={} if reuse else None)

    def forward(self, codes: Tensor, condition: Condition) -> Tensor:
        """Return the logits [B, h, w, codebook_size] of every position in `codes` [B, h, w], masked or not."""
        x = self.embed["embeddings"](codes)
        x = self.embed["layer_norm"](x)
        x = convolve(self.embed["conv"], x)  # [B, h, w, block_out_channels]
        x = self.down_block(x, condition)  # with `downsample`, h and w are halved from here to the up block

        x = self.project_to_hidden(self.project_to_hidden_norm(x))  # [B, h, w, hidden]
        for layer in self.transformer_layers:
            x = layer(x, condition)
        x = self.project_from_hidden(self.project_from_hidden_norm(x))  # [B, h, w, block_out_channels]

        x = self.up_block(x, condition)
        x = convolve(self.mlm_layer["conv1"], x)
        x = self.mlm_layer["layer_norm"](x)
        return convolve(self.mlm_layer["conv2"], x)
