"""The training task of the dynamics model: the transformer that predicts a video's next frame, given an action.

This is the second stage of training. The tokenizer (tokenizer.py, beside this file) is trained first, and frozen here.
It turns each frame of a clip into discrete codes, and a LLaMA learns next-token prediction on the sequence

    [context codes] sep [N codes of future frame 1] sep [N codes of future frame 2] ...

where the action that leads to a frame is added to the embedding of the separator before it. With MaskGIT decoding, the
model learns to fill in randomly masked codes instead. models/dynamics.py has the model and the token layout.

With `data.sliding` it is trained for long rollouts: the context is from anywhere in the episode, and the first C
"future" frames are given, with no loss. models/windows.py says why.

`Config` holds the recipe, `Examples.load` (dynamics_data.py) makes a `Batch`, and `Task.losses` turns that into a loss.
training/trainer.py calls them, and owns the optimizer, mixed precision and distributed training.

Shapes: B clips, C context frames, F future frames (any given ones included), N codes per future frame, L tokens per
clip, H and W the height and width of a frame.
"""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ...fast import accelerate
from ...formats.adapters import is_adapter, record_base, write_adapter
from ...formats.pictures import as_floats
from ...formats.schema import build, require
from ...formats.weights import digest, new_model
from ...messages import InputError
from ...models.compressive_vq import CompressiveVQ
from ...models.context import tokenize
from ...models.dynamics import Dynamics, TokenLayout
from ...models.llama import LlamaConfig
from ...models.lora import LoRAConfig, merge_lora
from ...models.simulator import dynamics_class
from ...models.spaces import Metadata
from ...training.config import TrainConfig
from ...training.pretrained import adapt, base_name, check_architecture
from ...training.task import History
from ...training.trainer import moved
from .. import files
from ..data.clips import Clips, SlidingClips
from ..data.config import DataConfig
from ..data.token_cache import fill_caches
from .code_geometry import embed_codebooks, token_distances
from .dynamics_data import Batch, Examples
from .heads import Kept, action_spaces, inherit, units_of, with_units
from .mistakes import Mistakes, with_own_samples, with_random_codes
from .sparse_rewards import reward_weight
from .state_head import inherit_states, state_spaces
from .termination import ending_weight
from .validation import ValidationConfig, load_scoring, validation_losses, validation_rollouts
from .video import VideoTask, check_cameras, load_mixture, write_preview

LORA_TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "embed_tokens", "lm_head")


@dataclass(frozen=True)
class ModelConfig:
    """The [model] table of a recipe. `pretrained` and `tokenizer` are each a run folder, a model folder or a Hub id."""

    pretrained: str | None = None  # the world model to fine-tune; None trains a new transformer
    tokenizer: str | None = None  # defaults to the pretrained model's
    context_frames: int | None = None  # set it to use fewer context frames than the tokenizer was trained with
    dropout: float = 0.1
    actions: bool = True  # condition on actions, if the data has them
    decoding: Literal["autoregressive", "maskgit"] | None = None  # default: the pretrained model's, or autoregressive
    passes: int = 4  # MaskGIT's forward passes per frame, when sampling
    llama: dict[str, Any] = field(default_factory=dict)  # the transformer's sizes: the fields of LlamaConfig
    # Corrupt the inputs, so that the model learns to recover from its mistakes (mistakes.py).
    own_samples: float = 0.0  # the fraction of the input frames that are replaced by its own samples
    random_codes: float = 0.0  # up to this fraction of a clip's input codes are replaced by random ones
    states: bool | None = None  # read and predict the robot's own state. Default: if the pretrained model does

    def __post_init__(self) -> None:
        require(self, 0, "dropout", maximum=0.9)  # the number before the field names is their minimum
        require(self, 0, "own_samples", "random_codes", maximum=1)
        require(self, 1, "context_frames", "passes", maximum=1024)
        if not (self.pretrained or self.tokenizer):
            raise ValueError("pretrained or model.tokenizer must be set, to a run folder, a model folder or a Hub id")


@dataclass(frozen=True)
class LossConfig:
    """The weights of the losses that are added to the tokens' cross-entropy. A head whose weight is 0 is not built."""

    reward: float = 1.0  # the squared error of a head that predicts each step's reward
    action_recon: float = 0.0  # the squared error of a head that recovers the input action from the hidden states
    code_distance: float = 0.0  # the expected distance from the predicted code to the true one; see token_distances
    termination: float = 1.0  # the cross-entropy of a head that predicts the steps that end the task, if any do
    sparse_rewards: bool = False  # whether `reward` is multiplied up for rewards that are rare or small
    state: float = 1.0  # the error of the state's predicted change, with model.states

    def __post_init__(self) -> None:
        require(self, 0, "reward", "action_recon", "code_distance", "termination", "state")


@dataclass(frozen=True)
class Config:
    """A whole recipe. Each field is a table of the TOML file."""

    data: DataConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)


class Task(VideoTask):
    """Builds the model and the data of a recipe, and computes the loss."""

    config: Config
    model: Dynamics
    examples: Examples

    def __init__(self, config: Config, device: torch.device, history: History | None = None) -> None:
        super().__init__(config, device, history)
        self.base: Path | None = None  # the folder of the pretrained model, when fine-tuning
        if config.model.pretrained:
            self.base = files.find(config.model.pretrained)
            # Unless the recipe says, slide if the base model does. A goal-conditioned model (data.goal) can't.
            if config.data.sliding is None and not config.data.goal:
                base_slides = files.load_metadata(self.base).overlap > 0
                config = replace(config, data=replace(config.data, sliding=base_slides))
        self.config = config

        # 1. The frozen tokenizer. It decides the vocabulary, and which tokens stand where in a sequence.
        self.tokenizer = self._load_tokenizer()
        self.layout = TokenLayout.of(self.tokenizer.config)
        self.goal_cost = None
        if self.base is not None and not config.model.tokenizer:  # the codes keep their meaning, so it still holds
            self.goal_cost = files.load_goal_cost(self.base, self.layout)
        self.given_frames = self.layout.context_frames if config.data.sliding else 0
        self.scoring = load_scoring(config.validation, config.data.clip_frames, self.tokenizer, device)  # LPIPS, FVD

        # 2. The transformer. Its heads depend on which actions, rewards and endings the data has.
        llama_config, pretrained = self._load_architecture()
        self.mixture = load_mixture(config.data, self.tokenizer.config, config.loss.termination > 0, history)
        self.model, self.metadata = self._build_model(llama_config, pretrained, history)
        if self.base is not None and not config.model.tokenizer:  # a tokenizer that was tuned to the cameras may differ
            check_cameras(self.mixture, files.load_metadata(self.base).datasets, config.model.pretrained)
        # If lora.rank is set, this freezes the LLaMA and adds LoRA to it. The heads still train in full.
        self.lora = adapt(self.model.llm, config.lora, LORA_TARGETS, config.model.pretrained, is_adapter(self.base))
        self.base_hashes: dict[str, str] = {}  # taken now, since the base may change before the adapter is saved
        if self.lora.rank and self.base:
            self.base_hashes = files.base_hashes(self.base, files.TRANSFORMER)
            if not config.model.tokenizer:
                self.base_hashes |= files.base_hashes(self.base, files.TOKENIZER)

        # 3. What the trainer needs to know.
        self.blocks = list(self.model.llm.model.layers)  # the units of FSDP sharding and activation checkpointing
        self.frozen_files = [files.TOKENIZER]  # the same in every export, so checkpoints share one copy
        self.inputs = {  # hashes that must be the same when a run resumes
            **self.mixture.hashes(),
            "tokenizer weights": digest(self.tokenizer.state_dict()),
        }
        self.history = self.mixture.history() | {"units": units_of(self.metadata.datasets)}

        # 4. What `losses` needs.
        self.tokenizer.to(device)
        self.fast_tokenizer = accelerate(self.tokenizer)
        self.distances: Tensor | None = None
        if config.loss.code_distance:
            self.distances = token_distances(self.tokenizer, self.layout)
        self.ending_weight = ending_weight(self.mixture)  # the termination loss's weight on the positive class
        self.loss_weights = {
            "token_loss": 1.0,
            "reward_loss": config.loss.reward,
            "termination_loss": config.loss.termination,
            "state_loss": config.loss.state,
            "action_recon_loss": config.loss.action_recon,
            "code_distance_loss": config.loss.code_distance,
        }
        if config.loss.sparse_rewards:
            self.loss_weights["reward_loss"] *= reward_weight(self.mixture)

        # 5. The source of batches.
        self.examples = self._build_examples()

    def _load_tokenizer(self) -> CompressiveVQ:
        """Load the tokenizer that the recipe names, or else the pretrained model's."""
        config = self.config.model
        folder = self.base
        if config.tokenizer:
            folder = files.find(config.tokenizer)
        assert folder is not None  # ModelConfig requires one of the two
        return files.load_tokenizer(folder, context_frames=config.context_frames)

    def _load_architecture(self) -> tuple[LlamaConfig, Dynamics | None]:
        """Return the transformer's sizes, and the pretrained transformer that they come from, if there is one."""
        sizes = self.config.model.llama
        if "vocab_size" in sizes:
            raise InputError("model.llama.vocab_size follows from the tokenizer. Remove the key.")
        if self.base is None:
            llama_config = build(LlamaConfig, sizes | {"vocab_size": self.layout.vocab_size}, "model.llama")
            return llama_config, None
        pretrained = files.load_dynamics(self.base, self.layout)
        check_architecture(sizes, pretrained.llm.config, "model.llama")  # the recipe may not ask for other sizes
        return pretrained.llm.config, pretrained

    def _build_model(
        self, llama_config: LlamaConfig, pretrained: Dynamics | None, history: History | None
    ) -> tuple[Dynamics, Metadata]:
        """Return the model to train, and the metadata that is saved with it and says how to run it.

        The model is built anew even when fine-tuning, because the new data may need other heads.
        """
        config = self.config
        old_metadata = Metadata()
        old_action_inputs = 0
        if self.base is not None and pretrained is not None:
            old_metadata = files.load_metadata(self.base)
            old_action_inputs = pretrained.action_size

        # Give each data set a slice of the action layer's inputs. `kept` lists those that reuse pretrained weights.
        datasets, action_inputs, kept = action_spaces(
            self.mixture, config.model.actions, old_metadata.datasets, old_action_inputs
        )
        with_states = config.model.states
        if with_states is None:
            with_states = pretrained is not None and pretrained.state_size > 0
        state_inputs = 0
        kept_states: Kept = []
        if with_states:
            datasets, state_inputs, kept_states = state_spaces(self.mixture, datasets, old_metadata.datasets)
        if history and "units" in history:  # a resumed run's weights expect those, whatever episodes were added
            datasets = with_units(datasets, history["units"])
        has_rewards = any(info.rewards for info in datasets.values())
        has_endings = any(info.terminations for info in datasets.values())

        decoding = config.model.decoding or old_metadata.decoding

        def make_model() -> Dynamics:
            return dynamics_class(Metadata(decoding=decoding))(
                llama_config,
                self.layout,
                action_size=action_inputs,
                reward=has_rewards and config.loss.reward > 0,
                action_recon=action_inputs > 0 and config.loss.action_recon > 0,
                dropout=config.model.dropout,
                termination=has_endings and config.loss.termination > 0,
                state_size=state_inputs,
            )

        model = new_model(make_model, "model.llama")  # refuses absurd sizes before it allocates any memory
        if pretrained is None:
            embed_codebooks(model, self.tokenizer)
        else:
            inherit(model, pretrained, kept)
            inherit_states(model, pretrained, kept_states, kept)

        horizon = config.data.clip_frames - self.layout.context_frames  # the predicted frames of a clip
        overlap = 0
        if config.data.sliding:
            # A rollout's next window begins with the last `overlap` frames of the one before: the C given ones, and up
            # to 2 more to show how things move. Each leaves less room for new frames, so a short horizon gets fewer.
            overlap = self.given_frames + min(2, horizon // 4)
        metadata = Metadata(
            horizon=horizon,
            overlap=overlap,
            goal_conditioned=config.data.goal,
            decoding=decoding,
            passes=config.model.passes,
            reward_transform="symlog",  # the head predicts sign(r)·log(1 + |r|); see Batch.rewards
            datasets=datasets,
        )
        return model, metadata

    def _build_examples(self) -> Examples:
        """Return the training examples, with their tokens cached on disk if that will save time."""
        data = self.config.data
        train = self.config.train
        masked_codes = 0
        if self.metadata.decoding == "maskgit":
            masked_codes = self.layout.frame_tokens
        examples = Examples(
            self.mixture,
            self.metadata.datasets,
            context=self.layout.context_frames,
            action_inputs=self.model.action_size,
            masked_codes=masked_codes,
            state_inputs=self.model.state_size,
        )
        model = self.config.model
        if model.own_samples or model.random_codes:
            examples.mistakes = Mistakes(model.own_samples, model.random_codes, self.layout.frame_tokens)

        # A cache helps only if clips are seen more than once, and augmentation would change their tokens each time.
        clips_seen = train.total_steps(len(self.mixture)) * train.batch_size
        if data.cache_tokens and clips_seen > len(self.mixture) and data.augment == "none":
            examples.caches = fill_caches(self.mixture, self.tokenizer, self.tokenize)
        return examples

    @torch.no_grad()
    def tokenize(self, clips: Tensor) -> Tensor:
        """Return the token ids [B, L] of the frames `clips` [B, C + F, 3, H, W], which are in 0..1."""
        # A rollout tokenizes in float32. Mixed precision would choose slightly different codes to train on.
        with torch.autocast(self.device.type, enabled=False):
            return tokenize(self.fast_tokenizer, clips.to(self.device))

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """Return the total to minimise, under "loss", and its unweighted terms for the log.

        In training, `model` is `self.model` inside any wrappers such as DDP, so it is only used for the forward pass.
        """
        ids = batch.clips  # [B, L], if the tokens were cached
        if batch.clips.dtype == torch.uint8:
            ids = self.tokenize(as_floats(batch.clips))

        inputs = ids  # the targets are always the true `ids`
        if batch.mistakes is not None:
            inputs = self._with_mistakes(model, ids, batch.actions, batch.mistakes)
        is_masked = batch.masked.numel() > 0
        prediction = model(inputs, batch.actions, batch.masked) if is_masked else model(inputs, batch.actions)
        terms = self.model.losses(
            prediction,
            ids,
            batch.actions,
            batch.rewards,
            batch.endings,
            batch.state_changes,
            given_frames=self.given_frames,
            ending_weight=self.ending_weight,
            distances=self.distances,
        )
        weighted = [self.loss_weights[name] * term for name, term in terms.items()]
        return {"loss": torch.stack(weighted).sum(), **terms}

    def _with_mistakes(self, model: Any, ids: Tensor, actions: Tensor, noise: Tensor) -> Tensor:
        """Return `ids` [B, L] with the model's own samples, and random codes, chosen by `Mistakes.choose`'s `noise`."""
        if self.config.model.own_samples:
            maskgit = self.metadata.decoding == "maskgit"
            ids = with_own_samples(model, self.layout, ids, actions, noise[..., 0], self.given_frames, maskgit)
        return with_random_codes(self.layout, ids, noise[..., 1])

    def preview(self, picture: Path) -> None:
        """Write an image of a few training clips to `picture`. The training loop calls this before the first step."""
        write_preview(self.mixture, self.layout.context_frames, picture)

    def validate(self, model: Dynamics, picture: Path) -> dict[str, float]:
        """Return the losses and the rollout scores (PSNR, SSIM) of held-out clips, and write a GIF of some rollouts.

        `model` is an unwrapped copy of `self.model`, with the EMA weights if the run keeps any. It is safe to change.
        """
        merge_lora(model)

        def losses_of(name: str, clips: Clips, indices: list[int], rng: np.random.Generator) -> dict[str, Tensor]:
            if self.given_frames:
                clips = SlidingClips(clips, self.layout.context_frames)
            batch = self.examples.batch_of(clips.stored(indices), name, clips, indices, rng)
            return self.losses(model, moved(batch, self.device))

        losses = validation_losses(losses_of, self.mixture, self.config.train)
        self.warnings = []
        scores = validation_rollouts(
            self.tokenizer, model, self.metadata, self.mixture, picture, self.scoring, self.warnings
        )
        return losses | scores

    def export(self, model: Dynamics, folder: Path) -> None:
        """Save the world model to `folder`/model, from a copy like `validate`'s. A LoRA run also saves its adapter."""
        if self.export_adapter(model, folder):
            merge_lora(model)
        assert self.metadata.horizon is not None
        self._save_tokenizer(folder / "model")
        files.save_dynamics(folder / "model", model, self.metadata.horizon)
        files.save_metadata(folder / "model", self.metadata)
        if self.goal_cost is not None:
            files.save_goal_cost(folder / "model", self.goal_cost)

    def export_adapter(self, model: Dynamics, folder: Path) -> bool:
        """Save a LoRA run's adapter to `folder`/adapter, and return whether this run has one."""
        if not self.lora.rank or self.base is None:
            return False
        adapter_folder = folder / "adapter"
        base = base_name(self.config.model.pretrained or "", self.base)
        write_adapter(adapter_folder, model, self.lora, base, prefix="llm.")
        record_base(adapter_folder, self.base_hashes)
        # The adapter needs the tokenizer's weights only if they aren't the base model's.
        has_own_tokenizer = bool(self.config.model.tokenizer)
        self._save_tokenizer(adapter_folder, weights=has_own_tokenizer)
        files.save_metadata(adapter_folder, self.metadata)
        return True

    def _save_tokenizer(self, folder: Path, weights: bool = True) -> None:
        is_linked = (folder / files.TOKENIZER).exists()  # from the previous checkpoint, as one of `frozen_files`
        files.save_tokenizer(folder, self.tokenizer, weights=weights and not is_linked)
