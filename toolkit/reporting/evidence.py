"""What a report found; also the layout of its JSON file."""

from collections.abc import Callable
from typing import Any, Literal

from msgspec import Struct
from numpy.typing import NDArray

from toolkit.api.doctor import Environment
from toolkit.bench.results import ModelResult
from toolkit.quality.intervals import Interval, jackknife
from toolkit.spec import Verification

Topic = Literal["noise", "resolution", "accuracy", "detectability"]
Goal = Literal["lower", "higher", "unchanged"] | float


class Measure(Struct, frozen=True, kw_only=True):
    """One figure before and after the model. A change below `least` counts as none."""

    topic: Topic
    name: str
    unit: str
    before: Interval
    after: Interval
    change: Interval
    goal: Goal
    least: float
    verdict: Literal["worse", "better", "no clear change"]


class Curve(Struct, frozen=True, kw_only=True):
    """Against frequency in cycles per mm or, with margins, against dose."""

    topic: Topic
    name: str
    x: list[float]
    before: list[float]
    after: list[float]
    before_margin: list[float] | None = None
    after_margin: list[float] | None = None


class Physics(Struct, frozen=True, kw_only=True):
    dose: float
    repeats: int
    pixel_mm: float
    measures: list[Measure]
    curves: list[Curve]


class Identity(Struct, frozen=True, kw_only=True):
    name: str
    kind: str
    network: str
    unit: str | None
    range: tuple[float, float]
    runtime: str
    device: str
    precision: str
    mix: str | None
    file_sha256: str | None
    weights_sha256: str
    graph_sha256: str | None


class Report(Struct, frozen=True, kw_only=True):
    """`parity` was measured now against `reference` or, without that, at export."""

    version: int = 1
    date: str
    environment: Environment
    identity: Identity
    reference: str | None
    parity: Verification | None
    speed: ModelResult
    physics: Physics | None
    notes: list[str]

    @property
    def worse(self) -> list[Measure]:
        return [m for m in (self.physics.measures if self.physics else []) if m.verdict == "worse"]


def measure(
    topic: Topic,
    name: str,
    unit: str,
    statistic: Callable[[NDArray[Any]], float],
    scans: NDArray[Any],
    goal: Goal,
    *,
    least: float = 0,
    share: float = 0,
) -> Measure:
    """`scans` is (independent scans, before and after, ...). `goal` may be the true value.

    A change counts if it exceeds its own 95% margin, `least`, and `share` of the value before.
    """

    def both(some: NDArray[Any]) -> tuple[float, float, float]:
        before, after = statistic(some[:, 0]), statistic(some[:, 1])
        return before, after, after - before

    before, after, change = jackknife(both, scans)
    if isinstance(goal, str):
        harm = {"lower": change.mean, "higher": -change.mean, "unchanged": abs(change.mean)}[goal]
    else:
        harm = abs(after.mean - goal) - abs(before.mean - goal)
    least = max(least, share * abs(before.mean))
    clear = abs(harm) > max(least, change.margin or 0)
    return Measure(
        topic=topic,
        name=name,
        unit=unit,
        before=before,
        after=after,
        change=change,
        goal=goal,
        least=least,
        verdict=("worse" if harm > 0 else "better") if clear else "no clear change",
    )
