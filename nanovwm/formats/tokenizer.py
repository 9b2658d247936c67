"""A text tokenizer: text to ids and back, from a tokenizer.json or a SentencePiece model.

Encoding has three steps. The text is cut at the added tokens. Each piece is normalised and split into words
(splitting.py). Each word is turned into ids by BPE or Unigram (subwords.py). The tokens that a tokenizer would put
around a text, such as `<s>`, are left to the caller.

The tokenizers of images and video are in models/vq.py and models/compressive_vq.py.
"""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor

from ..messages import InputError, brief
from .atomic import replacing
from .splitting import BYTES, SPACES, apply_step, cut, steps_of
from .subwords import BPE, Unigram
from .weights import read_json, read_optional_json, write_json

FILES = ("tokenizer.json", "tokenizer.model", "spiece.model")  # in order of preference
MAX_TOKENS = 1 << 20
# Appended to a SentencePiece model, this protobuf field stops it from putting a space before a text.
NO_DUMMY_PREFIX = b"\x1a\x02\x18\x00"


def added_token(content: str, number: int, special: bool) -> dict[str, Any]:
    """Return an entry for the "added_tokens" of a tokenizer.json, with the id `number`."""
    return {
        "id": number,
        "content": content,
        "single_word": False,
        "lstrip": False,
        "rstrip": False,
        "normalized": False,
        "special": special,
    }


class Tokenizer:
    """Encodes and decodes text.

    An added token is matched whole, before the text is split into words. A special token, such as `</s>`, is one that
    `encode` can be told to leave unmatched, so that a user's text can't produce it.
    """

    def __init__(self, spec: dict[str, Any], settings: dict[str, Any] | None = None, proto: bytes = b"") -> None:
        """`spec` is the content of a tokenizer.json, and `settings` that of a tokenizer_config.json.

        `proto` is a serialised SentencePiece model. With one, `spec` holds only the added tokens.
        """
        self.spec = spec
        self.settings = settings or {}
        self.proto = proto
        self.normalizers = steps_of(spec.get("normalizer"))
        self.pre_tokenizers = steps_of(spec.get("pre_tokenizer"))
        self.byte_level = any(step["type"] == "ByteLevel" for step in self.pre_tokenizers)

        self.ids: dict[str, int] = {}
        self.special: set[str] = set()
        if proto:
            self._load_sentencepiece()
        else:
            self._load_subwords(spec["model"])

        self.added: dict[str, dict[str, Any]] = {}
        for token in spec["added_tokens"]:
            content = token["content"]
            self.ids[content] = token["id"]
            self.added[content] = token
            if token.get("special"):
                self.special.add(content)
        for content, token_id in self.ids.items():
            if not (isinstance(content, str) and type(token_id) is int and 0 <= token_id < MAX_TOKENS):
                raise ValueError(f"its tokens must be text, and its ids integers from 0 to below {MAX_TOKENS:,}")
        self.reindex()

    def _load_sentencepiece(self) -> None:
        """Take the vocabulary from `proto`. The sentencepiece library then splits and encodes the text."""
        proto_after_token = self.proto
        if not self.settings.get("legacy", True):
            proto_after_token += NO_DUMMY_PREFIX
        self.processors = {  # by whether a text comes first, since one that follows a token may get no leading space
            False: SentencePieceProcessor(model_proto=proto_after_token),
            True: SentencePieceProcessor(model_proto=self.proto),
        }
        processor = self.processors[True]
        self.ids = {processor.id_to_piece(token_id): token_id for token_id in range(len(processor))}
        for piece, token_id in self.ids.items():
            if processor.is_control(token_id) or processor.is_unknown(token_id):
                self.special.add(piece)

    def _load_subwords(self, model: dict[str, Any]) -> None:
        """Take the vocabulary from the "model" section of a tokenizer.json."""
        kind = model.get("type")
        if kind not in ("BPE", "Unigram", None):
            raise ValueError(f"its vocabulary is {kind}, but only BPE and Unigram are supported")
        self.words = BPE(model) if "merges" in model else Unigram(model)
        self.ids = dict(self.words.vocab)

    def __len__(self) -> int:
        """Return the vocabulary size: one more than the highest id."""
        return max(self.tokens) + 1

    def add(self, contents: Iterable[str], special: bool = True) -> list[int]:
        """Make each of `contents` a single token, and return the ids of those that are new.

        A user's text never becomes a `special` token.
        """
        new_ids: list[int] = []
        next_id = max(self.ids.values()) + 1
        for content in contents:
            if content not in self.ids:
                self.ids[content] = next_id
                self.spec["added_tokens"].append(added_token(content, next_id, special))
                new_ids.append(next_id)
                next_id += 1
            if special:
                self.special.add(content)
            else:
                self.special.discard(content)
                self.added.setdefault(content, added_token(content, self.ids[content], special))
        self.reindex()
        return new_ids

    def reindex(self) -> None:
        """Rebuild the table from id to token, and clear the cache of `find_added`. Call it when the tokens change."""
        self.tokens = {token_id: token for token, token_id in self.ids.items()}
        self.finders: dict[tuple[bool, bool], tuple[re.Pattern[str], dict[str, int]]] = {}

    def role(self, name: str) -> int | None:
        """Return the id of the "bos", "eos" or "pad" token, or None if there is none."""
        defaults = {"bos": "<s>", "eos": "</s>"}
        token = self.settings.get(f"{name}_token") or defaults.get(name, "")
        if isinstance(token, dict):  # the settings may give a token with its flags
            token = token.get("content")
        return self.ids.get(str(token))

    def normalized(self, text: str) -> str:
        """Return `text` after every normalizer, such as NFC or lower-casing."""
        for step in self.normalizers:
            (text,) = apply_step(step, text)
        return text

    def _build_finder(self, normalized: bool, special: bool) -> tuple[re.Pattern[str], dict[str, int]]:
        """Return a regex that matches the tokens which `find_added` looks for, and each one's id."""
        contents = self.added.keys() - self.special
        if special:
            contents |= self.special  # with SentencePiece's control tokens, which are not among the added ones
        tokens = {}
        for content in contents:
            token = self.added.get(content, {"id": self.ids[content]})
            if not content or token.get("normalized", False) != normalized:
                continue
            if normalized:
                content = self.normalized(content)
            tokens[content] = token

        alternatives = []
        for content in sorted(tokens, key=len, reverse=True):  # a regex takes the first alternative that matches
            regex = re.escape(content)
            if tokens[content].get("lstrip"):
                regex = f"[{SPACES}]*{regex}"
            if tokens[content].get("rstrip"):
                regex = f"{regex}[{SPACES}]*"
            alternatives.append(regex)
        pattern = re.compile("|".join(alternatives) or "(?!)")  # (?!) matches nothing
        ids = {content: token["id"] for content, token in tokens.items()}
        return pattern, ids

    def find_added(self, text: str, normalized: bool, special: bool) -> Iterator[str | int]:
        """Cut `text` at the added tokens. Yield each token as its id, and the text between tokens as a string.

        The longest token wins, and may absorb the spaces beside it. `normalized` selects the tokens that are matched
        after normalisation, or else those matched before it. Special tokens are matched only with `special`.
        """
        key = (normalized, special)
        if key not in self.finders:
            self.finders[key] = self._build_finder(normalized, special)
        pattern, ids = self.finders[key]
        for piece, is_match in cut(pattern, text):
            if not is_match:
                yield piece
            elif piece in ids:
                yield ids[piece]
            else:  # the match absorbed some spaces
                yield ids.get(piece.strip(), piece)

    def _encode_plain(self, text: str, first: bool) -> list[int]:
        """Return the ids of normalised text that holds no added token."""
        if self.proto:
            return self.processors[first].encode(text)
        words = [text]
        for step in self.pre_tokenizers:
            words = [piece for word in words for piece in apply_step(step, word, first)]
        ids = []
        for word in words:
            if word:
                ids += self.words.encode(word, self.special)
        return ids

    def encode(self, text: str, special: bool = True, first: bool = True) -> list[int]:
        """Return the token ids of `text`.

        With `special=False`, a special token's name is encoded as ordinary text. Pass `first=False` if the text will
        follow another token.
        """
        text = text.encode(errors="replace").decode()  # replaces lone surrogates, which UTF-8 can't hold
        ids: list[int] = []
        for raw_piece in self.find_added(text, normalized=False, special=special):
            if isinstance(raw_piece, int):
                ids.append(raw_piece)
                continue
            for piece in self.find_added(self.normalized(raw_piece), normalized=True, special=special):
                if isinstance(piece, int):
                    ids.append(piece)
                else:
                    ids += self._encode_plain(piece, first=first and not ids)
        return ids

    def decode(self, ids: Iterable[int], special: bool = True) -> str:
        """Return the text of `ids`. With `special=False`, special tokens are left out. Unknown ids always are."""
        word_suffix = self.spec.get("model", {}).get("end_of_word_suffix")
        data = bytearray()  # joined as bytes, because one character may span several tokens
        for token_id in ids:
            token = self.tokens.get(token_id, "")
            if token in self.special and not special:
                continue
            if token in self.added or token in self.special:
                data += token.encode()
            elif self.byte_level:
                data += _byte_level_bytes(token, word_suffix)
            elif re.fullmatch("<0x[0-9A-F]{2}>", token):  # a byte-fallback token
                data += bytes.fromhex(token[3:5])
            else:
                data += token.replace("▁", " ").encode()
        text = data.decode(errors="replace")
        if self.byte_level:
            return text
        return text.removeprefix(" ")  # SentencePiece's convention puts a space before the first word

    def save(self, folder: Path) -> None:
        """Write tokenizer_config.json, and either tokenizer.json or SentencePiece's tokenizer.model."""
        added_by_id = {}
        for token in self.spec["added_tokens"]:
            added_by_id[str(token["id"])] = {key: value for key, value in token.items() if key != "id"}
        write_json(folder / "tokenizer_config.json", self.settings | {"added_tokens_decoder": added_by_id})
        if self.proto:
            with replacing(folder / "tokenizer.model") as file:
                file.write_bytes(self.proto)
        else:
            write_json(folder / "tokenizer.json", self.spec)


def _byte_level_bytes(token: str, word_suffix: str | None) -> bytes:
    """Return the bytes that a byte-level token spells. A suffix that ends a word, like CLIP's </w>, becomes a space."""
    space = b""
    if word_suffix and token.endswith(word_suffix):
        token = token.removesuffix(word_suffix)
        space = b" "
    unknown = ord("?")
    return bytes(BYTES.get(character, unknown) for character in token) + space


def byte_tokenizer(special: list[str]) -> Tokenizer:
    """Return a tokenizer for a new model. Its vocabulary is the `special` tokens, followed by the 256 bytes."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    vocab = {token: token_id for token_id, token in enumerate([*special, *BYTES])}
    model = {"type": "BPE", "vocab": vocab, "merges": []}
    added = [added_token(token, token_id, special=True) for token_id, token in enumerate(special)]
    return Tokenizer({"added_tokens": added, "pre_tokenizer": byte_level, "decoder": byte_level, "model": model})


def has_tokenizer(folder: Path) -> bool:
    """Return whether `folder` has a file that `read_tokenizer` would try."""
    return any((folder / name).is_file() for name in FILES)


def _read_sentencepiece(path: Path, settings: dict[str, Any]) -> Tokenizer:
    """Read a SentencePiece model. Its added tokens may be listed in three places beside it, and the later ones win."""
    added_by_id = {}
    for content, token_id in read_optional_json(path.parent / "added_tokens.json").items():
        added_by_id[token_id] = added_token(content, token_id, special=True)
    for token in read_optional_json(path.parent / "tokenizer.json").get("added_tokens", []):
        added_by_id[token["id"]] = token
    for id_text, token in settings.get("added_tokens_decoder", {}).items():
        added_by_id[int(id_text)] = token | {"id": int(id_text)}
    proto = path.read_bytes() or b"empty"  # an empty file must fail as a SentencePiece model, and b"" means no model
    return Tokenizer({"added_tokens": list(added_by_id.values())}, settings, proto)


def read_tokenizer(folder: Path) -> Tokenizer:
    """Read the folder's tokenizer.json. If that is missing or has an unsupported step, read its SentencePiece model."""
    settings = read_optional_json(folder / "special_tokens_map.json")
    settings |= read_optional_json(folder / "tokenizer_config.json")
    failures = []
    for name in FILES:
        path = folder / name
        if not path.is_file():
            continue
        try:
            if path.suffix == ".json":
                return Tokenizer(read_json(path), settings)
            return _read_sentencepiece(path, settings)
        except InputError:  # already a clear message, and it must not be caught below as a ValueError
            raise
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, re.error) as error:
            failures.append(f"{path} can't be read as a tokenizer: {brief(error)}")
    if failures:
        raise InputError(failures[0])
    raise InputError(f"{folder} has no tokenizer. Copy the model's tokenizer.json or tokenizer.model into it.")
