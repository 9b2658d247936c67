"""The keys of the `world` recipe that follow from the frame size and `scale`. configs/world.toml has the rest."""

from typing import Any

GRID = 8  # the tokenizer cuts a frame into GRID × GRID patches, and halves that to 4×4 codes
MIN_FRAME_SIZE = 16
MAX_CHOSEN_FRAME_SIZE = 64  # larger frames are shrunk to this, unless the recipe sets frame_size


def sizes(frame_size: int, scale: int, steps: int | None) -> dict[str, Any]:
    """Return default values by their dotted keys. `steps` is the transformer's, if the recipe sets them."""
    steps = steps or 3000 * scale
    return {
        "tokenizer.model.vq.resolution": frame_size,
        "tokenizer.model.vq.stem_stride": frame_size // GRID,
        "tokenizer.model.vq.block_out_channels": [32 * scale, 48 * scale],
        "tokenizer.train.batch_size": 8 * scale,
        "tokenizer.train.steps": max(1, round(0.5 * steps)),
        "model.llama.hidden_size": 64 * scale,
        "model.llama.intermediate_size": 128 * scale,
        "model.llama.num_hidden_layers": 2 + scale,
        "model.llama.num_attention_heads": max(4, scale),
        "train.batch_size": 12 * scale,
        "train.steps": steps,
        "goal.train.batch_size": 32 * scale,
        "goal.train.steps": max(1, round(0.5 * steps)),
    }
