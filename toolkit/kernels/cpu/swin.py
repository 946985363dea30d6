"""A whole Swin block, one window at a time: it is read once, written once, and stays in cache.

Tokens lie on the lanes, so norms and softmax need no sums across lanes. The tables of rows are
already rolled by the shift, and the kernel rolls the columns.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.kernels.cpu import matmul
from toolkit.kernels.cpu.elementwise import LOG2_E, exp2, gelu
from toolkit.kernels.cpu.language import (
    Index,
    Memory,
    Value,
    Variable,
    at_least,
    at_most,
    chunks,
    full,
    index,
    intrinsic,
    isa,
    loop,
    resized,
    shuffle,
    where,
)
from toolkit.kernels.cpu.task import Field, Task
from toolkit.runtimes.processor import InstructionSet

# What Swin adds to the scores of tokens that only the roll has brought together.
MASKED = -100.0
# A weight in softmax is at least 2 to this power, which is lost in rounding but is not denormal.
LEAST_EXPONENT = -60
QKV, PROJECTION, FC1, FC2 = range(4)

Linear = tuple[NDArray[Any], NDArray[Any]]
"""A weight of (outputs, inputs), and a bias."""


@dataclass(frozen=True)
class SwinBlock:
    """Its norms have no scale or bias, and its queries are already scaled."""

    width: int
    heads: int
    hidden: int
    window: int
    shift: int
    eps: float
    int16: bool

    def batch(self, target: InstructionSet) -> int:
        """The tokens that go through a layer together."""
        fewest = 1 << (self.window**2 - 1).bit_length()
        return min(max(fewest, target.lanes), matmul.most_columns(target) * target.lanes)

    def pack(
        self, layers: Sequence[Linear], position: NDArray[Any], target: InstructionSet
    ) -> list[NDArray[Any]]:
        """Each layer's weights and its steps and biases, then what is added to the scores."""
        packed: list[NDArray[Any]] = []
        for number, (weight, bias) in enumerate(layers):
            # Softmax is taken to the base 2.
            gain = np.where((np.arange(len(bias)) < self.width) & (number == QKV), LOG2_E, 1)
            weight = weight * gain[:, None]
            weight, step = matmul.quantize(weight) if self.int16 else (weight.astype("f4"), gain)
            packed += [weight, np.stack([step, bias * gain], 1).astype(np.float32)]
        tokens, batch = self.window**2, self.batch(target)
        below, beside = (i >= self.window - self.shift for i in np.indices([self.window] * 2))
        # Inside the map, then at its right edge, its bottom edge and its corner.
        regions = np.reshape([0 * below, beside, below, 2 * below + beside], (4, 1, tokens, 1))
        scores = (position + MASKED * (regions != regions.mT))[: 4 if self.shift else 1] * LOG2_E
        scores = np.pad(scores, [(0, 0), (0, 0), (0, -tokens % batch), (0, 0)], "edge")
        scores = scores.reshape(*scores.shape[:2], -1, batch, tokens).mT
        return [*packed, scores.astype(np.float32)]

    def emit(self, task: Task) -> None:
        window = _Window(self, task)
        for y in loop(task.first, task.stop, self.window):
            for x in loop(0, task.width, self.window):
                window.run(index(y), index(x))


class _Window:
    """Arrays in scratch memory are (channels, tokens). The last token fills up the last batch."""

    def __init__(self, kernel: SwinBlock, task: Task) -> None:
        self.kernel, self.task, self.lanes = kernel, task, isa().lanes
        self.tokens, self.batch = kernel.window**2, kernel.batch(isa())
        self.padded = self.tokens + -self.tokens % self.batch
        self.places = task.scratch(4 * self.padded)
        self.x, self.mixed = (task.scratch(kernel.width * self.padded) for _ in range(2))
        self.qkv = task.scratch(3 * kernel.width * self.padded)
        # These hold one batch.
        self.hidden = task.scratch(kernel.hidden * self.batch)
        self.operand = task.scratch(max(kernel.width, kernel.hidden) * self.batch)
        self.steps = task.scratch(self.batch)
        self.scores = task.scratch(self.tokens * self.batch)

    def run(self, y: Value, x: Value) -> None:
        kernel, padded, width = self.kernel, self.padded, self.kernel.width
        self._locate(y, x)
        for pixels, channels, square in self._squares(0):
            rows = [resized(pixel.load(0, channels), self.lanes) for pixel in pixels]
            for c, value in enumerate(matmul.transpose(rows)[:channels]):
                square.store(c * padded, value)
        for t in loop(0, padded, self.batch):
            self._prepare(self.x + t, padded, width, normalize=True)
            self._linear(QKV, width, 3 * width, self.qkv + t, padded)
        self._attend(y, x)
        for t in loop(0, padded, self.batch):
            self._prepare(self.mixed + t, padded, width)
            self._linear(PROJECTION, width, width, self.x + t, padded, add=True)
            self._prepare(self.x + t, padded, width, normalize=True)
            self._linear(FC1, width, kernel.hidden, self.hidden, self.batch)
            for at, n in chunks(kernel.hidden * self.batch, isa().registers // 4 * self.lanes):
                self.hidden.store(at, gelu(self.hidden.load(at, n), rough=kernel.int16))
            self._prepare(self.hidden, self.batch, kernel.hidden)
            self._linear(FC2, kernel.hidden, width, self.x + t, padded, add=True)
        for pixels, channels, square in self._squares(1):
            rows = [
                square.load(min(c, channels - 1) * padded, self.lanes) for c in range(self.lanes)
            ]
            for pixel, value in zip(pixels, matmul.transpose(rows), strict=True):
                pixel.store(0, resized(value, channels))

    def _locate(self, y: Value, x: Value) -> None:
        """Note where each token is in the input and in the output."""
        kernel, task = self.kernel, self.task
        for t in loop(0, self.padded):
            token = at_most(index(t), self.tokens - 1)
            column = x + token % kernel.window + kernel.shift
            column = where(column < task.width, column, column - task.width)
            for side, table in enumerate([task.rows(0), task.record.follow(Field.OUTPUT)]):
                pixel = table.follow(y + token // kernel.window) + column * kernel.width
                self.places.store(t * 4 + side * 2, Value(pixel.pointer))

    def _squares(self, side: int) -> Iterator[tuple[list[Memory], int, Memory]]:
        """Some tokens in the input or output, a number of their channels, and their place in x."""
        for t in loop(0, self.padded, self.lanes):
            for c, n in chunks(self.kernel.width, self.lanes):
                pixels = [self.places.follow((t + i) * 2 + side) + c for i in range(self.lanes)]
                yield pixels, n, self.x + (c * self.padded + t)

    def _prepare(self, x: Memory, stride: int, channels: int, *, normalize: bool = False) -> None:
        """Make the operand of a linear layer from one batch of `x`."""
        batch, int16 = self.batch, self.kernel.int16

        def total(term: Callable[[Value], Value]) -> Value:
            # Several sums at once hide the time that each addition takes.
            parts = [Variable(full(0, batch)) for _ in range(4)]
            for first, count in chunks(channels, len(parts)):
                for i, part in enumerate(parts[:count]):
                    part.value += term((x + first * stride).load(i * stride, batch))
            return (parts[0].value + parts[1].value) + (parts[2].value + parts[3].value)

        mean = total(lambda value: value) * (1 / channels) if normalize else None

        def centred(value: Value) -> Value:
            return value if mean is None else value - mean

        scale = gain = full(1, batch)
        if normalize or int16:
            squares = total(lambda value: (deviation := centred(value)) * deviation)
            if normalize:
                scale = gain = 1 / intrinsic("sqrt", squares * (1 / channels) + self.kernel.eps)
            if int16:
                step = matmul.step_of(squares)
                self.steps.store(0, step * gain)
                scale = 1 / step
        for first, count in chunks(channels, 2 if int16 else 1):
            values = [centred(x.load((first + i) * stride, batch)) for i in range(count)]
            if not int16:
                self.operand.store(first * batch, values[0] * scale)
                continue
            # With an odd number of channels the last is taken twice, and has a weight of zero.
            even, odd = (matmul.rounded(values[i], scale) for i in (0, -1))
            pairs = shuffle(even, odd, (i + i % 2 * (2 * batch - 1) for i in range(2 * batch)))
            self.operand.store(first * (batch // 2), pairs)

    def _linear(
        self, layer: int, inputs: int, outputs: int, out: Memory, stride: int, *, add: bool = False
    ) -> None:
        int16, lanes = self.kernel.int16, self.lanes
        words = matmul.words_of(inputs, int16)
        weights, affine = self.task.constant(2 * layer), self.task.constant(2 * layer + 1)
        for first, rows in _rows(outputs):
            start = matmul.zeros(rows, self.batch // lanes, int16)
            totals = matmul.product(
                words, weights + first * words, (words, 1), self.operand, self.batch, start
            )
            here, own = out + first * stride, affine + first * 2
            for r, row in enumerate(totals):
                step, bias = (full(own.load(2 * r + i), lanes) for i in (0, 1))
                for c, total in enumerate(row):
                    if int16:
                        total = total.to_float() * self.steps.load(c * lanes, lanes) * step
                    at, total = r * stride + c * lanes, total + bias
                    here.store(at, total + here.load(at, lanes) if add else total)

    def _attend(self, y: Value, x: Value) -> None:
        kernel, task, padded, tokens = self.kernel, self.task, self.padded, self.tokens
        position = task.constant(2 * (FC2 + 1))
        if kernel.shift:
            right = (x + kernel.window) // task.width
            bottom = (y + kernel.window) // task.record.index_at(Field.HEIGHT)
            position += (bottom * 2 + right) * (kernel.heads * padded * tokens)
        size = kernel.width // kernel.heads
        for head in loop(0, kernel.heads):
            q, k, v = (self.qkv + (head * size + i * kernel.width) * padded for i in range(3))
            for t in loop(0, padded, self.batch):
                self._score(q + t, k, position + (head * padded + t) * tokens, size)
                self._mix(v, self._softmax(), self.mixed + (head * (size * padded) + t), size)

    def _score(self, queries: Memory, keys: Memory, position: Memory, size: int) -> None:
        batch, lanes, padded = self.batch, self.lanes, self.padded
        for first, rows in _rows(self.tokens):
            places = [range(r * batch, (r + 1) * batch, lanes) for r in range(rows)]
            bias, scores = position + first * batch, self.scores + first * batch
            start = [[bias.load(at, lanes) for at in row] for row in places]
            totals = matmul.product(size, keys + first, (1, padded), queries, padded, start)
            for row, values in zip(places, totals, strict=True):
                for at, value in zip(row, values, strict=True):
                    scores.store(at, value)

    def _softmax(self) -> Value:
        """Turn the scores into weights that lack their divisor, and return that."""
        batch = self.batch
        peaks = [Variable(self.scores.load(0, batch)) for _ in range(2)]
        for first, count in chunks(self.tokens, 2):
            for i, peak in enumerate(peaks[:count]):
                peak.value = at_least(peak.value, self.scores.load((first + i) * batch, batch))
        highest, total = at_least(peaks[0].value, peaks[1].value), Variable(full(0, batch))
        for first, count in chunks(self.tokens, 2):
            # Two keys in one vector interleave their instructions.
            peak = shuffle(highest, highest, range(count * batch))
            scores = self.scores.load(first * batch, count * batch)
            weights = exp2(at_least(scores - peak, LEAST_EXPONENT), rough=self.kernel.int16)
            self.scores.store(first * batch, weights)
            for i in range(count):
                total.value += shuffle(weights, weights, range(i * batch, (i + 1) * batch))
        return total.value

    def _mix(self, values: Memory, divisor: Value, out: Memory, size: int) -> None:
        batch, lanes, padded = self.batch, self.lanes, self.padded
        self.steps.store(0, 1 / divisor)
        for first, rows in _rows(size):
            start, here = matmul.zeros(rows, batch // lanes), out + first * padded
            totals = matmul.product(
                self.tokens, values + first * padded, (padded, 1), self.scores, batch, start
            )
            for r, row in enumerate(totals):
                for c, total in enumerate(row):
                    here.store(r * padded + c * lanes, total * self.steps.load(c * lanes, lanes))


def _rows(count: int) -> Iterator[tuple[Index, int]]:
    """In even shares of up to six, which the registers hold."""
    return chunks(count, -(-count // -(-count // 6)))
