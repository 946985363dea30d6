"""Which layers feed which, where a module's code does not branch."""

from torch import Tensor, fx, nn

from toolkit.export.swaps.calls import Call
from toolkit.networks.own import duplicate


class _Holder(nn.Module):
    """Calls `inner` with one argument, so that its others keep their defaults."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.inner(x)
        return out


def dataflow(module: nn.Module, call: Call) -> fx.GraphModule | None:
    """The graph of a copy of `module`, under the name `inner`. Its leaves are PyTorch's layers.

    The caller must check it against the module: tracing takes `isinstance` for false.
    """
    if call.shape is None:
        return None
    try:
        return fx.symbolic_trace(_Holder(duplicate(module)).eval())
    except Exception:  # Code that asks about a size or a value fails in many ways.
        return None


def layer_at(graph: fx.GraphModule, node: object) -> nn.Module | None:
    called = isinstance(node, fx.Node) and node.op == "call_module"
    return graph.get_submodule(str(node.target)) if called else None  # type: ignore[attr-defined]
