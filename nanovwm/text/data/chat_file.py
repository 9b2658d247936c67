"""Read a chat file: JSON lines or one JSON list, of records like {"messages": [...], "images": [...]}.

chat_forms.py converts ShareGPT, LLaVA and Alpaca records to such messages. This file pairs them into turns, and gives
each image and video to its turn. Every record is checked when the file is opened, and media are decoded only when it
is read.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...data.find import read_episode
from ...data.picture_files import find_pictures, picture_file
from ...formats.pictures import PICTURES, read_picture
from ...formats.tables import read_head, read_json_records
from ...messages import InputError
from ..chat import Conversation, Turn
from .chat_forms import FORM_KEYS, messages_of
from .records import Records, evenly_spaced, image_key

# In a question, a mark says that the record's next image or video belongs to this turn.
IMAGE_MARK = "<image>"
VIDEO_MARK = "<video>"
NOUNS = {"image": "picture", "video": "video"}  # what messages call each kind of medium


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
    line: int  # or, in a JSON list, the record's number from 1
    system: str | None
    turns: list[tuple[str, str, list[Medium]]]  # question, answer, media
    untrained: tuple[int, ...] = ()  # the turns whose answer has weight 0


class Mark(NamedTuple):
    """A turn's claim on an image or a video."""

    kind: str  # "image" or "video"
    source: Any = None  # a path, or a video's list of them. None means the next one that the record lists


def is_chat_file(path: Path) -> bool:
    """Tell a chat file from MIMIC-IT's instructions, which are one JSON object with the records under "data"."""
    if path.suffix.lower() == ".jsonl":
        return True
    if not os.path.isfile(path):
        return False
    head = read_head(path).lstrip()
    if head.startswith("["):
        return True
    try:  # JSON lines are often saved as .json
        first_object, _ = json.JSONDecoder().raw_decode(head)
    except (ValueError, RecursionError):
        return False
    return isinstance(first_object, dict) and any(key in first_object for key in FORM_KEYS)


def text_and_marks(message: Any) -> tuple[str, list[Mark]]:
    """Return a message's text, and a mark for each image or video among the parts of its content."""
    if not isinstance(message, dict) or not isinstance(message.get("content"), str | list):
        raise ValueError('each message needs a "content" (in ShareGPT, a "value"), which is text or a list')
    content = message["content"]
    if isinstance(content, str):
        return content, []

    text = ""
    marks = []
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("image", "video"):
            source = part.get(kind) or part.get("path") or part.get("url") or None
            marks.append(Mark(kind, source))
        elif kind == "image_url" and isinstance(part.get(kind), dict):
            marks.append(Mark("image", part[kind].get("url") or None))
        elif kind == "text" and isinstance(part.get("text"), str):
            text += part["text"]
        else:
            raise ValueError(f'a message has the part {part!r:.60}, but the types are "text", "image" and "video"')
    return text, marks


def text_only(message: dict[str, Any]) -> str:
    """Return the text of an answer or a system prompt, neither of which can show anything."""
    text, marks = text_and_marks(message)
    if marks:
        raise ValueError(f"its {message['role']} message has a {NOUNS[marks[0].kind]}, but only a question can")
    return text


def split_off_system(messages: list[dict[str, Any]]) -> tuple[str | None, list[dict[str, Any]]]:
    """Return the system prompt, and the other messages: a question, an answer, and so on."""
    roles = [message["role"] for message in messages]
    system = None
    if roles and roles[0] == "system":
        system = text_only(messages[0])
        messages = messages[1:]
    alternating_roles = ["user", "assistant"] * (len(messages) // 2)
    if not messages or [message["role"] for message in messages] != alternating_roles:
        raise ValueError(f"its roles are {roles!r:.100}, but user and assistant must take turns, in that order")
    return system, messages


def is_trained(answer: dict[str, Any]) -> bool:
    weight = answer.get("weight")
    if weight not in (None, 0, 1):
        raise ValueError(f'an answer has the "weight" {weight!r:.60}, but it must be the number 0 or 1')
    return weight != 0


def find_file(name: Any, kind: str, folder: Path) -> Path:
    """Return the path of an image or a video, which must exist. A video may be a folder of numbered images."""
    if not isinstance(name, str) or not name:
        raise ValueError(f"a {NOUNS[kind]} must be a path, not {name!r:.60}")
    if name.startswith(("http://", "https://", "data:")):
        raise ValueError(f"the {NOUNS[kind]} {name!r:.60} is a URL. Save it as a file, and give its path.")
    path = Path(str(picture_file(name, folder)))
    is_folder_of_frames = kind == "video" and os.path.isdir(path)
    if not os.path.isfile(path) and not is_folder_of_frames:  # unlike Path's methods, these never raise
        raise ValueError(f"the {NOUNS[kind]} {str(path)!r:.200} is missing. Paths start from that file's folder.")
    return path


def find_medium(source: Any, kind: str, folder: Path) -> Medium:
    if kind == "video" and isinstance(source, list) and source:
        return Medium(tuple(find_file(name, "image", folder) for name in source))
    return Medium((find_file(source, kind, folder),), is_video_file=kind == "video")


def listed_media(record: dict[str, Any], kind: str, folder: Path) -> list[Medium]:
    """Return the media under a record's "images" and "image", or under its "videos" and "video"."""
    sources = []
    for key in (f"{kind}s", kind):
        value = record.get(key)
        if not value:
            continue
        is_one_medium = not isinstance(value, list) or (kind == "video" and is_image_name(value[0]))
        if is_one_medium:
            sources.append(value)
        else:
            sources += value
    return [find_medium(source, kind, folder) for source in sources]


def is_image_name(name: Any) -> bool:
    return isinstance(name, str) and name.lower().endswith(PICTURES)


def take_marks(question: str, has_only_videos: bool) -> tuple[str, list[Mark]]:
    """Return `question` without its <image> and <video> marks, and those marks in order."""
    pattern = "<(image|video)>"
    if has_only_videos:  # LLaVA's video files put <image> before or after the question. Elsewhere it is then text
        question = re.sub(rf"\A\s*{IMAGE_MARK}|{IMAGE_MARK}\s*\Z", VIDEO_MARK, question)
        pattern = "<(video)>"
    marks = [Mark(kind) for kind in re.findall(pattern, question)]
    if marks:
        question = re.sub(pattern, "", question).strip()
    return question, marks


def place_media(marks_by_turn: list[list[Mark]], listed: dict[str, list[Medium]], folder: Path) -> list[list[Medium]]:
    """Return each turn's media. If no turn marks a kind, all that are `listed` of that kind go to the first turn."""
    unclaimed = {kind: list(media) for kind, media in listed.items()}
    marked_kinds = set()
    media_by_turn = []
    for marks in marks_by_turn:
        media = []
        for kind, source in marks:
            marked_kinds.add(kind)
            if source is not None:
                media.append(find_medium(source, kind, folder))
            elif unclaimed[kind]:
                media.append(unclaimed[kind].pop(0))
            else:
                count = len(listed[kind])
                raise ValueError(f'it marks more {NOUNS[kind]}s than the {count} that its "{kind}s" lists')
        media_by_turn.append(media)

    for kind, media in unclaimed.items():
        if media and kind in marked_kinds:
            raise ValueError(f'its "{kind}s" lists more {NOUNS[kind]}s than it marks')
        media_by_turn[0] += media
    return media_by_turn


def parse(record: dict[str, Any], line: int, path: Path) -> Record:
    """Check one record of the file `path`, and give each of its images and videos to a turn."""
    system, messages = split_off_system(messages_of(record))
    listed = {kind: listed_media(record, kind, path.parent) for kind in NOUNS}
    has_only_videos = bool(listed["video"]) and not listed["image"]

    questions = []
    marks_by_turn = []
    for message in messages[::2]:
        text, part_marks = text_and_marks(message)
        question, text_marks = take_marks(text, has_only_videos)
        questions.append(question)
        marks_by_turn.append(part_marks + text_marks)
    media_by_turn = place_media(marks_by_turn, listed, path.parent)

    answers = [text_only(message) for message in messages[1::2]]
    untrained = tuple(number for number, message in enumerate(messages[1::2]) if not is_trained(message))
    turns = list(zip(questions, answers, media_by_turn, strict=True))
    return Record(line, system, turns, untrained)


class ChatFile(Records):
    """The `Records` of a chat file, all in one `group`. At most `frames` frames are taken from a video."""

    def __init__(self, path: Path, group: str, frames: int) -> None:
        self.path = path
        self.groups = [group]
        self.frames = frames
        self.records: list[Record] = []
        self.unit, numbered_records = read_json_records(path)  # "line" or "record"
        for number, record in numbered_records:
            try:
                self.records.append(parse(record, number, path))
            except ValueError as error:
                raise InputError(f"{path}, {self.unit} {number}: {error}") from error
        self.keys = [self.key(record) for record in self.records]

    def key(self, record: Record) -> str:
        """Return what the split knows a record by: its first image, or with none its first question."""
        for _, _, media in record.turns:
            if media:
                return image_key(media[0].files[0], self.path)
        first_question, _, _ = record.turns[0]
        return first_question

    def contents(self) -> Iterator[object]:
        for record in self.records:
            yield record.system, record.untrained
            for question, answer, media in record.turns:
                yield question, answer
                for medium in media:
                    if medium.is_video_file and medium.files[0].is_dir():
                        yield from find_pictures(medium.files[0])
                    else:
                        yield from medium.files

    def where(self, index: int) -> str:
        return f"{self.path}, {self.unit} {self.records[index].line}"

    def read(self, index: int, rng: np.random.Generator | None) -> list[Conversation]:
        record = self.records[index]
        turns = []
        for question, answer, media in record.turns:
            frames_per_medium = [medium.read(self.frames) for medium in media]
            turns.append(Turn(question, answer, frames_per_medium))
        return [Conversation(turns, record.system, self.groups[0], record.untrained)]
