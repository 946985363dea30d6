"""What a benchmark or a suite found; also the layout of their JSON files."""

from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Struct

from toolkit.api.doctor import Environment
from toolkit.errors import ToolkitError
from toolkit.files import PathLike
from toolkit.spec import Reduction

VERSION = 1
ALL = "all"
Status = Literal["ok", "not run", "failed"]


class Counts(Struct, frozen=True):
    """`macs` covers every convolution, linear layer and attention product; a MAC is two FLOPs.

    The paper of WaveletDFDS-Net leaves out Swin's position tables. Its "FLOPs" are the MACs of the
    learned convolutions, plus one for each of their bias additions and each ReLU or GELU output.
    """

    parameters: int
    macs: int
    flops: int
    paper_parameters: int
    paper_flops: int


class Published(Struct, frozen=True, kw_only=True):
    """A paper's figures, counted by its own rule. `psnr_db` is on its chest scans."""

    arguments: dict[str, Any]
    hardware: str
    latency_ms: float | None = None
    parameters_m: float | None = None
    flops_g: float | None = None
    macs_g: float | None = None
    memory_mb: float | None = None
    psnr_db: float | None = None


class Case(Struct, frozen=True, kw_only=True):
    """One way to run a model. If it did not run, `reason` says why and the figures are None.

    `precision` and `max_error` are what was asked for, and `reduction` what came of it. `speedup`
    is over the fastest plain fp32 case on the same device, `speedup_any` over any plain one. Both
    compare times from host to host, and `device_speedup` compares `device_ms` with any plain one's.
    """

    runtime: str
    device: Annotated[str, msgspec.Meta(pattern="^(cpu|cuda)$")]
    variant: Literal["plain", "ours"]
    precision: str = "fp32"
    compiled: bool = False
    max_error: float | None = None
    status: Status = "ok"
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
    psnr_db: float | None = None
    psnr_loss_db: float | None = None
    speedup: float | None = None
    speedup_any: float | None = None
    device_speedup: float | None = None
    reduction: Reduction | None = None

    @property
    def path(self) -> str:
        budget = "" if self.max_error is None else f" {self.max_error:g}"
        return f"{'compiled' if self.compiled else self.variant} {self.precision}{budget}"


class ModelResult(Struct, frozen=True, kw_only=True):
    model: str
    weights_sha256: str
    size: tuple[int, int]
    unit: str | None = "HU"
    counts: Counts | None
    published: Published | None
    cases: list[Case]
    network: str | None = None

    @property
    def failed(self) -> bool:
        return any(case.status == "failed" for case in self.cases)


class Benchmark(Struct, frozen=True, kw_only=True):
    version: int = VERSION
    date: str
    runs: int
    processes: int
    errors_on: Literal["phantom", "data"] = "phantom"
    environment: Environment
    models: Annotated[list[ModelResult], msgspec.Meta(min_length=1)]

    @property
    def failed(self) -> bool:
        return any(model.failed for model in self.models)


class Figures(Struct, frozen=True):
    """`rmse` is a share of the window."""

    psnr_db: float
    ssim: float
    rmse: float | None = None
    lpips: float | None = None


class Score(Struct, frozen=True, kw_only=True):
    """A row of a quality table. Where others have a `sigma`, the one without is their mean."""

    label: str
    dataset: str
    sigma: float | None = None
    status: Status = "ok"
    reason: str | None = None
    slices: int = 0
    simulated_dose: float | None = None
    latency_ms: float | None = None
    here: Figures | None = None
    published: Figures | None = None


class SuiteResult(Struct, frozen=True, kw_only=True):
    """A speed suite has `models`, named as its rows, and a quality suite `scores`."""

    name: str
    title: str
    source: str
    note: str
    models: list[ModelResult]
    scores: list[Score]


class Suites(Struct, frozen=True, kw_only=True):
    """`changes` were made to every recipe. `resumed` rows come from a run that was stopped."""

    version: int = VERSION
    date: str
    runs: int
    processes: int
    changes: dict[str, Any]
    resumed: int
    environment: Environment
    suites: list[SuiteResult]

    @property
    def failed(self) -> bool:
        return any(
            any(model.failed for model in suite.models)
            or any(score.status == "failed" for score in suite.scores)
            for suite in self.suites
        )


Results = Benchmark | Suites


def save(result: Struct, path: Path) -> None:
    path.write_bytes(msgspec.json.format(msgspec.json.encode(result)) + b"\n")


def read_results(path: PathLike) -> Results:
    """Open what `bench --json` wrote."""
    step = "Give a file that toolkit bench --json wrote."
    if not Path(path).is_file():
        raise ToolkitError(f"There is no file {path}.\n{step}")
    try:
        text = Path(path).read_text("utf-8-sig")
        head = msgspec.json.decode(text, type=_Head)
        if head.version > VERSION:
            raise ToolkitError(
                f"{path} has format version {head.version}, but this toolkit reads up to "
                f"{VERSION}.\nUpgrade toolkit."
            )
        if head.suites:
            return msgspec.json.decode(text, type=Suites)
        return msgspec.json.decode(text, type=Benchmark)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise ToolkitError(f"{path} holds no results: {error}.\n{step}") from error


class _Head(Struct):
    version: int
    suites: list[msgspec.Raw] = []
