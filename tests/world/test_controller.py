"""`eval.py --plan --env`: starts and goals, the closed loop and its statistics, in the pushing world."""

import io
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.stats
from PIL import Image
from pushing_env import go_down, pusher_is_near
from tqdm import tqdm

from nanovwm import WorldModel
from nanovwm.data.environments import EVALUATION_SEEDS, Environment, Step
from nanovwm.formats.pictures import to_bytes
from nanovwm.messages import InputError
from nanovwm.world.control.controller import compare_returns, compare_successes, score_goals
from nanovwm.world.control.goals import Goals, Start, SuccessTest, find_starts
from nanovwm.world.control.search import Search
from nanovwm.world.control.trials import Planner, Trial, observed_state, run_trials

PUSHING = "pushing_env:Pushing-v0"
TINY = ["--starts", 2, "--plans", 4, "--rounds", 1, "--frames", 1, "--budget", 2]


def starts_of(env, goals, count):
    with Environment(env, 32) as environment:
        return find_starts(environment, goals, count, seed=0)


def downwards(trials):
    return np.tile([0.0, 1.0], (len(trials), 4, 1))  # at stride 4


def test_goals_are_reached_by_their_own_actions_and_success_counts_within_a_model_step():
    starts, test, left_out = starts_of(PUSHING, Goals(2, go_down, pusher_is_near, latest_start=6), 5)
    assert left_out["already_solved"] > 0  # those at the bottom wall
    assert all(start.seed in EVALUATION_SEEDS and not test(start.first, start.goal) for start in starts)
    assert len(starts) == 5 and len({len(start.rows) for start in starts}) > 1
    trials = run_trials(downwards, [Environment(PUSHING, 32) for _ in range(2)], starts, 8, test, "")
    assert all(trial.success and len(trial.rows) <= 2 for trial in trials)


def test_starts_can_be_filtered_and_a_short_run_can_give_its_last_frame():
    goals = Goals(10, go_down, pusher_is_near, keep=lambda start, goal: start[1] < 0.4, or_last=True)
    starts, _, left_out = starts_of("pushing_env:Ending-v0", goals, 3)
    assert left_out["filtered"] > 0
    assert all(start.first.observation[1] < 0.4 and start.goal.terminated for start in starts)


@pytest.mark.parametrize(
    ("kind", "solved_at", "steps", "success"),
    [
        ("Ending", 3, 3, True),
        ("Ending", 4, 3, False),
        ("TimedPushing", 5, 5, True),
        ("TimedEnding", 5, 3, False),
        ("TimedClosing", 5, 3, False),
        ("Ending", None, 3, False),
        ("TimedPushing", None, 2, False),
    ],
)
def test_every_run_stops_at_a_true_ending_and_only_one_to_a_goal_outlasts_the_time_limit(
    kind, solved_at, steps, success
):
    environment = Environment(f"pushing_env:{kind}-v0", 32)
    start = Start(1, [], goal=Step(None, None, None, {}))
    test = SuccessTest(lambda *_: environment.env.unwrapped.steps == solved_at, []) if solved_at else None
    (trial,) = run_trials(downwards, [environment], [start], 6, test, "")
    assert (len(trial.rows), trial.success, trial.ended_at) == (steps, success, 2 if "Timed" in kind else 3)


@pytest.mark.parametrize("flags", [["--env", PUSHING, "--budget", 2, "--success", "pushing_env:pusher_is_near"], []])
@pytest.mark.usefixtures("models_loaded_once")
def test_the_time_left_is_that_of_all_the_planning(run, monkeypatch, flags):
    bars = []

    def progress(items, label, unit, total):
        bar = tqdm(total=total, file=io.StringIO())
        bars.extend([(total, bar)] if label == "planner" else [])
        return bar

    monkeypatch.setattr("nanovwm.world.control.trials.progress", progress)
    monkeypatch.setattr("nanovwm.world.control.pushing.MAX_STEPS", 2)
    run("eval", "--plan", "--starts", 2, "--plans", 4, "--rounds", 1, "--frames", 1, *flags)
    assert [(at_first, bar.total - bar.n) for at_first, bar in bars] == [(8, 4), (4, 0)]


@pytest.mark.parametrize("side", [2, 12])
def test_the_picture_test_is_fair_to_a_small_object_on_a_still_background(side):
    background = np.random.default_rng(0).integers(0, 50, (64, 64, 3), np.uint8)

    def at(x):
        frame = background.copy()
        frame[20 : 20 + side, x : x + side] += 200
        return Step(None, frame, None, {})

    test = SuccessTest(None, [Start(0, [], at(10), at(x)) for x in (10, 10, 10, 10, 30, 35, 40)])
    assert test(at(31), at(30)) and not test(at(37), at(30))
    assert not test(Step(None, background, None, {}), at(30))


@pytest.mark.parametrize("answer", [None, 0.3, np.ones(2)])
def test_a_test_of_success_must_answer_yes_or_no(answer):
    step = Step(None, None, None, {})
    with pytest.raises(InputError, match="the test of success"):
        SuccessTest(lambda *_: answer, [])(step, step)


def test_the_model_observes_frames_and_joined_actions_at_its_stride():
    model = SimpleNamespace(dataset=SimpleNamespace(stride=2), horizon=8, context_frames=2, state_size=0)
    model.start = lambda frames, past_actions, **_: (to_bytes(frames).flatten().tolist()[::3], past_actions.tolist())
    # One step of lead-in, and six since the start.
    frames = [Step(None, np.full((1, 1, 3), t, np.uint8), None, {}) for t in range(8)]
    trial = Trial(Start(0, [None]), None, frames, [np.array([t]) for t in range(1, 7)])  # action t leads from frame t
    assert observed_state(model, [trial], Planner(), seed=0) == ([1, 3, 5, 7], [[[0, 0], [3, 4], [5, 6]]])


def test_a_start_fares_the_same_in_any_batch_at_a_stride(tiny):
    info = replace(tiny.dataset, stride=2, action_size=4)
    model = WorldModel(tiny.tokenizer, tiny.dynamics, replace(tiny.metadata, datasets={"joined": info}))
    goals = Goals(2, success=lambda *_: False, latest_start=3)
    planner = Planner(Search(frames=1, plans=3, rounds=1, elites=3))
    together, alone = (score_goals(model, PUSHING, goals, planner, 2, 3, batch_size=size) for size in (2, 1))
    for ours, theirs in zip(together.trials["planner"], alone.trials["planner"], strict=True):
        assert np.shape(ours.rows) == (3, 2)
        np.testing.assert_allclose(ours.rows, theirs.rows, atol=1e-5)


def test_intervals_and_verdicts():
    def solving(count):
        return [Trial(None, None, [], success=number < count) for number in range(10)]

    report = compare_successes(solving(8), solving(2))
    assert report["planner"]["interval"] == pytest.approx([0.490, 0.943], abs=1e-3)  # Wilson's, for 8 of 10
    assert report["better_than_random"]  # 6 wins of 6 have a chance of 1/64
    assert not any(compare_successes(solving(7), solving(count))["better_than_random"] for count in (2, 7, 10))

    returns = np.random.default_rng(0).normal(size=(2, 12)) + np.array([[2], [0]])
    planner, random = ([Trial(None, None, [], rewards=[value]) for value in row] for row in returns)
    report = compare_returns(planner, random)
    assert report["difference"]["interval"] == pytest.approx(scipy.stats.ttest_rel(*returns).confidence_interval())
    assert report["better_than_random"] and not compare_returns(random, planner)["better_than_random"]


@pytest.mark.usefixtures("models_loaded_once")
def test_the_command_runs_both_tasks(run):
    hooks = ["--success", "pushing_env:pusher_is_near", "--policy", "pushing_env:go_down"]
    printed = run("eval", "--plan", "--env", PUSHING, *TINY, *hooks, "--goal-steps", 3, "--method", "cem", "--out", "o")
    assert printed.count("no better than random") == 2 and "pusher_is_near(" in printed
    report = json.loads(Path("o/plan.json").read_text())
    assert (report["protocol"]["method"], report["protocol"]["temperature"]) == ("cem", 0)
    assert len(report["goal"]["outcomes"]) == 2 and report["reward"]["outcomes"][0]["planner"]["steps"] == 2
    assert Image.open("o/plan-goal.gif").width > Image.open("o/plan-reward.gif").width


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env pushing_env:Pushing-v0", "Add --plan"),
        ("--data pushing --method cem", "--method is for scoring a controller"),
        ("--plan --beta 11", "beta must be from 0 to 10"),
        ("--plan --goal-steps 5", "--goal-steps is for --plan --env"),
        ("--plan --env pushing_env:Pushing-v0 --task reward --policy a:b", "--policy has no use"),
        ("--plan --env pushing_env:ThreeActions-v0", "takes continuous actions of size 2"),
        ("--plan --env pushing_env:Ending-v0 --task goal", "ended within 25 steps"),
        (
            "--plan --env pushing_env:Unseeded-v0 --task goal --starts 2 --success pushing_env:pusher_is_near",
            "not repro",
        ),
    ],
)
@pytest.mark.usefixtures("models_loaded_once")
def test_mistakes_are_named(refusal, flags, message):
    assert message in refusal("eval", *flags.split())


@pytest.mark.slow
def test_the_bundled_model_reaches_more_goals_than_random_actions(run):
    flags = ["--starts", 16, "--goal-steps", 6, "--budget", 12, "--frames", 3, "--plans", 16, "--rounds", 2]
    printed = run("eval", "--plan", "--env", PUSHING, *flags, "--task", "goal", "--out", "o")
    assert "The planner is better than random" in printed
