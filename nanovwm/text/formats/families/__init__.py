"""One file for each family that answers in text: how its published files become a model, a prompt and pixels.

Each has a `read`, which builds the model from its `Files`, and a `write`. Both may change those: the first to our
names, and the second back to the published ones.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ....formats.tokenizer import Tokenizer
from ....messages import InputError
from ...models.answerer import Answerer
from ..chat import Show

CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


@dataclass
class Files:
    """What a model's folder holds."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]
    tokenizer: Tokenizer
    processor: dict[str, Any] = field(default_factory=dict)  # preprocessor_config.json
    generation: dict[str, Any] = field(default_factory=dict)
    tuned: bool = False  # by us, or about to be


@dataclass
class Family:
    model: Answerer
    format: str  # of its prompts: a key of chat.FORMATS
    limit: int  # the most tokens that it reads
    tied: bool  # if the head is the embedding
    targets: tuple[str, ...]  # for LoRA
    trained: tuple[str, ...] = ("connector", "language", "embeddings", "head")
    vision: str = "(?!)"  # patterns for the names in these two parts
    connector: str = "(?!)"
    show: Show | None = None
    placeholders: tuple[int, ...] = ()  # the ids that stand for pictures
    system: str | None = None
    rewrite: Callable[[str], str] = str
    rename: Callable[[str], str] = str  # another spelling of a tensor's name to ours
    picture_tokens: Callable[[int | None], int] | None = None  # how many an encoder reads before the prompt
    any_size: bool = False  # if a batch may have pictures of several resolutions

    def __post_init__(self) -> None:
        if type(self.limit) is not int or self.limit < 2:
            raise ValueError(f"its longest sequence must be an integer from 2, not {self.limit!r:.60}")


def normalised(frames: Sequence[Image.Image], mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """[F, 3, H, W]"""
    pixels = torch.from_numpy(np.stack([np.asarray(frame) for frame in frames])) / 255
    return ((pixels - torch.tensor(mean, device="cpu")) / torch.tensor(std, device="cpu")).permute(0, 3, 1, 2)


def squashed(frames: Sequence[Image.Image], side: int) -> list[Image.Image]:
    return [frame.resize((side, side), Image.Resampling.BICUBIC) for frame in frames]


def only_side(side: int, asked: int | None) -> int:
    if asked not in (None, side):
        raise InputError(f"the resolution is {asked}, but this model's vision encoder takes only {side}")
    return side


def refuse_others(config: dict[str, Any], **supported: Any) -> None:
    """Refuse the options that would change the maths."""
    for key, only in supported.items():
        if config.get(key, only) != only:
            raise ValueError(f"{key} is {config[key]!r}, but only {only!r} is supported")


def token(tokenizer: Tokenizer, name: str) -> int:
    """The id of a token that the model needs, and that no user's text may then become."""
    if name not in tokenizer.ids:
        raise ValueError(f"its tokenizer has no {name}")
    tokenizer.add([name])
    return tokenizer.ids[name]
