"""Chat templates: turn conversations into token ids in each family's prompt format, with a loss mask on the answers.

A template is filled as a list of pieces, each plain text or a token id, and never as one string. So only the template
can produce a special token: what a user wrote stays plain text, whatever it spells.

A medium is what one place in the text stands for: an image's tiles or patches, or a video's frames.

Shapes: B conversations, N images (or tiles, or patches), U distinct media, F of the N per medium, M media per row.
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

from ..formats.tokenizer import Tokenizer
from ..messages import InputError
from .network import Media

Piece = str | int  # plain text, or a token id
# An image processor takes a turn's media, each a list of frames, and a resolution. It returns the
# placeholders that stand for them in the text, and the pixels of each medium.
ImageProcessor = Callable[[list[list[Image.Image]], int | None], tuple[list[Piece], list[Tensor]]]
SLOT = re.compile(r"(\{\w+\}|(?<!<)<[^<>\s]+>)")  # a {slot} or a <special_token>. LLaMA 2's <<SYS>> is plain text
ANSWER_MARKERS = ("<answer>", "<0x04>")  # the tokens with which Otter and Fuyu start an answer


class Turn(NamedTuple):
    question: str
    answer: str | None = None  # None if the model is to generate it
    media: Sequence[Sequence[np.ndarray]] = ()  # each is one image or a video's frames, uint8 [H, W, 3]


class Conversation(NamedTuple):
    turns: list[Turn]
    system: str | None = None
    group: str = ""  # its loss and scores are reported under this name
    untrained: tuple[int, ...] = ()  # the turns, counted from 0, whose answers are only context and carry no loss


@dataclass(frozen=True)
class ChatFormat:
    """A chat template. A conversation of two turns is: start, ask, answer, end, between, ask, answer, end, close."""

    ask: str
    answer: str = "{text}"
    end: str = "{eos}"
    start: str = "{bos}"
    between: str = ""
    close: str = ""
    system: str = "{text}\n"  # fills {system} in the first `ask`, if there is a system prompt
    images: str = "{images}"  # fills {images} in `ask`, for a turn that has some
    no_images: str = ""  # and for one that has none
    encoder: str = ""  # for an encoder-decoder model: the question as its encoder reads it


def llama3_header(role: str) -> str:
    return f"<|start_header_id|>{role}<|end_header_id|>\n\n"


END_OF_CHUNK = "<|endofchunk|>"
FORMATS = {
    "plain": ChatFormat(ask="{system}{images}{text}\n"),
    "chatml": ChatFormat(
        ask="{system}<|im_start|>user\n{images}{text}<|im_end|>\n<|im_start|>assistant\n",
        end="<|im_end|>",
        start="",
        between="\n",
        system="<|im_start|>system\n{text}<|im_end|>\n",
    ),
    "llama2-chat": ChatFormat(
        ask="{bos}[INST] {system}{images}{text} [/INST]",
        answer=" {text} ",
        start="",
        system="<<SYS>>\n{text}\n<</SYS>>\n\n",
    ),
    "llama3": ChatFormat(
        ask="{system}" + llama3_header("user") + "{images}{text}<|eot_id|>" + llama3_header("assistant"),
        end="<|eot_id|>",
        system=llama3_header("system") + "{text}<|eot_id|>",
    ),
    "smolvlm": ChatFormat(
        ask="{system}User:{images}{text}<end_of_utterance>\nAssistant:",
        answer=" {text}",
        end="<end_of_utterance>",
        between="\n",
        system="System: {text}<end_of_utterance>\n",
        no_images=" ",
    ),
    "idefics-instruct": ChatFormat(
        ask="{system}User:{images}{text}<end_of_utterance>\nAssistant:",
        answer=" {text}",
        end="<end_of_utterance>",
        between="\n",
    ),
    "adept": ChatFormat(ask="{images}<s>{system}{text}<0x04>", answer=" {text}", start=""),
    "flamingo": ChatFormat(
        ask="{system}{images}Question: {text} Answer:",
        answer=" {text}",
        end=END_OF_CHUNK,
        close="{eos}",
    ),
    "otter": ChatFormat(ask="{system}{images}User: {text} GPT:<answer>", end=END_OF_CHUNK, close="{eos}"),
    "florence": ChatFormat(ask="", answer="<s>{text}", end="</s>", start="</s>", encoder="<s>{text}</s>"),
    # The four formats that Otter's authors train with.
    "simple": ChatFormat(ask="{system}{images}User:{text} GPT:<answer>", end=END_OF_CHUNK, close="{eos}"),
    "llama2": ChatFormat(
        ask="{system}[INST]{images}{text}[/INST]<answer>",
        end=END_OF_CHUNK,
        close="{eos}",
        images="{images}\n",
    ),
    "idefics": ChatFormat(
        ask="{system}User:{images}{text}<end_of_utterance>\nAssistant:<answer>",
        end="<end_of_utterance>",
        between="\n",
        close="{eos}",
    ),
    "fuyu": ChatFormat(ask="{images}<s>{system}User:{text} Assistant:<0x04>", answer=" {text}", start=""),
}


class Encoded(NamedTuple):
    """A tokenized conversation."""

    ids: list[int]
    scored: list[bool]  # the loss mask: true on the answers and their end tokens
    media: list[Tensor]  # the pixels of each medium
    answer_starts: list[int]  # for each medium, the position at which its turn's answer starts
    prompt: list[int]  # the ids for an encoder to read, if the model has one


@dataclass
class Chat:
    """A model's tokenizer, chat template and image processor, which together turn conversations into its inputs."""

    tokenizer: Tokenizer
    format: ChatFormat
    preprocess: ImageProcessor | None  # None for a model that reads only text
    resolution: int | None = None
    system: str | None = None  # the system prompt of a conversation that has none
    answer_marker: bool = True  # false leaves ANSWER_MARKERS out of the template
    end_marker: bool = True  # false drops the EOS that closes a conversation
    rewrite: Callable[[str], str] = str  # applied to the question before an encoder reads it
    prompt_room: int = 0  # how many tokens fit in the encoder beside the image
    untrained_ids: tuple[int, ...] = ()  # tokens that carry no loss, even in an answer

    def special_tokens(self) -> list[str]:
        """Return the special tokens that the template spells out, each once. The tokenizer must have them all."""
        templates = [value for value in vars(self.format).values() if isinstance(value, str)]
        slots = dict.fromkeys(SLOT.findall("".join(templates)))
        return [name for name in slots if name.startswith("<") and self._keeps(name)]

    def _keeps(self, special_token: str) -> bool:
        return self.answer_marker or special_token not in ANSWER_MARKERS

    def fill(self, template: str, **slots: Sequence[Piece]) -> Iterator[Piece]:
        """Yield the pieces of `template`, with each {slot} filled from `slots` and each special token as its id."""
        for number, part in enumerate(SLOT.split(template)):
            if number % 2 == 0:  # splitting on a group puts the plain text at even indices, and the matches between
                yield part
            elif part in ("{bos}", "{eos}"):
                token = self.tokenizer.role(part[1:-1])
                if token is not None:
                    yield token
            elif part.startswith("{"):
                yield from slots[part[1:-1]]
            elif self._keeps(part):
                yield self.tokenizer.ids[part]

    def ids(self, pieces: list[Piece], known: dict[tuple[str, bool], list[int]]) -> list[int]:
        """Return the token ids of `pieces`. `known` caches the texts that have been tokenized, between calls."""
        # Join adjacent texts, so that they are tokenized as they would be within one whole string.
        joined: list[Piece] = []
        for piece in pieces:
            if isinstance(piece, str) and joined and isinstance(joined[-1], str):
                joined[-1] += piece
            else:
                joined.append(piece)

        start_tokens = (self.tokenizer.role("bos"), self.tokenizer.ids.get("<s>"))
        ids: list[int] = []
        for piece in joined:
            if not isinstance(piece, str):
                ids.append(piece)
            elif piece:
                is_first = not ids or ids[-1] in start_tokens  # some tokenizers put a space before a first text only
                if (piece, is_first) not in known:
                    known[piece, is_first] = self.tokenizer.encode(piece, special=False, first=is_first)
                ids += known[piece, is_first]
        return ids

    def encode(self, conversations: Sequence[Conversation], resolution: int | None = None) -> list[Encoded]:
        """Tokenize `conversations` and preprocess their images.

        Turns whose `media` are the same object get the same tensors, so that the model encodes that image once.
        """
        processed: dict[int, tuple[list[Piece], list[Tensor]]] = {}
        for conversation in conversations:
            for turn in conversation.turns:
                if not turn.media or id(turn.media) in processed:
                    continue
                if self.preprocess is None:
                    raise InputError("there is a picture, but this model reads only text")
                images = []
                for frames in turn.media:
                    images.append([Image.fromarray(frame) for frame in frames])
                processed[id(turn.media)] = self.preprocess(images, resolution or self.resolution)
        return [self.encode_one(conversation, processed) for conversation in conversations]

    def encode_one(self, conversation: Conversation, shown: dict[int, tuple[list[Piece], list[Tensor]]]) -> Encoded:
        """Tokenize one conversation. `shown` has the placeholders and pixels of each turn, by the `id` of its media.

        The text so far is tokenized before and after each answer is added. Where the two differ is the loss mask.
        """
        turns = conversation.turns
        system = conversation.system
        if system is None:
            system = self.system

        pieces = list(self.fill(self.format.start))
        known: dict[tuple[str, bool], list[int]] = {}
        ids: list[int] = []
        scored_positions: set[int] = set()
        media: list[Tensor] = []
        answer_starts: list[int] = []
        for number, turn in enumerate(turns):
            placeholders, pixels = shown.get(id(turn.media), ([], []))
            pieces += self._question_pieces(turn.question, placeholders, system, is_first=number == 0)
            ids = self.ids(pieces, known)
            media += pixels
            answer_starts += [len(ids)] * len(pixels)
            if turn.answer is None:
                continue

            template = self.format.answer + self.format.end
            if number == len(turns) - 1:
                template += self.format.close
            pieces += self.fill(template, text=[turn.answer])
            question_ids = ids
            ids = self.ids(pieces, known)
            if number in conversation.untrained:
                continue
            # The answer's first characters may have merged into one token with the question's last.
            first_scored = common_prefix_length(question_ids, ids)
            first_scored = max(first_scored, 1)  # nothing comes before the first token to predict it from
            scored_positions.update(range(first_scored, len(ids)))

        ends_with_answer = len(ids) - 1 in scored_positions
        if not self.end_marker and ends_with_answer and ids[-1] == self.tokenizer.role("eos"):
            ids = ids[:-1]
        loss_mask = []
        for position, token in enumerate(ids):
            loss_mask.append(position in scored_positions and token not in self.untrained_ids)
        encoder_ids = self._encoder_ids(turns, media, system)
        return Encoded(ids, loss_mask, media, answer_starts, encoder_ids)

    def _question_pieces(
        self, question: str, placeholders: list[Piece], system: str | None, is_first: bool
    ) -> list[Piece]:
        """Return a turn's pieces, up to where its answer starts. Only the first turn has the system prompt."""
        image_template = self.format.images if placeholders else self.format.no_images
        image_pieces = list(self.fill(image_template, images=placeholders))

        template = self.format.ask
        system_pieces: list[Piece] = []
        if not is_first:
            template = self.format.between + template
        elif system:
            system_pieces = list(self.fill(self.format.system, text=[system]))
        return list(self.fill(template, system=system_pieces, images=image_pieces, text=[question]))

    def _encoder_ids(self, turns: list[Turn], media: list[Tensor], system: str | None) -> list[int]:
        """Return the question's ids for the encoder of an encoder-decoder model, or none for a decoder-only one."""
        if not self.format.encoder:
            return []
        has_one_image = len(media) == 1 and len(media[0]) == 1
        if len(turns) > 1 or not has_one_image or system:
            raise InputError("this model takes one picture and one prompt, with no earlier turns or system text")
        question = self.rewrite(turns[0].question)
        pieces = list(self.fill(self.format.encoder, text=[question]))
        ids = self.ids(pieces, {})
        if len(ids) > self.prompt_room:
            raise InputError(f"the prompt has {len(ids)} tokens, but only {self.prompt_room} fit beside the picture")
        return ids

    def media(self, rows: Sequence[Encoded]) -> Media:
        """Collate the media of a batch. A medium that several rows share is stored once."""
        by_id = {id(medium): medium for row in rows for medium in row.media}
        index_of = {key: index for index, key in enumerate(by_id)}
        media_of_row = []
        for row in rows:
            indices = [index_of[id(medium)] for medium in row.media]
            media_of_row.append(indices or [-1])  # padding, so that M is at least 1
        distinct = list(by_id.values())
        if not distinct:
            # In distributed training every rank must run every layer, so add an image that nothing attends to.
            distinct.append(self.blank_medium())

        pixels = torch.cat(distinct)  # [N, ...]
        members = torch.arange(len(pixels)).split([len(medium) for medium in distinct])
        return Media(
            pixels=pixels,
            members=padded(members),  # [U, F]
            shown=padded(media_of_row),  # [B, M]
            prompts=padded([row.prompt for row in rows]),
        )

    def blank_medium(self) -> Tensor:
        """Return the first tile or patch [1, ...] of a black image."""
        if self.preprocess is None:
            return torch.zeros(1)
        _, media = self.preprocess([[Image.new("RGB", (32, 32))]], self.resolution)
        return media[0][:1]


def common_prefix_length(first: list[int], second: list[int]) -> int:
    """Return the position at which `second` departs from `first`, or the length of `first` if it never does."""
    for position in range(min(len(first), len(second))):
        if first[position] != second[position]:
            return position
    return len(first)


def padded(rows: Sequence[Sequence[int] | Tensor], value: int = -1) -> Tensor:
    """Return `rows` as one int64 tensor, padded on the right with `value`."""
    tensors = [torch.as_tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_value=value)
