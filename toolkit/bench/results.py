"""What a benchmark found; also the layout of its JSON file."""

from typing import Literal

from msgspec import Struct

from toolkit.bench.counting import Counts
from toolkit.bench.published import Published
from toolkit.environment import Environment


class Case(Struct, frozen=True, kw_only=True):
    """One way to run a model. If it did not run, `reason` says why and the figures are None.

    `speedup` is over the fastest plain fp32 case on the same device.
    """

    runtime: str
    device: str
    variant: Literal["plain", "ours"]
    precision: str = "fp32"
    status: Literal["ok", "not run", "failed"] = "ok"
    reason: str | None = None
    median_ms: float | None = None
    p95_ms: float | None = None
    peak_mib: float | None = None
    error_rms_hu: float | None = None
    error_max_hu: float | None = None
    speedup: float | None = None


class ModelResult(Struct, frozen=True):
    model: str
    weights_sha256: str
    size: tuple[int, int]
    counts: Counts | None
    published: Published | None
    cases: list[Case]


class Benchmark(Struct, frozen=True, kw_only=True):
    version: int = 1
    date: str
    runs: int
    processes: int
    environment: Environment
    models: list[ModelResult]
