"""From a word to ids, by either kind of vocabulary in a tokenizer.json, as the `tokenizers` library computes them."""

import heapq
import itertools
from collections.abc import Container
from typing import Any


def as_bytes(text: str) -> list[str]:
    """How a SentencePiece vocabulary spells what it has no piece for."""
    return [f"<0x{byte:02X}>" for byte in text.encode(errors="replace")]


class BPE:
    """A word's characters are merged pair by pair, in the order in which training found the pairs."""

    def __init__(self, model: dict[str, Any]) -> None:
        self.vocab: dict[str, int] = model["vocab"]
        self.ranks = {tuple(m.split(" ") if isinstance(m, str) else m): rank for rank, m in enumerate(model["merges"])}
        self.suffix, self.whole_words = model.get("end_of_word_suffix") or "", model.get("ignore_merges", False)
        self.unknown, self.fuse, self.bytes = model.get("unk_token"), model.get("fuse_unk"), model.get("byte_fallback")
        if model.get("continuing_subword_prefix"):
            raise ValueError("continuing_subword_prefix is not supported")

    def encode(self, word: str, barred: Container[str]) -> list[int]:
        """With a heap and a linked list, so that a word of any length is quick."""
        if self.whole_words and word in self.vocab and word not in barred:
            return [self.vocab[word]]
        parts: list[str] = []
        for part in (*word[:-1], word[-1] + self.suffix):
            if part in self.vocab:
                parts.append(part)
            elif self.bytes and all(byte in self.vocab for byte in as_bytes(part)):
                parts += as_bytes(part)
            elif self.unknown in self.vocab and not (self.fuse and parts[-1:] == [self.unknown]):
                parts.append(self.unknown)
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
        return [self.vocab[part] for part in parts if part]


class Unigram:
    """A word is cut into the pieces whose log-probabilities have the highest sum (Kudo, 2018)."""

    def __init__(self, model: dict[str, Any]) -> None:
        self.scores = {piece: float(score) for piece, score in model["vocab"]}
        self.vocab = {piece: number for number, (piece, _) in enumerate(model["vocab"])}
        self.unknown, self.bytes = model.get("unk_id") or 0, model.get("byte_fallback")
        self.longest, self.penalty = max(map(len, self.vocab)), min(self.scores.values()) - 10

    def encode(self, word: str, barred: Container[str]) -> list[int]:
        best = [(0.0, 0, True)]  # for each end: the best sum up to there, where its last piece starts, if that is known
        for end in range(1, len(word) + 1):
            pieces = ((start, word[start:end]) for start in range(max(0, end - self.longest), end))
            found = [(best[s][0] + self.scores[p], s, True) for s, p in pieces if p in self.scores and p not in barred]
            if not found or found[-1][1] != end - 1:
                found.append((best[end - 1][0] + self.penalty, end - 1, False))
            best.append(max(found, key=lambda option: option[0]))
        path, end = [], len(word)
        while end:
            _, start, known = best[end]
            path.append((known, word[start:end]))
            end = start
        ids: list[int] = []
        for known, run in itertools.groupby(reversed(path), lambda step: step[0]):
            texts = [text for _, text in run]
            texts = texts if known else as_bytes("".join(texts)) if self.bytes else [""]
            ids += [self.vocab[text] for text in texts] if all(t in self.vocab for t in texts) else [self.unknown]
        return ids
