"""NRRD in one file. A frame is a plane of the first two axes of space."""

import math
from pathlib import Path
from typing import Any

import nrrd
import numpy as np
from numpy.typing import NDArray

from toolkit.images.held import HeldStack, layout
from toolkit.images.stack import PRODUCT, Derivation, Skip, Stack

SPACE = ("domain", "space", "???", "none")
# They describe the source's values, or where in its file those were.
STALE = ("min", "max", "line skip", "lineskip", "byte skip", "byteskip")
MARK = "denoised by"
# The header names its type in many ways, so its limits are checked for the usual widest.
ITEM_BYTES = 4


def open_stack(path: Path) -> Stack:
    header = nrrd.read_header(str(path))
    # NumPy's axes are in the opposite order.
    shape = header["sizes"][::-1]
    kinds = [kind.lower() for kind in header.get("kinds", ["domain"] * len(shape))][::-1]
    spacings = header.get("spacings", np.ones(len(shape)))[::-1]
    if "space directions" in header:
        spacings = np.linalg.norm(header["space directions"], axis=1)[::-1]
        kinds = [
            "list" if math.isnan(s) and k in SPACE else k
            for k, s in zip(kinds, spacings, strict=True)
        ]
    space = [axis for axis, kind in enumerate(kinds) if kind in SPACE]
    if "data file" in header or "datafile" in header:
        raise Skip("NRRD with its voxels in another file; save it as one .nrrd")
    if "Segment0_ID" in header or len(space) < 2 or any("matrix" in kind for kind in kinds):
        raise Skip("labels, tensors or a table, not an image")
    channel_axes = [axis for axis, kind in enumerate(kinds) if kind not in (*SPACE, "time")]
    stated = "spacings" in header or "space directions" in header
    return _Nrrd(
        **layout(path, shape, ITEM_BYTES, space[-2:], channel_axes),
        pixel_mm=float(spacings[space[-1]]) if stated else None,
        denoised_before=MARK in header,
    )


class _Nrrd(HeldStack):
    def _load(self) -> NDArray[Any]:
        return np.asarray(nrrd.read(str(self.files[0]), index_order="C")[0])

    def _save(self, array: NDArray[Any], target: Path, derivation: Derivation) -> None:
        header = nrrd.read_header(str(self.files[0]))
        kept = {key: value for key, value in header.items() if key not in STALE}
        kept |= {MARK: PRODUCT} if derivation.denoised else {}
        with target.open("xb") as file:
            nrrd.write(file, array, kept, compression_level=1, index_order="C")
