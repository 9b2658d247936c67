"""SmolVLM (Marafioti et al., 2025), which is Idefics3: SigLIP's features of each tile stand in for `<image>` tokens."""

import torch
from torch import Tensor, nn

from ...models.clip import Vision, VisionConfig
from ...models.llama import KVCache, LlamaConfig, Transformer
from .answerer import Answerer, Media, group, in_order, make_head, spliced


class SmolVLM(Answerer):
    table = "model.text_model.embed_tokens"

    def __init__(self, config: LlamaConfig, vision: VisionConfig, scale: int, image_id: int, dropout: float) -> None:
        super().__init__()
        self.config, self.scale, self.image_id = config, scale, image_id
        projection = nn.Linear(vision.hidden_size * scale**2, config.hidden_size, bias=False)
        self.model = group(
            vision_model=Vision(vision, siglip=True),
            connector=group(modality_projection=group(proj=projection)),
            text_model=Transformer(config, dropout),
        )
        self.lm_head = make_head(config)

    def see(self, media: Media) -> Tensor:
        # A batch may have hundreds of tiles. In training each rank must call each layer once, so they go in together.
        chunks = media.pixels.split(8) if torch.is_inference_mode_enabled() else [media.pixels]
        features = torch.cat([self.model.vision_model(chunk) for chunk in chunks])
        # Each square of scale×scale patches becomes one token.
        side = media.pixels.shape[2] // self.model.vision_model.config.patch_size // self.scale
        squares = features.unflatten(1, (side, self.scale, side, self.scale)).transpose(2, 3).flatten(3)
        return in_order(self.model.connector.modality_projection.proj(squares), media)

    def decode(self, ids: Tensor, seen: Tensor | None, start: int = 0, cache: KVCache | None = None) -> Tensor:
        x, positions = self.embed(ids, start)
        if seen is not None and start == 0:
            x = spliced(x, ids == self.image_id, seen)
        return self.model.text_model(x, positions, cache)
