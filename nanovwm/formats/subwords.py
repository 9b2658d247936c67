"""Turn one word into token ids, by byte-pair encoding (BPE) or with a Unigram language model.

Each class takes the "model" section of a tokenizer.json, and gives the same ids as the `tokenizers` library.
"""

import heapq
import itertools
from collections.abc import Container
from typing import Any


def as_bytes(text: str) -> list[str]:
    """Return SentencePiece's byte-fallback tokens for `text`, which spell what the vocabulary has no piece for."""
    return [f"<0x{byte:02X}>" for byte in text.encode(errors="replace")]


class BPE:
    """Byte-pair encoding: merge a word's characters pair by pair, in the order in which training found the pairs."""

    def __init__(self, model: dict[str, Any]) -> None:
        self.vocab: dict[str, int] = model["vocab"]
        self.ranks: dict[tuple[str, ...], int] = {}  # the pair with the lowest rank merges first
        for rank, merge in enumerate(model["merges"]):
            if isinstance(merge, str):  # older files write a pair as "left right"
                merge = merge.split(" ")
            self.ranks[tuple(merge)] = rank
        self.suffix = model.get("end_of_word_suffix") or ""
        self.whole_words = model.get("ignore_merges", False)  # a word that is in the vocabulary skips the merges
        self.unknown = model.get("unk_token")
        self.fuse = model.get("fuse_unk")  # a run of unknown characters becomes one token
        self.bytes = model.get("byte_fallback")
        if model.get("continuing_subword_prefix"):
            raise ValueError("continuing_subword_prefix is not supported")

    def encode(self, word: str, barred: Container[str]) -> list[int]:
        """Return the ids of `word`. A word in `barred`, such as a special token's name, is never looked up whole."""
        if self.whole_words and word in self.vocab and word not in barred:
            return [self.vocab[word]]
        parts = self._initial_parts(word)
        self._merge(parts)
        return [self.vocab[part] for part in parts if part]

    def _initial_parts(self, word: str) -> list[str]:
        """Return each character's token: itself, or else its bytes, or else the unknown token, if there is one."""
        characters = list(word)
        characters[-1] += self.suffix
        parts: list[str] = []
        for character in characters:
            if character in self.vocab:
                parts.append(character)
            elif self.bytes and all(byte in self.vocab for byte in as_bytes(character)):
                parts += as_bytes(character)
            elif self.unknown in self.vocab:
                follows_unknown = parts[-1:] == [self.unknown]
                if not (self.fuse and follows_unknown):
                    parts.append(self.unknown)
        return parts

    def _merge(self, parts: list[str]) -> None:
        """Apply the merges in place. A part that is merged into its left neighbour becomes "".

        A heap of candidate pairs and a linked list of live parts make this O(n log n), so a long word is quick too.
        """
        count = len(parts)
        before = list(range(-1, count))  # the index of the previous live part, or -1
        after = list(range(1, count + 1))  # the index of the next live part, or `count`
        heap: list[tuple[int, int, tuple[str, str]]] = []  # (rank, index of the left part, pair)

        def push_pair(left: int) -> None:
            if left < 0 or after[left] >= count:
                return
            pair = (parts[left], parts[after[left]])
            if pair in self.ranks:
                heapq.heappush(heap, (self.ranks[pair], left, pair))

        for left in range(count):
            push_pair(left)
        while heap:
            _, left, pair = heapq.heappop(heap)
            right = after[left]
            if right >= count or (parts[left], parts[right]) != pair:
                continue  # stale: one of the two has merged since this pair was pushed
            parts[left] += parts[right]
            parts[right] = ""
            after[left] = after[right]
            before[after[right]] = left
            push_pair(before[left])
            push_pair(left)


class Unigram:
    """Cut a word into the pieces whose log-probabilities have the highest sum (Kudo, 2018)."""

    def __init__(self, model: dict[str, Any]) -> None:
        self.scores = {piece: float(score) for piece, score in model["vocab"]}  # log-probabilities
        self.vocab = {piece: token_id for token_id, (piece, _) in enumerate(model["vocab"])}
        self.unknown = model.get("unk_id") or 0
        self.bytes = model.get("byte_fallback")
        self.longest = max(map(len, self.vocab))
        self.penalty = min(self.scores.values()) - 10  # the score of an unknown character

    def encode(self, word: str, barred: Container[str]) -> list[int]:
        """Return the ids of `word`, using no piece that is in `barred`."""
        ids: list[int] = []
        for is_known, run in itertools.groupby(self._viterbi(word, barred), key=lambda step: step[1]):
            pieces = [piece for piece, _ in run]
            if not is_known:  # a run of unknown characters is spelled in bytes, or else is one unknown token
                pieces = as_bytes("".join(pieces)) if self.bytes else [""]
            if all(piece in self.vocab for piece in pieces):
                ids += [self.vocab[piece] for piece in pieces]
            else:
                ids.append(self.unknown)
        return ids

    def _viterbi(self, word: str, barred: Container[str]) -> list[tuple[str, bool]]:
        """Return the best segmentation of `word`: its pieces in order, each with whether it is in the vocabulary."""
        # best[end] describes the best segmentation of word[:end]: its score, where its last piece starts, and whether
        # that piece is known.
        best = [(0.0, 0, True)]
        for end in range(1, len(word) + 1):
            candidates = []
            for start in range(max(0, end - self.longest), end):
                piece = word[start:end]
                if piece in self.scores and piece not in barred:
                    candidates.append((best[start][0] + self.scores[piece], start, True))
            character = word[end - 1]
            if character not in self.scores or character in barred:
                candidates.append((best[end - 1][0] + self.penalty, end - 1, False))
            best.append(max(candidates, key=lambda candidate: candidate[0]))

        # Walk back from the end of the word.
        path = []
        end = len(word)
        while end > 0:
            _, start, is_known = best[end]
            path.append((word[start:end], is_known))
            end = start
        return path[::-1]
