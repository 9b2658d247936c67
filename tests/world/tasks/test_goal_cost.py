"""The learned goal cost: what it learns, how it is saved, and how plans use it."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

from nanovwm import WorldModel, plan
from nanovwm.cli.flags import DEMO_MODEL
from nanovwm.data.episodes import Episode
from nanovwm.models.goal_cost import GoalCost, GoalCostConfig
from nanovwm.world.data.clips import Clips
from nanovwm.world.data.sources import in_memory
from nanovwm.world.tasks.goal import goal_losses


def test_random_walks_teach_it_the_shortest_way_round_a_wall():
    """A corridor in the shape of a U, whose ends are side by side. A frame's two codes are its column and its row."""
    corridor = torch.tensor([(0, row) for row in range(5)] + [(1, 4)] + [(2, row) for row in range(4, -1, -1)])
    torch.manual_seed(0)
    cost = GoalCost(GoalCostConfig(frame_tokens=2, codebook_size=5, code_size=1, hidden_size=32, output_size=4))
    cost.codebook.weight.copy_(torch.linspace(-1.5, 1.5, 5)[:, None])
    optimizer = torch.optim.Adam(cost.mlp.parameters(), 2e-2)
    for _ in range(300):
        walks = (torch.randint(11, (16, 2, 1)) + torch.randint(-1, 2, (16, 2, 4)).cumsum(dim=2)).clamp(0, 10)
        places = torch.stack([walks[:, 0, :-1], walks[:, 0, 1:], walks[:, 1, 1:]], dim=1)
        optimizer.zero_grad()
        goal_losses(cost(corridor[places]), offsets=torch.ones(16), constraint=30)["loss"].backward()
        optimizer.step()

    steps = cost.steps_between(corridor[:, None], corridor).detach()
    true_steps = (torch.arange(11)[:, None] - torch.arange(11)).abs()
    assert stats.spearmanr(steps.ravel(), true_steps.ravel()).statistic > 0.95
    assert steps[0, 10] == pytest.approx(10, abs=2.5)  # though they are 2 apart as the crow flies


@pytest.fixture
def model():
    model = WorldModel.from_pretrained(DEMO_MODEL)
    layout = model.dynamics.layout
    torch.manual_seed(0)
    model.goal_cost = GoalCost(GoalCostConfig(layout.frame_tokens, layout.dynamics_codes, 4, 8, 4))
    return model


def test_a_plan_to_a_goal_is_ranked_by_it_and_decodes_no_pixels(model, monkeypatch):
    context, goal = torch.rand(2, 1, 3, 32, 32), torch.rand(2, 3, 32, 32)
    state = model.start(context, temperature=0)
    _, goal_codes = model.dynamics.layout.split(model.tokenize(torch.cat([context, goal[:, None]], dim=1)))
    assert state.encode(goal).equal(goal_codes)

    def by_hand(rollout, _):
        return -(model.goal_cost(rollout.codes) - model.goal_cost(goal_codes)[:, None]).norm(dim=-1).sum(dim=-1)

    search = {"frames": 2, "plans": 4, "rounds": 1}
    monkeypatch.delattr("nanovwm.models.context.decode_future")
    assert plan(state, goal=goal, **search).equal(plan(state, by_hand, decode=False, **search))


def test_it_is_saved_with_its_model_and_never_outlives_it(model):
    model.save_pretrained("model")
    torch.testing.assert_close(WorldModel.from_pretrained("model").goal_cost.state_dict(), model.goal_cost.state_dict())

    config = Path("model/goal_cost/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"codebook_size": 7}))
    with pytest.raises(ValueError, match="goal_cost was trained on another tokenizer's codes"):
        WorldModel.from_pretrained("model")

    model.goal_cost = None
    model.save_pretrained("model")
    assert WorldModel.from_pretrained("model").goal_cost is None


@pytest.mark.parametrize("every", [1, 3, 7])
def test_clips_start_at_every_multiple_that_leaves_room(every):
    lengths = [3, 5, 11, 12, 20]
    sources = [in_memory(str(n), Episode(np.zeros((n, 2, 2, 3), np.uint8), None, None)) for n in lengths]
    clips = Clips(sources, frames=3, stride=2, start_every=every)
    found = [(source.length, start) for source, start in clips.locate(range(len(clips)))]
    assert found == [(n, start) for n in lengths for start in range(0, n - 4, every)]
