"""The checks of inference: recorded outputs, CUDA graphs, seeds, planning and attention kernels."""

import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch

from gpu_check.scenarios import DECODINGS, compared_with, text_scenario, world_scenario
from gpu_check.setup import graphs_of, random_frames, random_world, write_llama
from nanovwm import TextModel, WorldModel, plan
from nanovwm.models.context import tokenize
from nanovwm.models.vq import without_tf32
from nanovwm.text.network import cross_attend
from recorded import CASES, expected, write_case

TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # of the worst row of the worst pass, relative to its norm


def share_that_differs(got, want):
    return (got.cpu() != want.cpu()).float().mean().item()


@torch.no_grad()
def recorded(target):
    """The original iVideoGPT code's outputs, in float32."""
    torch.backends.cuda.matmul.allow_tf32 = True  # as training leaves it
    names = sorted(case.name for case in CASES.glob("ivideogpt-*")) if target.is_real else ["ivideogpt-tiny-actions"]
    for name in names:
        model = WorldModel.from_pretrained(write_case(name, Path(name)), target.device, dtype="float32")
        want, thinned = expected(name)
        clip = (want["frames"] / 255).to(target.device)
        ids = want["input_ids"].to(target.device)
        C = model.context_frames
        actions = want["actions"][:, C - 1 : -1].to(target.device) if "actions" in want else None

        with without_tf32():
            log_probs = model.dynamics(ids, actions).logits.log_softmax(dim=-1).cpu()
            frames = model.detokenize(ids).cpu()
        scored = want["labels"][0] != -100
        log_probs = log_probs.gather(2, want["input_ids"][:, scored, None])[..., 0]
        logit_error = (log_probs - want["log_probs"][:, scored[1:]]).abs().max().item()
        frame_error = (frames[thinned] - want["reconstruction"].clamp(0, 1)).abs().max().item()

        ours = share_that_differs(model.tokenize(clip), ids)
        with_tf32 = share_that_differs(tokenize(model.tokenizer, clip, exact=False), ids)  # as augmented batches are
        errors = f"log-probabilities within {logit_error:.0e}, frames within {frame_error:.0e}"
        yield f"{name}: {errors}; {ours:.2%} of codes differ, or {with_tf32:.2%} with TF32"
        assert logit_error < 1e-3 and frame_error < 1e-3 and ours < 0.005, f"{name} is out of tolerance"


def graphs(target):
    """Graphs against eager, in every scenario."""
    cases = [(name, dtype) for name in DECODINGS for dtype in TOLERANCES]
    if not target.is_real:
        cases = [("sliding", torch.float32), ("masked", torch.bfloat16)]
    for name, dtype in cases:
        model = random_world(target, dtype, **DECODINGS[name])
        with compared_with(model.dynamics.llm.model) as errors:
            codes = world_scenario(model)
        model.tuned = False
        differing = share_that_differs(codes, world_scenario(model))
        yield f"{name}, {dtype}: {len(errors)} replays within {max(errors):.0e}; {differing:.1%} of codes differ"
        assert max(errors) < TOLERANCES[dtype], "a replay differs from the eager pass"
        assert dtype != torch.float32 or differing < 0.1, "more codes differ than near ties can explain"


def text(target):
    folder = write_llama(Path("llama"))
    for dtype, tolerance in TOLERANCES.items():
        model = TextModel.from_pretrained(folder, target.device, dtype=dtype)
        with compared_with(model._parts.family.model.model) as errors:
            text_scenario(model)
        yield f"{dtype}: {len(errors)} replays within {max(errors):.0e}"
        assert max(errors) < tolerance, "a replay differs from the eager pass"


def fallback(target):
    """A capture that fails must warn, and leave the device fit to run eagerly."""
    model = random_world(target)
    context = random_frames(model, 1)
    actions = torch.zeros(1, 2, model.action_size)

    normalise = torch.nn.RMSNorm.forward

    def wait_for_the_device(module, x):
        x.sum().item()
        return normalise(module, x)

    waits = mock.patch.object(torch.nn.RMSNorm, "forward", wait_for_the_device)
    with waits, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        got = model.rollout(context, actions, decode=False).codes
    assert sum("runs eagerly" in str(warning.message) for warning in caught) == 1, "it should have warned once"
    model.tuned = False
    assert share_that_differs(got, model.rollout(context, actions, decode=False).codes) == 0, "the codes differ"
    torch.rand(1, device=target.device)  # a capture takes over the device's RNG, and must have given it back
    yield "a failed capture warns once, and gives the eager codes"


def seeds(target):
    model = WorldModel.from_pretrained(target.model, target.device)
    context = random_frames(model, 2)
    actions = torch.rand(2, 3, model.action_size)
    first, again, other = (model.rollout(context, actions, samples=3, seed=seed).codes for seed in (0, 0, 1))
    assert share_that_differs(first, again) == 0, "one seed gave two results"
    assert share_that_differs(first, other) > 0, "two seeds gave one result"

    state = model.start(context)
    step = state.step(actions[:, 0])
    copies = [None if value is None else value.clone() for value in step]
    state.step(actions[:, 1])
    for value, kept in zip(step, copies, strict=True):
        assert value is None or torch.equal(value, kept), "a step overwrote the output of the one before"
    yield "a seed repeats, another differs, and earlier outputs are kept"


@contextmanager
def without_waiting(target):
    """Fail if the host waits for the device inside the block."""
    if target.is_real:
        torch.cuda.set_sync_debug_mode("error")
        yield
        torch.cuda.set_sync_debug_mode("default")
        return
    from pretend_gpu import waits

    waits.clear()
    yield
    assert not waits, f"the host waited at {dict(waits)}"


@torch.no_grad()
def planning(target):
    model = WorldModel.from_pretrained(target.model, target.device)
    context = random_frames(model, 1)
    state = model.start(context)
    steps, plans, frames = (30, 64, 5) if target.is_real else (12, 3, 1)
    captures = []
    memory = []
    for _ in range(steps):
        actions = plan(state, goal=context[:, 0], frames=frames, plans=plans, rounds=1)
        state.step(actions[:, 0], decode=False)
        captures.append(graphs_of(model).captures)
        memory.append(torch.cuda.memory_allocated() if target.is_real else 0)
    third = steps // 3
    yield f"{captures[-1]} captures in {steps} steps, the last in step {captures.index(captures[-1]) + 1}"
    assert captures[-1] == captures[-third - 1], "it is still capturing"
    assert max(memory[-third:]) <= 1.01 * max(memory[:-third]), "memory is still growing"

    for name in ("autoregressive", "masked"):
        model = random_world(target, reward=True, **DECODINGS[name])
        _, sampler = model.networks(thorough=True)
        codes, _ = sampler.layout.split(model.tokenize(context))
        action = torch.zeros(5, model.dynamics.action_size, device=target.device)
        uniform = torch.rand(sampler.draws_a_frame, 5).to(target.device)
        past = sampler.start(codes, 5, 1)
        sampler.next_frame(past, action, uniform, 1.0, 10)  # a capture does wait
        past = sampler.start(codes, 5, 1)
        with without_waiting(target):
            sampler.next_frame(past, action, uniform, 1.0, 10)
    yield "decoding a frame never waits for the device"


def attention(target):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for name in ("autoregressive", "masked"):
            model = random_world(target, torch.bfloat16, **DECODINGS[name])
            model.tuned = False  # a graph replays the same kernels, but hides their operators
            model.rollout(random_frames(model, 2), torch.zeros(2, 1, model.action_size), decode=False)
    kernels = {event.name for event in profile.events() if event.name.startswith("aten::_scaled_dot_product")}
    yield f"decoding uses {', '.join(sorted(kernels))}"
    assert kernels and not any("cudnn" in name for name in kernels), "decoding must not use cuDNN's attention"

    # cuDNN's gradient is NaN given a mask, a length of 64 mod 128, and a row of scores that are all very low.
    shape = (2, 192, 4, 64)
    q = torch.full(shape, -15.0)  # so that q·k / 8 is near -120
    k = 1 + torch.randn(shape) / 100
    inputs = [x.to(target.device, torch.bfloat16).requires_grad_() for x in (q, k, torch.randn(shape))]
    visible = torch.ones(2, 192, 192, dtype=torch.bool).tril().to(target.device)
    cross_attend(*inputs, visible).sum().backward()
    assert all(x.grad.isfinite().all() for x in inputs), "masked attention has gradients that are not finite"
    yield "masked attention at length 192, with scores near -120, has finite gradients"
