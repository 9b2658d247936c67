"""Generate each frame of a `Dynamics` in a few MaskGIT passes, instead of one autoregressive pass per code.

The model must have been trained with masked prediction. Attention is block-causal: a frame's tokens attend to each
other, and to everything before the frame.

A frame's keys and values therefore change whenever more of its codes are filled in. Each pass writes the unfinished
frame to the same free slots of the KV cache, over those of the pass before. The finished frame has to be run once more
for its final keys and values. It is left pending, and goes in with the next frame's first pass, which saves a pass.
A model with a reward head runs it at once instead, to get the reward.

Shapes are those of dynamics.py.
"""

import torch
from torch import Tensor

from . import maskgit
from .dynamics import Dynamics, Sampler, mask_embeddings


class MaskedSampler(Sampler):
    """A `Sampler` that takes `passes` forward passes per frame. `noise` is as in `maskgit.decode`."""

    def __init__(self, dynamics: Dynamics, passes: int, noise: float) -> None:
        super().__init__(dynamics)
        self.passes = passes
        self.noise = noise
        # In each pass, a position takes one random number to sample its code, and one for the noise on its confidence.
        self.draws_a_frame = passes * 2 * self.layout.frame_tokens

    def next_frame(
        self, past: Sampler.Past, action: Tensor | None, uniform: Tensor, temperature: float, top_k: int | None
    ) -> tuple[Tensor, Tensor | None, Sampler.Past]:
        """Sample the frame that `action` leads to. The arguments and results are those of `Sampler.next_frame`."""
        B = len(past.unread)
        N = self.layout.frame_tokens
        mask_code = self.layout.mask - self.layout.context_codes  # maskgit.decode works on codes, not on token ids

        action_embedding = None
        if self.action_linear is not None:
            action_embedding = self.action_linear(action)  # [B, W]
        mask_id = torch.full((), self.layout.mask, device=past.last.device)
        mask_token = self.transformer.embed_tokens(mask_id)  # [W]
        masked_inputs = mask_embeddings(mask_token, past.last, action_embedding)  # [B, N, W]

        def logits_of(codes: Tensor) -> Tensor:
            """Run one pass over the partly masked `codes` [B, N], and return their logits [B, N, D]."""
            nonlocal past
            embeddings = self.transformer.embed_tokens(codes + self.layout.context_codes)
            embeddings = torch.where(codes[..., None] == mask_code, masked_inputs, embeddings)
            x = torch.cat([self.opening(past, action), embeddings], dim=1)
            hidden, past = self.read(past, x)
            # Rewind over this frame and its separator, so that they are overwritten. What was pending stays cached.
            past = past._replace(length=past.length - (1 + N))
            return self.head(hidden[:, -N:])

        all_masked = torch.full((B, N), mask_code, device=uniform.device)
        uniform = uniform.unflatten(0, (self.passes, 2, N)).mT  # [passes, 2, B, N]
        noise = 0.0 if temperature == 0 else self.noise  # greedy decoding must be deterministic
        after_each_pass = list(maskgit.decode(logits_of, all_masked, mask_code, uniform, temperature, top_k, noise))
        codes = after_each_pass[-1]
        rewards, past = self.read_frame(past, action, codes)
        return codes, rewards, past

    def read_frame(
        self, past: Sampler.Past, action: Tensor | None, codes: Tensor
    ) -> tuple[Tensor | None, Sampler.Past]:
        """Append a frame whose `codes` [B, N] are known. Return its rewards [B] and the new state.

        A frame's tokens attend to each other, so they can only be run together: the whole frame becomes pending.
        """
        past = self.caught_up(past)
        embeddings = self.transformer.embed_tokens(codes + self.layout.context_codes)  # [B, N, W]
        pending = torch.cat([self.opening(past, action), embeddings], dim=1)  # [B, 1 + N, W]
        past = past._replace(unread=pending, last=embeddings)
        return self.close(past)

    def visible(self, positions: Tensor) -> Tensor | None:
        """Return the block-causal attention mask [T, T] of the tokens at `positions` [T]."""
        return self.layout.visible(positions)
