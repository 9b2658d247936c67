"""Demonstrations as a policy would meet them: its inputs at each step, and the action that was taken there.

Shapes: T steps of one episode or of all, I inputs of the policy, A the size of one of the model's actions.
"""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np
import torch

from ...formats.pictures import as_floats
from ...messages import InputError, note
from ...models.agent import Demonstrated
from ...models.one_pass import OnePassDynamics
from ..data.sources import Source
from ..model import WorldModel

NEARLY_BEST = 0.75  # of the way from the worst mean reward to the best
FRAMES_AT_ONCE = 256


def demonstrated_steps(world: WorldModel, sources: Sequence[Source], folder: str) -> Demonstrated | None:
    """Return the steps [T] of those `sources` that are in `folder`, if any are, and of others that did nearly best."""
    root = Path(folder).expanduser().resolve()
    if not root.is_dir():
        raise InputError(f"loss.demonstrations is {folder}, which is no folder")
    sources = [source for source in sources if source.length - source.padding > world.dataset.stride]
    is_shown = np.array([Path(source.name).resolve().is_relative_to(root) for source in sources])
    if not is_shown.any():  # they may be too short for a clip, or held out
        note(f"nothing is imitated, as none of the episodes that are trained on is in {folder}")
        return None
    episodes = [_steps_of(world, source) for source in compress(sources, is_shown | _did_well(sources))]
    return Demonstrated(*map(torch.cat, zip(*episodes, strict=True)))


def _did_well(sources: Sequence[Source]) -> np.ndarray:
    """Return which `sources` have nearly the best mean reward. A return would depend on where each was cut."""
    means = np.array([source.steps(slice(source.length - source.padding - 1))[:, -1].mean() for source in sources])
    worst, best = means.min(), means.max()
    return (means > worst + NEARLY_BEST * (best - worst)) & ~np.isclose(means, worst)


@torch.no_grad()
def _steps_of(world: WorldModel, source: Source) -> Demonstrated:
    dynamics = world.dynamics
    assert isinstance(dynamics, OnePassDynamics)
    stride = world.dataset.stride
    T = (source.length - source.padding - 1) // stride
    times = slice(0, T * stride, stride)

    frames = torch.tensor(source.frames(times))
    context = frames[:1].repeat_interleave(world.context_frames, dim=0)
    digits = [dynamics.digits.middle[None]]  # no frame comes before the first
    for some in frames.split(FRAMES_AT_ONCE):
        _, codes = dynamics.layout.split(world.tokenize(as_floats(torch.cat([context, some])[None])))
        digits.append(dynamics.digits.of(codes[0]))
    pairs = torch.cat(digits).unfold(0, 2, 1).mT  # [T, 2, G]

    states = world.floats(source.states(times).copy()) if world.state_size and source.states else None
    actions = world.floats(source.steps(slice(T * stride))[:, : source.action_size].copy())
    return Demonstrated(world.policy_inputs(pairs, states), actions.reshape(T, -1))
