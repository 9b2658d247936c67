"""Optimizers and the learning-rate schedule."""

import math

import torch
from torch import nn

from .config import TrainConfig
from .muon import Muon


def make_optimizers(model: nn.Module, config: TrainConfig) -> list[torch.optim.Optimizer]:
    """AdamW, and Muon if asked for. Muon takes the matrices inside repeated blocks, never embeddings or heads."""
    tables = {m.weight for m in model.modules() if isinstance(m, nn.Embedding)}
    matrices = {m.weight for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d)} - tables
    stacks = [m for m in model.modules() if isinstance(m, nn.ModuleList) and config.optimizer == "muon"]
    hidden = {m.weight for stack in stacks for m in stack.modules() if isinstance(m, nn.Linear | nn.Conv2d)}

    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p in matrices and p not in hidden], "weight_decay": config.weight_decay},
        {"params": [p for p in trained if p not in matrices], "weight_decay": 0.0},
    ]
    betas = config.betas[0], config.betas[1]
    optimizers: list[torch.optim.Optimizer] = [torch.optim.AdamW(groups, config.lr, betas, fused=True)]
    if for_muon := [p for p in trained if p in hidden]:
        optimizers.append(Muon(for_muon, config.lr, config.weight_decay))
    return optimizers


def learning_rate(step: int, config: TrainConfig) -> float:
    """The rate of update `step`, counted from 1."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    start = max(config.warmup_steps, config.steps * (1 - config.decay_share))
    done = max(step - 1 - start, 0) / max(config.steps - start, 1)
    factors = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
    return config.lr * factors[config.schedule]
