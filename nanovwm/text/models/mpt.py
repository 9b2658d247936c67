"""MPT's block (MosaicML, 2023), one of Otter's two back bones. It has no biases, and ALiBi in place of RoPE."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.llama import KVCache, LayerCache, LlamaConfig, PositionInfo, attend, position_info
from .answerer import group


def norm(config: LlamaConfig) -> nn.LayerNorm:
    return nn.LayerNorm(config.hidden_size, config.rms_norm_eps, bias=False)


def locate_with_alibi(x: Tensor, heads: int, positions: Tensor, cache: KVCache | None) -> PositionInfo:
    """Each head's scores fall in proportion to distance, at a slope of its own (Press et al., 2022)."""
    whole = 1 << (heads - 1).bit_length()
    slopes = 2 ** (torch.arange(1, whole + 1, device=x.device) * (-8 / whole))
    if heads != whole:  # the slopes for the power of two below, and then those between them
        slopes = torch.cat([slopes[1::2], slopes[::2]])[:heads]
    place = position_info(x, slopes[:0], positions, cache)
    ahead = torch.arange(len(positions) if place.mask is None else place.mask.shape[-1], device=x.device)
    ahead = ahead - positions[:, None]  # [T, L]
    bias = (slopes[None, :, None, None] * ahead).masked_fill(ahead > 0, -torch.inf).to(x.dtype)
    return place._replace(mask=bias if place.mask is None else bias + place.mask)


class Block(nn.Module):
    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__()
        width, inner, self.head_size = config.hidden_size, config.intermediate_size, config.head_size
        self.norm_1, self.norm_2, self.dropout = norm(config), norm(config), dropout
        self.attn = group(Wqkv=nn.Linear(width, 3 * width, bias=False), out_proj=nn.Linear(width, width, bias=False))
        self.ffn = group(up_proj=nn.Linear(width, inner, bias=False), down_proj=nn.Linear(inner, width, bias=False))

    def forward(self, x: Tensor, place: PositionInfo, cache: LayerCache | None) -> Tensor:
        q, k, v = self.attn.Wqkv(self.norm_1(x)).unflatten(2, (3, -1, self.head_size)).permute(2, 0, 3, 1, 4)
        mixed = attend(q, k, v, place, cache, self.dropout * self.training)
        x = x + self.attn.out_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.ffn.down_proj(F.gelu(self.ffn.up_proj(self.norm_2(x))))
