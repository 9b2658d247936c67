"""Fine-tuning, as every task does it: check a pretrained model's sizes against the config, and add LoRA."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from ..formats.schema import build
from ..messages import InputError
from ..models.lora import LoRAConfig, add_lora


def check_architecture(table: dict[str, Any], pretrained: Any, name: str) -> None:
    """Raise if `table`, the config section called `name`, asks for other sizes than the pretrained model has.

    `pretrained` is that model's config dataclass.
    """
    # Building a config gives each value its field's type, so that an override typed as text can be compared.
    requested = build(type(pretrained), asdict(pretrained) | table, name)
    for key in table:
        found = getattr(pretrained, key)
        if found != getattr(requested, key):
            raise InputError(f"{name}.{key} is {table[key]}, but model.pretrained has {found}. Remove the key.")


def adapt(
    model: nn.Module,
    config: LoRAConfig,
    targets: tuple[str, ...],
    pretrained: str | None,
    is_adapter: bool,
    name: str = "lora",
) -> LoRAConfig:
    """Add LoRA to `model` in place, unless the rank is 0, and return the config that was used.

    `targets` are the layers to adapt if `config` names none. `pretrained` is where the model came from, and
    `is_adapter` says whether that is itself an adapter. `name` is the config's section, for error messages.
    """
    if not config.rank:
        return config
    if not pretrained:
        raise InputError(f"{name}.rank is set, but there is no model.pretrained to adapt")
    if is_adapter:
        raise InputError(f"{pretrained} is an adapter, so it can't be another's base. Use its run's merged model/.")
    try:
        if not config.targets:
            config = replace(config, targets=targets)
        add_lora(model, config)
    except ValueError as error:
        raise InputError(f"{name}.{error}") from error
    return config


def base_name(pretrained: str, folder: Path) -> str:
    """Return the name that an adapter records for its base model, which the user called `pretrained`.

    A Hub id stays as it is. A local model becomes the absolute path of `folder`, so that it is found from anywhere.
    """
    is_local = Path(pretrained).expanduser().exists()
    if is_local:
        return str(folder.resolve())
    return pretrained
