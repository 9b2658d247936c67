"""The steps of a tokenizer.json that come before its vocabulary: normalising a text, and splitting it into words.

A character's class comes from Python's Unicode tables, so one that is newer than those may split differently.
"""

import functools
import itertools
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any

PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# A vocabulary spells each byte as one visible character: its own, or else one from 256 up.
SPELLING = {b: chr(b) for b in PRINTABLE} | {b: chr(n) for n, b in enumerate(sorted({*range(256)} - {*PRINTABLE}), 256)}
BYTES = {character: byte for byte, character in SPELLING.items()}
SPACES = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"  # Python's \s has four more
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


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


def stages(spec: dict[str, Any] | None, first: bool = True) -> Iterator[Callable[[str], Iterable[str]]]:
    """A normalizer or pre-tokenizer, as functions from a text to its pieces. No token comes before a `first` text."""
    if spec is None:
        return
    kind = spec["type"]
    if kind == "Sequence":
        for inner in spec.get("normalizers") or spec.get("pretokenizers") or []:
            yield from stages(inner, first)
    elif kind in ("NFC", "NFD", "NFKC", "NFKD"):
        yield lambda text: [unicodedata.normalize(kind, text)]
    elif kind == "Lowercase":  # one at a time, so that a word's last Σ is no special case
        yield lambda text: ["".join(map(str.lower, text))]
    elif kind == "Replace":
        found = compiled(spec["pattern"])
        yield lambda text: [found.sub(lambda _: spec["content"], text)]
    elif kind == "Prepend":
        yield lambda text: [spec["prepend"] + text if text else ""]
    elif kind == "WhitespaceSplit":
        yield compiled(r"\S+").findall
    elif kind == "Metaspace":
        mark, scheme = spec["replacement"], spec.get("prepend_scheme") or "always" * spec.get("add_prefix_space", True)
        yield lambda text: [text.replace(" ", mark)]
        if scheme == "always" or (scheme == "first" and first):
            yield lambda text: [mark + text.removeprefix(mark)]
        if spec.get("split", True):
            yield lambda text: filter(None, re.split(f"(?={re.escape(mark)})", text))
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
