"""A run's folder: that it is ours to write, which checkpoint it resumes, and putting the result in place."""

import errno
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..formats.weights import read_json, write_json
from ..messages import InputError, note
from . import checkpoints

LATEST = "latest"
# On resuming, these keys of [train] can't change, and nor can any key outside it but those in MOVABLE.
FIXED = ("train.seed", "train.batch_size", "train.optimizer")
MOVABLE = re.compile(
    r"data\.(.*path|.*\.images|.*\.train_config|root|cache|cache_tokens|val_examples)"
    r"|model\.(pretrained|tokenizer|merge)|.*_weights"
)


def flattened(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):  # such as data.mixture
            value = dict(enumerate(value))
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def changes(saved: dict[str, Any], recipe: dict[str, Any], source: Path) -> list[str]:
    """How `recipe` differs from the one that a run had. Refuses a change that would make it another run."""
    then, now = flattened(saved), flattened(recipe)
    # A key that a later release added counts as unchanged; one that a user added to a table of sizes doesn't.
    keys = [key for key in then | now if key in then or key.count(".") > 1]
    found = {key: f"{key} was {then.get(key)} and is {now.get(key)}" for key in keys if then.get(key) != now.get(key)}
    for key, change in found.items():
        if key in FIXED or not (key.startswith("train.") or MOVABLE.fullmatch(key)):
            raise InputError(f"{source} is of another run: {change}. Use its config.json, or a new train.out.")
    return list(found.values())


def find_start(out: Path, resume: str | None, recipe: dict[str, Any]) -> Path | None:
    """The checkpoint to start from, if any. Refuses whatever would write over another run's work."""
    used = out.is_file() or any(not path.name.startswith(".") for path in out.glob("*"))
    own = checkpoints.listed(out)
    if resume is None:
        if used:
            raise InputError(
                f"{out} already exists, and a run never overwrites. Add --resume, or set train.out=FOLDER."
            )
        return None
    if resume != LATEST:
        named = Path(resume).expanduser()
        start = (checkpoints.listed(named) or [named])[-1]  # a run's folder means its latest
        checkpoints.read_state(start)
        if used and not (own and own[-1].samefile(start)):
            raise InputError(f"{out} holds other or later work than {start}. Branch from it with a new train.out.")
    elif own:
        start = own[-1]
    else:
        if used:  # then it must be this run, stopped before its first checkpoint
            if (out / "model").exists() or not (out / "config.json").is_file():
                raise InputError(f"{out} has no checkpoint to resume. Set train.out=FOLDER for a new run.")
            changes({k: v for k, v in read_json(out / "config.json").items() if k != "origin"}, recipe, out)
        return None
    changes(checkpoints.read_state(start)["recipe"], recipe, start)
    return start


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """Keep other processes out of `out`. The system drops the lock when its owner dies, however that happens."""
    out.mkdir(parents=True, exist_ok=True)
    with (out / ".lock").open("w") as file:
        if sys.platform != "win32":
            import fcntl

            try:
                fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise InputError(f"another process is training in {out}. Stop it, or set train.out.") from error
                note(f"{out} can't be locked on this file system, so take care to start this run only once")
        yield


def commit() -> str | None:
    """The commit of this code, if it runs from a checkout."""
    root = Path(__file__).parents[2]
    if not (root / ".git").exists() or not shutil.which("git"):
        return None
    described = subprocess.run(["git", "describe", "--always", "--dirty"], cwd=root, capture_output=True, text=True)
    return described.stdout.strip() or None


def record(out: Path, recipe: dict[str, Any], step: int) -> None:
    """Write config.json, which is a recipe too. Its `origin` lists each time that the run was started."""
    earlier = read_json(path).get("origin", []) if (path := out / "config.json").exists() else []
    start = {"step": step, "command": shlex.join(sys.argv), "commit": commit()}
    write_json(path, recipe | {"origin": [*earlier, start]})


def publish(out: Path, export: Callable[[Path], None]) -> None:
    """Have `export` write model/ and the like out of sight, then move them in, so that those always load."""
    staging, old = out / ".partial", out / ".removed"
    shutil.rmtree(staging, ignore_errors=True)
    try:
        export(staging)
        for folder in sorted(staging.iterdir()):
            shutil.rmtree(old, ignore_errors=True)
            if (out / folder.name).exists():  # from before the run was made longer
                (out / folder.name).rename(old)
            folder.rename(out / folder.name)
            note(f"wrote {out / folder.name}")
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    shutil.rmtree(old, ignore_errors=True)
