"""The task transfer function (TTF): the MTF at one contrast and dose, from the edge of a rod."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

BINS_PER_PIXEL = 4
# The transform is padded to so many times its length, so that its curve is smooth.
PADDING = 4


class RodEdge:
    """The edge of a rod of `radius_mm`, and `reach_mm` to each side of it.

    `distances_mm` gives each pixel's distance from the rod's centre. The pixels lie at all
    distances, so they sample the edge more finely than their grid does.
    """

    def __init__(
        self, distances_mm: NDArray[Any], radius_mm: float, reach_mm: float, pixel_mm: float
    ) -> None:
        self._step_mm = pixel_mm / BINS_PER_PIXEL
        self._near = np.abs(distances_mm - radius_mm) < reach_mm
        offsets = distances_mm[self._near] - radius_mm
        self._grid = np.arange(-reach_mm, reach_mm, self._step_mm)
        _, self._bins, self._counts = np.unique(
            np.rint(offsets / self._step_mm), return_inverse=True, return_counts=True
        )
        self._places = np.bincount(self._bins, offsets) / self._counts
        self._length = PADDING * len(self._grid)
        frequencies = fft.rfftfreq(self._length, self._step_mm)
        self.frequencies = frequencies[frequencies <= 0.5 / pixel_mm]

    def spread(self, image: NDArray[Any]) -> NDArray[Any]:
        """The edge spread function."""
        means = np.bincount(self._bins, image[self._near]) / self._counts
        return np.asarray(np.interp(self._grid, self._places, means))

    def transfer(self, spread: NDArray[Any]) -> NDArray[Any]:
        """At `frequencies`, in cycles per mm. Without an edge it is 0."""
        line = np.diff(spread)
        # Only the outer half is tapered: it holds noise, and the middle holds the edge.
        outwards = np.abs(np.linspace(-1, 1, len(line)))
        line = line * np.cos(np.pi * (outwards - 0.5).clip(0)) ** 2
        gains = np.abs(fft.rfft(line, self._length))[: len(self.frequencies)]
        if not gains[0]:
            return np.zeros(len(gains))
        # Binning and differencing have each blurred it by one step.
        return np.asarray(gains / gains[0] / np.sinc(self.frequencies * self._step_mm) ** 2)


def falls_to(level: float, frequencies: NDArray[Any], gains: NDArray[Any]) -> float:
    """The first frequency at which `gains` is down to `level`, or else the last one."""
    below = np.flatnonzero(gains <= level)
    if not len(below):
        return float(frequencies[-1])
    around = [below[0], max(below[0] - 1, 0)]
    return float(np.interp(level, gains[around], frequencies[around]))
