"""IDEFICS (Laurençon et al., 2023), a VLM with Flamingo's design: a LLaMA with gated cross-attention to images.

It differs from otter.py in these ways. The gated layers use LLaMA's RMSNorm and MLP. The Perceiver resampler is
optional, and so is QK-norm. A token attends to the latest `<image>` only if no end-of-text token has come since.

Shapes: P image features, L latents, C the vision encoder's width, and those of answerer.py.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.clip import Vision, VisionConfig
from ...models.llama import MLP, Block, KVCache, LlamaConfig, position_info
from .answerer import Answerer, CrossAttentionInputs, Media, cross_attend, cross_attention_inputs, group, make_head


@dataclass(frozen=True)
class IdeficsConfig:
    text: LlamaConfig
    vision: VisionConfig
    image_id: int
    eos_id: int
    # The rest are named as in config.json.
    cross_layer_interval: int = 1
    qk_layer_norms: bool = False
    alpha_type: str = "float"  # a gate is one number, or with "vector" one per channel
    use_resampler: bool = False
    resampler_n_latents: int = 64
    resampler_depth: int = 6
    resampler_n_heads: int = 16
    resampler_head_dim: int = 96
    qk_layer_norms_perceiver: bool = False

    def __post_init__(self) -> None:
        if self.cross_layer_interval < 1 or self.text.num_hidden_layers % self.cross_layer_interval != 0:
            raise ValueError("cross_layer_interval must divide num_hidden_layers")
        if self.resampler_depth > 1024:
            raise ValueError(f"resampler_depth is {self.resampler_depth}, and the limit is 1024")


class Attention(nn.Module):
    """Cross-attention from vectors of size `width` to vectors of size `source`, with `heads` heads of `size` channels.

    `norms` holds the two QK-norm layers, or is empty. The output projection is left to the users of this class, because
    checkpoints name it differently in each.
    """

    def __init__(self, width: int, source: int, heads: int, size: int, norms: list[nn.Module]) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj = nn.Linear(width, heads * size, bias=False)
        self.k_proj = nn.Linear(source, heads * size, bias=False)
        self.v_proj = nn.Linear(source, heads * size, bias=False)
        if not norms:
            norms = [nn.Identity(), nn.Identity()]
        self.q_layer_norm, self.k_layer_norm = norms

    def read(self, x: Tensor, source: Tensor, visible: Tensor | None = None) -> Tensor:
        """Return the attention output [B, T, H·D] of `x` over `source`, under the attention mask `visible`."""
        q = self.q_proj(x).unflatten(2, (self.heads, -1))  # [B, T, H, D]
        k = self.k_proj(source).unflatten(2, (self.heads, -1))  # [B, keys, H, D]
        v = self.v_proj(source).unflatten(2, (self.heads, -1))
        return cross_attend(self.q_layer_norm(q), self.k_layer_norm(k), v, visible)


class PerceiverAttention(Attention):
    def __init__(self, config: IdeficsConfig) -> None:
        width = config.vision.hidden_size
        heads = config.resampler_n_heads
        head_size = config.resampler_head_dim
        qk_norms: list[nn.Module] = []
        if config.qk_layer_norms_perceiver:
            qk_norms = [nn.LayerNorm(head_size), nn.LayerNorm(head_size)]
        super().__init__(width, width, heads, head_size, qk_norms)
        self.context_layer_norm = nn.LayerNorm(width)
        self.latents_layer_norm = nn.LayerNorm(width)
        self.output_proj = nn.Linear(heads * head_size, width, bias=False)

    def forward(self, latents: Tensor, features: Tensor) -> Tensor:
        # The latents attend to the image features and to each other.
        queries = self.latents_layer_norm(latents)  # [N, L, C]
        source = torch.cat([self.context_layer_norm(features), queries], dim=1)  # [N, P + L, C]
        return latents + self.output_proj(self.read(queries, source))


class PerceiverMLP(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln = nn.LayerNorm(width)
        self.fc = nn.Linear(width, 4 * width, bias=False)
        self.c_proj = nn.Linear(4 * width, width, bias=False)

    def forward(self, latents: Tensor) -> Tensor:
        hidden = self.fc(self.ln(latents))
        return latents + self.c_proj(F.relu(hidden))


class Perceiver(nn.Module):
    def __init__(self, config: IdeficsConfig) -> None:
        super().__init__()
        width = config.vision.hidden_size
        self.latents = nn.Parameter(torch.randn(config.resampler_n_latents, width))
        self.blocks = nn.ModuleList()
        for _ in range(config.resampler_depth):
            self.blocks.append(nn.ModuleList([PerceiverAttention(config), PerceiverMLP(width)]))
        self.layer_norm = nn.LayerNorm(width)

    def forward(self, features: Tensor) -> Tensor:
        """Return the latents [N, L, C] of `features` [N, P, C]."""
        latents = self.latents.expand(len(features), -1, -1)
        for block in self.blocks:
            attention, mlp = block.children()
            latents = attention(latents, features)
            latents = mlp(latents)
        return self.layer_norm(latents)


class GatedBlock(nn.Module):
    """Gated cross-attention from the text to the images, followed by a gated MLP. Both gates start at tanh(0) = 0."""

    def __init__(self, config: IdeficsConfig) -> None:
        super().__init__()
        text = config.text
        width = text.hidden_size
        vision_width = config.vision.hidden_size
        eps = text.rms_norm_eps
        qk_norms: list[nn.Module] = []
        if config.qk_layer_norms:
            qk_norms = [nn.RMSNorm(text.head_size, eps), nn.RMSNorm(text.head_size, eps)]
        self.cross_attn = Attention(width, vision_width, text.num_attention_heads, text.head_size, qk_norms)
        self.cross_attn.o_proj = nn.Linear(width, width, bias=False)
        self.mlp = MLP(text)
        self.input_layernorm = nn.RMSNorm(width, eps)
        self.post_attention_layernorm = nn.RMSNorm(width, eps)
        gate_shape = (1, 1, width) if config.alpha_type == "vector" else (1,)
        self.alpha_cross_attn = nn.Parameter(torch.zeros(gate_shape))
        self.alpha_dense = nn.Parameter(torch.zeros(gate_shape))

    def forward(self, x: Tensor, seen: CrossAttentionInputs) -> Tensor:
        o_proj = self.cross_attn.get_submodule("o_proj")
        y = self.cross_attn.read(self.input_layernorm(x), seen.latents, seen.visible)
        x = x + self.alpha_cross_attn.tanh() * o_proj(y) * seen.sighted
        return x + self.alpha_dense.tanh() * self.mlp(self.post_attention_layernorm(x))


class Idefics(Answerer):
    table = "model.embed_tokens"
    needs_media = True

    def __init__(self, idefics: IdeficsConfig, dropout: float = 0.0) -> None:
        super().__init__()
        text = idefics.text
        self.idefics = idefics
        self.config = text
        num_gated_layers = text.num_hidden_layers // idefics.cross_layer_interval
        self.model = group(
            vision_model=Vision(idefics.vision),
            perceiver_resampler=Perceiver(idefics) if idefics.use_resampler else nn.Identity(),
            gated_cross_attn_layers=nn.ModuleList(GatedBlock(idefics) for _ in range(num_gated_layers)),
            embed_tokens=nn.Embedding(text.vocab_size, text.hidden_size),
            layers=nn.ModuleList(Block(text, dropout) for _ in range(text.num_hidden_layers)),
            norm=nn.RMSNorm(text.hidden_size, text.rms_norm_eps),
        )
        self.lm_head = make_head(text)

    def see(self, media: Media) -> tuple[Tensor, Tensor]:
        """Return each medium's latents [U, L, C], and which media each row shows [B, M]."""
        features = self.model.vision_model(media.pixels)  # [N, P, C]
        latents = self.model.perceiver_resampler(features)  # [N, L, C]
        image_indices = media.members[:, 0]  # [U]: here a medium is always one image
        return latents[image_indices], media.shown

    def _attended_medium(self, ids: Tensor) -> Tensor:
        """Return which of its row's media each token attends to [B, T]: the latest in its own document, or else -1."""
        is_image = ids == self.idefics.image_id
        latest_image = is_image.cumsum(dim=1) - 1
        # Number the documents in each row. An end-of-text token belongs to the document that it ends.
        is_eos = (ids == self.idefics.eos_id).long()
        document = is_eos.cumsum(dim=1) - is_eos
        latest_image_document = torch.where(is_image, document, 0).cummax(dim=1).values
        return torch.where(latest_image_document == document, latest_image, -1)

    def decode(self, ids: Tensor, seen: tuple[Tensor, Tensor], start: int = 0, cache: KVCache | None = None) -> Tensor:
        x, positions = self.embed(ids, start)
        latents, shown = seen
        medium = self._attended_medium(ids)  # from all the text, so that a decode step still finds its image
        images = cross_attention_inputs(latents, shown, medium[:, start:])
        place = position_info(x, self.config.frequencies(x.device), positions, cache)

        interval = self.idefics.cross_layer_interval
        for i, layer in enumerate(self.model.layers):
            if i % interval == 0:
                gated_layer = self.model.gated_cross_attn_layers[i // interval]
                x = gated_layer(x, images)
            layer_cache = None if cache is None else cache.layers[i]
            x = layer(x, place, layer_cache)
        return self.model.norm(x)
