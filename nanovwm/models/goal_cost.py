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


@dataclass(frozen=True)
class GoalCostConfig:
    frame_tokens: int  # N
    codebook_size: int  # D
    code_size: int  # d
    hidden_size: int = 256
    output_size: int = 32  # E


class GoalCost(nn.Module):
    def __init__(self, config: GoalCostConfig) -> None:
        super().__init__()
        self.config = config
        # Codes are read as the tokenizer's vectors, so a code that is slightly wrong moves the point only a little.
        self.codebook = nn.Embedding(config.codebook_size, config.code_size).requires_grad_(False)
        self.mlp = nn.Sequential(
            nn.Linear(config.frame_tokens * config.code_size, config.hidden_size),
            nn.SiLU(),
            nn.Linear(config.hidden_size, config.hidden_size),
            nn.SiLU(),
            nn.Linear(config.hidden_size, config.output_size),
        )

    def forward(self, codes: Tensor, noise: Tensor | None = None) -> Tensor:
        """Return the points [..., E] of `codes` [..., N]. Training adds `noise` [..., N, d] to their vectors."""
        vectors = self.codebook(codes)
        if noise is not None:
            vectors = vectors + noise
        return self.mlp(vectors.flatten(-2))

    def steps_between(self, codes: Tensor, others: Tensor) -> Tensor:
        """Return the steps [...] between the frames `codes` and `others`, both [..., N], which are broadcast."""
        return torch.linalg.vector_norm(self(codes) - self(others), dim=-1)
