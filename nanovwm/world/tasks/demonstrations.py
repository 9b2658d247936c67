"""Demonstrations as a policy would meet them: its inputs at each step, and the action that was taken there.

Shapes: T steps of one episode or of all, I inputs of the policy, A the size of one of the model's actions.
"""

from collections.abc import Sequence
from itertools import compress
from pathlib import Path

import numpy as np
import torch

from ...formats.pictures import as_floats
from ...messages import InputError
from ...models.agent import Demonstrated
from ...models.one_pass import OnePassDynamics
from ..data.sources import Source
from ..model import WorldModel

NEARLY_BEST = 0.75  # of the way from the worst return to the best
FRAMES_AT_ONCE = 256


def demonstrated_steps(world: WorldModel, sources: Sequence[Source], folder: str) -> Demonstrated:
    """Return the steps [T] of those `sources` that are in `folder`, and of any others that did nearly best."""
    root = Path(folder).expanduser().resolve()
    sources = [source for source in sources if source.length - source.padding > world.dataset.stride]
    is_shown = np.array([Path(source.name).resolve().is_relative_to(root) for source in sources])
    if not is_shown.any():
        raise InputError(f"loss.demonstrations is {folder}, but no training episode of data.path is in that folder")
    episodes = [_steps_of(world, source) for source in compress(sources, is_shown | _did_well(sources, is_shown))]
    return Demonstrated(*map(torch.cat, zip(*episodes, strict=True)))


def _did_well(sources: Sequence[Source], is_shown: np.ndarray) -> np.ndarray:
    """Return which `sources` have nearly the best return. One that was cut shorter than those shown doesn't count."""
    lengths = np.array([source.length - source.padding for source in sources])
    has_ended = np.array([bool(source.terminated and source.terminated(slice(None)).any()) for source in sources])
    counts = has_ended | (lengths >= lengths[is_shown].min())
    returns = np.array([source.steps(slice(None))[:, -1].sum() for source in sources])
    worst, best = returns[counts].min(), returns[counts].max()
    return counts & (returns > worst + NEARLY_BEST * (best - worst))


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
