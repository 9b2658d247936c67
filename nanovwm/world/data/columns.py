"""Match action columns by name, so that a table of `action_y, action_x` can't drive a model of `action_x, action_y`."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ...messages import InputError, note
from .sources import Source


def names_of(source: Source) -> tuple[str, ...]:
    """Return the names of an episode's action columns, or nothing unless each column has a name of its own."""
    names = tuple(source.action_names.split())
    if len(names) == len(set(names)) == source.action_size:
        return names
    return ()


def shared_names(sources: Sequence[Source]) -> tuple[str, ...]:
    """Return the column names of those episodes that have some, or nothing if they differ."""
    distinct = {names_of(source) for source in sources} - {()}
    return distinct.pop() if len(distinct) == 1 else ()


def are_misplaced(names: Sequence[str], others: Sequence[str]) -> bool:
    """Return whether some name is in both lists, but not in the same place."""
    places = {name: place for place, name in enumerate(names)}
    other_places = {name: place for place, name in enumerate(others)}
    return any(places[name] != other_places[name] for name in places.keys() & other_places.keys())


def in_order(sources: Sequence[Source], wanted: Sequence[str]) -> list[Source]:
    """Return the episodes with their action columns in the order `wanted`, which a model recorded.

    Columns without names, or with other names altogether, stay as they are. If only some names match and they are in
    other places, no order is right, and that is an error.
    """
    ordered = []
    noted = set()
    for source in sources:
        names = names_of(source)
        if not names or len(names) != len(wanted) or names == tuple(wanted):
            ordered.append(source)
            continue

        difference = f"{source.name} has the action columns {' '.join(names):.200}"
        difference += f", and the model's are {' '.join(wanted):.200}"
        if set(names) == set(wanted):
            order = [names.index(name) for name in wanted]
            steps = partial(_reordered, source.steps, order)
            source = source._replace(steps=steps, action_names=" ".join(wanted))
            outcome = "They are put in the model's order."
        elif are_misplaced(names, wanted):
            raise InputError(f"{difference}. Rename them to the model's, or fine-tune it on these.")
        else:
            outcome = "They are taken to be in the same order."
        if names not in noted:
            noted.add(names)
            note(f"{difference}. {outcome}")
        ordered.append(source)
    return ordered


def _reordered(read_steps: Callable[[slice], np.ndarray], order: list[int], rows: slice) -> np.ndarray:
    steps = read_steps(rows)  # [t, columns]: the action, then any reward
    rest = range(len(order), steps.shape[1])
    return steps.take([*order, *rest], axis=1)
