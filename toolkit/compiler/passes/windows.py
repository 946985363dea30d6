"""Swin blocks for one size, with tokens kept in window order between blocks.

The tokens are the rows of one matrix. A layout, an (N, H, W) array known in advance, gives each
pixel's row. So a shift, the windows and their inverses together cost one Gather.
"""

import math
from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn

from toolkit.compiler.passes.attention import FoldedBlock
from toolkit.compiler.passes.quantization import arithmetic_of
from toolkit.networks.swin import SwinBlock, partition, shift_mask
from toolkit.spec import HALVES

# Padded heads double the queries, keys and values. Beyond this, half of them are held at a time.
HALVED_WINDOWS = 512


class WindowedBlock(nn.Module):
    """Apply `block` to rows in the layout `source`, and return them in `self.layout`.

    Windows that need a mask come last. The unmasked and the masked ones each run at once, or with
    `undivided` all together.
    """

    index: Tensor
    kinds: Tensor
    masks: Tensor
    undivided = False

    def __init__(self, block: SwinBlock, source: Tensor) -> None:
        super().__init__()
        self.block = FoldedBlock(block)
        self.halved = arithmetic_of(block.attn.qkv).attention in HALVES
        n, h, w = source.shape
        side = block.window
        # Two windows a side show every kind of mask: none, last column, last row, corner.
        masks = shift_mask(2 * side, 2 * side, side, block.shift, torch.device("cpu"))
        kinds = torch.zeros((n, h // side, w // side), dtype=torch.int32)
        if block.shift:
            kinds[:, :, -1] += 1
            kinds[:, -1] += 2
        order = kinds.flatten().argsort(stable=True)
        self.masked = int(kinds.count_nonzero())

        def windows(layout: Tensor) -> Tensor:
            rolled = layout.roll((-block.shift, -block.shift), (1, 2))
            return partition(rolled[..., None], side)[order, :, 0]

        self.register_buffer("index", windows(source))
        self.register_buffer("kinds", kinds.flatten()[order])
        self.register_buffer("masks", masks.flatten(1))
        self.layout = windows(_raster((n, h, w))).flatten().argsort().int().reshape(n, h, w)

    def forward(self, rows: Tensor) -> Tensor:
        def attend(index: Tensor, kinds: Tensor | None = None) -> Tensor:
            tokens = index.shape[1]
            mask = None if kinds is None else _gather(self.masks, kinds).view(-1, tokens, tokens)
            out: Tensor = self.block(_gather(rows, index), mask)
            return out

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

    def __init__(self, blocks: Iterable[SwinBlock], shape: tuple[int, int, int]) -> None:
        super().__init__()
        self.blocks, layout = nn.Sequential(), _raster(shape)
        for block in blocks:
            self.blocks.append(windowed := WindowedBlock(block, layout))
            layout = windowed.layout
        self.register_buffer("index", layout)

    def forward(self, x: Tensor) -> Tensor:
        return _gather(self.blocks(x.flatten(0, 2)), self.index)


def _raster(shape: tuple[int, int, int]) -> Tensor:
    return torch.arange(math.prod(shape), dtype=torch.int32).reshape(shape)


def _gather(rows: Tensor, index: Tensor) -> Tensor:
    return nn.functional.embedding(index, rows)
