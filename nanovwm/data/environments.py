"""Run any Gymnasium environment in the terms of our episodes: RGB frames, flat states, and actions as rows.

Collecting episodes and running a model's controller both go through `Environment`, so a model is shown the same frames
as it was trained on, and its actions mean the same.

Shapes: H height, W width, A action size.
"""

import math
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

import numpy as np

from ..arguments import allow_local_imports
from ..messages import InputError, brief, import_extra
from .episodes import MAX_CHOICES, NO_CAMERA
from .frame_arrays import MIN_SIDE, as_rgb, resize
from .observations import ROOT, State, as_numbers, best_matches, pictures, state_of
from .write import DEFAULT_CAMERA

MIN_CAMERA_SIDE = 32  # a smaller array is more often a grid of symbols than pixels, so render() is preferred to it
EVALUATION_SEEDS = range(1 << 30, 1 << 31)  # collection resets only with seeds below these
MAX_CORRELATION_STEPS = 30
AT_EACH_LIMIT = 0.2  # of random actions. Good policies often hold a limit, so a model must have seen that
UNBOUNDED = 1e9  # a Box often has the largest number of its dtype in place of infinity
HOLD_EXPONENT = 2.5  # of the Zipf distribution of how long a discrete action is held: 1 step in 3 of 4 draws
RENDER = "render()"  # as a source of frames
ATARI_ID = re.compile(r"ALE/|\w+NoFrameskip-v\d+$")


class Registered(NamedTuple):
    """An environment by its ID, with the keyword arguments for `gymnasium.make`."""

    id: str
    kwargs: dict[str, Any]

    def __str__(self) -> str:
        return self.id


def with_kwargs(env: Any, kwargs: Mapping[str, Any] | None) -> Any:
    """Return an ID together with its arguments, and an environment that is made already as it is."""
    if kwargs is not None and not (isinstance(kwargs, Mapping) and all(isinstance(key, str) for key in kwargs)):
        raise InputError(f"env_kwargs must be a dict of keyword arguments, not {kwargs!r:.60}")
    if isinstance(env, str):
        return Registered(env, dict(kwargs or {}))
    if kwargs:
        raise InputError("env_kwargs are for an environment's ID, but env is made already. Make it with them.")
    return env


class Step(NamedTuple):
    """What an environment shows after a reset or a step."""

    observation: Any  # the environment's own
    frame: np.ndarray  # uint8 [H, W, 3]. Several cameras' views are stacked from top to bottom
    state: State | None  # None if the observation has no numbers or vectors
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
        values = as_numbers(action)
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
        values = np.clip(as_numbers(row), self.low, self.high)  # type: ignore[arg-type]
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
    """Map a standard normal value into low..high: between real bounds, uniformly or else at one of them."""
    if low > -UNBOUNDED and high < UNBOUNDED:
        uniform = (1 + math.erf(normal / math.sqrt(2))) / 2
        fraction = (uniform - AT_EACH_LIMIT) / (1 - 2 * AT_EACH_LIMIT)
        return low + min(max(fraction, 0), 1) * (high - low)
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
    `fit` brings one camera's uint8 frames [T, h, w, 3] to a height and a width.
    """

    def __init__(
        self,
        env: Any,
        size: int | tuple[int, int],
        camera: str | Sequence[str] | None = None,
        fit: Callable[[np.ndarray, int, int], np.ndarray] = resize,
    ) -> None:
        self.fit = fit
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
        env = with_kwargs(env, None)
        self._opened_here = isinstance(env, Registered)
        if isinstance(env, Registered):
            self.name = env.id
            env = _make(gym, env)
        elif isinstance(env, gym.Env):
            self.name = type(env.unwrapped).__name__
        else:
            raise InputError(f"env must be one gymnasium.Env or its ID, not {type(env).__name__}")
        self.env = env
        self.step_limit: int | None = getattr(env.spec, "max_episode_steps", None)
        self.source = ""  # where the frames come from, in words. It is known after the first reset
        self._recent: dict[str, list[np.ndarray]] = {}  # by source: its latest image, after any one before that
        try:
            self.actions = Actions(env.action_space)
        except InputError as error:
            self.close()
            raise InputError(f"{self.name}: {error}") from error

    def reset(self, seed: int | None, options: dict[str, Any] | None = None) -> Step:
        with reporting(f"{self.name}'s reset"):
            observation, info = self.env.reset(seed=None if seed is None else int(seed), options=options)
        self._recent = {}
        return Step(observation, self._frame(observation), self._state(observation), info)

    def step(self, row: Any) -> Step:
        """Take the action of a row [A]. For an action in the environment's own space, pass `actions.to_row(action)`."""
        action = self.actions.from_row(row)
        with reporting(f"{self.name}'s step"):
            observation, reward, terminated, truncated, info = self.env.step(action)
            outcome = (float(reward.item() if hasattr(reward, "item") else reward), bool(terminated), bool(truncated))
        return Step(observation, self._frame(observation), self._state(observation), info, *outcome)

    def close(self) -> None:
        if self._opened_here:
            self.env.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _state(self, observation: Any) -> State | None:
        return state_of(observation, getattr(self.env, "observation_space", None))

    def _frame(self, observation: Any) -> np.ndarray:
        if self.camera is None or isinstance(self.camera, str):
            views = self._single_view(observation, self.camera)
        else:
            views = self._named_views(observation, self.camera)
        self.source = " and ".join(views)

        recent = {}
        for source, image in views.items():  # a frame stack is known by how it moves, so keep the image before
            before = [last for last in self._recent.get(source, [])[-1:] if last.shape == image.shape]
            recent[source] = [*before, image.copy()]  # an environment may draw into the same array again
        self._recent = recent
        return self.recent_frame(-1)

    def recent_frame(self, index: int) -> np.ndarray:
        """Return the latest frame for the index -1. For 0 it is the one before, read again beside the latest."""
        height, width = self.frame_size
        resized = []
        for source, images in self._recent.items():
            try:
                if source == RENDER:  # never a stack, and often large
                    frames = as_rgb(images[index][None])
                else:
                    frames = as_rgb(np.stack(images))[[index]]
            except InputError as error:
                raise InputError(f"{self.name}, {source}: {error}") from error
            resized.append(self.fit(frames, height // len(self._recent), width)[0])
        return np.concatenate(resized)

    def _named_views(self, observation: Any, cameras: Sequence[str]) -> dict[str, np.ndarray]:
        """Return the image of each of `cameras`, in their order, by its name in the observation."""
        images = pictures(observation, MIN_SIDE)
        if not images:
            raise InputError(
                f"{self.name} has no camera {cameras[0]!r}: its observations have no pixels."
                " Add them with a gymnasium.ObservationWrapper, or name no camera to use render()."
            )
        views = {}
        for camera in cameras:
            found = best_matches(camera, list(images))
            if len(found) != 1:
                problem = "several cameras that match" if found else "no camera"
                names = ", ".join(name.removeprefix("observation.") for name in found or images)
                raise InputError(f"{self.name} has {problem} {camera!r}. Choose from {names}.")
            name = found[0]
            if name in views:
                raise InputError(f"two of the cameras {', '.join(cameras)} are {self.name}'s {name}. Name it once.")
            views[name] = images[name]
        return views

    def _single_view(self, observation: Any, camera: str | None) -> dict[str, np.ndarray]:
        """Return one image by its source: `camera` if there is one, or else the first camera, or else `render()`."""
        can_render = self.env.render_mode == "rgb_array"
        min_side = MIN_CAMERA_SIDE if can_render else MIN_SIDE
        if camera not in (None, DEFAULT_CAMERA, RENDER):
            images = pictures(observation, MIN_SIDE)
            found = best_matches(str(camera), list(images))
            if found:
                return {found[0]: images[found[0]]}
            names = [name.removeprefix("observation.") for name in images if not NO_CAMERA.search(name)]
            if len(names) > 1:  # with one, it can only be that under another name
                raise InputError(f"{self.name} has no camera {camera!r}, which the model takes, but {', '.join(names)}")

        images = {} if camera == RENDER else pictures(observation, min_side)
        names = [name for name in images if not NO_CAMERA.search(name)]  # pass over depths, masks and goals
        if names:
            # Episodes that don't record their source call it "image", whether it was the first camera or that one.
            namesakes = best_matches(DEFAULT_CAMERA, names) if camera == DEFAULT_CAMERA else []
            if namesakes and names[0] not in namesakes:
                raise InputError(
                    f"the model's camera {camera!r} may be {self.name}'s {names[0]} or its {namesakes[0]}."
                    " Set camera_name in the model's nanovwm.json to the one that its episodes show."
                )
            return {names[0]: images[names[0]]}
        rendered = {}
        if can_render:
            with reporting(f"{self.name}'s render"):
                rendered = pictures(as_numbers(self.env.render()), min_side=1)
        if not rendered:
            reason = "the model's are from render()" if camera == RENDER else "its observations have no pixels"
            raise InputError(
                f"{self.name} shows no frames: {reason}, and render() gives no image."
                " It must be made with render_mode='rgb_array', and then return uint8 [H, W, 3] from render()."
            )
        return {RENDER: rendered[ROOT]}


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


def _make(gym: Any, env: Registered) -> Any:
    allow_local_imports()
    if ATARI_ID.match(env.id):
        import_extra("ale_py", "ale-py", env.id)  # importing it registers the games
    try:
        return gym.make(env.id, **{"render_mode": "rgb_array", **env.kwargs})
    except (gym.error.UnregisteredEnv, ModuleNotFoundError) as error:
        raise InputError(
            f"can't open {env}: {brief(error)} An ID that a package or a file of yours registers is written"
            " MODULE:Name-v0, and the module must be installed or in the working directory."
        ) from error
    except Exception:  # one whose observations are pixels may take no render_mode
        with reporting(f"opening {env}"):
            return gym.make(env.id, **env.kwargs)
