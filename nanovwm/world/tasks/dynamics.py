"""The training task of the dynamics model: the transformer that predicts a video's next frame, given an action.

This is the second stage of training. The tokenizer (tokenizer.py, beside this file) is trained first, and frozen here.
It turns each frame of a clip into discrete codes, and a LLaMA learns next-token prediction on the sequence

    [context codes] sep [N codes of future frame 1] sep [N codes of future frame 2] ...

where the action that leads to a frame is added to the embedding of the separator before it. With MaskGIT decoding, the
model learns to fill in randomly masked codes instead. models/dynamics.py has the model and the token layout.

The file follows the data: `Config` holds the recipe, `Examples.load` makes a `Batch`, and `Task.losses` turns that into
a loss. training/trainer.py calls them, and owns the optimizer, mixed precision and distributed training.

Shapes: B clips, C context frames, F future frames, N codes per future frame, L tokens per clip, A inputs of the action
layer, H and W the height and width of a frame.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...formats.adapters import is_adapter, write_adapter
from ...formats.pictures import as_floats
from ...formats.schema import build, require
from ...formats.weights import digest, new_model
from ...messages import InputError
from ...models.compressive_vq import CompressiveVQ
from ...models.dynamics import Dynamics, TokenLayout
from ...models.llama import LlamaConfig
from ...models.lora import LoRAConfig, merge_lora
from ...models.maskgit import cosine_mask
from ...training.config import TrainConfig
from ...training.pretrained import adapt, base_name, check_architecture
from ...training.trainer import moved
from .. import ivideogpt
from ..codec import Codec
from ..data.clips import Clips
from ..data.config import DataConfig
from ..data.datasets import Mixture
from ..data.token_cache import TokenCache
from ..fast import fast_tokenizer
from ..ivideogpt import DatasetInfo, Metadata
from ..model import WorldModel
from ..units import normalise, symlog
from .heads import action_spaces, inherit
from .validation import validation_losses, validation_rollouts
from .video import load_mixture, write_preview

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

    def __post_init__(self) -> None:
        require(self, 0, "dropout", maximum=0.9)  # the number before the field names is their minimum
        require(self, 1, "context_frames", "passes", maximum=1024)
        if not (self.pretrained or self.tokenizer):
            raise ValueError("pretrained or model.tokenizer must be set, to a run folder, a model folder or a Hub id")


@dataclass(frozen=True)
class LossConfig:
    """The weights of the losses that are added to the tokens' cross-entropy. A head whose weight is 0 is not built."""

    reward: float = 1.0  # the squared error of a head that predicts each step's reward
    action_recon: float = 0.0  # the squared error of a head that recovers the input action from the hidden states
    code_distance: float = 0.0  # the expected distance from the predicted code to the true one; see token_distances

    def __post_init__(self) -> None:
        require(self, 0, "reward", "action_recon", "code_distance")


@dataclass(frozen=True)
class Config:
    """A whole recipe. Each field is a table of the TOML file."""

    data: DataConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    train: TrainConfig = field(default_factory=TrainConfig)


class Batch(NamedTuple):
    clips: Tensor  # token ids [B, L] if they are cached on disk, or else uint8 frames [B, C + F, H, W, 3]
    actions: Tensor  # [B, F, A]: the normalised action that leads to each future frame
    rewards: Tensor  # [B, F], compressed by symlog(r) = sign(r)·log(1 + |r|); NaN if the data set has no rewards
    masked: Tensor  # bool [B, F, N]: the codes that MaskGIT masks. It is empty, [B, F, 0], for an autoregressive model


@dataclass
class Examples:
    """Loads training batches on the CPU. It holds no model, because it is copied into the data loader's workers."""

    mixture: Mixture  # one data set, or several that are sampled by weight
    datasets: dict[str, DatasetInfo]  # by data set name: how its actions are normalised
    context: int  # C
    action_inputs: int  # A
    masked_codes: int = 0  # N for MaskGIT, and 0 for an autoregressive model
    caches: dict[str, TokenCache] = field(default_factory=dict)  # by data set name; empty if tokens aren't cached

    def __len__(self) -> int:
        return len(self.mixture)

    def load(self, indices: list[int], rngs: list[np.random.Generator]) -> tuple[Batch, int]:
        """Return the batch of the examples `indices`, and its weight among the micro-batches of a step.

        Each example has its own RNG, so it comes out the same however a step is split over processes and workers.
        """
        clips = []
        actions = []
        rewards = []
        masked = []
        for index, rng in zip(indices, rngs, strict=True):
            dataset, clip_index = self.mixture.draw(index, rng)
            if self.caches:
                clip = self.caches[dataset.name].read([clip_index])[0]  # [L]
            else:
                clip = self.mixture.clip(dataset, clip_index, rng)  # [C + F, H, W, 3], augmented if the recipe asks
            clip_actions, clip_rewards, clip_masked = self.steps(dataset.name, dataset.train, [clip_index], rng)
            clips.append(clip)
            actions.append(clip_actions)
            rewards.append(clip_rewards)
            masked.append(clip_masked)
        batch = Batch(torch.stack(clips), torch.cat(actions), torch.cat(rewards), torch.cat(masked))
        return batch, len(indices)  # all clips have the same number of tokens, so each weighs the same

    def steps(self, name: str, clips: Clips, indices: list[int], rng: np.random.Generator) -> tuple[Tensor, ...]:
        """Return `Batch.actions`, `Batch.rewards` and `Batch.masked` for the clips `indices` of the data set `name`.

        A step here is an environment step: the transition from one frame to the next.
        """
        info = self.datasets[name]
        num_clips = len(indices)
        num_steps = clips.frames - 1  # C + F - 1
        actions, rewards = clips.steps(indices)  # [B, C + F - 1, action size] and [B, C + F - 1]; each may be None

        if actions is None or not info.action_size:
            actions = torch.zeros(num_clips, num_steps, 0)
        # Each data set has its own slice of the A inputs. This fills the other data sets' slices with zeros.
        actions = normalise(actions, info, self.action_inputs)  # [B, C + F - 1, A]

        if rewards is None:
            rewards = torch.full((num_clips, num_steps), torch.nan)  # the reward loss skips NaN
        rewards = symlog(rewards)

        masked = torch.zeros(num_clips, clips.frames - self.context, self.masked_codes, dtype=torch.bool)
        if self.masked_codes:
            generator = torch.Generator().manual_seed(int(rng.integers(1 << 62)))
            by_frame = masked.flatten(0, 1)  # [B·F, N]: each frame samples its own mask ratio
            masked = cosine_mask(by_frame, min_rate=0, generator=generator).view_as(masked)

        # Step t leads from frame t to frame t + 1, so step C - 1 is the one that leads to the first future frame.
        first_step = self.context - 1
        return actions[:, first_step:], rewards[:, first_step:], masked


class Task:
    """Builds the model and the data of a recipe, and computes the loss. It follows `Task` in training/trainer.py."""

    held_out = None  # `validate` does the scoring

    def __init__(self, config: Config, device: torch.device) -> None:
        self.config = config
        self.device = device
        self.base: Path | None = None  # the folder of the pretrained model, when fine-tuning
        if config.model.pretrained:
            self.base = ivideogpt.find(config.model.pretrained)

        # 1. The frozen tokenizer. It decides the vocabulary, and which tokens stand where in a sequence.
        self.tokenizer = self._load_tokenizer()
        self.layout = TokenLayout.of(self.tokenizer.config)

        # 2. The transformer. Its heads depend on which actions and rewards the data has.
        llama_config, pretrained = self._load_architecture()
        self.mixture = load_mixture(config.data, self.tokenizer.config)
        self.model, self.metadata = self._build_model(llama_config, pretrained)
        # If lora.rank is set, this freezes the LLaMA and adds LoRA to it. The heads still train in full.
        self.lora = adapt(self.model.llm, config.lora, LORA_TARGETS, config.model.pretrained, is_adapter(self.base))

        # 3. What the trainer needs to know.
        self.blocks = list(self.model.llm.model.layers)  # the units of FSDP sharding and activation checkpointing
        self.state: dict[str, Tensor] = {}  # other tensors to checkpoint: there are none
        self.inputs = {  # hashes that must be the same when a run resumes
            **self.mixture.hashes(),
            "tokenizer weights": digest(self.tokenizer.state_dict()),
        }

        # 4. What `losses` needs. The codec runs an inference copy of the tokenizer, a few frames at a time.
        self.tokenizer.to(device)
        self.codec = Codec(fast_tokenizer(self.tokenizer))
        self.distances: Tensor | None = None
        if config.loss.code_distance:
            self.distances = token_distances(self.tokenizer, self.layout)

        # 5. The source of batches.
        self.examples = self._build_examples()

    def _load_tokenizer(self) -> CompressiveVQ:
        """Load the tokenizer that the recipe names, or else the pretrained model's."""
        config = self.config.model
        folder = self.base
        if config.tokenizer:
            folder = ivideogpt.find(config.tokenizer)
        assert folder is not None  # ModelConfig requires one of the two
        return ivideogpt.load_tokenizer(folder, context_frames=config.context_frames)

    def _load_architecture(self) -> tuple[LlamaConfig, Dynamics | None]:
        """Return the transformer's sizes, and the pretrained transformer that they come from, if there is one."""
        sizes = self.config.model.llama
        if "vocab_size" in sizes:
            raise InputError("model.llama.vocab_size follows from the tokenizer. Remove the key.")
        if self.base is None:
            llama_config = build(LlamaConfig, sizes | {"vocab_size": self.layout.vocab_size}, "model.llama")
            return llama_config, None
        pretrained = ivideogpt.load_dynamics(self.base, self.layout)
        check_architecture(sizes, pretrained.llm.config, "model.llama")  # the recipe may not ask for other sizes
        return pretrained.llm.config, pretrained

    def _build_model(self, llama_config: LlamaConfig, pretrained: Dynamics | None) -> tuple[Dynamics, Metadata]:
        """Return the model to train, and the metadata that is saved with it and says how to run it.

        The model is built anew even when fine-tuning, because the new data may need other heads.
        """
        config = self.config
        old_metadata = Metadata()
        old_action_inputs = 0
        if self.base is not None and pretrained is not None:
            old_metadata = ivideogpt.load_metadata(self.base)
            old_action_inputs = pretrained.action_size

        # Give each data set a slice of the action layer's inputs. `kept` lists those that reuse pretrained weights.
        datasets, action_inputs, kept = action_spaces(
            self.mixture, config.model.actions, old_metadata.datasets, old_action_inputs
        )
        has_rewards = any(info.rewards for info in datasets.values())

        def make_model() -> Dynamics:
            return Dynamics(
                llama_config,
                self.layout,
                action_size=action_inputs,
                reward=has_rewards and config.loss.reward > 0,
                action_recon=action_inputs > 0 and config.loss.action_recon > 0,
                dropout=config.model.dropout,
            )

        model = new_model(make_model, "model.llama")  # refuses absurd sizes before it allocates any memory
        if pretrained is None:
            embed_codebooks(model, self.tokenizer)
        else:
            inherit(model, pretrained, kept)

        metadata = Metadata(
            horizon=config.data.clip_frames - self.layout.context_frames,  # F
            goal_conditioned=config.data.goal,
            decoding=config.model.decoding or old_metadata.decoding,
            passes=config.model.passes,
            reward_transform="symlog",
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
        )

        # A cache helps only if clips are seen more than once, and augmentation would change their tokens each time.
        clips_seen = train.total_steps(len(self.mixture)) * train.batch_size
        if data.cache_tokens and clips_seen > len(self.mixture) and data.augment == "none":
            examples.caches = self._fill_token_caches()
        return examples

    def _fill_token_caches(self) -> dict[str, TokenCache]:
        """Tokenize every training clip that an earlier run hasn't, and return each data set's cache by name."""
        data = self.config.data
        root = Path(data.cache).expanduser()
        tokenizer_key = f"{self.tokenizer.config} {self.inputs['tokenizer weights']}"
        tokens_per_clip = self.layout.length(data.clip_frames - self.layout.context_frames)  # L
        caches = {}
        for dataset in self.mixture.datasets:
            cache = TokenCache(root, dataset.train, tokenizer_key, tokens_per_clip)
            cache.fill(self.tokenize)
            caches[dataset.name] = cache
        return caches

    @torch.no_grad()
    def tokenize(self, clips: Tensor) -> Tensor:
        """Return the token ids [B, L] of the frames `clips` [B, C + F, 3, H, W], which are in 0..1."""
        # A rollout tokenizes in float32. Mixed precision would choose slightly different codes to train on.
        with torch.autocast(self.device.type, enabled=False):
            context_codes, future_codes = self.codec.encode(clips.to(self.device))
            return self.layout.join(context_codes, future_codes)

    def losses(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        """Return the total to minimise, under "loss", and its unweighted terms for the log.

        In training, `model` is `self.model` inside any wrappers such as DDP, so it is only used for the forward pass.
        """
        ids = batch.clips  # [B, L], if the tokens were cached
        if batch.clips.dtype == torch.uint8:
            ids = self.tokenize(as_floats(batch.clips))
        masked = None
        if batch.masked.numel() > 0:
            masked = batch.masked

        prediction = model(ids, batch.actions, masked)
        # The cross-entropy of the future frames' tokens, and the squared error of each head that the model has.
        terms = self.model.losses(prediction, ids, batch.actions, batch.rewards)

        if self.distances is not None:
            context_length = self.layout.length(frames=0)
            targets = ids[:, context_length + 1 :]  # [B, targets]: all that follows the first future frame's separator
            probs = prediction.logits.float().softmax(dim=-1)  # [B, targets, vocabulary]
            expected_distance = (probs * self.distances[targets]).sum(dim=-1)  # [B, targets]
            terms["code_distance_loss"] = prediction.mean(expected_distance)  # with MaskGIT, over the masked codes only

        weights = {
            "token_loss": 1.0,
            "reward_loss": self.config.loss.reward,
            "action_recon_loss": self.config.loss.action_recon,
            "code_distance_loss": self.config.loss.code_distance,
        }
        weighted = [weights[name] * term for name, term in terms.items()]
        return {"loss": torch.stack(weighted).sum(), **terms}

    def preview(self, picture: Path) -> None:
        """Write an image of a few training clips to `picture`. The training loop calls this before the first step."""
        write_preview(self.mixture, self.layout.context_frames, picture)

    def before_step(self, step: int, steps: int) -> None:
        """The trainer calls this before each optimizer step. This task has nothing to do then."""

    def validate(self, model: Dynamics, picture: Path) -> dict[str, float]:
        """Return the losses and the rollout scores (PSNR, SSIM) of held-out clips, and write a GIF of some rollouts.

        `model` is an unwrapped copy of `self.model`, with the EMA weights if the run keeps any. It is safe to change.
        """
        merge_lora(model)

        def losses_of(name: str, clips: Clips, indices: list[int], rng: np.random.Generator) -> dict[str, Tensor]:
            frames = clips.stored(indices)  # uint8 [B, C + F, H, W, 3]
            actions, rewards, masked = self.examples.steps(name, clips, indices, rng)
            batch = Batch(frames, actions, rewards, masked)
            return self.losses(model, moved(batch, self.device))

        losses = validation_losses(losses_of, self.mixture, self.config.train)
        scores = validation_rollouts(self.tokenizer, model, self.metadata, self.mixture, picture)
        return losses | scores

    def export(self, model: Dynamics, folder: Path) -> None:
        """Save the world model to `folder`/model, from a copy like `validate`'s. A LoRA run also saves its adapter."""
        if self.lora.rank and self.base:
            adapter_folder = folder / "adapter"
            base = base_name(self.config.model.pretrained or "", self.base)
            write_adapter(adapter_folder, model, self.lora, base, prefix="llm.")
            # The adapter needs the tokenizer's weights only if they aren't the base model's.
            has_own_tokenizer = bool(self.config.model.tokenizer)
            ivideogpt.save_tokenizer(adapter_folder, self.tokenizer, weights=has_own_tokenizer)
            ivideogpt.save_metadata(adapter_folder, self.metadata)
            merge_lora(model)
        any_dataset = self.mixture.datasets[0].name  # a WorldModel must pick one, but it saves the metadata of all
        world = WorldModel(self.tokenizer, model, self.metadata, any_dataset)
        world.save_pretrained(folder / "model")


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
