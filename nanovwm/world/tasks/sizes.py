"""The sizes of the task `world`: a frame size that suits the episodes, and the networks, batches and steps for it.

A view is one camera's frame. The tokenizer cuts it into square patches, and gives each one code.
"""

import itertools
import math
from typing import Any

from ...data.frame_arrays import Size, height_and_width, side_or_pair

CODES = 16  # of a view, as nearly as its shape allows
CHOSEN_CODES = range(12, 33)  # a frame size that is chosen from the episodes has so many
MAX_CODES = 64
MINUTES = 10  # the default time of a run. Times are rough, and are for 2 cores, at a scale of 1
STEPS = 3000  # of the transformer in that time, for one view
TRANSFORMER_SHARE = 0.45  # of that time
MIN_FRAME_SIZE = 16
MAX_CHOSEN_FRAME_SIZE = 64  # larger frames are shrunk to this, unless the recipe sets frame_size


def sizes(
    view: tuple[int, int], views: int, scale: int, steps: int | None, minutes: float, one_pass: bool, finer: bool
) -> dict[str, Any]:
    """Return default values by their dotted keys. `steps` is the transformer's, if the recipe sets them.

    With `finer`, a tokenizer with large patches gets a third stage. Drawing 8×8 pixels from one vector blurs edges.
    """
    height, width = view
    patch = patch_side(view)
    assert patch is not None
    widths = [16, 32, 48] if finer and patch > 8 and patch % 4 == 0 else [32, 48]
    shared = {
        "tokenizer.model.vq.resolution": side_or_pair((views * height, width)),
        "tokenizer.model.vq.stem_stride": patch >> (len(widths) - 1),  # downsampling does the rest
        "tokenizer.model.vq.max_att_resolution": min(views * height, width) // patch,  # only on the grid of codes
        "tokenizer.model.vq.block_out_channels": [width * scale for width in widths],
        "model.llama.num_hidden_layers": 2 + scale,
        "goal.train.batch_size": 32 * scale,
    }
    if one_pass:
        return shared | one_pass_sizes(views, scale, steps, minutes)
    return shared | token_sizes(scale, steps or max(1, round(STEPS * scale * minutes / MINUTES)))


def one_pass_sizes(views: int, scale: int, steps: int | None, minutes: float) -> dict[str, Any]:
    """The default model: keypoints beside the grid, and a transformer whose every token is a frame."""
    length = steps / (STEPS * scale) if steps else minutes / MINUTES
    # The other stages soon stop gaining, so most of a longer run goes to the transformer.
    others = min(length, math.sqrt(length))
    transformer = (length - (1 - TRANSFORMER_SHARE) * others) / TRANSFORMER_SHARE

    def count(default_steps: float) -> int:
        return max(1, round(default_steps * scale))

    return {
        "tokenizer.model.vq.keypoints": 8 * scale,
        "tokenizer.model.vq.views": views,
        "tokenizer.loss.future_frames": 3,
        "tokenizer.train.batch_size": 12 * scale,
        "tokenizer.train.lr": 1e-2,
        "tokenizer.train.steps": count(1500 * others / (0.6 + 0.4 * views)),
        "model.decoding": "one_pass",
        "model.llama.hidden_size": 128 * scale,
        "model.llama.intermediate_size": 384 * scale,
        "model.llama.num_attention_heads": 2 * scale,
        "model.llama.initializer_range": 0.04,
        "train.batch_size": 64 * scale,
        "train.lr": 4e-3,
        "train.steps": steps or count(STEPS * transformer / (0.8 + 0.2 * views)),
        "goal.train.steps": count(1500 * others),
        "policy.train.batch_size": 64 * scale,
        "policy.train.steps": count(400 * others),
    }


def token_sizes(scale: int, steps: int) -> dict[str, Any]:
    """A model whose every token is a code, as in iVideoGPT: autoregressive, or MaskGIT."""
    return {
        "tokenizer.loss.action_recon": 1.0,
        "tokenizer.loss.future_frames": 5,
        "tokenizer.train.batch_size": 8 * scale,
        "tokenizer.train.lr": 6e-3,
        "tokenizer.train.steps": max(1, round(0.5 * steps)),
        "model.own_samples": 0.5,
        "model.llama.hidden_size": 64 * scale,
        "model.llama.intermediate_size": 128 * scale,
        "model.llama.num_attention_heads": max(4, scale),
        "model.llama.initializer_range": 0.08,
        "model.llama.tie_word_embeddings": True,  # so the head too starts out knowing which codes look alike
        "loss.code_distance": 10.0,
        "loss.action_recon": 2.0,
        "train.batch_size": 12 * scale,
        "train.lr": 1e-2,
        "train.steps": steps,
        "goal.train.steps": max(1, round(0.5 * steps)),
    }


def patch_side(view: tuple[int, int]) -> int | None:
    """Return the side of the patches that cut `view` into about CODES, if any do. The tokenizer needs an even one."""
    height, width = view
    sides = [side for side in range(2, min(view) + 1, 2) if height % side == 0 and width % side == 0]
    codes = {side: height * width // side**2 for side in sides}
    fitting = [side for side in sides if CODES // 2 <= codes[side] <= MAX_CODES]
    return min(fitting, key=lambda side: abs(math.log(codes[side] / CODES)), default=None)


def nearest_view(size: tuple[int, int]) -> tuple[int, int]:
    """Return the height and width, in whole patches, that are most like `size` once it is shrunk to the limit."""
    shrink = min(1, MAX_CHOSEN_FRAME_SIZE / max(size))
    height, width = (side * shrink for side in size)

    def misfit(view: tuple[int, int]) -> float:
        height_error = math.log(view[0] / height)
        width_error = math.log(view[1] / width)
        return abs(height_error) + abs(width_error) + 2 * abs(height_error - width_error)  # the shape counts most

    views = []
    lengths = range(MIN_FRAME_SIZE, MAX_CHOSEN_FRAME_SIZE + 1, 2)
    for view in itertools.product(lengths, lengths):
        side = patch_side(view)
        if side is not None and math.prod(view) // side**2 in CHOSEN_CODES:
            views.append(view)
    return min(views, key=misfit)


def check_frame_size(size: Size) -> None:
    if not isinstance(size, int) and len(size) != 2:
        raise ValueError(f"frame_size must be one side, or a height and a width, not {list(size)}")
    view = height_and_width(size)
    if min(view) < MIN_FRAME_SIZE or max(view) > 1024:
        raise ValueError(f"frame_size must be from {MIN_FRAME_SIZE} to 1024, not {size}")
    if patch_side(view) is None:
        raise ValueError(
            f"frame_size {size} can't be cut into 8 to 64 square patches of an even side."
            " For a square, use a multiple of 8. Otherwise try 48,64 or 36,60, or a multiple of those."
        )
