"""Winograd's minimal filtering along one axis (Lavin and Gray, CVPR 2016).

A filter is applied to a tile by multiplying polynomials at a few points: 0, some pairs ±p, and
infinity. A tile of 4 with 3 taps then takes 6 products, in the place of 12.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
from numpy.polynomial.polynomial import polyfromroots
from numpy.typing import NDArray

from toolkit.kernels.cpu.language import Value

# The positive points, by the number of all. ±0.625 and ±1.5 round less than the usual ±1 and ±2.
POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (0.5, 1.0, 2.0)}


def input_transform(pixels: Sequence[Value]) -> list[Value]:
    if len(pixels) == 1:
        return list(pixels)
    points = POINTS[len(pixels)]
    whole = polyfromroots([p * p for p in points])
    out = [_combine(whole, pixels[::2])]
    for point in points:
        others = polyfromroots([p * p for p in points if p != point])
        even, odd = _combine(others, pixels[2::2]), _combine(others, pixels[1:-1:2])
        out += [_combine([sign * point, 1], [odd, even]) for sign in (1, -1)]
    return [*out, _combine(whole, pixels[1::2])]


def output_transform(products: Sequence[Value], tile: int) -> list[Value]:
    if len(products) == 1:
        return list(products)
    points = POINTS[len(products)]
    pairs = list(zip(products[1:-1:2], products[2::2], strict=True))
    halves = [a + b for a, b in pairs], [a - b for a, b in pairs]
    out = []
    for i in range(tile):
        ends = [products[0]] * (i == 0) + [products[-1]] * (i == tile - 1)
        out.append(_combine([p**i for p in points] + [1] * len(ends), [*halves[i % 2], *ends]))
    return out


def weight_transform(taps: int, tile: int) -> NDArray[np.float64]:
    """The matrix from a filter's taps to its value at each point."""
    if taps == 1:
        return np.ones((1, 1))
    points = [0.0, *(sign * p for p in POINTS[tile + taps - 1] for sign in (1, -1))]
    rows = [p ** np.arange(taps) / np.prod([p - q for q in points if q != p]) for p in points]
    return np.array([*rows, np.arange(taps) == taps - 1])


def _combine(factors: Sequence[float] | NDArray[np.generic], values: Sequence[Value]) -> Value:
    """Terms without a factor come first, so that each of the others is one fused multiply-add."""
    terms = sorted(zip(map(float, factors), values, strict=True), key=lambda term: term[0] != 1)
    return reduce(Value.__add__, (x if factor == 1 else x * factor for factor, x in terms))
