"""CLIP's text encoder and vision transformer (ViT) (Radford et al., 2021), and SigLIP's vision transformer.

All three are stacks of the same pre-norm `Layer`, with learned position embeddings. They are here to condition other
models, such as a text-to-image model or a VLM, so there is no contrastive loss and no pooling of images.

The file imports only torch, so it can be copied alone. Submodules and config keys are named as in transformers, whose
weights load with no renaming. An `nn.ModuleDict` here only adds a level to those names.

Shapes: B texts or images, T tokens, W width (`hidden_size`), h×w the grid of an image's patches.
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
    """What the text and vision configs have in common."""

    hidden_size: int = 512
    intermediate_size: int = 2048  # the MLP's inner width
    num_hidden_layers: int = 12
    num_attention_heads: int = 8
    hidden_act: str = "quick_gelu"  # a key of ACTIVATIONS
    layer_norm_eps: float = 1e-5

    def __post_init__(self) -> None:
        for field in fields(self):
            if field.type is not int:
                continue
            value = getattr(self, field.name)
            minimum = 0 if field.name == "eos_token_id" else 1
            if type(value) is not int or value < minimum:
                raise ValueError(f"{field.name} must be a positive integer, not {value!r}")
        if type(self.layer_norm_eps) not in (int, float):
            raise ValueError(f"layer_norm_eps must be a number, not {self.layer_norm_eps!r}")
        if self.hidden_act not in ACTIVATIONS:
            raise ValueError(f"hidden_act is {self.hidden_act!r}, but only {', '.join(ACTIVATIONS)} are supported")
        if self.hidden_size % self.num_attention_heads != 0 or self.num_hidden_layers > 1024:
            raise ValueError("num_attention_heads must divide hidden_size, and num_hidden_layers is at most 1024")

    @classmethod
    def from_dict(cls, config: dict[str, Any]) -> Self:
        """Build a config from a transformers config.json. Keys that are not fields are ignored."""
        values = {field.name: config[field.name] for field in fields(cls) if field.name in config}
        return cls(**values)


@dataclass(frozen=True)
class CLIPTextConfig(EncoderConfig):
    vocab_size: int = 49408
    projection_dim: int = 512  # the size of the pooled text embedding
    max_position_embeddings: int = 77
    eos_token_id: int = 49407  # the end-of-text token


@dataclass(frozen=True)
class VisionConfig(EncoderConfig):
    image_size: int = 224  # the side of a full-sized image, in pixels
    patch_size: int = 14  # the side of the square of pixels that becomes one token


class Layer(nn.Module):
    """One pre-norm transformer layer. Attention is causal for text, and bidirectional for images."""

    def __init__(self, config: EncoderConfig) -> None:
        super().__init__()
        self.config = config
        width = config.hidden_size
        self.layer_norm1 = nn.LayerNorm(width, config.layer_norm_eps)
        self.layer_norm2 = nn.LayerNorm(width, config.layer_norm_eps)
        self.self_attn = nn.ModuleDict()
        for name in ("q_proj", "k_proj", "v_proj", "out_proj"):
            self.self_attn[name] = nn.Linear(width, width)
        self.mlp = nn.ModuleDict()
        self.mlp["fc1"] = nn.Linear(width, config.intermediate_size)
        self.mlp["fc2"] = nn.Linear(config.intermediate_size, width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self._attend(self.layer_norm1(x))
        return x + self._feed_forward(self.layer_norm2(x))

    def _attend(self, x: Tensor) -> Tensor:
        heads = (self.config.num_attention_heads, -1)
        q = self.self_attn["q_proj"](x).unflatten(2, heads).transpose(1, 2)  # [B, heads, T, W / heads]
        k = self.self_attn["k_proj"](x).unflatten(2, heads).transpose(1, 2)
        v = self.self_attn["v_proj"](x).unflatten(2, heads).transpose(1, 2)
        is_text = isinstance(self.config, CLIPTextConfig)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=is_text)
        out = out.transpose(1, 2).flatten(2)  # [B, T, W]
        return self.self_attn["out_proj"](out)

    def _feed_forward(self, x: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.config.hidden_act]
        x = activation(self.mlp["fc1"](x))
        return self.mlp["fc2"](x)


class TextModel(nn.Module):
    """Holds the text encoder's layers under the checkpoints' names. `CLIPText.forward` runs them."""

    def __init__(self, config: CLIPTextConfig) -> None:
        super().__init__()
        self.embeddings = nn.ModuleDict()
        self.embeddings["token_embedding"] = nn.Embedding(config.vocab_size, config.hidden_size)
        self.embeddings["position_embedding"] = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.encoder = nn.ModuleDict({"layers": layers})
        self.final_layer_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)


class CLIPText(nn.Module):
    """CLIP's text encoder: transformers' `CLIPTextModelWithProjection`."""

    def __init__(self, config: CLIPTextConfig) -> None:
        super().__init__()
        self.config = config
        self.text_model = TextModel(config)
        self.text_projection = nn.Linear(config.hidden_size, config.projection_dim, bias=False)

    def forward(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the penultimate hidden states [B, T, W] and the pooled embedding [B, projection_dim] of `ids` [B, T].

        The first is the last layer's input. The second is the final state of the first end-of-text token, projected.
        """
        model = self.text_model
        positions = torch.arange(ids.shape[1], device=ids.device)
        x = model.embeddings["token_embedding"](ids)
        x = x + model.embeddings["position_embedding"](positions)
        penultimate = x
        for layer in model.encoder["layers"].children():
            penultimate = x
            x = layer(x)

        if self.config.eos_token_id == 2:
            # Old configs give the end-of-text token as 2, which is wrong. In their vocabulary it has the highest id.
            eos_positions = ids.argmax(dim=1)  # [B]
        else:
            is_eos = ids == self.config.eos_token_id
            eos_positions = is_eos.int().argmax(dim=1)
        pooled = x.take_along_dim(eos_positions[:, None, None], dim=1)[:, 0]  # [B, W]
        pooled = model.final_layer_norm(pooled)
        return penultimate, self.text_projection(pooled)


class Patches(nn.Module):
    """Embed images as tokens [B, T, W], one per patch. CLIP puts a class token first, and SigLIP has none."""

    def __init__(self, config: VisionConfig, siglip: bool) -> None:
        super().__init__()
        width = config.hidden_size
        self.side = config.image_size // config.patch_size  # h and w of a full-sized image
        tokens = self.side**2
        self.class_embedding: nn.Parameter | None = None
        if not siglip:
            self.class_embedding = nn.Parameter(torch.randn(width))
            tokens += 1
        self.patch_embedding = nn.Conv2d(3, width, config.patch_size, stride=config.patch_size, bias=siglip)
        self.position_embedding = nn.Embedding(tokens, width)

    def forward(self, pixels: Tensor) -> Tensor:
        grid = self.patch_embedding(pixels)  # [B, W, h, w]
        x = grid.flatten(2).mT  # [B, h·w, W]
        if self.class_embedding is not None:
            class_token = self.class_embedding.expand(len(x), 1, -1)
            x = torch.cat([class_token, x], dim=1)
            positions = torch.arange(x.shape[1], device=x.device)
        else:
            # SigLIP also takes smaller images. A patch gets the position of the one at the same relative place in a
            # full-sized image.
            h, w = grid.shape[2:]
            rows = torch.arange(h, device=x.device) * self.side // h
            columns = torch.arange(w, device=x.device) * self.side // w
            positions = (rows[:, None] * self.side + columns).flatten()  # [h·w]
        return x + self.position_embedding(positions)


class Vision(nn.Module):
    """CLIP's vision transformer, or SigLIP's if `siglip`."""

    def __init__(self, config: VisionConfig, siglip: bool = False) -> None:
        super().__init__()
        self.config = config
        self.siglip = siglip
        self.embeddings = Patches(config, siglip)
        # The checkpoints misspell this name.
        self.pre_layrnorm = nn.Identity() if siglip else nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.encoder = nn.ModuleDict({"layers": layers})
        self.post_layernorm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the last hidden states [B, T, W] of normalised images `pixels` [B, 3, height, width].

        SigLIP's go through `post_layernorm`. CLIP's don't, since CLIP uses that norm only to pool its class token.
        """
        x = self.embeddings(pixels)
        x = self.pre_layrnorm(x)
        for layer in self.encoder["layers"].children():
            x = layer(x)
        if self.siglip:
            x = self.post_layernorm(x)
        return x
