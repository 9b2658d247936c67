"""SmolVLM (Marafioti et al., 2025), a small VLM with Idefics3's architecture.

A SigLIP vision encoder reads each tile of an image. A pixel shuffle and a linear layer turn its features into fewer,
wider vectors, which replace the embeddings of the `<image>` tokens in a LLaMA.

Shapes: N tiles, C the vision encoder's width, and those of answerer.py.
"""

import torch
from torch import Tensor, nn

from ...models.clip import Vision, VisionConfig
from ...models.llama import KVCache, LlamaConfig, Transformer
from .answerer import Answerer, Media, features_in_text_order, fill_placeholders, group, make_head

TILES_PER_CHUNK = 8


class SmolVLM(Answerer):
    table = "model.text_model.embed_tokens"

    def __init__(self, config: LlamaConfig, vision: VisionConfig, scale: int, image_id: int, dropout: float) -> None:
        super().__init__()
        self.config = config
        self.scale = scale
        self.image_id = image_id
        projection = nn.Linear(vision.hidden_size * scale**2, config.hidden_size, bias=False)
        self.model = group(
            vision_model=Vision(vision, siglip=True),
            connector=group(modality_projection=group(proj=projection)),
            text_model=Transformer(config, dropout),
        )
        self.lm_head = make_head(config)

    def see(self, media: Media) -> Tensor:
        """Return one vector [K, W] for each `<image>` token in the batch."""
        vision_model = self.model.vision_model
        # A batch may have hundreds of tiles, so inference encodes a few at a time. Training encodes them together,
        # because every rank must call each layer exactly once.
        chunks = media.pixels.split(TILES_PER_CHUNK) if torch.is_inference_mode_enabled() else [media.pixels]
        features = torch.cat([vision_model(chunk) for chunk in chunks])  # [N, patches, C]

        # Pixel shuffle: each square of scale × scale patches becomes one token.
        patches_per_side = media.pixels.shape[2] // vision_model.config.patch_size
        side = patches_per_side // self.scale
        grid = features.unflatten(1, (side, self.scale, side, self.scale))
        squares = grid.transpose(2, 3).flatten(3)  # [N, side, side, scale·scale·C]
        vectors = self.model.connector.modality_projection.proj(squares)  # [N, side, side, W]
        return features_in_text_order(vectors, media)

    def decode(self, ids: Tensor, seen: Tensor | None, start: int = 0, cache: KVCache | None = None) -> Tensor:
        x, positions = self.embed(ids, start)
        if seen is not None and start == 0:  # after the prefill, the images are in the KV cache
            x = fill_placeholders(x, ids == self.image_id, seen)
        return self.model.text_model(x, positions, cache)
