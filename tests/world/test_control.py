"""The Gymnasium environments and the planner, on the shipped demo model."""

import copy
import inspect
import json
import pickle
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from PIL import Image

from nanovwm import WorldEnv, WorldModel, WorldVectorEnv, plan
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.data import pushing
from nanovwm.formats.pictures import as_floats
from nanovwm.messages import InputError
from nanovwm.models.spaces import DatasetInfo
from nanovwm.world.control import pushing as control

COLOURS = np.stack([pushing.TABLE, pushing.PUSHERS[0], pushing.BLOCKS[0]])


@pytest.fixture(scope="module")
def model():
    return WorldModel.from_pretrained(DEMO_MODEL)


@pytest.fixture
def discrete(tiny):
    """`tiny`, taking its action inputs as one-hot choices."""
    info = DatasetInfo(action_size=1, action_choices=tiny.action_size)
    return WorldModel(tiny.tokenizer, tiny.dynamics, replace(tiny.metadata, datasets={"keys": info}))


def picture(pusher, block):
    return torch.from_numpy(pushing.render(np.array([pusher]), np.array([block]), COLOURS, 32)).movedim(3, 1) / 255


@pytest.mark.filterwarnings("error", "ignore:.*not having a spec")
def test_gymnasium_accepts_the_environment(model, discrete, monkeypatch):
    monkeypatch.setattr("nanovwm.world.control.env.PUSHING_STARTS", 8)
    check_env(WorldEnv(model, "pushing", render_mode="rgb_array"))
    check_env(env := WorldEnv(discrete, torch.rand(3, discrete.context_frames, 3, *[discrete.resolution] * 2)))
    assert env.action_space == gym.spaces.Discrete(discrete.dynamics.action_size)


def test_the_environment_gives_the_models_frames_and_rewards_and_truncates(model):
    context = picture((0.2, 0.3), (0.5, 0.3))[None]
    env, moves = WorldEnv(model, context, max_steps=3, temperature=0), np.tile(np.float32([1, 0]), (3, 1))
    want = model.rollout(context, moves[None], temperature=0)
    for _ in range(2):
        assert np.array_equal(env.reset()[0], (context[0, 0] * 255).round().movedim(0, 2))
        for t, move in enumerate(moves):
            frame, reward, terminated, truncated, _ = env.step(move)
            assert np.abs(frame - want.frames[0, 0, t].movedim(0, 2).numpy() * 255).max() < 0.6
            assert (reward, terminated, truncated) == (pytest.approx(want.rewards[0, 0, t].item()), False, t == 2)


def test_the_vector_environment_equals_gymnasiums_own_over_single_ones(model):
    options = {"max_steps": 7, "temperature": 0, "terminate": lambda frames: control.locate(frames)[0][:, 0] > 0.45}
    context = picture((0.2, 0.2), (0.5, 0.7))[None]
    ours = WorldVectorEnv(model, context, 3, **options)
    theirs = gym.vector.SyncVectorEnv([lambda: WorldEnv(model, context, **options)] * 3)
    assert np.array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0]) and ours.action_space == theirs.action_space
    ends = np.zeros((2, 3))
    for _ in range(9):
        got, want = (env.step(np.float32([[1, 0], [0.6, 0], [-0.5, 0]]))[:4] for env in (ours, theirs))
        for a, b, tolerance in zip(got, want, (1, 1e-4, 0, 0), strict=True):
            np.testing.assert_allclose(a.astype(float), b, atol=tolerance)
        ends += got[2:]
    assert ends[0, 0] >= 2 and ends[:, 2].tolist() == [0, 1]


@pytest.mark.parametrize("seed", [[7, 3, 7], pytest.param(5, marks=pytest.mark.slow)])
def test_each_row_follows_its_own_seed_as_in_gymnasiums_vector(tiny, seed):
    starts = torch.rand(9, tiny.context_frames, 3, *tiny.frame_size)
    ours = WorldVectorEnv(tiny, starts, 3, max_steps=1)
    theirs = gym.vector.SyncVectorEnv([lambda: WorldEnv(tiny, starts, max_steps=1)] * 3)
    actions = np.zeros(ours.action_space.shape)

    def frames(envs):
        seen = [envs.reset(seed=seed)[0], *(envs.step(actions)[0] for _ in range(3))]  # with an autoreset
        seen.append(envs.reset(seed=[None, 1, 2], options={"reset_mask": np.array([True, True, False])})[0])
        return np.stack([*seen, envs.step(actions)[0]]).astype(int)

    np.testing.assert_allclose(frames(ours), frames(theirs), atol=1)
    for bad in ([1, 2], [1, 2, -3], 0.5):
        with pytest.raises(InputError, match="seed"):
            ours.reset(seed=bad)


def test_a_seed_fixes_the_starts_and_the_draws(model, episode_file):
    for number in range(4):
        episode_file(f"data/{number}.npz", seed=number)
    env = WorldVectorEnv(model, "data", 6)
    runs = [np.stack([env.reset(seed=seed)[0], env.step(np.ones((6, 2)))[0]]) for seed in (1, 1, 2)]
    assert np.array_equal(runs[0], runs[1]) and not np.array_equal(runs[0], runs[2])
    assert all(any(np.array_equal(np.load(f)["image"][0], seen) for f in Path("data").iterdir()) for seen in runs[0][0])


def test_the_planner_finds_a_known_best_plan_and_leaves_the_state(model, discrete):
    context, best = picture((0.2, 0.2), (0.5, 0.5))[None], torch.tensor([[0.5, -0.3], [-0.2, 2.0]])
    state, search = model.start(context.expand(2, -1, -1, -1, -1)), {"frames": 1, "plans": 40, "decode": False}
    found = plan(state, lambda _, actions: -(actions - best[:, None, None]).abs().sum((2, 3)), rounds=5, **search)
    torch.testing.assert_close(found[:, 0], best.clamp(-1, 1), atol=0.05, rtol=0)
    assert torch.equal(state.step(best).codes, model.start(context.expand(2, -1, -1, -1, -1)).step(best).codes)

    state = discrete.start(torch.rand(1, discrete.context_frames, 3, *[discrete.resolution] * 2))
    keys = torch.tensor([[1], [0], [1]])
    assert torch.equal(plan(state, lambda _, a: (a == keys).sum((2, 3)), **search | {"frames": 3})[0], keys)


def test_planning_by_reward_pushes_the_block_towards_the_centre(model):
    pusher, block, previous = np.array([[0.12, 0.3]]), np.array([[0.36, 0.3]]), None
    state, before = model.start(picture(pusher[0], block[0])[None], temperature=0), pushing.reward(block)
    for _ in range(6):
        previous = plan(state, plans=16, frames=3, rounds=2, previous=previous)
        pusher, block = pushing.move(pusher, block, previous[:, 0].numpy())
        state.observe(picture(pusher[0], block[0]), previous[:, 0])
    assert pushing.reward(block) > before + 0.05


def test_planning_by_a_goal_picture_gets_there(model):
    pusher, block, goal = np.array([[0.4, 0.15]]), np.array([[0.5, 0.7]]), (0.7, 0.3)
    for seed in range(5):
        state = model.start(picture(pusher[0], block[0])[None], temperature=0, seed=seed)
        action = plan(state, goal=picture(goal, block[0]), plans=16, frames=2, rounds=2)[:, 0]
        pusher, block = pushing.move(pusher, block, action.numpy())
    assert np.linalg.norm(pusher - goal) < 0.08


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": lambda out, _: out.rewards}, "a number for each plan"),
        ({"goal": torch.rand(3, 32, 32)}, "goal has shape"),
        ({"bounds": (1, -1)}, "bounds must be"),
        ({"previous": torch.zeros(1, 9, 2)}, "previous must be"),
    ],
)
def test_bad_planner_arguments_are_named(model, options, message):
    with pytest.raises(InputError, match=message):
        plan(model.start(torch.rand(1, 1, 3, 32, 32)), plans=2, frames=2, **options)


@pytest.mark.parametrize("task", control.TASKS)
def test_the_tasks_are_as_stated_and_pixels_give_positions(task):
    tables, goals = control.fixed_starts(task, 50, 32)
    positions = np.concatenate([table.positions for table in tables], axis=1)
    assert np.linalg.norm(goals - positions[control.TASKS.index(task)], axis=1).min() >= 0.25
    frames = as_floats(np.stack([table.view().frame for table in tables]))
    np.testing.assert_allclose(torch.stack(control.locate(frames)), positions, atol=0.01)


@pytest.mark.parametrize("starts", [2, pytest.param(50, marks=pytest.mark.slow)])
@pytest.mark.usefixtures("models_loaded_once")
def test_eval_plans_in_closed_loop(run, refusal, starts, monkeypatch):
    flags = ["--method", "cem"]
    if starts < 50:
        monkeypatch.setattr(control, "MAX_STEPS", 8)
        flags = ["--frames", 2, "--plans", 8]
    run("eval", "--plan", "--starts", starts, *flags, "--out", "out")
    report = json.loads(Path("out/plan.json").read_text())
    assert report["pusher"]["planner"]["distance"] < report["pusher"]["random"]["distance"] / 2
    if starts == 50:
        assert report["pusher"]["planner"]["success"] >= 0.8 and report["block"]["planner"]["success"] >= 0.5
        assert report["pusher"]["random"]["success"] < 0.15 and report["block"]["random"]["success"] < 0.05
    else:
        assert report["protocol"]["method"] == inspect.signature(plan).parameters["method"].default
    assert Image.open("out/plan-block.gif").n_frames > 5
    assert "needs the real world" in refusal("eval", "--plan", "--data", "episodes")


def test_discrete_bounds_hold_in_plans_and_in_the_environment(discrete):
    context = torch.rand(1, discrete.context_frames, 3, *[discrete.resolution] * 2)
    options = {"frames": 2, "plans": 8, "decode": False, "previous": torch.zeros(1, 2, 1), "bounds": (0.5, 2)}
    for sign, best in ((1, 2), (-1, 1)):
        found = plan(discrete.start(context), lambda _, tried, sign=sign: sign * tried.sum((2, 3)), **options)
        assert found.flatten().tolist() == [best, best]
    assert WorldEnv(discrete, context, bounds=(1, 2)).action_space == gym.spaces.Discrete(2, start=1)
    with pytest.raises(InputError, match="bounds leave none"):
        WorldEnv(discrete, context, bounds=(0.2, 0.8))


def test_a_previous_plan_is_brought_within_the_bounds(model):
    state, options = model.start(picture((0.2, 0.2), (0.5, 0.5))[None]), {"frames": 2, "plans": 4, "rounds": 1}
    found = plan(state, lambda _, tried: tried.sum((2, 3)), previous=torch.ones(1, 2, 2), bounds=(0, 0.25), **options)
    assert torch.equal(found, torch.full((1, 2, 2), 0.25))


def test_a_rows_plan_follows_from_its_own_seed_and_planning_leaves_the_state_as_it_was(model):
    context = torch.stack([picture((0.2, 0.2), (0.4, 0.5)), picture((0.8, 0.3), (0.6, 0.4))])
    options = {"frames": 2, "plans": 6, "rounds": 2}
    state, untouched = (model.start(context, temperature=2, seed=[3, 4]) for _ in range(2))
    alone = plan(model.start(context[1:], temperature=2, seed=[4]), **options)
    torch.testing.assert_close(plan(state, **options)[1:], alone)
    push = torch.ones(2, 2)
    assert torch.equal(state.fork(8).step(push).codes, untouched.fork(8).step(push).codes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"score": lambda _, tried: tried[:, :, 0, 0] * torch.nan}, "score of every plan"),
        ({"bounds": (0, torch.inf)}, "bounds must be"),
        ({"bounds": 1}, "bounds must be"),
    ],
)
def test_a_plan_that_would_mean_nothing_is_refused(model, options, message):
    with pytest.raises(InputError, match=message):
        plan(model.start(picture((0.2, 0.2), (0.5, 0.5))[None]), frames=1, plans=2, rounds=1, **options)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_running_environment_can_be_copied_and_so_can_the_copy(model, clone):
    env = WorldEnv(model, picture((0.2, 0.2), (0.5, 0.5))[None])
    env.reset(seed=0)
    env.step([1, 0])
    snapshot = clone(env)
    wanted = env.step([0, 1])[0]
    for restored in (clone(snapshot), clone(snapshot), snapshot):
        assert np.array_equal(restored.step([0, 1])[0], wanted)
