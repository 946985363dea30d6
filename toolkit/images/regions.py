"""What one plane, (H, W), shows by itself: its range, its empty background, and whether it is flat.

Padding is NaN here.
"""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from toolkit.images.stack import Pixels

# A value that lies so many times as far out as any 3x3 pixels do is a defect of the detector.
OUTLYING = 3
RARE = 0.05
# Zeros are background where they fill a square that reaches so far from its centre.
BACKGROUND_REACH = 2


def ends(plane: Pixels) -> tuple[float, float]:
    """The lowest and highest value, without hot pixels, dead pixels and fill values."""
    low, high = _lowest(plane), _highest(plane)
    # A fill value or a saturated label lies further from all else than all else spans.
    above, below = _lowest(plane, plane > low), _highest(plane, plane < high)
    if above < below and max(above - low, high - below) > (OUTLYING - 1) * (below - above):
        fill = low if above - low > high - below else high
        plane = np.where(plane == fill, np.float32(np.nan), plane)
        low, high = _lowest(plane), _highest(plane)
    floor, ceiling = _bulk(plane)
    if not floor < ceiling:
        return low, high
    reach = (OUTLYING - 1) * (ceiling - floor)
    floor, ceiling = floor - reach, ceiling + reach
    return (
        low if low >= floor else _lowest(plane, plane >= floor),
        high if high <= ceiling else _highest(plane, plane <= ceiling),
    )


def _bulk(plane: Pixels) -> tuple[float, float]:
    """What 3x3 pixels reach together, or in mere noise what is common."""
    some = plane[::3, ::3]
    some = np.sort(some[~np.isnan(some)])
    common = some[int(RARE * len(some)) : len(some) - int(RARE * len(some))]
    return (
        min(_lowest(_squares(plane, 1, np.maximum)), _lowest(common)),
        max(_highest(_squares(plane, 1, np.minimum)), _highest(common)),
    )


def background(zero: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Those of the `zero` pixels that are in or beside a solid area of them."""
    reach = BACKGROUND_REACH
    centres = _squares(np.pad(zero, reach, constant_values=True), reach, np.logical_and)
    if not centres.any():
        return centres
    return np.asarray(zero & _squares(np.pad(centres, 2 * reach), 2 * reach, np.logical_or))


def edges(plane: Pixels) -> tuple[int, int]:
    """How many pixels differ from one of their eight neighbours, and how many from all of them.

    Noise gives many of the second kind, and labels next to none.
    """
    height, width = (max(side - 2, 0) for side in plane.shape)
    centre = plane[1:-1, 1:-1]
    alike = np.zeros(centre.shape, np.uint8)
    for y, x in np.ndindex(3, 3):
        alike += centre == plane[y : y + height, x : x + width]
    padding = np.count_nonzero(alike == 0)
    return int(np.count_nonzero(alike < 9) - padding), int(np.count_nonzero(alike == 1))


def _squares(plane: NDArray[Any], reach: int, combine: np.ufunc) -> NDArray[Any]:
    """`combine` over every whole square that reaches so far from its centre."""
    height, width = (max(side - 2 * reach, 0) for side in plane.shape)
    steps = range(2 * reach + 1)
    plane = reduce(combine, (plane[step : step + height] for step in steps))
    return reduce(combine, (plane[:, step : step + width] for step in steps))


def _lowest(values: Pixels, where: NDArray[np.bool_] | None = None) -> float:
    chosen = values if where is None else values[where]
    return float(np.fmin.reduce(chosen, None, initial=np.inf))


def _highest(values: Pixels, where: NDArray[np.bool_] | None = None) -> float:
    chosen = values if where is None else values[where]
    return float(np.fmax.reduce(chosen, None, initial=-np.inf))
