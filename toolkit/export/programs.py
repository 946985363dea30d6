"""Makes what a runtime loads for one shape: a module, an ONNX graph or a TensorRT plan."""

from typing import Any

from msgspec.structs import replace

from toolkit.export.engine import build_plan
from toolkit.models import Model
from toolkit.spec import Shape, Spec

# Below this, starting each layer on each core costs more than the groups gain.
MIN_GROUPED_PIXELS = 96 * 96


def make_program(model: Model, shape: Shape, runtime: str, device: str) -> tuple[Any, Spec]:
    """Return an unverified program and its Spec. Only a PyTorch model imports torch."""
    graph, spec = model.content, replace(model.spec, batch=shape[0], size=shape[2:])
    if model.kind == "module":
        from toolkit.export.graph import trace
        from toolkit.export.rewrites import rewrite

        for_cpu = device == "cpu" and shape[2] * shape[3] >= MIN_GROUPED_PIXELS
        module = rewrite(model.module, shape, for_cpu=for_cpu)
        if runtime == "torch":
            return module, module.spec
        graph, spec = trace(module).SerializeToString(), module.spec
    return build_plan(graph, spec) if runtime == "tensorrt" else graph, spec
