"""A convolution of a table, one tile of the image at a time.

This is the form for reduced precision, whose rounding Winograd's transforms would magnify, and for
few channels, where they cost more than they save.
"""

import math

import numpy as np
from torch import Tensor, nn

from toolkit.compiler.passes.cpu.indices import Finish, Tiling
from toolkit.compiler.passes.cpu.packed import Packed
from toolkit.compiler.passes.cpu.pixel_rows import (
    Layout,
    Store,
    as_index,
    gather,
    layout_after,
    map_groups,
)
from toolkit.compiler.passes.quantization import arithmetic_of

# Long rows are quick to gather. The pixels are those of a layer with 64 outputs or fewer.
TILE_WIDTH, TILE_PIXELS = 256, 4096


class TiledConv(nn.Module):
    """Like `WinogradConv`, in the arithmetic of `conv`."""

    index: Tensor
    skip_index: Tensor

    def __init__(
        self, conv: nn.Conv2d, sources: list[Layout], finish: Finish | None = None
    ) -> None:
        super().__init__()
        self.product, self.finish = Packed(conv, arithmetic_of(conv), (0, 0)), finish or Finish()
        tiling, block = Tiling(conv, sources[0].shape), self.product.block
        rows, columns = (-(-n // d) for n, d in zip(tiling.shape[1:], conv.dilation, strict=True))
        pixels = TILE_PIXELS * 64 / max(conv.out_channels, 64)
        width = math.ceil(columns / math.ceil(columns / TILE_WIDTH))
        # An even number of tiles, so that even a small image keeps two cores busy.
        height = math.ceil(rows / (2 * math.ceil(rows * width / pixels / 2)))
        tile = height + -height % block, width + -width % block

        index = np.stack([tiling.inputs(layout, tile) for layout in sources], -1)
        self.register_buffer("index", as_index(index))
        if self.finish.skip is not None:
            self.register_buffer("skip_index", as_index(tiling.outputs(tile, self.finish.skip)))
        self.rows = len(index) * math.prod(tile)
        self.layout = layout_after(tiling.outputs(tile), tiling.shape)

    def forward(self, table: Tensor, skip: Tensor | None = None, store: Store = None) -> Tensor:
        product = self.product

        def convolve(index: Tensor, *skip_index: Tensor) -> Tensor:
            def skipped() -> Tensor:
                assert skip is not None
                return gather(skip, *skip_index)[None].permute(0, 3, 1, 2)

            # A runtime works channels last anyway, and drops these transposes.
            x = product.operand(gather(table, index).flatten(2)[None]).permute(0, 3, 1, 2)
            x = self.finish(product.multiply(x), skipped)
            return (x if store is None else store(x, 1)).permute(0, 2, 3, 1)

        return map_groups(convolve, self.index, *([] if skip is None else [self.skip_index]))
