"""Save an LLM or VLM in transformers' layout, or as a LoRA adapter in peft's, and describe it for the Hub."""

import copy
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor

from ..fast import original_weights
from ..formats import adapters
from ..formats.upload import Card
from ..formats.weights import write_json, write_weights
from ..models.lora import LoRAConfig
from .families import Files
from .loading import Parts, family_module
from .network import LanguageModel


def save(folder: Path, parts: Parts, model: LanguageModel, tensors: dict[str, Tensor] | None = None) -> None:
    """Write a whole model in transformers' layout, with `tensors` or else its own. Any LoRA must already be merged."""
    tensors = dict(tensors or model.state_dict())
    embedding = f"{model.table}.weight"
    head = f"{model.head}.weight"
    tied = parts.family.tied and torch.equal(tensors[embedding], tensors[head])  # merging LoRA may untie them
    if tied:
        del tensors[head]
    files = save_files(folder, parts, tensors, len(tensors[embedding]), tied)
    write_json(folder / "config.json", files.config)
    write_weights(files.tensors, folder)


def save_adapter(folder: Path, parts: Parts, model: LanguageModel, lora: LoRAConfig, base: str) -> None:
    """Write only the parameters that `model` trains, as an adapter on `base`, a folder or a Hub id."""
    save_files(folder, parts, {}, len(parts.files.tokenizer), parts.family.tied)
    adapters.write_adapter(folder, model, lora, base)


def save_files(folder: Path, parts: Parts, tensors: dict[str, Tensor], rows: int, tied: bool) -> Files:
    """Write what a model folder and an adapter folder both have: the tokenizer, the settings and nanovwm.json.

    Returns the config and `tensors` under their published names, for the caller to write. `rows` is the vocabulary
    size, and `tied` says whether the head is the embedding.
    """
    # The family's `write` edits these in place, so it gets copies.
    config = copy.deepcopy(parts.files.config)
    config.pop("dtype", None)
    config.pop("torch_dtype", None)
    config["tie_word_embeddings"] = tied
    generation = dict(parts.files.generation)
    generation["eos_token_id"] = list(parts.rules.eos_token_id)
    processor = dict(parts.files.processor)
    files = replace(parts.files, config=config, tensors=tensors, processor=processor, generation=generation)
    family_module(config, folder).write(files, rows, parts.metadata.resolution)

    files.tokenizer.save(folder)
    public_settings = {key: value for key, value in files.generation.items() if not key.startswith("_")}
    write_json(folder / "generation_config.json", public_settings)
    if "image_seq_len" in files.processor:  # SmolVLM's processor keeps these two in files of their own
        write_json(folder / "processor_config.json", {"image_seq_len": files.processor.pop("image_seq_len")})
        write_json(folder / "chat_template.json", {"chat_template": files.tokenizer.settings.get("chat_template", "")})
    if files.processor:
        write_json(folder / "preprocessor_config.json", files.processor)
    write_json(folder / "nanovwm.json", asdict(parts.metadata))
    return files


def weights_of(parts: Parts) -> list[Tensor]:
    """Return a model's weights in the order of their names, whether or not the fast path has packed them."""
    tensors = original_weights(parts.family.model)
    return [tensors[name] for name in sorted(tensors)]


def save_for_upload(folder: Path, parts: Parts) -> None:
    """Write a folder that answers as `parts` does, even if the fast path has packed its weights."""
    model = parts.family.model
    tensors = original_weights(model)
    embedding = tensors[f"{model.table}.weight"]
    head = f"{model.head}.weight"
    rounding = float(embedding.abs().max()) * 2**-23  # the most that packing changes a value: see fast/layers.py
    if parts.family.tied and tensors[head].allclose(embedding, rtol=0, atol=rounding):
        tensors[head] = embedding  # so that they are saved once, and stay tied
    save(folder, parts, model, tensors)
    if not parts.files.fine_tuned:  # this file marks a fine-tuned model, whose images may be prepared otherwise
        (folder / "nanovwm.json").unlink()


def card(parts: Parts) -> Card:
    """Return what the Hub's model card says about an LLM or VLM."""
    metadata = parts.metadata
    facts: dict[str, object] = {
        "Architecture": parts.files.config["model_type"],
        "Prompt format": metadata.format,
        "Context length in tokens": parts.family.limit,
    }
    options = ""
    if not parts.files.fine_tuned:  # there is no nanovwm.json to hold what `from_pretrained` was told
        options = f', format="{metadata.format}"'
        if metadata.resolution:
            options += f", resolution={metadata.resolution}"

    if parts.family.preprocess is None:
        example = "answers = model.generate(prompt)"
        return Card("A language model.", "TextModel", "text-generation", facts, example, options)
    example = "answers = model.generate(prompt, image)"
    return Card("A vision-language model.", "TextModel", "image-text-to-text", facts, example, options)
