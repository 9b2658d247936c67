"""Find the episodes in .npz files whose rows are a stream: several episodes that lie end to end.

A flat file (OGBench, D4RL) flags each episode's last row, and Dreamer flags its first. DreamerV3 also cuts the stream
into chunks, anywhere, and names each TIME-ID-SUCCESSOR-LENGTH.npz.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...messages import InputError
from ..episodes import HELD_OUT_SPLITS, Entry, Stored, cut_stream, failed_entry
from ..identity import hash_of
from . import npz
from .npz import DREAMER_V3, FLAT_KEYS, Archive, Form, Piece

CHUNK_NAME = re.compile(r"\w+-(\w{16,})-(\w{16,})-(\d+)\.npz")
# These may stay true while a demo goes on after its task is done. So an episode ends only where one turns false again.
LASTING_KEYS = ("terminal", "terminated", "terminations", "timeout", "truncated", "truncations", "done")
MAX_ROWS = 100_000_000  # of a file, which may be far smaller than they are
MAX_EPISODES = 200_000


def list_episodes(path: Path, camera: str | None) -> list[Entry]:
    """Return an Entry for each episode of one .npz file."""
    archive = Archive(path)
    form = npz.form_of(archive)
    if form is DREAMER_V3:
        return _list_chain([_read_chunk(archive)], camera)

    whole = FileEpisode(path, hash_of(sorted(archive.shapes)), form, camera)
    episodes = _episode_rows(archive)
    if len(episodes) <= 1:
        return [Entry(path, form.name, (path,), open=whole)]
    if form is npz.PLAIN:
        form = npz.FLAT
    entries = []
    for number, rows in enumerate(episodes):
        read = replace(whole, form=form, piece=Piece(archive, rows))
        entries.append(Entry(path, form.name, (path,), open=read, part=f"episode {number}"))
    return entries


@dataclass(frozen=True)
class FileEpisode:
    """An episode in one file. Call it to open it."""

    path: Path
    keys: str  # a hash of the file's keys: those that one program wrote have the same
    form: Form
    camera: str | None
    piece: Piece | None = None  # None is the whole file
    form_alone: Form | None = None  # what the file looks like without the others, if that is another form

    def __call__(self) -> Stored:
        pieces = [self.piece or Piece(Archive(self.path))]
        stored = npz.open_pieces(pieces, self.form, self.camera)
        if self.form_alone is None:
            return stored
        return stored._replace(formerly=npz.open_pieces(pieces, self.form_alone, self.camera)._asdict())


def in_one_form(entries: list[Entry]) -> list[Entry]:
    """Return `entries` with one form for all the .npz files of a data set: those of one folder with the same keys.

    A folder such as train/, or one with a single file, is only a part of a data set.
    """
    episodes = {index: entry.open for index, entry in enumerate(entries) if isinstance(entry.open, FileEpisode)}
    files_in = Counter(path.parent for path in {episode.path for episode in episodes.values()})

    def data_set(episode: FileEpisode) -> tuple[Path, str]:
        folder = episode.path.parent
        is_part = files_in[folder] == 1 or folder.name.lower() in ("train", *HELD_OUT_SPLITS)
        return folder.parent if is_part else folder, episode.keys

    found = {(data_set(episode), episode.form) for episode in episodes.values()}
    entries = list(entries)
    for index, episode in episodes.items():
        form = npz.IF_ANY_ACTS_FIRST.get(episode.form)
        if form is not None and (data_set(episode), form) in found:
            read = replace(episode, form=form, form_alone=episode.form)
            entries[index] = entries[index]._replace(layout=form.name, open=read, settings=form.name)
    return entries


def _load_flags(archive: Archive, key: str) -> np.ndarray:
    if not npz.is_flags(archive, key):
        raise InputError(f"{key} {list(archive.shapes[key])} is not one flag per row, so its episodes can't be found")
    if archive.length(key) > MAX_ROWS:
        raise InputError(f"has {archive.length(key):,} rows, which is over the limit of {MAX_ROWS:,}. Split it.")
    flags = archive.load(key).ravel()
    if not np.isfinite(flags).all():
        raise InputError(f"{key} is NaN or infinite in some row, so its episodes can't be found")
    return flags != 0


def _borders(flags: np.ndarray) -> np.ndarray:
    """Return the rows at which `flags` are true. Each makes an episode, so they are counted first."""
    if np.count_nonzero(flags) > MAX_EPISODES:
        raise InputError(f"is over the limit of {MAX_EPISODES:,} episodes in one file. Split it.")
    return np.flatnonzero(flags)


def _episode_rows(archive: Archive) -> list[range]:
    """Return the rows of each episode in a file. A file without flags is one episode."""
    lengths = {archive.length(camera) for camera in archive.cameras()}
    if not lengths:
        return []

    starts: list[int] = []
    length = max(lengths)
    keys = ["is_first"] if archive.first_key("is_first") else [*FLAT_KEYS, *LASTING_KEYS]
    for name in keys:
        key = archive.first_key(name)
        if key is None or archive.length(key) <= 1:
            continue
        flags_every_frame = archive.length(key) in lengths
        if name in LASTING_KEYS and not (flags_every_frame and npz.is_flags(archive, key)):
            continue

        flags = _load_flags(archive, key)
        turns_false = _borders(flags[:-1] & ~flags[1:])
        if not flags_every_frame:
            is_one_episode = len(flags) + 1 in lengths and len(turns_false) == 0  # with one flag per step
            if not is_one_episode:
                raise InputError(f"has {len(flags)} rows of {key} for {length} frames, so its episodes can't be found")
            continue
        length = len(flags)
        if name == "is_first":
            starts += _borders(flags).tolist()
        elif name in FLAT_KEYS:
            starts += (_borders(flags) + 1).tolist()
        else:
            starts += (turns_false + 1).tolist()
    return cut_stream(length, starts)


# DreamerV3


class Chunk(NamedTuple):
    path: Path
    id: str
    successor: str  # the id of the chunk in which the stream goes on
    is_first: np.ndarray  # bool [rows]


def _read_chunk(archive: Archive) -> Chunk:
    is_first = _load_flags(archive, archive.first_key("is_first") or "is_first")
    name = CHUNK_NAME.fullmatch(archive.path.name)
    if name is not None:
        length = int(name[3])
        if length > len(is_first):
            raise InputError(f"has {len(is_first)} rows, but its name says {length}")
        is_first = is_first[:length]  # the 2023 code also saves the rows that it has not filled yet
    if len(is_first) == 0:
        raise InputError("is an empty chunk")
    _borders(is_first)  # only for its limit
    if name is None:
        return Chunk(archive.path, archive.path.name, "", is_first)
    return Chunk(archive.path, name[1], name[2], is_first)


def list_chunks(files: Sequence[Path], camera: str | None) -> list[Entry]:
    """Return the episodes of a folder's files that are named as chunks. A lost chunk cuts its episodes short."""
    entries = []
    chunks: dict[str, Chunk] = {}
    for file in files:
        try:
            archive = Archive(file)
            if npz.form_of(archive) is not DREAMER_V3:
                entries += list_episodes(file, camera)
                continue
            chunk = _read_chunk(archive)
        except Exception as error:
            entries.append(failed_entry(file, error))
            continue
        # A chunk that is saved while it fills is there more than once. The fullest one also knows its successor.
        if chunk.id not in chunks or _fullness(chunk) > _fullness(chunks[chunk.id]):
            chunks[chunk.id] = chunk

    # Workers write side by side, so follow the successors, and not the order of the names.
    successors = {chunk.successor for chunk in chunks.values()}
    for chunk_id in sorted(chunks, key=lambda chunk_id: chunk_id in successors):  # the starts of streams come first
        chain = []
        while chunk_id in chunks:
            chain.append(chunks.pop(chunk_id))
            chunk_id = chain[-1].successor
        entries += _list_chain(chain, camera)
    return entries


def _fullness(chunk: Chunk) -> tuple[int, bool]:
    has_successor = bool(chunk.successor.strip("0"))
    return len(chunk.is_first), has_successor


def _list_chain(chain: Sequence[Chunk], camera: str | None) -> list[Entry]:
    """Return the episodes in chunks that follow each other."""
    episodes: list[list[tuple[Path, range]]] = []
    for chunk in chain:
        for rows in cut_stream(len(chunk.is_first), np.flatnonzero(chunk.is_first)):
            if chunk.is_first[rows.start] or not episodes:
                episodes.append([])
            episodes[-1].append((chunk.path, rows))

    entries = []
    for pieces in episodes:
        files = tuple(path for path, _ in pieces)
        first_rows = pieces[0][1]
        read = partial(_open_chunks, pieces, camera)
        entries.append(Entry(files[0], DREAMER_V3.name, files, open=read, part=f"from row {first_rows.start}"))
    return entries


def _open_chunks(pieces: Sequence[tuple[Path, range]], camera: str | None) -> Stored:
    return npz.open_pieces([Piece(Archive(path), rows) for path, rows in pieces], DREAMER_V3, camera)
