"""Save a loaded LLM or VLM as it is in memory, and describe it for the Hub: the two halves of its `push_to_hub`."""

from pathlib import Path

from ..fast import original_weights
from ..formats.upload import Card
from . import loading


def save(folder: Path, parts: loading.Parts) -> None:
    """Write a folder that answers as `parts` does, even if the fast path has packed its weights."""
    model = parts.family.model
    tensors = original_weights(model)
    embedding = tensors[f"{model.table}.weight"]
    head = f"{model.head}.weight"
    rounding = float(embedding.abs().max()) * 2**-23  # the most that packing changes a value: see fast/layers.py
    if parts.family.tied and tensors[head].allclose(embedding, rtol=0, atol=rounding):
        tensors[head] = embedding  # so that they are saved once, and stay tied
    loading.save(folder, parts, model, tensors)
    if not parts.files.tuned:  # this file marks a model that nanovwm fine-tuned, whose images may be prepared otherwise
        (folder / "nanovwm.json").unlink()


def card(parts: loading.Parts) -> Card:
    """Return what the Hub's model card says about an LLM or VLM."""
    metadata = parts.metadata
    facts: dict[str, object] = {
        "Architecture": parts.files.config["model_type"],
        "Prompt format": metadata.format,
        "Context length in tokens": parts.family.limit,
    }
    options = ""
    if not parts.files.tuned:  # there is no nanovwm.json to hold what `from_pretrained` was told
        options = f', format="{metadata.format}"'
        if metadata.resolution:
            options += f", resolution={metadata.resolution}"

    if parts.family.show is None:
        example = "answers = model.generate(prompt)"
        return Card("A language model.", "TextModel", "text-generation", facts, example, options)
    example = "answers = model.generate(prompt, image)"
    return Card("A vision-language model.", "TextModel", "image-text-to-text", facts, example, options)
