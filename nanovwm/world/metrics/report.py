"""Evaluate a world model: score its rollouts by PSNR, SSIM, MSE, LPIPS, FVD and motion, beside three baselines.

Start reading at `evaluate`. scores.py scores a batch of clips, and describes the baselines. A "predictor" is the model
or one of them.

Each clip has its own seed, so any batch size and any number of ranks give the same metrics. Frames are scored as they
are generated and then dropped, so memory doesn't grow with the number of clips or samples.

Shapes: B clips, C context frames, F future frames, T scored frames.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import ranks
from ...arguments import checked_count
from ...messages import progress
from ...metrics import fvd
from ...metrics.frames import MAX_PSNR, score
from ..checks import MAX_ROWS, check_output_size
from ..data.clips import Clips
from ..model import WorldModel
from .diagnoses import diagnose_actions, diagnose_rollouts, diagnose_states, diagnose_tokenizer
from .motion import has_motion, motion_score
from .scores import HIGHER_IS_BETTER, SAMPLES_PER_PASS, ClipScores, Networks, Protocol, Scorer

# The limits on one batch, on a CPU, unless the caller gives its size. A GPU takes eight times as much.
ROLLOUTS_PER_BATCH = 32
PIXELS_PER_BATCH = 1 << 22

DEFAULT_PROTOCOL = Protocol()
NO_NETWORKS = Networks()
BASELINES = ("tokenizer", "repeat_last", "shuffled_actions")
RULES = {  # each protocol in words, for metrics.json
    "default": f"predicted frames only; 8-bit pixels; PSNR a frame, capped at {MAX_PSNR:g} dB; the mean of the samples",
    "ivideogpt": "reconstructed context frames included; float pixels; PSNR a frame, with epsilon 1e-8;"
    " for each score, the best of the samples by its mean over the clip",
}


def standard_error(values: np.ndarray, episodes: np.ndarray) -> Any:
    """Return the standard error of the mean of `values` [B, ...], or None if they come from a single episode.

    `episodes` [B] numbers each clip's episode, from 0. Clips of one episode are alike, so this is the cluster-robust
    estimate, in which only episodes count as independent.
    """
    num_episodes = episodes.max() + 1
    if num_episodes < 2:
        return None
    residuals = np.zeros((num_episodes, *values.shape[1:]))  # summed over each episode's clips
    np.add.at(residuals, episodes, values - values.mean(axis=0))
    variance_of_sum = np.square(residuals).sum(axis=0) * num_episodes / (num_episodes - 1)
    return (np.sqrt(variance_of_sum) / len(values)).tolist()


@torch.no_grad()
def evaluate(
    model: WorldModel,
    clips: Clips,
    indices: Sequence[int],
    protocol: Protocol = DEFAULT_PROTOCOL,
    networks: Networks = NO_NETWORKS,
    on_all_ranks: bool = False,
    batch_size: int | None = None,
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the contents of metrics.json, and the frames [3, C + F, 3, H, W] of the best, median and worst rollouts.

    With `on_all_ranks`, every rank must call this. They share the work, and each gets the whole result.
    `batch_size` is how many clips are rolled out at once.
    """
    checked_count(protocol.samples, "samples", MAX_ROWS)
    scorer = Scorer(model, clips, indices, protocol, networks)
    batches = batches_of(scorer, batch_size, ranks.world_size() if on_all_ranks else 1)
    clip_scores = in_batches(scorer.batch, batches, "evaluating", on_all_ranks)
    by_rank = ranks.all_gather(scorer.moments) if on_all_ranks else [scorer.moments]
    moments = {name: sum(own.get(name, 0) for own in by_rank) for name in by_rank[0]}  # a later rank may have no clips
    locations = clips.locate(indices)  # each clip's episode and first frame
    episode_names = [source.name for source, _ in locations]
    _, episodes = np.unique(episode_names, return_inverse=True)

    report = _summarise("model", clip_scores, moments, episodes)
    report["perplexity"] = math.exp(min(report["loss"], 700))  # exp overflows a float soon after 700
    report["baselines"] = dict.fromkeys(BASELINES)
    for name in BASELINES:
        if (name, "psnr") in clip_scores:  # shuffled_actions needs actions, and two clips
            # The lead is taken clip by clip, since a clip that is hard for one predictor is hard for the other.
            leads = (clip_scores["model", "psnr"] - clip_scores[name, "psnr"]).mean(axis=1)  # [B] in dB
            scores = report["baselines"][name] = _summarise(name, clip_scores, moments, episodes)
            scores["lead"] = float(leads.mean())
            scores["standard_errors"]["lead"] = standard_error(leads, episodes)

    if isinstance(model.dataset.camera, tuple):
        report["views"] = _summarise_views(model.dataset.camera, clip_scores, episodes)

    C = model.context_frames
    F = clips.frames - C
    first_scored = 1 - C if scorer.paper else 1
    report["curve_frames"] = list(range(first_scored, F + 1))
    report["moving_frames"] = int(clip_scores["model", "repeats"][:, 1].sum())
    report["moving_clips"] = int(has_motion(clip_scores["model", "motion"].sum(axis=1)).sum())
    report["warnings"] = _diagnose_frames(scorer, clip_scores)
    if model.state_size:
        errors = clip_scores["model", "state_error"], clip_scores["repeat_last", "state_error"]
        report["warnings"] += diagnose_states(*errors, scorer.window)

    ranking = (-clip_scores["shown", "psnr"]).argsort(kind="stable").tolist()
    example_rows = {"best": ranking[0], "median": ranking[len(ranking) // 2], "worst": ranking[-1]}
    pairs = {row: scorer.picture(row, int(clip_scores["shown", "sample"][row])) for row in set(example_rows.values())}
    truth, prediction = torch.stack([pairs[row] for row in example_rows.values()], dim=1)
    # Score the very frames that are shown. In another batch, rounding might have sampled another code.
    shown = score(prediction[:, C:], truth[:, C:], eight_bit=not scorer.paper)
    report["examples"] = {}
    for (label, row), psnr in zip(example_rows.items(), shown["psnr"], strict=True):
        source, start = locations[row]
        report["examples"][label] = {"episode": source.name, "start": start, "psnr": psnr.mean().item()}

    report["protocol"] = {
        **asdict(protocol),
        "rule": RULES[protocol.name],
        "clips": len(indices),
        "episodes": int(episodes.max()) + 1,
        "context_frames": C,
        "frames": F,
        "horizon": model.horizon,
        "stride": clips.stride,
        "goal": clips.goal,
    }
    return report, {"truth": truth, "prediction": prediction}


def batches_of(scorer: Scorer, batch_size: int | None, world_size: int = 1) -> list[list[int]]:
    """Split the rows into batches of `batch_size`, or by default within the limits on rollouts and on pixels.

    The default is also small enough for each of `world_size` ranks to get a batch.
    """
    model = scorer.model
    rollouts_per_clip = min(scorer.protocol.samples, SAMPLES_PER_PASS)
    if batch_size is None:
        pixels_per_clip = scorer.clips.frames * math.prod(model.frame_size)
        max_rollouts = min(ROLLOUTS_PER_BATCH, PIXELS_PER_BATCH // pixels_per_clip)
        if model.device.type == "cuda":
            max_rollouts *= 8
        clips_per_rank = len(scorer.indices) // world_size
        batch_size = max(1, min(max_rollouts // rollouts_per_clip, clips_per_rank))
    batch_size = checked_count(batch_size, "batch_size", MAX_ROWS // rollouts_per_clip)

    rows = list(range(len(scorer.indices)))
    rollouts = min(batch_size, len(rows)) * rollouts_per_clip
    check_output_size(rollouts * scorer.clips.frames, model.frame_size)  # now, and not after the clips are encoded
    return [rows[first : first + batch_size] for first in range(0, len(rows), batch_size)]


def in_batches(
    work: Callable[[list[int]], ClipScores], batches: list[list[int]], label: str, on_all_ranks: bool
) -> ClipScores:
    """Return the scores that `work` gives each of `batches`, joined in order. With `on_all_ranks`, they share it."""
    own = batches[ranks.rank() :: ranks.world_size()] if on_all_ranks else batches
    done = {rows[0]: work(rows) for rows in progress(own, label, "batch")}
    if on_all_ranks:
        for others in ranks.all_gather(done):
            done = done | others
    return {key: np.concatenate([done[rows[0]][key] for rows in batches]) for key in done[0]}


def _summarise(name: str, clip_scores: ClipScores, moments: dict[str, Any], episodes: np.ndarray) -> dict[str, Any]:
    """Return one predictor's part of metrics.json: each metric's mean and curve by frame, with standard errors."""
    metrics = [*HIGHER_IS_BETTER, "fvd", "reward_error", "state_error", "repeated", "motion"]
    means: dict[str, float | None] = dict.fromkeys(metrics)  # None until computed
    standard_errors = {}
    curves = {}
    curve_errors = {}
    for (predictor, metric), values in clip_scores.items():
        if predictor != name or metric in ("repeats", "motion", "view_psnr", "view_ssim", "state_errors"):
            continue
        by_clip = values.reshape(len(values), -1).mean(axis=1)  # [B]
        means[metric] = float(by_clip.mean())
        standard_errors[metric] = standard_error(by_clip, episodes)
        if values.ndim == 2:  # [B, T]; the loss has no curve
            curves[metric] = values.mean(axis=0).tolist()
            curve_errors[metric] = standard_error(values, episodes)

    by_window = clip_scores[name, "motion"]  # [B, windows, 2]
    for metric, sums in (("repeated", clip_scores[name, "repeats"]), ("motion", by_window.sum(axis=1))):
        if has_motion(sums).any():
            means[metric], standard_errors[metric] = _ratio(sums[:, 0], sums[:, 1], episodes)
    motion_by_window = [motion_score(window) for window in by_window.swapaxes(0, 1)]

    if moments:
        means["fvd"] = float(fvd.frechet_distance(moments["truth"], moments[name]))
    state_errors = clip_scores.get((name, "state_errors"))  # [B, state size]
    return {
        **means,
        "state_error_by_column": None if state_errors is None else state_errors.mean(axis=0).tolist(),
        "standard_errors": standard_errors,
        "curves": curves,
        "curve_errors": curve_errors,
        "motion_by_window": motion_by_window,
    }


def _summarise_views(cameras: Sequence[str], clip_scores: ClipScores, episodes: np.ndarray) -> dict[str, Any]:
    """Return the PSNR and SSIM of each camera's part of the frames, by camera and then by predictor."""
    views: dict[str, Any] = {camera: {} for camera in cameras}
    for (predictor, metric), values in clip_scores.items():
        if metric.startswith("view_"):
            metric = metric.removeprefix("view_")
            for camera, by_clip in zip(cameras, values.T, strict=True):
                scores = views[camera].setdefault(predictor, {"standard_errors": {}})
                scores[metric] = float(by_clip.mean())
                scores["standard_errors"][metric] = standard_error(by_clip, episodes)
    return views


def _ratio(numerators: np.ndarray, denominators: np.ndarray, episodes: np.ndarray) -> tuple[float, float | None]:
    """Return the ratio of two sums over the clips [B], and its standard error by the delta method."""
    ratio = numerators.sum() / denominators.sum()
    residuals = (numerators - ratio * denominators) / denominators.mean()
    return float(ratio), standard_error(residuals, episodes)


def _diagnose_frames(scorer: Scorer, clip_scores: ClipScores) -> list[str]:
    """Return the report's warnings. They judge the first window alone, since even a good model drifts after it."""
    F = scorer.clips.frames - scorer.model.context_frames

    def sums(name: str) -> np.ndarray:
        return clip_scores[name, "motion"][:, 0]

    def psnr(name: str) -> float:
        future = clip_scores[name, "psnr"][:, -F:]  # the paper's protocol scores the context frames too
        return float(future[:, : scorer.window].mean())

    codebook_size = scorer.model.tokenizer.config.num_dyn_embeddings
    warnings = diagnose_tokenizer(sums("tokenizer"), clip_scores["truth", "codes"], codebook_size)
    if warnings:  # the rollouts then fail too, and advice about the transformer would mislead
        return warnings

    warnings = diagnose_rollouts(sums("model"))
    actions = scorer.plans["model"]
    other_actions = scorer.plans.get("shuffled_actions")
    if actions is None or other_actions is None or torch.equal(actions, other_actions):  # nothing was shuffled
        return warnings
    return warnings + diagnose_actions(sums("model"), sums("shuffled_actions"), psnr("model"), psnr("shuffled_actions"))
