"""Score a world model's rollouts beside three baselines.

tokenizer         the true frames, encoded and decoded: about the best that the dynamics model could do
repeat_last       the last context frame, repeated: what knowing nothing about motion scores
shuffled_actions  rollouts with another clip's actions: a model that ignores actions ties with it
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.clips import Clips
from ..messages import progress
from ..world.model import WorldModel
from .frames import MAX_PSNR, score

PIXELS_A_BATCH = 1 << 22  # of predicted frames
ROWS_A_BATCH = 32
PICTURE_CLIPS = 4
BASELINES = ("tokenizer", "repeat_last", "shuffled_actions")


def shuffled(actions: Tensor, seed: int) -> Tensor:
    """Give each clip of `actions` [B, F, A] another's. A lone clip gets its own, out of order."""
    axis = int(len(actions) == 1)
    order = torch.from_numpy(np.random.default_rng(seed).permutation(actions.shape[axis]))
    return actions.index_select(axis, order.roll(1)[order.argsort()])  # one cycle, so nothing stays in place


def evaluate(
    model: WorldModel,
    clips: Clips,
    indices: Sequence[int],
    samples: int = 1,
    temperature: float = 1.0,
    top_k: int | None = 100,
    seed: int = 0,
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of metrics.json, and frames [B, T, 3, H, W] of a few clips to look at."""
    C, F = model.context_frames, clips.frames - model.context_frames
    plans: dict[str, Tensor | None] = {"model": None}
    if model.action_size and (actions := clips.steps(indices)[0]) is not None:
        plans = {"model": actions[:, C - 1 :], "shuffled_actions": shuffled(actions[:, C - 1 :], seed)}
    # A seed a clip, so that the figures don't depend on how the clips are batched.
    seeds = np.random.SeedSequence(seed).generate_state(len(indices)).tolist()
    size = max(1, min(ROWS_A_BATCH, PIXELS_A_BATCH // (F * model.resolution**2)) // samples)
    shown = set(np.linspace(0, len(indices) - 1, PICTURE_CLIPS).round().tolist())

    totals: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    pictures = defaultdict(list)
    for first in progress(range(0, len(indices), size), "evaluating", "batch"):
        rows = slice(first, first + size)
        clip = clips.pixels(indices[rows]).to(model.device)
        guesses: dict[str, Any] = {  # each [B, S or 1, F or 1, 3, H, W]
            "tokenizer": model.detokenize(model.tokenize(clip))[:, None, C:],
            "repeat_last": clip[:, None, C - 1 : C],
        }
        for name, plan in plans.items():
            guesses[name] = model.rollout(
                clip[:, :C],
                None if plan is None else plan[rows],
                frames=F,
                samples=samples,
                temperature=temperature,
                top_k=top_k,
                seed=seeds[rows],
            ).frames
        for name, guess in guesses.items():
            for metric, values in score(guess, clip[:, None, C:]).items():
                totals[name][metric] += values.double().mean((1, 2)).sum().item() / len(indices)
        for row in (row for row in range(len(clip)) if first + row in shown):
            pictures["truth"].append(clip[row])
            pictures["prediction"].append(torch.cat([clip[row, :C], guesses["model"][row, 0]]))

    protocol = {
        "name": "default",
        "rule": f"predicted frames only; 8-bit pixels; PSNR a frame, capped at {MAX_PSNR:g} dB; mean over samples",
        "clips": len(indices),
        "context_frames": C,
        "frames": F,
        "stride": clips.stride,
        "samples": samples,
        "temperature": temperature,
        "top_k": top_k,
        "seed": seed,
    }
    baselines = {name: dict(totals[name]) if name in totals else None for name in BASELINES}
    report = {**totals["model"], "baselines": baselines, "protocol": protocol}
    return report, {name: torch.stack(frames).cpu() for name, frames in pictures.items()}
