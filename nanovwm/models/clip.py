"""CLIP's text encoder (Radford et al., 2021), named as in transformers. Imports only torch, so it can be copied alone.

Shapes: B texts, T tokens, W width.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class CLIPTextConfig:
    vocab_size: int = 49408
    hidden_size: int = 512
    intermediate_size: int = 2048
    projection_dim: int = 512
    num_hidden_layers: int = 12
    num_attention_heads: int = 8
    max_position_embeddings: int = 77
    hidden_act: str = "quick_gelu"
    layer_norm_eps: float = 1e-5
    eos_token_id: int = 49407

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int and not (type(value) is int and value >= (field.name != "eos_token_id")):
                raise ValueError(f"{field.name} must be a positive integer, not {value!r}")
        if self.hidden_act not in ("quick_gelu", "gelu"):
            raise ValueError(f"hidden_act is {self.hidden_act!r}, but only 'quick_gelu' and 'gelu' are supported")
        if self.hidden_size % self.num_attention_heads or self.num_hidden_layers > 1024:
            raise ValueError("num_attention_heads must divide hidden_size, and num_hidden_layers is at most 1024")

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> Self:
        return cls(**{field.name: config[field.name] for field in fields(cls) if field.name in config})


class Layer(nn.Module):
    def __init__(self, config: CLIPTextConfig) -> None:
        super().__init__()
        width, inner, self.config = config.hidden_size, config.intermediate_size, config
        self.layer_norm1, self.layer_norm2 = (nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.self_attn = nn.ModuleDict({f"{name}_proj": nn.Linear(width, width) for name in ("q", "k", "v", "out")})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, inner), "fc2": nn.Linear(inner, width)})

    def forward(self, x: Tensor) -> Tensor:
        normed, heads = self.layer_norm1(x), (self.config.num_attention_heads, -1)
        q, k, v = (self.self_attn[f"{name}_proj"](normed).unflatten(2, heads).transpose(1, 2) for name in "qkv")
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.self_attn["out_proj"](mixed.transpose(1, 2).flatten(2))
        inner = self.mlp["fc1"](self.layer_norm2(x))
        inner = F.gelu(inner) if self.config.hidden_act == "gelu" else inner * (1.702 * inner).sigmoid()
        return x + self.mlp["fc2"](inner)


class TextModel(nn.Module):
    def __init__(self, config: CLIPTextConfig) -> None:
        super().__init__()
        rows = {"token_embedding": config.vocab_size, "position_embedding": config.max_position_embeddings}
        self.embeddings = nn.ModuleDict({name: nn.Embedding(n, config.hidden_size) for name, n in rows.items()})
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))})
        self.final_layer_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)


class CLIPText(nn.Module):
    def __init__(self, config: CLIPTextConfig) -> None:
        super().__init__()
        self.config, self.text_model = config, TextModel(config)
        self.text_projection = nn.Linear(config.hidden_size, config.projection_dim, bias=False)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Of `ids` [B, T]: the last layer's input [B, T, W], and the end token's state, projected [B, projection]."""
        model, positions = self.text_model, torch.arange(ids.shape[1], device=ids.device)
        x = penultimate = model.embeddings["token_embedding"](ids) + model.embeddings["position_embedding"](positions)
        for layer in model.encoder["layers"].children():
            penultimate, x = x, layer(x)
        # Old configs give the end token as 2, which is wrong. In their vocabulary it has the highest id.
        ends = (ids if self.config.eos_token_id == 2 else (ids == self.config.eos_token_id).int()).argmax(1)
        return penultimate, self.text_projection(model.final_layer_norm(x.take_along_dim(ends[:, None, None], 1)[:, 0]))
