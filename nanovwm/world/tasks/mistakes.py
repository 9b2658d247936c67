"""Scheduled sampling: corrupt some of the dynamics model's input codes, and keep the targets true.

With teacher forcing a model only ever sees true frames, so it has no idea what to do once a rollout has gone slightly
wrong, and it goes further wrong. Two kinds of corruption teach it to recover:

- Its own samples replace some whole frames (Bengio et al., 2015). These are the errors that it really makes. They
  cost one more forward pass, without gradients.
- Random codes replace a few single codes. That teaches it to keep objects whole, but much of it costs accuracy.

Shapes: B clips, F future frames, N codes per frame, L tokens per clip, D the size of the dynamics codebook.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...models.dynamics import TokenLayout
from ...models.llama import sample
from ...models.one_pass import Digits, FrameDistribution

TEMPERATURE = 1.2  # a little worse than a rollout's samples, since a rollout's errors also add up
KEEP = -1.0


class Mistakes(NamedTuple):
    own_samples: float  # the fraction of the frames that are the model's own samples
    random_codes: float  # each clip picks a rate of random codes from 0 to this
    size: int  # the random numbers that sample a frame: N, or more for a one-pass model

    def choose(self, rng: np.random.Generator, frames: int) -> Tensor:
        """Return one clip's noise [F, size, 2]: a uniform number for each code that is replaced, and else KEEP.

        Channel 0 is for own samples, and channel 1 for random codes.
        """
        noise = rng.random((frames, self.size, 2), np.float32)
        noise[rng.random(frames) >= self.own_samples, :, 0] = KEEP
        rate = rng.random() * self.random_codes
        noise[rng.random((frames, self.size)) >= rate, 1] = KEEP
        return torch.from_numpy(noise)


@torch.no_grad()
def with_own_samples(
    model: Any, layout: TokenLayout, ids: Tensor, actions: Tensor, uniform: Tensor, given: int, maskgit: bool
) -> Tensor:
    """Return `ids` [B, L] with samples where `uniform` [B, F, N] isn't KEEP, but not in the first `given` frames.

    One pass samples all the codes at once, each from the true ones before it (with `maskgit`, from the frame before).
    """
    context, future = layout.split(ids)
    replaced = uniform != KEEP
    replaced[:, :given] = False  # the model isn't trained to predict those
    prediction = model(ids, actions, replaced) if maskgit else model(ids, actions)
    logits = layout.code_logits(prediction.logits)  # [B, F, N, D]
    torch.clear_autocast_cache()  # its weights were cast without gradients, and the training pass must not reuse them

    samples = sample(logits[replaced], uniform[replaced], TEMPERATURE, top_k=None)
    return layout.join(context, future.masked_scatter(replaced, samples))


@torch.no_grad()
def with_own_frames(
    model: Any, digits: Digits, layout: TokenLayout, ids: Tensor, actions: Tensor, uniform: Tensor, given: int
) -> Tensor:
    """`with_own_samples` for a one-pass model, whose `uniform` is [B, F, 1 + its digits]."""
    context, future = layout.split(ids)
    replaced = uniform[..., 0] != KEEP  # [B, F]
    replaced[:, :given] = False
    distribution = FrameDistribution(*(part[replaced] for part in model(ids, actions).logits))
    torch.clear_autocast_cache()
    future[replaced] = digits.codes(distribution.sample(uniform[replaced], TEMPERATURE, digits.levels))
    return layout.join(context, future)


def with_random_codes(layout: TokenLayout, ids: Tensor, uniform: Tensor) -> Tensor:
    """Return `ids` [B, L] with a random code of the grid wherever `uniform` [B, F, N or more] isn't KEEP."""
    context, future = layout.split(ids)
    uniform = F.pad(uniform[..., : layout.frame_tokens - layout.keypoints], (0, layout.keypoints), value=KEEP)
    random_codes = (uniform * layout.dynamics_codes).long().clamp(max=layout.dynamics_codes - 1)
    return layout.join(context, torch.where(uniform == KEEP, future, random_codes))
