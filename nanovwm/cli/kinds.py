"""Tell from a model's files which kind it is: a world model, a text-to-image model, or an LLM or VLM."""

from pathlib import Path

from ..formats.adapters import DIFFUSERS_WEIGHTS, is_adapter, with_bases
from ..formats.weights import find_folder, read_json
from ..messages import InputError
from ..world.files import TRANSFORMER_FOLDER

# Any of these marks a diffusers pipeline, or a LoRA for one.
IMAGE_FILES = ("model_index.json", DIFFUSERS_WEIGHTS, "vqvae")


def find_configs(source: str | Path) -> Path:
    """Return the model's folder. From the Hub, fetch only the files that tell its family."""
    return find_folder(source, ["*config.json", *IMAGE_FILES])


def find_base(name: str) -> Path:
    """Return the folder of an adapter's base. An adapter may name a world model by its transformer's subfolder."""
    return find_configs(TRANSFORMER_FOLDER.sub("", name))


def kind_of(source: str | Path) -> str:
    """Return "world", "image" or "text"."""
    folder = find_configs(source)
    if any((folder / name).exists() for name in IMAGE_FILES):
        return "image"
    if (folder / "tokenizer").is_dir() or (folder / "transformer").is_dir():
        return "world"
    if is_adapter(folder):  # a LoRA adapter is of the same kind as the model that it adapts
        folders = with_bases(folder, find_base)
        return kind_of(folders[-1])
    config = folder / "config.json"
    if not config.exists():
        raise InputError(f"{folder} holds no model: it has no config.json, model_index.json or tokenizer/.")
    if "task" in read_json(config):  # only a run's config.json has this key
        raise InputError(f"{folder} is a run that has no model/ yet. Finish it with train.py --resume.")
    return "text"
