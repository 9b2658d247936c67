"""Optimizers, the learning-rate schedule, and the moving average of the weights."""

import math

import torch
from torch import Tensor, nn

from ..messages import import_extra
from .config import TrainConfig
from .muon import Muon


def trained(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


def make_optimizers(model: nn.Module, config: TrainConfig) -> list[torch.optim.Optimizer]:
    """AdamW, and Muon if asked for. Muon takes the matrices inside repeated blocks, never embeddings or heads."""
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    stacks = [m for m in model.modules() if isinstance(m, nn.ModuleList) and config.optimizer == "muon"]
    stacked = {p for stack in stacks for p in stack.parameters()}
    hidden: list[Tensor] = []
    decayed: list[Tensor] = []
    undecayed: list[Tensor] = []
    for name, p in trained(model).items():
        is_matrix = p.ndim >= 2 and p not in tables and not name.endswith(("pos_emb", "gamma", "beta"))
        decays = is_matrix and any(part in name for part in config.decay_only or [""])
        (hidden if is_matrix and p in stacked else decayed if decays else undecayed).append(p)

    groups = [{"params": decayed, "weight_decay": config.weight_decay}, {"params": undecayed, "weight_decay": 0.0}]
    groups, betas = [group for group in groups if group["params"]], (config.betas[0], config.betas[1])
    optimizers: list[torch.optim.Optimizer] = [Muon(hidden, config.lr, config.weight_decay)] if hidden else []
    if config.optimizer == "adamw8bit":
        bitsandbytes = import_extra("bitsandbytes", "bitsandbytes", "train.optimizer=adamw8bit")
        optimizers.append(bitsandbytes.optim.AdamW8bit(groups, config.lr, betas, config.eps))
    elif groups:
        optimizers.append(torch.optim.AdamW(groups, config.lr, betas, config.eps, fused=True))
    return optimizers


def learning_rate(step: int, steps: int, config: TrainConfig) -> float:
    """The rate of update `step` of `steps`, counted from 1."""
    peak = config.lr * config.batch_size / (config.lr_batch_size or config.batch_size)
    if step <= (warmup := max(config.warmup_steps, round(config.warmup_share * steps))):
        return peak * step / warmup
    start = max(warmup, steps * (1 - config.decay_share))
    done = max(step - 1 - start, 0) / max(steps - start, 1)
    left = {
        "constant": 1.0,
        "linear": 1 - done,
        "polynomial": (1 - done) ** config.power,
        "cosine": (1 + math.cos(math.pi * done)) / 2,
        "cosine_with_restarts": (1 + math.cos(math.pi * (done * config.cycles % 1))) / 2,
    }[config.schedule]
    return peak * (left + (1 - left) * config.final_lr_share)


@torch.no_grad()
def update_ema(average: dict[str, Tensor], model: nn.Module, updates: int, decay: float) -> None:
    """Early on the decay is held down, so that the average soon forgets the initial weights."""
    weight = 1 - min(decay, (1 + updates) / (10 + updates) if updates > 0 else 0)
    for name, parameter in trained(model).items():
        average[name].lerp_(parameter, weight)
