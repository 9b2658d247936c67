"""Gymnasium environments that run inside a world model. Observations are uint8 [H, W, 3], and rewards are learned.

They are the same way up as the episodes, as all uint8 frames that a model takes are. So they can be handed back to it.
If the model reads the robot's state, an observation is a dict of those "pixels" and that "state", float32 [D].

Shapes: B environments, N starts, C context frames, A action size, D state size.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ...arguments import MAX_SEED, as_tensor, checked_count
from ...data.frame_arrays import Size, resize
from ...formats.pictures import as_floats, to_bytes
from ...messages import InputError, import_extra
from ...models.state import State, row_rngs
from ..checks import MAX_ROWS, checked_frames, checked_states, checked_temperature
from ..data.clips import span
from ..data.columns import in_order
from ..data.loading import beginnings_at, reading_of
from ..data.states import check_states_fit, in_state_order
from ..model import ENDING_THRESHOLD, WorldModel
from .plan import action_bounds

if TYPE_CHECKING:
    import gymnasium as gym
else:
    gym = import_extra("gymnasium", "gymnasium", "a Gymnasium environment")

PUSHING_STARTS = 1000
MAX_OBSERVATION_SIZE = 1024
LEAST_WIDTH = 1e-6  # of a column of a Box, relative to its value: a few of float32's steps
FrameFunction = Callable[[Tensor], Any]  # a reward or termination function: frames [B, 3, H, W] in 0..1 to values [B]


def read_starts(model: WorldModel, path: str | Path) -> tuple[Tensor, np.ndarray | None]:
    """Return the first frames [N, C, 3, H, W] of each episode at `path`, and their states if the model reads any.

    An episode that is shorter than a context, or whose task ends within one, gives its first frame C times.
    """
    C = model.context_frames
    stride = model.dataset.stride
    length = span(C, stride)
    sources = beginnings_at(path, reading_of(model.dataset), model.frame_size, length, PUSHING_STARTS)
    sources = in_state_order(sources, model.states)
    check_states_fit(sources, model.state_size, model.states.names)
    contexts = []
    states = []
    for source in in_order(sources, model.actions.names):
        has_ended = source.terminated is not None and source.terminated(slice(length - 1)).any()
        times = [0] * C if source.length < length or has_ended else list(range(0, length, stride))
        contexts.append(source.frames(slice(length))[times])
        if model.state_size and source.states is not None:
            states.append(source.states(slice(length))[times])
    return as_floats(np.stack(contexts)), np.stack(states) if states else None


def pixel_space(model: WorldModel, size: Size | None) -> gym.spaces.Box:
    """Return the space of frames of `size`, which is a side or (height, width), or else of the model's own."""
    if size is None:
        return gym.spaces.Box(0, 255, (*model.frame_size, 3), np.uint8)
    sides = size if isinstance(size, list | tuple) and len(size) == 2 else (size, size)
    height, width = (checked_count(side, "observation_size", MAX_OBSERVATION_SIZE) for side in sides)
    return gym.spaces.Box(0, 255, (height, width, 3), np.uint8)


def observation_space(model: WorldModel, size: Size | None) -> gym.Space:
    pixels = pixel_space(model, size)
    if not model.state_size:
        return pixels
    state = gym.spaces.Box(-np.inf, np.inf, (model.state_size,), np.float32)  # a start may lie outside the data's range
    return gym.spaces.Dict({"pixels": pixels, "state": state})


def observed_pixels(model: WorldModel, frames: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    """Return the model's uint8 `frames` [B, H, W, 3] as a policy sees them: the episodes' way up, at `size`."""
    if model.dataset.upside_down:
        views = np.split(frames, model.dataset.views, axis=1)
        frames = np.concatenate([view[:, ::-1] for view in views], axis=1)
    return resize(frames, *size).copy()


def indexed(observations: Any, index: Any) -> Any:
    """Return `observations[index]`, or for a dict, that of each of its arrays."""
    if isinstance(observations, dict):
        return {key: array[index] for key, array in observations.items()}
    return observations[index]


def action_space(model: WorldModel, bounds: tuple[Any, Any] | None) -> gym.Space:
    low, high = action_bounds(model, bounds)
    if not model.actions.choices:
        # Learners such as SAC divide by each column's width, so a constant one must have some.
        margin = (low == high) * LEAST_WIDTH * low.abs().clamp(min=1)
        return gym.spaces.Box((low - margin).numpy(), (high + margin).numpy())
    first = low.long().numpy()
    counts = high.long().numpy() - first + 1
    if model.action_size == 1:
        return gym.spaces.Discrete(counts[0], start=first[0])
    return gym.spaces.MultiDiscrete(counts, start=first)  # at stride k, one step takes k actions


def checked_options(options: dict[str, Any] | None, *known: str) -> dict[str, Any]:
    if options is None:
        return {}
    if not isinstance(options, dict):
        raise InputError(f"options must be a dict, not {type(options).__name__}")
    for key in options:
        if key not in known:
            raise InputError(f"reset has no option {key!r}. It takes {' and '.join(known)}.")
    return options


def row_seeds(seed: Any, rows: int) -> list[int | None]:
    """Return a seed or None for each of `rows` environments. As in Gymnasium, one seed s means s, s + 1, ..."""
    if seed is None:
        return [None] * rows
    if not isinstance(seed, Sequence) and np.ndim(seed) == 0:
        first = checked_count(seed, "seed", MAX_SEED, least=0)
        return list(range(first, first + rows))
    if len(seed) != rows:
        raise InputError(f"there are {len(seed)} seeds for {rows} environments. Give one, or one for each.")
    return [None if own is None else checked_count(own, "seed", MAX_SEED, least=0) for own in seed]


class WorldVectorEnv(gym.vector.VectorEnv):
    """`num_envs` episodes in one batch. One that has ended starts again at its next step, as Gymnasium's own do.

    An episode begins at a random one of `starts`: a path to episodes, or contexts, as floats [N, C, 3, H, W] or as
    uint8 [N, C, h, w, 3]. Contexts need their `states` [N, C, D] too, if the model reads them.
    `observation_size` resizes what the policy is shown. The model, `reward` and `terminate` keep the model's size.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10, "autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}  # noqa: RUF012

    def __init__(
        self,
        model: WorldModel,
        starts: Any,
        num_envs: int = 1,
        *,
        max_steps: int = 50,
        reward: FrameFunction | None = None,
        terminate: FrameFunction | None = None,
        bounds: tuple[Any, Any] | None = None,
        temperature: float = 1.0,
        top_k: int | None = 100,
        render_mode: str | None = None,
        observation_size: Size | None = None,
        states: Any = None,
    ) -> None:
        if not model.action_size or model.metadata.goal_conditioned:
            raise InputError("an environment needs a model that takes actions, and no goal")
        if reward is None and not model.predicts_rewards:
            raise InputError("this model predicts no rewards. Give reward=, a function of the frames.")
        if render_mode not in (None, "rgb_array"):
            raise InputError(f"render_mode must be None or 'rgb_array', not {render_mode!r}")
        if isinstance(starts, str | Path):
            if states is not None:
                raise InputError("states is given, but starts is a path, whose episodes have their own. Leave it out.")
            starts, states = read_starts(model, starts)

        self._model = model
        self._starts = checked_frames(model, starts, "starts", "N", model.context_frames)
        self._start_states = checked_states(model, states, "states", *self._starts.shape[:2])
        self._observation_size = pixel_space(model, observation_size).shape[:2]
        self._max_steps = checked_count(max_steps, "max_steps", 1 << 62)
        self._reward = reward
        self._terminate = terminate
        self._temperature = checked_temperature(temperature)
        self._top_k = top_k
        self._state: State | None = None

        self.num_envs = checked_count(num_envs, "num_envs", MAX_ROWS)
        self.rngs = np.random.default_rng().spawn(self.num_envs)  # each environment's own
        self.render_mode = render_mode
        self.single_action_space = action_space(model, bounds)
        self.single_observation_space = observation_space(model, observation_size)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict]:
        """Start the episodes again: all, or those in `options["reset_mask"]` [B]. `seed` is one, or one for each of B.

        `options["start"]` says where: at an index into `starts`, or at a context [C, 3, H, W]. It is one for all of
        these episodes, or one for each. `options["states"]` [C, D] goes with a context, if the model reads states.
        """
        options = checked_options(options, "start", "reset_mask", "states")
        seeds = row_seeds(seed, self.num_envs)
        super().reset(seed=seeds[0])
        is_partial = "reset_mask" in options and self._state is not None
        mask = np.asarray(options["reset_mask"], bool) if is_partial else np.ones(self.num_envs, bool)
        if mask.shape != (self.num_envs,):
            raise InputError(f"reset_mask has shape {list(mask.shape)}, but there are {self.num_envs} environments")
        for row in np.flatnonzero(mask):
            if seeds[row] is not None:
                self.rngs[row] = np.random.default_rng(seeds[row])
        if is_partial:
            self._reset_some(mask, options)
            return self.observations, {}

        context, states, model_seeds = self._draw(mask, options)
        self._state = self._model.start(
            context, temperature=self._temperature, top_k=self._top_k, seed=model_seeds, states=states
        )
        self._frames = to_bytes(context[:, -1])  # [B, H, W, 3] the latest, as the model sees them
        self._robot_states = None if states is None else states[:, -1].cpu().numpy().copy()  # [B, D]
        self._steps = np.zeros(self.num_envs, int)
        self._ended = np.zeros(self.num_envs, bool)
        return self.observations, {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict]:
        rewards, terminated = self.advance(actions)
        # An episode that ended at the last step starts again now, and its action is ignored.
        running = ~self._ended
        self._reset_some(self._ended, options={})
        rewards = rewards * running
        terminated = terminated & running
        truncated = self.out_of_time
        self._ended = terminated | truncated
        return self.observations, rewards, terminated, truncated, {}

    def advance(self, actions: Any) -> tuple[np.ndarray, np.ndarray]:
        """Step every episode, with no autoreset. Return the rewards [B], and which episodes terminated [B]."""
        if self._state is None:
            raise gym.error.ResetNeeded("call reset before step")
        actions = as_tensor(actions, "actions")
        if actions.ndim == 1:  # one discrete action per environment
            actions = actions[:, None]
        step = self._state.step(actions)
        assert step.frames is not None
        frames = step.frames[:, 0]  # [B, 3, H, W]

        rewards = step.rewards if self._reward is None else self._reward(frames)
        terminated = torch.zeros(self.num_envs)
        if self._terminate is not None:
            terminated = self._terminate(frames)
        elif step.terminated is not None:
            terminated = step.terminated > ENDING_THRESHOLD
        self._frames = to_bytes(frames)
        if step.states is not None:
            self._robot_states = step.states[:, 0].cpu().numpy()
        self._steps = self._steps + 1
        return self._as_array(rewards).astype(float), self._as_array(terminated).astype(bool)

    @property
    def pixels(self) -> np.ndarray:
        """A copy of the latest frames, uint8 [B, H, W, 3], at the observations' size and upright, to render."""
        return resize(self._frames, *self._observation_size).copy()

    @property
    def observations(self) -> Any:
        pixels = observed_pixels(self._model, self._frames, self._observation_size)
        if self._robot_states is None:
            return pixels
        return {"pixels": pixels, "state": self._robot_states.copy()}

    @property
    def out_of_time(self) -> np.ndarray:
        """Which episodes [B] have reached `max_steps`."""
        return self._steps >= self._max_steps

    def render(self) -> Any:
        return tuple(self.pixels) if self.render_mode else None

    def _as_array(self, values: Any) -> np.ndarray:
        return torch.as_tensor(values).detach().cpu().numpy().reshape(self.num_envs)

    def _draw(self, mask: np.ndarray, options: dict[str, Any]) -> tuple[Tensor, Tensor | None, list[int]]:
        """Return a context [C, 3, H, W], any states and the model's seed for each environment in `mask`.

        The contexts are those that `options` ask for, or else random ones.
        """
        rngs = [self.rngs[row] for row in np.flatnonzero(mask)]
        count = len(rngs)
        N = len(self._starts)
        start = options.get("start")
        states = options.get("states")
        if start is None:
            start = [int(rng.integers(N)) for rng in rngs]
        start = as_tensor(start, "start")

        if start.ndim <= 1:
            if states is not None:
                raise InputError("the option states goes with a start that is a context. Leave it out.")
            indices = [checked_count(index, "start", N - 1, least=0) for index in start.reshape(-1).tolist()]
            contexts = self._starts[indices]
            states = None if self._start_states is None else self._start_states[indices]
        else:
            if start.ndim == 4:
                start = start[None]
                states = None if states is None else as_tensor(states, "states")[None]
            contexts = checked_frames(self._model, start, "start", "B", self._model.context_frames)
            states = checked_states(self._model, states, "states", *contexts.shape[:2])
        if len(contexts) not in (1, count):
            raise InputError(f"start has {len(contexts)} entries for {count} episodes. Give one, or one for each.")
        if states is not None:
            states = states.expand(count, -1, -1)
        return contexts.expand(count, -1, -1, -1, -1), states, [int(rng.integers(1 << 62)) for rng in rngs]

    def _reset_some(self, mask: np.ndarray, options: dict[str, Any]) -> None:
        assert self._state is not None
        if not mask.any():
            return
        context, states, model_seeds = self._draw(mask, options)
        self._state.reset(mask, context, states=states)
        for row, rng in zip(np.flatnonzero(mask), row_rngs(model_seeds, len(model_seeds)), strict=True):
            self._state.rngs[row] = rng
        self._frames[mask] = to_bytes(context[:, -1])
        if states is not None and self._robot_states is not None:
            self._robot_states[mask] = states[:, -1].cpu().numpy()
        self._steps[mask] = 0
        self._ended = self._ended & ~mask


class WorldEnv(gym.Env):
    """One episode at a time. It takes the keywords of `WorldVectorEnv`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, model: WorldModel, starts: Any, **options: Any) -> None:
        self._batch = WorldVectorEnv(model, starts, 1, **options)
        self.action_space = self._batch.single_action_space
        self.observation_space = self._batch.single_observation_space
        self.render_mode = self._batch.render_mode

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        """`options["start"]` chooses the start: an index into `starts`, or a context [C, 3, H, W] with any "states"."""
        options = checked_options(options, "start", "states")
        super().reset(seed=seed)
        self._batch.rngs = [self.np_random]
        observations, _ = self._batch.reset(options=options)
        return indexed(observations, 0), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        batch = self._batch
        rewards, terminated = batch.advance(as_tensor(action, "action").reshape(1, -1))
        return indexed(batch.observations, 0), float(rewards[0]), bool(terminated[0]), bool(batch.out_of_time[0]), {}

    def render(self) -> Any:
        return self._batch.render()[0] if self.render_mode else None
