"""Score a world model's rollouts beside three baselines.

tokenizer         the true frames, encoded and decoded: about the best that the dynamics model could do
repeat_last       the last context frame, repeated: what knowing nothing about motion scores
shuffled_actions  rollouts with another clip's actions: a model that ignores actions ties with it

Batches are cut, and each clip is seeded, without regard to the ranks, so any number of them gives the same figures.
Frames are scored as they are made and then dropped, so memory doesn't grow with the clips or the samples.

Shapes: B clips, S samples, C context frames, F future frames, T scored frames.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ... import ranks
from ...messages import progress
from ...metrics import fvd
from ...metrics.frames import MAX_PSNR, rounded, score
from ...metrics.lpips import LPIPS
from ...models.maskgit import cosine_mask
from ..data.clips import Clips
from ..model import WorldModel

ROWS_A_BATCH, PIXELS_A_BATCH = 32, 1 << 22  # on a CPU; a GPU takes eight times as much
SAMPLES_A_PASS = 16
BASELINES = ("tokenizer", "repeat_last", "shuffled_actions")
HIGHER_IS_BETTER = {"psnr": True, "ssim": True, "mse": False, "lpips": False}
RULES = {
    "default": f"predicted frames only; 8-bit pixels; PSNR a frame, capped at {MAX_PSNR:g} dB; the mean of the samples",
    "ivideogpt": "reconstructed context frames included; float pixels; PSNR a frame, with epsilon 1e-8;"
    " for each score, the best of the samples by its mean over the clip",
}


@dataclass(frozen=True)
class Protocol:
    name: Literal["default", "ivideogpt"] = "default"
    samples: int = 1
    temperature: float = 1.0
    top_k: int | None = 100
    seed: int = 0


@dataclass(frozen=True)
class Networks:
    """Those of the learned scores. A score whose network is None is left out."""

    lpips: LPIPS | None = None
    i3d: Any = None


def shuffled(actions: Tensor, seed: int) -> Tensor:
    """Give each clip of `actions` [B, F, A] another's. A lone clip gets its own, out of order."""
    axis = int(len(actions) == 1)
    order = torch.from_numpy(np.random.default_rng(seed).permutation(actions.shape[axis]))
    return actions.index_select(axis, order.roll(1)[order.argsort()])  # one cycle, so nothing stays in place


def standard_error(values: np.ndarray, episodes: np.ndarray) -> Any:
    """Of the mean of `values` [B, ...]. Clips of one episode are alike, so it is episodes that count as independent."""
    if (count := episodes.max() + 1) < 2:
        return None
    residuals = np.zeros((count, *values.shape[1:]))
    np.add.at(residuals, episodes, values - values.mean(0))
    return (np.sqrt(np.square(residuals).sum(0) * count / (count - 1)) / len(values)).tolist()


class Scorer:
    """Scores the clips `indices`, a few at a time. A `row` is a place in `indices`."""

    def __init__(self, model: WorldModel, clips: Clips, indices: Sequence[int], protocol: Protocol, networks: Networks):
        self.model, self.clips, self.indices, self.protocol, self.networks = model, clips, indices, protocol, networks
        self.paper, C = protocol.name == "ivideogpt", model.context_frames
        actions, rewards = clips.steps(indices)
        self.plans: dict[str, Tensor | None] = {"model": None}
        if model.action_size and actions is not None:
            plan = actions[:, C - 1 :]
            self.plans = {"model": plan, "shuffled_actions": shuffled(plan, protocol.seed)}
        # Without its nanovwm.json, a reward head's units aren't known.
        self.rewards = rewards[:, C - 1 :] if rewards is not None and model.metadata.datasets else None
        self.moments: dict[str, Any] = {}  # for FVD, of the truth and of each guess

    def rollouts(self, name: str, rows: list[int], clip: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
        """Frames [B, some samples, F, 3, H, W] and their rewards."""
        model, protocol, plan, goal = self.model, self.protocol, self.plans[name], int(self.clips.goal)
        for first in range(0, protocol.samples, SAMPLES_A_PASS):
            out = model.rollout(
                clip[:, goal : model.context_frames],
                None if plan is None else plan[rows],
                frames=self.clips.frames - model.context_frames,
                samples=min(SAMPLES_A_PASS, protocol.samples - first),
                temperature=protocol.temperature,
                top_k=protocol.top_k,
                seed=np.random.SeedSequence([protocol.seed, first]).generate_state(max(rows) + 1)[rows].tolist(),
                goal=clip[:, 0] if goal else None,
            )
            assert out.frames is not None
            yield out.frames, out.rewards

    def frame_scores(self, name: str, future: Tensor, context: Tensor, clip: Tensor) -> dict[str, Tensor]:
        """Each [B, S, T], of the guess `future` [B, S, F, 3, H, W]."""
        whole = torch.cat([context[:, None].expand(-1, future.shape[1], -1, -1, -1, -1), future], 2)
        whole = whole if self.paper else rounded(whole)
        if self.networks.i3d:
            self.moments[name] = self.moments.get(name, 0) + fvd.moments(self.networks.i3d, whole.flatten(0, 1))
        first = 0 if self.paper else context.shape[1]
        guess, truth = whole[:, :, first:], clip[:, first:]
        scores = score(guess, truth[:, None], eight_bit=not self.paper)
        if lpips := self.networks.lpips:
            scores["lpips"] = torch.empty_like(scores["mse"])
            for b, t in ((b, slice(t, t + 16)) for b in range(len(truth)) for t in range(0, truth.shape[1], 16)):
                target = lpips.embed(truth[b, t])  # once, for all the samples
                scores["lpips"][b, :, t] = torch.stack([lpips.distance(lpips.embed(x[t]), target) for x in guess[b]])
        return scores

    def token_loss(self, row: int, ids: Tensor) -> Tensor:
        """The training loss of one clip's `ids` [1, L], as far as the horizon."""
        model, plan, layout = self.model, self.plans["model"], self.model.dynamics.layout
        frames = min(model.horizon, self.clips.frames - model.context_frames)
        ids, actions = ids[:, : layout.length(frames)], None if plan is None else plan[row, :frames]
        masked = None
        if model.metadata.decoding == "maskgit":
            masked = cosine_mask(layout.split(ids)[1][0], 0, torch.Generator().manual_seed(row))[None]
        out = model.dynamics(ids, model.inputs.normalised(actions, 1, frames), masked)
        return model.dynamics.losses(out, ids, None, None)["token_loss"]

    def batch(self, rows: list[int]) -> dict[tuple[str, str], np.ndarray]:
        """By guess and score, the values [B, T] or [B]."""
        model, C = self.model, self.model.context_frames
        clip = self.clips.pixels([self.indices[row] for row in rows]).to(model.device)
        decoded = model.detokenize(ids := model.tokenize(clip))
        if self.networks.i3d:
            self.moments["truth"] = self.moments.get("truth", 0) + fvd.moments(self.networks.i3d, clip)
        guesses: dict[str, Any] = {name: self.rollouts(name, rows, clip) for name in self.plans}
        guesses["tokenizer"] = [(decoded[:, None, C:], None)]
        guesses["repeat_last"] = [(clip[:, None, C - 1 : C].expand_as(decoded[:, None, C:]), None)]
        passes = defaultdict(list)
        for name, made in guesses.items():
            for future, rewards in made:
                scores = self.frame_scores(name, future, (decoded if self.paper else clip)[:, :C], clip)
                if rewards is not None and self.rewards is not None:
                    scores["reward_error"] = (rewards.cpu() - self.rewards[rows, None]).abs()
                for metric, values in scores.items():
                    passes[name, metric].append(values.double().cpu().numpy())
        found = {key: self.over_samples(key[1], np.concatenate(values, 1)) for key, values in passes.items()}
        losses = [self.token_loss(row, tokens[None]) for row, tokens in zip(rows, ids, strict=True)]
        return found | {("model", "loss"): torch.stack(losses).double().cpu().numpy()}

    def over_samples(self, metric: str, values: np.ndarray) -> np.ndarray:
        """[B, S, T] to [B, T]."""
        if not self.paper or metric not in HIGHER_IS_BETTER:
            return values.mean(1)
        return values[np.arange(len(values)), (values.mean(2) * (1 if HIGHER_IS_BETTER[metric] else -1)).argmax(1)]

    def pictures(self, rows: list[int]) -> dict[str, Tensor]:
        """Make those clips' rollouts again: the first sample, or the best where only that one counts."""
        C, clips = self.model.context_frames, self.clips.pixels([self.indices[row] for row in rows])
        predictions = clips.clone()
        for row, clip, prediction in zip(rows, clips.to(self.model.device), predictions, strict=True):
            record = -math.inf
            for frames, _ in self.rollouts("model", [row], clip[None]):
                psnr = score(frames[0], clip[C:], eight_bit=False)["psnr"].mean(1)
                if not self.paper:
                    prediction[C:] = frames[0, 0]
                    break
                if psnr.max() > record:
                    record, prediction[C:] = psnr.max().item(), frames[0, psnr.argmax()]
        return {"truth": clips, "prediction": predictions}


@torch.no_grad()
def evaluate(
    model: WorldModel,
    clips: Clips,
    indices: Sequence[int],
    protocol: Protocol = Protocol(),
    networks: Networks = Networks(),
    on_all_ranks: bool = False,
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The contents of metrics.json, and the frames [3, C + F, 3, H, W] of the best, median and worst clips."""
    scorer, C = Scorer(model, clips, indices, protocol, networks), model.context_frames
    most = min(ROWS_A_BATCH, PIXELS_A_BATCH // (clips.frames * model.resolution**2))
    most *= 8 if model.device.type == "cuda" else 1
    size = max(1, most // min(protocol.samples, SAMPLES_A_PASS))
    batches = [list(range(first, min(first + size, len(indices)))) for first in range(0, len(indices), size)]
    mine = batches[ranks.rank() :: ranks.world_size()] if on_all_ranks else batches
    done = {rows[0]: scorer.batch(rows) for rows in progress(mine, "evaluating", "batch")}
    shares = ranks.all_gather((done, scorer.moments)) if on_all_ranks else [(done, scorer.moments)]
    done = {first: found for share, _ in shares for first, found in share.items()}
    values = {key: np.concatenate([done[first][key] for first in sorted(done)]) for key in done[0]}
    places = clips.locate(indices)
    episodes = np.unique([source.name for source, _ in places], return_inverse=True)[1]

    def summary(name: str) -> dict[str, Any]:
        own = {metric: array for (guess, metric), array in values.items() if guess == name}
        means = {metric: array.reshape(len(array), -1).mean(1) for metric, array in own.items()}
        scores = dict.fromkeys([*HIGHER_IS_BETTER, "fvd", "reward_error"]) | {k: v.mean() for k, v in means.items()}
        if networks.i3d:
            sides = (np.sum([moments[of] for _, moments in shares if moments], 0) for of in ("truth", name))
            scores["fvd"] = fvd.frechet_distance(*sides)
        curves = {metric: array for metric, array in own.items() if array.ndim == 2}
        return {metric: None if value is None else float(value) for metric, value in scores.items()} | {
            "standard_errors": {metric: standard_error(array, episodes) for metric, array in means.items()},
            "curves": {metric: array.mean(0).tolist() for metric, array in curves.items()},
            "curve_errors": {metric: standard_error(array, episodes) for metric, array in curves.items()},
        }

    report, psnr = summary("model"), values["model", "psnr"].mean(1)
    rows = (-psnr).argsort(kind="stable")[[0, len(psnr) // 2, -1]].tolist()
    sizes = {
        "clips": len(indices),
        "episodes": int(episodes.max()) + 1,
        "context_frames": C,
        "frames": clips.frames - C,
    }
    return report | {
        "perplexity": math.exp(min(report["loss"], 700)),
        "baselines": {name: summary(name) if (name, "psnr") in values else None for name in BASELINES},
        "examples": {
            label: {"episode": places[row][0].name, "start": places[row][1], "psnr": float(psnr[row])}
            for label, row in zip(("best", "median", "worst"), rows, strict=True)
        },
        "protocol": asdict(protocol)
        | {"rule": RULES[protocol.name], **sizes, "stride": clips.stride, "goal": clips.goal},
    }, scorer.pictures(rows)
