"""Starts a model on a runtime for one shape. What is made for that is verified, then cached."""

from toolkit import runtimes
from toolkit.compiler import pipeline
from toolkit.compiler.backends import Target
from toolkit.compiler.runners import reference_of
from toolkit.datasets.samples import in_unit
from toolkit.errors import Progress
from toolkit.models import Model
from toolkit.runtimes import Program, Runtime
from toolkit.simulation.scenes import phantom
from toolkit.spec import Shape, Spec
from toolkit.validation import parity
from toolkit.validation.limits import Request

Started = tuple[list[Runtime], Spec]


def start(
    model: Model, shape: Shape, workers: int, target: Target, request: Request, progress: Progress
) -> Started:
    """Return a runtime for each worker, and the Spec of what they run.

    Native code keeps all cores busy by itself, so it has one worker.
    """
    runtime, device = target.runtime, target.device
    assert runtime is not None and device is not None
    native = target.program_kind == "native"
    workers = 1 if native else workers

    def load(program: Program, spec: Spec) -> Started:
        backend = runtimes.backend(runtime)
        return [backend.start(program, spec, shape, device, workers) for _ in range(workers)], spec

    if model.kind == "baseline":
        return load(model.module, model.spec)
    # An engine or a reduced ONNX file is probed. One in fp32 was verified only on a CPU.
    proved = model.kind == "engine" or model.spec.precision != "fp32" or device == "cpu"
    if model.kind == target.program_kind != "module" and proved:
        return load(model.content, model.spec)
    name = pipeline.entry_name(model, target, request, shape)
    if (entry := pipeline.recall(name, model, target)) is not None:
        return load(*entry)

    progress(f"Optimising and verifying {model.name} for {shape[2]}x{shape[3]}", 0, None)
    program, spec = pipeline.make_for_shape(model, shape, target, request, progress)
    started, _ = load(program, spec)
    if not native:
        cases = {"phantom": in_unit(phantom(shape), spec)}
        parity.compare(model.name, {runtime: started[0].run}, reference_of(model), cases, spec)
    pipeline.remember(name, program, spec)
    return started, spec
