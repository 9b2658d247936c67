"""Generate text from any LLM or VLM here, with a KV cache: greedy decoding, sampling and beam search.

Greedy decoding and beam search give the same tokens as transformers' `generate`. Prompts are padded on the left, so
that at each decode step all rows write the same slot of the KV cache.

Shapes: B prompts, n beams, T tokens so far, V vocabulary.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..models.llama import KVCache, LayerCache, sample
from .network import LanguageModel


@dataclass(frozen=True)
class GenerationConfig:
    """Generation settings, named as in a generation_config.json. `apply` is what transformers' logits processors do."""

    max_new_tokens: int = 256
    eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()  # never generated
    forced_bos_token_id: int | None = None  # always the first new token
    forced_eos_token_id: int | None = None  # the last token of an answer that reaches max_new_tokens
    no_repeat_ngram_size: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool = False  # end a beam search as soon as num_beams answers have finished

    def apply(self, scores: Tensor, ids: Tensor, step: int) -> Tensor:
        """Return the `scores` [B, V] of the token after `ids` [B, T], with -inf for each one that a rule forbids."""
        forced = None
        if step == 0:
            forced = self.forced_bos_token_id
        if step == self.max_new_tokens - 1 and self.forced_eos_token_id is not None:
            forced = self.forced_eos_token_id
        if forced is not None:
            all_forbidden = torch.full_like(scores, -torch.inf)
            return all_forbidden.index_fill(1, ids.new_tensor([forced]), 0)

        if 0 < self.no_repeat_ngram_size <= ids.shape[1]:
            scores = ban_repeated_ngrams(scores, ids, self.no_repeat_ngram_size)
        return scores.index_fill(1, ids.new_tensor(self.suppress_tokens), -torch.inf)


def ban_repeated_ngrams(scores: Tensor, ids: Tensor, size: int) -> Tensor:
    """Return `scores` [B, V] with -inf for each token that would repeat an n-gram of `size` tokens in `ids` [B, T]."""
    T = ids.shape[1]
    ngrams = ids.unfold(1, size, 1)  # [B, T - size + 1, size]
    prefix = ids[:, None, T - size + 1 :]  # [B, 1, size - 1]: how the next n-gram begins
    has_prefix = (ngrams[..., :-1] == prefix).all(dim=2)  # [B, T - size + 1]
    penalties = torch.where(has_prefix, -torch.inf, 0)
    return scores.scatter_add(1, ngrams[..., -1], penalties)  # added, as several n-grams may end in the same token


class DecodeState:
    """The decode state of a batch: a model, the tokens so far, the encoded images and the KV cache."""

    def __init__(self, model: LanguageModel, prompts: list[list[int]], encoded: Any, max_new_tokens: int) -> None:
        """`prompts` are token ids, and `encoded` is the result of `model.encode_media`."""
        parameter = next(model.parameters())
        rows = [torch.tensor(prompt) for prompt in prompts]
        self.model = model
        self.ids = pad_sequence(rows, batch_first=True, padding_side="left").to(parameter.device)  # [B, T]
        self.encoded = encoded
        self.start = 0  # the tokens from here on are not yet in the KV cache
        B, T = self.ids.shape
        self.cache = KVCache.empty(model.config, B, T + max_new_tokens, like=parameter)
        padding = [T - len(prompt) for prompt in prompts]
        if any(padding):
            self.cache = self.cache._replace(padding=self.ids.new_tensor(padding))

    def logits(self) -> Tensor:
        """Return the next token's logits [B, V]. The first call is the prefill, and each later one is a decode step."""
        end = self.ids.shape[1]
        hidden = self.model.decode(self.ids, self.encoded, self.start, self.cache.upto(end))
        self.start = end
        head = self.model.get_submodule(self.model.head)
        return head(hidden[:, -1]).float()

    def append(self, tokens: Tensor, parents: Tensor | None = None) -> None:
        """Add `tokens[i]` to row i. With `parents`, row i first becomes a copy of row `parents[i]`, for beam search."""
        if parents is not None:
            layers = [LayerCache(layer.keys[parents], layer.values[parents]) for layer in self.cache.layers]
            padding = self.cache.padding
            if padding is not None:
                padding = padding[parents]
            self.cache = KVCache(layers, start=0, padding=padding)
            self.ids = self.ids[parents]
        self.ids = torch.cat([self.ids, tokens[:, None]], dim=1)


def tokens(
    state: DecodeState, rules: GenerationConfig, uniform: Callable[[], Tensor], temperature: float, top_k: int | None
) -> Iterator[list[list[int]]]:
    """Sample one token per row at each step, and yield every row's new tokens so far. A temperature of 0 is greedy.

    A row's answer includes its end token, and stops there. `uniform` returns [B] random numbers in [0, 1).
    """
    B = len(state.ids)
    answers: list[list[int]] = [[] for _ in range(B)]
    unfinished = set(range(B))
    for step in range(rules.max_new_tokens):
        logits = rules.apply(state.logits(), state.ids, step)
        next_tokens = sample(logits, uniform(), temperature, top_k)  # [B]
        state.append(next_tokens)  # finished rows stay in the batch, and their tokens are ignored
        for row, token in enumerate(next_tokens.tolist()):
            if row in unfinished:
                answers[row].append(token)
                if token in rules.eos_token_id:
                    unfinished.remove(row)
        yield answers
        if not unfinished:
            return


def top_candidates(beam_scores: Tensor, log_probs: Tensor, k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each prompt's `k` best ways to add a token to one of its beams, best first.

    `beam_scores` [B, n] are the beams' log-probabilities, and `log_probs` [B·n, V] the next token's. The results are
    [B, k] each: the summed log-probability, the row of the beam that is extended, and the token.
    """
    B, n = beam_scores.shape
    V = log_probs.shape[1]
    all_scores = beam_scores[..., None] + log_probs.view(B, n, V)
    scores, indices = all_scores.flatten(1).topk(min(k, V))  # indices into n·V
    first_rows = torch.arange(B, device=indices.device)[:, None] * n  # [B, 1]
    parents = first_rows + indices // V
    next_tokens = indices % V
    return scores, parents, next_tokens


def beam_search(state: DecodeState, rules: GenerationConfig) -> list[list[int]]:
    """Return each prompt's best answer. An answer's score is its log-probability / length ** `length_penalty`."""
    B, prompt_length = state.ids.shape
    n = rules.num_beams
    eos_ids = state.ids.new_tensor(rules.eos_token_id)
    num_candidates = (1 + len(eos_ids)) * n  # enough that n go on, even if every beam's best tokens all end it

    beam_scores = torch.zeros(B, 1, device=state.ids.device)  # one beam per prompt in the prefill, and n after it
    finished: list[list[tuple[float, list[int]]]] = [[] for _ in range(B)]  # each prompt's best n (score, answer)
    searching = set(range(B))
    for step in range(rules.max_new_tokens):
        log_probs = rules.apply(state.logits().log_softmax(dim=1), state.ids, step)  # [B·n, V]
        scores, parents, next_tokens = top_candidates(beam_scores, log_probs, num_candidates)
        length_divisor = (step + 1) ** rules.length_penalty

        # A candidate that ends becomes a finished answer, if it is among its prompt's best n candidates.
        is_last_step = step == rules.max_new_tokens - 1
        ends = torch.isin(next_tokens, eos_ids) | is_last_step  # [B, candidates]
        finishes = (ends & scores.isfinite())[:, :n]
        for prompt, rank in finishes.nonzero().tolist():
            if prompt not in searching:
                continue
            answer = state.ids[parents[prompt, rank], prompt_length:].tolist()
            answer.append(int(next_tokens[prompt, rank]))
            score = float(scores[prompt, rank]) / length_divisor
            finished[prompt].append((score, answer))
            finished[prompt] = sorted(finished[prompt], reverse=True)[:n]

        # The best n candidates that don't end are the next beams.
        V = log_probs.shape[1]
        beam_scores, chosen = scores.masked_fill(ends, -torch.inf).topk(min(n, V))  # [B, n]

        # A prompt is done when it has n answers, and its best beam scores no better than the worst of them.
        best_beam_scores = (beam_scores[:, 0] / length_divisor).tolist()
        for prompt in list(searching):
            if len(finished[prompt]) < n:
                continue
            worst_score, _ = finished[prompt][-1]
            if rules.early_stopping or best_beam_scores[prompt] <= worst_score:
                searching.remove(prompt)
        if not searching:
            break
        state.append(next_tokens.gather(1, chosen).flatten(), parents.gather(1, chosen).flatten())

    return [answers[0][1] if answers else [] for answers in finished]  # empty where the rules allowed no answer
