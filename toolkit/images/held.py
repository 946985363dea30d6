"""Files whose planes cannot be reached one at a time, so that all of them are held in memory."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.images.stack import Derivation, Frame, Place, Results, Stack, check_held, check_limits


@dataclass(kw_only=True, eq=False)
class HeldStack(Stack):
    """`order` lists the axes of the file's array so that those of a plane come last."""

    order: Sequence[int]

    @abstractmethod
    def _load(self) -> NDArray[Any]: ...

    @abstractmethod
    def _save(self, array: NDArray[Any], target: Path, derivation: Derivation) -> None: ...

    def _frames(self, start: int) -> Iterator[Frame]:
        array = self._load()
        planes = array.transpose(self.order)
        for number in range(start, self.count):
            plane = planes[np.unravel_index(number, planes.shape[:-2])]
            yield Frame(plane.copy()[None], *self.rescale, source=(array, plane))

    def write(self, results: Results, place: Place, derivation: Derivation) -> None:
        for frame, stored in results:
            array, plane = frame.source
            plane[:] = stored[0]
        self._save(array, place(self.files[0]), derivation)


def layout(
    path: Path,
    shape: Sequence[int],
    itemsize: int,
    plane: Sequence[int],
    channel_axes: Sequence[int],
) -> dict[str, Any]:
    """The fields of a stack whose planes span the axes `plane`."""
    order = [
        *channel_axes,
        *(axis for axis in range(len(shape)) if axis not in (*channel_axes, *plane)),
        *plane,
    ]
    *others, height, width = (int(shape[axis]) for axis in order)
    count, each = math.prod(others), math.prod(others[len(channel_axes) :])
    check_limits(path, count, 1, (height, width), itemsize)
    check_held(path, count * height * width * itemsize)
    frame_channels = [index // each for index in range(count)]
    return {
        "files": (path,),
        "runs": [((height, width), count)],
        "order": order,
        "frame_channels": frame_channels,
    }
