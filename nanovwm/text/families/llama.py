"""LLaMA 1 to 3, SmolLM2, and other LLMs whose `model_type` is llama: models/llama.py with a head."""

import re

from torch import Tensor

from ...models.llama import KVCache, LlamaConfig, Transformer
from ..network import LanguageModel, make_head
from . import Family, Files

# A model's Jinja chat template is never run. It is recognised by a marker that it contains: marker -> prompt format.
TEMPLATES = {
    "<|start_header_id|>": "llama3",
    "<|im_start|>": "chatml",
    "[INST]": "llama2-chat",
}


class TextOnly(LanguageModel):
    """A LLaMA that takes no images."""

    table = "model.embed_tokens"

    def __init__(self, config: LlamaConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config = config
        self.model = Transformer(config, dropout)
        self.lm_head = make_head(config)

    def decode(self, ids: Tensor, encoded: None, start: int = 0, cache: KVCache | None = None) -> Tensor:
        x, positions = self.embed(ids, start)
        return self.model(x, positions, cache)


def prompt_format(template: str) -> str:
    """Return the name of a chat template's format. It is "" for an unknown one, so that the user is asked for it."""
    if not template:
        return "plain"
    for marker, name in TEMPLATES.items():
        if marker in template:
            return name
    return ""


def default_system_prompt(template: str) -> str | None:
    """Return the system prompt that is written into a ChatML template, if there is one."""
    match = re.search(r"<\|im_start\|>system(?:\n|\\n)([^{}'\"]+)<\|im_end\|>", template)
    if match is None:
        return None
    return match[1]


def read(files: Files, dropout: float) -> Family:
    config = LlamaConfig.from_dict(files.config)
    template = str(files.tokenizer.settings.get("chat_template") or "")
    return Family(
        model=TextOnly(config, dropout),
        format=prompt_format(template),
        limit=files.config.get("max_position_embeddings", 2048),
        tied=config.tie_word_embeddings,
        targets=("q_proj", "v_proj"),
        system=default_system_prompt(template),
    )


def write(files: Files, vocabulary: int, resolution: int | None) -> None:
    files.config["vocab_size"] = vocabulary
