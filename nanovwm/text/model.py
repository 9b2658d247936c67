"""`TextModel`: generate text with an LLM or VLM, from a prompt and optional images or video.

The Python API, sample.py, eval.py and validation all generate through `generate_tokens`, whatever the model family.
It tokenizes the prompts, encodes the images once, and then decodes with a KV cache, by sampling or by beam search.

Shapes: B prompts, T tokens (or a video's frames), H height, W width.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from PIL import Image

from ..arguments import checked_count, checked_number, checked_pixels, seeded_rngs
from ..devices import checked_device, checked_dtype
from ..fast import accelerate_in_place, check_can_save, check_quantize
from ..formats import upload
from ..formats.pictures import picture_pixels, read_picture, to_bytes
from ..formats.schema import refuse_unknown
from ..formats.weights import own_weights
from ..messages import InputError, note
from ..models.llama import Block
from . import generation, loading, saving
from .chat import Conversation, Encoded, Turn
from .data.records import evenly_spaced
from .network import to_model

BATCH_SIZE = 16  # prompts that are generated together
MAX_BEAMS = 64
MAX_PROMPTS = 65_536  # in one call
MAX_IMAGES = 1024  # images or videos in one prompt


@dataclass(frozen=True)
class Sampling:
    """The sampling parameters. `max_tokens` and `beams` default to those of the model's generation_config.json."""

    max_tokens: int | None = None
    beams: int | None = None
    temperature: float = 0.0  # 0 is greedy decoding
    top_k: int | None = None

    def __post_init__(self) -> None:
        checked_number(self.temperature, "temperature")
        if self.max_tokens is not None:
            checked_count(self.max_tokens, "max_tokens", 1 << 20)
        if self.beams is not None:
            checked_count(self.beams, "beams", MAX_BEAMS, least=0)
        if self.top_k is not None:
            checked_count(self.top_k, "top_k", 1 << 30, least=0)

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        refuse_unknown(options, [field.name for field in fields(cls)], "argument")
        return cls(**options)


def prepare_for_inference(
    parts: loading.Parts,
    device: torch.device,
    dtype: str | torch.dtype | None,
    tuned: bool,
    quantize: str | None = None,
) -> None:
    """Freeze the model and move it to `device`.

    With `tuned`, on a CPU, the weights of its LLaMA blocks and its head are prepacked for faster matmuls. That is done
    in place, so the model can no longer be trained. On a GPU, a plain LLaMA decoder replays CUDA graphs.
    """
    check_quantize(quantize, dtype, device, tuned)
    dtype = checked_dtype(dtype, device)
    model = parts.family.model
    model.requires_grad_(False).eval()
    if quantize is not None and not any(isinstance(module, Block) for module in model.modules()):
        model_type = parts.files.config["model_type"]
        raise InputError(f"quantize needs LLaMA blocks, and this {model_type} model has none. Leave it out.")
    if tuned:
        accelerate_in_place(model, model.head, device, dtype, quantize)
    else:
        own_weights(model, device, dtype)


def checked_beams(sampling: Sampling, rules: generation.GenerationConfig) -> int:
    """Return the number of beams. A temperature turns off the beam search that a model does by default."""
    if sampling.beams:
        beams = sampling.beams
    elif sampling.temperature:
        beams = 1
    else:
        beams = rules.num_beams
    if checked_count(beams, "beams", MAX_BEAMS) > 1 and sampling.temperature:
        raise InputError("beam search draws nothing at random. Use one beam, or a temperature of 0.")
    return beams


def checked_max_new_tokens(sampling: Sampling, parts: loading.Parts, rows: Sequence[Encoded]) -> int:
    """Return how many tokens to generate at most: as many as were asked for, if they fit after the longest prompt."""
    lengths = [len(row.ids) for row in rows]
    limit = parts.family.limit
    for length in lengths:
        if not 1 <= length < limit:
            raise InputError(f"a prompt must have 1 to {limit - 1} tokens, but has {length}")
    room = limit - max(lengths)
    max_tokens = sampling.max_tokens
    if max_tokens is None:
        max_tokens = parts.rules.max_new_tokens
    max_tokens = checked_count(max_tokens, "max_tokens", 1 << 20)
    return min(max_tokens, room)


@torch.inference_mode()
def generate_tokens(
    parts: loading.Parts, asked: Sequence[Conversation], sampling: Sampling, rngs: list[np.random.Generator]
) -> Iterator[list[list[int]]]:
    """Yield the token ids of every answer so far, after each decode step. Beam search yields once, at its end.

    `rngs` has one RNG per conversation, so that a conversation's random numbers don't depend on its batch.
    """
    top_k = int(sampling.top_k or 0)
    beams = checked_beams(sampling, parts.rules)
    rows = parts.chat.encode(asked)
    max_new_tokens = checked_max_new_tokens(sampling, parts, rows)
    rules = replace(parts.rules, num_beams=beams, max_new_tokens=max_new_tokens)

    model = parts.family.model
    encoded = None
    if model.needs_media or any(row.media for row in rows):
        encoded = model.encode_media(to_model(parts.chat.media(rows), model))
    state = generation.DecodeState(model, [row.ids for row in rows], encoded, max_new_tokens)

    def uniform() -> torch.Tensor:
        return torch.tensor([rng.random() for rng in rngs], device=state.ids.device)  # [B] in 0..1

    if beams > 1:
        answers = generation.beam_search(state, rules)
        yield answers
    else:
        for answers in generation.tokens(state, rules, uniform, sampling.temperature, top_k):
            yield answers

    if sampling.max_tokens is None and any(len(answer) == max_new_tokens for answer in answers):
        note(f"an answer was stopped at {max_new_tokens} tokens. Raise --max-tokens for more of it.")


def decode_answer(parts: loading.Parts, answer: list[int]) -> str:
    """Return the text of the token ids `answer`, without end tokens or other special tokens."""
    ids = [token for token in answer if token not in parts.rules.eos_token_id]
    return parts.chat.tokenizer.decode(ids, special=False).strip()


def answer_all(parts: loading.Parts, asked: Sequence[Conversation], sampling: Sampling, seed: Any) -> list[str]:
    """Return the answer to each conversation, generating `BATCH_SIZE` of them at a time."""
    rngs = seeded_rngs(seed, len(asked))
    answers = []
    for start in range(0, len(asked), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        steps = list(generate_tokens(parts, asked[batch], sampling, rngs[batch]))
        for ids in steps[-1]:
            answers.append(decode_answer(parts, ids))
    return answers


def stream_answer(parts: loading.Parts, asked: Conversation, sampling: Sampling, seed: Any) -> Iterator[str]:
    """Yield one answer's new text as it is generated."""
    answer = ""
    yielded = 0  # characters
    for (ids,) in generate_tokens(parts, [asked], sampling, seeded_rngs(seed, 1)):
        answer = decode_answer(parts, ids)
        # A character whose bytes span several tokens decodes as U+FFFD until its last byte comes, so hold it back.
        complete = answer.rstrip("\N{REPLACEMENT CHARACTER}")
        if len(complete) > yielded:
            yield complete[yielded:]
            yielded = len(complete)
    if len(answer) > yielded:
        yield answer[yielded:]


def frames_of(picture: Any, most: int) -> list[np.ndarray]:
    """Return an image or a video as a list of uint8 frames [H, W, 3]: at most `most` of them, evenly spaced.

    `picture` is a path, a PIL image, uint8 [H, W, 3], or floats [3, H, W] in 0..1. One more axis makes it a video.
    """
    if isinstance(picture, str | Path):
        return [read_picture(Path(picture).expanduser())]
    if isinstance(picture, Image.Image):
        return [picture_pixels(picture)]

    if isinstance(picture, np.ndarray) and picture.dtype == np.uint8:
        if picture.ndim not in (3, 4) or picture.shape[-1] != 3 or not picture.size:
            raise InputError(
                f"image, as an array of bytes, must be [H, W, 3] or [T, H, W, 3], not {list(picture.shape)}"
            )
        pixels = picture
    else:
        is_video = getattr(picture, "ndim", 3) == 4
        shape = ("T", 3, "H", "W") if is_video else (3, "H", "W")
        pixels = to_bytes(checked_pixels(picture, "image", shape))
    frames = pixels.reshape(-1, *pixels.shape[-3:])  # [T, H, W, 3]
    return evenly_spaced(list(frames), most)


class TextModel:
    """An LLM or VLM, with its tokenizer and its prompt format. Make one with `from_pretrained`."""

    def __init__(self, parts: loading.Parts, quantize: str | None = None) -> None:
        self._parts = parts
        self._quantize = quantize
        self._dtype = torch.float32
        self._reload: Callable[[], loading.Parts] | None = None  # reads the files again, if the dtype has rounded them

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        device: str | torch.device = "cpu",
        *,
        dtype: str | torch.dtype | None = None,
        format: str | None = None,
        resolution: int | None = None,
        tuned: bool = True,
        quantize: str | None = None,
    ) -> Self:
        """Load a model folder, a run folder, an adapter folder or a Hub id.

        `format` and `resolution` override the model's prompt format and image size. `tuned=False` turns off the fast
        path, which prepacks the weights on a CPU and uses CUDA graphs on a GPU. `quantize="int8"` runs LLaMA blocks and
        the head in int8, on a CPU.
        """
        device = checked_device(device)
        wanted = checked_dtype(dtype, device)  # these fail before any download
        check_quantize(quantize, dtype, device, tuned)
        if format is not None and not isinstance(format, str):
            raise InputError(f"format must be the name of a prompt format, not {format!r:.60}")
        if resolution is not None:
            resolution = checked_count(resolution, "resolution", 4096)
        load = partial(loading.load, loading.find(source).absolute(), format=format, resolution=resolution)
        parts = load()
        model = cls(parts, quantize)
        if wanted.itemsize < 4 and any(weight.dtype != wanted for weight in parts.family.model.parameters()):
            model._reload = load
        model._dtype = wanted
        prepare_for_inference(parts, device, dtype, tuned, quantize)
        return model

    def push_to_hub(self, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
        """Upload the model and a model card to the Hugging Face Hub, and return the commit's URL."""
        check_can_save(self._quantize)

        def save(folder: Path) -> None:
            saving.save_for_upload(folder, upload.unrounded(self._parts, self._reload, saving.weights_of, self._dtype))

        return upload.push(repo_id, save, saving.card(self._parts), private, token)

    def generate(
        self,
        prompt: str | Sequence[str],
        image: Any = None,
        *,
        system: str | None = None,
        seed: Any = 0,
        **options: Any,
    ) -> list[str]:
        """Return an answer to each prompt. `options` are `max_tokens`, `beams`, `temperature` and `top_k`.

        A single `image` goes with every prompt. With one prompt, a list holds that prompt's images. With a list of
        prompts, a list has one entry for each.
        """
        sampling = Sampling.from_options(options)
        conversations = self._asked(prompt, image, system)
        return answer_all(self._parts, conversations, sampling, seed)

    def stream(
        self, prompt: str, image: Any = None, *, system: str | None = None, seed: Any = 0, **options: Any
    ) -> Iterator[str]:
        """Yield the answer to one prompt in pieces, as it is generated. The arguments are those of `generate`."""
        sampling = Sampling.from_options(options)
        if not isinstance(prompt, str):
            raise InputError(f"prompt must be one text to stream its answer, not {prompt!r:.60}")
        (conversation,) = self._asked([prompt], [image], system)
        return stream_answer(self._parts, conversation, sampling, seed)

    def _asked(self, prompt: Any, image: Any, system: str | None) -> list[Conversation]:
        """Check the arguments, and return a conversation of one unanswered turn for each prompt."""
        prompts = [prompt] if isinstance(prompt, str) else prompt
        if not isinstance(prompts, list | tuple) or not all(isinstance(text, str) for text in prompts):
            raise InputError("prompt must be text, or a list of texts")
        checked_count(len(prompts), "the number of prompts", MAX_PROMPTS, least=0)
        if system is not None and not isinstance(system, str):
            raise InputError(f"system must be text, not {system!r:.60}")

        if isinstance(image, list | tuple) and not isinstance(prompt, str):
            if len(image) != len(prompts):
                raise InputError(
                    f"there are {len(image)} images for {len(prompts)} prompts. Give one, or one a prompt."
                )
            media_per_prompt = [self._read_media(entry) for entry in image]
        else:
            # The prompts share one object, so that the image is encoded once per batch.
            media_per_prompt = [self._read_media(image)] * len(prompts)

        conversations = []
        for text, media in zip(prompts, media_per_prompt, strict=True):
            conversations.append(Conversation([Turn(text, None, media)], system))
        return conversations

    def _read_media(self, images: Any) -> list[list[np.ndarray]]:
        """Return the frames of each of one prompt's `images`: None, one image or video, or a list of those."""
        if images is None:
            return []
        if not isinstance(images, list | tuple):
            images = [images]
        checked_count(len(images), "the number of images in a prompt", MAX_IMAGES, least=0)
        return [frames_of(image, self._parts.metadata.clip_frames) for image in images]
