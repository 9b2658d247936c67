"""Collect episodes from a Gymnasium environment, with the user's policy or by random exploration.

Each episode is recorded (recording.py) into a hidden staging folder, and the main process moves finished files into
the data set in order. Whatever stops the collection, the data set gets every finished episode, and no partial file.
"""

import multiprocessing
import pickle
import secrets
import signal
import tempfile
import threading
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ..arguments import MAX_SEED, checked_count, import_function
from ..messages import InputError, note, progress
from .appending import RECORD, check_folder, next_number
from .environments import Registered, with_kwargs
from .episodes import MAX_BYTES, MAX_FRAMES, natural_sort_key
from .frame_arrays import MIN_SIDE
from .layouts.npz import Archive
from .recording import MAX_COUNT, FramePolicy, Job, Policy, Recorded
from .workers import in_workers, usable_cores
from .write import check_camera_names, write_episode

DEFAULT_EPISODES = 100
MAX_SIZE = 1024
MAX_WORKERS = 256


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
