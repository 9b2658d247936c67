"""Policies in a world model: choosing starts, Stable-Baselines3, the real environment's wrapper, and judging."""

import importlib
import sys
from contextlib import nullcontext
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from stable_baselines3 import PPO, SAC
from stable_baselines3.common import env_checker
from stable_baselines3.common.vec_env import DummyVecEnv

from nanovwm import (
    RealEnv,
    SB3VecEnv,
    WorldEnv,
    WorldModel,
    WorldVectorEnv,
    collect,
    compare_policies,
    plan,
    write_episode,
)
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.data import pushing
from nanovwm.data.environments import EVALUATION_SEEDS
from nanovwm.formats.pictures import as_floats, to_bytes
from nanovwm.messages import InputError
from nanovwm.models.context import decode_context
from nanovwm.models.spaces import DatasetInfo
from nanovwm.world.control import policies
from nanovwm.world.control import pushing as control
from nanovwm.world.control.controller import mean_interval
from nanovwm.world.control.env import read_starts
from nanovwm.world.data.config import DataConfig
from nanovwm.world.data.dataset import Mixture
from nanovwm.world.data.statistics import describe

COLOURS = np.stack([pushing.TABLE, pushing.PUSHERS[0], pushing.BLOCKS[0]])
STARTS = as_floats(pushing.render(np.array([[0.2, 0.2], [0.3, 0.2], [0.8, 0.2]]), np.full((3, 2), 0.7), COLOURS, 32))
STARTS = STARTS[:, None]


@pytest.fixture(scope="module")
def model():
    return WorldModel.from_pretrained(DEMO_MODEL)


def recorded_as(model, **info):
    return WorldModel(model.tokenizer, model.dynamics, replace(model.metadata, datasets={"data": DatasetInfo(**info)}))


class Pushing(gym.Env):
    """The demo model's real world. The reward is how far right the pusher is."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012
    render_mode = "rgb_array"
    observation_space = gym.spaces.Discrete(1)

    def __init__(self, action_space=None, limit=100):
        self.action_space = action_space or gym.spaces.Box(-1, 1, (2,))
        self.limit = limit
        self.seeds = []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seeds.append(seed)
        self.options = options
        self.actions = []
        self.block = np.array([[0.7, 0.75]])
        self.pusher = np.array([[0.35, 0.35]]) + self.np_random.uniform(-0.01, 0.01, 2)
        return 0, {}

    def step(self, action):
        self.actions.append(action)
        self.pusher, self.block = pushing.move(self.pusher, self.block, np.resize(action, (1, 2)))
        return 0, self.pusher[0, 0], False, len(self.actions) == self.limit, {}

    def render(self):
        return pushing.render(self.pusher, self.block, COLOURS, 32)[0]


def pushing_at(speed):
    return lambda frames: np.tile([speed, 0], (len(frames), 1))


def test_reset_starts_where_it_is_told(model):
    frames = to_bytes(STARTS[:, 0])
    env = WorldEnv(model, STARTS[:2])
    for start, index in ((1, 1), (np.int64(0), 0), (STARTS[2], 2)):
        assert np.array_equal(env.reset(options={"start": start})[0], frames[index])
    envs = WorldVectorEnv(model, STARTS, 3)
    for options, indices in (
        ({"start": [2, 0, 1]}, [2, 0, 1]),
        ({"start": STARTS}, [0, 1, 2]),
        ({"start": 1}, [1, 1, 1]),
        ({"start": [2, 0], "reset_mask": [True, False, True]}, [2, 1, 0]),
    ):
        assert np.array_equal(envs.reset(options=options)[0], frames[indices])

    for options, message in (
        ({"strat": 1}, "no option 'strat'. It takes start and reset_mask"),
        ({"start": 3}, "from 0 to 2, not 3"),
        ({"start": -1}, "from 0 to 2"),
        ({"start": 0.5}, "must be an integer"),
        ({"start": [0, 1]}, "2 entries for 3 episodes"),
        ({"start": frames[0]}, "start has shape"),
        ({"reset_mask": [True]}, "3 environments"),
        (1, "must be a dict"),
    ):
        with pytest.raises(InputError, match=message):
            envs.reset(options=options)
    with pytest.raises(InputError, match="no option 'reset_mask'"):
        env.reset(options={"reset_mask": [True]})


def test_starts_and_goals_may_be_uint8_frames_of_any_size(model):
    large = to_bytes(STARTS).repeat(2, axis=2).repeat(2, axis=3)  # [3, 1, 64, 64, 3]
    floats = torch.nn.functional.interpolate(as_floats(large)[:, 0], 32, mode="bilinear", antialias=True)
    envs = WorldVectorEnv(model, large, 3)
    for start, indices in (([2, 0, 1], [2, 0, 1]), (large, [0, 1, 2]), (large[1], [1, 1, 1])):
        shown = envs.reset(options={"start": start})[0]
        np.testing.assert_allclose(shown.astype(int), to_bytes(floats)[indices], atol=1)
    state, options = model.start(STARTS), {"frames": 1, "plans": 4, "rounds": 2}
    assert torch.equal(plan(state, goal=large[:, 0], **options), plan(state, goal=model.pixels(large[:, 0]), **options))


def test_episodes_of_any_length_are_starts(case_folder):
    tiny = WorldModel.from_pretrained(case_folder("ivideogpt-tiny-action-free"))
    assert tiny.context_frames == 2
    frames = np.random.default_rng(0).integers(0, 256, (5, tiny.resolution, tiny.resolution, 3), np.uint8)
    for name, length, ends in (("a", 2, False), ("b", 3, True), ("c", 3, False), ("d", 5, True)):
        terminated = np.arange(1, length) == length - 1 if ends else None
        write_episode(f"data/{name}.npz", frames[:length], np.zeros((length - 1, 2)), terminated=terminated)
    found, _ = read_starts(recorded_as(tiny, stride=2), "data")
    assert np.array_equal(to_bytes(found), frames[[[0, 0], [0, 0], [0, 2], [0, 2]]])


def test_a_reset_decodes_only_the_new_contexts(model, monkeypatch):
    envs = WorldVectorEnv(model, STARTS, 3)
    envs.reset(seed=0)
    envs.step(np.zeros((3, 2)))
    decoded = []
    monkeypatch.setattr(
        "nanovwm.models.context.decode_context",
        lambda net, codes: decoded.append(len(codes)) or decode_context(net, codes),
    )
    envs.reset(options={"reset_mask": [False, True, False]})
    envs.step(np.zeros((3, 2)))
    assert decoded == [1]


def test_the_batch_equals_sb3s_own_vector_of_single_environments(model):
    def terminate(frames):
        return control.locate(frames)[0][:, 0] > 0.3

    options = {"max_steps": 3, "temperature": 0, "terminate": terminate, "observation_size": 36}
    ours = SB3VecEnv(model, STARTS[:1], 2, **options)
    theirs = DummyVecEnv([lambda: WorldEnv(model, STARTS[:1], **options)] * 2)
    for envs in (ours, theirs):
        envs.set_options([{}, {"start": STARTS[1]}])
    assert np.array_equal(ours.reset(), theirs.reset())
    endings = set()
    for _ in range(4):
        got, want = (envs.step(np.float32([[1, 0], [-1, 0]])) for envs in (ours, theirs))
        for a, b, tolerance in zip(got[:3], want[:3], (1, 1e-4, 0), strict=True):
            assert a.dtype == b.dtype
            np.testing.assert_allclose(a.astype(float), b, atol=tolerance)
        for a, b in zip(got[3], want[3], strict=True):
            assert a.keys() == b.keys() and a["TimeLimit.truncated"] == b["TimeLimit.truncated"]
            if "terminal_observation" in a:
                np.testing.assert_allclose(a["terminal_observation"].astype(int), b["terminal_observation"], atol=1)
                endings.add(a["TimeLimit.truncated"])
    assert endings == {False, True}


def test_a_cnn_policy_trains_in_the_model_and_acts_in_the_real_environment(model, capsys):
    SB3VecEnv(model, STARTS)
    assert "observation_size=36" in capsys.readouterr().err
    envs = SB3VecEnv(model, STARTS, 2, observation_size=36, max_steps=2)
    ppo = PPO("CnnPolicy", envs, n_steps=3, batch_size=6, n_epochs=1, seed=0).learn(6)
    real = RealEnv(Pushing(), model, observation_size=36)
    assert (real.observation_space, real.action_space) == (envs.observation_space, envs.action_space)
    action, _ = ppo.predict(real.reset(seed=0)[0])
    real.step(action)
    assert np.array_equal(real.unwrapped.actions, [action])


@pytest.mark.filterwarnings("error", "ignore:.*not having a spec", "ignore:.*different from the unwrapped")
def test_the_checkers_accept_both_worlds(model):
    real = RealEnv(Pushing(), model, observation_size=36)
    check_env(real)
    env_checker.check_env(real)
    env_checker.check_env(WorldEnv(model, STARTS, observation_size=36, max_steps=2))


def test_sb3_is_asked_for_and_its_limit_on_actions_is_named(tiny, monkeypatch):
    keys = recorded_as(tiny, action_size=1, action_choices=tiny.action_size)
    with pytest.raises(InputError, match="from 0"):
        SB3VecEnv(keys, torch.rand(1, 1, 3, tiny.resolution, tiny.resolution), bounds=(1, 2))
    monkeypatch.delitem(sys.modules, "nanovwm.world.control.sb3")
    monkeypatch.setitem(sys.modules, "stable_baselines3.common.vec_env", None)
    with pytest.raises(InputError, match="pip install stable-baselines3"):
        importlib.import_module("nanovwm.world.control.sb3")


def test_a_real_step_takes_a_strides_actions_and_stops_with_the_episode(model):
    env = Pushing(gym.spaces.Box(-1, 1, (1,)), limit=3)
    real = RealEnv(env, recorded_as(model, stride=2))
    real.reset(seed=0, options={"level": 1})
    assert env.options == {"level": 1}
    x = env.pusher[0, 0]
    assert real.step([-0.5, -0.25])[1:4] == (pytest.approx(x - 0.05 + x - 0.075), False, False)
    frame, *outcome, _ = real.step([-1, 1])
    assert outcome == [pytest.approx(x - 0.175), False, True] and np.array_equal(frame, env.render())
    assert np.ravel(env.actions).tolist() == [-0.5, -0.25, -1]

    with pytest.raises(InputError, match="actions of size 2"):
        real.step([1])
    for space in (gym.spaces.Box(-1, 1, (3,)), gym.spaces.Discrete(2)):
        with pytest.raises(InputError, match="this model takes continuous actions of size 2"):
            RealEnv(Pushing(space), model)
    keys = RealEnv(Pushing(gym.spaces.Discrete(2, start=-1)), recorded_as(model, action_size=1, action_choices=2))
    keys.reset()
    keys.step(np.int64(0))
    assert keys.unwrapped.actions == [-1]


@pytest.mark.parametrize("value", [0, 500])
def test_sac_learns_beside_a_constant_column(model, value):
    units = {"action_mean": (0, value), "action_low": (-1, value), "action_high": (1, value), "action_std": (1, 1)}
    envs = SB3VecEnv(recorded_as(model, **units), STARTS)
    sac = SAC("MlpPolicy", envs, buffer_size=4, learning_starts=1, batch_size=2, policy_kwargs={"net_arch": [2]})
    action = sac.learn(3).predict(envs.reset())[0]
    assert np.isfinite(sac.replay_buffer.actions).all() and action[0, 1] == pytest.approx(value, abs=1e-3)


@pytest.mark.parametrize(
    ("mean", "std", "real", "fits"),
    [(0, 0.5, (20, 490), False), (0.1, 0.5, (0, 512), False), (256, 99, (-1, 1), False), (0.2, 0.8, (-1, 1), True)],
)
def test_an_environment_of_other_units_is_refused(model, mean, std, real, fits):
    units = {"mean": mean, "std": std, "low": mean - 4 * std, "high": mean + 4 * std}
    recorded = recorded_as(model, **{f"action_{name}": (value, value) for name, value in units.items()})
    env = Pushing(gym.spaces.Box(*real, (2,)))
    with nullcontext() if fits else pytest.raises(InputError, match=r"this model takes \S+ to \S+ on axis 0"):
        RealEnv(env, recorded)


def test_bounds_give_the_units_of_a_model_that_records_none(model):
    env = Pushing(gym.spaces.Box(20, 490, (2,)))
    with pytest.raises(InputError, match="takes -1 to 1"):
        RealEnv(env, recorded_as(model))
    assert RealEnv(env, recorded_as(model), bounds=(20, 490)).action_space == env.action_space


class Cameras(Pushing):
    """Its observation has a picture of noise for each of `shapes`."""

    def __init__(self, **shapes):
        super().__init__()
        rng = np.random.default_rng(0)
        self.views = {name: rng.integers(0, 256, (*shape, 3), np.uint8) for name, shape in shapes.items()}

    def reset(self, **options):
        return self.views, super().reset(**options)[1]

    def step(self, action):
        return self.views, *super().step(action)[1:]


def test_real_frames_are_turned_over_and_cropped_as_the_training_data_was(model):
    env = Cameras(top=(16, 48), side=(40, 32))
    recorded = recorded_as(model, camera=("side", "top"), upside_down=True, center_crop=True)
    views = [env.views["side"][::-1][12:28], env.views["top"][::-1, 8:40]]  # as training saw them
    wanted = np.concatenate([view[::-1] for view in views])  # a policy sees them the episodes' way up
    observation, _ = RealEnv(env, recorded).reset()
    assert np.array_equal(observation, wanted)
    assert np.array_equal(to_bytes(recorded.pixels(observation)), np.concatenate(views))

    seen = []
    compare_policies(
        recorded, env, {"": lambda frames: seen.append(frames[0]) or frames[:, 0, 0, :2] * 0}, starts=2, max_steps=1
    )
    assert len(seen) == 3 and (np.array(seen) == wanted).all()  # once in the model, and once for each real start


def test_an_observation_can_be_handed_back_to_the_model(model):
    flipped = recorded_as(model, upside_down=True)
    options = {"temperature": 0, "render_mode": "rgb_array", "reward": lambda frames: frames.mean()}
    env = WorldEnv(flipped, STARTS[:1], **options)
    first, _ = env.reset()
    assert np.array_equal(first, to_bytes(STARTS[0, 0])[::-1]) and np.array_equal(env.render(), first[::-1])
    second, *_ = env.step([0.5, 0.5])
    step = flipped.start(first[None, None], temperature=0).step([[0.5, 0.5]])
    assert np.array_equal(to_bytes(step.frames[0, 0]), second[::-1])
    assert np.array_equal(env.reset(options={"start": second[None]})[0], second)


@pytest.mark.parametrize(("size", "is_older"), [((32, 32), False), ((24, 40), False), ((16, 16), True)])
def test_real_frames_are_stretched_as_collect_did_before_they_are_cropped(model, size, is_older):
    env = Cameras(image=(32, 96))
    (file,) = collect(env, "episodes", 1, size=size, max_steps=1).glob("*.npz")
    if is_older:  # it recorded nothing of the environment
        write_episode(file, np.load(file)["image"], np.load(file)["action"])
    for _ in ("decoded", "cached"):
        mixture = Mixture(DataConfig("episodes", clip_frames=2, center_crop=True, upside_down=True), 32)
        (record,) = describe(mixture).values()
        recorded = recorded_as(model, center_crop=True, upside_down=True, collected_size=record.collected_size)
        trained = mixture.datasets[0].train.stored([0])[0, 0]
        assert np.array_equal(to_bytes(recorded.pixels(RealEnv(env, recorded).reset()[0])), trained)

    write_episode("filmed/0.npz", np.load(file)["image"], None)
    assert describe(Mixture(DataConfig("filmed", clip_frames=2), 32))["filmed"].collected_size == ()


@pytest.mark.parametrize("named", [None, "image"])
@pytest.mark.parametrize(("side", "camera"), [(32, None), (32, "image"), (16, None), (16, "image")])
def test_the_real_camera_is_the_one_that_collect_stored(model, side, camera, named):
    env = Cameras(front=(side, side), image=(side, side))
    folder = collect(env, "episodes", 1, size=32, max_steps=1, camera=camera)
    config = DataConfig(str(folder), camera=named, clip_frames=2, holdout=0)
    (record,) = describe(Mixture(config, 32)).values()
    real = RealEnv(env, recorded_as(model, camera=record.camera, camera_name=record.camera_name))
    (stored,) = folder.glob("*.npz")
    assert np.array_equal(real.reset(seed=env.seeds[0])[0], np.load(stored)["image"][0])


def test_a_camera_that_may_be_either_of_two_is_refused(model):
    env = Cameras(front=(32, 32), image=(32, 32))
    with pytest.raises(InputError, match=r"observation\.front or its observation\.image\. Set camera_name"):
        RealEnv(env, recorded_as(model, camera_name="image")).reset()
    assert np.array_equal(RealEnv(env, recorded_as(model, camera="image")).reset()[0], env.views["image"])


def test_the_demo_model_ranks_policies_as_its_world_does(model):
    def reward(frames):
        return control.locate(frames)[0][:, 0]

    env = Pushing()
    named = {f"speed {speed}": pushing_at(speed) for speed in (-0.5, 0.3, 0.7)}
    found = compare_policies(model, env, named, starts=2, max_steps=3, temperature=0, reward=reward)
    assert found.pearson > 0.9 and found.mmrv == 0
    assert set(env.seeds) == set(EVALUATION_SEEDS[:2])
    assert found.warnings == ["with 3 policies, r is often high by chance. Give at least 5."]
    assert "| speed 0.3 |" in str(found)

    env.reset(seed=EVALUATION_SEEDS[1])
    rollout = model.rollout(as_floats(env.render())[None, None], [[[0.7, 0]] * 3], temperature=0)
    assert found.model_returns["speed 0.7"][1] == pytest.approx(reward(rollout.frames[0, 0]).sum().item(), abs=1e-3)
    assert found.real_returns["speed 0.7"][1] == pytest.approx(sum(env.step([0.7, 0])[1] for _ in range(3)))


def test_judging_stops_at_endings_and_names_what_spoils_it(model):
    options = {"reward": lambda _: torch.ones(2), "terminate": lambda _: torch.tensor([True, False])}
    found = compare_policies(model, Pushing(limit=1), {"still": pushing_at(0)}, starts=2, max_steps=2, **options)
    assert found.model_returns["still"].tolist() == [1, 2]
    assert "at least 3 policies" in found.warnings[0] and "2 real episodes were truncated" in found.warnings[1]
    limited = gym.make(gym.envs.registration.EnvSpec("Pushing-v0", Pushing, max_episode_steps=1))
    found = compare_policies(model, limited, {"still": pushing_at(0)}, starts=2, **options)
    assert found.model_returns["still"].tolist() == [1, 1] and len(found.warnings) == 1
    with pytest.raises(InputError, match="an action for each of its 3 frames"):
        compare_policies(model, Pushing(), {"single": lambda _: [0, 0]}, starts=3)
    with pytest.raises(InputError, match="functions by name"):
        compare_policies(model, Pushing(), [pushing_at(0)])


def compared(imagined, real, noise=0.001):
    sides = [{str(i): np.array([mean - noise, mean + noise]) for i, mean in enumerate(x)} for x in (imagined, real)]
    return policies.compare_returns(*sides)


def test_the_statistics_are_simplers_and_useless_ones_are_flagged():
    real = [0.907, 0.853, 0.920, 0.760, 0.133, 0.293]
    imagined = [0.787, 0.857, 0.710, 0.567, 0.027, 0.170]
    found = compared(imagined, real)
    assert (found.mmrv, found.pearson) == pytest.approx((0.0313, 0.9754), abs=5e-5) and not found.warnings
    margin = 2.5706 * np.std(real, ddof=1) / np.sqrt(6)  # Student's t for 5 degrees of freedom, from a table
    assert mean_interval(np.array(real)) == pytest.approx((np.mean(real) - margin, np.mean(real) + margin), abs=1e-4)
    assert mean_interval(np.full(3, 0.95)) == pytest.approx((0.95, 0.95))

    assert "overlap" in compared(imagined, real, noise=1).warnings[0]
    for sides, message in (
        (([0.5] * 6, real), "can't rank"),
        ((imagined, [0] * 6), "same real return"),
        (([np.nan] * 6, real), "NaN"),
    ):
        found = compared(*sides)
        assert found.pearson is None and found.mmrv is None and message in str(found)
