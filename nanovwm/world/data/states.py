"""Check that a set of episodes all have the robot's own states, and that those are a model's."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ...data.episodes import NON_FINITE_STATES
from ...data.layouts.npz import COLLECTED_NAME
from ...messages import InputError
from ...models.spaces import Space
from .columns import are_misplaced
from .sources import Source


def state_size(sources: Sequence[Source]) -> int:
    """Return the states' size. Refuse episodes that lack them, or that differ in size or in the order of columns."""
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
    unnamed = [source.name for source in sources if not source.state_columns]
    reordered = [source.name for source in sources if source.unnamed_order]
    if unnamed and reordered:
        raise InputError(
            f"{reordered[0]} has its state in the order of the observation space, and {unnamed[0]} may not."
            " Keep them apart, as data sets, or collect into the older folder, which keeps its order."
        )
    return next(iter(sizes))


def state_names(sources: Sequence[Source]) -> tuple[str, ...]:
    """Return the names of the state's columns in the first episode that has any."""
    return tuple(next((source.state_columns for source in sources if source.state_columns), "").split())


def in_state_order(sources: Sequence[Source], model: Space) -> list[Source]:
    """Return `collect`'s episodes with their states in the `model`'s order, where only one of the two has names."""
    keys = {name.partition("[")[0] for name in model.names}
    is_of_dict = len(keys) > 1 and keys != set(model.names)  # names such as position[0] are collect's
    ordered = []
    for source in sources:
        if is_of_dict and source.states and not source.state_columns and COLLECTED_NAME.search(source.name):
            raise InputError(
                f"{source.name} doesn't name its state's columns, so they may not be in the model's order,"
                f" {' '.join(model.names):.200}. Collect episodes into a new folder."
            )
        if source.states and source.unnamed_order and len(source.unnamed_order) == model.size and not model.names:
            states = partial(_some_columns, source.states, source.unnamed_order)
            source = source._replace(states=states, state_columns="", unnamed_order=())
        ordered.append(source)
    return ordered


def _some_columns(read: Callable[[slice], np.ndarray], columns: Sequence[int], rows: slice) -> np.ndarray:
    return read(rows).take(columns, axis=1)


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
