"""Tell a Hugging Face Hub id from a local path, and download a Hub repository."""

import difflib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..messages import InputError, brief, import_extra

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")  # owner/name, or owner/name@revision
# People name their own folders so, and a path that begins with one is no Hub id even where the folder is missing.
FOLDER_NAMES = ("runs", "models", "checkpoints", "weights", "outputs", "results", "data", "datasets", "episodes")
COMMIT = re.compile(r"[0-9a-f]{40}")
# The cause and the fix, by the class of the client's error. Its own message begins "401 Client Error" for several.
CAUSES = {
    "GatedRepoError": "it is gated. Accept its terms on its Hub page, then run `hf auth login`.",
    "RepositoryNotFoundError": "there is no such repository. Check the name, or run `hf auth login` if it is private.",
    "RevisionNotFoundError": "it has no such branch, tag or commit. Check what follows the @.",
    "DisabledRepoError": "the repository has been disabled. Use another, or a local copy.",
    "LocalEntryNotFoundError": "the Hub can't be reached. Check the connection, and that HF_HUB_OFFLINE is not set.",
}


def is_hub_id(source: str | Path) -> bool:
    """Return whether `source` names a Hub repository.

    A mistyped path such as runs/demo has the same form, and sending it would tell the Hub a private name. So it counts
    as a path if its first part is a folder here, or is nearly one of FOLDER_NAMES or a folder that holds the second.
    With an @revision, only the first of those tests applies.
    """
    if not HUB_ID.fullmatch(str(source)):
        return False
    owner, _, name = str(source).partition("/")
    if Path(owner).is_dir():
        return False
    if "@" in name:
        return True
    holders = [path.parent.name.lower() for path in Path().glob(f"*/{name}")]
    return not any(is_typo(owner.lower(), folder) for folder in (*FOLDER_NAMES, *holders))


def is_typo(word: str, meant: str) -> bool:
    """Return whether `word` is `meant` but for at most one letter: added, missing, wrong, or in the wrong place."""
    blocks = difflib.SequenceMatcher(None, word, meant).get_matching_blocks()
    return sum(block.size for block in blocks) >= max(len(word), len(meant)) - 1


def download_dataset(source: str, choose_files: Callable[[Path], list[str] | None]) -> Path:
    """Download a Hub data set's meta/ folder, then the files that it is needed for, and return their folder.

    `choose_files` is given the folder once meta/ is in it. It returns glob patterns, or None for every file.
    """
    folder = download(source, repo_type="dataset", allow_patterns=["meta/*"])
    options: dict[str, Any] = {"allow_patterns": choose_files(folder)}
    if COMMIT.fullmatch(folder.name):  # the client names the folder so. The branch might move between the two calls
        options["revision"] = folder.name
    return download(source, repo_type="dataset", **options)


def download(source: str, **options: Any) -> Path:
    """Download a Hub repository and return the folder of its files. `options` go to `snapshot_download`."""
    hub = import_extra("huggingface_hub", "huggingface_hub", f"{source} is not on this machine, and downloading it")
    name, _, revision = source.partition("@")
    if revision:
        options.setdefault("revision", revision)
    try:
        return Path(hub.snapshot_download(name, **options))
    except Exception as error:  # the client's errors share no base class, and differ between its releases
        raise InputError(f"{source} is not on this machine, and the Hub didn't give it: {cause_of(error)}") from error


def cause_of(error: Exception) -> str:
    """Return why a download failed, and the fix if it is known."""
    for error_class in type(error).__mro__:  # the most specific first: a gated repository also counts as not found
        if error_class.__name__ in CAUSES:
            return CAUSES[error_class.__name__]
    return brief(error)
