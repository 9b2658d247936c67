"""Upload a model to the Hugging Face Hub, with a model card. This is `push_to_hub` for every family.

The model is saved to a temporary folder, cleared of this machine's paths, and uploaded in one commit. Nothing in the
repository is deleted. The card states only what can be read off the model, so it has no scores and no licence.
"""

import itertools
import tempfile
from collections.abc import Callable
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from ..messages import InputError, brief, import_extra, note
from .hub import HUB_ID
from .weights import read_json, write_json

P = TypeVar("P")
CARD = "README.md"
PACKING_ERROR = 1e-7  # the fast path may flush a weight this small to zero
# transformers records where it loaded a model or a tokenizer from, under keys with these endings.
PATH_KEYS = ("_path", "_file", "_dir", "tokenizer_name")
# Files that loading reads if they are there. One that an earlier model left behind would hide or change the new one.
MODEL_FILES = (
    "*.safetensors",
    "*pytorch_model*.bin",
    "adapter_*",
    "model/*",
    "model_index.json",
    "nanovwm.json",
    "tokenizer.json",
    "tokenizer.model",
    "added_tokens.json",
    "chat_template.*",
    "*processor_config.json",
)


class Card(NamedTuple):
    """What a family says about its model. None of it may be a user's text, which could hold a path or markup."""

    summary: str  # one sentence
    model_class: str
    tag: str  # the task, for the Hub's search
    facts: dict[str, object]
    example: str  # lines of Python that use `model`
    options: str = ""  # any further arguments of `from_pretrained`, each after a comma


def count_parameters(module: nn.Module) -> str:
    return f"{sum(parameter.numel() for parameter in module.parameters()):,}"


def card_text(card: Card, repo_id: str) -> str:
    rows = "\n".join(f"| {name} | {value} |" for name, value in card.facts.items())
    return f"""---
library_name: nanovwm
tags:
- {card.tag}
---

# {repo_id}

{card.summary}

| Property | Value |
|---|---|
{rows}

```python
from nanovwm import {card.model_class}

model = {card.model_class}.from_pretrained("{repo_id}"{card.options})
{card.example}
```

nanovwm wrote this card from the model's configuration. It doesn't say what the model was trained on, how well it does,
or under which licence it may be used.
"""


def without_paths(config: dict[str, Any]) -> dict[str, Any]:
    """Return a config without the keys, at any depth, that say where it came from.

    That includes a Hub id, which can't be told from a relative path. An upload is whole, so nothing needs them.
    """
    kept = {}
    for key, value in config.items():
        if isinstance(value, dict):
            value = without_paths(value)
        names_a_path = key.endswith(PATH_KEYS) and isinstance(value, str)
        if not names_a_path:
            kept[key] = value
    return kept


def with_short_names(datasets: dict[str, Any]) -> dict[str, Any]:
    """Return a world model's data sets, with each that a mixture named by its path renamed to the last part."""
    renamed = {}
    for name, record in datasets.items():
        path = PureWindowsPath(name)  # it takes either kind of slash
        if path.name != name or name.startswith("~"):
            short_name = path.name or "data"
            while short_name in datasets or short_name in renamed:
                short_name += "_"
            note(f"the data set {name} is uploaded under the name {short_name}")
            name = short_name
        renamed[name] = record
    return renamed


def remove_local_paths(folder: Path) -> None:
    for file in folder.rglob("*config.json"):
        write_json(file, without_paths(read_json(file)))
    file = folder / "nanovwm.json"
    if file.exists():
        metadata = read_json(file)
        if "datasets" in metadata:
            write_json(file, metadata | {"datasets": with_short_names(metadata["datasets"])})


def refuse_leftovers(repo_id: str, present: list[str], uploaded: dict[str, Path]) -> None:
    """Refuse a repository in which some of another model's files would remain."""
    for name in sorted(set(present) - uploaded.keys()):
        if any(fnmatch(name, pattern) for pattern in MODEL_FILES):
            cause = f"{repo_id} has {name}, which is not this model's and could be loaded with it"
            raise InputError(f"{cause}. Delete it there, or push to a new repository.")


def push(repo_id: str, save: Callable[[Path], None], card: Card, private: bool, token: str | None) -> str:
    """Upload what `save` writes to a folder, and return the commit's URL. No repository's visibility changes."""
    if not isinstance(repo_id, str) or not HUB_ID.fullmatch(repo_id) or "@" in repo_id:
        raise InputError(f"repo_id must be a Hub id, as in owner/name, not {repo_id!r:.60}")
    if not isinstance(private, bool):
        raise InputError(f"private must be True or False, not {private!r:.60}")
    hub = import_extra("huggingface_hub", "huggingface_hub", "push_to_hub")
    api = hub.HfApi(token=token)

    with tempfile.TemporaryDirectory(prefix="nanovwm-") as temporary:
        folder = Path(temporary)
        save(folder)
        remove_local_paths(folder)
        (folder / CARD).write_text(card_text(card, repo_id), "utf-8")
        files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
        try:
            api.create_repo(repo_id, private=private, exist_ok=True)
            if private and not api.repo_info(repo_id).private:
                fix = "Make it private there, push to a new repository, or give private=False to publish."
                raise InputError(f"{repo_id} exists and is public, so nothing was uploaded. {fix}")
            present = api.list_repo_files(repo_id)
            refuse_leftovers(repo_id, present, files)
            if CARD in present:  # its owner may have added to it
                note(f"{repo_id} keeps its {CARD}. Check that it describes this model, or delete it and push again.")
                del files[CARD]
            additions = [hub.CommitOperationAdd(name, file) for name, file in files.items()]
            commit = api.create_commit(repo_id, additions, commit_message="Upload the model with nanovwm")
        except InputError:
            raise
        except Exception as error:  # the client's errors share no base class, and differ between its releases
            fix = "It needs a connection, and a token that may write there: run `hf auth login`, or give token=."
            raise InputError(f"the upload to {repo_id} failed: {brief(error)}\n{fix}") from error
    return str(commit.commit_url)


def unrounded(
    parts: P, reload: Callable[[], P] | None, weights_of: Callable[[P], list[Tensor]], dtype: torch.dtype
) -> P:
    """Return a model's `parts` as `reload` reads them from its files, if loading has rounded them to `dtype`.

    An image or a text model is too large to keep a second copy of. Its files may have changed, so they are compared.
    """
    if reload is None:
        return parts
    with suppress(InputError):
        stored = reload()
        pairs = list(itertools.zip_longest(weights_of(stored), weights_of(parts)))
        if all(_rounds_to(original, weight, dtype) for original, weight in pairs):
            return stored
    note(f"the model's files have changed or gone, so its weights are uploaded as they are in memory, in {dtype}")
    return parts


def _rounds_to(original: Tensor | None, weight: Tensor | None, dtype: torch.dtype) -> bool:
    if original is None or weight is None or original.shape != weight.shape:
        return False
    return original.to(dtype).float().allclose(weight.to("cpu", dtype).float(), rtol=0, atol=PACKING_ERROR)
