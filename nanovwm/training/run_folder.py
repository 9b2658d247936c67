"""Manage a run's folder: lock it, choose the checkpoint to resume, and record the config.

One rule shapes all of it: a run never overwrites another run's work. Only rank 0 writes here.
"""

import errno
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .. import ranks
from ..formats.runs import newest_checkpoint
from ..formats.weights import read_json, write_json
from ..messages import InputError, note
from . import checkpoints

LATEST = "latest"  # as the checkpoint to resume, this means the run's newest
SHARING_SECONDS = 60  # NFS may take this long to show one machine what another has written

# When a run is resumed, any key of [train] may change except these.
FIXED = ("train.seed", "train.batch_size", "train.optimizer")
# Outside [train], only these may change. Most of them say where files are, and hashes check what those files hold.
MOVABLE = re.compile(
    r"data\.(.*path|.*\.images|.*\.train_config|root|cache|cache_tokens|val_examples|group_copies|lerobot_split)"
    r"|data\.(add_episodes|on_demand|.*max_episodes)"
    r"|model\.(pretrained|tokenizer|policy|merge|check_tokenizer)|loss\.demonstrations"
    r"|.*_weights"
    r"|validation\..*"
)
_lock_holders: dict[Path, int] = {}  # the thread in each locked folder; the system's lock tells only processes apart


def find_start(out: Path, resume: str | None, recipe: dict[str, Any]) -> Path | None:
    """Return the checkpoint that a run in `out` starts from, or None to start at step 0.

    `resume` is None, LATEST, or the path of a checkpoint or of a run folder. Raises if starting would overwrite other
    work, or if the checkpoint's recipe differs in a way that would make this a different run.
    """
    start = checkpoint_meant(out, resume)
    if is_used(out):
        newest = newest_checkpoint(out)
        if not resume:
            raise already_exists(out)
        if start is None:
            check_unsaved_run(out, recipe)
        elif newest is None or not newest.samefile(start):
            raise InputError(f"{out} holds other or later work than {start}. Branch from it with a new train.out.")
    if start is not None:
        changes(checkpoints.read_state(start)["recipe"], recipe, start)  # raises if it is a different run's
    return start


def checkpoint_meant(out: Path, resume: str | None) -> Path | None:
    """Return the checkpoint that `--resume` means for a run in `out`, if any. A run folder means its newest one."""
    if not resume:
        return None
    if resume == LATEST:
        return newest_checkpoint(out)
    named = Path(resume).expanduser()
    checkpoint = newest_checkpoint(named) or named
    checkpoints.read_state(checkpoint)  # raises if it is not a checkpoint
    return checkpoint


def already_exists(out: Path) -> InputError:
    return InputError(f"{out} already exists, and a run never overwrites. Add --resume, or set train.out=FOLDER.")


def is_used(out: Path) -> bool:
    """Return whether `out` is a file, or a folder that holds anything but hidden files such as the lock."""
    return out.is_file() or any(not path.name.startswith(".") for path in out.glob("*"))


def check_unsaved_run(out: Path, recipe: dict[str, Any]) -> None:
    """Raise unless `out` holds this same run, stopped before its first checkpoint. That is safe to start again."""
    if (out / "model").exists() or not (out / "config.json").is_file():
        raise InputError(f"{out} has no checkpoint to resume. Set train.out=FOLDER for a new run.")
    saved_recipe = read_json(out / "config.json")
    saved_recipe.pop("origin", None)
    changes(saved_recipe, recipe, out)


def changes(saved: dict[str, Any], recipe: dict[str, Any], source: Path) -> list[str]:
    """Return a sentence for each key in which `recipe` differs from `saved`, the recipe that was found in `source`.

    Raises if a change would make it a different run.
    """
    old = flattened(saved)
    new = flattened(recipe)
    found = []
    for key in old | new:
        # A new `section.key` was added by a later release, so it counts as unchanged. A new key that is nested deeper,
        # such as model.llama.hidden_size, was added by the user.
        if key not in old and key.count(".") <= 1:
            continue
        if old.get(key) == new.get(key):
            continue
        change = f"{key} was {old.get(key)} and is {new.get(key)}"
        if not may_change(key):
            raise InputError(f"{source} is of another run: {change}. Use its config.json, or a new train.out.")
        found.append(change)
    return found


def may_change(key: str) -> bool:
    """Return whether a resumed run may give this dotted key a new value."""
    key = re.sub(r"^(tokenizer|goal|policy)\.", "", key)  # the task `world` has these stages' tables too
    if key.startswith("train."):
        return key not in FIXED
    return MOVABLE.fullmatch(key) is not None


def flattened(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the values of nested dicts by their dotted keys, such as "train.lr" and "data.mixture.0.path"."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        is_list_of_tables = isinstance(value, list) and len(value) > 0 and isinstance(value[0], dict)
        if is_list_of_tables:
            value = dict(enumerate(value))
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Create `out` and keep other runs out of it. The system drops the lock when its owner dies, even by a kill.

    This is lockf, since the loader's forked workers would inherit an flock, and hold it after the run was killed.
    """
    out.mkdir(parents=True, exist_ok=True)
    with _locked_against_threads(out.resolve()), (out / ".lock").open("w") as file:
        if sys.platform != "win32":  # it has no `fcntl` module
            import fcntl

            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise InputError(f"another process is training in {out}. Stop it, or set train.out.") from error
                note(f"{out} can't be locked on this file system, so take care to start this run only once")
        yield


@contextmanager
def _locked_against_threads(folder: Path) -> Iterator[None]:
    thread = threading.get_ident()
    if _lock_holders.setdefault(folder, thread) != thread:
        raise InputError(f"another thread is training in {folder}. Wait for it, or set train.out.")
    try:
        yield
    finally:
        _lock_holders.pop(folder, None)


def check_shared(out: Path) -> None:
    """Raise unless every rank sees the same `out`, as each writes a part of a checkpoint. Every rank must call it."""
    if ranks.world_size() == 1:
        return
    with ranks.entered_on_rank0(_probe_in(out)) as name:
        deadline = time.monotonic() + SHARING_SECONDS
        while not (out / name).exists() and time.monotonic() < deadline:
            time.sleep(0.5)
        seen = ranks.all_gather((out / name).exists())
        if not all(seen):
            raise InputError(f"rank {seen.index(False)} doesn't see rank 0's {out}. Set train.out to a shared folder.")


@contextmanager
def _probe_in(out: Path) -> Iterator[str]:
    """Yield the name of a new hidden file in `out`."""
    probe = out / f".probe-{uuid.uuid4().hex}"
    out.mkdir(parents=True, exist_ok=True)
    probe.touch()
    try:
        yield probe.name
    finally:
        probe.unlink()


def commit() -> str | None:
    """Return the git commit of this code, or None if it doesn't run from a checkout."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=root, capture_output=True, text=True)
    return described.stdout.strip() or None


def record(out: Path, recipe: dict[str, Any], step: int) -> None:
    """Write config.json, which works as a recipe. Its "origin" has the step, command and commit of every start."""
    path = out / "config.json"
    earlier_starts = []
    if path.exists():
        earlier_starts = read_json(path).get("origin", [])
    this_start = {"step": step, "command": shlex.join(sys.argv), "commit": commit()}
    write_json(path, recipe | {"origin": [*earlier_starts, this_start]})
