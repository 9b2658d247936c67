"""The training task of the goal cost (models/goal_cost.py), which it adds to a trained world model.

An example is three clips: one, its neighbour in the same episode, and a random one. Frames of the first two are at
most as far apart as the time between them. Frames of the third are pushed away from those of the first. Each clip has
its own context, so the cost also learns that a frame is the same whichever context it was encoded against.

Shapes: B examples, T frames of a clip that have dynamics codes, N codes per frame, d the size of a code's vector,
E the size of a point.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from torch import Tensor

from ...formats.pictures import as_floats
from ...formats.schema import require
from ...formats.weights import digest, new_model
from ...messages import InputError
from ...models.dynamics import TokenLayout
from ...models.goal_cost import GoalCost, GoalCostConfig
from ...training.config import TrainConfig
from ...training.task import History
from .. import files
from ..data.clips import Clips
from ..data.config import DataConfig
from ..data.dataset import Mixture
from ..data.lineage import Lineage
from ..data.token_cache import BATCH_CLIPS, TokenCache, fill_caches
from ..model import WorldModel
from .finetune import check_cameras
from .validation import validation_clips
from .video import VideoTask


@dataclass(frozen=True)
class ModelConfig:
    """The [model] table of a recipe."""

    pretrained: str  # the world model: a run folder, a model folder or a Hub id
    hidden_size: int = 256
    output_size: int = 32

    def __post_init__(self) -> None:
        require(self, 1, "hidden_size", "output_size")


@dataclass(frozen=True)
class LossConfig:
    """The [loss] table of a recipe."""

    constraint: float = 30.0  # the weight of the penalty on frames that are further apart than the time between them
    same_episode: float = 0.5  # the fraction of the random clips that are from the first clip's episode
    noise: float = 0.1  # added to the codes' standardised vectors, since predicted codes are never quite right

    def __post_init__(self) -> None:
        require(self, 0, "constraint", "noise")
        require(self, 0, "same_episode", maximum=1)


@dataclass(frozen=True)
class Config:
    """A whole recipe. Each field is a table of the TOML file."""

    data: DataConfig
    model: ModelConfig
    loss: LossConfig = field(default_factory=LossConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


class Batch(NamedTuple):
    # A clip, its neighbour and a random clip: cached token ids [B, 3, L], or else uint8 frames [B, 3, C + T, H, W, 3].
    clips: Tensor
    offsets: Tensor  # [B] how many steps after the clip its neighbour starts; at a stride, this may be a fraction
    noise: Tensor  # [B, 3, T, N, d]


@dataclass
class Examples:
    """Loads training batches on the CPU."""

    mixture: Mixture
    caches: dict[str, TokenCache]  # by data set name; empty if tokens aren't cached
    layout: TokenLayout
    code_size: int  # d
    config: LossConfig

    def __len__(self) -> int:
        return len(self.mixture)

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, int]:
        examples = []
        offsets = []
        noise = []
        for index, rng in zip(indices, rngs, strict=True):
            dataset, first = self.mixture.draw(index, rng)
            clips = dataset.train
            episode = clips_of_same_episode(clips, first)
            neighbour = min(first + 1, episode[-1])
            if rng.random() < self.config.same_episode:
                others, other = dataset, episode[rng.integers(len(episode))]
            else:
                others, other = dataset.pick(int(rng.integers(dataset.examples)), rng)

            if self.caches:
                examples.append(self.caches[dataset.name].read([first, neighbour, other]))
            else:
                examples.append(torch.cat([clips.stored([first, neighbour]), others.train.stored([other])]))
            (_, start), (_, next_start) = clips.locate([first, neighbour])
            offsets.append((next_start - start) / clips.stride)
            T = clips.frames - self.layout.context_frames
            noise.append(rng.standard_normal((3, T, self.layout.frame_tokens, self.code_size), np.float32))
        scaled_noise = torch.from_numpy(np.stack(noise)) * self.config.noise
        return Batch(torch.stack(examples), torch.tensor(offsets), scaled_noise), len(indices)


def clips_of_same_episode(clips: Clips, index: int) -> range:
    episode = clips.offsets.searchsorted(index, side="right") - 1
    return range(clips.offsets[episode], clips.offsets[episode + 1])


def goal_losses(points: Tensor, offsets: Tensor, constraint: float) -> dict[str, Tensor]:
    """Return the losses of the `points` [B, 3, T, E] of a `Batch` with these `offsets` [B]."""
    clip, neighbour, other = points.unbind(dim=1)

    # Frames that are near in time. The bound on those further apart follows from the triangle inequality.
    times = torch.arange(clip.shape[1], device=clip.device).expand(len(clip), -1)  # [B, T] in steps
    other_times = torch.cat([times, times + offsets[:, None]], dim=1)  # [B, 2·T]
    gaps = (times[:, :, None] - other_times[:, None]).abs()  # [B, T, 2·T]
    is_near = gaps <= 1
    near = distances(clip, torch.cat([clip, neighbour], dim=1))
    excess = (F.relu(near - gaps).square() * is_near).sum(dim=(1, 2)) / is_near.sum(dim=(1, 2))  # [B]
    constraint_loss = excess.mean()

    # The logarithm pushes hardest on frames that are still close, so no two places are folded onto each other.
    far = distances(clip, other)
    spread_loss = -far.log1p().mean()

    loss = spread_loss + constraint * constraint_loss
    return {"loss": loss, "constraint_loss": constraint_loss, "random_steps": far.mean()}


def distances(points: Tensor, others: Tensor) -> Tensor:
    """Return the distances [B, n, m] between `points` [B, n, E] and `others` [B, m, E], with a finite gradient at 0."""
    differences = points[:, :, None] - others[:, None]
    return (differences.square().sum(dim=-1) + 1e-8).sqrt()


class Task(VideoTask):
    config: Config

    def __init__(self, config: Config, device: torch.device, history: History | None = None) -> None:
        super().__init__(config, device, history)
        folder = files.find(config.model.pretrained)
        metadata = files.load_metadata(folder)
        any_dataset = next(iter(metadata.datasets), None)  # no actions are used, so it doesn't matter which
        self.world = WorldModel.from_pretrained(folder, device, dtype=torch.float32, dataset=any_dataset)
        if metadata.goal_conditioned or config.data.goal:
            raise InputError("a goal cost is for a model that is not given a goal. Train one without data.goal.")
        tokenizer = self.world.tokenizer
        self.layout = TokenLayout.of(tokenizer.config)

        self.model = self._build_model()

        # The same clips as the transformer's, so that their tokens are usually in the cache already.
        data = replace(config.data, sliding=metadata.overlap > 0, augment="none")
        terminations = self.world.dynamics.termination_linear is not None
        self.load_data(data, tokenizer.config, [config.model.pretrained], terminations)
        check_cameras(self.mixture, metadata.datasets, config.model.pretrained)
        self.inputs["tokenizer weights"] = digest(tokenizer.state_dict())
        clips_seen = 3 * config.train.batch_size * config.train.total_steps(len(self.mixture))
        caches = fill_caches(self.mixture, tokenizer, self.world.tokenize, clips_seen)
        self.examples = Examples(self.mixture, caches, self.layout, tokenizer.config.code_size, config.loss)

    def _build_model(self) -> GoalCost:
        codebook = self.world.tokenizer.dynamics_quantize.embedding.weight.detach().cpu()  # [D, d]
        D, d = codebook.shape
        sizes = self.config.model
        config = GoalCostConfig(self.layout.frame_tokens, D, d, sizes.hidden_size, sizes.output_size)
        if self.layout.keypoints:
            H, W = self.world.frame_size
            sides = (W, H // self.world.tokenizer.config.views)
            config = replace(config, keypoints=self.layout.keypoints, view=tuple(side / max(sides) for side in sides))
        model = new_model(lambda: GoalCost(config), "model")
        centred = codebook - codebook.mean(dim=0)
        model.codebook.weight.copy_(centred / centred.std().clamp(min=1e-9))
        return model

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """Return the total to minimise, under "loss", and its unweighted terms for the log."""
        ids = batch.clips.flatten(0, 1)  # [3·B, L], if the tokens were cached
        if ids.dtype == torch.uint8:
            with torch.autocast(self.device.type, enabled=False):  # as when they are cached
                ids = torch.cat([self.world.tokenize(as_floats(clips)) for clips in ids.split(BATCH_CLIPS)])
        _, codes = self.layout.split(ids)
        points = model(codes.unflatten(0, (-1, 3)), batch.noise).float()  # [B, 3, T, E]
        return goal_losses(points, batch.offsets, self.config.loss.constraint)

    def validate(self, model: GoalCost, picture: Path) -> dict[str, float]:
        """Return the mean cost of one step of the held-out clips, and the rank correlation of the cost with time."""
        costs = []  # each [T - 1]: from a clip's first future frame to each later one
        for held in validation_clips(self.mixture):
            for index in held.indices:
                _, codes = self.layout.split(self.world.tokenize(held.clips.pixels([index])))  # [1, T, N]
                costs.append(model.steps_between(codes[0, 1:], codes[0, :1]).cpu())
        if not costs or len(costs[0]) < 2:
            return {}
        by_gap = torch.stack(costs).detach().numpy()  # [clips, T - 1]
        scores = {"cost_of_a_step": float(by_gap[:, 0].mean())}
        if np.ptp(by_gap) > 0:
            gaps = np.broadcast_to(np.arange(by_gap.shape[1]), by_gap.shape)
            scores["rank_correlation"] = float(stats.spearmanr(gaps.ravel(), by_gap.ravel()).statistic)
        return scores

    def export(self, model: GoalCost, folder: Path) -> None:
        """Save the whole world model, with this goal cost, to `folder`/model."""
        self.world.goal_cost = model
        base = self.world.metadata  # it may have trained on more since this run began
        self.world.metadata = replace(base, **Lineage.of(base, self.with_lineage(base)).recorded())
        self.world.save_pretrained(folder / "model")
