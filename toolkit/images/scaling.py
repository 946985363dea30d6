"""Which values of an image without a unit a model sees as 0 and 1."""

from dataclasses import dataclass

import numpy as np

from toolkit.images.stack import Stack

# Fewer distinct values than this make a mask or labels.
FEWEST_LEVELS = 12
# Floats whose extremes lie here are taken to be on the model's scale already, with some noise.
SCALED_LOW, SCALED_HIGH = (-1, 0.75), (0.25, 2)


@dataclass(frozen=True)
class Survey:
    zero: float
    one: float
    lowest: float
    highest: float
    is_mask: bool


def survey(stack: Stack) -> Survey:
    """Read it through. One scale serves all its frames, so that they stay alike."""
    low, high, levels = np.inf, -np.inf, set[float]()
    for frame in stack.frames():
        values, padded = frame.values(), frame.padded()
        if (real := values if padded is None else values[~padded]).size:
            low, high = min(low, float(real.min())), max(high, float(real.max()))
        if len(levels) < FEWEST_LEVELS:
            levels.update(np.unique(real)[:FEWEST_LEVELS].tolist())
    zero, one = (
        (low, high) if low < high else (0, 1) if low > high else (low, low + max(abs(low), 1))
    )
    kind = frame.stored.dtype
    if kind == np.uint8 and (frame.slope, frame.intercept) == (1, 0):
        zero, one = 0, 255
    elif kind.kind == "f" and all(
        a <= end <= b for end, (a, b) in ((low, SCALED_LOW), (high, SCALED_HIGH))
    ):
        zero, one = 0, 1
    if stack.inverted:
        zero, one = one, zero
    return Survey(zero, one, low, high, len(levels) < FEWEST_LEVELS)


def scale_of(stack: Stack) -> tuple[float, float]:
    if stack.unit:
        return 0, 1
    found = survey(stack)
    return found.zero, found.one
