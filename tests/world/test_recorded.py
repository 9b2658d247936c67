"""nanovwm against the original iVideoGPT code's recorded outputs."""

import pytest
import torch

from nanovwm import WorldModel
from recorded import CASES, expected

NAMES = sorted(case.name for case in CASES.glob("ivideogpt-*"))


def close(got, want):
    torch.testing.assert_close(got, want, atol=2e-4, rtol=0, check_dtype=False)


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=[] if "tiny" in name else [pytest.mark.slow]) for name in NAMES]
)
def case(request, case_folder):
    model, (want, thinned) = WorldModel.from_pretrained(case_folder(request.param)), expected(request.param)
    actions = want["actions"][:, model.context_frames - 1 : -1] if "actions" in want else None
    return model, want, thinned, actions


def test_tokens_and_reconstruction(case):
    model, want, thinned, _ = case
    assert torch.equal(model.tokenize(want["frames"] / 255), want["input_ids"])
    close(model.detokenize(want["input_ids"])[thinned], want["reconstruction"].clamp(0, 1))


@torch.no_grad()
def test_the_tokenizers_training_pass(case):
    model, want, thinned, _ = case
    close(model.tokenizer(want["frames"] / 255).frames[thinned], want["reconstruction"])


@torch.no_grad()
def test_log_probabilities_and_losses(case):
    model, want, _, actions = case
    ids, scored = want["input_ids"], want["labels"][0] != -100
    out = model.dynamics(ids, actions)
    close(out.logits.log_softmax(-1).gather(2, ids[:, scored, None])[..., 0], want["log_probs"][:, scored[1:]])
    context = model.dynamics.llm(ids[:, : model.dynamics.layout.length(0)]).log_softmax(-1)
    close(context.gather(2, ids[:, 1 : context.shape[1] + 1, None])[..., 0], want["log_probs"][:, : context.shape[1]])

    losses = model.dynamics.losses(out, ids, actions, torch.ones(len(ids), want["greedy_codes"].shape[1]))
    for name in want.keys() & {"token_loss", "action_recon_loss"}:
        close(losses[name], want[name].squeeze())
    if "rewards" in want:
        close(out.rewards, want["rewards"])
        close(losses["reward_loss"], (want["rewards"] - 1).square().mean())


@pytest.mark.parametrize(("tuned", "samples"), [(True, 2), (False, 1)])
def test_greedy_rollout(case, tuned, samples):
    model, want, thinned, actions = case
    model = WorldModel(model.tokenizer, model.dynamics, model.metadata, tuned=tuned)
    context, frames = want["frames"][:, : model.context_frames] / 255, want["greedy_codes"].shape[1]
    out = model.rollout(context, actions, frames=frames, samples=samples, temperature=0)
    assert torch.equal(out.codes[:, -1], want["greedy_codes"])
    close(out.frames[:, -1][thinned], want["greedy_frames"])
    if "greedy_rewards" in want:
        close(out.rewards[:, -1], want["greedy_rewards"])
    else:
        assert out.rewards is None
