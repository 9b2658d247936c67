"""Change a pretrained model's files as they load: override keys of its config.json, and some of its weights.

These are `model.config` and `model.trained_weights`, which Otter's script calls `customized_config` and `trained_ckpt`.
Both apply before a family converts the files, so they use the published names.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from ..formats.weights import read_tensors
from ..messages import InputError, note
from .families import Files


@dataclass(frozen=True)
class Overrides:
    config: dict[str, Any]
    weights: str | None

    def apply(self, files: Files, folders: list[Path]) -> Path:
        """Change `files`, which came from any adapters and then the base in `folders`. Return what errors call them."""
        label = str(folders[-1])
        if self.config:
            files.config = merged_config(files.config, self.config)
            label += " + model.config"
        if self.weights:
            if len(folders) > 1:  # it would be merged on top of them
                raise InputError(f"{folders[0]} is an adapter, but model.trained_weights needs a whole model to change")
            files.tensors = with_trained_weights(files.tensors, Path(self.weights).expanduser())
            label += f" + {self.weights}"
        return Path(label)


def merged_config(config: dict[str, Any], changes: dict[str, Any], name: str = "model.config") -> dict[str, Any]:
    """Return `config` with the values of `changes`. A nested table is merged, and not replaced."""
    merged = dict(config)
    for key, value in changes.items():
        if key not in config:  # a config may leave out a key that has a default, so this is no error
            note(f"{name}.{key} is not in the model's config.json. It is added, and has no effect if misspelt.")
        if isinstance(value, dict) and isinstance(config.get(key), dict):
            value = merged_config(config[key], value, f"{name}.{key}")
        merged[key] = value
    return merged


def with_trained_weights(base: dict[str, Tensor], path: Path) -> dict[str, Tensor]:
    """Return the `base` model's tensors, with those in the file `path` in their place."""
    if not path.is_file():
        raise InputError(f"model.trained_weights is {path}, which is no file")
    trained = {name.removeprefix("module."): tensor for name, tensor in read_tensors(path).items()}  # DDP adds that
    if not trained:
        raise InputError(f"{path} holds no tensors by name. Save the model's state_dict(), or a part of it.")
    # A .bin file has a tied weight under each of its names, in shared memory. Replacing one replaces them all.
    by_address = {base[name].data_ptr(): tensor for name, tensor in trained.items() if name in base}
    tensors = {name: by_address.get(tensor.data_ptr(), tensor) for name, tensor in base.items()}
    note(f"starting from {len(trained):,} tensors of {path}")
    return tensors | trained
