"""Post-train a world model with reinforcement learning on its own decoded rollouts: GRPO, as in RLVR-World.

Likelihood scores codes, and counts every wrong one as equally wrong. This task scores the pixels that they decode to.
GRPO (group relative policy optimisation; Shao et al., 2024) needs no critic. A step is:

1. Sample a group of rollouts of each clip, from its context and with its true actions.
2. Reward their frames: by the error against the true ones, or with the user's function.
3. Standardise the rewards within each group. Those are the advantages.
4. Minimise -advantage · log p(code), over the codes that were sampled.

Design choices, where it differs from RLVR-World (Wu et al., 2025):
- A code's reward is that of its own frame, or its own patch of that frame, and not of the whole rollout. That ignores
  what it does to the other patches, and in return the gradient is far less noisy.
- Each batch of rollouts makes one update. PPO's probability ratio is then always 1, so there is nothing to clip.
- There is no KL term, and so no second model in memory. `grpo.likelihood` keeps the model near the data instead.
- The dynamics task (dynamics.py) builds the model, validates it and saves it. Its losses on the true clips are added
  too, because the reward and termination heads must follow the hidden states as those change.

Shapes: B clips, G rollouts per clip, R = B·G rollouts, C context frames, F frames per rollout, N codes per frame,
D the size of the dynamics codebook, H×W pixels.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...arguments import import_function
from ...formats.pictures import as_floats
from ...formats.schema import require, suggest
from ...messages import InputError, note
from ...models.dynamics import Dynamics, cross_entropy
from ...models.lora import LoRAConfig, merged_copy
from ...training import task
from ...training.config import TrainConfig
from ...training.trainer import moved
from .. import files
from ..data.clips import Clips, SlidingClips
from ..data.config import DataConfig, MixtureEntry
from ..model import WorldModel
from . import batches, dynamics
from .finetune import fits, rescaled_columns
from .reading import KEYS
from .validation import ValidationConfig, validation_losses

# From predicted and true frames, each [R, F, 3, H, W] in 0..1, to rewards [R], [R, F] or [R, F, H, W].
RewardFunction = Callable[[Tensor, Tensor], Any]


@dataclass(frozen=True)
class ModelConfig:
    pretrained: str  # a run folder, a model folder or a Hub id
    dataset: str | None = None  # which of its data sets the episodes are like, if it was trained on several
    keep_units: bool = False  # these two are the dynamics task's
    check_tokenizer: bool = True


@dataclass(frozen=True)
class GRPOConfig:
    reward: str | None = None  # MODULE:FUNCTION; None is `pixel_reward`
    samples: int = 8  # G
    frames: int = 3  # F, up to the model's horizon
    discount: float = 0.0  # a frame's codes also get the reward of k frames later, times discount ** k
    temperature: float = 1.0
    top_k: int = 0  # 0 samples from all the codes
    likelihood: float = 0.0  # the weight of the true clips' cross-entropy

    def __post_init__(self) -> None:
        require(self, 2, "samples", maximum=4096)  # one rollout has none to be better than
        require(self, 1, "frames", maximum=files.MAX_HORIZON)
        require(self, 0, "discount", maximum=1)
        require(self, 0.01, "temperature")  # greedy rollouts would all be the same
        require(self, 0, "top_k", "likelihood", maximum=1 << 30)
        if self.top_k == 1:
            raise ValueError("top_k is 1, so a clip's rollouts would all be the same. Raise it, or set 0 for no limit.")


@dataclass(frozen=True)
class Config:
    data: DataConfig
    model: ModelConfig
    grpo: GRPOConfig = field(default_factory=GRPOConfig)
    loss: dynamics.LossConfig = field(default_factory=dynamics.LossConfig)  # on the true clips
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)

    def __post_init__(self) -> None:
        if self.data.mixture:
            raise ValueError("data.mixture is set, but GRPO trains on one data set. Give data.path.")
        if self.train.parallel == "fsdp":
            raise ValueError("train.parallel is fsdp, but every rank needs the whole model to roll out. Use ddp.")
        if self.lora.dropout:
            raise ValueError("lora.dropout must be 0: GRPO has to score the same network that sampled the rollouts.")


def pixel_reward(frames: Tensor, truth: Tensor) -> Tensor:
    """Return the default reward [R, F, H, W]: minus each pixel's absolute error."""
    return -(frames - truth).abs().mean(dim=2)


def rewards_by_code(function: RewardFunction, frames: Tensor, truth: Tensor, codes_per_frame: int) -> Tensor:
    """Return the rewards [B, G, F or 1, N or 1] of `frames` [B, G, F, 3, H, W], given `truth` [B, F, 3, H, W]."""
    B, G, num_frames, _, H, W = frames.shape
    result = function(frames.flatten(0, 1), truth.repeat_interleave(G, dim=0))
    try:
        rewards = torch.as_tensor(result, dtype=torch.float32, device=frames.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"grpo.reward must return a tensor of numbers, not {result!r:.60}") from error
    shapes = [[B * G], [B * G, num_frames], [B * G, num_frames, H, W]]
    if list(rewards.shape) not in shapes:
        wanted = f"one per rollout {shapes[0]}, per frame {shapes[1]} or per pixel {shapes[2]}"
        raise InputError(f"grpo.reward returned rewards of shape {list(rewards.shape)}. Return {wanted}.")
    if not rewards.isfinite().all():
        raise InputError("grpo.reward returned NaN or infinity. Every reward must be finite.")

    if rewards.ndim == 1:
        return rewards.reshape(B, G, 1, 1)
    if rewards.ndim == 4:  # a frame's codes are a grid of patches, row by row
        patch_side = math.isqrt(H * W // codes_per_frame)
        rewards = F.avg_pool2d(rewards, patch_side)
    return rewards.reshape(B, G, num_frames, -1)


def advantages_of(rewards: Tensor, discount: float) -> Tensor:
    """Return how much better than its group's each of `rewards` [B, G, F or 1, N or 1] is, counting later frames."""
    returns = rewards.clone()
    for t in reversed(range(returns.shape[2] - 1)):
        returns[:, :, t] += discount * returns[:, :, t + 1]
    centred = returns - returns.mean(dim=1, keepdim=True)
    # A frame's patches share one scale. With its own, a patch of still background would count as much as any other.
    variance = returns.var(dim=1, keepdim=True).mean(dim=3, keepdim=True)  # [B, 1, F or 1, 1]
    return centred / (variance.sqrt() + 1e-6)


def log_probs_of(codes: Tensor, logits: Tensor, temperature: float, top_k: int) -> Tensor:
    """Return the log-probabilities [R, T] with which llama.sample picks `codes` [R, T] from `logits` [R, T, D]."""
    logits = logits.float() / temperature
    if 0 < top_k < logits.shape[-1]:
        lowest_kept = logits.topk(top_k).values[..., -1:]
        # This pass rounds differently from the sampler's, which can move a sampled code just out of the top k.
        is_cut = (logits < lowest_kept).scatter(-1, codes[..., None], False)
        logits = logits.masked_fill(is_cut, -torch.inf)
    return -cross_entropy(logits, codes)


class Batch(NamedTuple):
    truth: batches.Batch  # the true clips, as the dynamics task trains on them
    actions: Tensor | None  # [B, C + horizon - 1, action size] in the data's units, as `rollout` takes them
    seeds: list[int]  # of each clip's rollouts


@dataclass
class Examples:
    """The dynamics task's examples, each with what its rollouts need."""

    truth: batches.Examples

    def __len__(self) -> int:
        return len(self.truth)

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, int]:
        rows = []
        for index, rng in zip(indices, copy.deepcopy(rngs), strict=True):  # copies, so these are the truth's clips
            dataset, clip_index = self.truth.mixture.draw(index, rng)
            clips = dataset.train.plain if isinstance(dataset.train, SlidingClips) else dataset.train
            rows.append(clips.steps([clip_index])[0])
        actions = None if rows[0] is None else torch.cat([row for row in rows if row is not None])
        truth, count = self.truth.load(indices, rngs)
        seeds = [int(rng.integers(1 << 31)) for rng in rngs]
        return Batch(truth, actions, seeds), count


class Task(task.Task):
    """Leaves all but the loss to a dynamics task."""

    config: Config
    model: Dynamics

    def __init__(self, config: Config, device: torch.device, history: task.History | None = None) -> None:
        super().__init__(config, device, history)
        self.reward: RewardFunction = pixel_reward
        if config.grpo.reward:
            self.reward = import_function(config.grpo.reward, "grpo.reward", "rewards:score for rewards.py")
        base, self.dataset_name = load_base(config)
        self.frames = min(config.grpo.frames, base.horizon)

        if "defaults_are_the_bases" in self.history:  # an older run: see training/upgrade.py
            at_default = [key for key in KEYS if getattr(config.data, key) == getattr(DataConfig, key)]
            data = replace(config.data, **{key: getattr(base.dataset, key) for key in at_default})
            config = replace(config, data=replace(data, goal=data.goal or base.metadata.goal_conditioned))
        self.supervised = dynamics.Task(supervised_config(config, base, self.dataset_name), device, history)
        self.supervised.loss_weights["token"] = config.grpo.likelihood
        check_episodes(self.supervised, base, config.data.path)

        self.model = self.supervised.model
        self.blocks = self.supervised.blocks
        self.inputs = self.supervised.inputs
        self.frozen_files = self.supervised.frozen_files
        self.history = self.supervised.history
        self.read_ahead = self.supervised.read_ahead
        self.examples = Examples(self.supervised.examples)

    def before_save(self) -> None:
        self.supervised.before_save()

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """Return the total to minimise, under "loss", with its terms and the mean reward for the log."""
        truth = moved(batch.truth, self.device)
        given = self.supervised.given_frames
        clips = as_floats(truth.clips[:, given:])  # a sliding model's distant context is dropped: start from its own
        codes, rewards = self.rollouts(self.model, clips, batch.actions, batch.seeds, self.config.grpo.samples)

        advantages = advantages_of(rewards, self.config.grpo.discount)
        log_probs = self.log_probs(model, clips, truth.actions, codes)  # [B, G, F, N]
        policy_loss = -(advantages * log_probs).mean()

        terms = self.supervised.losses(model, truth)
        return terms | {
            "loss": policy_loss + terms["loss"],
            "policy_loss": policy_loss,
            "reward": rewards.mean(),
            "entropy": -log_probs.mean(),  # estimated from the samples
        }

    @torch.no_grad()
    def rollouts(
        self, model: Dynamics, clips: Tensor, actions: Tensor | None, seeds: list[int], samples: int
    ) -> tuple[Tensor, Tensor]:
        """Roll out `clips` [B, T, 3, H, W]. Return the codes [B, G, F, N], and their rewards [B, G, F or 1, N or 1]."""
        # The transformer's fast path would have to be built again after every update. The tokenizer's is kept.
        tokenizer = self.supervised.fast_tokenizer
        world = WorldModel(tokenizer, merged_copy(model), self.supervised.metadata, self.dataset_name, tuned=False)
        C = world.context_frames
        context = clips[:, :C]
        goal = None
        if world.metadata.goal_conditioned:
            goal = clips[:, 0]
            context = clips[:, 1:C]
        plans = None
        if world.action_size and actions is not None:
            plans = actions[:, C - 1 : C - 1 + self.frames]

        with torch.autocast(self.device.type, enabled=False):  # a KV cache has the weights' dtype
            rollout = world.rollout(
                context,
                plans,
                frames=self.frames,
                samples=samples,
                temperature=self.config.grpo.temperature,
                top_k=self.config.grpo.top_k,
                seed=seeds,
                goal=goal,
            )
            assert rollout.frames is not None
            truth = clips[:, C : C + self.frames]
            rewards = rewards_by_code(self.reward, rollout.frames, truth, model.layout.frame_tokens)
        return rollout.codes, rewards

    def log_probs(self, model: Any, clips: Tensor, actions: Tensor, codes: Tensor) -> Tensor:
        """Return the log-probabilities of the sampled `codes` [B, G, F, N], from one pass that has gradients.

        `actions` are as in `batches.Batch`: normalised, and zero for a sliding model's given frames.
        """
        layout = self.supervised.layout
        given = self.supervised.given_frames
        _, G, num_frames, _ = codes.shape
        sampled = codes.flatten(0, 1)  # [R, F, N]

        # Rebuild each rollout's tokens. A sliding model's begin with its context again, as given frames.
        context = clips[:, : layout.context_frames]
        prompt = self.supervised.tokenize(torch.cat([context, context[:, :given]], dim=1))
        context_codes, given_codes = layout.split(prompt.repeat_interleave(G, dim=0))
        ids = layout.join(context_codes, torch.cat([given_codes, sampled], dim=1))
        actions = actions[:, : given + num_frames].repeat_interleave(G, dim=0)

        # The sampler chooses only among the dynamics codes.
        logits = layout.code_logits(model(ids, actions).logits)[:, given:]  # [R, F, N, D]
        log_probs = log_probs_of(
            sampled.flatten(1), logits.flatten(1, 2), self.config.grpo.temperature, self.config.grpo.top_k
        )
        return log_probs.view(codes.shape)

    def validate(self, model: Dynamics, picture: Path) -> dict[str, float]:
        """Return the dynamics task's scores, and the mean reward of one rollout of each held-out clip."""

        def reward_of(name: str, clips: Clips, indices: list[int], rng: np.random.Generator) -> dict[str, Tensor]:
            actions, _ = clips.steps(indices)
            _, rewards = self.rollouts(model, clips.pixels(indices).to(self.device), actions, seeds=indices, samples=1)
            return {"reward": rewards.mean()}

        scores = self.supervised.validate(model, picture)
        self.warnings = self.supervised.warnings
        scores.pop("loss", None)  # it has no policy term, so it is not the loss that is trained
        return validation_losses(reward_of, self.supervised.mixture, self.supervised.config.train) | scores

    def preview(self, picture: Path) -> None:
        self.supervised.preview(picture)

    def export(self, model: Dynamics, folder: Path) -> None:
        self.supervised.export(model, folder)

    def export_adapter(self, model: Dynamics, folder: Path) -> bool:
        return self.supervised.export_adapter(model, folder)


def load_base(config: Config) -> tuple[WorldModel, str]:
    """Return the model to start from, and the name under which it knows, or will know, the episodes."""
    source = config.model.pretrained
    folder = files.find(source)
    metadata = files.load_metadata(folder)
    if metadata.decoding == "maskgit":
        raise InputError(
            f"{source} decodes with MaskGIT, which can't give the probability of a rollout. GRPO needs it."
        )

    if metadata.decoding == "one_pass":
        raise InputError(f"{source} predicts a frame at once, and GRPO needs a model.decoding=autoregressive one")
    if any(info.states.size for info in metadata.datasets.values()):
        raise InputError(f"{source} reads the robot's state, and GRPO rewards only frames. Use a model without states.")

    (name,) = config.data.parts()
    if len(metadata.datasets) == 1:
        (name,) = metadata.datasets
    name = config.model.dataset or name
    if not metadata.datasets:  # a published model records none
        return WorldModel.from_pretrained(folder), name
    if name not in metadata.datasets:
        raise InputError(f"set model.dataset: {source} has no data set {name!r}. {suggest(name, metadata.datasets)}")
    if len(metadata.datasets) > 1:
        note(f"the new model is for {name} alone: the other data sets of {source} are dropped")
    return WorldModel.from_pretrained(folder, dataset=name), name


def supervised_config(config: Config, base: WorldModel, name: str) -> dynamics.Config:
    """Return the recipe that fine-tunes `base` just as it is: on clips cut as its own were, and with no new head."""
    data = config.data
    fixed: dict[str, Any] = {"clip_frames": base.context_frames + base.horizon, "sliding": base.metadata.overlap > 0}
    required = dict(fixed)
    if base.dataset.action_size is not None:  # a published model doesn't record these, so they are the user's to say
        required |= {"stride": base.dataset.stride, "goal": base.metadata.goal_conditioned}
    for key, value in required.items():
        given = getattr(data, key)
        is_left_open = key in fixed and given == getattr(DataConfig, key)  # reading.py has filled in the others
        if given != value and not is_left_open:
            raise InputError(f"data.{key} is {given}, but model.pretrained has {value}. Remove the key.")
    reading: dict[str, Any] = {"camera": data.camera or base.dataset.camera}  # other files may name it otherwise
    reading["discrete"] = base.dataset.discrete if data.discrete is None else data.discrete
    named = MixtureEntry(name, data.path)
    data = replace(data, path=None, mixture=(named,), cache_tokens=False, **fixed, **reading)  # rewards need pixels

    loss = config.loss
    if not base.predicts_rewards:
        loss = replace(loss, reward=0)
    if not base.predicts_termination:
        loss = replace(loss, termination=0)
    if base.dynamics.action_recon_linear is None:
        loss = replace(loss, action_recon=0)
    checks: Any = {"keep_units": config.model.keep_units, "check_tokenizer": config.model.check_tokenizer}
    model = dynamics.ModelConfig(config.model.pretrained, dropout=0, actions=base.action_size > 0, **checks)
    return dynamics.Config(data, model, loss, config.lora, config.train, config.validation)


def check_episodes(supervised: dynamics.Task, base: WorldModel, path: str | None) -> None:
    """Refuse episodes whose actions aren't those of `base`."""
    (info,) = supervised.metadata.datasets.values()
    if base.action_size and not fits(info.actions, base.actions):
        raise InputError(f"{path} doesn't have the actions that model.pretrained takes. Fine-tune it on them first.")
    if base.action_size and rescaled_columns(info.actions, base.actions):
        raise InputError(
            f"{path} has actions in other units than model.pretrained takes. Fine-tune it on them first, or if they"
            " are in its units, set model.keep_units=true."
        )
