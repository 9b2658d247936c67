"""`WorldModel`: load a tokenizer and a dynamics transformer, and predict video from frames and actions.

The tokenizer (models/compressive_vq.py) turns frames into codes, which are indices into a codebook, and back. The
transformer (models/dynamics.py) predicts the next frame's codes. A prediction starts from a few real frames, the
context. `start` returns a `State` (state.py) that advances one frame per `step`, and `rollout` is a loop over that.
This file checks arguments and holds the weights; the state does the generating.

Callers use the data's own units: pixels are floats in 0..1, and actions, rewards and states are as in the episodes.

Shapes: B contexts, S samples of each, C context frames, F future frames, N codes per frame, A action size,
D the size of the robot's state, H×W pixels, L tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..arguments import as_tensor, checked_count, seeded_rngs
from ..devices import checked_device, checked_dtype
from ..formats import upload
from ..formats.schema import build
from ..messages import InputError
from ..models.compressive_vq import CompressiveVQ
from ..models.dynamics import Dynamics, Sampler, TokenLayout
from ..models.goal_cost import GoalCost
from ..models.lora import merged_copy
from ..models.masked_sampler import MaskedSampler
from ..precision import check_can_save, check_quantize
from . import fast, ivideogpt, low_precision, saving
from .codec import Codec
from .inputs import (
    MAX_ROWS,
    Inputs,
    check_output_size,
    checked_codes,
    checked_context,
    checked_temperature,
    chosen_dataset,
    rollout_size,
)
from .ivideogpt import Metadata
from .state import Sampling, State, Step


class RolloutTuple(NamedTuple):
    frames: Tensor | None  # [B, S, F, 3, H, W] in 0..1, or None if not decoded
    codes: Tensor  # [B, S, F, N] indices into the tokenizer's codebook for future frames
    rewards: Tensor | None  # [B, S, F], or None if the model predicts none


class Rollout(RolloutTuple):
    """Unpacks to frames, codes and rewards. Anything else is an attribute, so that it always unpacks to three."""

    terminated: Tensor | None = None  # [B, S, F] the probability that each step ended the task, if it is predicted
    states: Tensor | None = None  # [B, S, F, D] the robot's state at each frame, if it is predicted


def stacked(steps: Sequence[Step]) -> Rollout:
    """Stack F steps into a rollout, along a new time dimension."""

    def over_time(values: list[Any]) -> Any:
        return None if values[0] is None else torch.stack(values, dim=2)

    rollout = Rollout(
        frames=over_time([step.frames for step in steps]),
        codes=over_time([step.codes for step in steps]),
        rewards=over_time([step.rewards for step in steps]),
    )
    rollout.terminated = over_time([step.terminated for step in steps])
    rollout.states = over_time([step.states for step in steps])
    return rollout


class InferenceCopies(NamedTuple):
    """What `WorldModel.codec_and_sampler` has built, and what from."""

    codec: Codec
    sampler: Sampler
    source: tuple[CompressiveVQ, Dynamics, bool]
    watch: fast.WeightWatch


def refuse_training(module: nn.Module, inputs: Any) -> None:
    """A forward pre-hook for the parts of a quantised model."""
    if module.training or torch.is_grad_enabled():
        raise InputError("a quantised model can't be trained. Load it without quantize, or use torch.no_grad().")


class WorldModel:
    """`metadata` is what training recorded, in nanovwm.json. `dataset` and `tuned` are as in `from_pretrained`."""

    # `from_pretrained` sets these, which choose the inference copies of low_precision.py.
    quantize: str | None = None
    decoder_dtype = torch.float32

    def __init__(
        self,
        tokenizer: CompressiveVQ,
        dynamics: Dynamics,
        metadata: Metadata,
        dataset: str | None = None,
        tuned: bool = True,
    ) -> None:
        self.tokenizer = tokenizer
        self.dynamics = dynamics
        self.metadata = metadata
        self.goal_cost: GoalCost | None = None  # if it has one, `plan(goal=)` uses it in place of pixel differences
        self.tuned = tuned
        self.context_frames = tokenizer.config.context_length
        self.frame_size = tokenizer.config.frame_size  # (H, W). Several cameras' views share the height equally
        # The horizon is how many frames a training clip predicts, and so how many fit in one KV cache before it is
        # rebuilt. Published checkpoints don't record it.
        self.horizon = metadata.horizon or max(ivideogpt.PUBLISHED_CLIP_FRAMES - self.context_frames, 1)

        # A model trained on several data sets has action units for each, and runs as the one named `dataset`.
        # `self.dataset` is that one's record, and `action_size` is the size of its actions as a caller gives them.
        self.dataset, self.action_size = chosen_dataset(metadata, dataset, dynamics.action_size)
        self.state_size = self.dataset.state_size  # D, or 0 if the model doesn't read the robot's state
        if bool(self.state_size) != bool(dynamics.state_size) or self.dataset.state_columns.stop > dynamics.state_size:
            raise InputError(f"nanovwm.json's states don't fit the model's state head, of size {dynamics.state_size}")
        # A sliding model (window.py) carries `overlap` frames into each new KV cache. For other models it is 0.
        if 0 < metadata.overlap < self.context_frames:
            raise InputError(f"nanovwm.json's overlap must be 0, or at least the {self.context_frames} context frames")
        self._built: InferenceCopies | None = None

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        device: str | torch.device = "cpu",
        *,
        dtype: str | torch.dtype | None = None,
        horizon: int | None = None,
        dataset: str | None = None,
        passes: int | None = None,
        confidence_noise: float | None = None,
        tuned: bool = True,
        quantize: str | None = None,
    ) -> Self:
        """Load a model folder, a run folder or a Hub id.

        `dtype` is the transformer's: bfloat16 on a GPU that has it, else float32. Asking for bfloat16 also
        decodes frames in it. The tokenizer's own weights, and encoding, stay in float32.
        `horizon` is how many frames are predicted before the KV cache is rebuilt (see sequence.py).
        `dataset` names the data set whose actions the model will be given, if it was trained on several.
        `passes` per frame and `confidence_noise` (on the order of unmasking) override those of a MaskGIT model.
        `tuned=False` runs the reference modules in place of the faster inference copies of fast.py.
        `quantize="int8"` runs the transformer and the decoders in int8, on a CPU. Such a model is for inference only.
        """
        device = checked_device(device)
        check_quantize(quantize, dtype, device, tuned)
        is_default_dtype = dtype is None
        dtype = checked_dtype(dtype, device)
        folder = ivideogpt.find(source)
        metadata = ivideogpt.load_metadata(folder)
        if horizon is not None:
            horizon = checked_count(horizon, "horizon", ivideogpt.MAX_HORIZON)
        maskgit_options = {"passes": passes, "confidence_noise": confidence_noise}
        overrides = {key: value for key, value in maskgit_options.items() if value is not None}
        if overrides:
            if metadata.decoding != "maskgit":
                raise InputError(f"{source} draws one code at a time, so it has no passes or confidence noise to set")
            metadata = build(Metadata, asdict(metadata) | overrides)  # `build` checks their types and ranges

        # `codec_and_sampler` reads the weights' version counters, which tensors made in inference mode lack.
        with torch.inference_mode(False):
            tokenizer = ivideogpt.load_tokenizer(folder).to(device)
            dynamics = ivideogpt.load_dynamics(folder, TokenLayout.of(tokenizer.config))
            dynamics.to(device, dtype)
        model = cls(tokenizer, dynamics, metadata, dataset, tuned)
        goal_cost = ivideogpt.load_goal_cost(folder, dynamics.layout)
        if goal_cost is not None:
            model.goal_cost = goal_cost.to(device)
        model.horizon = horizon or model.horizon  # `metadata` keeps any recorded one, and that is what gets saved
        if quantize is not None:
            model.quantize = quantize
            tokenizer.register_forward_pre_hook(refuse_training)
            dynamics.register_forward_pre_hook(refuse_training)
        elif dtype == torch.bfloat16 and not is_default_dtype:
            model.decoder_dtype = dtype
        return model

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the model in iVideoGPT's layout, which `from_pretrained` reads. A failed save changes nothing."""
        check_can_save(self.quantize)
        horizon = self.metadata.horizon or self.horizon
        saving.save(Path(folder).expanduser(), self.tokenizer, self.dynamics, self.metadata, horizon, self.goal_cost)

    def push_to_hub(self, repo_id: str, *, private: bool = True, token: str | None = None) -> str:
        """Upload the model and a model card to the Hugging Face Hub, and return the commit's URL."""
        check_can_save(self.quantize)
        card = saving.card(self.tokenizer, self.dynamics, self.metadata)
        return upload.push(repo_id, self.save_pretrained, card, private, token)

    @property
    def resolution(self) -> int:
        """The side of a square model's frames."""
        H, W = self.frame_size
        if H != W:
            raise InputError(f"this needs square frames, and the model's frame_size is {H} high and {W} wide")
        return H

    @property
    def device(self) -> torch.device:
        return self.dynamics.llm.model.norm.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.dynamics.llm.model.norm.weight.dtype

    @property
    def action_range(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest action [A] of the training data; -1 and 1 if the model doesn't record them."""
        if self.dataset.action_low:
            return torch.tensor(self.dataset.action_low), torch.tensor(self.dataset.action_high)
        ones = torch.ones(self.action_size)
        if self.dataset.action_choices:  # discrete actions are the integers from 0
            return 0 * ones, (self.dataset.action_choices - 1) * ones
        return -ones, ones

    @property
    def predicts_rewards(self) -> bool:
        return self.dynamics.reward_linear is not None and self.dataset.rewards

    @property
    def predicts_termination(self) -> bool:
        return self.dynamics.termination_linear is not None and self.dataset.terminations

    @property
    def inputs(self) -> Inputs:
        """The checks on frames, actions and robot states. `State`, planners and environments use them too."""
        action_inputs = self.dynamics.action_size  # more than A for one-hot actions, or with several data sets
        return Inputs(
            self.frame_size,
            self.action_size,
            action_inputs,
            self.dataset,
            self.device,
            self.dtype,
            self.dynamics.state_size,
        )

    def codec_and_sampler(self, thorough: bool = True) -> tuple[Codec, Sampler]:
        """Return the codec, which runs the tokenizer, and the sampler, which runs the transformer.

        Their fast paths hold repacked copies of the weights, so they are rebuilt whenever the weights have changed.
        A `thorough` check reads every weight. The quick one reads version counters and a few values of each, so it can
        miss a small write through `.data`.
        """
        built = self._built
        source = (self.tokenizer, self.dynamics, self.tuned)
        if built and built.source == source and built.watch.unchanged(thorough):
            return built.codec, built.sampler
        del built
        self._built = None  # free the old copies before making new ones

        tokenizer = merged_copy(self.tokenizer)  # with any LoRA folded in, once and not at every step
        dynamics = merged_copy(self.dynamics)
        sampler = Sampler(dynamics)
        if self.metadata.decoding == "maskgit":
            sampler = MaskedSampler(dynamics, self.metadata.passes, self.metadata.confidence_noise)
        if self.tuned and self.quantize == "int8":
            tokenizer, sampler = low_precision.int8_copies(tokenizer, sampler)
        elif self.tuned and self.decoder_dtype == self.dtype == torch.bfloat16:
            tokenizer, sampler = low_precision.bfloat16_copies(tokenizer, sampler)
        elif self.tuned:
            tokenizer = fast.fast_tokenizer(tokenizer)
            sampler = fast.fast_sampler(sampler)
        codec = Codec(tokenizer)
        watch = fast.WeightWatch(self.tokenizer, self.dynamics)
        self._built = InferenceCopies(codec, sampler, source, watch)
        return codec, sampler

    def __getstate__(self) -> dict[str, Any]:
        """For pickle and deepcopy. Repacked weights can't be pickled, so a copy builds its own."""
        return vars(self) | {"_built": None}

    def start(
        self,
        context: Any,
        samples: int = 1,
        temperature: float = 1.0,
        top_k: int | None = 100,
        seed: int | Sequence[int] = 0,
        goal: Any = None,
        states: Any = None,
    ) -> State:
        """Return a state that holds `samples` independent futures of each of `context` [B, C, 3, H, W].

        `temperature=0` is greedy. `top_k` keeps only that many of the likeliest codes, and None or 0 keeps all.
        `seed` is one integer, or one per context; then a context's samples don't depend on the rest of the batch.
        `goal` [B, 3, H, W] is for a goal-conditioned model. It permanently takes the first context frame's place,
        so `context` then has C - 1 frames.
        `states` [B, C, D] are the robot's own at the context frames, for a model trained with model.states.
        """
        return self._start(context, samples, temperature, top_k, seed, goal, states, self.horizon)

    def rollout(
        self,
        context: Any,
        actions: Any = None,
        *,
        frames: int | None = None,
        samples: int | None = None,
        temperature: float = 1.0,
        top_k: int | None = 100,
        seed: int | Sequence[int] = 0,
        decode: bool = True,
        goal: Any = None,
        states: Any = None,
    ) -> Rollout:
        """Predict F frames: `start`, then one `step` for each of `actions`.

        `actions` are [B, F, A], or [B, S, F, A] to give each sample its own. A model without actions takes `frames=F`.
        `decode=False` returns only codes and rewards, which is faster.
        """
        context = checked_context(context)
        actions = self.inputs.actions(actions)
        frames, samples = rollout_size(context, actions, frames, samples)
        if decode:
            batch = math.prod(context.shape[:1])  # 1 for a scalar: the context's shape is not checked yet
            check_output_size(batch * samples * frames, self.frame_size)

        horizon = min(self.horizon, frames)  # a short rollout needs only a short KV cache
        state = self._start(context, samples, temperature, top_k, seed, goal, states, horizon)
        steps = []
        for t in range(frames):
            action = None if actions is None else actions[..., t, :]
            steps.append(state.step(action, decode))
        return stacked(steps)

    @torch.no_grad()
    def _start(
        self,
        context: Any,
        samples: int,
        temperature: float,
        top_k: int | None,
        seed: Any,
        goal: Any,
        states: Any,
        horizon: int,
    ) -> State:
        """Check the arguments of `start`, and return a state whose KV cache has room for `horizon` frames."""
        context = checked_context(context)
        if goal is None:
            if self.metadata.goal_conditioned:
                raise InputError("this model was trained to reach a goal. Give goal= [B, 3, H, W], or --goal.")
            context = self.inputs.pixels(context, "context", "B", self.context_frames)
        else:
            if self.metadata.overlap:  # a published model may take a goal without recording it, but no sliding one does
                raise InputError("this model was not trained to reach a goal. To plan towards one, see plan(goal=).")
            if self.context_frames < 2:
                raise InputError("this model has one context frame, so it has no place for a goal")
            context = self.inputs.pixels(context, "context", "B", self.context_frames - 1)
            goal = self.inputs.pixels(goal, "goal", len(context))
            context = torch.cat([goal[:, None], context], dim=1)

        real_frames = self.context_frames if goal is None else self.context_frames - 1
        states = self.inputs.states(states, "states", len(context), real_frames)
        samples = checked_count(samples, "samples", MAX_ROWS // len(context))  # the limit is on B·S
        temperature = checked_temperature(temperature)
        if top_k is not None:
            top_k = checked_count(top_k, "top_k", 1 << 30, least=0)
        sampling = Sampling(samples, temperature, top_k, seeded_rngs(seed, len(context)))
        return State(self, context, sampling, horizon, has_goal=goal is not None, states=states)

    @torch.no_grad()
    def tokenize(self, clip: Any) -> Tensor:
        """Return the token ids [B, L] of `clip` [B, C + F, 3, H, W], laid out as models/dynamics.py describes."""
        clip = self.inputs.pixels(clip, "clip", "B", "T")
        if clip.shape[1] < self.context_frames:
            raise InputError(f"clip is too short: it has {clip.shape[1]} of the {self.context_frames} context frames")
        codec, _ = self.codec_and_sampler()
        context_codes, future_codes = codec.encode(clip)
        return self.dynamics.layout.join(context_codes, future_codes)

    @torch.no_grad()
    def detokenize(self, ids: Any) -> Tensor:
        """Return the clip [B, C + F, 3, H, W] that token ids [B, L] stand for."""
        ids = as_tensor(ids, "ids").to(self.device)
        context_codes, future_codes = checked_codes(ids, self.dynamics.layout)
        codec, _ = self.codec_and_sampler()
        return codec.decode(context_codes, future_codes)
