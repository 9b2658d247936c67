"""Collecting episodes from Gymnasium environments."""

import itertools
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy import stats
from toy_envs import Dot, Scrambled, fail, noisy, two_cameras

import nanovwm
from nanovwm import RealEnv, WorldModel, read_episode, read_episodes, write_episode
from nanovwm.cli.flags import DEMO_MODEL, make_parser
from nanovwm.data.environments import EVALUATION_SEEDS, Actions, Environment
from nanovwm.data.episodes import Reading
from nanovwm.data.find import find_episodes
from nanovwm.models.spaces import Space
from nanovwm.world.control.real_world import robot_states
from nanovwm.world.data.sources import read_source
from nanovwm.world.data.states import in_state_order, state_names, state_size
from tiny_runs import ROOT, TOKENIZER

DOT = "toy_envs:Dot-v0"
CAMERAS = "toy_envs:Cameras-v0"
RGB = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
GREY = RGB[..., [0, 0, 0]]


def collect(*arguments, seed=0, **options):
    return nanovwm.collect(*arguments, seed=seed, **options)


def sources(folder):
    return [read_source(entry, Reading(), (16, 16)) for entry in find_episodes(folder, None)[1]]


def contents(folder, camera=None):
    fields = ("frames", "actions", "rewards", "terminated", "states")
    return [[getattr(episode, name).tobytes() for name in fields] for episode in read_episodes(folder, camera)]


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
    assert [(rows == limit).mean() for limit in (2, 6)] == pytest.approx([0.2, 0.2], abs=0.06)
    assert stats.kstest(rows[(rows > 2) & (rows < 6)], "uniform", (2, 4)).statistic < 0.07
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
    assert state == (None if step.state is None else step.state.values.tolist())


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
        (Dot(), {"env_kwargs": {"mass": 1}}, "made already"),
        (DOT, {"env_kwargs": ["mass"]}, "must be a dict"),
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


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_keeps_finished_episodes(number):
    handler = signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt):
        collect(Dot(fault=lambda: signal.raise_signal(number)), "out", size=16)
    assert contents("out") == contents(collect(Dot(), "two", 2, size=16)) and is_clean("out")
    assert signal.getsignal(number) == handler


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_stops_a_worker_that_hangs_and_keeps_the_episodes_that_wait_for_it(send, number):
    words = [sys.executable, "-m", "nanovwm", "collect", "--env", "toy_envs:Hangs-v0", "--out", "out", "--workers", "2"]
    variables = os.environ | {"PYTHONPATH": f"{ROOT}:{Path(__file__).parent}"}
    with subprocess.Popen(words, env=variables, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        while len(list(Path().glob("hung-*"))) < 2 and process.poll() is None:
            time.sleep(0.1)
        send(process.pid, number)
        printed = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "added 4 episodes" in printed and "Traceback" not in printed
    assert len(contents("out")) == 4 and is_clean("out")


def test_each_collection_is_new_unless_it_is_given_a_seed(run):
    words = ["collect", "--env", DOT, "--episodes", 2, "--size", 16, "--workers", 1, "--out"]
    seed = run(*words, "train").partition("with seed ")[2].split()[0]
    run(*words, "test")
    nanovwm.collect(Dot(), "python", 2, size=16)
    run(*words, "again", "--seed", seed)
    assert len({tuple(episode) for folder in ("train", "test", "python") for episode in contents(folder)}) == 6
    assert contents("again") == contents("train")


def test_episodes_that_max_steps_cut_are_counted(capsys):
    episodes = list(read_episodes(collect(Dot(), "out", 6, size=16, max_steps=5)))
    cut = sum(not episode.terminated[-1] for episode in episodes)
    assert f"--max-steps cut {cut} of the 6 episodes at 5 steps" in capsys.readouterr().err
    collect(gym.wrappers.TimeLimit(Dot(), 2), "out", 2, size=16, max_steps=2)
    collect(Dot(), "out", size=16, steps=2)
    assert "--max-steps" not in capsys.readouterr().err


def grey_frame(env):
    return np.roll(RGB[..., 0], env.time // 2, axis=1)


@pytest.mark.parametrize(
    ("depth", "axis", "padding"), [(4, 2, "reset"), (4, 0, "zero"), (3, 0, "reset"), (3, 2, "zero"), (2, 0, "zero")]
)
def test_a_stack_of_grey_frames_gives_the_newest(depth, axis, padding):
    stacked = gym.wrappers.FrameStackObservation(Grey(observe=grey_frame), depth, padding_type=padding)
    env = gym.wrappers.TransformObservation(stacked, lambda stack: np.moveaxis(stack, 0, axis), None)
    for episode in read_episodes(collect(env, "out", 2, size=32)):
        assert np.array_equal(episode.frames, [np.roll(GREY, t // 2, axis=1) for t in range(len(episode.frames))])


class Grey(Dot):
    observation_space = spaces.Box(0, 255, (32, 32), np.uint8)


def test_the_state_is_in_the_spaces_order_also_in_an_episode_that_is_cut():
    env = Scrambled()
    collect(env, "out", size=16, steps=10)
    for seed, source in zip(env.seeds, sources("out"), strict=True):
        replay = Scrambled()
        observations = [replay.reset(seed=seed)[0], *(replay.step(row[:1])[0] for row in source.steps(slice(None)))]
        assert np.array_equal(
            source.states(slice(None)), [spaces.flatten(env.observation_space, x) for x in observations]
        )
        assert source.state_columns == "at[0] at[1] joints[0] joints[1] speed[0]"


def test_a_batch_of_one_is_a_frame_and_a_state():
    observation = {"rgb": torch.tensor(RGB)[None], "state": torch.arange(9.0)[None]}
    episode = read_episode(collect(Dot(observe=lambda _: observation), "out", 1, size=32))
    assert (episode.frames == RGB).all() and (episode.states == np.arange(9)).all()


def write_unnamed(folder):
    """An episode of Scrambled, as it was collected before states had names: speed, and then at."""
    states = [[50 + t, 5, -1] for t in range(3)]
    write_episode(f"{folder}/episode-000000-seed0.npz", np.stack([RGB[:16, :16]] * 3), [[0.5]] * 2, states=states)


def test_a_folder_of_states_without_names_keeps_its_order():
    write_unnamed("old")
    collect(Scrambled(), "old", 2, size=16)
    for episode in read_episodes("old"):
        assert np.array_equal(episode.states[:, [0, 2]], [[50 + t, -1] for t in range(len(episode.frames))])
    assert state_size(sources("old")) == 3 and state_names(sources("old")) == ()


def test_a_model_gets_states_in_the_order_that_it_was_trained_on():
    (source,) = sources(collect(Scrambled(), "new", 1, size=16))
    environment = Environment(Scrambled(), 16)
    environment.reset(0)
    step = environment.step([0])
    x = step.observation["at"][0]
    for names, wanted in [((), [51, x, -1]), (state_names([source]), [x, -1, 7, 8, 51])]:
        space = Space(size=len(wanted), names=names)
        assert robot_states(SimpleNamespace(state_size=space.size, states=space), [step]).tolist() == [wanted]
        (ordered,) = in_state_order([source], space)
        assert np.array_equal(ordered.states(slice(1, 2))[0] == wanted, np.not_equal(wanted, x))  # another start


def test_a_model_of_named_states_refuses_collected_ones_without_names():
    write_unnamed("old")
    with pytest.raises(ValueError, match="may not be in the model's order"):
        in_state_order(sources("old"), Space(size=3, names=("at[0]", "at[1]", "speed[0]")))
    assert len(in_state_order(sources("old"), Space(size=3, names=("shoulder", "elbow", "wrist")))) == 1


def test_folders_of_two_orders_are_not_one_data_set():
    write_unnamed("all/old")
    env = Scrambled()
    env.observe = lambda _: {"speed": 50, "at": np.ones(2)}
    collect(env, "all/new", 1, size=16)
    with pytest.raises(ValueError, match="order of the observation space"):
        state_size(sources("all"))


def test_the_number_of_discrete_actions_is_the_spaces():
    env = Dot(space=spaces.Discrete(5))
    assert [source.choices for source in sources(collect(env, "new", 2, lambda _: 1, size=16))] == [5, 5]
    # A run on a folder that doesn't say has 2 actions, and must be able to go on.
    write_episode("old/0.npz", np.stack([RGB[:16, :16]] * 3), [0, 1])
    assert [source.choices for source in sources(collect(env, "old", 1, lambda _: 1, size=16))] == [2, 2]


@pytest.mark.slow
def test_a_run_goes_on_when_the_last_action_is_first_taken():
    keys = {"model.pretrained": str(DEMO_MODEL), "data.path": "out", "data.clip_frames": 3, "data.holdout": 0}
    keys |= {"data.add_episodes": True, "train.steps": 1, "train.batch_size": 1}
    for action in (1, 4):
        collect(Dot(space=spaces.Discrete(5)), "out", 2, lambda _, action=action: action, size=32)
        assert WorldModel.from_pretrained(nanovwm.train("finetune", keys, resume=True)).actions.choices == 5


def test_arguments_reach_the_environment_and_are_recorded(run, refusal):
    words = ["collect", "--env", "toy_envs:Options-v0", "--out", "out", "--episodes", 2, "--workers", 2]
    run(*words, "--env-kwargs", "mass=2.5", "sizes=(3, 4)", "--env-kwargs", "sticky=false", "name=a=b")
    collect("toy_envs:Options-v0", "out", 1, env_kwargs={"mass": 7})
    assert [episode.states[0].tolist() for episode in read_episodes("out")] == [[2.5, 3, 4, 0, 3]] * 2 + [
        [7, 0, 0, 1, 0]
    ]
    recorded = [json.loads(np.load(file)["collect/env"].item()) for file in sorted(Path("out").glob("*.npz"))]
    assert recorded[0]["kwargs"] == {"mass": 2.5, "sizes": [3, 4], "sticky": False, "name": "a=b"}
    assert recorded[2] == {"id": "toy_envs:Options-v0", "kwargs": {"mass": 7}}
    assert "unexpected keyword argument 'weight'" in refusal(*words, "--env-kwargs", "weight=1")
    with pytest.raises(SystemExit):
        make_parser("collect", None).parse_args([*map(str, words[1:]), "--env-kwargs", "mass"])


def test_arguments_reach_a_real_environment_of_a_model(refusal):
    real = RealEnv("toy_envs:Options-v0", WorldModel.from_pretrained(DEMO_MODEL), env_kwargs={"mass": 3})
    assert real.env.reset()[0][0] == 3
    words = ["eval", "--model", DEMO_MODEL, "--plan", "--env-kwargs", "weight=1"]
    assert "unexpected keyword argument 'weight'" in refusal(*words, "--env", "toy_envs:Options-v0")
    assert "is for --plan --env" in refusal(*words)


def test_atari_is_imported_for_its_ids(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="pip install ale-py"):
        patch.setitem(sys.modules, "ale_py", None)
        collect("ALE/Dot-v5", "out", 1)
    Path("ale_py.py").write_text("import gymnasium, toy_envs\ngymnasium.register('ALE/Dot-v5', toy_envs.Dot)")
    monkeypatch.syspath_prepend(Path.cwd())
    try:
        assert len(contents(collect("ALE/Dot-v5", "out", 1, size=16))) == 1
    finally:
        del sys.modules["ale_py"], gym.registry["ALE/Dot-v5"]


def test_still_frames_and_bad_states_are_warned_of(capsys):
    collect(Dot(observe=lambda _: {"pixels": RGB, "arm": np.nan}), "out", 1)
    printed = capsys.readouterr().err
    assert (
        "never change" in printed and "no states" in printed and "from observation.pixels; 0% of the steps" in printed
    )


def test_the_command_collects_a_folder_that_trains(run, monkeypatch):
    monkeypatch.setattr("nanovwm.cli.collect.DEFAULT_STEPS", 60)
    printed = run("collect", "--env", DOT, "--out", "out", "--seed", 0, "--size", 32, "--workers", 1)
    assert ", 60 steps" in printed and "warning" not in printed
    run("train", *TOKENIZER, "data.path=out", "train.steps=1")


def test_each_camera_is_stored_under_its_name_also_in_an_episode_that_is_cut(run):
    words = ["--camera", "wrist", "front", "--size", 8, 16, "--steps", 13, "--max-steps", 2, "--workers", 2]
    words += ["--seed", 0]
    assert "16×8, from observation.pixels.Wrist and observation.front" in run(
        "collect", "--env", CAMERAS, "--out", "out", *words
    )
    fronts = list(read_episodes("out", "front"))
    assert [len(episode.actions) for episode in fronts] == [2] * 6 + [1]
    for front, wrist in zip(fronts, read_episodes("out", "wrist"), strict=True):
        assert front.frames.shape[1:] == (8, 16, 3) and np.array_equal(wrist.frames, 255 - front.frames)
        assert np.array_equal(front.frames[:, 0, :, 0].argmax(axis=1), front.states[:, 0].astype(int))
    collect(CAMERAS, "alone", size=(8, 16), steps=13, max_steps=2, workers=1, camera="wrist")
    assert contents("alone") == contents("out", "wrist")


@pytest.mark.parametrize(
    ("first", "second", "size", "words"),
    [
        (["front", "wrist"], "front", (8, 16), r"cameras \[front, wrist\], not \[front\]"),
        (["front", "wrist"], None, (8, 16), "Use --camera front wrist"),
        ("wrist", None, (8, 16), "Use --camera wrist"),
        (None, "wrist", (8, 16), "Name no camera"),
        (["front", "wrist"], ["wrist", "front"], (16, 8), "Use --size 8 16"),
    ],
)
def test_a_folder_of_other_cameras_is_refused(first, second, size, words):
    for _ in range(2):
        collect(CAMERAS, "out", 1, size=(8, 16), camera=first)
    with pytest.raises(ValueError, match=words):
        collect(CAMERAS, "out", 1, size=size, camera=second)
    with pytest.raises(ValueError, match="has discrete actions"):
        collect(Dot(space=spaces.Discrete(2), observe=two_cameras), "out", 1, size=(8, 16), camera=first)
    assert len(list(Path("out").glob("*.npz"))) == 2 and is_clean("out")


@pytest.mark.parametrize(
    ("env", "options", "words"),
    [
        (CAMERAS, {"camera": "top"}, "no camera 'top'. Choose from front, pixels.Wrist"),
        (CAMERAS, {"camera": ["front", "arm"]}, "no camera 'arm'"),
        (CAMERAS, {"camera": ["wrist", "pixels.wrist"]}, "Name it once"),
        (CAMERAS, {"camera": ["front", "Front"]}, "named twice"),
        (CAMERAS, {"camera": "state"}, "such as 'observation.state'"),
        (CAMERAS, {"camera": []}, "no cameras"),
        (CAMERAS, {"camera": 0}, "must be a printable str"),
        (CAMERAS, {"size": (8, 8, 3)}, r"a side, or \(height, width\)"),
        (CAMERAS, {"size": (8, 4)}, "size must be an integer from 8"),
        (DOT, {"camera": "front"}, "no pixels"),
    ],
)
def test_mistaken_cameras_and_sizes_are_named(env, options, words):
    with pytest.raises(ValueError, match=words):
        collect(env, "out", 1, **options)
    assert list(Path().glob("out/*")) == []


@pytest.mark.parametrize(
    ("observation", "camera", "views"),
    [
        ({"front": RGB, "wrist": GREY}, ("observation.images.WRIST", "front"), [GREY, RGB]),
        ({"front": RGB, "wrist": GREY}, "observation/wrist", [GREY]),
        ({"front": RGB, "wrist": GREY}, "image", [RGB]),
        ({"base": {"rgb": RGB}, "hand": {"rgb": GREY}}, ("sensors.hand.rgb", "base.rgb"), [GREY, RGB]),
        ({"goal": {"image": GREY}, "view": RGB}, "image", [RGB]),
        ({"old": {"view": GREY}, "view": RGB}, ("view",), [RGB]),
        ({"view": RGB, "depth": RGB[..., 0]}, "depth", [GREY]),
        ((RGB, GREY), ("1", "0"), [GREY, RGB]),
    ],
)
def test_a_frame_is_the_named_views_from_top_to_bottom(observation, camera, views):
    environment = Environment(Dot(observe=lambda _: observation), (32 * len(views), 32), camera)
    assert np.array_equal(environment.reset(0).frame, np.concatenate(views))


def test_a_small_array_is_a_camera_only_if_it_has_a_name_of_its_own():
    env = Dot(observe=lambda _: {"image": RGB[:16, :16], "wrist": GREY[:16, :16]})
    assert np.array_equal(Environment(env, 16, "image").reset(0).frame, env.render())
    assert np.array_equal(Environment(env, 16, "wrist").reset(0).frame, GREY[:16, :16])


def test_views_that_cannot_be_stacked_are_refused():
    env = Dot(observe=lambda _: {"base": {"rgb": RGB}, "hand": {"rgb": GREY}})
    with pytest.raises(ValueError, match="multiple of 2"):
        Environment(env, 33, ("base.rgb", "hand.rgb"))
    with pytest.raises(ValueError, match=r"several cameras that match 'rgb'. Choose from base.rgb, hand.rgb"):
        Environment(env, 32, ("base.rgb", "rgb")).reset(0)


def test_written_views_are_read_back_and_must_be_equally_long():
    views = {"front": np.stack([RGB] * 3), "observation.state": np.stack([GREY[:16]] * 3)}
    write_episode("e.npz", views, np.zeros((2, 1)), states=np.ones((3, 2)))
    for camera, frames in views.items():
        episode = read_episode("e.npz", camera)
        assert np.array_equal(episode.frames, frames) and episode.states.shape == (3, 2)
    with pytest.raises(ValueError, match="front has 3, wrist has 2"):
        write_episode("bad.npz", {"front": views["front"], "wrist": views["front"][:2]}, None)
    with pytest.raises(ValueError, match="wrist's frames must be uint8"):
        write_episode("bad.npz", {"front": views["front"], "wrist": views["front"] / 255}, None)
    with pytest.raises(ValueError, match="can't be named 'Done'"):
        write_episode("bad.npz", {"Done": views["front"]}, None)
    assert not Path("bad.npz").exists()


@pytest.mark.parametrize("command", ["sample", "eval"])
def test_the_camera_flag_takes_one_name_or_several(command):
    def parse(*words):
        return make_parser(command, None).parse_intermixed_args([*words, "--frames", "3"]).camera

    assert parse() is None and parse("--camera", "front") == parse("--camera=front") == "front"
    assert parse("--camera", "front", "wrist") == parse("--camera", "front,wrist") == ("front", "wrist")
    for names in (",", "front,front"):
        with pytest.raises(SystemExit):
            parse("--camera", names)
