"""iVideoGPT's dynamics model: a LLaMA that predicts future frames' codes, and rewards, from a context and actions.

The tokenizer (compressive_vq.py) turns each of a clip's first C frames, its context, into M codes from a codebook of
size V. It turns each later, future frame into N codes from a second, dynamics codebook of size D. A code is an index
into its codebook. A token id is an index into the transformer's vocabulary, which holds both codebooks:

    ids 0 .. V-1      context codes            id V+D      the context separator, between context frames
    ids V .. V+D-1    dynamics codes, plus V   id V+D+1    the frame separator, before each future frame

A clip is one sequence. With C = 2, M = 4 and N = 3, writing | and S for the two separators:

    c c c c | c c c c   S d d d   S d d d   ...
                        ^     ^
                        |     the frame's reward, and whether it ended the task, are predicted at its last code
                        the action that leads to the frame is embedded, and added to this separator's embedding

`TokenLayout` describes that sequence. `Dynamics` holds the weights, and runs whole clips at once for training.
`Sampler` uses the same weights to generate one frame at a time, with a KV cache.

Design choices:
- Actions and rewards are not tokens. So a model that was pre-trained on video alone can be given them later, with the
  same vocabulary and the same positions. Nor is the robot's own state: a model that reads it takes it as more columns
  of each action, and predicts its change beside the reward.
- By default the model is autoregressive, and takes N forward passes per frame. It can instead be trained to fill in
  masked codes, as in MaskGIT, and then takes only a few. masked_sampler.py generates that way. On a first reading, skip
  whatever is marked "masked prediction only".
- Submodules are named as in iVideoGPT's published checkpoints.

Shapes: B rows (the sequences of a batch), L tokens in a whole sequence, T tokens in one forward pass, F future frames,
A action size, W the transformer's width; and C, M, N, V and D as above.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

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

    @classmethod
    def of(cls, config: CompressiveVQConfig) -> Self:
        """Return the layout for a tokenizer's codes. Each frame's codes are a grid, flattened row by row."""
        rows, columns = config.future_grid
        return cls(
            context_codes=config.num_vq_embeddings,
            dynamics_codes=config.num_dyn_embeddings,
            context_frames=config.context_length,
            context_tokens=math.prod(config.context_grid),
            frame_tokens=rows * columns,
            frame_columns=None if rows == columns else columns,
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
    def mask(self) -> int:
        """The id of the mask token (masked prediction only).

        The context separator never occurs in a future frame, so it is reused, and no checkpoint needs a new embedding.
        """
        return self.context_separator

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

    def code_logits(self, logits: Tensor) -> Tensor:
        """Return `Prediction.logits` as [B, F, N, D]: by frame, without separators, and over the dynamics codes."""
        logits = F.pad(logits[..., self.dynamics_ids], (0, 0, 1, 0))  # there is no prediction of the first separator
        return logits.unflatten(1, (-1, 1 + self.frame_tokens))[:, :, 1:]

    def pooled(self, context: Tensor) -> Tensor:
        """Return the last context frame's embeddings, average-pooled from M to N: [B, N, W] (masked prediction only).

        `context` [B, length(0), W] is the embedded context. The result serves as the frame before the first future one.
        """
        columns = self.frame_columns or math.isqrt(self.frame_tokens)
        patch = math.isqrt(self.context_tokens // self.frame_tokens)
        last_frame = context[:, -self.context_tokens :]  # [B, M, W]
        patches = last_frame.unflatten(1, (-1, patch, columns, patch))
        means = patches.mean(dim=(2, 4))  # [B, rows, columns, W]
        return means.flatten(1, 2)

    def visible(self, positions: Tensor) -> Tensor:
        """Return the block-causal attention mask, bool [T, T], of the tokens at `positions` (masked prediction only).

        Entry [i, j] is true if token i attends to token j. A token attends to its own block and to all earlier ones.
        Each context token is a block by itself, and each future frame with its separator is one block.
        """
        context_length = self.length(0)
        frame_index = (positions - context_length) // (1 + self.frame_tokens)
        block = torch.where(positions < context_length, positions, context_length + frame_index)  # [T]
        return block <= block[:, None]


class Prediction(NamedTuple):
    """What `Dynamics` returns. Its P = F·(1 + N) - 1 targets are the tokens after the first frame separator."""

    logits: Tensor  # [B, P, vocab_size]
    rewards: Tensor | None  # [B, F], if the model has a reward head
    actions: Tensor | None  # [B, F, 1 + N, A] each frame's action as recovered from each token, if it has that head
    scored: Tensor | None  # bool [B, P] the targets that count in the loss, such as the masked ones; None means all
    termination_logits: Tensor | None = None  # [B, F] logits that each frame ended the task, given that head
    state_changes: Tensor | None = None  # [B, F, state_size] the change in the robot's state, given that head

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean of `values` [B, P] over the targets that count. Every clip has the same weight."""
        if self.scored is None:
            return values.mean()
        totals = (values * self.scored).sum(dim=1)  # [B]
        counts = self.scored.sum(dim=1)
        return (totals / counts).mean()

    def without_first(self, count: int) -> "Prediction":
        """Return the prediction with its first `count` targets left out of every mean. The shapes stay the same.

        A model for long rollouts is given its first future frames, so it must not be trained to predict them.
        """
        if not count:
            return self
        B, P, _ = self.logits.shape
        scored = (torch.arange(P, device=self.logits.device) >= count).expand(B, P)
        return self._replace(scored=scored if self.scored is None else scored & self.scored)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the float32 cross-entropy [B, T] of each of `targets` [B, T] under `logits` [B, T, vocab_size]."""
    losses = F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none")
    return losses.view(targets.shape)


def scalar_head(head: nn.Linear | None, hidden: Tensor) -> Tensor | None:
    """Return the one output [...] of an optional head for `hidden` [..., W], or None if the model lacks that head."""
    return None if head is None else head(hidden)[..., 0]


def mask_embeddings(mask: Tensor, before: Tensor, pushes: Tensor | None) -> Tensor:
    """Return the input embeddings [..., N, W] of masked positions (masked prediction only).

    Each is the sum of the mask token's embedding `mask` [W], the embedding at the same position in the previous frame,
    `before` [..., N, W], and the action embedding `pushes` [..., W], if any. Training masks all frames at once, so
    attention sees only part of the previous frame. `before` is unmasked, as it is when generating, and says nothing of
    this frame's own codes. Adding it here lets one forward pass train on every frame.
    """
    embeddings = mask + before
    if pushes is not None:
        embeddings = embeddings + pushes[..., None, :]
    return embeddings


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
        inputs = action_size + state_size
        self.action_linear = nn.Linear(inputs, config.hidden_size) if inputs else None
        self.reward_linear = nn.Linear(config.hidden_size, 1) if reward else None
        self.action_recon_linear = nn.Linear(config.hidden_size, action_size) if action_recon else None
        self.termination_linear = nn.Linear(config.hidden_size, 1) if termination else None
        self.state_linear = nn.Linear(config.hidden_size + inputs, state_size) if state_size else None
        if self.action_linear is not None:  # start at zero, so that adding actions leaves a pre-trained model as it was
            nn.init.zeros_(self.action_linear.weight)
            nn.init.zeros_(self.action_linear.bias)

    @classmethod
    def for_weights(cls, config: LlamaConfig, layout: TokenLayout, weights: Mapping[str, Tensor]) -> Self:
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
        return cls(config, layout, action_size, reward, action_recon, termination=termination, state_size=state_size)

    def forward(self, ids: Tensor, actions: Tensor | None = None, masked: Tensor | None = None) -> Prediction:
        """Predict the future tokens of whole clips `ids` [B, L] in one pass, with teacher forcing.

        `actions` [B, F, A] holds the action that leads to each future frame. With `masked` (bool [B, F, N]) this is
        masked prediction: the marked codes are hidden from the model, and only they count in the loss.
        """
        layout = self.layout
        L = ids.shape[1]
        context_length = layout.length(0)  # also the position of the first frame separator

        # Embed the tokens and the actions.
        x = self.llm.model.embed_tokens(ids)  # [B, L, W]
        action_embeddings = None
        if self.action_linear is not None:
            action_embeddings = self.action_linear(actions).to(x.dtype)  # [B, F, W]
        attention_mask = None  # causal
        if masked is not None:
            x = self._mask_codes(x, masked, action_embeddings)
            attention_mask = layout.visible(torch.arange(L, device=ids.device))
        if action_embeddings is not None:
            separator_positions = torch.arange(context_length, L, 1 + layout.frame_tokens, device=ids.device)  # [F]
            x = x.index_add(1, separator_positions, action_embeddings)

        hidden = self.llm.model(x, visible=attention_mask)  # [B, L, W]
        hidden_by_frame = layout.by_frame(hidden)  # [B, F, 1 + N, W]

        # Either way, the targets are ids[:, context_length + 1 :]. The context is given, and is never predicted.
        if masked is None:  # each position predicts the next token
            logits = self.llm.lm_head(hidden[:, context_length:-1])
            scored = None
        else:  # each masked position predicts its own token
            logits = self.llm.lm_head(hidden[:, context_length + 1 :])
            scored = F.pad(masked, (1, 0))  # [B, F, 1 + N], false at the separators
            scored = scored.flatten(1)[:, 1:]

        at_last_code = hidden_by_frame[:, :, -1]  # [B, F, W]
        rewards = scalar_head(self.reward_linear, at_last_code)
        termination_logits = scalar_head(self.termination_linear, at_last_code)
        recovered_actions = None
        if self.action_recon_linear is not None:
            recovered_actions = self.action_recon_linear(hidden_by_frame)
        state_changes = None
        if self.state_linear is not None and actions is not None:
            state_changes = self.state_linear(torch.cat([at_last_code, actions], dim=2))
        return Prediction(logits, rewards, recovered_actions, scored, termination_logits, state_changes)

    def _mask_codes(self, x: Tensor, masked: Tensor, action_embeddings: Tensor | None) -> Tensor:
        """Return the embeddings `x` [B, L, W] with `mask_embeddings` in place of the `masked` [B, F, N] codes."""
        layout = self.layout
        future = layout.by_frame(x)  # [B, F, 1 + N, W]
        mask_token = self.llm.model.embed_tokens(torch.tensor(layout.mask, device=x.device))  # [W]
        context = x[:, : layout.length(0)]

        # Shift by one frame, so that each future frame lines up with the frame before it.
        last_context_frame = layout.pooled(context)[:, None]  # [B, 1, N, W]
        earlier_frames = future[:, :-1, 1:]  # [B, F - 1, N, W], without their separators
        previous = torch.cat([last_context_frame, earlier_frames], dim=1)
        replacements = mask_embeddings(mask_token, previous, action_embeddings)  # [B, F, N, W]

        # Pad both from N to 1 + N, for the separator. It is never masked.
        replacements = F.pad(replacements, (0, 0, 1, 0))
        is_masked = F.pad(masked, (1, 0))
        future = torch.where(is_masked[..., None], replacements, future)
        return torch.cat([context, future.flatten(1, 2)], dim=1)

    def losses(self, out: Prediction, ids: Tensor, actions: Tensor | None, rewards: Tensor | None) -> dict[str, Tensor]:
        """Return the unweighted training losses of `out = self(ids, actions)`, by name.

        `rewards` [B, F] holds the true rewards. It is NaN where one is unknown, and that counts as an error of 0.
        The losses of the termination head and the state head depend on the data's statistics, so the caller adds those.
        """
        targets = ids[:, self.layout.length(0) + 1 :]
        token_losses = cross_entropy(out.logits, targets)
        losses = {"token_loss": out.mean(token_losses)}
        if out.rewards is not None and rewards is not None:
            errors = out.rewards.float() - rewards
            errors = errors.where(~rewards.isnan(), 0)
            losses["reward_loss"] = errors.square().mean()
        if out.actions is not None and actions is not None:
            true_actions = actions[:, :, None, : self.action_size].expand_as(out.actions)
            losses["action_recon_loss"] = F.mse_loss(out.actions.float(), true_actions)
        return losses


class Sampler(nn.Module):
    """Generate frames from a `Dynamics`, whose weights it shares, one code at a time with a KV cache.

    The sampler keeps nothing between calls. Each call returns the decode state, a `Past`, which the caller passes to
    the next. The KV cache is written in place, so to continue from one `Past` in several ways, use `fork`.

        past = sampler.start(context_codes, samples=1, frames=len(actions))  # prefill
        for action in actions:
            uniform = torch.rand(sampler.draws_a_frame, B)
            codes, rewards, past = sampler.next_frame(past, action, uniform, temperature=1.0, top_k=100)

    Pending tokens: a code enters the KV cache only when it is fed back into the transformer. Nothing has to be sampled
    after a frame's last code, since a separator always follows. So that code is left pending in `Past.unread`, and goes
    in together with the next frame's separator, which saves a forward pass per frame. With N = 3:

        input of each pass   [S]  [d1]  [d2]     [d3 S]  [d4]  [d5]
        code sampled          d1   d2    d3        d4     d5    d6     <- d6 is now pending

    A model with a reward, termination or state head can't wait, because those read the last code's hidden state.
    """

    class Past(NamedTuple):
        """The decode state. The sequence so far is the tokens in `cache`, followed by those in `unread`."""

        cache: KVCache
        length: int  # the positions of the cache that are filled, which is also the position of the next token
        unread: Tensor  # [B, T, W] the embeddings of the pending tokens; T is 0 if there are none
        last: Tensor  # [B, N, W] the previous frame's embeddings. Only subclasses use and update them
        termination_logits: Tensor | None = None  # [B] logits that the latest frame ended the task, given that head
        at_last_code: Tensor | None = None  # [B, W] the latest frame's last hidden state, given any head

    def __init__(self, dynamics: Dynamics) -> None:
        super().__init__()
        self.layout = dynamics.layout
        self.transformer = dynamics.llm.model
        self.action_linear = dynamics.action_linear
        self.reward_linear = dynamics.reward_linear
        self.termination_linear = dynamics.termination_linear
        self.state_linear = dynamics.state_linear
        # Only dynamics codes may be sampled, so the head is cut down to their rows. An index into its output is then a
        # code, not a token id. The meta device avoids allocating a weight that is replaced at once.
        head_weight = dynamics.llm.lm_head.weight.detach()[self.layout.dynamics_ids]  # [D, W], a view
        D, W = head_weight.shape
        self.head: nn.Module = nn.Linear(W, D, bias=False, device="meta")
        self.head.weight = nn.Parameter(head_weight, requires_grad=False)
        self.static_shapes = False  # set to True by whoever compiles `next_code`; see `next_frame`
        self.draws_a_frame = self.layout.frame_tokens  # how many random numbers `next_frame` needs for each row

    @property
    def has_heads(self) -> bool:
        return any(head is not None for head in (self.reward_linear, self.termination_linear, self.state_linear))

    def start(self, context: Tensor, samples: int, frames: int) -> Past:
        """Prefill the codes `context` [B, C, M], and return a state with room for `frames` future frames.

        The state has B·`samples` rows. Each context is run once, and its `samples` adjacent rows share it as a prefix.
        """
        B = len(context)
        no_future = context.new_zeros(B, 0, self.layout.frame_tokens)
        ids = self.layout.join(context, no_future)
        x = self.transformer.embed_tokens(ids)  # [B, length, W]
        length = ids.shape[1]
        capacity = self.layout.length(frames)
        if samples == 1:
            cache = KVCache.empty(self.transformer.config, B, capacity, like=x)
            self.transformer(x, cache=cache.upto(length))  # run only to fill the cache
        else:
            prefix = KVCache.empty(self.transformer.config, B, length, like=x)
            self.transformer(x, cache=prefix)
            cache = prefix.fork(samples, length, capacity)
        last = self.layout.pooled(x).repeat_interleave(samples, dim=0)  # [B·samples, N, W]
        no_pending = last[:, :0]  # [B·samples, 0, W]
        return self.Past(cache, length, no_pending, last)

    def next_frame(
        self, past: Past, action: Tensor | None, uniform: Tensor, temperature: float, top_k: int | None
    ) -> tuple[Tensor, Tensor | None, Past]:
        """Sample the frame that `action` [B, A] leads to. Return its codes [B, N], its rewards [B] and the new state.

        `uniform` [draws_a_frame, B] holds random numbers in [0, 1), and is the only source of randomness. The rewards
        are None if the model has no reward head.
        """
        length = past.length
        x = self.opening(past, action)  # [B, T, W]: any pending token, then the frame separator with the action added
        codes = []
        for noise in uniform:  # one decode step per code
            positions = torch.arange(length, length + x.shape[1], device=x.device)
            length += x.shape[1]
            cache = past.cache  # a compiled step needs the same shapes every time, so it attends to the whole cache
            if not self.static_shapes:
                cache = cache.upto(length)  # an eager step skips the slots that are still empty
            code, x = self.next_code(x, positions, cache, noise, temperature, top_k)
            codes.append(code)
        past = past._replace(length=length, unread=x)  # the last code is pending
        rewards, past = self.close(past)
        return torch.stack(codes, dim=1), rewards, past

    def next_code(
        self, x: Tensor, positions: Tensor, cache: KVCache, uniform: Tensor, temperature: float, top_k: int | None
    ) -> tuple[Tensor, Tensor]:
        """The decode step: add `x` [B, T, W] to the cache, and return the next code [B] and its embedding [B, 1, W]."""
        hidden = self.transformer(x, positions, cache)
        logits = self.head(hidden[:, -1])  # [B, D]
        code = sample(logits, uniform, temperature, top_k)
        token_id = code[:, None] + self.layout.context_codes  # [B, 1]
        return code, self.transformer.embed_tokens(token_id)

    def read_frame(self, past: Past, action: Tensor | None, codes: Tensor) -> tuple[Tensor | None, Past]:
        """Append a frame whose `codes` [B, N] are known, such as a real one. Return its rewards [B] and the new state.

        Nothing is sampled, so one pass takes the place of `next_frame`'s N, and leaves the state in the same form.
        """
        embeddings = self.transformer.embed_tokens(codes + self.layout.context_codes)  # [B, N, W]
        x = torch.cat([self.opening(past, action), embeddings[:, :-1]], dim=1)
        _, past = self.read(past, x)
        past = past._replace(unread=embeddings[:, -1:])  # the last code is pending
        return self.close(past)

    def fork(self, past: Past, branches: int, frames: int) -> Past:
        """Return a state in which each row has become `branches` adjacent rows, which share its tokens as a prefix.

        They have room for `frames` future frames, counting those so far. `past` can still be used.
        """
        past = self.caught_up(past)  # so that pending tokens are run once, not once per branch
        cache = past.cache.fork(branches, past.length, self.layout.length(frames))
        no_pending = past.unread.repeat(branches, 1, 1)  # [B·branches, 0, W]
        last = past.last.repeat_interleave(branches, dim=0)
        return self.Past(cache, past.length, no_pending, last)

    def restart(self, past: Past, rows: Tensor, context: Tensor, frames: int) -> Past:
        """Return a state in which the rows with indices `rows` [R] begin again from the codes `context` [R, C, M].

        The other rows go on, and `past` can still be used. Rows then differ in length, so the shorter ones are padded
        on the left; attention and RoPE skip the padding. There is room for the longest to reach `frames` future frames.
        """
        past = self.caught_up(past)  # the new rows have no pending token, so the others may not have one
        fresh = self.start(context, samples=1, frames=0)
        cache, length = past.cache.splice(past.length, rows, fresh.cache, self.layout.length(frames))
        last = past.last.index_copy(0, rows, fresh.last)
        return self.Past(cache, length, past.unread, last)

    def opening(self, past: Past, action: Tensor | None) -> Tensor:
        """Return the input [B, T, W] that opens a frame: the pending tokens, then the separator plus the action."""
        B = len(past.unread)
        separator_ids = torch.full((B, 1), self.layout.frame_separator, device=past.unread.device)
        separator = self.transformer.embed_tokens(separator_ids)  # [B, 1, W]
        if self.action_linear is not None:
            separator = separator + self.action_linear(action)[:, None]
        return torch.cat([past.unread, separator], dim=1)

    def close(self, past: Past) -> tuple[Tensor | None, Past]:
        """Finish a frame whose last code is pending, and return its rewards [B] and the new state.

        The heads need a pass over that code. Without any, the code stays pending.
        """
        if not self.has_heads:
            return None, past
        hidden, past = self.read(past, past.unread)
        return self.run_heads(past, hidden[:, -1])

    def run_heads(self, past: Past, at_last_code: Tensor) -> tuple[Tensor | None, Past]:
        """Return the rewards [B] of the hidden states `at_last_code` [B, W], and `past` with the other outputs."""
        termination_logits = scalar_head(self.termination_linear, at_last_code)
        past = past._replace(termination_logits=termination_logits, at_last_code=at_last_code)
        return scalar_head(self.reward_linear, at_last_code), past

    def state_changes(self, past: Past, action: Tensor | None) -> Tensor:
        """Return the state head's output [B, state_size] for the latest frame of `past`, which `action` led to."""
        assert self.state_linear is not None and past.at_last_code is not None and action is not None
        return self.state_linear(torch.cat([past.at_last_code, action], dim=1))

    def caught_up(self, past: Past) -> Past:
        """Return the state with no pending tokens, after running any that there are into the KV cache."""
        if past.unread.shape[1] == 0:
            return past
        _, past = self.read(past, past.unread)
        return past

    def read(self, past: Past, x: Tensor) -> tuple[Tensor, Past]:
        """Run `x` [B, T, W] into the KV cache in one pass. Return its hidden states [B, T, W] and the new state.

        `x` must begin with the pending tokens, if there are any. The new state has none.
        """
        end = past.length + x.shape[1]
        positions = torch.arange(past.length, end, device=x.device)
        hidden = self.transformer(x, positions, past.cache.upto(end), self.visible(positions))
        return hidden, past._replace(length=end, unread=x[:, :0])

    def visible(self, positions: Tensor) -> Tensor | None:
        """Return the attention mask among the tokens of one `read`. None means causal; `MaskedSampler` overrides it."""
        return None
