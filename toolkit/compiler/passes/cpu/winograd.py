"""A convolution as Winograd's F(m x m, k x k) (Lavin and Gray, CVPR 2016), in matrix products.

For a 4x4 tile, a 3x3 kernel takes a quarter of the multiplications between channels, and a 5x5
kernel less than a sixth.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from toolkit.compiler.passes.cpu.indices import Finish, Tiling
from toolkit.compiler.passes.cpu.pixel_rows import (
    Layout,
    Store,
    as_index,
    gather,
    in_groups,
    layout_after,
    map_groups,
)

TILE = 4
# By the patch's side: polynomials are evaluated here and at infinity. Points balanced about 1
# limit the rounding.
POINTS = {
    4: (0, 1, -1),
    6: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2),
    8: (0, 1, -1, 1 / 2, -1 / 2, 2, -2),
}


def _evaluate(patch: int, terms: int) -> NDArray[np.float64]:
    """The (patch, terms) matrix that evaluates a polynomial at the points."""
    return np.vstack([np.vander(POINTS[patch], terms, increasing=True), np.eye(terms)[-1]])


def _both_axes(matrix: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.kron(matrix, matrix))


class WinogradConv(nn.Module):
    """Apply `conv` to a table, and return `self.rows` rows with the layout `self.layout`.

    `sources` are layouts in that table, whose channels `conv` reads one after another. A smaller
    `tile` saves less, and rounds less.
    """

    index: Tensor
    skip_index: Tensor
    to_points: Tensor
    kernels: Tensor
    to_pixels: Tensor
    bias: Tensor

    def __init__(
        self, conv: nn.Conv2d, sources: list[Layout], finish: Finish | None = None, tile: int = TILE
    ) -> None:
        super().__init__()
        self.finish, side = finish or Finish(), conv.kernel_size[0]
        tiling, square, patch = Tiling(conv, sources[0].shape), (tile, tile), tile + side - 1

        def grouped(tiles: Layout) -> Layout:
            """Return (groups, rows in a tile, tiles in a group)."""
            return in_groups(tiles.reshape(len(tiles), -1), TILE**2).transpose(0, 2, 1)

        index = np.stack([grouped(tiling.inputs(layout, square)) for layout in sources], -1)
        self.register_buffer("index", as_index(index))
        if (skip := self.finish.skip) is not None:
            self.register_buffer("skip_index", as_index(grouped(tiling.outputs(square, skip))))
        self.rows = index.shape[0] * index.shape[2] * tile**2
        self.layout = layout_after(grouped(tiling.outputs(square)), tiling.shape)

        weight = conv.weight.detach().double().flatten(2)
        kernels = torch.einsum("pk,oik->pio", _both_axes(_evaluate(patch, side)), weight)
        self.register_buffer("kernels", kernels.float().contiguous())
        to_points = np.linalg.inv(_evaluate(patch, patch)).T
        self.register_buffer("to_points", _both_axes(to_points).float())
        self.register_buffer("to_pixels", _both_axes(_evaluate(patch, tile).T).float())
        # As long as a row of the last product, the bias is added inside it.
        bias = torch.zeros(len(weight)) if conv.bias is None else conv.bias.detach()
        self.register_buffer("bias", bias.repeat(index.shape[2]))

    def forward(self, table: Tensor, skip: Tensor | None = None, store: Store = None) -> Tensor:
        points, inputs, outputs = self.kernels.shape

        def convolve(index: Tensor, *skip_index: Tensor) -> Tensor:
            def skipped() -> Tensor:
                assert skip is not None
                return gather(skip, *skip_index).flatten(1)

            x = self.to_points @ gather(table, index).reshape(points, -1)
            x = x.reshape(points, -1, inputs) @ self.kernels
            x = self.to_pixels @ x.reshape(points, -1) + self.bias
            return self.finish(x, skipped).reshape(-1, outputs)

        skips = [] if skip is None else [self.skip_index]
        return map_groups(convolve, self.index, *skips, store=store)
