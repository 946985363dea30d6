"""Starts a model on a runtime for one shape. What is made for that is verified, then cached."""

from collections.abc import Callable
from importlib import metadata

from toolkit import cache, parity, runtimes
from toolkit.export.programs import make_program
from toolkit.images.phantom import phantom
from toolkit.models import Model
from toolkit.runtimes import Batch, Runtime
from toolkit.spec import Against, Shape, Spec

MAKERS = ("torch", "onnx", "onnxscript", "pywavelets")


def check_weights(model: Model) -> None:
    """Refuse a bad checkpoint at once. One that has loaded before is spared importing torch."""
    name = cache.key(model.fingerprint, "loads")
    if model.kind == "module" and model.fingerprint and cache.get(name) is None:
        cache.put(name, model.module.spec.weights_sha256.encode())


def start(
    model: Model, shape: Shape, runtime: str, device: str, announce: Callable[[], None]
) -> Runtime:
    """`announce` is called before the slow work, if there is any."""
    backend = runtimes.backend(runtime)
    if model.kind == "engine" or (model.kind == "onnx" and runtime != "tensorrt"):
        return backend.start(model.content, model.spec, shape, device)

    versions = [metadata.version(package) for package in MAKERS if model.kind == "module"]
    name = cache.key(model.fingerprint, shape, runtime, device, backend.check(device), versions)
    entry = cache.get(name) if model.fingerprint else None
    if entry is not None and runtime != "torch":
        header, _, program = entry.partition(b"\0")
        return backend.start(program, Spec.from_json(header, "the cache"), shape, device)

    announce()
    program, spec = make_program(model, shape, runtime, device)
    started = backend.start(program, spec, shape, device)
    if entry is None:
        reference, against = reference_of(model)
        cases = {"phantom": phantom(shape)}
        parity.compare(model.name, {runtime: started.run}, reference, cases, against)
        if model.fingerprint:
            # A module is quick to rewrite again, so its entry says only that it passed.
            stored = b"" if runtime == "torch" else program
            cache.put(name, spec.to_json().encode() + b"\0" + stored)
    return started


def reference_of(model: Model) -> tuple[parity.Run, Against]:
    """The original module on the CPU, or an ONNX file, which was verified against it."""
    if model.kind == "onnx":
        return graph_runner(model.content, model.spec, "openvino"), "onnx"

    from toolkit.runtimes.torch import Eager

    return Eager(model.module).run, "pytorch"


def graph_runner(graph: bytes, spec: Spec, runtime: str) -> parity.Run:
    """Run an ONNX graph on the CPU, on batches of whatever shape."""
    latest: dict[tuple[int, ...], Runtime] = {}

    def run(batch: Batch) -> Batch:
        if batch.shape not in latest:
            latest.clear()
            n, c, h, w = batch.shape
            latest[batch.shape] = runtimes.backend(runtime).start(graph, spec, (n, c, h, w), "cpu")
        return latest[batch.shape].run(batch)

    return run
