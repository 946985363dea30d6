"""Low-dose CT from a normal-dose slice: the noise that fewer photons add to its projections.

Only the noise is reconstructed, so the slice keeps its own resolution and CT numbers.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft
from scipy.ndimage import gaussian_filter1d

from toolkit.simulation.projector import Array, Projector, Response
from toolkit.simulation.scenes import AIR_HU
from toolkit.spec import FLOOR_HU, PADDING_BELOW_HU

WATER_PER_MM = 0.0192
VIEWS, BIN_MM, MOST_BINS = 576, 0.55, 4096
# The reference scanner, fitted to the 3 mm pairs of the Mayo training patients.
PHOTONS = 1.09e6
"""In a ray through the centre, at the full dose, for a patient of `REFERENCE_ATTENUATION`."""
REFERENCE_ATTENUATION = 6.5
MODULATION = 0.5
"""The tube current follows this power of a view's attenuation."""
BOWTIE_MM = 200
ELECTRONIC_PHOTONS = 13.5
# Scanners filter the rays behind metal, which would otherwise drown the image.
FEWEST_PHOTONS = 25

PATCH, FEWEST_PATCHES = 24, 8
SOFT_TISSUE_HU = (-200, 200)
# Below so many cycles per pixel, even a flat patch holds more anatomy than noise.
LOWEST_MEASURED = 0.17
# The flattest patches are also the quietest. This is measured on noise of a known level.
FLAT_GAIN = 1.18
# A slice with less of the reference scanner's noise than this was drawn, not scanned.
QUIETEST = 0.01


@dataclass(frozen=True)
class Kernel:
    """A gain of exp(-(f / `cutoff`) ** `order`), with f in cycles per mm."""

    cutoff: float
    order: float

    def __call__(self, frequency: Array) -> Array:
        return np.exp(-((frequency / self.cutoff) ** self.order))


KERNELS = {"smooth": Kernel(0.385, 2.2), "sharp": Kernel(0.78, 6)}
"""Like Siemens' B30f and D45f."""


class Scanner:
    """The photons behind one slice, (H, W) in HU."""

    def __init__(self, hu: Array, pixel_mm: float) -> None:
        self.hu, self.pixel_mm = hu, pixel_mm
        bin_mm = max(min(BIN_MM, pixel_mm), pixel_mm * math.hypot(*hu.shape) / MOST_BINS)
        self._projector = projector = Projector(hu.shape, pixel_mm, VIEWS, bin_mm)
        per_mm = np.asarray(np.maximum(hu / -AIR_HU + 1, 0) * WATER_PER_MM, np.float32)
        paths = projector.project(per_mm).clip(0, 30)
        thickest = gaussian_filter1d(paths[:, ::4], 5 / BIN_MM, mode="wrap").max(1, keepdims=True)
        current = np.exp(MODULATION * (thickest - REFERENCE_ATTENUATION)).clip(1 / 8, 4)
        bowtie = 1 / (1 + (projector.offsets_mm / BOWTIE_MM) ** 2) ** 2
        self._photons = np.float32(PHOTONS * bin_mm / BIN_MM * current * bowtie * np.exp(-paths))

    def at_dose(
        self, dose: float, kernel: Response, rng: np.random.Generator, *, clip: bool = True
    ) -> Array:
        """The slice at `dose` times its own. Padding stays as it is.

        With `clip`, the noise stops at -1024 HU if the slice's own does.
        """
        # The slice already holds the full dose's noise.
        noise = self._noise(self._variance(dose) - self._variance(1), kernel, rng)
        padding = self.hu < PADDING_BELOW_HU
        clipped = clip and not (self.hu[~padding] < FLOOR_HU).any()
        low = np.maximum(self.hu + noise, FLOOR_HU if clipped else PADDING_BELOW_HU)
        return np.where(padding, self.hu, low)

    def whole_noise(self, dose: float, kernel: Response, rng: np.random.Generator) -> Array:
        """What a scan at `dose` adds to a slice that was drawn, and so has no noise."""
        return self._noise(self._variance(dose), kernel, rng)

    def own_kernel(self) -> Response | None:
        """What gives the full dose the level and texture of the slice's own noise.

        It is measured in the flattest patches of soft tissue. Without those, or noise, it is None.
        """
        if min(self.hu.shape) < PATCH:
            return None
        patches = _patches(self.hu)
        means = patches.mean((2, 3))
        tissue = (SOFT_TISSUE_HU[0] < means) & (means < SOFT_TISSUE_HU[1])
        if tissue.sum() < FEWEST_PATCHES:
            return None
        reach = 0.5**0.5 / self.pixel_mm
        plain = self._noise(self._variance(1), lambda f: f <= reach, np.random.default_rng(0))
        own, expected = _spectra(patches[tissue]), _spectra(_patches(plain)[tissue])
        first = round(LOWEST_MEASURED * PATCH)
        roughness = own[:, 1:first].sum(1) / expected.sum(1)
        flat = np.argsort(roughness)[: max(FEWEST_PATCHES, len(own) // 5)]
        gains = FLAT_GAIN * np.sqrt(own[flat].sum(0) / expected[flat].sum(0))[first:]
        if gains.max() < QUIETEST:
            return None
        frequencies = np.arange(first, first + len(gains)) / (PATCH * self.pixel_mm)
        return lambda f: np.interp(f, frequencies, gains) * (f <= reach)

    def _variance(self, dose: float) -> Array:
        """Of the logarithm of a count."""
        count = dose * self._photons + FEWEST_PHOTONS
        return np.asarray((count + ELECTRONIC_PHOTONS**2) / count**2, np.float32)

    def _noise(self, variance: Array, kernel: Response, rng: np.random.Generator) -> Array:
        rays = np.sqrt(variance) * rng.standard_normal(variance.shape, np.float32)
        return self._projector.reconstruct(rays, kernel) * np.float32(-AIR_HU / WATER_PER_MM)


def _patches(image: Array) -> Array:
    return sliding_window_view(image, (PATCH, PATCH))[:: PATCH // 2, :: PATCH // 2]


def _spectra(patches: Array) -> Array:
    """The power of each patch in rings of frequency."""
    window = np.outer(*[np.hanning(PATCH + 2)[1:-1]] * 2).astype(np.float32)
    centred = patches - np.average(patches, (1, 2), window, keepdims=True)
    power = np.abs(fft.rfft2(centred * window)) ** 2
    rings = np.rint(np.hypot(fft.fftfreq(PATCH)[:, None], fft.rfftfreq(PATCH)) * PATCH).ravel()
    members = rings[:, None] == np.arange(rings.max())
    return np.asarray(power.reshape(len(patches), -1) @ members, np.float32)
