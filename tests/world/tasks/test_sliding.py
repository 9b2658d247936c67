"""Training for long rollouts: clips with a distant context, corrupted inputs, and the termination head."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from nanovwm import WorldEnv, WorldModel, plan, write_episode
from nanovwm.api import load_config
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.data import pushing
from nanovwm.data.episodes import Episode
from nanovwm.formats.pictures import as_floats
from nanovwm.models.dynamics import Prediction, Readout
from nanovwm.models.state import Step
from nanovwm.world.control.plan import until_ending
from nanovwm.world.data.clips import Clips, SlidingClips
from nanovwm.world.data.sources import absorbing, in_memory
from nanovwm.world.tasks.dynamics import Task
from nanovwm.world.tasks.mistakes import KEEP, Mistakes, with_own_samples, with_random_codes
from tiny_runs import logged, perform


def counting(length, terminates=None):
    """An episode whose frame t is filled with t, and whose step t has the action t + 1 and the reward 1."""
    frames = np.arange(length, dtype=np.uint8)[:, None, None, None] * np.ones((1, 8, 8, 3), np.uint8)
    ends = None if terminates is None else (np.arange(1, length) == length - 1) & terminates
    actions = np.arange(1, length, dtype=np.float32)[:, None]
    return in_memory("counting", Episode(frames, actions, np.ones(length - 1, np.float32), ends))


def test_a_sliding_clips_context_is_anywhere_in_its_episode():
    plain = Clips([counting(30)] * 20, frames=4, stride=2)
    clips, everything = SlidingClips(plain, context=2), range(len(plain))
    times = clips.stored(everything)[:, :, 0, 0, 0].int()
    assert torch.equal(times[:, 2:], plain.stored(everything)[:, :, 0, 0, 0].int())
    assert (times[:, 1] - times[:, 0] == 2).all() and set(times[:, 0].tolist()) == set(range(28))
    gaps = times[:, 0] - times[:, 2]
    assert min((gaps < 0).float().mean(), (gaps > 0).float().mean()) > 0.25 and 0.2 < (gaps == 0).float().mean() < 0.35
    assert clips.steps([3])[0][0].tolist() == [[0, 0], [0, 0], [4, 5], [6, 7], [8, 9]]


def test_an_ending_is_seen_at_every_place_in_a_window_even_of_a_short_episode():
    assert absorbing(counting(3, False), 5).length == absorbing(counting(3), 5).length == 3
    clips = Clips([absorbing(counting(6, True), 5)], frames=4, stride=2)
    everything = range(len(clips))
    assert clips.endings(everything).nan_to_num(-1).tolist() == [[0, 0, 1], *[[0, 1, -1]] * 2, *[[1, -1, -1]] * 2]
    assert clips.stored([4])[0, :, 0, 0, 0].tolist() == [4, 5, 5, 5]
    assert clips.steps([4])[1].tolist() == [[1, 0, 0]]
    assert len(Clips([absorbing(counting(2, True), 5)], frames=4, stride=2)) == 1


def test_weighting_the_endings_leaves_the_best_logit_at_the_true_probability(tiny):
    logit, endings = torch.tensor(0.05).logit().requires_grad_(), torch.tensor([[1.0] + [0.0] * 19 + [torch.nan] * 5])
    ids = torch.zeros(1, tiny.dynamics.layout.length(0) + 2, dtype=torch.long)  # one target
    out = Prediction(torch.zeros(1, 1, 1), Readout(None, None, logit.expand(1, 25), None), None)
    tiny.dynamics.losses(out, ids, endings=endings, ending_weight=19)["termination_loss"].backward()
    assert abs(logit.grad) < 1e-6


@torch.no_grad()
def test_own_samples_are_the_models_and_leave_the_rest_alone(tiny):
    layout, rng = tiny.dynamics.layout, np.random.default_rng(0)
    ids = tiny.tokenize(torch.rand(3, tiny.context_frames + 4, 3, tiny.resolution, tiny.resolution))
    actions, true = torch.randn(3, 4, tiny.action_size), layout.split(ids)[1]
    noise = torch.stack([Mistakes(0.5, 0.5, layout.frame_tokens).choose(rng, 4) for _ in range(3)])
    likeliest = torch.where(noise[..., 0] == KEEP, KEEP, 0.0)  # a uniform of 0 samples the likeliest code
    context, got = layout.split(with_own_samples(tiny.dynamics, layout, ids, actions, likeliest, 1, False))
    assert torch.equal(context, layout.split(ids)[0]) and 0 < (got != true).float().mean() < 0.75
    logits = tiny.dynamics(ids, actions).logits[..., layout.dynamics_ids]
    for b, f, n in np.ndindex(true.shape):
        replaced = f > 0 and noise[b, f, 0, 0] != KEEP
        assert got[b, f, n] == (logits[b, f * (1 + layout.frame_tokens) + n].argmax() if replaced else true[b, f, n])
    changed = layout.split(with_random_codes(layout, ids, noise[..., 1]))[1] != true
    assert changed.any() and not changed[noise[..., 1] == KEEP].any()


@pytest.mark.parametrize("decoding", ["autoregressive", "maskgit"])
def test_given_frames_carry_no_loss_and_the_targets_stay_true(dynamics, decoding):
    _, config = load_config(dynamics[1], [*dynamics[2:], f"model.decoding={decoding}", "model.random_codes=1"])
    task, seen = Task(config, torch.device("cpu")), []
    batch, _ = task.examples.load([0, 1], [np.random.default_rng(seed) for seed in (0, 1)])

    def model(ids, *others):
        seen.append((ids, task.model(ids, *others)))
        return seen[-1][1]

    loss, (inputs, out) = task.losses(model, batch)["token_loss"], seen[-1]
    assert not torch.equal(inputs, batch.clips) and not batch.actions[:, 0].any() and batch.rewards[:, 0].isnan().all()
    N, predicted = task.layout.frame_tokens, 2
    each = torch.nn.functional.cross_entropy(
        out.logits[:, -predicted * (1 + N) :].mT, batch.clips[:, -predicted * (1 + N) :], reduction="none"
    )
    if decoding == "maskgit":
        each = torch.stack(
            [row.view(predicted, -1)[:, 1:][mask[1:]].mean() for row, mask in zip(each, batch.masked, strict=True)]
        )
    else:
        each = each[:, 1:]  # the separator after the given frame counts as given
    assert loss.item() == pytest.approx(each.mean().item(), rel=1e-5)


def test_a_model_records_that_it_slides_and_fine_tuning_keeps_or_changes_that(base, dynamics):
    assert WorldModel.from_pretrained(base / "dynamics").metadata.overlap == 1
    Path("tune.toml").write_text('task = "dynamics"\n[data]\npath = "pushing"\nclip_frames = 9\nmax_episodes = 2')
    runs = {"kept": (base / "dynamics", [], 3), "off": ("kept", ["data.sliding=false"], 0), "old": ("off", [], 0)}
    for name, (start, keys, overlap) in (runs | {"new": ("old", ["data.sliding=true"], 3)}).items():
        _, config = load_config("tune.toml", [f"model.pretrained={start}", "data.cache_tokens=false", *keys])
        task = Task(config, torch.device("cpu"))
        task.export(task.model, Path(name))
        assert WorldModel.from_pretrained(name).metadata.overlap == overlap


def test_a_run_from_before_sliding_resumes_as_it_began(dynamics, refusal):
    before = ["data.sliding=false", "model.own_samples=0", "model.random_codes=0", "loss.termination=0"]
    dynamics = [*dynamics, "data.val_examples=1"]
    perform([*dynamics, *before, "train.out=whole"])
    perform([*dynamics, *before, "train.out=old"], stop_at=2)
    state = json.loads((file := Path("old/checkpoints/step-000002/state.json")).read_text())
    for section, key in (override.split("=")[0].split(".") for override in before):
        del state["recipe"][section][key]
    file.write_text(json.dumps(state))
    assert "data.sliding was False" in refusal("train", *dynamics, "data.sliding=true", "train.out=old", "--resume")
    perform([*dynamics, "train.out=old", "--resume"], stop_at=4)
    perform([*dynamics, "train.out=old", "--resume"])
    assert logged("old") == logged("whole")


def test_nothing_after_an_ending_counts_in_a_plan():
    steps = torch.arange(1.0, 5).expand(1, 3, 4)
    rollout = Step(steps[..., None, None, None], steps[..., None].long(), steps)
    rollout.terminated = torch.tensor([[[0, 0.9, 0, 0.9], [0.4, 0.4, 0.4, 0.4], [1, 0, 0, 0]]])
    frames, codes, rewards = until_ending(rollout)
    assert rewards[0].tolist() == [[1, 2, 0, 0], [1, 2, 3, 4], [1, 0, 0, 0]]
    assert frames.flatten(2)[0].tolist() == codes.flatten(2)[0].tolist() == [[1, 2, 2, 2], [1, 2, 3, 4], [1, 1, 1, 1]]


def write_cliff(folder, count):
    """Pushing episodes that end when the pusher passes x = 0.75. A step's reward is its move to the right."""
    folder.mkdir()
    for number, path in enumerate(pushing.trajectories(count, 16, players=0.4)):
        over = path.pushers[:, 0] > 0.75
        if not over[0]:
            T = over.argmax() + 1 if over.any() else len(over)  # the others meet a time limit
            actions = path.steps[: T - 1, :2]
            write_episode(folder / f"{number}.npz", path.frames(32, slice(T)), actions, actions[:, 0] + 2, over[1:T])


@pytest.mark.parametrize("steps", [2, pytest.param(400, marks=pytest.mark.slow)])
def test_a_termination_head_is_trained_saved_and_used(steps):
    write_cliff(Path("cliff"), 12 + 2 * steps)
    sizes = [f"train.steps={steps}", "train.lr=2e-3", "train.warmup_steps=1", "data.val_examples=2"]
    if steps == 2:
        sizes.append("train.batch_size=2")
    start = [f"model.pretrained={DEMO_MODEL}", f"model.tokenizer={DEMO_MODEL}"]
    perform(["--config", "demo", "data.path=cliff", "data.clip_frames=5", *start, *sizes])
    model = WorldModel.from_pretrained("runs/demo")
    assert model.predicts_termination and None not in logged("runs/demo", "termination_loss")

    colours = np.stack([pushing.TABLE, pushing.PUSHERS[0], pushing.BLOCKS[0]])
    context = as_floats(pushing.render(np.array([[0.5, 0.2]]), np.array([[0.3, 0.7]]), colours, 32))[None]
    actions = torch.tensor([[1.0, 0], [-1, 0]])[None, :, None].expand(1, 2, 3, 2)  # to the right, and to the left
    out = model.rollout(context, actions, temperature=0)
    _, codes, _ = out
    ids = model.dynamics.layout.split(model.tokenize(torch.cat([context, context], 1)))
    ids = model.dynamics.layout.join(ids[0], torch.cat([ids[1], codes[:, 0]], 1))
    inputs = torch.nn.functional.pad(model.action_inputs((1, 3), actions[:, 0], None), (0, 0, 1, 0))
    torch.testing.assert_close(
        out.terminated[:, 0], model.dynamics(ids, inputs).readout.termination_logits[:, 1:].sigmoid()
    )
    if steps > 2:
        assert (out.terminated[0] > 0.5).tolist() == [[False, False, True], [False] * 3]
        env = WorldEnv(model, context, temperature=0)
        env.reset()
        assert [env.step([1, 0])[2] for _ in range(3)] == [False, False, True]
        # Every step to the right pays, but the edge ends the pay.
        assert plan(model.start(context, temperature=0), frames=4)[0, :3, 0].sum() < 2.6


def test_the_environment_ends_where_the_head_says(tiny):
    head = tiny.dynamics.termination_linear = torch.nn.Linear(tiny.dynamics.llm.config.hidden_size, 1)
    context = torch.rand(1, tiny.context_frames, 3, tiny.resolution, tiny.resolution)
    assert tiny.start(context).step(torch.zeros(1, tiny.action_size)).terminated is None  # its data had no endings
    tiny.dataset = replace(tiny.dataset, terminations=True)
    for bias, options, ends in [(-50, {}, False), (50, {}, True), (50, {"terminate": lambda _: [False]}, False)]:
        torch.nn.init.constant_(head.bias, bias)
        env = WorldEnv(tiny, context, **options)
        env.reset()
        assert env.step(np.zeros(tiny.action_size))[2:4] == (ends, False)
