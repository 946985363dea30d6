"""The images that a benchmark's errors are measured on, and the errors of one case."""

import math
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from toolkit.bench.results import Case
from toolkit.compiler.runners import reference_of
from toolkit.datasets.samples import in_unit, read_samples
from toolkit.errors import ToolkitError
from toolkit.files import PathLike
from toolkit.models import Model
from toolkit.quality.metrics import ABDOMEN_WINDOW, score
from toolkit.runtimes import Batch
from toolkit.simulation.scenes import phantom
from toolkit.spec import Shape, Spec
from toolkit.validation import parity
from toolkit.validation.limits import limits

MOST_SLICES = 16


class Accuracy:
    """`inputs` are batches of `shape`: the slices of `data`, or a phantom. None calibrates."""

    def __init__(self, model: Model, shape: Shape, data: PathLike | None) -> None:
        samples = [] if data is None else read_samples(Path(data), model.spec, MOST_SLICES)
        for height, width in {sample.low.shape for sample in samples} - {shape[2:]}:
            raise ToolkitError(
                f"{data} holds slices of {height}x{width}, not {shape[2]}x{shape[3]}.\n"
                f"Use --res {height}x{width}, on slices of one size."
            )
        paired = all(sample.paired for sample in samples)
        batches = [np.broadcast_to(sample.low, shape) for sample in samples]
        self.inputs = np.array(batches or [in_unit(phantom(shape, seed=7), model.spec)], order="C")
        self._truths = [each.full for each in samples] if paired and model.spec.unit else []
        self._expected = None
        if model.kind == "module":
            self._reference = reference_of(model)
            self._expected = np.stack([self._reference.run(batch) for batch in self.inputs])
            self._expected_db = self._psnr_db(self._expected) if self._truths else math.nan

    def judge(self, case: Case, spec: Spec, outputs: Batch) -> Case:
        """Add the worst image's errors to `case`. Ours must keep to the limits of `spec`."""
        psnr_db = self._psnr_db(outputs) if self._truths else None
        if self._expected is None:
            return replace(case, psnr_db=psnr_db)
        pairs = zip(outputs, self._expected, strict=True)
        errors = [parity.deviation("", output, expected) for output, expected in pairs]
        worst = max(errors, key=limits(spec).share)
        if worst.max == math.inf:
            raise ToolkitError(f"Against PyTorch it gives {parity.describe(worst, spec)}")
        for batch, output, error in zip(self.inputs, outputs, errors, strict=True):
            if case.variant == "ours" and limits(spec).share(error) > 1:
                parity.judge("its input", {"It": output}, batch, self._reference, spec)
        return replace(
            case,
            error_rms_hu=max(error.rms for error in errors),
            error_max_hu=max(error.max for error in errors),
            error_bias_hu=max((error.bias for error in errors), key=abs),
            psnr_db=psnr_db,
            psnr_loss_db=None if psnr_db is None else self._expected_db - psnr_db,
        )

    def _psnr_db(self, outputs: Batch) -> float:
        pairs = zip(outputs[:, 0, 0], self._truths, strict=True)
        return float(np.mean([score(a, b, ABDOMEN_WINDOW).psnr_db for a, b in pairs]))
