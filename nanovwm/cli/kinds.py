"""Tell from a model's files which family it belongs to."""

from pathlib import Path

from ..formats.adapters import DIFFUSERS_WEIGHTS, is_adapter, with_bases
from ..formats.weights import find_folder, read_json
from ..messages import InputError
from ..world.ivideogpt import TRANSFORMER_FOLDER

IMAGE_FILES = ("model_index.json", DIFFUSERS_WEIGHTS, "vqvae")


def find_configs(source: str | Path) -> Path:
    """Return the model's folder. From the Hub, fetch only the files that tell its family."""
    return find_folder(source, ["*config.json", *IMAGE_FILES])


def kind_of(source: str | Path, depth: int = 0) -> str:
    """Return "world", "image" or "text". `depth` is ignored, and is accepted so that older callers keep working."""
    folder = find_configs(source)
    if any((folder / name).exists() for name in IMAGE_FILES):
        return "image"
    if (folder / "tokenizer").is_dir() or (folder / "transformer").is_dir():
        return "world"
    if is_adapter(folder):
        folders = with_bases(folder, lambda name: find_configs(TRANSFORMER_FOLDER.sub("", name)))
        return kind_of(folders[-1])
    config = folder / "config.json"
    if not config.exists():
        raise InputError(f"{folder} holds no model: it has no config.json, model_index.json or tokenizer/.")
    if "task" in read_json(config):
        raise InputError(f"{folder} is a run that has no model/ yet. Finish it with train.py --resume.")
    return "text"
