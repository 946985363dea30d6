"""NumPy's .npy: (H, W), (slices, H, W), (slices, channels, H, W), or with colours last."""

import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from toolkit.images.stack import Derivation, Frame, Place, Results, Skip, Stack, check_limits

MOST_COLOURS = 4


def _mapped(path: Path, mode: Literal["r", "r+"] = "r") -> NDArray[Any]:
    """As (slices, channels, H, W). Mapped anew for each frame, it takes no lasting memory."""
    array: NDArray[Any] = np.lib.format.open_memmap(path, mode)
    if array.dtype.kind not in "iuf" or not 2 <= array.ndim <= 4:
        raise Skip("not an array of real numbers with 2 to 4 axes")
    if array.ndim > 2 and array.shape[-1] <= MOST_COLOURS:
        array = np.moveaxis(array, -1, -3)
        return array if array.ndim == 4 else array[None]
    return np.expand_dims(array, ((0, 1), (1,), ())[array.ndim - 2])


def open_stack(path: Path) -> Stack:
    array = _mapped(path)
    count, channels, height, width = array.shape
    check_limits(path, count, channels, (height, width), array.itemsize)
    return _Array(files=(path,), runs=[((height, width), count)], channels=channels)


class _Array(Stack):
    def _frames(self, start: int) -> Iterator[Frame]:
        for number in range(start, self.count):
            yield Frame(np.array(_mapped(self.files[0])[number], order="C"), *self.rescale)

    def write(self, results: Results, place: Place, derivation: Derivation) -> None:
        target = shutil.copyfile(self.files[0], place(self.files[0]))
        for number, (_, stored) in enumerate(results):
            _mapped(target, "r+")[number] = stored
