"""Search for the best plan by sampling: model predictive path integral control (MPPI), or the cross-entropy method.

Each round samples plans, scores them, and refits the distribution to them by weight. The cross-entropy method (CEM)
weighs the best plans, the elites, equally. MPPI weighs every plan by exp(score), and starts around the last step's
plan, so it goes on improving one plan from step to step. Both refit the deviation too, as TD-MPC2 does.

Some noise is correlated in time, since a plan that only jitters gets nowhere. A model at stride k takes k real actions
a step, joined, so time here is real time: F·k actions of size A / k. Nothing here knows of world models.

Shapes: B independent problems, P plans, F steps per plan, A action size, k stride.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...arguments import checked_count, checked_number
from ...messages import InputError

DEFAULT_METHOD = "mppi"
MIN_STD = 0.05  # as a fraction of the action range: a floor, so that later rounds still explore
SHARPNESS = 3.0  # in MPPI, the last elite has exp(-SHARPNESS) of the best plan's weight
WARM_START = 0.5  # how far MPPI's first distribution is moved towards the first guess
MAX_BETA = 10  # by now only the lowest frequency is left


@dataclass
class Search:
    """The settings of a search, as `plan` names them. They are checked here, and trusted below."""

    frames: int  # F
    plans: int  # P
    rounds: int
    elites: int
    method: str = DEFAULT_METHOD
    beta: float | None = None  # the noise's power falls as 1/f^β along time

    def __post_init__(self) -> None:
        self.frames = checked_count(self.frames, "frames", 1024)
        self.plans = checked_count(self.plans, "plans", 1 << 16)
        self.rounds = checked_count(self.rounds, "rounds", 1000)
        self.elites = min(checked_count(self.elites, "elites", 1 << 16), self.plans)
        if self.method not in ("cem", "mppi"):
            raise InputError(f"method must be 'cem' or 'mppi', not {self.method!r:.60}")
        if self.beta is not None:
            self.beta = checked_number(self.beta, "beta")
            if self.beta > MAX_BETA:
                raise InputError(f"beta must be from 0 to {MAX_BETA}, not {self.beta:g}")


def best_plan(
    score: Callable[[Tensor], Tensor],
    search: Search,
    bounds: tuple[Tensor, Tensor],
    choices: int,
    stride: int,
    rngs: Sequence[np.random.Generator],
    guesses: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the best plan [B, F, A] that was tried, and its score [B].

    `score` maps actions [B, P, F, A] to scores [B, P]. `bounds` are the least and the greatest action [A].
    `choices` is the number of discrete actions, or 0 for continuous ones. `guesses` [B, n, F, A] are tried first.
    Each problem has its own RNG, so its result doesn't depend on the rest of the batch.
    """
    low, high = bounds
    shape = (search.plans, search.frames, len(low))
    is_mppi = search.method == "mppi"
    weigh = softmax_weights if is_mppi else elite_weights

    # Continuous actions are drawn from a Gaussian, and discrete ones by their probabilities.
    mean = (low + high) / 2
    std = (high - low) / 2
    integers = torch.arange(choices)
    allowed = (low[:, None] <= integers) & (integers <= high[:, None])  # [A, choices]
    probs = allowed / allowed.sum(dim=1, keepdim=True)
    best = None
    if is_mppi and guesses is not None:
        if choices:
            probs = probs.lerp(F.one_hot(guesses[:, :1].long(), choices).float(), WARM_START)
        else:
            mean = mean.lerp(guesses[:, :1], WARM_START)

    for _ in range(search.rounds):
        # Sample plans. The first is the best so far.
        if choices:
            gumbel = gumbel_noise(rngs, (*shape, choices), stride, search.beta)
            actions = (probs.log() + gumbel).argmax(dim=-1).float()  # the Gumbel-max trick samples from `probs`
        else:
            noise = gaussian_noise(rngs, shape, stride, search.beta)
            if is_mppi and search.plans > 2:
                noise[:, 1] = 0  # the weighted mean is MPPI's own answer, so it is tried too
            actions = (mean + std * noise).clamp(low, high)
        if best is not None:
            actions[:, :1] = best
        elif guesses is not None:
            actions[:, : guesses.shape[1]] = guesses[:, : search.plans]

        # Score and weigh them.
        scores = score(actions).cpu()  # [B, P]
        best = actions.take_along_dim(scores.argmax(dim=1).view(-1, 1, 1, 1), dim=1)  # [B, 1, F, A]
        weights = weigh(scores, search.elites)[..., None, None]  # [B, P, 1, 1]

        # Refit the distribution.
        if choices:
            probs = (weights[..., None] * F.one_hot(actions.long(), choices)).sum(dim=1, keepdim=True)
            probs = probs + allowed * MIN_STD / choices
        else:
            mean = (weights * actions).sum(dim=1, keepdim=True)  # [B, 1, F, A]
            variance = (weights * (actions - mean).square()).sum(dim=1, keepdim=True)
            std = variance.sqrt().maximum(MIN_STD * (high - low))
    assert best is not None
    return best[:, 0], scores.amax(dim=1)


def elite_weights(scores: Tensor, elites: int) -> Tensor:
    """Return CEM's weights [B, P]: equal for the `elites` best plans, and 0 for the rest."""
    order = scores.argsort(dim=1, descending=True, stable=True)
    return torch.zeros_like(scores).scatter(1, order[:, :elites], 1 / elites)


def softmax_weights(scores: Tensor, elites: int) -> Tensor:
    """Return MPPI's weights [B, P], which sum to 1, and are the same if `scores` are shifted or scaled.

    A fixed temperature would need tuning for each task's units. This one follows the gap from the best score to the
    last elite's, which a few dreadful plans can't stretch.
    """
    scores = scores.double()
    top = scores.topk(elites, dim=1).values  # [B, elites], largest first
    best = top[:, :1]
    temperature = (best - top[:, -1:]) / SHARPNESS
    logits = ((scores - best) / temperature).nan_to_num(nan=-torch.inf)  # a score of -inf gets no weight
    logits = logits.masked_fill(scores == best, 0)  # for ties, where the temperature is 0
    return logits.softmax(dim=1).float()


def gaussian_noise(
    rngs: Sequence[np.random.Generator], shape: tuple[int, int, int], stride: int, beta: float | None
) -> Tensor:
    """Return noise [B, P, F, A] of unit variance, for `shape` (P, F, A).

    By default a step's k actions share their noise. In every fourth plan, half of the variance is shared by all steps,
    so that it travels far. The others can turn at every step, as getting round an object needs.
    With `beta`, it is iCEM's coloured noise.
    """
    P, frames, A = shape
    size = A // stride
    noises = []
    for rng in rngs:
        if beta is None:
            noise = rng.normal(size=(P, frames, size))
            noise[3::4] = (noise[3::4] + rng.normal(size=(P // 4, 1, size))) / np.sqrt(2)
            noise = np.tile(noise, stride)
        else:
            noise = coloured(rng.normal(size=(P, frames * stride, size)), beta)
        noises.append(noise.reshape(shape))
    return torch.from_numpy(np.stack(noises)).float()


def gumbel_noise(
    rngs: Sequence[np.random.Generator], shape: tuple[int, int, int, int], stride: int, beta: float | None
) -> Tensor:
    """Return Gumbel noise [B, P, F, A, choices]. Where it repeats in time, a plan repeats its action.

    By default every second plan holds one action through each step, and the others choose all k freely.
    With `beta`, it is coloured noise mapped to the Gumbel distribution (a Gaussian copula).
    """
    P, frames, A, choices = shape
    size = A // stride * choices
    noises = []
    for rng in rngs:
        if beta is None:
            noise = rng.gumbel(size=(P, frames, stride, size))
            noise[1::2] = noise[1::2, :, :1]
        else:
            normal = coloured(rng.normal(size=(P, frames * stride, size)), beta)
            log_uniform = torch.special.log_ndtr(torch.from_numpy(normal)).numpy()
            noise = -np.log(-log_uniform)
        noises.append(noise.reshape(shape))
    return torch.from_numpy(np.stack(noises))


def coloured(white: np.ndarray, beta: float) -> np.ndarray:
    """Filter `white` noise [P, T, size] along time, to a power of 1/f^β and the same variance, as iCEM does."""
    T = white.shape[1]
    frequencies = np.abs(np.fft.fftfreq(T)).clip(min=1 / T)  # the constant part has the lowest frequency's power
    power = frequencies**-beta
    gains = np.sqrt(power / power.mean())  # [T]
    spectrum = np.fft.fft(white, axis=1) * gains[:, None]
    return np.fft.ifft(spectrum, axis=1).real
