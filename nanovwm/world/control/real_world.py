"""Open a real environment as a model sees it: with its cameras and frame size, its actions and the robot's state."""

from typing import Any

import numpy as np

from ...data.environments import Environment, Step
from ...data.observations import State
from ...messages import InputError
from ..model import WorldModel


def open_environment(model: WorldModel, env: Any) -> Environment:
    """Return `env`, a Gymnasium environment or its ID. It is refused if its actions are not the model's."""
    environment = Environment(env, model.frame_size, model.dataset.camera or model.dataset.camera_name)
    actions = environment.actions
    stride = model.dataset.stride
    choices = model.actions.choices
    if choices:
        fits = choices <= actions.choices  # the data may never have held the last ones
        wanted = f"{choices} discrete actions"
    else:
        fits = not actions.choices
        wanted = f"continuous actions of size {model.action_size // stride}"
    if not fits or actions.size * stride != model.action_size:
        environment.close()
        raise InputError(
            f"{environment.name}'s actions are {actions.space!s:.200}, but this model takes {wanted}."
            " Give the environment that its episodes came from."
        )
    return environment


def robot_states(model: WorldModel, steps: list[Step]) -> np.ndarray | None:
    """Return the states [len(steps), D] that the environment showed, or None if the model reads none."""
    if not model.state_size:
        return None
    states = []
    for step in steps:
        state = _in_order(step.state, model.states.names)
        if state is None or len(state) != model.state_size:
            found = "no numbers" if state is None else f"{len(state)} numbers"
            raise InputError(
                f"the environment's observation has {found}, but this model reads a state of {model.state_size}."
                " Give the environment that its episodes came from."
            )
        states.append(state)
    return np.stack(states)


def _in_order(state: State | None, names: tuple[str, ...]) -> np.ndarray | None:
    """Return the columns that a model `names`. Its episodes may have named none, or not as the environment does."""
    if state is None:
        return None
    named = state.take(names)
    return state.take(state.unnamed_order or state.columns) if named is None else named
