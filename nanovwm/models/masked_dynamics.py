"""Masked prediction, as in MaskGIT: a dynamics model that fills in a frame in a few passes, not one for each code.

The weights and the token sequence are those of dynamics.py. Training hides some of each frame's codes, and each masked
position predicts its own token. Attention is block-causal: a frame's tokens attend to each other, and to everything
before the frame.

In generation a frame's keys and values therefore change whenever more of its codes are filled in. Each pass writes the
unfinished frame to the same free slots of the KV cache, and one more pass writes the finished frame over them.

Shapes are those of dynamics.py.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from . import maskgit
from .dynamics import Dynamics, Past, Prediction, Sampler, TokenLayout


class MaskedDynamics(Dynamics):
    def forward(self, ids: Tensor, actions: Tensor | None = None, masked: Tensor | None = None) -> Prediction:
        """Predict the codes that `masked` (bool [B, F, N]) hides, by default all. Only they count in the loss."""
        layout = self.layout
        context_length = layout.length(0)
        x = self.llm.model.embed_tokens(ids)  # [B, L, W]
        context = x[:, :context_length]
        future = layout.by_frame(x)  # [B, F, 1 + N, W]
        if masked is None:
            masked = torch.ones_like(future[:, :, 1:, 0], dtype=torch.bool)

        # Shift by one frame, so that each future frame lines up with the frame before it.
        last_context_frame = pooled(context[:, -layout.context_tokens :], layout)  # [B, N, W]
        earlier_frames = future[:, :-1, 1:]  # [B, F - 1, N, W], without their separators
        previous = torch.cat([last_context_frame[:, None], earlier_frames], dim=1)
        mask_token = self.llm.model.embed_tokens(torch.tensor(mask_id(layout), device=x.device))  # [W]
        replacements = masked_inputs(self, mask_token, previous, actions)  # [B, F, N, W]

        # Pad both from N to 1 + N, for the separator. It is never masked.
        replacements = F.pad(replacements, (0, 0, 1, 0))
        is_masked = F.pad(masked, (1, 0))
        future = torch.where(is_masked[..., None], replacements, future)
        x = torch.cat([context, future.flatten(1, 2)], dim=1)
        x = self.add_actions(x, actions, first=context_length)

        positions = torch.arange(ids.shape[1], device=ids.device)
        hidden = self.llm.model(x, attention_mask=block_causal_mask(positions, layout))  # [B, L, W]
        logits = self.llm.lm_head(layout.targets(hidden))  # each position predicts its own token
        return self.prediction(logits, hidden, actions)._replace(scored=is_masked.flatten(1)[:, 1:])


class MaskedSampler(Sampler):
    """A `Sampler` that fills in a frame in `passes` forward passes. `noise` is as in `maskgit.decode`."""

    def __init__(self, dynamics: Dynamics, passes: int, noise: float) -> None:
        super().__init__(dynamics)
        self.passes = passes
        self.noise = noise
        # In each pass, a position takes one random number to sample its code, and one for the noise on its confidence.
        self.noise_size = passes * 2 * self.layout.frame_tokens

    def next_frame(
        self, past: Past, action: Tensor | None, uniform: Tensor, temperature: float, top_k: int | None
    ) -> tuple[Tensor, Tensor | None, Past]:
        B, N, _ = past.last_frame.shape
        mask_code = mask_id(self.layout) - self.layout.context_codes  # maskgit.decode works on codes, not on token ids
        all_masked = torch.full((B, N), mask_code, device=uniform.device)
        replacements = masked_inputs(self.dynamics, self.embed_codes(all_masked), past.last_frame, action)
        separator = self.embed_separator(past, action)

        def logits_of(codes: Tensor) -> Tensor:
            """Run one pass over the partly masked `codes` [B, N], and return their logits [B, N, D]."""
            embeddings = torch.where(codes[..., None] == mask_code, replacements, self.embed_codes(codes))
            hidden, _ = self.read(past, torch.cat([separator, embeddings], dim=1))
            return self.head(hidden[:, 1:])

        uniform = uniform.unflatten(0, (self.passes, 2, N)).mT  # [passes, 2, B, N]
        noise = 0.0 if temperature == 0 else self.noise  # greedy decoding must be deterministic
        *_, codes = maskgit.decode(logits_of, all_masked, mask_code, uniform, temperature, top_k, noise)
        past = self.read_frames(past, None if action is None else action[:, None], codes[:, None])
        assert past.readout is not None
        return codes, past.readout.rewards, past

    def prefill(self, context: Tensor) -> Past:
        last_context_frame = self.transformer.embed_tokens(context[:, -1])  # [B, M, W]
        return super().prefill(context)._replace(last_frame=pooled(last_context_frame, self.layout))

    def attention_mask(self, positions: Tensor) -> Tensor | None:
        return block_causal_mask(positions, self.layout)


def mask_id(layout: TokenLayout) -> int:
    """Return the mask token's id. The context separator never occurs in a future frame, so it serves as that too."""
    return layout.context_separator


def masked_inputs(dynamics: Dynamics, mask_token: Tensor, previous: Tensor, actions: Tensor | None) -> Tensor:
    """Return the input embeddings [..., N, W] of masked positions.

    Each is the sum of the mask token's embedding, the embedding at the same position in the `previous` frame
    [..., N, W], and that of any `actions` [..., A]. Training masks all frames at once, so attention sees only part of
    the previous frame. `previous` is unmasked, as it is when generating, and says nothing of this frame's own codes.
    Adding it here lets one forward pass train on every frame.
    """
    embeddings = mask_token + previous
    if dynamics.action_linear is None or actions is None:
        return embeddings
    action_embeddings = dynamics.action_linear(actions.to(previous.dtype)).to(previous.dtype)  # [..., W]
    return embeddings + action_embeddings[..., None, :]


def pooled(frame: Tensor, layout: TokenLayout) -> Tensor:
    """Average-pool a context frame's embeddings [B, M, W] to [B, N, W], to serve as the first previous frame."""
    columns = layout.frame_columns or math.isqrt(layout.frame_tokens)
    patch = math.isqrt(layout.context_tokens // layout.frame_tokens)
    patches = frame.unflatten(1, (-1, patch, columns, patch))
    means = patches.mean(dim=(2, 4))  # [B, rows, columns, W]
    return means.flatten(1, 2)


def block_causal_mask(positions: Tensor, layout: TokenLayout) -> Tensor:
    """Return the attention mask, bool [T, T], of the tokens at `positions`. [i, j] is true if i attends to j.

    A token attends to its own block and to all earlier ones. Each context token is a block by itself, and each future
    frame with its separator is one block.
    """
    context_length = layout.length(0)
    frame_index = (positions - context_length) // (1 + layout.frame_tokens)
    block = torch.where(positions < context_length, positions, context_length + frame_index)  # [T]
    return block <= block[:, None]
