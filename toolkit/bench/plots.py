"""Figures, drawn without a window and without touching matplotlib's settings."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

from toolkit.bench.results import Benchmark, ModelResult, Results, SuiteResult
from toolkit.bench.tables import best_of_ours, fastest, timed

PANEL_INCHES = (6.0, 3.6)
# The axis of errors is linear below this, so that it has a place for 0.
SMALLEST_ERROR = 1e-8


@dataclass(frozen=True)
class Point:
    """`plain_ms` is the time of the same network without us."""

    label: str
    ms: float
    quality: float
    plain_ms: float | None = None


@dataclass(frozen=True)
class Panel:
    title: str
    measure: str
    points: list[Point]
    logarithmic: bool = False


@contextmanager
def drawing(
    panels: int, file: io.BytesIO, kind: str, columns: int, inches: tuple[float, float]
) -> Iterator[list[Axes]]:
    """Yield axes of `inches` each, then save them. No name is read as mathematics."""
    style: Any = {"text.parse_math": False, "text.usetex": False, "font.size": 9, "axes.grid": True}
    style |= {"grid.alpha": 0.25, "axes.spines.top": False, "axes.spines.right": False}
    rows = math.ceil(panels / columns)
    with matplotlib.rc_context(style):
        size = inches[0] * columns, inches[1] * rows
        figure = Figure(size, layout="constrained")
        yield [figure.add_subplot(rows, columns, i + 1) for i in range(panels)]
        figure.savefig(
            file, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else None
        )


def time_against_quality(results: Results, kind: str) -> bytes:
    """`kind` is svg, png or pdf."""
    if isinstance(results, Benchmark):
        panels = [_of_cases(results.models)]
    else:
        panels = [panel for suite in results.suites for panel in _of_suite(suite)]
    columns = min(len(panels), 2)
    with drawing(len(panels), file := io.BytesIO(), kind, columns, PANEL_INCHES) as all_axes:
        for axes, panel in zip(all_axes, panels, strict=True):
            _draw(axes, panel)
    return file.getvalue()


def _draw(axes: Axes, panel: Panel) -> None:
    axes.set(title=panel.title, xlabel="Time here, ms", ylabel=panel.measure)
    if not panel.points:
        axes.text(0.5, 0.5, "No row has both figures.", ha="center", transform=axes.transAxes)
        return
    dots = []
    for point, marker in zip(panel.points, cycle("osD^v<>P*"), strict=False):
        dots += axes.plot(point.ms, point.quality, marker, clip_on=False)
        if point.plain_ms is not None:
            ends = [point.plain_ms, point.ms], [point.quality] * 2
            axes.plot(*ends, f":{marker}", color=dots[-1].get_color(), fillstyle="none")
            axes.set_xlabel("Time here, ms: ours, and hollow for plain fp32")
    axes.set_xscale("log")
    if panel.logarithmic:
        axes.set_yscale("symlog", linthresh=SMALLEST_ERROR)
        axes.set_ylim(0, 10 * max(SMALLEST_ERROR, *(point.quality for point in panel.points)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(NullFormatter())
    low, high = axes.get_xlim()
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,)))
    axes.xaxis.set_major_formatter("{x:g}")
    axes.xaxis.set_minor_formatter(NullFormatter())
    labels = [point.label for point in panel.points]
    axes.legend(dots, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8)


def _of_cases(models: list[ModelResult], title: str = "", *, best: bool = False) -> Panel:
    """PSNR if there were pairs, and otherwise the error against PyTorch."""
    pairs = [(m, case) for m in models for case in (best_of_ours(m) if best else timed(m))]
    scored = any(case.psnr_db is not None for _, case in pairs)
    points = []
    for model, case in pairs:
        quality = case.psnr_db if scored else case.error_rms_hu
        if quality is not None and case.median_ms is not None:
            label = f"{model.model}, {case.path} on {case.runtime} {case.device}"
            points.append(Point(model.model if best else label, case.median_ms, quality))
    return Panel(title, "PSNR, dB" if scored else "RMS error against PyTorch", points, not scored)


def _of_suite(suite: SuiteResult) -> Iterator[Panel]:
    points = []
    for model in suite.models:
        psnr_db = model.published.psnr_db if model.published else None
        for case in best_of_ours(model) if psnr_db else ():
            assert psnr_db is not None and case.median_ms is not None
            plain = fastest(model, "plain fp32", case.device)
            which = f", {case.device} {case.precision}" * (len(best_of_ours(model)) > 1)
            plain_ms = plain.median_ms if plain else None
            points.append(Point(model.model + which, case.median_ms, psnr_db, plain_ms))
    if points:
        yield Panel(suite.name, "The paper's PSNR on chests, dB", points)
    elif suite.models:
        yield _of_cases(suite.models, suite.name, best=True)
    by_dataset: dict[str, list[Point]] = {}
    for score in suite.scores:
        if score.sigma is None and score.here and score.latency_ms:
            point = Point(score.label, score.latency_ms, score.here.psnr_db)
            by_dataset.setdefault(score.dataset, []).append(point)
    for name, points in (by_dataset or ({"": []} if suite.scores else {})).items():
        yield Panel(f"{suite.name} {name}", "PSNR here, dB", points)
