"""Optimizers (AdamW, 8-bit AdamW and Muon), the learning-rate schedule, and the EMA of the weights."""

import math
from collections import defaultdict

import torch
from torch import Tensor, nn

from ..messages import import_extra
from .config import TrainConfig
from .parallel import local_shard, unsharded

# Position embeddings and normalisation parameters. They can have several dimensions, but they are not weight matrices.
NOT_MATRICES = ("pos_emb", "gamma", "beta")

# Muon
MOMENTUM = 0.95
STACK = 16  # the most matrices that are orthogonalised at once, which bounds the memory
NEWTON_SCHULZ_STEPS = 5
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
ADAMW_RMS = 0.2  # the typical root mean square of an AdamW update, which Muon's is scaled to match


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def group_parameters(model: nn.Module, config: TrainConfig) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Return the trainable parameters in three lists: for Muon, for AdamW with weight decay, and for AdamW without.

    Only weight matrices decay. Muon, if the config asks for it, takes those inside repeated blocks, which leaves the
    embeddings and the output heads to AdamW.
    """
    embeddings = set()
    in_blocks: set[Tensor] = set()
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            embeddings.add(module.weight)
        if isinstance(module, nn.ModuleList):
            in_blocks.update(module.parameters())

    for_muon: list[Tensor] = []
    decayed: list[Tensor] = []
    undecayed: list[Tensor] = []
    for name, parameter in trainable_parameters(model).items():
        is_matrix = parameter.ndim >= 2 and parameter not in embeddings and not name.endswith(NOT_MATRICES)
        may_decay = not config.decay_only or any(part in name for part in config.decay_only)
        if is_matrix and config.optimizer == "muon" and parameter in in_blocks:
            for_muon.append(parameter)
        elif is_matrix and may_decay:
            decayed.append(parameter)
        else:
            undecayed.append(parameter)
    return for_muon, decayed, undecayed


def make_optimizers(model: nn.Module, config: TrainConfig) -> list[torch.optim.Optimizer]:
    """Return the optimizers that share the trainable parameters: Muon if the config asks for it, and AdamW."""
    for_muon, decayed, undecayed = group_parameters(model, config)
    optimizers: list[torch.optim.Optimizer] = []
    if for_muon:
        optimizers.append(Muon(for_muon, config.lr, config.weight_decay, config.precision == "bf16"))

    groups = []
    if decayed:
        groups.append({"params": decayed, "weight_decay": config.weight_decay})
    if undecayed:
        groups.append({"params": undecayed, "weight_decay": 0.0})
    betas = (config.betas[0], config.betas[1])
    if config.optimizer == "adamw8bit":
        bitsandbytes = import_extra("bitsandbytes", "bitsandbytes", "train.optimizer=adamw8bit")
        optimizers.append(bitsandbytes.optim.AdamW8bit(groups, config.lr, betas, config.eps))
    elif groups:
        optimizers.append(torch.optim.AdamW(groups, config.lr, betas, config.eps, fused=True))
    return optimizers


def learning_rate(step: int, steps: int, config: TrainConfig) -> float:
    """Return the learning rate of step `step` of `steps`, counted from 1: a linear warm-up, a hold, then a decay."""
    tuned_batch_size = config.lr_batch_size or config.batch_size
    peak = config.lr * config.batch_size / tuned_batch_size

    warmup_steps = config.warmup_steps
    if config.max_warmup_share:
        warmup_steps = min(warmup_steps, round(config.max_warmup_share * steps))
    warmup_steps = max(warmup_steps, round(config.warmup_share * steps))
    if step <= warmup_steps:
        return peak * step / warmup_steps

    decay_start = max(warmup_steps, steps * (1 - config.decay_share))
    decay_steps = max(steps - decay_start, 1)
    decayed_steps = max(step - 1 - decay_start, 0)
    factor = decay_factor(decayed_steps / decay_steps, config)
    return peak * (factor + (1 - factor) * config.final_lr_share)


def decay_factor(done: float, config: TrainConfig) -> float:
    """Return the schedule's curve, which falls from 1 to 0 as `done`, the fraction of the decay so far, rises to 1."""
    if config.schedule == "constant":
        return 1.0
    if config.schedule == "linear":
        return 1 - done
    if config.schedule == "polynomial":
        return (1 - done) ** config.power
    if config.schedule == "cosine_with_restarts":
        done = (done * config.cycles) % 1  # the fraction of the current cycle
    return (1 + math.cos(math.pi * done)) / 2


@torch.no_grad()
def update_ema(average: dict[str, Tensor], model: nn.Module, updates: int, decay: float) -> None:
    """Move `average`, the exponential moving average (EMA) of the trainable weights, towards them, in place.

    `updates` counts the optimizer's updates since the EMA began. Until it is positive, the EMA is a copy of the
    weights. After that the decay warms up, so that the EMA soon forgets the initial weights.
    """
    if updates > 0:
        warmup_decay = (1 + updates) / (10 + updates)
        decay = min(decay, warmup_decay)
    else:
        decay = 0.0
    for name, parameter in trainable_parameters(model).items():
        average[name].lerp_(parameter, 1 - decay)


class Muon(torch.optim.Optimizer):
    """Muon (Jordan et al., 2024): Nesterov momentum, with each matrix's update made nearly orthogonal.

    The update is that of `torch.optim.Muon(adjust_lr_fn="match_rms_adamw")`, so one learning rate serves it and AdamW.
    torch's version works in bfloat16, one matrix at a time. On a CPU without bfloat16 units, that costs as much as the
    rest of the demo's step. This one batches matrices of equal shape, keeps float32 on a CPU unless `bfloat16`,
    and takes convolutions too, flattened to [outputs, -1].
    """

    def __init__(self, params: list[Tensor], lr: float, weight_decay: float, bfloat16: bool = False) -> None:
        super().__init__(params, {"lr": lr, "weight_decay": weight_decay})
        self.bfloat16 = bfloat16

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

        updates = orthogonalise(torch.stack(directions), self.bfloat16)  # [n, rows, columns]
        _, rows, columns = updates.shape
        # The entries of an orthogonal matrix have a root mean square of 1 / sqrt(max(rows, columns)).
        step_size = lr * ADAMW_RMS * max(rows, columns) ** 0.5
        for parameter, update in zip(alike, updates, strict=True):
            update = update.reshape(parameter.shape).contiguous()
            parameter.mul_(1 - lr * weight_decay)
            parameter.sub_(local_shard(update, parameter), alpha=step_size)


def orthogonalise(x: Tensor, bfloat16: bool = False) -> Tensor:
    """Return the matrices `x` [n, rows, columns] with their singular values pushed towards 1.

    Each Newton-Schulz iteration is X <- a X + (b G + c G²) X, where G = X Xᵀ is the Gram matrix.
    """
    _, rows, columns = x.shape
    if rows > columns:
        return orthogonalise(x.mT, bfloat16).mT  # transposed, so that the Gram matrix is the smaller one

    # The iteration needs singular values of at most 1, and dividing by the Frobenius norm ensures that.
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    if bfloat16 or x.is_cuda:
        x = x.bfloat16()
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT  # [n, rows, rows]
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)  # b G + c G²
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x
