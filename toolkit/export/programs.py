"""Makes what a runtime loads: a module, an ONNX graph or a TensorRT plan."""

import hashlib
from importlib import metadata
from typing import Any

from msgspec.structs import replace

from toolkit import cache, runtimes
from toolkit.budget import Request
from toolkit.export.cases import Slices
from toolkit.export.engine import build_plan
from toolkit.export.target import Target
from toolkit.models import Model
from toolkit.progress import Progress
from toolkit.spec import Shape, Spec

MAKERS = ("torch", "onnx", "onnxscript", "pywavelets")


def make_program(
    model: Model, shape: Shape, target: Target, request: Request, progress: Progress
) -> tuple[Any, Spec]:
    """Return a program for one shape, which the caller verifies, and its Spec."""
    graph, spec = model.content, replace(model.spec, batch=shape[0], size=shape[2:])
    if model.kind == "module":
        if target.runtime == "torch":
            from toolkit.export.rewrites import rewrite

            module = rewrite(model.module, shape, for_cpu=target.for_cpu)
            return module, module.spec
        graph, spec = make_graph(model, spec, target, request, Slices(), progress)
    return build_plan(graph, spec) if target.runtime == "tensorrt" else graph, spec


def make_graph(
    model: Model, spec: Spec, target: Target, request: Request, slices: Slices, progress: Progress
) -> tuple[bytes, Spec]:
    """Export a PyTorch model at the sizes in `spec`. A choice of precisions is cached."""
    if not request.reduces:
        from toolkit.export.graph import export_graph

        return export_graph(model.module, spec, for_cpu=target.for_cpu)
    data = [hashlib.sha256(image.tobytes()).digest() for image in slices.verify + slices.calibrate]
    name = entry_name(model, target, request, "graph", spec.size, spec.batch, spec.max_side, data)
    if (entry := recall(name)) is not None:
        return entry

    from toolkit.export.precision.tuning import Tuner

    graph, spec = Tuner(model, spec, request, target, slices, progress).run()
    remember(name, graph, spec)
    return graph, spec


def entry_name(model: Model, target: Target, request: Request, *details: object) -> str | None:
    """Name what is made from `model` in the cache, unless it is the user's own code."""
    if model.fingerprint is None:
        return None
    versions = [metadata.version(package) for package in MAKERS if model.kind == "module"]
    # Without a runtime of its own, a graph is verified on the CPU.
    runtime, device = (target.runtime, target.device) if target.runtime else ("openvino", None)
    machine = runtimes.backend(runtime).check(device or "cpu")
    wish = (request.precision, request.budget(model.spec)) if request.reduces else None
    return cache.key(model.fingerprint, target, wish, machine, versions, details)


def recall(name: str | None) -> tuple[bytes, Spec] | None:
    entry = None if name is None else cache.get(name)
    if entry is None:
        return None
    header, _, program = entry.partition(b"\0")
    return program, Spec.from_json(header, "the cache")


def remember(name: str | None, program: bytes, spec: Spec) -> None:
    if name is not None:
        cache.put(name, spec.to_json().encode() + b"\0" + program)
