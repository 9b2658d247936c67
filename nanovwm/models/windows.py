"""How a rollout goes on past the horizon, in constant memory.

The transformer was trained on a context followed by `horizon` predicted frames, and knows no positions beyond those.
So a long rollout is a series of windows, each with a new KV cache. There are two ways to begin the next one.

Renew: the latest frames become the new context. Every model can do this. But predicted frames must be decoded to
pixels and encoded again, so errors compound, and after some tens of frames objects melt.

Slide: keep the real context, and carry the latest frames over as codes. The model must have been trained for it, with
contexts from anywhere in the episode. It then takes only their looks from the context: colours, textures, background.
Where things are now, it reads from the first C frames after the context. Those are given, not predicted, and get a zero
action. With C = 1, a horizon of 8 and an overlap of 3:

                     context   given   the horizon's 8 frames
    first window       [0]      [0]     1   2   3  4 ...  8      frame 0 is in both, as two kinds of codes
    second window      [0]      [6]    [7] [8]  9 10 ... 14      the last 3 frames are carried over
    age                          0      1   2   3  4 ...  8

A window's age is how many of the horizon's frames it holds, so after sliding it starts at overlap - C. A sliding model
still renews when its latest frames are real ones, which bring no errors. That is how it follows a moving camera. It
then encodes the frames that it carries over again, so it never forgets how things were moving.

Contexts can be reset one by one, so each has an age of its own. `chosen` is always an array of contexts' indices.

Shapes: B contexts, S samples of each, R = B·S rows (a context's samples are adjacent), C context frames, K frames that
are remembered, N codes per frame, A inputs of the action layer. Rows that are still alike share one entry of a tensor,
so a leading size of "≤ R" divides R, and `repeat_rows` expands it.
"""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .compressive_vq import CompressiveVQ
from .context import Context, repeat_rows, replace_rows
from .dynamics import Past, Sampler


@dataclass(frozen=True)
class Window:
    """All that is needed to begin a new KV cache. Its methods return a new one, so forks can share it."""

    horizon: int
    overlap: int  # the frames that a sliding model carries over, and 0 for any other model
    goal_frames: int  # 1 if the first context frame is a goal, which renewing leaves in its place; else 0
    samples: int  # S
    capacity: int  # the age that the KV cache has room for. It is below the horizon only to save memory
    ages: np.ndarray  # [B] how many of the horizon's frames each context has used
    context: Context
    # The latest frames, newest last.
    codes: Tensor  # [≤ R, K, N]
    actions: Tensor  # [≤ R, K, A] those that led to them
    pixels: tuple[Tensor | None, ...] = ()  # of the last K: [≤ R, 3, H, W], or None where a frame wasn't decoded
    observed: int = 0  # how many of the last frames in a row were real ones

    @property
    def rows(self) -> int:
        return len(self.ages) * self.samples

    @property
    def context_frames(self) -> int:
        return self.context.frames.shape[1]

    @property
    def given_frames(self) -> int:
        """The frames that a window of age 0 holds after its context."""
        return self.context_frames if self.overlap else 0

    @property
    def room(self) -> int:
        """The frames that the KV cache can hold after the context."""
        return self.given_frames + self.capacity

    def advanced(self, codes: Tensor, action: Tensor, pixels: Tensor | None, is_real: bool) -> "Window":
        """Return the window after one more frame, with its `codes` [R, N], its `action` [R, A] and any `pixels`."""
        return replace(
            self,
            ages=self.ages + 1,
            codes=torch.cat([repeat_rows(self.codes, self.rows)[:, 1:], codes[:, None]], dim=1),
            actions=torch.cat([repeat_rows(self.actions, self.rows)[:, 1:], action[:, None]], dim=1),
            pixels=(*self.pixels, pixels)[-self.codes.shape[1] :],
            observed=self.observed + 1 if is_real else 0,
        )

    def due(self, frames: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the contexts that must renew, and those that must slide, before `frames` more will fit."""
        is_due = self.ages + frames > self.horizon
        # A window younger than C frames may have been reset since those frames were observed.
        has_real_frames = np.minimum(self.observed, self.ages) >= self.context_frames
        can_slide = ~has_real_frames & (self.overlap > 0)
        return np.flatnonzero(is_due & ~can_slide), np.flatnonzero(is_due & can_slide)

    def slid(self, chosen: np.ndarray, frames: int) -> "Window":
        """Return the window in which `chosen` keep only their last `overlap` frames: fewer, if `frames` need room."""
        ages = self.ages.copy()
        ages[chosen] = min(self.overlap - self.given_frames, self.horizon - frames)
        return replace(self, ages=ages)

    def renewed(self, tokenizer: CompressiveVQ, chosen: np.ndarray, frames: int) -> "Window":
        """Return the window in which `chosen` have their latest frames as their context, and room for `frames`."""
        if self.overlap:
            return self._renewed_from_real_frames(tokenizer, chosen, frames)
        by_context = (len(self.ages), self.samples)
        real_frames = self.context_frames - self.goal_frames
        latest = []
        for index in range(-min(len(self.pixels), real_frames), 0):
            pixels = self.pixels[index]
            if pixels is None:
                pixels = self.context.decode(tokenizer, repeat_rows(self.codes[:, index], self.rows))
            latest.append(repeat_rows(pixels, self.rows))
        new = torch.stack(latest, dim=1).unflatten(0, by_context)  # [B, S, at most C, 3, H, W]
        old = repeat_rows(self.context.frames, self.rows).unflatten(0, by_context)  # [B, S, C, 3, H, W]

        contexts = []
        for b in chosen:
            # A young window has too few frames of its own, so its old context fills the gap.
            count = min(int(self.ages[b]), real_frames)
            goal = old[b, :, : self.goal_frames]
            kept = old[b, :, self.goal_frames + count :]
            contexts.append(torch.cat([goal, kept, new[b, :, len(latest) - count :]], dim=1))  # [S, C, 3, H, W]
        return self.restarted(tokenizer, chosen, torch.cat(contexts))

    def _renewed_from_real_frames(self, tokenizer: CompressiveVQ, chosen: np.ndarray, frames: int) -> "Window":
        """Carry over up to `overlap` real frames. The first C of them are the new context."""
        C = self.context_frames
        count = min(self.observed, int(self.ages[chosen].min()), self.overlap, C + self.horizon - frames)
        latest = [repeat_rows(pixels, self.rows) for pixels in self.pixels[-count:] if pixels is not None]
        rows = self.rows_of(chosen)
        window = self.restarted(tokenizer, chosen, torch.stack(latest[:C], dim=1)[rows])

        codes = repeat_rows(window.codes, self.rows)  # [R, K, N]
        for pixels in latest[C:]:
            newest = window.context.encode(tokenizer, pixels)[:, None]
            codes = codes.index_copy(0, rows, torch.cat([codes[:, 1:], newest], dim=1)[rows])
        ages = window.ages.copy()
        ages[chosen] = count - C
        return replace(window, ages=ages, codes=codes, actions=repeat_rows(self.actions, self.rows))

    def restarted(self, tokenizer: CompressiveVQ, chosen: np.ndarray, frames: Tensor) -> "Window":
        """Return the window in which `chosen` have new `frames` [..., C, 3, H, W]: one context each, or one a row."""
        context = Context.of(tokenizer, frames.clone())
        codes, actions = first_frames(tokenizer, context, self.overlap, self.actions.shape[2])
        if not self.is_all(chosen):
            rows = self.rows_of(chosen)
            context = self.context.with_rows(tokenizer, self.rows, rows, context)
            codes = replace_rows(self.codes, self.rows, rows, codes)
            actions = replace_rows(self.actions, self.rows, rows, actions)
        ages = self.ages.copy()
        ages[chosen] = 0
        return replace(self, ages=ages, context=context, codes=codes, actions=actions)

    def prefill(self, sampler: Sampler) -> Past:
        """Return a new decode state for all rows, which must be of one age."""
        past = self.context.prefilled or sampler.prefill(self.context.codes)
        contexts = len(self.context.codes)
        if not self.overlap:
            return sampler.extend(past, self.rows // contexts, self.room)

        self.context.prefilled = past
        carried = self.given_frames + int(self.ages[0])
        alike = self.rows // len(self.codes)  # rows with the same frames: they are run once, and then forked
        past = sampler.extend(past, len(self.codes) // contexts, self.room if alike == 1 else carried)
        past = self._read_latest(sampler, past, self.codes, self.actions, carried)
        return past if alike == 1 else sampler.fork(past, alike, self.room)

    def splice(self, sampler: Sampler, past: Past, chosen: np.ndarray) -> Past:
        """Return `past` with a new decode state for `chosen`, which must be of one age. The other rows go on."""
        if self.is_all(chosen):
            return self.prefill(sampler)
        rows = self.rows_of(chosen)
        fresh = sampler.prefill(repeat_rows(self.context.codes, self.rows)[rows])
        if self.overlap:
            carried = self.given_frames + int(self.ages[chosen[0]])
            codes = repeat_rows(self.codes, self.rows)[rows]
            actions = repeat_rows(self.actions, self.rows)[rows]
            fresh = self._read_latest(sampler, sampler.extend(fresh, 1, carried), codes, actions, carried)
        return sampler.splice(past, rows, fresh, self.room)

    def _read_latest(self, sampler: Sampler, past: Past, codes: Tensor, actions: Tensor, count: int) -> Past:
        """Run the last `count` of the frames `codes` into `past`. They can't keep their keys, since they have moved."""
        actions = actions[:, -count:].clone()
        actions[:, : self.given_frames] = 0
        return sampler.read_frames(past, actions, codes[:, -count:])

    def is_all(self, chosen: np.ndarray) -> bool:
        return np.array_equal(chosen, np.arange(len(self.ages)))

    def rows_of(self, chosen: np.ndarray) -> Tensor:
        """Return the indices of the rows of all samples of the `chosen` contexts."""
        rows = chosen[:, None] * self.samples + np.arange(self.samples)
        return torch.from_numpy(rows.ravel()).to(self.codes.device)


def first_frames(tokenizer: CompressiveVQ, context: Context, overlap: int, inputs: int) -> tuple[Tensor, Tensor]:
    """Return `Window.codes` and `Window.actions` before any step. A sliding model's end with the context's frames."""
    G, C, _ = context.codes.shape
    K = max(overlap, C)
    codes = context.codes.new_zeros(G, K, tokenizer.config.future_codes)  # fillers, which are never read
    if overlap:
        given = context.encode(tokenizer, context.frames.flatten(0, 1)).unflatten(0, (G, C))  # [G, C, N]
        codes = F.pad(given, (0, 0, K - C, 0))
    return codes, context.frames.new_zeros(G, K, inputs)
