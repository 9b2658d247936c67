"""Sample plans for CEM and MPPI, with noise that is correlated in time: a plan that only jitters gets nowhere.

A model at stride k takes k real actions a step, joined. So time here is real time, F·k actions of size A / k.

Shapes: B independent problems, P plans, F steps per plan, A action size, k stride.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

MIN_STD = 0.05  # as a fraction of the action range: a floor, so that later rounds still explore


def gaussian_noise(
    rngs: Sequence[np.random.Generator], shape: tuple[int, int, int], stride: int, beta: float | None
) -> Tensor:
    """Return noise [B, P, F, A] of unit variance, for `shape` (P, F, A).

    By default half of the variance is shared by the whole plan, and half by the k actions of a step.
    With `beta`, it is iCEM's coloured noise.
    """
    P, frames, A = shape
    size = A // stride
    noises = []
    for rng in rngs:
        if beta is None:
            noise = (rng.normal(size=(P, frames, size)) + rng.normal(size=(P, 1, size))) / np.sqrt(2)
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


def allowed_choices(bounds: tuple[Tensor, Tensor], choices: int) -> Tensor:
    """Return a mask [A, choices] of floats: 1 for the discrete actions within `bounds`."""
    low, high = bounds
    integers = torch.arange(choices)
    return ((low[:, None] <= integers) & (integers <= high[:, None])).float()
