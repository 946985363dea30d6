"""Puts any network's chains of fp32 convolutions on tables, where Winograd's form pays for that."""

import operator
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch._subclasses import FakeTensorMode
from torch.fx.passes.fake_tensor_prop import FakeTensorProp

from toolkit.compiler.passes.analysis import is_plain, layer_at
from toolkit.compiler.passes.cpu.direct import TiledConv
from toolkit.compiler.passes.cpu.indices import Finish, Step, pads_evenly
from toolkit.compiler.passes.cpu.pixel_rows import Layout, as_index, gather, raster, table_of
from toolkit.compiler.passes.cpu.winograd import WinogradConv
from toolkit.compiler.passes.quantization import arithmetic_of

POINTWISE_LAYERS = (nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.ELU, nn.Tanh, nn.Sigmoid)
POINTWISE_FUNCTIONS = (F.relu, torch.relu, F.leaky_relu, F.gelu, F.silu, F.elu, torch.tanh)
# Estimates, in multiply-accumulates: gathering a value inside a layer, and moving one between a
# table and an ordinary tensor.
GATHER_COST, CONVERSION_COST = 20, 150
# The cores meet after each layer.
LAYER_COST = 5e7


@dataclass
class _Link:
    """A convolution of `source`, and the nodes after it that its Finish does."""

    conv: nn.Conv2d
    source: fx.Node
    nodes: list[fx.Node]
    before: list[Step] = field(default_factory=list)
    skip: fx.Node | None = None
    after: list[Step] = field(default_factory=list)

    @property
    def reads(self) -> list[fx.Node]:
        return [self.source] if self.skip is None else [self.source, self.skip]


def on_tables(
    graph: fx.GraphModule,
    shape: tuple[int, ...],
    tile: int,
    *,
    anyway: Collection[str] | None = None,
) -> list[str]:
    """Rewrite `graph` for an input of `shape`, in place, and name the convolutions taken.

    `anyway` names those to take, whether they pay or not.
    """
    mode = FakeTensorMode(allow_non_fake_inputs=True)
    FakeTensorProp(graph, mode).propagate(torch.empty(shape))
    links = _links(graph)
    if anyway is None:
        links = [link for chain in _chains(links) if _gain(chain, tile) > 0 for link in chain]
    else:
        links = [link for link in links if link.nodes[0].name in anyway]
    names = [link.nodes[0].name for link in links]
    _rewire(graph, links, tile)
    return names


def _links(graph: fx.GraphModule) -> list[_Link]:
    links: dict[fx.Node, _Link] = {}  # By their last nodes.
    for node in graph.graph.nodes:
        conv, inputs = layer_at(graph, node), node.all_input_nodes
        if isinstance(conv, nn.Conv2d) and _fits(conv) and len(_shape(node)) == 4:
            links[node] = _Link(conv, inputs[0], [node])
            continue
        step, adds = _pointwise(graph, node), _adds_alike(node)
        for last in inputs:
            link = links.get(last)
            if link is None or len(last.users) > 1:
                continue
            if step is not None:
                (link.before if link.skip is None else link.after).extend(step)
            elif adds and link.skip is None:
                (link.skip,) = (other for other in inputs if other is not last)
            else:
                continue
            link.nodes.append(node)
            links[node] = links.pop(last)
            break
    return list(links.values())


def _fits(conv: nn.Conv2d) -> bool:
    simple = conv.stride == (1, 1) and pads_evenly(conv)
    return is_plain(conv, nn.Conv2d) and simple and arithmetic_of(conv).precision == "fp32"


def _pointwise(graph: fx.GraphModule, node: fx.Node) -> list[Step] | None:
    """What `node` does to each value, if that is all that it does."""
    layer: Any = layer_at(graph, node)
    if (
        len(node.all_input_nodes) != 1
        or not node.args
        or node.args[0] is not node.all_input_nodes[0]
    ):
        return None
    if is_plain(layer, nn.Identity, nn.Dropout, nn.Dropout2d):
        return []
    if is_plain(layer, *POINTWISE_LAYERS):
        return [layer]
    if is_plain(layer, nn.PReLU) and layer.num_parameters == 1:
        return [nn.LeakyReLU(float(layer.weight))]
    if node.op == "call_method" and node.target == "relu":
        return [torch.relu]
    function, rest, options = node.target, node.args[1:], node.kwargs
    if callable(function) and function in POINTWISE_FUNCTIONS:
        return [lambda x: function(x, *rest, **options)]
    return None


def _adds_alike(node: fx.Node) -> bool:
    shapes = [_shape(x) for x in node.all_input_nodes]
    adds = node.target in (operator.add, torch.add) and not node.kwargs
    return adds and len(shapes) == 2 and shapes[0] == shapes[1]


def _shape(node: fx.Node) -> tuple[int, ...]:
    return tuple(getattr(node.meta.get("val"), "shape", ()))


def _chains(links: list[_Link]) -> list[list[_Link]]:
    """Those that share a table are taken or left together."""
    chains: list[list[_Link]] = []
    for link in links:
        joined = [
            chain
            for chain in chains
            if any({*other.reads, other.nodes[-1]}.intersection(link.reads) for other in chain)
        ]
        chains = [chain for chain in chains if not any(chain is each for each in joined)]
        chains.append([*(other for chain in joined for other in chain), link])
    return chains


def _saving(conv: nn.Conv2d, tile: int) -> float:
    """The multiply-accumulates for each pixel that Winograd's form saves."""
    side = conv.kernel_size[0]
    if conv.kernel_size not in ((3, 3), (5, 5)) or conv.groups > 1:
        return 0
    points, inputs, outputs = (tile + side - 1) ** 2, conv.in_channels, conv.out_channels
    each_tile = points * (inputs * (GATHER_COST + points + outputs) + tile**2 * outputs)
    return max(conv.weight.numel() - 1.25 * each_tile / tile**2, 0)


def _gain(chain: list[_Link], tile: int) -> float:
    inside = {node for link in chain for node in link.nodes}
    ends = {node for link in chain for node in link.reads} - inside
    ends |= {link.nodes[-1] for link in chain if not inside.issuperset(link.nodes[-1].users)}
    gain = -CONVERSION_COST * float(sum(node.meta["val"].numel() for node in ends))
    gain -= LAYER_COST * len(chain)
    for link in chain:
        n, _, h, w = _shape(link.nodes[0])
        saving = _saving(link.conv, tile)
        gain += (
            n * h * w * (saving or -GATHER_COST * (link.conv.in_channels + link.conv.out_channels))
        )
    return gain


def _rewire(module: fx.GraphModule, links: list[_Link], tile: int) -> None:
    graph = module.graph
    tables: dict[fx.Node, tuple[fx.Node, Layout]] = {}
    places = {node: i for i, node in enumerate(graph.nodes)}

    def call(part: nn.Module, *inputs: fx.Node) -> fx.Node:
        module.add_submodule(name := f"table{len(graph.nodes)}", part)
        return graph.call_module(name, inputs)

    def table(node: fx.Node) -> tuple[fx.Node, Layout]:
        if node not in tables:
            n, _, h, w = _shape(node)
            tables[node] = call(_Enter(), node), raster((n, h, w))
        return tables[node]

    exits = {}
    for link in sorted(links, key=lambda link: places[link.nodes[-1]]):
        with graph.inserting_before(last := link.nodes[-1]):
            (source, layout), *skips = map(table, link.reads)
            finish = Finish(link.before, skips[0][1] if skips else None, link.after)
            conv: WinogradConv | TiledConv = (
                WinogradConv(link.conv, [layout], finish, tile)
                if _saving(link.conv, tile)
                else TiledConv(link.conv, [layout], finish)
            )
            rows = call(_Layer(conv), source, *(skip for skip, _ in skips))
            tables[last], exits[last] = (rows, conv.layout), call(_Leave(conv.layout), rows)
    for last, ordinary in exits.items():
        last.replace_all_uses_with(ordinary)
    for node in sorted((n for link in links for n in link.nodes), key=places.__getitem__)[::-1]:
        graph.erase_node(node)
    for ordinary in exits.values():
        if not ordinary.users:
            graph.erase_node(ordinary)
    module.delete_all_unused_submodules()
    module.recompile()


class _Enter(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return table_of(x.permute(0, 2, 3, 1).flatten(0, 2))


class _Layer(nn.Module):
    def __init__(self, conv: nn.Module) -> None:
        super().__init__()
        self.conv = conv

    def forward(self, *tables: Tensor) -> Tensor:
        return table_of(self.conv(*tables))


class _Leave(nn.Module):
    index: Tensor

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.register_buffer("index", as_index(layout))

    def forward(self, table: Tensor) -> Tensor:
        return gather(table, self.index).permute(0, 3, 1, 2)
