"""The noise power spectrum (NPS) of square regions."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft


def noise_of(repeats: NDArray[Any]) -> NDArray[Any]:
    """What differs among repeated scans, along the first axis. It has their noise's variance."""
    count = len(repeats)
    return np.asarray((repeats - repeats.mean(0)) * (count / (count - 1)) ** 0.5)


def power_spectrum(noise: NDArray[Any], pixel_mm: float) -> NDArray[Any]:
    """Of each (side, side) region, in HU² mm². Its integral over frequency is the variance."""
    return np.asarray(np.abs(fft.fft2(noise)) ** 2 * (pixel_mm / noise.shape[-1]) ** 2)


def ring_frequencies(side: int, pixel_mm: float) -> NDArray[Any]:
    """In cycles per mm, up to Nyquist's."""
    return np.asarray(fft.rfftfreq(side, pixel_mm))


def ring_means(spectra: NDArray[Any]) -> NDArray[Any]:
    """Average (..., side, side) over all directions, at `ring_frequencies`."""
    side = spectra.shape[-1]
    steps = fft.fftfreq(side, 1 / side)
    members = np.rint(np.hypot(steps[:, None], steps)).reshape(-1, 1) == np.arange(side // 2 + 1)
    return np.asarray(spectra.reshape(*spectra.shape[:-2], -1) @ members / members.sum(0))
