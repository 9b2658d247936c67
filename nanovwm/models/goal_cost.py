"""A learned goal cost for planning: the number of steps between two frames, read from their codes.

An MLP maps a frame's codes to a point, and the cost is the Euclidean distance between two points. Training pushes
frames as far apart as it can, while frames that are one step apart must stay within a distance of 1. That pulls every
path taut, so the distance approaches the length of the shortest one, whichever policy collected the episodes. Two
places on either side of a wall look alike, but they come out as far apart as the way round is long. This is the
objective of quasimetric RL (Wang et al., 2023), with a symmetric distance. world/tasks/goal.py trains it.

Shapes: N codes per frame, D the size of the dynamics codebook, d the size of its vectors, E the size of a point.
"""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .keypoints import points_of
from .one_pass import KEYPOINT_GAIN

NEAR_STEPS = 3  # a goal that is nearer than this is within a plan's reach
STEPS_PER_DISTANCE = 2.5  # of keypoints. It is under a typical step's, so that the way round a wall is still downhill
EDGE = 0.92  # of the way from a view's middle to its side
STEPS_PAST_EDGE = 20  # for each unit of distance


@dataclass(frozen=True)
class GoalCostConfig:
    frame_tokens: int  # N
    codebook_size: int  # D
    code_size: int  # d
    hidden_size: int = 256
    output_size: int = 32  # E
    keypoints: int = 0  # how many of the N codes, after the grid's, are keypoints
    view: tuple[float, ...] = (1.0, 1.0)  # the greatest x and y of a keypoint that is in view


class GoalCost(nn.Module):
    def __init__(self, config: GoalCostConfig) -> None:
        super().__init__()
        self.config = config
        # Codes are read as the tokenizer's vectors, so a code that is slightly wrong moves the point only a little.
        self.codebook = nn.Embedding(config.codebook_size, config.code_size).requires_grad_(False)
        self.grid_codes = config.frame_tokens - config.keypoints
        self.mlp = nn.Sequential(
            nn.Linear(self.grid_codes * config.code_size + 2 * config.keypoints, config.hidden_size),
            nn.SiLU(),
            nn.Linear(config.hidden_size, config.hidden_size),
            nn.SiLU(),
            nn.Linear(config.hidden_size, config.output_size),
        )

    def forward(self, codes: Tensor, noise: Tensor | None = None) -> Tensor:
        """Return the points [..., E] of `codes` [..., N]. Training adds `noise` [..., N, d] to the grid's."""
        vectors = self.codebook(codes[..., : self.grid_codes])
        if noise is not None:
            vectors = vectors + noise[..., : self.grid_codes, :]
        keypoints = KEYPOINT_GAIN * points_of(codes[..., self.grid_codes :])
        return self.mlp(torch.cat([vectors.flatten(-2), keypoints.flatten(-2)], dim=-1))

    def steps_between(self, codes: Tensor, others: Tensor) -> Tensor:
        """Return the steps [...] between the frames `codes` and `others`, both [..., N], which are broadcast."""
        return torch.linalg.vector_norm(self(codes) - self(others), dim=-1)

    def cost(self, codes: Tensor, goal: Tensor) -> Tensor:
        """Return what a planner minimises [...], for frames as in `steps_between`.

        The learned steps know the way, but are too coarse for the last few pixels. So near the goal, a model that has
        keypoints counts only how far those are from the goal's. They must also stay in view: the model has never seen
        what lies beyond, and a planner would exploit whatever it makes up.
        """
        steps = self.steps_between(codes, goal)
        if not self.config.keypoints:
            return steps
        points, goal_points = (points_of(frame[..., self.grid_codes :]) for frame in (codes, goal))  # [..., K, 2]
        distance = (points - goal_points).square().sum(dim=-1).mean(dim=-1).sqrt()
        limits = goal_points.abs().maximum(EDGE * points.new_tensor(self.config.view))
        outside = (points.abs() - limits).relu().amax(dim=(-2, -1))
        return (steps - NEAR_STEPS).relu() + STEPS_PER_DISTANCE * distance + STEPS_PAST_EDGE * outside
