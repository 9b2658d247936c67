"""Eager decoding against CUDA graphs, and exact encoding against TF32, at the published size with random weights."""

import time
from pathlib import Path

import torch

from gpu_check.setup import TINY, random_frames
from nanovwm import WorldModel
from nanovwm.fast import accelerate
from nanovwm.models.context import tokenize
from nanovwm.training.trainer import set_tf32
from recorded import write_case

LATER_CALLS = 2


def timed_rollout(model, rows, frames):
    """Return the seconds for `frames` frames of codes, of `rows` samples of one context."""
    context = random_frames(model, 1)
    actions = torch.rand(1, frames, model.action_size)
    if model.device.type == "cuda":
        torch.cuda.synchronize()
    began = time.perf_counter()
    model.rollout(context, actions, samples=rows, decode=False).codes.cpu()  # the copy waits for the device
    return time.perf_counter() - began


def speed(target):
    folder = write_case("ivideogpt-64", Path("model")) if target.is_real else TINY
    frames = 15 if target.is_real else 2
    loaded = WorldModel.from_pretrained(folder, target.device, tuned=False)
    timed_rollout(loaded, 1, 1)  # so that neither side pays for starting CUDA's libraries
    yield f"{frames} frames of codes in {loaded.dtype}: the first call, the best later one, and peak memory"
    for rows in (1, 16, 256):
        seconds = {}
        figures = []
        for name, tuned in (("eager", False), ("graphs", True)):
            model = WorldModel(loaded.tokenizer, loaded.dynamics, loaded.metadata, tuned=tuned)
            if target.is_real:
                torch.cuda.reset_peak_memory_stats()
            first = timed_rollout(model, rows, frames)
            seconds[name] = min(timed_rollout(model, rows, frames) for _ in range(LATER_CALLS))
            peak = torch.cuda.max_memory_allocated() if target.is_real else 0
            figures.append(f"{name} {first:.2f} s, {seconds[name]:.2f} s, {peak / 1e9:.1f} GB")
        yield f"{rows} rows: {'; '.join(figures)}; {seconds['eager'] / seconds['graphs']:.1f}x"
    yield encoding(loaded, *((16, 16) if target.is_real else (1, 2)))


@torch.no_grad()
def encoding(model, clips, frames):
    """Compare the two ways to encode a training batch: that of cached tokens, and that of augmented clips."""
    set_tf32(True)  # as the trainer does
    tokenizer = accelerate(model.tokenizer)
    pixels = torch.rand(clips, frames, 3, *model.frame_size).to(model.device)
    ids = {}
    seconds = {}
    for exact in (True, False):
        for _ in range(LATER_CALLS):  # the first call chooses the kernels
            began = time.perf_counter()
            ids[exact] = tokenize(tokenizer, pixels, exact).cpu()
            seconds[exact] = time.perf_counter() - began
    changed = (ids[True] != ids[False]).float().mean()
    times = f"exact {seconds[True]:.3f} s, TF32 {seconds[False]:.3f} s"
    return f"encoding {clips} clips of {frames} frames of noise: {times}; {changed:.2%} of the tokens differ"
