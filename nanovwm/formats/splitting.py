"""The normalizers and pre-tokenizers of a Hugging Face tokenizer.json: clean up a text, and split it into words.

These steps come before the vocabulary lookup in subwords.py. A character's category comes from Python's Unicode tables,
so a character that is newer than those tables may split differently than in the `tokenizers` library.
"""

import functools
import itertools
import re
import sys
import unicodedata
from collections.abc import Iterator
from typing import Any

# GPT-2's byte-level alphabet spells each byte as one visible character. A printable byte is its own character, and the
# others take the characters from 256 up, in order.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in PRINTABLE]
SPELLING = {byte: chr(byte) for byte in PRINTABLE}
SPELLING |= {byte: chr(256 + index) for index, byte in enumerate(_UNPRINTABLE)}
BYTES = {character: byte for byte, character in SPELLING.items()}

# Unicode's white space, for use inside [ ]. Python's \s matches four more characters.
SPACES = "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@functools.cache
def unicode_class(name: str) -> str:
    """Return the character ranges of a Unicode category, such as L or Lu, for use inside [ ] in a regex."""

    def is_in_category(code_point: int) -> bool:
        return unicodedata.category(chr(code_point)).startswith(name)

    ranges = []
    for in_category, run in itertools.groupby(range(sys.maxunicode + 1), is_in_category):
        if in_category:
            code_points = list(run)
            ranges.append(f"\\U{code_points[0]:08x}-\\U{code_points[-1]:08x}")
    return "".join(ranges)


@functools.cache
def compiled(regex: str) -> re.Pattern[str]:
    r"""Compile a tokenizer.json's regex.

    Python's `re` lacks \p{..} and reads \s differently, so both are spelled out as character ranges.
    """
    parts = []
    in_brackets = False
    for part in re.findall(r"\\p\{\w+\}|\\.|.", regex, re.DOTALL):  # a category, another escape, or one character
        ranges = None
        if part == "[":
            in_brackets = True
        elif part == "]":
            in_brackets = False
        elif part == r"\S":
            part = f"[^{SPACES}]"
        elif part == r"\s":
            ranges = SPACES
        elif part.startswith(r"\p"):
            ranges = unicode_class(part[3:-1])

        if ranges is None:
            parts.append(part)
        elif in_brackets:
            parts.append(ranges)
        else:
            parts.append(f"[{ranges}]")
    return re.compile("".join(parts))


def cut(pattern: re.Pattern[str], text: str) -> Iterator[tuple[str, bool]]:
    """Cut `text` at the matches of `pattern`. Yield each non-empty piece in order, with whether it is a match."""
    end = 0
    for match in pattern.finditer(text):
        between = text[end : match.start()]
        if between:
            yield between, False
        if match[0]:
            yield match[0], True
        end = match.end()
    rest = text[end:]
    if rest:
        yield rest, False


def pattern_of(step: dict[str, Any]) -> re.Pattern[str]:
    """Return a step's pattern, which is {"Regex": regex} or {"String": literal text}."""
    pattern = step["pattern"]
    if "String" in pattern:
        return re.compile(re.escape(pattern["String"]))
    return compiled(pattern["Regex"])


def isolate(pattern: re.Pattern[str], text: str) -> list[str]:
    """Split `text` before and after each match of `pattern`, and keep every piece."""
    return [piece for piece, _ in cut(pattern, text)]


def metaspace(step: dict[str, Any], text: str, first: bool) -> list[str]:
    """Follow SentencePiece's convention: a visible mark, usually ▁, replaces each space and begins each word."""
    mark = step["replacement"]
    scheme = step.get("prepend_scheme")
    if not scheme:  # older files have a flag instead
        add_prefix_space = step.get("add_prefix_space", True)
        if add_prefix_space not in (True, False):
            raise ValueError("add_prefix_space must be true or false")
        scheme = "always" if add_prefix_space else "never"

    text = text.replace(" ", mark)
    if scheme == "always" or (scheme == "first" and first):
        text = mark + text.removeprefix(mark)
    if not step.get("split", True):
        return [text]
    return [word for word in re.split(f"(?={re.escape(mark)})", text) if word]


def byte_level(step: dict[str, Any], text: str) -> list[str]:
    """Follow GPT-2's convention: split with its regex, then spell each word's UTF-8 bytes in its alphabet."""
    if step.get("add_prefix_space"):
        text = " " + text.removeprefix(" ")
    words = [text]
    if step.get("use_regex", True):
        words = isolate(compiled(GPT2_WORDS), text)
    return [word.encode(errors="replace").decode("latin-1").translate(SPELLING) for word in words]


def apply_step(step: dict[str, Any], text: str, first: bool = True) -> list[str]:
    """Return the pieces that a pre-tokenizer makes of `text`. A normalizer makes exactly one.

    `first` says that no token comes before the text, which may decide whether it gets a leading space.
    """
    kind = step["type"]
    if kind in ("NFC", "NFD", "NFKC", "NFKD"):
        return [unicodedata.normalize(kind, text)]
    if kind == "Lowercase":  # one character at a time, because str.lower treats a word's final Σ specially
        return ["".join(map(str.lower, text))]
    if kind == "Replace":  # a function as the replacement, so that `re` reads no escapes in the content
        return [pattern_of(step).sub(lambda _: step["content"], text)]
    if kind == "Prepend":
        return [step["prepend"] + text if text else ""]
    if kind == "WhitespaceSplit":
        return compiled(r"\S+").findall(text)
    if kind == "Metaspace":
        return metaspace(step, text, first)
    if kind == "Digits":
        digits = r"\p{N}" if step["individual_digits"] else r"\p{N}+"
        return isolate(compiled(digits), text)
    if kind == "Split" and step.get("behavior", "Isolated") == "Isolated":
        return isolate(pattern_of(step), text)
    if kind == "Split" and step["behavior"] == "Removed":  # drop the matches, or with `invert` all but them
        return [piece for piece, is_match in cut(pattern_of(step), text) if is_match == bool(step["invert"])]
    if kind == "ByteLevel":
        return byte_level(step, text)
    raise ValueError(f"the step {kind} is not supported")


def steps_of(spec: dict[str, Any] | None) -> list[dict[str, Any]]:
    """Return the steps of a normalizer or pre-tokenizer, in order. Each is tried once, so that a bad one fails here."""
    if spec is None:
        return []
    if spec["type"] != "Sequence":
        apply_step(spec, "a 1")
        return [spec]
    members = spec.get("normalizers") or spec.get("pretokenizers") or []
    return [step for member in members for step in steps_of(member)]
