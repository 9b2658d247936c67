"""`WorldModel`: a tokenizer and a dynamics model, used in the data's own units.

Shapes: B contexts, S samples of each, C context frames, F future frames, N codes a frame, A action size.
"""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from ..arguments import as_tensor, checked_count, checked_pixels, seeded_rngs
from ..devices import checked_device, fastest_dtype
from ..formats import adapters
from ..formats.schema import build
from ..messages import InputError
from ..models.compressive_vq import CompressiveVQ
from ..models.dynamics import Dynamics, Sampler, TokenLayout
from ..models.masked_sampler import MaskedSampler
from . import fast, ivideogpt
from .codec import Codec
from .ivideogpt import DatasetInfo, Metadata
from .state import MAX_ROWS, Draws, State, Step
from .units import checked_actions, normalise

MAX_FRAMES = 100_000
MAX_OUTPUT_BYTES = 16 << 30


class Rollout(NamedTuple):
    frames: Tensor | None  # [B, S, F, 3, H, W] in 0..1, or None if not decoded
    codes: Tensor  # [B, S, F, N] indices into the dynamics codebook
    rewards: Tensor | None  # [B, S, F]


def stacked(steps: Sequence[Step]) -> Rollout:
    parts: list[Any] = [None if part[0] is None else torch.stack(part, 2) for part in zip(*steps, strict=True)]
    return Rollout(*parts)


class WorldModel:
    def __init__(
        self,
        tokenizer: CompressiveVQ,
        dynamics: Dynamics,
        metadata: Metadata,
        dataset: str | None = None,
        tuned: bool = True,
    ) -> None:
        self.tokenizer, self.dynamics, self.metadata, self.tuned = tokenizer, dynamics, metadata, tuned
        self.context_frames, self.resolution = tokenizer.config.context_length, tokenizer.config.resolution
        self.horizon = metadata.horizon or max(ivideogpt.PUBLISHED_CLIP_FRAMES - self.context_frames, 1)

        names, total = list(metadata.datasets), dynamics.action_size
        if dataset not in names and (dataset is not None or (len(names) > 1 and total)):
            raise InputError(
                f"choose the model's data set with --dataset or dataset=, from {names}. It is {dataset!r}."
            )
        self.dataset = metadata.datasets[dataset or names[0]] if dataset or len(names) == 1 else DatasetInfo()
        self.action_size = total if self.dataset.action_size is None else self.dataset.action_size
        sizes = {len(self.dataset.action_mean), len(self.dataset.action_low)} - {0, self.action_size}
        if sizes or self.dataset.inputs(total).stop > total:
            raise InputError(f"nanovwm.json's actions don't fit the model's action layer, of size {total}")
        self._built: tuple[object, Codec, Sampler] | None = None

    @classmethod
    def from_pretrained(
        cls,
        source: str | Path,
        device: str | torch.device = "cpu",
        *,
        dtype: torch.dtype | None = None,
        horizon: int | None = None,
        dataset: str | None = None,
        passes: int | None = None,
        confidence_noise: float | None = None,
        tuned: bool = True,
    ) -> Self:
        """Load a model folder, a run folder or a Hub id.

        `dtype` is the transformer's: bfloat16 on a GPU that has it, else float32. The tokenizer stays in float32.
        `horizon` is how many frames are predicted from one context before the latest become the next.
        `passes` a frame and `confidence_noise` replace those that a model with masked decoding records.
        `tuned=False` runs the plain modules, without world/tuning.py.
        """
        device, folder = checked_device(device), ivideogpt.find(source)
        metadata = ivideogpt.load_metadata(folder)
        if horizon is not None:
            metadata = replace(metadata, horizon=checked_count(horizon, "horizon", ivideogpt.MAX_HORIZON))
        masked = {"passes": passes, "confidence_noise": confidence_noise}
        if masked := {key: value for key, value in masked.items() if value is not None}:
            if metadata.decoding != "maskgit":
                raise InputError(f"{source} draws one code at a time, so it has no passes or confidence noise to set")
            metadata = build(Metadata, asdict(metadata) | masked)
        with torch.inference_mode(False):  # weights made in inference mode don't record being written to
            tokenizer = ivideogpt.load_tokenizer(folder).to(device)
            dynamics = ivideogpt.load_dynamics(folder, TokenLayout.of(tokenizer.config))
            dynamics.to(device, dtype or fastest_dtype(device))
        return cls(tokenizer, dynamics, metadata, dataset, tuned)

    def save_pretrained(self, folder: str | Path) -> None:
        folder = Path(folder).expanduser()
        if adapters.is_adapter(folder):
            raise InputError(f"{folder} holds an adapter, which would hide the model. Save it to another folder.")
        ivideogpt.save_tokenizer(folder, self.tokenizer)
        ivideogpt.save_dynamics(folder, self.dynamics, self.horizon)
        ivideogpt.save_metadata(folder, self.metadata)

    @property
    def device(self) -> torch.device:
        return self.dynamics.llm.lm_head.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.dynamics.llm.lm_head.weight.dtype

    @property
    def action_range(self) -> tuple[Tensor, Tensor]:
        """The least and the greatest action [A] of the training data; -1 and 1 if the model doesn't record them."""
        size, choices = self.action_size, self.dataset.action_choices
        low, high = ([0.0] * size, [choices - 1.0] * size) if choices else ([-1.0] * size, [1.0] * size)
        return torch.tensor(self.dataset.action_low or low), torch.tensor(self.dataset.action_high or high)

    @property
    def predicts_rewards(self) -> bool:
        return self.dynamics.reward_linear is not None and self.dataset.rewards

    @torch.no_grad()
    def tokenize(self, clip: Any) -> Tensor:
        """`clip` [B, C + F, 3, H, W] in 0..1 to the token sequence [B, L] that models/dynamics.py draws."""
        clip = self._pixels(clip, "clip", "B", "T")
        if clip.shape[1] < self.context_frames:
            raise InputError(f"clip is too short: it has {clip.shape[1]} of the {self.context_frames} context frames")
        return self.dynamics.layout.join(*self._engines()[0].encode(clip))

    @torch.no_grad()
    def detokenize(self, ids: Any) -> Tensor:
        """The inverse of `tokenize`."""
        ids, layout = as_tensor(ids, "ids").to(self.device), self.dynamics.layout
        first, each = layout.length(0), layout.frame_tokens + 1
        if (
            ids.ndim != 2
            or not len(ids)
            or ids.is_floating_point()
            or ids.shape[1] < first
            or (ids.shape[1] - first) % each
        ):
            raise InputError(f"ids must be integers [B, {first} + {each}·F], not {ids.dtype} {list(ids.shape)}")
        context, future = layout.split(ids.long())
        valid = context.clamp(0, layout.context_codes - 1), future.clamp(0, layout.dynamics_codes - 1)
        if len(bad := (layout.join(*valid) != ids).nonzero()):
            raise InputError(f"ids{bad[0].tolist()} is not the kind of token that belongs at that position")
        return self._engines()[0].decode(context, future)

    def start(
        self,
        context: Any,
        samples: int = 1,
        temperature: float = 1.0,
        top_k: int | None = 100,
        seed: int | Sequence[int] = 0,
        goal: Any = None,
    ) -> State:
        """Begin `samples` worlds from each of `context` [B, C, 3, H, W].

        `seed` is one integer, or one a context; then a context's draws don't depend on the rest of the batch.
        `goal` [B, 3, H, W] takes the place of the first context frame, for good.
        """
        return self._start(context, samples, temperature, top_k, seed, goal, self.horizon)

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
    ) -> Rollout:
        """`start`, then `step` through `actions`: [B, F, A], or [B, S, F, A] for one plan a sample.

        A model without actions takes `frames=F`.
        """
        context, actions = as_tensor(context, "context"), self._actions(actions)
        if actions is not None:
            if actions.ndim not in (3, 4) or actions.shape[:1] != context.shape[:1]:
                shapes = f"{list(actions.shape)} beside a context of {list(context.shape)}"
                raise InputError(f"actions must be [B, F, A] or [B, S, F, A], but are {shapes}")
            if frames not in (None, actions.shape[-2]):
                raise InputError(f"frames is {frames}, but there are actions for {actions.shape[-2]}")
            frames = actions.shape[-2]
            if actions.ndim == 4:
                if samples not in (None, actions.shape[1]):
                    raise InputError(f"samples is {samples}, but actions hold {actions.shape[1]} plans a context")
                samples = actions.shape[1]
        frames = checked_count(frames, "frames", MAX_FRAMES)
        samples = checked_count(1 if samples is None else samples, "samples", MAX_ROWS)
        size = math.prod(context.shape[:1]) * samples * frames * 3 * self.resolution**2 * 4
        if decode and size > MAX_OUTPUT_BYTES:
            limit = f"{size >> 30} GiB, over the limit of {MAX_OUTPUT_BYTES >> 30}"
            raise InputError(f"these frames would take {limit}. Ask for fewer samples or frames.")

        state = self._start(context, samples, temperature, top_k, seed, goal, min(self.horizon, frames))
        return stacked([state.step(None if actions is None else actions[..., t, :], decode) for t in range(frames)])

    @torch.no_grad()
    def _start(
        self, context: Any, samples: int, temperature: float, top_k: int | None, seed: Any, goal: Any, horizon: int
    ) -> State:
        if goal is not None and self.context_frames < 2:
            raise InputError("this model has one context frame, so it has no place for a goal")
        if goal is None and self.metadata.goal_conditioned:
            raise InputError("this model was trained to reach a goal. Give goal= [B, 3, H, W], or --goal.")
        context = self._pixels(context, "context", "B", self.context_frames - (goal is not None))
        goals = [] if goal is None else [self._pixels(goal, "goal", len(context))[:, None]]
        samples = checked_count(samples, "samples", MAX_ROWS // len(context))
        if not 0 <= temperature < math.inf:
            raise InputError(f"temperature must be 0 (greedy) or more, not {temperature}")
        if top_k is not None:
            top_k = checked_count(top_k, "top_k", 1 << 30, least=0)
        draws = Draws(samples, float(temperature), top_k, seeded_rngs(seed, len(context)))
        return State(self, torch.cat([*goals, context], 1), draws, horizon, has_goal=bool(goals))

    def _pixels(self, value: Any, name: str, *leading: int | str) -> Tensor:
        return checked_pixels(value, name, (*leading, 3, self.resolution, self.resolution)).to(self.device)

    def _actions(self, value: Any) -> Tensor | None:
        return checked_actions(value, self.action_size, self.dataset.action_choices)

    def _action_inputs(self, actions: Tensor | None, *shape: int) -> Tensor | None:
        """What the action layer takes, [*shape, its inputs], for `actions` that broadcast to [*shape, A]."""
        if not (total := self.dynamics.action_size):
            return None
        inputs = normalise(torch.zeros(0) if actions is None else actions, self.dataset, total)
        return inputs.to(self.device, self.dtype).expand(*shape, total)

    def _engines(self) -> tuple[Codec, Sampler]:
        """What runs the two models. Tuned twins hold copies of weights, so they are rebuilt when those change."""
        signature = self.tuned, fast.signature(self.tokenizer), fast.signature(self.dynamics)
        if self._built is None or self._built[0] != signature:
            self._built = None  # free the old copies first
            tokenizer = fast.fast_tokenizer(self.tokenizer) if self.tuned else self.tokenizer
            sampler, metadata = Sampler(self.dynamics), self.metadata
            if metadata.decoding == "maskgit":
                sampler = MaskedSampler(self.dynamics, metadata.passes, metadata.confidence_noise)
            self._built = signature, Codec(tokenizer), fast.fast_sampler(sampler) if self.tuned else sampler
        return self._built[1:]
