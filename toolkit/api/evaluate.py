"""Scores models against clean images, on real pairs or with simulated noise."""

import os
import time
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from typing import Unpack

import numpy as np

from toolkit.datasets.discovery import find_cases
from toolkit.datasets.patients import Case, centre
from toolkit.errors import Progress, ToolkitError, ToolkitWarning, silent
from toolkit.files import PathLike
from toolkit.images.scan import discreet
from toolkit.inference.denoiser import Denoiser
from toolkit.models import Source, resolve, share_options
from toolkit.networks.loading.options import Options, Range
from toolkit.quality.intervals import Interval, mean_interval
from toolkit.quality.metrics import ABDOMEN_WINDOW, Scores, score
from toolkit.runtimes import Batch
from toolkit.simulation.request import Degradation
from toolkit.spec import is_range
from toolkit.validation.limits import Request

NO_MODEL, EVERYONE = "(input)", "(all)"


@dataclass(frozen=True)
class Evaluation:
    """The mean of a patient's per-slice scores.

    `gain_db` is its PSNR above the input's, and `lead_db` above the first model's, slice by slice.
    `latency_ms` is the median time of the model on a slice.
    """

    model: str
    patient: str
    slices: int
    unit: str | None
    window: Range
    scores: Scores
    gain_db: Interval
    lead_db: Interval
    lpips: float | None
    latency_ms: float | None = None


def evaluate(
    models: "Source | Sequence[Source]",
    data: PathLike | Sequence[PathLike],
    *,
    window: Range | None = None,
    crop: int | None = None,
    dose: float | None = None,
    sigma: float | None = None,
    noise: str | None = None,
    lpips: bool = False,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_error: float | None = None,
    progress: Progress = silent,
    **options: Unpack[Options],
) -> list[Evaluation]:
    """Score the noisy input, then each model, against the clean images inside `window`.

    That is -300 to 300 HU, or 0 to 1 for models without a unit. With `dose` or `sigma` the input is
    simulated from the clean images. `crop` keeps only the central square of that side.
    """
    if crop is not None and crop < 1:
        raise ToolkitError(f"A crop of {crop} keeps nothing.\nGive a side such as 320.")
    if window is not None and not is_range(*window):
        raise ToolkitError(f"The window {window} is empty.\nGive --window LO HI with LO < HI.")
    wish = None if (dose, sigma, noise) == (None,) * 3 else Degradation(dose, None, noise, sigma)
    sources = share_options(models, options)
    with ExitStack() as stack:
        stack.enter_context(discreet())
        how = runtime, device, progress, Request(precision, max_error)
        denoisers = [stack.enter_context(Denoiser(resolve(*each), *how)) for each in sources]
        unit = _shared_unit(denoisers, wish)
        window = window or (ABDOMEN_WINDOW if unit else (0, 1))
        scorer = _Scorer(denoisers, unit, window, crop, lpips)
        cases = _scorable(find_cases(data, unit, may_be_offset=True), wish)
        tables = [np.array([*scorer.each_slice(case, wish, progress)]) for case in cases]
    names = [NO_MODEL] + [
        str(source) if isinstance(source, str | os.PathLike) else denoiser.name
        for (source, _), denoiser in zip(sources, denoisers, strict=True)
    ]
    return [
        Evaluation(
            name,
            case.name,
            case.count,
            unit,
            window,
            *_means(table, column),
            float(np.median(scorer.latencies_ms[case, column])) if column else None,
        )
        for column, name in enumerate(names)
        for case, table in zip(cases, tables, strict=True)
    ]


def over_patients(rows: list[Evaluation]) -> list[Evaluation]:
    """One row for each model of `evaluate`, in which each patient counts once."""
    count = sum(row.model == NO_MODEL for row in rows)
    figures = [(*astuple(row.scores), *([] if row.lpips is None else [row.lpips])) for row in rows]
    table = np.array(figures).reshape(len(rows) // count, count, -1).swapaxes(0, 1)
    slices = sum(row.slices for row in rows[:count])
    return [
        Evaluation(row.model, EVERYONE, slices, row.unit, row.window, *_means(table, column))
        for column, row in enumerate(rows[::count])
    ]


class _Scorer:
    def __init__(
        self,
        denoisers: list[Denoiser],
        unit: str | None,
        window: Range,
        crop: int | None,
        lpips: bool,
    ) -> None:
        self.denoisers, self.unit, self.window, self.crop = denoisers, unit, window, crop
        self.latencies_ms: dict[tuple[Case, int], list[float]] = defaultdict(list)
        self.perceptual = []
        if lpips:
            from toolkit.quality.perceptual import Lpips

            self.perceptual.append(Lpips())

    def each_slice(
        self, case: Case, wish: Degradation | None, progress: Progress
    ) -> Iterator[list[tuple[float, ...]]]:
        notes: set[str] = set()
        for index in range(case.count):
            progress(f"Scoring {case.name}", index, case.count)
            sample = case.read(index)
            low = wish.apply(sample.full, self.unit, sample.pixel_mm, notes) if wish else sample.low
            low, full = (centre(x, self.crop) if self.crop else x for x in (low, sample.full))
            outputs = [low]
            for column, denoiser in enumerate(self.denoisers, 1):
                denoiser.prepare(*low.shape)
                start = time.perf_counter()
                outputs.append(denoise_grey(denoiser, low))
                self.latencies_ms[case, column].append((time.perf_counter() - start) * 1000)
            yield [self._figures(output, full) for output in outputs]
        for note in notes:
            warnings.warn(note, ToolkitWarning, stacklevel=3)

    def _figures(self, image: Batch, truth: Batch) -> tuple[float, ...]:
        others = (distance(image, truth, self.window) for distance in self.perceptual)
        return *astuple(score(image, truth, self.window)), *others


def denoise_grey(denoiser: Denoiser, image: Batch) -> Batch:
    """A model of several channels sees the image in each, as in training."""
    output = denoiser(np.broadcast_to(image, (1, denoiser.spec.channels, *image.shape)))
    return np.asarray(output[0].mean(0))


def _shared_unit(denoisers: list[Denoiser], wish: Degradation | None) -> str | None:
    if not denoisers:
        raise ToolkitError("There is no model to score.\nName one.")
    if len({denoiser.spec.unit for denoiser in denoisers}) > 1:
        for denoiser in denoisers:
            denoiser.spec.check_hu(denoiser.name)
    unit = denoisers[0].spec.unit
    if wish and (wish.sigma if unit else wish.dose) is not None:
        step = "Give --dose, not --sigma." if unit else "Give --sigma, not --dose."
        raise ToolkitError(f"{denoisers[0].name} takes {unit or 'values from 0 to 1'}.\n{step}")
    return unit


def _scorable(cases: list[Case], wish: Degradation | None) -> list[Case]:
    for case in cases:
        if wish is None and not case.paired:
            raise ToolkitError(
                f"{case.name} has no noisy partner.\nGive pairs, or simulate its noise: "
                "--dose 0.25 for CT, or --sigma 25 for other images."
            )
    return cases


def _means(table: np.ndarray, column: int) -> tuple[Scores, Interval, Interval, float | None]:
    """`table` is (slices or patients, the input and each model, figures)."""
    means, psnr = table[:, column].mean(0).tolist(), table[:, :, 0]
    with np.errstate(invalid="ignore"):  # A perfect result scores infinity.
        gain, lead = (mean_interval(psnr[:, column] - psnr[:, other]) for other in (0, 1))
    return Scores(*means[:3]), gain, lead, next(iter(means[3:]), None)
