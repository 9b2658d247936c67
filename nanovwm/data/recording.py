"""Run a policy or random actions in a real environment, and write each episode to a file, for collect.py.

An episode depends only on the seed and its number, so any process may record it.
"""

import json
import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..formats.weights import write_json
from ..messages import InputError
from .appending import RECORD, Earlier, check_actions, describe_space
from .environments import EVALUATION_SEEDS, Actions, Environment, Registered, Step, reporting
from .layouts.npz import COLLECT_PREFIX
from .observations import ROOT
from .write import DEFAULT_CAMERA, write_episode

MAX_COUNT = 10**9  # of episodes or steps
Policy = Callable[[Any], Any]  # from the environment's own observation to its own action


class FramePolicy(ABC):
    """A policy that sees an episode as it is being stored, and not the environment's observations."""

    @abstractmethod
    def __call__(self, history: list[Step], rows: list[np.ndarray]) -> np.ndarray:
        """Return the next action's row [A], after the steps `history` and the action `rows` between them."""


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
