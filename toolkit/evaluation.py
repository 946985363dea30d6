"""Scores models on paired slices."""

import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Unpack

import numpy as np

from toolkit.denoiser import load
from toolkit.errors import ToolkitError
from toolkit.files import PathLike
from toolkit.images.pairs import Pairs, read_pairs
from toolkit.models import Source, share_options
from toolkit.networks.options import Options, Range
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
    models: "Source | Sequence[Source]",
    data: PathLike,
    *,
    window: Range = ABDOMEN_WINDOW,
    runtime: str | None = None,
    device: str | None = None,
    precision: str | None = None,
    max_error: float | None = None,
    progress: Progress = silent,
    **options: Unpack[Options],
) -> list[Evaluation]:
    """Score the low-dose input, then each model, against the full dose inside `window`."""
    if not is_range(*window):
        raise ToolkitError(f"The window {window} is empty.\nGive --window LO HI with LO < HI.")
    sources = share_options(models, options)
    patients = read_pairs(Path(data))
    denoisers = [
        load(
            source,
            runtime=runtime,
            device=device,
            precision=precision,
            max_error=max_error,
            progress=progress,
            **own,
        )
        for source, own in sources
    ]
    for denoiser in denoisers:
        denoiser.spec.check_hu(denoiser.name)
    rows = []
    for (source, _), denoiser in zip(sources, denoisers, strict=True):
        name = str(source) if isinstance(source, str | os.PathLike) else denoiser.name
        with denoiser:
            for patient in patients:
                outputs: list[Batch] = []
                for image in patient.low:
                    progress(f"{denoiser.name} on {patient.name}", len(outputs), len(patient.low))
                    outputs.append(denoiser(image))
                rows.append(_row(name, patient, outputs, window))
    return [_row(NO_MODEL, patient, list(patient.low), window) for patient in patients] + rows


def _row(model: str, patient: Pairs, images: list[Batch], window: Range) -> Evaluation:
    each = [astuple(score(a, b, window)) for a, b in zip(images, patient.full, strict=True)]
    return Evaluation(model, patient.name, len(each), Scores(*np.mean(each, 0).tolist()))
