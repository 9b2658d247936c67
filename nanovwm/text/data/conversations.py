"""The `[data]` of instruction tuning: open its records, split them, and make batches with the loss on the answers."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.picture_files import find_root
from ...data.pushing import PUSHING
from ...formats.schema import require
from ...messages import InputError, SetupError, note
from ..formats.chat import Chat, Conversation, Encoded, padded
from ..models.answerer import Media
from .records import Records
from .records.chat_file import ChatFile
from .records.labels import Labels
from .records.mimicit import Ingredient, MimicIt, read_yaml
from .records.questions import Questions
from .records.shots import Shots

SHOTS = "shots"
MOST_NOTES = 10


@dataclass(frozen=True)
class ChatDataConfig:
    """docs/instructions.md explains each key."""

    path: str | None = None
    mixture: tuple[Ingredient, ...] = ()
    prompts: dict[str, str] = field(default_factory=dict)  # of a table: each one's column
    image_column: str = "image"

    format: str | None = None
    answer_marker: bool = True
    end_marker: bool = True
    max_length: int = 2048
    resolution: int | None = None
    random_resolutions: tuple[int, ...] = ()
    clip_frames: int = 32

    keep_symbols: bool = False
    related: bool = False
    descriptions: bool = True

    holdout: float = 0.1
    test: float = 0.0
    split_seed: int = 0
    val_examples: int = 256

    def __post_init__(self) -> None:
        require(self, 2, "max_length")
        require(self, 1, "clip_frames", maximum=1024)
        require(self, 0, "holdout", "test", "split_seed", "val_examples")
        if not all(side is None or 1 <= side <= 4096 for side in (*self.random_resolutions, self.resolution)):
            raise ValueError("resolution and data.random_resolutions must be from 1 to 4096")
        if self.holdout + self.test > 0.9:
            raise ValueError("holdout and data.test must add up to at most 0.9")
        if bool(self.path) == bool(self.mixture) or (self.prompts and self.mixture):
            raise ValueError("path, or else data.mixture, must be set. data.prompts is for a table in data.path.")


def open_records(config: ChatDataConfig) -> list[tuple[Records, int]]:
    """Each with its number of examples an epoch, if that is set."""
    parts, path = list(config.mixture), config.path
    if path == PUSHING:
        return [(Questions(), 0)]
    if path == SHOTS and config.prompts:
        return [(Shots(config.prompts), 0)]
    if path:
        root = find_root(path, f"Give a chat file, a table, a MIMIC-IT list, or {PUSHING!r}.")
        if config.prompts:
            return [(Labels(root, config.prompts, config.image_column), 0)]
        if root.suffix.lower() not in (".jsonl", ".json", ".yaml", ".yml"):
            raise InputError(f"{root} is no .jsonl chat file or .yaml list. For a table, set data.prompts.")
        is_list = root.suffix.lower() in (".yaml", ".yml")
        parts = read_yaml(root) if is_list else [Ingredient(root.stem, str(root))]
    opened: list[tuple[Records, int]] = []
    for part in parts:
        part = part if config.descriptions else replace(part, descriptions=())
        if part.path.lower().endswith(".jsonl"):
            opened.append((ChatFile(Path(part.path).expanduser(), part.name, config.clip_frames), part.samples))
        else:
            opened.append((MimicIt(part, config.clip_frames, config.related, config.keep_symbols), part.samples))
    return opened


class Conversations:
    """`train`, `validation`, `test` and `all` are rows [n, 2] of a data set's number and a record's."""

    def __init__(self, config: ChatDataConfig) -> None:
        self.config, opened = config, open_records(config)
        self.sets = [records for records, _ in opened]
        self.groups = list(dict.fromkeys(group for records in self.sets for group in records.groups))
        if not (keys := [key for records in self.sets for key in records.keys]):
            raise InputError(f"{config.path or 'data.mixture'} holds no records")
        self.fingerprint = hashlib.sha256(repr(keys).encode(errors="replace")).hexdigest()

        # Pictures are put in an order that only their names and the seed decide, and its first shares are held out.
        order = sorted(set(keys), key=lambda key: hashlib.sha1(f"{config.split_seed} {key!a}".encode()).digest())
        shares = (config.test, config.test + config.holdout)
        ranks, (tests, held) = {key: n for n, key in enumerate(order)}, (int(s * len(order) + 1e-6) for s in shares)
        rows = np.array([(n, i) for n, records in enumerate(self.sets) for i in range(len(records.keys))])
        places = np.array([ranks[key] for key in keys])
        self.all = rows[places.argsort(kind="stable")]
        self.test, self.validation, train = np.split(self.all, np.sort(places).searchsorted([tests, held]))
        own = ((train[train[:, 0] == number], samples) for number, (_, samples) in enumerate(opened))
        self.train = np.concatenate([np.resize(r, (n, 2)) if n > 0 and len(r) else r for r, n in own])


class Batch(NamedTuple):
    """R rows of conversation, in which S tokens carry loss. The last four are a `Media`."""

    ids: Tensor  # [R, T]
    scored: Tensor  # [S] the flat places in that from which those tokens are predicted
    labels: Tensor  # [S]
    groups: Tensor  # [S] indices into the data's groups
    skipped: Tensor  # the share of the rows
    pixels: Tensor
    members: Tensor
    shown: Tensor
    prompts: Tensor

    @property
    def media(self) -> Media:
        return Media(*self[-4:])


def cut(row: Encoded, most: int) -> Encoded:
    """Up to its last scored token among the first `most`, with only the media that come before that."""
    end = max((number + 1 for number, scored in enumerate(row.scored[:most]) if scored), default=0)
    kept = sum(place <= end for place in row.places) if end else 0
    return Encoded(row.ids[:end] or [0], row.scored[:end], row.media[:kept], row.places[:kept], row.prompt)


@dataclass
class Examples:
    data: Conversations
    rows: np.ndarray
    chat: Chat
    most: int  # tokens
    training: bool = False
    faults: Counter[str] = field(default_factory=Counter)  # how many conversations were skipped, by the cause

    def __len__(self) -> int:
        return len(self.rows)

    def skip(self, cause: str, where: str, detail: object) -> None:
        self.faults[cause] += 1
        if (count := self.faults.total()) <= MOST_NOTES:
            note(f"skipped {where}: {detail}" + ". No more of these will be named." * (count == MOST_NOTES))

    def read(self, index: int, rng: np.random.Generator | None) -> list[tuple[Conversation | None, Encoded]]:
        """A record's conversations, each with its ids. One that is skipped is None, with no token to score."""
        records, record = self.data.sets[self.rows[index, 0]], int(self.rows[index, 1])
        where, sides = records.where(record), self.data.config.random_resolutions
        try:
            conversations = records.read(record, rng)
        except SetupError:
            raise
        except InputError as error:
            self.skip("unreadable", where, error)
            return [(None, Encoded([0], [], [], [], [0] * bool(self.chat.format.encoder)))]
        try:
            whole = self.chat.encode(conversations, int(rng.choice(sides)) if rng and sides else None)
        except InputError as error:
            raise InputError(f"{where}: {error}") from error
        rows = [cut(row, self.most) for row in whole]
        for row in (full for full, row in zip(whole, rows, strict=True) if not row.scored):
            self.skip("cut_off", where, f"none of its answer is in the first {self.most} of its {len(row.ids)} tokens")
        return [(chat if row.scored else None, row) for chat, row in zip(conversations, rows, strict=True)]

    def collate(self, read: Sequence[tuple[Conversation | None, Encoded]]) -> tuple[Batch, dict[str, int]]:
        rows, names = [row for _, row in read], self.data.groups
        ids = padded([row.ids for row in rows], 0)  # on the right, where no scored token can see it
        scored = padded([[*row.scored[1:], False] for row in rows], 0).flatten().nonzero()[:, 0]
        own = torch.tensor([names.index(chat.group) if chat and chat.group in names else -1 for chat, _ in read])
        groups, skipped = own[scored // ids.shape[1]], sum(chat is None for chat, _ in read)
        counts = {"loss": len(scored), "exact_match": len(rows) - skipped, "skipped_share": len(rows)}
        counts |= {f"loss_{name}": int((groups == number).sum()) for number, name in enumerate(names)}
        labels, share = ids.flatten()[scored + 1], torch.tensor(skipped / len(rows))
        return Batch(ids, scored, labels, groups, share, *self.chat.media(rows)), counts

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, dict[str, int]]:
        records = (self.read(index, rng if self.training else None) for index, rng in zip(indices, rngs, strict=True))
        return self.collate([row for record in records for row in record])
