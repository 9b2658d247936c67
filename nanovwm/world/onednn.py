"""A linear layer whose weight is laid out once for oneDNN's kernels.

With the few rows of a decode step, `F.linear` spends much of its time rearranging the weight, on every call.
The operators used here are private to torch, so nothing outside this file names them.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROWS_HINT = 16  # the layout chosen for 16 rows is also the best at 1 and at 256


class PackedLinear(nn.Module):
    """Holds a copy of `weight` [out, in], so it must be rebuilt when that changes. For inference only."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), ROWS_HINT)

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, None, "none", [], "")


@functools.cache
def available() -> bool:
    """Whether this build of torch has the operators, and they still compute what we expect."""
    weight, x = torch.arange(12.0).view(3, 4), torch.ones(2, 1, 4)
    try:
        return torch.equal(PackedLinear(weight)(x), F.linear(x, weight))
    except (AttributeError, RuntimeError, TypeError):
        return False
