"""Where a model is to run, and how to build what that loads: a module, a graph or a plan."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import onnx
from msgspec.structs import replace

from toolkit import artifacts
from toolkit.compiler.tensorrt.engine import build_plan
from toolkit.models import Model
from toolkit.runtimes import RUNTIMES
from toolkit.spec import Kind, Spec

if TYPE_CHECKING:
    from toolkit.compiler.passes.quantization import QConfig

# The latest graph of each module. Tracing is slow, and a second runtime may ask for the same.
_traced: WeakKeyDictionary[object, tuple[object, tuple[bytes, Spec]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Target:
    """`runtime` is None where it is not at hand, and `device` too for a file that runs anywhere.

    `for_cpu` allows the rewrites that suit only a CPU. `as_graph` asks for an ONNX graph, even
    where the runtime would load something else.
    """

    runtime: str | None
    device: str | None
    for_cpu: bool
    as_graph: bool = False

    @property
    def program_kind(self) -> Kind:
        return "onnx" if self.as_graph or not self.runtime else RUNTIMES[self.runtime].loads

    @staticmethod
    def at(runtime: str, device: str) -> "Target":
        return Target(runtime, device, device == "cpu")


def build(
    model: Model, spec: Spec, target: Target, qconfig: "QConfig | None" = None
) -> tuple[Any, Spec]:
    """Return a program with the sizes in `spec`, which the caller verifies, and its Spec."""
    if target.program_kind == "module":
        module = _module(model, spec, target)
        return module, module.spec
    graph = model.content
    if model.kind == "module":
        graph, spec = _graph(model, spec, target, qconfig)
    if target.program_kind == "onnx":
        return graph, spec
    sha256 = artifacts.graph_sha256(onnx.load_from_string(graph))
    return build_plan(graph, spec), replace(spec, graph_sha256=sha256)


def _graph(
    model: Model, spec: Spec, target: Target, qconfig: "QConfig | None"
) -> tuple[bytes, Spec]:
    from toolkit.compiler.onnx.tracing import export_graph

    asked, made = _traced.get(model.module, (None, None))
    if made is None or qconfig or asked != (spec, target):
        entry = RUNTIMES.get(target.runtime or "")
        made = export_graph(
            model.module,
            spec,
            for_cpu=target.for_cpu,
            for_gpu=target.device == "cuda",
            few_nodes=target.device == "cuda" and entry is not None and entry.launches_each_node,
            qconfig=qconfig,
        )
        if not qconfig:
            _traced[model.module] = (spec, target), made
    return made


def _module(model: Model, spec: Spec, target: Target) -> Any:
    """PyTorch has no int8 here, so the Spec tells the whole mix."""
    from toolkit.compiler.passes.manager import rewrite
    from toolkit.compiler.passes.quantization import halves
    from toolkit.networks.contract import Contract

    qconfig = halves(spec.reduction.layers) if spec.reduction else None
    module = Contract(model.module.network, spec)
    devices = {"for_cpu": target.for_cpu, "for_gpu": target.device == "cuda"}
    return rewrite(module, spec.usual_shape, **devices, eager=True, qconfig=qconfig)
