"""Run any Gymnasium environment in the terms of our episodes: RGB frames, flat states, and actions as rows.

Collecting episodes and running a model's controller both go through `Environment`, so a model is shown the same frames
as it was trained on, and its actions mean the same.

Shapes: H height, W width, A action size, S state size.
"""

import math
import re
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from ..arguments import allow_local_imports
from ..messages import InputError, brief, import_extra
from .episodes import MAX_CHOICES, NO_CAMERA
from .frame_arrays import as_rgb, resize
from .write import DEFAULT_CAMERA

MIN_CAMERA_SIDE = 32  # a smaller array is more often a grid of symbols than pixels, so render() is preferred to it
MIN_SIDE = 8
EVALUATION_SEEDS = range(1 << 30, 1 << 31)  # collection resets only with seeds below these
MAX_CORRELATION_STEPS = 30
UNBOUNDED = 1e9  # a Box often has the largest number of its dtype in place of infinity
HOLD_EXPONENT = 2.5  # of the Zipf distribution of how long a discrete action is held: 1 step in 3 of 4 draws


class Step(NamedTuple):
    """What an environment shows after a reset or a step."""

    observation: Any  # the environment's own
    frame: np.ndarray  # uint8 [H, W, 3]. Several cameras' views are stacked from top to bottom
    state: np.ndarray | None  # float32 [S]: the observation's numbers and vectors, joined. None if it has none
    info: dict[str, Any]
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False


class Actions:
    """Converts between an action of the environment's space and a row of an episode.

    A Box of any shape is flattened to float32 [A]. A discrete action is int64 [1], counted from 0. MultiDiscrete and
    MultiBinary are one discrete action, which numbers their combinations in row-major order.
    """

    def __init__(self, space: Any) -> None:
        spaces = import_extra("gymnasium", "gymnasium", "a Gymnasium environment").spaces
        self.space = space
        self.choices = 0  # the number of discrete actions, or 0 for continuous ones
        if isinstance(space, spaces.Box) and space.low.size > 0:
            self.low = space.low.astype(np.float64).ravel()  # [A] the least row; may be infinite
            self.high = space.high.astype(np.float64).ravel()
        elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            if isinstance(space, spaces.Discrete):
                self._counts = [int(space.n)]
            elif isinstance(space, spaces.MultiDiscrete):
                self._counts = space.nvec.ravel().tolist()
            else:
                self._counts = [2] * math.prod(space.shape)
            self._start = np.ravel(getattr(space, "start", 0))
            self.choices = math.prod(self._counts)
            if self.choices > MAX_CHOICES:
                raise InputError(
                    f"the action space {space!s:.200} has over {MAX_CHOICES} different actions."
                    " Offer fewer, or a Box, with a gymnasium.ActionWrapper."
                )
            self.low = np.zeros(1)
            self.high = np.full(1, self.choices - 1.0)
        else:
            raise InputError(
                f"the action space is {space!s:.200}, but it must be a Box, Discrete, MultiDiscrete or MultiBinary."
                " Convert it with a gymnasium.ActionWrapper."
            )
        self.size = len(self.low)  # A

    def to_row(self, action: Any) -> np.ndarray:
        """Return the row [A] of an action. One outside a Box is clipped to it."""
        values = _as_numbers(action)
        count = len(self._counts) if self.choices else self.size
        if values is None or values.size != count or not np.isfinite(values).all():
            raise InputError(f"{action!r:.100} is not an action of {self.space!s:.200}")
        values = values.astype(np.float64).ravel()
        if not self.choices:
            return self.from_row(values).astype(np.float32).ravel()

        indices = values - self._start
        if (indices % 1 != 0).any() or (indices < 0).any() or (indices >= self._counts).any():
            raise InputError(f"{action!r:.100} is not an action of {self.space!s:.200}")
        return np.array([np.ravel_multi_index(tuple(indices.astype(int)), self._counts)], np.int64)

    def from_row(self, row: Any) -> Any:
        """Return the environment's action for a row [A], which is first clipped to the space."""
        values = np.clip(_as_numbers(row), self.low, self.high)  # type: ignore[arg-type]
        if not self.choices:
            if self.space.dtype.kind != "f":
                values = np.rint(values)
            return values.astype(self.space.dtype).reshape(self.space.shape)

        indices = np.array(np.unravel_index(round(values.item()), self._counts))
        action = (indices + self._start).astype(self.space.dtype).reshape(self.space.shape)
        return action.item() if action.ndim == 0 else action

    def explore(self, rng: np.random.Generator) -> Iterator[np.ndarray]:
        """Yield one episode's random rows [A] without end. They are correlated in time, so that the agent travels.

        A discrete action is held for a heavy-tailed duration, as in εz-greedy. Continuous ones follow an
        Ornstein-Uhlenbeck process whose correlation time is drawn for the episode: some jitter, and some run straight.
        """
        while self.choices:
            row = rng.integers(self.choices, size=1)
            for _ in range(min(rng.zipf(HOLD_EXPONENT), MAX_CORRELATION_STEPS)):
                yield row

        correlation_steps = MAX_CORRELATION_STEPS ** rng.random()  # log-uniform
        memory = math.exp(-1 / correlation_steps)
        noise = rng.standard_normal(self.size)  # [A] stays a standard normal at every step
        while True:
            values = [_spread(*column) for column in zip(noise, self.low, self.high, strict=True)]
            yield self.to_row(values)
            noise = memory * noise + math.sqrt(1 - memory**2) * rng.standard_normal(self.size)


def _spread(normal: float, low: float, high: float) -> float:
    """Map a standard normal value into low..high: uniformly if both are real bounds."""
    if low > -UNBOUNDED and high < UNBOUNDED:
        uniform = (1 + math.erf(normal / math.sqrt(2))) / 2
        return low + uniform * (high - low)
    if low > -UNBOUNDED:
        return low + abs(normal)
    if high < UNBOUNDED:
        return high - abs(normal)
    return normal


class Environment:
    """A Gymnasium environment, or its ID, with frames resized to `size`: pixels a side, or (height, width).

    Frames are the observation's pixels if it has any, and otherwise come from `render()`. Whatever the environment
    raises becomes an InputError. Closing this closes only an environment that was opened here from an ID.

    `camera` chooses among the observation's images, by the end of their names. A sequence of names gives those views,
    stacked from top to bottom with an equal part of the height each, and all must exist. A single str that matches
    nothing is ignored, as a model's record may have a name that only its data set used.
    """

    def __init__(self, env: Any, size: int | tuple[int, int], camera: str | Sequence[str] | None = None) -> None:
        self.frame_size = tuple(size) if isinstance(size, tuple | list) else (size, size)
        self.camera = camera
        if camera is not None and not isinstance(camera, str):
            height = self.frame_size[0]
            if len(camera) == 0 or not all(isinstance(name, str) for name in camera):
                raise InputError(f"camera must be a name or several names, not {camera!r:.100}")
            if height % len(camera) != 0:
                raise InputError(
                    f"{len(camera)} cameras can't share a frame {height} pixels high. Use a multiple of {len(camera)}."
                )

        gym = import_extra("gymnasium", "gymnasium", "a Gymnasium environment")
        self._opened_here = isinstance(env, str)
        if isinstance(env, str):
            self.name = env
            env = _make(gym, env)
        elif isinstance(env, gym.Env):
            self.name = type(env.unwrapped).__name__
        else:
            raise InputError(f"env must be one gymnasium.Env or its ID, not {type(env).__name__}")
        self.env = env
        self.step_limit: int | None = getattr(env.spec, "max_episode_steps", None)
        self.source = ""  # where the frames come from, in words. It is known after the first reset
        try:
            self.actions = Actions(env.action_space)
        except InputError as error:
            self.close()
            raise InputError(f"{self.name}: {error}") from error

    def reset(self, seed: int | None, options: dict[str, Any] | None = None) -> Step:
        with reporting(f"{self.name}'s reset"):
            observation, info = self.env.reset(seed=None if seed is None else int(seed), options=options)
        return Step(observation, self._frame(observation), _state(observation), info)

    def step(self, row: Any) -> Step:
        """Take the action of a row [A]. For an action in the environment's own space, pass `actions.to_row(action)`."""
        action = self.actions.from_row(row)
        with reporting(f"{self.name}'s step"):
            observation, reward, terminated, truncated, info = self.env.step(action)
            outcome = (float(reward.item() if hasattr(reward, "item") else reward), bool(terminated), bool(truncated))
        return Step(observation, self._frame(observation), _state(observation), info, *outcome)

    def close(self) -> None:
        if self._opened_here:
            self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _frame(self, observation: Any) -> np.ndarray:
        if self.camera is None or isinstance(self.camera, str):
            views = self._single_view(observation, self.camera)
        else:
            views = self._named_views(observation, self.camera)
        self.source = " and ".join(views)

        height, width = self.frame_size
        resized = []
        for source, picture in views.items():
            try:
                frames = as_rgb(picture[None])
            except InputError as error:
                raise InputError(f"{self.name}, {source}: {error}") from error
            resized.append(resize(frames, height // len(views), width)[0])
        return np.concatenate(resized)  # always a copy: an environment may draw into the same array again

    def _named_views(self, observation: Any, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the image of each of `cameras`, in their order, by its name in the observation."""
        pictures = _pictures(observation, MIN_SIDE)
        if not pictures:
            raise InputError(
                f"{self.name} has no camera {cameras[0]!r}: its observations have no pixels."
                " Add them with a gymnasium.ObservationWrapper, or name no camera to use render()."
            )
        views = {}
        for camera in cameras:
            found = _best_matches(camera, list(pictures))
            if len(found) != 1:
                problem = "several cameras that match" if found else "no camera"
                names = ", ".join(name.removeprefix("observation.") for name in found or pictures)
                raise InputError(f"{self.name} has {problem} {camera!r}. Choose from {names}.")
            name = found[0]
            if name in views:
                raise InputError(f"two of the cameras {', '.join(cameras)} are {self.name}'s {name}. Name it once.")
            views[name] = pictures[name]
        return views

    def _single_view(self, observation: Any, camera: str | None) -> dict[str, np.ndarray]:
        """Return one image by its source: `camera` if there is one, or else the first camera, or else `render()`."""
        can_render = self.env.render_mode == "rgb_array"
        min_side = MIN_CAMERA_SIDE if can_render else MIN_SIDE
        if camera is not None:
            # Frames from render() are stored as "image", which is also what MiniGrid calls its grid of symbols.
            pictures = _pictures(observation, min_side if camera == DEFAULT_CAMERA else MIN_SIDE)
            found = _best_matches(camera, list(pictures))
            if found:
                return {found[0]: pictures[found[0]]}
            names = [name.removeprefix("observation.") for name in pictures if not NO_CAMERA.search(name)]
            if camera != DEFAULT_CAMERA and len(names) > 1:  # with one, it can only be that under another name
                raise InputError(f"{self.name} has no camera {camera!r}, which the model takes, but {', '.join(names)}")

        for name, pixels in _pictures(observation, min_side).items():
            if not NO_CAMERA.search(name):  # pass over depths, masks and goals
                return {name: pixels}
        picture = None
        if can_render:
            with reporting(f"{self.name}'s render"):
                picture = _as_picture(_as_numbers(self.env.render()), min_side=1)
        if picture is None:
            raise InputError(
                f"{self.name} shows no frames: its observations have no pixels, and render() gives no image."
                " It must be made with render_mode='rgb_array', and then return uint8 [H, W, 3] from render()."
            )
        return {"render()": picture}


@contextmanager
def reporting(what: str) -> Iterator[None]:
    """Turn an error in the user's code into an InputError that says what raised it, and at which line."""
    try:
        yield
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise InputError(
            f"{what} raised {type(error).__name__}: {brief(error)} ({place.filename}, line {place.lineno})"
        ) from error


def _make(gym: Any, name: str) -> Any:
    allow_local_imports()
    try:
        return gym.make(name, render_mode="rgb_array")
    except (gym.error.UnregisteredEnv, ModuleNotFoundError) as error:
        raise InputError(
            f"can't open {name}: {brief(error)} An ID that a package or a file of yours registers is written"
            " MODULE:Name-v0, and the module must be installed or in the working directory."
        ) from error
    except Exception:  # one whose observations are pixels may take no render_mode
        with reporting(f"opening {name}"):
            return gym.make(name)


def _as_numbers(value: Any) -> np.ndarray | None:
    """Return a number, an array or a tensor as an array, and anything else as None."""
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu()
        if value.dtype == torch.bfloat16:  # NumPy has no such type
            value = value.float()
    try:
        array = np.asarray(value)
    except (TypeError, ValueError):
        return None
    return array if array.dtype.kind in "buif" else None


def _arrays(observation: Any, name: str = "observation") -> Iterator[tuple[str, np.ndarray]]:
    """Yield the name and value of each array in an observation, through any Dicts and Tuples."""
    if isinstance(observation, Mapping):
        for key, part in observation.items():
            yield from _arrays(part, f"{name}.{key}")
    elif isinstance(observation, tuple):
        for index, part in enumerate(observation):
            yield from _arrays(part, f"{name}.{index}")
    else:
        array = _as_numbers(observation)
        if array is not None:
            yield name, array


def _state(observation: Any) -> np.ndarray | None:
    vectors = [array.ravel() for _, array in _arrays(observation) if array.ndim <= 1 and array.size > 0]
    if not vectors:
        return None
    return np.concatenate(vectors, dtype=np.float32)


def _pictures(observation: Any, min_side: int) -> dict[str, np.ndarray]:
    """Return every image of an observation, by name."""
    pictures = {name: _as_picture(array, min_side) for name, array in _arrays(observation)}
    return {name: picture for name, picture in pictures.items() if picture is not None}


def _best_matches(camera: str, names: list[str]) -> list[str]:
    """Return those `names` that end in the most of `camera`'s dotted parts, in any letter case. The last must match.

    So "observation.images.wrist" finds "observation.wrist", and "hand.rgb" tells "hand.rgb" from "base.rgb". A depth,
    a mask or a goal is found only by a name that says so: "rgb" doesn't find "goal.rgb".
    """
    if not NO_CAMERA.search(camera):
        names = [name for name in names if not NO_CAMERA.search(name)]
    wanted = _parts(camera)
    # A key of the observation itself comes before a nested one of the same name.
    found = [name for name in names if _parts(name)[1:] == wanted]
    while wanted and not found:
        found = [name for name in names if _parts(name)[-len(wanted) :] == wanted]
        wanted = wanted[1:]
    return found


def _parts(name: str) -> list[str]:
    return re.split(r"[./]", name.lower())


def _as_picture(array: np.ndarray | None, min_side: int) -> np.ndarray | None:
    """Return an image as [H, W, 1, 3 or 4], or None if the array is none. Of a stack of frames, take the newest."""
    if array is None or array.ndim not in (2, 3, 4) or array.size == 0 or array.dtype.kind == "b":
        return None
    if array.ndim == 4:
        array = array[-1]
    if array.ndim == 2:
        array = array[..., None]
    elif array.shape[2] not in (1, 3, 4) and array.shape[0] < array.shape[2]:  # channels first
        is_rgb = len(array) % 3 == 0
        newest = array[-3:] if is_rgb else array[-1:]
        array = newest.transpose(1, 2, 0)
    elif array.shape[2] % 3 == 0:
        array = array[..., -3:]
    if array.shape[2] not in (1, 3, 4) or min(array.shape[:2]) < min_side:
        return None
    return array
