"""Keypoints: a few codes of each frame that say where things are, and that move smoothly as the things do.

A grid's codes jump about when an object slides or turns, so a transformer can't learn from them what a touch does. From
the places of a few points on each object, it can. These are learned from frames alone, by three losses:

- Coverage. Each pixel that differs from the background should be near a keypoint of its colour, as in k-means.
  Objects count about alike whatever their size, or a ball of two pixels would not be worth a keypoint.
- Equivariance (Thewlis et al., 2017). If the picture is turned and shifted, each keypoint must move with it. So a point
  keeps to one part of an object, where coverage alone would let the points trade places as the object turns.
- Stillness. A point whose pixels are the same in the next frame must stay where it is. Without this, the points on one
  object take their bearings from another.

The network loses a speck, an object of a pixel or two, beside a larger one. So if in most frames all the pixels of a
point's colour make one speck, the point is put at their middle whenever they do.

Coordinates are (x, y) from the middle of a camera's view, in units of half its longer side. A keypoint's code is both,
each rounded to one of POSITIONS values.

Shapes: n frames, or B clips of F consecutive ones; V views (cameras) of h×w pixels, stacked from top to bottom;
K keypoints in each view; P pixels that are sampled from it.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

POSITIONS = 1024  # far finer than pixels, since one action changes a velocity by a fraction of a pixel
WIDTH = 48  # of the finder's feature maps, for each view
GAIN = 4  # brings the foreground to about the size that a new layer expects
SAMPLED_PIXELS = 96  # P
COLOUR = 0.3  # its weight beside place. At 1, points share out the shades of an object's edge, and not its parts
ALIKE = (0.15, 0.3)  # pixels within these distances, of place and of colour, share one weight in the coverage
EQUIVARIANCE = 4.0  # the weight of its squared error, beside coverage's
STILLNESS = 2.5  # at 1, taking bearings from another object often pays. Far higher, the points are slow to spread
NEAR = 0.09  # the reach of `nearness`: 3 of 64 pixels
DOT_GAIN = 10  # the unit of `dot_gains`, so that they are learned in few steps
OFF_COLOUR = 3  # cot 18°: a pixel has a point's colour within that angle of it, as seen from the background's
COLOUR_NOISE = 0.03  # colours that differ by less than this are the same


class Keypoints(nn.Module):
    """Finds `count` points in each of `views`, and paints them onto a decoder's feature maps, of `widths` channels.

    `cells` are one view's rows and columns, of `side` pixels, in the first map. Each later map is twice as fine.
    Each view has its own group of every convolution.
    """

    def __init__(self, count: int, views: int, cells: tuple[int, int], side: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.views = views
        self.cells = cells
        self.stem_stride = math.ceil(side / 2)  # the finder sees every pixel: one can tell an object's two ends apart

        def conv(inputs: int, outputs: int, stride: int = 1, padding: int = 0) -> nn.Conv2d:
            return nn.Conv2d(views * inputs, views * outputs, stride + 2 * padding, stride, padding, groups=views)

        stem = conv(3, 16, self.stem_stride, padding=math.ceil(self.stem_stride / 2))
        self.downsamplers = nn.ModuleList([stem, conv(16, WIDTH, stride=2, padding=1)])
        self.blocks = nn.ModuleList(conv(WIDTH, WIDTH, padding=1) for _ in range(2))
        self.votes = conv(WIDTH, 3 * count)
        self.brushes = nn.Sequential(*(conv(3 * count, width) for width in widths))
        self.colours = nn.Parameter(0.5 + 0.1 * torch.randn(views * count * 3))  # flat, so that it doesn't decay
        self.speck_rates = nn.Parameter(torch.zeros(views * count))  # how often each point's colour makes a speck
        self.dot_gains = nn.Parameter(torch.zeros(views * count * 3))
        for layer in self.downsamplers:
            nn.init.kaiming_normal_(layer.weight)  # type: ignore[arg-type]
            nn.init.zeros_(layer.bias)  # type: ignore[arg-type]

    def by_view(self, frames: Tensor) -> Tensor:
        """Return `frames` [..., 3, V·h, w] as [..., V, 3, h, w]."""
        return frames.unflatten(-2, (self.views, -1)).transpose(-4, -3)

    def forward(self, views: Tensor, background: Tensor) -> Tensor:
        """Return the points [n, V, K, 2] in `views` [n, V, 3, h, w], whose `background` is [V, 3, h, w]."""
        foreground = views - background
        points = self.find(foreground)
        follows_speck = self.speck_rates.view(self.views, -1) > 0.5  # others' colours make a speck only by chance
        for view, point in follows_speck.nonzero().tolist():
            colour = self.colours.view(self.views, -1, 3)[view, point, None]
            middle, is_speck = specks(foreground[:, view], colour, background[view])
            points[:, view, point] = torch.where(is_speck, middle, points[:, view, point, None])[:, 0]
        return points

    def find(self, foreground: Tensor) -> Tensor:
        """Return the network's points [n, V, K, 2] in `foreground` [n, V, 3, h, w], the views less their background."""
        rows, columns = self.cells
        x = GAIN * foreground.flatten(1, 2).contiguous(memory_format=torch.channels_last)
        size = (2 * self.stem_stride * rows, 2 * self.stem_stride * columns)  # the view's own, unless `side` is odd
        x = F.interpolate(x, size, mode="bilinear")
        for layer in self.downsamplers:
            x = F.silu(layer(x))
        for layer in self.blocks:
            x = x + F.silu(layer(x))

        # Each cell votes for a place near it, and a softmax over the cells weighs the votes.
        with torch.autocast(x.device.type, enabled=False):  # half precision can't hold a place
            votes = self.votes(x.float()).flatten(2).unflatten(1, (self.views, -1, 3))  # [n, V, K, 3, cells]
            weights = votes[..., :1, :].softmax(dim=-1)
            places = centres(rows, columns, x.device).T + votes[..., 1:, :] * 2 / max(self.cells)  # [n, V, K, 2, cells]
            return (weights * places).sum(dim=-1)

    def codes(self, points: Tensor) -> Tensor:
        """Return the codes [..., V·K] of `points` [..., V, K, 2]."""
        return codes_of(points).flatten(-2)

    def points(self, codes: Tensor) -> Tensor:
        """The inverse of `codes`."""
        return points_of(codes).unflatten(-2, (self.views, -1))

    def paint(self, points: Tensor, level: int) -> Tensor:
        """Return feature map `level` [n, width, V·rows, columns], with a blob at each of `points` [n, V, K, 2]."""
        rows, columns = (count << level for count in self.cells)
        offsets = (points[..., None] - centres(rows, columns, points.device).T) * max(rows, columns) / 2  # in cells
        blobs = (-offsets.square().sum(dim=3, keepdim=True)).exp()  # [n, V, K, 1, cells]
        maps = torch.cat([blobs, 2 * blobs * offsets], dim=3)  # their slopes say where in a cell the point lies
        painted = self.brushes[level](4 * maps.flatten(1, 3).unflatten(2, (rows, columns)))  # [n, V·width, ...]
        return painted.unflatten(1, (self.views, -1)).transpose(1, 2).flatten(2, 3)

    def sharpen(self, drawn: Tensor, points: Tensor) -> Tensor:
        """Return the foreground `drawn` [n, 3, V·h, w], multiplied by a learned gain in a dot around each of `points`.

        A decoder draws an object of a pixel or two as a faint smear. It is a product, so an absent object stays absent.
        """
        h, w = drawn.shape[2] // self.views, drawn.shape[3]
        down, across = gaussians(points, h, w, radius=2 / max(h, w))  # of one pixel
        dots = torch.einsum("vkc,nvky,nvkx->ncvyx", self.dot_gains.view(self.views, -1, 3), down, across)
        return drawn * (1 + DOT_GAIN * dots.flatten(2, 3))

    def loss(self, points: Tensor, frames: Tensor, background: Tensor, uniform: Tensor) -> Tensor:
        """Return the sum of all the losses, for the `points` [B, F, V, K, 2] of consecutive frames.

        `frames` are [B, F, V, 3, h, w], and `background` [V, 3, h, w]. `uniform` [B, F, V, 4] is random in [0, 1).
        """
        opacity = opacity_of(frames - background)  # [B, F, V, 1, h, w]
        pixels = foreground_pixels(opacity, uniform[..., 0])  # [B, F, V, P] indices
        h, w = frames.shape[-2:]
        places = centres(h, w, frames.device)[pixels]  # [B, F, V, P, 2]
        colours = colours_at(frames, pixels)  # [B, F, V, P, 3]

        # Coverage: the squared distance, in place and colour, to the nearest keypoint. Near ties share a pixel.
        own_colours = self.colours.view(self.views, 1, -1, 3)
        distances = (places[..., None, :] - points[..., None, :, :]).square().sum(dim=-1)  # [B, F, V, P, K]
        distances = distances + COLOUR * (colours[..., None, :] - own_colours).square().sum(dim=-1)
        nearest = distances.detach().amin(dim=-1, keepdim=True).clamp(min=1e-4)  # [B, F, V, P, 1]
        shares = (-10 * distances.detach() / nearest.mean(dim=-2, keepdim=True)).softmax(dim=-1)
        shares = shares * rarity(places, colours)[..., None]
        coverage = (shares * distances).sum(dim=(-2, -1))  # [B, F, V]

        # Equivariance, but not of a point whose object is out of sight, as it has nothing to follow.
        errors = self._equivariance(points, frames, background, opacity, places.mean(dim=-2), uniform[..., 1:])
        presence = (2 * points.shape[-2] * shares.sum(dim=-2)).clamp(max=1)  # [B, F, V, K] 1 from half an even share on
        equivariance = (presence * errors).mean(dim=-1)

        # Stillness: how far each point moves, times the fraction of its pixels that don't change.
        next_colours = colours_at(frames[:, 1:], pixels[:, :-1])
        is_still = (next_colours - colours[:, :-1]).norm(dim=-1, keepdim=True) < COLOUR_NOISE  # [B, F - 1, V, P, 1]
        owners = (-distances.detach() / nearest).softmax(dim=-1)[:, :-1]  # [B, F - 1, V, P, K]
        still_fraction = (owners * is_still).sum(dim=-2) / owners.sum(dim=-2).clamp(min=1e-6)
        moves = still_fraction * points.diff(dim=1).norm(dim=-1)  # [B, F - 1, V, K]
        stillness = moves.sum() / max(moves.numel(), 1)

        # Only `speck_rates` learn from this. Its weight is small, so that it adds little to the gradient's norm.
        _, is_speck = specks(frames[:, 0] - background, self.colours.view(self.views, -1, 3), background)
        rates = 0.01 * (self.speck_rates - is_speck.flatten(1).float()).square().mean()

        return (coverage + EQUIVARIANCE * equivariance + 1e-8).sqrt().mean() + STILLNESS * stillness + rates

    def _equivariance(
        self, points: Tensor, frames: Tensor, background: Tensor, opacity: Tensor, middle: Tensor, uniform: Tensor
    ) -> Tensor:
        """Return the squared distance [B, F, V, K] by which each point fails to follow a random turn and shift.

        Points take their bearings from anything that turns with an object. So the foreground is cut out and laid over
        the unturned background, and it turns about its own `middle` [B, F, V, 2], and not about the view's.
        """
        h, w = frames.shape[-2:]
        half_sides = points.new_tensor([w, h]) / max(h, w)
        angle = 2 * math.pi * uniform[..., 0]
        turn = torch.stack([angle.cos(), angle.sin()], dim=-1)[..., None, :]  # [B, F, V, 1, 2]
        new_middle = ((uniform[..., 1:] - 0.5) * half_sides)[..., None, :]
        middle = middle[..., None, :]

        def to_original(places: Tensor) -> Tensor:
            return turned(places - new_middle, turn) + middle

        sources = to_original(centres(h, w, points.device)) / half_sides  # [B, F, V, h·w, 2]
        cutout = torch.cat([opacity, frames - (1 - opacity) * background], dim=-3).flatten(0, 2)
        moved = F.grid_sample(cutout, sources.view(-1, h, w, 2), align_corners=False).unflatten(0, (-1, self.views))
        found = self.find(moved[:, :, 1:] - moved[:, :, :1] * background).view(points.shape)

        expected = turned(points - middle, turn * turn.new_tensor([1, -1])) + new_middle
        is_in_view = (expected.abs() < 0.9 * half_sides).all(dim=-1)  # [B, F, V, K]
        return (to_original(found) - points).square().sum(dim=-1) * is_in_view


@torch.no_grad()
def specks(foreground: Tensor, colours: Tensor, background: Tensor) -> tuple[Tensor, Tensor]:
    """Return the middle [..., K, 2] of the pixels of each of `colours` [..., K, 3], and if it is a speck [..., K, 1].

    `foreground` and `background` are [..., 3, h, w].
    A pixel that an object partly covers lies on the line from the background's colour to the object's.
    """
    h, w = foreground.shape[-2:]
    with torch.autocast(foreground.device.type, enabled=False):
        pixels = foreground.float().flatten(-2)[..., None, :, :].contiguous()  # [..., 1, 3, h·w]
        lines = colours[..., None].float() - background.flatten(-2)[..., None, :, :].contiguous()  # [..., K, 3, h·w]
        along = (pixels * lines).sum(dim=-2) * (lines.square().sum(dim=-2) + 1e-9).rsqrt()  # [..., K, h·w]
        across = (pixels.square().sum(dim=-2) - along.square()).clamp(min=0).sqrt()
        weights = (along - OFF_COLOUR * across - COLOUR_NOISE).relu()

        totals = weights.sum(dim=-1, keepdim=True)  # [..., K, 1]
        places = centres(h, w, foreground.device)
        middles = weights @ places / totals.clamp(min=1e-9)
        variances = (weights @ places.square() / totals.clamp(min=1e-9) - middles.square()).sum(dim=-1, keepdim=True)
        return middles, (totals > COLOUR_NOISE) & (variances < (2 / max(h, w)) ** 2)


def gaussians(points: Tensor, h: int, w: int, radius: float) -> tuple[Tensor, Tensor]:
    """Return the factors [..., h] and [..., w] whose outer product is a bump of `radius` at each of `points`."""
    grid = centres(h, w, points.device).unflatten(0, (h, w))
    down = (points[..., 1:] - grid[:, 0, 1]) / radius
    across = (points[..., :1] - grid[0, :, 0]) / radius
    return (-down.square()).exp(), (-across.square()).exp()


def nearness(points: Tensor, h: int, w: int) -> Tensor:
    """Return a map [..., V·h, w] that is 1 at each of `points` [..., V, K, 2], and fades to 0 within a few pixels."""
    down, across = gaussians(points, h, w, NEAR)
    return (down.mT @ across).clamp(max=1).flatten(-3, -2)


def opacity_of(foreground: Tensor) -> Tensor:
    """Return how much of each pixel [..., 1, h, w] is covered, given `foreground` [..., 3, h, w].

    A pixel is opaque from half of the typical contrast on. So an object counts alike over any background, while noise
    and faint shadows hardly do.
    """
    contrast = foreground.square().sum(dim=-3, keepdim=True) + 1e-12  # squared
    typical = contrast.square().sum(dim=(-2, -1), keepdim=True) / contrast.sum(dim=(-2, -1), keepdim=True)
    return (4 * contrast / typical).clamp(max=1).sqrt()


def foreground_pixels(opacity: Tensor, uniform: Tensor) -> Tensor:
    """Sample pixels' indices [..., P] by their squared `opacity` [..., 1, h, w], from one `uniform` [...] each."""
    totals = opacity.square().flatten(-3).cumsum(dim=-1)
    quantiles = (torch.arange(SAMPLED_PIXELS, device=uniform.device) + uniform[..., None]) / SAMPLED_PIXELS
    return torch.searchsorted(totals, quantiles * totals[..., -1:]).clamp(max=totals.shape[-1] - 1)


def rarity(places: Tensor, colours: Tensor) -> Tensor:
    """Return weights [..., P] that sum to 1, and are larger the fewer pixels are like a pixel in place and colour."""
    features = torch.cat([places / ALIKE[0], colours / ALIKE[1]], dim=-1)  # [..., P, 5]
    density = (-torch.cdist(features, features).square() / 2).exp().sum(dim=-1)
    return F.normalize(1 / density, p=1, dim=-1)


def colours_at(views: Tensor, pixels: Tensor) -> Tensor:
    """Return the colours [..., P, 3] of `views` [..., 3, h, w] at the indices `pixels` [..., P]."""
    return views.flatten(-2).mT.take_along_dim(pixels[..., None], dim=-2)


def centres(rows: int, columns: int, device: torch.device) -> Tensor:
    """Return the coordinates [rows·columns, 2] of the middle of each square of a view, row by row."""
    y, x = (torch.arange(side, device=device) * 2 + 1 - side for side in (rows, columns))
    return torch.cartesian_prod(y, x).flip(1) / max(rows, columns)


def turned(places: Tensor, turn: Tensor) -> Tensor:
    """Rotate `places` [..., 2] about 0, by the angle whose cosine and sine are `turn` [..., 2]."""
    x, y = places.unbind(dim=-1)
    cos, sin = turn.unbind(dim=-1)
    return torch.stack([x * cos - y * sin, x * sin + y * cos], dim=-1)


def codes_of(points: Tensor) -> Tensor:
    """Return the codes [...] of `points` [..., 2]."""
    x, y = ((points.clamp(-1, 1) + 1) / 2 * (POSITIONS - 1)).round().long().unbind(dim=-1)
    return x * POSITIONS + y


def points_of(codes: Tensor) -> Tensor:
    """Return the points [..., 2] of `codes` [...]."""
    return torch.stack([codes // POSITIONS, codes % POSITIONS], dim=-1) * 2 / (POSITIONS - 1) - 1
