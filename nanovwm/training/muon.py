"""Muon (Jordan et al., 2024): momentum, with each matrix's update made nearly orthogonal.

The update is that of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, so one learning rate serves it and AdamW.
torch's works in bfloat16, one matrix at a time, which on a CPU without bfloat16 units costs as much as the rest of
the demo's step. This one stacks matrices of equal shape, keeps float32 on a CPU, and takes convolutions too.
"""

from collections import defaultdict

import torch
from torch import Tensor

from .parallel import local_shard, unsharded

MOMENTUM = 0.95
STACK = 16  # matrices at once, which bounds the memory


def orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of each of `x` [n, rows, columns] towards 1, by five Newton-Schulz steps."""
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT  # so that the Gram matrix is the small one
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    x = x.bfloat16() if x.is_cuda else x
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, params: list[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for p in group["params"]:
                if p.grad is not None:
                    by_shape[p.shape].append(p)
            for alike in by_shape.values():
                for first in range(0, len(alike), STACK):
                    self.update(alike[first : first + STACK], group["lr"], group["weight_decay"])

    def update(self, alike: list[Tensor], lr: float, weight_decay: float) -> None:
        directions = []
        for p in alike:
            assert p.grad is not None
            if not self.state[p]:
                self.state[p]["momentum"] = torch.zeros_like(p)
            momentum = self.state[p]["momentum"].lerp_(p.grad, 1 - MOMENTUM)
            # Nesterov's look ahead. Some rows of a matrix can't be orthogonalised alone, so FSDP's are gathered.
            directions.append(unsharded(p.grad.lerp(momentum, MOMENTUM)).flatten(1))
        updates = orthogonalise(torch.stack(directions))
        for p, update in zip(alike, updates, strict=True):
            p.mul_(1 - lr * weight_decay)
            p.sub_(local_shard(update.reshape(p.shape).contiguous(), p), alpha=lr * 0.2 * max(update.shape) ** 0.5)
