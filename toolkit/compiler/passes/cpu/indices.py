"""Which rows of a table each tile of a convolution reads and writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from toolkit.compiler.passes.cpu.pixel_rows import Layout, raster

Step = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Finish:
    """What follows a convolution: `before`, adding a table with the layout `skip`, then `after`."""

    before: Sequence[Step] = ()
    skip: Layout | None = None
    after: Sequence[Step] = ()

    def __call__(self, x: Tensor, skip: Callable[[], Tensor]) -> Tensor:
        for step in self.before:
            x = step(x)
        if self.skip is not None:
            x = x + skip()
        for step in self.after:
            x = step(x)
        return x


def padding_of(conv: nn.Conv2d) -> tuple[int, int]:
    """Before each axis, also where it was given as a word."""
    left, _, top, _ = conv._reversed_padding_repeated_twice
    return top, left


def pads_evenly(conv: nn.Conv2d) -> bool:
    left, right, top, bottom = conv._reversed_padding_repeated_twice
    return conv.padding_mode == "zeros" and (left, top) == (right, bottom)


class Tiling:
    """Cuts the output of `conv`, of stride 1, on an (N, H, W) input into tiles.

    Under dilation a tile's pixels lie as far apart as the taps, so on it the kernel is dense.
    """

    def __init__(self, conv: nn.Conv2d, shape: tuple[int, ...]) -> None:
        self._conv, self._padding = conv, padding_of(conv)
        reaches = [(k - 1) * d for k, d in zip(conv.kernel_size, conv.dilation, strict=True)]
        sides = zip(shape[1:], self._padding, reaches, strict=True)
        self.shape = (shape[0], *(side + 2 * padding - reach for side, padding, reach in sides))

    def inputs(self, layout: Layout, tile: tuple[int, int]) -> Layout:
        """Return (tiles, height, width) with the kernel's margin. Beyond the image are zeros."""
        return self._cut(layout, tile, [k - 1 for k in self._conv.kernel_size], self._padding)

    def outputs(self, tile: tuple[int, int], layout: Layout | None = None) -> Layout:
        return self._cut(raster(self.shape) if layout is None else layout, tile, [0, 0], (0, 0))

    def _cut(
        self, layout: Layout, tile: tuple[int, int], extra: list[int], padding: tuple[int, int]
    ) -> Layout:
        def places(axis: int) -> Layout:
            step, side = self._conv.dilation[axis], self.shape[1 + axis]
            starts = (np.arange(0, side, step * tile[axis])[:, None] + np.arange(step)).ravel()
            taken = step * np.arange(tile[axis] + extra[axis]) - padding[axis]
            found = starts[starts < side, None] + taken
            return np.where((found < 0) | (found >= layout.shape[1 + axis]), -1, found)

        down, across = places(0), places(1)
        bordered = np.pad(layout, ((0, 0), (0, 1), (0, 1)))
        cut = bordered[:, down[:, None, :, None], across[None, :, None, :]]
        return cut.reshape(-1, *cut.shape[3:])
