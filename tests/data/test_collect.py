"""Collecting episodes from Gymnasium environments."""

import itertools
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats
from toy_envs import Dot, fail, noisy

from nanovwm import collect, read_episodes, write_episode
from nanovwm.data.environments import EVALUATION_SEEDS, Actions, Environment
from tiny_runs import ROOT, TOKENIZER

DOT = "toy_envs:Dot-v0"
RGB = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
GREY = RGB[..., [0, 0, 0]]


def contents(folder):
    fields = ("frames", "actions", "rewards", "terminated", "states")
    return [[getattr(episode, name).tobytes() for name in fields] for episode in read_episodes(folder)]


def is_clean(folder):
    return all(file.name == "collect.json" or file.match("episode-*.npz") for file in Path(folder).iterdir())


def test_episodes_are_what_the_environment_gives_when_replayed():
    env = Dot()
    episodes = list(read_episodes(collect(env, "out", 6, noisy, size=16, max_steps=5)))
    assert {episode.terminated[-1] for episode in episodes} == {True, False}
    for seed, episode in zip(env.seeds, episodes, strict=True):
        replay = Dot()
        assert (replay.reset(seed=seed)[0] == episode.states[0]).all() and (replay.render() == episode.frames[0]).all()
        for t, action in enumerate(episode.actions):
            state, reward, terminated, _, _ = replay.step(action)
            assert (state == episode.states[t + 1]).all() and (replay.render() == episode.frames[t + 1]).all()
            assert (np.float32(reward), terminated) == (episode.rewards[t], episode.terminated[t])
        assert terminated or len(episode.actions) == 5


@pytest.mark.parametrize("policy", [None, "toy_envs:noisy"])
def test_workers_change_nothing_and_steps_are_exact(policy):
    np.random.seed(1)
    env = Dot()
    collect(env, "one", policy=policy, size=16, steps=30)
    assert np.random.random() == np.random.RandomState(1).random()
    collect(DOT, "three", policy=policy, size=16, steps=30, workers=3)
    assert contents("one") == contents("three") and is_clean("three") and not multiprocessing.active_children()
    assert sum(len(episode.actions) for episode in read_episodes("three")) == len(env.taken) == 30


def test_a_closure_runs_here_and_sees_the_environments_observations():
    seen = []
    collect(DOT, "out", 2, lambda observation: seen.append(observation) or torch.ones(1), size=16, workers=2)
    assert np.array_equal(seen, np.concatenate([episode.states[:-1] for episode in read_episodes("out")]))


def test_collecting_again_adds_other_episodes():
    env = Dot()
    for seed in (0, 0, 1):
        collect(env, "twice", 2, size=16, seed=seed)
    assert contents("twice")[:4] == contents(collect(Dot(), "once", 4, size=16))
    assert len(set(env.seeds)) == len(contents("twice")) == 6 and max(env.seeds) < EVALUATION_SEEDS.start


@pytest.mark.parametrize(
    ("first", "second", "size", "words"),
    [
        (None, None, 32, "frames of 16×16, not 32×32"),
        (None, spaces.Discrete(2), 16, "continuous actions of size 1, but Dot has discrete"),
        (None, spaces.Box(-2, 2, (1,)), 16, r"from \[-1\] to \[1\], but Dot has actions from \[-2\]"),
        (spaces.Discrete(2), spaces.Discrete(3), 16, "2 discrete actions, but Dot has 3"),
    ],
)
def test_a_folder_of_other_episodes_is_refused(first, second, size, words):
    before = contents(collect(Dot(space=first), "out", 1, size=16))
    with pytest.raises(ValueError, match=words):
        collect(Dot(space=second), "out", 1, size=size)
    assert contents("out") == before and is_clean("out")


def test_episodes_that_were_not_collected_count_too():
    write_episode("out/mine.npz", np.zeros((3, 16, 16, 3), np.uint8), np.zeros((2, 4)))
    with pytest.raises(ValueError, match="actions of size 4"):
        collect(Dot(), "out", 1, size=16)


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-1, 3, (2, 3)),
        spaces.Box(-1, 1, ()),
        spaces.Box(np.float32([-np.inf, 0, -np.inf]), np.float32([np.inf, np.inf, 0])),
        spaces.Box(0, 4, (1,), np.int32),
        spaces.Discrete(3, start=-1),
        spaces.MultiDiscrete([[2, 3], [2, 2]], start=[[1, -1], [0, 5]]),
        spaces.MultiBinary((2, 2)),
    ],
    ids=str,
)
def test_a_stored_row_gives_back_the_action(space):
    env, actions = Dot(space=space), Actions(space)
    rows = np.concatenate([episode.actions for episode in read_episodes(collect(env, "out", 2, size=16))])
    assert (rows.dtype.kind == "f") == isinstance(space, spaces.Box)
    assert all(np.array_equal(actions.from_row(row), taken) for row, taken in zip(rows, env.taken, strict=True))
    space.seed(0)
    for action in (space.sample() for _ in range(20)):
        assert np.array_equal(actions.from_row(actions.to_row(action)), action)


def explored(space, episodes, steps):
    explorers = [Actions(space).explore(np.random.default_rng(seed)) for seed in range(episodes)]
    return np.array([list(itertools.islice(explorer, steps)) for explorer in explorers])[..., 0]


def test_continuous_exploration_covers_the_range_with_jitter_and_long_runs():
    rows = explored(spaces.Box(2, 6, (1,)), 40, 100)
    assert stats.kstest(rows.ravel(), "uniform", (2, 4)).statistic < 0.07
    correlations = [np.corrcoef(row[:-1], row[1:])[0, 1] for row in rows]
    assert 0.1 < min(correlations) < 0.5 and max(correlations) > 0.9
    assert abs(explored(spaces.Box(-3e38, 3e38, (1,)), 1, 50)).max() < 5


def test_discrete_exploration_is_mostly_fresh_with_some_long_holds():
    holds = [len(list(run)) for _, run in itertools.groupby(explored(spaces.Discrete(1000), 1, 5000)[0])]
    assert len(holds) > 2500 and max(holds) >= 15


@pytest.mark.parametrize(
    ("observation", "frame", "state"),
    [
        (RGB, RGB, None),
        (torch.tensor(RGB).permute(2, 0, 1) / 255, RGB, None),
        (RGB[..., 0], GREY, None),
        (np.stack([RGB[..., 1]] * 3 + [RGB[..., 0]]), GREY, None),
        (np.stack([GREY, RGB]), RGB, None),
        ({"depth": RGB[..., 1], "goal": GREY, "view": {"rgb": RGB}, "arm": torch.ones(2)}, RGB, [1, 1]),
        ({"image": RGB[:7, :7], "direction": 2, "mission": "go"}, None, [2]),
        ((1, np.arange(2)), None, [1, 0, 1]),
    ],
)
def test_frames_and_states_are_found_in_any_observation(observation, frame, state):
    env = Dot(observe=lambda _: observation)
    step = Environment(env, 16 if frame is None else 32).reset(0)
    assert np.array_equal(step.frame, env.render() if frame is None else frame)
    assert state == (None if step.state is None else step.state.tolist())


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        (Dot(None), {}, "shows no frames.*render_mode='rgb_array'"),
        (Dot(space=spaces.Dict(arm=spaces.Discrete(2))), {}, "action space is Dict.*ActionWrapper"),
        (Dot(space=spaces.MultiBinary(11)), {}, "over 1024"),
        (Dot(), {"policy": lambda _: (np.zeros(1), None)}, "must return one action"),
        (Dot(), {"policy": lambda _: np.nan}, "must return one action"),
        (Dot(space=spaces.Discrete(2)), {"policy": lambda _: 2}, r"2 is not an action of Discrete\(2\)"),
        (Dot(), {"policy": lambda _: fail()}, r"policy raised RuntimeError.*toy_envs.py, line \d+"),
        (Dot(), {"policy": "toy_envs.py"}, "MODULE:FUNCTION"),
        (Dot(), {"steps": 0}, "steps must be an integer"),
        (Dot, {}, "one gymnasium.Env or its ID"),
    ],
)
def test_mistakes_are_named(env, options, words):
    with pytest.raises(ValueError, match=words):
        collect(env, "out", **options)
    assert list(Path().glob("out/*")) == []


@pytest.mark.parametrize(
    ("name", "workers", "words", "kept"),
    [
        ("Raises", 1, "step raised RuntimeError: the simulator blew up", 2),
        ("Raises", 2, "episode 4, reset with seed", 4),
        ("Dies", 2, "died with exit code 7", 4),
        ("Blind", 2, "shows no frames", 0),
        ("Missing", 1, "MODULE:Name-v0", 0),
    ],
)
def test_the_command_reports_a_fault_and_keeps_finished_episodes(name, workers, words, kept, refusal):
    assert words in refusal("collect", "--env", f"toy_envs:{name}-v0", "--out", "out", "--workers", workers)
    assert len(list(Path("out").glob("*.npz"))) == kept and is_clean("out")


def test_ctrl_c_keeps_finished_episodes():
    with pytest.raises(KeyboardInterrupt):
        collect(Dot(fault=lambda: signal.raise_signal(signal.SIGINT)), "out", size=16)
    assert contents("out") == contents(collect(Dot(), "two", 2, size=16)) and is_clean("out")


@pytest.mark.slow
def test_ctrl_c_stops_workers_that_hang():
    words = [sys.executable, "-m", "nanovwm", "collect", "--env", "toy_envs:Hangs-v0", "--out", "out", "--workers", "2"]
    variables = os.environ | {"PYTHONPATH": f"{ROOT}:{Path(__file__).parent}"}
    with subprocess.Popen(words, env=variables, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        while len(list(Path().glob("hung-*"))) < 2 and process.poll() is None:
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGINT)
        printed = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "added 4 episodes" in printed and "Traceback" not in printed
    assert len(contents("out")) == 4 and is_clean("out")


def test_still_frames_and_bad_states_are_warned_of(capsys):
    collect(Dot(observe=lambda _: {"pixels": RGB, "arm": np.nan}), "out", 1)
    printed = capsys.readouterr().err
    assert (
        "never change" in printed and "no states" in printed and "from observation.pixels; 0% of the steps" in printed
    )


def test_the_command_collects_a_folder_that_trains(run, monkeypatch):
    monkeypatch.setattr("nanovwm.cli.collect.DEFAULT_STEPS", 60)
    printed = run("collect", "--env", DOT, "--out", "out", "--size", 32, "--workers", 1)
    assert ", 60 steps" in printed and "warning" not in printed
    run("train", *TOKENIZER, "data.path=out", "train.steps=1")
