"""Images to test a model on: made up in its unit, or picked from the user's."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from toolkit.errors import ToolkitError
from toolkit.images.pairs import read_pairs
from toolkit.images.phantom import FLOOR_HU
from toolkit.spec import Spec

# What a model without a unit sees as 1.
WHITE_HU = 1400


@dataclass(frozen=True)
class Sample:
    """One slice, (H, W), and its full dose where that is known."""

    low: NDArray[np.float32]
    full: NDArray[np.float32] | None = None


def in_unit(hu: NDArray[np.float32], spec: Spec) -> NDArray[np.float32]:
    return hu if spec.unit == "HU" else ((hu - FLOOR_HU) / (WHITE_HU - FLOOR_HU)).clip(0, 1)


def read_samples(path: Path, spec: Spec, most: int) -> list[Sample]:
    """Read up to `most` slices, evenly spread, from DICOM or `.npz` pairs."""
    if path.suffix.lower() == ".npz" or any(path.glob("*.npz")):
        pairs = [pair for p in read_pairs(path) for pair in zip(p.low, p.full, strict=True)]
        samples = [Sample(*pairs[i]) for i in _spread(len(pairs), most)]
    else:
        from toolkit.images import dicom

        files = [header.path for series in dicom.scan(path).series for header in series]
        samples = [
            Sample(dicom.read_slice(files[i]).model_input()) for i in _spread(len(files), most)
        ]
    if spec.unit is None and any(np.abs(sample.low).max() > 2 for sample in samples):
        raise ToolkitError(
            f"{spec.network} takes values from 0 to 1, but {path} holds far larger ones.\n"
            "Give .npz pairs on that scale."
        )
    return samples


def _spread(count: int, most: int) -> list[int]:
    return list(np.linspace(0, count - 1, min(count, most)).round().astype(int))
