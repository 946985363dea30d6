"""Two 3x3 convolutions with nothing between them, as one matrix product on 2x2 blocks of pixels.

Where one end has few channels, that costs less than the wide convolution alone. The zero padding
between the two makes the matrix differ along the image's edges, so it comes in nine kinds.
"""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.compiler.passes.cpu.pixel_rows import (
    Layout,
    Store,
    as_index,
    gather,
    in_groups,
    layout_after,
    map_groups,
    patches,
    raster,
    table_of,
)
from toolkit.compiler.passes.quantization import Arithmetic, Dense, arithmetic_of

BLOCK = 2
# Two convolutions reach one block in each direction.
PATCH = 3 * BLOCK
CENTRE = slice(BLOCK, 2 * BLOCK)
# Kinds count through top, middle and bottom, and in each through left, middle and right.
INNER = 4


class Widening(nn.Module):
    """ReLU of `second(first(x))` for a narrow x: each block is computed from its patch."""

    def __init__(self, first: nn.Conv2d, second: nn.Conv2d, source: Layout) -> None:
        super().__init__()
        impulses = _impulses(PATCH, first.in_channels)
        weights = _responses(second, _convolve(first, impulses))[..., CENTRE, CENTRE, :]
        constant = _bias(first)[None, :, None, None].expand(-1, -1, PATCH, PATCH)
        biases = _responses(second, constant)[:, 0, CENTRE, CENTRE] + _bias(second)
        self.product = _Product(
            patches(source, BLOCK, margin=BLOCK), weights, biases, Arithmetic(), relu=True
        )
        self.layout = _pixel_layout(self.product.order)
        self.channels = second.out_channels

    def forward(self, table: Tensor, store: Store = None) -> Tensor:
        rows: Tensor = self.product(table, self.channels, store)
        return rows


class Narrowing(nn.Module):
    """`second(first(x))` for a narrow result: each block gives its share of a patch, and the nine
    shares that fall on a block are summed. `sources` is as for `WinogradConv`.
    """

    index: Tensor

    def __init__(self, first: nn.Conv2d, second: nn.Conv2d, sources: list[Layout]) -> None:
        super().__init__()
        impulses = F.pad(_impulses(BLOCK, first.in_channels), [BLOCK] * 4)
        weights = _responses(second, _convolve(first, impulses))
        constant = F.pad(
            _bias(first)[None, :, None, None].expand(-1, -1, BLOCK, BLOCK), [BLOCK] * 4
        )
        biases = _responses(second, constant)
        biases[..., CENTRE, CENTRE, :] += _bias(second)
        # Regroup each patch into its 3x3 blocks.
        weights, biases = (
            x.unflatten(3, (3, BLOCK)).unflatten(2, (3, BLOCK)).transpose(3, 4)
            for x in (weights, biases)
        )
        blocks = np.stack([patches(layout, BLOCK) for layout in sources], -1)
        index = blocks.reshape(*blocks.shape[:3], -1)
        self.product = _Product(index, weights, biases, arithmetic_of(first))

        # The neighbour at (y, x) of a 3x3 window holds this block's share at the opposite place.
        neighbours = patches(self.product.order, 1, margin=1).reshape(-1, 9)
        shares = np.where(neighbours > 0, 9 * neighbours - np.arange(9), 0)
        self.register_buffer("index", as_index(in_groups(shares, 1).swapaxes(1, 2)))
        shape = self.product.order.shape
        self.layout = _pixel_layout(layout_after(in_groups(raster(shape).ravel(), 1), shape))
        self.channels = second.out_channels

    def forward(self, table: Tensor) -> Tensor:
        shares = table_of(self.product(table, BLOCK**2 * self.channels))

        def add(index: Tensor) -> Tensor:
            return gather(shares, index).sum(0).reshape(-1, self.channels)

        return map_groups(add, self.index)


class _Product(nn.Module):
    """For each block, gather the rows in `index` (N, H/2, W/2, k) and apply its kind's matrix.

    `order` numbers the blocks, from 1, as they come out.
    """

    inner_index: Tensor
    edge_index: Tensor
    edge_kinds: Tensor
    weights: Tensor
    biases: Tensor

    def __init__(
        self,
        index: Layout,
        weights: Tensor,
        biases: Tensor,
        arithmetic: Arithmetic,
        *,
        relu: bool = False,
    ) -> None:
        super().__init__()
        self.relu = relu
        shape = index.shape[:3]
        down, across = (np.minimum(np.arange(n), 1) + (np.arange(n) == n - 1) for n in shape[1:])
        kinds, numbers = np.broadcast_to(3 * down[:, None] + across, shape), raster(shape)
        edge_kinds = np.delete(np.arange(9), INNER)
        edges = [numbers[kinds == kind] for kind in edge_kinds]
        longest = max(map(len, edges))
        edge = np.stack([np.pad(blocks, (0, longest - len(blocks))) for blocks in edges])
        inner = in_groups(numbers[kinds == INNER], BLOCK**2)
        self.order = layout_after(np.concatenate([inner.ravel(), edge.ravel()]), shape)

        rows = np.pad(index.reshape(-1, index.shape[3]), ((1, 0), (0, 0)))
        self.register_buffer("inner_index", as_index(rows[inner]))
        self.register_buffer("edge_index", as_index(rows[edge]))
        self.register_buffer("edge_kinds", as_index(edge_kinds[:, None]))
        weights, biases = weights.flatten(2).float(), biases.flatten(1).float()
        if arithmetic.reach is not None:
            arithmetic = replace(arithmetic, reach=arithmetic.reach.repeat(BLOCK**2))
        self.inner = Dense(weights[INNER].T, biases[INNER], arithmetic)
        if arithmetic.precision == "int8":
            weights = weights / self.inner.gain[:, None]
        self.register_buffer("weights", weights.flatten(1))
        self.register_buffer("biases", biases)

    def forward(self, table: Tensor, width: int, store: Store = None) -> Tensor:
        """Return the results cut into rows of `width`."""

        def apply(index: Tensor, kind: Tensor | None = None) -> Tensor:
            x = gather(table, index).flatten(1)
            if kind is None:
                x = self.inner(x)
            else:  # The few blocks along the edges are multiplied in fp32.
                x = self.inner.operand(x).float()
                x = x @ gather(self.weights, kind).reshape(x.shape[1], -1) + gather(
                    self.biases, kind
                )
            return (x.relu() if self.relu else x).reshape(-1, width)

        inner = map_groups(apply, self.inner_index, store=store)
        return torch.cat([inner, map_groups(apply, self.edge_index, self.edge_kinds, store=store)])


def _impulses(side: int, channels: int) -> Tensor:
    """One NCHW image for each value of a (side, side, channels) patch."""
    identity = torch.eye(side * side * channels, dtype=torch.float64)
    return identity.reshape(-1, side, side, channels).permute(0, 3, 1, 2)


def _responses(second: nn.Conv2d, middle: Tensor) -> Tensor:
    """Return (9 kinds, N, PATCH, PATCH, C), with `middle` zero beyond each kind's edges."""
    inside = torch.ones(3, PATCH, dtype=torch.float64)
    inside[0, :BLOCK] = inside[2, -BLOCK:] = 0
    masks = [torch.outer(down, across) for down in inside for across in inside]
    return torch.stack([_convolve(second, middle * mask) for mask in masks]).permute(0, 1, 3, 4, 2)


def _convolve(conv: nn.Conv2d, x: Tensor) -> Tensor:
    return F.conv2d(x, conv.weight.double(), padding=1)


def _bias(conv: nn.Conv2d) -> Tensor:
    assert conv.bias is not None
    return conv.bias.double()


def _pixel_layout(order: Layout) -> Layout:
    """The layout of a table that holds the pixels of each block together, in `order`."""
    n, h, w = order.shape
    within = np.arange(1, BLOCK**2 + 1).reshape(BLOCK, 1, BLOCK)
    return ((order[:, :, None, :, None] - 1) * BLOCK**2 + within).reshape(n, h * BLOCK, w * BLOCK)
