"""Paired slices: the `.npz` files that hold them, and the check that they show the same thing."""

import math
import zipfile
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from toolkit.datasets.patients import USUAL_PIXEL_MM, Case, Sample
from toolkit.errors import ToolkitError, first_line
from toolkit.images.stack import check_limits
from toolkit.spec import FLOOR_HU

LAYOUT = "Give one .npz per patient, with 'full' and, for pairs, 'low' of shape (slices, H, W)."
BLOCK = 8
# Another alignment must fit this much better to count, which noise alone does not achieve.
BETTER = 0.95


class _Member:
    """An array in an archive, read a slice at a time."""

    def __init__(self, file: Path, key: str) -> None:
        self.file, self.name = file, f"{key}.npy"
        with zipfile.ZipFile(file) as archive, archive.open(self.name) as member:
            first = npy.read_magic(member) == (1, 0)
            header = npy.read_array_header_1_0 if first else npy.read_array_header_2_0
            shape, self.fortran, self.dtype = header(member)
            self.start, self.shape = member.tell(), (1,) * (3 - len(shape)) + shape
        if len(self.shape) != 3 or self.dtype.kind not in "iuf":
            raise ValueError(f"{key} is {self.dtype} {self.shape}")
        check_limits(file, self.shape[0], 1, (self.shape[1], self.shape[2]), self.dtype.itemsize)

    def read(self, index: int) -> NDArray[np.float32]:
        length = math.prod(self.shape[1:]) * self.dtype.itemsize
        with zipfile.ZipFile(self.file) as archive, archive.open(self.name) as member:
            if self.fortran:
                values = npy.read_array(member).reshape(self.shape)[index]
            else:
                member.seek(self.start + index * length)
                values = np.frombuffer(member.read(length), self.dtype).reshape(self.shape[1:])
        if not np.isfinite(values).all():
            raise ToolkitError(f"{self.file} holds NaN or infinite values.\nRemove those slices.")
        return np.array(values, np.float32, order="C")


def archives_among(files: Iterable[Path]) -> list[Path]:
    return [file for file in files if file.suffix.lower() == ".npz"]


def read_archive(file: Path, name: str, unit: str | None) -> Case:
    faults = (KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error)

    def refusal(error: Exception) -> ToolkitError:
        return ToolkitError(f"{file} is not a pair file: {first_line(error)}.\n{LAYOUT}")

    try:
        full = _Member(file, "full")
        with np.load(file) as arrays:
            low = _Member(file, "low") if "low" in arrays else None
            spacings = np.broadcast_to(arrays.get("pixel_mm", 0), full.shape[:1]).astype(float)
    except faults as error:
        raise refusal(error) from error
    if low is not None and low.shape != full.shape:
        raise ToolkitError(f"{file} has low {low.shape} and full {full.shape}.\n{LAYOUT}")

    def read(index: int) -> Sample:
        try:
            clean = full.read(index)
            noisy = clean if low is None else low.read(index)
        except faults as error:
            raise refusal(error) from error
        if unit is None and np.abs(clean).max() > 2:
            raise ToolkitError(
                f"A model without a unit takes values from 0 to 1, but {file} holds far larger "
                "ones.\nGive .npz files on that scale."
            )
        return Sample(noisy, clean, spacings[index] if spacings[index] > 0 else USUAL_PIXEL_MM)

    return Case(name[: -len(file.suffix)], full.shape[0], low is not None, frozenset(), read)


def check_aligned(case: Case, *, may_be_offset: bool) -> None:
    """At both ends and in the middle, no shift, flip or neighbour may fit better."""
    for index in sorted({0, case.count // 2, case.count - 1}):
        sample = case.read(index)
        low, full = sample.low.clip(FLOOR_HU), sample.full.clip(FLOOR_HU)
        others = {
            f"shifted along its {name}": np.roll(full, step, axis)
            for axis, name in enumerate(("columns", "rows"))
            for step in (-1, 1)
        }
        others |= {"upside down": full[::-1], "mirrored": full[:, ::-1]}
        for near in {max(index - 1, 0), min(index + 1, case.count - 1)} - {index}:
            if (neighbour := case.read(near).full).shape == full.shape:
                others[f"of slice {near}"] = neighbour.clip(FLOOR_HU)
        own = _mean_square(low - full)
        faults = [
            f"it fits the clean image {how} better"
            for how, other in others.items()
            if _mean_square(low - other) < BETTER * own
        ]
        # Noise averages out over blocks; other anatomy or another scale does not.
        gap = _blocks(low - full)
        if (
            _mean_square(gap - may_be_offset * gap.mean())
            > 0.05 * float(_blocks(full).var()) + 0.5 * own
        ):
            faults.insert(0, "the two differ by more than noise")
        if faults:
            raise ToolkitError(
                f"Slice {index} of {case.name} is not aligned with its partner: {faults[0]}.\n"
                "Pair scans of one acquisition, in the same unit, or register them first."
            )


def _mean_square(image: NDArray[np.float32]) -> float:
    return float(np.square(image[1:-1, 1:-1] if min(image.shape) > BLOCK else image).mean())


def _blocks(image: NDArray[np.float32]) -> NDArray[np.float32]:
    rows, columns = (max(side // BLOCK, 1) for side in image.shape)
    cut = image[: rows * BLOCK, : columns * BLOCK]
    return np.asarray(cut.reshape(rows, len(cut) // rows, columns, -1).mean((1, 3)))
