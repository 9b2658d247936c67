"""iVideoGPT's dynamics model: a LLaMA that predicts future frames' codes, and rewards, from a context and actions.

The tokenizer (compressive_vq.py) turns each of a clip's first C frames, its context, into M codes from a codebook of
size V. It turns each later, future frame into N codes from a second, dynamics codebook of size D. A code is an index
into its codebook. A token id is an index into the transformer's vocabulary, which holds both codebooks:

    ids 0 .. V-1      context codes            id V+D      the context separator, between context frames
    ids V .. V+D-1    dynamics codes, plus V   id V+D+1    the frame separator, before each future frame

A clip is one sequence. With C = 2, M = 4 and N = 3, writing | and S for the two separators:

    c c c c | c c c c   S d d d   S d d d   ...
                        ^     ^
                        |     the heads read the hidden state at the frame's last code: its reward, for example
                        the action that leads to the frame is embedded, and added to this separator's embedding

`TokenLayout` describes that sequence. `Dynamics` holds the weights and the losses, and runs whole clips at once for
training. `Sampler` uses the same weights to generate one frame at a time, with a KV cache.

Design choices:
- Actions and rewards are not tokens. So a model that was pre-trained on video alone can be given them later, with the
  same vocabulary and the same positions. Nor is the robot's own state: a model that reads it takes it as more columns
  of each action, and predicts its change beside the reward.
- Everything here is in the model's units. spaces.py converts from and to the data's.
- Submodules are named as in iVideoGPT's published checkpoints.

Shapes: B rows (the sequences of a batch), L tokens in a whole sequence, P = F·(1 + N) - 1 targets among them,
T tokens in one forward pass, F future frames, A inputs of the action layer, W the transformer's width; and C, M, N, V
and D as above.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .compressive_vq import CompressiveVQConfig
from .llama import KVCache, Llama, LlamaConfig, sample


@dataclass(frozen=True)
class TokenLayout:
    """Which ids mean what, and where each frame lies in the sequence."""

    context_codes: int  # V, the size of the context codebook
    dynamics_codes: int  # D, the size of the dynamics codebook
    context_frames: int  # C
    context_tokens: int  # M, the codes per context frame
    frame_tokens: int  # N, the codes per future frame, not counting its separator
    frame_columns: int | None = None  # of the grid of those N codes, unless it is square
    # These are for one-pass models.
    fsq_levels: tuple[int, ...] = ()
    keypoints: int = 0  # how many of the N codes, after the grid's, are keypoints
    views: int = 1  # the cameras that those are shared among

    @classmethod
    def of(cls, config: CompressiveVQConfig) -> Self:
        """Return the layout for a tokenizer's codes. Each frame's codes are a grid, flattened row by row."""
        rows, columns = config.future_grid
        return cls(
            context_codes=config.num_vq_embeddings,
            dynamics_codes=config.num_dyn_embeddings,
            context_frames=config.context_length,
            context_tokens=math.prod(config.context_grid),
            frame_tokens=config.future_codes,
            frame_columns=None if rows == columns else columns,
            fsq_levels=config.fsq_levels,
            keypoints=config.future_codes - rows * columns,
            views=config.views,
        )

    @property
    def vocab_size(self) -> int:
        return self.context_codes + self.dynamics_codes + 2

    @property
    def context_separator(self) -> int:
        return self.vocab_size - 2

    @property
    def frame_separator(self) -> int:
        return self.vocab_size - 1

    @property
    def dynamics_ids(self) -> slice:
        """The part of the vocabulary that holds the dynamics codes."""
        return slice(self.context_codes, self.context_codes + self.dynamics_codes)

    def length(self, frames: int) -> int:
        """Return the number of tokens in the context plus `frames` future frames. `length(0)` is the context's."""
        context_separators = self.context_frames - 1
        context = self.context_frames * self.context_tokens + context_separators
        return context + frames * (1 + self.frame_tokens)

    def join(self, context: Tensor, future: Tensor) -> Tensor:
        """Return the token ids [B, L] of the codes `context` [B, C, M] and `future` [B, F, N]."""
        context_ids = F.pad(context, (1, 0), value=self.context_separator)  # [B, C, 1 + M]
        context_ids = context_ids.flatten(1)[:, 1:]  # the first frame has no separator
        future_ids = future + self.context_codes
        future_ids = F.pad(future_ids, (1, 0), value=self.frame_separator)  # [B, F, 1 + N]
        return torch.cat([context_ids, future_ids.flatten(1)], dim=1)

    def split(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the context codes [B, C, M] and future codes [B, F, N] in `ids` [B, L]: the inverse of `join`."""
        context_ids = ids[:, : self.length(0)]
        context_ids = F.pad(context_ids, (1, 0))  # a filler where the first frame has no separator
        context_ids = context_ids.unflatten(1, (self.context_frames, -1))  # [B, C, 1 + M]
        future_ids = self.by_frame(ids)  # [B, F, 1 + N]
        return context_ids[..., 1:], future_ids[..., 1:] - self.context_codes

    def by_frame(self, x: Tensor) -> Tensor:
        """Return the future's part of `x` [B, L, ...] as [B, F, 1 + N, ...]. Each frame's separator comes first."""
        future = x[:, self.length(0) :]
        tokens_per_frame = 1 + self.frame_tokens
        frames = future.shape[1] // tokens_per_frame
        return future.unflatten(1, (frames, tokens_per_frame))

    def targets(self, ids: Tensor) -> Tensor:
        """Return the tokens [B, P] of `ids` [B, L] that are predicted: all those after the first frame separator."""
        return ids[:, self.length(0) + 1 :]

    def at_codes(self, x: Tensor) -> Tensor:
        """Return `x` [B, P, ...], which has an entry for each target, as [B, F, N, ...]: without the separators."""
        x = torch.cat([x[:, :1], x], dim=1)  # a filler for the first separator, which is no target
        return x.unflatten(1, (-1, 1 + self.frame_tokens))[:, :, 1:]

    def code_logits(self, logits: Tensor) -> Tensor:
        """Return `Prediction.logits` as [B, F, N, D]: by frame, and over the dynamics codes alone."""
        return self.at_codes(logits[..., self.dynamics_ids])


class Readout(NamedTuple):
    """What is read at a frame's last code. The leading shape is [B, F] in training, and [B] in generation."""

    hidden: Tensor  # [..., W] the transformer's state
    # One field for each head. It is None if the model lacks that head.
    rewards: Tensor | None  # [...]
    termination_logits: Tensor | None  # [...] logits that the frame ended the task
    state_changes: Tensor | None  # [..., state_size] the change in the robot's state


class Prediction(NamedTuple):
    """What `Dynamics` returns for whole clips."""

    logits: Any  # [B, P, vocab_size] for each of `TokenLayout.targets`
    readout: Readout
    recovered_actions: Tensor | None  # [B, F, 1 + N, action_size] each frame's action, as read back from each token
    scored: Tensor | None = None  # bool [B, P] the targets that count in the loss; None means all
    passed_noise: Tensor | None = None  # how much of any noise on its keypoints a one-pass model would keep

    @property
    def rewards(self) -> Tensor | None:
        return self.readout.rewards


class Dynamics(nn.Module):
    """A LLaMA over the token layout, with up to five linear layers around it.

    An `action_size` above 0 adds the action embedding. `reward` and `termination` add those heads. `action_recon` adds
    one that reconstructs a frame's action from its hidden states, for an auxiliary loss. Generation does not use it.
    With a `state_size`, each action is followed by that many numbers of the state that it is taken in, and a head
    predicts their change. It reads that input beside the hidden state: a robot mostly moves as it is told to.
    """

    def __init__(
        self,
        config: LlamaConfig,
        layout: TokenLayout,
        action_size: int = 0,
        reward: bool = False,
        action_recon: bool = False,
        dropout: float = 0.0,
        termination: bool = False,
        state_size: int = 0,
    ) -> None:
        super().__init__()
        if config.vocab_size != layout.vocab_size:
            raise ValueError(f"vocab_size is {config.vocab_size}, but the tokenizer has {layout.vocab_size} ids")
        self.layout = layout
        self.action_size = action_size
        self.state_size = state_size
        self.llm = Llama(config, dropout)
        inputs = action_size + state_size  # A
        self.action_linear = nn.Linear(inputs, config.hidden_size) if inputs else None
        self.reward_linear = nn.Linear(config.hidden_size, 1) if reward else None
        self.action_recon_linear = nn.Linear(config.hidden_size, action_size) if action_recon else None
        self.termination_linear = nn.Linear(config.hidden_size, 1) if termination else None
        self.state_linear = nn.Linear(config.hidden_size + inputs, state_size) if state_size else None
        if self.action_linear is not None:  # start at zero, so that adding actions leaves a pre-trained model as it was
            nn.init.zeros_(self.action_linear.weight)
            nn.init.zeros_(self.action_linear.bias)

    @classmethod
    def for_weights(
        cls, config: LlamaConfig, layout: TokenLayout, weights: Mapping[str, Tensor], **options: Any
    ) -> Self:
        """Return an untrained model that the state dict `weights` will load into.

        No config file records which optional layers a checkpoint has, so they are found among its tensors.
        """
        state_size = len(weights.get("state_linear.weight", ()))
        action_size = 0
        if "action_linear.weight" in weights:
            action_size = max(weights["action_linear.weight"].shape[-1] - state_size, 0)
        reward = "reward_linear.weight" in weights
        action_recon = "action_recon_linear.weight" in weights
        termination = "termination_linear.weight" in weights
        options |= {"termination": termination, "state_size": state_size}
        return cls(config, layout, action_size, reward, action_recon, **options)

    def forward(self, ids: Tensor, actions: Tensor | None = None) -> Prediction:
        """Predict the future tokens of whole clips `ids` [B, L] in one pass, with teacher forcing.

        `actions` [B, F, A] holds the action that leads to each future frame.
        """
        x = self.llm.model.embed_tokens(ids)  # [B, L, W]
        x = self.add_actions(x, actions, first=self.layout.length(0))
        hidden = self.llm.model(x)  # [B, L, W]
        # Each position predicts the next token. The context is given, and is never predicted.
        logits = self.llm.lm_head(hidden[:, self.layout.length(0) : -1])
        return self.prediction(logits, hidden, actions)

    def add_actions(self, x: Tensor, actions: Tensor | None, first: int) -> Tensor:
        """Return the embeddings `x` [B, T, W] with `actions` [B, F, A] added at the separators from `first` on."""
        if self.action_linear is None:
            return x
        assert actions is not None, "this model takes actions"
        separators = torch.arange(first, x.shape[1], 1 + self.layout.frame_tokens, device=x.device)  # [F]
        action_embeddings = self.action_linear(actions.to(x.dtype))  # [B, F, W]
        return x.index_add(1, separators, action_embeddings.to(x.dtype))  # autocast may have changed their dtype

    def prediction(self, logits: Tensor, hidden: Tensor, actions: Tensor | None) -> Prediction:
        """Return `logits` together with what the heads make of `hidden` [B, L, W]."""
        by_frame = self.layout.by_frame(hidden)  # [B, F, 1 + N, W]
        readout = self.read_heads(by_frame[:, :, -1], actions)
        recovered_actions = None
        if self.action_recon_linear is not None:
            recovered_actions = self.action_recon_linear(by_frame)
        return Prediction(logits, readout, recovered_actions)

    def read_heads(self, hidden: Tensor, actions: Tensor | None) -> Readout:
        """Run the heads on `hidden` [..., W], from frames' last codes. Training and generation both call this."""
        rewards = termination_logits = state_changes = None
        if self.reward_linear is not None:
            rewards = self.reward_linear(hidden)[..., 0]
        if self.termination_linear is not None:
            termination_logits = self.termination_linear(hidden)[..., 0]
        if self.state_linear is not None and actions is not None:
            state_changes = self.state_linear(torch.cat([hidden, actions.to(hidden.dtype)], dim=-1))
        return Readout(hidden, rewards, termination_logits, state_changes)

    def next_code_logits(self, hidden: Tensor) -> Tensor:
        """Return the logits [..., D] of the dynamics codes, which are the only tokens that may be sampled."""
        return self.llm.lm_head(hidden)[..., self.layout.dynamics_ids]

    def losses(
        self,
        out: Prediction,
        ids: Tensor,
        actions: Tensor | None = None,
        rewards: Tensor | None = None,
        endings: Tensor | None = None,
        state_changes: Tensor | None = None,
        *,
        given_frames: int = 0,
        ending_weight: float = 1.0,
        distances: Tensor | None = None,
    ) -> dict[str, Tensor]:
        """Return the unweighted training losses of `out = self(ids, actions)`, by name.

        A head has a loss if its targets are given: `rewards` and `endings` (1 or 0) are [B, F], and `state_changes` is
        [B, F, state_size]. A target that is NaN is unknown, and counts as an error of 0.

        A sliding model (windows.py) is given its first `given_frames` future frames, so their tokens don't count.
        They are among the F frames, and their heads' targets should be NaN. `distances` [vocab_size, vocab_size]
        between tokens adds a loss on the expected distance from the true one.
        """
        losses = self.code_losses(out, ids, given_frames, distances)
        readout = out.readout
        if readout.rewards is not None and rewards is not None:
            losses["reward_loss"] = head_loss(F.mse_loss, readout.rewards, rewards)
        if out.recovered_actions is not None and actions is not None:
            true_actions = actions[:, :, None, : self.action_size].expand_as(out.recovered_actions)
            losses["action_recon_loss"] = F.mse_loss(out.recovered_actions.float(), true_actions)
        if readout.termination_logits is not None and endings is not None:
            # Endings are rare, so they are weighted up. That multiplies the best odds by the weight. Adding its log to
            # the logits here takes it back out, so that the head's own output stays a true probability.
            logits = readout.termination_logits.float() + math.log(ending_weight)
            weighted = partial(F.binary_cross_entropy_with_logits, pos_weight=logits.new_tensor(ending_weight))
            losses["termination_loss"] = head_loss(weighted, logits, endings)
        if readout.state_changes is not None and state_changes is not None:
            # Huber's loss, since a column such as a gripper's mostly rests, and then jumps by many typical changes.
            losses["state_loss"] = head_loss(F.huber_loss, readout.state_changes, state_changes)
        return losses

    def code_losses(
        self, out: Prediction, ids: Tensor, given_frames: int, distances: Tensor | None
    ) -> dict[str, Tensor]:
        """Return those of `losses` that score the predicted codes."""
        targets = self.layout.targets(ids)  # [B, P]
        scored = out.scored
        if given_frames:
            given_tokens = given_frames * (1 + self.layout.frame_tokens)
            is_predicted = torch.arange(targets.shape[1], device=ids.device) >= given_tokens  # [P]
            scored = is_predicted.expand_as(targets) if scored is None else scored & is_predicted
        losses = {"token_loss": mean_where(scored, cross_entropy(out.logits, targets))}
        if distances is not None:
            probs = out.logits.float().softmax(dim=-1)  # [B, P, vocab_size]
            expected_distances = (probs * distances[targets]).sum(dim=-1)  # [B, P]
            losses["code_distance_loss"] = mean_where(scored, expected_distances)
        return losses

    def log_probs(self, out: Prediction, ids: Tensor) -> Tensor:
        """Return the log-probability [B, F] of each future frame of `ids`, under `out = self(ids, actions)`."""
        return -self.layout.at_codes(cross_entropy(out.logits, self.layout.targets(ids))).sum(dim=2)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the float32 cross-entropy [B, T] of each of `targets` [B, T] under `logits` [B, T, vocab_size]."""
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return losses.view(targets.shape)


def mean_where(scored: Tensor | None, values: Tensor) -> Tensor:
    """Return the mean of `values` [B, P] where `scored` is true, or of all. Every clip has the same weight."""
    if scored is None:
        return values.mean()
    totals = (values * scored).sum(dim=1)  # [B]
    return (totals / scored.sum(dim=1)).mean()


def head_loss(loss: Callable[..., Tensor], predicted: Tensor, targets: Tensor) -> Tensor:
    """Return the mean of one of torch's losses in float32, in which a NaN target's term is 0."""
    losses = loss(predicted.float(), targets.nan_to_num(), reduction="none")
    return losses.where(~targets.isnan(), 0).mean()


class Past(NamedTuple):
    """The decode state of B sequences. Each ends with a whole frame."""

    cache: KVCache
    length: int  # the positions of the cache that are filled, which is also the position of the next token
    last_frame: Tensor  # [B, N, W] the latest frame's embeddings. Samplers that predict in parallel start from them
    # In one_pass.py it is [B, 2, digits] instead: the last two frames themselves.
    readout: Readout | None = None  # of the frame that `next_frame` or `read_frames` has just added


class Sampler:
    """Generate frames from a `Dynamics`, one code at a time with a KV cache.

    The sampler keeps nothing between calls. Each call returns the decode state, a `Past`, which the caller passes to
    the next. The KV cache is written in place, so to continue from one `Past` in several ways, use `fork`.

        past = sampler.start(context_codes, samples=1, frames=len(actions))
        for action in actions:
            uniform = torch.rand(sampler.noise_size, B)
            codes, rewards, past = sampler.next_frame(past, action, uniform, temperature=1.0, top_k=100)
    """

    def __init__(self, dynamics: Dynamics) -> None:
        self.dynamics = dynamics
        self.layout = dynamics.layout
        self.transformer = dynamics.llm.model
        self.head: Callable[[Tensor], Tensor] = dynamics.next_code_logits
        self.noise_size = self.layout.frame_tokens  # how many random numbers `next_frame` needs for each row

    def next_frame(
        self, past: Past, action: Tensor | None, uniform: Tensor, temperature: float, top_k: int | None
    ) -> tuple[Tensor, Tensor | None, Past]:
        """Sample the frame that `action` [B, A] leads to. Return its codes [B, N], any rewards [B] and the new state.

        `uniform` [noise_size, B] holds random numbers in [0, 1), and is the only source of randomness. A frame takes
        1 + N passes. With N = 3:

            input of each pass    S + action    d1    d2    d3
            its output gives      d1            d2    d3    the readout
        """
        hidden, past = self.read(past, self.embed_separator(past, action))
        sampled = []
        for noise in uniform:
            code = sample(self.head(hidden[:, -1]), noise, temperature, top_k)  # [B]
            sampled.append(code)
            hidden, past = self.read(past, self.embed_codes(code[:, None]))
        codes = torch.stack(sampled, dim=1)
        readout = self.dynamics.read_heads(hidden[:, -1], action)
        return codes, readout.rewards, Past(past.cache, past.length, self.embed_codes(codes), readout)

    def read_frames(self, past: Past, actions: Tensor | None, codes: Tensor) -> Past:
        """Append frames whose `codes` [B, F, N] are known, with their `actions` [B, F, A]. That takes one pass."""
        ids = F.pad(codes + self.layout.context_codes, (1, 0), value=self.layout.frame_separator)  # [B, F, 1 + N]
        x = self.transformer.embed_tokens(ids.flatten(1))
        hidden, past = self.read(past, self.dynamics.add_actions(x, actions, first=0))
        readout = self.dynamics.read_heads(hidden[:, -1].clone(), None if actions is None else actions[:, -1])
        return Past(past.cache, past.length, self.embed_codes(codes[:, -1]), readout)

    def read(self, past: Past, x: Tensor) -> tuple[Tensor, Past]:
        """Run the embeddings `x` [B, T, W] into the KV cache. Return their hidden states, and the longer state."""
        end = past.length + x.shape[1]
        positions = torch.arange(past.length, end, device=x.device)
        hidden = self.transformer(x, positions, past.cache.upto(end), self.attention_mask(positions))
        return hidden, past._replace(length=end)

    def attention_mask(self, positions: Tensor) -> Tensor | None:
        """Return the attention mask among the tokens of one `read`. None means causal."""
        return None

    def embed_codes(self, codes: Tensor) -> Tensor:
        """Return the embeddings [..., W] of the dynamics `codes` [...]."""
        return self.transformer.embed_tokens(codes + self.layout.context_codes)

    def embed_separator(self, past: Past, action: Tensor | None) -> Tensor:
        """Return the input [B, 1, W] that opens a frame: the separator's embedding plus that of `action` [B, A]."""
        ids = torch.full((len(past.last_frame), 1), self.layout.frame_separator, device=past.last_frame.device)
        x = self.transformer.embed_tokens(ids)
        return self.dynamics.add_actions(x, None if action is None else action[:, None], first=0)

    def start(self, context: Tensor, samples: int, frames: int) -> Past:
        """Return a state of `samples` adjacent rows for each of `context` [B, C, M], with room for `frames` frames."""
        return self.extend(self.prefill(context), samples, frames)

    def prefill(self, context: Tensor) -> Past:
        """Return the state of the codes `context` [B, C, M]. Its KV cache is full, so `extend` it to go on."""
        B, N = len(context), self.layout.frame_tokens
        ids = self.layout.join(context, future=context.new_zeros(B, 0, N))
        x = self.transformer.embed_tokens(ids)  # [B, length, W]
        _, length, W = x.shape
        cache = KVCache.empty(self.transformer.config, B, length, like=x)
        self.transformer(x, cache=cache)  # run only to fill the cache
        return Past(cache, length, last_frame=x.new_zeros(B, N, W))

    def positions(self, frames: int) -> int:
        """Return how many positions of the KV cache a context and `frames` future frames take."""
        return self.layout.length(frames)

    def fork(self, past: Past, branches: int, frames: int) -> Past:
        """Return a state in which each row has become `branches` adjacent rows, which share its tokens as a prefix.

        They have room for `frames` future frames, counting those so far. `past` can still be used.
        """
        cache = past.cache.fork(branches, past.length, self.positions(frames))
        return Past(cache, past.length, past.last_frame.repeat_interleave(branches, dim=0))

    def extend(self, past: Past, branches: int, frames: int) -> Past:
        """Like `fork`, for the result of `prefill`. One branch gets a copy, as attention over one buffer is faster."""
        if branches > 1:
            return self.fork(past, branches, frames)
        return past._replace(cache=past.cache.resized(self.positions(frames)))

    def splice(self, past: Past, rows: Tensor, other: Past, frames: int) -> Past:
        """Return a state in which the rows with indices `rows` hold `other`, whose cache is full. The rest go on.

        Rows then differ in length, so the shorter ones are padded on the left. There is room for the longest to reach
        `frames` future frames. `past` can still be used.
        """
        cache, length = past.cache.splice(past.length, rows, other.cache, self.positions(frames))
        return Past(cache, length, past.last_frame.index_copy(0, rows, other.last_frame))
