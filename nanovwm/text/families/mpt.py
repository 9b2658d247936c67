"""The transformer block of MPT (MosaicML, 2023), one of Otter's two backbones.

It uses ALiBi in place of RoPE, and its layers have no biases.

Shapes: B rows, T new tokens, L keys, H heads, D head size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.llama import KVCache, LayerCache, LlamaConfig, PositionInfo, attend, position_info
from ..network import group


def norm(config: LlamaConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.rms_norm_eps, bias=False)


def alibi_slopes(heads: int, device: torch.device) -> Tensor:
    """Return each head's slope [H]. For a power of two of heads, these fall geometrically to 2^-8."""
    power_of_two = 1 << (heads - 1).bit_length()  # the smallest that is at least `heads`
    exponents = torch.arange(1, power_of_two + 1, device=device) * (-8 / power_of_two)
    slopes = 2**exponents
    if heads == power_of_two:
        return slopes
    # Take the slopes for the power of two below, and then as many as are needed of those between them.
    return torch.cat([slopes[1::2], slopes[::2]])[:heads]


def alibi_position_info(x: Tensor, heads: int, positions: Tensor, cache: KVCache | None) -> PositionInfo:
    """Return what `position_info` does, with no RoPE, and with ALiBi's bias added to the attention mask.

    ALiBi (Press et al., 2022) lowers an attention score in proportion to the distance from the query back to the key.
    """
    slopes = alibi_slopes(heads, x.device)
    no_rope = slopes.new_empty(0)
    place = position_info(x, no_rope, positions, cache)

    L = len(positions) if place.mask is None else place.mask.shape[-1]
    offsets = torch.arange(L, device=x.device) - positions[:, None]  # [T, L], negative for earlier keys
    bias = slopes[None, :, None, None] * offsets  # [1, H, T, L]
    bias = bias.masked_fill(offsets > 0, -torch.inf).to(x.dtype)  # with a mask of its own, `attend` is not causal
    if place.mask is not None:
        bias = bias + place.mask
    return place._replace(mask=bias)


class Block(nn.Module):
    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__()
        width = config.hidden_size
        self.head_size = config.head_size
        self.dropout = dropout
        self.norm_1 = norm(config)
        self.norm_2 = norm(config)
        self.attn = group(
            Wqkv=nn.Linear(width, 3 * width, bias=False),
            out_proj=nn.Linear(width, width, bias=False),
        )
        self.ffn = group(
            up_proj=nn.Linear(width, config.intermediate_size, bias=False),
            down_proj=nn.Linear(config.intermediate_size, width, bias=False),
        )

    def forward(self, x: Tensor, place: PositionInfo, cache: LayerCache | None) -> Tensor:
        qkv = self.attn.Wqkv(self.norm_1(x))
        qkv = qkv.unflatten(2, (3, -1, self.head_size))  # [B, T, 3, H, D]
        q, k, v = qkv.permute(2, 0, 3, 1, 4)  # each [B, H, T, D]
        dropout = self.dropout if self.training else 0.0
        y = attend(q, k, v, place, cache, dropout)  # [B, H, T, D]
        x = x + self.attn.out_proj(y.transpose(1, 2).flatten(2))

        hidden = self.ffn.up_proj(self.norm_2(x))
        return x + self.ffn.down_proj(F.gelu(hidden))
