"""Paired low-dose and full-dose slices: one `.npz` file per patient."""

import zipfile
import zlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from toolkit.errors import ToolkitError, first_line

LAYOUT = "Give one .npz per patient, with arrays 'low' and 'full' of shape (slices, H, W) in HU."


@dataclass(frozen=True)
class Pairs:
    """One patient's aligned slices, both (slices, H, W)."""

    name: str
    low: NDArray[np.float32]
    full: NDArray[np.float32]


def read_pairs(path: Path, exclude: Collection[str] = ()) -> list[Pairs]:
    """Read a pair file, or a folder of them without the files whose stem is in `exclude`."""
    if not path.exists():
        raise ToolkitError(f"{path} does not exist.\n{LAYOUT}")
    files = sorted(path.glob("[!.]*.[nN][pP][zZ]")) if path.is_dir() else [path]
    files = [file for file in files if file.stem not in exclude]
    if not files:
        besides = f" besides the excluded {', '.join(exclude)}" if exclude else ""
        raise ToolkitError(f"{path} holds no pairs{besides}.\n{LAYOUT}")
    return [_read(file) for file in files]


def _read(file: Path) -> Pairs:
    try:
        with file.open("rb") as stream, np.lib.npyio.NpzFile(stream) as arrays:
            low, full = (np.array(arrays[key], np.float32, ndmin=3) for key in ("low", "full"))
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ToolkitError(f"{file} is not a pair file: {first_line(error)}.\n{LAYOUT}") from error
    if low.ndim != 3 or low.shape != full.shape or not low.size:
        raise ToolkitError(f"{file} has low {low.shape} and full {full.shape}.\n{LAYOUT}")
    if not (np.isfinite(low).all() and np.isfinite(full).all()):
        raise ToolkitError(f"{file} holds NaN or infinite values.\nRemove those slices.")
    return Pairs(file.stem, low, full)
