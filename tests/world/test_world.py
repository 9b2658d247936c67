from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from nanovwm import WorldModel
from nanovwm.fast import layers
from nanovwm.messages import InputError
from nanovwm.models.context import BUDGET
from nanovwm.models.spaces import DatasetInfo, Metadata


def inputs(model, rows=2, frames=3):
    context = torch.rand(rows, model.context_frames, 3, model.resolution, model.resolution)
    return context, torch.randn(rows, frames, model.action_size)


def variant(model, tuned=True, **metadata):
    return WorldModel(model.tokenizer, model.dynamics, replace(model.metadata, **metadata), tuned=tuned)


def same(a, b):
    assert torch.equal(a.codes, b.codes)
    assert_close((a.frames, a.rewards), (b.frames, b.rewards), atol=1e-4, rtol=1e-4)


def test_a_step_loop_equals_a_rollout_of_three_horizons(tiny):
    model, (context, actions) = variant(tiny, horizon=2), inputs(tiny, frames=6)
    whole, state = model.rollout(context, actions, samples=2, seed=5), model.start(context, samples=2, seed=5)
    assert whole.frames.shape == (2, 2, 6, *context.shape[2:]) and whole.rewards.shape == (2, 2, 6)
    for t in range(6):
        step = state.step(actions[:, None, t].expand(-1, 2, -1))
        same(step, type(step)(*(part[:, :, t] for part in whole)))


def test_past_the_horizon_the_latest_frames_become_the_context(tiny):
    model, (context, actions) = variant(tiny, horizon=3), inputs(tiny, frames=5)
    whole = model.rollout(context, actions, temperature=0)
    again = model.rollout(whole.frames[:, 0, 3 - model.context_frames : 3], actions[:, 3:], temperature=0)
    assert torch.equal(whole.codes[:, :, 3:], again.codes)
    assert torch.equal(model.rollout(context, actions, temperature=0, decode=False).codes, whole.codes)


def test_seeds(tiny):
    context, actions = inputs(tiny, rows=3)

    def codes(rows, seed):
        return tiny.rollout(context[rows], actions[rows], samples=2, seed=seed, decode=False).codes

    first = codes([0, 1, 2], [7, 8, 9])
    assert torch.equal(codes([2, 0], [9, 7]), first[[2, 0]])
    assert not torch.equal(first[:, 0], first[:, 1])
    assert not torch.equal(codes([0], 1), codes([0], 2))
    assert not torch.equal(*codes([0, 0], 1))


def test_one_plan_a_sample(tiny):
    context, plans = inputs(tiny)[0], torch.randn(2, 3, 2, tiny.action_size) * 3
    together = tiny.rollout(context, plans, temperature=0)
    assert not torch.equal(together.codes[:, 0], together.codes[:, 1])
    for number in range(3):
        alone = tiny.rollout(context, plans[:, number], temperature=0)
        same(alone, type(alone)(*(part[:, number, None] for part in together)))


def test_actions_and_rewards_are_in_the_datas_units(tiny):
    context, actions = inputs(tiny)
    info = DatasetInfo(action_mean=(10.0,) * tiny.action_size, action_std=(4.0,) * tiny.action_size)
    scaled = variant(tiny, reward_transform="symlog", datasets={"robot": info}).rollout(context, actions * 4 + 10)
    raw = tiny.rollout(context, actions)
    assert torch.equal(scaled.codes, raw.codes)
    assert_close(scaled.rewards.sign() * (1 + scaled.rewards.abs()).log(), raw.rewards)


def test_a_goal_stays_in_the_context(case_folder):
    folders = [case_folder(f"ivideogpt-tiny-{name}") for name in ("actions", "action-free")]
    model = next(m for m in (WorldModel.from_pretrained(f, horizon=1) for f in folders) if m.context_frames == 2)
    context, actions = inputs(model, frames=2)

    def rollout(frame, steps):
        plan = actions[:, steps] if model.action_size else None
        return model.rollout(frame, plan, frames=len(steps), temperature=0, goal=context[:, 0])

    whole = rollout(context[:, 1:], [0, 1])
    assert torch.equal(whole.codes[:, :, 1:], rollout(whole.frames[:, 0, :1], [1]).codes)


@pytest.mark.parametrize("samples", [1, 3])
@pytest.mark.parametrize("packing", [True, False])
def test_the_tuned_path_equals_the_plain_one(tiny, monkeypatch, samples, packing):
    context, actions = inputs(tiny)
    plain = variant(tiny, tuned=False).rollout(context, actions, samples=samples)
    monkeypatch.setattr("nanovwm.fast.world.PLAIN_UP_TO_WIDTH", 0)  # as for a large model
    if not packing:
        monkeypatch.setattr(layers, "available", lambda: False)
    monkeypatch.setitem(BUDGET, "cpu", 1)  # a frame a pass
    same(tiny.rollout(context, actions, samples=samples), plain)


@pytest.mark.parametrize("fused", [False, True])
def test_the_tuned_path_follows_changed_weights(tiny, fused):
    context, actions = inputs(tiny)
    before = tiny.rollout(context, actions)
    parameters = [*tiny.dynamics.parameters(), *tiny.tokenizer.parameters()]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    torch.optim.AdamW(parameters, lr=0.05, fused=fused).step()
    after = tiny.rollout(context, actions)
    assert not torch.equal(after.codes, before.codes)
    same(after, variant(tiny, tuned=False).rollout(context, actions))


def test_bfloat16_stays_close(tiny, case_folder):
    context, actions = inputs(tiny, rows=4, frames=1)
    half = WorldModel.from_pretrained(case_folder("ivideogpt-tiny-actions"), dtype=torch.bfloat16)
    got, want = (model.rollout(context, actions, samples=2, temperature=0) for model in (half, tiny))
    assert got.frames.dtype == got.rewards.dtype == torch.float32
    assert (got.codes[..., 0] == want.codes[..., 0]).float().mean() >= 0.75


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda c, a: {"actions": a[..., :1]}, "actions of size"),
        (lambda c, a: {"actions": a * torch.nan}, "NaN"),
        (lambda c, a: {"actions": None, "frames": 2}, "needs actions"),
        (lambda c, a: {"actions": a[:1]}, "must be .B, F, A."),
        (lambda c, a: {"context": c * 255}, "floats in 0..1"),
        (lambda c, a: {"context": (c * 255).byte()}, "Divide by 255"),
        (lambda c, a: {"context": c.movedim(2, -1)}, "this model takes"),
        (lambda c, a: {"frames": 9}, "actions for 3"),
        (lambda c, a: {"samples": 0}, "samples must be"),
        (lambda c, a: {"temperature": -1}, "temperature"),
        (lambda c, a: {"seed": [1, 2, 3]}, "3 seeds for 2"),
        (lambda c, a: {"actions": a.repeat(1, 9999, 1), "samples": 999}, "over the limit"),
    ],
)
def test_bad_arguments_are_named(tiny, change, message):
    context, actions = inputs(tiny)
    with pytest.raises(InputError, match=message):
        tiny.rollout(**{"context": context, "actions": actions} | change(context, actions))


def test_tokens_of_the_wrong_kind_are_refused(tiny):
    ids = tiny.tokenize(torch.rand(1, tiny.context_frames + 1, 3, tiny.resolution, tiny.resolution))
    ids[0, -1] = 0
    with pytest.raises(InputError, match="kind of token"):
        tiny.detokenize(ids)


def test_a_mixture_needs_its_data_set_named(tiny):
    metadata = Metadata(datasets={"a": DatasetInfo(stride=1), "b": DatasetInfo(stride=3)})
    assert WorldModel(tiny.tokenizer, tiny.dynamics, metadata, "b").dataset.stride == 3
    with pytest.raises(InputError, match=r"\['a', 'b'\]"):
        WorldModel(tiny.tokenizer, tiny.dynamics, metadata)
