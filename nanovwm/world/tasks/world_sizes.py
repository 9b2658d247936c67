"""The keys of the `world` recipe that follow from the frame size and `scale`. configs/world.toml has the rest."""

from typing import Any

GRID = 4  # a frame has GRID × GRID codes, so its side is a multiple of this
MIN_FRAME_SIZE = 16
MAX_CHOSEN_FRAME_SIZE = 64  # larger frames are shrunk to this, unless the recipe sets frame_size


def sizes(frame_size: int, scale: int, steps: int | None) -> dict[str, Any]:
    """Return default values by their dotted keys. `steps` is the transformer's, if the recipe sets them."""
    steps = steps or 2700 * scale
    return {
        "tokenizer.model.vq.resolution": frame_size,
        "tokenizer.model.vq.stem_stride": frame_size // GRID,
        "tokenizer.model.vq.block_out_channels": [64 * scale],
        "tokenizer.model.vq.num_vq_embeddings": 512 * scale,
        "tokenizer.model.vq.num_dyn_embeddings": 128 * scale,
        "tokenizer.train.batch_size": 8 * scale,
        "tokenizer.train.steps": max(1, round(0.5 * steps)),
        "model.llama.hidden_size": 64 * scale,
        "model.llama.intermediate_size": 128 * scale,
        "model.llama.num_hidden_layers": 2 + scale,
        "model.llama.num_attention_heads": max(4, scale),
        "train.batch_size": 12 * scale,
        "train.steps": steps,
        "goal.train.batch_size": 16 * scale,
        "goal.train.steps": max(1, round(0.2 * steps)),
    }
