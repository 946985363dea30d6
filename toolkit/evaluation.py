"""Scores models on paired slices."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

import numpy as np

from toolkit.denoiser import load
from toolkit.errors import ToolkitError
from toolkit.files import PathLike
from toolkit.images.pairs import Pairs, read_pairs
from toolkit.models import Range, as_list
from toolkit.progress import Progress, silent
from toolkit.quality.metrics import ABDOMEN_WINDOW, Scores, score
from toolkit.runtimes import Batch
from toolkit.spec import is_range

NO_MODEL = "(input)"


@dataclass(frozen=True)
class Evaluation:
    """The mean of a patient's per-slice scores."""

    model: str
    patient: str
    slices: int
    scores: Scores


def evaluate(
    models: PathLike | Sequence[PathLike],
    data: PathLike,
    *,
    window: Range = ABDOMEN_WINDOW,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_error: float | None = None,
    weights: PathLike | None = None,
    range: Range | None = None,
    progress: Progress = silent,
) -> list[Evaluation]:
    """Score the low-dose input, then each model, against the full dose inside `window`."""
    if not is_range(*window):
        raise ToolkitError(f"The window {window} is empty.\nGive --window LO HI with LO < HI.")
    names = as_list(models)
    patients = read_pairs(Path(data))
    denoisers = [
        load(
            name,
            runtime=runtime,
            device=device,
            precision=precision,
            max_error=max_error,
            weights=weights,
            range=range,
            progress=progress,
        )
        for name in names
    ]
    for denoiser in denoisers:
        denoiser.spec.check_hu(denoiser.name)
    rows = []
    for name, denoiser in zip(names, denoisers, strict=True):
        with denoiser:
            for patient in patients:
                outputs: list[Batch] = []
                for image in patient.low:
                    progress(f"{denoiser.name} on {patient.name}", len(outputs), len(patient.low))
                    outputs.append(denoiser(image))
                rows.append(_row(str(name), patient, outputs, window))
    return [_row(NO_MODEL, patient, list(patient.low), window) for patient in patients] + rows


def _row(model: str, patient: Pairs, images: list[Batch], window: Range) -> Evaluation:
    each = [astuple(score(a, b, window)) for a, b in zip(images, patient.full, strict=True)]
    return Evaluation(model, patient.name, len(each), Scores(*np.mean(each, 0).tolist()))
