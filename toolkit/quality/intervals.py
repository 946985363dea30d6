"""How sure a mean is."""

from dataclasses import dataclass
from typing import Any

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
