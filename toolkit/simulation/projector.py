"""Parallel-beam projection and filtered back-projection, through the Fourier slice theorem.

FINUFFT moves between the image's grid and the views' spokes.
"""

import math
from collections.abc import Callable
from typing import Any

import finufft
import numpy as np
from numpy.typing import NDArray
from scipy import fft

Array = NDArray[np.float32]
Response = Callable[[NDArray[Any]], NDArray[Any]]
"""A gain at frequencies in cycles per mm."""

ACCURACY = 1e-3


class Projector:
    """For images of `shape` with square pixels. A sinogram is (views, bins), centred on bin 0."""

    def __init__(self, shape: tuple[int, ...], pixel_mm: float, views: int, bin_mm: float) -> None:
        self.shape, self.pixel_mm, self.views, self.bin_mm = shape, pixel_mm, views, bin_mm
        self.bins = fft.next_fast_len(int(math.hypot(*shape) * pixel_mm / bin_mm) + 1, real=True)
        self.offsets_mm = fft.fftfreq(self.bins, 1 / self.bins) * bin_mm
        self._frequencies = fft.rfftfreq(self.bins, bin_mm)
        angles = np.arange(views) * np.pi / views
        radii = 2 * np.pi * pixel_mm * self._frequencies
        self._spokes = [np.outer(f(angles), radii).astype("f4").ravel() for f in (np.sin, np.cos)]

    def project(self, image: Array) -> Array:
        """Line integrals, in the image's unit times mm."""
        values = finufft.nufft2d2(*self._spokes, image.astype("c8"), eps=ACCURACY, nthreads=1)
        # Beyond its own limit, the image's spectrum only repeats.
        gain = (self._frequencies <= 0.5 / self.pixel_mm) * self.pixel_mm**2 / self.bin_mm
        spectra = values.reshape(self.views, -1) * gain.astype("f4")
        return np.asarray(fft.irfft(spectra, self.bins), np.float32)

    def reconstruct(self, sinogram: Array, kernel: Response) -> Array:
        # A ramp that is sampled in frequency would shift the mean, so it is sampled in space.
        taps = np.rint(self.offsets_mm / self.bin_mm)
        ramp = fft.rfft(
            np.where(taps, -(taps % 2) / (np.pi * (taps + (taps == 0))) ** 2, 0.25)
        ).real
        # Only half of each spoke is there.
        ramp[1:] *= 2
        gain = ramp * kernel(self._frequencies) * np.pi / (self.views * self.bins * self.bin_mm)
        spectra = fft.rfft(sinogram) * gain.astype("f4")
        values = spectra.astype("c8").ravel()
        image = finufft.nufft2d1(*self._spokes, values, self.shape, eps=ACCURACY, nthreads=1)
        return np.ascontiguousarray(image.real)
