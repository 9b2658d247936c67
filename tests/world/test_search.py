"""CEM, MPPI and their noise, on scores whose best plan is known."""

import numpy as np
import pytest
import scipy.signal
import torch

from nanovwm import WorldModel, plan
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.messages import InputError
from nanovwm.models.windows import Window
from nanovwm.world.control.search import Search, best_plan, elite_weights, gaussian_noise, gumbel_noise, softmax_weights


def rngs(count=1):
    return [np.random.default_rng(seed) for seed in range(count)]


@pytest.mark.parametrize("beta", [0, 1, 2.5])
def test_coloured_noise_has_its_power_law_along_real_time(beta):
    noise = gaussian_noise(rngs(), (1000, 8, 8), 4, beta).view(1000, 32, 2).numpy()
    frequencies, power = scipy.signal.periodogram(noise, axis=1)
    slope, _ = np.polyfit(np.log(frequencies[1:-1]), np.log(power.mean(axis=(0, 2))[1:-1]), 1)
    assert slope == pytest.approx(-beta, abs=0.05)
    assert noise.std() == pytest.approx(1, abs=0.03)


def test_default_noise_holds_an_action_through_a_step_and_half_of_it_through_every_fourth_plan():
    noise = gaussian_noise(rngs(), (16_000, 2, 6), 3, None).view(4000, 4, 12)
    for plans, shared in zip(noise.unbind(dim=1), [0, 0, 0, 0.5], strict=True):
        in_time = np.kron([[1, shared], [shared, 1]], np.ones((3, 3)))
        np.testing.assert_allclose(plans.T.cov(), np.kron(in_time, np.eye(2)), atol=0.07)


@pytest.mark.parametrize("beta", [None, 3])
def test_discrete_plans_follow_their_probabilities_and_often_hold_an_action(beta):
    probs = torch.tensor([0.1, 0.2, 0.3, 0.4])
    actions = (probs.log() + gumbel_noise(rngs(), (2000, 4, 5, 4), 5, beta)).argmax(dim=-1)
    np.testing.assert_allclose(actions.flatten().bincount() / actions.numel(), probs, atol=0.02)
    assert (actions == actions[..., :1]).all(dim=-1).float().mean() > 0.3  # independent actions: 0.013


def test_weights_ignore_the_units_of_scores_and_survive_ties_and_failures():
    scores = torch.randn(3, 20, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(softmax_weights(scores, 4), softmax_weights(1e4 * scores - 50, 4))
    lost = -torch.inf
    odd = torch.tensor([[1, 1, 1, 0], [2, lost, lost, 1], [lost] * 4])
    expected = torch.tensor([[1 / 3, 1 / 3, 1 / 3, 0], [0.5, 0, 0, 0.5], [0.25] * 4])
    torch.testing.assert_close(softmax_weights(odd, 3), expected)
    assert elite_weights(odd, 2).tolist() == [[0.5, 0.5, 0, 0], [0.5, 0, 0, 0.5], [0.5, 0.5, 0, 0]]


@pytest.mark.parametrize("method", ["cem", "mppi"])
@pytest.mark.parametrize("beta", [None, 1])
@pytest.mark.parametrize("choices", [0, 4])
def test_a_search_finds_the_best_plan_within_its_bounds(method, beta, choices):
    wanted = torch.tensor([[2.0, 2.0], [0.0, 0.0], [3.0, 3.0]])
    bounds = (torch.ones(2), torch.full((2,), 3.0))

    def score(actions):
        return -(actions - wanted).square().sum(dim=(2, 3))

    first_guess = torch.ones(2, 1, 3, 2)
    best, scores = best_plan(score, Search(3, 64, 8, 8, method, beta), bounds, choices, 2, rngs(2), first_guess)
    np.testing.assert_allclose(best, wanted.clamp(min=1).expand(2, 3, 2), atol=0.15)
    torch.testing.assert_close(scores, score(best[:, None])[:, 0])


def test_plan_takes_a_method_and_renews_its_context_once_for_all_rounds(monkeypatch):
    model = WorldModel.from_pretrained(DEMO_MODEL)
    state = model.start(torch.rand(1, 1, 3, 32, 32), temperature=0)
    for _ in range(model.horizon):
        state.observe(torch.rand(1, 3, 32, 32), torch.zeros(1, 2))
    renewals = []
    renewed = Window.renewed
    monkeypatch.setattr(Window, "renewed", lambda *arguments: renewals.append(1) or renewed(*arguments))
    options = {"frames": 1, "plans": 32, "decode": False, "method": "mppi", "beta": 2}
    assert plan(state, lambda _, tried: tried.sum((2, 3)), **options).min() > 0.8
    assert len(renewals) == 1
    for bad in ({"method": "icem"}, {"beta": -1}, {"beta": 1000}):
        with pytest.raises(InputError, match=r"method must|beta must"):
            plan(state, **bad)
