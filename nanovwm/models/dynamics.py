"""iVideoGPT's dynamics model: a LLaMA over the tokenizer's codes, steered by actions.

With V context codes and D dynamics codes, a clip is one sequence:

    [M context] (ctx-sep [M context])...   frame-sep [N dynamics]   frame-sep [N dynamics] ...
     ids 0..V-1   id V+D                    id V+D+1  ids V..V+D-1
                                            + action           ^ the reward is read here

The action that leads to a frame is added to the embedding of the separator that opens it.

Trained with masks, the same model fills in a whole frame in a few passes: see masked_sampler.py.

Shapes: B rows, L tokens, C context frames, F future frames, M and N as above, A action size, W width.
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
    context_codes: int  # V
    dynamics_codes: int  # D
    context_frames: int  # C
    context_tokens: int  # M
    frame_tokens: int  # N

    @classmethod
    def of(cls, config: CompressiveVQConfig) -> Self:
        tokens = config.grid**2, (config.grid // config.patch_size) ** 2
        return cls(config.num_vq_embeddings, config.num_dyn_embeddings, config.context_length, *tokens)

    @property
    def vocab_size(self) -> int:
        return self.context_codes + self.dynamics_codes + 2

    @property
    def frame_separator(self) -> int:
        return self.vocab_size - 1

    @property
    def mask(self) -> int:
        """The context separator never stands in a frame, so it serves there, and no checkpoint needs a new row."""
        return self.vocab_size - 2

    @property
    def dynamics_ids(self) -> slice:
        return slice(self.context_codes, self.context_codes + self.dynamics_codes)

    def length(self, frames: int) -> int:
        """The tokens of the context and `frames` future frames."""
        return self.context_frames * (self.context_tokens + 1) - 1 + frames * (self.frame_tokens + 1)

    def join(self, context: Tensor, future: Tensor) -> Tensor:
        """Codes [B, C, M] and [B, F, N] to ids [B, L]."""
        context = F.pad(context, (1, 0), value=self.frame_separator - 1).flatten(1)[:, 1:]
        future = F.pad(future + self.context_codes, (1, 0), value=self.frame_separator).flatten(1)
        return torch.cat([context, future], 1)

    def split(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `join`."""
        context = F.pad(ids[:, : self.length(0)], (1, 0)).unflatten(1, (self.context_frames, -1))
        return context[..., 1:], self.by_frame(ids)[..., 1:] - self.context_codes

    def pooled(self, context: Tensor) -> Tensor:
        """The last frame of the context's embeddings [B, L, W], averaged down to a future frame's grid: [B, N, W]."""
        side, patch = math.isqrt(self.frame_tokens), math.isqrt(self.context_tokens // self.frame_tokens)
        return context[:, -self.context_tokens :].unflatten(1, (side, patch, side, patch)).mean((2, 4)).flatten(1, 2)

    def visible(self, positions: Tensor) -> Tensor:
        """[T, T] for masked decoding: the context is causal, and a frame sees all of itself and of what came before."""
        start = self.length(0)
        groups = positions.where(positions < start, start + (positions - start) // (1 + self.frame_tokens))
        return groups <= groups[:, None]

    def by_frame(self, x: Tensor) -> Tensor:
        """The future's part of `x` [B, L, ...], as [B, F, 1 + N, ...]."""
        future = x[:, self.length(0) :]
        return future.unflatten(1, (future.shape[1] // (1 + self.frame_tokens), 1 + self.frame_tokens))


class Prediction(NamedTuple):
    logits: Tensor  # [B, F·(1 + N) - 1, vocabulary] for each token after the first frame separator
    rewards: Tensor | None  # [B, F]
    actions: Tensor | None  # [B, F, 1 + N, A]
    scored: Tensor | None  # which of the logits count, if not all

    def mean(self, values: Tensor) -> Tensor:
        """Of a value for each of the logits. Every clip weighs the same."""
        return values.mean() if self.scored is None else ((values * self.scored).sum(1) / self.scored.sum(1)).mean()


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Of each of `targets` [B, T]."""
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none").view(targets.shape)


def mask_embeddings(mask: Tensor, before: Tensor, pushes: Tensor | None) -> Tensor:
    """What a hidden code is read as [..., N, W]: the `mask`, the code a frame `before`, and the action's `pushes`.

    In training the frame before is masked too, and this keeps it in sight. So one pass trains on every frame.
    """
    return mask + before if pushes is None else mask + before + pushes[..., None, :]


class Dynamics(nn.Module):
    def __init__(
        self,
        config: LlamaConfig,
        layout: TokenLayout,
        action_size: int = 0,
        reward: bool = False,
        action_recon: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        if config.vocab_size != layout.vocab_size:
            raise ValueError(f"vocab_size is {config.vocab_size}, but the tokenizer has {layout.vocab_size} ids")
        self.layout, self.action_size = layout, action_size
        self.llm = Llama(config, dropout)
        self.action_linear = nn.Linear(action_size, config.hidden_size) if action_size else None
        self.reward_linear = nn.Linear(config.hidden_size, 1) if reward else None
        self.action_recon_linear = nn.Linear(config.hidden_size, action_size) if action_recon else None
        if self.action_linear is not None:  # so that adding actions leaves a pre-trained model as it was
            nn.init.zeros_(self.action_linear.weight)
            nn.init.zeros_(self.action_linear.bias)

    @classmethod
    def for_weights(cls, config: LlamaConfig, layout: TokenLayout, weights: Mapping[str, Tensor]) -> Self:
        """An untrained model with the heads that `weights` has: no config records them."""
        action = weights.get("action_linear.weight")
        action_size = 0 if action is None else action.shape[-1]
        return cls(
            config, layout, action_size, "reward_linear.weight" in weights, "action_recon_linear.weight" in weights
        )

    def forward(self, ids: Tensor, actions: Tensor | None = None, masked: Tensor | None = None) -> Prediction:
        """Read whole clips: `ids` [B, L] and `actions` [B, F, A]. `masked` [B, F, N] are codes to hide and predict."""
        layout, start, x, visible = self.layout, self.layout.length(0), self.llm.model.embed_tokens(ids), None
        pushes = None if self.action_linear is None else self.action_linear(actions).to(x.dtype)
        if masked is not None:
            future, mask = layout.by_frame(x), self.llm.model.embed_tokens(ids.new_tensor(layout.mask))
            before = torch.cat([layout.pooled(x[:, :start])[:, None], future[:, :-1, 1:]], 1)
            blank = F.pad(mask_embeddings(mask, before, pushes), (0, 0, 1, 0))  # a separator is never masked
            x = torch.cat([x[:, :start], blank.where(F.pad(masked, (1, 0))[..., None], future).flatten(1, 2)], 1)
            visible = layout.visible(torch.arange(ids.shape[1], device=ids.device))
        if pushes is not None:
            x = x.index_add(1, torch.arange(start, ids.shape[1], 1 + layout.frame_tokens, device=ids.device), pushes)
        hidden = self.llm.model(x, visible=visible)
        frames = layout.by_frame(hidden)  # [B, F, 1 + N, W]
        # A token predicts the next one, but a mask predicts what it hides.
        predicting = hidden[:, start:-1] if masked is None else hidden[:, start + 1 :]
        return Prediction(
            self.llm.lm_head(predicting),
            None if self.reward_linear is None else self.reward_linear(frames[:, :, -1])[..., 0],
            None if self.action_recon_linear is None else self.action_recon_linear(frames),
            None if masked is None else F.pad(masked, (1, 0)).flatten(1)[:, 1:],
        )

    def losses(self, out: Prediction, ids: Tensor, actions: Tensor | None, rewards: Tensor | None) -> dict[str, Tensor]:
        """The unweighted training losses of `out = self(ids, actions)`; `rewards` is [B, F], NaN if unknown."""
        losses = {"token_loss": out.mean(cross_entropy(out.logits, ids[:, self.layout.length(0) + 1 :]))}
        if out.rewards is not None and rewards is not None:
            losses["reward_loss"] = (out.rewards.float() - rewards).where(~rewards.isnan(), 0).square().mean()
        if out.actions is not None and actions is not None:
            losses["action_recon_loss"] = F.mse_loss(out.actions.float(), actions[:, :, None].expand_as(out.actions))
        return losses


class Sampler(nn.Module):
    """Draws frames from a `Dynamics`, whose weights it shares. The caller keeps the `Past` between frames."""

    class Past(NamedTuple):
        cache: KVCache
        length: int  # the tokens in the cache
        unread: Tensor  # [B, T, W] what was drawn last, if it has not been through the model yet
        last: Tensor  # [B, N, W] the last frame's embeddings, for `mask_embeddings`. Only masked decoding keeps them up

    def __init__(self, dynamics: Dynamics) -> None:
        super().__init__()
        self.layout, self.transformer = dynamics.layout, dynamics.llm.model
        self.action_linear, self.reward_linear = dynamics.action_linear, dynamics.reward_linear
        # Only dynamics ids may be drawn, so the other half of the head is never computed.
        rows = dynamics.llm.lm_head.weight.detach()[self.layout.dynamics_ids]
        self.head: nn.Module = nn.Linear(rows.shape[1], len(rows), bias=False, device="meta")
        self.head.weight = nn.Parameter(rows, requires_grad=False)
        self.static_shapes = False  # attend to the whole cache, as a compiled `next_code` must
        self.draws_a_frame = self.layout.frame_tokens

    def start(self, context: Tensor, samples: int, frames: int) -> Past:
        """Read the codes `context` [B, C, M] once, for B·`samples` rows with room for `frames` frames."""
        ids = self.layout.join(context, context.new_zeros(len(context), 0, self.layout.frame_tokens))
        x, used, room = self.transformer.embed_tokens(ids), ids.shape[1], self.layout.length(frames)
        cache = KVCache.empty(self.transformer.config, len(x), room if samples == 1 else used, x)
        self.transformer(x, None, cache.upto(used))
        if samples > 1:
            cache = cache.fork(samples, used, room)
        last = self.layout.pooled(x).repeat_interleave(samples, 0)
        return self.Past(cache, used, last[:, :0], last)

    def fork(self, past: Past, branches: int, frames: int) -> Past:
        """`branches` adjacent rows for each row, with room until `frames` frames after the context."""
        cache, length, nothing, last = self.caught_up(past)
        cache = cache.fork(branches, length, self.layout.length(frames))
        return self.Past(cache, length, nothing.repeat(branches, 1, 1), last.repeat_interleave(branches, 0))

    def restart(self, past: Past, rows: Tensor, context: Tensor, frames: int) -> Past:
        """Begin `rows` [R] again from the codes `context` [R, C, M]. The others go on, and `past` stays as it was."""
        (cache, length, nothing, last), fresh = self.caught_up(past), self.start(context, 1, 0)
        cache, length = cache.splice(length, rows, fresh.cache, self.layout.length(frames))
        return self.Past(cache, length, nothing, last.index_copy(0, rows, fresh.last))

    def next_code(
        self, x: Tensor, positions: Tensor, cache: KVCache, uniform: Tensor, temperature: float, top_k: int | None
    ) -> tuple[Tensor, Tensor]:
        """The decode step: read `x` [B, T, W], and return a code [B] with its embedding [B, 1, W]."""
        code = sample(self.head(self.transformer(x, positions, cache)[:, -1]), uniform, temperature, top_k)
        return code, self.transformer.embed_tokens(code[:, None] + self.layout.context_codes)

    def next_frame(
        self, past: Past, action: Tensor | None, uniform: Tensor, temperature: float, top_k: int | None
    ) -> tuple[Tensor, Tensor | None, Past]:
        """Codes [B, N] and rewards [B] of the frame that `action` [B, A] leads to. `uniform` [draws, B] is noise."""
        cache, length, x, codes = past.cache, past.length, self.opening(past, action), []
        for noise in uniform:
            positions = torch.arange(length, length := length + x.shape[1], device=x.device)
            window = cache if self.static_shapes else cache.upto(length)
            code, x = self.next_code(x, positions, window, noise, temperature, top_k)
            codes.append(code)
        return torch.stack(codes, 1), *self.close(past._replace(length=length, unread=x))

    def read_frame(self, past: Past, action: Tensor | None, codes: Tensor) -> tuple[Tensor | None, Past]:
        """As `next_frame`, but its `codes` are given, so one pass reads them."""
        x = self.transformer.embed_tokens(codes + self.layout.context_codes)
        _, past = self.read(past, torch.cat([self.opening(past, action), x[:, :-1]], 1))
        return self.close(past._replace(unread=x[:, -1:]))

    def opening(self, past: Past, action: Tensor | None) -> Tensor:
        """What is read before a frame's first code: the code held back, and the separator that carries the action."""
        separator = self.transformer.embed_tokens.weight[self.layout.frame_separator].expand(len(past.unread), 1, -1)
        if self.action_linear is not None:
            separator = separator + self.action_linear(action)[:, None]
        return torch.cat([past.unread, separator], 1)

    def close(self, past: Past) -> tuple[Tensor | None, Past]:
        """Read a frame's last code for its reward. With no reward head it waits for the separator, to save a pass."""
        if self.reward_linear is None:
            return None, past
        hidden, past = self.read(past, past.unread)
        return self.reward_linear(hidden[:, -1])[:, 0], past

    def caught_up(self, past: Past) -> Past:
        return self.read(past, past.unread)[1] if past.unread.shape[1] else past

    def read(self, past: Past, x: Tensor) -> tuple[Tensor, Past]:
        positions = torch.arange(past.length, end := past.length + x.shape[1], device=x.device)
        hidden = self.transformer(x, positions, past.cache.upto(end), self.visible(positions))
        return hidden, past._replace(length=end, unread=x[:, :0])

    def visible(self, positions: Tensor) -> Tensor | None:
        """Which of the new tokens each one sees. None is causal."""
        return None
