"""Score one batch of clips: the model's rollouts, and three baselines. report.py puts the batches together.

    tokenizer         The true frames, encoded and decoded. This is about the best that the dynamics model could do.
    repeat_last       The last context frame and state, repeated. This is the score for knowing nothing about motion.
    shuffled_actions  Rollouts with another clip's actions. A model that ignores its actions ties with this.

A "predictor" is the model or one of these baselines.

Shapes: B clips, S samples, C context frames, F future frames, T scored frames, A action size, D state size,
L tokens per clip.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...metrics import fvd
from ...metrics.frames import rounded, score
from ...metrics.lpips import LPIPS
from ...models.maskgit import cosine_mask
from ...models.state import Rollout
from ..data.clips import Clips
from ..model import WorldModel
from .motion import motion_sums, repeat_sums

SAMPLES_PER_PASS = 16
LPIPS_FRAMES_PER_PASS = 16
HIGHER_IS_BETTER = {"psnr": True, "ssim": True, "mse": False, "lpips": False}

# By predictor and metric, the values of each clip: [B, T] for a metric of frames, and [B] for the loss.
# "repeats" is [B, 2] and "motion" [B, windows, 2]: the two sums of a ratio (motion.py). "view_psnr" and "view_ssim" are
# [B, cameras], and "state_errors" is [B, D]. Three are of no predictor: ("truth", "codes") for the first window's
# future codes, and ("shown", "sample") and ("shown", "psnr") for the sample that stands for its clip in the report.
ClipScores = dict[tuple[str, str], np.ndarray]
Predicted = tuple[Tensor, Tensor | None, Tensor | None]  # frames [B, some samples, F, 3, H, W], rewards and states


@dataclass(frozen=True)
class Protocol:
    """How rollouts are sampled and scored. "ivideogpt" follows the rules of the iVideoGPT paper; see report.py."""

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
        self.window = max(model.horizon, 2)  # motion is scored over this many frames at a time

        actions, rewards = clips.steps(indices)
        first_step = model.context_frames - 1  # the step that leads to the first future frame
        # The actions [clips, F, A] of each predictor that is a rollout.
        self.plans: dict[str, Tensor | None] = {"model": None}
        if model.action_size and actions is not None:
            actions = actions[:, first_step:]
            self.plans["model"] = actions
            if len(indices) > 1:  # a single clip has no other clip's actions to take
                self.plans["shuffled_actions"] = shuffled(actions, protocol.seed)
        # The true rewards [clips, F]. If the model has no nanovwm.json, the units of its reward head aren't known.
        self.rewards: Tensor | None = None
        if rewards is not None and model.metadata.datasets:
            self.rewards = rewards[:, first_step:]
        self.states = clips.states(indices) if model.state_size else None  # [clips, C + F, D]
        self.moments: dict[str, Any] = {}  # for FVD: running sums of the I3D features of "truth" and of each predictor

    def batch(self, rows: list[int]) -> ClipScores:
        """Return every predictor's scores on the clips `rows`."""
        model = self.model
        C = model.context_frames
        clip = self._pixels(rows).to(model.device)  # [B, C + F, 3, H, W]
        ids = model.tokenize(clip)  # [B, L]
        decoded = model.detokenize(ids)
        self._add_fvd_moments("truth", clip)

        # Each predictor gives one or more passes of frames, with any rewards and states.
        predictions: dict[str, Iterable[Predicted]] = {}
        for name in self.plans:
            predictions[name] = self._passes(name, rows, clip)
        reconstructed = decoded[:, None, C:]
        repeated = clip[:, None, C - 1 : C].expand_as(reconstructed)
        predictions["tokenizer"] = [(reconstructed, None, None)]
        last_states = None if self.states is None else self.states[rows, None, C - 1 : C]  # [B, 1, 1, D]
        predictions["repeat_last"] = [(repeated, None, last_states)]

        context = clip[:, :C]
        if self.paper:
            context = decoded[:, :C]
        by_pass = defaultdict(list)
        for name, passes in predictions.items():
            for future, rewards, states in passes:
                scores = self.frame_scores(name, future, context, clip)
                scores["repeats"] = repeat_sums(future, clip[:, C:])
                scores["motion"] = self.motion_by_window(future, clip[:, C:])
                if rewards is not None and self.rewards is not None:
                    scores["reward_error"] = (rewards.cpu() - self.rewards[rows, None]).abs()
                if states is not None and self.states is not None:
                    errors = (states.cpu() - self.states[rows, None, C:]).abs()  # [B, some samples, F, D]
                    scores["state_error"] = errors.mean(dim=3)
                    scores["state_errors"] = errors.mean(dim=2)
                for metric, values in scores.items():
                    by_pass[name, metric].append(values.cpu().double().numpy())

        clip_scores = {}
        for (name, metric), arrays in by_pass.items():
            by_sample = np.concatenate(arrays, axis=1)  # [B, S, ...]
            clip_scores[name, metric] = self.over_samples(metric, by_sample)
        _, future_codes = model.dynamics.layout.split(ids)
        clip_scores["truth", "codes"] = future_codes[:, : self.window].cpu().numpy().copy()

        # The report shows a clip's first sample, or its best under the paper's protocol.
        future_psnr = np.concatenate(by_pass["model", "psnr"], axis=1)[..., C - self.clips.frames :]  # [B, S, F]
        candidates = future_psnr.mean(axis=2) if self.paper else future_psnr[:, :1].mean(axis=2)
        clip_scores["shown", "sample"] = candidates.argmax(axis=1)
        clip_scores["shown", "psnr"] = candidates.max(axis=1)

        losses = [self.token_loss(row, clip_ids[None]) for row, clip_ids in zip(rows, ids, strict=True)]
        clip_scores["model", "loss"] = torch.stack(losses).cpu().double().numpy()
        return clip_scores

    def _passes(self, name: str, rows: list[int], clip: Tensor) -> Iterator[Predicted]:
        for first_sample in range(0, self.protocol.samples, SAMPLES_PER_PASS):
            rollout = self.one_pass(name, rows, clip, first_sample)
            assert rollout.frames is not None
            yield rollout.frames, rollout.rewards, rollout.states

    def one_pass(self, name: str, rows: list[int], clip: Tensor, first_sample: int, decode: bool = True) -> Rollout:
        """Return up to SAMPLES_PER_PASS rollouts of each `clip` by the predictor `name`, from sample `first_sample`."""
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
        states = None
        if self.states is not None:
            states = self.states[rows, C - context.shape[1] : C]

        # A clip's seed follows from its row, and not from the batch that it is in.
        seeds = np.random.SeedSequence([protocol.seed, first_sample]).generate_state(max(rows) + 1)
        return self.model.rollout(
            context,
            actions,
            frames=self.clips.frames - C,
            samples=min(SAMPLES_PER_PASS, protocol.samples - first_sample),
            temperature=protocol.temperature,
            top_k=protocol.top_k,
            seed=seeds[rows].tolist(),
            decode=decode,
            goal=goal,
            states=states,
        )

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
        views = self.model.dataset.views
        if views > 1:  # cameras are stacked from top to bottom
            true_views = truth[:, None].unflatten(4, (views, -1)).movedim(4, 2)  # [B, 1, views, T, 3, H / views, W]
            by_view = score(predicted.unflatten(4, (views, -1)).movedim(4, 2), true_views, eight_bit=not self.paper)
            scores["view_psnr"] = by_view["psnr"].mean(dim=3)
            scores["view_ssim"] = by_view["ssim"].mean(dim=3)
        return scores

    def motion_by_window(self, future: Tensor, truth: Tensor) -> Tensor:
        """Return the motion score's sums [B, S, windows, 2]. A rollout past the horizon has more than one window."""
        windows = zip(future.split(self.window, dim=2), truth.split(self.window, dim=1), strict=True)
        return torch.stack([motion_sums(predicted, true) for predicted, true in windows], dim=2)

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
        states = None
        if self.states is not None:
            first = model.context_frames - 1
            states = model.floats(self.states[row, first : first + frames])
        inputs = model.action_inputs((frames,), None if actions is None else model.floats(actions), states)[None]
        given = 0
        if model.metadata.overlap:  # a sliding model is first given the context frames again, as dynamics codes
            given = model.context_frames
            context = self._pixels([row])[:, :given]
            opening = model.tokenize(torch.cat([context, context], dim=1))
            ids = torch.cat([opening, ids[:, layout.length(0) :]], dim=1)
            inputs = F.pad(inputs, (0, 0, given, 0))
            masked = None if masked is None else F.pad(masked, (0, 0, given, 0))
        out = model.dynamics(ids, inputs) if masked is None else model.dynamics(ids, inputs, masked)
        return model.dynamics.losses(out, ids, given_frames=given)["token_loss"]

    def over_samples(self, metric: str, values: np.ndarray) -> np.ndarray:
        """Reduce `values` [B, S, T] to [B, T]: the mean of the samples, or the best one under the paper's protocol."""
        if self.paper and metric in ("view_psnr", "view_ssim"):  # already means over the frames
            return values.max(axis=1)
        if not self.paper or metric not in HIGHER_IS_BETTER:
            return values.mean(axis=1)
        by_sample = values.mean(axis=2)  # [B, S]
        if not HIGHER_IS_BETTER[metric]:
            by_sample = -by_sample
        best = by_sample.argmax(axis=1)
        return values[np.arange(len(values)), best]

    def picture(self, row: int, sample: int) -> Tensor:
        """Return the true and the predicted frames [2, C + F, 3, H, W] of one sample of a clip.

        Scoring kept no frames, so this rolls it out again, with the same seed.
        """
        truth = self._pixels([row])
        place = sample % SAMPLES_PER_PASS
        frames = self.one_pass("model", [row], truth.to(self.model.device), sample - place).frames
        assert frames is not None
        prediction = torch.cat([truth[:, : self.model.context_frames], frames[:, place].cpu()], dim=1)
        return torch.cat([truth, prediction])

    def _pixels(self, rows: list[int]) -> Tensor:
        return self.clips.pixels([self.indices[row] for row in rows])

    def _add_fvd_moments(self, name: str, videos: Tensor) -> None:
        if self.networks.i3d is not None:
            self.moments[name] = self.moments.get(name, 0) + fvd.moments(self.networks.i3d, videos)
