"""What the tasks share when they start from a pretrained model."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from ..formats.schema import build
from ..messages import InputError
from ..models.lora import LoRAConfig, add_lora


def check_architecture(table: dict[str, Any], pretrained: Any, name: str) -> None:
    """A pretrained model brings its own sizes. Refuse a `table` that asks for others."""
    asked = build(type(pretrained), asdict(pretrained) | table, name)
    for key in table:
        if (found := getattr(pretrained, key)) != getattr(asked, key):
            raise InputError(f"{name}.{key} is {table[key]}, but model.pretrained has {found}. Remove the key.")


def adapt(
    model: nn.Module,
    config: LoRAConfig,
    targets: tuple[str, ...],
    pretrained: str | None,
    is_adapter: bool,
    name: str = "lora",
) -> LoRAConfig:
    """Add LoRA to `model` if `config` has a rank. Returns `config`, with the default `targets` if it had none."""
    if not config.rank:
        return config
    if not pretrained:
        raise InputError(f"{name}.rank is set, but there is no model.pretrained to adapt")
    if is_adapter:
        raise InputError(f"{pretrained} is an adapter, so it can't be another's base. Use its run's merged model/.")
    try:
        add_lora(model, config := replace(config, targets=config.targets or targets))
    except ValueError as error:
        raise InputError(f"{name}.{error}") from error
    return config


def base_name(pretrained: str, folder: Path) -> str:
    """How an adapter names its base: a Hub id as it is, and a folder so that it is found from anywhere."""
    return str(folder.resolve()) if Path(pretrained).expanduser().exists() else pretrained
