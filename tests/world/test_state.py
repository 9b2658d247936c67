"""fork, observe and reset, each against the plain way to get the same frames."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from nanovwm import WorldModel
from nanovwm.messages import InputError
from nanovwm.models.dynamics import Dynamics
from nanovwm.models.masked_dynamics import MaskedDynamics

KINDS = ["rewards", "no rewards", "two context frames", "plain", "masked", "masked, no rewards"]
KINDS += ["sliding", "sliding, no rewards", "sliding, two context frames", "sliding, masked"]


def kinds(quick, keep=lambda kind: True):
    """All but the `quick` kinds wait for `make test-all`."""
    return [pytest.param(kind, marks=[] if kind in quick else [pytest.mark.slow]) for kind in KINDS if keep(kind)]


MOSTLY_SLOW = kinds(["masked, no rewards", "sliding"])


@pytest.fixture(params=kinds(["rewards", "masked", "sliding, two context frames"]))
def model(request, tiny, case_folder):
    """With a horizon of 3."""
    if "two context frames" in request.param:
        tiny = WorldModel.from_pretrained(case_folder("ivideogpt-tiny-action-free"))
        assert tiny.context_frames == 2
    kind = MaskedDynamics if "masked" in request.param else Dynamics
    weights = tiny.dynamics.state_dict()
    dynamics = kind.for_weights(tiny.dynamics.llm.config, tiny.dynamics.layout, weights).eval()
    dynamics.load_state_dict(weights)
    if "no rewards" in request.param:
        dynamics.reward_linear = None
    metadata = replace(tiny.metadata, horizon=3, decoding="maskgit" if "masked" in request.param else "autoregressive")
    if "sliding" in request.param:
        metadata = replace(metadata, overlap=tiny.context_frames + 1)
    return WorldModel(tiny.tokenizer, dynamics, metadata, tuned=request.param != "plain")


def contexts(model, count):
    return torch.rand(count, model.context_frames, 3, model.resolution, model.resolution)


def actions(model, *shape):
    return 3 * torch.randn(*shape, model.action_size)


def step(state, action, decode=False):
    return state.step(action if action.shape[-1] else None, decode)


def codes(model, context, plan):
    """[B, F, N], greedily."""
    steps = plan if model.action_size else None
    return model.rollout(context, steps, frames=plan.shape[1], temperature=0, decode=False).codes[:, 0]


@pytest.mark.parametrize("model", MOSTLY_SLOW, indirect=True)
@pytest.mark.parametrize("before", [*(pytest.param(n, marks=pytest.mark.slow) for n in (0, 3)), 2])
def test_each_branch_goes_as_a_rollout_of_its_own_would(model, before):
    context, past, futures = contexts(model, 2), actions(model, 2, before), actions(model, 2, 4, 2)
    state = model.start(context, temperature=0)
    for action in past.unbind(1):
        step(state, action)
    halves = state.fork(2)
    first = step(halves, futures[:, ::2, 0]).codes
    branches = halves.fork(2)  # a fork of a fork
    second = step(branches, futures[:, :, 1]).codes
    for n in range(4):
        want = codes(model, context, torch.cat([past, futures[:, n // 2 * 2, :1], futures[:, n, 1:]], 1))
        assert torch.equal(torch.stack([first[:, n // 2], second[:, n]], 1), want[:, before:])


def test_a_fork_shares_the_past_and_neither_disturbs_the_other(tiny):
    context, plan = contexts(tiny, 1), actions(tiny, 1, 4)
    want, runs = tiny.rollout(context, plan, seed=3).codes, []
    for parent_goes_first in (False, True):
        state = tiny.start(context, seed=3)
        state.step(plan[:, 0])
        fork, other = state.fork(5), state.fork(5)
        assert fork.past.cache.layers[0].shared[0][0].data_ptr() == state.past.cache.layers[0].keys.data_ptr()
        if not parent_goes_first:
            runs.append(fork.step(plan[:, 1]).codes)
        assert torch.equal(torch.stack([state.step(plan[:, t]).codes for t in (1, 2, 3)], 2), want[:, :, 1:])
        if parent_goes_first:
            state.reset([0], contexts(tiny, 1))
            runs.append(fork.step(plan[:, 1]).codes)
    assert torch.equal(*runs) and len(runs[0][0].unique(dim=0)) == 5
    assert not torch.equal(other.step(plan[:, 1]).codes, runs[0]) and not torch.equal(runs[0][:, 0], want[:, 0, 1])


@pytest.mark.parametrize("model", ["sliding"], indirect=True)
def test_a_sliding_fork_that_would_pass_the_horizon_slides_at_once(model):
    context, plan = contexts(model, 1), actions(model, 1, 3)
    state = model.start(context, temperature=0)
    step(state, plan[:, 0]), step(state, plan[:, 1])
    got = step(state.fork(3, frames=2), plan[:, 2]).codes[:, 2]
    model.horizon = 2
    assert torch.equal(got, codes(model, context, plan)[:, 2])


@pytest.mark.parametrize("model", kinds(["two context frames"], lambda kind: "sliding" not in kind), indirect=True)
def test_a_fork_that_would_pass_the_horizon_gets_its_context_once(model):
    context, plan = contexts(model, 1), actions(model, 1, 4)
    state = model.start(context, temperature=0)
    frames = torch.stack([step(state, plan[:, t], decode=True).frames[:, 0] for t in range(2)], 1)
    branches = state.fork(3, frames=2)
    got = torch.stack([step(branches, plan[:, t]).codes[:, 2] for t in (2, 3)], 1)
    assert torch.equal(got, codes(model, frames[:, -model.context_frames :], plan[:, 2:]))
    assert len(branches.window.context.frames) == 1


def test_observing_is_reading_the_real_clip(model):
    C, plan = model.context_frames, actions(model, 2, 4)
    clip = torch.rand(2, C + 3, 3, model.resolution, model.resolution)
    given = plan if model.action_size else None
    first = C if model.metadata.overlap else 0  # a sliding model reads the context again as its first frames
    ids, layout = model.tokenize(torch.cat([clip[:, :first], clip], 1)), model.dynamics.layout
    state, masked = model.start(clip[:, :C], 2, temperature=0), None
    if model.metadata.decoding == "maskgit":
        masked = torch.zeros(2, first + 3, layout.frame_tokens, dtype=bool)
    inputs = None if given is None else F.pad(given[:, :3], (0, 0, first, 0))
    read = model.dynamics(ids, inputs) if masked is None else model.dynamics(ids, inputs, masked)
    for t in range(3):
        if t == 2 and masked is None:  # the first code after two real frames is the likeliest in a pass over them
            logits = read.logits[:, (first + 2) * (layout.frame_tokens + 1), layout.dynamics_ids]
            assert torch.equal(step(state.fork(1), plan[:, 2]).codes[:, 1, 0], logits.argmax(1))
        seen = state.observe(clip[:, C + t], None if given is None else given[:, t])
        assert torch.equal(seen.codes[:, 1], layout.split(ids)[1][:, first + t])
        assert_close(
            seen.rewards,
            None if read.rewards is None else read.rewards[:, first + t, None].expand(-1, 2),
            atol=1e-4,
            rtol=0,
        )
    # At the horizon, the real frames become the context, and not their reconstructions.
    kept = min(max(model.metadata.overlap, C), 3)  # a sliding model keeps those after its context in view too
    fresh = model.start(clip[:, -kept:], temperature=0, past_actions=None if given is None else plan[:, 4 - kept : 3])
    assert torch.equal(step(state, plan[:, 3]).codes[:, 0], step(fresh, plan[:, 3]).codes[:, 0])


@pytest.mark.parametrize("model", MOSTLY_SLOW, indirect=True)
@pytest.mark.parametrize("samples", [pytest.param(1, marks=pytest.mark.slow), 2])
def test_reset_rows_start_again_and_the_others_go_on(model, samples):
    resets, plan = {1: [2], 2: [2, 0], 3: [0], 5: [], 6: [2, 1, 0]}, actions(model, 3, 8)
    lives = [[(0, context)] for context in contexts(model, 3)]
    state, got = model.start(torch.stack([life[0][1] for life in lives]), samples, temperature=0), []
    for t in range(8):
        if t in resets:
            state.reset(resets[t], fresh := contexts(model, len(resets[t])))
            for row, context in zip(resets[t], fresh, strict=True):
                lives[row].append((t, context))
        forked = step(state.fork(2), plan[:, t]).codes[:, -1]
        got.append(step(state, plan[:, t], decode=t % 2).codes[:, -1])
        assert torch.equal(forked, got[-1])
    for row, life in enumerate(lives):
        for (begin, context), end in zip(life, [t for t, _ in life[1:]] + [8], strict=True):
            assert torch.equal(
                torch.stack(got)[begin:end, row], codes(model, context[None], plan[row, None, begin:end])[0]
            )


def test_a_reset_leaves_the_other_rows_draws_and_its_own_goal(case_folder):
    model = WorldModel.from_pretrained(case_folder("ivideogpt-tiny-action-free"))
    pairs = contexts(model, 2)
    plain, state = (model.start(pairs[:, 1:], seed=1, goal=pairs[:, 0]) for _ in range(2))
    plain.step(), state.step()
    state.reset(torch.tensor([False, True]), fresh := contexts(model, 1)[:, 1:])
    assert torch.equal(state.step().codes[0], plain.step().codes[0])
    assert torch.equal(state.window.context.frames[1], torch.cat([pairs[1, :1], fresh[0]]))


@pytest.mark.parametrize("overlap", [0, 3])
def test_a_long_run_holds_no_more_than_a_short_one(tiny, overlap):
    tiny.metadata = replace(tiny.metadata, overlap=overlap)

    def held(value):
        if isinstance(value, torch.Tensor):
            return {value.untyped_storage().data_ptr(): value.untyped_storage().nbytes()}
        parts = value if isinstance(value, list | tuple) else value.values() if isinstance(value, dict) else []
        return {key: size for part in parts for key, size in held(part).items()}

    state, sizes = tiny.start(contexts(tiny, 1)), []
    for _ in range(4):
        for _ in range(tiny.horizon):
            state.step(actions(tiny, 1), decode=False)
        sizes.append(sum(held([state.past, vars(state.window), vars(state.window.context)]).values()))
    assert len(set(sizes[1:])) == 1 and sizes[0] > 0.99 * sizes[1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s, c: s.fork(0), "branches must be"),
        (lambda s, c: s.fork(10**6), "branches must be"),
        (lambda s, c: s.reset([2], c[:1]), "rows must be"),
        (lambda s, c: s.reset([1, 1], c), "rows must be"),
        (lambda s, c: s.reset([1], c), "context has shape"),
        (lambda s, c: s.reset([1], c[:1], goal=c[:1, 0]), "started without one"),
        (lambda s, c: s.observe(c[:, 0]), "needs actions"),
    ],
)
def test_a_bad_call_is_named_and_changes_nothing(tiny, call, message):
    context, plan = contexts(tiny, 2), actions(tiny, 2, 1)
    state = tiny.start(context)
    with pytest.raises(InputError, match=message):
        call(state, context)
    assert torch.equal(state.step(plan[:, 0]).codes, tiny.rollout(context, plan).codes[:, :, 0])


@pytest.mark.parametrize("model", kinds(["sliding"], lambda k: "sliding" in k and "masked" not in k), indirect=True)
@pytest.mark.parametrize("samples", [1, 2])
@torch.no_grad()
def test_a_sliding_rollout_equals_uncached_passes_over_each_window(model, samples):
    C, K, layout = model.context_frames, model.metadata.overlap, model.dynamics.layout
    context, plan = contexts(model, 2), actions(model, 2, 8)
    out = model.rollout(context, plan if model.action_size else None, frames=8, samples=samples, temperature=0)
    context_codes, given = layout.split(model.tokenize(torch.cat([context, context], 1)))
    history, pushes = torch.cat([given, out.codes[:, -1]], 1), F.pad(plan, (0, 0, C, 0))
    begin = 0  # of the window, in `history`
    for now in range(C, C + 8):
        if now - begin == C + model.horizon:
            begin = now - K
        window_actions = F.pad(pushes[:, begin + C : now + 1], (0, 0, C, 0))
        read = model.dynamics(layout.join(context_codes, history[:, begin : now + 1]), window_actions)
        assert torch.equal(read.logits[:, -layout.frame_tokens :, layout.dynamics_ids].argmax(2), history[:, now])
        if out.rewards is not None:
            assert_close(out.rewards[:, -1, now - C], read.rewards[:, -1], atol=1e-4, rtol=0)
    assert begin >= 4
    assert_close(
        out.frames[:, -1], model.detokenize(layout.join(context_codes, history))[:, 2 * C :], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("model", ["sliding"], indirect=True)
def test_sliding_touches_no_pixels_and_prefills_the_context_once(model, monkeypatch):
    state, plan = model.start(contexts(model, 2)), actions(model, 2, 9)
    for name in ("context.over_contexts", "context.over_futures", "dynamics.Sampler.prefill"):
        monkeypatch.setattr(f"nanovwm.models.{name}", None)
    assert [step(state, action).frames for action in plan.unbind(1)] == [None] * 9


@pytest.mark.parametrize(
    "model", ["sliding", pytest.param("sliding, two context frames", marks=pytest.mark.slow)], indirect=True
)
def test_observing_and_forking_rows_that_are_out_of_step_equals_each_row_alone(model):
    size = (3, model.resolution, model.resolution)
    first, fresh, plan, real = contexts(model, 2), contexts(model, 1), actions(model, 2, 10), torch.rand(2, 10, *size)

    def run(state, rows, times):
        for t in times:
            if t == 1 and len(rows) == 2:
                state.reset([1], fresh)
            branch = state.fork(2, frames=2)
            ahead = [step(branch, plan[rows, t]).codes[:, 1] for _ in range(2)]
            if t in (1, 2, 5, 7, 8):  # so that one row renews from real frames while the other slides
                now = state.observe(real[rows, t], plan[rows, t] if model.action_size else None)
            else:
                now = step(state, plan[rows, t])
            yield torch.stack([*ahead, now.codes[:, 0]], 1)

    both = torch.stack(list(run(model.start(first, temperature=0), [0, 1], range(10))), 1)
    assert torch.equal(both[0], torch.cat(list(run(model.start(first[:1], temperature=0), [0], range(10)))))
    assert torch.equal(both[1, 1:], torch.cat(list(run(model.start(fresh, temperature=0), [1], range(1, 10)))))


@pytest.mark.parametrize("model", MOSTLY_SLOW, indirect=True)
def test_a_fork_that_goes_further_than_it_said_keeps_the_models_horizon(model):
    context, plan = contexts(model, 1), actions(model, 1, 5)
    fork = model.start(context, temperature=0).fork(1, frames=2)
    assert torch.equal(torch.cat([step(fork, a).codes for a in plan.unbind(1)], 1), codes(model, context, plan))


@pytest.mark.parametrize("model", ["rewards", "sliding"], indirect=True)
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_running_state_can_be_copied_and_pickled(model, clone):
    state, plan = model.start(contexts(model, 1), samples=2), actions(model, 1, 4)
    state.step(plan[:, 0])
    other = clone(clone(state))
    for action in plan[:, 1:].unbind(1):
        assert_close(tuple(other.step(action)), tuple(clone(state.step(action))))


@pytest.mark.parametrize("change", ["data", "fused", "replaced", "one value"])
def test_a_live_state_follows_changed_weights(tiny, change):
    plain = WorldModel(tiny.tokenizer, tiny.dynamics, tiny.metadata, tuned=False)
    context, plan = contexts(tiny, 1), actions(tiny, 1, 2)
    states = [model.start(context) for model in (tiny, plain)]
    for state in states:
        state.step(plan[:, 0])
    weights = [tiny.dynamics.llm.model.layers[0].mlp.up_proj.weight, tiny.tokenizer.cond_decoder.conv_out.weight]
    for weight in weights:
        if change == "data":
            weight.data[1:] *= 0
        elif change == "replaced":
            mlp = tiny.dynamics.llm.model.layers[0].mlp
            mlp.up_proj.weight = torch.nn.Parameter(torch.randn_like(mlp.up_proj.weight))
        elif change == "fused":
            weight.grad = torch.randn_like(weight)
            torch.optim.AdamW([weight], lr=0.5, fused=True).step()
        else:  # only a new start is sure to see this
            weight.data[1, 1] += 50
            states = [model.start(context) for model in (tiny, plain)]
    assert_close(*(tuple(state.step(plan[:, 1])) for state in states), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": None}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"temperature": [1, 2]}, "temperature"),
        ({"top_k": "all"}, "top_k"),
        ({"seed": None}, "seed"),
        ({"context": torch.zeros(1).expand(1 << 20, 1, 3, 64, 64)}, "context has 1,048,576 rows"),
    ],
)
def test_a_bad_start_is_named(tiny, options, message):
    with pytest.raises(InputError, match=message):
        tiny.start(**{"context": contexts(tiny, 1)} | options)


def test_flipped_arrays_a_dtypes_name_and_a_horizon_that_is_not_saved(case_folder):
    folder = case_folder("ivideogpt-tiny-actions")
    model = WorldModel.from_pretrained(folder, horizon=2, dtype="bfloat16")
    assert (model.horizon, model.dtype) == (2, torch.bfloat16)
    clip = contexts(model, 1)
    assert torch.equal(model.tokenize(clip.numpy()[..., ::-1]), model.tokenize(clip.flip(-1)))
    model.save_pretrained("saved")
    assert WorldModel.from_pretrained("saved").horizon == WorldModel.from_pretrained(folder).horizon != 2
