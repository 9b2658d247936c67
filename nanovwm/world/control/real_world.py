"""Open a real environment as a model sees it: with its cameras and frame size, its actions and the robot's state."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from ...data.environments import Actions, Environment, Step
from ...data.episodes import Camera
from ...data.frame_arrays import resize
from ...data.observations import ROOT, State
from ...data.write import DEFAULT_CAMERA
from ...formats.pictures import to_bytes
from ...messages import InputError
from ...models.spaces import DatasetInfo
from ..model import WorldModel
from .plan import action_bounds


def open_environment(model: WorldModel, env: Any, bounds: tuple[Any, Any] | None = None) -> Environment:
    """Return `env`, a Gymnasium environment or its ID. It is refused if its actions are not the model's."""
    dataset = model.dataset
    one_view = replace(dataset, camera=None)  # an environment's cameras may differ in size, so each is prepared alone
    environment = Environment(env, model.frame_size, _camera(dataset), partial(_prepared, one_view))
    wanted = _other_kind(model, environment.actions) or _other_units(model, environment.actions, bounds)
    if wanted:
        environment.close()
        raise InputError(
            f"{environment.name}'s actions are {environment.actions.space!s:.200}, but this model takes {wanted}."
            " Give the environment that its episodes came from, or convert its actions with a gymnasium.ActionWrapper."
        )
    return environment


def _camera(dataset: DatasetInfo) -> Camera:
    """Return the model's camera. `collect` stores any one as "image", and its source is then the `camera_name`."""
    if dataset.camera != DEFAULT_CAMERA:
        return dataset.camera or dataset.camera_name
    if dataset.camera_name in (None, DEFAULT_CAMERA):
        return f"{ROOT}.{DEFAULT_CAMERA}"  # the user chose it by name, so the environment has one of that name
    return dataset.camera_name


def _prepared(dataset: DatasetInfo, frames: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return uint8 `frames` [T, h, w, 3] turned over, cropped and resized as the training data was."""
    if dataset.collected_size:  # a crop must cut the same part of the scene as it did from those frames
        frames = resize(frames, *dataset.collected_size)
    return to_bytes(dataset.prepare(torch.from_numpy(frames.copy()), (height, width)))


def _other_kind(model: WorldModel, actions: Actions) -> str | None:
    """Describe the model's actions if they are of another kind or size than `actions`."""
    stride = model.dataset.stride
    choices = model.actions.choices
    if choices:
        fits = choices <= actions.choices  # the data may never have held the last ones
        wanted = f"{choices} discrete actions"
    else:
        fits = not actions.choices
        wanted = f"continuous actions of size {model.action_size // stride}"
    return None if fits and actions.size * stride == model.action_size else wanted


def _other_units(model: WorldModel, actions: Actions, bounds: tuple[Any, Any] | None) -> str | None:
    """Describe the model's range if `actions` would clip even its ordinary ones: those near the mean, within `bounds`.

    The whole range need not fit, as logs often hold a few actions from before they were clipped.
    """
    if actions.choices:
        return None
    low, high = action_bounds(model, bounds)
    mean = torch.tensor(model.actions.mean or 0.0)
    std = torch.tensor(model.actions.std or 1.0)
    ordinary = torch.stack([(mean + deviations * std).clamp(low, high) for deviations in (-0.5, 0.5)])  # [2, k·A]
    least, greatest = torch.from_numpy(np.tile([actions.low, actions.high], model.dataset.stride)).float()
    is_clipped = (ordinary.clamp(least, greatest) != ordinary).any(dim=0)
    if not is_clipped.any():
        return None
    column = int(is_clipped.nonzero()[0])
    return f"{low[column]:.3g} to {high[column]:.3g} on axis {column % actions.size}"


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
