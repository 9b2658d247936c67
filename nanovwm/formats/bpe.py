"""Byte-level BPE, as the `tokenizers` library computes it, from a tokenizer.json or from CLIP's older pair of files.

Text is cut at the added tokens, normalised, and split into words. A word's bytes are then merged pair by pair, in the
order in which training found the pairs. A character's class comes from Python's Unicode tables, so one that is newer
than those may split differently.
"""

import functools
import heapq
import itertools
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from ..messages import InputError, brief
from .weights import read_json

PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A vocabulary spells each byte as one visible character: its own, or else one from 256 up.
SPELLING = {b: chr(b) for b in PRINTABLE} | {b: chr(n) for n, b in enumerate(sorted({*range(256)} - {*PRINTABLE}), 256)}
BYTES = {character: byte for byte, character in SPELLING.items()}
SPACES = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"  # Python's \s has four more
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
CLIP_WORDS = r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"
CLIP_START, CLIP_END = "<|startoftext|>", "<|endoftext|>"


@functools.cache
def unicode_class(name: str) -> str:
    """The ranges of a category such as L or Lu, for use inside [ ]."""
    runs = itertools.groupby(range(sys.maxunicode + 1), lambda n: unicodedata.category(chr(n)).startswith(name))
    return "".join(f"\\U{(points := list(run))[0]:08x}-\\U{points[-1]:08x}" for wanted, run in runs if wanted)


def compiled(pattern: str | dict[str, str]) -> re.Pattern[str]:
    r"""Spell out \p{..} and \s, which Python's `re` lacks or reads differently."""
    if isinstance(pattern, dict) and "String" in pattern:
        return re.compile(re.escape(pattern["String"]))
    parts, inside = [], False
    for part in re.findall(r"\\p\{\w+\}|\\.|.", pattern if isinstance(pattern, str) else pattern["Regex"], re.DOTALL):
        inside = part == "[" or (inside and part != "]")
        ranges = SPACES if part == r"\s" else unicode_class(part[3:-1]) if part.startswith(r"\p") else None
        if ranges is not None:
            part = ranges if inside else f"[{ranges}]"
        parts.append(f"[^{SPACES}]" if part == r"\S" else part)
    return re.compile("".join(parts))


def cut(pattern: re.Pattern[str], text: str) -> Iterator[tuple[str, bool]]:
    """The pieces of `text`, each with whether it is a match."""
    end = 0
    for match in pattern.finditer(text):
        yield from (piece for piece in ((text[end : match.start()], False), (match[0], True)) if piece[0])
        end = match.end()
    if text[end:]:
        yield text[end:], False


def stages(spec: dict[str, Any] | None) -> Iterator[Callable[[str], Iterable[str]]]:
    """A normalizer or pre-tokenizer of tokenizer.json, as functions from a text to its pieces."""
    if spec is None:
        return
    kind = spec["type"]
    if kind == "Sequence":
        for inner in spec.get("normalizers") or spec.get("pretokenizers") or []:
            yield from stages(inner)
    elif kind in ("NFC", "NFD", "NFKC", "NFKD"):
        yield lambda text: [unicodedata.normalize(kind, text)]
    elif kind == "Lowercase":  # one at a time, so that a word's last Σ is no special case
        yield lambda text: ["".join(map(str.lower, text))]
    elif kind == "Replace":
        found = compiled(spec["pattern"])
        yield lambda text: [found.sub(lambda _: spec["content"], text)]
    elif kind == "Digits":
        yield from stages({"type": "Split", "pattern": r"\p{N}" + "+" * (not spec["individual_digits"])})
    elif kind == "Split" and spec.get("behavior", "Isolated") in ("Isolated", "Removed"):
        words, dropped = compiled(spec["pattern"]), not spec["invert"] if spec.get("behavior") == "Removed" else None
        yield lambda text: [piece for piece, matched in cut(words, text) if matched is not dropped]
    elif kind == "ByteLevel":
        if spec.get("add_prefix_space"):
            yield lambda text: [text if text.startswith(" ") else f" {text}"]
        if spec.get("use_regex", True):
            yield from stages({"type": "Split", "pattern": GPT2_WORDS})
        yield lambda text: [text.encode(errors="replace").decode("latin-1").translate(SPELLING)]
    else:
        raise ValueError(f"the step {kind} is not supported")


def any_of(added: list[dict[str, Any]], normalized: bool) -> re.Pattern[str]:
    """Finds the added tokens of one kind, the longest first. A token may take the spaces beside it with it."""
    options = []
    for token in sorted(added, key=lambda token: -len(token["content"])):
        if token.get("normalized", False) == normalized:
            before, after = (f"[{SPACES}]*" if token.get(side) else "" for side in ("lstrip", "rstrip"))
            options.append(before + re.escape(token["content"]) + after)
    return re.compile("|".join(options) or "(?!)")


class BPE:
    def __init__(self, spec: dict[str, Any]) -> None:
        """`spec` is the content of a tokenizer.json. What it would put around a text is left to the caller."""
        model = spec["model"]
        if "merges" not in model or model.get("byte_fallback") or "ByteLevel" not in str(spec["pre_tokenizer"]):
            raise ValueError("it is not a byte-level BPE")
        self.vocab: dict[str, int] = model["vocab"]
        self.ranks = {tuple(m.split(" ") if isinstance(m, str) else m): rank for rank, m in enumerate(model["merges"])}
        self.suffix, self.whole_words = model.get("end_of_word_suffix") or "", model.get("ignore_merges", False)
        self.unknown = self.vocab.get(model.get("unk_token"))
        self.normalizers, self.splitters = list(stages(spec["normalizer"])), list(stages(spec["pre_tokenizer"]))
        self.added = {token["content"]: token["id"] for token in spec["added_tokens"]}
        self.tokens = {number: token for token, number in (self.vocab | self.added).items()}
        self.raw_tokens, self.normalized_tokens = (any_of(spec["added_tokens"], kind) for kind in (False, True))

    def encode(self, text: str) -> list[int]:
        ids = []
        for piece, is_added in self.between_added(text):
            if is_added:
                ids.append(self.added[piece if piece in self.added else piece.strip()])
                continue
            words = [piece]
            for split in self.splitters:
                words = [part for word in words for part in split(word)]
            ids += [number for word in words for number in self.merge(word)]
        return ids

    def between_added(self, text: str) -> Iterator[tuple[str, bool]]:
        for piece, is_added in cut(self.raw_tokens, text):
            for normalize in [] if is_added else self.normalizers:
                (piece,) = normalize(piece)
            yield from [(piece, True)] if is_added else cut(self.normalized_tokens, piece)

    def merge(self, word: str) -> list[int]:
        """With a heap and a linked list, so that a word of any length is quick."""
        if self.whole_words and word in self.vocab:
            return [self.vocab[word]]
        parts = [*word[:-1], word[-1] + self.suffix]
        if self.unknown is None:  # then a byte that the vocabulary lacks is dropped
            parts = [part for part in parts if part in self.vocab]
        before, after = list(range(-1, len(parts))), list(range(1, len(parts) + 1))
        heap: list[tuple[int, int, tuple[str, str]]] = []

        def offer(left: int) -> None:
            if left >= 0 and after[left] < len(parts) and (pair := (parts[left], parts[after[left]])) in self.ranks:
                heapq.heappush(heap, (self.ranks[pair], left, pair))

        for left in range(len(parts)):
            offer(left)
        while heap:
            _, left, pair = heapq.heappop(heap)
            if (right := after[left]) < len(parts) and (parts[left], parts[right]) == pair:  # else one has merged since
                parts[left], parts[right], after[left], before[after[right]] = "".join(pair), "", after[right], left
                offer(before[left])
                offer(left)
        return [self.vocab.get(part, self.unknown or 0) for part in parts if part]

    def decode(self, ids: Iterable[int]) -> str:
        raw = b""
        for token in (self.tokens.get(number, "") for number in ids):
            ended = bool(self.suffix) and token.endswith(self.suffix)
            spelt = token.removesuffix(self.suffix)
            raw += token.encode() if token in self.added else bytes(BYTES[c] for c in spelt) + b" " * ended
        return raw.decode(errors="replace")


def clip_spec(vocab: dict[str, int], merges: list[Any], added: list[dict[str, Any]]) -> dict[str, Any]:
    spaces = {"type": "Replace", "pattern": r"\s+", "content": " "}
    words = {"type": "Split", "pattern": CLIP_WORDS, "behavior": "Removed", "invert": True}
    return {
        "added_tokens": added,
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "NFC"}, spaces, {"type": "Lowercase"}]},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [words, {"type": "ByteLevel"}]},
        "model": {"vocab": vocab, "merges": merges, "end_of_word_suffix": "</w>", "unk_token": CLIP_END},
    }


def read_bpe(path: Path) -> BPE:
    spec = read_json(path)
    try:
        return BPE(spec)
    except (KeyError, TypeError, ValueError, AttributeError, re.error) as error:
        raise InputError(f"{path} can't be read as a tokenizer: {brief(error)}") from error
