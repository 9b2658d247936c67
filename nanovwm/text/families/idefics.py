"""IDEFICS (Laurençon et al., 2023), a VLM with Flamingo's design: a LLaMA with gated cross-attention to images.

It differs from otter.py in these ways. The gated layers use LLaMA's RMSNorm and MLP. The Perceiver resampler is
optional, and so is QK-norm. A token attends to the latest `<image>` only if no end-of-text token has come since.

Its checkpoints keep the rows of added tokens in separate tensors, for both the token embedding and the output head.
`read` joins each pair into one tensor, and `write` splits it again.

Shapes: P image features, L latents, C the vision encoder's width, and those of network.py.
"""

from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor, nn

from ...formats.schema import convert
from ...models.clip import Vision, VisionConfig
from ...models.llama import MLP, Block, KVCache, LlamaConfig, position_info
from ..chat import Piece
from ..network import CrossAttentionInputs, LanguageModel, Media, cross_attend, cross_attention_inputs, group, make_head
from . import CLIP_MEAN, CLIP_STD, Family, Files, fixed_resolution, normalised, resize_to_square, special_token_id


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

    def read(self, x: Tensor, source: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return the attention output [B, T, H·D] of `x` over `source`, under the attention mask `mask`."""
        q = self.q_proj(x).unflatten(2, (self.heads, -1))  # [B, T, H, D]
        k = self.k_proj(source).unflatten(2, (self.heads, -1))  # [B, keys, H, D]
        v = self.v_proj(source).unflatten(2, (self.heads, -1))
        return cross_attend(self.q_layer_norm(q), self.k_layer_norm(k), v, mask)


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

    def forward(self, x: Tensor, encoded: CrossAttentionInputs) -> Tensor:
        o_proj = self.cross_attn.get_submodule("o_proj")
        y = self.cross_attn.read(self.input_layernorm(x), encoded.latents, encoded.mask)
        x = x + self.alpha_cross_attn.tanh() * o_proj(y) * encoded.has_medium
        return x + self.alpha_dense.tanh() * self.mlp(self.post_attention_layernorm(x))


class Idefics(LanguageModel):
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

    def encode_media(self, media: Media) -> tuple[Tensor, Tensor]:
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

    def decode(
        self, ids: Tensor, encoded: tuple[Tensor, Tensor], start: int = 0, cache: KVCache | None = None
    ) -> Tensor:
        x, positions = self.embed(ids, start)
        latents, shown = encoded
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


# Preprocessing images, and reading and writing checkpoints.

# Defaults for the keys that a config.json leaves out.
TEXT: dict[str, Any] = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008}
DEPTHS: dict[str, Any] = {"num_hidden_layers": 32, "num_attention_heads": 32}
VISION = {"intermediate_size": 5120, "num_hidden_layers": 32, "num_attention_heads": 16, "hidden_act": "gelu"}

# A layer -> its submodule that holds the added tokens' rows, in a checkpoint.
ADDED = {"model.embed_tokens": "additional_embedding", "lm_head": "additional_fc"}


def preprocess(
    config: IdeficsConfig, fake: int, media: list[list[Image.Image]], resolution: int | None
) -> tuple[list[Piece], list[Tensor]]:
    """Return the tokens that stand for `media`, and each image's pixels [1, 3, side, side].

    Each frame of a video counts as an image. `fake` is the id of the token that goes around and between the images.
    """
    side = fixed_resolution(config.vision.image_size, resolution)
    frames = [frame for medium in media for frame in medium]
    pixels = normalised(resize_to_square(frames, side), CLIP_MEAN, CLIP_STD)
    pieces: list[Piece] = [fake]
    for _ in frames:
        pieces += [config.image_id, fake]
    return pieces, list(pixels.split(1))


def join_added_rows(tensors: dict[str, Tensor]) -> None:
    for layer, submodule in ADDED.items():
        name = f"{layer}.weight"
        added_rows = tensors.pop(f"{layer}.{submodule}.weight", None)
        if added_rows is not None and name in tensors:
            tensors[name] = torch.cat([tensors[name], added_rows])


def model_config(config: dict[str, Any], files: Files) -> IdeficsConfig:
    """Return the model's config. `config` is config.json with the defaults filled in."""
    vocabulary = config["vocab_size"] + config.get("additional_vocab_size", 0)
    text = LlamaConfig.from_dict(config | {"vocab_size": vocabulary})
    vision_settings = config["vision_config"]
    vision_width = vision_settings.get("embed_dim", vision_settings.get("hidden_size"))
    vision = VisionConfig.from_dict(VISION | vision_settings | {"hidden_size": vision_width})
    image_id = special_token_id(files.tokenizer, "<image>")
    eos_id = special_token_id(files.tokenizer, "</s>")

    settings = config.get("perceiver_config", {}) | config  # both may have `use_resampler`, and the outer one counts
    options = {}
    for field in fields(IdeficsConfig)[4:]:  # all but the four above
        if field.name in settings:
            options[field.name] = convert(field.type, settings[field.name], field.name)
    return IdeficsConfig(text, vision, image_id, eos_id, **options)


def prompt_format(files: Files) -> str:
    if files.fine_tuned:
        return "idefics"
    if "<end_of_utterance>" in files.tokenizer.ids:  # only the instruct models have this token
        return "idefics-instruct"
    return "plain"


def read(files: Files, dropout: float) -> Family:
    config = TEXT | DEPTHS | files.config
    join_added_rows(files.tensors)
    idefics = model_config(config, files)
    fake_id = special_token_id(files.tokenizer, "<fake_token_around_image>")
    return Family(
        model=Idefics(idefics, dropout),
        format=prompt_format(files),
        limit=config.get("max_position_embeddings", config.get("max_sequence_length", 2048)),
        tied=idefics.text.tie_word_embeddings,
        targets=("q_proj", "v_proj"),
        trained=("connector", "head"),
        vision=r"model\.vision_model",
        connector="perceiver_resampler|gated_cross_attn_layers",
        preprocess=partial(preprocess, idefics, fake_id),
        placeholders=(idefics.image_id,),
    )


def write(files: Files, vocabulary: int, resolution: int | None) -> None:
    base_vocabulary = files.config.get("vocab_size", TEXT["vocab_size"])
    files.config["additional_vocab_size"] = vocabulary - base_vocabulary
    if vocabulary <= base_vocabulary:
        return
    for layer, submodule in ADDED.items():
        weight = files.tensors.get(f"{layer}.weight")
        if weight is not None:  # there are no tensors when only an adapter is saved
            files.tensors[f"{layer}.weight"] = weight[:base_vocabulary]
            files.tensors[f"{layer}.{submodule}.weight"] = weight[base_vocabulary:]
