"""Text to ids and back, from a tokenizer.json, a SentencePiece file, or CLIP's older pair of files.

Text is cut at the added tokens, normalised and split into words (splitting.py), and each word is looked up
(subwords.py). What a tokenizer would put around a text, such as `<s>`, is left to the caller.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from ..messages import InputError, brief
from .splitting import BYTES, SPACES, cut, stages
from .subwords import BPE, Unigram
from .weights import read_json, replacing, write_json

FILES = ("tokenizer.json", "tokenizer.model", "spiece.model")
MAX_TOKENS = 1 << 20
# Appended to a SentencePiece model, this protobuf field stops it from putting a space before a text.
NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"
CLIP_WORDS = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
CLIP_START, CLIP_END = "<|startoftext|>", "<|endoftext|>"


def added_token(content: str, number: int, special: bool) -> dict[str, Any]:
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": number, "content": content, **flags, "special": special}


class Tokenizer:
    def __init__(self, spec: dict[str, Any], settings: dict[str, Any] | None = None, proto: bytes = b"") -> None:
        """`spec` is a tokenizer.json and `settings` its config. Beside SentencePiece's `proto`, it has only tokens."""
        self.spec, self.settings, self.proto = spec, settings or {}, proto
        self.normalizers = list(stages(spec.get("normalizer")))
        # This and `processors` hold two: for a text that follows a token, and for a first one.
        self.splitters = [list(stages(spec.get("pre_tokenizer"), first)) for first in (False, True)]
        self.byte_level, self.special = "ByteLevel" in str(spec.get("pre_tokenizer")), set[str]()
        if proto:
            later = proto if self.settings.get("legacy", True) else proto + NO_DUMMY_PREFIX
            self.processors = [SentencePieceProcessor(model_proto=model) for model in (later, proto)]
            pieces = self.processors[1]
            self.ids: dict[str, int] = {pieces.id_to_piece(n): n for n in range(len(pieces))}
            self.special = {piece for piece, n in self.ids.items() if pieces.is_control(n) or pieces.is_unknown(n)}
        else:
            if (kind := spec["model"].get("type")) not in ("BPE", "Unigram", None):
                raise ValueError(f"its vocabulary is {kind}, but only BPE and Unigram are supported")
            self.words = (BPE if "merges" in spec["model"] else Unigram)(spec["model"])
            self.ids = dict(self.words.vocab)
        self.ids |= {token["content"]: token["id"] for token in spec["added_tokens"]}
        if not all(isinstance(token, str) and type(n) is int and 0 <= n < MAX_TOKENS for token, n in self.ids.items()):
            raise ValueError(f"its tokens must be text, and its ids integers from 0 to below {MAX_TOKENS:,}")
        self.added = {token["content"]: token for token in spec["added_tokens"]}
        self.special |= {token["content"] for token in spec["added_tokens"] if token.get("special")}
        self.reindex()

    def __reduce__(self) -> tuple[Any, ...]:
        """For loader workers that are spawned."""
        return Tokenizer, (self.spec, self.settings, self.proto), {"special": self.special, "added": self.added}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.reindex()

    def __len__(self) -> int:
        return max(self.tokens) + 1

    def add(self, contents: Iterable[str], special: bool = True) -> list[int]:
        """Make each one token. Returns the ids of those that are new. Users' text never becomes a `special` one."""
        new, size = list[int](), max(self.ids.values()) + 1
        for content in contents:
            if content not in self.ids:
                self.ids[content] = size + len(new)
                self.spec["added_tokens"].append(added_token(content, self.ids[content], special))
                new.append(self.ids[content])
            if not special:
                self.added.setdefault(content, added_token(content, self.ids[content], special))
            self.special = self.special | {content} if special else self.special - {content}
        self.reindex()
        return new

    def reindex(self) -> None:
        self.tokens = {number: token for token, number in self.ids.items()}
        self.finders: dict[tuple[bool, bool], tuple[re.Pattern[str], dict[str, int]]] = {}  # see `find_added`

    def role(self, name: str) -> int | None:
        """The id of the bos, eos or pad token."""
        token = self.settings.get(f"{name}_token") or {"bos": "<s>", "eos": "</s>"}.get(name, "")
        return self.ids.get(str(token.get("content") if isinstance(token, dict) else token))

    def normalized(self, text: str) -> str:
        for normalize in self.normalizers:
            (text,) = normalize(text)
        return text

    def find_added(self, text: str, normalized: bool, special: bool) -> Iterator[str | int]:
        """The longest wins, and may take the spaces beside it with it."""
        if (normalized, special) not in self.finders:
            tokens = {}
            for content in self.added.keys() | self.special if special else self.added.keys() - self.special:
                token = self.added.get(content, {"id": self.ids[content]})
                if content and token.get("normalized", False) == normalized:
                    tokens[self.normalized(content) if normalized else content] = token
            options = []
            for content in sorted(tokens, key=len, reverse=True):
                before, after = (f"[{SPACES}]*" if tokens[content].get(side) else "" for side in ("lstrip", "rstrip"))
                options.append(before + re.escape(content) + after)
            ids = {content: token["id"] for content, token in tokens.items()}
            self.finders[normalized, special] = re.compile("|".join(options) or "(?!)"), ids
        pattern, ids = self.finders[normalized, special]
        for piece, found in cut(pattern, text):
            yield ids.get(piece, ids.get(piece.strip(), piece)) if found else piece

    def encode(self, text: str, special: bool = True, first: bool = True) -> list[int]:
        """Unless `special`, a special token's name is read as plain text. `first` is false after another token."""
        ids: list[int] = []
        for raw in self.find_added(text.encode(errors="replace").decode(), False, special):
            for piece in [raw] if isinstance(raw, int) else self.find_added(self.normalized(raw), True, special):
                if isinstance(piece, int):
                    ids.append(piece)
                elif self.proto:
                    ids += self.processors[first and not ids].encode(piece)
                else:
                    words = [piece]
                    for split in self.splitters[first and not ids]:
                        words = [part for word in words for part in split(word)]
                    ids += [number for word in words if word for number in self.words.encode(word, self.special)]
        return ids

    def decode(self, ids: Iterable[int], special: bool = True) -> str:
        raw, suffix = [], self.spec.get("model", {}).get("end_of_word_suffix") or "\0\0"
        for token in (self.tokens.get(number, "") for number in ids):
            if token in self.added or token in self.special:
                raw.append(token.encode() if special or token not in self.special else b"")
            elif self.byte_level:
                raw.append(bytes(BYTES.get(c, 63) for c in token.removesuffix(suffix)) + b" " * token.endswith(suffix))
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):
                raw.append(bytes.fromhex(token[3:5]))
            else:
                raw.append(token.replace("▁", " ").encode())
        text = b"".join(raw).decode(errors="replace")
        return text if self.byte_level else text.removeprefix(" ")

    def save(self, folder: Path) -> None:
        added = {str(t["id"]): {key: t[key] for key in t if key != "id"} for t in self.spec["added_tokens"]}
        write_json(folder / "tokenizer_config.json", self.settings | {"added_tokens_decoder": added})
        if not self.proto:
            return write_json(folder / FILES[0], self.spec)
        with replacing(folder / FILES[1]) as file:
            file.write_bytes(self.proto)


def clip_spec(vocab: dict[str, int], merges: list[Any], added: list[dict[str, Any]]) -> dict[str, Any]:
    spaces = {"type": "Replace", "pattern": r"\s+", "content": " "}
    words = {"type": "Split", "pattern": CLIP_WORDS, "behavior": "Removed", "invert": True}
    return {
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, spaces, {"type": "Lowercase"}]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, {"type": "ByteLevel"}]},
        "model": {"vocab": vocab, "merges": merges, "end_of_word_suffix": "</w>", "unk_token": CLIP_END},
    }


def byte_tokenizer(special: list[str]) -> Tokenizer:
    """For a new model: the `special` tokens, and then the 256 bytes."""
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    model = {"type": "BPE", "vocab": {token: n for n, token in enumerate([*special, *BYTES])}, "merges": []}
    added = [added_token(token, number, True) for number, token in enumerate(special)]
    return Tokenizer({"added_tokens": added, "pre_tokenizer": level, "decoder": level, "model": model})


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in FILES)


def read_tokenizer(folder: Path) -> Tokenizer:
    """From tokenizer.json; or from the SentencePiece file, if that is missing or has a step that we lack."""

    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    settings, failure = optional("special_tokens_map.json") | optional("tokenizer_config.json"), None
    for path in (folder / name for name in FILES if (folder / name).is_file()):
        try:
            if path.suffix == ".json":
                return Tokenizer(read_json(path), settings)
            added = {n: added_token(content, n, True) for content, n in optional("added_tokens.json").items()}
            added |= {token["id"]: token for token in optional(FILES[0]).get("added_tokens", [])}
            added |= {int(n): token | {"id": int(n)} for n, token in settings.get("added_tokens_decoder", {}).items()}
            return Tokenizer({"added_tokens": list(added.values())}, settings, path.read_bytes() or b"empty")
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, re.error) as error:
            failure = failure or f"{path} can't be read as a tokenizer: {brief(error)}"
    raise InputError(failure or f"{folder} has no tokenizer. Copy the model's {FILES[0]} or {FILES[1]} into it.")
