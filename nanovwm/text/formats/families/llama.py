"""LLaMA 1 to 3, SmolLM2, and others with `model_type` llama."""

import re

from ....models.llama import LlamaConfig
from ...models.answerer import TextOnly
from . import Family, Files

# We run no model's Jinja. A chat template is known by what it contains.
TEMPLATES = {"<|start_header_id|>": "llama3", "<|im_start|>": "chatml", "[INST]": "llama2-chat"}


def read(files: Files, dropout: float) -> Family:
    config, template = LlamaConfig.from_dict(files.config), str(files.tokenizer.settings.get("chat_template") or "")
    form = next((name for mark, name in TEMPLATES.items() if mark in template), "" if template else "plain")
    system = re.search(r"<\|im_start\|>system(?:\n|\\n)([^{}'\"]+)<\|im_end\|>", template)
    return Family(
        TextOnly(config, dropout),
        form,
        files.config.get("max_position_embeddings", 2048),
        config.tie_word_embeddings,
        targets=("q_proj", "v_proj"),
        system=system[1] if system else None,
    )


def write(files: Files, vocabulary: int, resolution: int | None) -> None:
    files.config["vocab_size"] = vocabulary
