"""The training task of the dynamics model: the transformer that predicts a video's next frame, given an action.

This is the second stage of training. The tokenizer (tokenizer.py) is trained first, and frozen here. It turns each
frame of a clip into discrete codes, and a LLaMA learns to predict the next one, or with MaskGIT, the masked ones.
models/dynamics.py has the model, the token sequence and each term of the loss.

With `data.sliding` it is trained for long rollouts: the context is from anywhere in the episode, and the first C
"future" frames are given, with no loss. models/windows.py says why.

batches.py loads a `Batch`, and `Task.losses` turns that into a loss. training/trainer.py calls both. The recipe's keys
are in `Config`, at the end. All that concerns a pretrained model is in finetune.py.

Shapes: B clips, C context frames, F future frames (any given ones included), N codes per future frame, L tokens per
clip, A action columns, D state columns, H and W the height and width of a frame.
"""

from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import ranks
from ...fast import accelerate
from ...formats.pictures import as_floats
from ...formats.schema import build, require
from ...formats.weights import digest, new_model
from ...messages import InputError, note
from ...models.compressive_vq import CompressiveVQ, CompressiveVQConfig
from ...models.context import tokenize
from ...models.dynamics import Dynamics, TokenLayout
from ...models.llama import LlamaConfig
from ...models.lora import LoRAConfig, merge_lora
from ...models.one_pass import OnePassDynamics, digit_count
from ...models.simulator import dynamics_class
from ...models.spaces import Decoding, Metadata
from ...training.config import TrainConfig
from ...training.task import History
from ...training.trainer import moved
from .. import files
from ..data.clips import Clips, SlidingClips
from ..data.config import DataConfig
from ..data.statistics import Records, describe, input_sizes, keep_units, reward_weight, termination_weight
from ..data.token_cache import fill_caches
from .batches import Batch, Examples
from .finetune import Base, add_adapter
from .mistakes import Mistakes, with_own_frames, with_own_samples, with_random_codes
from .validation import ValidationConfig, load_scoring, rollout_scores, tokenizer_fault, validation_losses
from .video import VideoTask

LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head")
TRIAL_STEPS = 10


class Task(VideoTask):
    config: "Config"
    model: Dynamics
    examples: Examples

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """Return the total to minimise, under "loss", and its unweighted terms for the log."""
        ids = batch.clips  # [B, L], if the tokens were cached
        if batch.clips.dtype == torch.uint8:
            # Augmentation changes far more codes than TF32 does, and encoding is most of such a step's arithmetic.
            is_augmented = model.training and self.config.data.augment != "none"
            ids = self.tokenize(as_floats(batch.clips), exact=not is_augmented)

        inputs = ids  # the targets are always the true `ids`
        given = self.given_frames
        is_masked = batch.masked is not None
        if batch.mistakes is not None:
            sampled, random = batch.mistakes.unbind(dim=-1)
            if self.config.model.own_samples and isinstance(self.model, OnePassDynamics):
                inputs = with_own_frames(model, self.model.digits, self.layout, ids, batch.actions, sampled, given)
            elif self.config.model.own_samples:
                inputs = with_own_samples(model, self.layout, ids, batch.actions, sampled, given, is_masked)
            inputs = with_random_codes(self.layout, inputs, random)

        prediction = model(inputs, batch.actions, batch.masked) if is_masked else model(inputs, batch.actions)
        terms = self.model.losses(
            prediction,
            ids,
            batch.actions,
            batch.rewards,
            batch.terminations,
            batch.state_changes,
            given_frames=given,
            ending_weight=self.termination_weight,
            distances=self.distances,
        )
        weighted = [self.loss_weights[name.removesuffix("_loss")] * term for name, term in terms.items()]
        return {"loss": torch.stack(weighted).sum(), **terms}

    @torch.no_grad()
    def tokenize(self, clips: Tensor, exact: bool = True) -> Tensor:
        """Return the token ids [B, L] of the frames `clips` [B, C + F, 3, H, W], which are in 0..1."""
        # A rollout tokenizes in float32. Mixed precision would choose slightly different codes to train on.
        with torch.autocast(self.device.type, enabled=False):
            return tokenize(self.fast_tokenizer, clips.to(self.device), exact)

    def __init__(self, config: "Config", device: torch.device, history: History | None = None) -> None:
        # 1. The frozen tokenizer. It decides the vocabulary, and which tokens stand where in a sequence.
        base = None
        if config.model.pretrained:
            base = Base(config.model.pretrained, config.model.tokenizer, config.model.context_frames)
            config = base.completed(config)
            self.tokenizer = base.tokenizer
        else:
            folder = files.find(str(config.model.tokenizer))
            self.tokenizer = files.load_tokenizer(folder, context_frames=config.model.context_frames)
        super().__init__(config, device, history)
        self.layout = TokenLayout.of(self.tokenizer.config)
        self.given_frames = self.layout.context_frames if config.data.sliding else 0
        self.inputs["tokenizer weights"] = digest(self.tokenizer.state_dict())
        self.frozen_files = [files.TOKENIZER]
        self.scoring = load_scoring(
            config.validation, config.data.clip_frames, self.tokenizer.config.frame_size, device
        )
        sizes = build(LlamaConfig, config.model.llama | {"vocab_size": self.layout.vocab_size}, "model.llama")

        # 2. The data, and its units.
        parents = [config.model.pretrained, config.model.tokenizer]
        self.load_data(
            config.data, self.tokenizer.config, parents, config.loss.termination > 0, bool(config.model.states)
        )
        keeps_units = config.model.keep_units or (history is not None and "units" not in history)  # as older runs did
        measure = partial(base.describe, keep_units=keeps_units) if base else describe
        records = measure(self.mixture, config.model.actions, bool(config.model.states))
        self.metadata = self._metadata(keep_units(records, self.history))

        # 3. The transformer. LoRA freezes the LLaMA, but the heads still train in full.
        self.model = new_model(lambda: self._transformer(sizes), "model.llama")
        if base:
            base.copy_weights(self.model, self.metadata.datasets)
        elif self.metadata.decoding != "one_pass":
            embed_codebooks(self.model, self.tokenizer)
        self.goal_cost = base.goal_cost if base else None
        parts = [files.TRANSFORMER] if config.model.tokenizer else [files.TRANSFORMER, files.TOKENIZER]
        base_folder = base.folder if base else None
        self.adapter = add_adapter(self.model.llm, config, LORA_TARGETS, base_folder, parts)
        self.blocks = list(self.model.llm.model.layers)

        # 4. What `losses` needs.
        self.fast_tokenizer = accelerate(self.tokenizer.to(device))
        if history is None and config.model.check_tokenizer:
            ranks.on_rank0(self._check_tokenizer)
        has_distances = config.loss.code_distance and self.metadata.decoding != "one_pass"
        self.distances = token_distances(self.tokenizer, self.layout) if has_distances else None
        self.termination_weight = termination_weight(self.mixture)
        self.loss_weights = {"token": 1.0, **vars(config.loss)}  # by a term's name, without "_loss"
        if config.loss.sparse_rewards:
            self.loss_weights["reward"] *= reward_weight(self.mixture)
        self.examples = self._examples()

    def _check_tokenizer(self) -> None:
        """Refuse episodes that the tokenizer can't reconstruct, since no transformer could then predict them."""
        source = str(self.config.model.tokenizer or self.config.model.pretrained)
        known = files.load_metadata(files.find(source))
        fault = tokenizer_fault(self.fast_tokenizer, known, self.mixture.sample(), self.device)
        if fault is None:
            return
        message = (
            f"the tokenizer of {source} can't reconstruct these episodes: {fault}.\nTrain it with --config"
            " finetune-tokenizer first, and give that run as model.tokenizer. To go on anyway, set"
            " model.check_tokenizer=false."
        )
        if self.config.train.total_steps(len(self.mixture)) > TRIAL_STEPS:
            raise InputError(message)
        note(f"{message} A run of {TRIAL_STEPS} steps or fewer is only a trial, so this one goes on.")

    def _metadata(self, records: Records) -> Metadata:
        """Return what is saved with the model, to say how to run it."""
        config = self.config
        horizon = config.data.clip_frames - self.context  # the predicted frames of a clip
        overlap = 0
        if config.data.sliding:
            # A rollout's next window begins with the last `overlap` frames of the one before: the C given ones, and up
            # to 2 more to show how things move. Each leaves less room for new frames, so a short horizon gets fewer.
            overlap = self.given_frames + min(2, horizon // 4)
        return Metadata(
            horizon=horizon,
            overlap=overlap,
            goal_conditioned=config.data.goal,
            decoding=decoding_for(self.tokenizer.config, config.model.decoding),
            passes=config.model.passes,
            reward_transform="symlog",
            datasets=records,
        )

    def _transformer(self, sizes: LlamaConfig) -> Dynamics:
        """Return a new transformer, with a head for each loss that has a weight and that the data has targets for."""
        loss = self.config.loss
        records = self.metadata.datasets
        action_size, state_size = input_sizes(records)
        options: dict[str, Any] = {"modes": self.config.model.modes} if self.metadata.decoding == "one_pass" else {}
        return dynamics_class(self.metadata)(
            sizes,
            self.layout,
            action_size=action_size,
            state_size=state_size,
            reward=loss.reward > 0 and any(info.rewards for info in records.values()),
            termination=loss.termination > 0 and any(info.terminations for info in records.values()),
            action_recon=loss.action_recon > 0 and action_size > 0,
            dropout=self.config.model.dropout,
            **options,
        )

    def _examples(self) -> Examples:
        """Return the training examples, with their tokens cached on disk if that will save time."""
        config = self.config
        examples = Examples(self.mixture, self.metadata.datasets, self.context)
        if self.metadata.decoding == "maskgit":
            examples.masked_codes = self.layout.frame_tokens
        if config.model.own_samples or config.model.random_codes:
            noise_size = self.layout.frame_tokens
            if self.metadata.decoding == "one_pass":
                noise_size = 1 + digit_count(self.layout)
            examples.mistakes = Mistakes(config.model.own_samples, config.model.random_codes, noise_size)

        clips_seen = config.train.total_steps(len(self.mixture)) * config.train.batch_size
        if config.data.cache_tokens and config.data.augment == "none":  # augmentation changes the tokens each time
            examples.caches = fill_caches(self.mixture, self.tokenizer, self.tokenize, clips_seen)
        return examples

    def validate(self, model: Dynamics, picture: Path) -> dict[str, float]:
        """Return the losses and the rollout scores of held-out clips, and write a GIF of some rollouts."""
        merge_lora(model)

        def losses_of(name: str, clips: Clips, indices: list[int], rng: np.random.Generator) -> dict[str, Tensor]:
            if self.given_frames:
                clips = SlidingClips(clips, self.context)
            batch = self.examples.batch_of(clips.stored(indices), name, clips, indices)
            batch = batch._replace(masked=self.examples.masks(clips, len(indices), rng))
            return self.losses(model, moved(batch, self.device))

        losses = validation_losses(losses_of, self.mixture, self.config.train)
        scores, warnings = rollout_scores(self.tokenizer, model, self.metadata, self.mixture, picture, self.scoring)
        self.warnings = warnings
        return losses | scores

    def export(self, model: Dynamics, folder: Path) -> None:
        if self.export_adapter(model, folder):
            merge_lora(model)
        assert self.metadata.horizon is not None
        self._save_tokenizer(folder / "model")
        files.save_dynamics(folder / "model", model, self.metadata.horizon)
        files.save_metadata(folder / "model", self.with_lineage(self.metadata))
        if self.goal_cost is not None:
            files.save_addition(folder / "model", self.goal_cost)

    def export_adapter(self, model: Dynamics, folder: Path) -> bool:
        if self.adapter is None:
            return False
        self.adapter.write(folder / "adapter", model, prefix="llm.")
        self._save_tokenizer(folder / "adapter", weights=bool(self.config.model.tokenizer))  # or it is the base's
        files.save_metadata(folder / "adapter", self.with_lineage(self.metadata))
        return True

    def _save_tokenizer(self, folder: Path, weights: bool = True) -> None:
        is_linked = (folder / files.TOKENIZER).exists()  # from the previous checkpoint, as one of `frozen_files`
        files.save_tokenizer(folder, self.tokenizer, weights=weights and not is_linked)


def decoding_for(tokenizer: CompressiveVQConfig, asked: Decoding | None) -> Decoding:
    """Return the decoding that was `asked` for, if it suits the tokenizer, or else the tokenizer's own."""
    if tokenizer.keypoints and asked not in (None, "one_pass"):
        raise InputError(f"model.decoding is {asked}, but only one_pass can predict this tokenizer's keypoints")
    if asked == "one_pass" and not tokenizer.fsq_levels:
        raise InputError("model.decoding=one_pass needs a tokenizer with fsq_levels, and this one has a codebook")
    return asked or ("one_pass" if tokenizer.keypoints else "autoregressive")


@torch.no_grad()
def embed_codebooks(dynamics: Dynamics, tokenizer: CompressiveVQ) -> None:
    """Add a random projection of each code's codebook vector to its initial token embedding, in place.

    Codes that look alike then start with similar embeddings, which the transformer would otherwise have to learn.
    """
    embeddings = dynamics.llm.model.embed_tokens.weight  # [vocabulary, width]
    init_std = dynamics.llm.config.initializer_range
    first_id = 0
    for quantizer in (tokenizer.quantize, tokenizer.dynamics_quantize):  # the context's codes, then the future frames'
        codebook = quantizer.embedding.weight  # [codes, code size]
        centred = codebook - codebook.mean(dim=0)
        projection = torch.randn(codebook.shape[1], embeddings.shape[1])
        projected = centred @ projection  # [codes, width]
        projected = projected * init_std / projected.std().clamp(min=1e-9)

        rows = embeddings[first_id : first_id + len(codebook)]
        rows.mul_(0.5)  # keep the random initialisation too, at half its size
        rows.add_(projected)
        first_id += len(codebook)


@torch.no_grad()
def token_distances(tokenizer: CompressiveVQ, layout: TokenLayout) -> Tensor:
    """Return the distance [vocabulary, vocabulary] between each pair of tokens, for the code distance loss.

    Between two codes of future frames, it is the Euclidean distance of their codebook vectors, scaled to a mean of 1.
    Any other two different tokens are 1 apart.

    Cross-entropy treats every wrong code as equally wrong. A loss on the expected distance teaches the model to miss
    narrowly, so that an object in a sampled frame moves by a pixel and doesn't vanish. It also makes it overconfident.
    """
    codebook = tokenizer.dynamics_quantize.embedding.weight  # [codes, code size]
    code_distances = torch.cdist(codebook, codebook)  # [codes, codes]
    distances = 1 - torch.eye(layout.vocab_size, device=codebook.device)
    code_ids = layout.dynamics_ids  # the slice of the vocabulary that holds these codes
    distances[code_ids, code_ids] = code_distances / code_distances.mean().clamp(min=1e-9)
    return distances


@dataclass(frozen=True)
class ModelConfig:
    """The [model] table of a recipe. `pretrained` and `tokenizer` are each a run folder, a model folder or a Hub id."""

    pretrained: str | None = None  # the world model to fine-tune; None trains a new transformer
    tokenizer: str | None = None  # defaults to the pretrained model's
    context_frames: int | None = None  # set it to use fewer context frames than the tokenizer was trained with
    dropout: float = 0.1
    actions: bool = True  # condition on actions, if the data has them
    # Default: the pretrained model's; or one_pass if the tokenizer has keypoints, and else autoregressive.
    decoding: Decoding | None = None
    modes: int = 4  # with one_pass, how many different outcomes a step can have
    passes: int = 4  # MaskGIT's forward passes per frame, when sampling
    llama: dict[str, Any] = field(default_factory=dict)  # the transformer's sizes: the fields of LlamaConfig
    # Corrupt the inputs, so that the model learns to recover: scheduled sampling (mistakes.py).
    own_samples: float = 0.0  # the fraction of the input frames that are replaced by its own samples
    random_codes: float = 0.0  # up to this fraction of a clip's input codes are replaced by random ones
    states: bool | None = None  # read and predict the robot's own state. Default: if the pretrained model does
    keep_units: bool = False  # keep the pretrained model's units of actions and states, even for data far from them
    check_tokenizer: bool = True  # refuse new episodes that the frozen tokenizer can't reconstruct

    def __post_init__(self) -> None:
        require(self, 0, "dropout", maximum=0.9)  # the number before the field names is their minimum
        require(self, 0, "own_samples", "random_codes", maximum=1)
        require(self, 1, "context_frames", "passes", "modes", maximum=1024)
        if not (self.pretrained or self.tokenizer):
            raise ValueError("pretrained or model.tokenizer must be set, to a run folder, a model folder or a Hub id")
        if "vocab_size" in self.llama:
            raise ValueError("llama.vocab_size follows from the tokenizer. Remove the key.")


@dataclass(frozen=True)
class LossConfig:
    """The weights of the losses that are added to the tokens' cross-entropy. A head whose weight is 0 is not built."""

    reward: float = 1.0  # the squared error of a head that predicts each step's reward
    action_recon: float = 0.0  # the squared error of a head that recovers the input action from the hidden states
    code_distance: float = 0.0  # the expected distance from the predicted code to the true one; see token_distances
    digit: float = 10.0  # with one_pass, the absolute error of the predicted digits; see models/one_pass.py
    termination: float = 1.0  # the cross-entropy of a head that predicts the steps that end the task, if any do
    sparse_rewards: bool = False  # whether `reward` is multiplied up for rewards that are rare or small
    state: float = 1.0  # the error of the state's predicted change, with model.states

    def __post_init__(self) -> None:
        require(self, 0, "reward", "action_recon", "code_distance", "digit", "termination", "state")


@dataclass(frozen=True)
class Config:
    """A whole recipe. Each field is a table of the TOML file."""

    data: DataConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
