"""The token sequences of a batch of rollouts, and what happens to them at the horizon.

The transformer was trained on a context followed by `horizon` frames, and knows no positions beyond those. A rollout
of any length is therefore a series of windows, each with a new KV cache. There are two ways to begin the next window:

- Renew: the latest frames become the new context. Every model can do this. But predicted frames must be decoded to
  pixels and encoded again, so errors compound, and after some tens of frames objects melt.
- Slide: keep the context, and carry the latest frames over as codes (window.py). The model must have been trained for
  it. It still renews when the latest frames are real ones, which a moving camera needs.

Tensors and lists here are replaced, never changed in place, so a shallow copy is a safe fork. The one exception is the
unused end of the KV cache, which no fork reads.

Shapes: B contexts, S samples of each, R = B·S rows (a context's samples are adjacent), C context frames,
N codes per frame, A inputs of the action layer.
"""

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..models.dynamics import Sampler
from .codec import Codec
from .context import EncodedContext, repeat_rows
from .window import Window


class Sequences:
    """Begins from `frames` [B, C, 3, H, W], whose first `goal_frames` (0 or 1) are a goal that is never replaced.

    `overlap` is how many frames a sliding model carries over, and 0 for any other. The KV cache starts with room for
    `capacity` predicted frames, and grows to `horizon` if more come.
    """

    context: EncodedContext
    past: Sampler.Past  # the KV cache, with its length and its pending tokens

    def __init__(
        self,
        codec_and_sampler: tuple[Codec, Sampler],
        frames: Tensor,
        samples: int,
        *,
        horizon: int,
        capacity: int,
        overlap: int,
        goal_frames: int,
    ) -> None:
        self.codec, self.sampler = codec_and_sampler
        self.samples = samples
        self.horizon = horizon
        self.capacity = capacity
        self.overlap = overlap
        self.goal_frames = goal_frames
        self.context_frames = frames.shape[1]
        self.given_frames = self.context_frames if overlap else 0  # a sliding window begins with C frames of codes

        self.ages = np.zeros(len(frames), int)  # [B] how many of the horizon's frames each context has used
        # The last C steps, for renewing: frames [R, 3, H, W], or codes [R, N] if they weren't decoded.
        self.recent: list[Tensor] = []
        self.observed = 0  # how many of the last steps in a row were real frames
        self.window: Window | None = None  # for sliding
        self._restart_all(frames)

    def __getstate__(self) -> dict[str, Any]:
        """For pickle and deepcopy. The codec and the sampler can't be pickled, and the next `use` brings new ones."""
        context = copy.copy(self.context)
        del context.codec
        return vars(self) | {"codec": None, "sampler": None, "context": context}

    def __copy__(self) -> "Sequences":
        """A shallow copy, unlike a pickle, keeps them."""
        clone = object.__new__(Sequences)
        vars(clone).update(vars(self))
        return clone

    @property
    def rows(self) -> int:
        return len(self.ages) * self.samples

    def use(self, codec_and_sampler: tuple[Codec, Sampler]) -> None:
        """Go on with these. They are new ones if the model's weights have changed; the KV cache stays as it is."""
        codec, self.sampler = codec_and_sampler
        if codec is not self.codec:
            self.codec = codec
            self.context = EncodedContext(codec, self.context.frames, self.context.codes)

    def make_room(self) -> None:
        """Make sure that one more frame fits in every row."""
        self._next_window(due=self.ages == self.horizon, ahead=1)
        if self.ages.max() == self.capacity:  # it goes further than it was made for
            self.capacity = self.horizon
            self.past = self.sampler.fork(self.past, 1, self.given_frames + self.capacity)

    def record(self, codes: Tensor, action: Tensor | None, frames: Tensor | None, is_real: bool) -> None:
        """Note the frame that has just gone into `past`: its `codes` [R, N], `action` [R, A], and any pixels."""
        keep = self.context_frames - self.goal_frames
        latest = codes if frames is None else frames
        self.recent = [*self.recent, latest][-keep:]
        self.observed = self.observed + 1 if is_real else 0
        self.ages = self.ages + 1
        if self.window is not None:
            self.window = self.window.advanced(codes, action)

    def with_room(self, frames: int) -> "Sequences":
        """Return a copy in which each context that has no room for `frames` more has begun its next window."""
        ahead = min(frames, self.horizon)
        child = copy.copy(self)
        child._next_window(due=self.ages + ahead > self.horizon, ahead=ahead)
        return child

    def fork(self, branches: int, frames: int | None) -> "Sequences":
        """Return sequences with `branches` rows for each of these, made for `frames` more frames if that is given."""
        ahead = 1 if frames is None else min(frames, self.horizon)
        # If the branches would cross the horizon, begin the next window now: once for all, not later for each.
        child = self.with_room(ahead)
        child.capacity = self.horizon if frames is None else int(child.ages.max()) + ahead
        child.samples = self.samples * branches
        child.past = self.sampler.fork(child.past, branches, self.given_frames + child.capacity)
        return child

    def restart(self, chosen: np.ndarray, frames: Tensor) -> None:
        """Give the `chosen` contexts new `frames`: one context [C, 3, H, W] for each, or for each of their samples."""
        self._set_ages(chosen, 0)
        if np.array_equal(chosen, np.arange(len(self.ages))):
            self._restart_all(frames)
            return
        rows = self._rows_of(chosen)
        self.context = self.context.with_rows(self.rows, rows, frames)
        if self.window is None:
            self.past = self.sampler.restart(self.past, rows, self.context.codes[rows], self.capacity)
            return
        new_context = EncodedContext(self.codec, self.context.frames[rows], self.context.codes[rows])
        new_window = Window.first(self.sampler, new_context, self.overlap)
        self.window = self.window.with_rows(self.rows, rows, new_window)
        self._splice(rows, new_window, carried=self.given_frames)

    def _restart_all(self, frames: Tensor) -> None:
        """Encode context `frames` [B or R, C, 3, H, W], and prefill a new KV cache for every row."""
        self.context = EncodedContext(self.codec, frames.clone())
        rows_per_context = self.rows // len(frames)
        if not self.overlap:
            self.past = self.sampler.start(self.context.codes, rows_per_context, self.capacity)
            return
        self.window = Window.first(self.sampler, self.context, self.overlap)
        room = self.given_frames + self.capacity
        if rows_per_context == 1:
            self.past = self.window.prefill(self.sampler, self.given_frames, room)
        else:
            shared = self.window.prefill(self.sampler, self.given_frames, self.given_frames)
            self.past = self.sampler.fork(shared, rows_per_context, room)

    def _next_window(self, due: np.ndarray, ahead: int) -> None:
        """Begin the next window of the contexts marked in `due` [B], so that `ahead` more frames fit."""
        renews = due
        if self.window is not None:
            # A context whose window is younger than C frames may have been reset since those frames were observed.
            has_real_frames = np.minimum(self.observed, self.ages) >= self.context_frames
            renews = due & has_real_frames
        slides = due & ~renews
        if renews.any():
            self._renew(np.flatnonzero(renews))
        if slides.any():
            self._slide(np.flatnonzero(slides), ahead)

    def _renew(self, chosen: np.ndarray) -> None:
        """Restart the `chosen` contexts from their latest frames. A goal stays in its place."""
        by_context = (len(self.ages), self.samples)
        recent = []
        for latest in self.recent:
            latest = repeat_rows(latest, self.rows)  # it may date from before a fork
            is_codes = latest.ndim == 2
            recent.append(self.context.decode(latest) if is_codes else latest)
        new = torch.stack(recent, dim=1).unflatten(0, by_context)  # [B, S, at most C, 3, H, W]
        old = repeat_rows(self.context.frames, self.rows).unflatten(0, by_context)  # [B, S, C, 3, H, W]
        goals = old[:, :, : self.goal_frames]  # empty without a goal
        old = old[:, :, self.goal_frames :]

        contexts = []
        for b in chosen:
            # A context that was reset lately has too few frames of its own, so its old context fills the gap.
            own = min(int(self.ages[b]), len(recent))
            history = torch.cat([old[b], new[b, :, len(recent) - own :]], dim=1)
            contexts.append(torch.cat([goals[b], history[:, -old.shape[2] :]], dim=1))  # [S, C, 3, H, W]
        self.restart(chosen, torch.cat(contexts))

    def _slide(self, chosen: np.ndarray, ahead: int) -> None:
        """Carry the latest frames of the `chosen` contexts into a new window: fewer, if `ahead` needs their room."""
        assert self.window is not None
        age = min(self.overlap - self.given_frames, self.horizon - ahead)
        carried = self.given_frames + age
        self._set_ages(chosen, age)
        if len(chosen) == len(self.ages):
            window = self.window.repeated(self.rows)
            self.past = window.prefill(self.sampler, carried, self.given_frames + self.capacity)
        else:
            rows = self._rows_of(chosen)
            self._splice(rows, self.window.of_rows(self.rows, rows), carried)

    def _splice(self, rows: Tensor, window: Window, carried: int) -> None:
        """Replace `rows` of the KV cache with the beginning of their `window`. The other rows go on."""
        past = self.sampler.caught_up(self.past)
        fresh = window.prefill(self.sampler, carried, carried)
        room = self.sampler.layout.length(self.given_frames + self.capacity)
        cache, length = past.cache.splice(past.length, rows, fresh.cache, room)
        self.past = Sampler.Past(cache, length, past.unread, past.last.index_copy(0, rows, fresh.last))

    def _set_ages(self, chosen: np.ndarray, age: int) -> None:
        self.ages = self.ages.copy()
        self.ages[chosen] = age

    def _rows_of(self, chosen: np.ndarray) -> Tensor:
        """Return the rows of all samples of the `chosen` contexts."""
        rows = chosen[:, None] * self.samples + np.arange(self.samples)
        return torch.from_numpy(rows.ravel()).to(self.context.frames.device)
