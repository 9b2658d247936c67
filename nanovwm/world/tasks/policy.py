"""The training task of the policy and the value (models/agent.py), which it adds to a trained one-pass world model.

An example is a start: a few consecutive frames from anywhere in a real episode, as codes. Each step imagines a few
futures of each start, with the policy's own actions. Each of its updates then learns from one future of every start.

Shapes: B starts, F frames of a clip, K frames of a start, N codes per frame, A + D inputs of the action layer.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...formats.pictures import as_floats
from ...formats.schema import require
from ...formats.weights import digest, new_model
from ...messages import InputError
from ...models.agent import Agent, AgentConfig, Demonstrated, Experience, input_size, novelty
from ...models.context import Context
from ...models.spaces import Metadata
from ...models.state import State, row_rngs
from ...models.windows import Window
from ...training.config import TrainConfig
from ...training.task import History, MicroBatches
from ...training.trainer import moved
from .. import files
from ..data.config import DataConfig
from ..data.lineage import Lineage
from ..data.token_cache import fill_caches
from ..model import WorldModel
from . import batches
from .demonstrations import demonstrated_steps
from .finetune import check_cameras
from .video import VideoTask


class Batch(NamedTuple):
    clips: batches.Batch
    times: Tensor  # [B] the frame of each clip that its start begins with
    seeds: Tensor  # [B]


class Update(NamedTuple):
    imagined: Experience  # [H, B]
    shown: Demonstrated | None  # [B]


class Task(VideoTask):
    config: "Config"
    model: Agent

    def updates(self, micro_batches: MicroBatches) -> Iterator[MicroBatches]:
        config = self.config
        experiences = []
        for batch, counts in micro_batches:
            state, is_going_on = self.start(moved(batch, self.device))
            imagined = self.model.imagine(state, config.model.horizon)
            if config.loss.explore:
                imagined = imagined._replace(rewards=novelty(imagined.inputs))
            experiences.append((self.model.experience(imagined, is_going_on, config.loss.lam), batch.seeds, counts))
        for _ in range(config.loss.epochs):
            for sample in range(config.model.samples):
                yield [(self.update(steps, seeds, sample), counts) for steps, seeds, counts in experiences]

    def update(self, steps: Experience, seeds: Tensor, sample: int) -> Update:
        """Return one `sample` of the imagined `steps` [H, B, S], and a random demonstrated step for each start."""
        shown = None
        if self.demonstrated is not None:
            chosen = seeds // (1 + sample) % len(self.demonstrated.inputs)  # [B] by its seed, so on any rank
            shown = Demonstrated(*(x[chosen] for x in self.demonstrated))
        return Update(Experience(*(x[:, :, sample] for x in steps)), shown)

    def losses(self, model: Any, batch: Update) -> dict[str, Tensor]:
        """Return the total to minimise, under "loss", and its unweighted terms for the log."""
        weights = self.config.loss
        with torch.autocast(self.device.type, enabled=False):  # rounding would pass for a change in the policy
            terms = model(*batch)
        loss = terms["policy_loss"] - weights.entropy * terms["entropy"] + weights.value * terms["value_loss"]
        loss = loss + weights.imitation * terms.get("imitation_loss", 0)
        return {"loss": loss, **terms}

    @torch.no_grad()
    def start(self, batch: Batch) -> tuple[State, Tensor]:
        """Return the state at the batch's starts, made from their codes, and whether the task goes on at each [B]."""
        world = self.world
        ids = batch.clips.clips
        if ids.dtype == torch.uint8:
            ids = world.tokenize(as_floats(ids))
        context_codes, codes = world.dynamics.layout.split(ids)
        B, C, _ = context_codes.shape
        K = world.metadata.overlap
        frames = batch.times[:, None] + torch.arange(K + 1, device=ids.device)  # [B, K + 1] and the frame after them
        codes = codes.take_along_dim(frames[:, :K, None], dim=1)  # [B, K, N]
        inputs = batch.clips.actions.take_along_dim(frames[..., None], dim=1)  # [B, K + 1, A + D]

        states = None
        if world.state_size:  # the next step's inputs have the state that it is taken in
            mean, std = inputs.new_tensor([world.states.mean, world.states.std])
            states = inputs[:, K, world.dynamics.action_size :] * std + mean
        steps = torch.arange(batch.clips.terminations.shape[1], device=ids.device)
        has_ended = (batch.clips.terminations == 1) & (steps < frames[:, K:])  # [B, F]

        # A rollout that only slides never looks at its context's pixels.
        context = Context(torch.empty(B, C, 3, 0, 0), context_codes, encoder_memory={})
        samples = self.config.model.samples
        window = Window(world.horizon, K, 0, samples, world.horizon, np.full(B, K - C), context, codes, inputs[:, :K])
        return State(world, window, states, 1.0, None, row_rngs(batch.seeds.tolist(), B)), ~has_ended.any(dim=1)

    def __init__(self, config: "Config", device: torch.device, history: History | None = None) -> None:
        config = replace(config, train=replace(config.train, parallel="ddp"))  # every rank acts with all the weights
        super().__init__(config, device, history)
        source = config.model.pretrained
        folder = files.find(source)
        fault = cannot_have_policy(files.load_metadata(folder))
        if fault:
            raise InputError(f"{source} can't be given a policy: {fault}")
        world = self.world = WorldModel.from_pretrained(folder, device)
        if not world.predicts_rewards:
            raise InputError(f"{source} can't be given a policy: it has no reward head")

        # The same clips as the transformer's, so that their tokens are usually in the cache already.
        data = replace(config.data, sliding=True, augment="none", clip_frames=world.context_frames + world.horizon)
        self.load_data(data, world.tokenizer.config, [source], world.predicts_termination, world.state_size > 0)
        if len(self.mixture.datasets) > 1:
            raise InputError("a policy is for one data set. Give data.path in place of data.mixture.")
        check_cameras(self.mixture, world.metadata.datasets, source)
        (dataset,) = self.mixture.datasets
        if dataset.train.action_size != world.action_size:
            raise InputError(f"{source} takes actions of size {world.action_size}, unlike those of {dataset.name}")
        self.inputs["tokenizer weights"] = digest(world.tokenizer.state_dict())

        clips = batches.Examples(self.mixture, {dataset.name: world.dataset}, world.context_frames)
        clips_seen = config.train.batch_size * config.train.total_steps(len(self.mixture))
        clips.caches = fill_caches(self.mixture, world.tokenizer, world.tokenize, clips_seen)
        self.examples = Examples(clips, starts=dataset.train.frames - world.context_frames - world.metadata.overlap)
        self.demonstrated = None
        if config.loss.demonstrations and config.loss.imitation:
            self.demonstrated = demonstrated_steps(world, dataset.train.sources, config.loss.demonstrations)
        if self.demonstrated is not None:
            self.inputs["demonstrations"] = digest({"actions": self.demonstrated.actions})
        self.model = self._build_model()

    def _build_model(self) -> Agent:
        """Return a new agent, or one with the weights of `model.policy`. Its range of actions is the world model's."""
        world = self.world
        sizes = self.config.model
        A = world.action_size // world.dataset.stride
        low, high = (tuple(bound[:A].tolist()) for bound in world.action_range)
        inputs = input_size(world)
        unit = self.history.setdefault("value_unit", 0.2 * self._largest_reward() / (1 - sizes.discount))
        config = AgentConfig(inputs, low, high, world.actions.choices, sizes.discount, unit, sizes.hidden_size)
        model = new_model(lambda: Agent(config), "model")
        if sizes.policy:
            earlier = files.load_agent(files.find(sizes.policy), world)
            if earlier is None or earlier.config.hidden_size != sizes.hidden_size:
                raise InputError(
                    f"{sizes.policy} has no policy with a hidden_size of {sizes.hidden_size} to go on from"
                )
            model.load_state_dict(earlier.state_dict())
            for parameter in model.critic.head.parameters():
                parameter.data *= earlier.config.value_unit / unit
        return model

    def _largest_reward(self) -> float:
        """Return the size of the largest reward of one of the model's steps, roughly: 1 if all are 0 or unused."""
        (dataset,) = self.mixture.datasets
        sources = [source for source in dataset.train.sources if source.has_rewards and not self.config.loss.explore]
        largest = max((np.abs(source.steps(slice(None))[:, -1]).max() for source in sources), default=0)
        return float(largest) * dataset.config.stride or 1.0

    def export(self, model: Agent, folder: Path) -> None:
        """Save the whole world model, with this agent, to `folder`/model."""
        self.world.agent = model
        base = self.world.metadata
        self.world.metadata = replace(base, **Lineage.of(base, self.with_lineage(base)).recorded())
        self.world.save_pretrained(folder / "model")


def cannot_have_policy(metadata: Metadata) -> str | None:
    """Return why a model with this `metadata` can't be given a policy, if it can't."""
    if metadata.decoding != "one_pass" or not metadata.overlap:
        return "it is no sliding one-pass model"
    if len(metadata.datasets) != 1:
        return "it was trained on several data sets"
    (info,) = metadata.datasets.values()
    if not info.action_size or not info.rewards:
        return "its episodes lack actions or rewards"
    return None


@dataclass
class Examples:
    """Loads training batches on the CPU."""

    clips: batches.Examples
    starts: int  # in each clip

    def __len__(self) -> int:
        return len(self.clips)

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, int]:
        clips, count = self.clips.load(indices, rngs)
        times = torch.tensor([rng.integers(self.starts) for rng in rngs])
        return Batch(clips, times, torch.tensor([rng.integers(1 << 62) for rng in rngs])), count


@dataclass(frozen=True)
class ModelConfig:
    """The [model] table of a recipe."""

    pretrained: str  # the world model: a run folder, a model folder or a Hub id
    policy: str | None = None  # a model whose policy and value to go on from
    hidden_size: int = 128
    discount: float = 0.97  # of each of the model's steps
    horizon: int = 12  # imagined steps from each start
    samples: int = 4  # rollouts from each start

    def __post_init__(self) -> None:
        require(self, 1, "hidden_size", "horizon", maximum=1 << 14)
        require(self, 2, "samples", maximum=1024)
        require(self, 0, "discount", maximum=0.9999)


@dataclass(frozen=True)
class LossConfig:
    """The [loss] table of a recipe."""

    entropy: float = 0.02  # the weight of the bonus that keeps the policy random
    value: float = 1.0
    lam: float = 0.9  # λ: how far a return trusts the imagined rewards, before it falls back on the value
    epochs: int = 2  # how often each imagined step is learned from
    explore: bool = False  # seek what the episodes seldom show, in place of rewards
    demonstrations: str | None = None  # a folder in data.path, whose episodes' actions the policy also imitates
    imitation: float = 0.1  # the weight of their log-likelihood

    def __post_init__(self) -> None:
        require(self, 0, "entropy", "value", "imitation")
        require(self, 0, "lam", maximum=1)
        require(self, 1, "epochs", maximum=1024)


@dataclass(frozen=True)
class Config:
    """A whole recipe. Each field is a table of the TOML file."""

    data: DataConfig
    model: ModelConfig
    loss: LossConfig = field(default_factory=LossConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
