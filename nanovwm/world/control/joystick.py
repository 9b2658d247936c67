"""Turn the pushes of a player's keys into continuous actions, for play.py.

An axis is either a move, such as a velocity, which returns to zero when the player lets go, or a position, such as a
joint's angle, which stays where it was left.

Shapes: T frames, A axes, D the size of the robot's state.
"""

import numpy as np
import torch
from torch import Tensor

CROSSING_STEPS = 40  # a full push takes a position from one end of its range to the other in this many steps
TRACKING_ERROR = 0.25  # a state follows its command if they differ by less than this fraction of the command


class Joystick:
    """`low` and `high` [A] are the range of the training actions. `tracked` [A] marks axes known to be positions."""

    def __init__(self, low: Tensor, high: Tensor, tracked: Tensor | None = None) -> None:
        self.low = low
        self.high = high
        self.is_position = (low >= 0) | (high <= 0)  # a move goes both ways
        if tracked is not None:
            self.is_position |= tracked

    def action(self, push: Tensor, last: Tensor) -> Tensor:
        """Return the action [A] that follows `last`, when each axis is pushed down (-1), up (1) or not at all (0)."""
        push = push.clamp(-1, 1)
        move = push * torch.where(push > 0, self.high, -self.low)
        position = last + push * (self.high - self.low) / CROSSING_STEPS
        return torch.where(self.is_position, position, move).clamp(self.low, self.high)


def tracked_axes(actions: np.ndarray, states: np.ndarray) -> Tensor:
    """Return which axes [A] of `actions` [T - 1, A] are positions that the same columns of `states` [T, D] follow."""
    shared = min(actions.shape[1], states.shape[1])
    commands = actions[:, :shared]
    errors = np.abs(states[1:, :shared] - commands).sum(axis=0)
    tracked = np.zeros(actions.shape[1], bool)
    tracked[:shared] = errors < TRACKING_ERROR * np.abs(commands).sum(axis=0)
    return torch.from_numpy(tracked)
