"""Image quality metrics for single frames: PSNR, SSIM and MSE.

Shapes: B frames, C channels, H height, W width.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

MAX_PSNR = 50.0  # in dB; a cap, so that one perfectly predicted still frame can't dominate a mean
SSIM_BATCH = 64  # frames per call, which bounds the memory


def gaussian_blur(x: Tensor, window: int = 11, sigma: float = 1.5) -> Tensor:
    """Blur each channel of `x` [B, C, H, W], keeping only the positions where the whole window fits."""
    channels = x.shape[1]
    window = min(window, *x.shape[2:])
    offsets = torch.arange(window, device=x.device) - (window - 1) / 2
    weights = (-offsets.square() / (2 * sigma**2)).softmax(dim=0)  # [window]: a Gaussian that sums to 1
    # A Gaussian is separable: blur along the rows, then along the columns.
    kernel = weights.to(x.dtype).expand(channels, 1, 1, window)
    x = F.conv2d(x, kernel, groups=channels)
    return F.conv2d(x, kernel.mT, groups=channels)


def ssim(x: Tensor, y: Tensor) -> Tensor:
    """Return the structural similarity [B] (Wang et al., 2004) of each pair of frames [B, 3, H, W] in 0..1."""
    if x.is_cuda:  # cuDNN may convolve float32 as TF32, whose ten bits are too few for a variance found by subtracting
        x = x.double()
        y = y.double()
    c1 = 0.01**2  # the paper's constants, which keep the ratios stable where their denominators are near 0
    c2 = 0.03**2

    # One blur gives all five local means.
    stacked = torch.cat([x, y, x * x, y * y, x * y], dim=1)  # [B, 15, H, W]
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = gaussian_blur(stacked).chunk(5, dim=1)
    squared_means = mean_x**2 + mean_y**2
    product_of_means = mean_x * mean_y
    covariance = mean_xy - product_of_means
    variances = mean_xx + mean_yy - squared_means  # of x plus that of y

    luminance = (2 * product_of_means + c1) / (squared_means + c1)
    contrast_structure = (2 * covariance + c2) / (variances + c2)
    return (luminance * contrast_structure).mean(dim=(1, 2, 3)).float()


def rounded(frames: Tensor) -> Tensor:
    """Return float `frames` clipped to 0..1 and rounded to 8 bits, as saving and reloading an image would."""
    return (frames.clamp(0, 1) * 255).round() / 255


def score(prediction: Tensor, truth: Tensor, eight_bit: bool = True) -> dict[str, Tensor]:
    """Return the "psnr", "ssim" and "mse" [...] of frames [..., 3, H, W] in 0..1. The two shapes broadcast.

    With `eight_bit`, both are rounded first and PSNR is capped at MAX_PSNR. Without it, the scores follow the piqa
    library, as in the iVideoGPT paper: nothing is rounded, and PSNR stops at 80 dB.
    """
    if eight_bit:
        prediction = rounded(prediction)
        truth = rounded(truth)
    x, y = torch.broadcast_tensors(prediction, truth)

    mse = (x - y).square().mean(dim=(-3, -2, -1))
    if eight_bit:
        psnr = -10 * mse.log10()  # infinite for a perfect frame
        psnr = psnr.clamp(max=MAX_PSNR)
    else:
        psnr = -10 * (mse + 1e-8).log10()  # this epsilon is what stops it at 80 dB

    frame_shape = x.shape[-3:]
    x_batches = x.reshape(-1, *frame_shape).split(SSIM_BATCH)
    y_batches = y.reshape(-1, *frame_shape).split(SSIM_BATCH)
    similarities = [ssim(x_batch, y_batch) for x_batch, y_batch in zip(x_batches, y_batches, strict=True)]
    return {"psnr": psnr, "ssim": torch.cat(similarities).view(mse.shape), "mse": mse}
