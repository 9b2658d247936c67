"""Generate text with any `Answerer`: token by token, or by beam search. Both give what transformers' `generate` does.

Prompts are padded on the left, so that all rows write the same slot of the cache.

Shapes: B prompts, n beams, T tokens so far, V vocabulary.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.llama import KVCache, LayerCache, sample
from .answerer import Answerer


@dataclass(frozen=True)
class Rules:
    """Named as in a generation_config.json."""

    max_new_tokens: int = 256
    eos_token_id: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None
    no_repeat_ngram_size: int = 0
    num_beams: int = 1
    length_penalty: float = 1.0
    early_stopping: bool = False

    def apply(self, scores: Tensor, ids: Tensor, step: int) -> Tensor:
        """`scores` [B, V] for the token after `ids` [B, T], without those that the rules forbid."""
        forced = self.forced_bos_token_id if step == 0 else None
        if step == self.max_new_tokens - 1 and self.forced_eos_token_id is not None:
            forced = self.forced_eos_token_id
        if forced is not None:
            return torch.full_like(scores, -torch.inf).index_fill(1, ids.new_tensor([forced]), 0)
        if 0 < (n := self.no_repeat_ngram_size) <= ids.shape[1]:
            grams = ids.unfold(1, n, 1)
            repeats = (grams[..., :-1] == ids[:, None, ids.shape[1] - n + 1 :]).all(2)
            scores = scores.scatter_add(1, grams[..., -1], torch.where(repeats, -torch.inf, 0))
        return scores.index_fill(1, ids.new_tensor(self.suppress_tokens), -torch.inf)


class Reader:
    """A model partway through some texts."""

    def __init__(self, model: Answerer, ids: Tensor, padding: Tensor, seen: Any, room: int) -> None:
        self.model, self.ids, self.seen, self.start = model, ids, seen, 0
        cache = KVCache.empty(model.config, len(ids), ids.shape[1] + room, next(model.parameters()))
        self.cache = cache._replace(padding=padding if padding.any() else None)

    def logits(self) -> Tensor:
        hidden = self.model.decode(self.ids, self.seen, self.start, self.cache.upto(end := self.ids.shape[1]))
        self.start = end
        return self.model.get_submodule(self.model.head)(hidden[:, -1]).float()

    def append(self, tokens: Tensor, parents: Tensor | None = None) -> None:
        """Row i goes on from the row `parents[i]`, with `tokens[i]`."""
        if parents is not None:
            layers = [LayerCache(keys[parents], values[parents]) for keys, values, _ in self.cache.layers]
            padding = None if self.cache.padding is None else self.cache.padding[parents]
            self.ids, self.cache = self.ids[parents], KVCache(layers, 0, padding)
        self.ids = torch.cat([self.ids, tokens[:, None]], 1)


def tokens(
    reader: Reader, rules: Rules, uniform: Callable[[], Tensor], temperature: float, top_k: int | None
) -> Iterator[list[list[int]]]:
    """Yields each row's tokens so far, after each step. A row's end token is its last. `uniform` draws [B] in 0..1."""
    answers: list[list[int]] = [[] for _ in reader.ids]
    going = set(range(len(answers)))
    for step in range(rules.max_new_tokens):
        reader.append(drawn := sample(rules.apply(reader.logits(), reader.ids, step), uniform(), temperature, top_k))
        for row, token in enumerate(drawn.tolist()):
            answers[row] += [token] * (row in going)
            going -= {row} if token in rules.eos_token_id else set()
        yield answers
        if not going:
            return


def beam_search(reader: Reader, rules: Rules) -> list[list[int]]:
    """For each prompt, the best of the ended beams, by log-probability over length to the power `length_penalty`."""
    (B, prompt), n, device = reader.ids.shape, rules.num_beams, reader.ids.device
    ended: list[list[tuple[float, list[int]]]] = [[] for _ in range(B)]  # each prompt's best n, the best first
    going, totals = set(range(B)), torch.zeros(B, 1, device=device)
    ends = reader.ids.new_tensor(rules.eos_token_id)
    for step in range(rules.max_new_tokens):
        scores = rules.apply(reader.logits().log_softmax(1), reader.ids, step)
        (V, beams), length = (scores.shape[1], totals.shape[1]), (step + 1) ** rules.length_penalty
        # Enough candidates that n go on, even if every beam's best is to end.
        best, flat = (totals[..., None] + scores.view(B, beams, V)).flatten(1).topk(min((1 + len(ends)) * n, V))
        parents, drawn = flat // V + torch.arange(B, device=device)[:, None] * beams, flat % V
        ending = torch.isin(drawn, ends) | (step == rules.max_new_tokens - 1)
        for row, rank in (ending & best.isfinite())[:, :n].nonzero().tolist():
            if row in going:
                answer = [*reader.ids[parents[row, rank], prompt:].tolist(), int(drawn[row, rank])]
                ended[row] = sorted([*ended[row], (float(best[row, rank]) / length, answer)], reverse=True)[:n]
        totals, kept = best.masked_fill(ending, -torch.inf).topk(min(n, V))
        hopes = (totals[:, 0] / length).tolist()
        going -= {r for r in going if len(ended[r]) == n and (rules.early_stopping or hopes[r] <= ended[r][-1][0])}
        if not going:
            break
        reader.append(drawn.gather(1, kept).flatten(), parents.gather(1, kept).flatten())
    return [found[0][1] if found else [] for found in ended]


def left_padded(rows: list[list[int]], filler: int) -> tuple[Tensor, Tensor]:
    """ids [B, T], and how many of each row's are padding."""
    padding = [max(map(len, rows)) - len(row) for row in rows]
    ids = [F.pad(torch.tensor(row), (n, 0), value=filler) for row, n in zip(rows, padding, strict=True)]
    return torch.stack(ids), torch.tensor(padding)
