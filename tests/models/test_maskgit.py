"""The MaskGIT sampler, and masked decoding in the world model."""

import json
import math
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from diffusers import AmusedScheduler

from nanovwm import WorldModel, plan
from nanovwm.models import maskgit
from nanovwm.models.masked_dynamics import MaskedDynamics
from nanovwm.world.control.play import Game
from tiny_amused import with_our_draws
from tiny_runs import DATA, assert_same_run, logged, perform


@pytest.mark.parametrize("seed", range(30))
def test_every_pass_equals_diffusers_scheduler(seed, monkeypatch):
    torch.manual_seed(seed)
    passes, N, V = (int(torch.randint(low, high, ())) for low, high in ((1, 14), (2, 70), (2, 20)))
    name, first, weights = ("cosine", "linear")[seed % 2], seed % 3 * passes // 3, torch.randn(V + 1, V)
    tokens, uniform = torch.randint(V, (3, N)).masked_fill(torch.rand(3, N) < seed / 20, V), torch.rand(passes, 2, 3, N)
    tokens[:, 0] = V  # in a row with nothing hidden, diffusers would hide a token that was given

    def logits(tokens):
        return 2 * weights[tokens.roll(1, 1)]

    ours = list(maskgit.decode(logits, tokens, V, uniform, schedule=getattr(maskgit, name), first_pass=first))
    with_our_draws(monkeypatch, uniform, first)
    scheduler = AmusedScheduler(V, name)
    scheduler.set_timesteps(passes)
    for timestep, got in zip(scheduler.timesteps[first:], ours, strict=True):
        tokens = scheduler.step(logits(tokens), timestep, tokens).prev_sample
        assert torch.equal(got, tokens)
    assert (tokens < V).all()


def test_a_toy_model_with_two_modes_yields_both_and_no_mask():
    def logits(tokens):  # all zeros or all ones: any token that is known decides the rest
        return 30.0 * torch.stack([(tokens == mode).any(1) for mode in (0, 1)], 1)[:, None].expand(-1, 8, -1)

    *_, tokens = maskgit.decode(logits, torch.full((400, 8), 2), 2, torch.rand(8, 2, 400, 8))
    assert (tokens == tokens[:, :1]).all() and tokens.max() == 1 and 0.4 < tokens.float().mean() < 0.6


@pytest.mark.parametrize(("temperature", "top_k"), [(1, None), (0.5, None), (2, 3), (0, None)])
def test_draws_follow_their_distribution(temperature, top_k):
    logits, uniform = torch.tensor([0.0, 2, -math.inf, 1, 0.5]), torch.arange(4000)[None] / 4000
    codes, confidence = maskgit.sample(logits.expand(1, 4000, -1), uniform, temperature, top_k)
    want = (logits.where(logits >= logits.topk(top_k or 5).values[-1], -math.inf) / max(temperature, 1e-3)).softmax(0)
    torch.testing.assert_close(codes[0].bincount(minlength=5) / 4000, want, atol=1e-3, rtol=0)
    torch.testing.assert_close(confidence, logits.log_softmax(0)[codes])


@pytest.mark.parametrize("floor", [0, 0.5])
def test_masks_have_the_cosine_rate_and_favour_no_position(floor):
    masks = maskgit.cosine_mask(torch.zeros(20_000, 50), floor, torch.Generator().manual_seed(0))
    want = (torch.linspace(0, math.pi / 2, 1000).cos().clamp(min=floor)).mean().item()
    assert masks.sum(1).min() == max(1, 50 * floor) and masks.float().mean(0).tolist() == pytest.approx(
        [want] * 50, abs=0.02
    )


@pytest.mark.parametrize("rewards", [True, False])
@pytest.mark.parametrize("tuned", [True, False])
def test_each_cached_pass_sees_what_training_shows_it(tiny, rewards, tuned, monkeypatch):
    tiny.dynamics.reward_linear = tiny.dynamics.reward_linear if rewards else None
    model = WorldModel(tiny.tokenizer, tiny.dynamics, replace(tiny.metadata, decoding="maskgit", passes=3), tuned=tuned)
    seen, decode, layout = [], maskgit.decode, model.dynamics.layout

    def spy(logits_of, *arguments):
        return decode(lambda tokens: seen.append((tokens, logits_of(tokens))) or seen[-1][1], *arguments)

    monkeypatch.setattr(maskgit, "decode", spy)
    context, actions = (
        torch.rand(2, model.context_frames, 3, *[model.resolution] * 2),
        torch.randn(2, 3, model.action_size),
    )
    out = model.rollout(context, actions, samples=2, decode=False)
    codes, actions = out.codes.flatten(0, 1), actions.repeat_interleave(2, 0)
    ids = layout.join(layout.split(model.tokenize(context))[0].repeat_interleave(2, 0), codes)
    assert len(seen) == 3 * 3 and codes.max() < layout.dynamics_codes
    for number, (tokens, logits) in enumerate(seen):
        masked = torch.zeros_like(codes, dtype=torch.bool)
        masked[:, number // 3] = tokens == layout.dynamics_codes
        want = torch.nn.functional.pad(
            MaskedDynamics.forward(model.dynamics, ids, actions, masked).logits, (0, 0, 1, 0)
        ).unflatten(1, (3, -1))
        torch.testing.assert_close(logits, want[:, number // 3, 1:, layout.dynamics_ids], atol=1e-4, rtol=1e-4)
    clean = MaskedDynamics.forward(model.dynamics, ids, actions, masked & False)
    torch.testing.assert_close(out.rewards.flatten(0, 1) if rewards else None, clean.rewards, atol=1e-4, rtol=1e-4)


def test_a_masked_model_trains_from_scratch_and_everything_runs_on_it(dynamics, run, refusal):
    masked = [*dynamics, "model.decoding=maskgit"]
    perform([*masked, "train.out=whole"])
    perform([*masked, "train.out=pieces", "train.micro_batch_size=2"])
    assert_same_run("pieces", "whole", 5e-5)
    assert logged("whole", "token_loss")[-1] < logged("whole", "token_loss")[0]

    run("eval", "--model", "whole", "--data", "pushing", "--examples", 2, "--steps", 2, "--frames", 5)
    assert json.loads(Path("runs/eval/metrics.json").read_text())["protocol"]["passes"] == 2
    model = WorldModel.from_pretrained("whole")
    assert plan(model.start(torch.rand(2, 1, 3, 32, 32)), plans=4, rounds=1).shape == (2, 5, 2)
    assert Game(model, model.start, None).step({"action": [1, 0]})["step"] == 1
    assert "is no MaskGIT model" in refusal("sample", "--steps", 4)
    assert "confidence_noise" in refusal("sample", "--model", "whole", "--confidence-noise", -1)


def test_masked_training_starts_from_an_autoregressive_checkpoint(base):
    options = ["--config", "finetune", "data.path=pushing", *DATA, "train.steps=1", "train.lr=0", "train.batch_size=2"]
    perform([*options, f"model.pretrained={base}/dynamics", "model.decoding=maskgit", "train.out=first"])
    perform([*options, "model.pretrained=first", "train.out=second"])
    old, new = WorldModel.from_pretrained(base / "dynamics"), WorldModel.from_pretrained("second")
    assert new.metadata.decoding == "maskgit"
    assert all(torch.equal(t, old.dynamics.state_dict()[name]) for name, t in new.dynamics.state_dict().items())
