"""Builds what a target loads: a module, an ONNX graph or a TensorRT plan."""

from typing import TYPE_CHECKING, Any

import onnx
from msgspec.structs import replace

from toolkit import artifacts
from toolkit.export.engine import build_plan
from toolkit.export.target import Target
from toolkit.models import Model
from toolkit.spec import Spec

if TYPE_CHECKING:
    from toolkit.export.rewrites.products import Mix


def build(model: Model, spec: Spec, target: Target, mix: "Mix | None" = None) -> tuple[Any, Spec]:
    """Return a program with the sizes in `spec`, which the caller verifies, and its Spec."""
    if target.product == "module":
        module = _module(model, spec, target)
        return module, module.spec
    graph = model.content
    if model.kind == "module":
        from toolkit.export.graph import export_graph

        graph, spec = export_graph(
            model.module,
            spec,
            for_cpu=target.for_cpu,
            for_gpu=target.device == "cuda",
            few_nodes=(target.runtime, target.device) == ("onnxruntime", "cuda"),
            mix=mix,
        )
    if target.product == "onnx":
        return graph, spec
    sha256 = artifacts.graph_sha256(onnx.load_from_string(graph))
    return build_plan(graph, spec), replace(spec, graph_sha256=sha256)


def _module(model: Model, spec: Spec, target: Target) -> Any:
    """PyTorch has no int8 here, so the Spec tells the whole mix."""
    from toolkit.export.rewrites.products import halves
    from toolkit.export.rewriting import rewrite
    from toolkit.networks.contract import Contract

    mix = halves(spec.reduction.layers) if spec.reduction else None
    module = Contract(model.module.network, spec)
    devices = {"for_cpu": target.for_cpu, "for_gpu": target.device == "cuda"}
    return rewrite(module, spec.usual_shape, **devices, eager=True, mix=mix)
