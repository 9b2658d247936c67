"""Find starts and goals in any environment, and test from pictures whether a goal is reached.

A goal is a later frame of a held-out run, so it can be reached, and no environment needs code of its own. A start is
reached again by resetting with the run's seed and replaying its actions.

Shapes: H×W pixels, A the size of one of the environment's actions.
"""

import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import scipy  # it loads a submodule on first use, so other commands start no slower

from ...data.environments import EVALUATION_SEEDS, Environment, Step, reporting
from ...data.recording import Policy, act, seeded_globally
from ...messages import InputError, progress

BLUR = 1 / 32  # the Gaussian's deviation, as a fraction of the frame's side
PICTURE_TOLERANCE = 0.2  # of the typical difference between a start and its goal
CALIBRATION_RUNS = 20  # which measure that difference
RUNS_PER_START = 20  # the search for starts gives up after this many runs for each that it found,
SPARE_RUNS = 100  # and this many more
RENDER_TOLERANCE = 2  # in levels of 255: a GPU doesn't always render the same scene to the same bytes


class Goals(NamedTuple):
    """How starts and goals are chosen. Steps are the environment's, not the model's."""

    steps: int = 25  # from the start to the goal
    policy: Policy | None = None  # it makes the runs; None is the random explorer
    success: Callable[[Any, Any], Any] | None = None  # of an observation and the goal's; None compares pictures
    keep: Callable[[Any, Any], Any] | None = None  # of a start's observation and the goal's: whether to use them
    latest_start: int = 50  # a start is a random step up to this one
    or_last: bool = False  # if a run ends too soon, take its last frame as the goal


class Start(NamedTuple):
    seed: int  # of the reset
    rows: list[np.ndarray]  # the actions [A] that lead from the reset to the start
    first: Step | None = None  # what the environment shows there. A start without a goal has neither of these
    goal: Step | None = None


class NoGoals(InputError):
    """The environment's runs offer no start and goal."""


def held_out_seeds(seed: int) -> Iterator[int]:
    """Yield reset seeds that collection never uses."""
    offset = int(np.random.default_rng(seed).integers(len(EVALUATION_SEEDS)))
    for number in itertools.count(offset):
        yield EVALUATION_SEEDS[number % len(EVALUATION_SEEDS)]


def picture_difference(frame: np.ndarray, other: np.ndarray) -> float:
    """Return the mean squared difference of two uint8 frames [H, W, 3], blurred so that a near miss counts for less."""
    H, W, _ = frame.shape
    difference = (frame.astype(np.float32) - other) / 255
    blurred = scipy.ndimage.gaussian_filter(difference, sigma=(BLUR * H, BLUR * W, 0))
    return float(np.square(blurred).mean())


class SuccessTest:
    """Says whether a step has reached a goal: by the user's `function`, or else by their pictures.

    The pictures' threshold is relative to how much the `samples` differ from their goals. A still background adds
    nothing to either difference, so a small object is judged as strictly as a large one.
    """

    def __init__(self, function: Callable[[Any, Any], Any] | None, samples: list[Start]) -> None:
        self.function = function
        self.threshold = None
        if function is not None:
            name = getattr(function, "__name__", type(function).__name__)
            self.description = f"{name}(observation, goal_observation)"
            return
        differences = [picture_difference(s.first.frame, s.goal.frame) for s in samples if s.first and s.goal]
        moved = [difference for difference in differences if difference > 0]
        self.threshold = PICTURE_TOLERANCE * float(np.median(moved)) if moved else 0.0
        self.description = (
            f"the blurred frame's mean squared difference from the goal is at most {self.threshold:.2g},"
            f" which is {PICTURE_TOLERANCE:.0%} of a typical start's"
        )

    def __call__(self, step: Step, goal: Step) -> bool:
        if self.function is None:
            assert self.threshold is not None
            return picture_difference(step.frame, goal.frame) <= self.threshold
        with reporting("the test of success"):
            answer = self.function(step.observation, goal.observation)
            is_reached = bool(answer)
        if answer is None or answer not in (True, False):
            raise InputError(f"the test of success must return True or False, not {answer!r:.60}")
        return is_reached


def find_starts(
    environment: Environment, goals: Goals, count: int, seed: int
) -> tuple[list[Start], SuccessTest, dict[str, int]]:
    """Return `count` unsolved starts, their test of success, and the number of runs left out for each reason.

    There are fewer starts if too few runs are of use.
    """
    candidates = (_draw_start(environment, goals, reset_seed) for reset_seed in held_out_seeds(seed))
    first_candidates = []
    if goals.success is None:
        for start in itertools.islice(candidates, SPARE_RUNS):
            first_candidates.append(start)
            if len(first_candidates) - first_candidates.count(None) == CALIBRATION_RUNS:
                break
    test = SuccessTest(goals.success, [start for start in first_candidates if start])

    starts: list[Start] = []
    left_out = Counter({"already_solved": 0, "too_short": 0, "filtered": 0})
    with progress((), "finding starts", "start", total=count) as bar:
        for start in itertools.chain(first_candidates, candidates):
            if start is None or start.first is None or start.goal is None:
                left_out["too_short"] += 1
            elif test(start.first, start.goal):
                left_out["already_solved"] += 1
            elif goals.keep and not goals.keep(start.first.observation, start.goal.observation):
                left_out["filtered"] += 1
            else:
                starts.append(start)
                bar.update()
            if len(starts) == count or left_out.total() >= SPARE_RUNS + RUNS_PER_START * len(starts):
                break

    if not starts:
        raise NoGoals(
            f"{environment.name} gave no start in {left_out.total()} runs: {left_out['too_short']} ended within"
            f" {goals.steps} steps, and {left_out['already_solved']} began at their goal."
            " Change --goal-steps, or give a --policy that lasts and moves."
        )
    return starts, test, dict(left_out)


def _draw_start(environment: Environment, goals: Goals, seed: int) -> Start | None:
    """Make a run, and return a random step of it with its goal, or None if the run ends too soon."""
    rng = np.random.default_rng([seed, 1])
    begin = int(rng.integers(goals.latest_start + 1))
    random_rows = environment.actions.explore(rng)
    environment.actions.space.seed(seed + EVALUATION_SEEDS.stop)  # for a policy that samples from it
    rows: list[np.ndarray] = []
    with seeded_globally(seed):
        step = environment.reset(seed)
        history = [_kept(step)]
        while len(rows) < begin + goals.steps and not step.terminated and not step.truncated:
            if goals.policy is None:
                rows.append(next(random_rows))
            else:
                rows.append(act(goals.policy, step.observation, environment.actions))
            step = environment.step(rows[-1])
            history.append(_kept(step))

    latest = len(rows) - goals.steps  # the last step that has a goal
    if latest < 0 and not goals.or_last:
        return None
    if begin > latest:
        begin = int(rng.integers(max(latest, 0) + 1))
    end = min(begin + goals.steps, len(rows))
    return Start(seed, rows[:begin], history[begin], history[end])


def _kept(step: Step) -> Step:
    """Return a copy that lasts: an environment may write its next observation into the same array."""
    return step._replace(observation=copy.deepcopy(step.observation), info={})


def frame_and_state(step: Step) -> Step:
    """Return `step` without its observation and info, which may hold images at full size."""
    return step._replace(observation=None, info={})


def replay(environment: Environment, start: Start) -> list[Step]:
    """Bring `environment` to `start`, and return what it showed from its reset up to there."""
    with seeded_globally(start.seed):
        steps = [frame_and_state(environment.reset(start.seed))]
        steps += [frame_and_state(environment.step(row)) for row in start.rows]
    if start.first is not None and np.abs(steps[-1].frame.astype(int) - start.first.frame).max() > RENDER_TOLERANCE:
        raise NoGoals(
            f"{environment.name} is not reproducible: reset(seed={start.seed}) and the same {len(start.rows)} actions"
            " gave another frame the second time, so a goal may be out of reach."
            " Take all of its randomness from self.np_random, after super().reset(seed=seed), or use --task reward."
        )
    return steps
