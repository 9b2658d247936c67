"""Prompts to token ids for CLIP's text encoder, and the tokenizer/ folder of an aMUSEd model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..formats.atomic import replacing
from ..formats.splitting import BYTES
from ..formats.tokenizer import CLIP_END, CLIP_START, Tokenizer, clip_spec
from ..formats.weights import read_json, write_json
from ..messages import InputError, brief


@dataclass(frozen=True)
class Prompts:
    """The contents of the tokenizer/ folder: CLIP's byte-pair encoding (BPE)."""

    vocab: dict[str, int]
    merges: list[str]
    settings: dict[str, Any]  # tokenizer_config.json

    def special(self, role: str) -> str:
        """Return the text of the "bos", "eos" or "pad" token."""
        token = self.settings.get(f"{role}_token")
        if not token:
            return CLIP_START if role == "bos" else CLIP_END
        if isinstance(token, dict):
            return token["content"]
        return token


class PromptEncoder:
    """Tokenize prompts as CLIP does: a start token, the text truncated to fit, an end token, and padding."""

    def __init__(self, prompts: Prompts, positions: int) -> None:
        self.length = min(prompts.settings.get("model_max_length", positions), positions)
        start = prompts.special("bos")
        end = prompts.special("eos")
        pad = prompts.special("pad")

        listed = {}
        for token_id, token in prompts.settings.get("added_tokens_decoder", {}).items():
            listed[token["content"]] = token | {"id": int(token_id)}
        # The three special tokens count as added tokens even where the settings don't list them.
        unlisted = {}
        for text in (start, end, pad):
            if text not in listed:
                unlisted[text] = {"content": text, "id": prompts.vocab[text]}
        added_tokens = unlisted | listed

        self.tokenizer = Tokenizer(clip_spec(prompts.vocab, prompts.merges, list(added_tokens.values())))
        self.start = added_tokens[start]["id"]
        self.end = added_tokens[end]["id"]
        self.pad = added_tokens[pad]["id"]

    def __call__(self, texts: list[str]) -> Tensor:
        """Return token ids [len(texts), length]."""
        rows = []
        for text in texts:
            text_ids = self.tokenizer.encode(text)[: self.length - 2]
            ids = [self.start, *text_ids, self.end]
            padding = [self.pad] * (self.length - len(ids))
            rows.append(ids + padding)
        return torch.tensor(rows)


def byte_prompts(length: int) -> Prompts:
    """Return a tokenizer for a new model. It has one token per byte, so it needs no training and takes any text."""
    word_endings = [f"{character}</w>" for character in BYTES]
    tokens = [*BYTES, *word_endings, CLIP_START, CLIP_END]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    return Prompts(vocab, merges=[], settings={"model_max_length": length})


def load_prompts(folder: Path) -> Prompts:
    """Read a tokenizer/ folder, from vocab.json and merges.txt if it has them, or else from tokenizer.json."""
    settings = read_json(folder / "tokenizer_config.json")
    if (folder / "special_tokens_map.json").exists():
        settings = read_json(folder / "special_tokens_map.json") | settings
    try:
        if (folder / "merges.txt").exists():
            prompts = read_vocab_and_merges(folder, settings)
        else:
            prompts = read_tokenizer_json(folder, settings)
        # Use it once, so that a damaged file fails here, where the message can name the folder.
        encode = PromptEncoder(prompts, positions=77)
        encode(["check"])
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{folder} is not a CLIP tokenizer: {type(error).__name__} {brief(error)}") from error
    return prompts


def read_vocab_and_merges(folder: Path, settings: dict[str, Any]) -> Prompts:
    lines = (folder / "merges.txt").read_text("utf-8-sig").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    return Prompts(read_json(folder / "vocab.json"), merges, settings)


def read_tokenizer_json(folder: Path, settings: dict[str, Any]) -> Prompts:
    spec = read_json(folder / "tokenizer.json")
    vocab = spec["model"]["vocab"]
    merges = []
    for merge in spec["model"]["merges"]:  # each is stored as "a b" or as ["a", "b"]
        merges.append(merge if isinstance(merge, str) else " ".join(merge))
    added_tokens = {}
    for token in spec["added_tokens"]:
        token_id = token.pop("id")
        added_tokens[str(token_id)] = token
    return Prompts(vocab, merges, settings | {"added_tokens_decoder": added_tokens})


def save_prompts(folder: Path, prompts: Prompts) -> None:
    write_json(folder / "vocab.json", prompts.vocab)
    write_json(folder / "tokenizer_config.json", prompts.settings | {"tokenizer_class": "CLIPTokenizer"})
    lines = ["#version: 0.2", *prompts.merges]
    with replacing(folder / "merges.txt") as file:
        file.write_text("\n".join(lines) + "\n", "utf-8")
