"""GRPO: its gradient, what it takes from the model, the user's reward, and that it is a run like any other."""

import math
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from nanovwm import WorldModel, write_episode
from nanovwm.api import keys_of_base, load_config
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.formats.pictures import as_floats
from nanovwm.messages import InputError
from nanovwm.models import dynamics
from nanovwm.models.llama import sample
from nanovwm.training.recipe import read_settings
from nanovwm.world import files
from nanovwm.world.tasks.grpo import Task, advantages_of, log_probs_of, rewards_by_code
from tiny_runs import assert_same_run, logged, on_ranks, perform, weights

SMALL = ["data.max_episodes=6", "data.val_examples=1", "grpo.samples=3", "grpo.frames=2", "train.device=cpu"]
SHORT = ["train.steps=3", "train.batch_size=3", "train.warmup_steps=0", "train.eps=1e-4", "train.log_every=1"]
NO_HEADS = ["loss.reward=0", "loss.action_recon=0"]


def recipe(model, path="pushing"):
    return ["--config", "grpo", f"model.pretrained={model}", f"data.path={path}", *SMALL, *SHORT]


def task_of(model, *overrides, path="pushing"):
    overrides = [*recipe(model, path)[2:], *overrides]
    _, config = load_config("grpo", overrides)
    _, config = load_config("grpo", overrides + keys_of_base(config, read_settings("grpo", overrides), None))
    return Task(config, torch.device("cpu"))


def with_metadata(source, **changes):
    """Return the folder of a copy of a model, whose nanovwm.json has those changes."""
    WorldModel.from_pretrained(source).save_pretrained("changed")
    files.save_metadata(Path("changed"), replace(files.load_metadata(Path("changed")), **changes))
    return "changed"


@pytest.fixture
def own_reward(monkeypatch):
    """Write a module in the working directory, and return the override that names its function."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    red = "frames[:, -1, 0].mean(dim=(1, 2))"
    Path("own_rewards.py").write_text(f"def red(frames, _): return {red}\ndef not_red(frames, _): return -{red}")
    yield "grpo.reward=own_rewards:red"
    sys.modules.pop("own_rewards", None)


def advantage_by_hand(frames, truth, grid, discount):
    """Return [G][F][N] for one clip's rollouts [G, F, 3, H, W]."""
    G, F, _, H, _ = frames.shape
    side = H // grid
    returns = np.zeros((G, F, grid * grid))
    for g, f, n in np.ndindex(returns.shape):
        top, left = side * (n // grid), side * (n % grid)
        for later in range(f, F):
            error = (frames[g, later] - truth[later])[:, top : top + side, left : left + side]
            returns[g, f, n] -= discount ** (later - f) * error.abs().mean().item()
    advantages = np.zeros_like(returns)
    for f in range(F):
        groups = [returns[:, f, n].tolist() for n in range(grid * grid)]
        scale = math.sqrt(statistics.fmean(map(statistics.variance, groups))) + 1e-6
        advantages[:, f] = np.transpose([[(r - statistics.fmean(group)) / scale for r in group] for group in groups])
    return advantages


def logits_by_hand(world, context, actions, codes):
    """Return the logits [F·N, D] before each of one rollout's `codes` [F, N], with no help from `Dynamics.forward`."""
    model, layout = world.dynamics, world.dynamics.layout
    embed = model.llm.model.embed_tokens
    given = []
    if world.metadata.overlap:
        given = list(layout.split(world.tokenize(torch.cat([context, context])[None]))[1][0])
    inputs, predicting = list(embed(world.tokenize(context[None])[0])), []
    for t, frame in enumerate([*given, *codes], start=-len(given)):
        inputs.append(embed(torch.tensor(layout.frame_separator)))
        if world.action_size:
            action = world.action_inputs((), actions[t], None) if t >= 0 else torch.zeros(model.action_size)
            inputs[-1] = inputs[-1] + model.action_linear(action)
        for code in frame:
            if t >= 0:
                predicting.append(len(inputs) - 1)
            inputs.append(embed(code + layout.context_codes))
    hidden = model.llm.model(torch.stack(inputs)[None])[0, predicting]
    return model.llm.lm_head(hidden)[:, layout.context_codes : -2]


@pytest.mark.parametrize(
    "kind",
    ["sliding", "renewing", "lora", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("no actions", "goal"))],
)
def test_the_gradient_is_that_of_the_distribution_that_was_sampled(kind, base, case_folder, monkeypatch):
    model, overrides = base / "dynamics", []
    if kind == "renewing":
        model = with_metadata(model, overlap=0)
    if kind == "lora":
        overrides = ["lora.rank=2"]
    if kind in ("no actions", "goal"):  # two context frames, and no record of any data set
        model = with_metadata(case_folder("ivideogpt-tiny-action-free"), horizon=3)
        overrides = [f"data.goal={kind == 'goal'}"]
    task = task_of(model, *NO_HEADS, "grpo.temperature=0.7", "grpo.top_k=5", "grpo.discount=0.5", *overrides)
    for parameter in task.model.parameters():  # away from LoRA's zeros and the new action layer's
        parameter.data += 0.05 * torch.randn_like(parameter)
    batch, _ = task.examples.load([0, 1], [np.random.default_rng(seed) for seed in (0, 1)])
    trained = [parameter for parameter in task.model.parameters() if parameter.requires_grad]
    sampled_from = []

    def spy(logits, uniform, temperature, top_k):
        assert (temperature, top_k) == (0.7, 5)
        sampled_from.append(logits)
        return sample(logits, uniform, temperature, top_k)

    with monkeypatch.context() as patch:
        patch.setattr(dynamics, "sample", spy)
        got = task.losses(task.model, batch)["loss"]
    sampled_from = torch.stack(sampled_from, dim=1).unflatten(0, (2, 3))  # [B, G, F·N, D]

    world = WorldModel(task.supervised.tokenizer, task.model, task.supervised.metadata, tuned=False)
    C, want = world.context_frames, 0
    for b, clip in enumerate(as_floats(batch.truth.clips)):
        clip = clip[C:] if world.metadata.overlap else clip
        actions = batch.actions[b : b + 1, C - 1 : C + 1] if world.action_size else None
        start = {"context": clip[None, 1:C], "goal": clip[:1]} if kind == "goal" else {"context": clip[None, :C]}
        options = {"frames": 2, "samples": 3, "temperature": 0.7, "top_k": 5, "seed": batch.seeds[b]}
        frames, codes, _ = world.rollout(actions=actions, **start, **options)
        advantages = advantage_by_hand(frames[0], clip[C:], math.isqrt(codes.shape[-1]), discount=0.5)
        for g in range(3):
            logits = logits_by_hand(world, clip[:C], None if actions is None else actions[0], codes[0, g])
            torch.testing.assert_close(logits, sampled_from[b, g], atol=1e-4, rtol=1e-4)
            odds = (logits / 0.7).exp()
            probs = odds[range(len(odds)), codes[0, g].flatten()] / odds.topk(5).values.sum(dim=1)
            want = want - (torch.tensor(advantages[g]).flatten() * probs.log()).mean() / 6

    gradients = torch.autograd.grad(got, trained)
    assert torch.nn.utils.get_total_norm(gradients) > 0.01
    torch.testing.assert_close(gradients, torch.autograd.grad(want, trained), atol=2e-4, rtol=2e-3)


def test_log_probs_are_the_samplers_frequencies():
    logits, draws = torch.randn(1, 9), 20_000
    counts = sample(logits.expand(draws, -1), torch.linspace(0, 1, draws + 1)[:-1], 0.6, 4).bincount(minlength=9)
    probs = log_probs_of(torch.arange(9)[None], logits.expand(1, 9, 9), 0.6, 4).exp()[0]
    torch.testing.assert_close(probs[counts > 0], counts[counts > 0] / draws, atol=1e-3, rtol=0)
    assert probs.min() > 0  # so a code that rounding has moved out of the top k can't make the loss infinite


def test_rewards_of_a_whole_rollout_or_of_each_frame():
    frames, truth = torch.zeros(1, 2, 2, 3, 4, 4), torch.zeros(1, 2, 3, 4, 4)

    def advantages(rewards, discount):
        return advantages_of(rewards_by_code(lambda *_: rewards, frames, truth, 4), discount) * math.sqrt(2)

    torch.testing.assert_close(advantages(np.array([5, 7]), 0.5), torch.tensor([-1.0, 1]).view(1, 2, 1, 1))
    assert advantages([[1, 0], [0, 4]], 0).round().flatten().tolist() == [1, -1, -1, 1]
    assert advantages([[1, 0], [0, 4]], 0.5).round().flatten().tolist() == [-1, -1, 1, 1]
    assert advantages([True, True], 1).flatten().tolist() == [0, 0]
    for wrong, message in [(None, "not None"), (1.0, r"shape \[\].*per frame \[2, 2\]"), ([0, math.nan], "NaN")]:
        with pytest.raises(InputError, match=message):
            advantages(wrong, 0)


def test_it_follows_the_users_reward(own_reward):
    def last_reward(override):
        task = task_of(DEMO_MODEL, override, "grpo.samples=16", "grpo.frames=1", "grpo.temperature=4", *NO_HEADS)
        optimizer = torch.optim.Adam(task.model.parameters(), 5e-3)
        for step in range(5):
            terms = task.losses(task.model, task.examples.load([0], [np.random.default_rng(step)])[0])
            optimizer.zero_grad()
            terms["loss"].backward()
            optimizer.step()
        return terms["reward"].item()

    assert last_reward(own_reward) > -last_reward("grpo.reward=own_rewards:not_red") + 0.005


def test_a_resumed_lora_run_is_the_same_and_its_adapter_opens(base):
    flags = [*recipe(base / "dynamics"), "lora.rank=2", "train.gradient_checkpointing=true"]
    perform([*flags, "train.out=unbroken"])
    perform([*flags, "train.out=resumed"], stop_at=2)
    perform([*flags, "train.out=resumed", "--resume"])
    assert_same_run("resumed", "unbroken")
    assert logged("resumed", "val_reward")[-1] == logged("unbroken", "val_reward")[-1] < 0

    old, new = WorldModel.from_pretrained(base / "dynamics"), WorldModel.from_pretrained("resumed/adapter")
    assert (new.horizon, new.metadata.overlap) == (old.horizon, old.metadata.overlap)
    assert new.dataset.action_mean == old.dataset.action_mean
    before, after = weights(base / "dynamics"), weights("resumed")
    assert before.keys() == after.keys()
    for name in ("llm.lm_head", "reward_linear", "action_recon_linear"):
        assert not torch.equal(before[f"transformer/{name}.weight"], after[f"transformer/{name}.weight"])


@pytest.mark.slow
def test_ddp_and_accumulation_make_the_same_run(base, tmp_path):
    flags = recipe(base / "dynamics")
    jobs = [([*flags, "train.out=ddp", "train.micro_batch_size=1"],), ([*flags, "lora.rank=2", "train.out=lora"],)]
    jobs += [
        ([*flags, "lora.rank=2", "train.out=resumed"], 2),
        ([*flags, "lora.rank=2", "train.out=resumed", "--resume"],),
    ]
    on_ranks(2, jobs, tmp_path)
    perform([*flags, "train.out=alone"])
    assert_same_run("ddp", "alone", 5e-5)
    assert_same_run("resumed", "lora")
    perform([*flags, "train.out=mixed", "train.precision=bf16", "train.workers=1", "data.augment=weak"])
    assert logged("mixed", "skipped_steps")[-1] == 0


def write_episodes(folder, action_size=1, labelled=True):
    rng = np.random.default_rng(0)
    Path(folder).mkdir()
    for number in range(4):
        frames = rng.integers(0, 256, (8, 32, 32, 3), np.uint8)
        labels = (rng.random(7), np.arange(7) == 6) if labelled else ()
        write_episode(f"{folder}/{number}.npz", frames, rng.normal(size=(7, action_size)), *labels)


def test_it_reads_episodes_as_the_model_did_and_keeps_its_heads_trained(dynamics_on_files, capsys):
    old = WorldModel.from_pretrained(dynamics_on_files)
    task = task_of(dynamics_on_files, "grpo.frames=9", path="robot")
    assert task.supervised.with_lineage(task.supervised.metadata) == old.metadata and task.frames == old.horizon
    torch.testing.assert_close(task.model.state_dict(), old.dynamics.state_dict(), atol=0, rtol=0)
    task.losses(task.model, task.examples.load([0], [np.random.default_rng(0)])[0])["loss"].backward()
    assert task.model.reward_linear.weight.grad.any() and task.model.termination_linear.weight.grad.any()

    write_episodes("unlabelled", labelled=False)
    task = task_of(dynamics_on_files, path="unlabelled")
    said = capsys.readouterr().err
    assert "reward_linear is dropped" in said and "termination_linear is dropped" in said
    assert task.model.reward_linear is None and not task.supervised.metadata.datasets["robot"].terminations

    write_episodes("other", action_size=2)
    with pytest.raises(InputError, match="other doesn't have the actions"):
        task_of(dynamics_on_files, path="other")


@pytest.fixture
def dynamics_on_files(base):
    """A model of episode files at stride 2, upside down, with reward and termination heads."""
    write_episodes("robot")
    reading = ["data.path=robot", "data.stride=2", "data.upside_down=true", "data.split=last", "data.clip_frames=3"]
    perform(["--config", "finetune", f"model.pretrained={base}/dynamics", *reading, *SHORT[1:], "train.steps=1"])
    return "runs/finetune"


def test_it_adds_no_head_and_picks_one_data_set_of_a_mixture(base):
    model = WorldModel.from_pretrained(base / "dynamics")
    model.dynamics.reward_linear = model.dynamics.action_recon_linear = None
    model.dynamics.action_linear = torch.nn.Linear(4, 24)
    model.metadata = replace(
        model.metadata, datasets={"a": model.dataset, "b": replace(model.dataset, action_offset=2)}
    )
    model.save_pretrained("two")
    with pytest.raises(InputError, match=r"set model\.dataset.*a, b"):
        task_of("two")
    task = task_of("two", "model.dataset=b")
    assert task.model.reward_linear is None and list(task.supervised.metadata.datasets) == ["b"]
    assert torch.equal(task.model.action_linear.weight, model.dynamics.action_linear.weight[:, 2:])


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.stride=3", "data.stride is 3, but model.pretrained has 1"),
        ("train.parallel=fsdp", "needs the whole model"),
        ("lora.dropout=0.1", "lora.dropout must be 0"),
        ("grpo.samples=1", "grpo.samples must be from 2"),
        ("grpo.temperature=0", "grpo.temperature must be at least"),
        ("grpo.top_k=1", "would all be the same"),
        ("grpo.reward=own_rewards.py:red", "Write MODULE:FUNCTION"),
        ("grpo.reward=own_rewards", "Write MODULE:FUNCTION"),
        ("grpo.reward=no_rewards:red", "No module named 'no_rewards'"),
        ("grpo.reward=own_rewards:blue", "own_rewards.py has no function blue"),
    ],
)
def test_a_wrong_key_is_refused(override, message, own_reward, refusal):
    assert message in refusal("train", *recipe(DEMO_MODEL), override)
    assert not Path("runs/grpo").exists()


def test_masked_decoding_is_refused(base, refusal):
    assert "MaskGIT" in refusal("train", *recipe(with_metadata(base / "dynamics", decoding="maskgit")))
