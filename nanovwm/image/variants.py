"""Find the files of a weight variant, such as fp16: a second copy of a part's weights, which diffusers names thus.

diffusion_pytorch_model.fp16.safetensors                   whole
diffusion_pytorch_model.fp16-00001-of-00002.safetensors    a shard
diffusion_pytorch_model.safetensors.index.fp16.json        the shards' index

As in diffusers, a part that lacks the variant takes its plain weights, and it is an error if every part does.
"""

import re
from pathlib import Path
from typing import Any

from ..messages import InputError


def checked_variant(variant: Any) -> str:
    if not isinstance(variant, str) or not re.fullmatch(r"[\w-]{1,64}", variant):
        raise InputError(f"variant must be a name such as fp16, not {variant!r:.60}")
    return variant


def download_patterns(stem: str, variant: str | None) -> list[str]:
    """Return the patterns of the safetensors of a variant, whole or in shards. None means the plain weights."""
    name = f"{stem}.{variant}" if variant else stem
    return [f"{name}.safetensors", f"{name}-*.safetensors"]


def is_downloaded(folder: Path, stem: str, variant: str | None) -> bool:
    return any(any(folder.glob(pattern)) for pattern in download_patterns(stem, variant))


def find_file(folder: Path, stem: str, variant: str | None) -> Path | None:
    """Return the weights file or shard index of `variant` in a part's `folder`, or None if it has none."""
    if variant is None:
        return None
    names = [
        f"{stem}.{variant}.safetensors",
        f"{stem}.safetensors.index.{variant}.json",
        f"{stem}.{variant}.bin",
        f"pytorch_model.{variant}.bin",  # transformers' name for a pickled text encoder
    ]
    for name in names:
        if (folder / name).exists():
            return folder / name
    return None


def check_exists(folder: Path, stems: dict[str, str], variant: str) -> None:
    """Refuse a variant that none of the model's parts has. `stems` has the name of each part's weights."""
    if not any(find_file(folder / part, stem, variant) for part, stem in stems.items()):
        example = f"transformer/{stems['transformer']}.{variant}.safetensors"
        raise InputError(f"{folder} has no weights of the variant {variant}, such as {example}")
