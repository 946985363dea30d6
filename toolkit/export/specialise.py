"""Starts a model on a runtime for one shape. What is made for that is verified, then cached."""

from typing import Any

from toolkit import parity, runtimes
from toolkit.budget import Request
from toolkit.export import programs
from toolkit.export.runners import reference_of
from toolkit.export.target import Target
from toolkit.images.phantom import phantom
from toolkit.images.samples import in_unit
from toolkit.models import Model
from toolkit.progress import Progress
from toolkit.runtimes import Runtime
from toolkit.spec import Shape, Spec


def start(
    model: Model, shape: Shape, lanes: int, target: Target, request: Request, progress: Progress
) -> tuple[list[Runtime], Spec]:
    """Return a runtime for each lane, and the Spec of what they run."""
    runtime, device = target.runtime, target.device
    assert runtime is not None and device is not None

    def load(program: Any, spec: Spec) -> tuple[list[Runtime], Spec]:
        backend = runtimes.backend(runtime)
        return [backend.start(program, spec, shape, device, lanes) for _ in range(lanes)], spec

    if model.kind == "baseline":
        return load(model.module, model.spec)
    # An engine or a reduced ONNX file is probed. One in fp32 was verified only on a CPU.
    proved = model.kind == "engine" or model.spec.precision != "fp32" or device == "cpu"
    if model.kind == target.product != "module" and proved:
        return load(model.content, model.spec)
    name = programs.entry_name(model, target, request, shape)
    if (entry := programs.recall(name, model, target)) is not None:
        return load(*entry)

    progress(f"Optimising and verifying {model.name} for {shape[2]}x{shape[3]}", 0, None)
    program, spec = programs.make_for_shape(model, shape, target, request, progress)
    started, _ = load(program, spec)
    cases = {"phantom": in_unit(phantom(shape), spec)}
    parity.compare(model.name, {runtime: started[0].run}, reference_of(model), cases, spec)
    programs.remember(name, program, spec)
    return started, spec
