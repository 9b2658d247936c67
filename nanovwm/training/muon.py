"""The Muon optimizer (Jordan et al., 2024): Nesterov momentum, with each matrix's update made nearly orthogonal.

The update is that of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, so one learning rate serves it and AdamW.
torch's version works in bfloat16, one matrix at a time. On a CPU without bfloat16 units, that costs as much as the rest
of the demo's step. This one batches matrices of equal shape, keeps float32 on a CPU, and takes convolutions too.
"""

from collections import defaultdict

import torch
from torch import Tensor

from .parallel import local_shard, unsharded

MOMENTUM = 0.95
STACK = 16  # the most matrices that are orthogonalised at once, which bounds the memory
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
ADAMW_RMS = 0.2  # the typical root mean square of an AdamW update, which Muon's is scaled to match


def orthogonalise(x: Tensor) -> Tensor:
    """Return the matrices `x` [n, rows, columns] with their singular values pushed towards 1.

    Each Newton-Schulz iteration is X <- a X + (b G + c G²) X, where G = X Xᵀ is the Gram matrix.
    """
    _, rows, columns = x.shape
    if rows > columns:
        return orthogonalise(x.mT).mT  # transposed, so that the Gram matrix is the smaller one

    # The iteration needs singular values of at most 1, and dividing by the Frobenius norm ensures that.
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if x.is_cuda:
        x = x.bfloat16()
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT  # [n, rows, rows]
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b G + c G²
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Muon, with decoupled weight decay. A parameter with more than two dimensions is flattened to [outputs, -1]."""

    def __init__(self, params: list[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for parameters in by_shape.values():
                for first in range(0, len(parameters), STACK):
                    self.update(parameters[first : first + STACK], group["lr"], group["weight_decay"])

    def update(self, alike: list[Tensor], lr: float, weight_decay: float) -> None:
        """Update the parameters `alike`, which all have the same shape."""
        directions = []
        for parameter in alike:
            assert parameter.grad is not None
            state = self.state[parameter]
            if not state:
                state["momentum"] = torch.zeros_like(parameter)
            state["momentum"].lerp_(parameter.grad, 1 - MOMENTUM)
            direction = parameter.grad.lerp(state["momentum"], MOMENTUM)  # Nesterov's look-ahead
            direction = unsharded(direction)  # FSDP shards by rows, but orthogonalising needs the whole matrix
            directions.append(direction.flatten(1))

        updates = orthogonalise(torch.stack(directions))  # [n, rows, columns]
        _, rows, columns = updates.shape
        # The entries of an orthogonal matrix have a root mean square of 1 / sqrt(max(rows, columns)).
        step_size = lr * ADAMW_RMS * max(rows, columns) ** 0.5
        for parameter, update in zip(alike, updates, strict=True):
            update = update.reshape(parameter.shape).contiguous()
            parameter.mul_(1 - lr * weight_decay)
            parameter.sub_(local_shard(update, parameter), alpha=step_size)
