"""PSNR, SSIM and RMSE of one slice inside a display window."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

ABDOMEN_WINDOW = (-300.0, 300.0)
SSIM_WINDOW = 7


@dataclass(frozen=True)
class Scores:
    psnr_db: float
    ssim: float
    rmse_hu: float


def score(image: NDArray[Any], truth: NDArray[Any], window: tuple[float, float]) -> Scores:
    """Compare two (H, W) images after clipping both to `window`, which is also the data range."""
    low, high = window
    a, b = ((np.clip(x.astype(float), low, high) - low) / (high - low) for x in (image, truth))
    rmse = math.sqrt(np.mean((a - b) ** 2))
    return Scores(
        psnr_db=-20 * math.log10(rmse) if rmse else math.inf,
        ssim=float(ssim_map(a, b, _box_mean).mean()),
        rmse_hu=rmse * (high - low),
    )


def ssim_map[Array: Any](a: Array, b: Array, local_mean: Callable[[Array], Array]) -> Array:
    """SSIM (Wang et al. 2004) for a data range of 1, on NumPy arrays or tensors.

    As in scikit-image's default, windows are uniform and covariances are sample covariances.
    """
    c1, c2 = 0.01**2, 0.03**2
    unbiased = SSIM_WINDOW**2 / (SSIM_WINDOW**2 - 1)
    mean_a, mean_b = local_mean(a), local_mean(b)
    squares = mean_a * mean_a + mean_b * mean_b
    variances = unbiased * (local_mean(a * a + b * b) - squares)
    covariance = unbiased * (local_mean(a * b) - mean_a * mean_b)
    luminance = (2 * mean_a * mean_b + c1) / (squares + c1)
    similarity: Array = luminance * (2 * covariance + c2) / (variances + c2)
    return similarity


def _box_mean(x: NDArray[Any]) -> NDArray[Any]:
    for axis in (0, 1):
        x = sliding_window_view(x, SSIM_WINDOW, axis).mean(-1)
    return x
