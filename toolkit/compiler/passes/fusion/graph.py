"""Replaces a network's layers with kernels, and fuses their neighbours where its code traces."""

import inspect
from collections.abc import Collection
from typing import Any

from torch import fx, nn

from toolkit.compiler.passes.analysis import is_plain, layer_at
from toolkit.compiler.passes.fusion import waveletdfds
from toolkit.compiler.passes.fusion.layers import Convolution, Fusion, Kernel, SwinBlocks
from toolkit.compiler.passes.fusion.patterns import match
from toolkit.networks.loading.own import duplicate
from toolkit.networks.swin import SwinBlock
from toolkit.networks.waveletdfds import WaveletDFDSNet
from toolkit.spec import Precision


def fuse(
    network: nn.Module, parts: Collection[str], precision: Precision, *, eager: bool
) -> nn.Module:
    """Use up a folded `network`, and put its `parts` on kernels. The caller verifies the result.

    Without `eager` it is to be exported, and the parts are Swin blocks.
    """
    # Not isinstance: a subclass may compute something else.
    if type(network) is WaveletDFDSNet:
        parts = waveletdfds.arrange(network, parts, precision, eager=eager)
    for name in parts:
        part: Any = network.get_submodule(name)
        if isinstance(part, SwinBlock):
            part.kernel = SwinBlocks([part], precision)
        else:
            part.kernel = Convolution(part, precision, Fusion())
        # It keeps its type, which its parent may read.
        part.forward = part.kernel.forward
    if not eager:
        return network
    # Called from a Sequential, the network's optional arguments keep their defaults.
    whole = _fused(nn.Sequential(network))
    return getattr(whole, "fused", whole)


def _fused(module: nn.Module) -> nn.Module:
    """`module` with fused graphs for the largest parts of it that can be traced."""
    if _kernel_of(module) or not any(isinstance(part, Convolution) for part in module.modules()):
        return module
    graph = _traced(module)
    if graph is None:
        for name, child in module.named_children():
            module.add_module(name, _fused(child))
        return module
    for name in {str(node.target) for node in graph.graph.find_nodes(op="call_module", sort=False)}:
        graph.set_submodule(name, _fused(graph.get_submodule(name)))
    for node in list(graph.graph.nodes):
        if is_plain(layer_at(graph, node), nn.Identity, nn.Dropout, nn.Dropout2d) and node.args:
            node.replace_all_uses_with(node.args[0])
            graph.graph.erase_node(node)
    _fuse_convolutions(graph)
    for node in graph.graph.nodes:
        if isinstance(layer := layer_at(graph, node), Kernel):
            layer.feeds_kernels = all(isinstance(layer_at(graph, u), Kernel) for u in node.users)
    graph.delete_all_unused_submodules()
    graph.recompile()
    module.fused = graph
    module.forward = graph.forward
    return module


def _fuse_convolutions(graph: fx.GraphModule) -> None:
    for node in list(graph.graph.nodes):
        layer = layer_at(graph, node)
        if not isinstance(layer, nn.Conv2d | nn.ConvTranspose2d) or len(node.args) != 1:
            continue
        if (kernel := _kernel_of(layer)) is None or node.kwargs:
            continue
        found, name = match(graph, node, layer), f"{node.name}_kernel"
        graph.add_submodule(name, Convolution(layer, kernel.precision, found.fusion))
        with graph.graph.inserting_after(found.nodes[-1]):
            call = graph.graph.call_module(name, (found.source,), dict(found.others))
        found.nodes[-1].replace_all_uses_with(call)
        for replaced in reversed(found.nodes):
            graph.graph.erase_node(replaced)


def _kernel_of(module: nn.Module) -> Kernel | None:
    kernel = getattr(module, "kernel", None)
    return kernel if isinstance(kernel, Kernel) else None


def _traced(module: nn.Module) -> fx.GraphModule | None:
    """The graph of a copy. A part whose code asks about a size or a value stays one call."""
    # Tracing would take an optional argument to be given.
    parameters = inspect.signature(module.forward).parameters.values()
    if any(p.default is not p.empty or p.kind != p.POSITIONAL_OR_KEYWORD for p in parameters):
        return None
    whole: set[type] = set()
    while True:
        tracer, copy = _Tracer(whole), duplicate(module)
        try:
            return fx.GraphModule(copy, tracer.trace(copy))
        except Exception:  # Such code fails in many ways.
            if tracer.failed is None or tracer.failed in whole:
                return None
            whole.add(tracer.failed)


class _Tracer(fx.Tracer):
    """Keeps modules of the types `whole` as calls, and notes the innermost type that `failed`."""

    def __init__(self, whole: Collection[type]) -> None:
        super().__init__()
        self._whole = whole
        self.failed: type | None = None

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        ours = isinstance(m, Kernel) or "forward" in vars(m) or type(m) in self._whole
        return ours or super().is_leaf_module(m, module_qualified_name)

    def call_module(self, m: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        try:
            return super().call_module(m, forward, args, kwargs)
        except Exception:
            self.failed = self.failed or type(m)
            raise
