"""Tells a palette that colours intensities from one whose pixels are mere indices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

FEWEST_COLOURS = 128
# Most neighbours in a ramp differ by less than this. Some ramps mark their ends in another colour.
SMALL_STEP, MOST = 10 / 255, 0.9


def is_ramp(colours: NDArray[Any], *, steps_alike: bool) -> bool:
    """`colours` is (entries, 3), from 0 to 1.

    With `steps_alike`, a short list of the levels that a picture happens to use does not count.
    """
    steps = np.trim_zeros(np.abs(np.diff(colours, axis=0)).max(1, initial=0), "b")
    if len(steps) + 1 >= FEWEST_COLOURS and np.quantile(steps, MOST) < SMALL_STEP:
        return True
    signs = np.sign(np.diff(colours, axis=0))
    return not steps_alike and not ((signs < 0).any() and (signs > 0).any())
