"""A channelised Hotelling observer, for a known round signal at a known place."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import eval_laguerre

CHANNELS = 5


def laguerre_gauss(side: int, width_pixels: float) -> NDArray[Any]:
    """Channels as (side², CHANNELS), centred on a region of odd `side`."""
    offsets = np.arange(side) - side // 2
    x = (2 * np.pi * (offsets[:, None] ** 2 + offsets**2) / width_pixels**2).reshape(-1, 1)
    return np.asarray(np.exp(-x / 2) * eval_laguerre(np.arange(CHANNELS), x))


def detectability(present: NDArray[Any], absent: NDArray[Any]) -> float:
    """d' from the channels' outputs, each (scans, places, channels), with and without the signal.

    It learns on half of the places and is scored on the others, both ways round.
    """
    halves = [
        [each[:, first::2].reshape(-1, each.shape[-1]) for each in (present, absent)]
        for first in (0, 1)
    ]
    return (_index(*halves) + _index(*halves[::-1])) / 2


def _index(learning: list[NDArray[Any]], scoring: list[NDArray[Any]]) -> float:
    covariance = np.mean([np.cov(each, rowvar=False) for each in learning], 0)
    template = np.linalg.pinv(covariance) @ (learning[0].mean(0) - learning[1].mean(0))
    present, absent = (each @ template for each in scoring)
    spread = np.sqrt((present.var(ddof=1) + absent.var(ddof=1)) / 2)
    return float((present.mean() - absent.mean()) / spread) if spread else 0.0
