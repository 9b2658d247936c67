"""`perform`, which most training tests rely on, fails unless the run ends as it was asked to."""

import itertools
import signal
from pathlib import Path

import pytest

from nanovwm.training import loop
from tiny_runs import SHORT, at_step, logged, perform


@pytest.fixture
def recipe():
    """The arguments of a run of six steps."""
    Path("text.toml").write_text('task = "text"')
    return ["--config", "text.toml", *SHORT, "train.device=cpu", "train.out=run"]


def exits_with(status):
    def leave(*_):
        raise SystemExit(status)

    return leave


def test_a_stop_that_was_asked_for_passes(recipe):
    perform(recipe, stop_at=3)
    assert logged("run", "step") == [1, 2, 3]


@pytest.mark.parametrize("stop_at", [None, 3])
@pytest.mark.parametrize("argv", [["--no-such-flag"], ["--help"], ["--config", "no-such-recipe"]])
def test_a_command_that_never_trains_fails(argv, stop_at):
    with pytest.raises(AssertionError, match="with status"):
        perform(argv, stop_at)


@pytest.mark.parametrize("stop_at", [None, 3])
def test_an_exit_that_was_not_asked_for_fails(recipe, stop_at):
    with at_step(2, exits_with(143)), pytest.raises(AssertionError, match="nothing had asked it to stop"):
        perform(recipe, stop_at)


@pytest.mark.parametrize("stop_at", [6, 7])
def test_a_stop_that_comes_too_late_fails(recipe, stop_at):
    with pytest.raises(AssertionError, match="ran to its end"):
        perform(recipe, stop_at)


@pytest.mark.parametrize(
    ("function", "fault", "message"),
    [
        ("loop.signal_of_any_rank", lambda _: 0, "ran to its end"),
        ("checkpoints.save", lambda *_: Path("elsewhere/step"), "without saving step 3"),
        ("checkpoints.save", exits_with(1), "exit with status 1"),
    ],
)
def test_a_loop_that_mishandles_the_signal_fails(recipe, monkeypatch, function, fault, message):
    monkeypatch.setattr(f"nanovwm.training.{function}", fault)
    with pytest.raises(AssertionError, match=message):
        perform(recipe, stop_at=3)


def test_a_loop_that_stops_a_step_late_fails(recipe, monkeypatch):
    answers = itertools.chain([0, 0, 0], itertools.repeat(signal.SIGTERM))
    monkeypatch.setattr(loop, "signal_of_any_rank", lambda _: next(answers))
    with pytest.raises(AssertionError, match="stopped at step 4, not 3"):
        perform(recipe, stop_at=3)
