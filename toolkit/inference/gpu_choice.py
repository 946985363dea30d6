"""Finds the fastest runtime on a GPU, where the user has named none. The choice is cached."""

import gc
import warnings
from functools import partial
from importlib import metadata

from toolkit import cache, runtimes
from toolkit.compiler.backends import Target
from toolkit.compiler.pipeline import CODE
from toolkit.compiler.runners import graph_runner, median_times
from toolkit.datasets.samples import in_unit
from toolkit.errors import Progress, ToolkitError, ToolkitWarning, UnavailableError, first_line
from toolkit.gpu.driver import gpu
from toolkit.inference import first_use, preflight
from toolkit.inference.first_use import Started
from toolkit.models import Model
from toolkit.runtimes import Batch
from toolkit.simulation.scenes import phantom
from toolkit.spec import Shape
from toolkit.validation.limits import Request

LIBRARIES = (*runtimes.able("module", "cuda"), "triton")


def start(model: Model, shape: Shape, request: Request, progress: Progress) -> tuple[str, Started]:
    """Start `model` on the fastest runtime that passes verification, and name that runtime."""
    name = cache.key(
        "fastest", model.fingerprint, request, shape, gpu().name, _installed(), code=CODE
    )
    stored = cache.get(name) if model.fingerprint else None
    if stored is not None and _can_run(model, request, stored.decode()):
        return stored.decode(), _start_on(model, shape, request, progress, stored.decode())
    fastest, started, final = _compare(model, shape, request, progress)
    gc.collect()  # Tracing leaves cycles, which hold the other candidates' memory on the GPU.
    if model.fingerprint and final:
        cache.put(name, fastest.encode())
    return fastest, started


def _compare(
    model: Model, shape: Shape, request: Request, progress: Progress
) -> tuple[str, Started, bool]:
    """Also say if the choice is final. A runtime that lacked memory today may win another day."""
    started, failures = {}, {}
    for runtime in filter(partial(_can_run, model, request), runtimes.able(model.kind, "cuda")):
        try:
            started[runtime] = _start_on(model, shape, request, progress, runtime)
        except ToolkitError as error:
            failures[runtime] = error.with_traceback(None)  # Its frames hold memory on the GPU.
    if not started:
        raise next(iter(failures.values()))
    for runtime, failure in failures.items():
        note = f"{runtime} is left out of the choice of runtime: {first_line(failure)}."
        warnings.warn(note, ToolkitWarning, stacklevel=2)
    fastest = next(iter(started))
    if len(started) > 1:
        progress(f"Timing {' and '.join(started)}", 0, None)
        runs = [loaded.run for (loaded,), _ in started.values()]
        times = median_times(runs, in_unit(phantom(shape), model.spec))
        _, fastest = min(zip(times, started, strict=True))
    final = not any(isinstance(failure, UnavailableError) for failure in failures.values())
    return fastest, started[fastest], final


def _can_run(model: Model, request: Request, runtime: str) -> bool:
    try:
        runtimes.backend(runtime).check("cuda")
        preflight.check_request(model, request, runtime, "cuda")
    except UnavailableError:
        return False
    return True


def _start_on(
    model: Model, shape: Shape, request: Request, progress: Progress, runtime: str
) -> Started:
    if model.kind == "onnx":
        # The runner is made only if the probe has not passed here before.
        def run(batch: Batch) -> Batch:
            return graph_runner(model.content, model.spec, runtime, "cuda")(batch)

        preflight.check_probe(model, run, runtime, "cuda")
    target = Target.at(runtime, "cuda")
    return first_use.start(model, shape, 1, target, request, progress)


def _installed() -> list[tuple[str, str]]:
    """Read from the packages' records, since importing the runtimes that lost takes seconds."""
    found = (each.metadata for each in metadata.distributions())
    return sorted(
        (m["Name"], m["Version"]) for m in found if m.get("Name", "").startswith(LIBRARIES)
    )
