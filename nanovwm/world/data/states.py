"""The robot's own states in a set of episodes: check that all have them, and measure their units.

Shapes: T frames, D state size.
"""

from collections.abc import Sequence

import numpy as np

from ...data.episodes import NON_FINITE_STATES
from ...messages import InputError
from .columns import are_misplaced
from .sources import Source


def state_size(sources: Sequence[Source]) -> int:
    """Return D. Refuse episodes that lack states, or whose states differ in size or in the order of their columns."""
    lacking = [source for source in sources if source.states is None]
    if lacking:
        first = lacking[0]
        cause = "has no states"
        fix = "Give episodes that have the robot's state at every frame, or use a model without model.states."
        reasons = [text for text in first.notes if "left out" in text]
        if reasons:
            cause += f" ({reasons[0]})"
        if NON_FINITE_STATES in first.notes:
            cause = "has a state that is NaN or infinite"
            fix = "Mend or remove it."
        others = f" {len(lacking) - 1:,} more episodes have none that can be used." if len(lacking) > 1 else ""
        raise InputError(f"{first.name} {cause}, and the model needs them.{others} {fix}")

    sizes = {source.states(slice(1)).shape[1]: source.name for source in sources if source.states}
    if len(sizes) > 1:
        found = "; ".join(f"{name} has {size}" for size, name in sizes.items())
        raise InputError(f"the episodes' states differ in size: {found:.400}. Keep them apart, as data sets.")
    check_state_order(sources, state_names(sources))
    return next(iter(sizes))


def state_names(sources: Sequence[Source]) -> tuple[str, ...]:
    """Return the names of the state's columns in the first episode that has any."""
    return tuple(next((source.state_columns for source in sources if source.state_columns), "").split())


def check_state_order(sources: Sequence[Source], names: Sequence[str]) -> None:
    """Refuse episodes that have some of the state columns `names` in other places."""
    for columns, name in {source.state_columns: source.name for source in sources}.items():
        if are_misplaced(columns.split(), names):
            raise InputError(
                f"{name} has the state columns {columns:.200}, and the model's are {' '.join(names):.200}."
                " Put them in the same order."
            )


def check_states_fit(sources: Sequence[Source], size: int, names: Sequence[str]) -> None:
    """Refuse episodes whose states are not a model's, which has `size` columns with these `names`. 0 takes any."""
    if not size:
        return
    found = state_size(sources)
    if found != size:
        raise InputError(f"{sources[0].name} has states of size {found}, but the model takes states of size {size}")
    check_state_order(sources, names)


def state_statistics(sources: Sequence[Source], stride: int) -> dict[str, tuple[float, ...]]:
    """Return each column's mean, std, range, and RMS change over `stride` steps, under the keys that a model saves.

    A constant column gets a std of 1, so that standardising leaves it unscaled, and a change of 0.
    """
    counts = []
    moments = []  # for each episode, [5, D]
    for source in sources:  # one episode at a time, in little memory
        assert source.states is not None
        states = source.states(slice(None)).astype(float)  # [T, D]
        changes = states[stride:] - states[:-stride]
        counts.append((len(states), len(changes)))
        moments.append([states.mean(0), states.var(0), states.min(0), states.max(0), np.square(changes).sum(0)])
    frames, steps = np.array(counts).T
    means, variances, lows, highs, squared_changes = np.array(moments).swapaxes(0, 1)  # each [episodes, D]

    mean = np.average(means, axis=0, weights=frames)
    std = np.sqrt(np.average(variances + np.square(means - mean), axis=0, weights=frames))
    statistics = {
        "state_mean": mean,
        "state_std": np.where(std > 1e-8, std, 1),
        "state_low": lows.min(axis=0),
        "state_high": highs.max(axis=0),
        "state_change": np.sqrt(squared_changes.sum(axis=0) / steps.sum()),
    }
    return {key: tuple(values.tolist()) for key, values in statistics.items()}
