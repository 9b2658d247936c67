"""What the models that answer in text share: they `see` pictures once, and then `decode` tokens.

A picture that several rows show is in a batch once, so it is encoded once.

Shapes: B rows, T tokens, W width, N pictures (or tiles, or patches), U media, F of the N to a medium, M media to a row.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...models.llama import KVCache, LlamaConfig, Transformer


class Media(NamedTuple):
    """A medium is what one place in a text stands for: a picture's tiles or patches, or a video's frames."""

    pixels: Tensor  # [N, ...] normalised
    members: Tensor  # [U, F] indices into the N, padded with -1
    shown: Tensor  # [B, M] indices into the U, likewise
    prompts: Tensor  # [B, P] ids for an encoder to read, likewise. A model without one has P = 0


class Answerer(nn.Module):
    config: LlamaConfig  # the decoder's sizes, whatever its kind
    table: str  # the names of the token embedding and of the output head
    head: str = "lm_head"
    needs_media: bool = False  # if `decode` must have seen something, though the text shows nothing

    def see(self, media: Media) -> Any:
        """All that `decode` needs of the pictures."""

    def decode(self, ids: Tensor, seen: Any, start: int = 0, cache: KVCache | None = None) -> Tensor:
        """The hidden states of `ids[:, start:]`. `ids` [B, T] is all the text so far; `cache` holds the rest of it.

        After the first call, each row may have become several adjacent ones, as in a beam search.
        """
        raise NotImplementedError

    def embed(self, ids: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """The new tokens' embeddings, and their positions."""
        return self.get_submodule(self.table)(ids[:, start:]), torch.arange(start, ids.shape[1], device=ids.device)

    def forward(self, ids: Tensor, media: Media, scored: Tensor | None = None) -> Tensor:
        """Logits [B, T, vocabulary]; or, to spare the head's work, [S, vocabulary] at the flat places `scored` [S]."""
        hidden = self.decode(ids, self.see(media))
        return self.get_submodule(self.head)(hidden if scored is None else hidden.flatten(0, 1)[scored])


class TextOnly(Answerer):
    table = "model.embed_tokens"

    def __init__(self, config: LlamaConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config, self.model, self.lm_head = config, Transformer(config, dropout), make_head(config)

    def decode(self, ids: Tensor, seen: None, start: int = 0, cache: KVCache | None = None) -> Tensor:
        return self.model(*self.embed(ids, start), cache)


def make_head(config: LlamaConfig) -> nn.Linear:
    return nn.Linear(config.hidden_size, config.vocab_size, bias=False)


def group(**modules: nn.Module) -> Any:
    """Modules under one name, where a checkpoint's names have a level that does nothing."""
    return nn.ModuleDict(modules)


def in_order(features: Tensor, media: Media) -> Tensor:
    """`features` [N, ..., W] as vectors [K, W], in the order of the placeholders that they fill, row after row."""
    members = media.members[media.shown[media.shown >= 0]]
    return features[members[members >= 0]].flatten(0, -2)


def spliced(x: Tensor, placeholders: Tensor, vectors: Tensor) -> Tensor:
    return x.masked_scatter(placeholders[..., None], vectors.to(x.dtype))


def cross_attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """`q` [B·n, T, H, D] to `k` and `v` [B, L, H, D], giving [B·n, T, H·D]. `visible` is [B, n·T or 1, L]."""
    stacked = q.reshape(len(k), -1, *q.shape[2:])
    mask = None if visible is None else visible[:, None]
    mixed = F.scaled_dot_product_attention(stacked.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask)
    return mixed.transpose(1, 2).reshape(*q.shape[:2], -1)


class Glance(NamedTuple):
    """Which medium each token attends to, in the models that cross-attend."""

    latents: Tensor  # [B, M·L, width]
    visible: Tensor  # [B, T, M·L]
    sighted: Tensor  # [B, T, 1], false where a token has no medium, so that its attention must count for nothing


def glance(latents: Tensor, shown: Tensor, medium: Tensor) -> Glance:
    """`latents` [U, L, width] of the media `shown` [B, M]. `medium` [B·n, T] counts a row's from 0, and -1 is none."""
    own = medium.reshape(len(shown), -1, 1) == torch.arange(shown.shape[1], device=shown.device)
    own = own & (shown[:, None] >= 0)
    sighted = own.any(2, keepdim=True)
    visible = (own | ~sighted).repeat_interleave(latents.shape[1], 2)  # a softmax needs something to be over
    return Glance(latents[shown].flatten(1, 2), visible, sighted.view(*medium.shape, 1))
