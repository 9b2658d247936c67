"""The core: copied alone, it simulates as WorldModel does. Also log_prob, hidden states, histories and uint8 frames."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from nanovwm import WorldModel, read_episode, write_episode
from nanovwm.data.episodes import Reading
from nanovwm.formats.pictures import as_floats
from nanovwm.messages import InputError
from nanovwm.models.simulator import Simulator
from nanovwm.models.spaces import DatasetInfo, Metadata
from nanovwm.models.state import State, row_rngs
from nanovwm.world.data.clips import Clips
from nanovwm.world.data.loading import sources_at
from nanovwm.world.data.sources import pushing_sources
from recorded import CASES, expected
from tiny_runs import ROOT

PACKAGE = ROOT / "nanovwm"
ALONE = "import sys; sys.modules['nanovwm'] = None\n"
LOADING, TRAINING = re.findall(r"```python\n(.*?)```", (ROOT / "docs/vendoring.md").read_text(), re.DOTALL)[:2]
THIRTY_STEPS = """
import torch
from safetensors.torch import load_file, save_file
for name in sys.argv[1:]:
    given = load_file(f"{name}.in")
    state = Simulator.load(name).start(given["context"], temperature=0, states=given.get("states"))
    steps = [state.step(given["actions"][:, t] if "actions" in given else None) for t in range(30)]
    fields = {key: [getattr(step, key) for step in steps] for key in ("codes", "rewards", "frames", "states")}
    save_file({key: torch.stack(x, 2) for key, x in fields.items() if x[0] is not None}, f"{name}.out")
"""


@pytest.fixture(scope="module")
def bundled():
    return WorldModel.from_pretrained("nanovwm/demo_model")


@pytest.fixture(scope="module")
def episodes():
    """The frames [8, 101, 3, 32, 32] and actions [8, 100, 2] of the pushing world."""
    clips = Clips(pushing_sources(8, 101, 32, held_out=True), 101)
    return clips.pixels(range(8)), clips.steps(range(8))[0]


def run_alone(code, *arguments):
    shutil.copytree(PACKAGE / "models", "mine")
    done = subprocess.run([sys.executable, "-c", ALONE + code, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_copy_of_the_folder_gives_world_models_rollouts(case_folder):
    folders = {
        "bundled": PACKAGE / "demo_model",
        "robot": CASES / "v3/world",
        "published": case_folder("ivideogpt-tiny-actions"),
        "masked": PACKAGE / "demo_model",
    }
    wanted = {}
    for name, folder in folders.items():
        shutil.copytree(folder, name)
        if name == "masked":
            Path(name, "nanovwm.json").write_text(json.dumps({"format_version": 3, "decoding": "maskgit", "passes": 2}))
        model = WorldModel.from_pretrained(name)
        given = {"context": torch.rand(1, model.context_frames, 3, *model.frame_size)}
        if model.action_size:
            given["actions"] = torch.lerp(*model.action_range, torch.rand(1, 30, model.action_size))
        if model.state_size:
            given["states"] = torch.rand(1, model.context_frames, model.state_size)
        save_file(given, f"{name}.in")
        out = model.rollout(**given, frames=30, temperature=0)
        wanted[name] = {key: x for key, x in vars(out).items() if x is not None and key not in ("terminated", "hidden")}
    run_alone(LOADING + THIRTY_STEPS, *folders)
    assert_close({name: load_file(f"{name}.out") for name in folders}, wanted, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("steps", [2, pytest.param(400, marks=pytest.mark.slow)])
def test_the_training_example(steps):
    printed = run_alone(TRAINING.replace("STEPS = 400", f"STEPS = {steps}"))
    error, standing_still, reward_error = map(float, re.findall(r"\d+\.\d+", printed))
    assert WorldModel.from_pretrained("square").predicts_rewards
    assert steps == 2 or (error < standing_still / 10 and reward_error < 0.1)


def test_a_reference_step_stays_in_the_core():
    model = WorldModel.from_pretrained("nanovwm/demo_model", tuned=False)
    state = model.start(torch.rand(1, 1, 3, 32, 32))
    entered = set()
    sys.setprofile(lambda frame, *_: entered.add(frame.f_code))
    try:
        for _ in range(model.horizon + 1):  # so that it slides too
            state.step(np.ones((1, 2)))
    finally:
        sys.setprofile(None)
    files = {Path(code.co_filename) for code in entered if Path(code.co_filename).is_relative_to(PACKAGE)}
    outside = {file.relative_to(PACKAGE).as_posix() for file in files if file.parent != PACKAGE / "models"}
    assert outside == {"world/model.py", "world/checks.py", "arguments.py"}
    taught = {"State.step", "Sampler.next_frame", "Transformer.forward", "Attention.forward"}
    assert isinstance(state, State) and taught <= {code.co_qualname for code in entered}


@pytest.mark.parametrize("name", ["ivideogpt-tiny-actions", "ivideogpt-tiny-action-free"])
def test_log_prob_is_the_original_codes_log_probability_of_each_frame(case_folder, name):
    model, (want, _) = WorldModel.from_pretrained(case_folder(name)), expected(name)
    by_frame = model.dynamics.layout.by_frame(F.pad(want["log_probs"], (1, 0)))
    got = model.log_prob(want["frames"] / 255, want["actions"][:, :-1] if "actions" in want else None)
    assert_close(got, by_frame[:, :, 1:].sum(2), atol=2e-3, rtol=0)


@torch.no_grad()
def test_log_prob_is_a_sliding_models_training_loss(bundled, episodes):
    frames, actions = episodes[0][:, :9], episodes[1][:, :8]
    ids = bundled.tokenize(torch.cat([frames[:, :1], frames], 1))
    inputs = F.pad((actions - torch.tensor(bundled.actions.mean)) / torch.tensor(bundled.actions.std), (0, 0, 1, 0))
    loss = bundled.dynamics.losses(bundled.dynamics(ids, inputs), ids, given_frames=1)["token_loss"]
    targets = 8 * 17 - 1  # the loss also counts the separators, which this model is sure of
    assert -bundled.log_prob(frames, actions).sum(1).mean() / targets == pytest.approx(loss.item(), rel=2e-3)


def test_log_prob_stays_level_ignores_later_frames_and_shows_a_jump(bundled, episodes):
    frames, actions = episodes
    nats = -bundled.log_prob(frames, actions)
    by_twenty = nats.view(8, 5, 20).mean((0, 2))
    assert by_twenty.max() < 1.4 * by_twenty.min()
    spliced = -bundled.log_prob(
        torch.cat([frames[:, :30], frames[:, 90:]], 1), torch.cat([actions[:, :29], actions[:, 89:]], 1)
    )
    assert_close(spliced[:, :29], nats[:, :29], atol=1e-2, rtol=0)
    assert spliced[:, 29].median() > 2 * nats.max()


def test_log_prob_takes_states_a_goal_and_a_model_in_training(case_folder):
    robot = WorldModel.from_pretrained(CASES / "v3/world")
    T = robot.context_frames + robot.horizon + 2
    frames, actions = torch.rand(33, T, 3, *robot.frame_size), torch.rand(33, T - 1, robot.action_size)
    states = torch.rand(33, T, robot.state_size)
    want = robot.log_prob(frames[-1:], actions[-1:], states=states[-1:])
    robot.dynamics.train().llm.model.layers[0].self_attn.dropout = 0.5
    assert_close(robot.log_prob(frames, actions, states=states)[-1:], want, atol=1e-3, rtol=0)
    assert robot.dynamics.training
    assert not robot.log_prob(frames[-1:], actions[-1:], states=states[-1:] + 1).allclose(want, rtol=0, atol=1e-6)

    model = WorldModel.from_pretrained(case_folder("ivideogpt-tiny-action-free"))
    frames = torch.rand(1, 4, 3, *model.frame_size)
    assert torch.equal(model.log_prob(frames[:, 1:], goal=frames[:, 0]), model.log_prob(frames))


@pytest.mark.parametrize("tuned", [True, False])
@torch.no_grad()
def test_hidden_is_what_a_pass_over_the_whole_clip_has_at_each_last_code(case_folder, tuned):
    model = WorldModel.from_pretrained(case_folder("ivideogpt-tiny-action-free"), tuned=tuned)  # it has no head
    context, layout = torch.rand(1, 2, 3, *model.frame_size), model.dynamics.layout
    out = model.rollout(context, frames=2, decode=False)
    ids = layout.join(layout.split(model.tokenize(context))[0], out.codes[:, 0])
    transformer = model.dynamics.llm.model
    want = layout.by_frame(transformer(transformer.embed_tokens(ids)))[:, :, -1]
    assert_close(out.hidden[:, 0], want, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("length", "first"), [(1, 0), (4, 0), (8, 0), (9, 1), (30, 22)])
def test_starting_from_several_frames_is_observing_the_latest(bundled, episodes, length, first):
    frames, actions = episodes[0][:2], episodes[1][:2]
    state = bundled.start(frames[:, first : first + 1], samples=2)
    for t in range(first + 1, length):
        state.observe(frames[:, t], actions[:, t - 1])
    want = [state.step(action).codes for action in actions[:, 50:53].unbind(1)]
    got = bundled.rollout(frames[:, :length], actions[:, 50:53], samples=2, past_actions=actions[:, : length - 1])
    assert torch.equal(got.codes, torch.stack(want, 2))


def test_a_start_from_several_frames_has_the_last_ones_state():
    robot = WorldModel.from_pretrained(CASES / "v3/world")
    T = robot.context_frames + 1
    frames, actions = torch.rand(1, T, 3, *robot.frame_size), torch.rand(1, T, robot.action_size)
    states = torch.rand(1, T, robot.state_size)
    state = robot.start(frames[:, :-1], states=states[:, :-1])
    state.observe(frames[:, -1], actions[:, -2], states[:, -1])
    got = robot.start(frames, states=states, past_actions=actions[:, :-1]).step(actions[:, -1])
    assert_close(vars(got), vars(state.step(actions[:, -1])))


@pytest.mark.parametrize("options", [{}, {"upside_down": True, "center_crop": True}])
def test_uint8_frames_are_prepared_as_trainings_are(bundled, options):
    write_episode("episode.npz", np.random.default_rng(0).integers(256, size=(3, 45, 70, 3), dtype=np.uint8), None)
    found = sources_at("episode.npz", Reading(**options), 32, Path("cache"), clip_span=lambda _: 3, pushing_episodes=0)
    trained_on = Clips(found.readable, 3).pixels([0])
    dataset = replace(bundled.dataset, **options)
    model = WorldModel(bundled.tokenizer, bundled.dynamics, replace(bundled.metadata, datasets={"own": dataset}))
    raw = read_episode("episode.npz").frames[None]
    assert torch.equal(model.pixels(raw), trained_on)

    def session(frames):
        state = model.start(frames[:, :1])
        seen = state.observe(frames[:, 1], torch.ones(1, 2))
        state.reset([0], frames[:, 2:])
        return seen.codes, state.step(torch.ones(1, 2)).codes, model.tokenize(frames)

    assert_close(session(raw), session(trained_on))


def test_the_core_takes_any_sequence_of_seeds_and_needs_a_mixtures_data_set(bundled):
    assert row_rngs(np.array([1, 2]), 2)[1].random() == row_rngs([1, 2], 2)[1].random() == row_rngs(2, 1)[0].random()
    with pytest.raises(ValueError, match=r"from \['a', 'b'\]"):
        Simulator(bundled.tokenizer, bundled.dynamics, Metadata(datasets=dict.fromkeys("ab", bundled.dataset)))


def test_the_core_broadcasts_actions_and_takes_flipped_arrays(bundled):
    model = Simulator(bundled.tokenizer, bundled.dynamics, bundled.metadata)
    frames = np.random.default_rng(0).integers(256, size=(2, 1, 32, 32, 3), dtype=np.uint8)[..., ::-1]
    actions = torch.tensor([[[1.0, 0], [-1, 0]]])  # one for each sample, alike in both contexts
    got = model.start(frames, samples=2).step(actions)
    assert torch.equal(got.codes, bundled.start(frames, samples=2).step(actions.expand(2, 2, 2)).codes)


def test_each_cameras_view_is_prepared_by_itself():
    views = torch.randint(256, (2, 12, 20, 3), dtype=torch.uint8)
    options = {"upside_down": True, "center_crop": True}
    apart = DatasetInfo(**options).prepare(views, (8, 8))
    together = DatasetInfo(camera=("a", "b"), **options).prepare(views.flatten(0, 1), (16, 8))
    assert torch.equal(together, torch.cat(list(apart), dim=1))
    assert torch.equal(DatasetInfo().prepare(views, (12, 20)), as_floats(views))
    assert Metadata.from_dict({"datasets": {"x": {"camera": ["a", "b"]}}}).datasets["x"].views == 2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, f, a: m.start(f), "needs past_actions"),
        (lambda m, f, a: m.start(f, past_actions=a[:, 1:]), r"between 4 frames are \[8, 3, 2\]"),
        (lambda m, f, a: m.log_prob(f), "needs actions"),
        (lambda m, f, a: m.log_prob(f[:, :1], a[:, :0]), "at least 2 frames"),
        (lambda m, f, a: m.log_prob(f, a * torch.nan), "NaN"),
        (lambda m, f, a: m.start(f[:, :1].byte()), r"uint8 frames must be \[B, T, H, W, 3\]"),
    ],
)
def test_bad_episodes_are_named(bundled, episodes, call, message):
    with pytest.raises(InputError, match=message):
        call(bundled, episodes[0][:, :4], episodes[1][:, :3])
