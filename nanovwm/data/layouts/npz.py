"""Read an episode from .npz files. The keys say whose rules a file follows: see `form_of`.

An .npz is a zip archive of .npy files. We read their headers first and load only the arrays that we need, so a
pickled or oversized array beside them does no harm. npz_streams.py finds the episodes of a file that holds several.
"""

import functools
import math
import os
import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from ...messages import InputError
from ..episodes import (
    ACTION_KEYS,
    MAX_INSTRUCTION,
    REWARD_KEYS,
    Alignment,
    Stored,
    check_array,
    choose_camera,
    find_key,
)
from ..frame_arrays import is_pictures

MAX_DEFLATE_RATIO = 1032  # zip's deflate can't compress anything by more than this
# In each of these, the first key that a file has is used.
STATE_KEYS = ("state", "states", "proprio", "qpos", "observation/state")
INSTRUCTION_KEYS = ("instruction", "language_instruction", "natural_language_instruction")
TERMINAL_KEYS = ("terminals", "terminal", "terminated", "terminations")
FLAT_KEYS = ("terminals", "timeouts", "dones")  # each marks the last row of an episode
AGENT_PREFIXES = ("dyn/", "enc/", "dec/")  # DreamerV3's latents, which have the shape of grey images
COLLECT_PREFIX = "collect/"  # of what `collect` knows of the environment, beyond the episode
COLLECTED_NAME = re.compile(r"episode-(\d+)-seed\d+\.npz")


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Return the shape of an .npy file, whether it is in column-major order, and its dtype."""
    version = np.lib.format.read_magic(file)
    if version == (1, 0):
        return np.lib.format.read_array_header_1_0(file)
    return np.lib.format.read_array_header_2_0(file)


def read_npy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return _read_array(file, path.name, path.stat().st_size)


def _read_array(file: IO[bytes], key: str, size: int) -> np.ndarray:
    """Load an .npy file of `size` bytes. The header is checked first, so a false shape can't allocate any memory."""
    shape, _, dtype = _read_header(file)
    check_array(key, shape, dtype)
    if math.prod(shape) * dtype.itemsize > size:
        raise InputError(f"is damaged: {key} claims the shape {list(shape)} but holds less")
    file.seek(0)
    return np.lib.format.read_array(file, allow_pickle=False)


class Archive:
    """An .npz file, of which only the headers have been read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, np.dtype] = {}
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                if name.endswith(".npy"):
                    key = name.removesuffix(".npy")
                    with archive.open(name) as file:
                        self.shapes[key], _, self.dtypes[key] = _read_header(file)

    def first_key(self, *names: str) -> str | None:
        """Return the key of the first of `names` that is present, in any letter case."""
        keys = {key.lower(): key for key in self.shapes}
        return next((keys[name] for name in names if name in keys), None)

    def length(self, key: str) -> int:
        """Return how many rows an array has. A scalar has none."""
        shape = self.shapes[key]
        return shape[0] if shape else 0

    def cameras(self) -> list[str]:
        pictures = [key for key, shape in self.shapes.items() if is_pictures(shape, self.dtypes[key])]
        return [key for key in pictures if not key.startswith(AGENT_PREFIXES)]

    def load(self, key: str, rows: range | None = None) -> np.ndarray:
        """Return an array of numbers, or only these `rows` of it."""
        if rows is not None:
            return self._load_rows(key, rows)
        with zipfile.ZipFile(self.path) as archive:
            info = archive.getinfo(f"{key}.npy")
            size = info.file_size
            if info.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # the archive's record may be false
                size = min(size, MAX_DEFLATE_RATIO * self.path.stat().st_size)
            with archive.open(info) as file:
                return _read_array(file, key, size)

    def _load_rows(self, key: str, rows: range) -> np.ndarray:
        """Only these rows are held in memory, so the whole array may be of any size."""
        row_shape = self.shapes[key][1:]
        dtype = self.dtypes[key]
        check_array(key, (len(rows), *row_shape), dtype)
        stat = self.path.stat()
        version = (stat.st_size, stat.st_ctime_ns, os.getpid())
        file, start, column_major = _open_member(self.path.absolute(), key, version)
        if column_major:  # a row is then spread over the whole array
            return self.load(key)[rows.start : rows.stop]
        row_bytes = math.prod(row_shape) * dtype.itemsize
        file.seek(start + rows.start * row_bytes)
        content = file.read(len(rows) * row_bytes)
        if len(content) < len(rows) * row_bytes:
            raise InputError(f"is damaged: {key} claims the shape {list(self.shapes[key])} but holds less")
        return np.frombuffer(content, dtype).reshape(len(rows), *row_shape)

    def text(self, key: str, row: int) -> str | None:
        """Return a string, or one row of an array of strings. Return None for any other kind of array."""
        dtype = self.dtypes[key]
        shape = self.shapes[key]
        if dtype.kind not in "US" or 0 in shape:
            return None
        if dtype.itemsize > 4 * MAX_INSTRUCTION:  # NumPy takes 4 bytes per character
            raise InputError(f"its instruction is over the limit of {MAX_INSTRUCTION:,} characters")
        with zipfile.ZipFile(self.path) as archive, archive.open(f"{key}.npy") as file:
            _read_header(file)
            if row < self.length(key):
                file.seek(file.tell() + row * math.prod(shape[1:]) * dtype.itemsize)
            content = file.read(dtype.itemsize)
        if not content:
            return ""
        text = np.frombuffer(content, dtype)[0]
        return text.decode(errors="replace") if dtype.kind == "S" else str(text)


@functools.lru_cache(maxsize=16)
def _open_member(path: Path, key: str, version: tuple[int, ...]) -> tuple[IO[bytes], int, bool]:
    """Return an open array of an archive, the offset of its values, and whether they are in column-major order.

    A compressed array can only be read forwards, so it is kept open for the next episode: reading them all in order
    then takes linear time. With another `version`, the file has been edited, or a forked process needs its own offset.
    """
    with zipfile.ZipFile(path) as archive:
        file = archive.open(f"{key}.npy")  # it outlives the archive
    while file.read(1 << 24):  # zip compares its checksum only at the end, so go there before trusting any row
        pass
    file.seek(0)
    _, column_major, _ = _read_header(file)
    return file, file.tell(), column_major


class Form(NamedTuple):
    """One program's rules for the rows of its .npz files. The alignments are those of `Stored`."""

    name: str
    alignment: Alignment = "leads_from"
    reward_alignment: Alignment | None = None
    terminated_alignment: Alignment | None = None
    terminal_keys: tuple[str, ...] = TERMINAL_KEYS
    one_hot: bool = False
    keeps_last_row: bool = False


PLAIN = Form(".npz")
FLAT = Form("flat .npz")
REPLAY_BUFFER = Form(".npz", "led_to", None, "led_to", ("is_terminal",), one_hot=True)  # DrQ-v2 and Meta-World
DREAMER_V2 = REPLAY_BUFFER._replace(name="DreamerV2 .npz")
DREAMER_V3 = Form("DreamerV3 .npz", "leads_from", "led_to", "led_to", ("is_terminal",), one_hot=True)
RLDS_STEPS = Form("RLDS steps in .npz", "leads_from", None, "led_to", ("is_terminal",), keeps_last_row=True)
# A first action of zeros is no proof of a replay buffer. Its form gives way if a file like it begins with a real one.
IF_ANY_ACTS_FIRST = {DREAMER_V2: RLDS_STEPS, REPLAY_BUFFER: FLAT}


def form_of(archive: Archive) -> Form:
    """Return the rules that a file follows. DreamerV2, DreamerV3 and RLDS share their keys, but not their rules."""
    is_first = archive.first_key("is_first")
    if is_first is not None:
        step_ids = archive.first_key("stepid", "id")
        if step_ids is not None and archive.length(step_ids) == archive.length(is_first):
            return DREAMER_V3
        if archive.first_key("is_last") and (archive.first_key("language_instruction") or _acts_in_row_0(archive)):
            return RLDS_STEPS
        return DREAMER_V2

    is_flat = archive.first_key(*FLAT_KEYS) is not None
    if archive.first_key("discount") and not (is_flat and _acts_in_row_0(archive)):
        return REPLAY_BUFFER
    return FLAT if is_flat else PLAIN


def _acts_in_row_0(archive: Archive) -> bool:
    """Return whether the first action is a real one. In a replay buffer it is zeros, as nothing led to frame 0."""
    key = find_key(archive.shapes, ACTION_KEYS)
    if key is None or archive.length(key) == 0:
        return False
    return bool(np.nan_to_num(archive.load(key)[0]).any())


class Piece(NamedTuple):
    """The part of an episode that is in one file."""

    archive: Archive
    rows: range | None = None  # None is the whole file


def _with_spaces(stored: Stored, archive: Archive) -> Stored:
    """Add what `collect` has recorded of the environment's spaces. Its older files are known only by name."""
    if f"{COLLECT_PREFIX}choices" not in archive.shapes:
        return stored._replace(collected=bool(COLLECTED_NAME.fullmatch(archive.path.name)))
    if f"{COLLECT_PREFIX}source" in archive.shapes:
        stored = stored._replace(camera=archive.load(f"{COLLECT_PREFIX}source").tobytes().decode())
    return stored._replace(
        collected=True,
        choices=int(archive.load(f"{COLLECT_PREFIX}choices")),
        state_columns=archive.load(f"{COLLECT_PREFIX}state_columns").tobytes().decode(),
        unnamed_order=tuple(archive.load(f"{COLLECT_PREFIX}unnamed_order").tolist()),
    )


def open_pieces(pieces: Sequence[Piece], form: Form, camera: str | None) -> Stored:
    """Load the episode that these pieces make, in this order."""
    archive, first_rows = pieces[0]
    if not archive.cameras():
        found = ", ".join(f"{key} {list(shape)}" for key, shape in archive.shapes.items()) or "nothing"
        raise InputError(f"has no frames such as [T, H, W, 3] or [T, 3, H, W]. It holds {found:.200}.")
    camera = choose_camera(archive.cameras(), camera)
    N = archive.length(camera)

    def load(key: str | None) -> np.ndarray | None:
        if key is None:
            return None
        if first_rows is None:
            return archive.load(key)
        for piece in pieces:
            if piece.archive.length(key) != piece.archive.length(camera):
                lengths = f"{piece.archive.length(key)} rows of {key}, but {piece.archive.length(camera)} of {camera}"
                raise InputError(f"has {lengths}. Episodes that lie end to end need as many of each.")
        return np.concatenate([piece.archive.load(key, piece.rows) for piece in pieces])

    def with_next(key: str, next_key: str | None) -> np.ndarray:
        """Where every row is a step, the last frame and the last state are only in the last row of `next_key`."""
        rows = load(key)
        assert rows is not None
        if next_key is None:
            return rows
        stop = N if first_rows is None else first_rows.stop
        return np.concatenate([rows, archive.load(next_key, range(stop - 1, stop))])

    next_camera = _next_key(archive, camera) if form == FLAT and N > 0 else None
    actions = load(find_key(archive.shapes, ACTION_KEYS))
    rewards = load(find_key(archive.shapes, REWARD_KEYS))
    frames = with_next(camera, next_camera)

    # An episode is of use without the rest, so an array that only has the right name is left out with a note.
    notes = []
    terminated = None
    terminal_key = archive.first_key(*form.terminal_keys)
    if terminal_key is not None:
        if is_flags(archive, terminal_key) and archive.length(terminal_key) in (N, N - 1):
            terminated = load(terminal_key)
        else:
            notes.append(f"{terminal_key} is left out, as it is not one flag per step")
    formerly = {"terminated": terminated}
    if form == FLAT and terminal_key == archive.first_key("terminals"):
        # In OGBench that only ends a trajectory. With a task there are rewards, and `masks` is 0 once it is done.
        masks_key = archive.first_key("masks")
        if masks_key is not None and is_flags(archive, masks_key) and archive.length(masks_key) == N:
            terminated = np.asarray(load(masks_key)) == 0
        elif rewards is None and not archive.first_key("timeouts"):
            terminated = None

    states = None
    state_key = archive.first_key(*STATE_KEYS)
    if state_key is not None and state_key not in archive.cameras():
        next_state = _next_key(archive, state_key) if next_camera else None
        is_table = archive.dtypes[state_key].kind in "buif" and len(archive.shapes[state_key]) in (1, 2)
        fits = archive.length(state_key) == N and 0 not in archive.shapes[state_key]
        if is_table and fits and bool(next_state) == bool(next_camera):
            states = with_next(state_key, next_state)
        else:
            notes.append(f"{state_key} is left out, as it is not one row of numbers per frame")

    instruction = None
    instruction_key = archive.first_key(*INSTRUCTION_KEYS)
    if instruction_key is not None:
        instruction = archive.text(instruction_key, row=0 if first_rows is None else first_rows.start)
        if instruction is None:
            notes.append(f"{instruction_key} is left out, as it is not an array of strings; pickles are never read")

    stored = Stored(
        [frames],
        actions,
        rewards,
        camera,
        form.alignment,
        terminated=terminated,
        states=states,
        instruction=instruction,
        reward_alignment=form.reward_alignment,
        terminated_alignment=form.terminated_alignment,
        state_names=state_key or "",
        one_hot=form.one_hot,
        notes=tuple(notes),
        keeps_last_row=form.keeps_last_row,
        formerly=formerly,
    )
    return _with_spaces(stored, archive)


def is_flags(archive: Archive, key: str) -> bool:
    """Return whether an array is numbers of the shape [N] or [N, 1]."""
    shape = archive.shapes[key]
    return archive.dtypes[key].kind in "buif" and len(shape) > 0 and shape[1:] in ((), (1,))


def _next_key(archive: Archive, key: str) -> str | None:
    """Return the key of the array that has what `key` became after each step, if there is one."""
    next_key = archive.first_key(f"next_{key.lower()}")
    if next_key is None:
        next_key = archive.first_key("next_observations")
        # It follows `key` only if that is the file's one other array of its shape.
        alike = [other for other, shape in archive.shapes.items() if shape == archive.shapes[key]]
        if next_key not in alike or len(alike) != 2 or archive.first_key("observations") not in (None, key):
            return None
    if archive.shapes[next_key] != archive.shapes[key]:
        raise InputError(f"{key} and {next_key} differ in shape: {archive.shapes[key]}, {archive.shapes[next_key]}")
    return None if next_key == key else next_key
