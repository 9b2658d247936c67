"""The normalizers and pre-tokenizers of a Hugging Face tokenizer.json: clean up a text, and split it into words.

These steps come before the vocabulary lookup in subwords.py. A character's category comes from Python's Unicode tables,
so a character that is newer than those tables may split differently than in the `tokenizers` library.
"""

import functools
import itertools
import re
import sys
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from typing import Any

Stage = Callable[[str], Iterable[str]]  # from a text to its pieces; a normalizer gives exactly one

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


def compiled(pattern: str | dict[str, str]) -> re.Pattern[str]:
    r"""Compile a tokenizer.json's pattern: a regex, {"Regex": regex}, or {"String": literal text}.

    Python's `re` lacks \p{..} and reads \s differently, so both are spelled out as character ranges.
    """
    if isinstance(pattern, dict) and "String" in pattern:
        return re.compile(re.escape(pattern["String"]))
    regex = pattern if isinstance(pattern, str) else pattern["Regex"]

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


def _metaspace_stages(spec: dict[str, Any], first: bool) -> Iterator[Stage]:
    """Follow SentencePiece's convention: a visible mark, usually ▁, replaces each space and begins each word."""
    mark = spec["replacement"]
    scheme = spec.get("prepend_scheme")
    if not scheme:  # older files have a flag instead
        add_prefix_space = spec.get("add_prefix_space", True)
        if add_prefix_space not in (True, False):
            raise ValueError("add_prefix_space must be true or false")
        scheme = "always" if add_prefix_space else "never"

    yield lambda text: [text.replace(" ", mark)]
    if scheme == "always" or (scheme == "first" and first):
        yield lambda text: [mark + text.removeprefix(mark)]
    if spec.get("split", True):
        yield lambda text: [word for word in re.split(f"(?={re.escape(mark)})", text) if word]


def _split_stage(spec: dict[str, Any]) -> Stage:
    """Split at a pattern's matches. "Isolated" keeps every piece; "Removed" drops the matches, or all but them."""
    pattern = compiled(spec["pattern"])
    if spec.get("behavior") != "Removed":
        return lambda text: [piece for piece, _ in cut(pattern, text)]
    keep_matches = bool(spec["invert"])
    return lambda text: [piece for piece, is_match in cut(pattern, text) if is_match == keep_matches]


def _spell_bytes(text: str) -> str:
    """Return the UTF-8 bytes of `text` in the byte-level alphabet."""
    one_character_per_byte = text.encode(errors="replace").decode("latin-1")
    return one_character_per_byte.translate(SPELLING)


def _byte_level_stages(spec: dict[str, Any]) -> Iterator[Stage]:
    """Follow GPT-2's convention: split with its regex, then spell each word's bytes."""
    if spec.get("add_prefix_space"):
        yield lambda text: [" " + text.removeprefix(" ")]
    if spec.get("use_regex", True):
        yield _split_stage({"pattern": GPT2_WORDS})
    yield lambda text: [_spell_bytes(text)]


def stages(spec: dict[str, Any] | None, first: bool = True) -> Iterator[Stage]:
    """Yield the functions that a normalizer or pre-tokenizer applies in turn. Each maps a text to its pieces.

    `first` says that no token comes before the text, which may decide whether it gets a leading space.
    """
    if spec is None:
        return
    kind = spec["type"]
    if kind == "Sequence":
        for inner in spec.get("normalizers") or spec.get("pretokenizers") or []:
            yield from stages(inner, first)
    elif kind in ("NFC", "NFD", "NFKC", "NFKD"):
        yield lambda text: [unicodedata.normalize(kind, text)]
    elif kind == "Lowercase":  # one character at a time, because str.lower treats a word's final Σ specially
        yield lambda text: ["".join(map(str.lower, text))]
    elif kind == "Replace":  # a function as the replacement, so that `re` reads no escapes in the content
        pattern = compiled(spec["pattern"])
        yield lambda text: [pattern.sub(lambda _: spec["content"], text)]
    elif kind == "Prepend":
        yield lambda text: [spec["prepend"] + text if text else ""]
    elif kind == "WhitespaceSplit":
        yield compiled(r"\S+").findall
    elif kind == "Metaspace":
        yield from _metaspace_stages(spec, first)
    elif kind == "Digits":
        digits = r"\p{N}" if spec["individual_digits"] else r"\p{N}+"
        yield _split_stage({"pattern": digits})
    elif kind == "Split" and spec.get("behavior", "Isolated") in ("Isolated", "Removed"):
        yield _split_stage(spec)
    elif kind == "ByteLevel":
        yield from _byte_level_stages(spec)
    else:
        raise ValueError(f"the step {kind} is not supported")
