"""Finds the runtime on a CPU, where the user has named none: native code, or else OpenVINO."""

import warnings

from msgspec.structs import replace

from toolkit import cache, runtimes
from toolkit.compiler import pipeline
from toolkit.compiler.backends import Target, build
from toolkit.compiler.runners import graph_runner, median_times
from toolkit.datasets.samples import in_unit
from toolkit.errors import (
    NotCovered,
    Progress,
    ToolkitWarning,
    UnavailableError,
    VerificationError,
    first_line,
)
from toolkit.inference import first_use
from toolkit.inference.first_use import Started
from toolkit.models import Model, shipped_graph
from toolkit.runtimes import NATIVE, PORTABLE
from toolkit.simulation.scenes import phantom
from toolkit.spec import Shape
from toolkit.validation.limits import Request

_NATIVE, _PORTABLE = Target.at(NATIVE, "cpu"), Target.at(PORTABLE, "cpu")


def has_a_choice(model: Model, request: Request) -> bool:
    """Only OpenVINO has fp16, bf16 and int8, and only native code has int16."""
    in_fp32 = model.kind in ("module", "onnx") and model.spec.precision == "fp32"
    return in_fp32 and request.precision in (None, "fp32", "auto")


def start(
    model: Model, shape: Shape, workers: int, request: Request, progress: Progress
) -> tuple[str, Started]:
    """Start `model`, and name its runtime. Where that is OpenVINO, a warning says why."""
    name, reason = None, _obstacle()
    if not reason:
        name = pipeline.entry_name(model, _NATIVE, request, shape, "objection")
        # An empty entry says that there is none.
        known = cache.get(name) if name else None
        reason = (known or b"").decode()
    if not reason:
        try:
            started = first_use.start(model, shape, workers, _NATIVE, request, progress)
        except (NotCovered, VerificationError) as error:
            reason = first_line(error)
    contested = request.precision == "auto" and model.kind == "module"
    if not reason and contested and known is None:
        reason = _outrun(model, shape, started, request, progress)
    if reason:
        started = first_use.start(model, shape, workers, _PORTABLE, request, progress)
        warnings.warn(f"{reason}. It runs on {PORTABLE}.", ToolkitWarning, stacklevel=2)
    if name and known is None and (reason or contested):
        cache.put(name, reason.encode())
    return PORTABLE if reason else NATIVE, started


def _obstacle() -> str:
    try:
        runtimes.backend(NATIVE).check("cpu")
    except UnavailableError as error:
        return first_line(error)
    return ""


def _outrun(
    model: Model, shape: Shape, native: Started, request: Request, progress: Progress
) -> str:
    """Say so if a mix on OpenVINO is faster. One is slow to find, so first see if it could be."""
    from toolkit.runtimes import processor  # It needs llvmlite, which a GPU host may lack.

    progress(f"Timing {NATIVE} and {PORTABLE}", 0, None)
    source, image = shipped_graph(model) or model, in_unit(phantom(shape), model.spec)
    exact = build(source, replace(model.spec, batch=shape[0], size=shape[2:]), _PORTABLE)
    run = native[0][0].run
    own_ms, exact_ms = median_times([run, graph_runner(*exact, PORTABLE)], image, fewest=2)
    if own_ms <= exact_ms / processor.int8_gain():
        return ""
    (rival,), spec = first_use.start(model, shape, 1, _PORTABLE, request, progress)
    own_ms, rival_ms = median_times([run, rival.run], image)
    if own_ms <= rival_ms:
        return ""
    return f"{model.name} takes {rival_ms:.3g} ms in {spec.precision}, and {own_ms:.3g} on {NATIVE}"
