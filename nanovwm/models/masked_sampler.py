"""Draw a frame of a `Dynamics` in a few MaskGIT passes, in place of one pass a code.

A frame's tokens all see each other, and the frames before. Each pass writes its half-finished frame to the same free
slots of the cache. The finished frame takes their place during the next frame's first pass, which saves one.

Shapes are those of dynamics.py.
"""

import torch
from torch import Tensor

from . import maskgit
from .dynamics import Dynamics, Sampler, mask_embeddings


class MaskedSampler(Sampler):
    def __init__(self, dynamics: Dynamics, passes: int, noise: float) -> None:
        super().__init__(dynamics)
        self.passes, self.noise = passes, noise
        self.draws_a_frame = passes * 2 * self.layout.frame_tokens

    def next_frame(
        self, past: Sampler.Past, action: Tensor | None, uniform: Tensor, temperature: float, top_k: int | None
    ) -> tuple[Tensor, Tensor | None, Sampler.Past]:
        N, mask_id = self.layout.frame_tokens, self.layout.mask - self.layout.context_codes
        pushes = None if self.action_linear is None else self.action_linear(action)
        hidden_as = mask_embeddings(self.transformer.embed_tokens.weight[self.layout.mask], past.last, pushes)

        def logits(codes: Tensor) -> Tensor:
            nonlocal past
            known = self.transformer.embed_tokens(codes + self.layout.context_codes)
            x = torch.where(codes[..., None] == mask_id, hidden_as, known)
            hidden, after = self.read(past, torch.cat([self.opening(past, action), x], 1))
            past = after._replace(length=after.length - 1 - N)
            return self.head(hidden[:, -N:])

        blank = torch.full((len(past.unread), N), mask_id, device=uniform.device)
        uniform, noise = uniform.unflatten(0, (self.passes, 2, N)).mT, self.noise if temperature else 0.0
        *_, codes = maskgit.decode(logits, blank, mask_id, uniform, temperature, top_k, noise)
        return codes, *self.read_frame(past, action, codes)

    def read_frame(
        self, past: Sampler.Past, action: Tensor | None, codes: Tensor
    ) -> tuple[Tensor | None, Sampler.Past]:
        past, x = self.caught_up(past), self.transformer.embed_tokens(codes + self.layout.context_codes)
        return self.close(past._replace(unread=torch.cat([self.opening(past, action), x], 1), last=x))

    def visible(self, positions: Tensor) -> Tensor | None:
        return self.layout.visible(positions)
