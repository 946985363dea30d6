"""Convolutions without padding, of several maps side by side, computed as they are defined."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.kernels.cpu import matmul
from toolkit.kernels.cpu.language import Index, Memory, Variable, chunks, full, isa, loop, resized
from toolkit.kernels.cpu.task import Epilogue, Field, Output, Task
from toolkit.runtimes.processor import InstructionSet

Pair = tuple[int, int]
"""Down, then across."""


@dataclass(frozen=True)
class Geometry:
    """`inputs` has the channels of each map."""

    inputs: tuple[int, ...]
    outputs: int
    taps: Pair
    stride: Pair
    dilation: Pair

    @property
    def depth(self) -> int:
        return sum(self.inputs) * math.prod(self.taps)

    def runs(self, task: Task, y: Index) -> Iterator[tuple[Memory, int, int]]:
        """The patch under a row's first pixel, in unbroken pieces.

        Each has a start, a length, and the words by which it moves for the next pixel.
        """
        joined = self.taps[1] if self.dilation[1] == 1 else 1
        for source, channels in enumerate(self.inputs):
            for down in range(self.taps[0]):
                row = task.rows(source).follow(y * self.stride[0] + down * self.dilation[0])
                for across in range(0, self.taps[1], joined):
                    start = row + across * self.dilation[1] * channels
                    yield start, joined * channels, self.stride[1] * channels

    def flatten(self, weight: NDArray[Any]) -> NDArray[Any]:
        """(outputs, depth), in the order of `runs`."""
        parts = np.split(weight, np.cumsum(self.inputs)[:-1], 1)
        return np.hstack([part.transpose(0, 2, 3, 1).reshape(len(part), -1) for part in parts])


@dataclass(frozen=True)
class NarrowConvolution:
    """To so few channels that they would leave most lanes idle. The lanes share the sum instead."""

    geometry: Geometry

    def emit(self, task: Task) -> None:
        g, lanes = self.geometry, isa().lanes
        pixels, depth = lanes // g.outputs, g.depth
        for y in loop(task.first, task.stop):
            row = task.record.follow(Field.OUTPUT).follow(y)
            runs = list(g.runs(task, y))
            weights = task.constant(0)
            for x in loop(0, task.width, pixels):
                totals = [Variable(full(0, lanes)) for _ in range(pixels * g.outputs)]
                weight = weights
                for run, size, pitch in runs:
                    for k, n in chunks(size, lanes):
                        here, factors = run + (x * pitch + k), weight + k
                        ws = [resized(factors.load(o * depth, n), lanes) for o in range(g.outputs)]
                        for p in range(pixels):
                            values = resized(here.load(p * pitch, n), lanes)
                            for o, w in enumerate(ws):
                                totals[p * g.outputs + o].value += values * w
                    weight += size
                result = matmul.sums([total.value for total in totals])
                row.store(x * g.outputs, resized(result, len(totals)))


@dataclass(frozen=True)
class DirectConvolution:
    """Output channels lie on the lanes, and a few pixels of a row are summed in the registers."""

    geometry: Geometry
    epilogue: Epilogue

    def pack(self, weight: NDArray[Any], target: InstructionSet) -> NDArray[np.float32]:
        matrix = self.geometry.flatten(weight).astype(np.float32)
        return matmul.panels(matrix[None], 1, target)

    def emit(self, task: Task) -> None:
        g, lanes, output = (
            self.geometry,
            isa().lanes,
            Output(task, self.epilogue, self.geometry.outputs),
        )
        for first, channels in chunks(g.outputs, matmul.most_columns(isa()) * lanes):
            columns = -(-channels // lanes)
            pixels, across = matmul.rows_for(columns), columns * lanes
            weights, sums = task.constant(0) + first * g.depth, task.scratch(pixels * across)
            for y in loop(task.first, task.stop):
                output.go_to(y)
                runs = list(g.runs(task, y))
                for x in loop(0, task.width, pixels):
                    totals, panel = matmul.zeros(pixels, columns), weights
                    for run, size, pitch in runs:
                        here = run + x * pitch
                        totals = matmul.product(size, here, (pitch, 1), panel, across, totals)
                        panel += size * across
                    for at, total in enumerate(chain(*totals)):
                        sums.store(at * lanes, total)
                    for i in loop(0, pixels):
                        output.store(x + i, first, channels, sums.load(i * across, channels))
