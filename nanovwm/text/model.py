"""`TextModel`: from a prompt, and perhaps pictures, to an answer. Every family generates through `answering`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from ..arguments import checked_count, checked_pixels, seeded_rngs
from ..devices import checked_device, fastest_dtype
from ..formats.pictures import picture_pixels, read_picture, to_bytes
from ..messages import InputError, note
from ..models import packed
from ..models.llama import Block
from .data.records import some_of
from .formats import answerers
from .formats.chat import Conversation, Turn
from .models import generation
from .models.answerer import Media

ROWS_A_BATCH, MAX_BEAMS = 16, 64


@dataclass(frozen=True)
class Sampling:
    max_tokens: int | None = None  # these two are the model's own, if unset
    beams: int | None = None
    temperature: float = 0.0
    top_k: int | None = None


def make_ready(parts: answerers.Parts, device: torch.device, dtype: torch.dtype | None, tuned: bool) -> None:
    """Move the model, and on a CPU pack its LLaMA blocks and its head in place. It can then no longer be saved."""
    model = parts.family.model.requires_grad_(False).eval().to(device, dtype or fastest_dtype(device))
    head = model.get_parameter(f"{model.head}.weight")
    if tuned and packed.can_pack(head) and head.shape[1] >= packed.PACKED_FROM_WIDTH:
        model.set_submodule(model.head, packed.linear(head, half=True))
        for name in [name for name, module in model.named_modules() if isinstance(module, Block)]:
            model.set_submodule(name, packed.PackedBlock(model.get_submodule(name), half=True))  # type: ignore[arg-type]


def on_model(media: Media, model: torch.nn.Module) -> Media:
    like = next(model.parameters())
    return Media(*(x.to(like) if x.is_floating_point() else x.to(like.device) for x in media))


@torch.inference_mode()
def answering(
    parts: answerers.Parts, asked: Sequence[Conversation], sampling: Sampling, streams: list[np.random.Generator]
) -> Iterator[list[list[int]]]:
    """Yields the answers' tokens so far, as they grow. Beam search has nothing to show before its end."""
    if not 0 <= sampling.temperature < math.inf:
        raise InputError(f"temperature must be 0 or more, not {sampling.temperature}")
    top_k = checked_count(sampling.top_k or 0, "top_k", 1 << 30, least=0)
    beams = sampling.beams or (1 if sampling.temperature else parts.rules.num_beams)
    if checked_count(beams, "beams", MAX_BEAMS) > 1 and sampling.temperature:
        raise InputError("beam search draws nothing at random. Use one beam, or a temperature of 0.")
    model, rows, limit = parts.family.model, parts.chat.encode(asked), parts.family.limit
    if not all(row.ids for row in rows) or (room := limit - max(len(row.ids) for row in rows)) < 1:
        raise InputError(f"a prompt must have 1 to {limit - 1} tokens, but has {max(len(row.ids) for row in rows)}")
    most = parts.rules.max_new_tokens if sampling.max_tokens is None else sampling.max_tokens
    rules = replace(parts.rules, num_beams=beams, max_new_tokens=min(checked_count(most, "max_tokens", 1 << 20), room))

    media = on_model(parts.chat.media(rows), model)
    seen = model.see(media) if model.needs_media or any(row.media for row in rows) else None
    ids, padding = (x.to(media.shown.device) for x in generation.left_padded([row.ids for row in rows], 0))
    reader = generation.Reader(model, ids, padding, seen, rules.max_new_tokens)

    def uniform() -> torch.Tensor:
        return torch.tensor([stream.random() for stream in streams], device=ids.device)

    steps = generation.tokens(reader, rules, uniform, sampling.temperature, top_k)
    for answers in [generation.beam_search(reader, rules)] if beams > 1 else steps:
        yield answers
    if sampling.max_tokens is None and any(len(answer) == rules.max_new_tokens for answer in answers):
        note(f"an answer was stopped at {rules.max_new_tokens} tokens. Raise --max-tokens for more of it.")


def as_text(parts: answerers.Parts, answer: list[int]) -> str:
    return parts.chat.tokenizer.decode([n for n in answer if n not in parts.rules.eos_token_id], special=False).strip()


def answer_all(parts: answerers.Parts, asked: Sequence[Conversation], sampling: Sampling, seed: Any) -> list[str]:
    streams, answers = seeded_rngs(seed, len(asked)), []
    for start in range(0, len(asked), ROWS_A_BATCH):
        batch = slice(start, start + ROWS_A_BATCH)
        *_, last = answering(parts, asked[batch], sampling, streams[batch])
        answers += [as_text(parts, answer) for answer in last]
    return answers


def pieces(parts: answerers.Parts, asked: Conversation, sampling: Sampling, seed: Any) -> Iterator[str]:
    """One answer, a little at a time. A character whose bytes span tokens is held back until it is whole."""
    given = answer = ""
    for (ids,) in answering(parts, [asked], sampling, seeded_rngs(seed, 1)):
        answer = as_text(parts, ids)
        if len(ready := answer.rstrip("\N{REPLACEMENT CHARACTER}")) > len(given):
            yield ready[len(given) :]
            given = ready
    yield from filter(None, [answer[len(given) :]])


def frames_of(picture: Any, most: int) -> list[np.ndarray]:
    if isinstance(picture, str | Path):
        return [read_picture(Path(picture).expanduser())]
    if isinstance(picture, Image.Image):
        return [picture_pixels(picture)]
    if isinstance(picture, np.ndarray) and picture.dtype == np.uint8:
        if picture.ndim not in (3, 4) or picture.shape[-1] != 3 or not picture.size:
            raise InputError(f"an array of bytes must be [H, W, 3] or [T, H, W, 3], not {list(picture.shape)}")
    else:
        shape = ("T", 3, "H", "W")[getattr(picture, "ndim", 3) != 4 :]
        picture = to_bytes(checked_pixels(picture, "image", shape))
    return some_of(list(picture.reshape(-1, *picture.shape[-3:])), most)


class TextModel:
    def __init__(self, parts: answerers.Parts) -> None:
        self._parts = parts

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        device: str | torch.device = "cpu",
        *,
        dtype: torch.dtype | None = None,
        format: str | None = None,
        resolution: int | None = None,
        tuned: bool = True,
    ) -> Self:
        """Load a model folder, a run folder, an adapter folder or a Hub id."""
        device = checked_device(device)
        parts = answerers.load(answerers.find(source), format=format, resolution=resolution)
        make_ready(parts, device, dtype, tuned)
        return cls(parts)

    def generate(
        self,
        prompt: str | Sequence[str],
        image: Any = None,
        *,
        system: str | None = None,
        seed: Any = 0,
        **options: Any,
    ) -> list[str]:
        """An answer to each prompt. `options` are `max_tokens`, `beams`, `temperature` and `top_k`.

        `image` is a picture to show with every prompt, or a list: of one prompt's pictures, or of each prompt's.
        """
        return answer_all(self._parts, self._asked(prompt, image, system), Sampling(**options), seed)

    def stream(
        self, prompt: str, image: Any = None, *, system: str | None = None, seed: Any = 0, **options: Any
    ) -> Iterator[str]:
        """One answer, a little at a time."""
        return pieces(self._parts, self._asked([prompt], [image], system)[0], Sampling(**options), seed)

    def _asked(self, prompt: Any, image: Any, system: str | None) -> list[Conversation]:
        def media(shown: Any) -> list[list[np.ndarray]]:
            listed = [] if shown is None else shown if isinstance(shown, list | tuple) else [shown]
            return [frames_of(picture, self._parts.metadata.clip_frames) for picture in listed]

        prompts = [prompt] if isinstance(prompt, str) else prompt
        if not isinstance(prompts, list | tuple) or not all(isinstance(text, str) for text in prompts):
            raise InputError("prompt must be text, or a list of texts")
        own = isinstance(image, list | tuple) and not isinstance(prompt, str)
        if own and len(image) != len(prompts):
            raise InputError(f"there are {len(image)} images for {len(prompts)} prompts. Give one, or one a prompt.")
        shown = list(map(media, image)) if own else [media(image)] * len(prompts)
        return [Conversation([Turn(text, None, its)], system) for text, its in zip(prompts, shown, strict=True)]
