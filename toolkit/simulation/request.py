"""The noise that a user asks `simulate` or `eval` for."""

import zlib
from dataclasses import dataclass
from typing import cast, get_args

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.simulation import ct
from toolkit.simulation.noises import WHITE, Noise, add_noise
from toolkit.simulation.projector import Array
from toolkit.spec import PADDING_BELOW_HU

LOWEST_DOSE = 0.01
UNMEASURED = (
    "Some slices hold too little soft tissue or noise to measure theirs, so they got the noise of "
    "the reference scanner with --kernel smooth."
)


@dataclass(frozen=True)
class Degradation:
    """`dose` and `kernel` are for CT, and `noise` and `sigma` for other images."""

    dose: float | None = None
    kernel: str | None = None
    noise: str | None = None
    sigma: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        faults = {
            "No noise is asked for.\nGive --dose 0.25 for CT, or --sigma 25 for other images.": (
                self.dose is None and self.sigma is None
            ),
            f"The dose is a share of the scan's own.\nGive {LOWEST_DOSE} to 1, such as 0.25.": (
                self.dose is not None and not LOWEST_DOSE <= self.dose <= 1
            ),
            f"Sigma is on a scale from 0 to {WHITE}.\nGive a number in it, such as 25.": (
                self.sigma is not None and not 0 <= self.sigma <= WHITE
            ),
            f"--kernel goes with --dose.\nChoose from: {', '.join(ct.KERNELS)}.": (
                self.kernel is not None and (self.dose is None or self.kernel not in ct.KERNELS)
            ),
            f"--noise goes with --sigma.\nChoose from: {', '.join(get_args(Noise))}.": (
                self.noise is not None and (self.sigma is None or self.noise not in get_args(Noise))
            ),
            "The seed is negative.\nGive 0 or more.": self.seed < 0,
        }
        for message in (message for message, found in faults.items() if found):
            raise ToolkitError(message)

    def describe(self, unit: str | None) -> str:
        if unit:
            return f"{self.dose:g} of the dose, with {self.kernel or 'its own'} kernel"
        return f"{self.noise or 'gaussian'} noise of sigma {self.sigma:g}"

    def apply(self, image: Array, unit: str | None, pixel_mm: float, notes: set[str]) -> Array:
        """The seed and the image, which is (H, W), decide the noise."""
        rng = np.random.default_rng([self.seed, zlib.crc32(image.tobytes())])
        if not unit:
            assert self.sigma is not None
            noisy = add_noise(image, cast(Noise, self.noise or "gaussian"), self.sigma, rng)
            return np.where(image < PADDING_BELOW_HU, image, noisy)
        assert self.dose is not None
        scanner = ct.Scanner(image, pixel_mm)
        kernel = ct.KERNELS[self.kernel] if self.kernel else scanner.own_kernel()
        if kernel is None:
            notes.add(UNMEASURED)
        return scanner.at_dose(self.dose, kernel or ct.KERNELS["smooth"], rng)
