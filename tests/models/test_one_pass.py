"""One-pass prediction: its digits, its distribution, and that sampling runs the model that was trained."""

import itertools
from dataclasses import replace

import pytest
import torch
from scipy import stats

from nanovwm.models.compressive_vq import CompressiveVQ, CompressiveVQConfig
from nanovwm.models.dynamics import TokenLayout
from nanovwm.models.keypoints import POSITIONS, codes_of, points_of
from nanovwm.models.llama import LlamaConfig
from nanovwm.models.one_pass import Digits, FrameDistribution, OnePassDynamics, OnePassSampler, touches
from nanovwm.models.simulator import Simulator
from nanovwm.models.spaces import Metadata
from nanovwm.models.vq import FiniteScalarQuantizer

LAYOUT = TokenLayout(15, 15, context_frames=1, context_tokens=2, frame_tokens=3, fsq_levels=(5, 3), keypoints=1)
DIGITS = Digits(LAYOUT, torch.device("cpu"))


def dynamics(layout=LAYOUT, width=32, **options):
    model = OnePassDynamics(LlamaConfig(layout.vocab_size, width, 2 * width, 2, 2), layout, **options)
    if model.action_linear:
        torch.nn.init.normal_(model.action_linear.weight)
    return model.eval()


def random_codes(*shape):
    return torch.cat([torch.randint(15, (*shape, 2)), torch.randint(POSITIONS**2, (*shape, 1))], dim=-1)


def test_digits_are_the_codes_vectors_and_pack_to_the_same_codes():
    codes = random_codes(200)
    digits = DIGITS.of(codes)
    vectors = torch.cat([FiniteScalarQuantizer((5, 3)).embedding(codes[:, :2]).flatten(1), points_of(codes[:, 2])], 1)
    torch.testing.assert_close(digits * 2 / (DIGITS.levels - 1) - 1, vectors)
    assert torch.equal(DIGITS.codes(digits), codes)


def test_touches_show_only_the_pairs_that_are_close_and_their_sides_wherever_they_are():
    points = torch.tensor([[100.0, 100.0], [900.0, 500.0], [132.0, 100.0]])
    far, near, also_far = touches(points).view(3, 3)
    assert far.abs().max() < 1e-6 and also_far.abs().max() < 1e-6
    assert near.sign().tolist() == [1, -1, 0] and near[0] > 1
    assert torch.equal(touches(points + 50), touches(points))
    assert touches(torch.zeros(5, 0, 2)).shape == touches(torch.zeros(5, 1, 2)).shape == (5, 0)


def test_points_in_different_cameras_never_touch():
    model = dynamics(replace(LAYOUT, frame_tokens=6, keypoints=4, views=2))
    model.llm.model.embed_tokens = torch.nn.Identity()
    frame = torch.tensor([0, 0, 0, 0, 100, 100, 900, 900, 100, 100, 110, 100.0])
    bumps = model.embed_frames(frame.expand(1, 2, -1))[0, 0, 2 * len(frame) :: 3]
    assert (bumps > 1).tolist() == [False, True]


@pytest.mark.parametrize("seed", range(4))
def test_probabilities_are_scipys_and_samples_follow_them(seed):
    torch.manual_seed(seed)
    levels = torch.tensor([4, 3])
    distribution = FrameDistribution(torch.randn(2), 4 * torch.rand(2, 2) - 0.5, 0.1 + torch.rand(2))
    frames = torch.tensor(list(itertools.product(range(4), range(3)))).float()
    probs = distribution.joint_log_probs(frames, levels).exp().sum(dim=1)

    upper = (frames + 0.5).where(frames < levels - 1, torch.inf)[:, None]
    lower = (frames - 0.5).where(frames > 0, -torch.inf)[:, None]
    logistic = stats.logistic(distribution.means, distribution.scales)
    by_mode = torch.tensor(logistic.cdf(upper) - logistic.cdf(lower)).prod(dim=2).float()
    torch.testing.assert_close(probs, by_mode @ distribution.logits.softmax(0))

    count = 20_000
    many = FrameDistribution(*(part.expand(count, *part.shape) for part in distribution))
    samples = many.sample(torch.rand(count, 3), 1.0, levels).long()
    torch.testing.assert_close(
        (3 * samples[:, 0] + samples[:, 1]).bincount(minlength=12) / count, probs, atol=0.012, rtol=0
    )


@torch.no_grad()
def test_greedy_steps_and_their_heads_are_the_training_passs_through_a_fork():
    model = dynamics(action_size=2, reward=True, termination=True, modes=3)
    sampler = OnePassSampler(model)
    context, given, actions = torch.randint(15, (2, 1, 2)), random_codes(2, 2), torch.randn(4, 6, 2)
    actions[1::2, :2] = actions[::2, :2]
    past = sampler.fork(sampler.read_frames(sampler.start(context, 1, 2), actions[::2, :2], given), 2, 6)
    frames, rewards = [], []
    for action in actions[:, 2:].unbind(dim=1):
        codes, reward, past = sampler.next_frame(past, action, torch.rand(sampler.noise_size, 4), 0.0, None)
        frames.append(codes)
        rewards.append(reward)

    future = torch.cat([given.repeat_interleave(2, dim=0), torch.stack(frames, dim=1)], dim=1)
    out = model(LAYOUT.join(context.repeat_interleave(2, dim=0), future), actions)
    likeliest = out.logits.means.take_along_dim(out.logits.logits.argmax(dim=2)[..., None, None], dim=2)[:, 2:, 0]
    assert (likeliest.clamp(min=0).minimum(DIGITS.levels - 1) - DIGITS.of(future[:, 2:])).abs().max() <= 0.501
    torch.testing.assert_close(torch.stack(rewards, dim=1), out.rewards[:, 2:], atol=1e-4, rtol=1e-4)


def test_a_frame_is_predicted_without_seeing_it_or_any_later_one():
    model = dynamics(action_size=1)
    context, future, actions = torch.randint(15, (1, 1, 2)), random_codes(1, 5), torch.randn(1, 5, 1)
    other = torch.cat([future[:, :3], random_codes(1, 2)], dim=1)
    first, second = (model(LAYOUT.join(context, codes), actions).logits.means for codes in (future, other))
    assert torch.equal(first[:, :4], second[:, :4]) and not torch.equal(first[:, 4], second[:, 4])


def test_in_a_random_world_samples_differ_and_each_is_a_possible_frame():
    """A point jumps along one of the two diagonals, and the reward says which. A blend would move x without y."""
    model = dynamics(reward=True, modes=4).train()
    optimizer = torch.optim.Adam(model.parameters(), 4e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 400)
    context = torch.zeros(64, 1, 2, dtype=torch.long)

    def codes_at(places):
        return DIGITS.codes(torch.cat([torch.zeros(*places.shape, 4), places[..., None].expand(-1, -1, 2)], dim=-1))

    for _ in range(400):
        jumps = torch.randint(2, (64, 3)) * 2.0 - 1
        ids = LAYOUT.join(context, codes_at(torch.randint(400, 600, (64, 1)) + 80 * jumps.cumsum(dim=1)))
        jumps[:, 0] = torch.nan
        losses = model.losses(model(ids), ids, rewards=jumps, given_frames=1)
        optimizer.zero_grad()
        (losses["token_loss"] + 10 * losses["digit_loss"] + losses["reward_loss"]).backward()
        optimizer.step()
        schedule.step()

    with torch.no_grad():
        sampler = OnePassSampler(model.eval())
        past = sampler.read_frames(sampler.start(context[:1], 1, 1), None, codes_at(torch.tensor([[500.0]])))
        codes, rewards, _ = sampler.next_frame(sampler.fork(past, 400, 2), None, torch.rand(7, 400), 1.0, None)
    moves = DIGITS.of(codes)[:, 4:] - 500
    went_up = (moves - 80).abs().amax(dim=1) < 15
    went_down = (moves + 80).abs().amax(dim=1) < 15
    assert (went_up | went_down).float().mean() > 0.97 and 0.35 < went_up.float().mean() < 0.65
    assert rewards[went_up].min() > 0.5 and rewards[went_down].max() < -0.5


def test_a_rollout_puts_an_object_back_into_shape_and_leaves_it_where_it_is():
    """Three points on a still rod. To copy them is never wrong, so only the penalty on noise can teach this."""
    layout = replace(LAYOUT, frame_tokens=5, keypoints=3)
    model = dynamics(layout, width=8).requires_grad_(False)
    for parameter in model.llm.lm_head.parameters():
        parameter.zero_()
    optimizer = torch.optim.SGD(model.straighten.requires_grad_().parameters(), 1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.985)

    def clips_of(points):
        codes = torch.nn.functional.pad(codes_of(points), (2, 0))[:, None].expand(-1, 2, -1)
        return layout.join(torch.zeros(len(points), 1, 2, dtype=torch.long), codes)

    for _ in range(500):
        middle, direction = torch.rand(2, 32, 1, 2) - 0.5
        ids = clips_of(middle + torch.tensor([[-0.3], [0], [0.3]]) * direction)
        optimizer.zero_grad()
        model.losses(model(ids), ids, given_frames=1)["digit_loss"].backward()
        optimizer.step()
        schedule.step()

    points = torch.tensor([[[0.1, 0], [0.25, 0.09], [0.4, 0]]])
    for _ in range(30):
        points = points_of(model.digits.codes(model(clips_of(points)).logits.means[:, 1, 0].round())[:, 2:])
    torch.testing.assert_close(points[0], torch.tensor([[0.1, 0.03], [0.25, 0.03], [0.4, 0.03]]), atol=0.02, rtol=0)


@pytest.fixture
def simulator():
    sizes = {"block_out_channels": (8, 8), "layers_per_block": 1, "latent_channels": 4, "norm_num_groups": 4}
    sizes |= {"resolution": 16, "stem_stride": 4, "patch_size": 1, "fsq_levels": (5, 3), "subtract_background": True}
    tokenizer = CompressiveVQ(CompressiveVQConfig(**sizes, keypoints=2)).eval()
    model = dynamics(TokenLayout.of(tokenizer.config), action_size=2, reward=True, modes=2)
    return Simulator(tokenizer, model, Metadata(horizon=8, overlap=3, decoding="one_pass"))


def test_log_prob_is_the_training_loss(simulator):
    frames, actions = torch.rand(2, 6, 3, 16, 16), torch.randn(2, 5, 2)
    state = simulator.start(frames[:, :1])
    codes = torch.cat([state.encode(frame) for frame in frames.unbind(dim=1)], dim=1)
    ids = simulator.dynamics.layout.join(state.window.context.codes, codes)
    out = simulator.dynamics(ids, torch.nn.functional.pad(actions, (0, 0, 1, 0)))
    loss = simulator.dynamics.losses(out, ids, given_frames=1)["token_loss"]
    torch.testing.assert_close(-simulator.log_prob(frames, actions).mean() / codes.shape[2], loss.detach())


def test_a_reset_row_starts_afresh_while_the_other_slides_on(simulator):
    frames, actions = torch.rand(3, 1, 3, 16, 16), torch.randn(30, 2, 2)
    state = simulator.start(frames[:2], temperature=0)
    steps = []
    for t, action in enumerate(actions):
        if t == 5:
            state.reset([1], frames[2:])
        steps.append(state.step(action, decode=False).rewards[:, 0])
    rewards = torch.stack(steps, dim=1)
    for row, context, first in ((0, frames[:1], 0), (1, frames[2:], 5)):
        alone = simulator.rollout(context, actions[None, first:, row], temperature=0, decode=False).rewards[0, 0]
        torch.testing.assert_close(rewards[row, first:], alone, atol=0.02, rtol=0)


@pytest.mark.parametrize("observed", range(3, 16))
def test_a_plan_always_sees_the_last_three_real_frames(simulator, observed):
    frames, actions = torch.rand(2, observed + 1, 3, 16, 16), torch.randn(2, observed + 1, 2)
    state = simulator.start(frames[:, :1], temperature=0)
    for t in range(observed):
        state.observe(frames[:, t + 1], actions[:, t])
    ready = state.with_room(5)
    assert (ready.window.ages >= 2).all()
    if ready.window is not state.window:  # it has begun a new window, from those frames alone
        fresh = simulator.start(frames[:, -3:], temperature=0, past_actions=actions[:, -3:-1])
        ours, expected = (own.step(actions[:, -1]) for own in (ready.fork(1, 5), fresh))
        torch.testing.assert_close(ours.hidden, expected.hidden, atol=0.02, rtol=0)
