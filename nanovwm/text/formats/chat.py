"""Conversations to ids, in each family's prompt format, with the tokens that carry loss marked.

Only a format's own text can become a special token. What a user wrote is always plain text, whatever it spells.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ...formats.tokenizer import Tokenizer
from ...messages import InputError
from ..models.answerer import Media

Piece = str | int  # plain text, or a token
# A family's way to show a turn's media, each a list of frames, at a resolution: what stands in the text, and the media.
Show = Callable[[list[list[Image.Image]], int | None], tuple[list[Piece], list[Tensor]]]
SLOT = re.compile(r"(\{\w+\}|(?<!<)<[^<>\s]+>)")
MARKERS = ("<answer>", "<0x04>")


class Turn(NamedTuple):
    question: str
    answer: str | None = None  # None is for the model to give
    media: Sequence[Sequence[np.ndarray]] = ()  # each one picture or a video's frames, uint8 [H, W, 3]


class Conversation(NamedTuple):
    turns: list[Turn]
    system: str | None = None
    group: str = ""  # its loss and scores are reported under this name


@dataclass(frozen=True)
class ChatFormat:
    """A text is `start`, then each turn's `ask`, `answer` and `end` with `between` between turns, then `close`."""

    ask: str
    answer: str = "{text}"
    end: str = "{eos}"
    start: str = "{bos}"
    between: str = ""
    close: str = ""
    system: str = "{text}\n"
    images: tuple[str, str] = ("", "{images}")  # without any, and with
    encoder: str = ""  # if it is set, the question goes to an encoder in this form


CHUNK = "<|endofchunk|>"
HEADER = "<|start_header_id|>{}<|end_header_id|>\n\n".format
FORMATS = {
    "plain": ChatFormat("{system}{images}{text}\n"),
    "chatml": ChatFormat(
        "{system}<|im_start|>user\n{images}{text}<|im_end|>\n<|im_start|>assistant\n",
        end="<|im_end|>",
        start="",
        between="\n",
        system="<|im_start|>system\n{text}<|im_end|>\n",
    ),
    "llama2-chat": ChatFormat(
        "{bos}[INST] {system}{images}{text} [/INST]", " {text} ", start="", system="<<SYS>>\n{text}\n<</SYS>>\n\n"
    ),
    "llama3": ChatFormat(
        "{system}" + HEADER("user") + "{images}{text}<|eot_id|>" + HEADER("assistant"),
        end="<|eot_id|>",
        system=HEADER("system") + "{text}<|eot_id|>",
    ),
    "smolvlm": ChatFormat(
        "{system}User:{images}{text}<end_of_utterance>\nAssistant:",
        " {text}",
        end="<end_of_utterance>",
        between="\n",
        system="System: {text}<end_of_utterance>\n",
        images=(" ", "{images}"),
    ),
    "idefics-instruct": ChatFormat(
        "{system}User:{images}{text}<end_of_utterance>\nAssistant:", " {text}", "<end_of_utterance>", between="\n"
    ),
    "adept": ChatFormat("{images}<s>{system}{text}<0x04>", " {text}", start=""),
    "flamingo": ChatFormat("{system}{images}Question: {text} Answer:", " {text}", CHUNK, close="{eos}"),
    "otter": ChatFormat("{system}{images}User: {text} GPT:<answer>", end=CHUNK, close="{eos}"),
    "florence": ChatFormat("", "<s>{text}", "</s>", start="</s>", encoder="<s>{text}</s>"),
    # The four that Otter's authors train with.
    "simple": ChatFormat("{system}{images}User:{text} GPT:<answer>", end=CHUNK, close="{eos}"),
    "llama2": ChatFormat(
        "{system}[INST]{images}{text}[/INST]<answer>", end=CHUNK, close="{eos}", images=("", "{images}\n")
    ),
    "idefics": ChatFormat(
        "{system}User:{images}{text}<end_of_utterance>\nAssistant:<answer>",
        end="<end_of_utterance>",
        between="\n",
        close="{eos}",
    ),
    "fuyu": ChatFormat("{images}<s>{system}User:{text} Assistant:<0x04>", " {text}", start=""),
}


class Encoded(NamedTuple):
    ids: list[int]
    scored: list[bool]  # the answers and their end tokens
    media: list[Tensor]
    places: list[int]  # for each of those, where its turn's answer starts
    prompt: list[int]  # for an encoder


@dataclass
class Chat:
    tokenizer: Tokenizer
    format: ChatFormat
    show: Show | None  # None for a model that reads only text
    resolution: int | None = None
    system: str | None = None  # the default
    answer_marker: bool = True
    end_marker: bool = True
    rewrite: Callable[[str], str] = str  # applied to an encoder's question
    prompt_room: int = 0  # in an encoder

    def special_tokens(self) -> list[str]:
        templates = "".join(text for text in vars(self.format).values() if isinstance(text, str))
        names = (name for name in SLOT.findall(templates) if name[0] == "<")
        return [name for name in dict.fromkeys(names) if self.answer_marker or name not in MARKERS]

    def fill(self, template: str, **slots: Sequence[Piece]) -> Iterator[Piece]:
        for number, part in enumerate(SLOT.split(template)):
            if number % 2 == 0:
                yield part
            elif part in ("{bos}", "{eos}"):
                yield from [] if (token := self.tokenizer.role(part[1:-1])) is None else [token]
            elif part[0] == "{":
                yield from slots[part[1:-1]]
            elif self.answer_marker or part not in MARKERS:
                yield self.tokenizer.ids[part]

    def ids(self, pieces: list[Piece], known: dict[tuple[str, bool], list[int]]) -> list[int]:
        """Adjacent texts are tokenized as one, as they would be in a whole string. `known` saves doing so twice."""
        ids, text, starts = list[int](), "", (self.tokenizer.role("bos"), self.tokenizer.ids.get("<s>"))
        for piece in (*pieces, -1):
            if isinstance(piece, str):
                text += piece
                continue
            if text and (key := (text, not ids or ids[-1] in starts)) not in known:
                known[key] = self.tokenizer.encode(text, special=False, first=key[1])
            ids += [*(known[key] if text else []), piece]
            text = ""
        return ids[:-1]

    def encode(self, conversations: Sequence[Conversation], resolution: int | None = None) -> list[Encoded]:
        """Turns whose `media` are the same object get the same tensors."""
        shown: dict[int, tuple[list[Piece], list[Tensor]]] = {}
        for turn in (turn for conversation in conversations for turn in conversation.turns):
            if turn.media and self.show is None:
                raise InputError("there is a picture, but this model reads only text")
            if turn.media and self.show and id(turn.media) not in shown:
                frames = [[Image.fromarray(frame) for frame in medium] for medium in turn.media]
                shown[id(turn.media)] = self.show(frames, resolution or self.resolution)
        return [self.encode_one(conversation, shown) for conversation in conversations]

    def encode_one(self, conversation: Conversation, shown: dict[int, tuple[list[Piece], list[Tensor]]]) -> Encoded:
        form, turns, known = self.format, conversation.turns, dict[tuple[str, bool], list[int]]()
        system = self.system if conversation.system is None else conversation.system
        pieces, spans, ids = list(self.fill(form.start)), set[int](), list[int]()
        media, places = list[Tensor](), list[int]()
        for number, turn in enumerate(turns):
            stand_ins, tensors = shown.get(id(turn.media), ([], []))
            images = list(self.fill(form.images[bool(tensors)], images=stand_ins))
            opening = list(self.fill(form.system, text=[system])) if system and not number else []
            ask = form.between + form.ask if number else form.ask
            pieces += self.fill(ask, system=opening, images=images, text=[turn.question])
            ids = asked = self.ids(pieces, known)
            media, places = media + tensors, places + [len(asked)] * len(tensors)
            if turn.answer is not None:
                close = form.close if number == len(turns) - 1 else ""
                pieces += self.fill(form.answer + form.end + close, text=[turn.answer])
                ids = self.ids(pieces, known)
                # The answer's first characters may have merged with the question's last.
                first = next((n for n, (a, b) in enumerate(zip(asked, ids, strict=False)) if a != b), len(asked))
                spans.update(range(max(first, 1), len(ids)))
        if not self.end_marker and len(ids) - 1 in spans and ids[-1] == self.tokenizer.role("eos"):
            ids = ids[:-1]
        if form.encoder and (len(turns) > 1 or len(media) != 1 or len(media[0]) != 1 or system):
            raise InputError("this model takes one picture and one prompt, with no earlier turns or system text")
        prompt = self.ids(list(self.fill(form.encoder, text=[self.rewrite(turns[0].question)])), known)
        if len(prompt) > self.prompt_room:
            raise InputError(f"the prompt has {len(prompt)} tokens, but only {self.prompt_room} fit beside the picture")
        return Encoded(ids, [n in spans for n in range(len(ids))], media, places, prompt)

    def media(self, rows: Sequence[Encoded]) -> Media:
        """A batch with no picture gets a blank one that nothing attends to, as all ranks must run all layers."""
        unique = {id(medium): medium for row in rows for medium in row.media}
        if not unique:
            blank = self.show([[Image.new("RGB", (32, 32))]], self.resolution)[1][0] if self.show else torch.zeros(1)
            unique[0] = blank[:1]
        pixels, order = torch.cat(list(unique.values())), {key: number for number, key in enumerate(unique)}
        members = torch.arange(len(pixels)).split([len(medium) for medium in unique.values()])
        shown = [[order[id(medium)] for medium in row.media] or [-1] for row in rows]
        return Media(pixels, padded(members), padded(shown), padded([row.prompt for row in rows]))


def padded(rows: Sequence[Sequence[int] | Tensor], value: int = -1) -> Tensor:
    return pad_sequence([torch.as_tensor(row, dtype=torch.long) for row in rows], True, value)
