"""`WorldModel`: the `Simulator` of models/, with what a library adds to it.

That is four things: checks on every argument (checks.py), finding Hub ids, runs and adapters (files.py), saving
(saving.py), and the fast path (fast/). The rollouts themselves are models/state.py's.

Shapes: B contexts, S samples of each, C context frames, F future frames, T frames in all, L tokens.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from ..arguments import as_tensor, checked_count, checked_seed
from ..devices import checked_device, checked_dtype
from ..fast import Precision, Watch, accelerate, check_can_save, check_quantize, usable_precision
from ..formats import upload
from ..formats.schema import build
from ..messages import InputError
from ..models.compressive_vq import CompressiveVQ
from ..models.context import detokenize, tokenize
from ..models.dynamics import Dynamics, Sampler, TokenLayout
from ..models.goal_cost import GoalCost
from ..models.lora import merged_copy
from ..models.simulator import Simulator, make_sampler
from ..models.spaces import Metadata
from ..models.state import Rollout, State
from . import checks, files, saving
from .checks import checked_actions_between, checked_frames, checked_states

ENDING_THRESHOLD = 0.5  # planners and environments end an episode where `Step.terminated` is above this
SCORED_AT_ONCE = 32  # rows of `log_prob`: the logits of one clip take 16 MB at the published size


class FastPath(NamedTuple):
    """What `WorldModel.networks` has built, and what from."""

    networks: tuple[CompressiveVQ, Sampler]
    source: tuple[CompressiveVQ, Dynamics, Metadata]
    watch: Watch


class WorldModel(Simulator):
    """`metadata` is what training recorded, in nanovwm.json. `dataset` and `tuned` are as in `from_pretrained`."""

    state_class = checks.CheckedState

    def __init__(
        self,
        tokenizer: CompressiveVQ,
        dynamics: Dynamics,
        metadata: Metadata,
        dataset: str | None = None,
        tuned: bool = True,
    ) -> None:
        try:
            super().__init__(tokenizer, dynamics, metadata, dataset)
        except ValueError as error:
            raise InputError(f"{error}. Give --dataset or dataset=.") from error
        self._check_record()
        self.goal_cost: GoalCost | None = None  # if it has one, `plan(goal=)` uses it in place of pixel differences
        self.tuned = tuned
        self.quantize: str | None = None  # as it was asked for
        self.precision: Precision = "float32"  # of the fast path's large products
        self._fast: FastPath | None = None
        self.originals: saving.Originals = []  # of the weights that `dtype` has rounded, on the CPU, for saving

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
        decodes frames in it. Encoding, and a tokenizer's or a one-pass transformer's weights, stay in float32.
        `horizon` is how many frames are predicted before the KV cache is rebuilt (see models/windows.py).
        `dataset` names the data set whose actions the model will be given, if it was trained on several.
        `passes` per frame and `confidence_noise` (on the order of unmasking) override those of a MaskGIT model.
        `tuned=False` runs the reference modules in place of the fast path.
        `quantize="int8"` runs the transformer and the decoders in int8, on a CPU. Such a model is for inference only.
        """
        device = checked_device(device)
        check_quantize(quantize, dtype, device, tuned)
        wants_bfloat16 = dtype is not None and checked_dtype(dtype, device) == torch.bfloat16
        dtype = checked_dtype(dtype, device)
        folder = files.find(source)
        metadata = files.load_metadata(folder)
        if metadata.decoding == "one_pass":
            dtype = torch.float32  # bfloat16 would round its keypoints
        if horizon is not None:
            horizon = checked_count(horizon, "horizon", files.MAX_HORIZON)
        maskgit_options = {"passes": passes, "confidence_noise": confidence_noise}
        overrides = {key: value for key, value in maskgit_options.items() if value is not None}
        if overrides:
            if metadata.decoding != "maskgit":
                raise InputError(f"{source} is no MaskGIT model, so it has no passes or confidence noise to set")
            metadata = files.checked_metadata(build(Metadata, asdict(metadata) | overrides))

        # `Watch` reads the weights' version counters, which tensors made in inference mode lack.
        with torch.inference_mode(False):
            tokenizer = files.load_tokenizer(folder).to(device)
            dynamics = files.load_dynamics(folder, TokenLayout.of(tokenizer.config))
            originals = [(weight, weight.detach()) for weight in dynamics.parameters() if dtype.itemsize < 4]
            dynamics.to(device, dtype)
        model = cls(tokenizer, dynamics, metadata, dataset, tuned)
        model.originals = originals
        goal_cost = files.load_goal_cost(folder, dynamics.layout)
        if goal_cost is not None:
            model.goal_cost = goal_cost.to(device)
        agent = files.load_agent(folder, model)
        if agent is not None:
            model.agent = agent.to(device)
        model.horizon = horizon or model.horizon  # `metadata` keeps any recorded one, and that is what gets saved
        if quantize is not None:
            model.quantize = quantize
            model.precision = usable_precision("int8", device)
            tokenizer.register_forward_pre_hook(refuse_training)
            dynamics.register_forward_pre_hook(refuse_training)
        elif wants_bfloat16:
            model.precision = usable_precision("bfloat16", device)
        return model

    def save_pretrained(self, folder: str | Path) -> None:
        """Write the model in iVideoGPT's layout, which `from_pretrained` reads. A failed save changes nothing."""
        check_can_save(self.quantize)
        horizon = self.metadata.horizon or self.horizon
        dynamics = saving.unrounded(self.dynamics, self.originals)
        folder = Path(folder).expanduser()
        saving.save(folder, self.tokenizer, dynamics, self.metadata, horizon, self.goal_cost, self.agent)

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
    def dtype(self) -> torch.dtype:
        return self.dynamics.llm.model.norm.weight.dtype

    @property
    def action_range(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest action [A] of the training data; -1 and 1 if the model doesn't record them."""
        return self.actions.bounds()

    def networks(self, thorough: bool = False) -> tuple[CompressiveVQ, Sampler]:
        """Return the tokenizer and the sampler that states run, with the model's weights as they are now.

        The fast ones hold repacked copies of the weights, so they are rebuilt whenever those have changed. Only a
        `thorough` check reads every value: see `Watch.unchanged`.
        """
        if not self.tuned:
            return self._reference_networks()
        source = (self.tokenizer, self.dynamics, self.metadata)
        if self._fast is None or self._fast.source != source or not self._fast.watch.unchanged(thorough):
            self._fast = None  # free the old copies before making new ones
            tokenizer, sampler = self._reference_networks()
            networks = (accelerate(tokenizer, self.precision), accelerate(sampler, self.precision))
            self._fast = FastPath(networks, source, Watch(self.tokenizer, self.dynamics))
        return self._fast.networks

    def _reference_networks(self) -> tuple[CompressiveVQ, Sampler]:
        """While a network trains, its LoRA may apply dropout, so a rollout takes a merged copy."""
        tokenizer = merged_copy(self.tokenizer) if self.tokenizer.training else self.tokenizer
        dynamics = merged_copy(self.dynamics) if self.dynamics.training else self.dynamics
        return tokenizer, make_sampler(dynamics, self.metadata)

    def __getstate__(self) -> dict[str, Any]:
        """For pickle and deepcopy. Repacked weights can't be pickled, so a copy builds its own."""
        return vars(self) | {"_fast": None}

    def start(
        self,
        context: Any,
        samples: int = 1,
        temperature: float = 1.0,
        top_k: int | None = 100,
        seed: int | Sequence[int] = 0,
        goal: Any = None,
        states: Any = None,
        *,
        past_actions: Any = None,
        frames: int | None = None,
    ) -> State:
        """`Simulator.start`, after checking its arguments."""
        context, goal, states = self._checked_episodes(context, "context", goal, states, future_frames=0)
        B, T = context.shape[:2]
        real_frames = self.context_frames - (goal is not None)
        if past_actions is not None or real_frames < T:
            past_actions = checked_actions_between(self, past_actions, "past_actions", context)
        samples = checked_count(samples, "samples", checks.MAX_ROWS // B)  # the limit is on B·S
        temperature = checks.checked_temperature(temperature)
        if top_k is not None:
            top_k = checked_count(top_k, "top_k", 1 << 30, least=0)
        if frames is not None:
            frames = checked_count(frames, "frames", 1 << 30)
        seed = checked_seed(seed, B)

        self.networks(thorough=True)
        options = (samples, temperature, top_k, seed, goal, states)
        return super().start(context, *options, past_actions=past_actions, frames=frames)

    def rollout(
        self, context: Any, actions: Any = None, *, frames: int | None = None, decode: bool = True, **options: Any
    ) -> Rollout:
        """`Simulator.rollout`, after checking its arguments."""
        context = checks.checked_batch(context, "context")
        actions = checks.checked_actions(actions, self.actions)
        frames, options["samples"] = checks.rollout_size(context, actions, frames, options.get("samples"))
        if decode:
            batch = math.prod(context.shape[:1])  # 1 for a scalar: the context's shape is not checked yet
            checks.check_output_size(batch * options["samples"] * frames, self.frame_size)
        return super().rollout(context, actions, frames=frames, decode=decode, **options)

    def log_prob(self, frames: Any, actions: Any = None, *, goal: Any = None, states: Any = None) -> Tensor:
        """`Simulator.log_prob`, after checking its arguments, and a few rows at a time."""
        frames, goal, states = self._checked_episodes(frames, "frames", goal, states, future_frames=1)
        actions = checked_actions_between(self, actions, "actions", frames)
        self.networks(thorough=True)
        scores = []
        for first in range(0, len(frames), SCORED_AT_ONCE):
            own_frames, own_actions, own_goal, own_states = (
                None if x is None else x[first : first + SCORED_AT_ONCE] for x in (frames, actions, goal, states)
            )
            scores.append(super().log_prob(own_frames, own_actions, goal=own_goal, states=own_states))
        return torch.cat(scores)

    @torch.no_grad()
    def tokenize(self, clip: Any) -> Tensor:
        """Return the token ids [B, L] of `clip` [B, C + F, 3, H, W], laid out as models/dynamics.py describes."""
        clip = checked_frames(self, clip, "clip", "B", "T")
        if clip.shape[1] < self.context_frames:
            raise InputError(f"clip is too short: it has {clip.shape[1]} of the {self.context_frames} context frames")
        tokenizer, _ = self.networks(thorough=True)
        return tokenize(tokenizer, clip)

    @torch.no_grad()
    def detokenize(self, ids: Any) -> Tensor:
        """Return the clip [B, C + F, 3, H, W] that token ids [B, L] stand for."""
        ids = checks.checked_ids(as_tensor(ids, "ids").to(self.device), self.dynamics.layout)
        tokenizer, _ = self.networks(thorough=True)
        return detokenize(tokenizer, ids)

    def _checked_episodes(
        self, frames: Any, name: str, goal: Any, states: Any, future_frames: int
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """Return `frames` [B, T, 3, H, W], which hold a context and `future_frames` or more, their goal and states."""
        if goal is None and self.metadata.goal_conditioned:
            raise InputError("this model was trained to reach a goal. Give goal= [B, 3, H, W], or --goal.")
        if goal is not None and self.metadata.overlap:  # a published model may take a goal without recording it
            raise InputError("this model was not trained to reach a goal. To plan towards one, see plan(goal=).")
        if goal is not None and self.context_frames < 2:
            raise InputError("this model has one context frame, so it has no place for a goal")

        frames = checked_frames(self, checks.checked_batch(frames, name), name, "B", "T")
        B, T = frames.shape[:2]
        least = self.context_frames - (goal is not None) + future_frames
        if least > T:
            raise InputError(f"{name} has shape {list(frames.shape)}, but this model takes at least {least} frames")
        if goal is not None:
            goal = checked_frames(self, goal, "goal", B)
        return frames, goal, checked_states(self, states, "states", B, T)

    def _check_record(self) -> None:
        """Refuse a nanovwm.json that doesn't belong to these weights."""
        action_inputs = self.dynamics.action_size
        recorded_sizes = {len(self.actions.mean), len(self.actions.low)}  # 0 where nothing is recorded
        if not recorded_sizes <= {0, self.action_size} or self.actions.columns.stop > action_inputs:
            raise InputError(f"nanovwm.json's actions don't fit the model's action layer, of size {action_inputs}")
        state_inputs = self.dynamics.state_size
        if bool(self.state_size) != bool(state_inputs) or self.states.columns.stop > state_inputs:
            raise InputError(f"nanovwm.json's states don't fit the model's state head, of size {state_inputs}")
        if 0 < self.metadata.overlap < self.context_frames:
            raise InputError(f"nanovwm.json's overlap must be 0, or at least the {self.context_frames} context frames")


def refuse_training(module: nn.Module, inputs: Any) -> None:
    """A forward pre-hook for the parts of a quantised model."""
    if module.training or torch.is_grad_enabled():
        raise InputError("a quantised model can't be trained. Load it without quantize, or use torch.no_grad().")
