"""Let a clip run past the end of an episode that terminated, so that the termination head can learn from it.

An ending is an episode's last step. Among whole clips it would only ever be a clip's last step too, and the head would
learn that nothing ends earlier in a window. An episode that ended sooner than a clip would not be trained on at all.
So such an episode is continued as an absorbing state: its last frame and state repeat, with no reward.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from .sources import Source


def absorbing(source: Source, extra: int) -> Source:
    """Return `source` with `extra` more steps after its ending, or as it is if its last step didn't terminate."""
    steps = source.length - 1
    if source.terminated is None or not steps or not source.terminated(slice(steps - 1, steps))[0]:
        return source
    return source._replace(
        frames=partial(_repeating_last, source.frames, source.length, extra),
        steps=partial(_steps_with_idle_ones, source, extra),
        terminated=partial(_repeating_last, source.terminated, steps, extra),
        states=source.states and partial(_repeating_last, source.states, source.length, extra),
        length=source.length + extra,
        digest=f"{source.digest}+{extra}",
    )


def _repeating_last(read: Callable[[slice], np.ndarray], length: int, extra: int, rows: slice) -> np.ndarray:
    """Read `rows` of an array of `length` rows, as if its last row were there `extra` more times."""
    wanted = np.arange(*rows.indices(length + extra)).clip(max=length - 1)
    if not len(wanted):
        return read(slice(0))
    return read(slice(wanted[0], wanted[-1] + 1))[wanted - wanted[0]]


def _steps_with_idle_ones(source: Source, extra: int, rows: slice) -> np.ndarray:
    """The added steps reuse the episode's own actions. At a stride, zeros would give the ending away."""
    count = source.length - 1
    wanted = np.arange(*rows.indices(count + extra))
    steps = source.steps(slice(None))[wanted % count]
    steps[wanted >= count, source.action_size :] = 0  # the reward, if there is one
    return steps
