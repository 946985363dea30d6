"""Swin blocks for one size, with tokens kept in window order between blocks."""

from collections.abc import Iterable
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from toolkit.compiler.passes.attention import FoldedBlock
from toolkit.compiler.passes.cpu.pixel_rows import (
    Layout,
    Store,
    as_index,
    gather,
    in_groups,
    layout_after,
    map_groups,
    raster,
)
from toolkit.compiler.passes.quantization import arithmetic_of
from toolkit.networks.swin import SwinBlock, partition, shift_mask
from toolkit.spec import HALVES

# Padded heads double the queries, keys and values. Beyond this, half of them are held at a time.
HALVED_WINDOWS = 512
# Its scores make a token take this much more of the cache than a pixel of a convolution.
BULK = 1.5


class WindowedBlock(nn.Module):
    """Apply `block` to a table with the layout `source`; return rows for the layout `self.layout`.

    Windows that need a mask come last. With `for_cpu` they all run a group at a time; otherwise
    the unmasked and the masked ones each run at once, or with `undivided` all together.
    """

    index: Tensor
    kinds: Tensor
    masks: Tensor
    undivided = False

    def __init__(self, block: SwinBlock, source: Layout, *, for_cpu: bool) -> None:
        super().__init__()
        self.block = FoldedBlock(block, for_cpu=for_cpu)
        self.for_cpu = for_cpu
        self.halved = arithmetic_of(block.attn.qkv).attention in HALVES
        n, h, w = source.shape
        side = block.window
        # Two windows a side show every kind of mask: none, last column, last row, corner.
        masks = shift_mask(2 * side, 2 * side, side, block.shift, torch.device("cpu"))
        kinds = np.zeros((n, h // side, w // side), np.int64)
        if block.shift:
            kinds[:, :, -1] += 1
            kinds[:, -1] += 2
        order = np.argsort(kinds, axis=None, kind="stable")
        self.masked = int(np.count_nonzero(kinds))

        def arrange(per_window: Layout) -> Layout:
            return in_groups(per_window[order], BULK * side**2) if for_cpu else per_window[order]

        def windows(layout: Layout) -> Layout:
            rolled = np.roll(layout, (-block.shift, -block.shift), (1, 2))
            return arrange(partition(torch.from_numpy(rolled)[..., None], side).numpy()[..., 0])

        self.register_buffer("index", as_index(windows(source)))
        self.register_buffer("kinds", as_index(arrange(kinds.ravel())))
        self.register_buffer("masks", masks.flatten(1))
        self.layout = layout_after(windows(raster(source.shape)), source.shape)

    def forward(self, table: Tensor, store: Store = None) -> Tensor:
        def attend(index: Tensor, kinds: Tensor | None = None) -> Tensor:
            tokens = index.shape[1]
            mask = None if kinds is None else gather(self.masks, kinds).view(-1, tokens, tokens)
            rows: Tensor = self.block(gather(table, index), mask)
            return rows

        if self.for_cpu:
            return map_groups(
                attend, self.index, *([self.kinds] if self.masked else []), store=store
            )
        if self.undivided:
            return attend(self.index, self.kinds if self.masked else None).flatten(0, 1)
        inner = len(self.index) - self.masked
        cuts = [0, inner // 2, inner] if self.halved and inner > HALVED_WINDOWS else [0, inner]
        parts = [attend(self.index[start:stop]) for start, stop in pairwise(cuts) if stop]
        if self.masked:
            parts.append(attend(self.index[inner:], self.kinds[inner:]))
        return (torch.cat(parts) if len(parts) > 1 else parts[0]).flatten(0, 1)


class WindowedBlocks(nn.Module):
    """Stand in for a sequence of Swin blocks on (N, H, W, C) with the given N, H and W."""

    index: Tensor

    def __init__(
        self, blocks: Iterable[nn.Module], shape: tuple[int, int, int], *, for_cpu: bool = False
    ) -> None:
        super().__init__()
        self.blocks = nn.Sequential()
        # Nothing is padded here, so the tables go without their row of zeros.
        layout = raster(shape) - 1
        for block in blocks:
            assert isinstance(block, SwinBlock)
            self.blocks.append(windowed := WindowedBlock(block, layout, for_cpu=for_cpu))
            layout = windowed.layout - 1
        self.register_buffer("index", as_index(layout))

    def forward(self, x: Tensor) -> Tensor:
        return gather(self.blocks(x.flatten(0, 2)), self.index)
