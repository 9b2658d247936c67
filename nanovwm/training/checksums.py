"""Checksum a checkpoint's files, so that damage is refused and never resumed as another model.

The checksum is CRC-32. It is there to catch accidents, not forgery, and is several times as fast as SHA-256.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from .. import ranks
from ..messages import InputError

CHUNK_BYTES = 1 << 20


@contextmanager
def without_torchs_own() -> Iterator[None]:
    """Stop `torch.save` from computing a CRC of each tensor, which `torch.load` never checks. That pays for ours."""
    was_on = torch.serialization.get_crc32_options()
    torch.serialization.set_crc32_options(False)
    try:
        yield
    finally:
        torch.serialization.set_crc32_options(was_on)


def of_file(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        for chunk in iter(lambda: file.read(CHUNK_BYTES), b""):
            checksum = zlib.crc32(chunk, checksum)
    return f"{checksum:08x}"


def of_json(value: Any) -> str:
    checksum = zlib.crc32(json.dumps(value, sort_keys=True).encode())
    return f"{checksum:08x}"


def of_tensor_files(checkpoint: Path) -> dict[str, str]:
    """Return the checksums of a checkpoint's shards and of its index, by file name. All ranks must call this."""

    def list_names() -> list[str]:
        shards = sorted(path.name for path in checkpoint.glob("*.distcp"))
        return [*shards, ".metadata"]

    names = ranks.on_rank0(list_names)
    own_checksums = {}
    own_error = None
    try:
        for name in names[ranks.rank() :: ranks.world_size()]:  # the ranks share the reading
            own_checksums[name] = of_file(checkpoint / name)
    except OSError as error:  # every rank must raise it, or the others would wait
        own_error = str(error)

    checksums: dict[str, str] = {}
    for rank_checksums, rank_error in ranks.all_gather((own_checksums, own_error)):
        if rank_error is not None:
            raise InputError(rank_error)
        checksums |= rank_checksums
    return checksums


def verify(checkpoint: Path, recorded: dict[str, str]) -> None:
    """Raise unless the checkpoint's files have the `recorded` checksums. All ranks must call this."""
    found = of_tensor_files(checkpoint)
    for name, checksum in recorded.items():
        if name not in found:
            raise InputError(f"{name} is missing")
        if found[name] != checksum:
            raise InputError(f"{name} is damaged, as its checksum is not the one that was saved")
