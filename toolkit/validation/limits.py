"""The precision that a user asks for, and the error that goes with it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, cast, get_args

from toolkit import runtimes
from toolkit.errors import ToolkitError, UnavailableError
from toolkit.spec import Budget, Precision, Spec

Choice = Literal["fp32", "int16", "fp16", "bf16", "int8", "auto"]

FP32_TOLERANCE_HU = 0.05
DEFAULT_HU = Budget(rms=1.0, max=10.0, bias=0.25)
# Under half a step of a stored CT value at every pixel.
INT16_HU = Budget(rms=0.02, max=0.25, bias=0.02)
# Other images, runtimes and processors round a little differently.
VERIFIED_SHARE = 0.9
# For a model without a unit, 1 HU stands for this share of its range, [0, 1].
SHARE_PER_HU = 0.001


@dataclass(frozen=True)
class Request:
    """Without `precision`, an exported file runs in what it was made in, and a model in fp32.

    Native code then takes int16 instead, if that passes.
    """

    precision: str | None = None
    max_error: float | None = None

    def __post_init__(self) -> None:
        if self.precision not in (None, *get_args(Choice)):
            raise ToolkitError(
                f"There is no precision {self.precision!r}.\n"
                f"Choose from: {', '.join(get_args(Choice))}."
            )
        if self.max_error is None:
            return
        if not 0 < self.max_error < math.inf:
            raise ToolkitError(
                f"An error of {self.max_error:g} is no budget.\nGive --max-error a number above 0."
            )
        if not self.reduces:
            raise ToolkitError(
                "--max-error is the budget of a reduced precision.\n"
                "Add --precision auto, or drop it."
            )

    @property
    def reduces(self) -> bool:
        return self.precision not in (None, "fp32")

    def budget(self, spec: Spec) -> Budget:
        if self.max_error is None:
            return (
                int16_budget(spec) if self.precision == "int16" else DEFAULT_HU.times(_per_hu(spec))
            )
        if spec.unit is None and self.max_error >= 1:
            raise ToolkitError(
                f"{spec.network} has no unit, so --max-error is a share of its range, not "
                f"{self.max_error:g}.\nGive a number such as {SHARE_PER_HU:g}."
            )
        return DEFAULT_HU.times(self.max_error / DEFAULT_HU.rms)

    def check_runs(self, runtime: str, device: str) -> None:
        """Refuse a precision that a module would not really be computed in."""
        if self.precision == "auto" and not runtimes.backend(runtime).precisions(device):
            raise UnavailableError(
                f"{runtime} runs only fp32.\nUse another runtime, or drop --precision."
            )
        if self.reduces and self.precision != "auto":
            runtimes.check_computes(runtime, device, [cast(Precision, self.precision)])

    def check_exported(self, spec: Spec, name: str) -> None:
        """Refuse to take an ONNX file or engine for what it is not."""
        step = "Drop --precision and --max-error, or start from its checkpoint."
        if self.precision == "int16" and spec.precision == "fp32" and spec.engine is None:
            return  # Native code is compiled from the graph.
        tuned = self.precision == "auto" and spec.reduction is not None
        if self.precision not in (None, spec.precision) and not tuned:
            raise ToolkitError(f"{name} is in {spec.precision}, which cannot change.\n{step}")
        if self.max_error is not None and limits(spec).rms > self.max_error:
            raise ToolkitError(
                f"{name} was verified to {spec.amount(limits(spec).rms)} RMS, not to "
                f"{self.max_error:g}.\n{step}"
            )


def reduced_requests(
    precision: str | Sequence[str] | None, max_error: float | Sequence[float] | None
) -> list[Request]:
    """Each precision but fp32 at each budget. A budget with no such precision is refused."""
    precisions = [precision] if isinstance(precision, str) else precision or []
    budgets: list[float | None] = [*max_error] if isinstance(max_error, Sequence) else [max_error]
    reduced: list[str | None] = [each for each in precisions if each != "fp32"]
    asked = (Request(p, budget) for p in reduced or [None] for budget in budgets or [None])
    return [request for request in dict.fromkeys(asked) if request.reduces]


def limits(spec: Spec) -> Budget:
    """How far what `spec` describes may be from its original module."""
    if spec.reduction is not None and spec.precision != "fp32":
        return spec.reduction.budget
    return Budget(1, 1, 1).times(fp32_tolerance(spec))


def int16_budget(spec: Spec) -> Budget:
    return INT16_HU.times(_per_hu(spec))


def fp32_tolerance(spec: Spec) -> float:
    return FP32_TOLERANCE_HU * _per_hu(spec)


def _per_hu(spec: Spec) -> float:
    return 1 if spec.unit == "HU" else SHARE_PER_HU
