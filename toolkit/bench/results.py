"""What a benchmark found; also the layout of its JSON file."""

from typing import Literal

from msgspec import Struct

from toolkit.bench.counting import Counts
from toolkit.bench.published import Published
from toolkit.environment import Environment
from toolkit.spec import Reduction


class Case(Struct, frozen=True, kw_only=True):
    """One way to run a model. If it did not run, `reason` says why and the figures are None.

    `precision` and `max_error` are what was asked for, and `reduction` what came of it. `speedup`
    is over the fastest plain fp32 case on the same device, `speedup_any` over any plain one. Both
    compare times from host to host, and `device_speedup` compares `device_ms` with any plain one's.
    """

    runtime: str
    device: str
    variant: Literal["plain", "ours"]
    precision: str = "fp32"
    compiled: bool = False
    max_error: float | None = None
    status: Literal["ok", "not run", "failed"] = "ok"
    reason: str | None = None
    median_ms: float | None = None
    p95_ms: float | None = None
    peak_mib: float | None = None
    device_ms: float | None = None
    device_mib: float | None = None
    context_mib: float | None = None
    error_rms_hu: float | None = None
    error_max_hu: float | None = None
    error_bias_hu: float | None = None
    psnr_loss_db: float | None = None
    speedup: float | None = None
    speedup_any: float | None = None
    device_speedup: float | None = None
    reduction: Reduction | None = None

    @property
    def path(self) -> str:
        budget = "" if self.max_error is None else f" {self.max_error:g}"
        return f"{'compiled' if self.compiled else self.variant} {self.precision}{budget}"


class ModelResult(Struct, frozen=True):
    model: str
    weights_sha256: str
    size: tuple[int, int]
    unit: str | None
    counts: Counts | None
    published: Published | None
    cases: list[Case]
    network: str | None = None


class Benchmark(Struct, frozen=True, kw_only=True):
    version: int = 1
    date: str
    runs: int
    processes: int
    errors_on: Literal["phantom", "data"]
    environment: Environment
    models: list[ModelResult]
