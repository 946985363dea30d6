"""A 3x3 convolution as Winograd's F(4x4, 3x3) (Lavin and Gray, CVPR 2016), in matrix products.

A 6x6 patch gives a 4x4 tile with a quarter of the multiplications between channels.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from toolkit.export.rewrites.tables import (
    Layout,
    Store,
    as_index,
    gather,
    in_groups,
    layout_after,
    map_groups,
    patches,
    raster,
)

TILE = 4
PATCH = TILE + 2
# Polynomials are evaluated here and at infinity. Points balanced about 1 limit the rounding.
POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)


def _evaluate(terms: int) -> NDArray[np.float64]:
    """The (PATCH, terms) matrix that evaluates a polynomial at the points."""
    return np.vstack([np.vander(POINTS, terms, increasing=True), np.eye(terms)[-1]])


def _both_axes(matrix: NDArray[Any]) -> Tensor:
    return torch.from_numpy(np.kron(matrix, matrix))


class WinogradConv(nn.Module):
    """Apply `conv` to a table, and return `self.rows` rows with the layout `self.layout`.

    `sources` are layouts in that table, whose channels `conv` reads one after another. The result
    can pass a ReLU, or be added to a second table with the layout `skip`.
    """

    index: Tensor
    skip_index: Tensor
    to_points: Tensor
    kernels: Tensor
    to_pixels: Tensor
    bias: Tensor

    def __init__(
        self,
        conv: nn.Conv2d,
        sources: list[Layout],
        *,
        relu: bool = False,
        skip: Layout | None = None,
    ) -> None:
        super().__init__()
        assert conv.bias is not None
        self.relu = relu
        shape = sources[0].shape

        def tiles(layout: Layout, margin: int = 0) -> Layout:
            """Return (groups, rows in a tile and its margin, tiles in a group)."""
            cut = patches(layout, TILE, margin)
            return in_groups(cut.reshape(-1, cut.shape[3]), TILE**2).transpose(0, 2, 1)

        index = np.stack([tiles(layout, margin=1) for layout in sources], -1)
        self.register_buffer("index", as_index(index))
        if skip is not None:
            self.register_buffer("skip_index", as_index(tiles(skip)))
        self.rows = index.shape[0] * index.shape[2] * TILE**2
        self.layout = layout_after(tiles(raster(shape)), shape)

        weight = conv.weight.detach().double().flatten(2)
        kernels = torch.einsum("pk,oik->pio", _both_axes(_evaluate(3)), weight)
        self.register_buffer("kernels", kernels.float().contiguous())
        self.register_buffer("to_points", _both_axes(np.linalg.inv(_evaluate(PATCH)).T).float())
        self.register_buffer("to_pixels", _both_axes(_evaluate(TILE).T).float())
        # As long as a row of the last product, the bias is added inside it.
        self.register_buffer("bias", conv.bias.detach().repeat(index.shape[2]))

    def forward(self, table: Tensor, skip: Tensor | None = None, store: Store = None) -> Tensor:
        points, inputs, outputs = self.kernels.shape

        def convolve(index: Tensor, skip_index: Tensor | None = None) -> Tensor:
            x = self.to_points @ gather(table, index).reshape(points, -1)
            x = x.reshape(points, -1, inputs) @ self.kernels
            x = self.to_pixels @ x.reshape(points, -1) + self.bias
            if self.relu:
                x = x.relu()
            if skip is not None and skip_index is not None:
                x = x + gather(skip, skip_index).reshape(x.shape)
            return x.reshape(-1, outputs)

        if skip is None:
            return map_groups(convolve, self.index, store=store)
        return map_groups(convolve, self.index, self.skip_index, store=store)
