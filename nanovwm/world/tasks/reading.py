"""A run that builds on a model reads its episodes as that model's were read, except where the recipe says otherwise.

Another stride would change the size of an action, and frames that are flipped or cropped otherwise would be new to the
tokenizer. The keys are filled in before the run begins, so its config.json has them.
"""

from collections.abc import Collection
from dataclasses import asdict
from typing import Any, TypeVar

from ...data.pushing import PUSHING
from ...messages import note
from ...training.recipe import Override
from .. import files
from ..data.config import DataConfig

T = TypeVar("T")
KEYS = (
    "stride",
    "upside_down",
    "center_crop",
    "alignment",
)  # no camera: of several, one must be named anyway


def inherited_keys(
    data: DataConfig, model: dict[str, Any], given: Collection[str], saved: dict[str, Any] | None
) -> list[Override]:
    """Return overrides for the keys of `data` that aren't `given`. `model` is the recipe's [model] table.

    A resumed run takes them from `saved`, the [data] table that it began with, whatever its base says now.
    """
    if not (model.get("pretrained") or model.get("tokenizer")):
        return []
    if saved is None:
        shared, by_name = _of_base(data, model)
    else:
        shared = saved
        by_name = {entry["name"]: entry for entry in saved.get("mixture", ())}

    open_keys = [key for key in (*KEYS, "goal") if key not in given]
    taken = {key: shared[key] for key in open_keys if key in shared}
    changes = _changes(taken, "data.")
    if data.mixture:
        taken["mixture"] = [asdict(entry) for entry in data.mixture]
        for entry in taken["mixture"]:
            known = by_name.get(entry["name"], {})
            own = {key: known[key] for key in open_keys if key in known and entry[key] is None}
            entry.update(own)
            changes += _changes(own, f"{entry['name']}'s ")
    if changes and saved is None:
        note(f"as in the model that this run builds on: {', '.join(changes)}")
    return [(f"data.{key}", value) for key, value in taken.items()]


def _changes(keys: dict[str, Any], prefix: str) -> list[str]:
    return [f"{prefix}{key}={str(value).lower()}" for key, value in keys.items() if value != getattr(DataConfig, key)]


def _of_base(data: DataConfig, model: dict[str, Any]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return the base's keys for [data], and those for each entry of a mixture by its name."""
    sources = [model[key] for key in ("pretrained", "tokenizer") if model.get(key)]
    models = [files.load_metadata(files.find(str(source))) for source in sources]
    parts = data.parts()
    by_name = {}
    for name, (_, part) in parts.items():
        found = [counterpart(metadata.datasets, model.get("dataset") or name, len(parts)) for metadata in models]
        records = [record for record in found if record is not None]
        if records:
            # The frames must suit the tokenizer, and the stride must suit any action layer.
            keys = ("stride",) if part.path == PUSHING else KEYS  # its frames are drawn, and not read
            by_name[name] = {key: getattr(records[-1], key) for key in keys}
            if records[0].action_size:
                by_name[name]["stride"] = records[0].stride

    shared = {} if data.mixture else next(iter(by_name.values()), {})
    if models[0].goal_conditioned and not data.sliding:
        shared["goal"] = True
    return shared, by_name


def counterpart(known: dict[str, T], name: str, datasets: int) -> T | None:
    """Return which of a base's data sets `name`, one of so many, continues: its namesake, or each side's only one."""
    if datasets == len(known) == 1:
        (name,) = known
    return known.get(name)
