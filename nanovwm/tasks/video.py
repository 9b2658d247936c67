"""What the two video tasks share: reading their clips, and recording how in the model."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..data.clips import PUSHING, Clips, DataConfig, train_and_validation
from ..errors import InputError
from ..formats.ivideogpt import DatasetInfo
from ..formats.schema import build


def load_clips(data: DataConfig, resolution: int, context: int) -> tuple[Clips, Clips | None]:
    if data.clip_frames <= context:
        raise InputError(
            f"data.clip_frames is {data.clip_frames}, which leaves no frame after the {context} of context"
        )
    train, held = train_and_validation(data, resolution)
    summary = f"{data.path}: {len(train)} clips of {data.clip_frames} frames from {len(train.sources)} episodes"
    print(f"{summary}, {f'and {len(held.sources)} more episodes' if held else 'none'} held out", file=sys.stderr)
    if short := train.too_short + (held.too_short if held else []):
        print(f"{len(short)} episodes are too short for a clip and go unused, such as {short[0]}", file=sys.stderr)
    return train, held


def describe(data: DataConfig, train: Clips, held: Clips | None) -> dict[str, DatasetInfo]:
    fingerprints = tuple(source.fingerprint for source in held.sources if source.fingerprint) if held else ()
    name = PUSHING if data.path == PUSHING else f"{Path(data.path).resolve().name}"
    return {name: DatasetInfo(data.stride, data.camera, *train.action_statistics(), fingerprints)}


def check_architecture(table: dict[str, Any], pretrained: Any, name: str) -> None:
    """A pretrained model brings its own sizes. Refuse a `table` that asks for others."""
    asked = build(type(pretrained), asdict(pretrained) | table, name)
    for key in table:
        if (found := getattr(pretrained, key)) != getattr(asked, key):
            raise InputError(f"{name}.{key} is {table[key]}, but model.pretrained has {found}. Remove the key.")
