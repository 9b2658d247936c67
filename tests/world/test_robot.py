"""Wide frames, several cameras and the robot's own state, from training to planning."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from robot_env import CAMERAS, HEIGHT, TINY, WIDTH
from stable_baselines3 import PPO

import field_cases
import nanovwm
from nanovwm import RealEnv, SB3VecEnv, WorldEnv, WorldModel, WorldVectorEnv, compare_policies, plan, read_episode
from nanovwm.cli.main import make_parser
from nanovwm.formats.pictures import as_floats
from nanovwm.models.compressive_vq import CompressiveVQ, CompressiveVQConfig
from nanovwm.models.dynamics import Dynamics, TokenLayout
from nanovwm.models.llama import LlamaConfig
from nanovwm.models.masked_dynamics import pooled
from nanovwm.models.spaces import DatasetInfo, Metadata
from nanovwm.models.state import Step
from nanovwm.world.cli.inputs import load_model
from nanovwm.world.cli.play import make_game
from nanovwm.world.control.costs import balanced, learned_score, state_score
from nanovwm.world.data.augment import LEVELS, augment_views
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.dataset import Mixture
from nanovwm.world.data.statistics import state_space
from nanovwm.world.tasks.sizes import nearest_view

ENV = "robot_env:Robot-v0"
MEAN, STD, CHANGE = torch.tensor([[100.0, 0, 7], [50, 0.01, 1], [2, 0.001, 0]])


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    """A folder with episodes/ and a run/ whose transformer has learned the state, though not the pixels."""
    root = tmp_path_factory.mktemp("robot")
    nanovwm.collect(ENV, root / "episodes", 12, size=(HEIGHT, WIDTH), camera=CAMERAS, seed=0, workers=1)
    paths = {"data.path": str(root / "episodes"), "data.cache": str(root / "cache"), "train.out": str(root / "run")}
    learns = {"train.steps": 120, "train.batch_size": 6, "train.log_every": 60, "loss.state": 5}
    nanovwm.train("world", TINY | paths | learns | {"train.lr": 1e-2})
    return root


def first_episode(root):
    return min((root / "episodes").glob("*.npz"))


def random_model(size=(8, 24), context=2, actions=2, tuned=True, **metadata):
    """A wide model with states and random weights."""
    torch.manual_seed(0)
    sizes = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1, "latent_channels": 4}
    config = CompressiveVQConfig(resolution=size, context_length=context, patch_size=2, fsq_levels=(5, 5), **sizes)
    layout = TokenLayout.of(config)
    llama = LlamaConfig(layout.vocab_size, 16, 16, 2, 2, initializer_range=0.4)
    dynamics = Dynamics(llama, layout, actions, state_size=3)
    torch.nn.init.normal_(dynamics.action_linear.weight)
    units = {
        "state_mean": MEAN,
        "state_std": STD,
        "state_change": CHANGE,
        "state_low": MEAN - 9 * STD,
        "state_high": MEAN + 9 * STD,
    }
    dataset = DatasetInfo(action_size=actions, **{key: tuple(value.tolist()) for key, value in units.items()})
    record = Metadata(horizon=4, datasets={"robot": dataset}, **metadata)
    return WorldModel(CompressiveVQ(config).eval(), dynamics.eval(), record, tuned=tuned)


def inputs_for(model, rows, frames):
    context = torch.rand(rows, model.context_frames, 3, *model.frame_size)
    states = MEAN + STD * torch.randn(rows, model.context_frames, 3)
    return context, torch.randn(rows, frames, 2), states


@pytest.mark.parametrize(
    ("size", "tuned", "rows"),
    [((8, 24), True, 1), pytest.param((24, 8), True, 40, marks=pytest.mark.slow), ((8, 16), False, 2)],
)
@torch.no_grad()
def test_cached_decoding_gives_what_one_uncached_pass_does(size, tuned, rows):
    model = random_model(size, tuned=tuned)
    context, actions, states = inputs_for(model, rows, 4)
    out = model.rollout(context, actions, states=states, temperature=0)
    assert out.frames.shape == (rows, 1, 4, 3, *size)

    layout = model.dynamics.layout
    ids = layout.join(layout.split(model.tokenize(context))[0], out.codes[:, 0])
    before = torch.cat([states[:, -1:], out.states[:, 0, :-1]], dim=1)
    whole = model.dynamics(ids, torch.cat([actions, (before - MEAN) / STD], dim=2))
    logits = layout.code_logits(whole.logits)
    assert (logits.amax(dim=-1) - logits.gather(-1, out.codes[:, 0, ..., None])[..., 0]).max() < 1e-3
    torch.testing.assert_close(
        out.states[:, 0] / STD, (before + whole.readout.state_changes * CHANGE) / STD, atol=1e-3, rtol=0
    )
    torch.testing.assert_close(model.detokenize(ids)[:, 2:], out.frames[:, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("metadata", [{}, {"overlap": 3}, {"decoding": "maskgit"}])
def test_a_step_loop_gives_the_rollout_past_the_horizon_and_forks_and_resets_keep_rows_apart(metadata):
    model = random_model(**metadata)
    context, actions, states = inputs_for(model, 2, 9)
    out = model.rollout(context, actions, states=states, temperature=0)
    state = model.start(context, states=states, temperature=0)
    for t in range(9):
        if t == 1:
            branch = state.fork(3).step(actions[:, 1])
            torch.testing.assert_close(branch.states, out.states[:, :, 1].expand(-1, 3, -1))
        step = state.step(actions[:, t])
        assert torch.equal(step.codes, out.codes[:, :, t])
        torch.testing.assert_close(step.states, out.states[:, :, t])
        assert len(step) == 3
        step.states.zero_()  # a copy

    state = model.start(context, states=states, temperature=0)
    state.step(actions[:, 0])
    state.reset([1], context[:1], states=states[:1])
    step = state.step(actions[0, [1, 0]])
    torch.testing.assert_close(step.states[:, 0], out.states[0, 0, [1, 0]], atol=1e-3, rtol=1e-4)


def test_an_observed_state_replaces_the_predicted_one():
    model = random_model()
    context, actions, states = inputs_for(model, 1, 2)
    following = []
    for seen in (MEAN, MEAN + 2 * STD):
        state = model.start(context, states=states)
        assert torch.equal(state.observe(context[:, 0], actions[:, 0], states=seen[None]).states[0, 0], seen)
        following.append(state.step(actions[:, 1]).states[0, 0])
    assert (following[1] - following[0])[0].item() == pytest.approx(100, abs=20)


def test_states_stay_in_the_datas_range_with_no_actions_too():
    model = random_model(actions=0)
    model.dynamics.state_linear.bias.data.fill_(1000)
    context, _, states = inputs_for(model, 1, 0)
    states[..., 1] = 5  # outside it already
    last = model.rollout(context, frames=2, states=states).states[0, 0, -1]
    assert last.tolist() == pytest.approx([550, 5, states[0, -1, 2].item()])


@pytest.mark.parametrize(
    "options", [{"quantize": "int8"}, {"dtype": "bfloat16"}, {"dtype": "bfloat16", "tuned": False}]
)
def test_a_saved_wide_model_runs_in_low_precision(options):
    model = random_model()
    model.save_pretrained("saved")
    context, actions, states = inputs_for(model, 2, 1)
    want = model.rollout(context, actions, states=states)
    assert torch.equal(WorldModel.from_pretrained("saved").rollout(context, actions, states=states).states, want.states)
    got = WorldModel.from_pretrained("saved", **options).rollout(context, actions, states=states)
    assert got.states.dtype == torch.float32
    assert ((got.states - want.states) / STD).abs().max() < 0.5


def test_bad_states_are_refused(tiny):
    model = random_model()
    context, actions, states = inputs_for(model, 1, 1)
    state = model.start(context, states=states)
    calls = {
        r"none was given. Give states= \[1, 2, 3\]": lambda: model.rollout(context, actions),
        r"none was given. Give states= \[1, 3\]": lambda: state.observe(context[:, 0], actions[:, 0]),
        "none was given": lambda: state.reset([0], context),
        r"NaN or infinity, first at index \[0, 0, 0\]": lambda: model.start(context, states=states * math.nan),
        r"has shape \[1, 2, 2\]": lambda: model.start(context, states=states[..., :2]),
        "goal_state holds NaN": lambda: plan(state, goal_state=[[0, math.nan, 0]]),
        "reads no states": lambda: tiny.start(torch.rand(1, tiny.context_frames, 3, *tiny.frame_size), states=states),
        "8 high and 24 wide": lambda: model.resolution,
        "don't fit the model's state head": lambda: WorldModel(
            model.tokenizer, model.dynamics, replace(model.metadata, datasets={})
        ),
    }
    for message, call in calls.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_pooling_follows_a_wide_grid():
    layout = random_model((8, 24), context=1).dynamics.layout
    grid = torch.rand(1, 5, 4, 12)
    want = torch.nn.functional.avg_pool2d(grid, 2).flatten(2).mT
    torch.testing.assert_close(pooled(grid.flatten(2).mT, layout), want)


def test_augmentation_keeps_the_views_apart_and_treats_them_differently():
    view = torch.rand(1, 3, 48, 72).expand(2, -1, -1, -1) / 4
    level = LEVELS["strong"]._replace(colour=0, hue=0)
    for seed in range(10):
        clip = augment_views(torch.cat([view, view + 0.5], dim=2), 2, level, (8, 12), np.random.default_rng(seed))
        top, bottom = clip.chunk(2, dim=2)
        assert top.shape == (2, 3, 8, 12) and top.max() <= 0.25 and bottom.min() >= 0.499
        assert torch.equal(top[0], top[1]) and not torch.allclose(top + 0.5, bottom, atol=1e-3)


@pytest.mark.parametrize(
    ("stored", "chosen"),
    [((24, 40), (24, 40)), ((32, 64), (32, 64)), ((192, 320), (36, 60)), ((480, 640), (48, 64)), ((84, 84), (64, 64))],
)
def test_the_recipe_keeps_the_frames_shape(stored, chosen):
    assert nearest_view(stored) == chosen


def test_state_statistics_are_those_of_all_frames(robot):
    config = DataConfig(str(robot / "episodes"), camera=CAMERAS, clip_frames=3, stride=2, augment="weak")
    mixture = Mixture(config, (2 * HEIGHT, WIDTH))
    (dataset,) = mixture.datasets
    assert mixture.clip(dataset, 0, np.random.default_rng(0)).shape == (3, 2 * HEIGHT, WIDTH, 3)
    states = np.array([read_episode(source.name, "front").states for source in dataset.train.sources], float)
    found = state_space(dataset)
    assert found.mean == pytest.approx(states.mean(axis=(0, 1)))
    assert found.std == pytest.approx([*states.std(axis=(0, 1))[:2], 1])
    assert found.change == pytest.approx(np.sqrt(np.square(states[:, 2:] - states[:, :-2]).mean(axis=(0, 1))))


def test_the_report_scores_each_view_and_the_learned_state(robot, run):
    printed = run(
        "eval", "--model", robot / "run", "--data", robot / "episodes", "--frames", 4, "--examples", 8, "--out", "e"
    )
    report = json.loads(Path("e/metrics.json").read_text())
    assert "PSNR, wrist" in printed and "PSNR, wrist" in Path("e/report.html").read_text()
    assert report["protocol"]["cameras"] == list(CAMERAS)
    assert f"Each has the camera {CAMERAS[0]} above wrist" in Path("e/report.html").read_text()
    errors = np.array(report["state_error_by_column"])
    repeated = np.array(report["baselines"]["repeat_last"]["state_error_by_column"])
    assert (errors[:2] < 0.5 * repeated[:2]).all() and errors[2] == 0

    file = first_episode(robot)
    run("eval", "--model", robot / "run", "--data", file, "--all", "--frames", 12, "--out", "one")
    report = json.loads(Path("one/metrics.json").read_text())
    arrays = np.load(file)
    for camera in CAMERAS:
        frames = arrays[camera] / 255
        mse = np.square(frames[1:] - frames[0]).mean(axis=(1, 2, 3)).clip(min=1e-5)
        assert report["views"][camera]["repeat_last"]["psnr"] == pytest.approx(np.mean(-10 * np.log10(mse)), abs=1e-3)
    want = np.abs(arrays["state"][1:] - arrays["state"][0]).mean()
    assert report["baselines"]["repeat_last"]["state_error"] == pytest.approx(want, rel=1e-5)


def test_planning_reaches_a_goal_state(robot):
    model = WorldModel.from_pretrained(robot / "run")
    episode = read_episode(first_episode(robot), CAMERAS)
    frame = as_floats(episode.frames[:1])
    state = model.start(frame[None], states=episode.states[None, :1], temperature=0)
    for direction in ([1, -1], [-1, 1]):
        goal = episode.states[:1] + np.float32([[200 * direction[0], 0.0002 * direction[1], 0]])
        actions = plan(state, goal_state=goal, frames=2, plans=32)
        assert actions[0].mean(dim=0).sign().tolist() == direction

        # This model has not learned the pixels, so a picture may pull any way. It must count as much as the state.
        both = balanced(
            learned_score(model.goal_cost, state.encode(frame)), state_score(torch.tensor(goal), model.states)
        )
        with_picture = plan(state, goal=frame, goal_state=goal, frames=2, plans=32, rounds=3)
        assert torch.equal(with_picture, plan(state, both, frames=2, plans=32)) and not torch.equal(
            with_picture, actions
        )


def test_balanced_scores_count_equally_whatever_their_units():
    first, second = torch.rand(2, 3, 50)
    both = balanced(lambda *_: 1000 * first, lambda *_: second / 1000, lambda *_: 0 * first)(
        Step(None, None, None), None
    )
    torch.testing.assert_close(both, sum(part / part.std(1, correction=0, keepdim=True) for part in (first, second)))


@pytest.mark.filterwarnings("ignore:.*(infinity|render modes)")
def test_the_environments_give_dicts(robot, run):
    model = WorldModel.from_pretrained(robot / "run")
    env = WorldEnv(model, robot / "episodes")
    check_env(env)
    episode = read_episode(first_episode(robot), CAMERAS)
    for options in ({"start": 0}, {"start": as_floats(episode.frames[:1]), "states": episode.states[:1]}):
        observation, _ = env.reset(options=options)
        assert np.array_equal(observation["pixels"], episode.frames[0])
        assert np.array_equal(observation["state"], episode.states[0])

    envs = WorldVectorEnv(model, as_floats(episode.frames[None, :1]), 2, states=episode.states[None, :1], max_steps=1)
    envs.reset(seed=0)
    assert (envs.step(np.ones((2, 2)))[0]["state"][:, 0] > episode.states[0, 0]).all()
    assert (envs.step(np.ones((2, 2)))[0]["state"] == episode.states[0]).all()  # they have begun again

    real = RealEnv(ENV, model)
    observation, _ = real.reset(seed=1)
    assert real.observation_space == env.observation_space and observation in env.observation_space
    assert np.array_equal(observation["pixels"][HEIGHT:], real.unwrapped.observe()["wrist"])

    learner = SB3VecEnv(model, robot / "episodes", 2, max_steps=2, observation_size=(48, 36))
    ppo = PPO("MultiInputPolicy", learner, n_steps=3, batch_size=6, n_epochs=1).learn(6)
    policies = {"ppo": lambda observations: ppo.predict(observations)[0]}
    result = compare_policies(model, ENV, policies, starts=2, max_steps=2, observation_size=(48, 36))
    assert result.model_returns["ppo"].shape == result.real_returns["ppo"].shape == (2,)

    search = ["--plans", 4, "--rounds", 1, "--frames", 2, "--starts", 2, "--goal-steps", 3, "--budget", 3]
    assert "planner" in run("eval", "--model", robot / "run", "--plan", "--env", ENV, *search).lower()


def test_sampling_writes_the_states(robot, run):
    run("sample", "--model", robot / "run", "--input", first_episode(robot), "--frames", 6, "--out", "a.npz")
    assert np.load("a.npz")["frames"].shape == (1, 1, 6, 2 * HEIGHT, WIDTH, 3)
    assert np.load("a.npz")["states"].shape == (1, 1, 6, 3)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"state": None}, "has no states"),
        ({"state": np.full((13, 3), np.nan)}, "has a state that is NaN or infinite"),
        ({"state": np.zeros((13, 4))}, "size"),
    ],
)
def test_episodes_without_usable_states_are_refused_before_any_work(robot, refusal, changes, message):
    shutil.copytree(robot / "episodes", "episodes")
    file = first_episode(Path())
    np.savez(file, **{key: value for key, value in (dict(np.load(file)) | changes).items() if value is not None})
    assert message in refusal("sample", "--model", robot / "run", "--input", file)
    assert message in refusal("eval", "--model", robot / "run", "--data", file, "--all")
    with pytest.raises(ValueError, match=message):
        nanovwm.train("world", TINY | {"data.path": "episodes"})
    assert not Path("runs/world/stages").exists()


def test_too_few_cameras_are_refused(robot, refusal):
    message = refusal("sample", "--model", robot / "run", "--input", first_episode(robot), "--camera", "front")
    assert "names 1, but the model was trained on 2" in message
    data = [f"data.path={robot}/episodes", "data.camera=front", "data.clip_frames=5"]
    assert "gives episodes 1 of its cameras" in refusal(
        "train", "--config", "finetune", f"model.pretrained={robot}/run", *data
    )


def test_a_model_of_one_camera_finds_it_in_the_real_environment():
    nanovwm.collect(ENV, "wrist", 2, size=(HEIGHT, WIDTH), camera="wrist", seed=0, workers=1)
    model = WorldModel.from_pretrained(nanovwm.train("world", TINY | {"data.path": "wrist", "data.camera": None}))
    real = RealEnv(ENV, model)
    assert np.array_equal(real.reset(seed=0)[0]["pixels"], real.unwrapped.observe()["wrist"])
    model.dataset = replace(model.dataset, camera="side")
    with pytest.raises(ValueError, match="no camera 'side'"):
        RealEnv(ENV, model).reset(seed=0)


@pytest.mark.parametrize("states", [None, False])
def test_fine_tuning_keeps_the_states_and_the_goal_cost_unless_told(robot, states):
    data = {"path": str(robot / "episodes"), "camera": CAMERAS, "clip_frames": 5, "val_examples": 1}
    train = {"steps": 1, "batch_size": 1, "lr": 1e-12, "device": "cpu"}
    recipe = {
        "task": "dynamics",
        "data": data,
        "train": train,
        "model": {"pretrained": str(robot / "run"), "states": states},
    }
    tuned = WorldModel.from_pretrained(nanovwm.train(recipe))
    base = WorldModel.from_pretrained(robot / "run")
    torch.testing.assert_close(tuned.goal_cost.state_dict(), base.goal_cost.state_dict())
    if states is None:
        torch.testing.assert_close(tuned.dynamics.state_linear.weight, base.dynamics.state_linear.weight)
        torch.testing.assert_close(tuned.dynamics.action_linear.weight, base.dynamics.action_linear.weight)
        assert tuned.dataset.state_mean == base.dataset.state_mean
    else:
        assert tuned.state_size == 0
        torch.testing.assert_close(tuned.dynamics.action_linear.weight, base.dynamics.action_linear.weight[:, :2])


def test_a_lerobot_data_set_becomes_a_model_that_plays(run, refusal):
    wanted, tables = field_cases.lerobot_episodes()
    top = [episode.frames for episode in wanted]
    field_cases.save_lerobot_v3(Path("d"), tables, top, more_views={"observation.images.wrist": [255 - v for v in top]})
    for episode, want in zip(nanovwm.read_episodes("d", ["wrist", "top"]), wanted, strict=True):
        assert np.abs(episode.frames - np.concatenate([255 - want.frames, want.frames], axis=1).astype(int)).mean() < 5

    command = ["train", "--config", "lerobot", "data.path=d", "data.clip_frames=3", "train.steps=1", "frame_size=16,24"]
    command += ["data.val_examples=1", "tokenizer.train.batch_size=2", "goal.train.batch_size=2"]
    assert "has no camera 'side'" in refusal(*command, "data.camera=top,side")
    run(*command, "data.camera=top,wrist", "train.batch_size=2", "train.device=cpu")
    args = make_parser("sample", None).parse_args(
        ["--model", "runs/lerobot", "--input", "d", "--episode", "1", "--play"]
    )
    game = make_game(load_model(args.model, args), args)
    view = game.reset({"again": True})
    assert (view["size"], view["width"], view["state"]) == (32, 24, pytest.approx(wanted[1].states[0].tolist()))
    assert game.step({"action": [1] * view["axes"]})["state"] != view["state"]

    info = json.loads(Path("d/meta/info.json").read_text())
    names = [f"joint_{index}" for index in range(len(view["state"]))]
    info["features"]["observation.state"]["names"] = names[::-1]
    Path("d/meta/info.json").write_text(json.dumps(info))
    game.model.states = replace(game.model.states, names=tuple(names))
    with pytest.raises(ValueError, match="Put them in the same order"):
        make_game(game.model, args)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "camera", "size"), [("ctrl-world", ["0", "1", "2"], (108, 60)), ("octo-bridge", "image_0", (64, 64))]
)
def test_real_episodes_train_and_roll_out(real_field, run, name, camera, size):
    path = real_field / name
    nanovwm.train("world", {"data.path": str(path), "data.camera": camera, "model.states": True, "train.steps": 2})
    run("sample", "--model", "runs/world", "--input", path, "--episode", 0, "--out", "a.npz")
    assert np.load("a.npz")["frames"].shape[3:5] == size
    assert np.load("a.npz")["states"].shape[3] == 7
