"""Convolutions of stride 1 by Winograd's method, in fp32 or int16.

A block of tiles goes through three stages while it is in cache: the input's transform, a matrix
product at each point, and the output's transform. A 1x1 convolution has a single point.
"""

import math
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.kernels.cpu import matmul, transforms
from toolkit.kernels.cpu.conv import Geometry, Pair
from toolkit.kernels.cpu.language import (
    LINE,
    Index,
    Memory,
    Value,
    Variable,
    at_most,
    chunks,
    full,
    index,
    isa,
    loop,
    resized,
    shuffle,
)
from toolkit.kernels.cpu.task import Epilogue, Output, Task
from toolkit.runtimes.processor import InstructionSet


@dataclass(frozen=True)
class WinogradConvolution:
    """It multiplies a `block` of tiles at a time, which is a multiple of matmul.MOST_ROWS.

    With several `groups`, each has whole vectors of outputs and whole pairs of inputs. In int16,
    a group's inputs are cut into `segments` that each have a scale of their own.
    """

    geometry: Geometry
    groups: int
    tile: Pair
    block: int
    int16: bool
    segments: int
    epilogue: Epilogue

    @property
    def points(self) -> Pair:
        (down, across), (rows, columns) = self.geometry.taps, self.tile
        return rows + down - 1, columns + across - 1

    @property
    def depth(self) -> int:
        """The length of what is gathered for one tile at one point."""
        return sum(self.geometry.inputs)

    @property
    def period(self) -> Pair:
        """The tiles of a dilated convolution interleave, and repeat after so many pixels."""
        (down, across), (rows, columns) = self.geometry.dilation, self.tile
        return rows * down, columns * across

    def pack(self, weight: NDArray[Any], target: InstructionSet) -> list[NDArray[Any]]:
        """The weights in the order that they are read, and for int16 their steps likewise."""
        g, weight = self.geometry, weight.astype(np.float64)
        both = np.kron(*map(transforms.weight_transform, g.taps, self.tile))
        matrices = np.tensordot(both, weight.reshape(*weight.shape[:2], -1), (1, 2))
        if not self.int16:
            return [matmul.panels(matrices.astype(np.float32), self.groups, target)]
        whole, steps = matmul.quantize(matrices.reshape(*matrices.shape[:2], self.segments, -1))
        pairs = whole.view(np.int32).reshape(*steps.shape[:2], -1)
        return [matmul.panels(each, self.groups, target) for each in (pairs, steps)]

    def emit(self, task: Task) -> None:
        block, (down, across) = _Block(self, task), self.period
        (rows, columns), (gap_y, gap_x) = self.tile, (down // self.tile[0], across // self.tile[1])
        wide = (task.width + (across - 1)) // across * gap_x
        count = (task.stop - task.first + (down - 1)) // down * gap_y * wide

        def corner(number: Index) -> tuple[Value, Value]:
            i, j = index(number) // wide, index(number) % wide
            y = task.first + i // gap_y * (gap_y * rows) + i % gap_y
            return y, j // gap_x * (gap_x * columns) + j % gap_x

        each = self.geometry.outputs // self.groups
        for first in loop(0, count, self.block):
            tiles = at_most(count - first, self.block)
            for t in loop(0, tiles):
                block.gather(t, *corner(first + t))
            ahead = corner(at_most(first + tiles, count - 1))
            for group in loop(0, self.groups):
                for start, channels in chunks(each, block.columns):
                    output = group * each + start
                    for point in loop(0, block.points):
                        if block.points > 1:
                            block.prefetch(point, tiles, output, channels, *ahead)
                        block.multiply(point, tiles, group, output, channels)
                    for t in loop(0, tiles):
                        block.scatter(t, output, channels)


class _Block:
    """The stages of a convolution, and the scratch memory between them."""

    def __init__(self, kernel: WinogradConvolution, task: Task) -> None:
        self.kernel, self.task, self.lanes = kernel, task, isa().lanes
        self.points, self.columns = (
            math.prod(kernel.points),
            matmul.most_columns(isa()) * self.lanes,
        )
        self.words = matmul.words_of(kernel.depth, kernel.int16)
        # A tile has a step for each segment at each point, in whole vectors.
        self.segments = kernel.groups * kernel.segments
        self.steps_each = -(-self.points * self.segments // self.lanes) * self.lanes
        # With an odd number of lines between them, the points do not compete for one cache set.
        self.input_plane = (-(-kernel.block * self.words // LINE) | 1) * LINE
        self.product_plane = (kernel.block * self.columns // LINE | 1) * LINE
        self.corners = task.scratch(4 * kernel.block)
        self.half = task.scratch(self.points * self.lanes)
        self.exact = task.scratch(self.points * kernel.depth)
        self.steps = task.scratch(kernel.block * self.steps_each)
        self.scales = task.scratch(self.steps_each)
        self.inputs = task.scratch(self.points * self.input_plane)
        self.products = task.scratch(self.points * self.product_plane)
        self.output = Output(task, kernel.epilogue, kernel.geometry.outputs)

    def gather(self, t: Index, y: Value, x: Value) -> None:
        self.corners.store(t * 4, y)
        self.corners.store(t * 4 + 2, x)
        kernel, inputs = self.kernel, self.inputs + t * self.words
        target, plane = (self.exact, kernel.depth) if kernel.int16 else (inputs, self.input_plane)
        for source, channels in enumerate(kernel.geometry.inputs):
            self._transform(self.task.rows(source) + y * 2, x, channels, target, plane)
            target += channels
        if kernel.int16:
            self._round(inputs, self.steps + t * self.steps_each)

    def _transform(self, rows: Memory, x: Value, channels: int, target: Memory, plane: int) -> None:
        (down, across), (gap_y, gap_x) = self.kernel.points, self.kernel.geometry.dilation
        patch = [rows.follow(i * gap_y) + x * channels for i in range(down)]
        for c, n in chunks(channels, self.lanes):
            here, out = [row + c for row in patch], target + c
            for j in range(across):
                column = [row.load(j * gap_x * channels, n) for row in here]
                for i, value in enumerate(transforms.input_transform(column)):
                    self.half.store((i * across + j) * self.lanes, value)
            for i in loop(0, down):
                half, line = self.half + i * (across * self.lanes), out + i * (across * plane)
                row = [half.load(j * self.lanes, n) for j in range(across)]
                for j, value in enumerate(transforms.input_transform(row)):
                    line.store(j * plane, value)

    def _round(self, target: Memory, steps: Memory) -> None:
        size, lanes = self.kernel.depth // self.segments, self.lanes
        for first, count in chunks(self.points * self.segments, lanes):
            squares = [Variable(full(0, lanes)) for _ in range(count)]
            for k, n in chunks(size, lanes):
                here = self.exact + (first * size + k)
                for i, total in enumerate(squares):
                    value = resized(here.load(i * size, n), lanes)
                    total.value += value * value
            step = matmul.step_of(matmul.sums([total.value for total in squares]))
            steps.store(first, step)
            self.scales.store(first, 1 / step)
        for point in loop(0, self.points):
            for segment in loop(0, self.segments):
                number = point * self.segments + segment
                exact, scale = self.exact + number * size, self.scales.load(number)
                out = target + (point * self.input_plane + segment * (size // 2))
                for first, count in chunks(size, 16 * lanes):
                    for k in range(0, count, 2 * lanes):
                        n = min(2 * lanes, count - k)
                        values = matmul.rounded(resized(exact.load(first + k, n), n + n % 2), scale)
                        even = shuffle(values, values, range(0, values.length, 2))
                        out.store((first + k) // 2, even)

    def prefetch(
        self, point: Index, tiles: Value, first: Index, channels: int, y: Value, x: Value
    ) -> None:
        """Fetch a share of this block's output, and of the input of the next, which is at y, x."""
        kernel, (gap_y, gap_x) = self.kernel, self.kernel.geometry.dilation
        for t in loop(point, tiles, self.points):
            top, left = self.corners.index_at(t * 2), self.corners.index_at(t * 2 + 1)
            for i in loop(0, kernel.tile[0]):
                self.output.go_to(top + i * gap_y)
                for j, c in product(range(kernel.tile[1]), range(0, channels, LINE)):
                    self.output.prefetch(left + j * gap_x, first + c)
        each = min(self.columns, kernel.geometry.outputs // kernel.groups)
        shares = -(-kernel.geometry.outputs // each) * self.points
        for source, width in enumerate(kernel.geometry.inputs):
            lines = -(-kernel.block * kernel.tile[1] * width // LINE // shares)
            start = x * width + (first // each * self.points + point) * (lines * LINE)
            for i in loop(0, kernel.points[0]):
                row = self.task.rows(source).follow(y + i * gap_y) + start
                for line in range(lines):
                    row.prefetch(line * LINE)

    def multiply(
        self, point: Index, tiles: Value, group: Index, first: Index, channels: int
    ) -> None:
        """For so many output `channels` from the `first`."""
        kernel, lanes, words = self.kernel, self.lanes, self.words // self.segments
        columns = -(-channels // lanes)
        rows, across = matmul.rows_for(columns), columns * lanes
        packed = [self.task.constant(i) for i in range(1 + kernel.int16)]
        if kernel.segments > 1:
            for at in loop(0, kernel.block * self.columns, self.columns):
                self.products.store(point * self.product_plane + at, full(0, across))
        for segment in loop(0, kernel.segments):
            place = (first * self.points + point * across) * kernel.segments + segment * across
            own = group * kernel.segments + segment
            for t in loop(0, tiles, rows):
                inputs = self.inputs + (point * self.input_plane + t * self.words + own * words)
                start = matmul.zeros(rows, columns, kernel.int16)
                weights = packed[0] + place * words
                totals = matmul.product(words, inputs, (self.words, 1), weights, across, start)
                out = self.products + (point * self.product_plane + t * self.columns)
                steps = self.steps + (t * self.steps_each + point * self.segments + own)
                if kernel.int16:
                    scales = [packed[1].load(place + c * lanes, lanes) for c in range(columns)]
                for r, row in enumerate(totals):
                    if kernel.int16:
                        step = full(steps.load(r * self.steps_each), lanes)
                        row = [x.to_float() * step * s for x, s in zip(row, scales, strict=True)]
                    for c, total in enumerate(row):
                        at = r * self.columns + c * lanes
                        out.store(at, total + out.load(at, lanes) if kernel.segments > 1 else total)

    def scatter(self, t: Index, first: Index, channels: int) -> None:
        kernel, lanes, plane = self.kernel, self.lanes, self.product_plane
        y, x = self.corners.index_at(t * 2), self.corners.index_at(t * 2 + 1)
        products = self.products + t * self.columns
        (down, across), (rows, columns) = kernel.points, kernel.tile
        gap_y, gap_x = kernel.geometry.dilation
        for c, n in chunks(channels, lanes):
            here = products + c
            for j in range(across):
                column = [here.load((i * across + j) * plane, n) for i in range(down)]
                for i, value in enumerate(transforms.output_transform(column, rows)):
                    self.half.store((i * across + j) * lanes, value)
            for i in loop(0, rows):
                self.output.go_to(y + i * gap_y)
                half = self.half + i * (across * lanes)
                row = [half.load(j * lanes, n) for j in range(across)]
                for j, value in enumerate(transforms.output_transform(row, columns)):
                    self.output.store(x + j * gap_x, first + c, n, value)
