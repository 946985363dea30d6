"""Which ways to run a model a benchmark compares, and which of them are baselines for which."""

from collections.abc import Sequence

from msgspec.structs import replace

from toolkit import runtimes
from toolkit.bench.results import Case
from toolkit.errors import ToolkitError
from toolkit.models import Model
from toolkit.runtimes import NATIVE
from toolkit.validation.limits import Request


def list_cases(
    model: Model, requests: Sequence[Request], devices: Sequence[str], only: str | None
) -> list[Case]:
    """Plain and ours for each runtime, and `requests` on each that could be the fastest in them.

    An exported file has only its own form. `only` names the one runtime to keep.
    """
    cases = []
    for device in devices:
        working = []
        for runtime in reversed(runtimes.able(model.kind, device)):
            ours = _case(model, runtime, device, Request())
            if runtime == NATIVE:
                cases += _native(model, ours, requests, only)
                continue
            # Native code has no plain form, so it is set beside the plain exports.
            rival = (only, device, runtimes.RUNTIMES[runtime].loads) == (NATIVE, "cpu", "onnx")
            if model.kind == "module" and (rival or only in (None, runtime)):
                cases += _baselines(ours)
            if only in (None, runtime):
                cases.append(ours)
                working += [runtime] if model.kind == "module" and ours.status == "ok" else []
        others = [each for each in requests if each.precision != "int16" or only or device != "cpu"]
        for runtime in working[-1:] if device == "cpu" else working:
            cases += [_case(model, runtime, device, request) for request in others]
    return list(dict.fromkeys(cases))


def _native(model: Model, exact: Case, requests: Sequence[Request], only: str | None) -> list[Case]:
    if only not in (None, NATIVE) or model.spec.precision != "fp32":
        return []
    own = [each for each in requests if only or each.precision in ("int16", "auto")]
    if model.kind == "module":
        own.insert(0, Request("int16"))  # Its default.
    else:
        own = [each for each in own if each.precision == "int16"]
    return [exact, *(_case(model, NATIVE, "cpu", each) for each in own if exact.status == "ok")]


def with_speedups(cases: list[Case]) -> list[Case]:
    """A baseline that failed or was stopped might have been the fastest, so then there are none."""

    def speedup(case: Case, figure: str, *, fp32_only: bool = False) -> float | None:
        baselines = [
            getattr(other, figure)
            for other in cases
            if (other.variant, other.device) == ("plain", case.device)
            and other.status != "not run"
            and (other.precision == "fp32" or not fp32_only)
        ]
        own = getattr(case, figure)
        return float(min(baselines) / own) if baselines and all(baselines) and own else None

    return [
        replace(
            case,
            speedup=speedup(case, "median_ms", fp32_only=True),
            speedup_any=speedup(case, "median_ms"),
            device_speedup=speedup(case, "device_ms"),
        )
        for case in cases
    ]


def _baselines(ours: Case) -> list[Case]:
    cases = [plain := replace(ours, variant="plain")]
    if ours.status != "ok":
        return cases
    entry = runtimes.RUNTIMES[ours.runtime]
    if entry.prefers in runtimes.backend(ours.runtime).precisions(ours.device):
        cases.append(replace(plain, precision=entry.prefers))
    if ours.device == "cuda":
        cases.append(halved := replace(plain, precision="fp16"))
        cases += [replace(halved, compiled=True)] if entry.loads == "module" else []
    return cases


def _case(model: Model, runtime: str, device: str, request: Request) -> Case:
    budget = request.budget(model.spec).rms if request.reduces else None
    case = Case(
        runtime=runtime,
        device=device,
        variant="ours",
        precision=request.precision or model.spec.precision,
        max_error=request.max_error if request.precision == "int16" else budget,
    )
    try:
        runtimes.backend(runtime).check(device)
        request.check_runs(runtime, device)
        runtimes.check_computes(runtime, device, model.spec.precisions)
    except ToolkitError as error:
        return replace(case, status="not run", reason=str(error).splitlines()[0])
    return case
