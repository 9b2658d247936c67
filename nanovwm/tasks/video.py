"""What the two video tasks share: reading their clips, and starting from a pretrained model."""

import hashlib
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from ..data.clips import PUSHING, Clips, DataConfig, train_and_validation
from ..formats import adapters, ivideogpt
from ..formats.ivideogpt import DatasetInfo
from ..formats.schema import build
from ..messages import InputError, note
from ..models.lora import LoRAConfig, add_lora


def load_clips(data: DataConfig, resolution: int, context: int) -> tuple[Clips, Clips | None]:
    if data.clip_frames <= context:
        raise InputError(f"data.clip_frames is {data.clip_frames}, which leaves no frame after {context} of context")
    train, held = train_and_validation(data, resolution)
    summary = f"{data.path}: {len(train)} clips of {data.clip_frames} frames from {len(train.sources)} episodes"
    note(f"{summary}, {f'and {len(held.sources)} more episodes' if held else 'none'} held out")
    if short := train.too_short + (held.too_short if held else []):
        note(f"{len(short)} episodes are too short for a clip and go unused, such as {short[0]}")
    return train, held


def fingerprint(clips: Clips) -> str:
    """The same after the files have moved, and other if an episode was added, removed or replaced."""
    episodes = [(source.fingerprint, len(source.episode.frames)) for source in clips.sources]
    return hashlib.sha256(repr(episodes).encode()).hexdigest()


def describe(
    data: DataConfig, held: Clips | None, mean: tuple[float, ...] = (), std: tuple[float, ...] = ()
) -> dict[str, DatasetInfo]:
    fingerprints = tuple(source.fingerprint for source in held.sources if source.fingerprint) if held else ()
    name = PUSHING if data.path == PUSHING else Path(data.path).resolve().name
    return {name: DatasetInfo(data.stride, data.camera, mean, std, fingerprints)}


def check_architecture(table: dict[str, Any], pretrained: Any, name: str) -> None:
    """A pretrained model brings its own sizes. Refuse a `table` that asks for others."""
    asked = build(type(pretrained), asdict(pretrained) | table, name)
    for key in table:
        if (found := getattr(pretrained, key)) != getattr(asked, key):
            raise InputError(f"{name}.{key} is {table[key]}, but model.pretrained has {found}. Remove the key.")


def adapt(model: nn.Module, config: LoRAConfig, targets: tuple[str, ...], pretrained: str | None) -> LoRAConfig:
    """Add LoRA to `model` if `config` has a rank. Returns `config`, with the default `targets` if it had none."""
    if not config.rank:
        return config
    if not pretrained:
        raise InputError("lora.rank is set, but there is no model.pretrained to adapt")
    if (ivideogpt.find(pretrained) / adapters.CONFIG).exists():
        raise InputError(f"{pretrained} is an adapter, so it can't be another's base. Use its run's merged model/.")
    try:
        add_lora(model, config := replace(config, targets=config.targets or targets))
    except ValueError as error:
        raise InputError(f"lora.{error}") from error
    return config


def base_name(pretrained: str | None) -> str:
    """How an adapter names its base: a Hub id as it is, and a folder so that it is found from anywhere."""
    assert pretrained
    return str(ivideogpt.find(pretrained).resolve()) if Path(pretrained).expanduser().exists() else pretrained
