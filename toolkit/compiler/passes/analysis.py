"""How a network calls its parts, which layers feed which, and whether two modules agree."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_flatten, tree_map_only

from toolkit.datasets.samples import in_unit
from toolkit.networks.contract import Contract
from toolkit.networks.loading.own import duplicate
from toolkit.simulation.scenes import phantom
from toolkit.spec import USUAL_SIDE

# Of the largest value. Rounding stays far below it, and any real difference far above.
TOLERANCE = 1e-4
TRIAL_SIZES = ((64, 96), (128, 128), (256, 256), (USUAL_SIDE, USUAL_SIDE))


@dataclass(frozen=True)
class Call:
    """A module's arguments. Of a recorded float tensor, only the shape is kept."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def shape(self) -> tuple[int, ...] | None:
        """That of the only argument, if it is a tensor."""
        alone = len(self.args) == 1 and not self.kwargs and isinstance(self.args[0], Tensor)
        return tuple(self.args[0].shape) if alone else None

    def at_random(self, spread: float = 1) -> "Call":
        def fill(x: Tensor) -> Tensor:
            return spread * torch.rand(x.shape, dtype=x.dtype).sub(0.3) if x.is_meta else x

        return Call(*tree_map_only(Tensor, fill, (self.args, self.kwargs)))

    def on(self, module: nn.Module) -> Any:
        """On copies of both, since a module may write to its input or keep what it computed."""
        args, kwargs = tree_map_only(Tensor, torch.clone, (self.args, self.kwargs))
        return duplicate(module)(*args, **kwargs)


def trial_input(model: Contract) -> Tensor | None:
    """A small image as the network gets it, in a size that it takes, if there is one."""
    spec = model.spec
    for size in (*TRIAL_SIZES, spec.usual_shape[2:]):
        height, width = (model.padded(max(side, spec.min_side)) for side in size)
        image = in_unit(phantom((1, spec.channels, height, width)), spec)
        scaled = model.normalize(torch.from_numpy(image))
        try:
            if Call((scaled,), {}).on(model.network).shape == scaled.shape:
                return scaled
        except Exception:  # The user's own code may raise anything, and tracing will report it.
            continue
    return None


def record(network: nn.Module, image: Tensor) -> dict[str, list[Call]]:
    """The different calls of each part, by its path, as `network` runs on `image`."""
    return _record(duplicate(network), image)


def _record(network: nn.Module, image: Tensor) -> dict[str, list[Call]]:
    calls: dict[str, dict[str, Call]] = {}

    def outline(x: Tensor) -> Tensor:
        return torch.empty(x.shape, dtype=x.dtype, device="meta") if x.is_floating_point() else x

    def note(path: str, _: nn.Module, *arguments: Any) -> None:
        call = Call(*tree_map_only(Tensor, outline, arguments))
        leaves = tree_flatten(arguments)[0]
        key = repr([x.shape if isinstance(x, Tensor) else x for x in leaves])
        calls.setdefault(path, {}).setdefault(key, call)

    for path, module in network.named_modules():
        if not isinstance(module, torch.jit.ScriptModule):
            module.register_forward_pre_hook(partial(note, path), with_kwargs=True)
    network(image.clone())
    return {path: list(kinds.values()) for path, kinds in calls.items()}


def record_shapes(network: nn.Module, shape: tuple[int, ...]) -> dict[str, list[Call]]:
    """Like `record`, without the arithmetic. Nothing, if the network needs that to run."""
    copy = duplicate(network)
    try:
        with FakeTensorMode(allow_non_fake_inputs=True):
            return _record(copy, torch.zeros(shape))
    except Exception:  # As above.
        return {}


def agree(original: nn.Module, other: nn.Module, call: Call) -> bool:
    try:
        expected, layout = tree_flatten(call.on(original))
        found, other_layout = tree_flatten(call.on(other))
    except Exception:  # As above.
        return False
    return layout == other_layout and all(map(_close, expected, found))


def is_plain(module: object, *kinds: type) -> bool:
    """A subclass or a hook may compute something else."""
    return (
        isinstance(module, nn.Module)
        and type(module) in kinds
        and not (module._forward_pre_hooks or module._forward_hooks)
    )


def _close(expected: Any, found: Any) -> bool:
    if not isinstance(expected, Tensor) or not isinstance(found, Tensor):
        return expected is found
    if expected.shape != found.shape:
        return False
    return bool((expected - found).abs().le(TOLERANCE * expected.abs().max()).all())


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
