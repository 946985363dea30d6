"""A whole series in memory."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from toolkit.errors import ToolkitError
from toolkit.files import PathLike
from toolkit.images.dicom import read_slice, scan


@dataclass(frozen=True)
class Image:
    """`pixels` is (slices, channels, H, W) in `unit`; `files` holds each slice's source."""

    pixels: NDArray[np.float32]
    unit: str
    files: tuple[Path, ...]


def read(path: PathLike) -> Image:
    """Read one DICOM CT file, or a folder with one series, ordered by position along its axis."""
    found = scan(Path(path)).series
    if len(found) > 1:
        starts = ", ".join(headers[0].path.name for headers in found[:4])
        raise ToolkitError(
            f"{path} holds {len(found)} CT series (starting at {starts}).\n"
            "Give a folder with one series."
        )
    headers = found[0]
    if len(sizes := {header.size for header in headers}) > 1:
        raise ToolkitError(
            f"The slices in {path} differ in size: {sorted(sizes)}.\nRead them file by file."
        )
    pixels = np.empty((len(headers), 1, *headers[0].size), np.float32)
    for target, header in zip(pixels, headers, strict=True):
        target[0] = read_slice(header.path).hu()
    return Image(pixels, "HU", tuple(header.path for header in headers))
