"""Tell from a model's files what kind it is."""

from pathlib import Path

from ..formats.adapters import CONFIG, is_adapter
from ..formats.weights import find_folder, read_json
from ..messages import InputError
from ..world.ivideogpt import TRANSFORMER_FOLDER

IMAGE_FILES = ("model_index.json", "pytorch_lora_weights.safetensors", "vqvae")


def kind_of(source: str | Path, depth: int = 0) -> str:
    """One of world, image and text."""
    folder = find_folder(source, ["*config.json", *IMAGE_FILES])
    if any((folder / name).exists() for name in IMAGE_FILES):
        return "image"
    if (folder / "tokenizer").is_dir() or (folder / "transformer").is_dir():
        return "world"
    if is_adapter(folder):  # it is as its base is. The loader refuses one that has none
        base = read_json(folder / CONFIG).get("base_model_name_or_path")
        if not base or not isinstance(base, str) or depth >= 4:
            return "text"
        return "world" if TRANSFORMER_FOLDER.search(base) else kind_of(base, depth + 1)
    if not (config := folder / "config.json").exists():
        raise InputError(f"{folder} holds no model: it has no config.json, model_index.json or tokenizer/.")
    if "task" in read_json(config):
        raise InputError(f"{folder} is a run that has no model/ yet. Finish it with train.py --resume.")
    return "text"
