"""CLIP's text and vision encoders (Radford et al., 2021), and SigLIP's vision encoder, named as in transformers.

Imports only torch, so it can be copied alone. Shapes: B texts or pictures, T tokens, W width.
"""

from dataclasses import dataclass, fields
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ACTIVATIONS = {
    "quick_gelu": lambda x: x * (1.702 * x).sigmoid(),
    "gelu": F.gelu,
    "gelu_pytorch_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


@dataclass(frozen=True)
class EncoderConfig:
    hidden_size: int = 512
    intermediate_size: int = 2048
    num_hidden_layers: int = 12
    num_attention_heads: int = 8
    hidden_act: str = "quick_gelu"
    layer_norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if field.type is int and not (type(value) is int and value >= (field.name != "eos_token_id")):
                raise ValueError(f"{field.name} must be a positive integer, not {value!r}")
        if type(self.layer_norm_eps) not in (int, float):
            raise ValueError(f"layer_norm_eps must be a number, not {self.layer_norm_eps!r}")
        if self.hidden_act not in ACTIVATIONS:
            raise ValueError(f"hidden_act is {self.hidden_act!r}, but only {', '.join(ACTIVATIONS)} are supported")
        if self.hidden_size % self.num_attention_heads or self.num_hidden_layers > 1024:
            raise ValueError("num_attention_heads must divide hidden_size, and num_hidden_layers is at most 1024")

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> Self:
        return cls(**{field.name: config[field.name] for field in fields(cls) if field.name in config})


@dataclass(frozen=True)
class CLIPTextConfig(EncoderConfig):
    vocab_size: int = 49408
    projection_dim: int = 512
    max_position_embeddings: int = 77
    eos_token_id: int = 49407


@dataclass(frozen=True)
class VisionConfig(EncoderConfig):
    image_size: int = 224
    patch_size: int = 14


class Layer(nn.Module):
    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        width, inner, self.config = config.hidden_size, config.intermediate_size, config
        self.layer_norm1, self.layer_norm2 = (nn.LayerNorm(width, config.layer_norm_eps) for _ in range(2))
        self.self_attn = nn.ModuleDict({f"{name}_proj": nn.Linear(width, width) for name in ("q", "k", "v", "out")})
        self.mlp = nn.ModuleDict({"fc1": nn.Linear(width, inner), "fc2": nn.Linear(inner, width)})

    def forward(self, x: Tensor) -> Tensor:
        normed, heads = self.layer_norm1(x), (self.config.num_attention_heads, -1)
        q, k, v = (self.self_attn[f"{name}_proj"](normed).unflatten(2, heads).transpose(1, 2) for name in "qkv")
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=isinstance(self.config, CLIPTextConfig))
        x = x + self.self_attn["out_proj"](mixed.transpose(1, 2).flatten(2))
        return x + self.mlp["fc2"](ACTIVATIONS[self.config.hidden_act](self.mlp["fc1"](self.layer_norm2(x))))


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


class Patches(nn.Module):
    def __init__(self, config: VisionConfig, siglip: bool) -> None:
        super().__init__()
        width, patch, self.side = config.hidden_size, config.patch_size, config.image_size // config.patch_size
        self.class_embedding = None if siglip else nn.Parameter(torch.randn(width))
        self.patch_embedding = nn.Conv2d(3, width, patch, patch, bias=siglip)
        self.position_embedding = nn.Embedding(self.side**2 + (not siglip), width)

    def forward(self, pixels: Tensor) -> Tensor:
        x = (grid := self.patch_embedding(pixels)).flatten(2).mT
        if self.class_embedding is not None:
            x = torch.cat([self.class_embedding.expand(len(x), 1, -1), x], 1)
            return x + self.position_embedding(torch.arange(x.shape[1], device=x.device))
        # A smaller picture's patches take the positions of those at the same places in a full-sized one.
        rows, columns = (torch.arange(n, device=x.device) * self.side // n for n in grid.shape[2:])
        return x + self.position_embedding((rows[:, None] * self.side + columns).flatten())


class Vision(nn.Module):
    """CLIP's has a class token first, and its last norm is only for that token's use. SigLIP's has none."""

    def __init__(self, config: VisionConfig, siglip: bool = False) -> None:
        super().__init__()
        self.config, self.siglip, self.embeddings = config, siglip, Patches(config, siglip)
        self.pre_layrnorm = nn.Identity() if siglip else nn.LayerNorm(config.hidden_size, config.layer_norm_eps)  # sic
        self.encoder = nn.ModuleDict({"layers": nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))})
        self.post_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, pixels: Tensor) -> Tensor:
        """Normalised `pixels` [B, 3, H, W] to the last hidden states [B, T, W]."""
        x = self.pre_layrnorm(self.embeddings(pixels))
        for layer in self.encoder["layers"].children():
            x = layer(x)
        return self.post_layernorm(x) if self.siglip else x
