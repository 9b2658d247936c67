"""The layers of BART (Lewis et al., 2020), the encoder-decoder transformer that is Florence-2's language model.

Shapes: L encoder tokens, and those of network.py.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ...models.llama import LayerCache, LlamaConfig, PositionInfo, attend
from ..network import cross_attend, group

POSITION_OFFSET = 2  # BART's position embeddings begin with two unused rows


@dataclass(frozen=True)
class BartConfig:
    """The language model's sizes, named as in a config.json's `text_config`."""

    d_model: int = 1024
    encoder_layers: int = 12
    decoder_layers: int = 12
    encoder_attention_heads: int = 16
    decoder_attention_heads: int = 16
    encoder_ffn_dim: int = 4096
    decoder_ffn_dim: int = 4096
    max_position_embeddings: int = 1024
    vocab_size: int = 50265

    def __post_init__(self) -> None:
        for heads in (self.encoder_attention_heads, self.decoder_attention_heads):
            if heads < 1 or self.d_model % heads != 0:
                raise ValueError("d_model must be a multiple of the numbers of attention heads")

    def sizes(self, stack: str) -> LlamaConfig:
        """Return the sizes of the "encoder" or the "decoder", under LLaMA's names."""
        return LlamaConfig(
            vocab_size=self.vocab_size,
            hidden_size=self.d_model,
            intermediate_size=getattr(self, f"{stack}_ffn_dim"),
            num_hidden_layers=getattr(self, f"{stack}_layers"),
            num_attention_heads=getattr(self, f"{stack}_attention_heads"),
        )


class Memory(NamedTuple):
    """The encoder's output, which the decoder cross-attends to."""

    states: Tensor  # [B, L, W]
    mask: Tensor  # [B, 1, L] the attention mask, false at a short prompt's padding
    projected: dict[nn.Module, list[Tensor]]  # the cross-attention KV cache, by layer. It is filled only in generation


def attention_projections(width: int) -> Any:
    return group(
        q_proj=nn.Linear(width, width),
        k_proj=nn.Linear(width, width),
        v_proj=nn.Linear(width, width),
        out_proj=nn.Linear(width, width),
    )


class Layer(nn.Module):
    """A layer of BART's encoder. BART is post-norm: LayerNorm follows each residual addition."""

    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__()
        width = config.hidden_size
        self.heads = config.num_attention_heads
        self.self_attn = attention_projections(width)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.drop = nn.Dropout(dropout)
        self.fc1 = nn.Linear(width, config.intermediate_size)
        self.fc2 = nn.Linear(config.intermediate_size, width)
        self.final_layer_norm = nn.LayerNorm(width)

    def project(self, layers: Any, x: Tensor, names: str) -> list[Tensor]:
        """Return a projection [B, T, H, D] of `x` for each letter of `names`: "kv" gives the keys and the values."""
        projections = []
        for name in names:
            linear = layers[f"{name}_proj"]
            projections.append(linear(x).unflatten(2, (self.heads, -1)))
        return projections

    def feed_forward(self, x: Tensor) -> Tensor:
        y = self.fc2(F.gelu(self.fc1(x)))
        return self.final_layer_norm(x + self.drop(y))

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.project(self.self_attn, x, "qkv")
        y = self.self_attn.out_proj(cross_attend(q, k, v, mask))  # self-attention, but not causal
        x = self.self_attn_layer_norm(x + self.drop(y))
        return self.feed_forward(x)


class DecoderLayer(Layer):
    """A layer of BART's decoder: causal self-attention, cross-attention to the encoder's output, and the MLP."""

    def __init__(self, config: LlamaConfig, dropout: float) -> None:
        super().__init__(config, dropout)
        self.encoder_attn = attention_projections(config.hidden_size)
        self.encoder_attn_layer_norm = nn.LayerNorm(config.hidden_size)

    def forward(self, x: Tensor, memory: Memory, place: PositionInfo, cache: LayerCache | None) -> Tensor:  # type: ignore[override]
        q, k, v = self.project(self.self_attn, x, "qkv")
        y = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), place, cache)  # [B, H, T, D]
        y = self.self_attn.out_proj(y.transpose(1, 2).flatten(2))
        x = self.self_attn_layer_norm(x + self.drop(y))

        # The encoder's output is the same at every decode step, so generation projects it only once.
        if self in memory.projected:
            k, v = memory.projected[self]
        else:
            k, v = self.project(self.encoder_attn, memory.states, "kv")
            if cache is not None:
                memory.projected[self] = [k, v]
        (q,) = self.project(self.encoder_attn, x, "q")
        y = self.encoder_attn.out_proj(cross_attend(q, k, v, memory.mask))
        x = self.encoder_attn_layer_norm(x + self.drop(y))

        return self.feed_forward(x)


def bart_stack(layer_class: type[Layer], config: LlamaConfig, positions: int, dropout: float) -> Any:
    """Return the modules of BART's encoder or decoder, other than the token embedding that the two share."""
    return group(
        embed_positions=nn.Embedding(positions + POSITION_OFFSET, config.hidden_size),
        layernorm_embedding=nn.LayerNorm(config.hidden_size),
        layers=nn.ModuleList(layer_class(config, dropout) for _ in range(config.num_hidden_layers)),
    )
