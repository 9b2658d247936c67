"""The LLaMA block for inference on a CPU, and a transformer of those blocks that makes few operator calls.

`InferenceBlock` computes what `Block` does in four matrix products instead of seven, each of any kind in layers.py.

In a narrow model, calling an operator takes longer than its arithmetic, so `FusedTransformer` goes further:
- Each RMSNorm's gain is folded into the weight after it.
- RoPE is one complex multiplication, by a row of a table. For that, the two channels of a pair have to be neighbours,
  so q and k come out interleaved. The KV cache keeps llama.py's order, and either model can go on from the other's.

Neither can be trained. Shapes are those of llama.py.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.llama import Block, KVCache, LayerCache, PositionInfo, Transformer, apply_rope, attend, cache_mask
from .layers import Linear

# From a layer's index, and its q, k and v side by side as [B, T, H + 2·K, D], to the attention output [B·T, H·D].
Attend = Callable[[int, Tensor], Tensor]


class InferenceBlock(nn.Module):
    """Takes the place of `block`, for activations of `dtype`. `make_linear` builds a layer from a weight [out, in].

    `fused` rearranges the weights for a `FusedTransformer`. Otherwise they keep their values, which `unpack` returns.
    """

    @torch.no_grad()
    def __init__(
        self, block: Block, make_linear: Callable[[Tensor], Linear], dtype: torch.dtype, fused: bool = False
    ) -> None:
        super().__init__()
        attention = block.self_attn
        qkv_weights = [attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight]
        self.heads = [len(weight) // attention.head_size for weight in qkv_weights]  # H, K, K
        qkv = torch.cat(qkv_weights).to(dtype)
        gate_up = torch.cat([block.mlp.gate_proj.weight, block.mlp.up_proj.weight]).to(dtype)
        norms = (block.input_layernorm, block.post_attention_layernorm)
        self.gains = [norm.weight.to(dtype, copy=True) for norm in norms]  # the block's may be memory-mapped

        self.norms: list[Callable[[Tensor], Tensor]]
        if fused:
            rows = torch.arange(len(qkv)).view(-1, attention.head_size)  # by head
            qk_rows, v_rows = rows.split([sum(self.heads[:2]), self.heads[2]])
            qkv = qkv[torch.cat([interleaved(qk_rows), v_rows]).flatten()] * unit_gain(norms[0])
            gate_up = gate_up * unit_gain(norms[1])
            self.norms = [partial(to_unit_length, least=least_length(norm)) for norm in norms]
        else:
            rms_norm = partial(F.rms_norm, normalized_shape=qkv.shape[1:], eps=norms[0].eps)
            self.norms = [partial(rms_norm, weight=gain) for gain in self.gains]

        weights = (qkv, attention.o_proj.weight, gate_up, block.mlp.down_proj.weight)
        self.layers = [make_linear(weight.to(dtype)) for weight in weights]

    def run(self, x: Tensor, attention: Callable[[Tensor], Tensor]) -> Tensor:
        """Return the block's output for the rows `x` [B·T, W]. `attention` goes from q, k and v to [B·T, H·D]."""
        # The layers' `forward` is called directly, since a module's checks for hooks add up over a decode step.
        qkv, out, gate_up, down = self.layers
        attention_norm, mlp_norm = self.norms
        attended = attention(qkv.forward(attention_norm(x)))
        x = out.plus(x, attended)
        gate, up = gate_up.forward(mlp_norm(x)).chunk(2, dim=1)
        return down.plus(x, F.silu(gate).mul_(up))

    def forward(self, x: Tensor, pos_info: PositionInfo, cache: LayerCache | None) -> Tensor:
        """As `Block.forward`, for a block that isn't `fused`."""
        B, T, W = x.shape
        H, K, _ = self.heads

        def attention(qkv: Tensor) -> Tensor:
            qkv = qkv.view(B, T, H + 2 * K, -1).transpose(1, 2)  # [B, H + 2·K, T, D]
            q, k = apply_rope(qkv[:, : H + K], pos_info).split_with_sizes([H, K], dim=1)  # both in one call
            attended = attend(q, k, qkv[:, H + K :], pos_info, cache)
            return attended.transpose(1, 2).reshape(B * T, -1)

        return self.run(x.reshape(B * T, W), attention).view(B, T, W)

    def unpack(self) -> dict[str, Tensor]:
        """Return the state dict of the `Block` that this was made from."""
        qkv, out, gate_up, down = (layer.unpack() for layer in self.layers)
        head_size = len(qkv) // sum(self.heads)
        q, k, v = qkv.split([heads * head_size for heads in self.heads])
        gate, up = gate_up.chunk(2)
        return {
            "input_layernorm.weight": self.gains[0],
            "self_attn.q_proj.weight": q,
            "self_attn.k_proj.weight": k,
            "self_attn.v_proj.weight": v,
            "self_attn.o_proj.weight": out,
            "post_attention_layernorm.weight": self.gains[1],
            "mlp.gate_proj.weight": gate,
            "mlp.up_proj.weight": up,
            "mlp.down_proj.weight": down,
        }


class FusedTransformer(nn.Module):
    """Takes the place of `transformer` wherever there is a KV cache. Its activations are float32."""

    @torch.no_grad()
    def __init__(self, transformer: Transformer, make_linear: Callable[[Tensor], Linear]) -> None:
        super().__init__()
        self.config = transformer.config
        self.embed_tokens = nn.Embedding.from_pretrained(transformer.embed_tokens.weight.float())
        blocks = [block for block in transformer.layers if isinstance(block, Block)]
        self.blocks = [InferenceBlock(block, make_linear, torch.float32, fused=True) for block in blocks]
        self.block_size = sum(weight.numel() for weight in blocks[0].parameters() if weight.ndim == 2)
        self.final_gain = unit_gain(transformer.norm)
        self.least_length = least_length(transformer.norm)
        self.rope_table = self._rope_table(0)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def forward(
        self,
        x: Tensor,
        positions: Tensor | None = None,
        cache: KVCache | None = None,
        attention_mask: Tensor | None = None,
    ) -> Tensor:
        """Like `Transformer.forward`, but it needs a `cache`, and `positions` must be consecutive."""
        assert cache is not None
        T = x.shape[1]
        if positions is None:
            positions = torch.arange(T)
        start = int(positions[0])
        attention = self.attention(cache, positions - cache.start, cache_mask(x, positions, cache, attention_mask))
        return self.run(x, self.rotations(start, start + T, cache.padding), attention)

    def run(self, x: Tensor, rotations: Tensor, attention: Attend) -> Tensor:
        """Return the final hidden states [B, T, W] of the embeddings `x` [B, T, W]."""
        B, T, W = x.shape
        D = self.config.head_size

        def rotate_and_attend(layer: int, qkv: Tensor) -> Tensor:
            qkv = qkv.view(B, T, -1)
            qkv.view(torch.complex64).mul_(rotations)
            return attention(layer, qkv.view(B, T, -1, D))

        x = x.reshape(B * T, W)
        for layer, block in enumerate(self.blocks):
            x = block.run(x, partial(rotate_and_attend, layer))
        return to_unit_length(x, self.least_length).mul_(self.final_gain).view(B, T, W)

    def attention(self, cache: KVCache, slots: Tensor, mask: Tensor) -> Attend:
        """Return the reference attention, for tokens that go to `slots` [T] of `cache`, with the additive `mask`."""
        H = self.config.num_attention_heads
        K = self.config.kv_heads
        pos_info = PositionInfo(mask, mask, slots, mask)  # `attend` doesn't read the first two, which are RoPE's

        def attention(layer: int, qkv: Tensor) -> Tensor:
            qk, v = qkv.transpose(1, 2).split_with_sizes([H + K, K], dim=1)
            q, k = halves(qk).flatten(-2).split_with_sizes([H, K], dim=1)
            attended = attend(q, k, v, pos_info, cache.layers[layer])  # [B, H, T, D]
            return attended.transpose(1, 2).reshape(-1, H * qkv.shape[3])

        return attention

    def rotations(self, start: int, end: int, padding: Tensor | None) -> Tensor:
        """Return RoPE's factors for the positions from `start` to `end`: [T, ...], or [B, T, ...] with `padding`."""
        table = self.rope_table
        if len(table) < end:
            table = self._rope_table(2 * end)
            self.rope_table = table
        if padding is None:
            return table[start:end]
        positions = torch.arange(start, end) - padding[:, None]  # counted from each row's first real token
        return table.index_select(0, positions.flatten()).unflatten(0, positions.shape)

    def _rope_table(self, length: int) -> Tensor:
        """Return the complex factor of each pair of channels of q, k and v, as [length, (H + 2·K)·D / 2]."""
        config = self.config
        angles = torch.arange(length)[:, None] * config.frequencies(torch.device("cpu"))  # [length, D / 2]
        for_qk = torch.complex(angles.cos(), angles.sin()).repeat(1, config.num_attention_heads + config.kv_heads)
        for_v = for_qk.new_ones(length, config.kv_heads * config.head_size // 2)
        return torch.cat([for_qk, for_v], dim=1)


def interleaved(x: Tensor) -> Tensor:
    """Reorder the channels of `x` [..., D] from (a₀, a₁, ..., b₀, b₁, ...) to (a₀, b₀, a₁, b₁, ...)."""
    return x.unflatten(-1, (2, -1)).mT.flatten(-2)


def halves(x: Tensor) -> Tensor:
    """Return a view [..., 2, D / 2] of the interleaved `x` [..., D], which has its channels in llama.py's order."""
    return torch.unflatten(x, -1, (-1, 2)).mT


def to_unit_length(x: Tensor, least: Tensor) -> Tensor:
    """Return the rows of `x` scaled to length 1: RMSNorm without its `unit_gain`, in half of F.rms_norm's operators."""
    lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True)
    return x / lengths.hypot_(least)


def unit_gain(norm: nn.RMSNorm) -> Tensor:
    """Return what `norm` multiplies a vector of length 1 by, [W]. Such a vector's RMS is 1 / √W."""
    return norm.weight.float() * len(norm.weight) ** 0.5


def least_length(norm: nn.RMSNorm) -> Tensor:
    """Return `norm`'s epsilon as a length."""
    assert norm.eps is not None
    return torch.tensor(len(norm.weight) * norm.eps).sqrt()
