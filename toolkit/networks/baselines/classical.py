"""What BM3D and K-SVD share: NumPy inside a module, and the noise level."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Plane = NDArray[np.float64]

BLOCK = 8
# In the default range this is -300 HU: air has less noise than tissue, and is clipped.
DARKEST = -0.75
# Blocks above this share hold edges. In white noise it lies at 0.96 sigma.
QUANTILE, AT_QUANTILE = 0.35, 0.96


class Classical(nn.Module):
    """Denoises each plane by itself.

    `sigma` is the noise's standard deviation in the image's unit, of which it sees `scale` as 1.
    Without it, each plane's own is estimated.
    """

    scale = 1.0

    def __init__(self, sigma: float | None = None) -> None:
        super().__init__()
        if sigma is not None and not (isinstance(sigma, int | float) and 0 < sigma < math.inf):
            raise ValueError("sigma must be a number above 0")
        self.sigma = sigma

    def denoise(self, plane: Plane, sigma: float) -> Plane:
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        planes = images.flatten(0, 1).numpy().astype(np.float64)
        for plane in planes:
            sigma = estimate_sigma(plane) if self.sigma is None else self.sigma / self.scale
            if sigma > 0:
                plane[:] = self.denoise(plane, sigma)
        return torch.from_numpy(planes).float().reshape(images.shape)


def estimate_sigma(plane: Plane) -> float:
    """The spread within quiet blocks. Wavelet estimates miss most of CT's correlated noise."""
    down, across = (side // BLOCK for side in plane.shape)
    blocks = plane[: down * BLOCK, : across * BLOCK].reshape(down, BLOCK, across, BLOCK)
    spreads, means = blocks.std((1, 3), ddof=1), blocks.mean((1, 3))
    varied = spreads > 1e-6
    for usable in (varied & (means > DARKEST), varied):
        if usable.any():
            return float(np.quantile(spreads[usable], QUANTILE)) / AT_QUANTILE
    return 0.0
