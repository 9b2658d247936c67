"""Read a chat JSONL file. Each line is {"messages": [{"role": ..., "content": ...}, ...], "images": [...]}.

Every line is parsed and checked when the file is opened. Images and videos are decoded only when a record is read.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....data.find import read_episode
from ....data.picture_files import picture_file
from ....formats.pictures import read_picture
from ....formats.tables import read_json_lines
from ....messages import InputError
from ...formats.chat import Conversation, Turn
from . import checked_image_path, evenly_spaced, image_key

IMAGE_MARK = "<image>"  # in a question, as in LLaVA's files: the record's next image belongs to this turn


class Medium(NamedTuple):
    """One image, a video as a list of images, or a video in one episode file."""

    files: tuple[Path, ...]
    is_video_file: bool = False

    def read(self, frames: int) -> list[np.ndarray]:
        """Return at most `frames` evenly spaced frames, each uint8 [H, W, 3]."""
        if self.is_video_file:
            episode = read_episode(self.files[0])
            return evenly_spaced(list(episode.frames), frames)
        return [read_picture(file) for file in evenly_spaced(self.files, frames)]


class Record(NamedTuple):
    line: int
    system: str | None
    turns: list[tuple[str, str, list[Medium]]]  # question, answer, media


def content_of(message: Any) -> tuple[str, list[str | None]]:
    """Return a message's text and its images. Each image is a path, or None for the next of the record's "images"."""
    if not isinstance(message, dict) or not isinstance(message.get("content"), str | list):
        raise ValueError('each message needs a "role" and a "content", which is text or a list')
    content = message["content"]
    if isinstance(content, str):
        return content, []

    text = ""
    images = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "image":
            images.append(part.get("image") or part.get("path") or part.get("url"))
        elif kind == "text" and isinstance(part.get("text"), str):
            text += part["text"]
        else:
            raise ValueError(f'a message has the part {part!r:.60}, but the types are "text" and "image"')
    return text, images


def parse_messages(record: dict[str, Any]) -> tuple[str | None, list[tuple[str, list[str | None]]]]:
    """Return a record's system prompt, and the `content_of` its other messages: a question, an answer, and so on."""
    messages = record.get("messages")
    if not isinstance(messages, list):
        raise ValueError(f'it has no list of "messages", but the keys {", ".join(record):.100}')
    contents = [content_of(message) for message in messages]
    roles = [str(message.get("role")).strip().lower() for message in messages]

    system = None
    turn_roles = roles
    if roles and roles[0] == "system":
        system, _ = contents.pop(0)
        turn_roles = roles[1:]
    alternating_roles = ["user", "assistant"] * (len(contents) // 2)
    if not contents or turn_roles != alternating_roles:
        raise ValueError(f"its roles are {roles!r:.100}, but user and assistant must take turns, in that order")
    return system, contents


def as_list(value: Any) -> list[Any]:
    """Return a record's field as a list, whether it is missing, a single value or a list."""
    if not value:
        return []
    if isinstance(value, list):
        return value
    return [value]


def parse(record: dict[str, Any], line: int, path: Path) -> Record:
    """Check one line of the file `path`, and give each of its images to a turn."""

    def find_file(name: Any) -> Path:
        if not isinstance(name, str):
            raise ValueError(f"a picture must be a path, not {name!r:.60}")
        file = Path(str(picture_file(name, path.parent)))
        return checked_image_path(file, f"{path}, line {line}")

    system, contents = parse_messages(record)
    listed_names = as_list(record.get("images")) + as_list(record.get("image"))
    unclaimed = [Medium((find_file(name),)) for name in listed_names]

    turns = []
    for index in range(0, len(contents), 2):
        question, image_names = contents[index]
        answer, answer_images = contents[index + 1]
        if unclaimed and IMAGE_MARK in question:
            image_names = image_names + [None] * question.count(IMAGE_MARK)
            question = question.replace(IMAGE_MARK, "").strip()
        if answer_images:
            raise ValueError("an answer has a picture")
        if image_names.count(None) > len(unclaimed):
            raise ValueError('it marks more pictures than its "images" lists')
        media = []
        for name in image_names:
            if name:
                media.append(Medium((find_file(name),)))
            else:
                media.append(unclaimed.pop(0))
        turns.append((question, answer, media))

    # If no turn marks an image, they all go to the first turn. So does a video.
    if unclaimed and any(media for _, _, media in turns):
        raise ValueError('its "images" lists more pictures than it marks')
    _, _, first_media = turns[0]
    first_media.extend(unclaimed)
    video = record.get("video")
    if video:
        files = tuple(find_file(name) for name in as_list(video))
        first_media.append(Medium(files, is_video_file=isinstance(video, str)))
    return Record(line, system, turns)


class ChatFile:
    """The `Records` of a chat file, all in one `group`. At most `frames` frames are taken from a video."""

    def __init__(self, path: Path, group: str, frames: int) -> None:
        self.path = path
        self.groups = [group]
        self.frames = frames
        self.records: list[Record] = []
        for line, record in read_json_lines(path):
            try:
                self.records.append(parse(record, line, path))
            except InputError:  # a ValueError that already names the file and the line
                raise
            except ValueError as error:
                raise InputError(f"{path}, line {line}: {error}") from error
        self.keys = [self.key(record) for record in self.records]

    def key(self, record: Record) -> str:
        """Return what the split knows a record by: its first image, or with none its first question."""
        for _, _, media in record.turns:
            if media:
                return image_key(media[0].files[0], self.path)
        first_question, _, _ = record.turns[0]
        return first_question

    def where(self, index: int) -> str:
        return f"{self.path}, line {self.records[index].line}"

    def read(self, index: int, rng: np.random.Generator | None) -> list[Conversation]:
        record = self.records[index]
        turns = []
        for question, answer, media in record.turns:
            frames_per_medium = [medium.read(self.frames) for medium in media]
            turns.append(Turn(question, answer, frames_per_medium))
        return [Conversation(turns, record.system, self.groups[0])]
