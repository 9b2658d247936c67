"""One-pass prediction: a dynamics model in which a whole frame is one token, so that a step is one forward pass.

Clips are token ids as in dynamics.py, and the LLaMA is the same, but it never sees a vocabulary. An FSQ code or a
keypoint's is a few small integers, its digits. A linear layer reads all of a frame's digits, and another gives a
distribution for each digit of the next frame:

    input     context   nothing + a0   frame 0 + a1   frame 1 + a2   ...     a1 is the action that leads to frame 1
    output              frame 0        frame 1        frame 2

Design choices:
- A digit's distribution is a logistic, rounded to integers, around the last frame's digit plus a predicted change.
- Digits that were sampled independently would blend the outcomes of a random world: a ball half to the left, and half
  to the right. So the frame's distribution is a mixture. One of a few modes is sampled first, and then every digit.
- The means learn from their absolute error, and only the scales and the modes' weights from the likelihood. That weighs
  an error by the model's confidence, and so would neglect the few hard steps, such as a touch.
- A touch is rare, and hangs on a pixel or two between keypoints. From their places alone, the LLaMA would need far more
  steps to find that. So the first layer also reads which of them are close, and on which side.
- Small errors in the keypoints would add up, until a long rollout had bent its objects. So a linear layer also moves
  the last keypoints, and is penalised for any noise that it lets through. It keeps only the ways in which they really
  vary, and so pulls them back into shape.
- The heads read the output that predicted a frame together with that frame, so a reward suits the mode that was drawn.

Shapes are those of dynamics.py, with G digits in a frame and K modes.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from .dynamics import Dynamics, Past, Prediction, Readout, Sampler, TokenLayout
from .keypoints import POSITIONS
from .llama import MLP, KVCache, LlamaConfig, sample

KEYPOINT_GAIN = 4  # a keypoint's digits enter as -4..4 and the grid's as -1..1, since small moves matter
TOUCH = 64  # the reach of `touches`, in a keypoint's digits: 4 of 64 pixels
CHANGE_GAIN = 0.25  # of the head's output, so that a new model predicts little change
ROLLOUT_SPREAD = 0.3  # of a mode's scales. Its digits' noise is independent, so all of it would distort objects
NOISE_PENALTY = 0.005  # on `straighten`. Much more, and it shrinks what the LLaMA must then put back
KEYPOINT_WEIGHT = 6  # of their error, beside the grid's. At 1, the grid's noise takes most of what the LLaMA can learn
# Of the error's weight, this goes to all modes alike. They then part for outcomes that really differ, but not for
# noise, which a rollout would take for a change in speed.
LOSER_SHARE = 0.3


class Digits:
    """Converts between a layout's codes and their digits. The first digit of a code is its most significant."""

    def __init__(self, layout: TokenLayout, device: torch.device) -> None:
        self.keypoints = layout.keypoints
        self.grid_codes = layout.frame_tokens - layout.keypoints
        self.grid_digits = self.grid_codes * len(layout.fsq_levels)
        self.fsq_levels = torch.tensor(layout.fsq_levels, device=device)
        self.point_levels = torch.tensor([POSITIONS, POSITIONS], device=device)
        self.levels = torch.cat([self.fsq_levels.repeat(self.grid_codes), self.point_levels.repeat(self.keypoints)])
        self.middle = (self.levels - 1) / 2  # [G] these also stand for no frame, before the first
        self.gains = 2 / (self.levels - 1)  # [G] from digits to the network's units
        self.gains[self.grid_digits :] *= KEYPOINT_GAIN
        # A policy's signal is weak, so the grid's many noisy digits are turned down for it, and velocities up.
        is_grid = torch.arange(len(self.levels), device=device) < self.grid_digits
        self.policy_gains = torch.cat([torch.where(is_grid, 0.5, 1.0), torch.where(is_grid, 0.1, 3.0)])  # [2·G]

    def of(self, codes: Tensor) -> Tensor:
        """Return the digits [..., G] of `codes` [..., N], as floats."""
        grid, points = codes.split([self.grid_codes, self.keypoints], dim=-1)
        return torch.cat([unpacked(grid, self.fsq_levels), unpacked(points, self.point_levels)], dim=-1).float()

    def codes(self, digits: Tensor) -> Tensor:
        """Return the codes [..., N] of `digits` [..., G]."""
        grid, points = digits.long().split([self.grid_digits, 2 * self.keypoints], dim=-1)
        return torch.cat([packed(grid, self.fsq_levels), packed(points, self.point_levels)], dim=-1)


def place_values(levels: Tensor) -> Tensor:
    return levels.prod() // levels.cumprod(dim=0)


def unpacked(codes: Tensor, levels: Tensor) -> Tensor:
    return (codes[..., None] // place_values(levels) % levels).flatten(-2)


def packed(digits: Tensor, levels: Tensor) -> Tensor:
    by_code = digits.unflatten(-1, (digits.shape[-1] // len(levels), len(levels)))
    return (by_code * place_values(levels)).sum(dim=-1)


def touches(points: Tensor) -> Tensor:
    """Return [..., 3·pairs] for the digits `points` [..., keypoints, 2]: a bump where two meet, and its two slopes."""
    count = points.shape[-2]
    first, second = torch.triu_indices(count, count, offset=1, device=points.device)
    offsets = (points[..., first, :] - points[..., second, :]) / TOUCH  # [..., pairs, 2]
    bumps = 3 * (-offsets.square().sum(dim=-1, keepdim=True).clamp(max=20)).exp()  # denormal numbers would be slow
    return torch.cat([bumps, 2 * bumps * offsets], dim=-1).flatten(-2)


class FrameDistribution(NamedTuple):
    """A mixture of K modes, in each of which a frame's digits are independent. All is float32, in digits."""

    logits: Tensor  # [..., K]
    means: Tensor  # [..., K, G]
    scales: Tensor  # [..., G]

    def joint_log_probs(self, digits: Tensor, levels: Tensor) -> Tensor:
        """Return the log-probability [..., K] of each mode together with `digits` [..., G]."""
        digits = digits[..., None, :]
        widths = 1 / self.scales[..., None, :]  # of one digit's interval, in the standard logistic's units
        middles = (digits - self.means.detach()) * widths
        # sigmoid(b) - sigmoid(a) = sigmoid(b)·sigmoid(-a)·(1 - exp(a - b)). The first and last digit take the tails.
        has_lower = digits > 0
        has_higher = digits < levels - 1
        log_probs = F.logsigmoid(middles + widths / 2) * has_higher + F.logsigmoid(widths / 2 - middles) * has_lower
        inner = (-torch.expm1(-widths)).log() * (has_lower & has_higher)
        return self.logits.log_softmax(dim=-1) + log_probs.sum(dim=-1) + inner.sum(dim=-1)

    def sample(self, uniform: Tensor, temperature: float, levels: Tensor, spread: float = 1.0) -> Tensor:
        """Return each row's digits [B, G], from the random numbers `uniform` [B, 1 + G]. `spread` scales the noise."""
        mode = sample(self.logits, uniform[:, 0], temperature, top_k=None)  # [B]
        digits = self.means.take_along_dim(mode[:, None, None], dim=1)[:, 0]
        if temperature:
            digits = digits + spread * temperature * self.scales * uniform[:, 1:].logit(eps=1e-6)
        return digits.round().clamp(min=0).minimum(levels - 1)


class OnePassDynamics(Dynamics):
    """Takes the arguments of `Dynamics`, and the number of `modes`. `Prediction.logits` is a `FrameDistribution`."""

    def __init__(self, config: LlamaConfig, layout: TokenLayout, *args: Any, modes: int = 1, **options: Any) -> None:
        super().__init__(replace(config, tie_word_embeddings=False), layout, *args, **options)
        if not layout.fsq_levels:
            raise ValueError("one-pass decoding needs a tokenizer with fsq_levels")
        self.modes = modes
        self._digits: dict[torch.device, Digits] = {}
        W = config.hidden_size
        G = digit_count(layout)
        self.context_linear = nn.Linear(layout.context_frames * layout.context_tokens * len(layout.fsq_levels), W)
        pairs = layout.views * math.comb(layout.keypoints // layout.views, 2)
        self.llm.model.embed_tokens = nn.Linear(2 * G + 3 * pairs, W)  # type: ignore[assignment]
        self.llm.lm_head = nn.Linear(W, modes + modes * G + G)
        self.straighten = None
        if layout.keypoints:
            self.straighten = nn.Linear(2 * layout.keypoints, 2 * layout.keypoints, bias=False)
            nn.init.zeros_(self.straighten.weight)
        heads = (self.reward_linear, self.termination_linear, self.state_linear, self.action_recon_linear)
        self.readout_mlp = MLP(config) if any(heads) else None

    @classmethod
    def for_weights(
        cls, config: LlamaConfig, layout: TokenLayout, weights: Mapping[str, Tensor], **options: Any
    ) -> Self:
        context_digits = layout.context_frames * layout.context_tokens * len(layout.fsq_levels)
        if "context_linear.weight" in weights and weights["context_linear.weight"].shape[-1] != context_digits:
            raise ValueError("this one-pass transformer takes another number of context frames, which can't change")
        G = digit_count(layout)
        modes = max((len(weights.get("llm.lm_head.weight", ())) - G) // (1 + G), 1)
        return super().for_weights(config, layout, weights, modes=modes)

    @property
    def digits(self) -> Digits:
        """It isn't kept in buffers, since a model may be built on the meta device, or cast to 16 bits."""
        device = self.context_linear.weight.device
        if device not in self._digits:
            with torch.inference_mode(False):  # training may use it later
                self._digits[device] = Digits(self.layout, device)
        return self._digits[device]

    def forward(self, ids: Tensor, actions: Tensor | None = None) -> Prediction:
        context, future = self.layout.split(ids)
        nothing = self.digits.middle.expand(len(ids), 2, -1)
        frames = torch.cat([nothing, self.digits.of(future)], dim=1)  # [B, 2 + F, G]
        embeddings = self.embed_frames(frames)  # [B, 1 + F, W]
        x = torch.cat([self.embed_context(context), self.with_actions(embeddings[:, :-1], actions)], dim=1)
        with sdpa_kernel(SDPBackend.MATH):  # for so few tokens, a fused kernel's backward pass is many times slower
            hidden = self.llm.model(x)[:, 1:]  # [B, F, W]

        readout = self.read_frame(hidden, embeddings[:, 1:], actions)
        recovered_actions = None
        if self.action_recon_linear is not None:
            recovered_actions = self.action_recon_linear(readout.hidden)[:, :, None]
        passed_noise = None
        if self.straighten is not None:  # FSDP has the whole weight only during this call
            weight = self.straighten.weight.float()
            passed_noise = (weight + torch.eye(len(weight), device=ids.device)).norm(dim=1).mean()
        distribution = self.distribution(hidden, frames[:, 1:-1])
        return Prediction(distribution, readout, recovered_actions, passed_noise=passed_noise)

    def embed_context(self, context: Tensor) -> Tensor:
        """Return the one token [B, 1, W] of the codes `context` [B, C, M]."""
        levels = self.digits.fsq_levels
        digits = unpacked(context.flatten(1), levels).unflatten(1, (-1, len(levels)))
        values = (digits * 2 / (levels - 1) - 1).flatten(1)
        return self.context_linear(values.to(self.context_linear.weight.dtype))[:, None]

    def frame_features(self, frames: Tensor) -> Tensor:
        """Return [B, T - 1, 2·G] for all but the first of the digits `frames` [B, T, G]: each, and its change."""
        digits = self.digits
        earlier, frames = frames[:, :-1], frames[:, 1:]
        is_first = (earlier == digits.middle).all(dim=-1, keepdim=True)  # then it shows no change
        return torch.cat([(frames - digits.middle) * digits.gains, (frames - earlier) * digits.gains * ~is_first], -1)

    def embed_frames(self, frames: Tensor) -> Tensor:
        """Return the embeddings [B, T - 1, W] of `frame_features`, and of those frames' `touches`."""
        views = self.layout.views
        points = frames[:, 1:, self.digits.grid_digits :].unflatten(-1, (views, self.layout.keypoints // views, 2))
        features = torch.cat([self.frame_features(frames), touches(points).flatten(2)], dim=-1)
        features = features.to(self.context_linear.weight.dtype)
        with torch.autocast(frames.device.type, enabled=False):  # half precision would round the keypoints
            return self.llm.model.embed_tokens(features)

    def with_actions(self, embeddings: Tensor, actions: Tensor | None) -> Tensor:
        if self.action_linear is None:
            return embeddings
        assert actions is not None, "this model takes actions"
        return embeddings + self.action_linear(actions.to(embeddings.dtype))

    def distribution(self, hidden: Tensor, last: Tensor) -> FrameDistribution:
        """Return the distribution of the next frame, from the output `hidden` [..., W] and the `last` [..., G]."""
        gains = self.digits.gains
        K, G = self.modes, len(gains)
        logits, changes, log_scales = self.llm.lm_head(hidden).float().split([K, K * G, G], dim=-1)
        if self.straighten is not None:
            grid_digits = self.digits.grid_digits
            points = (last - self.digits.middle)[..., grid_digits:].to(self.straighten.weight.dtype)
            with torch.autocast(last.device.type, enabled=False):
                last = last + F.pad(self.straighten(points), (grid_digits, 0))
        means = last[..., None, :] + changes.unflatten(-1, (K, G)) * (CHANGE_GAIN / gains)
        scales = 0.03 + (log_scales - 2).clamp(max=2).exp() / gains  # at the floor, a digit is as good as certain
        return FrameDistribution(logits, means, scales)

    def read_frame(self, hidden: Tensor, embedding: Tensor, actions: Tensor | None) -> Readout:
        """Run the heads on the output `hidden` [..., W] that predicted a frame, and that frame's `embedding`."""
        hidden = hidden + F.rms_norm(embedding, embedding.shape[-1:])
        if self.readout_mlp is not None:
            hidden = hidden + self.readout_mlp(hidden)
        return self.read_heads(hidden, actions)

    def log_probs(self, out: Prediction, ids: Tensor) -> Tensor:
        _, future = self.layout.split(ids)
        return out.logits.joint_log_probs(self.digits.of(future), self.digits.levels).logsumexp(dim=-1)

    def code_losses(
        self, out: Prediction, ids: Tensor, given_frames: int, distances: Tensor | None
    ) -> dict[str, Tensor]:
        digits = self.digits
        _, future = self.layout.split(ids)
        targets = digits.of(future[:, given_frames:])  # [B, F, G]
        distribution = FrameDistribution(*(part[:, given_frames:] for part in out.logits))
        joint = distribution.joint_log_probs(targets, digits.levels)  # [B, F, K]

        # Each mode learns from the frames that it explains, as in expectation-maximisation.
        shares = joint.detach().softmax(dim=-1) * (1 - LOSER_SHARE) + LOSER_SHARE / self.modes
        errors = (distribution.means - targets[:, :, None]).abs() * digits.gains  # [B, F, K, G]
        error = errors[..., : digits.grid_digits].mean(dim=-1)
        if out.passed_noise is not None:
            keypoint_error = errors[..., digits.grid_digits :].mean(dim=-1) + NOISE_PENALTY * out.passed_noise
            error = error + KEYPOINT_WEIGHT * keypoint_error
        return {
            "token_loss": -joint.logsumexp(dim=-1).mean() / self.layout.frame_tokens,
            "digit_loss": (shares * error).sum(dim=-1).mean(),
        }


def digit_count(layout: TokenLayout) -> int:
    """G."""
    return (layout.frame_tokens - layout.keypoints) * len(layout.fsq_levels) + 2 * layout.keypoints


class OnePassSampler(Sampler):
    """A `Sampler` with one position of the KV cache for each frame. `Past.last_frame` has the last two's digits."""

    dynamics: OnePassDynamics

    def __init__(self, dynamics: Dynamics) -> None:
        super().__init__(dynamics)
        self.noise_size = 1 + digit_count(self.layout)

    def next_frame(
        self, past: Past, action: Tensor | None, uniform: Tensor, temperature: float, top_k: int | None
    ) -> tuple[Tensor, Tensor | None, Past]:
        """A `top_k` of 1 is greedy. Any other changes nothing, as there is no list of codes to cut."""
        model = self.dynamics
        x = model.with_actions(model.embed_frames(past.last_frame)[:, 0], action)  # [B, W]
        hidden, past = self.read(past, x[:, None])
        distribution = model.distribution(hidden[:, 0], past.last_frame[:, 1])
        digits = distribution.sample(uniform.T, 0 if top_k == 1 else temperature, model.digits.levels, ROLLOUT_SPREAD)

        last_two = torch.stack([past.last_frame[:, 1], digits], dim=1)
        readout = model.read_frame(hidden[:, 0], model.embed_frames(last_two)[:, 0], action)
        return model.digits.codes(digits), readout.rewards, Past(past.cache, past.length, last_two, readout)

    def read_frames(self, past: Past, actions: Tensor | None, codes: Tensor) -> Past:
        model = self.dynamics
        frames = torch.cat([past.last_frame, model.digits.of(codes)], dim=1)  # [B, 2 + F, G]
        embeddings = model.embed_frames(frames)  # [B, 1 + F, W]
        hidden, past = self.read(past, model.with_actions(embeddings[:, :-1], actions))
        readout = model.read_frame(hidden[:, -1], embeddings[:, -1], None if actions is None else actions[:, -1])
        return Past(past.cache, past.length, frames[:, -2:], readout)

    def prefill(self, context: Tensor) -> Past:
        x = self.dynamics.embed_context(context)  # [B, 1, W]
        cache = KVCache.empty(self.transformer.config, len(x), 1, like=x)
        self.transformer(x, cache=cache)
        return Past(cache, 1, last_frame=self.dynamics.digits.middle.expand(len(x), 2, -1))

    def positions(self, frames: int) -> int:
        return 1 + frames
