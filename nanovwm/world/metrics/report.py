"""Evaluate a world model: score its rollouts by PSNR, SSIM, MSE, LPIPS and FVD, beside three baselines.

    tokenizer         The true frames, encoded and decoded. This is about the best that the dynamics model could do.
    repeat_last       The last context frame, repeated. This is the score for knowing nothing about motion.
    shuffled_actions  Rollouts with another clip's actions. A model that ignores its actions ties with this.

A "predictor" below is the model or one of these baselines. Start reading at `evaluate`.

The batches and each clip's seed don't depend on the world size, so any number of ranks gives the same metrics. Frames
are scored as they are generated and then dropped, so memory doesn't grow with the number of clips or samples.

Shapes: B clips, S samples, C context frames, F future frames, T scored frames, A action size, L tokens per clip.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ... import ranks
from ...messages import progress
from ...metrics import fvd
from ...metrics.frames import MAX_PSNR, rounded, score
from ...metrics.lpips import LPIPS
from ...models.maskgit import cosine_mask
from ..data.clips import Clips
from ..model import WorldModel

# The limits on one batch, on a CPU. A GPU takes eight times as much.
ROLLOUTS_PER_BATCH = 32
PIXELS_PER_BATCH = 1 << 22
SAMPLES_PER_PASS = 16
LPIPS_FRAMES_PER_PASS = 16

BASELINES = ("tokenizer", "repeat_last", "shuffled_actions")
HIGHER_IS_BETTER = {"psnr": True, "ssim": True, "mse": False, "lpips": False}
RULES = {  # each protocol in words, for metrics.json
    "default": f"predicted frames only; 8-bit pixels; PSNR a frame, capped at {MAX_PSNR:g} dB; the mean of the samples",
    "ivideogpt": "reconstructed context frames included; float pixels; PSNR a frame, with epsilon 1e-8;"
    " for each score, the best of the samples by its mean over the clip",
}

# By predictor and metric, the values of each clip: [B, T] for a metric of frames, and [B] for the loss.
ClipScores = dict[tuple[str, str], np.ndarray]


@dataclass(frozen=True)
class Protocol:
    """How rollouts are sampled and scored. "ivideogpt" follows the rules of the iVideoGPT paper; see RULES."""

    name: Literal["default", "ivideogpt"] = "default"
    samples: int = 1
    temperature: float = 1.0
    top_k: int | None = 100
    seed: int = 0


@dataclass(frozen=True)
class Networks:
    """The networks of LPIPS and FVD. A metric whose network is None is left out."""

    lpips: LPIPS | None = None
    i3d: Any = None


def shuffled(actions: Tensor, seed: int) -> Tensor:
    """Return `actions` [B, F, A] with each clip given another clip's. A single clip gets its own, out of order."""
    dim = 1 if len(actions) == 1 else 0
    rng = np.random.default_rng(seed)
    order = torch.from_numpy(rng.permutation(actions.shape[dim]))
    # Each index takes from the one before it in `order`. That makes a single cycle, so nothing stays in place.
    sources = order.roll(1)[order.argsort()]
    return actions.index_select(dim, sources)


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


def _lpips_distances(lpips: LPIPS, predicted: Tensor, truth: Tensor) -> Tensor:
    """Return the LPIPS [B, S, T] of `predicted` [B, S, T, 3, H, W] against `truth` [B, T, 3, H, W]."""
    distances = predicted.new_empty(predicted.shape[:3])
    for clip in range(len(truth)):
        for first in range(0, truth.shape[1], LPIPS_FRAMES_PER_PASS):
            frames = slice(first, first + LPIPS_FRAMES_PER_PASS)
            true_features = lpips.embed(truth[clip, frames])  # once, for all the samples
            for sample in range(predicted.shape[1]):
                features = lpips.embed(predicted[clip, sample, frames])
                distances[clip, sample, frames] = lpips.distance(features, true_features)
    return distances


class Scorer:
    """Scores the clips `indices`, one batch at a time. A `row` is a position in `indices`."""

    def __init__(self, model: WorldModel, clips: Clips, indices: Sequence[int], protocol: Protocol, networks: Networks):
        self.model = model
        self.clips = clips
        self.indices = indices
        self.protocol = protocol
        self.networks = networks
        self.paper = protocol.name == "ivideogpt"

        actions, rewards = clips.steps(indices)
        first_step = model.context_frames - 1  # the step that leads to the first future frame
        # The actions [clips, F, A] of each predictor that is a rollout.
        self.plans: dict[str, Tensor | None] = {"model": None}
        if model.action_size and actions is not None:
            actions = actions[:, first_step:]
            self.plans = {"model": actions, "shuffled_actions": shuffled(actions, protocol.seed)}
        # The true rewards [clips, F]. If the model has no nanovwm.json, the units of its reward head aren't known.
        self.rewards: Tensor | None = None
        if rewards is not None and model.metadata.datasets:
            self.rewards = rewards[:, first_step:]
        self.moments: dict[str, Any] = {}  # for FVD: running sums of the I3D features of "truth" and of each predictor

    def batch(self, rows: list[int]) -> ClipScores:
        """Return every predictor's scores on the clips `rows`."""
        model = self.model
        C = model.context_frames
        clip = self._pixels(rows).to(model.device)  # [B, C + F, 3, H, W]
        ids = model.tokenize(clip)  # [B, L]
        decoded = model.detokenize(ids)
        self._add_fvd_moments("truth", clip)

        # Each predictor gives one or more passes of frames [B, some samples, F, 3, H, W] and their rewards.
        predictions: dict[str, Iterable[tuple[Tensor, Tensor | None]]] = {}
        for name in self.plans:
            predictions[name] = self.rollouts(name, rows, clip)
        reconstructed = decoded[:, None, C:]
        repeated = clip[:, None, C - 1 : C].expand_as(reconstructed)
        predictions["tokenizer"] = [(reconstructed, None)]
        predictions["repeat_last"] = [(repeated, None)]

        context = clip[:, :C]
        if self.paper:
            context = decoded[:, :C]
        by_pass = defaultdict(list)
        for name, passes in predictions.items():
            for future, rewards in passes:
                scores = self.frame_scores(name, future, context, clip)
                if rewards is not None and self.rewards is not None:
                    scores["reward_error"] = (rewards.cpu() - self.rewards[rows, None]).abs()
                for metric, values in scores.items():
                    by_pass[name, metric].append(values.double().cpu().numpy())

        clip_scores = {}
        for (name, metric), arrays in by_pass.items():
            by_sample = np.concatenate(arrays, axis=1)  # [B, S, T]
            clip_scores[name, metric] = self.over_samples(metric, by_sample)
        losses = [self.token_loss(row, clip_ids[None]) for row, clip_ids in zip(rows, ids, strict=True)]
        clip_scores["model", "loss"] = torch.stack(losses).double().cpu().numpy()
        return clip_scores

    def rollouts(self, name: str, rows: list[int], clip: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Yield the frames [B, some samples, F, 3, H, W] and the rewards of the predictor `name`, a pass at a time."""
        protocol = self.protocol
        C = self.model.context_frames
        context = clip[:, :C]
        goal = None
        if self.clips.goal:  # the goal stands in the clip's first frame
            goal = clip[:, 0]
            context = clip[:, 1:C]
        actions = self.plans[name]
        if actions is not None:
            actions = actions[rows]

        for first_sample in range(0, protocol.samples, SAMPLES_PER_PASS):
            # A clip's seed follows from its row, and not from the batch that it is in.
            seeds = np.random.SeedSequence([protocol.seed, first_sample]).generate_state(max(rows) + 1)
            rollout = self.model.rollout(
                context,
                actions,
                frames=self.clips.frames - C,
                samples=min(SAMPLES_PER_PASS, protocol.samples - first_sample),
                temperature=protocol.temperature,
                top_k=protocol.top_k,
                seed=seeds[rows].tolist(),
                goal=goal,
            )
            assert rollout.frames is not None
            yield rollout.frames, rollout.rewards

    def frame_scores(self, name: str, future: Tensor, context: Tensor, clip: Tensor) -> dict[str, Tensor]:
        """Return each metric [B, S, T] of the frames `future` [B, S, F, 3, H, W] that `name` predicted for `clip`."""
        num_samples = future.shape[1]
        repeated_context = context[:, None].expand(-1, num_samples, -1, -1, -1, -1)
        predicted = torch.cat([repeated_context, future], dim=2)  # [B, S, C + F, 3, H, W]
        if not self.paper:
            predicted = rounded(predicted)
        self._add_fvd_moments(name, predicted.flatten(0, 1))  # FVD takes whole clips, under either protocol

        truth = clip
        if not self.paper:  # only the paper scores the context frames too
            C = context.shape[1]
            predicted = predicted[:, :, C:]
            truth = clip[:, C:]
        scores = score(predicted, truth[:, None], eight_bit=not self.paper)
        if self.networks.lpips is not None:
            scores["lpips"] = _lpips_distances(self.networks.lpips, predicted, truth)
        return scores

    def token_loss(self, row: int, ids: Tensor) -> Tensor:
        """Return the cross-entropy per token of one clip's `ids` [1, L], as in training and as far as the horizon."""
        model = self.model
        layout = model.dynamics.layout
        frames = min(model.horizon, self.clips.frames - model.context_frames)
        ids = ids[:, : layout.length(frames)]
        actions = self.plans["model"]
        if actions is not None:
            actions = actions[row, :frames]
        masked = None
        if model.metadata.decoding == "maskgit":
            _, future_codes = layout.split(ids)  # [1, frames, codes per frame]
            generator = torch.Generator().manual_seed(row)
            masked = cosine_mask(future_codes[0], min_rate=0, generator=generator)[None]
        inputs = model.inputs.normalised(actions, 1, frames)
        given = 0
        if model.metadata.overlap:  # a sliding model is first given the context frames again, as dynamics codes
            given = model.context_frames
            context = self._pixels([row])[:, :given]
            opening = model.tokenize(torch.cat([context, context], dim=1))
            ids = torch.cat([opening, ids[:, layout.length(0) :]], dim=1)
            inputs = None if inputs is None else F.pad(inputs, (0, 0, given, 0))
            masked = None if masked is None else F.pad(masked, (0, 0, given, 0))
        out = model.dynamics(ids, inputs, masked).without_first(given * (1 + layout.frame_tokens))
        return model.dynamics.losses(out, ids, None, None)["token_loss"]

    def over_samples(self, metric: str, values: np.ndarray) -> np.ndarray:
        """Reduce `values` [B, S, T] to [B, T]: the mean of the samples, or the best one under the paper's protocol."""
        if not self.paper or metric not in HIGHER_IS_BETTER:
            return values.mean(axis=1)
        by_sample = values.mean(axis=2)  # [B, S]
        if not HIGHER_IS_BETTER[metric]:
            by_sample = -by_sample
        best = by_sample.argmax(axis=1)
        return values[np.arange(len(values)), best]

    def pictures(self, rows: list[int]) -> dict[str, Tensor]:
        """Return the true and the predicted frames [B, C + F, 3, H, W] of the clips `rows`.

        Scoring kept no frames, so this rolls them out again, with the same seeds.
        """
        C = self.model.context_frames
        truth = self._pixels(rows)
        predictions = truth.clone()
        for number, row in enumerate(rows):
            clip = truth[number].to(self.model.device)
            predictions[number, C:] = self._sample_to_show(row, clip)
        return {"truth": truth, "prediction": predictions}

    def _sample_to_show(self, row: int, clip: Tensor) -> Tensor:
        """Return the frames [F, 3, H, W] of a clip's first sample, or of its best one under the paper's protocol."""
        passes = self.rollouts("model", [row], clip[None])
        if not self.paper:
            frames, _ = next(passes)
            return frames[0, 0]
        true_future = clip[self.model.context_frames :]
        best_frames = true_future
        best_psnr = -math.inf
        for frames, _ in passes:
            samples = frames[0]  # [some samples, F, 3, H, W]
            psnr = score(samples, true_future, eight_bit=False)["psnr"].mean(dim=1)
            if psnr.max() > best_psnr:
                best_psnr = psnr.max().item()
                best_frames = samples[psnr.argmax()]
        return best_frames

    def _pixels(self, rows: list[int]) -> Tensor:
        return self.clips.pixels([self.indices[row] for row in rows])

    def _add_fvd_moments(self, name: str, videos: Tensor) -> None:
        if self.networks.i3d is not None:
            self.moments[name] = self.moments.get(name, 0) + fvd.moments(self.networks.i3d, videos)


@torch.no_grad()
def evaluate(
    model: WorldModel,
    clips: Clips,
    indices: Sequence[int],
    protocol: Protocol = Protocol(),
    networks: Networks = Networks(),
    on_all_ranks: bool = False,
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the contents of metrics.json, and the frames [3, C + F, 3, H, W] of the best, median and worst clips.

    With `on_all_ranks`, every rank must call this. They share the work, and each gets the whole result.
    """
    scorer = Scorer(model, clips, indices, protocol, networks)
    clip_scores, moments = _score_all_clips(scorer, on_all_ranks)
    locations = clips.locate(indices)  # each clip's episode and first frame
    episode_names = [source.name for source, _ in locations]
    _, episodes = np.unique(episode_names, return_inverse=True)

    report = _summarise("model", clip_scores, moments, episodes)
    report["perplexity"] = math.exp(min(report["loss"], 700))  # exp overflows a float soon after 700
    report["baselines"] = dict.fromkeys(BASELINES)
    for name in BASELINES:
        if (name, "psnr") in clip_scores:  # without actions there is no shuffled_actions
            report["baselines"][name] = _summarise(name, clip_scores, moments, episodes)

    psnr = clip_scores["model", "psnr"].mean(axis=1)  # [B]
    ranking = (-psnr).argsort(kind="stable").tolist()
    example_rows = {"best": ranking[0], "median": ranking[len(ranking) // 2], "worst": ranking[-1]}
    report["examples"] = {}
    for label, row in example_rows.items():
        source, start = locations[row]
        report["examples"][label] = {"episode": source.name, "start": start, "psnr": float(psnr[row])}

    report["protocol"] = {
        **asdict(protocol),
        "rule": RULES[protocol.name],
        "clips": len(indices),
        "episodes": int(episodes.max()) + 1,
        "context_frames": model.context_frames,
        "frames": clips.frames - model.context_frames,
        "stride": clips.stride,
        "goal": clips.goal,
    }
    return report, scorer.pictures(list(example_rows.values()))


def _batches(scorer: Scorer) -> list[list[int]]:
    """Split the rows into batches that stay within the limits on rollouts and on pixels."""
    pixels_per_clip = scorer.clips.frames * scorer.model.resolution**2
    max_rollouts = min(ROLLOUTS_PER_BATCH, PIXELS_PER_BATCH // pixels_per_clip)
    if scorer.model.device.type == "cuda":
        max_rollouts *= 8
    rollouts_per_clip = min(scorer.protocol.samples, SAMPLES_PER_PASS)
    batch_size = max(1, max_rollouts // rollouts_per_clip)
    rows = list(range(len(scorer.indices)))
    return [rows[first : first + batch_size] for first in range(0, len(rows), batch_size)]


def _score_all_clips(scorer: Scorer, on_all_ranks: bool) -> tuple[ClipScores, dict[str, np.ndarray]]:
    """Return the scores of all the clips in order, and FVD's moments summed over the ranks."""
    batches = _batches(scorer)
    if on_all_ranks:
        batches = batches[ranks.rank() :: ranks.world_size()]
    local_scores = {}  # by a batch's first row
    for rows in progress(batches, "evaluating", "batch"):
        local_scores[rows[0]] = scorer.batch(rows)

    results = [(local_scores, scorer.moments)]
    if on_all_ranks:
        results = ranks.all_gather((local_scores, scorer.moments))
    batch_scores = {}
    moments_by_rank = defaultdict(list)
    for rank_scores, rank_moments in results:
        batch_scores.update(rank_scores)
        for name, sums in rank_moments.items():
            moments_by_rank[name].append(sums)

    in_order = [batch_scores[first_row] for first_row in sorted(batch_scores)]
    clip_scores = {}
    for key in in_order[0]:
        clip_scores[key] = np.concatenate([scores[key] for scores in in_order])
    moments = {name: np.sum(sums, axis=0) for name, sums in moments_by_rank.items()}
    return clip_scores, moments


def _summarise(
    name: str, clip_scores: ClipScores, moments: dict[str, np.ndarray], episodes: np.ndarray
) -> dict[str, Any]:
    """Return one predictor's part of metrics.json: each metric's mean and curve by frame, with standard errors."""
    means: dict[str, float | None] = dict.fromkeys([*HIGHER_IS_BETTER, "fvd", "reward_error"])  # None until computed
    standard_errors = {}
    curves = {}
    curve_errors = {}
    for (predictor, metric), values in clip_scores.items():
        if predictor != name:
            continue
        by_clip = values.reshape(len(values), -1).mean(axis=1)  # [B]
        means[metric] = float(by_clip.mean())
        standard_errors[metric] = standard_error(by_clip, episodes)
        if values.ndim == 2:  # [B, T]; the loss has no curve
            curves[metric] = values.mean(axis=0).tolist()
            curve_errors[metric] = standard_error(values, episodes)
    if moments:
        means["fvd"] = float(fvd.frechet_distance(moments["truth"], moments[name]))
    return {**means, "standard_errors": standard_errors, "curves": curves, "curve_errors": curve_errors}
