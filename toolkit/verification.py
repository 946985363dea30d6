"""Verifies an artifact against the model that it should equal."""

from pathlib import Path

import numpy as np

from toolkit import parity, runtimes
from toolkit.denoiser import Denoiser
from toolkit.errors import ToolkitError
from toolkit.export.specialise import graph_runner, reference_of
from toolkit.files import PathLike
from toolkit.images.pairs import read_pairs
from toolkit.images.phantom import FLOOR_HU, phantom
from toolkit.models import Model, Range, resolve
from toolkit.progress import Progress, silent
from toolkit.runtimes import Batch
from toolkit.spec import Spec, Verification

# Batch, height and width: usual, odd, batched, smallest and narrow. We trace at none of them.
DYNAMIC_CASES = ((1, 512, 512), (1, 509, 511), (3, 96, 130), (1, 0, 0), (2, 161, 33))
DATA_SLICES = 8


def verify(
    artifact: PathLike,
    against: PathLike,
    *,
    data: PathLike | None = None,
    weights: PathLike | None = None,
    range: Range | None = None,
    progress: Progress = silent,
) -> Verification:
    """Compare an ONNX file or engine with the model `against`, or raise VerificationError.

    `data` adds the user's own slices, DICOM or `.npz` pairs, to the built-in ones.
    """
    exported, original = resolve(artifact), resolve(against, weights, range)
    if exported.kind == "module":
        raise ToolkitError(f"{artifact} is not an artifact.\nGive an .onnx or .engine file.")
    if (exported.spec.channels, exported.spec.unit) != (original.spec.channels, original.spec.unit):
        raise ToolkitError(
            f"{exported.name} and {original.name} differ in channels or unit.\n"
            "Give the model that it was exported from."
        )
    return check(exported, original, cases_for(exported.spec, data), progress)


def check(
    exported: Model, original: Model, cases: dict[str, Batch], progress: Progress
) -> Verification:
    """An engine runs on its GPU, and an ONNX graph on every CPU runtime that is installed."""
    runs: dict[str, parity.Run] = {}
    if exported.kind == "engine":
        runs["tensorrt"] = Denoiser(exported)
    else:
        for runtime in filter(_runs_onnx_here, runtimes.RUNTIMES):
            runs[runtime] = graph_runner(exported.content, exported.spec, runtime)
    progress(f"Verifying on {' and '.join(runs)}", 0, None)
    reference, against = reference_of(original)
    if original.kind == "onnx":
        reference = Denoiser(original)  # It checks the size and fills up a fixed batch.
    return parity.compare(exported.name, runs, reference, cases, against)


def cases_for(spec: Spec, data: PathLike | None) -> dict[str, Batch]:
    """CT-like batches in every kind of shape that `spec` allows, then some slices of `data`."""
    cases = {}
    for seed, (batch, *sides) in enumerate(DYNAMIC_CASES[:2] if spec.size else DYNAMIC_CASES):
        height, width = spec.size or (max(side, spec.min_side) for side in sides)
        shape = (spec.batch or batch, spec.channels, height, width)
        cases[f"phantom {seed + 1}"] = phantom(shape, seed)
    # Norms divide by a variance of nearly zero here.
    cases["empty air"] = np.full(shape, FLOOR_HU, np.float32)
    for i, image in enumerate(_read_slices(Path(data)) if data is not None else ()):
        height, width = image.shape
        spec.check_size(height, width, "The artifact")
        shape = (spec.batch or 1, spec.channels, height, width)
        cases[f"data {i + 1}"] = np.ascontiguousarray(np.broadcast_to(image, shape))
    return cases


def _read_slices(path: Path) -> list[Batch]:
    if path.suffix.lower() == ".npz" or any(path.glob("*.npz")):
        slices = [image for patient in read_pairs(path) for image in patient.low]
        return [slices[i] for i in _spread(len(slices))]

    from toolkit.images import dicom

    headers = [header for series in dicom.scan(path).series for header in series]
    return [dicom.read_slice(headers[i].path).hu() for i in _spread(len(headers))]


def _spread(count: int) -> list[int]:
    return list(np.linspace(0, count - 1, min(count, DATA_SLICES)).round().astype(int))


def _runs_onnx_here(runtime: str) -> bool:
    try:
        runtimes.choose("onnx", runtime, "cpu")
    except ToolkitError:
        return False
    return True
