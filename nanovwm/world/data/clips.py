"""Cut windows of frames from episodes, with the actions and rewards between them.

Shapes: B clips, T frames a clip, A action size, k stride.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...formats.pictures import as_floats
from ...messages import InputError
from .sources import Source


def span(frames: int, stride: int, goal: bool = False) -> int:
    """The frames of an episode that one clip covers."""
    return (frames - goal - 1) * stride + 1


def columns(source: Source) -> str:
    actions = f"actions of size {source.action_size}" if source.action_size else "no actions"
    return f"{actions} and {'no ' * (not source.has_rewards)}rewards"


class Clips:
    """Every window of `frames` frames, `stride` steps apart. A step's k actions are joined and its rewards summed.

    With `goal`, a clip's last frame is also its first, and counts among its `frames`.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        frames: int,
        stride: int = 1,
        start_before: int | None = None,
        goal: bool = False,
    ) -> None:
        self.sources, self.frames, self.stride, self.goal = sources, frames, stride, goal
        self.span, first = span(frames, stride, goal), sources[0]
        if other := next((source for source in sources if columns(source) != columns(first)), None):
            raise InputError(
                f"{other.name} has {columns(other)}, but {first.name} has {columns(first)}."
                " Keep them apart, as data sets of a mixture."
            )
        orders = {source.action_names: source.name for source in sources if source.action_names}
        if len({frozenset(names.split()) for names in orders}) < len(orders):
            found = "; ".join(f"{name} has {names}" for names, name in orders.items())
            raise InputError(f"the action tables have their columns in different orders: {found:.400}")
        lengths = np.array([source.length for source in sources])
        counts = np.clip(lengths - self.span + 1, 0, start_before)
        if not counts.any():
            raise InputError(
                f"{sources[int(lengths.argmax())].name} is too short: it has {lengths.max()} frames, and a clip of"
                f" {frames} at stride {stride} needs {self.span}. Ask for fewer frames, or give longer episodes."
            )
        self.offsets = np.concatenate([[0], counts.cumsum()])
        self.action_size, self.has_rewards = first.action_size * stride, first.has_rewards

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def locate(self, indices: Sequence[int]) -> list[tuple[Source, int]]:
        """The episode and first frame of each clip."""
        numbers = self.offsets.searchsorted(indices, side="right") - 1
        return [(self.sources[n], int(i - self.offsets[n])) for n, i in zip(numbers, indices, strict=True)]

    def stored(self, indices: Sequence[int]) -> Tensor:
        """uint8 [B, T, H, W, 3]."""
        clips = np.stack([source.frames(slice(t, t + self.span, self.stride)) for source, t in self.locate(indices)])
        return torch.from_numpy(np.concatenate([clips[:, -1:], clips], 1) if self.goal else clips)

    def pixels(self, indices: Sequence[int]) -> Tensor:
        return as_floats(self.stored(indices))

    def steps(self, indices: Sequence[int]) -> tuple[Tensor | None, Tensor | None]:
        """Actions [B, T - 1, k·A] and rewards [B, T - 1]. Those of the step from a goal are zero."""
        rows = np.stack([source.steps(slice(t, t + self.span - 1)) for source, t in self.locate(indices)])
        rows = np.pad(rows, ((0, 0), (self.stride, 0), (0, 0))) if self.goal else rows
        steps = torch.from_numpy(rows).unflatten(1, (self.frames - 1, self.stride))
        actions = steps[..., : self.action_size // self.stride].flatten(2) if self.action_size else None
        return actions, steps[..., -1].sum(2) if self.has_rewards else None

    def action_statistics(self) -> dict[str, tuple[float, ...]]:
        """Of a step's action, as a model records them. A constant column is left unscaled."""
        size, count = self.action_size // self.stride, sum(source.length - 1 for source in self.sources)
        origin = self.locate([0])[0][0].steps(slice(1))[0, :size].astype(float)  # so that the squares don't cancel
        total, squares, low, high = np.zeros(size), np.zeros(size), origin, origin
        for source in self.sources:
            rows = source.steps(slice(None))[:, :size]
            total, squares = total + (rows - origin).sum(0), squares + np.square(rows - origin).sum(0)
            low, high = np.minimum(low, rows.min(0, initial=np.inf)), np.maximum(high, rows.max(0, initial=-np.inf))
        std = np.sqrt(np.maximum(squares / count - np.square(total / count), 0))
        found = {"mean": origin + total / count, "std": np.where(std > 1e-8, std, 1), "low": low, "high": high}
        return {f"action_{name}": tuple(values.tolist() * self.stride) for name, values in found.items()}
