"""Keypoints: their codes, the pixels that they cover, and that their losses find an object's pose."""

import math

import pytest
import torch

from nanovwm.models.keypoints import (
    POSITIONS,
    Keypoints,
    centres,
    foreground_pixels,
    nearness,
    opacity_of,
    rarity,
    specks,
    turned,
)
from nanovwm.training.config import TrainConfig
from nanovwm.training.optim import make_optimizers

RED, BLUE = torch.tensor([0.9, 0.1, 0.1]), torch.tensor([0.1, 0.2, 0.9])


def scene(corner, angle, dot, size=(32, 32), letter="L"):
    """Frames [..., 1 view, 3, h, w] of a red L or T with its `corner` and `angle`, and a blue `dot`, on black."""
    places = centres(*size, "cpu")
    x, y = turned(places - corner[..., None, :], torch.stack([angle.cos(), -angle.sin()], -1)[..., None, :]).unbind(-1)

    def bar(along, across, length):
        return (16 * torch.minimum(0.07 - across.abs(), torch.minimum(along + 0.07, length - along)) + 0.5).clamp(0, 1)

    shape = torch.maximum(bar(x, y, 0.45), bar(y, x, 0.25) if letter == "L" else bar(y + 0.2, x, 0.4))
    spot = (16 * (0.09 - (places - dot[..., None, :]).norm(dim=-1)) + 0.5).clamp(0, 1)
    frames = (shape * (1 - spot))[..., None, :] * RED[:, None] + spot[..., None, :] * BLUE[:, None]
    return frames.unflatten(-1, size)[..., None, :, :, :]


def test_a_point_comes_back_from_its_code_to_within_half_a_position():
    finder = Keypoints(5, 2, (8, 8), 4, [4])
    points = torch.rand(100, 2, 5, 2) * 2 - 1
    assert (finder.points(finder.codes(points)) - points).abs().max() <= 1.001 / (POSITIONS - 1)
    codes = torch.randint(POSITIONS**2, (100, 10))
    assert torch.equal(finder.codes(finder.points(codes)), codes)
    assert finder.codes(torch.tensor([[[-5.0, -5.0]], [[5.0, 5.0]]])).tolist() == [0, POSITIONS**2 - 1]


def test_pixels_are_sampled_by_area_whatever_their_contrast_and_noise_is_left_out():
    foreground = 0.004 * torch.randn(50, 3, 16, 16)
    foreground[..., :2, :] += 1.0
    foreground[..., 8:12, :] -= 0.6
    rows = foreground_pixels(opacity_of(foreground), torch.rand(50)) // 16
    assert (rows < 2).float().mean() == pytest.approx(1 / 3, abs=0.02)
    assert ((rows >= 8) & (rows < 12)).float().mean() == pytest.approx(2 / 3, abs=0.02)


def test_a_small_object_weighs_as_much_as_a_large_one():
    places = torch.tensor([[-0.5, 0.0]] * 90 + [[0.5, 0.0]] * 6)
    colours = torch.stack([RED] * 94 + [BLUE] * 2)
    weights = rarity(places, colours).split([90, 4, 2])
    assert [part.sum().item() for part in weights] == pytest.approx([1 / 3] * 3, abs=0.01)


def ball_and_bat(corners):
    """Frames [n, 1, 3, 16, 24] of a red bat and a blue ball of 1 px, whose `corners` are in quarters of a pixel."""
    background = torch.linspace(0.3, 0.6, 96).expand(1, 3, 64, 96)
    fine = background.repeat(len(corners), 1, 1, 1)
    fine[..., 20:44, 42:50] = RED[:, None, None]
    for frame, (x, y) in zip(fine, corners.tolist(), strict=True):
        frame[:, y : y + 4, x : x + 4] = BLUE[:, None, None]
    return torch.nn.functional.avg_pool2d(fine, 4)[:, None], torch.nn.functional.avg_pool2d(background, 4)


def test_a_speck_is_placed_to_a_fraction_of_a_pixel_even_beside_a_larger_object():
    corners = torch.cartesian_prod(torch.arange(25, 38), torch.arange(15, 30))
    frames, background = ball_and_bat(corners)
    colours = torch.stack([BLUE, RED, torch.tensor([0.0, 1.0, 0.0])])[None]
    middles, is_speck = specks(frames - background, colours, background)
    assert (is_speck[:, 0, :, 0] == torch.tensor([True, False, False])).all()
    errors = (12 * middles[:, 0, 0] + torch.tensor([12, 8]) - (corners + 2) / 4).norm(dim=-1)  # in pixels
    assert errors.median() < 0.1 and errors.max() < 0.3


@pytest.mark.parametrize("frames_with_ball", [2, 8])
def test_a_point_follows_a_speck_only_if_most_frames_have_one(frames_with_ball):
    frames, background = ball_and_bat(torch.tensor([[8, 8]] * frames_with_ball + [[99, 99]] * (10 - frames_with_ball)))
    finder = Keypoints(1, 1, (4, 6), 4, [4])
    finder.colours.data = BLUE.clone()
    optimizer = torch.optim.SGD([finder.speck_rates], lr=50)
    finder.loss(finder(frames, background)[:, None], frames[:, None], background, torch.rand(10, 1, 1, 4)).backward()
    optimizer.step()
    assert finder.speck_rates.item() == pytest.approx(frames_with_ball / 10)

    expected = finder.find(frames - background)
    if frames_with_ball == 8:
        expected[:8] = torch.tensor([2.5 - 12, 2.5 - 8]) / 12
    torch.testing.assert_close(finder(frames, background), expected)


def test_dots_and_nearness_are_at_their_points_pixels():
    finder = Keypoints(1, 2, (4, 8), 4, [4])
    finder.dot_gains.data = torch.tensor([1.0, 0, 0, 0, 0, 1])
    points = (torch.tensor([[[[3, 12]], [[30, 1]]]]) + 0.5 - torch.tensor([16, 8])) / 16  # in two views of 16×32
    assert (finder.sharpen(torch.ones(1, 3, 32, 32), points)[0] > 10).nonzero().tolist() == [
        [0, 12, 3],
        [2, 16 + 1, 30],
    ]
    assert not finder.sharpen(torch.zeros(1, 3, 32, 32), points).any()
    assert (nearness(points, 16, 32)[0] > 0.9).nonzero().tolist() == [[12, 3], [16 + 1, 30]]


@pytest.mark.parametrize("size", [(32, 32), (24, 40)])
def test_only_points_that_turn_with_the_picture_are_equivariant(size):
    class Centroids(Keypoints):
        """Its two points are the middles of the red and of the blue, plus an `offset` that doesn't turn."""

        offset = 0.0

        def find(self, foreground):
            mass = (foreground[:, :, [0, 2]] - foreground[:, :, [2, 0]]).clamp(min=0).flatten(-2)
            return (mass / mass.sum(dim=-1, keepdim=True)) @ centres(*size, "cpu") + self.offset

    finder = Centroids(2, 1, (8, 8), 4, [4])
    frames = scene(0.02 * torch.randn(20, 1, 2), torch.rand(20, 1), torch.full((20, 1, 2), -0.12), size)

    def error():
        points = finder.find(frames[:, 0])[:, None]
        return (
            finder._equivariance(
                points, frames, 0 * frames[0, 0], opacity_of(frames), points.mean(dim=-2), torch.rand(20, 1, 1, 3)
            )
            .mean()
            .sqrt()
        )

    assert error() < 0.015
    finder.offset = 0.1
    assert error() > 0.1


def test_an_empty_or_single_frame_has_a_finite_loss_and_gradient():
    finder = Keypoints(3, 2, (4, 6), 4, [8])
    for count in (1, 2):
        frames = torch.zeros(2, count, 2, 3, 16, 24)
        points = finder(frames.flatten(0, 1), frames[0, 0]).unflatten(0, (2, count))
        loss = finder.loss(points, frames, frames[0, 0], torch.rand(2, count, 2, 4))
        gradients = torch.autograd.grad(loss, [finder.colours, finder.votes.weight])
        assert loss.isfinite() and all(gradient.isfinite().all() for gradient in gradients)


def test_a_view_has_its_own_points_and_is_painted_in_its_own_rows():
    finder = Keypoints(1, 2, (8, 8), 4, [4])
    frames = torch.rand(1, 3, 64, 32)
    changed = frames.clone()
    changed[..., 32:, :] = 0
    first, second = finder.find(finder.by_view(frames)), finder.find(finder.by_view(changed))
    assert torch.equal(first[:, 0], second[:, 0]) and not torch.equal(first[:, 1], second[:, 1])

    points = torch.tensor([[[[-0.625, 0.375]], [[0.875, -0.875]]]])  # the middles of the cells (5, 1) and (0, 7)
    with torch.no_grad():
        finder.brushes[0].bias.zero_()
        finder.brushes[0].weight.copy_(torch.tensor([1.0, 0, 0]).view(1, 3, 1, 1))
    brightest = finder.paint(points, 0)[0, 0].flatten().topk(2).indices.sort().values
    assert brightest.tolist() == [5 * 8 + 1, 8 * 8 + 7]


@pytest.mark.slow
@pytest.mark.parametrize("letter", "TL")
def test_the_losses_alone_teach_it_the_pose_of_an_object_that_turns(letter):
    finder = Keypoints(8, 1, (8, 8), 4, [4]).to(memory_format=torch.channels_last)
    optimizers = make_optimizers(finder, TrainConfig(optimizer="muon", betas=(0.9, 0.95)))

    def poses(count):  # of two frames each, between which only the dot moves
        corner, angle = torch.rand(count, 1, 2) - 0.5, 2 * math.pi * torch.rand(count, 1)
        return corner.expand(-1, 2, -1), angle.expand(-1, 2), 1.6 * torch.rand(count, 2, 2) - 0.8

    for step in range(1500):  # the steps and the rates of the recipe `world`
        frames = scene(*poses(16), letter=letter)
        points = finder(frames.flatten(0, 1), 0 * frames[0, 0]).unflatten(0, (16, 2))
        finder.loss(points, frames, 0 * frames[0, 0], torch.rand(16, 2, 1, 4)).backward()
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = 1e-2 * min((step + 1) / 30, 1, (1500 - step) / 900)
            optimizer.step()
            optimizer.zero_grad()

    corner, angle, dot = (part[:, 0] for part in poses(1000))
    found = finder(scene(corner, angle, dot, letter=letter), 0 * frames[0, 0]).detach().flatten(1)
    inputs = torch.cat([found, torch.ones(1000, 1)], dim=1)
    truth = torch.cat([corner, dot, 0.3 * angle.cos()[:, None], 0.3 * angle.sin()[:, None]], dim=1)
    errors = inputs @ torch.linalg.lstsq(inputs, truth).solution - truth
    assert (16 * errors.abs().median(dim=0).values < 0.5).all()  # in pixels
