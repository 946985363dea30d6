"""Convolutions on (N, H, W, C) maps, with the concatenation before them and what follows them."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from toolkit.kernels.triton.launch import Launch, Tile
from toolkit.kernels.triton.matmul import dot, load_parts, split, split_weights
from toolkit.kernels.triton.support import CHANNEL_STEP

# Weights are padded with zeros to whole tiles.
WIDEST_TILE = 64
# What a program may have on sm_86 and on sm_90.
FEWEST_SHARED_BYTES, MOST_SHARED_BYTES = 99 * 1024, 227 * 1024
# Rows, pixels, depth, warps and stages, by the parts of an operand.
TILE_SHAPES = {
    1: [(2, 64, 32, 4, 2), (4, 64, 16, 4, 3), (2, 128, 32, 8, 2), (4, 128, 16, 8, 4)],
    2: [(2, 64, 16, 4, 2), (2, 128, 16, 8, 2), (2, 128, 32, 8, 2)],
    "gathers": [(1, 64, 16, 4, 2), (2, 128, 16, 8, 1)],
}


@dataclass(frozen=True)
class Geometry:
    """A square kernel with zero padding, on `maps` concatenated maps of `inputs` channels each.

    With `shuffle`, each position gives shuffle x shuffle pixels of `outputs` channels. `padding`
    is that before the first pixel and after the last.
    """

    inputs: int
    outputs: int
    side: int
    padding: tuple[int, int]
    stride: int = 1
    dilation: int = 1
    maps: int = 1
    shuffle: int = 1

    @property
    def gathers(self) -> bool:
        """Rows of so few channels cannot be loaded whole, so each value is fetched by itself."""
        return self.inputs % CHANNEL_STEP != 0

    def positions(self, pixels: int) -> int:
        reach = self.dilation * (self.side - 1) + 1
        return (pixels + sum(self.padding) - reach) // self.stride + 1


def pack(
    weight: Tensor,
    bias: Tensor,
    geometry: Geometry,
    parts: int,
    slopes: tuple[Tensor | None, Tensor | None] = (None, None),
) -> tuple[Tensor, Tensor]:
    """The `weights` and `vectors` of a layer whose rows are ordered by pixel, then by channel.

    `slopes` are those of a leaky ReLU before the skip and of one after it, for each channel.
    """
    # A power of two for each row keeps small weights clear of fp16's subnormal numbers.
    scale = 2.0 ** (torch.frexp(weight.abs().amax((1, 2, 3))).exponent.clamp(min=-100) - 8.0)
    weight = weight / scale[:, None, None, None]
    if geometry.gathers:
        # The image itself is never rounded to fp16.
        table, parts = weight.permute(2, 3, 1, 0).flatten(0, 2), 2
    else:
        table = weight.unflatten(1, (geometry.maps, -1)).permute(1, 4, 3, 2, 0)
    rows, columns = (-side % WIDEST_TILE for side in table.shape[-2:])
    repeated = [
        (torch.ones(1) if slope is None else slope).expand(geometry.shuffle**2, geometry.outputs)
        for slope in slopes
    ]
    vectors = torch.stack([scale, bias, *(slope.flatten() for slope in repeated)])
    return split_weights(F.pad(table, [0, columns, 0, rows]), parts), F.pad(vectors, [0, columns])


def convolve(
    x: Tensor,
    weights: Tensor,
    vectors: Tensor,
    geometry: Geometry,
    *,
    beside: Tensor | None = None,
    skip: Tensor | None = None,
    activations: tuple[bool, bool] = (False, False),
    dtype: torch.dtype = torch.float32,
) -> Launch:
    """Convolve `x`, or its concatenation with `beside`; activate, add `skip` and activate again."""
    g, (n, h, w, c) = geometry, x.shape
    down, across = g.positions(h), g.positions(w)
    target = x.new_empty((n, down * g.shuffle, across * g.shuffle, g.outputs), dtype=dtype)
    maps = [x] if beside is None else [x, beside]
    if (c, len(maps)) != (g.inputs, g.maps) or (maps[-1].shape, maps[-1].dtype) != (
        x.shape,
        x.dtype,
    ):
        raise ValueError(f"the kernel takes {g.maps} like maps of {g.inputs} channels")
    if skip is not None and skip.shape != target.shape:
        raise ValueError(f"a skip of {tuple(skip.shape)} does not fit {tuple(target.shape)}")

    def programs(tile: Tile) -> int:
        rows, pixels, block = (tile.sizes[name] for name in ("ROWS", "PIXELS", "BLOCK"))
        bands = triton.cdiv(down, rows * g.dilation) * g.dilation
        blocks = triton.cdiv(g.outputs * g.shuffle**2, block)
        return int(n * bands * triton.cdiv(across, pixels) * blocks)

    # `x` also stands in for what the kernel will not read.
    arguments = (x, maps[-1], x if skip is None else skip, weights, vectors, h, w, down, across)
    taps = g.maps * g.side
    constants = {
        "INPUTS": g.inputs,
        "OUTPUTS": g.outputs,
        "SIDE": g.side,
        "PADDING": g.padding[0],
        "STRIDE": g.stride,
        "DILATION": g.dilation,
        "MAPS": g.maps,
        "SHUFFLE": g.shuffle,
        "GATHERS": g.gathers,
        "PARTS": len(weights),
        "TABLE_ROWS": weights.shape[-2],
        "TABLE_COLUMNS": weights.shape[-1],
        "BEFORE": activations[0],
        "SKIP": skip is not None,
        "AFTER": activations[1],
    }
    return Launch(
        _convolve, programs, (*arguments, taps, target), constants, _tiles(g, len(weights))
    )


@cache
def _tiles(g: Geometry, parts: int) -> list[Tile]:
    block = min(max(triton.next_power_of_2(g.outputs * g.shuffle**2), 16), WIDEST_TILE)
    if g.side > 5 and not g.gathers:
        block = min(block, 32)
    tiles: list[Tile] = []
    for rows, pixels, depth, warps, stages in TILE_SHAPES["gathers" if g.gathers else parts]:
        # Many taps, or masks for the channels, leave fewer registers for the sums.
        if not g.gathers and (g.inputs % depth or g.side > 3):
            rows, depth = min(rows, 1 if g.side > 5 else 2), 16
        # A stage holds rows of the input and a column of taps. Large kernels get fewer stages.
        values = ((rows - 1) * g.stride + g.side) * pixels + g.side * block
        room = MOST_SHARED_BYTES if tiles else FEWEST_SHARED_BYTES
        if stages := min(stages, room // (2 * parts * depth * values)):
            sizes = {"ROWS": rows, "PIXELS": pixels, "BLOCK": block, "DEPTH": depth}
            if (tile := Tile(sizes, warps, stages)) not in tiles:
                tiles.append(tile)
    return tiles


@triton.jit(do_not_specialize=["height", "width", "down", "across", "taps"])
def _convolve(
    source: tl.tensor,
    beside: tl.tensor,
    skip: tl.tensor,
    weights: tl.tensor,
    vectors: tl.tensor,
    height: tl.int32,
    width: tl.int32,
    down: tl.int32,
    across: tl.int32,
    taps: tl.int32,
    target: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    SIDE: tl.constexpr,
    PADDING: tl.constexpr,
    STRIDE: tl.constexpr,
    DILATION: tl.constexpr,
    MAPS: tl.constexpr,
    SHUFFLE: tl.constexpr,
    GATHERS: tl.constexpr,
    PARTS: tl.constexpr,
    TABLE_ROWS: tl.constexpr,
    TABLE_COLUMNS: tl.constexpr,
    BEFORE: tl.constexpr,
    SKIP: tl.constexpr,
    AFTER: tl.constexpr,
    ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each program computes `BLOCK` channels of `ROWS` rows of `PIXELS`, `DEPTH` inputs at a time.

    Its rows lie `DILATION` apart, so that one row of the input serves up to `SIDE` of them.
    `taps` is MAPS * SIDE. Were it a constant, the loop would be unrolled and run out of registers.
    """
    COLUMNS: tl.constexpr = OUTPUTS * SHUFFLE * SHUFFLE
    program, blocks = tl.program_id(0), (COLUMNS + BLOCK - 1) // BLOCK
    strips, bands = tl.cdiv(across, PIXELS), tl.cdiv(down, ROWS * DILATION) * DILATION
    band, image = program // blocks // strips % bands, program // blocks // strips // bands
    top = band // DILATION * DILATION * ROWS + band % DILATION
    x = (program // blocks % strips * PIXELS + tl.arange(0, PIXELS))[:, None]
    column = (program % blocks * BLOCK + tl.arange(0, BLOCK))[None, :]
    weights += tl.arange(0, DEPTH)[:, None] * TABLE_COLUMNS + column
    first_y, first_x, worker = top * STRIDE - PADDING, x * STRIDE - PADDING, tl.arange(0, DEPTH)
    totals = (tl.zeros((PIXELS, BLOCK), tl.float32),) * ROWS

    if GATHERS:
        for start in range(0, SIDE * SIDE * INPUTS, DEPTH):
            tap, channel = (
                ((start + worker) // INPUTS)[None, :],
                ((start + worker) % INPUTS)[None, :],
            )
            at_x = first_x + tap % SIDE * DILATION
            wanted = _within(at_x, width) & (tap < SIDE * SIDE)
            table = load_parts(weights + start * TABLE_COLUMNS, TABLE_ROWS * TABLE_COLUMNS, PARTS)
            for row in tl.static_range(ROWS):
                at_y = first_y + (row * STRIDE + tap // SIDE) * DILATION
                places = ((image * height + at_y) * width + at_x) * INPUTS + channel
                values = tl.load(source + places, wanted & _within(at_y, height), 0.0)
                totals = _added(totals, row, split(values, PARTS), table)
    else:
        CHUNKS: tl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
        TAP: tl.constexpr = TABLE_ROWS * TABLE_COLUMNS
        for step in range(taps * CHUNKS):
            start, tap = step % CHUNKS * DEPTH, step // CHUNKS
            at_x, channel = first_x + tap % SIDE * DILATION, (start + worker)[None, :]
            origin = source if MAPS == 1 else tl.where(tap < SIDE, source, beside)
            first = origin + (((image * height + first_y) * width + at_x) * INPUTS + channel)
            tables = ()
            for dy in tl.static_range(SIDE):
                pointers = weights + ((tap * SIDE + dy) * TAP + start * TABLE_COLUMNS)
                tables += (load_parts(pointers, MAPS * SIDE * SIDE * TAP, PARTS),)
            for line in tl.static_range((ROWS - 1) * STRIDE + SIDE):
                real = _within(at_x, tl.where(_within(first_y + line * DILATION, height), width, 0))
                if INPUTS % DEPTH != 0:
                    real &= channel < INPUTS
                operand = split(tl.load(first + line * DILATION * INPUTS * width, real, 0.0), PARTS)
                for row in tl.static_range(ROWS):
                    if line >= row * STRIDE and line < row * STRIDE + SIDE:
                        totals = _added(totals, row, operand, tables[line - row * STRIDE])

    # A position's pixels in one row of the target are adjacent, with their channels.
    RUN: tl.constexpr = SHUFFLE * OUTPUTS
    for row in tl.static_range(ROWS):
        y = top + row * DILATION
        places = (((image * down + y) * SHUFFLE + column // RUN) * across + x) * RUN + column % RUN
        real = (x < tl.where(y < down, across, 0)) & (column < COLUMNS)
        total = totals[row] * tl.load(vectors + column) + tl.load(vectors + TABLE_COLUMNS + column)
        if BEFORE:
            total = _leaky(total, tl.load(vectors + 2 * TABLE_COLUMNS + column))
        if SKIP:
            total += tl.load(skip + places, real, 0.0).to(tl.float32)
        if AFTER:
            total = _leaky(total, tl.load(vectors + 3 * TABLE_COLUMNS + column))
        tl.store(target + places, total, real)


@triton.jit
def _added(totals: tl.tuple, ROW: tl.constexpr, a: tl.tuple, b: tl.tuple) -> tl.tuple:
    """`totals`, with `a @ b` added to one of them."""
    result = ()
    for row in tl.static_range(len(totals)):
        result += (dot(a, b, totals[row]) if row == ROW else totals[row],)
    return result


@triton.jit
def _within(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    # Without a sign, negative is too large: one comparison tests both ends.
    return index.to(tl.uint32) < size.to(tl.uint32)


@triton.jit
def _leaky(x: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, x * slope, x)
