"""Training and test data: one patient's clean slices, with any noisy partners."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from toolkit.spec import Size

USUAL_PIXEL_MM = 0.75


@dataclass(frozen=True)
class Sample:
    """One slice, (H, W). Without a partner, `low` is `full`."""

    low: NDArray[np.float32]
    full: NDArray[np.float32]
    pixel_mm: float = USUAL_PIXEL_MM

    @property
    def paired(self) -> bool:
        return self.low is not self.full


@dataclass(frozen=True, eq=False)
class Case:
    """`name` is its place in the data. Cases that share one of their `marks` are one patient."""

    name: str
    count: int
    paired: bool
    marks: frozenset[str]
    read: Callable[[int], Sample]

    def is_(self, name: str) -> bool:
        return goes_by(self.name, name)


def centre(images: NDArray[np.float32], size: int | Size) -> NDArray[np.float32]:
    """The middle of (..., H, W), of at most `size`."""
    height, width = np.broadcast_to(size, 2)
    top, left = max(images.shape[-2] - height, 0) // 2, max(images.shape[-1] - width, 0) // 2
    return images[..., top : top + height, left : left + width]


def goes_by(place: str, name: str) -> bool:
    """Whether `name` is a part of this path, or the start of one: L096 names L096_full_dose."""
    wanted, text = f"/{PurePosixPath(name)}".casefold(), f"/{place}/".casefold()
    return any(wanted + end in text for end in "/._- ")


def fingerprint(cases: Sequence[Case]) -> str:
    """Changes if a case comes or goes, or has another length or first slice."""
    digest = hashlib.sha256()
    for case in cases:
        digest.update(f"{case.count} {case.paired}".encode() + case.read(0).low.tobytes())
    return digest.hexdigest()
