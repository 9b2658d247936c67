"""Chat JSONL: on each line, {"messages": [{"role": ..., "content": ...}, ...], "images": [...]}."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ....data.find import read_episode
from ....data.picture_files import picture_file
from ....formats.pictures import read_picture
from ....formats.tables import read_json_lines
from ....messages import InputError
from ...formats.chat import Conversation, Turn
from . import existing, key_of, some_of

MARK = "<image>"


class Medium(NamedTuple):
    files: tuple[Path, ...]
    is_video_file: bool = False

    def read(self, frames: int) -> list[np.ndarray]:
        if self.is_video_file:
            return some_of(list(read_episode(self.files[0]).frames), frames)
        return [read_picture(file) for file in some_of(self.files, frames)]


class Record(NamedTuple):
    line: int
    system: str | None
    turns: list[tuple[str, str, list[Medium]]]


def content_of(message: Any) -> tuple[str, list[str | None]]:
    """A message's text, and for each picture in it a path, or None if that is in the record's list."""
    if not isinstance(message, dict) or not isinstance(content := message.get("content"), str | list):
        raise ValueError('each message needs a "role" and a "content", which is text or a list')
    texts, pictures = [], []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if isinstance(part, dict) and part.get("type") == "image":
            pictures.append(part.get("image") or part.get("path") or part.get("url"))
        elif isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str):
            texts.append(part["text"])
        else:
            raise ValueError(f'a message has the part {part!r:.60}, but the types are "text" and "image"')
    return "".join(texts), pictures


def parse(record: dict[str, Any], line: int, path: Path) -> Record:
    def file(name: Any) -> Path:
        if not isinstance(name, str):
            raise ValueError(f"a picture must be a path, not {name!r:.60}")
        return existing(Path(str(picture_file(name, path.parent))), f"{path}, line {line}")

    def listed(key: str) -> list[Any]:
        return value if isinstance(value := record.get(key) or [], list) else [value]

    if not isinstance(messages := record.get("messages"), list):
        raise ValueError(f'it has no list of "messages", but the keys {", ".join(record):.100}')
    contents = [content_of(message) for message in messages]
    roles = [str(message.get("role")).strip().lower() for message in messages]
    system = contents.pop(0)[0] if roles[:1] == ["system"] else None
    if not contents or roles[system is not None :] != ["user", "assistant"] * (len(contents) // 2):
        raise ValueError(f"its roles are {roles!r:.100}, but user and assistant must take turns, in that order")
    spare, turns = [Medium((file(name),)) for name in listed("images") + listed("image")], []
    for (question, pictures), (answer, unwanted) in zip(contents[::2], contents[1::2], strict=True):
        if spare and MARK in question:  # as LLaVA's files mark a picture's turn
            pictures, question = pictures + [None] * question.count(MARK), question.replace(MARK, "").strip()
        if unwanted:
            raise ValueError("an answer has a picture")
        if pictures.count(None) > len(spare):
            raise ValueError('it marks more pictures than its "images" lists')
        turns.append((question, answer, [Medium((file(name),)) if name else spare.pop(0) for name in pictures]))
    if spare and any(media for *_, media in turns):
        raise ValueError('its "images" lists more pictures than it marks')
    if frames := listed("video"):
        spare.append(Medium(tuple(map(file, frames)), isinstance(record["video"], str)))
    turns[0][2].extend(spare)
    return Record(line, system, turns)


class ChatFile:
    def __init__(self, path: Path, group: str, frames: int) -> None:
        self.path, self.groups, self.frames, self.records = path, [group], frames, list[Record]()
        for line, record in read_json_lines(path):
            try:
                self.records.append(parse(record, line, path))
            except InputError:
                raise
            except ValueError as error:
                raise InputError(f"{path}, line {line}: {error}") from error
        self.keys = [self.key(record) for record in self.records]

    def key(self, record: Record) -> str:
        files = [medium.files[0] for *_, media in record.turns for medium in media]
        return key_of(files[0], self.path) if files else record.turns[0][0]

    def where(self, index: int) -> str:
        return f"{self.path}, line {self.records[index].line}"

    def read(self, index: int, rng: np.random.Generator | None) -> list[Conversation]:
        _, system, turns = self.records[index]
        read = [Turn(question, answer, [m.read(self.frames) for m in media]) for question, answer, media in turns]
        return [Conversation(read, system, self.groups[0])]
