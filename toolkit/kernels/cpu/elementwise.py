"""The functions that act on each lane alone. NaN passes through all that give a number."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial, reduce

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from toolkit.kernels.cpu.language import (
    FLOAT,
    INT,
    Value,
    at_least,
    at_most,
    full,
    intrinsic,
    where,
)

ROUNDER = 1.5 * 2**23
"""A float of this size has no fraction, so adding it rounds a number into the lowest bits."""
EXPONENT_BIAS, FRACTION_BITS = 127, 23
LOG2_E = math.log2(math.e)
# Beyond this many standard deviations, the normal distribution's tail is below fp32's rounding.
FARTHEST = 5.5


def _fit_exp2(degree: int) -> list[float]:
    return list(Chebyshev.interpolate(np.exp2, degree, [-0.5, 0.5]).convert(kind=Polynomial).coef)


def _fit_log2_tail(degree: int) -> list[float]:
    """The logarithm needs to be exact only where the tail is large."""
    x = np.linspace(0, FARTHEST, 200)
    tail = np.array([math.erfc(each / math.sqrt(2)) / 2 for each in x])
    return list(Polynomial.fit(x, np.log2(tail), degree, w=tail * (1 + x)).convert().coef)


EXP2, LOG2_TAIL = _fit_exp2(5), _fit_log2_tail(6)
# These are off by about as much as int16 rounds.
ROUGH_EXP2, ROUGH_LOG2_TAIL = _fit_exp2(3), _fit_log2_tail(4)
LONGEST_CHAIN = 5


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """By Horner's rule. A long one is split into even and odd powers, which run side by side."""
    if len(coefficients) > LONGEST_CHAIN:
        square = x * x
        return polynomial(square, coefficients[1::2]) * x + polynomial(square, coefficients[::2])
    highest = full(coefficients[-1], x.length)
    return reduce(lambda total, c: total * x + c, coefficients[-2::-1], highest)


def exp2(x: Value, *, rough: bool = False) -> Value:
    """For x from -127, which gives 0, to 128, which gives infinity."""
    whole = x + (ROUNDER + EXPONENT_BIAS)
    power = (whole.bits_as(INT) << FRACTION_BITS).bits_as(FLOAT)
    fraction = x - (whole - (ROUNDER + EXPONENT_BIAS))
    return polynomial(fraction, ROUGH_EXP2 if rough else EXP2) * power


def exp(x: Value) -> Value:
    return exp2(at_most(at_least(x * LOG2_E, -EXPONENT_BIAS), EXPONENT_BIAS + 1))


def gelu(x: Value, *, rough: bool = False) -> Value:
    size = at_most(intrinsic("fabs", x), FARTHEST)
    tail = exp2(polynomial(size, ROUGH_LOG2_TAIL if rough else LOG2_TAIL), rough=rough)
    return at_least(x, 0) - size * tail


def erf(x: Value) -> Value:
    size = at_most(intrinsic("fabs", x) * math.sqrt(2), FARTHEST)
    return intrinsic("copysign", 1 - 2 * exp2(polynomial(size, LOG2_TAIL)), x)


def _test(test: str) -> Callable[[Value, Value], Value]:
    return lambda x, y: where(x.compare(test, y), 1, 0)


# By their names in ONNX. Truth is 1 or 0.
FUNCTIONS: dict[str, Callable[..., Value]] = {
    "Identity": lambda x: x,
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "Neg": lambda x: x * -1,
    "Reciprocal": lambda x: 1 / x,
    "Abs": partial(intrinsic, "fabs"),
    "Sqrt": partial(intrinsic, "sqrt"),
    "Max": partial(intrinsic, "maximum"),
    "Min": partial(intrinsic, "minimum"),
    "Clip": lambda x, low, high: at_most(at_least(x, low), high),
    "Relu": lambda x: at_least(x, 0),
    "PRelu": lambda x, slope: where(x < 0, x * slope, x),
    "Exp": exp,
    "Erf": erf,
    "Gelu": gelu,
    "Sigmoid": lambda x: 1 / (1 + exp(x * -1)),
    "Tanh": lambda x: 1 - 2 / (1 + exp(x * 2)),
    "Less": _test("<"),
    "LessOrEqual": _test("<="),
    "Greater": _test(">"),
    "GreaterOrEqual": _test(">="),
    "Equal": _test("=="),
    "Not": lambda x: 1 - x,
    "And": operator.mul,
    "Or": at_least,
    "Where": lambda condition, yes, no: where(condition > 0, yes, no),
}
