"""`Simulator`: the whole world model. Load a folder, start from a few real frames, and step it with actions.

    model = Simulator.load("runs/world/model")
    state = model.start(context)      # state.py
    step = state.step(action)         # step.frames, step.rewards

The tokenizer (compressive_vq.py) turns frames into codes, which are indices into a codebook, and back. The transformer
(dynamics.py) predicts the next frame's codes. The metadata (spaces.py) has the data's units, which callers use.

This folder needs only torch, numpy and safetensors, so it can be copied alone. It trusts its arguments.

A frame is [3, H, W] floats in 0..1 at the model's size. It may also be given as uint8 [h, w, 3] at any size, as the
episodes hold it, and is then prepared as the training data was.

Shapes: B contexts, S samples of each, C context frames, F future frames, T frames in all, A action size.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from .compressive_vq import CompressiveVQ, CompressiveVQConfig
from .context import Context, tokenize
from .dynamics import Dynamics, Sampler, TokenLayout
from .llama import LlamaConfig
from .spaces import DatasetInfo, Metadata
from .state import Rollout, State, Step, row_rngs
from .windows import Window, first_frames

if TYPE_CHECKING:
    from .agent import Agent

DEFAULT_CLIP_FRAMES = 16  # iVideoGPT's usual training clip, context included


class Simulator:
    """`dataset` names the data set whose actions the model will be given, if it was trained on several."""

    state_class = State

    def __init__(
        self,
        tokenizer: CompressiveVQ,
        dynamics: Dynamics,
        metadata: Metadata | None = None,
        dataset: str | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.dynamics = dynamics
        self.metadata = metadata or Metadata()
        self.agent: Agent | None = None  # a policy and a value, for `State.act`
        self.context_frames = tokenizer.config.context_length
        self.frame_size = tokenizer.config.frame_size  # (H, W). Several cameras' views share the height equally
        # The horizon is how many frames a training clip predicts.
        self.horizon = self.metadata.horizon or max(DEFAULT_CLIP_FRAMES - self.context_frames, 1)

        records = self.metadata.datasets
        has_own_inputs = dynamics.action_linear is not None or any(info.views > 1 for info in records.values())
        must_choose = len(records) > 1 and has_own_inputs
        if dataset not in records and (dataset is not None or must_choose):
            raise ValueError(f"choose the model's data set, from {list(records)}. It is {dataset!r}")
        if dataset is None and len(records) == 1:
            (dataset,) = records
        self.dataset = DatasetInfo(old_rules=False) if dataset is None else records[dataset]
        self.actions = self.dataset.actions
        if self.dataset.action_size is None:
            self.actions = replace(self.actions, size=dynamics.action_size)
        self.states = self.dataset.states
        self.action_size = self.actions.size  # A, or 0 if the model takes no actions
        self.state_size = self.states.size  # 0 if the model doesn't read the robot's state

    @classmethod
    def load(cls, folder: str | Path, device: str | torch.device = "cpu", dataset: str | None = None) -> Self:
        """Load a model's folder, which has tokenizer/ and transformer/, or a finished run that holds one as model/."""
        folder = Path(folder)
        if (folder / "model").is_dir():
            folder = folder / "model"

        config, weights = read_network(folder / "tokenizer")
        tokenizer = CompressiveVQ(CompressiveVQConfig.from_dict(config))
        tokenizer.load_state_dict(weights)

        if (folder / "nanovwm.json").exists():
            metadata = Metadata.from_dict(json.loads((folder / "nanovwm.json").read_bytes()))
        else:
            from .published import published_metadata  # only such a model needs that file

            metadata = published_metadata(folder, tokenizer.config.context_length)

        config, weights = read_network(folder / "transformer")
        llama_config = LlamaConfig.from_dict(config)
        weights = dynamics_weights(weights)
        if llama_config.tie_word_embeddings:  # the one matrix is stored once
            weights["llm.lm_head.weight"] = weights["llm.model.embed_tokens.weight"]
        dynamics = dynamics_class(metadata).for_weights(llama_config, TokenLayout.of(tokenizer.config), weights)
        dynamics.load_state_dict(weights)
        model = cls(tokenizer.to(device).eval(), dynamics.to(device).eval(), metadata, dataset)

        if (folder / "agent/config.json").exists():
            from .agent import Agent, AgentConfig

            config, weights = read_network(folder / "agent")
            model.agent = Agent(AgentConfig(**config)).to(device)
            model.agent.load_state_dict(weights)
        return model

    @torch.no_grad()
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
        """Return a state that holds `samples` independent futures of each of `context` [B, T, 3, H, W], with T ≥ C.

        More than C frames show the model how things are moving. They need `past_actions` [B, T - 1, A], the actions
        between them. Only as many of the latest are read as leave room in the window for a step: C + horizon - 1.
        `temperature=0` is greedy. `top_k` keeps only that many of the likeliest codes, and None or 0 keeps all.
        `seed` is one integer, or one per context; then a context's samples don't depend on the rest of the batch.
        `goal` [B, 3, H, W] is for a goal-conditioned model. It counts as the first of the C frames, and stays there.
        `states` [B, T, state_size] are the robot's own at those frames, for a model that reads them.
        `frames` is how far the state will go, if that is known. It then takes only that much memory.
        """
        tokenizer, _ = self.networks()
        pixels = self.pixels(context)
        B, T = pixels.shape[:2]
        goal_frames = 0 if goal is None else 1
        real_frames = self.context_frames - goal_frames
        history = min(T - real_frames, self.horizon - 1)  # the frames that are observed after the context
        now = T - history  # the index of the first of those

        encoded = Context.of(tokenizer, self._with_goal(goal, pixels[:, now - real_frames : now]))
        overlap = self.metadata.overlap
        codes, actions = first_frames(tokenizer, encoded, overlap, self.dynamics.action_size + self.dynamics.state_size)
        capacity = self.horizon if frames is None else min(history + frames, self.horizon)
        ages = np.zeros(B, int)
        window = Window(self.horizon, overlap, goal_frames, samples, capacity, ages, encoded, codes, actions)

        def at(values: Any, index: int) -> Tensor | None:
            return None if values is None else self.floats(values)[:, index]

        state = self.state_class(self, window, at(states, now - 1), temperature, top_k, row_rngs(seed, B))
        for t in range(now, T):
            state.observe(pixels[:, t], at(past_actions, t - 1), at(states, t))
        return state

    def rollout(
        self, context: Any, actions: Any = None, *, frames: int | None = None, decode: bool = True, **options: Any
    ) -> Rollout:
        """Predict F frames: `start` with the `options`, then one `step` for each of `actions`. Stack the steps.

        `actions` are [B, F, A], or [B, S, F, A] to give each sample its own. A model without actions takes `frames=F`.
        `decode=False` makes no pixels, which is faster.
        """
        if actions is None:
            assert frames is not None, "give actions, or frames=F"
            by_step: Sequence[Tensor | None] = [None] * frames
        else:
            actions = self.floats(actions)
            by_step = actions.unbind(-2)
            if actions.ndim == 4:
                options["samples"] = actions.shape[1]
        state = self.start(context, frames=len(by_step), **options)
        return Step.stack([state.step(action, decode) for action in by_step])

    @torch.no_grad()
    def log_prob(self, frames: Any, actions: Any = None, *, goal: Any = None, states: Any = None) -> Tensor:
        """Return the log-probability [B, T - C], in nats, of `frames` [B, T, 3, H, W] after the first C < T.

        It is minus the training loss's cross-entropy, summed over the frame's codes, given the earlier frames and
        `actions` [B, T - 1, A]. So a surprising frame has a low one. `goal` and `states` are as in `start`.

        An episode longer than a training clip is cut into clips that overlap by half, each with a new context. A frame
        is scored in the first clip that holds it, and so with at least half a horizon of frames in view.
        """
        pixels = self.pixels(frames)
        B, T = pixels.shape[:2]
        real_frames = self.context_frames - (goal is not None)
        taken = None if actions is None else self.floats(actions)
        taken_in = None if states is None else self.floats(states)[:, :-1]
        inputs = self.action_inputs((B, T - 1), taken, taken_in)

        scores = []
        scored = real_frames  # the index of the first frame that has no score yet
        while scored < T:
            first_future = max(scored - self.horizon // 2, real_frames)
            end = min(first_future + self.horizon, T)
            clip = self._with_goal(goal, pixels[:, first_future - real_frames : end])
            by_frame = self._clip_log_prob(clip, inputs[:, first_future - 1 : end - 1])
            scores.append(by_frame[:, scored - end :])
            scored = end
        return torch.cat(scores, dim=1)

    def _clip_log_prob(self, clip: Tensor, inputs: Tensor) -> Tensor:
        """Return the log-probabilities [B, F] of the future of `clip` [B, C + F, 3, H, W], laid out as in training."""
        tokenizer, _ = self.networks()
        given = self.context_frames if self.metadata.overlap else 0  # see windows.py
        ids = tokenize(tokenizer, torch.cat([clip[:, :given], clip], dim=1))
        was_training = self.dynamics.training
        try:
            prediction = self.dynamics.eval()(ids, F.pad(inputs, (0, 0, given, 0)))  # without dropout
        finally:
            self.dynamics.train(was_training)
        return self.dynamics.log_probs(prediction, ids)[:, given:]

    def networks(self) -> tuple[CompressiveVQ, Sampler]:
        """Return the tokenizer and the sampler that states run. A subclass can return faster ones."""
        return self.tokenizer, make_sampler(self.dynamics, self.metadata)

    @property
    def device(self) -> torch.device:
        return self.dynamics.llm.model.norm.weight.device

    @property
    def predicts_rewards(self) -> bool:
        return self.dynamics.reward_linear is not None and self.dataset.rewards

    @property
    def predicts_termination(self) -> bool:
        return self.dynamics.termination_linear is not None and self.dataset.terminations

    def floats(self, values: Any) -> Tensor:
        """Return a tensor, an array or a list as float32 on the model's device."""
        return torch.as_tensor(values).to(self.device, torch.float32)

    def pixels(self, frames: Any) -> Tensor:
        """Return `frames`, in either form, as float32 [..., 3, H, W] on the model's device."""
        if not isinstance(frames, Tensor):
            frames = torch.from_numpy(np.array(frames))  # a copy, since torch takes no flipped view such as BGR's
        if frames.dtype == torch.uint8:
            frames = self.dataset.prepare(frames, self.frame_size)
        return self.floats(frames)

    def policy_inputs(self, last_frames: Tensor, states: Tensor | None) -> Tensor:
        """Return what a policy reads [R, I] of two frames' digits [R, 2, G], and any robot's `states` [R, D]."""
        dynamics: Any = self.dynamics
        features = dynamics.frame_features(last_frames)[:, 0] * dynamics.digits.policy_gains
        if states is None:
            return features
        return torch.cat([features, self.states.normalise(states, dynamics.state_size)], dim=1)

    def action_inputs(self, leading: tuple[int, ...], actions: Tensor | None, states: Tensor | None) -> Tensor:
        """Return the action layer's inputs for any `actions` [*leading, A] and any `states` [*leading, ...]."""
        assert actions is not None or not self.action_size, "this model needs actions (past_actions, in start)"
        nothing = torch.zeros(*leading, 0, device=self.device)
        action_part = self.actions.normalise(nothing if actions is None else actions, self.dynamics.action_size)
        state_part = self.states.normalise(nothing if states is None else states, self.dynamics.state_size)
        return torch.cat([action_part, state_part], dim=-1)

    def _with_goal(self, goal: Any, frames: Tensor) -> Tensor:
        """Return a copy of `frames` [B, T, 3, H, W] that begins with the `goal` [B, 3, H, W], if there is one."""
        if goal is None:
            return frames.clone()
        return torch.cat([self.pixels(goal)[:, None], frames], dim=1)


def read_network(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the config and the weights in a folder such as tokenizer/. The weights may be in several shards."""
    weights: dict[str, Tensor] = {}
    for file in sorted(folder.glob("*.safetensors")):
        weights |= load_file(file)
    return json.loads((folder / "config.json").read_bytes()), weights


def dynamics_weights(stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a transformer's `stored` tensors by their names in `Dynamics`. Without heads, it is a plain LLaMA's."""
    prefix = "" if any(name.startswith("llm.") for name in stored) else "llm."
    return {prefix + name: tensor for name, tensor in stored.items() if not name.endswith(".inv_freq")}


def dynamics_class(metadata: Metadata) -> type[Dynamics]:
    if metadata.decoding == "maskgit":
        from .masked_dynamics import MaskedDynamics  # only such a model needs that file

        return MaskedDynamics
    if metadata.decoding == "one_pass":
        from .one_pass import OnePassDynamics

        return OnePassDynamics
    return Dynamics


def make_sampler(dynamics: Dynamics, metadata: Metadata) -> Sampler:
    if metadata.decoding == "maskgit":
        from .masked_dynamics import MaskedSampler

        return MaskedSampler(dynamics, metadata.passes, metadata.confidence_noise)
    if metadata.decoding == "one_pass":
        from .one_pass import OnePassSampler

        return OnePassSampler(dynamics)
    return Sampler(dynamics)
