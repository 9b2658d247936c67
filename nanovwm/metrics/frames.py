"""PSNR, SSIM and MSE of single frames."""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_PSNR = 50.0  # so that one still frame can't carry a mean


def gaussian_blur(x: Tensor, window: int = 11, sigma: float = 1.5) -> Tensor:
    """Blur each channel of [B, C, H, W], keeping only the positions where the whole window fits."""
    window = min(window, *x.shape[2:])
    taps = (-(torch.arange(window, device=x.device) - (window - 1) / 2).square() / (2 * sigma**2)).softmax(0)
    rows = taps.to(x.dtype).expand(x.shape[1], 1, 1, window)
    return F.conv2d(F.conv2d(x, rows, groups=x.shape[1]), rows.mT, groups=x.shape[1])


def ssim(x: Tensor, y: Tensor) -> Tensor:
    """Wang et al. (2004), for each of [B, 3, H, W] in 0..1."""
    if x.is_cuda:  # cuDNN may convolve float32 with TF32's ten bits, too few for a variance found by subtracting
        x, y = x.double(), y.double()
    mean_x, mean_y, xx, yy, xy = gaussian_blur(torch.cat([x, y, x * x, y * y, x * y], 1)).chunk(5, 1)
    squares, product = mean_x**2 + mean_y**2, mean_x * mean_y
    luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
    structure = (2 * (xy - product) + 0.03**2) / (xx + yy - squares + 0.03**2)
    return (luminance * structure).mean((1, 2, 3)).float()


def rounded(frames: Tensor) -> Tensor:
    """As a saved picture would give them."""
    return (frames.clamp(0, 1) * 255).round() / 255


def score(prediction: Tensor, truth: Tensor, eight_bit: bool = True) -> dict[str, Tensor]:
    """The scores [...] of frames [..., 3, H, W] in 0..1. The two shapes broadcast.

    Without `eight_bit` they are piqa's, as in the iVideoGPT paper: nothing is rounded, and PSNR stops at 80 dB.
    """
    x, y = torch.broadcast_tensors(*(rounded(frames) if eight_bit else frames for frames in (prediction, truth)))
    mse = (x - y).square().mean((-3, -2, -1))
    pieces = zip(*(frames.reshape(-1, *x.shape[-3:]).split(64) for frames in (x, y)), strict=True)
    return {
        "psnr": (-10 * mse.log10()).clamp(max=MAX_PSNR) if eight_bit else -10 * (mse + 1e-8).log10(),
        "ssim": torch.cat([ssim(*piece) for piece in pieces]).view(mse.shape),
        "mse": mse,
    }
