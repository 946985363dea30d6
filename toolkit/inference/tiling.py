"""Cuts an image that is too large for one pass into tiles, and keeps the middle of each result."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from toolkit.errors import ToolkitError
from toolkit.runtimes import Batch
from toolkit.spec import MAX_IMAGE_SIDE, Size, Spec

TILE_SIDE = 768
WHOLE_PIXELS = 1024 * 1024
# For a network whose reach is unknown, or is the whole image.
GUESSED_OVERLAP = 128
# The graph fills padding from pixels up to so far away.
FILL_REACH = 4

_Span = tuple[int, int, int]
"""Where a tile starts, and where the part that is kept starts and ends."""


@dataclass(frozen=True)
class Tiles:
    """All have one `size`. Those at the image's edges end there, as the whole image does."""

    size: Size
    rows: list[_Span]
    columns: list[_Span]

    def __len__(self) -> int:
        return len(self.rows) * len(self.columns)

    def cut(self, image: Batch) -> Iterator[Batch]:
        for (y, _, _), (x, _, _) in product(self.rows, self.columns):
            yield np.ascontiguousarray(image[..., y : y + self.size[0], x : x + self.size[1]])

    def join(self, first: Batch, others: Iterator[Batch]) -> tuple[Batch, float]:
        """The image, and the most by which two tiles differ where they meet."""
        image = np.empty((len(first), self.rows[-1][2], self.columns[-1][2]), np.float32)
        seam = 0.0
        for (y, top, bottom), (x, left, right) in product(self.rows, self.columns):
            tile = next(others) if top or left else first
            # One line more than is kept, which the next tile then compares with its own.
            part = tile[:, top - y : bottom - y + 1, left - x : right - x + 1]
            place = image[:, top : bottom + 1, left : right + 1]
            for line in [np.s_[:, 0, :-1]] * bool(top) + [np.s_[:, :-1, 0]] * bool(left):
                seam = max(seam, float(np.abs(part[line] - place[line]).max()))
            place[:] = part
        return image, seam


def plan(spec: Spec, height: int, width: int, name: str) -> Tiles | None:
    """None for an image that is taken whole. One that the model cannot take is refused."""
    longest = max(height, width)
    if longest > MAX_IMAGE_SIDE:
        raise ToolkitError(
            f"The image is {height}x{width}, and the limit is {MAX_IMAGE_SIDE} a side.\nSplit it."
        )
    exact = spec.tile_overlap is not None
    # Tiles that are not exact are the last resort.
    whole = longest <= spec.max_side and (not exact or height * width <= WHOLE_PIXELS)
    reach = GUESSED_OVERLAP if spec.tile_overlap is None else spec.tile_overlap + FILL_REACH
    overlap = _round_up(reach + 1, spec.multiple)
    side = min(max(TILE_SIDE, 4 * overlap), spec.max_side)
    if whole or spec.size is not None or side < 2 * (overlap + spec.multiple):
        spec.check_size(height, width, name)
        return None
    (tall, rows), (wide, columns) = (
        _spans(n, side, overlap, spec.multiple) for n in (height, width)
    )
    spec.check_size(tall, wide, name)
    return Tiles((tall, wide), rows, columns)


def _spans(length: int, most: int, overlap: int, multiple: int) -> tuple[int, list[_Span]]:
    """The fewest tiles, as small as they can be. Each starts at a multiple, as the windows do."""
    if length <= most:
        return length, [(0, 0, length)]
    most -= (most - length) % multiple
    stride = (most - 2 * overlap) // multiple * multiple
    gaps = math.ceil((length - most) / stride)
    side = most
    while side - multiple + gaps * (stride - multiple) >= length:
        side, stride = side - multiple, stride - multiple
    starts = [min(i * stride, length - side) for i in range(gaps + 1)]
    borders = [0, *(start + overlap for start in starts[1:]), length]
    return side, list(zip(starts, borders, borders[1:], strict=False))


def _round_up(value: int, multiple: int) -> int:
    return value + -value % multiple
