"""Finds, in a traced graph, the operations around a convolution that its kernel can take over."""

import operator
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from toolkit.compiler.passes.analysis import is_plain, layer_at
from toolkit.compiler.passes.fusion.layers import Fusion
from toolkit.kernels.triton.support import CHANNEL_STEP


@dataclass
class Match:
    """`nodes` become one call, with `source` and the keyword arguments `others`."""

    nodes: list[fx.Node]
    source: fx.Node
    others: dict[str, fx.Node]
    fusion: Fusion


def match(graph: fx.GraphModule, node: fx.Node, layer: nn.Conv2d | nn.ConvTranspose2d) -> Match:
    """Start from the `node` that calls `layer` on one input."""
    (source,) = node.all_input_nodes
    found = Match([node], source, {}, Fusion())
    if (pair := _concatenated(source)) and layer.in_channels % (2 * CHANNEL_STEP) == 0:
        found = Match([source, node], pair[0], {"beside": pair[1]}, Fusion(concatenates=True))
    while len(found.nodes[-1].users) == 1:
        (user,) = (last := found.nodes[-1]).users
        role = "after_skip" if "skip" in found.others else "before_skip"
        if last is node and not layer.transposed and (factor := _shuffle(graph, user)):
            found.fusion = replace(found.fusion, shuffle=factor)
        elif getattr(found.fusion, role) is None and (slopes := _slopes(graph, user)) is not None:
            found.fusion = replace(found.fusion, **{role: slopes})  # type: ignore[arg-type]
        elif "skip" not in found.others and (skip := _added_to(last, user)):
            found.others["skip"] = skip
        else:
            break
        found.nodes.append(user)
    return found


def _concatenated(node: fx.Node) -> tuple[fx.Node, fx.Node] | None:
    if node.target is not torch.cat or len(node.users) > 1 or not node.args:
        return None
    maps, axis = node.args[0], node.args[1] if node.args[1:] else node.kwargs.get("dim")
    if axis != 1 or not isinstance(maps, list | tuple) or len(maps) != 2:
        return None
    first, second = maps
    return (first, second) if isinstance(first, fx.Node) and isinstance(second, fx.Node) else None


def _shuffle(graph: fx.GraphModule, node: fx.Node) -> int | None:
    if is_plain(layer := layer_at(graph, node), nn.PixelShuffle):
        return int(layer.upscale_factor)  # type: ignore[union-attr,arg-type]
    factor = node.args[-1] if node.target is F.pixel_shuffle else None
    return factor if isinstance(factor, int) else None


def _slopes(graph: fx.GraphModule, node: fx.Node) -> Tensor | None:
    """What an activation multiplies negative values by, if that is all it does."""
    layer = layer_at(graph, node)
    by_method = node.op == "call_method" and node.target == "relu"
    if is_plain(layer, nn.ReLU) or node.target in (F.relu, torch.relu) or by_method:
        return torch.zeros(1)
    if isinstance(layer, nn.PReLU) and is_plain(layer, nn.PReLU):
        return layer.weight
    slope = node.kwargs.get("negative_slope") if node.target is F.leaky_relu else None
    if isinstance(layer, nn.LeakyReLU) and is_plain(layer, nn.LeakyReLU):
        slope = layer.negative_slope
    return torch.tensor([slope]) if isinstance(slope, float) else None


def _added_to(value: fx.Node, node: fx.Node) -> fx.Node | None:
    if node.target not in (operator.add, torch.add) or node.kwargs or len(node.args) != 2:
        return None
    return next((other for other in node.all_input_nodes if other is not value), None)
