"""Noise for images from 0 to 1. Nothing is clipped."""

from typing import Literal

import numpy as np
from numpy.typing import NDArray

Noise = Literal["gaussian", "speckle", "poisson", "rician"]
WHITE = 255
"""As in the papers, sigma is stated on a scale from 0 to this."""


def add_noise(
    image: NDArray[np.float32], kind: Noise, sigma: float, rng: np.random.Generator
) -> NDArray[np.float32]:
    """`sigma` is the standard deviation on white. Speckle and Poisson noise fall below it."""
    spread = sigma / WHITE
    if not spread:
        return image
    if kind == "poisson":
        counts = rng.poisson(image.clip(0).astype(float) / spread**2)
        return np.asarray(counts * spread**2 + image.clip(None, 0), np.float32)
    noise = np.float32(spread) * rng.standard_normal(image.shape, np.float32)
    if kind == "rician":
        other = spread * rng.standard_normal(image.shape, np.float32)
        return np.asarray(np.hypot(image + noise, other))
    return image + (image * noise if kind == "speckle" else noise)
