"""The innermost matrix product, in fp32 or int16, and the operations across lanes around it.

In int16, every vector that enters a dot product is scaled to a fixed Euclidean length. By the
Cauchy-Schwarz inequality no sum can then overflow int32, so nothing is calibrated or clipped.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.kernels.cpu.elementwise import ROUNDER
from toolkit.kernels.cpu.language import (
    FLOAT,
    INT,
    SHORT,
    Memory,
    Value,
    Variable,
    call,
    chunks,
    full,
    intrinsic,
    isa,
    shuffle,
)
from toolkit.runtimes.processor import InstructionSet

# Rounding adds at most half the root of the depth to each length, and their product stays under
# 2**31 up to this depth.
INPUT_LENGTH, WEIGHT_LENGTH, MOST_INT16_DEPTH = 32700, 65000, 16384
# Keeps a vector of zeros from being divided by zero.
TINY = 1e-30
UNROLL, MOST_ROWS = 2, 12


def most_columns(target: InstructionSet) -> int:
    """The vectors across a tile of sums. With six rows, that takes three registers in four."""
    return target.registers // 8


def rows_for(columns: int) -> int:
    """The rows of a tile of sums, which divide MOST_ROWS."""
    return MOST_ROWS if 2 * columns <= most_columns(isa()) else MOST_ROWS // 2


def panels(matrices: NDArray[Any], groups: int, target: InstructionSet) -> NDArray[Any]:
    """Lay (matrices, outputs, words) out for `product`, in panels as wide as a tile of sums."""
    matrices = np.pad(matrices, [(0, 0), (0, -matrices.shape[1] % target.lanes), (0, 0)])
    each, most = matrices.shape[1] // groups, most_columns(target) * target.lanes
    cuts = [group * each + c for group in range(groups) for c in range(0, each, most)]
    return np.concatenate([part.mT.ravel() for part in np.split(matrices, cuts[1:], 1)])


def quantize(weight: NDArray[Any]) -> tuple[NDArray[np.int16], NDArray[np.float32]]:
    """Round along the last axis, which is filled up to whole pairs. Also give each row's step."""
    step = np.maximum(np.linalg.norm(weight, axis=-1) / WEIGHT_LENGTH, abs(weight).max(-1) / 32767)
    step = np.maximum(step, TINY)
    whole = np.zeros((*step.shape, words_of(weight.shape[-1], True) * 2), np.int16)
    whole[..., : weight.shape[-1]] = np.rint(weight / step[..., None])
    return whole, step.astype(np.float32)


def words_of(depth: int, int16: bool) -> int:
    return (depth + 1) // 2 if int16 else depth


def step_of(squares: Value) -> Value:
    """What 1 stands for in a vector with this sum of squares. NaN lives on in it."""
    return intrinsic("sqrt", squares + TINY) * (1 / INPUT_LENGTH)


def rounded(x: Value, scale: Value) -> Value:
    """The even lanes of the result are `x * scale`, in int16."""
    return (x * scale + ROUNDER).bits_as(SHORT, 2 * x.length)


def product(
    words: int,
    numbers: Memory,
    strides: tuple[int, int],
    vectors: Memory,
    stride: int,
    start: Sequence[Sequence[Value]],
) -> list[list[Value]]:
    """Return `start + numbers @ vectors`, on pairs of int16 if `start` holds integers.

    The sum is over so many `words`. `strides` are from row to row and from word to word of
    `numbers`, and `stride` is from row to row of `vectors`.
    """
    totals = [[Variable(value) for value in row] for row in start]
    lanes, element = isa().lanes, start[0][0].element
    # Where rows overlap, LLVM would keep the numbers that they share, and run out of registers.
    for first, count in chunks(words, 1 if strides[0] == strides[1] else UNROLL):
        left, right = numbers + first * strides[1], vectors + first * stride
        for k in range(count):
            places = range(k * stride, k * stride + len(start[0]) * lanes, lanes)
            columns = [right.load(place, lanes, element) for place in places]
            for r, row in enumerate(totals):
                number = full(left.load(r * strides[0] + k * strides[1], element=element), lanes)
                for total, column in zip(row, columns, strict=True):
                    if element == FLOAT:
                        total.value += number * column
                    else:
                        total.value = add_pairs(total.value, number, column)
    return [[total.value for total in row] for row in totals]


def add_pairs(total: Value, x: Value, y: Value) -> Value:
    """Two products in each lane. This is the only code that differs between instruction sets."""
    if total.length == 16:
        return call("llvm.x86.avx512.vpdpwssd.512", total.ir.type, total.ir, x.ir, y.ir)
    pairs = (each.bits_as(SHORT, 16).ir for each in (x, y))
    return total + call("llvm.x86.avx2.pmadd.wd", total.ir.type, *pairs)


def zeros(rows: int, columns: int, int16: bool = False) -> list[list[Value]]:
    return [[full(0, isa().lanes, INT if int16 else FLOAT)] * columns] * rows


def transpose(rows: list[Value]) -> list[Value]:
    """Of a square, by exchanging ever larger blocks across the diagonal."""
    lanes, size = len(rows), 1
    while size < lanes:
        rows = [_exchanged(rows[i & ~size], rows[i | size], size, i & size) for i in range(lanes)]
        size *= 2
    return rows


def sums(rows: Sequence[Value]) -> Value:
    """Lane i of the result is the sum of the lanes of `rows[i]`."""
    lanes, size = rows[0].length, 1
    rows = [*rows, *[full(0, lanes)] * (lanes - len(rows))]
    while size < lanes:
        pairs = zip(rows[::2], rows[1::2], strict=True)
        rows = [_exchanged(x, y, size, 0) + _exchanged(x, y, size, size) for x, y in pairs]
        size *= 2
    return rows[0]


def _exchanged(x: Value, y: Value, size: int, start: int) -> Value:
    """Every other block of `size` lanes from `start`, of `x` and `y` in turn."""
    return shuffle(
        x, y, (i & ~size | start | (x.length if i & size else 0) for i in range(x.length))
    )
