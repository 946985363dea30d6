"""A 3x3 convolution of a table, one tile of the image at a time.

This is the form for reduced precision, whose rounding Winograd's transforms would magnify, and for
few channels, where they cost more than they save.
"""

import math

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.export.rewrites.products import Convolution, arithmetic_of
from toolkit.export.rewrites.tables import (
    Layout,
    Store,
    as_index,
    gather,
    layout_after,
    map_groups,
    patches,
    raster,
)

# Long rows are quick to gather.
TILE_WIDTH, TILE_PIXELS = 256, 4096


class TiledConv(nn.Module):
    """Like `WinogradConv`, in the arithmetic of `conv`."""

    index: Tensor
    skip_index: Tensor

    def __init__(
        self,
        conv: nn.Conv2d,
        sources: list[Layout],
        *,
        relu: bool = False,
        skip: Layout | None = None,
    ) -> None:
        super().__init__()
        self.product, self.relu = Convolution(conv, arithmetic_of(conv)), relu
        shape = sources[0].shape
        width = math.ceil(shape[2] / math.ceil(shape[2] / TILE_WIDTH))
        # An even number of tiles, so that even a small image keeps two cores busy.
        height = math.ceil(shape[1] / (2 * math.ceil(shape[1] * width / TILE_PIXELS / 2)))

        def tiles(layout: Layout, margin: int = 0) -> Layout:
            cut = patches(layout, (height, width), margin)
            return cut.reshape(-1, height + 2 * margin, width + 2 * margin)

        index = np.stack([tiles(layout, margin=1) for layout in sources], -1)
        self.register_buffer("index", as_index(index))
        if skip is not None:
            self.register_buffer("skip_index", as_index(tiles(skip)))
        self.rows = len(index) * height * width
        self.layout = layout_after(tiles(raster(shape)), shape)

    def forward(self, table: Tensor, skip: Tensor | None = None, store: Store = None) -> Tensor:
        product = self.product

        def convolve(index: Tensor, skip_index: Tensor | None = None) -> Tensor:
            # A runtime works channels last anyway, and drops these transposes.
            x = product.operand(gather(table, index).flatten(2)[None]).permute(0, 3, 1, 2)
            x = product.widen(F.conv2d(x, product.weights(), product.biases()))
            if self.relu:
                x = x.relu()
            if skip is not None and skip_index is not None:
                x = x + gather(skip, skip_index)[None].permute(0, 3, 1, 2)
            return (x if store is None else store(x, 1)).permute(0, 2, 3, 1)

        if skip is None:
            return map_groups(convolve, self.index)
        return map_groups(convolve, self.index, self.skip_index)
