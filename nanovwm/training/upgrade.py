"""Bring a checkpoint of an earlier release up to date as it is read, so that no other file has to know about those.

Two things need no work here. A config key that is new counts as unchanged when a run resumes, unless it is listed
below. A field of `Progress` that is new takes its default.
"""

from dataclasses import replace
from typing import Any

from .recipe import Override

# Keys that a later release turned on, in a recipe or by default. Each has the value that does what runs did before.
_DATA_KEYS = {"data.group_copies": False, "data.lerobot_split": False, "data.sliding": False, "data.on_demand": False}
_DATA_KEYS |= {"data.old_rules": True}  # see data/old_rules.py
ADDED_KEYS: dict[str, dict[str, Any]] = {  # by task
    "tokenizer": _DATA_KEYS,
    "dynamics": _DATA_KEYS | {"model.own_samples": 0, "model.random_codes": 0, "loss.termination": 0},
    "goal": _DATA_KEYS,
    "grpo": _DATA_KEYS | {"loss.termination": 0},
    "instruct": {"data.keep_symbols": False},
}


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """Return a checkpoint's state.json with every key that this release writes."""
    state["history"] = state.get("history") or {}
    if state["format_version"] == 1:
        state["checksums"] = {}

    recipe = state["recipe"]
    recipe.setdefault("train", {}).setdefault("max_warmup_share", 0.0)
    if recipe.get("task") in ("tokenizer", "dynamics", "goal", "grpo"):
        state["history"].setdefault("ancestors", {})  # it knew of none, so it keeps the split that it made by itself
    if recipe.get("task") == "grpo" and "units" not in state["history"]:
        state["history"]["defaults_are_the_bases"] = True  # a [data] key at its default meant the pretrained model's
    for key, off in ADDED_KEYS.get(recipe.get("task"), {}).items():
        section, name = key.split(".")
        recipe.setdefault(section, {}).setdefault(name, off)
    return state


def upgraded_world(recipe: dict[str, Any]) -> dict[str, Any]:
    """Return the config.json of a run of the task `world`, which resumes by that and has no checkpoints of its own."""
    return recipe | {"data": {"old_rules": True} | recipe["data"]}


def as_it_began(saved_recipe: dict[str, Any], task_name: str) -> list[Override]:
    """Return overrides that keep off those of ADDED_KEYS that a run began without, even if its recipe now has them."""
    if saved_recipe.get("task") != task_name:  # it will be refused as another run
        return []
    overrides: list[Override] = []
    for key, off in ADDED_KEYS[task_name].items():
        section, name = key.split(".")
        if saved_recipe[section][name] == off:
            overrides.append((key, off))
    return overrides


def with_its_warmup(config: Any, saved_recipe: dict[str, Any]) -> Any:
    """Return a task's `config` with no limit on the warm-up, if its run began with none. This is for stages too."""
    if saved_recipe["train"]["max_warmup_share"]:
        return config
    return replace(config, train=replace(config.train, max_warmup_share=0.0))
