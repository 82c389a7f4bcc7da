"""Picture quality: PSNR, SSIM and MS-SSIM."""

import math

import pytorch_msssim
import torch
from torch import Tensor


def psnr(mean_squared_error: float) -> float:
    """Return decibels, for values that span 0 to 1."""
    if not 0 < mean_squared_error < math.inf:
        return math.inf if mean_squared_error == 0 else math.nan
    return -10 * math.log10(mean_squared_error)


def ssim(first: Tensor, second: Tensor) -> Tensor | None:
    """Return scikit-image's SSIM of each pair of pictures, or None where they are too small."""
    from skimage.metrics import structural_similarity  # slow to import, and seldom needed

    if min(first.shape[2:]) < 7:
        return None
    pairs = zip(first.cpu().numpy(), second.cpu().numpy(), strict=True)
    values = [structural_similarity(a, b, data_range=1, channel_axis=0) for a, b in pairs]
    return torch.tensor(values)


def ms_ssim(first: Tensor, second: Tensor) -> Tensor | None:
    """Return the MS-SSIM of each pair, or None where they are too small for its five scales."""
    if min(first.shape[2:]) <= 160:
        return None
    return pytorch_msssim.ms_ssim(first.float(), second.float(), 1, size_average=False).cpu()
