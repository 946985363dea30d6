"""Gathers the evidence about one artifact, on the runtime that it will run on."""

import datetime
import hashlib
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np
from msgspec.structs import replace

from toolkit import DEFAULT_MODEL
from toolkit.api import doctor, verify
from toolkit.api.evaluate import denoise_grey
from toolkit.bench.benchmark import benchmark
from toolkit.bench.results import ModelResult, save
from toolkit.bench.tables import timed
from toolkit.datasets.patients import Sample, centre
from toolkit.datasets.samples import in_unit, read_samples
from toolkit.errors import Progress, ToolkitError, silent
from toolkit.files import PathLike, staged
from toolkit.inference.denoiser import Denoiser
from toolkit.models import Model, file_of, resolve, share_options, shipped_twin
from toolkit.networks.loading.options import Options
from toolkit.reporting import physics
from toolkit.reporting.evidence import Identity, Physics, Report
from toolkit.reporting.page import page
from toolkit.runtimes import Batch
from toolkit.simulation.request import Degradation
from toolkit.simulation.scenes import scene
from toolkit.spec import Verification
from toolkit.validation import parity
from toolkit.validation.inputs import Slices, verification_cases
from toolkit.validation.limits import Request

OWN_SLICES, LARGEST_SIDE = 3, 1024
FEWEST_REPEATS, MOST_REPEATS = 8, 1000
SHOWN_SIGMA = 25


def report(
    model: PathLike = DEFAULT_MODEL,
    output: PathLike | None = None,
    *,
    json: PathLike | None = None,
    against: PathLike | None = None,
    data: PathLike | None = None,
    show_data: bool = False,
    dose: float = 0.25,
    repeats: int = 40,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_error: float | None = None,
    progress: Progress = silent,
    **options: Unpack[Options],
) -> Report:
    """Measure `model`, and write the page to `output` and its figures to `json`, if given.

    An exported file is compared with `against`, or with the shipped model that has its weights.
    Each phantom is scanned `repeats` times at `dose`. `data` adds three of the user's slices, which
    are pictured only with `show_data`.
    """
    Degradation(dose=dose)
    if not FEWEST_REPEATS <= repeats <= MOST_REPEATS:
        raise ToolkitError(
            f"{repeats} repeats are out of range.\nGive {FEWEST_REPEATS} to {MOST_REPEATS}."
        )
    if output is not None and Path(output).suffix.lower() not in (".html", ".htm"):
        raise ToolkitError(f"{output} would hold a web page.\nEnd its name in .html.")
    if json is not None and Path(json).suffix.lower() != ".json":
        raise ToolkitError(f"{json} would hold JSON.\nEnd its name in .json.")
    request = Request(precision, max_error)
    (_, own), *others = share_options([model, against] if against else [model], options)
    artifact = resolve(model, own)
    original = resolve(*others[0]) if others else _original(artifact)
    if original is not None and original is not artifact:
        verify.check_comparable(artifact, original)
    samples = [] if data is None else _samples(Path(data), artifact)
    with ExitStack() as stack:
        html, figures = (
            stack.enter_context(staged(Path(p))) if p else None for p in (output, json)
        )
        with Denoiser(artifact, runtime, device, progress, request) as denoiser:
            denoiser.prepare(*artifact.spec.usual_shape[2:])
            identity = _identity(artifact, denoiser, file_of(model, own))
            progress("Comparing with the original", 0, None)
            checked = _parity(artifact, denoiser, original, samples)
            notes: list[str] = []
            found, phantoms = _physics(denoiser, dose, repeats, samples, notes, progress)
            pictures = _pictures(denoiser, samples, show_data, notes) | phantoms
        result = Report(
            date=datetime.date.today().isoformat(),
            environment=doctor.describe(),
            identity=identity,
            reference=original.name if original else None,
            parity=checked,
            speed=_speed(model, own, identity, request, progress),
            physics=found,
            notes=notes,
        )
        if html:
            html.write_bytes(page(result, pictures).encode())
        if figures:
            save(result, figures)
    return result


def _original(artifact: Model) -> Model | None:
    if artifact.kind in ("module", "baseline"):
        return artifact if artifact.kind == "module" else None
    name = shipped_twin(artifact.spec)
    return None if name is None else resolve(name)


def _samples(data: Path, artifact: Model) -> list[Sample]:
    samples = []
    for sample in read_samples(data, artifact.spec, OWN_SLICES):
        if artifact.spec.size is None:
            low, full = (centre(image, LARGEST_SIDE) for image in (sample.low, sample.full))
            sample = Sample(low, full, sample.pixel_mm)
        height, width = sample.low.shape
        artifact.spec.check_size(height, width, artifact.name)
        samples.append(sample)
    return samples


def _identity(artifact: Model, denoiser: Denoiser, file: Path | None) -> Identity:
    spec = denoiser.spec
    return Identity(
        name=artifact.name,
        kind=artifact.kind,
        network=spec.network,
        unit=spec.unit,
        range=spec.range,
        runtime=denoiser.runtime,
        device=denoiser.device,
        precision=spec.precision,
        mix=spec.reduction.mix() if spec.reduction else None,
        file_sha256=hashlib.sha256(file.read_bytes()).hexdigest() if file else None,
        weights_sha256=spec.weights_sha256,
        graph_sha256=spec.graph_sha256,
    )


def _parity(
    artifact: Model, denoiser: Denoiser, original: Model | None, samples: list[Sample]
) -> Verification | None:
    spec = denoiser.spec
    if original is None:
        return spec.verification
    if artifact.kind == "module":
        # Each other size would get a graph of its own, which this report is not about.
        spec = replace(spec, size=spec.usual_shape[2:], batch=1, branches=())
    slices = Slices(tuple(sample.low for sample in samples))
    cases = verification_cases(spec, slices, reduced=spec.precision != "fp32")
    reference = verify.reference(original)
    return parity.compare(artifact.name, {denoiser.runtime: denoiser}, reference, cases, spec)


def _physics(
    denoiser: Denoiser,
    dose: float,
    repeats: int,
    samples: list[Sample],
    notes: list[str],
    progress: Progress,
) -> tuple[Physics | None, dict[str, Batch]]:
    spec, denoise = denoiser.spec, partial(denoise_grey, denoiser)
    size = spec.usual_shape[2:]
    if spec.unit and min(size) >= physics.SMALLEST_SIDE:
        soft = [sample for sample in samples if len(physics.tissue_corners(sample.full)[0])]
        if samples and not soft:
            notes.append("Noise was not measured in your slices: they hold too little soft tissue.")
        anatomy = soft[len(soft) // 2] if soft else None
        return physics.run_physics(denoise, size, dose, repeats, anatomy, progress)
    need = f"images of {physics.SMALLEST_SIDE} pixels a side" if spec.unit else "a model for CT"
    notes.append(
        f"Noise, resolution, accuracy and detectability were not measured: they need {need}."
    )
    image = in_unit(scene((1, 1, *size), 1), spec)[0, 0]
    if not spec.unit:
        image = Degradation(sigma=SHOWN_SIGMA).apply(image, None, 1, set())
    return None, {"A drawn scene": np.stack([image, denoise(image)])}


def _pictures(
    denoiser: Denoiser, samples: list[Sample], show_data: bool, notes: list[str]
) -> dict[str, Batch]:
    if samples and not show_data:
        notes.append(
            "Your slices are not pictured, so that this page can be shared: --show-data adds them."
        )
        return {}
    return {
        f"Your slice {number}": np.stack([sample.low, denoise_grey(denoiser, sample.low)])
        for number, sample in enumerate(samples, 1)
    }


def _speed(
    model: PathLike, options: Options, ran: Identity, request: Request, progress: Progress
) -> ModelResult:
    (result,) = benchmark(
        model,
        runtime=ran.runtime,
        device=ran.device,
        precision=request.precision or (),
        max_error=request.max_error,
        progress=progress,
        **options,
    ).models
    needed = {"fp32", ran.precision, request.precision}
    for case in result.cases:
        if case.variant == "ours" and case.status != "ok" and case.precision in needed:
            raise ToolkitError(f"{ran.name} could not be timed: {case.reason}\nRun toolkit bench.")
    # The reason that a plain case failed could name a path.
    return replace(result, cases=timed(result))
