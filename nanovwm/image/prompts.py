"""Prompts to token ids for CLIP's text encoder, and the tokenizer/ folder of an aMUSEd model."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..formats.atomic import replacing
from ..formats.splitting import BYTES
from ..formats.tokenizer import Tokenizer
from ..formats.weights import read_json, read_optional_json, write_json
from ..messages import InputError, brief

CLIP_WORDS = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
CLIP_START = "<|startoftext|>"
CLIP_END = "<|endoftext|>"


class PromptEncoder:
    """Tokenize prompts as CLIP does: a start token, the text truncated to fit, an end token, and padding."""

    def __init__(self, vocab: dict[str, int], merges: list[str], settings: dict[str, Any], positions: int) -> None:
        """`settings` is the content of tokenizer_config.json, and `positions` the text encoder's context length."""
        self.vocab = vocab
        self.merges = merges
        self.settings = settings
        self.length = min(settings.get("model_max_length", positions), positions)

        added_tokens = {}
        for token_id, token in settings.get("added_tokens_decoder", {}).items():
            added_tokens[token["content"]] = token | {"id": int(token_id)}
        special_ids = []
        for role, default in (("bos", CLIP_START), ("eos", CLIP_END), ("pad", CLIP_END)):
            token = settings.get(f"{role}_token") or default
            text = token["content"] if isinstance(token, dict) else token
            if text not in added_tokens:  # these three count as added tokens even where the settings don't list them
                added_tokens[text] = {"content": text, "id": vocab[text]}
            special_ids.append(added_tokens[text]["id"])
        self.start, self.end, self.pad = special_ids
        self.tokenizer = Tokenizer(clip_spec(vocab, merges, list(added_tokens.values())))

    def __call__(self, texts: list[str]) -> Tensor:
        """Return token ids [len(texts), length]."""
        rows = []
        for text in texts:
            text_ids = self.tokenizer.encode(text)[: self.length - 2]
            ids = [self.start, *text_ids, self.end]
            padding = [self.pad] * (self.length - len(ids))
            rows.append(ids + padding)
        return torch.tensor(rows)

    def save(self, folder: Path) -> None:
        write_json(folder / "vocab.json", self.vocab)
        write_json(folder / "tokenizer_config.json", self.settings | {"tokenizer_class": "CLIPTokenizer"})
        lines = ["#version: 0.2", *self.merges]
        with replacing(folder / "merges.txt") as file:
            file.write_text("\n".join(lines) + "\n", "utf-8")


def clip_spec(vocab: dict[str, int], merges: list[Any], added: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the tokenizer.json that is equivalent to CLIP's vocab.json and merges.txt."""
    collapse_spaces = {"type": "Replace", "pattern": {"Regex": r"\s+"}, "content": " "}
    keep_words = {"type": "Split", "pattern": {"Regex": CLIP_WORDS}, "behavior": "Removed", "invert": True}
    return {
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, collapse_spaces, {"type": "Lowercase"}]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [keep_words, {"type": "ByteLevel"}]},
        "model": {"vocab": vocab, "merges": merges, "end_of_word_suffix": "</w>", "unk_token": CLIP_END},
    }


def byte_prompts(length: int) -> PromptEncoder:
    """Return a tokenizer for a new model. It has one token per byte, so it needs no training and takes any text."""
    word_endings = [f"{character}</w>" for character in BYTES]
    tokens = [*BYTES, *word_endings, CLIP_START, CLIP_END]
    vocab = {token: token_id for token_id, token in enumerate(tokens)}
    return PromptEncoder(vocab, [], {"model_max_length": length}, length)


def load_prompts(folder: Path, positions: int) -> PromptEncoder:
    """Read a tokenizer/ folder, from vocab.json and merges.txt if it has them, or else from tokenizer.json."""
    settings = read_optional_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    try:
        if (folder / "merges.txt").exists():
            vocab = read_json(folder / "vocab.json")
            lines = (folder / "merges.txt").read_text("utf-8-sig").split("\n")
            merges = [line for line in lines if line and not line.startswith("#version")]
        else:
            spec = read_json(folder / "tokenizer.json")
            vocab = spec["model"]["vocab"]
            pairs = spec["model"]["merges"]  # each is stored as "a b" or as ["a", "b"]
            merges = [pair if isinstance(pair, str) else " ".join(pair) for pair in pairs]
            settings["added_tokens_decoder"] = {str(token.pop("id")): token for token in spec["added_tokens"]}
        encode = PromptEncoder(vocab, merges, settings, positions)
        encode(["check"])  # so that a damaged file fails here, where the message can name the folder
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{folder} is not a CLIP tokenizer: {type(error).__name__} {brief(error)}") from error
    return encode
