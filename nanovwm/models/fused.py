"""A narrow LLaMA for inference on a CPU, in few operator calls.

At a width of 64, calling an operator takes longer than its arithmetic. `FusedTransformer` computes what `Transformer`
does, in float32 and from rearranged copies of its weights:
- q, k and v come from one matrix product, each RMSNorm's gain is folded into the weight after it, and each residual
  is added by the product before it.
- RoPE is one complex multiplication, by a row of a table. For that, the two channels of a pair have to be neighbours,
  so q and k come out interleaved. The KV cache keeps llama.py's order, and either model can go on from the other's.

It can't be trained, and must be rebuilt when the original's weights change.

Shapes are those of llama.py.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .llama import Block, KVCache, PositionInfo, Transformer, attend, cache_mask

# From a layer's index, and its q, k and v side by side as [B, T, H + 2·K, D], to the attention output [B·T, H·D].
Attend = Callable[[int, Tensor], Tensor]


def interleaved(x: Tensor) -> Tensor:
    """Reorder the channels of `x` [..., D] from (a₀, a₁, ..., b₀, b₁, ...) to (a₀, b₀, a₁, b₁, ...)."""
    return x.unflatten(-1, (2, -1)).mT.flatten(-2)


def halves(x: Tensor) -> Tensor:
    """Return a view [..., 2, D / 2] of the interleaved `x` [..., D], which has its channels in llama.py's order."""
    return torch.unflatten(x, -1, (-1, 2)).mT


class FusedBlock:
    """The matrix products of a `Block`, on rows [B·T, ...]. `FusedTransformer.run` does what lies between them."""

    def __init__(self, block: Block) -> None:
        self.qkv, self.out, self.gate, self.up, self.down = [weight.T.contiguous() for weight in self.weights(block)]
        self.size = sum(weight.numel() for weight in block.parameters() if weight.ndim == 2)

    @staticmethod
    def weights(block: Block) -> list[Tensor]:
        """Return the rearranged weights [out, in] of qkv, out, gate, up and down."""
        attention = block.self_attn
        qk = torch.cat([attention.q_proj.weight, attention.k_proj.weight])  # [(H + K)·D, W]
        order = interleaved(torch.arange(len(qk)).view(-1, attention.head_size)).flatten()
        qkv = torch.cat([qk[order], attention.v_proj.weight]) * gain(block.input_layernorm)
        mlp_gain = gain(block.post_attention_layernorm)
        gate = block.mlp.gate_proj.weight * mlp_gain
        up = block.mlp.up_proj.weight * mlp_gain
        return [qkv, attention.o_proj.weight, gate, up, block.mlp.down_proj.weight]

    def project(self, normalised: Tensor) -> Tensor:
        """Return q, k and v side by side."""
        return torch.mm(normalised, self.qkv)

    def add_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        """Return a new tensor: `x` plus the output projection."""
        return torch.addmm(x, attended, self.out)

    def add_mlp(self, x: Tensor, normalised: Tensor) -> Tensor:
        """Add the MLP's output to `x`, in place."""
        gate = F.silu(torch.mm(normalised, self.gate), inplace=True)
        return x.addmm_(gate.mul_(torch.mm(normalised, self.up)), self.down)


def gain(norm: nn.RMSNorm) -> Tensor:
    """Return what `norm` multiplies a vector of length 1 by, [W]. Such a vector's RMS is 1 / √W."""
    return norm.weight.float() * len(norm.weight) ** 0.5


class FusedTransformer(nn.Module):
    """Takes the place of `transformer` wherever there is a KV cache."""

    @torch.no_grad()
    def __init__(self, transformer: Transformer, make_block: Callable[[Block], FusedBlock] = FusedBlock) -> None:
        super().__init__()
        self.config = transformer.config
        self.embed_tokens = transformer.embed_tokens
        self.blocks = [make_block(block) for block in transformer.modules() if isinstance(block, Block)]
        self.final_gain = gain(transformer.norm)
        self.least_length = torch.tensor(self.config.hidden_size * self.config.rms_norm_eps).sqrt()  # RMSNorm's eps
        self.rope_table = self._rope_table(0)

    def _rope_table(self, length: int) -> Tensor:
        """Return the complex factor of each pair of channels of q, k and v, as [length, (H + 2·K)·D / 2]."""
        config = self.config
        angles = torch.arange(length)[:, None] * config.frequencies(torch.device("cpu"))  # [length, D / 2]
        for_qk = torch.complex(angles.cos(), angles.sin()).repeat(1, config.num_attention_heads + config.kv_heads)
        for_v = for_qk.new_ones(length, config.kv_heads * config.head_size // 2)
        return torch.cat([for_qk, for_v], dim=1)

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

    def normalised(self, x: Tensor) -> Tensor:
        """Return the rows of `x` scaled to length 1: RMSNorm without its `gain`, in half of F.rms_norm's operators."""
        lengths = torch.linalg.vector_norm(x, dim=1, keepdim=True)
        return x / lengths.hypot_(self.least_length)

    def run(self, x: Tensor, rotations: Tensor, attention: Attend) -> Tensor:
        """Return the final hidden states [B, T, W] of the embeddings `x` [B, T, W]."""
        B, T, W = x.shape
        D = self.config.head_size
        x = x.reshape(B * T, W)
        for layer, block in enumerate(self.blocks):
            qkv = block.project(self.normalised(x)).view(B, T, -1)
            qkv.view(torch.complex64).mul_(rotations)
            attended = attention(layer, qkv.view(B, T, -1, D))
            x = block.add_attention(x, attended)
            x = block.add_mlp(x, self.normalised(x))
        return self.normalised(x).mul_(self.final_gain).view(B, T, W)

    @torch.no_grad()
    @torch.autocast("cpu", enabled=False)
    def forward(
        self, x: Tensor, positions: Tensor | None = None, cache: KVCache | None = None, visible: Tensor | None = None
    ) -> Tensor:
        """Like `Transformer.forward`, but it needs a `cache`, and `positions` must be consecutive."""
        assert cache is not None
        T = x.shape[1]
        if positions is None:
            positions = torch.arange(T)
        start = int(positions[0])
        attention = self.attention(cache, positions - cache.start, cache_mask(x, positions, cache, visible))
        return self.run(x, self.rotations(start, start + T, cache.padding), attention)

    def attention(self, cache: KVCache, slots: Tensor, mask: Tensor) -> Attend:
        """Return the reference attention, for tokens that go to `slots` [T] of `cache`, with the additive `mask`."""
        H = self.config.num_attention_heads
        K = self.config.kv_heads
        place = PositionInfo(mask, mask, slots, mask)  # `attend` doesn't read the first two, which are RoPE's

        def attention(layer: int, qkv: Tensor) -> Tensor:
            qk, v = qkv.transpose(1, 2).split_with_sizes([H + K, K], dim=1)
            q, k = halves(qk).flatten(-2).split_with_sizes([H, K], dim=1)
            attended = attend(q, k, v, place, cache.layers[layer])  # [B, H, T, D]
            return attended.transpose(1, 2).reshape(-1, H * qkv.shape[3])

        return attention
