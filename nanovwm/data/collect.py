"""Collect episodes from a Gymnasium environment, with the user's policy or by random exploration.

An episode depends only on the seed and its number, so any process may record it. It is written to a hidden staging
folder, and the main process moves finished files into the data set in order. Whatever stops the collection, the data
set gets every finished episode, and no partial file.
"""

import json
import multiprocessing
import pickle
import random
import secrets
import signal
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..arguments import MAX_SEED, checked_count, import_function
from ..formats.weights import write_json
from ..messages import InputError, note, progress
from .appending import RECORD, Earlier, check_actions, check_folder, describe_space, next_number
from .environments import EVALUATION_SEEDS, Actions, Environment, Registered, Step, reporting, with_kwargs
from .episodes import MAX_BYTES, MAX_FRAMES, natural_sort_key
from .frame_arrays import MIN_SIDE
from .layouts.npz import COLLECT_PREFIX, Archive
from .observations import ROOT
from .workers import in_workers, usable_cores
from .write import DEFAULT_CAMERA, check_camera_names, write_episode

DEFAULT_EPISODES = 100
MAX_COUNT = 10**9  # of episodes or steps
MAX_SIZE = 1024
MAX_WORKERS = 256
Policy = Callable[[Any], Any]  # from the environment's own observation to its own action


class FramePolicy(ABC):
    """A policy that sees an episode as it is being stored, and not the environment's observations."""

    @abstractmethod
    def __call__(self, history: list[Step], rows: list[np.ndarray]) -> np.ndarray:
        """Return the next action's row [A], after the steps `history` and the action `rows` between them."""


def collect(
    env: Any,
    folder: str | Path,
    episodes: int | None = None,
    policy: Policy | FramePolicy | str | None = None,
    size: int | tuple[int, int] = 64,
    seed: int | None = None,
    *,
    steps: int | None = None,
    max_steps: int = 200,
    workers: int | None = None,
    camera: str | Sequence[str] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
) -> Path:
    """Add episodes of `env`, a Gymnasium environment or its ID with any `env_kwargs`, to `folder`, and return that.

    It stops after `episodes` episodes or `steps` steps in all, whichever comes first. With neither, it collects 100
    episodes. `policy(observation)` returns an action, in the environment's own spaces; None explores at random.
    An episode is cut after `max_steps`. `workers` defaults to the usable cores, and `seed` to a new one.

    `size` is a side, or (height, width). `camera` names one or several images of a Dict or Tuple observation, and each
    is stored under that name, at `size`. None stores the observation's first camera, or else `render()`.
    """
    if episodes is None:
        episodes = DEFAULT_EPISODES if steps is None else MAX_COUNT
    episodes = checked_count(episodes, "episodes", MAX_COUNT)
    if steps is not None:
        steps = checked_count(steps, "steps", MAX_COUNT)
        episodes = min(episodes, steps)
    height, width = _checked_size(size)
    cameras = _checked_cameras(camera)
    env = with_kwargs(env, env_kwargs)
    if seed is None:  # with a fixed default, a folder collected for testing would repeat the training episodes
        seed = secrets.randbits(32)
    seed = checked_count(seed, "seed", MAX_SEED, least=0)
    frame_bytes = height * width * 3 * max(len(cameras), 1)
    most_frames = min(MAX_FRAMES, MAX_BYTES // frame_bytes)
    max_steps = checked_count(max_steps, f"max_steps at size {size}", most_frames - 1)
    if workers is None:
        workers = min(usable_cores(), MAX_WORKERS)
    workers = checked_count(workers, "workers", MAX_WORKERS)
    workers = min(workers, episodes)
    if isinstance(policy, str):
        policy = import_function(policy, "policy")
    if policy is not None and not callable(policy):
        raise InputError(f"policy must be a function from an observation to an action, not {type(policy).__name__}")

    folder = Path(folder).expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder for the episodes.")
    folder.mkdir(parents=True, exist_ok=True)
    size = (height, width)
    earlier = check_folder(folder, size, cameras)
    first = next_number(folder)
    numbers = range(first, first + episodes)

    with _sigterm_as_ctrl_c(), tempfile.TemporaryDirectory(prefix=".collecting-", dir=folder) as staging:
        job = Job(env, policy, size, cameras, seed, max_steps, steps, folder, earlier, Path(staging).absolute())
        if workers > 1 and _can_use_workers(env, policy):
            _gather(job, in_workers(job.run, numbers, workers), episodes)
        else:
            _gather(job, job.run(numbers), episodes)
    return folder


@contextmanager
def _sigterm_as_ctrl_c() -> Iterator[None]:
    """Raise KeyboardInterrupt at the first SIGTERM, which is how a scheduler ends a job."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one would stop the episodes from being moved
        raise KeyboardInterrupt

    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    old_handler = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, old_handler)


def _checked_size(size: Any) -> tuple[int, int]:
    """Return a side, or a height and a width, as (height, width)."""
    if not isinstance(size, tuple | list):
        size = (size, size)
    if len(size) != 2:
        raise InputError(f"size must be a side, or (height, width), not {size!r:.60}")
    height, width = (checked_count(side, "size", MAX_SIZE, least=MIN_SIDE) for side in size)
    return height, width


def _checked_cameras(camera: Any) -> tuple[str, ...]:
    """Return the names that `camera` gives: none, one or several."""
    if camera is None:
        return ()
    cameras = tuple(camera) if isinstance(camera, tuple | list) else (camera,)
    check_camera_names(cameras)
    return cameras


def reset_seed(seed: int, number: int) -> int:
    """Return the reset seed of episode `number`. It differs for every number, and is no evaluation seed."""
    offset = int(np.random.default_rng(seed).integers(EVALUATION_SEEDS.start))
    return (offset + number) % EVALUATION_SEEDS.start


class Recorded(NamedTuple):
    """What the main process is told of an episode in the staging folder."""

    file: Path
    source: str  # of its frames
    steps: int
    changes: int  # how many of its steps change the frame
    lost_states: bool
    ended: bool  # whether the environment ended it, and not a limit on its steps


@dataclass(frozen=True)
class Job:
    """All that a process needs to record episodes."""

    env: Any
    policy: Policy | FramePolicy | None
    size: tuple[int, int]  # of each camera's frames: (height, width)
    cameras: tuple[str, ...]  # empty if the user named none
    seed: int
    max_steps: int  # of an episode
    steps: int | None  # in all
    folder: Path
    earlier: Earlier | None  # None if the folder has no episodes yet
    staging: Path

    def run(self, numbers: range) -> Generator[Recorded, None, None]:
        """Record these episodes into the staging folder."""
        steps_left = self.steps or MAX_COUNT
        height, width = self.size
        with Environment(self.env, (max(len(self.cameras), 1) * height, width), self.cameras or None) as environment:
            check_actions(self.folder, self.earlier.actions if self.earlier else (), environment)
            write_json(self.staging / RECORD, {"actions": describe_space(environment.actions)})
            for number in numbers:
                seed = reset_seed(self.seed, number)
                file = self.staging / f"episode-{number:06}-seed{self.seed}.npz"
                try:
                    with seeded_globally(seed):
                        history, rows = run_episode(environment, self.policy, seed, min(self.max_steps, steps_left))
                except InputError as error:
                    raise InputError(f"episode {number}, reset with seed {seed}: {error}") from error

                yield self.write(file, environment, history, rows)

                steps_left -= len(rows)
                if steps_left == 0:
                    return

    def write(self, file: Path, environment: Environment, history: list[Step], rows: list[np.ndarray]) -> Recorded:
        cameras = self.cameras or (DEFAULT_CAMERA,)
        frames = np.stack([step.frame for step in history])  # [T, cameras · height, width, 3]
        views = dict(zip(cameras, np.split(frames, len(cameras), axis=1), strict=True))
        rewards = [step.reward for step in history[1:]]
        terminated = [step.terminated for step in history[1:]]

        last = history[-1]
        names = self.state_names(last)
        unnamed = last.state.unnamed_order if last.state else ()
        states = _stack_states(history, names or unnamed)
        is_reordered = names and names != unnamed and set(names) >= set(unnamed)
        has_choices = self.earlier is None or self.earlier.has_choices
        kwargs = self.env.kwargs if isinstance(self.env, Registered) else {}
        about: dict[str, Any] = {
            "env": json.dumps({"id": environment.name, "kwargs": kwargs}, default=repr, skipkeys=True),
            "choices": environment.actions.choices if has_choices else 0,
            "state_columns": np.frombuffer(" ".join(names).encode(), np.uint8),
            "unnamed_order": np.array([names.index(name) for name in unnamed] if is_reordered else [], int),
        }
        if cameras == (DEFAULT_CAMERA,):  # that name doesn't tell a real environment which camera to show
            about["source"] = np.frombuffer(environment.source.encode(), np.uint8)
        extras = {COLLECT_PREFIX + key: value for key, value in about.items()}
        write_episode(file, views, np.stack(rows), rewards, terminated, states, extras=extras)

        changed = (frames[1:] != frames[:-1]).any(axis=(1, 2, 3))  # [T - 1]
        lost_states = states is None and history[0].state is not None and bool(names or unnamed)
        ended = last.terminated or last.truncated
        return Recorded(file, environment.source, len(rows), int(changed.sum()), lost_states, ended)

    def state_names(self, step: Step) -> tuple[str, ...]:
        """Return the state's columns in the order to store them in, or nothing to store them without names."""
        state = step.state
        if state is None or (self.earlier and not self.earlier.state_columns):
            return ()
        if self.earlier and set(self.earlier.state_columns) == set(state.columns):
            return self.earlier.state_columns
        is_lone_vector = state.unnamed_order and all(name.partition("[")[0] == ROOT for name in state.columns)
        return () if is_lone_vector else state.columns


def run_episode(
    environment: Environment, policy: Policy | FramePolicy | None, seed: int, max_steps: int
) -> tuple[list[Step], list[np.ndarray]]:
    """Return the T steps of one episode, beginning with its reset, and the T - 1 action rows between them."""
    random_rows = environment.actions.explore(np.random.default_rng([seed, 1]))  # not the environment's own stream
    environment.actions.space.seed(seed + EVALUATION_SEEDS.stop)  # for a policy that samples from it
    step = environment.reset(seed)
    history = [step]
    rows: list[np.ndarray] = []
    while len(rows) < max_steps and not step.terminated and not step.truncated:
        if policy is None:
            row = next(random_rows)
        elif isinstance(policy, FramePolicy):
            row = environment.actions.to_row(environment.actions.from_row(policy(history, rows)))
        else:
            row = act(policy, step.observation, environment.actions)
        step = environment.step(row)
        if not abs(step.reward) <= np.finfo(np.float32).max.item():  # this also refuses NaN
            raise InputError(
                f"{environment.name} gave the reward {step.reward} at step {len(rows)}. It must be finite."
            )
        if not rows:  # one image alone may not show that it is a frame stack
            history[0] = history[0]._replace(frame=environment.recent_frame(0))
        history.append(step._replace(observation=None, info={}))  # these may hold images at full size
        rows.append(row)
    return history, rows


def act(policy: Policy, observation: Any, actions: Actions) -> np.ndarray:
    with reporting("the policy"):
        action = policy(observation)
    try:
        return actions.to_row(action)
    except InputError as error:
        raise InputError(f"the policy must return one action, but {error}") from error


@contextmanager
def seeded_globally(seed: int) -> Iterator[None]:
    """Seed the global RNGs, which policies and some environments sample from, and then give the caller's back."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    torch_state = torch.get_rng_state()
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def _stack_states(history: list[Step], columns: Sequence[str]) -> np.ndarray | None:
    """Return the states [T, S], or None unless every frame has the same columns, and they are finite."""
    states = [step.state for step in history if step.state is not None]
    if not columns or len(states) < len(history) or len({frozenset(state.columns) for state in states}) > 1:
        return None
    rows = np.array([state.take(columns) for state in states])
    return rows if np.isfinite(rows).all() else None


def _can_use_workers(env: Any, policy: object) -> bool:
    if not isinstance(env, Registered) or multiprocessing.current_process().daemon:  # a daemon may start no process
        return False
    try:
        pickle.dumps((env, policy))
    except Exception:  # a lambda, a closure, or an object that holds a file or a lock
        return False
    return True


def _gather(job: Job, results: Generator[Recorded, None, None], episodes: int) -> None:
    """Move episodes into the folder as they are recorded, until there are enough, and tell the user what was added."""
    added = Added(job.folder, job.steps or MAX_COUNT)
    recorded = []
    by_steps = job.steps is not None and job.steps <= episodes * job.max_steps
    total = job.steps if by_steps else episodes
    try:
        with closing(results), progress((), "collecting", "step" if by_steps else "episode", total=total) as bar:
            for result in results:
                recorded.append(result)
                steps = added.add(result.file)
                bar.update(steps if by_steps else 1)
                if added.is_full:
                    break
    finally:
        # After a signal or an error, these are the episodes that were finished and still waited for their turn.
        for file in sorted(job.staging.glob("episode-*.npz"), key=lambda file: natural_sort_key(file.name)):
            if not added.is_full:
                added.add(file)
        if added.episodes:
            note(f"added {added.episodes:,} episodes, {added.steps:,} steps, to {job.folder}, with seed {job.seed}")

    changes = sum(result.changes for result in recorded)
    fraction = changes / sum(result.steps for result in recorded)
    height, width = job.size
    note(f"frames: {width}×{height}, from {recorded[0].source}; {fraction:.0%} of the steps change the frame")
    if changes == 0:
        note(
            "warning: the frames never change within an episode, so a model can learn nothing from them."
            " Check that they show the scene, that the actions move something, and that the size is large enough."
        )
    cut = sum(result.steps == job.max_steps and not result.ended for result in recorded)
    if cut:
        note(
            f"--max-steps cut {cut:,} of the {len(recorded):,} episodes at {job.max_steps:,} steps."
            " Raise it if the model must see what happens later."
        )
    if any(result.lost_states for result in recorded):
        note("warning: some episodes have no states, as theirs were NaN or infinite, or changed in size")


@dataclass
class Added:
    """Moves staged episodes into `folder`, and counts them. The one that reaches `most_steps` is cut there."""

    folder: Path
    most_steps: int
    episodes: int = 0
    steps: int = 0

    @property
    def is_full(self) -> bool:
        return self.steps >= self.most_steps

    def add(self, file: Path) -> int:
        """Move one episode, and return its number of steps."""
        target = self.folder / file.name
        if target.exists():
            raise InputError(f"{target} has appeared: another collection is running. Give each its own seed.")
        steps = Archive(file).length("action")
        if self.steps + steps > self.most_steps:
            steps = self.most_steps - self.steps
            _cut(file, steps)
        record = file.with_name(RECORD)
        if record.exists():
            record.replace(self.folder / RECORD)
        file.replace(target)
        self.episodes += 1
        self.steps += steps
        return steps


def _cut(file: Path, steps: int) -> None:
    with np.load(file) as archive:
        arrays = dict(archive)
    views = {camera: arrays.pop(camera)[: steps + 1] for camera in Archive(file).cameras()}
    actions, rewards, terminated = (arrays.pop(key)[:steps] for key in ("action", "reward", "terminated"))
    states = arrays.pop("state")[: steps + 1] if "state" in arrays else None
    write_episode(file, views, actions, rewards, terminated, states, extras=arrays)
