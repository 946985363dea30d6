"""BatchNorm folded into the convolution before it, and hand-written LayerNorm as PyTorch's."""

from collections import Counter
from itertools import permutations
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.compiler.passes.analysis import Call, agree, dataflow, is_plain, layer_at
from toolkit.compiler.passes.layers import fill
from toolkit.networks.loading.own import duplicate

EPSILONS = (1e-5, 1e-6, 1e-8, 1e-12)
# Only small values tell one epsilon from another, or from one outside the root.
SPREADS = (1, 1e-2, 1e-4, 1e-6)


def batch_norm(module: nn.Module, call: Call) -> nn.Module | None:
    if not any(map(_is_batch_norm, module.modules())) or not (graph := dataflow(module, call)):
        return None
    nodes = [node for node in graph.graph.nodes if node.op in ("call_module", "get_attr")]
    uses = Counter(
        node.target.rpartition(".")[0] if node.op == "get_attr" else node.target for node in nodes
    )
    pairs = Counter(
        (before.target, node.target)
        for node in nodes
        for before in node.all_input_nodes
        if _is_batch_norm(layer_at(graph, node))
        and is_plain(layer_at(graph, before), nn.Conv2d, nn.ConvTranspose2d)
        and len(before.users) == 1
    )
    foldable = [pair for pair, count in pairs.items() if count == uses[pair[0]] == uses[pair[1]]]
    if not foldable:
        return None
    holder = nn.ModuleDict({"inner": duplicate(module)})
    for conv_path, norm_path in foldable:
        conv: Any = holder.get_submodule(conv_path)
        gain, offset = affine_of(holder.get_submodule(norm_path))
        if conv.transposed:
            gains = gain.reshape(conv.groups, 1, -1, 1, 1)
            weight = (conv.weight.unflatten(0, (conv.groups, -1)) * gains).flatten(0, 1)
        else:
            weight = conv.weight * gain[:, None, None, None]
        fill(conv, weight, offset if conv.bias is None else conv.bias * gain + offset)
        holder.set_submodule(norm_path, nn.Identity())
    return holder["inner"]


def affine_of(norm: Any) -> tuple[Tensor, Tensor]:
    """What a BatchNorm multiplies each channel by, and then adds."""
    gain = (norm.running_var.double() + norm.eps).rsqrt() * (norm.weight if norm.affine else 1)
    return gain, (norm.bias if norm.affine else 0) - norm.running_mean * gain


def _is_batch_norm(layer: Any) -> bool:
    return is_plain(layer, nn.BatchNorm2d, nn.SyncBatchNorm) and layer.running_var is not None


def layer_norm(module: nn.Module, call: Call) -> nn.Module | None:
    """Whatever it is called: a module without parts that acts as a LayerNorm along one axis."""
    parameters = [parameter.flatten() for parameter in module.parameters()]
    shape = call.shape or ()
    leaf = not any(True for _ in module.children())
    if not leaf or type(module).__module__.startswith("torch.") or len(parameters) > 2:
        return None
    own = [value for value in vars(module).values() if isinstance(value, float) and 0 < value < 1]
    for axis in {len(shape) - 1, 1} if len(shape) > 1 else ():
        if any(len(parameter) != shape[axis] for parameter in parameters):
            continue
        for affine in permutations(parameters):
            for eps in own or EPSILONS:
                norm = nn.LayerNorm(shape[axis], eps)
                for target, values in zip(norm.parameters(), affine, strict=False):
                    target.copy_(values)
                candidate = norm if axis == len(shape) - 1 else _OverChannels(norm)
                if all(agree(module, candidate, call.at_random(spread)) for spread in SPREADS):
                    return candidate
    return None


class _OverChannels(nn.Module):
    def __init__(self, norm: nn.LayerNorm) -> None:
        super().__init__()
        self.norm = norm

    def forward(self, x: Tensor) -> Tensor:
        return torch.movedim(self.norm(x.movedim(1, -1)), -1, 1)
