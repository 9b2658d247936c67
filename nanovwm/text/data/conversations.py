"""The data pipeline of instruction tuning: open the datasets, split them, and collate batches with a loss mask.

`Conversations` opens the records and splits them into training, validation and test sets. `Examples` reads some of
those records, tokenizes and truncates their conversations, and pads them into a `Batch`.

Shapes: R rows of conversation, T tokens, S tokens that carry loss (over all rows).
"""

import hashlib
import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data.contents import hash_contents
from ...data.picture_files import find_root
from ...data.pushing import PUSHING
from ...formats.schema import require
from ...messages import InputError, SetupError, note
from ..chat import Chat, Conversation, Encoded, padded
from ..loading import Split
from ..network import Media
from .chat_file import ChatFile, is_chat_file
from .labels import Labels
from .mimicit import MimicIt, MixtureEntry, read_yaml
from .questions import Questions
from .records import Records
from .shots import Shots

SHOTS = "shots"  # the `data.path` that means the generated table of shots.py
MAX_SKIP_NOTES = 10


@dataclass(frozen=True)
class ChatDataConfig:
    """The `[data]` table of a recipe. docs/instructions.md explains each key."""

    # What to read.
    path: str | None = None
    mixture: tuple[MixtureEntry, ...] = ()
    prompts: dict[str, str] = field(default_factory=dict)  # for a table of labels: the column that each prompt asks for
    image_column: str = "image"

    # How to prompt the model.
    format: str | None = None
    answer_marker: bool = True
    end_marker: bool = True
    max_length: int = 2048
    resolution: int | None = None
    random_resolutions: tuple[int, ...] = ()
    clip_frames: int = 32

    # For MIMIC-IT.
    keep_symbols: bool = True
    related: bool = False
    descriptions: bool = True

    # How to split.
    holdout: float = 0.1
    test: float = 0.0
    split_seed: int = 0
    val_examples: int = 256

    endofchunk_loss: bool = True  # whether Otter's <|endofchunk|> token carries loss

    def __post_init__(self) -> None:
        require(self, 2, "max_length")
        require(self, 1, "clip_frames", maximum=1024)
        require(self, 0, "holdout", "test", "split_seed", "val_examples")
        for side in (*self.random_resolutions, self.resolution):
            if side is not None and not 1 <= side <= 4096:
                raise ValueError("resolution and data.random_resolutions must be from 1 to 4096")
        if self.holdout + self.test > 0.9:
            raise ValueError("holdout and data.test must add up to at most 0.9")
        has_one_source = bool(self.path) != bool(self.mixture)
        if not has_one_source or (self.prompts and self.mixture):
            raise ValueError("path, or else data.mixture, must be set. data.prompts is for a table in data.path.")


def open_records(config: ChatDataConfig) -> list[tuple[Records, int]]:
    """Return each dataset that `config` names, with its examples per epoch. 0 or -1 means each record once."""
    if not config.path:
        return [open_entry(entry, config) for entry in config.mixture]
    if config.path == PUSHING:
        return [(Questions(), 0)]
    if config.path == SHOTS and config.prompts:
        return [(Shots(config.prompts), 0)]

    root = find_root(config.path, f"Give a chat file, a table, a MIMIC-IT list, or {PUSHING!r}.")
    if config.prompts:
        return [(Labels(root, config.prompts, config.image_column), 0)]
    suffix = root.suffix.lower()
    if suffix in (".yaml", ".yml"):
        return [open_entry(entry, config) for entry in read_yaml(root)]
    if suffix in (".jsonl", ".json"):
        return [open_entry(MixtureEntry(name=root.stem, path=str(root)), config)]
    raise InputError(f"{root} is no .jsonl or .json chat file, or .yaml list. For a table, set data.prompts.")


def open_entry(entry: MixtureEntry, config: ChatDataConfig) -> tuple[Records, int]:
    """Return a mixture entry's chat file or MIMIC-IT dataset, with its examples per epoch."""
    path = Path(entry.path).expanduser()
    if is_chat_file(path):
        return ChatFile(path, entry.name, config.clip_frames), entry.samples
    if not config.descriptions:
        entry = replace(entry, descriptions=())
    return MimicIt(entry, config.clip_frames, config.related, config.keep_symbols), entry.samples


class Conversations:
    """The records of all datasets, and their split.

    `train`, `validation`, `test` and `all` are arrays [records, 2]. A row is an index into `sets`, and the index of a
    record in that dataset.
    """

    def __init__(self, config: ChatDataConfig) -> None:
        self.config = config
        opened = open_records(config)
        self.sets = [records for records, _ in opened]

        groups: list[str] = []
        keys = []
        rows = []
        for set_index, records in enumerate(self.sets):
            groups += records.groups
            for record_index, key in enumerate(records.keys):
                keys.append(key)
                rows.append((set_index, record_index))
        if not keys:
            raise InputError(f"{config.path or 'data.mixture'} holds no records")
        self.groups = list(dict.fromkeys(groups))  # each once, in order
        self.fingerprint = hashlib.sha256(repr(keys).encode(errors="replace")).hexdigest()

        self.keys = keys
        order, test_end, validation_end = split_by_key(keys, config)
        self.all = np.array(rows)[order]
        self.test = self.all[:test_end]
        self.validation = self.all[test_end:validation_end]
        train = self.all[validation_end:]

        epoch = []
        for set_index, (_, samples) in enumerate(opened):
            set_rows = train[train[:, 0] == set_index]
            if samples > 0 and len(set_rows) > 0:
                set_rows = np.resize(set_rows, (samples, 2))  # leaves the last ones out, or repeats from the first
            epoch.append(set_rows)
        self.train = np.concatenate(epoch)

    def score_only_unseen(self, trained_on: Split) -> Split:
        """Score none of the records that a model with the split `trained_on` trained on. Return the split that is left.

        Splits with one seed nest, so the records that both hold out are a split too. Training stays as it is.
        """
        config = self.config
        spared = trained_on.test + trained_on.holdout if trained_on.split_seed == config.split_seed else 0.0
        if trained_on.fingerprint == self.fingerprint and spared < config.test + config.holdout:
            test = min(config.test, spared)
            config = replace(config, test=test, holdout=spared - test)
            _, test_end, validation_end = split_by_key(self.keys, config)
            self.test = self.all[:test_end]
            self.validation = self.all[test_end:validation_end]
            note(
                f"the model has trained on this data with data.split_seed={trained_on.split_seed}, so only"
                f" {validation_end:,} records that it held out are scored"
            )
        return Split(self.fingerprint, config.holdout, config.test, config.split_seed)

    def content_hash(self) -> str:
        """Return a hash that changes with any text or image. `fingerprint` has only the keys of the split."""
        return hash_contents(itertools.chain.from_iterable(records.contents() for records in self.sets))


def split_by_key(keys: list[str], config: ChatDataConfig) -> tuple[np.ndarray, int, int]:
    """Return a shuffled order of the records, and the positions in it where the test and validation sets end.

    The distinct keys are sorted by a hash, so only they and the seed decide the split. Records with the same key show
    the same image, and stay on the same side.
    """

    def key_hash(key: str) -> bytes:
        return hashlib.sha1(f"{config.split_seed} {key!a}".encode()).digest()

    shuffled_keys = sorted(set(keys), key=key_hash)
    position_of_key = {key: position for position, key in enumerate(shuffled_keys)}
    positions = np.array([position_of_key[key] for key in keys])  # [records]

    # The 1e-6 keeps a product such as 0.29 * 100 = 28.999... from rounding down.
    test_keys = int(config.test * len(shuffled_keys) + 1e-6)
    held_out_keys = int((config.test + config.holdout) * len(shuffled_keys) + 1e-6)
    test_end = int(np.count_nonzero(positions < test_keys))
    validation_end = int(np.count_nonzero(positions < held_out_keys))
    return positions.argsort(kind="stable"), test_end, validation_end


class Batch(NamedTuple):
    """Padded conversations, with the tokens that carry loss listed apart so that the head runs only on those."""

    ids: Tensor  # [R, T]
    scored: Tensor  # [S]: the positions in the flattened `ids` whose next token carries loss
    labels: Tensor  # [S]: those next tokens
    groups: Tensor  # [S]: indices into `Conversations.groups`, or -1 for none
    skipped: Tensor  # []: the fraction of the rows that were skipped

    # The fields of a `Media`.
    pixels: Tensor
    members: Tensor
    shown: Tensor
    prompts: Tensor

    @property
    def media(self) -> Media:
        return Media(self.pixels, self.members, self.shown, self.prompts)


def truncate(row: Encoded, most: int) -> Encoded:
    """Return `row` up to the last of its first `most` tokens that carries loss, with only the media before that.

    If none of them carries loss, what is left is a skipped row: one padding token and an empty loss mask.
    """
    end = min(most, len(row.scored))
    while end > 0 and not row.scored[end - 1]:
        end -= 1
    if end == 0:
        return Encoded(ids=[0], scored=[], media=[], answer_starts=[], prompt=row.prompt)
    answer_starts = [start for start in row.answer_starts if start <= end]
    media = row.media[: len(answer_starts)]
    return Encoded(row.ids[:end], row.scored[:end], media, answer_starts, row.prompt)


@dataclass
class Examples:
    """Some of the records, as a dataset that the training loop can load batches from."""

    data: Conversations
    rows: np.ndarray  # [records, 2], as in `Conversations`
    chat: Chat
    max_length: int  # of a conversation, in tokens
    training: bool = False
    faults: Counter[str] = field(default_factory=Counter)  # how many conversations were skipped, by cause

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, index: int) -> str:
        """Return the file and record of an example, for a message."""
        set_index, record_index = self.rows[index].tolist()
        return self.data.sets[set_index].where(record_index)

    def skip(self, cause: str, where: str, detail: object) -> None:
        """Count a skipped conversation, and tell the user about the first few."""
        self.faults[cause] += 1
        count = self.faults.total()
        if count < MAX_SKIP_NOTES:
            note(f"skipped {where}: {detail}")
        elif count == MAX_SKIP_NOTES:
            note(f"skipped {where}: {detail}. No more of these will be named.")

    def read(self, index: int, rng: np.random.Generator | None) -> list[tuple[Conversation | None, Encoded]]:
        """Return a record's conversations, each with its tokens. With no `rng`, nothing about it is random.

        A skipped conversation is None, and keeps a row with no loss. So a batch is never empty, and every rank still
        takes the step.
        """
        set_index, record_index = self.rows[index].tolist()
        where = self.where(index)
        try:
            conversations = self.data.sets[set_index].read(record_index, rng)
        except SetupError:
            raise
        except InputError as error:
            self.skip("unreadable", where, error)
            prompt = [0] if self.chat.format.encoder else []
            return [(None, Encoded(ids=[0], scored=[], media=[], answer_starts=[], prompt=prompt))]

        resolution = None
        if rng is not None and self.data.config.random_resolutions:
            resolution = int(rng.choice(self.data.config.random_resolutions))
        try:
            full_rows = self.chat.encode(conversations, resolution)
        except InputError as error:
            raise InputError(f"{where}: {error}") from error

        result: list[tuple[Conversation | None, Encoded]] = []
        for conversation, full_row in zip(conversations, full_rows, strict=True):
            row = truncate(full_row, self.max_length)
            if row.scored:
                result.append((conversation, row))
            elif len(conversation.untrained) == len(conversation.turns):
                self.skip("weight_zero", where, "all of its answers have weight 0")
                result.append((None, row))
            else:
                detail = f"none of its answer is in the first {self.max_length} of its {len(full_row.ids)} tokens"
                self.skip("cut_off", where, detail)
                result.append((None, row))
        return result

    def collate(self, read: Sequence[tuple[Conversation | None, Encoded]]) -> tuple[Batch, dict[str, int]]:
        """Return a batch of what `read` gave, and how many items each of its metrics is a mean over.

        The counts let the caller weight those means correctly across micro-batches and ranks.
        """
        rows = [row for _, row in read]
        ids = padded([row.ids for row in rows], 0)  # [R, T]; causal attention never looks at padding on the right
        # Position t predicts token t + 1, so shift the loss mask one to the left.
        predicts_answer = padded([[*row.scored[1:], False] for row in rows], 0)  # [R, T]
        scored = predicts_answer.flatten().nonzero()[:, 0]  # [S]
        labels = ids.flatten()[scored + 1]  # [S]

        group_names = self.data.groups
        group_of_row = []
        skipped = 0
        for conversation, _ in read:
            if conversation is None:
                skipped += 1
            if conversation is not None and conversation.group in group_names:
                group_of_row.append(group_names.index(conversation.group))
            else:
                group_of_row.append(-1)
        row_of_token = scored // ids.shape[1]  # [S]
        groups = torch.tensor(group_of_row)[row_of_token]  # [S]

        counts = {"loss": len(scored), "exact_match": len(rows) - skipped, "skipped_share": len(rows)}
        for number, name in enumerate(group_names):
            counts[f"loss_{name}"] = int((groups == number).sum())
        skipped_fraction = torch.tensor(skipped / len(rows))
        batch = Batch(ids, scored, labels, groups, skipped_fraction, *self.chat.media(rows))
        return batch, counts

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, dict[str, int]]:
        """Read and collate the records `indices`. Each has its own RNG, which only training uses."""
        rows = []
        for index, rng in zip(indices, rngs, strict=True):
            rows += self.read(index, rng if self.training else None)
        return self.collate(rows)
