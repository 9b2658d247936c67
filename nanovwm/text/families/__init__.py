"""One file per family of LLM or VLM: its network, its image preprocessor, and its Hugging Face checkpoints.

Each family has two functions, and both may change the `Files` that they are given:

- `read(files, dropout)` builds the model, without loading its weights, and returns a `Family`. It converts the files
  from their published form to ours.
- `write(files, vocabulary, resolution)` converts them back before they are saved. `vocabulary` is the number of tokens,
  which fine-tuning may have raised.

bart.py and davit.py are parts of Florence-2, and mpt.py of Otter. This file holds `Files`, `Family`, and what the
families' preprocessors and loaders share. The layers that they share are in ../network.py.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...formats.pictures import as_floats
from ...formats.tokenizer import Tokenizer
from ...messages import InputError
from ..chat import ImageProcessor
from ..network import LanguageModel

CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
MATCH_NOTHING = "(?!)"  # a regular expression


@dataclass
class Files:
    """The contents of a model's folder."""

    config: dict[str, Any]  # config.json
    tensors: dict[str, Tensor]
    tokenizer: Tokenizer
    processor: dict[str, Any] = field(default_factory=dict)  # preprocessor_config.json
    generation: dict[str, Any] = field(default_factory=dict)  # generation_config.json
    fine_tuned: bool = False  # whether nanovwm fine-tuned this model, or is about to
    has_generation_config: bool = False  # whether there is a generation_config.json, even an empty one


@dataclass
class Family:
    """A model, with all that prompting and fine-tuning need to know about its family."""

    model: LanguageModel
    format: str  # the prompt format: a key of chat.FORMATS
    limit: int  # the context length, in tokens
    tied: bool  # whether the output head shares the token embedding's weight
    targets: tuple[str, ...]  # the layers that get LoRA by default
    trained: tuple[str, ...] = ("connector", "language", "embeddings", "head")  # the parts trained by default
    vision: str = MATCH_NOTHING  # a regular expression for the names in the vision encoder
    connector: str = MATCH_NOTHING  # likewise, for the layers between the vision encoder and the language model
    preprocess: ImageProcessor | None = None  # the image preprocessor, which returns placeholder tokens and pixels
    placeholders: tuple[int, ...] = ()  # the token ids that stand for images, and are never generated
    system: str | None = None  # the default system prompt
    rewrite: Callable[[str], str] = str  # applied to an encoder's prompt. `str` leaves it as it is
    rename: Callable[[str], str] = str  # maps another spelling of a tensor's name to ours
    picture_tokens: Callable[[int | None], int] | None = None  # how many image tokens an encoder reads, by resolution
    any_size: bool = False  # whether a batch may have images of several resolutions

    def __post_init__(self) -> None:
        if type(self.limit) is not int or self.limit < 2:
            raise ValueError(f"its longest sequence must be an integer from 2, not {self.limit!r:.60}")


def normalised(frames: Sequence[Image.Image], mean: Sequence[float], std: Sequence[float]) -> Tensor:
    """Return RGB images of one size as floats [F, 3, H, W], scaled to 0..1 and then normalised per channel."""
    arrays = np.stack([np.asarray(frame) for frame in frames])  # uint8 [F, H, W, 3]
    pixels = as_floats(torch.from_numpy(arrays))
    channel_mean = torch.tensor(mean, device="cpu").view(-1, 1, 1)
    channel_std = torch.tensor(std, device="cpu").view(-1, 1, 1)
    return (pixels - channel_mean) / channel_std


def resize_to_square(frames: Sequence[Image.Image], side: int) -> list[Image.Image]:
    """Return the images at `side` × `side` pixels. Nothing is cropped, so the aspect ratio changes."""
    return [frame.resize((side, side), Image.Resampling.BICUBIC) for frame in frames]


def fixed_resolution(side: int, asked: int | None) -> int:
    """Return `side`, the only resolution that a vision encoder takes. It is an error to have asked for another."""
    if asked not in (None, side):
        raise InputError(f"the resolution is {asked}, but this model's vision encoder takes only {side}")
    return side


def refuse_unsupported(config: dict[str, Any], **supported: Any) -> None:
    """Raise if `config` gives a key any value but the `supported` one. Ignoring it would give wrong outputs."""
    for key, value in supported.items():
        if key in config and config[key] != value:
            raise ValueError(f"{key} is {config[key]!r}, but only {value!r} is supported")


def special_token_id(tokenizer: Tokenizer, name: str) -> int:
    """Return the id of a token that the model needs, and mark it as special, so that no user's text encodes to it."""
    if name not in tokenizer.ids:
        raise ValueError(f"its tokenizer has no {name}")
    tokenizer.add([name])
    return tokenizer.ids[name]
