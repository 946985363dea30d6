"""Physicists' phantoms, as the reference scanner shows them without noise."""

from dataclasses import dataclass
from itertools import cycle, product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage, special

from toolkit.simulation.ct import KERNELS
from toolkit.simulation.projector import Array
from toolkit.simulation.scenes import AIR_HU
from toolkit.spec import Size

KERNEL = KERNELS["smooth"]
FIELD_MM, BODY_MM = 340, 300
# The kernel's blur reaches no further, and passes no higher frequency.
BLUR_MM, HIGHEST_PER_MM = 8, 1.2

ROD_MM, ROD_RING_MM = 30, 85
ROD_HU = (25, -95, 120, 340, 955, -1000)
INSERTS = ((3, 14), (5, 7), (7, 5), (10, 3))
"""Diameter in mm and contrast in HU, as in the MITA phantom."""
INSERT_PITCH_MM, INSERTS_WITHIN_MM = 28, 118
TEXTURE_MM, TEXTURE_HU = 2, 60


@dataclass(frozen=True)
class Disc:
    """Its centre is a pixel, and `hu` is what it adds to its surroundings."""

    row: int
    column: int
    diameter_mm: float
    hu: float


class Phantoms:
    """A cylinder of water in images of `size`, and what can be put in it."""

    def __init__(self, size: Size) -> None:
        self.size, self.pixel_mm = size, FIELD_MM / min(size)
        self.water = self.drawn(np.full(size, AIR_HU, np.float32), [self.disc(0, 0, BODY_MM, 1000)])
        self.rods = self.ring(ROD_RING_MM, ROD_MM, ROD_HU)
        steps = np.arange(-4.5, 5) * INSERT_PITCH_MM
        places = [p for p in product(steps, steps) if np.hypot(*p) < INSERTS_WITHIN_MM]
        # Noise changes towards the rim, so each kind of insert gets its share of every radius.
        places.sort(key=lambda place: np.hypot(*place))
        self.inserts = [
            self.disc(*p, *kind) for p, kind in zip(places, cycle(INSERTS), strict=False)
        ]

    def disc(self, y_mm: float, x_mm: float, diameter_mm: float, hu: float = 0) -> Disc:
        row, column = np.rint(np.array([y_mm, x_mm]) / self.pixel_mm) + np.array(self.size) // 2
        return Disc(int(row), int(column), diameter_mm, hu)

    def ring(self, radius_mm: float, diameter_mm: float, hu: tuple[float, ...]) -> list[Disc]:
        angles = np.linspace(0, 2 * np.pi, len(hu), endpoint=False)
        return [
            self.disc(-radius_mm * np.cos(angle), radius_mm * np.sin(angle), diameter_mm, value)
            for angle, value in zip(angles, hu, strict=True)
        ]

    def distances_mm(self, disc: Disc) -> Array:
        rows, columns = np.ogrid[: self.size[0], : self.size[1]]
        return np.asarray(np.hypot(rows - disc.row, columns - disc.column) * self.pixel_mm, "f4")

    def drawn(self, background: Array, discs: list[Disc]) -> Array:
        image = background.astype(float)
        profiles = {width: _profile(width / 2) for width in {disc.diameter_mm for disc in discs}}
        for disc in discs:
            image += disc.hu * np.interp(self.distances_mm(disc), *profiles[disc.diameter_mm])
        return image.astype(np.float32)

    def textured(self) -> Array:
        """Full of small edges, at which a network removes less noise than on a flat."""
        white = np.random.default_rng(0).standard_normal(self.size)
        patches = np.sign(ndimage.gaussian_filter(white, TEXTURE_MM / self.pixel_mm))
        inside = self.distances_mm(self.disc(0, 0, 0)) < 0.45 * BODY_MM
        texture = ndimage.gaussian_filter(patches * inside, 0.6 / self.pixel_mm)
        return np.asarray(self.water + TEXTURE_HU * texture, np.float32)


def _profile(radius_mm: float) -> tuple[NDArray[Any], NDArray[Any]]:
    """Distances, and the value there of a disc of 1 seen through the kernel: a Hankel transform."""
    distances = np.arange(max(radius_mm - BLUR_MM, 0), radius_mm + BLUR_MM, 0.02)
    nodes, weights = special.roots_legendre(int(8 * (radius_mm + BLUR_MM)))
    frequencies = (nodes + 1) / 2 * HIGHEST_PER_MM
    weights *= special.j1(2 * np.pi * radius_mm * frequencies) * KERNEL(frequencies)
    values = special.j0(2 * np.pi * np.outer(distances, frequencies)) @ weights
    values *= np.pi * radius_mm * HIGHEST_PER_MM
    # The ends stand for all that lies beyond them.
    values[0], values[-1] = 1 if distances[0] else values[0], 0
    return distances, values
