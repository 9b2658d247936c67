"""The interface that every LLM and VLM (vision-language model) here has, and the layers that several of them share.

A model runs in two stages. `encode_media` encodes a batch's images, once. `decode` then runs the language model, over
the whole text in training or a step at a time with a KV cache in generation. Images reach the text in one of three
ways:

- Their features replace the embeddings of placeholder tokens: smolvlm.py, fuyu.py.
- Gated cross-attention layers attend to them, as in Flamingo: otter.py, idefics.py.
- An encoder reads them with the prompt, and the decoder cross-attends to its output: florence.py.

Shapes: B rows, T tokens, W width, N images (or tiles, or patches), U distinct media, F of the N per medium, M media per
row, H heads, D head size.
"""

from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..models.llama import KVCache, LlamaConfig, attend_with_mask

Tensors = TypeVar("Tensors", bound=tuple)


class Media(NamedTuple):
    """The images of a batch. A medium is what one place in a text refers to: an image's tiles or patches, or a video.

    Rows refer to media by index, so an image that several rows show is stored once and encoded once.
    """

    pixels: Tensor  # [N, ...] normalised
    members: Tensor  # [U, F] each medium's indices into `pixels`, padded with -1
    shown: Tensor  # [B, M] each row's indices into `members`, padded with -1
    prompts: Tensor  # [B, P] token ids for an encoder, padded with -1. P is 0 for a decoder-only model


class LanguageModel(nn.Module):
    """The base class of LLMs and VLMs. A subclass implements `decode`, and `encode_media` if it takes images."""

    config: LlamaConfig  # the decoder's sizes, even where it is not a LLaMA
    table: str  # the name of the token embedding, which differs between checkpoints
    head: str = "lm_head"  # the name of the output head
    needs_media: bool = False  # whether `decode` needs the result of `encode_media` even for a text with no image

    def encode_media(self, media: Media) -> Any:
        """Encode the images, and return whatever `decode` needs of them."""

    def decode(self, ids: Tensor, encoded: Any, start: int = 0, cache: KVCache | None = None) -> Tensor:
        """Return the hidden states [B, T - start, W] of `ids[:, start:]`.

        `ids` [B, T] is all the text so far, and `cache` holds the tokens before `start`. `encoded` is the result of
        `encode_media`. After the prefill, each row may have become several adjacent rows, as in beam search, which
        share its part of `encoded`.
        """
        raise NotImplementedError

    def embed(self, ids: Tensor, start: int) -> tuple[Tensor, Tensor]:
        """Return the embeddings [B, T - start, W] of the tokens from `start` on, and their positions [T - start]."""
        embedding = self.get_submodule(self.table)
        x = embedding(ids[:, start:])
        positions = torch.arange(start, ids.shape[1], device=ids.device)
        return x, positions

    def forward(self, ids: Tensor, media: Media, scored: Tensor | None = None) -> Tensor:
        """Return the logits [B, T, vocabulary], or [S, vocabulary] if `scored` [S] gives indices into the B·T tokens.

        The head is a large matrix, so training runs it only on the tokens that carry loss.
        """
        encoded = self.encode_media(media)
        hidden = self.decode(ids, encoded)  # [B, T, W]
        if scored is not None:
            hidden = hidden.flatten(0, 1)[scored]  # [S, W]
        head = self.get_submodule(self.head)
        return head(hidden)


def to_model(tensors: Tensors, model: nn.Module) -> Tensors:
    """Return a named tuple of tensors, such as `Media`, on the model's device, with its floats in the model's dtype."""
    parameter = next(model.parameters())
    moved = []
    for tensor in tensors:
        dtype = parameter.dtype if tensor.is_floating_point() else tensor.dtype
        moved.append(tensor.to(parameter.device, dtype))
    return type(tensors)(*moved)


def make_head(config: LlamaConfig) -> nn.Linear:
    return nn.Linear(config.hidden_size, config.vocab_size, bias=False)


def group(**modules: nn.Module) -> Any:
    """Return a container of `modules`, for a level of a checkpoint's tensor names that needs no class of its own."""
    return nn.ModuleDict(modules)


def features_in_text_order(features: Tensor, media: Media) -> Tensor:
    """Return `features` [N, ..., W] as one vector per placeholder token [K, W], in the text's order, row after row."""
    shown = media.shown[media.shown >= 0]  # every row's media, without the padding
    members = media.members[shown]  # [len(shown), F]
    indices = members[members >= 0]
    return features[indices].flatten(0, -2)


def fill_placeholders(x: Tensor, placeholders: Tensor, vectors: Tensor) -> Tensor:
    """Return the embeddings `x` [B, T, W] with `vectors` [K, W] at the K places where `placeholders` [B, T] is true."""
    return x.masked_scatter(placeholders[..., None], vectors.to(x.dtype))


def cross_attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the non-causal attention [B·n, T, H·D] of `q` [B·n, T, H, D] over `k` and `v` [B, L, H, D].

    `mask` is a boolean attention mask, [B, n·T, L] or [B, 1, L]. n is 1, except in beam search: there the queries of
    a prompt's n beams are laid end to end, so that its keys and values need no copying.
    """
    rows, T, H, D = q.shape
    q = q.reshape(len(k), -1, H, D).transpose(1, 2)  # [B, H, n·T, D]
    k = k.transpose(1, 2)
    v = v.transpose(1, 2)
    if mask is None:
        y = F.scaled_dot_product_attention(q, k, v)  # [B, H, n·T, D]
    else:
        y = attend_with_mask(q, k, v, mask[:, None])  # the same mask for every head
    return y.transpose(1, 2).reshape(rows, T, -1)


class CrossAttentionInputs(NamedTuple):
    """What the gated cross-attention layers attend to. It is computed once per forward pass, for all of them."""

    latents: Tensor  # [B, M·L, width] the L latents of each of a row's media
    mask: Tensor  # [B, n·T, M·L] the attention mask
    has_medium: Tensor  # [B·n, T, 1] false for a token with no medium, whose attention output must be zeroed


def cross_attention_inputs(latents: Tensor, shown: Tensor, medium: Tensor) -> CrossAttentionInputs:
    """Return each row's latents, and a mask that lets each token attend to one medium only.

    `latents` is [U, L, width], and `shown` [B, M] is as in `Media`. `medium` [B·n, T] says which of its row's media
    each token attends to, counting from 0. It is -1 for none.
    """
    B, M = shown.shape
    L = latents.shape[1]
    attends = medium.reshape(B, -1, 1) == torch.arange(M, device=shown.device)  # [B, n·T, M]
    attends = attends & (shown[:, None] >= 0)  # never to padding
    has_medium = attends.any(dim=2, keepdim=True)  # [B, n·T, 1]
    # A softmax over nothing is undefined. So a token with no medium attends to everything, and its output is zeroed.
    mask = (attends | ~has_medium).repeat_interleave(L, dim=2)  # [B, n·T, M·L]
    row_latents = latents[shown].flatten(1, 2)  # [B, M·L, width]
    return CrossAttentionInputs(row_latents, mask, has_medium.view(*medium.shape, 1))
