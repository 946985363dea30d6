"""How sure a mean is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit


@dataclass(frozen=True)
class Interval:
    """A mean, and half the width of its 95% confidence interval, which one value cannot give."""

    mean: float
    margin: float | None

    def __str__(self) -> str:
        return f"{self.mean:+.2f}" + ("" if self.margin is None else f" ± {self.margin:.2f}")


def mean_interval(values: NDArray[Any]) -> Interval:
    """Student's, which takes the values to be independent."""
    count = len(values)
    margin = stdtrit(count - 1, 0.975) * values.std(ddof=1) / count**0.5 if count > 1 else None
    return Interval(float(values.mean()), None if margin is None else float(margin))


def jackknife(
    statistic: Callable[[NDArray[Any]], Sequence[float]], samples: NDArray[Any]
) -> list[Interval]:
    """Each figure of `statistic`, with an interval from leaving out one sample at a time."""
    count = len(samples)
    without = np.array([statistic(np.delete(samples, i, 0)) for i in range(count)])
    margins = stdtrit(count - 1, 0.975) * without.std(0) * (count - 1) ** 0.5
    pairs = zip(statistic(samples), margins, strict=True)
    return [Interval(float(value), float(margin)) for value, margin in pairs]
