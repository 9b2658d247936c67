"""The policy and the value: their maths, their stage of `world`, planning with them, and the recipe `agent`."""

import json
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import scipy
import torch
from robot_env import CAMERAS, HEIGHT, TINY, WIDTH

import nanovwm
from nanovwm import WorldModel, plan, read_episode, read_episodes, write_episode
from nanovwm.data.episodes import Episode
from nanovwm.models.agent import Agent, AgentConfig, Trajectories, lambda_returns, novelty
from nanovwm.models.simulator import Simulator
from nanovwm.models.state import Rollout
from nanovwm.training.trainer import Trainer
from nanovwm.world.control.acting import Acting
from nanovwm.world.control.costs import closed_return
from nanovwm.world.data.sources import in_memory
from nanovwm.world.tasks.demonstrations import demonstrated_steps

AGENT = {key: value for key, value in TINY.items() if key != "data"} | {
    "env": {"id": "robot_env:Robot-v0", "steps": 200, "rounds": 2, "camera": CAMERAS, "size": [HEIGHT, WIDTH]},
    "data": {"clip_frames": 5, "stride": 2},
}


class Corridor(gym.Env):
    """A dot that goes left, stays or goes right. It is rewarded, and the task ends, only at the right end."""

    action_space = gym.spaces.Discrete(3)
    observation_space = gym.spaces.Box(0, 255, (32, 32, 3), np.uint8)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 6}  # noqa: RUF012

    def __init__(self, render_mode=None, reward=1.0, breaks_after=None):
        self.render_mode = render_mode
        self.reward, self.steps_left = reward, breaks_after

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = int(self.np_random.integers(4))
        return self.observe(), {}

    def step(self, action):
        if self.steps_left is not None:
            self.steps_left -= 1
            if self.steps_left < 0:
                raise RuntimeError("the motor is stuck")
        self.place = max(self.place + action - 1, 0)
        return self.observe(), self.reward * (self.place == 7), self.place == 7, False, {}

    def observe(self):
        frame = np.zeros((32, 32, 3), np.uint8)
        frame[14:18, 4 * self.place : 4 * self.place + 4] = 255
        return frame


gym.register("Corridor-v0", Corridor, max_episode_steps=20)
CORRIDOR = AGENT | {"env": {"id": "Corridor-v0", "steps": 200, "rounds": 2, "size": 32}, "model.states": False}


def test_lambda_returns_are_the_weighted_mean_of_n_step_returns():
    rewards, discounts, values, lam = torch.randn(6), torch.rand(6), torch.randn(7), 0.7

    def n_step(t, n):
        return values[t] if n == 0 else rewards[t] + discounts[t] * n_step(t + 1, n - 1)

    for t, found in enumerate(lambda_returns(rewards, discounts, values, lam)):
        shorter = sum((1 - lam) * lam ** (n - 1) * n_step(t, n) for n in range(1, 6 - t))
        assert found == pytest.approx(float(shorter + lam ** (5 - t) * n_step(t, 6 - t)), abs=1e-5)


@pytest.mark.parametrize("choices", [0, 3])
def test_it_learns_the_best_action_and_its_return_and_nothing_from_past_an_ending(choices):
    agent = Agent(AgentConfig(1, (0.0,), (2.0,), choices, discount=0.9, value_unit=1.0, hidden_size=16))
    optimizer = torch.optim.Adam(agent.parameters(), 1e-2)
    inputs = torch.tensor([-1.0, 1.0]).view(1, 2, 1, 1).expand(3, 2, 32, 1)
    best = torch.tensor([0.0, 2.0])[:, None]
    for _ in range(200):
        with torch.no_grad():
            chosen = agent.policy(inputs[:-1]).choose(torch.rand(2, 2, 32, 1), temperature=1)
        rewards = 1 - (agent.action(chosen, stride=1)[..., 0] - best).abs()
        rewards[1] *= -10  # after the ending
        imagined = Trajectories(inputs, chosen, rewards, torch.zeros(2, 2, 32))
        losses = agent(agent.experience(imagined, torch.ones(2, dtype=torch.bool), lam=0.9))
        optimizer.zero_grad()
        (losses["policy_loss"] + losses["value_loss"]).backward()
        optimizer.step()
    greedy = agent.policy(inputs[0, :, :1]).choose(torch.rand(2, 1, 1), temperature=0)
    torch.testing.assert_close(agent.action(greedy, stride=2)[:, 0].float(), best.expand(2, 2), atol=0.05, rtol=0)
    torch.testing.assert_close(agent.value(inputs[0, :, 0]), torch.ones(2), atol=0.15, rtol=0)


def test_learning_again_from_the_same_steps_stops_moving_the_policy():
    agent = Agent(AgentConfig(1, (0.0,), (1.0,), choices=2, discount=0.9, value_unit=1.0, hidden_size=16))
    chosen = torch.tensor([0, 1]).view(1, 1, 2, 1)
    imagined = Trajectories(torch.ones(2, 1, 2, 1), chosen, chosen[..., 0].float(), torch.zeros(1, 1, 2))
    steps = agent.experience(imagined, torch.ones(1, dtype=torch.bool), lam=0.9)
    optimizer = torch.optim.SGD(agent.parameters(), 2e-3)
    for _ in range(300):
        optimizer.zero_grad()
        agent(steps)["policy_loss"].backward()
        optimizer.step()
    assert agent.policy(torch.ones(1)).distribution().probs[0, 1].item() == pytest.approx(0.5 * 1.2, abs=0.01)


def test_surprise_is_the_mean_log_ratio_of_the_greedy_actions_likelihood_to_each_real_ones():
    agent = Agent(AgentConfig(1, (0.0,), (4.0,), choices=0, discount=0.9, value_unit=1.0))
    agent.actor.head.bias.data[0] = 1  # the mean lies beyond the range, so the greedy action is 4
    gaussian = agent.policy(torch.zeros(1)).distribution()
    log_pdf = scipy.stats.norm(gaussian.mean.item(), gaussian.stddev.item()).logpdf
    found = agent.surprise(torch.zeros(2, 1), torch.tensor([[4.0, 4.0], [0.0, 3.0]]))
    assert found.tolist() == pytest.approx([0, log_pdf(1) - log_pdf([-1, 0.5]).mean()], abs=1e-5)

    agent = Agent(AgentConfig(1, (0.0,), (2.0,), choices=3, discount=0.9, value_unit=1.0))
    agent.actor.head.bias.data = torch.tensor([0.1, 0.7, 0.2]).log()
    found = agent.surprise(torch.zeros(2, 1), torch.tensor([[1.0, 1.0], [0.0, 2.0]]))
    assert found.tolist() == pytest.approx([0, np.log([7, 3.5]).mean()], abs=1e-5)


def test_novelty_grows_with_the_distance_to_the_nearest_start():
    inputs = torch.tensor([[0.0, 10.0], [10.0, 13.0], [4.0, -1.0]]).view(3, 2, 1, 1)
    torch.testing.assert_close(novelty(inputs)[..., 0].expm1(), torch.tensor([[0.0, 3.0], [4.0, 1.0]]))


def test_a_plan_gets_the_value_at_its_end_unless_the_task_has_ended():
    rewards = torch.tensor([[[1.0, 2.0], [1.0, 0.0]]])
    rollout = Rollout(None, torch.zeros(1, 2, 2, 1), rewards, terminated=torch.tensor([[[0.0, 0.1], [0.9, 0.9]]]))
    assert closed_return(rollout, torch.tensor([[8.0, 8.0]]), discount=0.5).tolist() == [[4.0, 1.0]]


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    root = tmp_path_factory.mktemp("agent")
    return nanovwm.train("agent", AGENT | {"train.out": str(root / "run"), "data.cache": str(root / "cache")})


def started(model, run):
    episode = read_episode(min(run.glob("episodes/round-01/*.npz")), CAMERAS)
    return model.start(episode.frames[None, :1], temperature=0, states=episode.states[None, :1])


def test_a_run_takes_exactly_its_steps_holds_each_action_for_the_stride_and_reports_real_returns(finished):
    first, second = (list(read_episodes(folder, CAMERAS)) for folder in sorted(finished.glob("episodes/round-*")))
    assert [sum(len(episode.actions) for episode in own) for own in (first, second)] == [100, 100]
    assert all(np.array_equal(episode.actions[::2], episode.actions[1::2]) for episode in second)

    rows = np.loadtxt(finished / "returns.csv", delimiter=",", skiprows=1)
    whole = [episode.rewards.sum() for episode in first + second if len(episode.rewards) == 12]
    np.testing.assert_allclose(rows[:, 2], whole, rtol=1e-5)
    assert rows[-1, :2].tolist() == [2, 196] and (finished / "returns.png").exists()
    assert len(read_episode(finished / "episode.gif").frames) > 1


def test_the_policy_is_saved_with_the_model_and_runs_in_the_core_alone(finished):
    model = WorldModel.from_pretrained(finished)
    model.save_pretrained("copy")
    state, plain = started(model, finished), started(Simulator.load("copy"), finished)
    low, high = model.action_range
    for _ in range(6):
        action = state.act()
        assert action.shape == (1, 1, 4) and (low <= action).all() and (action <= high).all()
        torch.testing.assert_close((action, state.value()), (plain.act(), plain.value()), atol=1e-3, rtol=1e-3)
        state.step(action), plain.step(action)
    assert not torch.equal(state.act(temperature=1), state.act(temperature=1))

    model.agent = None
    model.save_pretrained("copy")
    with pytest.raises(ValueError, match="has no policy"):
        started(WorldModel.from_pretrained("copy"), finished).act()


def test_plan_tries_the_policys_plan_and_follows_the_value(finished, monkeypatch):
    model = WorldModel.from_pretrained(finished)
    state = started(model, finished)
    torch.testing.assert_close(plan(state, frames=2, plans=1, rounds=1)[:, 0], state.act()[:, 0])

    ends = []
    for sign in (1, -1):  # a value that wants the first column of the robot's state high, or low
        monkeypatch.setattr(model.agent, "value", lambda inputs, sign=sign: 1e6 * sign * inputs[..., -3])
        branch = state.fork(1)
        ends.append([branch.step(action).states[0, 0, 0] for action in plan(state, frames=2).unbind(dim=1)][-1])
    assert ends[0] > ends[1]


def test_plan_leaves_the_policy_for_no_gain_as_small_as_a_models_noise(finished, monkeypatch):
    model = WorldModel.from_pretrained(finished)
    model.dynamics.reward_linear.weight.data.zero_()
    noise = 1e-6 * model.agent.config.value_unit
    monkeypatch.setattr(model.agent, "value", lambda inputs: noise * torch.randn(inputs.shape[:-1]))
    state = started(model, finished)
    torch.testing.assert_close(plan(state, frames=2)[:, 0], state.act()[:, 0], atol=0.05, rtol=0)


def test_a_step_of_the_policy_imagines_once_and_updates_for_each_sample_in_each_epoch(finished, monkeypatch):
    calls = []
    for name in ("imagine", "forward"):
        original = getattr(Agent, name)
        monkeypatch.setattr(Agent, name, lambda *args, own=original: calls.append(own.__name__) or own(*args))
    keys = {"train.out": "again", "train.steps": 2, "loss.epochs": 3, "model.samples": 2}
    run = nanovwm.train(str(finished / "rounds/01/policy/config.json"), keys)
    assert calls == 2 * ["imagine", *6 * ["forward"]]
    assert json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])["skipped_steps"] == 0


def test_eval_scores_the_policy_and_names_the_part_at_fault(finished, run):
    flags = ["--plan", "--env", "robot_env:Robot-v0", "--task", "reward", "--starts", 2, "--plans", 4, "--frames", 2]
    printed = run("eval", "--model", finished, *flags, "--out", "scores")
    report = json.loads(Path("scores/plan.json").read_text())["reward"]
    assert report["policy"]["return"] == pytest.approx(np.mean([own["policy"]["return"] for own in report["outcomes"]]))
    assert report["at_fault"]["part"] == "model" and "The model is at fault" in printed


@pytest.mark.parametrize(
    "moment", ["collecting", *(pytest.param(stage, marks=pytest.mark.slow) for stage in ("dynamics", "policy"))]
)
def test_a_run_that_dies_resumes_to_the_same_model_with_every_finished_episode(finished, moment, monkeypatch):
    owner, name = (nanovwm.data.environments.Environment, "step") if moment == "collecting" else (Trainer, "step")
    original, calls = getattr(owner, name), []

    def dying(self, *args):
        calls.append(1)
        is_there = len(calls) == 140 if moment == "collecting" else self.config.out.endswith(f"02/{moment}")
        if is_there:
            raise SystemError
        return original(self, *args)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, dying)
        with pytest.raises(SystemError):
            nanovwm.train("agent", AGENT)
    kept = {file: file.read_bytes() for file in Path("runs/agent/episodes").rglob("*.npz")}
    assert len(kept) == (12 if moment == "collecting" else 18)
    with pytest.raises(ValueError, match="--resume"):
        nanovwm.train("agent", AGENT)

    nanovwm.train("agent", AGENT, resume=True)
    assert all(file.read_bytes() == content for file, content in kept.items())
    for file in ("returns.csv", "model/agent/model.safetensors", "model/transformer/model.safetensors"):
        assert Path("runs/agent", file).read_bytes() == (finished / file).read_bytes()


def test_the_policy_learns_under_mixed_precision(finished):
    recipe = str(finished / "rounds/01/policy/config.json")
    run = nanovwm.train(recipe, {"train.out": "mixed", "train.precision": "bf16", "train.parallel": "fsdp"})
    assert WorldModel.from_pretrained(run).agent.actor.head.weight.any()  # it starts at zero


@pytest.mark.parametrize(
    ("task", "keys", "message"),
    [
        ("tokenizer", {"data.camera": CAMERAS[0]}, "keypoints are for 2"),
        ("dynamics", {"data.camera": CAMERAS, "model.modes": 7}, "model.modes is 7"),
    ],
)
def test_fine_tuning_refuses_what_the_weights_have_fixed(finished, task, keys, message):
    with pytest.raises(ValueError, match=message):
        nanovwm.train(
            {"task": task}, {"model.pretrained": str(finished), "data.path": str(finished / "episodes")} | keys
        )


def test_bfloat16_leaves_the_keypoints_exact_and_inference_mode_leaves_the_model_trainable(finished):
    model = WorldModel.from_pretrained(finished, dtype="bfloat16")
    assert model.dynamics.straighten.weight.dtype == torch.float32
    with torch.inference_mode():
        started(model, finished).act()
    ids = model.tokenize(torch.rand(1, 3, 3, 2 * HEIGHT, WIDTH))
    dynamics = model.dynamics.requires_grad_()
    dynamics.losses(dynamics(ids, torch.zeros(1, 2, 7)), ids)["digit_loss"].backward()
    assert dynamics.straighten.weight.grad.any()


def test_it_starts_from_a_model_and_from_demonstrations(finished):
    shutil.copytree(finished / "episodes/round-02", "shown")
    keys = {"env.rounds": 1, "env.steps": 100, "env.demonstrations": "shown", "model.pretrained": str(finished)}
    run = nanovwm.train("agent", AGENT | {"data": {"clip_frames": 5}, "train.lr": 0} | keys)
    assert len(list(read_episodes(run / "episodes/demonstrations", CAMERAS))) == 9
    ours, base = (WorldModel.from_pretrained(folder) for folder in (run, finished))
    assert ours.dataset.stride == 2 and torch.equal(ours.dynamics.llm.lm_head.weight, base.dynamics.llm.lm_head.weight)


def demonstrated(finished, change):
    """Return the keys of a short run with one demonstration, whose actions have gone through `change`."""
    episode = read_episode(min(finished.glob("episodes/round-01/*.npz")), CAMERAS)
    views = dict(zip(CAMERAS, np.split(episode.frames, 2, axis=1), strict=True))
    write_episode("shown/0.npz", views, change(episode.actions), episode.rewards, states=episode.states)
    return AGENT | {"env.rounds": 1, "env.steps": 100, "env.demonstrations": "shown"}


def test_demonstrated_steps_are_what_the_policy_would_see_and_the_actions_taken_there(finished):
    model = WorldModel.from_pretrained(finished)
    episode = read_episode(min(finished.glob("episodes/round-01/*.npz")), CAMERAS)
    Path("shown").mkdir()
    other = in_memory("shown-too/0.npz", episode)
    shown = demonstrated_steps(model, [other, in_memory("shown/0.npz", episode)], "shown")
    assert torch.equal(shown.actions, torch.tensor(episode.actions).view(-1, 4))

    state = model.start(episode.frames[None, :1], states=episode.states[None, :1])
    for t in range(3):
        torch.testing.assert_close(shown.inputs[t], state.features()[0, 0], atol=0.03, rtol=0)
        state.observe(episode.frames[None, 2 * t + 2], shown.actions[None, t], episode.states[None, 2 * t + 2])
    assert demonstrated_steps(model, [other], "shown") is None
    with pytest.raises(ValueError, match="shwon, which is no folder"):
        demonstrated_steps(model, [other], "shwon")


@pytest.mark.parametrize(
    ("rewards", "imitated"),
    [([0.2, 0, 0.5, 0.8, 1], [0, 3, 4]), ([1, 0, 0.3, 0.3, 0.3], [0]), ([-0.1] * 5, [0])],
)
def test_other_episodes_are_imitated_if_they_did_nearly_best_whatever_their_lengths(finished, rewards, imitated):
    model = WorldModel.from_pretrained(finished)
    Path("0").mkdir()
    sources = []
    for number, (steps, reward) in enumerate(zip([4, 30, 22, 14, 6], rewards, strict=True)):
        frames, states = np.zeros((steps + 1, 2 * HEIGHT, WIDTH, 3), np.uint8), np.zeros((steps + 1, model.state_size))
        episode = Episode(frames, np.full((steps, 2), number, np.float32), np.full(steps, reward), states=states)
        sources.append(in_memory(f"{number}/episode.npz", episode))
    assert demonstrated_steps(model, sources, "0").actions.unique().tolist() == imitated


def test_the_first_round_replays_the_demonstrations_and_the_second_is_random(finished):
    run = nanovwm.train("agent", demonstrated(finished, np.sign) | {"env.rounds": 2, "env.steps": 200})
    shown = read_episode("shown/0.npz", CAMERAS).actions
    replayed, random = (list(read_episodes(run / "episodes" / f"round-0{number}", CAMERAS)) for number in (1, 2))
    assert all(np.array_equal(episode.actions, shown[: len(episode.actions)]) for episode in replayed)
    assert not np.array_equal(random[0].actions, shown)
    assert [folder.name for folder in (run / "rounds").iterdir()] == ["02"]


def test_collecting_takes_the_actions_that_the_policy_would_in_a_state(finished, monkeypatch):
    model = WorldModel.from_pretrained(finished)
    torch.nn.init.normal_(model.agent.actor.head.weight, std=0.05)
    monkeypatch.setattr(np.random, "rand", lambda *size: np.full(size, 0.5))  # the mean of each Gaussian
    nanovwm.collect("robot_env:Robot-v0", "acted", 1, Acting(model), (HEIGHT, WIDTH), camera=CAMERAS, workers=1)
    (episode,) = read_episodes("acted", CAMERAS)
    state = model.start(episode.frames[None, :1], states=episode.states[None, :1])
    for t in (0, 2, 4):
        taken = episode.actions[t : t + 2].reshape(1, 4)
        np.testing.assert_allclose(taken, state.act()[0], atol=0.01)
        state.observe(episode.frames[None, t + 2], taken, episode.states[None, t + 2])


def test_the_policy_imitates_demonstrations(finished):
    keys = demonstrated(finished, lambda actions: 0 * actions + [0.7, -0.4])
    keys |= {"policy.loss.imitation": 10, "policy.train.steps": 20, "policy.train.warmup_steps": 1}
    model = WorldModel.from_pretrained(nanovwm.train("agent", keys))
    episode = read_episode("shown/0.npz", CAMERAS)
    action = model.start(episode.frames[None, :1], states=episode.states[None, :1]).act()
    assert action[0, 0].tolist() == pytest.approx([0.7, -0.4] * 2, abs=0.1)


def test_a_scripts_unclipped_actions_do_not_widen_the_policys_range(finished):
    run = nanovwm.train("agent", demonstrated(finished, lambda actions: actions * [5, 1]))
    config = WorldModel.from_pretrained(run).agent.config
    assert (config.low, config.high) == ((-1, -1), (1, 1))


@pytest.mark.parametrize("change", [lambda actions: 256 + 200 * actions, lambda actions: actions[:, :1]])
def test_demonstrations_of_other_actions_are_refused_before_any_episode(finished, change):
    with pytest.raises(ValueError, match=r"the actions in shown have size \d and go from .* but .* are Box"):
        nanovwm.train("agent", demonstrated(finished, change))
    assert not list(Path("runs/agent").rglob("*.npz"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env.kwargs": {"reward": 0.0}}, "same reward at every one of 200 steps"),
        ({"env.kwargs": {"breaks_after": 50}}, "the motor is stuck"),
        ({"policy.model.discont": 0.9}, "discount"),
        ({"model.decoding": "maskgit"}, "only in a one-pass model"),
        ({"data.path": "episodes"}, "env.demonstrations"),
    ],
)
def test_what_cannot_be_learned_is_named_before_any_training(keys, message):
    with pytest.raises(ValueError, match=message):
        nanovwm.train("agent", CORRIDOR | keys)
    assert not Path("runs/agent/rounds").exists()


def test_it_explores_until_there_is_a_reward_and_then_learns_that_and_the_ending(monkeypatch):
    monkeypatch.setattr("nanovwm.world.tasks.agent.RANDOM_STEPS", 200)
    step = Corridor.step

    def walled_in_at_first(self, action):
        is_open = Path("runs/agent/rounds").exists()
        return step(self, 2 if is_open else min(action, 1 + (self.place < 5)))

    monkeypatch.setattr(Corridor, "step", walled_in_at_first)
    run = nanovwm.train("agent", CORRIDOR | {"env.steps": 300, "env.rounds": 3})
    recipes = {file.parts[-3]: json.loads(file.read_text()) for file in run.glob("rounds/*/policy/config.json")}
    assert {name: recipe["loss"]["explore"] for name, recipe in recipes.items()} == {"02": True, "03": False}
    assert WorldModel.from_pretrained(run).predicts_termination


@pytest.mark.slow
def test_it_learns_to_walk_to_a_late_reward_by_discrete_actions():
    env = {"id": "Corridor-v0", "steps": 3000, "rounds": 2, "size": 32}
    keys = {"env": env, "data.stride": 1, "tokenizer.train.steps": 150, "train.steps": 300, "policy.train.steps": 30}
    model = WorldModel.from_pretrained(nanovwm.train("agent", keys))
    corridor = Corridor()
    for seed in range(4):
        frame, _ = corridor.reset(seed=seed)
        state = model.start(frame[None, None])
        for _ in range(7 - corridor.place):
            action = state.act()
            frame, reward, *_ = corridor.step(action.item())
            state.observe(frame[None], action)
        assert reward == 1
